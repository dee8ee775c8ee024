//! A simulated Agones cluster that serves the cluster model on a real mTLS port, with faults on
//! demand.
//!
//! It runs on a thread of its own, so a caller may block. A control takes effect before it returns.
//! Dropping the [`Simulator`] closes its port.

mod allocator;
mod autoscaling;
mod faults;
mod fleet_folder;
mod journal;
mod listener;
mod running_cluster;
mod service;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use allocgate_model::{Cluster, ClusterSettings, Fleet, GameServer, State};
use allocgate_net::tls::ServerTls;
use tokio::sync::watch;

use self::{
    allocator::Allocator,
    listener::{Command, Listener},
};
pub use self::{
    faults::{Fault, Health, Loss},
    fleet_folder::FleetFolder,
    journal::Received,
};

#[derive(Clone, Debug)]
pub struct SimulatorSettings {
    pub cluster: ClusterSettings,
    pub fleets: Vec<Fleet>,
    /// The agent serves the calls, in place of Agones's allocator.
    pub agent: bool,
    /// Calls wait for the next batch, which runs this often. Zero: no wait.
    pub batch_delay: Duration,
    /// Allocate for a caller that left before its batch ran, as Agones did up to 1.56.
    pub ignore_cancellation: bool,
    /// The HTTP status for "no server", as in Agones's own setting.
    pub unallocated_status: u16,
    pub max_streams: u32,
    /// Keep every request, for [`Simulator::received`]. Memory grows with calls.
    pub record: bool,
}

impl Default for SimulatorSettings {
    fn default() -> Self {
        Self {
            cluster: ClusterSettings::default(),
            fleets: Vec::new(),
            agent: false,
            batch_delay: Duration::ZERO,
            ignore_cancellation: false,
            unallocated_status: 429,
            max_streams: 250,
            record: false,
        }
    }
}

pub struct Simulator {
    allocator: Arc<Allocator>,
    listener: Listener,
    autoscaled: watch::Sender<Vec<Fleet>>,
}

impl Simulator {
    pub fn start(
        port: TcpListener,
        settings: SimulatorSettings,
        tls: watch::Receiver<Arc<ServerTls>>,
    ) -> io::Result<Self> {
        let max_streams = settings.max_streams;
        let autoscaled = watch::Sender::new(settings.fleets.clone());
        let allocator = Arc::new(Allocator::new(settings));
        let controller = autoscaling::run(allocator.clone(), autoscaled.subscribe());
        let listener = Listener::start(port, max_streams, tls, allocator.clone(), controller)?;
        Ok(Self {
            allocator,
            listener,
            autoscaled,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }
}

/// The cluster's servers.
impl Simulator {
    pub fn set_fleets(&self, fleets: Vec<Fleet>) {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.apply(fleets.clone(), now));
        self.autoscaled.send_replace(fleets);
    }

    /// Allocates every Ready server, so that the cluster answers "no server".
    pub fn fill(&self) {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.fill(now));
    }

    /// Stops the cluster's clock until [`Self::heal`]: no match ends and no server starts.
    pub fn pause(&self) {
        self.allocator.cluster.set_paused(true);
    }

