//! The gateway and the simulator against Agones's real controller, webhooks and allocator.
//! docs/testing.md says how to run it, and `harness` how to write a test.

#[allow(dead_code, reason = "shared with the deploy tests")]
#[path = "../deploy/api_server.rs"]
mod api_server;
#[allow(dead_code, reason = "shared with the deploy tests")]
#[path = "../deploy/chart.rs"]
mod chart;
pub mod harness;
#[allow(dead_code, reason = "shared with the end-to-end tests")]
#[path = "../e2e/tokens/issuer.rs"]
mod issuer;
#[allow(dead_code, reason = "shared with the deploy tests")]
#[path = "../deploy/pod.rs"]
mod pod;
#[path = "../deploy/programs.rs"]
mod programs;
#[path = "../deploy/prometheus.rs"]
mod prometheus;
#[allow(dead_code, reason = "shared with the deploy tests")]
#[path = "../deploy/release.rs"]
mod release;
#[allow(dead_code, reason = "shared with the deploy tests")]
#[path = "../deploy/stores.rs"]
mod stores;
#[path = "../e2e/support/mod.rs"]
pub mod support;

mod agent;
mod callers;
mod conformance;
mod deployment;
mod failed_writes;
mod guide;
mod input;
mod match_life;
mod orphans;
mod reaper;
mod replicas;
mod scaling;
mod servers;

// `#[needs(agones)]` reads these variables. Naming them here has Cargo rebuild this target, and
// no other, when they change.
const _: [Option<&str>; 2] = [option_env!("AGONES_BINS"), option_env!("AGONES_SOURCE")];
