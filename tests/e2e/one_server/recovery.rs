//! Calls without a key.

use std::collections::HashSet;

use super::*;

fn two_clusters() -> (Cluster, Cluster, [Policy; 2]) {
    let (eu, us) = (Cluster::start("eu", 10), Cluster::start("us", 10));
    let policies = [eu.policy(), us.policy().priority(2)];
    (eu, us, policies)
}

#[needs(curl)]
#[tokio::test]
async fn every_attempt_has_its_own_stamp_which_no_caller_sets_or_sees() {
    let eu = Cluster::start("eu", 10);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let patch = json!({"labels": {"mode": "duel", ATTEMPT_LABEL: "orphaned"}});
    for via in Via::BOTH {
        for field in ["metadata", "metaPatch"] {
            let reply = gateway.call().field(field, patch.clone()).via(via).await;
            let labels = &reply.json["metadata"]["labels"];
            assert_eq!(
                (&labels["mode"], &labels[ATTEMPT_LABEL]),
                (&json!("duel"), &Value::Null)
            );
        }
    }
    let servers = eu.allocated();
    let stamps: HashSet<_> = servers
        .iter()
        .filter_map(|server| server.label(ATTEMPT_LABEL))
        .collect();
    assert_eq!(stamps.len(), 4);
    assert!(orphans(&eu).is_empty());
}

#[needs(curl)]
#[tokio::test]
async fn a_lost_answer_is_found_by_its_stamp_and_handed_over() {
    for loss in [
        Loss::Reset,
        Loss::Disconnect,
        Loss::Unavailable,
        Loss::Malformed,
    ] {
        let (eu, us, policies) = two_clusters();
        let gateway = Gateway::start(&policies).await;
        for via in Via::BOTH {
            // A disconnect that cuts a health check too marks the cluster as down. Just after one
            // check, the next is a second away.
            let checks = eu.health_checks();
            eventually("a health check", async || eu.health_checks() > checks).await;
            eu.fail_next(1, Fault::Lose(loss));
            let reply = gateway.call().via(via).await;
            assert_eq!(
                Some(reply.server()),
                eu.requests().pop().unwrap().server.as_deref()
            );
            assert_eq!(reply.json["metadata"]["labels"][ATTEMPT_LABEL], Value::Null);
        }
        gateway
            .wait_for_metric(UNKNOWN, "cluster=eu,result=recovered", 2.0)
            .await;
        stop(&gateway).await;
        assert_eq!(
            (eu.requests().len(), us.requests().len()),
            (2, 0),
            "{loss:?}"
        );
        assert!(orphans(&eu).is_empty(), "{loss:?}");
    }
}

#[tokio::test]
async fn an_answer_that_never_comes_is_looked_for_before_the_attempt_times_out() {
    let eu = Cluster::start("eu", 10);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--remote-allocation-timeout=5m")
        .start()
        .await;
    eu.fail_next(1, Fault::Lose(Loss::Silence));
    let reply = gateway.call().grpc().await;
    assert_eq!(reply.server(), eu.allocated()[0].name);
    gateway
        .wait_for_metric(UNKNOWN, "cluster=eu,result=recovered", 1.0)
        .await;
    stop(&gateway).await;
    assert_eq!((eu.requests().len(), orphans(&eu).len()), (1, 0));
}

#[needs(curl)]
#[tokio::test]
async fn an_allocation_later_than_the_failover_is_labelled_after_many_misses() {
    for via in Via::BOTH {
        let (eu, us, policies) = two_clusters();
        let gateway = Gateway::start(&policies).await;
        eu.fail_next(1, Fault::Lose(Loss::Reset));
        eu.fail_lookups(Fault::status(8, NO_SERVER));
        assert_eq!(gateway.call().via(via).await.cluster(), "us");
        let in_the_call = eu.lookups().len();
        eventually("more lookups", async || eu.lookups().len() > in_the_call).await;
        assert_eq!(gateway.metric(PENDING, "").await, 1.0);
        eu.heal();
        gateway
            .wait_for_metric(UNKNOWN, "cluster=eu,result=orphaned", 1.0)
            .await;
        gateway.wait_for_metric(PENDING, "", 0.0).await;
        assert_eq!(
            (eu.requests().len(), orphans(&eu).len(), orphans(&us).len()),
            (1, 1, 0)
        );
    }
}

