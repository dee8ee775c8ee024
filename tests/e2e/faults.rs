//! Each way that a cluster can fail, and what the caller gets.

use std::collections::HashSet;

use crate::support::*;

const UP: &str = "allocgate_cluster_up";

/// `eu` goes before `us`, and both are connected.
async fn two_tiers(flags: &[&str]) -> (Cluster, Cluster, Gateway) {
    let (eu, us) = (Cluster::start("eu", 500), Cluster::start("us", 500));
    let setup = Gateway::with(&[eu.policy(), us.policy().priority(2)]);
    let gateway = flags
        .iter()
        .fold(setup, |setup, flag| setup.flag(*flag))
        .start()
        .await;
    gateway.wait_for_metric(UP, "", 2.0).await;
    (eu, us, gateway)
}

async fn until_served_by(gateway: &Gateway, cluster: &str) {
    eventually("traffic", async || {
        gateway.call().grpc().await.cluster() == cluster
    })
    .await;
}

#[tokio::test]
async fn connections_are_made_ahead_of_calls_and_survive_reloads() {
    let (eu, us, gateway) = two_tiers(&[]).await;
    for weight in 2..5 {
        gateway
            .set_policies(&[eu.policy().weight(weight), us.policy().priority(2)])
            .await;
        assert_eq!(gateway.call().grpc().await.cluster(), "eu");
    }
    assert_eq!(
        (eu.connections_accepted(), us.connections_accepted()),
        (1, 1)
    );

    gateway.set_policies(&[eu.policy()]).await;
    eventually("the unused connection to close", async || {
        us.connections_open() == 0
    })
    .await;
    assert_eq!(gateway.find_metric(UP, "cluster=us").await, None);
}

