//! What the edge calls: allocations, finds, releases and lists, and the state that they share.
//!
//! To follow one allocation from top to bottom, start at [`call`].

mod admission;
mod call;
mod handles;
mod matches;
mod options;
mod retries;
mod snapshot;
mod wait_limit;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use allocgate_api::{Failure, Handle, Server, Status, StatusTable};
use allocgate_config::{auth::Principal, policy::PolicySet, reload::Routing};
use allocgate_scaling::{Capacity, Scaling};
use allocgate_telemetry::{Metrics, Observer, Protocol};
use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use tokio::sync::Semaphore;

use self::{admission::Admission, handles::Handles, retries::Retries, wait_limit::WaitLimit};
pub use self::{
    handles::Inquiry,
    matches::Matches,
    options::{check_header_name, check_header_value, request_id},
    snapshot::Snapshot,
};
use crate::{
    idempotency::Keys,
    queues::{QueueCollector, Queues, Rule},
    recovery::Recovery,
    routing::Rules,
    upstream::{Pool, RouteSpec, Upstreams},
};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub statuses: StatusTable,
    pub rules: Rules,
    pub total_timeout: Duration,
    pub max_wait: Duration,
    pub remember_empty: Duration,
    pub max_in_flight: usize,
}

pub struct Gateway {
    pub settings: Settings,
    pub metrics: Arc<Metrics>,
    pub upstreams: Arc<Upstreams>,
    pub keys: Arc<Keys>,
    pub recovery: Arc<Recovery>,
    pub observer: Observer,
    /// `None` without `--scaling-port`.
    pub scaling: Option<Arc<Scaling>>,
    pool: Pool,
    snapshot: Arc<ArcSwap<Snapshot>>,
    admission: Admission,
    wait_limit: WaitLimit,
    retries: Retries,
    handles: Handles,
    lists: Semaphore,
    shutting_down: AtomicBool,
}

/// A call as the edge hands it over.
pub struct Incoming<'a> {
    pub protocol: Protocol,
    pub arrived: Instant,
    pub principal: &'a Principal,
    pub headers: &'a HeaderMap,
    /// The `AllocationRequest`, or why the edge could not read one.
    pub message: Result<Bytes, Failure>,
}

/// The other end of a call.
pub trait Caller: Send {
    /// Ready once the caller has hung up.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Whether the caller has hung up by now. This arranges no wake-up.
    fn is_gone(&mut self) -> bool {
        self.poll_gone(&mut Context::from_waker(Waker::noop()))
            .is_ready()
    }

    /// Whether the reply was queued.
    fn reply(&mut self, reply: Reply<'_>) -> bool;

    /// Waits for the reply to leave. `false` only if the caller certainly cannot have all of it.
    fn written(&mut self) -> impl Future<Output = bool> + Send;
}

pub struct Reply<'a> {
    pub result: Result<&'a Success, Status>,
    pub attempts: usize,
    pub request_id: &'a HeaderValue,
    /// The name of the queue that applied to the call.
    pub queue: Option<&'a HeaderValue>,
}

#[derive(Clone)]
pub struct Success {
    pub server: Server,
    pub cluster: HeaderValue,
    /// An earlier call with the same key allocated it.
    pub replayed: bool,
    pub handle: Option<Handle>,
}

impl Gateway {
    pub fn new(
        settings: Settings,
        metrics: Arc<Metrics>,
        upstreams: Arc<Upstreams>,
        keys: Arc<Keys>,
        recovery: Arc<Recovery>,
        observer: Observer,
        scaling: Option<Arc<Scaling>>,
    ) -> Arc<Self> {
        let snapshot = Arc::<ArcSwap<Snapshot>>::default();
        let scraped = snapshot.clone();
        let queue_series = QueueCollector::new(move || scraped.load().queues.clone());
        (metrics.registry().register(Box::new(queue_series))).expect("metric names used once");
        Arc::new(Self {
            pool: Pool::new(
                settings.rules.connect_timeout,
                metrics.tls_refusals().clone(),
            ),
            snapshot,
            admission: Admission::new(settings.max_in_flight, metrics.registry()),
            retries: Retries::new(),
            handles: Handles::new(metrics.registry()),
            lists: Semaphore::new(matches::MAX_LISTS),
            shutting_down: AtomicBool::new(false),
            wait_limit: WaitLimit::new(settings.max_in_flight.div_ceil(2), metrics.registry()),
            settings,
            metrics,
            upstreams,
            keys,
            recovery,
            observer,
            scaling,
        })
    }

    pub fn publish_routing(&self, routing: Routing) {
        let local_policy = [snapshot::local_policy()];
        let policies = routing.policies.all().iter().zip(&routing.access);
        let specs = self
            .pool
            .replace(policies.chain(local_policy.iter().zip(&routing.local)));
        self.publish(routing.policies.clone(), &specs);
    }

    /// `specs` has one entry for each policy, and then one for `--local-allocator` if that is set.
    pub fn publish(&self, policies: Arc<PolicySet>, specs: &[RouteSpec<'_>]) {
        let snapshot = Snapshot::new(policies, self.upstreams.replace(specs));
        if let Some(scaling) = &self.scaling {
            scaling.publish(snapshot.policies.all(), &snapshot.routes);
        }
        (self.snapshot).rcu(|old| snapshot.with_queues(old.queues.clone()));
    }

    pub fn publish_queues(&self, rules: &[Rule]) {
        let queues = Arc::new(Queues::new(rules, &self.snapshot.load().queues));
        self.snapshot.rcu(|old| old.with_queues(queues.clone()));
    }

    pub fn capacity(&self) -> Capacity {
        (self.scaling.as_ref()).map_or_else(Capacity::default, |scaling| scaling.capacity())
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    /// Calls that have found no server, and wait for one.
    pub fn waiting(&self) -> u64 {
        self.wait_limit.queueing()
    }

    /// Ends the waits that shutdown does not sit out.
    pub fn end_long_waits(&self) {
        self.shutting_down.store(true, Relaxed);
    }

    fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Relaxed)
    }

    /// This includes calls that have been answered and still wait for a late attempt.
    pub fn in_flight(&self) -> usize {
        self.admission.in_flight()
    }
}
