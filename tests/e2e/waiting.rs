//! Waiting together with faults, reloads, keys and shutdown, on clusters that work in 500 ms batches.
//! How soon each call is served is checked in the simulation, on its virtual clock.

use tokio::task::JoinHandle;

use crate::support::*;

const WAITING: &str = "allocgate_waiting_calls";
const WAIT: &str = "allocgate-wait";
const KEY: &str = "idempotency-key";

fn batched(name: &str) -> Cluster {
    Cluster::start_with(name, 0, |settings| settings.batch_delay = ms(500))
}

fn refill(cluster: &Cluster, servers: usize) {
    cluster.set_fleets(vec![Fleet::new(&cluster.name, servers)]);
}

/// Returns once the calls stand in the cluster's line.
async fn line_up(
    gateway: &Gateway,
    cluster: &Cluster,
    call: Call,
    calls: usize,
) -> JoinHandle<Vec<Reply>> {
    let before = gateway.metric(WAITING, "").await;
    let replies = tokio::spawn(call.burst(calls));
    gateway
        .wait_for_metric(WAITING, "", before + calls as f64)
        .await;
    let empties = async || {
        let labels = format!("cluster={},outcome=empty", cluster.name);
        gateway
            .find_metric("allocgate_attempts_total", &labels)
            .await
    };
    for _ in 0..2 {
        let seen = empties().await;
        eventually("an empty answer", async || empties().await > seen).await;
    }
    replies
}

