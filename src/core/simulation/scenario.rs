//! A scenario's clusters, replicas, callers and changes, and the record of running it.

use std::{
    ops::Range,
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use allocgate_api::{Failure, StatusTable};
use allocgate_config::policy::{Policy, PolicySet};
use allocgate_model::GameServer;
use allocgate_telemetry::{Metrics, Observer, UnknownResult};
use futures_util::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::{
    Call, Caller, Fault, Request, SimulatedCluster, SimulatedStore, Speed, Then,
    bench::{counted, policy},
    invariants, ms, seconds,
};
use crate::{
    gateway::{self, Gateway},
    idempotency::{self, Keys},
    recovery::Recovery,
    routing::Rules,
    store::{Memory, Store},
    upstream::{Allocator, RouteSpec, Upstreams},
};

pub const RULES: Rules = Rules {
    connect_timeout: Duration::from_secs(2),
    attempt_timeout: Duration::from_secs(10),
    fail_on_unknown: false,
    stamped: true,
};
pub const WATCH_INTERVAL: u64 = 100;
const ORPHAN_AFTER: Duration = Duration::from_secs(60);

static STATUSES: LazyLock<StatusTable> = LazyLock::new(|| {
    StatusTable::new(
        StatusCode::TOO_MANY_REQUESTS,
        StatusCode::SERVICE_UNAVAILABLE,
    )
});

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Change {
    Add(usize),
    EndMatches,
    Drain(bool),
    MaxInFlight(Option<u32>),
    /// The cluster's policy now leads to this other cluster.
    Repoint(usize),
    /// The policy now has the second endpoint of its cluster, in place of the first.
    NewEndpoint,
    /// Only requests to the first endpoint fail: its reads in one way, and its writes in another.
    FailOldEndpoint(Option<Fault>, Option<Fault>),
    /// Only the policy's `clusterName` changes.
    Rename,
    /// Health checks say so. It may answer requests all the same.
    Down(bool),
    Fail(Option<Fault>),
    FailNext(Fault),
    FailLookups(Option<Fault>),
    /// Only the lookups that would label a server fail.
    FailLabels(Option<Fault>),
    /// Agones's allocator cannot write, and loses from its cache what it tries to write.
    FailWrites(bool),
    PauseStore(u64),
    SlowStore(u64),
    WipeStore,
    EndLongWaits,
    /// The last step of a shutdown, after the calls have ended.
    ShutDown,
}

#[derive(Clone)]
pub struct Scenario {
    pub rules: Rules,
    pub max_in_flight: usize,
    pub remember_empty: Duration,
    /// How long a replica keeps a route that has left the policies. Zero is as if it had restarted.
    pub retention: Duration,
    /// `None` is one replica with its keys in memory. Any number of them share a store.
    pub replicas: Option<usize>,
    /// Policy `n` leads to cluster `n`.
    pub policies: Vec<Policy>,
    pub speeds: Vec<Speed>,
    pub callers: Vec<Caller>,
    /// When, and to which cluster.
    pub changes: Vec<(u64, usize, Change)>,
}

/// What happened, as the callers and the clusters saw it.
pub struct Run {
    pub calls: Vec<Call>,
    pub clusters: Vec<ClusterRecord>,
    pub abandoned: usize,
    pub shut_down_at: Option<u64>,
    /// In bytes. It is measured only in a shared store.
    pub largest_record: usize,
}

pub struct ClusterRecord {
    pub requests: Vec<Request>,
    pub resyncs: usize,
    pub ready: Vec<(u64, usize)>,
    /// When some replica was skipping it, because its breaker had opened on silence.
    pub shunned_at: Vec<u64>,
    /// Once keys have expired and recovery has finished.
    pub allocated: Vec<GameServer>,
}

/// A gateway, and its connections to both endpoints of every cluster.
type Replica = (Arc<Gateway>, Vec<[Arc<dyn Allocator>; 2]>);
/// The cluster to which a policy leads, and by which of its endpoints.
type Lead = (usize, usize);

/// A scenario that is running.
pub struct World {
    pub calls: Mutex<Vec<Call>>,
    pub tasks: TaskTracker,
    clusters: Vec<Arc<SimulatedCluster>>,
    replicas: Vec<Replica>,
    store: Arc<Store>,
}

impl Scenario {
    /// Empty clusters, each in a tier of its own.
    pub fn new(speeds: &[Speed]) -> Self {
        let tier = |at: usize| Policy {
            priority: at as u32,
            ..policy(&at.to_string())
        };
        Self {
            rules: RULES,
            max_in_flight: 10_000,
            remember_empty: seconds(1),
            retention: Duration::ZERO,
            replicas: None,
            policies: Vec::from_iter((0..speeds.len()).map(tier)),
            speeds: speeds.to_vec(),
            callers: Vec::new(),
            changes: Vec::new(),
        }
    }

    pub fn at(mut self, at: u64, cluster: usize, change: Change) -> Self {
        self.changes.push((at, cluster, change));
        self
    }

    /// Adds so many callers, one each millisecond from the caller's own time on.
    pub fn call(mut self, count: u64, caller: Caller) -> Self {
        let nth = |nth| Caller {
            at: caller.at + nth,
            ..caller.clone()
        };
        self.callers.extend((0..count).map(nth));
        self
    }

    pub fn run(&self, seed: u64) -> Run {
        fastrand::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let run = runtime.block_on(self.play());
        invariants::check(self, &run, seed);
        run
    }

    async fn play(&self) -> Run {
        let (world, start) = (Arc::new(World::new(self)), Instant::now());
        let mut changes = self.changes.clone();
        changes.sort_by_key(|(at, ..)| *at);
        let (mut policies, mut leads_to) = (
            self.policies.clone(),
            Vec::from_iter((0..self.policies.len()).map(|cluster| (cluster, 0))),
        );
        world.publish(&policies, &leads_to);
        // The callers begin when this task first sleeps, and so after the changes at time zero.
        let callers = self.callers.iter().cloned().enumerate();
        let callers = Vec::from_iter(
            callers.map(|(by, caller)| tokio::spawn(caller.play(by, world.clone()))),
        );
        let watching = tokio::spawn(world.clone().watch_breakers());
        let mut shut_down_at = None;
        for (at, index, change) in changes {
            if at > 0 {
                sleep_until(start + ms(at)).await;
            }
            match change {
                Change::Drain(drain) => policies[index].drain = drain,
                Change::MaxInFlight(limit) => policies[index].max_in_flight = limit,
                Change::Rename => policies[index].cluster_name.push('x'),
                Change::Repoint(other) => leads_to[index] = (other, 0),
                Change::NewEndpoint => leads_to[index].1 = 1,
                _ => {
                    world.change(index, change).await;
                    shut_down_at =
                        shut_down_at.or((change == Change::ShutDown).then(|| world.now()));
                    continue;
                }
            }
            world.publish(&policies, &leads_to);
        }
        join_all(callers).await.into_iter().for_each(Result::unwrap);
        watching.abort();
        world.tasks.close();
        world.tasks.wait().await;

        for (index, policy) in policies.iter_mut().enumerate() {
            policy.max_in_flight = None;
            world.change(index, Change::Fail(None)).await;
            world.change(index, Change::FailLookups(None)).await;
        }
        world.publish(&policies, &leads_to);
        sleep(ORPHAN_AFTER + seconds(15)).await;
        while world
            .gateways()
            .any(|gateway| gateway.recovery.pending().total > 0)
        {
            sleep(seconds(10)).await;
        }
        world.record(shut_down_at)
    }
}

impl World {
    fn new(scenario: &Scenario) -> Self {
        let speeds = scenario.speeds.iter().enumerate();
        let clusters = Vec::from_iter(
            speeds.map(|(at, speed)| SimulatedCluster::new(&format!("c{at}"), *speed)),
        );
        let store = Arc::new(match scenario.replicas {
            Some(_) => Store::Simulated(SimulatedStore::default()),
            None => Store::Memory(Memory::default()),
        });
        let replica = |_| {
            let connections = clusters
                .iter()
                .map(|it| [it.allocator(), it.second_allocator()]);
            (replica(scenario, &store), connections.collect())
        };
        Self {
            calls: Mutex::default(),
            tasks: TaskTracker::new(),
            replicas: (0..scenario.replicas.unwrap_or(1)).map(replica).collect(),
            clusters,
            store,
        }
    }

    fn publish(&self, policies: &[Policy], leads_to: &[Lead]) {
        for (gateway, connections) in &self.replicas {
            let spec = |(policy, &(to, endpoint)): (_, &Lead)| RouteSpec {
                policy,
                allocator: Ok(connections[to][endpoint].clone()),
                local: false,
            };
            let specs = Vec::from_iter(policies.iter().zip(leads_to).map(spec));
            gateway.publish(Arc::new(PolicySet::new(policies.to_vec())), &specs);
            gateway.upstreams.tidy();
            // The replica has been running for a while, so it knows how fast each cluster is.
            for (route, (to, _)) in gateway
                .snapshot()
                .routes
                .iter()
                .zip(leads_to)
                .filter(|_| self.now() == 0)
            {
                let usual = match self.clusters[*to].speed {
                    Speed::Steady(takes) | Speed::Agent(takes) => takes,
                    Speed::Batched(_) => 300,
                };
                route.cluster.pace.answered(Instant::now(), ms(usual));
            }
        }
    }

    async fn watch_breakers(self: Arc<Self>) {
        loop {
            sleep(ms(WATCH_INTERVAL)).await;
            for snapshot in self.gateways().map(Gateway::snapshot) {
                for (route, cluster) in snapshot.routes.iter().zip(&self.clusters) {
                    if route.cluster.is_hanging() && route.is_down() {
                        cluster.state().shunned_at.push(self.now());
                    }
                }
            }
        }
    }

    async fn change(&self, index: usize, change: Change) {
        let cluster = &self.clusters[index];
        match (change, &*self.store) {
            (Change::Add(servers), _) => cluster.add_servers(servers),
            (Change::EndMatches, _) => cluster.end_matches(),
            (Change::Down(is_down), _) => cluster.state().is_down = is_down,
            (Change::FailWrites(fails), _) => cluster.state().fails_writes = fails,
            (Change::Fail(fault), _) => cluster.state().fault = fault,
            (Change::FailNext(fault), _) => cluster.state().next_faults.push_back(fault),
            (Change::FailLookups(fault), _) => cluster.state().lookup_fault = fault,
            (Change::FailLabels(fault), _) => cluster.state().label_fault = fault,
            (Change::FailOldEndpoint(reads, writes), _) => {
                let mut state = cluster.state();
                (state.first_read_fault, state.first_write_fault) = (reads, writes);
            }
            (Change::PauseStore(time), Store::Simulated(store)) => store.pause(ms(time)),
            (Change::SlowStore(time), Store::Simulated(store)) => *store.latency.lock() = ms(time),
            (Change::WipeStore, Store::Simulated(store)) => store.lose_data(),
            (Change::EndLongWaits, _) => self.gateways().for_each(Gateway::end_long_waits),
            (Change::ShutDown, _) => {
                for gateway in self.gateways() {
                    gateway.keys.shut_down();
                    gateway.recovery.shut_down().await;
                }
            }
            (change, _) => panic!("{change:?} does not apply to this world"),
        }
    }

    fn record(&self, shut_down_at: Option<u64>) -> Run {
        let record = |cluster: &Arc<SimulatedCluster>| {
            let (allocated, state) = (cluster.allocated(), cluster.state());
            ClusterRecord {
                requests: state.requests.clone(),
                resyncs: state.resyncs,
                ready: state.ready.clone(),
                shunned_at: state.shunned_at.clone(),
                allocated,
            }
        };
        let abandoned = |gateway: &Gateway| counted(&gateway.metrics, UnknownResult::Abandoned);
        Run {
            calls: self.calls.lock().clone(),
            clusters: self.clusters.iter().map(record).collect(),
            abandoned: self.gateways().map(abandoned).sum(),
            shut_down_at,
            largest_record: match &*self.store {
                Store::Simulated(store) => store.largest_record.load(Relaxed),
                _ => 0,
            },
        }
    }

    fn gateways(&self) -> impl Iterator<Item = &Gateway> {
        self.replicas.iter().map(|(gateway, _)| &**gateway)
    }

    pub fn any_replica(&self) -> Arc<Gateway> {
        self.replicas[fastrand::usize(..self.replicas.len())]
            .0
            .clone()
    }

    fn now(&self) -> u64 {
        self.clusters[0].now()
    }

    /// Returns the call's position in the run.
    pub fn begin(&self, caller: &Caller, by: usize, then: Option<Then>) -> usize {
        let mut calls = self.calls.lock();
        calls.push(Call {
            caller: caller.clone(),
            by,
            then,
            party: Vec::new(),
            arrived: self.now(),
            reply: None,
            handle: None,
        });
        calls.len() - 1
    }

    pub fn end(&self, index: usize, result: Result<String, String>) {
        self.calls.lock()[index].reply = Some((self.now(), result));
    }

    /// What a caller is told for this failure.
    pub fn message(failure: Failure) -> String {
        STATUSES.status(failure).message
    }
}

fn replica(scenario: &Scenario, store: &Arc<Store>) -> Arc<Gateway> {
    let metrics = Metrics::new();
    let upstreams = Upstreams::new(scenario.retention, metrics.clone());
    let shared = store.is_shared().then(|| store.clone());
    let recovery = Arc::new(Recovery::start(upstreams.clone(), metrics.clone(), shared));
    let key_settings = idempotency::Settings {
        ttl: seconds(600),
        orphan_after: ORPHAN_AFTER,
        fail_open: false,
    };
    let keys = Keys::start(
        store.clone(),
        recovery.clone(),
        &key_settings,
        metrics.registry(),
    );
    let settings = gateway::Settings {
        statuses: *STATUSES,
        rules: scenario.rules,
        total_timeout: seconds(30),
        max_wait: seconds(600),
        remember_empty: scenario.remember_empty,
        max_in_flight: scenario.max_in_flight,
    };
    let observer = Observer::start(false, metrics.registry()).unwrap();
    Gateway::new(
        settings,
        metrics,
        upstreams,
        Arc::new(keys.unwrap()),
        recovery,
        observer,
        None,
    )
}

impl Run {
    pub fn allocations(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| call.then.is_none())
    }

    pub fn cluster_of(server: &str) -> usize {
        server[1..server.find('-').unwrap()].parse().unwrap()
    }

    /// When each allocation that got a server did, and from which cluster.
    pub fn served(&self) -> Vec<(u64, usize)> {
        Vec::from_iter(
            self.allocations()
                .filter_map(|call| Some((call.replied_at(), Self::cluster_of(call.server()?)))),
        )
    }

    /// This also checks that every allocation was served.
    pub fn last_served(&self) -> u64 {
        assert_eq!(self.failures(), [""; 0]);
        self.served().into_iter().max().unwrap().0
    }

    /// The messages of the allocations that got no server.
    pub fn failures(&self) -> Vec<&str> {
        let results = self.allocations().flat_map(|call| &call.reply);
        Vec::from_iter(results.filter_map(|(_, result)| result.as_ref().err().map(String::as_str)))
    }

    pub fn failed_with(&self, failure: Failure) -> usize {
        self.allocations()
            .filter(|call| call.failed_with(failure.clone()))
            .count()
    }

    /// Every request that is no lookup, with its cluster, in the order of sending.
    pub fn attempts(&self) -> Vec<(usize, &Request)> {
        let all = self.clusters.iter().enumerate();
        let all = all.flat_map(|(index, cluster)| {
            cluster.requests.iter().map(move |request| (index, request))
        });
        let mut attempts = Vec::from_iter(all.filter(|(_, request)| !request.is_lookup));
        attempts.sort_by_key(|(_, request)| (request.at, request.answered_at.unwrap_or(u64::MAX)));
        attempts
    }

    pub fn asked(&self, cluster: usize, during: Range<u64>) -> usize {
        let requests = self.clusters[cluster].requests.iter();
        requests
            .filter(|request| !request.is_lookup && during.contains(&request.at))
            .count()
    }

    /// When each server was labelled an orphan.
    pub fn labelled(&self) -> Vec<u64> {
        let requests = self.clusters.iter().flat_map(|cluster| &cluster.requests);
        let hits = requests.filter(|request| request.labels && request.server.is_some());
        Vec::from_iter(hits.filter_map(|request| request.answered_at))
    }
}
