//! Trouble beyond the fleets is a headline, and what is no trouble is not.

use super::*;

#[needs(chromium, redis)]
#[tokio::test]
async fn a_failing_redis_is_a_headline_before_any_call_has_met_it() {
    let (eu, mut redis) = (Cluster::start("eu", 9), Redis::start().await);
    let setup = || Gateway::with(&[eu.policy()]).flag(redis.flag());
    let strict = setup().start().await;
    let lenient = setup().flag("--idempotency-fail-open").start().await;
    let keyed = |gateway: &Gateway| gateway.call().header("idempotency-key", "k").grpc();
    assert!(strict.call().grpc().await.is_allocated());
    redis.kill();

    let mut page = open(&lenient).await;
    page.wait_for_text(".answer.warn", "Redis is failing A retry with")
        .await;
    assert!(keyed(&lenient).await.is_allocated());
    page.close().await;

    let mut page = open(&strict).await;
    let refusal = "Redis is failing New calls with an idempotency key are refused.";
    page.wait_for_text(".answer.bad", refusal).await;
    keyed(&strict).await.assert_status(503, Code::Unavailable);
    redis.run(&[]).await;
    page.wait_until("!document.body.innerText.includes('Redis is failing')")
        .await;
    page.close().await;
}

#[needs(chromium, redis)]
#[tokio::test]
async fn every_page_names_the_same_replica_as_behind_and_counts_a_restarted_one_once() {
    let (eu, redis, port) = (
        Cluster::start("eu", 1),
        Redis::start().await,
        ReservedPort::default(),
    );
    let setup = |name| (Gateway::with(&[eu.policy()]).flag(redis.flag())).env("HOSTNAME", name);
    let edited = setup("edited").start().await;
    let stale = setup("stale").flag(format!("--admin-port={}", port.port()));
    let mut stale = stale.start().await;
    edited.set_policies(&[eu.policy().weight(7)]).await;
    let (behind, ahead) = (port.port(), edited.admin.unwrap().port());
    let finding =
        format!("1 replica is behind stale:{behind} is behind edited:{ahead} in Policies");

    // The restart loads the old file last, which must not make that file the newest.
    for is_restarted in [false, true] {
        if is_restarted {
            stale = stale.restart().await;
        }
        for gateway in [&stale, &edited] {
            let mut page = open(gateway).await;
            page.wait_for_text(".answer.warn", &finding).await;
            let rows = page.texts("tr.replica").await;
            assert_eq!(rows.len(), 2, "{rows:?}");
            assert!(
                rows[0].ends_with("has the newest configuration"),
                "{rows:?}"
            );
            assert_eq!(page.texts(".answer h2").await[0], "Calls, all 2 replicas");
            page.close().await;
        }
    }
}

#[needs(chromium)]
#[tokio::test]
async fn a_mistyped_secret_name_is_traced_to_its_file_and_policy() {
    let eu = Cluster::start("eu", 1);
    let policy = eu
        .policy()
        .name("to-eu")
        .connection("secretName", "alocator");
    let gateway = Gateway::start(&[policy]).await;
    let mut page = open(&gateway).await;
    for place in [".refused li", "tr.cluster .why"] {
        let text = &page.texts(place).await[0];
        for part in [
            "policies.yaml:",
            "policy default/to-eu: secret alocator is missing",
        ] {
            assert!(text.contains(part), "{text}");
        }
    }
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn a_drained_cluster_that_is_switched_off_is_no_outage() {
    let [eu, old] = ["eu", "old"].map(|name| Cluster::start(name, 1));
    let gateway = Gateway::start(&[eu.policy(), old.policy().annotation("drain", "true")]).await;
    old.refuse();
    let mut page = open(&gateway).await;
    page.wait_for_text(
        "tr.cluster.idle",
        "drained gets no new matches, and cannot be reached",
    )
    .await;
    page.wait_for_text(".answer.good", "1 of 2 clusters up 1 drained")
        .await;
    let drained = async |labels| gateway.metric("allocgate_cluster_drained", labels).await;
    assert_eq!(
        [drained("cluster=eu").await, drained("cluster=old").await],
        [0.0, 1.0]
    );

    gateway.set_policies(&[eu.policy(), old.policy()]).await;
    assert_eq!(drained("cluster=old").await, 0.0);
    page.wait_for_text(".answer.bad", "old is down").await;
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn the_untouched_demo_has_nothing_amber_or_red() {
    let demo = Process::spawn(allocgate(["demo", "--port=0", "--admin-port=0"]));
    let listening = demo.wait_for_log(r#""message":"listening""#).await;
    let mut page =
        Browser::open(&format!("http://{}/", listening["admin"].as_str().unwrap())).await;
    page.wait_until("document.querySelectorAll('tr.fleet').length == 6")
        .await;
    page.wait_for_text(".answer.good", "3 clusters up").await;
    // The charts' legend has every colour, and an empty list of warnings shows none.
    let mut alarms = page.texts("main :is(.warn, .bad):not(.key, path)").await;
    alarms.retain(|text| !text.is_empty());
    assert_eq!(alarms, [""; 0]);
    page.close().await;
    // Only a demo that is asked to stop removes its folder.
    demo.signal("TERM");
    assert!(demo.exited().await.success());
}
