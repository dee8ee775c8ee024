//! The chart, installed on Agones's own API server, with pods that allocate from that Agones.

mod applied;
mod installed;
mod policy_source;
mod umbrella;
