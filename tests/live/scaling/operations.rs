//! Changes to fleets and policies under steady traffic, and lobbies that never fill.

use super::*;

const STARTUP: u64 = 8;

pub(super) fn short_matches(startup: u64) -> Value {
    let mut fleet = slow_fleet("arena", startup);
    annotate(&mut fleet, MATCH_SECONDS, 4);
    fleet
}

/// Makes one call in each `gap` of milliseconds.
async fn steadily(count: u64, gap: u64, call: impl Fn(u64) -> Call) -> Vec<Reply> {
    let one = async |number| {
        sleep(ms(number * gap)).await;
        call(number).grpc().await
    };
    join_all((0..count).map(one)).await
}

fn refused(replies: &[Reply]) -> usize {
    replies.iter().filter(|it| !it.is_allocated()).count()
}

/// Updates the fleet under a call a second. Returns the most servers that it was told to have before
/// the update, and during it.
pub(super) async fn sizes_around_an_update(
    cluster: &LiveCluster,
    call: impl Fn() -> Call,
) -> (u64, u64) {
    let largest_size = async |time| {
        let mut largest = 0;
        for _ in 0..time {
            sleep(seconds(1)).await;
            let fleet = cluster.get("fleets", "arena").await.unwrap();
            largest = largest.max(fleet["spec"]["replicas"].as_u64().unwrap());
        }
        largest
    };
    let update = async {
        sleep(seconds(35)).await;
        let before = largest_size(15).await;
        let mut new_version = json!({});
        annotate(&mut new_version, "version", 2);
        cluster.patch("fleets", "arena", new_version).await;
        (before, largest_size(30).await)
    };
    let calls = steadily(80, 1000, |_| waiting(call(), 30));
    let (replies, (before, during)) = tokio::join!(calls, update);
    println!("at most {before} servers were asked for before the update, and {during} in it");
    assert_served(&replies);
    (before, during)
}

#[needs(agones)]
#[tokio::test]
async fn a_rolling_update_does_not_make_the_fleet_grow() {
    let eu = Scaled::start("rolling", short_matches(STARTUP), "max=70&startup=8s").await;
    let (before, during) = sizes_around_an_update(&eu.cluster, || eu.gateway.call()).await;
    assert!(during <= before + 5);
}

#[needs(agones)]
#[tokio::test]
async fn the_serving_fleet_is_kept_until_a_new_first_choice_is_ready() {
    let cloud = Scaled::start("stand-in", short_matches(STARTUP), "max=70&startup=8s").await;
    let own = LiveCluster::start("new-first").await;
    let policies = |priority| {
        let second = cloud.cluster.scaled_policy().priority(2);
        [own.scaled_policy().priority(priority), second]
    };
    let gateway = &cloud.gateway;
    gateway.set_policies(&policies(3)).await;
    own.create(short_matches(STARTUP)).await;
    let policy = webhook(&own.scaling_url(gateway, "max=70&startup=8s"));
    own.create(autoscaler("arena", policy)).await;
    until_fleets_report(gateway, 2).await;

    let call = |number| match number {
        ..50 => waiting(gateway.call(), 30),
        _ => gateway.call(),
    };
    let change = async {
        sleep(seconds(40)).await;
        gateway.set_policies(&policies(1)).await;
    };
    let (replies, ()) = tokio::join!(steadily(130, 500, call), change);
    println!("{} calls were refused", refused(&replies[80..]));
    assert!(refused(&replies[80..]) <= 2);
    assert!(replies[120..].iter().any(|it| it.cluster() == own.name));
}

#[needs(agones)]
#[tokio::test]
async fn lobbies_that_take_four_of_their_fifty_players_are_ready_in_time() {
    let mut fleet = short_matches(4);
    fleet["spec"]["template"]["spec"]["lists"] = json!({"players": {"capacity": 50}});
    let eu = Scaled::start("part-filled", fleet, "max=70&startup=4s").await;
    let agent = eu.cluster.agent(&[]).await;
    let endpoints = vec![agent.address().to_string()];
    let policy = (eu.cluster.scaled_policy()).connection("allocationEndpoints", endpoints);
    eu.gateway.set_policies(&[policy]).await;
    let selectors = json!([
        {"gameServerState": "ALLOCATED", "lists": {"players": {"minAvailable": 47}}},
        // This one matches nothing, but hides the lobbies' size, so the webhook has to learn it.
        {"gameServerState": "ALLOCATED", "matchLabels": {"open": "to-all"}},
        {"gameServerState": "READY"},
    ]);
    let player = |number| {
        let joins = json!({"players": {"addValues": [format!("player-{number}")]}});
        let call = eu.gateway.call().field("lists", joins);
        call.field("gameServerSelectors", selectors.clone())
    };
    let replies = steadily(320, 250, player).await;
    println!("{} of the last 100 were refused", refused(&replies[220..]));
    assert!(refused(&replies[220..]) <= 5);
}

#[needs(agones)]
#[tokio::test]
async fn large_parties_start_servers_only_in_the_fleet_that_can_seat_them() {
    let holding = |name, players: u32| {
        let mut fleet = slow_fleet(name, 4);
        fleet["spec"]["template"]["spec"]["lists"] = json!({"players": {"capacity": players}});
        fleet
    };
    let query = "max=70&startup=4s&buffer=1";
    let eu = Scaled::start("by-seats", holding("arena", 50), query).await;
    eu.cluster.create(holding("duel", 2)).await;
    let policy = webhook(&eu.cluster.scaling_url(&eu.gateway, query));
    eu.cluster.create(autoscaler("duel", policy)).await;
    let has_one_ready = |fleet: &Value| fleet["status"]["readyReplicas"] == 1;
    for name in ["arena", "duel"] {
        (eu.cluster
            .until("fleets", name, "a Ready server", has_one_ready))
        .await;
    }
    after_reviews(&eu.gateway, 4).await;

    let selectors = json!([{"lists": {"players": {"minAvailable": 8}}}]);
    let call = |_| waiting(eu.gateway.call(), 40).field("gameServerSelectors", selectors.clone());
    assert_served(&steadily(12, 50, call).await);
    let duel = eu.cluster.get("fleets", "duel").await.unwrap();
    assert_eq!(duel["spec"]["replicas"], 1);
}
