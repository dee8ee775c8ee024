//! A local copy of the API objects that match one watch.
//!
//! A list replaces the copy only once it is complete, and a failure never empties it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// The timeout for each page of a list. kube sets none of its own.
const LIST_TIMEOUT: Duration = Duration::from_secs(15);
/// How often a watch is renewed, which is how soon a silently dead connection is noticed.
const WATCH_SECONDS: u32 = 60;
/// After this long without an event, we ask whether the API server is still there.
const LONGEST_QUIET: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);

pub struct Seen<T> {
    /// By namespace and name.
    pub objects: BTreeMap<(Option<String>, String), T>,
    pub status: Status,
    /// When the last complete list arrived. No change since then has been missed.
    pub listed_at: Instant,
}

#[derive(Clone, PartialEq)]
pub enum Status {
    Starting,
    Current,
    /// The watch has failed, for this reason. The objects are those last seen.
    Stale(String),
}

/// Follows the API until it is dropped.
pub struct Mirror<T> {
    seen: watch::Receiver<Seen<T>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// `keep` makes what is kept of an object, given what was kept of its last version. Every
    /// change wakes `changed`.
    pub fn start<K>(
        api: Api<K>,
        selection: watcher::Config,
        keep: impl Fn(K, Option<&T>) -> T + Send + Sync + 'static,
        changed: Arc<Notify>,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let (sender, seen) = watch::channel(Seen {
            objects: BTreeMap::new(),
            status: Status::Starting,
            listed_at: Instant::now(),
        });
        let follower = Follower {
            api,
            config: selection.timeout(WATCH_SECONDS),
            keep,
            seen: sender,
            changed,
        };
        Mirror {
            seen,
            _task: AbortOnDropHandle::new(tokio::spawn(follower.run())),
        }
    }

    pub fn seen(&self) -> watch::Ref<'_, Seen<T>> {
        self.seen.borrow()
    }

    /// Waits until the first list has arrived or failed.
    pub async fn started(&mut self) {
        let _ = self
            .seen
            .wait_for(|seen| seen.status != Status::Starting)
            .await;
    }
}

struct Follower<K, T, F> {
    api: Api<K>,
    config: watcher::Config,
    keep: F,
    seen: watch::Sender<Seen<T>>,
    changed: Arc<Notify>,
}

impl<K, T, F> Follower<K, T, F>
where
    F: Fn(K, Option<&T>) -> T,
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    /// Every failure leads to a new list: a resumed watch says nothing until something changes, so
    /// only a list shows that the API server is back.
    async fn run(self) {
        let mut delay = FIRST_RETRY;
        loop {
            let began = Instant::now();
            if let Err(cause) = self.list_and_watch().await {
                self.change(|seen| seen.status = Status::Stale(cause));
            }
            if began.elapsed() > 2 * LIST_TIMEOUT {
                delay = FIRST_RETRY;
            }
            sleep(delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            delay = SLOWEST_RETRY.min(2 * delay);
        }
    }

    async fn list_and_watch(&self) -> Result<(), String> {
        let mut events = pin!(watcher::watcher(self.api.clone(), self.config.clone()));
        let key = |object: &K| (object.namespace(), object.name_any());
        let mut listed = BTreeMap::new();
        let mut is_listing = true;
        loop {
            let limit = if is_listing {
                LIST_TIMEOUT
            } else {
                LONGEST_QUIET
            };
            let event = match timeout(limit, events.next()).await {
                Ok(Some(event)) => event,
                Ok(None) => break,
                Err(_) if !is_listing && self.api_server_answers().await => continue,
                Err(_) => return Err("the API server does not answer".to_owned()),
            };
            match event {
                Ok(Event::Init) => is_listing = true,
                Ok(Event::InitApply(object)) => {
                    let key = key(&object);
                    let kept = (self.keep)(object, self.seen.borrow().objects.get(&key));
                    listed.insert(key, kept);
                }
                Ok(Event::InitDone) => {
                    is_listing = false;
                    self.change(|seen| {
                        seen.objects = std::mem::take(&mut listed);
                        seen.status = Status::Current;
                        seen.listed_at = Instant::now();
                    });
                }
                Ok(Event::Apply(object)) => self.change(|seen| {
                    let key = key(&object);
                    let kept = (self.keep)(object, seen.objects.get(&key));
                    seen.objects.insert(key, kept);
                }),
                Ok(Event::Delete(object)) => self.change(|seen| {
                    seen.objects.remove(&key(&object));
                }),
                // The API server no longer has the version that we watch from, which is routine.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => break,
                Err(error) => return Err(explain(&error)),
            }
        }
        Ok(())
    }

    /// Checks that a quiet watch still has a server behind it. Any answer will do, because the
    /// watch reports errors by itself and only cannot tell silence from a lack of changes.
    async fn api_server_answers(&self) -> bool {
        let one = ListParams {
            field_selector: self.config.field_selector.clone(),
            limit: Some(1),
            ..ListParams::default()
        };
        let answer = timeout(LIST_TIMEOUT, self.api.list_metadata(&one)).await;
        matches!(answer, Ok(Ok(_) | Err(kube::Error::Api(_))))
    }

    fn change(&self, edit: impl FnOnce(&mut Seen<T>)) {
        self.seen.send_modify(edit);
        self.changed.notify_one();
    }
}

fn explain(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status)
        | InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status)) => match status.code {
            403 => format!("{}; grant list and watch", status.message),
            404 => "the API server does not know this kind; is Agones installed?".to_owned(),
            code => format!("the API server answered {code}: {}", status.message.trim()),
        },
        _ => super::connection_failure(error),
    }
}
