//! Every decision about where a call goes next.
//!
//! Nothing here touches a socket, a clock or a metric: time and randomness are arguments, so
//! tests drive the same code on a virtual clock.

pub mod absence;
mod breaker;
mod empty_memory;
mod lines;
mod machine;
mod order;
mod outcome;
mod pace;
mod placement;
mod plan;
mod served_memory;
pub mod timing;

pub use breaker::Breaker;
pub use empty_memory::EmptyMemory;
pub use lines::Lines;
pub use machine::{Attempt, AttemptId, Machine, Rules, Standing, Step, Wait, World};
pub use outcome::{Evidence, Found, Outcome};
pub use pace::Pace;
pub use placement::Placement;
pub use plan::{Choice, LeftOut, Plan};
pub use served_memory::ServedMemory;

#[cfg(test)]
mod tests;
