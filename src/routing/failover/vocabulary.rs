//! What the failover machine is told, and what it asks for.

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub connect_timeout: Duration,
    /// After an attempt that may have allocated, try no other cluster.
    pub fail_on_unknown: bool,
    /// Attempts carry a stamp, so that their servers can be looked up.
    pub stamped: bool,
}

/// Counts from 0 within a call.
pub type AttemptId = usize;

/// How an attempt ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Allocated,
    Empty,
    Contention,
    /// The cluster called the request invalid.
    Invalid,
    /// The cluster turned the call down for a reason of its own, and allocated nothing.
    Refused,
    /// No place came free under the cluster's in-flight limit, so it was not asked.
    Crowded,
    /// No connection could be made.
    Unreachable,
    /// A connection gave the request back unread. Another may well take it.
    Returned,
    /// The request was sent and may have allocated.
    Unknown,
}

/// How a lookup by stamp ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sighting {
    Found,
    Miss,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Get a connection by the given time and send the request. Report `sent`, then `answered`.
    Try {
        attempt: AttemptId,
        policy: usize,
        connect_by: Instant,
    },
    /// Ask for this attempt's server by its stamp. Report `looked_up`.
    LookUp(AttemptId),
    /// This attempt has had its share of the time: look for its server while waiting on.
    Overdue(AttemptId),
    /// Nothing to do before this time, unless there is something to report.
    Wait(Instant),
    Finish(Verdict),
}

/// In the order of precedence, so that the end does not depend on the order tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allocated,
    DeadlinePassed,
    /// An attempt may have allocated, and the rules forbid another.
    UnknownOutcome,
    /// A healthy cluster was not asked, so "no server" might be untrue.
    Crowded,
    Empty,
    Contention,
    Invalid,
    Unreachable,
}
