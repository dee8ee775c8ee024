//! A local copy of the API objects that a [`Watch`] follows.
//!
//! A list replaces the copy only once it is complete, and a failure never empties it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::watch::{Change, Checks, Watch};

pub struct Seen<T> {
    /// By namespace and name.
    pub objects: BTreeMap<(Option<String>, String), T>,
    pub status: Status,
    /// Since when the watch has worked without a gap.
    pub current_since: Instant,
}

#[derive(Clone, PartialEq)]
pub enum Status {
    Starting,
    Current,
    /// The watch has failed, for this reason. The objects are those last seen.
    Stale(String),
}

pub struct Mirror<T> {
    seen: watch::Sender<Seen<T>>,
    /// Its own watch, unless it is fed by one that has other uses too.
    watch: Option<Watch>,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        let seen = watch::Sender::new(Seen {
            objects: BTreeMap::new(),
            status: Status::Starting,
            current_since: Instant::now(),
        });
        Self { seen, watch: None }
    }
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// Follows all the objects of `api`, or only the one with this `name`, until it is dropped.
    /// Every change wakes `changed`.
    pub fn start<K>(
        api: Api<K>,
        name: Option<&str>,
        keep: impl Fn(K, Option<&T>) -> T + Send + 'static,
        changed: Arc<Notify>,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let mut mirror = Self::default();
        let mut feed = mirror.feed(keep);
        let tell = move |change| {
            let is_visible = !matches!(change, Change::ListBegan | Change::Listed(_));
            feed(change);
            if is_visible {
                changed.notify_one();
            }
        };
        mirror.watch = Some(Watch::start(api, name, Checks::RELAXED, tell));
        mirror
    }

    /// A function that applies a watch's changes to this copy. `keep` makes what is kept of an
    /// object, given what was kept of its last version.
    pub fn feed<K: Resource, F: Fn(K, Option<&T>) -> T>(
        &self,
        keep: F,
    ) -> impl FnMut(Change<K>) + use<T, K, F> {
        let (seen, mut listed) = (self.seen.clone(), BTreeMap::new());
        let key = |object: &K| (object.namespace(), object.name_any());
        move |change| {
            seen.send_modify(|seen| match change {
                Change::ListBegan => listed.clear(),
                Change::Listed(object) => {
                    let key = key(&object);
                    let kept = keep(object, seen.objects.get(&key));
                    listed.insert(key, kept);
                }
                Change::ListEnded(_) => {
                    (seen.objects, seen.current_since) =
                        (std::mem::take(&mut listed), Instant::now());
                }
                Change::Applied(object) => {
                    let key = key(&object);
                    let kept = keep(object, seen.objects.get(&key));
                    seen.objects.insert(key, kept);
                }
                Change::Deleted(object) => drop(seen.objects.remove(&key(&object))),
                Change::Current => {
                    (seen.status, seen.current_since) = (Status::Current, Instant::now())
                }
                Change::Stale(cause) | Change::Forbidden(cause) => {
                    seen.status = Status::Stale(cause)
                }
            });
        }
    }

    pub fn seen(&self) -> watch::Ref<'_, Seen<T>> {
        self.seen.borrow()
    }

    /// Waits until the first list has arrived or failed.
    pub async fn started(&mut self) {
        let mut seen = self.seen.subscribe();
        let _ = seen.wait_for(|seen| seen.status != Status::Starting).await;
    }
}
