//! Weights, fallbacks, and what follows an edit.

use super::*;

#[needs(curl)]
#[tokio::test]
async fn calls_divide_by_weight_and_an_edit_acts_at_once() {
    let eu = with_versions("eu", 500, 500);
    let gateway = with_queues(&[eu.policy()], weights(75, 25, ""))
        .start()
        .await;
    let replies = gateway.call().burst(400).await;
    let on_v2 = replies
        .iter()
        .filter(|reply| version(reply) == "v2")
        .count();
    assert!((55..150).contains(&on_v2), "{on_v2}");
    assert!(
        replies
            .iter()
            .all(|reply| reply.header(QUEUE) == Some("arena") && reply.attempts() == 1)
    );
    wait_for_calls(&gateway, "v2", "allocated", on_v2 as f64).await;

    save(&gateway, &weights(0, 1, ""), "ok").await;
    let logged = gateway.wait_for_log("changed arena").await;
    assert!(
        logged["changes"]
            .as_str()
            .unwrap()
            .contains("agones.dev/fleet=v1 at 0")
    );
    for via in Via::BOTH {
        assert_eq!(version(&gateway.call().via(via).await), "v2");
    }
    gateway
        .wait_for_metric(
            "allocgate_queue_matches_total",
            "version=agones.dev/fleet=v2",
            on_v2 as f64 + 2.0,
        )
        .await;
    let own = json!([{"matchLabels": {"agones.dev/fleet": "v1"}}]);
    assert_eq!(
        version(
            &gateway
                .call()
                .field("gameServerSelectors", own)
                .grpc()
                .await
        ),
        "v1"
    );

    save(&gateway, "queues: []", "ok").await;
    assert_eq!(gateway.call().grpc().await.header(QUEUE), None);
    assert!(!gateway.get("/metrics").await.1.contains("allocgate_queue_"));
}

#[needs(curl)]
#[tokio::test]
async fn a_bad_edit_is_named_and_the_last_good_file_stays() {
    let eu = with_versions("eu", 10, 10);
    let gateway = with_queues(&[eu.policy()], weights(0, 1, "")).start().await;
    for (edit, cause) in [
        (
            weights(1, 0, "").replace("weight: 0", "weight: none"),
            "queues.yaml:4: queues[0].versions[1].weight",
        ),
        ("queues:\n".into(), "write queues: []"),
    ] {
        save(&gateway, &edit, "error").await;
        gateway.wait_for_log(cause).await;
        assert!(
            gateway.status().await["configuration"]
                .to_string()
                .contains(cause)
        );
        assert_eq!(
            gateway
                .metric("allocgate_config_valid", "kind=queues")
                .await,
            0.0
        );
        assert_eq!(version(&gateway.call().grpc().await), "v2");
    }
    save(
        &gateway,
        &format!("\u{feff}{}", weights(1, 0, "").replace('\n', "\r\n")),
        "ok",
    )
    .await;
    assert_eq!(version(&gateway.call().grpc().await), "v1");

    let ended = finish(with_queues(&[eu.policy()], weights(0, 0, "")).command()).await;
    assert!(
        ended.code == Some(1) && ended.stderr.contains("every weight is 0"),
        "{ended:?}"
    );
}

