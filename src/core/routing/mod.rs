//! The rules for where a call goes: plans, their order, time budgets and verdicts, and what calls
//! have lately learnt about each cluster.
//!
//! Nothing here touches a socket or a metric. The functions are told the time, except for the drop
//! guards of the wait queues.

mod availability;
mod breaker;
mod order;
mod outcome;
mod pace;
mod placement;
mod plan;
pub mod timing;
mod verdict;

pub use availability::{Availability, Kind, Position, QueuedAttempt, Ticket, Words};
pub use breaker::Breaker;
pub use order::Order;
pub use outcome::{Evidence, Outcome};
pub use pace::Pace;
pub use placement::Placement;
pub use plan::{Choice, LeftOut, Plan};
pub use timing::Rules;
pub use verdict::Verdict;

#[cfg(test)]
mod tests;
