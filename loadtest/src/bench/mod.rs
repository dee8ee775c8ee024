//! Benchmarks: they start a canned backend and a proxy on loopback, and measure the proxy.
//!
//! Load goes only to processes started here. A comparison is a ratio within one run
//! wherever it can be. A run with failed calls is reported as an error and gives no figure.

mod chart;
mod compare;
mod feature;
mod gateway;
mod parts;
mod peers;
mod process;
mod procfs;
mod redis;
mod report;
mod rig;
mod samples;
mod soak;
mod subject;

pub use self::{
    compare::{CompareArgs, compare},
    soak::{SoakArgs, soak},
};
