//! Fleets that are not a plain pool of servers: labelled, reserved, shared, or on a schedule.

use super::*;

const STARTUP: u64 = 4;

fn labelled_fleet() -> Value {
    let mut fleet = slow_fleet("arena", STARTUP);
    fleet["spec"]["template"]["metadata"]["labels"] = json!({"game": "arena"});
    fleet
}

fn by_label(gateway: &Gateway) -> Call {
    let selectors = json!([{"matchLabels": {"game": "arena"}}]);
    gateway.call().field("gameServerSelectors", selectors)
}

#[needs(agones)]
#[tokio::test]
async fn calls_that_select_by_a_label_unknown_to_the_gateway_are_reported() {
    let eu = Scaled::start("unmatched", labelled_fleet(), "max=20&startup=4s").await;
    let unmatched_calls = "allocgate_scaling_unmatched_calls_total";
    assert_eq!(capacity(&eu.gateway).await["unmatched"], json!([]));
    assert_eq!(eu.gateway.metric(unmatched_calls, "").await, 0.0);

    let _calls = tokio::spawn(waiting(by_label(&eu.gateway), 50).burst(3));
    let unmatched = eventually_some("three unmatched calls to wait", async || {
        let unmatched = capacity(&eu.gateway).await["unmatched"].take();
        (unmatched[0]["waiting"] == 3).then_some(unmatched)
    })
    .await;
    let expected =
        json!({"selectors": ["game=arena"], "clusters": ["unmatched"], "calls": 3, "waiting": 3});
    assert_eq!(unmatched, json!([expected]));
    eu.gateway.wait_for_metric(unmatched_calls, "", 3.0).await;
    let line = (eu.gateway).wait_for_log("no fleet meets these calls' selectors");
    let line = line.await;
    assert!(line["level"].as_str().unwrap().eq_ignore_ascii_case("warn"));
    for (field, text) in [
        ("selectors", "game=arena"),
        ("clusters", "unmatched"),
        ("advice", "labels=game:arena"),
    ] {
        assert!(line[field].to_string().contains(text), "{line}");
    }
    assert_eq!(eu.history.created(), 0);
}

#[needs(agones)]
#[tokio::test]
async fn a_label_on_the_fleet_itself_needs_no_place_in_the_query() {
    let mut fleet = labelled_fleet();
    fleet["metadata"]["labels"] = json!({"game": "arena"});
    let eu = Scaled::start("own-labels", fleet, "max=20&startup=4s").await;
    assert_served(&waiting(by_label(&eu.gateway), 25).burst(3).await);
    assert_eq!(capacity(&eu.gateway).await["unmatched"], json!([]));
}

#[needs(agones)]
#[tokio::test]
async fn servers_that_reserve_themselves_count_toward_the_buffer() {
    let mut fleet = slow_fleet("arena", 1);
    annotate(&mut fleet, RESERVES, true);
    let eu = Scaled::start("reserved", fleet, "max=40&buffer=4&startup=1s").await;
    let has_reserved = |fleet: &Value| fleet["status"]["reservedReplicas"].as_u64() >= Some(4);
    (eu.cluster
        .until("fleets", "arena", "4 Reserved", has_reserved))
    .await;
    after_reviews(&eu.gateway, 11).await;
    assert_eq!(eu.history.created(), 4);
    assert_eq!(eu.cluster.servers("Reserved").await.len(), 4);
}

/// Sixty players come together for lobbies of fifty seats.
async fn players_fill_lobbies(name: &'static str, query: &str) {
    let mut fleet = slow_fleet("arena", STARTUP);
    fleet["spec"]["template"]["spec"]["lists"] = json!({"players": {"capacity": 50}});
    let eu = Scaled::start(name, fleet, query).await;
    let selectors = json!([
        {"gameServerState": "ALLOCATED", "lists": {"players": {"minAvailable": 1}}},
        {"gameServerState": "READY"},
    ]);
    let player = |number| {
        let joins = json!({"players": {"addValues": [format!("player-{number}")]}});
        let call = waiting(eu.gateway.call(), 50).field("lists", joins);
        call.field("gameServerSelectors", selectors.clone()).grpc()
    };
    let replies = join_all((0..60).map(player)).await;
    after_reviews(&eu.gateway, STARTUP as u32).await;
    let (created, lobbies) = (eu.history.created(), eu.cluster.allocated().await.len());
    println!("{created} servers were created, and {lobbies} hold players");
    assert_served(&replies);
    assert!((2..=5).contains(&created), "{created} were created");
}

