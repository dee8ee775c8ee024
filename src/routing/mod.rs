//! Every decision about where a call goes next.
//!
//! Nothing here touches a socket, a clock or a metric: time and randomness are arguments, so
//! tests drive the same code on a virtual clock.

mod breaker;
mod empty_memory;
mod failover;
mod order;
mod placement;
mod plan;
mod waiting_line;

pub use breaker::Breaker;
pub use empty_memory::EmptyMemory;
pub use failover::{
    Answer, AttemptId, Failover, OVERDUE, Rules, Sighting, Standing, Step, Verdict,
};
pub use placement::Placement;
pub use plan::{LeftOut, Plan};
pub use waiting_line::WaitingLine;

#[cfg(test)]
mod tests;
