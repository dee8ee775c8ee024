//! Whether a cluster's writes may be stalled, as they are while its etcd is down.
//!
//! Agones hides a server while a write to it hangs, and goes on answering "no server" from its cache. So
//! misses during a stall do not show that a match has ended. Agones writes each server that it answers
//! with, so such an answer shows that there is no stall.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use tokio::time::Instant;

/// Longer than a healthy allocator takes, and shorter than the time limit of a lookup.
const HUNG_AFTER: Duration = Duration::from_millis(2500);
/// The API server gives up on a write after 34 s.
const LONGEST_WRITE: Duration = Duration::from_secs(35);

/// It takes no lock, because every call that gets a server tells it so.
pub struct Stalls {
    created: Instant,
    /// When the route last gave a server, in milliseconds since `created`.
    served_at: AtomicU64,
    stalled_until: ArcSwapOption<Instant>,
}

impl Default for Stalls {
    fn default() -> Self {
        Self {
            created: Instant::now(),
            served_at: AtomicU64::new(0),
            stalled_until: ArcSwapOption::empty(),
        }
    }
}

impl Stalls {
    pub fn may_have_stalled_since(&self, time: Instant) -> bool {
        (self.stalled_until.load().as_deref()).is_some_and(|until| *until > time)
    }

    pub(super) fn served_at(&self) -> Instant {
        self.created + Duration::from_millis(self.served_at.load(Relaxed))
    }

    /// Returns whether that shows a stall. If other requests got servers meanwhile, only one copy of
    /// the allocator hangs.
    pub(super) fn got_no_answer(&self, sent_at: Instant) -> bool {
        let is_stalled = sent_at.elapsed() >= HUNG_AFTER && self.served_at() <= sent_at;
        if is_stalled {
            let until = Instant::now() + LONGEST_WRITE;
            self.stalled_until.store(Some(until.into()));
        }
        is_stalled
    }

    pub(super) fn got_a_server(&self, now: Instant) {
        // Reading first keeps the cache line shared between cores.
        let served_at = (now - self.created).as_millis() as u64;
        if self.served_at.load(Relaxed) < served_at {
            self.served_at.store(served_at, Relaxed);
        }
        if self.may_have_stalled_since(now) {
            self.stalled_until.store(Some(now.into()));
        }
    }
}
