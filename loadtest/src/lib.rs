//! A load generator for allocgate, and the benchmarks built on it.
//!
//! The gateway is only ever run as a program and called over sockets: no code is
//! shared with it, so a mistake on the wire cannot cancel out.

mod backend;
mod batched;
mod bench;
mod cli;
mod error;
mod generator;
mod pki;
mod tls;
mod wire;

pub use cli::run;

/// What this crate's own tests build their servers from.
#[doc(hidden)]
pub mod testing {
    pub use crate::backend::{Behavior, serve};
    pub use crate::pki::Pki;
}
