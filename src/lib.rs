//! One mTLS endpoint that gets a game server from any of a studio's Agones clusters.
//!
//! The product is the `allocgate` binary. Nothing in this library is a stable API.

#![cfg_attr(not(feature = "production"), allow(dead_code, unused_imports))]

mod admin;
mod app;
mod auth;
mod cli;
mod edge;
mod for_scaling;
mod gateway;
mod idempotency;
#[cfg(feature = "production")]
mod kubernetes;
mod listener;
mod policy;
mod protocol;
mod reap;
mod recovery;
mod reload;
mod routing;
mod scaling;
#[cfg(feature = "production")]
mod setup;
mod simulator;
mod store;
mod telemetry;
mod tls;
mod upstream;

pub use cli::run;

/// What this project's own tests use.
#[doc(hidden)]
pub mod testing {
    pub use crate::protocol::{DESCRIPTOR_SET, pb};
    pub use crate::reap::rule as reaping;
    pub use crate::simulator::{
        Fault, Fleet, GameServer, Health, Loss, Received, Simulator, SimulatorSettings, State,
    };
    pub use crate::tls::dev::{Authority, Issued};
    pub use crate::tls::{Identity, ServerTls, Trust};
}
