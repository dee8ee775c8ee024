//! What we believe about how long Agones takes, and how a call spends its time because of that.

use std::time::Duration;

use tokio::time::Instant;

/// An idle allocator answers within one 500 ms batch. A lookup any sooner after an attempt can
/// overtake it.
pub const ONE_BATCH: Duration = Duration::from_millis(600);
/// A call that left a cluster any sooner would only leak servers.
pub const TWO_BATCHES: Duration = Duration::from_millis(1100);
/// The slowest answer of a healthy allocator in a burst.
pub const BURST_ANSWER: Duration = Duration::from_millis(1600);
/// About twice the slowest answer. From here on, silence counts against the cluster.
pub const OVERDUE: Duration = Duration::from_secs(3);
/// With a slow API server, Agones has allocated 10.6 s after its caller left.
pub const LATEST_ALLOCATION: Duration = Duration::from_secs(15);

/// The operator's settings for attempts.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub connect_timeout: Duration,
    pub attempt_timeout: Duration,
    /// After an attempt that may have allocated, try no other cluster.
    pub fail_on_unknown: bool,
    /// Attempts carry a stamp, so that their servers can be looked up.
    pub stamped: bool,
}

impl Rules {
    /// How long a call looks for the server of a lost answer. That is time for two lookups, or for
    /// four if the call may not fail over.
    pub fn search_time(&self) -> Duration {
        Duration::from_millis(if self.fail_on_unknown { 3900 } else { 1500 })
    }
}

/// When a call stops waiting for one cluster, and also tries the next.
///
/// The cluster gets half of the time that is left, within [`TWO_BATCHES`] and `at_most`. It gets all
/// of the time if the rest would be too short for another cluster to answer.
pub fn hedge_time(now: Instant, deadline: Instant, at_most: Duration) -> Instant {
    unless_too_late(
        now + TWO_BATCHES.max((deadline - now) / 2).min(at_most),
        deadline,
    )
}

/// The same for an agent that was told to begin its write by `write_by`, or else to refuse. If it
/// is silent after that, the write is on its way, and gets half of the time that is left again.
pub fn hedge_time_after_write(write_by: Instant, deadline: Instant, at_most: Duration) -> Instant {
    unless_too_late(
        write_by + ((deadline - write_by) / 2).min(at_most),
        deadline,
    )
}

/// A write that begins after this might take its seats when the caller has gone.
pub fn last_time_to_write(now: Instant, deadline: Instant) -> Instant {
    deadline - ONE_BATCH.min((deadline - now) / 2)
}

fn unless_too_late(hedge: Instant, deadline: Instant) -> Instant {
    match hedge + ONE_BATCH / 2 <= deadline {
        true => hedge,
        false => deadline,
    }
}
