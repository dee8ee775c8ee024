//! The page says what is really happening.

use super::*;

#[needs(chromium)]
#[tokio::test]
async fn a_mistyped_secret_name_is_shown_as_live_and_failing() {
    let eu = Cluster::start("eu", 5);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let mut page = open(&gateway).await;
    let mistyped = eu.policy().connection("secretName", "alocator-client");
    gateway.set_policies(&[mistyped]).await;
    assert!(!gateway.call().grpc().await.is_allocated());

    page.wait_for_text(".refused", "clusters left out: eu")
        .await;
    page.wait_for_text(".refused", "The policies that name them are live")
        .await;
    page.wait_for_text(
        "#stranded",
        "Namespace default: of its policies, 1 unusable",
    )
    .await;
    page.wait_for_text("#configuration", "Secrets 0 loaded")
        .await;
    let all = &page.texts("main").await[0];
    assert!(
        !all.contains("was refused") && !all.contains("still in use"),
        "{all}"
    );
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn a_drain_shows_in_any_namespace_and_so_does_a_namespace_with_no_cluster_left() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 5));
    let policies = |drain_default, drain_ranked| {
        [
            eu.policy().annotation("drain", drain_default),
            us.policy(),
            eu.policy()
                .namespace("ranked")
                .annotation("drain", drain_ranked),
        ]
    };
    let gateway = Gateway::start(&policies("true", "false")).await;
    let mut page = open(&gateway).await;
    page.wait_for_text(
        "tr.cluster.idle",
        "drained in namespace default no share in default",
    )
    .await;
    page.wait_for_text(".answer.good", "1 of 2 clusters up 1 partly drained")
        .await;
    assert_eq!(page.texts("#stranded").await, [""; 0]);

    gateway.set_policies(&policies("false", "true")).await;
    page.wait_for_text("tr.cluster", "drained in namespace ranked tier 1 · 50%")
        .await;
    page.wait_for_text("#stranded", "Namespace ranked: of its policies, 1 drained")
        .await;
    page.wait_for_text(".answer.bad", "No cluster left in namespace ranked")
        .await;
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn a_dead_cluster_s_calls_are_shown_to_have_moved_and_where() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 10));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    status_with(&gateway, &[("eu", "up"), ("us", "up")]).await;
    eu.refuse();
    status_with(&gateway, &[("eu", "down"), ("us", "up")]).await;
    for reply in gateway.call().burst(5).await {
        assert_eq!((reply.cluster(), reply.attempts()), ("us", 1));
    }
    let mut page = open(&gateway).await;
    page.wait_for_text(".answer", "5 failed over").await;
    page.wait_for_text("tr.cluster.bad", "calls moved to us")
        .await;
    page.wait_for_text("tr.call", "5 calls failed over to us")
        .await;
    page.wait_for_text(".attempts li:first-child", "eu unreachable not tried")
        .await;
    page.close().await;
}

#[tokio::test]
async fn an_attempt_that_cannot_connect_is_the_cluster_s_last_failed_call() {
    let eu = Cluster::start("eu", 1);
    eu.refuse();
    let gateway = Gateway::start(&[eu.policy()]).await;
    let status = status_with(&gateway, &[("eu", "down")]).await;
    assert_eq!(status["clusters"]["items"][0]["last_error"], Value::Null);
    assert_eq!(gateway.call().grpc().await.attempts(), 1);
    let error = &gateway.status().await["clusters"]["items"][0]["last_error"];
    assert!(error["message"].to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn a_call_that_may_wait_is_not_waiting_during_its_first_attempt() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail(Fault::Hold);
    let _call = tokio::spawn(gateway.call().header("allocgate-wait", "20s").grpc());
    eventually("its attempt", async || eu.requests().len() == 1).await;
    assert_eq!(gateway.status().await["waiting"], 0);
}

#[needs(chromium)]
#[tokio::test]
async fn a_new_outage_is_the_headline_though_most_of_the_minute_went_well() {
    let eu = Cluster::start("eu", 100);
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.call().burst(100).await;
    eu.refuse();
    let mut page = open(&gateway).await;
    eventually("the outage to be the headline", async || {
        gateway.call().grpc().await;
        page.texts(".answer.bad strong").await.first() == Some(&"0% got a server".into())
    })
    .await;
    let minute = &gateway.status().await["calls"]["last_minute"];
    assert_eq!(minute["allocated"], 100);
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn calls_that_wait_for_an_empty_cluster_are_the_headline() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--total-remote-allocation-timeout=2m")
        .start()
        .await;
    let mut page = open(&gateway).await;
    assert!(gateway.call().grpc().await.is_allocated());
    let waiting = tokio::spawn(gateway.call().header("allocgate-wait", "100s").burst(16));
    page.wait_for_text(".answer.warn strong", "16 calls are waiting")
        .await;
    page.wait_for_text(".answer.warn strong", "eu had no matching server")
        .await;
    assert_eq!(gateway.status().await["waiting"], 16);
    waiting.abort();
    page.close().await;
}
