//! Real calls, as the answers and the status page show them.

use super::*;

/// A call that would rather join a running server.
fn sharing(gateway: &Gateway) -> Call {
    let selectors = json!([{"gameServerState": "ALLOCATED"}, {"gameServerState": "READY"}]);
    gateway.call().field("gameServerSelectors", selectors)
}

#[needs(curl)]
#[tokio::test]
async fn refused_calls_count_once_however_many_clusters_they_pass() {
    let clusters = ["a", "b", "c"].map(|name| Cluster::start(name, 0));
    let [a, b, c] = clusters.each_ref().map(scaled);
    let gateway = start(&[a.weight(300), b, c.priority(2)]).await;
    let answers = async || {
        let mut answers = Vec::new();
        for cluster in ["a", "b", "c"] {
            answers.push(replicas(review(&gateway, cluster, "max=99&startup=5m")).await);
        }
        answers
    };
    assert_eq!(answers().await, [0, 0, 0]);
    for reply in gateway.call().burst(19).await {
        assert_eq!(reply.assert_says(NO_SERVER).attempts(), 3);
    }
    for _ in 0..10 {
        let retry = gateway.call().header("idempotency-key", "match-1");
        retry.grpc().await.assert_says(NO_SERVER);
    }
    let invalid = json!({"labels": {"not a label": "x"}});
    for reply in gateway.call().field("metadata", invalid).burst(8).await {
        reply.assert_status(400, Code::InvalidArgument);
    }
    let answers = answers().await;
    assert_within(answers[0], 15..=19);
    assert_within(answers[1], 5..=7);
    assert_eq!(answers[2], 0);
    assert_eq!(gateway.metric(CALLS, "cluster=a").await, 15.0);
    assert_eq!(gateway.metric(CALLS, "cluster=b").await, 5.0);
}

#[needs(curl)]
#[tokio::test]
async fn a_retry_loop_is_about_one_match_and_a_pass_over_different_matches_is_many() {
    let servers_after = async |request: fn(Call, usize) -> Call| {
        let eu = Cluster::start("eu", 0);
        let gateway = start(&[scaled(&eu)]).await;
        let review = || replicas(review(&gateway, "eu", "max=99&startup=5m"));
        review().await;
        for number in 0..12 {
            let reply = request(gateway.call(), number).grpc().await;
            reply.assert_says(NO_SERVER);
        }
        review().await
    };
    assert_within(servers_after(|call, _| call).await, 1..=6);
    let own_id = |call: Call, id: usize| {
        call.field("metadata", json!({"labels": {"match": id.to_string()}}))
    };
    assert_within(servers_after(own_id).await, 6..=16);
}

#[needs(curl)]
#[tokio::test]
async fn a_retry_loop_in_an_outage_is_about_one_match_too() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    let review = || replicas(review(&gateway, "eu", "max=99&startup=5m"));
    review().await;
    drop(eu);
    for _ in 0..12 {
        let reply = gateway.call().grpc().await;
        reply.assert_status(503, Code::Unavailable);
    }
    assert_within(review().await, 1..=6);
}

#[needs(curl)]
#[tokio::test]
async fn waiting_calls_follow_their_region_a_maximum_an_outage_and_a_drain() {
    let [a, b, c] = ["a", "b", "c"].map(|name| Cluster::start(name, 0));
    let policies = |drain| {
        let b = scaled(&b).priority(2).annotation("drain", drain);
        [scaled(&a), b, scaled(&c).priority(3)]
    };
    let gateway = start(&policies("false")).await;
    for (cluster, query) in [("a", "max=4"), ("b", ROOMY), ("c", ROOMY)] {
        replicas(review(&gateway, cluster, query)).await;
    }
    let anywhere = wait(gateway.call(), 10);
    until_waiting(&gateway, &[4, 6, 0]).await;
    let _in_c = wait(gateway.call().header("allocgate-regions", "c,a"), 3);
    until_waiting(&gateway, &[4, 6, 3]).await;
    gateway.set_policies(&policies("true")).await;
    until_waiting(&gateway, &[4, 0, 9]).await;
    drop(a);
    until_waiting(&gateway, &[0, 0, 13]).await;
    // It has the forecast of the cluster that is down, as well as its own.
    assert_within(replicas(review(&gateway, "c", ROOMY)).await, 14..=19);
    anywhere.abort();
    until_waiting(&gateway, &[0, 0, 3]).await;
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn cancelled_calls_are_not_expected_back() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    let size = async || replicas(review(&gateway, "eu", "max=99&startup=5m")).await;
    assert_eq!(size().await, 0);
    let keyed = |key: u8| gateway.call().header("idempotency-key", key.to_string());
    let calls = Vec::from_iter((0..8).map(|key| wait(keyed(key), 1)));
    until_waiting(&gateway, &[8]).await;
    for (key, call) in (0..).zip(calls) {
        release(keyed(key), "", Via::Tonic).await;
        assert_eq!(call.await.unwrap()[0].code, Code::Cancelled);
    }
    assert_within(size().await, 0..=3);
}

#[needs(curl)]
#[tokio::test]
async fn calls_that_share_a_server_do_not_start_one_each() {
    let eu = Cluster::start("eu", 1);
    let gateway = start(&[scaled(&eu)]).await;
    let review = || review(&gateway, "eu", "max=99&startup=5m");
    replicas(review().json(review_of("eu", 0, 1))).await;
    for _ in 0..60 {
        sharing(&gateway).grpc().await.server();
    }
    assert_within(replicas(review().json(review_of("eu", 1, 0))).await, 2..=3);
}

