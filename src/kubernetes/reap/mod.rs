//! The reaper deletes one cluster's GameServers that were allocated and will never host a match.
//!
//! - [`rule`] makes the whole decision, without I/O. Where it cannot be sure that nobody is
//!   playing, it spares the server and says why.
//! - A deletion applies only to the version of the server that was judged.

mod reaper;
mod report;
pub mod rule;
mod sources;
mod survey;
mod watched;

pub use self::{
    reaper::{Reaper, Settings},
    sources::Sources,
};
