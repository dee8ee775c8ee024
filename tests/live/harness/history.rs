//! What became of each GameServer of a namespace, from a watch, which misses no short-lived one.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use kube::{
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::LiveCluster;

pub struct History {
    lives: Arc<Mutex<BTreeMap<String, Life>>>,
    _watch: AbortOnDropHandle<()>,
}

/// The times are those at which the watch heard of each change.
struct Life {
    created: Instant,
    /// When it was first Allocated, Reserved or on its way out.
    idle_until: Option<Instant>,
    started: Option<Instant>,
    is_deleted: bool,
}

impl LiveCluster {
    /// Servers that exist already count as created now.
    pub fn history(&self) -> History {
        let kind = GroupVersionKind::gvk("agones.dev", "v1", "GameServer");
        let (client, resource) = (self.api.0.clone(), ApiResource::from_gvk(&kind));
        let servers = kube::Api::<DynamicObject>::namespaced_with(client, self.name, &resource);
        let events = watcher(servers, watcher::Config::default()).default_backoff();
        let lives = Arc::new(Mutex::new(BTreeMap::new()));
        let written = lives.clone();
        let watch = events.for_each(move |event| {
            match event {
                Ok(Event::Apply(server) | Event::InitApply(server)) => {
                    note(&mut written.lock(), server, false);
                }
                Ok(Event::Delete(server)) => note(&mut written.lock(), server, true),
                _ => {}
            }
            std::future::ready(())
        });
        History {
            lives,
            _watch: AbortOnDropHandle::new(tokio::spawn(watch)),
        }
    }
}

fn note(lives: &mut BTreeMap<String, Life>, server: DynamicObject, is_gone: bool) {
    let now = Instant::now();
    let life = lives.entry(server.metadata.name.unwrap()).or_insert(Life {
        created: now,
        idle_until: None,
        started: None,
        is_deleted: false,
    });
    let state = server.data["status"]["state"].as_str().unwrap_or_default();
    let is_taken = matches!(state, "Allocated" | "Reserved");
    if is_taken || state == "Ready" {
        life.started.get_or_insert(now);
    }
    life.is_deleted |=
        is_gone || state == "Shutdown" || server.metadata.deletion_timestamp.is_some();
    if is_taken || life.is_deleted {
        life.idle_until.get_or_insert(now);
    }
}

impl History {
    pub fn created(&self) -> usize {
        self.lives.lock().len()
    }

    pub fn deleted_while_starting(&self) -> usize {
        let lives = self.lives.lock();
        let cut_short = |life: &&Life| life.is_deleted && life.started.is_none();
        lives.values().filter(cut_short).count()
    }

    /// The longest time from a server's creation to Ready.
    pub fn slowest_startup(&self) -> Duration {
        let startup = |life: &Life| Some(life.started? - life.created);
        let slowest = self.lives.lock().values().filter_map(startup).max();
        slowest.unwrap_or_default()
    }

    /// The time that servers spent Ready or starting between two moments.
    pub fn idle_seconds(&self, from: Instant, to: Instant) -> f64 {
        let idle = |life: &Life| {
            let end = life.idle_until.map_or(to, |end| end.min(to));
            end.saturating_duration_since(life.created.max(from))
        };
        let lives = self.lives.lock();
        lives.values().map(|life| idle(life).as_secs_f64()).sum()
    }
}
