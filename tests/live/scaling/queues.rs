//! The files in `deploy/queues/`, under traffic from callers that send none of the gateway's headers.

use std::collections::BTreeMap;

use super::*;
use crate::{
    chart::{CHART, items, text},
    programs::read,
    prometheus::Prometheus,
};

const STARTUP: u64 = 4;
const QUERY: &str = "max=100&startup=4s";
const FILE: &str = "queues.yaml";

fn recipe(name: &str) -> String {
    read(&format!("deploy/queues/{name}"))
}

fn with_recipe(policies: &[Policy], file: &str) -> GatewayBuilder {
    let setup = Gateway::with(policies).file(FILE, file);
    setup
        .flag("--queues-file=queues.yaml")
        .flag("--scaling-port=0")
}

/// A fleet at zero, whose matches last 3 s, and its autoscaler.
async fn add_scaled(cluster: &LiveCluster, gateway: &Gateway, name: &str, version: &str) {
    let mut fleet = slow_fleet(name, STARTUP);
    annotate(&mut fleet, MATCH_SECONDS, 3);
    fleet["spec"]["template"]["metadata"]["labels"] = json!({"game": "arena", "version": version});
    cluster.create(fleet).await;
    let url = cluster.scaling_url(
        gateway,
        &format!("{QUERY}&labels=game:arena,version:{version}"),
    );
    cluster.create(autoscaler(name, webhook(&url))).await;
}

fn for_arena(gateway: &Gateway) -> Call {
    let selectors = json!([{"matchLabels": {"game": "arena"}}]);
    gateway.call().field("gameServerSelectors", selectors)
}

/// The rollout's file, with half of the weight on each version.
fn half_and_half() -> String {
    recipe("rollout.yaml").replace("weight: 5}", "weight: 95}")
}

