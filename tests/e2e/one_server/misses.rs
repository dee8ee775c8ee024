//! What a miss proves, and what it must not cost.

use futures_util::future::join_all;

use super::*;

const UPDATE_FAILED: &str = "could not update the selected GameServer";

#[needs(redis)]
#[tokio::test]
async fn misses_in_another_cluster_of_the_same_name_give_a_key_no_second_server() {
    let (old, new, redis) = (
        Cluster::start("eu", 2),
        Cluster::start("eu", 2),
        Redis::start().await,
    );
    let replica = |cluster: &Cluster| {
        let gateway = Gateway::with(&[cluster.policy()]).flag(redis.flag());
        gateway.flag("--on-unknown-outcome=fail").start()
    };
    let (before_the_edit, after_the_edit) = tokio::join!(replica(&old), replica(&new));
    // After this error an attempt cannot allocate for long, so misses soon count.
    old.fail_next(1, Fault::Lose(Loss::Unavailable));
    old.fail_lookups(Fault::Drop(Loss::Reset));
    let call = |gateway: &Gateway| gateway.call().header(KEY, "match").grpc();
    (call(&before_the_edit).await).assert_status(504, Code::DeadlineExceeded);

    // Two misses in its own cluster would clear an attempt of this age.
    while old.requests()[0].at.elapsed() < ms(18_000) {
        (call(&after_the_edit).await).assert_status(504, Code::DeadlineExceeded);
        tokio::time::sleep(ms(200)).await;
    }
    assert!(new.lookups().len() > 2 && new.requests().is_empty());

    old.heal();
    after_the_edit.set_policies(&[old.policy()]).await;
    assert_eq!(
        call(&after_the_edit).await.server(),
        old.allocated()[0].name
    );
    assert_eq!(old.allocated().len(), 1);
}

#[tokio::test]
async fn recovery_outlasts_contention_under_any_code() {
    let story = async |code: Code| {
        let eu = Cluster::start("eu", 1);
        let gateway = Gateway::start(&[eu.policy()]).await;
        eu.fail_next(1, Fault::Lose(Loss::UpdateConflict));
        eu.fail(Fault::status(Code::ResourceExhausted as u32, NO_SERVER));
        eu.fail_lookups(Fault::status(code as u32, UPDATE_FAILED));
        assert!(!gateway.call().grpc().await.is_allocated());
        // Three misses would end the search.
        eventually("a fifth lookup", async || eu.lookups().len() >= 5).await;
        eu.heal();
        wait_for_orphans(&eu, 1).await;
    };
    join_all([Code::Unknown, Code::Internal, Code::Aborted].map(story)).await;
}

#[tokio::test]
async fn contention_under_the_code_internal_opens_no_breaker() {
    let (eu, us) = (Cluster::start("eu", 5), Cluster::start("us", 15));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    eu.fail(Fault::status(Code::Internal as u32, UPDATE_FAILED));
    for reply in gateway.call().burst(10).await {
        assert_eq!(reply.cluster(), "us");
    }
    eu.heal();
    for reply in gateway.call().burst(5).await {
        assert_eq!(reply.cluster(), "eu");
    }
}

#[tokio::test]
async fn a_join_that_has_missed_still_has_its_resends() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = gateway.call().grpc().await;
    eu.fail_next(2, Fault::status(Code::ResourceExhausted as u32, NO_SERVER));
    eu.fail_next(2, Fault::contention());
    let joined = gateway
        .call()
        .header(HANDLE, handle_of(&first))
        .grpc()
        .await;
    assert_eq!((joined.server(), joined.attempts()), (first.server(), 5));
}

#[tokio::test]
async fn a_join_gets_no_more_time_for_asking_to_wait() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--max-wait=10m")
        .flag("--remote-allocation-timeout=10m")
        .flag("--total-remote-allocation-timeout=3s");
    let gateway = gateway.start().await;
    let handle = handle_of(&gateway.call().grpc().await);
    eu.fail(Fault::Hang);
    eu.fail_lookups(Fault::Hang);
    let join = gateway.call().header(HANDLE, handle);
    let reply = join.header("allocgate-wait", "10m").grpc().await;
    reply.assert_status(504, Code::DeadlineExceeded);
}
