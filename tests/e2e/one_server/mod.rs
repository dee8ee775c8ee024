//! One match, one server: whatever a cluster allocated is handed over, replayable or labelled,
//! and what was handed over is never labelled.

mod backfill;
mod balancers;
mod busy_clusters;
mod chaos;
mod chaos_later;
mod crowds;
mod handles;
mod joins;
mod keys;
mod large_parties;
mod misses;
mod recovery;
mod redis;
mod releases;
mod replicas;
mod servers;
mod upgrade;

use crate::support::*;

const KEY: &str = "idempotency-key";
const UNKNOWN: &str = "allocgate_unknown_outcomes_total";
const PENDING: &str = "allocgate_recoveries_pending";
const STORE_UP: &str = "allocgate_idempotency_store_up";

fn orphans(cluster: &Cluster) -> Vec<String> {
    let orphans = cluster
        .allocated()
        .into_iter()
        .filter(GameServer::is_orphaned);
    orphans.map(|server| server.name).collect()
}

async fn wait_for_orphans(cluster: &Cluster, count: usize) {
    eventually("servers to be labelled", async || {
        orphans(cluster).len() == count
    })
    .await;
}

async fn wait_for_requests(cluster: &Cluster, count: usize) {
    eventually("attempts to arrive", async || {
        cluster.requests().len() >= count
    })
    .await;
}

/// Makes a call that the cluster allocates for and holds the answer to, and hangs up on it.
async fn hang_up(gateway: &Gateway, cluster: &Cluster, call: Call, via: Via) {
    let cancelled = async || {
        gateway
            .find_metric("allocgate_requests_total", "code=Canceled")
            .await
    };
    let (requests, before) = (cluster.requests().len(), cancelled().await.unwrap_or(0.0));
    cluster.fail_next(1, Fault::HoldAnswer);
    let caller = tokio::spawn(call.via(via));
    wait_for_requests(cluster, requests + 1).await;
    caller.abort();
    eventually("the hang-up to be noticed", async || {
        cancelled().await > Some(before)
    })
    .await;
}

/// Shutdown looks once more for every pending attempt, so no label can come after this.
async fn stop(gateway: &Gateway) {
    gateway.signal("TERM");
    assert!(gateway.exited().await.success());
}
