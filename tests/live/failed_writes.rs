//! Agones's allocator loses a server from its cache when a write to it fails.

use crate::{harness::*, support::*};

/// The allocator loses a running match by this.
async fn break_writes(eu: &LiveCluster) {
    eu.fail_writes("true").await;
    let any_match = json!([{"gameServerState": "ALLOCATED"}]);
    let write = eu.call().field("gameServerSelectors", any_match);
    eventually("writes to fail", async || {
        !write.clone().grpc().await.is_allocated()
    })
    .await;
}

#[needs(agones)]
#[tokio::test]
async fn no_match_is_called_ended_while_writes_fail_or_afterwards() {
    let eu = LiveCluster::start("failed-writes").await;
    eu.add_fleet(fleet("arena", 4, json!({}))).await;
    let second_copy = LiveAllocator::start(&[]).await;
    let both = vec![eu.allocator.endpoint(), second_copy.endpoint()];
    let gateway = Gateway::start(&[eu.policy().connection("allocationEndpoints", both)]).await;
    let keyed = || gateway.call().header("idempotency-key", "match");
    let plain = || gateway.call().grpc();
    let (found, joined, released, _) = tokio::join!(keyed().grpc(), plain(), plain(), plain());
    let look_for = async |began: &Reply| find(gateway.call(), &handle_of(began), Via::Tonic).await;
    let join = || gateway.call().header(HANDLE, handle_of(&joined));

    break_writes(&eu).await;
    let handle = handle_of(&released);
    let (find, join_in_outage, release) = tokio::join!(
        look_for(&found),
        join().grpc(),
        release(gateway.call(), &handle, Via::Tonic),
    );
    for reply in [find, join_in_outage] {
        let is_for_now = matches!(reply.code, Code::Unavailable | Code::DeadlineExceeded);
        assert!(is_for_now, "{reply:?}");
    }
    assert_eq!(release.code, Code::Ok, "{release:?}");

    eu.allow_writes().await;
    (eu.until_server(released.server(), "its label", is_orphaned)).await;
    assert_eq!(look_for(&found).await.server(), found.server());
    assert_eq!(join().grpc().await.server(), joined.server());
    assert_eq!(keyed().grpc().await.server(), found.server());
}

#[needs(agones)]
#[tokio::test]
async fn a_server_that_the_allocator_has_lost_is_found_even_with_a_short_batch_pause() {
    let flags = ["--allocation-batch-wait-time=10ms"];
    let eu = LiveCluster::start_with("lost-server", &flags).await;
    eu.add_fleet(fleet("arena", 1, json!({}))).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let began = gateway.call().grpc().await;
    break_writes(&eu).await;
    eu.allow_writes().await;
    let any_match = json!([{"gameServerState": "ALLOCATED"}]);
    let direct = eu.call().field("gameServerSelectors", any_match);
    assert_eq!(direct.grpc().await.code, Code::ResourceExhausted);
    let found = find(gateway.call(), &handle_of(&began), Via::Tonic).await;
    assert_eq!(found.server(), began.server());
}

#[needs(agones)]
#[tokio::test]
async fn a_ready_server_that_the_allocator_has_lost_goes_to_a_waiting_call() {
    let eu = LiveCluster::start("lost-ready").await;
    eu.add_fleet(fleet("arena", 2, json!({}))).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.call().grpc().await.server();
    break_writes(&eu).await;
    assert!(!eu.call().grpc().await.is_allocated());
    eu.allow_writes().await;
    assert_eq!(eu.call().grpc().await.code, Code::ResourceExhausted);
    let waiting = gateway.call().header("allocgate-wait", "45s");
    waiting.deadline(ms(50_000)).grpc().await.server();
}
