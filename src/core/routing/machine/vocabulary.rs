//! What the call machine is told, and what it asks for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use allocgate_api::{Failure, Server};

use crate::routing::{Choice, Plan};

#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub connect_timeout: Duration,
    pub attempt_timeout: Duration,
    /// After an attempt that may have allocated, try no other cluster.
    pub fail_on_unknown: bool,
    /// Attempts carry a stamp, so that their servers can be looked up.
    pub stamped: bool,
}

/// The policies and the clusters' state, as one call sees them. A [`Choice`] is always from the
/// plan that was returned last.
pub trait World {
    /// What the driver needs to carry out one attempt. It outlives the policies that it came from.
    type Target;

    /// As of now.
    fn plan(&mut self) -> Result<Arc<Plan>, Failure>;
    fn is_down(&self, choice: &Choice) -> bool;
    /// `Ready` may use up a probe, so the machine goes on to try the cluster.
    fn standing(&self, now: Instant, choice: &Choice) -> Standing;
    /// How long the cluster usually takes, if it has answered lately.
    fn pace(&self, now: Instant, choice: &Choice) -> Option<Duration>;
    /// Equal for attempts that would find the same servers in one cluster.
    fn kind(&self, choice: &Choice) -> u64;
    fn target(&self, choice: &Choice) -> Self::Target;
    /// Whether the cluster of `last`, which had no server for the parts before, is to be asked for
    /// this part of the request.
    fn has_part(&self, now: Instant, last: &Self::Target, part: u8) -> bool;
    fn is_shutting_down(&self) -> bool;
}

/// What is known of a cluster before trying it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Ready,
    /// Recently empty or failing: asked after the others.
    Later,
    /// At its in-flight limit: asked last, because that means waiting for a place.
    Crowded,
    Down,
}

/// Counts from 0 within a call.
pub type AttemptId = usize;

#[derive(Debug)]
pub enum Step {
    /// Get a connection by the given time, ask `sending`, and send. Report `ended`.
    Send {
        attempt: AttemptId,
        connect_by: Instant,
    },
    /// Ask for this attempt's server by its stamp. Report `looked_up`.
    LookUp(AttemptId),
    /// This attempt's silence now counts against its cluster.
    Overdue(AttemptId),
    /// This attempt has ended. Cancel its request if that is still open.
    Close(AttemptId),
    /// Answer the caller; this comes once. Report `undelivered` if a server did not reach it.
    Reply(Result<(AttemptId, Server), Failure>),
    /// Keep this server, which came after the reply, under the call's key.
    Keep(AttemptId, Server),
    /// This attempt may have a server that this call will never hand over.
    GiveUp(AttemptId),
    /// Nothing to do before this time, unless there is something to report or the call is woken.
    Sleep(Instant),
    Done,
}
