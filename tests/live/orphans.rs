//! Servers that a real allocator gave, and that no caller got.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::{harness::*, support::*};

const KEY: &str = "idempotency-key";

/// The Allocated servers that are not labelled orphaned.
async fn unlabelled(cluster: &LiveCluster) -> BTreeSet<String> {
    let mut servers = cluster.servers("Allocated").await;
    servers.retain(|server| server["metadata"]["labels"][ATTEMPT_LABEL] != "orphaned");
    let name = |server: &Value| server["metadata"]["name"].as_str().unwrap().into();
    servers.iter().map(name).collect()
}

#[needs(agones)]
#[tokio::test]
async fn a_party_that_agones_cut_gets_409_and_its_server_is_labelled() {
    let eu = LiveCluster::start("large-parties").await;
    let spec =
        json!({"lists": {"players": {"capacity": 2}}, "counters": {"seats": {"capacity": 2}}});
    eu.add_fleet(fleet("arena", 6, spec)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let adding = |list: &str, players: &[&str]| {
        (gateway.call()).field("lists", json!({list: {"addValues": players}}))
    };
    let three_seats = json!({"seats": {"action": "Increment", "amount": 3}});
    let three_seats = gateway.call().field("counters", three_seats);
    for call in [adding("players", &["ana", "bo", "cy"]), three_seats] {
        let keyed = call.clone().header(KEY, "match");
        for reply in [call.rest().await, keyed.grpc().await] {
            (reply.assert_status(409, Code::FailedPrecondition)).assert_says("capacity of 2");
        }
    }

    let fits = adding("players", &["ana", "bo"]).header(KEY, "match");
    let no_such_list = adding("absent", &["ana", "bo", "cy"]);
    let served = [fits.rest().await, no_such_list.rest().await];
    let served = BTreeSet::from(served.map(|reply| reply.server().to_owned()));
    eventually("the labels", async || unlabelled(&eu).await == served).await;
    assert_eq!(eu.allocated().await.len(), 6);
}

#[needs(agones)]
#[tokio::test]
async fn shutdown_goes_on_until_every_undelivered_server_is_labelled() {
    const SERVERS: usize = 24;
    let eu = LiveCluster::start("undelivered").await;
    eu.add_fleet(fleet("arena", SERVERS + 1, json!({}))).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let delivered = gateway.call().header(KEY, "delivered").grpc().await;

    // The allocator takes the attempts only after their callers have gone.
    eu.allocator.process.signal("STOP");
    let call = |key: usize| gateway.call().header(KEY, key.to_string());
    join_all((0..SERVERS).map(|key| call(key).hang_up_after(ms(700)).grpc())).await;
    eu.allocator.process.signal("CONT");
    eventually("the servers", async || eu.allocated().await.len() > SERVERS).await;

    // At two lookups a batch, these few take as long as many hundreds would.
    (gateway.set_policies(&[eu.policy().annotation("max-in-flight", "4")])).await;
    gateway.signal("TERM");
    assert!(gateway.exited().await.success());
    assert_eq!(
        unlabelled(&eu).await,
        [delivered.server().to_owned()].into()
    );
}