    /// Shuts down the Allocated servers that `ended` picks; their fleets replace them.
    pub fn end_matches(&self, ended: impl Fn(&GameServer) -> bool) {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.end_matches(ended, now));
    }

    /// Deletes a server, in any state; its fleet replaces it.
    pub fn delete_server(&self, name: &str) {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.delete(name, now));
    }

    /// The SDK's `Ready()`. Labels, counters and lists stay as they are.
    pub fn return_to_ready(&self, name: &str) {
        self.edit_server(name, |server| server.state = State::Ready);
    }

    /// Sets the list or the counter `key` to this many players, as the game would.
    pub fn set_players(&self, name: &str, key: &str, players: u32) {
        self.edit_server(name, |server| server.set_players(key, players));
    }

    /// Any other change that a game makes to itself. Does nothing if the server is gone.
    pub fn edit_server(&self, name: &str, edit: impl FnOnce(&mut GameServer)) {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.edit(name, edit, now));
    }

    /// The servers in this state, oldest first, with their current labels.
    pub fn servers(&self, state: State) -> Vec<GameServer> {
        self.allocator.cluster.with(|cluster, now| {
            let servers = cluster.servers(now).filter(|server| server.state == state);
            servers.cloned().collect()
        })
    }

    pub fn allocated(&self) -> Vec<GameServer> {
        self.servers(State::Allocated)
    }

    /// The servers as `kubectl get gameservers -o json` lists them.
    pub fn listing(&self) -> serde_json::Value {
        self.allocator
            .cluster
            .with(|cluster, now| cluster.listing(now))
    }

    /// The fleets' sizes, as `kubectl get fleets -o json` lists them.
    pub fn fleet_listing(&self) -> serde_json::Value {
        self.allocator.cluster.with(Cluster::fleet_listing)
    }
}

/// Faults. A lookup is a request that only seeks the server with a given stamp.
impl Simulator {
    /// Gives every call but lookups this fault, until [`Self::heal`].
    pub fn fail(&self, fault: Fault) {
        self.allocator.faults.lock().allocations.always = Some(fault);
    }

    /// Gives the next `calls` calls but lookups this fault, after those that earlier uses have
    /// queued.
    pub fn fail_next(&self, calls: usize, fault: Fault) {
        self.allocator.faults.lock().allocations.queue(calls, fault);
    }

    pub fn fail_lookups(&self, fault: Fault) {
        self.allocator.faults.lock().lookups.always = Some(fault);
    }

    /// Gives this share of all calls, lookups too, one of the faults.
    pub fn fail_randomly(&self, seed: u64, share: f64, faults: Vec<Fault>) {
        self.allocator.faults.lock().randomize(seed, share, faults);
    }

    /// Lets the calls that are held now go on.
    pub fn release(&self) {
        self.allocator.release();
    }

    pub fn set_health(&self, health: Health) {
        self.allocator.faults.lock().health = health;
    }

    /// Cuts the open connections and refuses new ones. The port stays reserved.
    pub fn refuse(&self) {
        self.listener.send(Command::Refuse);
    }

    /// Reads and writes nothing, on open and new connections, as a frozen
    /// process would. What was sent meanwhile is served after [`Self::heal`].
    pub fn silence(&self) {
        self.listener.send(Command::Silence);
    }

    /// Cuts the open connections; new ones are served.
    pub fn drop_connections(&self) {
        self.listener.send(Command::DropConnections);
    }

    /// Starts a graceful close of the open connections; new ones are served.
    pub fn go_away(&self) {
        self.listener.send(Command::GoAway);
    }

    /// Ends every fault: the port answers, health is SERVING and held calls go on.
    pub fn heal(&self) {
        *self.allocator.faults.lock() = faults::Faults::default();
        self.allocator.cluster.set_paused(false);
        self.release();
        self.listener.send(Command::Revive);
    }
}

/// What the cluster has seen.
impl Simulator {
    /// Every request, in order of arrival.
    pub fn received(&self) -> Vec<Received> {
        self.allocator.journal.lock().received.clone()
    }

    /// The requests that were not lookups.
    pub fn requests(&self) -> Vec<Received> {
        let mut received = self.received();
        received.retain(|request| request.lookup.is_none());
        received
    }

    pub fn lookups(&self) -> Vec<Received> {
        let mut received = self.received();
        received.retain(|request| request.lookup.is_some());
        received
    }

    /// TCP connections so far, whether or not their handshake succeeded.
    pub fn connections_accepted(&self) -> usize {
        self.allocator.journal.lock().connections_accepted
    }

    pub fn connections_open(&self) -> usize {
        let journal = self.allocator.journal.lock();
        journal.connections_accepted - journal.connections_closed
    }

    pub fn health_checks(&self) -> usize {
        self.allocator.journal.lock().health_checks
    }
}
