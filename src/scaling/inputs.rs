//! What scaling needs from the call path, which depends on scaling and so implements these traits.

use std::time::Duration;

/// The policies that one call may use.
pub trait CallPlan {
    /// Lists them in the order in which the call would try them.
    fn candidates(&self) -> impl Iterator<Item = Candidate>;
}

#[derive(Clone, Copy, Default)]
pub struct Candidate {
    /// An index into the policies that the plan was made from.
    pub policy: usize,
    /// Candidates of a lower tier are tried first.
    pub tier: usize,
    pub weight: f64,
    /// How long the call must have waited before its latency cap allows this policy's region.
    pub within_cap_after: Duration,
    /// Whether the call asks for one selector at a time, under `allocgate-prefer: selectors`.
    pub by_selector: bool,
}

/// The connection to one policy's cluster.
pub trait Reachable: Send + Sync + 'static {
    /// Whether a call would be sent there now.
    fn is_up(&self) -> bool;
}

/// The gateway's other replicas.
pub trait Peers {
    /// Publishes this replica's document, and returns each other replica's with its age.
    /// Returns `None` if they cannot be read now.
    fn exchange(
        &self,
        own: Vec<u8>,
    ) -> impl Future<Output = Option<Vec<(Duration, Vec<u8>)>>> + Send;
}
