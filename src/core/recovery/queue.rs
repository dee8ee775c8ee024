//! Bounds what is pending and paces the lookups. Each cluster has its own share of the queue, its
//! own rate and its own slots, so a dead one holds up no other.
//!
//! The lookups most likely to find a server go first. While a cluster fails them, it gets one a
//! second, so that an outage uses up no attempt's search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocgate_api::Stamp;
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Doubt, Pending};
use crate::routing::{Breaker, Evidence};

pub const MAX_PER_CLUSTER: usize = 10_000;
const MAX_PENDING: usize = 50_000;
/// Fifty lookups a second. A lookup costs the allocator as much as an allocation.
pub const SPACING: Duration = Duration::from_millis(20);
const SPACING_WHILE_FAILING: Duration = Duration::from_secs(1);
const FAILURES_TO_SLOW_DOWN: u32 = 3;
pub const MAX_AT_ONCE: usize = 32;

pub struct Queue {
    state: Mutex<State>,
    gauge: IntGauge,
    runtime: Handle,
}

#[derive(Default)]
struct State {
    stamps: HashSet<Stamp>,
    /// Each with the number of tickets that use it, and the task that gives out its turns.
    lanes: HashMap<String, (Arc<Lane>, usize, AbortOnDropHandle<()>)>,
}

/// The strongest evidence first, and then the newest attempt.
type Priority = (u8, Reverse<SystemTime>, Stamp);

struct Lane {
    cluster: String,
    waiting: Mutex<BTreeMap<Priority, oneshot::Sender<OwnedSemaphorePermit>>>,
    arrived: Notify,
    breaker: Breaker,
}

/// The right to one lookup.
pub struct Turn<'t> {
    lane: &'t Lane,
    _slot: OwnedSemaphorePermit,
}

pub enum Refused {
    Duplicate,
    Full,
}

/// A place in the queue, given back on drop.
pub struct Ticket {
    queue: Arc<Queue>,
    lane: Arc<Lane>,
    stamp: Stamp,
}

impl Queue {
    pub fn new(gauge: IntGauge, runtime: Handle) -> Self {
        Self {
            state: Mutex::default(),
            gauge,
            runtime,
        }
    }

    pub fn admit(self: &Arc<Self>, doubt: &Doubt) -> Result<Ticket, Refused> {
        let cluster = &doubt.place.cluster;
        let mut state = self.state.lock();
        if state.stamps.contains(&doubt.stamp) {
            return Err(Refused::Duplicate);
        }
        let in_lane = state
            .lanes
            .get(cluster)
            .map_or(0, |(_, tickets, _)| *tickets);
        if state.stamps.len() >= MAX_PENDING || in_lane >= MAX_PER_CLUSTER {
            return Err(Refused::Full);
        }
        state.stamps.insert(doubt.stamp);
        self.gauge.inc();
        let (lane, tickets, _) = state.lanes.entry(cluster.clone()).or_insert_with(|| {
            let lane = Arc::new(Lane {
                cluster: cluster.clone(),
                waiting: Mutex::default(),
                arrived: Notify::new(),
                breaker: Breaker::new(FAILURES_TO_SLOW_DOWN),
            });
            let task = self.runtime.spawn(lane.clone().give_turns());
            (lane, 0, AbortOnDropHandle::new(task))
        });
        *tickets += 1;
        Ok(Ticket {
            queue: self.clone(),
            lane: lane.clone(),
            stamp: doubt.stamp,
        })
    }

    pub fn pending(&self) -> Pending {
        let state = self.state.lock();
        let lanes = state.lanes.iter();
        Pending {
            total: state.stamps.len(),
            by_cluster: lanes
                .map(|(cluster, (_, tickets, _))| (cluster.clone(), *tickets))
                .collect(),
        }
    }
}

impl Lane {
    /// Ends when the lane's last ticket is dropped.
    async fn give_turns(self: Arc<Self>) {
        let slots = Arc::new(Semaphore::new(MAX_AT_ONCE));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Some(next) = self.next() else {
                self.arrived.notified().await;
                continue;
            };
            let given = Instant::now();
            if next.send(slot).is_ok() {
                sleep(SPACING).await;
                while self.breaker.is_open() && given.elapsed() < SPACING_WHILE_FAILING {
                    sleep(SPACING).await;
                }
            }
        }
    }

    fn next(&self) -> Option<oneshot::Sender<OwnedSemaphorePermit>> {
        let mut waiting = self.waiting.lock();
        // The first may be failing for a reason of its own, such as its namespace.
        let among = if self.breaker.is_open() {
            waiting.len()
        } else {
            1
        };
        let priority = *waiting.keys().nth(fastrand::choice(0..among)?)?;
        waiting.remove(&priority)
    }
}

impl Ticket {
    pub async fn turn(&self, doubt: &Doubt) -> Turn<'_> {
        let strength = match doubt.evidence {
            Evidence::Server => 0,
            Evidence::Silence => 1,
            Evidence::Interruption | Evidence::Error => 2,
        };
        let (give, given) = oneshot::channel();
        let priority = (strength, Reverse(doubt.sent_at), self.stamp);
        self.lane.waiting.lock().insert(priority, give);
        self.lane.arrived.notify_one();
        Turn {
            lane: &self.lane,
            _slot: given.await.expect("a lane outlives its tickets"),
        }
    }
}

impl Turn<'_> {
    pub fn end(self, answered: bool) {
        if answered {
            self.lane.breaker.succeeded();
        } else {
            self.lane.breaker.failed(Instant::now().into_std());
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.stamps.remove(&self.stamp);
        self.queue.gauge.dec();
        if let Some((_, tickets, _)) = state.lanes.get_mut(&self.lane.cluster) {
            *tickets -= 1;
            if *tickets == 0 {
                state.lanes.remove(&self.lane.cluster);
            }
        }
    }
}
