//! The real agent, with the model in place of Kubernetes.

use std::{collections::HashMap, sync::Arc};

use allocgate_agent::{Agent, ApiServer, Event, Stored, View, WriteError};
use allocgate_api::{DEFAULT_NAMESPACE, MATCH_LABEL};
use allocgate_model::{Fleet, GameServer, State};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, MutexGuard};

use super::running_cluster::RunningCluster;

const MAX_IN_FLIGHT: usize = 10_000;

pub struct SimulatedAgent {
    agent: Arc<Agent>,
    api: ModelApi,
}

/// The model has no versions and no watch. So each request first compares its servers with those
/// that were last seen, and tells the view of the differences.
#[derive(Clone)]
struct ModelApi {
    cluster: Arc<RunningCluster>,
    view: Arc<View>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// By name.
    servers: HashMap<String, Stored>,
    version: u64,
}

impl SimulatedAgent {
    /// It serves the default namespace, and those of these fleets.
    pub fn new(cluster: Arc<RunningCluster>, fleets: &[Fleet]) -> Self {
        let namespaces = fleets.iter().map(|fleet| fleet.namespace.clone());
        let view = View::new(namespaces.chain([DEFAULT_NAMESPACE.into()]).collect());
        view.namespaces()
            .for_each(|namespace| view.set_current(namespace));
        let api = ModelApi {
            cluster,
            view: view.clone(),
            seen: Arc::default(),
        };
        Self {
            agent: Agent::new(view, api.clone(), MAX_IN_FLIGHT, &Default::default()),
            api,
        }
    }

    /// The agent, with a view that shows the cluster as it is now.
    pub fn current(&self) -> &Arc<Agent> {
        drop(self.api.look());
        &self.agent
    }
}

impl ModelApi {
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

impl ApiServer for ModelApi {
    fn write<'a>(
        &'a self,
        before: &'a Stored,
        after: &'a GameServer,
    ) -> BoxFuture<'a, Result<Stored, WriteError>> {
        let is_written =
            (self.cluster).with(|cluster, now| cluster.write(&before.server, after.clone(), now));
        let stored = self.look().servers.get(&after.name).cloned();
        async move { stored.filter(|_| is_written).ok_or(WriteError::Conflict) }.boxed()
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