#[needs(curl)]
#[tokio::test]
async fn seats_say_how_many_sharing_calls_a_server_holds() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    let size = async |seats: u32| {
        let query = format!("max=99&startup=5m&seats={seats}");
        replicas(review(&gateway, "eu", &query)).await
    };
    assert_eq!(size(50).await, 0);
    let _players = wait(sharing(&gateway), 60);
    until_waiting(&gateway, &[60]).await;
    assert_eq!(size(50).await, 2);
    assert_within(size(5).await, 12..=14);

    // A call that asks for no Allocated server needs a whole one, whatever the seats.
    let _matches = wait(gateway.call(), 10);
    until_waiting(&gateway, &[70]).await;
    assert_within(size(5).await, 22..=26);
}

#[needs(curl)]
#[tokio::test]
async fn a_higher_at_once_keeps_more_servers_for_the_same_calls() {
    // The fleets of one tier each count a third of every call, so only their settings differ.
    let settings = [("a", "&at-once=0.5"), ("b", ""), ("c", "&at-once=0.9999")];
    let clusters = settings.map(|(name, _)| Cluster::start(name, 300));
    let gateway = start(&clusters.each_ref().map(scaled)).await;
    let (mut served, mut spare) = (Vec::<Reply>::new(), [const { Vec::new() }; 3]);
    // One burst is no rate, so the calls go on for a few horizons.
    for _ in 0..30 {
        for ((name, at_once), spare) in settings.iter().zip(&mut spare) {
            let taken = served.iter().filter(|it| it.cluster() == *name).count();
            let review = review(&gateway, name, &format!("max=999&startup=1s{at_once}"));
            let size = replicas(review.json(review_of(name, taken as u32, 1))).await;
            spare.push(size - taken as u64);
        }
        served.extend(gateway.call().burst(15).await);
        tokio::time::sleep(ms(200)).await;
    }
    // A busy machine makes the rate jump, which each fleet notices at another review.
    let spare = spare.map(|reviews| reviews[10..].iter().sum::<u64>() / 20);
    assert!(
        0 < spare[0] && spare.is_sorted_by(|a, b| a < b),
        "{spare:?}"
    );
    // At 0.5 there is no margin, so that fleet's spare servers are a horizon's calls. At 0.9999 the
    // margin is 3.7 standard deviations, of calls that come in clumps of up to five.
    let margin = |clump: f64| (3.7 * (clump * spare[0] as f64).sqrt()) as u64;
    assert_within(spare[2] - spare[0], margin(0.2)..=margin(5.0));
}

#[needs(curl)]
#[tokio::test]
async fn the_metrics_show_starting_servers_and_the_calls_served_at_once() {
    let eu = Cluster::start("eu", 3);
    let gateway = start(&[scaled(&eu)]).await;
    let mut body = review_of("eu", 5, 3);
    body["request"]["status"]["reservedReplicas"] = json!(1);
    body["request"]["status"]["replicas"] = json!(5 + 3 + 1 + 7);
    replicas(review(&gateway, "eu", "max=99&at-once=0.9").json(body)).await;
    let metric = async |name| gateway.metric(name, "cluster=eu,fleet=eu").await;
    assert_eq!(metric("allocgate_fleet_starting").await, 7.0);
    assert_eq!(metric("allocgate_fleet_at_once_target").await, 0.9);

    for reply in gateway.call().burst(3).await {
        reply.server();
    }
    let _waiting = wait(gateway.call(), 1);
    until_waiting(&gateway, &[1]).await;
    for _ in 0..4 {
        let retry = gateway.call().header("idempotency-key", "match-1");
        retry.grpc().await.assert_says(NO_SERVER);
    }
    assert_eq!(gateway.metric(CALLS, "at_once=true").await, 3.0);
    assert_eq!(gateway.metric(CALLS, "at_once=false").await, 2.0);
}

#[needs(chromium, curl)]
#[tokio::test]
async fn the_status_page_names_the_fleet_that_is_short() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 0));
    let gateway = start(&[scaled(&eu).namespace("other"), scaled(&us)]).await;
    replicas(review(&gateway, "eu", ROOMY)).await;
    let _calls = wait(gateway.call(), 5);
    let review = || review(&gateway, "us", "max=2").json(review_of("arena", 2, 0));
    assert_eq!(replicas(review()).await, 2);
    until_waiting(&gateway, &[0, 5]).await;
    assert_eq!(
        gateway
            .metric("allocgate_fleet_waiting", "cluster=us")
            .await,
        5.0
    );
    let unmet = gateway.metric("allocgate_fleet_unmet", "cluster=us").await;
    assert_within(unmet as u64, 5..=9);

    let mut page = Browser::open(&format!("http://{}/", gateway.admin.unwrap())).await;
    page.wait_for_text(
        "#fleets .note.bad",
        "5 calls are waiting. No fleet has room",
    )
    .await;
    let rows = page.texts("tr.fleet").await;
    assert!(rows[0].contains("at its limit 5 waiting"), "{rows:?}");
    assert!(rows[1].contains("at zero"), "{rows:?}");
    page.close().await;
}