#[needs(chromium, curl)]
#[tokio::test]
async fn a_version_without_servers_falls_back_and_shows_but_weight_0_is_never_used() {
    let eu = with_versions("eu", 100, 0);
    let file = weights(1, 1, "").replace("arena", "'<b>arena</b>'");
    let gateway = with_queues(&[eu.policy()], file)
        .flag("--access-log")
        .start()
        .await;
    let replies = gateway.call().burst(60).await;
    assert!(replies.iter().all(|reply| version(reply) == "v1"));
    gateway.wait_for_metric(CALLS, "", 60.0).await;
    let labels = "version=agones.dev/fleet=v2,outcome=fell_back";
    let fell_back = gateway.metric(CALLS, labels).await;
    assert!(fell_back > 10.0);
    wait_for_calls(&gateway, "v1", "allocated", 60.0 - fell_back).await;

    let mut page = Browser::open(&format!("http://{}/", gateway.admin.unwrap())).await;
    let row = format!(
        "<b>arena</b> agones.dev/fleet=v2 50% by weight 0% of new matches {fell_back} fell back"
    );
    page.wait_for_text("tr.version.warn", &row).await;
    page.close().await;

    save(&gateway, &weights(0, 1, ""), "ok").await;
    let refused = gateway.call().rest().await;
    assert_eq!(
        refused
            .assert_status(429, Code::ResourceExhausted)
            .header(QUEUE),
        Some("arena")
    );
    wait_for_calls(&gateway, "v2", "no_server", 1.0).await;
    let line = r#""queue":"arena","version":"agones.dev/fleet=v2","ending":"no_server""#;
    eventually("the access log", async || gateway.stdout().contains(line)).await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_retry_gets_the_same_server_whatever_the_weights_of_its_replica() {
    let (eu, redis) = (with_versions("eu", 5, 5), Redis::start().await);
    let replica = |file| with_queues(&[eu.policy()], file).flag(redis.flag()).start();
    let (old, new) = tokio::join!(replica(weights(1, 0, "")), replica(weights(0, 1, "")));
    let plain = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .start()
        .await;
    let call = |gateway: &Gateway| gateway.call().header("idempotency-key", "match-1");
    let first = call(&old).grpc().await;
    for gateway in [&new, &plain] {
        let retry = call(gateway).rest().await;
        assert_eq!(
            (retry.server(), retry.header("allocgate-replayed")),
            (first.server(), Some("true"))
        );
    }
    assert_eq!(eu.allocated().len(), 1);
}

#[needs(curl)]
#[tokio::test]
async fn a_waiting_call_follows_a_rollback() {
    for agent in [false, true] {
        let eu = Cluster::start_with("eu", 0, |it| (it.fleets, it.agent) = (fleets(10, 0), agent));
        let waits = "headers: {allocgate-wait: 40s},";
        let gateway = with_queues(&[eu.policy()], weights(0, 1, waits))
            .start()
            .await;
        let either = json!([{"gameServerState": "ALLOCATED", "matchLabels": {"open": "no"}}, {}]);
        let backfill = gateway.call().field("gameServerSelectors", either);
        let keyed = gateway.call().header("idempotency-key", "match-1");
        let waiting = [gateway.call(), backfill, keyed].map(|call| tokio::spawn(call.grpc()));
        eventually("three to wait", async || {
            gateway.status().await["waiting"] == 3
        })
        .await;
        save(&gateway, &weights(1, 0, waits), "ok").await;
        for call in waiting {
            let reply = call.await.unwrap();
            assert_eq!(
                (version(&reply), reply.header(HANDLE).is_some()),
                ("v1", true)
            );
        }
        wait_for_calls(&gateway, "v1", "allocated", 3.0).await;
        assert_eq!(eu.allocated().len(), 3);
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_backfill_and_a_join_reach_a_match_of_a_version_that_has_no_weight() {
    let eu = with_versions("eu", 5, 5);
    let gateway = with_queues(&[eu.policy()], weights(1, 0, "")).start().await;
    let began = gateway.call().grpc().await;
    save(&gateway, &weights(0, 1, ""), "ok").await;
    let either = json!([{"gameServerState": "ALLOCATED"}, {}]);
    let backfill = gateway.call().field("gameServerSelectors", either);
    assert_eq!(backfill.clone().grpc().await.server(), began.server());
    wait_for_calls(&gateway, "v2", "backfilled", 1.0).await;
    let joined = gateway
        .call()
        .header(HANDLE, handle_of(&began))
        .grpc()
        .await;
    assert_eq!(
        (joined.server(), joined.header(QUEUE)),
        (began.server(), None)
    );

    eu.delete_server(began.server());
    assert_eq!(version(&backfill.grpc().await), "v2");
}

#[tokio::test]
async fn a_caller_who_prefers_selectors_gets_the_drawn_version_from_any_cluster_of_a_tier() {
    let (eu, us) = (with_versions("eu", 50, 0), with_versions("us", 0, 50));
    let file = weights(1, 1_000_000, "headers: {allocgate-prefer: selectors},");
    let gateway = with_queues(&[eu.policy(), us.policy()], file).start().await;
    let replies = gateway.call().burst(20).await;
    assert!(replies.iter().all(|reply| version(reply) == "v2"));
}
