//! Bounds what is pending, and paces the lookups.
//!
//! Each cluster has one lane for attempts and another for releases. A lane has its own share of the
//! queue and its own rate. So a dead cluster holds up no other, and releases, of which callers can
//! send any number, hold up no lost answer.
//!
//! Within a lane, the lookups most likely to find a server go first. While a cluster fails them, it
//! gets one a second, so that an outage uses up no attempt's search.
//!
//! A real release looks like a made-up one until it has been looked up. So while the cluster answers,
//! a release's first lookup does not wait for the lane. Such lookups share requests instead.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use allocgate_api::Stamp;
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Pending;
use crate::lookup::{SentAttempt, Tally};
use crate::routing::{Breaker, Evidence};

pub const MAX_PER_LANE: usize = 10_000;
/// For all attempts together, and again for all releases.
const MAX_PENDING: usize = 50_000;
/// A lane has room for this many even when dead clusters have used that up.
const MIN_PER_LANE: usize = 1000;
/// How many lookups of one release may skip the lane, so that a flaky cluster gets few bursts.
const SKIPS: usize = 3;
/// Fifty lookups a second. A lookup costs the allocator as much as an allocation.
pub const SPACING: Duration = Duration::from_millis(20);
const SPACING_WHILE_FAILING: Duration = Duration::from_secs(1);
const FAILURES_TO_SLOW_DOWN: u32 = 3;
pub const MAX_AT_ONCE: usize = 32;
/// At shutdown there is no spacing. This many in each batch are about what an allocator can serve.
const MAX_AT_ONCE_AT_SHUTDOWN: usize = 128;

pub struct Queue {
    state: Mutex<State>,
    job_ended: Notify,
    gauge: IntGauge,
    runtime: Handle,
    closing: CancellationToken,
}

#[derive(Default)]
struct State {
    /// The stamps of attempts, and those of releases, each with the signal that makes its job look at once.
    stamps: [HashMap<Stamp, Arc<Notify>>; 2],
    /// Each with the number of its jobs, and the task that gives out its slots.
    lanes: HashMap<LaneId, (Arc<Lane>, usize, AbortOnDropHandle<()>)>,
    jobs_made: u64,
    /// How many jobs are for a server that is known to have existed.
    known_servers: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LaneId {
    cluster: String,
    /// A policy edit can point a name at other endpoints, and the old ones may be dead.
    endpoints: Vec<String>,
    is_for_releases: bool,
}

/// The strongest evidence goes first, then the newest attempt, then the oldest job.
type Priority = (u8, Reverse<SystemTime>, u64);

struct Lane {
    id: LaneId,
    waiting: Mutex<BTreeMap<Priority, oneshot::Sender<OwnedSemaphorePermit>>>,
    arrived: Notify,
    breaker: Breaker,
    /// Notified when the breaker closes.
    answers_again: Notify,
}

/// The right to one lookup.
pub struct Slot<'j> {
    lane: &'j Lane,
    _permit: Option<OwnedSemaphorePermit>,
}

pub enum Refused {
    Duplicate,
    Full,
}

/// One search's place in the queue, which is given back on drop.
pub struct Job {
    queue: Arc<Queue>,
    lane: Arc<Lane>,
    stamp: Stamp,
    number: u64,
    is_for_known_server: bool,
    skips_made: AtomicUsize,
    /// Notified if the attempt is submitted again, because its answer has come after all.
    pub server_is_known: Arc<Notify>,
}

impl Queue {
    pub fn new(gauge: IntGauge, closing: CancellationToken) -> Self {
        Self {
            state: Mutex::default(),
            job_ended: Notify::new(),
            gauge,
            runtime: Handle::current(),
            closing,
        }
    }

    pub fn admit(self: &Arc<Self>, attempt: &SentAttempt) -> Result<Job, Refused> {
        let id = LaneId {
            cluster: attempt.place.cluster.clone(),
            endpoints: attempt.place.endpoints.clone(),
            is_for_releases: attempt.released,
        };
        let State {
            stamps,
            lanes,
            jobs_made,
            known_servers,
        } = &mut *self.state.lock();
        let is_for_known_server = attempt.evidence == Evidence::Server;
        if let Some(server_is_known) = stamps.iter().find_map(|it| it.get(&attempt.stamp)) {
            if is_for_known_server && !attempt.released {
                server_is_known.notify_one();
            }
            return Err(Refused::Duplicate);
        }
        let stamps = &mut stamps[usize::from(id.is_for_releases)];
        let in_lane = lanes.get(&id).map_or(0, |(_, jobs, _)| *jobs);
        if in_lane >= MAX_PER_LANE || in_lane >= MIN_PER_LANE && stamps.len() >= MAX_PENDING {
            return Err(Refused::Full);
        }
        let server_is_known = stamps.entry(attempt.stamp).or_default().clone();
        self.gauge.inc();
        let (lane, jobs, _) = lanes.entry(id.clone()).or_insert_with(|| {
            let lane = Arc::new(Lane {
                id,
                waiting: Mutex::default(),
                arrived: Notify::new(),
                breaker: Breaker::new(FAILURES_TO_SLOW_DOWN),
                answers_again: Notify::new(),
            });
            let task = self
                .runtime
                .spawn(lane.clone().give_slots(self.closing.clone()));
            (lane, 0, AbortOnDropHandle::new(task))
        });
        *jobs += 1;
        *jobs_made += 1;
        *known_servers += usize::from(is_for_known_server);
        Ok(Job {
            queue: self.clone(),
            lane: lane.clone(),
            stamp: attempt.stamp,
            number: *jobs_made,
            is_for_known_server,
            skips_made: AtomicUsize::new(0),
            server_is_known,
        })
    }

