//! The real call path on tokio's paused clock.
//!
//! Real gateways, with their keys, joins, releases, recovery and store, call clusters that run the
//! simulator's model in memory. Only the sockets are left out, so minutes pass in milliseconds.
//! [`Scenario::run`] checks the [`invariants`] on every run.

mod bench;
mod caller;
mod cluster;
mod invariants;
mod scenario;
mod store;
mod tests;

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

pub use self::{
    bench::{Bench, policy, unanswered},
    caller::{Call, Caller, Then},
    cluster::{BATCH, Fault, Request, SimulatedCluster, Speed},
    scenario::{Change, RULES, Run, Scenario},
    store::SimulatedStore,
};

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The time of day, moving with the paused clock.
pub fn wall_clock() -> SystemTime {
    static ORIGIN: LazyLock<(SystemTime, Instant)> =
        LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let ((time, instant), now) = (*ORIGIN, Instant::now());
    time + (now - instant) - (instant - now)
}