#[needs(curl)]
#[tokio::test]
async fn a_cluster_known_to_be_down_is_not_tried_until_it_returns() {
    let faults: [fn(&Cluster); 3] = [
        |eu| eu.refuse(),
        |eu| eu.silence(),
        |eu| eu.set_health(Health::NotServing),
    ];
    let runs = faults.map(async |fault| {
        let (eu, us, gateway) = two_tiers(&[]).await;
        fault(&eu);
        gateway.wait_for_log("endpoint is down").await;
        gateway.wait_for_metric(UP, "cluster=eu", 0.0).await;
        gateway
            .set_policies(&[eu.policy().weight(7), us.policy().priority(2)])
            .await;
        let reply = gateway.call().grpc().await;
        assert_eq!((reply.cluster(), reply.attempts()), ("us", 1));

        us.fill();
        let reply = gateway.call().rest().await;
        assert_eq!(
            reply.assert_status(429, Code::ResourceExhausted).attempts(),
            1
        );
        assert_eq!(
            reply.json["details"][0]["metadata"]["outcome"],
            "unreachable"
        );
        assert_eq!(reply.json["details"][1]["metadata"]["outcome"], "empty");

        eu.heal();
        eventually("eu's return", async || {
            gateway.call().grpc().await.is_allocated()
        })
        .await;
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn with_every_cluster_marked_down_a_call_still_tries() {
    let eu = Cluster::start("eu", 1);
    eu.set_health(Health::NotServing);
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.wait_for_log("endpoint is down").await;
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn an_allocator_without_a_health_service_is_alive() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.set_health(Health::Unimplemented);
    let checks = eu.health_checks();
    eventually("two more checks", async || eu.health_checks() >= checks + 2).await;
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn a_short_deadline_still_gets_past_a_silent_or_hung_cluster() {
    let faults: [fn(&Cluster); 2] = [|eu| eu.silence(), |eu| eu.fail(Fault::Hang)];
    let runs = faults.map(async |fault| {
        let (eu, _us, gateway) = two_tiers(&[]).await;
        fault(&eu);
        assert_eq!(
            gateway.call().deadline(ms(3000)).grpc().await.cluster(),
            "us"
        );
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn a_hung_cluster_is_noticed_although_every_attempt_on_it_is_cancelled() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.fail(Fault::Hang);
    gateway.call().deadline(ms(3000)).burst(6).await;
    gateway.wait_for_metric(UP, "cluster=eu", 0.0).await;
}

#[tokio::test]
async fn late_answers_do_not_close_a_slow_clusters_breaker() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.fail(Fault::Hold);
    let _calls = tokio::spawn(gateway.call().burst(5));
    // It takes five to open the breaker, so by then each is overdue.
    gateway.wait_for_log("cluster keeps failing calls").await;
    eu.release();
    gateway
        .wait_for_metric(
            "allocgate_attempts_total",
            "cluster=eu,outcome=allocated",
            5.0,
        )
        .await;
    assert_eq!(gateway.metric(UP, "cluster=eu").await, 0.0);
    eu.heal();
    until_served_by(&gateway, "eu").await;
}

#[tokio::test]
async fn an_allocator_that_takes_half_a_second_is_waited_for() {
    let (eu, us, gateway) = two_tiers(&[]).await;
    eu.fail(Fault::Late(ms(500)));
    assert_eq!(
        gateway.call().deadline(ms(3000)).grpc().await.cluster(),
        "eu"
    );
    assert!(us.received().is_empty());
}

#[tokio::test]
async fn a_request_that_was_not_processed_is_sent_again_without_a_lookup() {
    let (eu, us, gateway) = two_tiers(&[]).await;
    for fault in [Fault::RefuseStream, Fault::contention()] {
        eu.fail_next(2, fault);
        let reply = gateway.call().grpc().await;
        assert_eq!((reply.cluster(), reply.attempts()), ("eu", 3));
    }
    eu.fail(Fault::contention());
    let reply = gateway.call().grpc().await;
    assert_eq!((reply.cluster(), reply.attempts()), ("us", 4));
    assert!(eu.lookups().is_empty() && us.lookups().is_empty());
}

#[tokio::test]
async fn goaway_under_load_fails_no_call_and_leaks_nothing() {
    let (eu, us, gateway) = two_tiers(&[]).await;
    for _ in 0..5 {
        let calls = tokio::spawn(gateway.call().burst(50));
        let seen = eu.requests().len();
        eventually("calls in flight", async || eu.requests().len() > seen).await;
        eu.go_away();
        assert!(calls.await.unwrap().iter().all(Reply::is_allocated));
    }
    assert_eq!(eu.allocated().len() + us.allocated().len(), 250);
}

#[tokio::test]
async fn empty_and_invalid_answers_are_not_retried_and_leave_no_mark() {
    let (eu, _us, gateway) = two_tiers(&["--remember-empty=0"]).await;
    let mut answers = vec![
        Fault::status(422, "bad label"),
        Fault::status(3, "bad label"),
    ];
    answers.extend([Fault::status(8, "quota"), Fault::Answer(Default::default())]);
    answers.extend([1, 3, 4, 5, 6, 7, 12, 13, 14, 16].map(|code| Fault::status(code, NO_SERVER)));
    for answer in answers {
        eu.fail_next(1, answer);
        let reply = gateway.call().grpc().await;
        assert_eq!((reply.cluster(), reply.attempts()), ("us", 2));
    }
    assert_eq!(
        gateway
            .metric("allocgate_attempts_total", "cluster=eu,outcome=empty")
            .await,
        12.0
    );
    assert_eq!(
        gateway
            .metric("allocgate_attempts_total", "cluster=eu,outcome=rejected")
            .await,
        2.0
    );
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
    assert!(eu.lookups().is_empty());
}

#[needs(curl)]
#[tokio::test]
async fn a_malformed_answer_is_a_failed_attempt() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.fail_lookups(Fault::Http(502));
    let not_utf8 = Fault::Answer([0x12, 0x01, 0xff].as_slice().into());
    for answer in [
        Fault::Drop(Loss::Malformed),
        not_utf8,
        Fault::Http(200),
        Fault::Http(502),
        Fault::status(99, "?"),
    ] {
        eu.fail_next(1, answer);
        assert_eq!(gateway.call().rest().await.cluster(), "us");
        assert_eq!(gateway.call().rest().await.cluster(), "eu");
    }
    assert_eq!(
        gateway
            .metric("allocgate_attempts_total", "cluster=eu,outcome=unknown")
            .await,
        5.0
    );
}

#[tokio::test]
async fn a_cluster_that_passes_health_checks_but_fails_calls_goes_last_until_it_recovers() {
    let (eu, us, gateway) = two_tiers(&[]).await;
    eu.fail(Fault::status(7, "who are you?"));
    eventually("the breaker", async || {
        gateway.call().grpc().await.attempts() == 1
    })
    .await;
    assert_eq!(gateway.metric(UP, "cluster=eu").await, 0.0);
    eu.heal();
    until_served_by(&gateway, "eu").await;

    eu.fail(Fault::status(7, "who are you?"));
    eventually("the breaker", async || {
        gateway.call().grpc().await.attempts() == 1
    })
    .await;
    eu.heal();
    us.fill();
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn one_lost_connection_does_not_open_a_breaker() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.fail_next(20, Fault::HoldAnswer);
    let calls = tokio::spawn(gateway.call().burst(20));
    eventually("20 allocations", async || eu.allocated().len() == 20).await;
    eu.drop_connections();
    assert!(calls.await.unwrap().iter().all(Reply::is_allocated));
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn load_spreads_over_endpoints_and_leaves_a_bad_one() {
    let (a, b) = (Cluster::start("a", 500), Cluster::start("b", 500));
    let gateway = Gateway::start(&[Policy::new("eu", &[&a.endpoint(), &b.endpoint()])]).await;
    eventually("both connections", async || {
        a.health_checks() > 0 && b.health_checks() > 0
    })
    .await;
    gateway.call().burst(100).await;
    assert!(a.allocated().len() > 20 && b.allocated().len() > 20);

    a.fail(Fault::status(7, "who are you?"));
    eventually("a's breaker", async || {
        gateway
            .call()
            .burst(10)
            .await
            .iter()
            .all(Reply::is_allocated)
    })
    .await;
    a.heal();
    b.refuse();
    gateway.wait_for_log("endpoint is down").await;
    assert!(
        gateway
            .call()
            .burst(50)
            .await
            .iter()
            .all(Reply::is_allocated)
    );
}

#[tokio::test]
async fn more_connections_open_when_streams_run_out() {
    let eu = Cluster::start_with("eu", 100, |settings| settings.max_streams = 10);
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail(Fault::Hold);
    let calls = tokio::spawn(gateway.call().burst(100));
    eventually("100 calls at once", async || eu.requests().len() == 100).await;
    eu.release();
    assert!(
        calls
            .await
            .unwrap()
            .iter()
            .all(|reply| reply.is_allocated() && reply.attempts() == 1)
    );
    let connections: HashSet<_> = eu
        .requests()
        .iter()
        .map(|request| request.connection)
        .collect();
    assert!((10..=20).contains(&connections.len()), "{connections:?}");
}

#[needs(curl)]
#[tokio::test]
async fn no_attempt_starts_after_the_caller_has_gone() {
    for via in [Via::Tonic, Via::CurlHttp1, Via::CurlHttp2] {
        let (eu, us, gateway) = two_tiers(&[]).await;
        eu.fill();
        eu.fail(Fault::Hold);
        let call = tokio::spawn(gateway.call().via(via));
        eventually("the first attempt", async || eu.requests().len() == 1).await;
        call.abort();
        gateway
            .wait_for_metric("allocgate_requests_total", "code=Canceled", 1.0)
            .await;
        eu.release();
        gateway
            .wait_for_metric("allocgate_in_flight", "", 0.0)
            .await;
        assert_eq!(gateway.metric("allocgate_attempts_total", "").await, 1.0);
        assert!(us.received().is_empty());
    }
}

#[needs(curl)]
#[tokio::test]
async fn gateways_that_point_at_each_other_do_not_loop() {
    async fn gateway() -> Gateway {
        let setup = Gateway::with(&[]).file("policies/policies.yaml", "# none yet\n");
        write_identity(setup.path("certs/secrets/peer"), &PKI.matchmaker);
        setup
            .file("certs/secrets/peer/ca.crt", PKI.callers.cert_pem())
            .start()
            .await
    }
    let to = |gateway: &Gateway| {
        let policy = Policy::new("peer", &[&gateway.grpc.unwrap().to_string()]);
        [policy
            .connection("secretName", "peer")
            .connection("namespace", "default")]
    };
    let (a, b, lonely) = (gateway().await, gateway().await, gateway().await);
    a.set_policies(&to(&b)).await;
    b.set_policies(&to(&a)).await;
    lonely.set_policies(&to(&lonely)).await;

    for gateway in [&a, &lonely] {
        gateway
            .call()
            .rest()
            .await
            .assert_status(503, Code::Unavailable);
        gateway
            .wait_for_metric("allocgate_requests_total", "", 2.0)
            .await;
        assert_eq!(
            gateway
                .metric("allocgate_requests_total", "code=FailedPrecondition")
                .await,
            1.0
        );
        assert_eq!(
            gateway.metric("allocgate_recoveries_pending", "").await,
            0.0
        );
    }
    b.wait_for_metric("allocgate_requests_total", "", 1.0).await;
}

#[tokio::test]
async fn lookups_do_not_keep_a_recovered_cluster_out() {
    let (eu, _us, gateway) = two_tiers(&["--remote-allocation-timeout=2s"]).await;
    eu.fail(Fault::Hang);
    gateway.call().burst(150).await;
    gateway.wait_for_metric(UP, "cluster=eu", 0.0).await;
    eu.heal();
    // Longer than the wait for a trial, with the 150 recoveries asking all the while.
    tokio::time::sleep(ms(3500)).await;
    assert!(gateway.metric("allocgate_recoveries_pending", "").await > 0.0);
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn a_callers_short_deadline_leaves_no_mark_on_a_cluster() {
    let (eu, _us, gateway) = two_tiers(&[]).await;
    eu.fail_next(6, Fault::Hold);
    let replies = gateway.call().deadline(ms(2400)).burst(6).await;
    assert!(replies.iter().all(|reply| reply.attempts() == 2));
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}

#[tokio::test]
async fn a_draining_cluster_is_dialled_once_a_second() {
    let (eu, _us, _gateway) = two_tiers(&[]).await;
    let started = std::time::Instant::now();
    eu.set_health(Health::NotServing);
    eventually("four dials", async || eu.connections_accepted() > 4).await;
    assert!(started.elapsed() > ms(2000));
}
