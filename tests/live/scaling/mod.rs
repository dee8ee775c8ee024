//! The gateway as the webhook of Agones's autoscaler controller.

mod agent;
mod at_once;
mod callers;
mod fleets;
mod operations;
mod queues;
mod recipes;
mod refusals;
mod replicas;
mod rush;
mod shared;
mod status_page;

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::{harness::*, support::*};

const WAIT: &str = "allocgate-wait";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A Fleet with no servers yet, whose games take this many seconds to be Ready.
fn slow_fleet(name: &str, startup: u64) -> Value {
    let mut fleet = fleet(name, 0, json!({}));
    annotate(&mut fleet, START_SECONDS, startup);
    fleet
}

/// Gives each of a Fleet's servers an annotation.
fn annotate(fleet: &mut Value, name: &str, value: impl ToString) {
    fleet["spec"]["template"]["metadata"]["annotations"][name] = value.to_string().into();
}

async fn scaling_gateway(cluster: &LiveCluster) -> Gateway {
    let setup = Gateway::with(&[cluster.scaled_policy()]);
    setup.flag("--scaling-port=0").start().await
}

/// One cluster with one fleet, `arena`, that a gateway of its own scales.
struct Scaled {
    cluster: LiveCluster,
    gateway: Gateway,
    history: History,
}

impl Scaled {
    /// Returns once the gateway has had the fleet's first review.
    async fn start(name: &'static str, fleet: Value, query: &str) -> Self {
        let cluster = LiveCluster::start(name).await;
        let (gateway, history) = (scaling_gateway(&cluster).await, cluster.history());
        let policy = webhook(&cluster.scaling_url(&gateway, query));
        cluster.create(fleet).await;
        cluster.create(autoscaler("arena", policy)).await;
        until_fleets_report(&gateway, 1).await;
        Self {
            cluster,
            gateway,
            history,
        }
    }
}

async fn capacity(gateway: &Gateway) -> Value {
    serde_json::from_str(&gateway.get("/capacity").await.1).unwrap()
}

async fn until_fleets_report(gateway: &Gateway, count: usize) {
    eventually(&format!("{count} fleets to report"), async || {
        capacity(gateway).await["fleets"].as_array().unwrap().len() == count
    })
    .await;
}

/// Waits until Agones has had this many more answers, so that a test can say what they left alone.
async fn after_reviews(gateway: &Gateway, count: u32) {
    let reviews = || gateway.metric("allocgate_scaling_reviews_total", "status=200");
    let enough = reviews().await + f64::from(count);
    eventually(&format!("{count} more reviews"), async || {
        sleep(ms(200)).await;
        reviews().await >= enough
    })
    .await;
}

async fn until_sized(cluster: &LiveCluster, fleet: &str, replicas: u32) {
    let is_sized = |fleet: &Value| fleet["spec"]["replicas"] == replicas;
    cluster.until("fleets", fleet, "its size", is_sized).await;
}

/// A call that waits up to this many seconds for a server.
fn waiting(call: Call, wait: u64) -> Call {
    let call = call.header(WAIT, format!("{wait}s"));
    call.hang_up_after(seconds(wait) + LIMIT)
}

/// A matchmaker written for Agones's own allocator: it sends none of the gateway's headers, and
/// tries again a second after each "no server". Returns its last reply and the number of retries.
async fn retry_each_second(call: Call, patience: Duration) -> (Reply, usize) {
    retry_after(seconds(1), call, patience).await
}

async fn retry_after(pause: Duration, call: Call, patience: Duration) -> (Reply, usize) {
    let (started, mut retries) = (Instant::now(), 0);
    loop {
        let reply = call.clone().grpc().await;
        if reply.code != Code::ResourceExhausted || started.elapsed() >= patience {
            return (reply, retries);
        }
        sleep(pause).await;
        retries += 1;
    }
}

#[track_caller]
fn assert_served<'a>(replies: impl IntoIterator<Item = &'a Reply>) {
    for reply in replies {
        assert!(reply.is_allocated(), "no server: {reply:?}");
    }
}
