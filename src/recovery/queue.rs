//! Bounds what is pending and paces the lookups. Each cluster has its own share of the queue, its
//! own rate and its own slots, so a dead one holds up no other.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::{Doubt, Pending};
use crate::protocol::Stamp;

pub const MAX_PER_CLUSTER: usize = 10_000;
const MAX_PENDING: usize = 50_000;
/// Fifty lookups a second. A lookup costs the allocator as much as an allocation.
pub const SPACING: Duration = Duration::from_millis(20);
pub const MAX_AT_ONCE: usize = 32;

pub struct Queue {
    state: Mutex<State>,
    gauge: IntGauge,
}

#[derive(Default)]
struct State {
    stamps: HashSet<Stamp>,
    /// Each with the number of tickets that use it.
    lanes: HashMap<String, (Arc<Lane>, usize)>,
}

struct Lane {
    cluster: String,
    slots: Semaphore,
    next_start: Mutex<Instant>,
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
    pub fn new(gauge: IntGauge) -> Self {
        Self {
            state: Mutex::default(),
            gauge,
        }
    }

    pub fn admit(self: &Arc<Self>, doubt: &Doubt) -> Result<Ticket, Refused> {
        let cluster = &doubt.place.cluster;
        let mut state = self.state.lock();
        if state.stamps.contains(&doubt.stamp) {
            return Err(Refused::Duplicate);
        }
        let in_lane = state.lanes.get(cluster).map_or(0, |(_, tickets)| *tickets);
        if state.stamps.len() >= MAX_PENDING || in_lane >= MAX_PER_CLUSTER {
            return Err(Refused::Full);
        }
        state.stamps.insert(doubt.stamp);
        self.gauge.inc();
        let (lane, tickets) = state.lanes.entry(cluster.clone()).or_insert_with(|| {
            let lane = Lane {
                cluster: cluster.clone(),
                slots: Semaphore::new(MAX_AT_ONCE),
                next_start: Mutex::new(Instant::now()),
            };
            (Arc::new(lane), 0)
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
                .map(|(cluster, (_, tickets))| (cluster.clone(), *tickets))
                .collect(),
        }
    }
}

impl Ticket {
    /// Waits, first come first served, until a lookup may start. Hold the result while it runs.
    pub async fn turn(&self) -> SemaphorePermit<'_> {
        let slot = self
            .lane
            .slots
            .acquire()
            .await
            .expect("the semaphore is never closed");
        let start = {
            let mut next_start = self.lane.next_start.lock();
            let start = Instant::now().max(*next_start);
            *next_start = start + SPACING;
            start
        };
        sleep_until(start).await;
        slot
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.stamps.remove(&self.stamp);
        self.queue.gauge.dec();
        if let Some((_, tickets)) = state.lanes.get_mut(&self.lane.cluster) {
            *tickets -= 1;
            if *tickets == 0 {
                state.lanes.remove(&self.lane.cluster);
            }
        }
    }
}