#[needs(curl)]
#[tokio::test]
async fn under_fail_no_other_cluster_is_tried() {
    let (eu, us, policies) = two_clusters();
    let gateway = Gateway::with(&policies)
        .flag("--on-unknown-outcome=fail")
        .start()
        .await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    for via in Via::BOTH {
        eu.fail_next(1, Fault::Lose(Loss::Reset));
        gateway
            .call()
            .via(via)
            .await
            .assert_status(504, Code::DeadlineExceeded);
    }
    eu.heal();
    wait_for_orphans(&eu, 2).await;
    assert_eq!((eu.requests().len(), us.requests().len()), (2, 0));
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn the_server_of_a_caller_who_hung_up_is_labelled_and_its_actions_run_once() {
    let eu = Cluster::start_with("eu", 0, |settings| {
        settings.fleets = vec![Fleet::new("eu", 5).counter("players", 0, 10)];
    });
    let gateway = Gateway::start(&[eu.policy()]).await;
    let call = gateway.call().field(
        "counters",
        json!({"players": {"action": "Increment", "amount": "3"}}),
    );
    for via in Via::ALL {
        hang_up(&gateway, &eu, call.clone(), via).await;
        eu.release();
    }
    wait_for_orphans(&eu, Via::ALL.len()).await;
    assert!(
        eu.allocated()
            .iter()
            .all(|server| server.counters["players"].count == 3)
    );
}

#[tokio::test]
async fn the_search_goes_on_through_an_outage_and_after_the_cluster_has_left_the_policies() {
    let (eu, us, policies) = two_clusters();
    let gateway = Gateway::start(&policies).await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    hang_up(&gateway, &eu, gateway.call(), Via::Tonic).await;
    eu.refuse();
    gateway.wait_for_metric(PENDING, "", 1.0).await;
    gateway.set_policies(&[us.policy()]).await;
    // An alert sees a rise only in a series that was there before.
    assert_eq!(
        gateway.metric(UNKNOWN, "cluster=eu,result=abandoned").await,
        0.0
    );

    // The dead cluster holds up no other.
    hang_up(&gateway, &us, gateway.call(), Via::Tonic).await;
    us.release();
    wait_for_orphans(&us, 1).await;
    assert!(orphans(&eu).is_empty());
    eu.heal();
    wait_for_orphans(&eu, 1).await;
}

#[tokio::test]
async fn misses_in_another_cluster_of_the_same_name_do_not_clear_an_attempt() {
    let (eu, successor) = (Cluster::start("eu", 1), Cluster::start("eu", 1));
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    hang_up(&gateway, &eu, gateway.call(), Via::Tonic).await;
    eu.release();
    gateway.set_policies(&[successor.policy()]).await;
    // Shutdown takes misses as final only for an attempt that is too old to allocate.
    tokio::time::sleep(Duration::from_secs(16)).await;
    eventually("lookups", async || successor.lookups().len() >= 2).await;
    stop(&gateway).await;
    gateway.wait_for_log("a server may have leaked").await;
}

#[needs(curl)]
#[tokio::test]
async fn a_backfill_is_recovered_or_counted_and_never_labelled() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let live_match = gateway.call().grpc().await;
    let selectors = json!([{"gameServerState": "ALLOCATED"}, {}]);
    let backfill = gateway.call().field("gameServerSelectors", selectors);
    for via in Via::BOTH {
        eu.fail_next(1, Fault::Lose(Loss::Reset));
        assert_eq!(
            backfill.clone().via(via).await.server(),
            live_match.server()
        );
        hang_up(&gateway, &eu, backfill.clone(), via).await;
        eu.release();
    }
    gateway
        .wait_for_metric(UNKNOWN, "cluster=eu,result=exempt", 2.0)
        .await;
    stop(&gateway).await;
    assert!(orphans(&eu).is_empty());
}

#[tokio::test]
async fn what_shutdown_cannot_reach_is_logged_with_its_stamp() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    hang_up(&gateway, &eu, gateway.call(), Via::Tonic).await;
    eu.release();
    stop(&gateway).await;
    let line = gateway.wait_for_log("a server may have leaked").await;
    assert_eq!(
        line["stamp"].as_str(),
        eu.allocated()[0].label(ATTEMPT_LABEL)
    );
    assert_eq!(line["cluster"], "eu");
}

#[tokio::test]
async fn without_tracking_nothing_is_stamped_or_looked_for() {
    let (eu, _us, policies) = two_clusters();
    let gateway = Gateway::with(&policies)
        .flag("--track-attempts=false")
        .start()
        .await;
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
    gateway
        .wait_for_metric(UNKNOWN, "cluster=eu,result=abandoned", 1.0)
        .await;
    assert_eq!(eu.allocated()[0].label(ATTEMPT_LABEL), None);
    assert_eq!(eu.received().len(), 1);
}
