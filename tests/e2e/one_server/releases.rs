//! Releases while policies, rights and the store change.

use super::*;

#[needs(grpcurl)]
#[tokio::test]
async fn a_release_waits_for_the_right_cluster_when_another_has_taken_its_name() {
    let (old, new) = (Cluster::start("eu", 1), Cluster::start("eu", 1));
    let gateway = Gateway::start(&[old.policy()]).await;
    let handle = handle_of(&gateway.call().grpc().await);
    gateway.set_policies(&[new.policy()]).await;
    old.refuse();
    find(gateway.call(), &handle, Via::Tonic)
        .await
        .assert_status(503, Code::Unavailable);
    let released = release(gateway.call(), &handle, Via::Tonic).await;
    assert_eq!(released.code, Code::Ok);
    old.heal();
    wait_for_orphans(&old, 1).await;
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_joined_server_is_not_released_through_a_new_address_or_after_an_untracked_join() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let handle = handle_of(&gateway.call().grpc().await);
    let untracked = Gateway::with(&[eu.policy()]).flag("--track-attempts=false");
    let untracked = untracked.start().await;
    let joined = untracked.call().header(HANDLE, &handle).grpc().await;
    joined.server();

    let by_name = eu.endpoint().replace("127.0.0.1", "localhost");
    let moved = eu.policy().connection("allocationEndpoints", [by_name]);
    for replica in [gateway, Gateway::start(&[moved]).await] {
        release(replica.call(), &handle, Via::Tonic)
            .await
            .assert_status(409, Code::FailedPrecondition);
    }
    assert!(orphans(&eu).is_empty());
}

#[needs(redis)]
#[tokio::test]
async fn a_release_that_redis_missed_frees_its_key_when_redis_is_back() {
    let story = async |(fail_open, code)| {
        let (eu, redis) = (Cluster::start("eu", 2), Redis::start().await);
        let gateway = Gateway::with(&[eu.policy()])
            .flag(redis.flag())
            .flag(format!("--idempotency-fail-open={fail_open}"));
        let gateway = gateway.start().await;
        let call = gateway.call().header(KEY, "match");
        let first = call.clone().grpc().await;
        redis.signal("STOP");
        let released = release(gateway.call(), &handle_of(&first), Via::Tonic).await;
        assert_eq!(released.code, code);
        redis.signal("CONT");
        eventually("the key to give another server", async || {
            let next = call.clone().grpc().await;
            next.is_allocated() && next.server() != first.server()
        })
        .await;
    };
    futures_util::future::join_all([(false, Code::Unavailable), (true, Code::Ok)].map(story)).await;
}

#[needs(redis)]
#[tokio::test]
async fn a_backfilled_server_whose_record_has_no_handle_is_not_called_ended() {
    let (eu, redis) = (Cluster::start("eu", 1), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()]).flag(redis.flag());
    let gateway = gateway.start().await;
    let call = gateway.call().header(KEY, "match");
    let first = call.clone().grpc().await;
    // A replay waits until the first call has made its last write.
    call.clone().grpc().await.server();
    let name = &redis.keys("allocgate:key:*").await[0];
    let body = redis.cli(&["HGET", name, "body"]).await;
    let as_in_format_1 = body.replace("\"handle\"", "\"unknown\"");
    redis.cli(&["HSET", name, "body", &as_in_format_1]).await;
    let allocated = json!([{"gameServerState": "ALLOCATED"}]);
    let backfill = gateway.call().field("gameServerSelectors", allocated);
    backfill.grpc().await.server();

    release(call.clone(), "", Via::Tonic)
        .await
        .assert_status(409, Code::FailedPrecondition);
    assert_eq!(call.grpc().await.server(), first.server());
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_caller_that_is_shut_out_cannot_use_a_key() {
    let clients = "clients: [{name: a, match: {}, namespaces: []}]";
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::with(&[eu.policy()]).file("clients.yaml", clients);
    let gateway = gateway.flag("--clients-file=clients.yaml").start().await;
    let call = gateway.call().header(KEY, "match");
    let (found, released) = tokio::join!(
        find(call.clone(), "", Via::Tonic),
        release(call, "", Via::Tonic)
    );
    found.assert_status(403, Code::PermissionDenied);
    released.assert_status(403, Code::PermissionDenied);
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_caller_that_has_lost_the_namespace_cannot_use_the_key_of_any_kind_of_call() {
    let clients =
        |namespace| format!("clients: [{{name: a, match: {{}}, namespaces: [{namespace}]}}]");
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::with(&[eu.policy()]).file("clients.yaml", clients("default"));
    let gateway = gateway.flag("--clients-file=clients.yaml").start().await;
    let keyed = |key| gateway.call().header(KEY, key);
    let handle = handle_of(&keyed("match").grpc().await);
    keyed("join").header(HANDLE, &handle).grpc().await.server();
    let backfill = handles::backfill(&gateway).header(KEY, "backfill");
    backfill.grpc().await.server();
    find(keyed("backfill"), "", Via::Tonic).await.server();

    write(gateway.path("clients.yaml"), clients("canary"));
    eventually("the rights to go", async || {
        find(gateway.call(), &handle, Via::Tonic).await.code == Code::PermissionDenied
    })
    .await;
    for key in ["match", "join", "backfill"] {
        let found = find(keyed(key), "", Via::Tonic).await;
        found.assert_status(403, Code::PermissionDenied);
        let released = release(keyed(key), "", Via::Tonic).await;
        released.assert_status(403, Code::PermissionDenied);
    }
}
