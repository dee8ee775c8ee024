//! The chart, the Kubernetes policy source and the monitoring files, against the real programs.

mod agent_pod;
mod api_server;
mod chart;
mod pod;
mod programs;
mod prometheus;
mod release;
mod stores;
#[path = "../e2e/support/mod.rs"]
pub mod support;

mod agent;
mod agent_reuse;
mod autoscaling;
mod from_outside;
mod install;
mod mesh;
mod monitoring;
mod plain_apply;
mod policy_watch;
mod reaper;
mod rendering;
mod reused_values;
mod running;
mod setup;
mod tokens;
mod umbrella;
mod valkey;
mod values;
