//! The reaper deletes one cluster's GameServers that were allocated and will never host a match.
//!
//! - [`rule`] makes the whole decision, without I/O. Where it cannot be sure that nobody is
//!   playing, it spares the server and says why.
//! - A deletion applies only to the version of the server that was judged.

#[cfg(feature = "production")]
mod game_server;
#[cfg(feature = "production")]
mod reaper;
#[cfg(feature = "production")]
mod report;
pub mod rule;
#[cfg(feature = "production")]
mod sources;
#[cfg(feature = "production")]
mod survey;

#[cfg(feature = "production")]
pub use self::{
    reaper::{Reaper, Settings},
    sources::Sources,
};
