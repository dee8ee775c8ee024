//! The FleetAutoscaler webhook, with curl and with simulated clusters as its callers.

mod demand;
mod recipes;
mod reviews;
mod shared;
mod unmatched;

use std::ops::RangeInclusive;

use aws_lc_rs::digest::{SHA256, digest};
use tokio::task::JoinHandle;

use crate::support::*;

pub const SCALING_PORT: &str = "--scaling-port=0";
const ROOMY: &str = "max=1000";
const CALLS: &str = "allocgate_fleet_calls_total";

fn token(cluster: &str) -> String {
    format!("s3cret-of-{cluster}")
}

fn sha256(token: &str) -> String {
    hex::encode(digest(&SHA256, token.as_bytes()))
}

pub fn scaled(cluster: &Cluster) -> Policy {
    with_token(cluster.policy(), &cluster.name)
}

fn with_token(policy: Policy, cluster: &str) -> Policy {
    policy.annotation("scaling-token-sha256", &sha256(&token(cluster)))
}

async fn start(policies: &[Policy]) -> Gateway {
    Gateway::with(policies).flag(SCALING_PORT).start().await
}

/// As Agones writes it, for a fleet with no server starting.
fn review_of(fleet: &str, allocated: u32, ready: u32) -> Value {
    let status = json!({
        "replicas": allocated + ready, "readyReplicas": ready, "reservedReplicas": 0,
        "allocatedReplicas": allocated, "players": null, "counters": {}, "lists": null,
    });
    let request = json!({"uid": "u-1", "name": fleet, "namespace": "default", "status": status});
    json!({"request": request, "response": null})
}

/// A review of the cluster's fleet, which has its name and no servers.
pub fn review(gateway: &Gateway, cluster: &str, query: &str) -> Call {
    unsigned(gateway, query)
        .json(review_of(cluster, 0, 0))
        .arguments(&["--user", &format!("{cluster}:{}", token(cluster))])
}

fn unsigned(gateway: &Gateway, query: &str) -> Call {
    let call = Call::to(None, gateway.scaling).anonymous();
    call.path(&format!("/autoscale?{query}"))
}

pub async fn replicas(review: Call) -> u64 {
    let reply = review.via(Via::CurlHttp1).await;
    let replicas = reply.json["response"]["replicas"].as_u64();
    replicas.unwrap_or_else(|| panic!("{reply:?}"))
}

/// A burst of calls gets a server each. It is no rate, so the forecast adds only a few to those.
#[track_caller]
fn assert_within(servers: u64, range: RangeInclusive<u64>) {
    assert!(range.contains(&servers), "{servers} is not in {range:?}");
}

async fn capacity(gateway: &Gateway) -> Value {
    serde_json::from_str(&gateway.get("/capacity").await.1).unwrap()
}

async fn fleets(gateway: &Gateway) -> Vec<Value> {
    let page = capacity(gateway).await;
    page["fleets"].as_array().unwrap().clone()
}

/// `/capacity` on the callers' port.
fn capacity_for_caller(gateway: &Gateway) -> Call {
    let call = gateway.call().path("/capacity");
    call.raw("").arguments(&["-X", "GET"])
}

fn selecting(gateway: &Gateway, labels: Value) -> Call {
    let selectors = json!([{"matchLabels": labels}]);
    gateway.call().field("gameServerSelectors", selectors)
}

/// Until the fleets, in the order of their clusters' names, have this many calls waiting.
async fn until_waiting(gateway: &Gateway, expected: &[u64]) {
    eventually(&format!("{expected:?} waiting"), async || {
        let fleets = fleets(gateway).await;
        let waiting = fleets.iter().map(|fleet| &fleet["waiting"]);
        waiting
            .map(Value::as_u64)
            .eq(expected.iter().copied().map(Some))
    })
    .await;
}

fn wait(call: Call, calls: usize) -> JoinHandle<Vec<Reply>> {
    tokio::spawn(call.header("allocgate-wait", "2m").burst(calls))
}
