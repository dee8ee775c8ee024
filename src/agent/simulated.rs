//! The real agent, with the model in place of Kubernetes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use allocgate_api::{DEFAULT_NAMESPACE, MATCH_LABEL};
use allocgate_model::{Cluster, Fleet, GameServer, State};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep;

use crate::{Agent, ApiServer, Event, Stored, View, WriteError};

const MAX_IN_FLIGHT: usize = 10_000;

/// A model that is shared with whoever else changes it, and its clock.
pub trait SharedModel: Send + Sync + 'static {
    fn with<T>(&self, act: impl FnOnce(&mut Cluster, Duration) -> T) -> T;

    /// How long each write takes to land.
    fn write_time(&self) -> Duration {
        Duration::ZERO
    }
}

pub struct SimulatedAgent<M> {
    agent: Arc<Agent>,
    api: ModelApi<M>,
}

/// The model has no versions and no watch. So each request first compares its servers with those
/// that were last seen, and tells the view of the differences.
struct ModelApi<M> {
    cluster: Arc<M>,
    view: Arc<View>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// By name.
    servers: HashMap<String, Stored>,
    version: u64,
}

impl<M: SharedModel> SimulatedAgent<M> {
    /// It serves the default namespace, and those of these fleets.
    pub fn new(cluster: Arc<M>, fleets: &[Fleet]) -> Self {
        let namespaces = fleets.iter().map(|fleet| fleet.namespace.clone());
        let view = View::new(namespaces.chain([DEFAULT_NAMESPACE.into()]).collect());
        view.namespaces()
            .for_each(|namespace| view.set_current(namespace));
        let seen = Arc::<Mutex<Seen>>::default();
        let api = || ModelApi {
            cluster: cluster.clone(),
            view: view.clone(),
            seen: seen.clone(),
        };
        Self {
            agent: Agent::new(view.clone(), api(), MAX_IN_FLIGHT, &Default::default()),
            api: api(),
        }
    }

    /// The agent, with a view that shows the cluster as it is now.
    pub fn current(&self) -> &Arc<Agent> {
        drop(self.api.look());
        &self.agent
    }
}

impl<M: SharedModel> ModelApi<M> {
    fn look(&self) -> MutexGuard<'_, Seen> {
        let mut seen = self.seen.lock();
        let mut gone = std::mem::take(&mut seen.servers);
        self.cluster.with(|cluster, now| {
            for server in cluster.servers(now) {
                let unchanged = gone
                    .remove(&server.name)
                    .filter(|known| known.server == *server);
                let stored = unchanged.unwrap_or_else(|| self.tell_view(&mut seen, server.clone()));
                seen.servers.insert(server.name.clone(), stored);
            }
        });
        for Stored { mut server, .. } in gone.into_values() {
            server.state = State::Starting;
            self.tell_view(&mut seen, server);
        }
        seen
    }

    fn tell_view(&self, seen: &mut Seen, server: GameServer) -> Stored {
        seen.version += 1;
        let stored = Stored {
            uid: server.name.clone(),
            version: seen.version,
            server,
        };
        self.view.watched(stored.clone());
        stored
    }
}

impl<M: SharedModel> ApiServer for ModelApi<M> {
    fn write<'a>(
        &'a self,
        before: &'a Stored,
        after: &'a GameServer,
    ) -> BoxFuture<'a, Result<Stored, WriteError>> {
        Box::pin(async {
            if !self.cluster.write_time().is_zero() {
                sleep(self.cluster.write_time()).await;
            }
            let is_written = (self.cluster)
                .with(|cluster, now| cluster.write(&before.server, after.clone(), now));
            let stored = self.look().servers.get(&after.name).cloned();
            stored.filter(|_| is_written).ok_or(WriteError::Conflict)
        })
    }

    fn get<'a>(
        &'a self,
        _: &'a str,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Stored>, String>> {
        async { Ok(self.look().servers.get(name).cloned()) }.boxed()
    }

    fn in_matches<'a>(
        &'a self,
        _: &'a str,
        matches: &'a [&'a str],
    ) -> BoxFuture<'a, Result<Vec<Stored>, String>> {
        let is_in_one = |it: &&Stored| {
            it.server
                .label(MATCH_LABEL)
                .is_some_and(|stamp| matches.contains(&stamp))
        };
        let found = self
            .look()
            .servers
            .values()
            .filter(is_in_one)
            .cloned()
            .collect();
        async { Ok(found) }.boxed()
    }

    fn catch_up<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<(), String>> {
        drop(self.look());
        async { Ok(()) }.boxed()
    }

    /// The model has no events.
    fn record(&self, _: Event) -> BoxFuture<'_, Result<(), String>> {
        async { Ok(()) }.boxed()
    }
}
