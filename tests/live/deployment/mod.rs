//! The chart, installed on Agones's own API server, with pods that allocate from that Agones.

#[path = "../../deploy/agent_pod.rs"]
mod agent_pod;

mod agent;
mod applied;
mod installed;
mod policy_source;
mod umbrella;