#[needs(agones)]
#[tokio::test]
async fn a_fleet_of_lobbies_is_sized_by_the_seats_in_its_query() {
    players_fill_lobbies("seats-given", "max=100&startup=4s&seats=50").await;
}

#[needs(agones)]
#[tokio::test]
async fn a_fleet_of_lobbies_is_sized_by_the_capacity_in_its_reviews() {
    players_fill_lobbies("seats-read", "max=100&startup=4s").await;
}

#[needs(agones)]
#[tokio::test]
async fn lobbies_are_sized_by_the_counter_that_fills_first_and_by_whole_parties() {
    let mut fleet = slow_fleet("arena", 12);
    let spec = &mut fleet["spec"]["template"]["spec"];
    spec["lists"] = json!({"parties": {"capacity": 100}});
    spec["counters"] = json!({"seats": {"count": 0, "capacity": 10}});
    let eu = Scaled::start("seats-counter", fleet, "max=100&startup=12s").await;
    let party = |number: u8| {
        let call = waiting(eu.gateway.call(), 50)
            .field(
                "gameServerSelectors",
                json!([{"gameServerState": "ALLOCATED"}, {}]),
            )
            .field(
                "lists",
                json!({"parties": {"addValues": [number.to_string()]}}),
            )
            .field(
                "counters",
                json!({"seats": {"action": "Increment", "amount": 6}}),
            );
        call.grpc()
    };
    let before_any_is_served = eventually("a server for each party", async || {
        assert!(eu.cluster.allocated().await.is_empty());
        capacity(&eu.gateway).await["fleets"][0]["target"].as_u64() >= Some(10)
    });
    let (replies, ()) = tokio::join!(join_all((0..10).map(party)), before_any_is_served);
    assert_served(&replies);
    let created = eu.history.created();
    assert!(created <= 13, "{created} were created");
}

#[needs(agones)]
#[tokio::test]
async fn the_next_tier_stays_at_zero_while_a_schedule_without_the_webhook_serves_the_calls() {
    let metal = LiveCluster::start("schedule-metal").await;
    let cloud = LiveCluster::start("schedule-cloud").await;
    let policies = [metal.scaled_policy(), cloud.scaled_policy().priority(2)];
    let setup = Gateway::with(&policies).flag("--scaling-port=0");
    let (gateway, in_cloud) = (setup.start().await, cloud.history());
    let policy =
        |cluster: &LiveCluster| webhook(&cluster.scaling_url(&gateway, "max=99&startup=2s"));
    for cluster in [&metal, &cloud] {
        cluster.create(slow_fleet("arena", 2)).await;
        cluster.create(autoscaler("arena", policy(cluster))).await;
    }
    until_fleets_report(&gateway, 2).await;
    // The gateway needs a few reviews to learn how often to expect one.
    after_reviews(&gateway, 8).await;

    let mut ordinary = policy(&metal);
    ordinary["id"] = "allocgate".into();
    let schedule = json!({
        "between": {"start": "2020-01-01T00:00:00Z", "end": "2200-01-01T00:00:00Z"},
        "policy": {"type": "Buffer", "buffer": {"bufferSize": 20, "maxReplicas": 99}},
    });
    let event = json!({"id": "event", "type": "Schedule", "schedule": schedule});
    let chain = json!({"type": "Chain", "webhook": null, "chain": [event, ordinary]});
    let patch = json!({"spec": {"policy": chain}});
    metal.patch("fleetautoscalers", "arena", patch).await;
    metal.until_ready("arena", 20).await;

    // The calls begin while the first fleet's last review is recent, and go on well after that.
    let call = async |number: u64| {
        sleep(ms(700 * number)).await;
        gateway.call().grpc().await
    };
    for reply in join_all((0..30).map(call)).await {
        assert_eq!(reply.cluster(), metal.name);
    }
    let reporting = gateway.metric("allocgate_fleet_reporting", "cluster=schedule-metal");
    assert_eq!(reporting.await, 0.0);
    after_reviews(&gateway, 2).await;
    assert_eq!(in_cloud.created(), 0);
}