#[tokio::test]
async fn a_failed_poll_or_a_hung_cluster_costs_no_waiting_call_its_server() {
    let runs = [false, true].map(async |hangs| {
        let (eu, us) = (batched("eu"), batched("us"));
        let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
        let replies = line_up(&gateway, &us, gateway.call().header(WAIT, "25s"), 8).await;
        let polls = eu.requests().len();
        match hangs {
            true => eu.fail(Fault::Hang),
            false => eu.fail_next(1, Fault::status(13, "oops")),
        }
        eventually("the bad poll", async || eu.requests().len() > polls).await;
        refill(if hangs { &us } else { &eu }, 8);
        assert!(replies.await.unwrap().iter().all(Reply::is_allocated));
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn a_long_line_drains_in_a_few_batches() {
    let eu = batched("eu");
    let gateway = Gateway::start(&[eu.policy()]).await;
    let replies = line_up(&gateway, &eu, gateway.call().header(WAIT, "25s"), 80).await;
    refill(&eu, 80);
    assert!(replies.await.unwrap().iter().all(Reply::is_allocated));
    let served = eu
        .requests()
        .into_iter()
        .filter(|request| request.server.is_some());
    let sent: Vec<_> = served.map(|request| request.at).collect();
    let waves = sent
        .chunk_by(|earlier, later| *later - *earlier < ms(250))
        .count();
    assert!(waves <= 4, "{waves} waves");
}

#[tokio::test]
async fn waits_that_reach_the_deadline_end_with_no_server() {
    let clusters = ["a", "b", "c"].map(batched);
    let gateway = Gateway::start(&clusters.each_ref().map(Cluster::policy)).await;
    let call = gateway.call().header(WAIT, "25s").deadline(ms(8000));
    let replies = line_up(&gateway, &clusters[2], call, 12).await;
    refill(&clusters[2], 1);
    let (served, refused): (Vec<_>, Vec<_>) = replies
        .await
        .unwrap()
        .into_iter()
        .partition(Reply::is_allocated);
    assert_eq!(served.len(), 1);
    for reply in refused {
        reply
            .assert_status(429, Code::ResourceExhausted)
            .assert_says("grpc-timeout cut the wait");
    }
}

#[tokio::test]
async fn a_waiting_call_follows_a_drain_and_a_new_cluster() {
    let (eu, us) = (batched("eu"), Cluster::start("us", 9));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let replies = line_up(&gateway, &eu, gateway.call().header(WAIT, "25s"), 3).await;
    let drained = eu.policy().annotation("drain", "true");
    gateway.set_policies(std::slice::from_ref(&drained)).await;
    eventually("the last poll's answer", async || {
        gateway
            .metric("allocgate_attempts_total", "cluster=eu")
            .await as usize
            == eu.requests().len()
    })
    .await;
    refill(&eu, 9);
    gateway
        .set_policies(&[drained, us.policy().priority(2)])
        .await;
    assert!(
        replies
            .await
            .unwrap()
            .iter()
            .all(|reply| reply.cluster() == "us")
    );
}

#[tokio::test]
async fn a_caller_whose_rights_go_while_it_waits_gets_no_server() {
    let clients = |namespaces| {
        format!(
            "clients: [{{name: mm, match: {{commonName: matchmaker}}, namespaces: [{namespaces}]}}]"
        )
    };
    let eu = batched("eu");
    let setup = Gateway::with(&[eu.policy()]).flag("--clients-file=clients.yaml");
    let gateway = setup.file("clients.yaml", clients("default")).start().await;
    let replies = line_up(&gateway, &eu, gateway.call().header(WAIT, "25s"), 3).await;
    write(gateway.path("clients.yaml"), clients("other"));
    for reply in replies.await.unwrap() {
        reply.assert_status(403, Code::PermissionDenied);
    }
}

#[tokio::test]
async fn a_retry_under_the_same_key_keeps_its_place() {
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let waiting = gateway.call().header(WAIT, "25s");
    let keyed = waiting.clone().header(KEY, "first");
    let first = line_up(&gateway, &eu, keyed.clone(), 1).await;
    let _others = line_up(&gateway, &eu, waiting, 5).await;
    first.abort();
    gateway.wait_for_metric(WAITING, "", 5.0).await;
    let retry = line_up(&gateway, &eu, keyed, 1).await;
    refill(&eu, 1);
    assert!(retry.await.unwrap()[0].is_allocated());
}

#[tokio::test]
async fn concurrent_calls_with_one_key_share_one_refusal() {
    let eu = batched("eu");
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail_next(1, Fault::Hold);
    let call = gateway.call().header(KEY, "match");
    let replies = tokio::spawn(call.clone().burst(30));
    gateway
        .wait_for_metric("allocgate_in_flight", "", 30.0)
        .await;
    eventually("the attempt", async || !eu.requests().is_empty()).await;
    eu.release();
    for reply in replies.await.unwrap() {
        reply.assert_status(429, Code::ResourceExhausted);
    }
    assert_eq!(eu.requests().len(), 1);
    refill(&eu, 1);
    assert!(call.grpc().await.is_allocated());
}

#[tokio::test]
async fn a_wait_outlasts_the_timeout_unless_max_wait_cuts_it_and_shutdown_ends_it() {
    let eu = Cluster::start("eu", 0);
    let setup = || Gateway::with(&[eu.policy()]).flag("--total-remote-allocation-timeout=1500ms");
    let (strict, patient) = (
        setup().flag("--max-wait=1500ms").start().await,
        setup().start().await,
    );
    let replies = line_up(&patient, &eu, patient.call().header(WAIT, "9m"), 3).await;
    let cut = strict.call().header(WAIT, "9m").grpc().await;
    cut.assert_status(429, Code::ResourceExhausted)
        .assert_says("--max-wait cut the wait to 1.5s");
    assert_eq!(patient.metric(WAITING, "").await, 3.0);

    patient.signal("TERM");
    for reply in replies.await.unwrap() {
        reply
            .assert_status(503, Code::Unavailable)
            .assert_says("shutting down");
    }
    assert!(patient.exited().await.success());
}

#[tokio::test]
async fn a_cluster_too_slow_for_the_time_that_is_left_is_named_and_not_asked() {
    let (eu, us) = (Cluster::start("eu", 0), Cluster::start("us", 9));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    us.fail(Fault::Late(ms(600)));
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
    let other_fleet = json!([{"matchLabels": {"agones.dev/fleet": "us"}}]);
    let call = gateway.call().field("gameServerSelectors", other_fleet);
    let reply = call.deadline(ms(600)).grpc().await;
    reply
        .assert_status(503, Code::Unavailable)
        .assert_says("went unasked");
    assert!(String::from_utf8_lossy(&reply.bytes).contains("UNASKED"));
    assert_eq!(us.requests().len(), 1);
}

#[tokio::test]
async fn calls_with_distinct_selectors_share_a_clusters_rate_of_polls() {
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let started = std::time::Instant::now();
    let calls = (0..200).map(|nth| {
        let selectors = json!([{"matchLabels": {"mode": nth.to_string()}}]);
        gateway
            .call()
            .field("gameServerSelectors", selectors)
            .header(WAIT, "3s")
            .grpc()
    });
    for reply in futures_util::future::join_all(calls).await {
        reply.assert_status(429, Code::ResourceExhausted);
    }
    // Each call asks for itself at its start and at its end.
    let allowed = 2 * 200 + 50 * (started.elapsed().as_secs() as usize + 1);
    assert!(eu.requests().len() <= allowed, "{}", eu.requests().len());
}

#[tokio::test]
async fn a_call_with_no_room_to_wait_says_so_and_keeps_its_first_latency_cap() {
    let (eu, us) = (Cluster::start("eu", 0), Cluster::start("us", 9));
    let setup = Gateway::with(&[eu.policy(), us.policy()]);
    let gateway = setup.flag("--max-in-flight=4").start().await;
    let call = (gateway.call().header(WAIT, "25s"))
        .header("allocgate-latency", "eu=20,us=150")
        .header("allocgate-max-latency", "50,200@24s");
    let _waiting = line_up(&gateway, &eu, call.clone(), 2).await;
    (call.grpc().await)
        .assert_status(429, Code::ResourceExhausted)
        .assert_says("too many calls are waiting");
    assert!(us.requests().is_empty());
}

#[tokio::test]
async fn a_hung_cluster_is_left_even_if_every_caller_is_impatient() {
    let (eu, us) = (Cluster::start("eu", 0), Cluster::start("us", 9));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    eu.fail(Fault::Hang);
    eventually("a failover", async || {
        let replies = gateway.call().deadline(ms(550)).burst(3).await;
        replies.iter().any(Reply::is_allocated)
    })
    .await;
}

#[tokio::test]
async fn retries_do_not_look_again_for_an_attempt_that_allocated_nothing() {
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let call = gateway.call().header(KEY, "match");
    eu.fail_next(1, Fault::status(13, "oops"));
    for _ in 0..2 {
        assert!(!call.clone().grpc().await.is_allocated());
    }
    let before = eu.received().len();
    (call.grpc().await).assert_status(429, Code::ResourceExhausted);
    assert_eq!(eu.received().len(), before + 1);
}

#[tokio::test]
async fn a_long_wait_outlasts_its_connections_age() {
    let eu = Cluster::start("eu", 0);
    let setup = Gateway::with(&[eu.policy()])
        .flag("--total-remote-allocation-timeout=500ms")
        .flag("--max-connection-age=1s");
    let gateway = setup.flag("--max-wait=1m").start().await;
    let reply = gateway.call().header(WAIT, "8s").grpc().await;
    reply.assert_status(429, Code::ResourceExhausted);
}