/// Makes this many calls, two a second, and none may be refused.
async fn traffic(count: usize, call: impl AsyncFn(usize) -> Reply) -> Vec<Reply> {
    let in_turn = async |number| {
        sleep(ms(500 * number as u64)).await;
        call(number).await
    };
    let replies = join_all((0..count).map(in_turn)).await;
    assert_served(&replies);
    replies
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_version_goes_from_zero_to_5_percent_to_half_to_all_and_back() {
    let (eu, redis) = tokio::join!(LiveCluster::start("queue-rollout"), Redis::start());
    let at = |new: u32| {
        let file = recipe("rollout.yaml").replace("weight: 5}", &format!("weight: {new} }}"));
        file.replace("weight: 95}", &format!("weight: {} }}", 100 - new))
    };
    let replica = |_| {
        with_recipe(&[eu.scaled_policy()], &at(0))
            .flag(redis.flag())
            .start()
    };
    let gateways = join_all((0..3).map(replica)).await;
    add_scaled(&eu, &gateways[0], "old", "1.4").await;
    add_scaled(&eu, &gateways[1], "new", "1.5").await;
    until_fleets_report(&gateways[2], 2).await;

    let arena = |number: usize| for_arena(&gateways[number % 3]);
    let size = async |fleet| eu.get("fleets", fleet).await.unwrap()["spec"]["replicas"].as_u64();
    // Each step has the new version's weight, its calls, and how many of them it must get.
    for (step, (weight, calls, expected)) in (2..).zip([
        (5, 200, 1..=25),
        (50, 80, 20..=58),
        (100, 60, 60..=60),
        (0, 40, 0..=0),
    ]) {
        assert!(step > 2 || size("new").await == Some(0));
        for gateway in &gateways {
            write(gateway.path(FILE), at(weight));
            (gateway.wait_for_metric(
                "allocgate_reloads_total",
                "kind=queues,result=ok",
                step.into(),
            ))
            .await;
        }
        let replies = traffic(calls, async |number| arena(number).grpc().await).await;
        let on_new = replies
            .iter()
            .filter(|it| it.server().starts_with("new"))
            .count();
        let sizes = (size("old").await, size("new").await);
        println!("weight {weight}: {on_new} of {calls} on the new version, sizes {sizes:?}");
        assert!(expected.contains(&on_new), "{on_new} at weight {weight}");
    }
    let began = Instant::now();
    while size("new").await != Some(0) {
        assert!(
            began.elapsed() < seconds(240),
            "the new fleet is still at {:?}",
            size("new").await
        );
        traffic(6, async |number| arena(number).grpc().await).await;
    }
    println!(
        "the new fleet was at zero {:.0?} after the last step",
        began.elapsed()
    );
    assert!(size("old").await > Some(0));
}

#[needs(agones, curl, prometheus, redis)]
#[tokio::test]
async fn a_version_whose_servers_never_start_shows_on_the_dashboard_and_in_the_alert() {
    let (eu, redis) = tokio::join!(LiveCluster::start("queue-broken"), Redis::start());
    let replica = |_| {
        with_recipe(&[eu.scaled_policy()], &half_and_half())
            .flag(redis.flag())
            .start()
    };
    let gateways = join_all((0..3).map(replica)).await;
    let admin_ports = gateways.iter().map(|it| it.admin.unwrap().to_string());
    let prometheus = Prometheus::scraping(&Vec::from_iter(admin_ports));
    add_scaled(&eu, &gateways[0], "old", "1.4").await;
    add_scaled(&eu, &gateways[1], "new", "1.5").await;
    let never =
        json!({"spec": {"template": {"metadata": {"annotations": {START_SECONDS: "3600"}}}}});
    eu.patch("fleets", "new", never).await;
    until_fleets_report(&gateways[2], 2).await;
    traffic(80, async |number| {
        for_arena(&gateways[number % 3]).grpc().await
    })
    .await;

    let by_version = async |query: &str| {
        let series = prometheus.query(query).await.into_iter();
        let series = series
            .filter_map(|(labels, value)| Some((labels["version"].as_str()?.to_owned(), value)));
        BTreeMap::from_iter(series)
    };
    let dashboard: Value =
        serde_json::from_str(&read(&format!("{CHART}/files/dashboard.json"))).unwrap();
    let panel = async |title: &str| {
        let panel = items(&dashboard["panels"])
            .iter()
            .find(|it| it["title"] == title);
        let values = by_version(text(&panel.unwrap()["targets"][0]["expr"])).await;
        println!("{title}: {values:?}");
        (values["version=1.4"], values["version=1.5"])
    };
    assert_eq!(panel("Share of new matches by version").await, (1.0, 0.0));
    assert_eq!(
        panel("Calls that did not get the version they drew").await,
        (0.0, 1.0)
    );
    let (old, new) = panel("Wait by version, p95").await;
    assert!(old > 0.0 && new > 0.0);
    let alerts = by_version(r#"ALERTS{alertname="AllocgateVersionNotServing"}"#).await;
    assert_eq!(Vec::from_iter(alerts.into_keys()), ["version=1.5"]);
}

#[needs(agones)]
#[tokio::test]
async fn a_version_in_one_cluster_starts_from_zero_once_that_cluster_is_in_the_first_tier() {
    let (eu, us) = tokio::join!(
        LiveCluster::start("queue-home"),
        LiveCluster::start("queue-canary")
    );
    let policies = |priority| {
        [
            eu.scaled_policy().priority(1),
            us.scaled_policy().priority(priority),
        ]
    };
    let file = half_and_half() + "      allocgate-prefer: selectors\n";
    let gateway = with_recipe(&policies(2), &file).start().await;
    add_scaled(&eu, &gateway, "old", "1.4").await;
    add_scaled(&us, &gateway, "new", "1.5").await;
    until_fleets_report(&gateway, 2).await;
    let on_new = async |calls| {
        let replies = traffic(calls, async |_| for_arena(&gateway).grpc().await).await;
        replies.iter().filter(|it| it.cluster() == us.name).count()
    };
    assert_eq!(on_new(10).await, 0);
    gateway.set_policies(&policies(1)).await;
    let on_new = on_new(60).await;
    println!("{on_new} of 60 on the new version");
    assert!((10..=45).contains(&on_new), "{on_new}");
}

#[needs(agones, curl)]
#[tokio::test]
async fn an_empty_request_that_polls_waits_for_its_own_fleet() {
    let eu = LiveCluster::start("queue-empty").await;
    let gateway = with_recipe(&[eu.scaled_policy()], &recipe("empty-request.yaml"))
        .start()
        .await;
    eu.add_fleet(fleet("another-game", 3, json!({}))).await;
    add_scaled(&eu, &gateway, "arena", "1").await;
    until_fleets_report(&gateway, 1).await;
    let replies = traffic(40, async |_| gateway.call().json(json!({})).rest().await).await;
    assert!(
        replies
            .iter()
            .all(|reply| reply.server().starts_with("arena-"))
    );

    // With a start-up that outlasts the wait, the caller asks again until it has its server.
    let slow = LiveCluster::start("queue-empty-slow").await;
    let gateway = with_recipe(&[slow.scaled_policy()], &recipe("empty-request.yaml"))
        .start()
        .await;
    let (history, url) = (
        slow.history(),
        slow.scaling_url(&gateway, "max=100&startup=30s"),
    );
    slow.create(slow_fleet("arena", 30)).await;
    slow.create(autoscaler("arena", webhook(&url))).await;
    until_fleets_report(&gateway, 1).await;
    let poll = async |_| {
        retry_each_second(gateway.call().json(json!({})), seconds(120))
            .await
            .0
    };
    traffic(4, poll).await;
    println!(
        "4 matches that polled started {} servers",
        history.created()
    );
    assert_eq!(slow.allocated().await.len(), 4);
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_region_header_chooses_the_cluster_and_scales_it() {
    let (eu, us) = tokio::join!(
        LiveCluster::start("queue-eu"),
        LiveCluster::start("queue-us")
    );
    let (agent, regions) = (us.agent(&[]).await, ["europe-west1", "us-central1"]);
    let through_agent = vec![agent.address().to_string()];
    let policies = [
        eu.scaled_policy().annotation("region", regions[0]),
        (us.scaled_policy().annotation("region", regions[1]))
            .connection("allocationEndpoints", through_agent),
    ];
    let gateway = with_recipe(&policies, &recipe("region-header.yaml"))
        .start()
        .await;
    add_scaled(&eu, &gateway, "arena", "1").await;
    add_scaled(&us, &gateway, "arena", "1").await;
    until_fleets_report(&gateway, 2).await;
    let call = async |number: usize| {
        gateway
            .call()
            .header("region", regions[number % 2])
            .rest()
            .await
    };
    for (number, reply) in traffic(40, call).await.iter().enumerate() {
        assert_eq!(reply.cluster(), [eu.name, us.name][number % 2]);
    }
}
