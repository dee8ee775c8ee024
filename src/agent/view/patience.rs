//! How long a call puts up with a server's queue.
//!
//! Calls that cannot share a write make a queue slow, while other servers may stand idle. So:
//!
//! 1. A call passes over each server whose queue would take over half a second.
//! 2. If that leaves no server, it doubles its patience until one is left.
//! 3. If a queue slows down later, the calls at its end choose again, unless they had no choice.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Patience = Patience(Duration::from_millis(500));
/// The least time that a write is expected to take. A new queue has no pace of its own yet.
const QUICKEST_WRITE: Duration = Duration::from_millis(10);

/// The longest wait that a call accepts.
#[derive(Clone, Copy, PartialEq)]
pub struct Patience(Duration);

impl Default for Patience {
    fn default() -> Self {
        FIRST
    }
}

impl Patience {
    pub fn accepts(self, wait: Duration) -> bool {
        wait <= self.0
    }

    pub fn doubled(self) -> Self {
        Self(2 * self.0)
    }

    /// Whether a call that chose its server with this patience gives up its place at the end of a
    /// queue that now takes this long.
    pub fn leaves_at(self, wait: Duration) -> bool {
        self == FIRST && !self.accepts(wait)
    }
}

/// How fast one queue is written. It includes the races that were lost to other writers.
pub struct Pace {
    since: Instant,
    writes: u32,
}

impl Pace {
    pub fn from_now() -> Self {
        Self {
            since: Instant::now(),
            writes: 0,
        }
    }

    pub fn count_write(&mut self) {
        self.writes += 1;
    }

    pub fn time_for(&self, writes: u32) -> Duration {
        writes * (self.since.elapsed() / self.writes.max(1)).max(QUICKEST_WRITE)
    }
}
