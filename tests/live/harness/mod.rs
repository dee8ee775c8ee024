//! What live tests are made of. `use crate::{harness::*, support::*}`, then:
//!
//! ```ignore
//! #[needs(agones)]
//! #[tokio::test]
//! async fn a_player_joins() {
//!     let eu = LiveCluster::start("joins-eu").await;
//!     eu.add_fleet(fleet("arena", 2, json!({"lists": {"players": {"capacity": 4}}}))).await;
//!     let gateway = Gateway::start(&[eu.policy()]).await;
//!     let reply = gateway.call().rest().await;
//!     eu.sdk(reply.server()).await.add_value("players", "ana").await;
//!     let reaper = eu.reap(&["--players=list:players"]).await;
//! }
//! ```
//!
//! One Agones serves all the tests, which run one after another. Each [`LiveCluster`] is a
//! Kubernetes namespace with an allocator process, so its name must be unique in the suite.
//! Gateways and Redis are those of `support`.

mod agent;
mod agones;
mod api;
mod autoscaler;
mod cluster;
mod history;
mod node;
mod relay;
mod sandbox;
mod sdk;

pub use self::{
    agent::LiveAgent,
    agones::{Agones, agones_source, read_agones_objects},
    api::Api,
    autoscaler::{autoscaler, webhook},
    cluster::{LiveAllocator, LiveCluster, Reaper, fleet, is_orphaned},
    history::History,
    node::{MATCH_SECONDS, ON_NODE, RESERVES, START_SECONDS, add_node},
    relay::Relay,
    sdk::Sdk,
};