    pub async fn until_ended(&self, stamp: Stamp) {
        let has_job = || (self.state.lock().stamps.iter()).any(|it| it.contains_key(&stamp));
        while let job_ended = self.job_ended.notified()
            && has_job()
        {
            job_ended.await;
        }
    }

    pub fn has_known_servers(&self) -> bool {
        self.state.lock().known_servers > 0
    }

    pub fn pending(&self) -> Pending {
        let mut pending = Pending::default();
        for (id, (_, jobs, _)) in &self.state.lock().lanes {
            pending.total += jobs;
            *pending.by_cluster.entry(id.cluster.clone()).or_default() += jobs;
        }
        pending
    }
}

impl Lane {
    /// Ends when the lane's last job is dropped.
    async fn give_slots(self: Arc<Self>, closing: CancellationToken) {
        let slots = Arc::new(Semaphore::new(MAX_AT_ONCE));
        closing
            .run_until_cancelled(self.give(&slots, SPACING))
            .await;
        slots.add_permits(MAX_AT_ONCE_AT_SHUTDOWN - MAX_AT_ONCE);
        self.give(&slots, Duration::ZERO).await;
    }

    async fn give(&self, slots: &Arc<Semaphore>, spacing: Duration) {
        while let Ok(permit) = slots.clone().acquire_owned().await {
            let Some(next) = self.next() else {
                self.arrived.notified().await;
                continue;
            };
            let given = Instant::now();
            if next.send(permit).is_ok() {
                sleep(spacing).await;
                while self.breaker.is_open() && given.elapsed() < SPACING_WHILE_FAILING {
                    sleep(SPACING).await;
                }
            }
        }
    }

    async fn permit(&self, priority: Priority) -> OwnedSemaphorePermit {
        let (give, given) = oneshot::channel();
        self.waiting.lock().insert(priority, give);
        self.arrived.notify_one();
        given.await.expect("a lane outlives its jobs")
    }

    async fn until_it_answers(&self) {
        let answers_again = self.answers_again.notified();
        if self.breaker.is_open() {
            answers_again.await;
        }
    }

    fn next(&self) -> Option<oneshot::Sender<OwnedSemaphorePermit>> {
        let mut waiting = self.waiting.lock();
        // While lookups fail, any job may go next. The first may be failing for a reason of its
        // own, such as its namespace.
        let among = if self.breaker.is_open() {
            waiting.len()
        } else {
            1
        };
        let priority = *waiting.keys().nth(fastrand::choice(0..among)?)?;
        waiting.remove(&priority)
    }
}

impl Job {
    pub async fn slot(&self, attempt: &SentAttempt, tally: &Tally) -> Slot<'_> {
        let strength = match attempt.evidence {
            // A server that was known to exist and has been missed since has probably ended.
            Evidence::Server if tally.misses == 0 => 0,
            Evidence::Server | Evidence::Silence => 1,
            Evidence::Interruption | Evidence::Error => 2,
        };
        let lane = &self.lane;
        let priority = (strength, Reverse(attempt.sent_at), self.number);
        let may_skip =
            attempt.released && tally.misses == 0 && self.skips_made.load(Relaxed) < SKIPS;
        let _permit = tokio::select! {
            biased;
            () = lane.until_it_answers(), if may_skip => {
                self.skips_made.fetch_add(1, Relaxed);
                None
            }
            permit = lane.permit(priority) => Some(permit),
        };
        Slot { lane, _permit }
    }
}

impl Slot<'_> {
    pub fn end(self, was_answered: bool) {
        if !was_answered {
            self.lane.breaker.failed(Instant::now());
        } else if self.lane.breaker.succeeded() {
            self.lane.answers_again.notify_waiters();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let (mut state, id) = (self.queue.state.lock(), &self.lane.id);
        state.stamps[usize::from(id.is_for_releases)].remove(&self.stamp);
        state.known_servers -= usize::from(self.is_for_known_server);
        self.queue.gauge.dec();
        self.queue.job_ended.notify_waiters();
        if let Some((_, jobs, _)) = state.lanes.get_mut(id) {
            *jobs -= 1;
            if *jobs == 0 {
                state.lanes.remove(id);
            }
        }
    }
}
