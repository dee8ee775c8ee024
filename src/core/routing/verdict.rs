//! What a caller is told when no cluster gave it a server.

use allocgate_api::Failure;

use super::Outcome;

/// Each cluster contributes one verdict, and the first in this order wins. So the answer does not
/// depend on the order in which the clusters were tried.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    DeadlinePassed,
    /// An attempt may have allocated, and `--on-unknown-outcome=fail` forbids another.
    UnknownOutcome,
    // In the next four, a healthy cluster did not look for a server, so "no server" might be untrue.
    EarlierCallInDoubt,
    Crowded,
    Withdrawn,
    NoTimeToAsk,
    Empty,
    Contention,
    /// With the cluster's message.
    Invalid(String),
    /// A cluster was reached, and failed.
    Failed,
    #[default]
    Unreachable,
}

impl Verdict {
    /// For an attempt that gave no server.
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Empty => Self::Empty,
            Outcome::Crowded => Self::Crowded,
            Outcome::Withdrawn => Self::Withdrawn,
            Outcome::TooLate => Self::NoTimeToAsk,
            Outcome::Contention { .. } => Self::Contention,
            Outcome::Invalid(message) => Self::Invalid(message.clone()),
            Outcome::Unreachable(_) => Self::Unreachable,
            Outcome::Allocated(_)
            | Outcome::Refused(_)
            | Outcome::Returned(_)
            | Outcome::Unknown(..) => Self::Failed,
        }
    }

    /// Whether some cluster works, so that asking again later could give a server.
    pub fn is_worth_waiting(&self) -> bool {
        *self <= Self::Contention
    }
}

impl From<Verdict> for Failure {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::DeadlinePassed => {
                Self::Deadline("the deadline passed before a cluster gave a server")
            }
            Verdict::UnknownOutcome => Self::Deadline(
                "a cluster may have allocated a server, and --on-unknown-outcome=fail forbids trying another",
            ),
            Verdict::EarlierCallInDoubt => Self::Unavailable(
                "an earlier call with this idempotency-key may have allocated a server that has not been found yet; retry with the same key",
            ),
            Verdict::Crowded => {
                Self::busy("a cluster that may have servers is at its allocgate.dev/max-in-flight")
            }
            Verdict::Withdrawn => Self::busy(
                "a cluster that may have servers was too busy to allocate before the deadline; nothing was applied there",
            ),
            Verdict::NoTimeToAsk => Self::busy(
                "a cluster that may have servers went unasked, because it could not have answered before the deadline",
            ),
            Verdict::Empty => Self::NoServer,
            Verdict::Contention => Self::Contention,
            Verdict::Invalid(message) => Self::Invalid(message),
            Verdict::Failed => Self::Unavailable("no cluster gave a usable answer"),
            Verdict::Unreachable => Self::Unavailable("no cluster could be reached"),
        }
    }
}
