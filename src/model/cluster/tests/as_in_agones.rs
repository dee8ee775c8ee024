//! Behaviour that is easy to guess wrongly. The expected values were seen on a live Agones.

use std::collections::BTreeSet;

use pb::allocation_request::SchedulingStrategy;

use super::*;
use crate::{FleetReading, ScalingPolicy};

fn answer(fleet: Fleet, json: Value) -> pb::AllocationResponse {
    let answer = cluster(&[fleet]).allocate(&request(json), &mut Taken::new(), START);
    answer.unwrap()
}

fn read_fleet(server_spec: &str, more: &str) -> Fleet {
    let text = format!(
        "kind: Fleet\nmetadata: {{name: a}}\nspec: {{replicas: 3, template: {{spec: {server_spec}}}}}\n{more}"
    );
    let reading = FleetReading::of_file("f.yaml", text.as_bytes());
    reading.into_fleets().unwrap().remove(0)
}

#[test]
fn an_empty_namespace_is_not_the_default_one() {
    let mut cluster = cluster(&[Fleet::new("a", 1)]);
    assert_eq!(cluster.take(json!({"namespace": ""}), START), None);
}

#[test]
fn an_answer_has_the_pods_address_and_the_sdks_version() {
    let answer = answer(Fleet::new("a", 1), json!({}));
    let kinds = answer.addresses.iter().map(|each| &each.r#type);
    assert_eq!(Vec::from_iter(kinds), ["ExternalIP", "PodIP"]);
    assert_eq!(
        Vec::from_iter(answer.metadata.unwrap().annotations.into_keys()),
        ["agones.dev/last-allocated", "agones.dev/sdk-version"]
    );
}

#[test]
fn a_list_or_counter_above_its_capacity_is_cut_only_by_some_actions() {
    let mut fleet = Fleet::new("a", 1).list("players", 2).counter("rooms", 5, 2);
    let players = fleet.template.lists.get_mut("players").unwrap();
    players.values = ["a", "b", "c", "d"].map(String::from).into();
    let decrement = json!({"action": "Decrement", "amount": 1});
    for (on_list, values, on_counter, count) in [
        (json!({}), "a b c d", json!({}), 5),
        (json!({"deleteValues": ["a"]}), "b c d", decrement, 2),
        (json!({"capacity": 3}), "a b c", json!({"capacity": 3}), 3),
    ] {
        let actions = json!({"lists": {"players": on_list}, "counters": {"rooms": on_counter}});
        let answer = answer(fleet.clone(), actions);
        assert_eq!(answer.lists["players"].values.join(" "), values);
        assert_eq!(answer.counters["rooms"].count, Some(count));
    }
}

#[test]
fn a_senseless_action_allocates_all_the_same() {
    let fleet = Fleet::new("a", 1).list("players", 2);
    let fleet = fleet.counter("misspelt", 1, 5).counter("wrapped", 1, 5);
    let actions = json!({
        "counters": {
            "misspelt": {"action": "increment", "amount": 1, "capacity": 4},
            "wrapped": {"action": "Increment", "amount": i64::MAX.to_string()},
        },
        "lists": {"players": {"capacity": 1001, "addValues": ["a", "b", "c"]}},
    });
    let answer = answer(fleet, actions);
    let counters = answer.counters.values().map(|it| (it.count, it.capacity));
    assert_eq!(
        Vec::from_iter(counters),
        [(Some(1), Some(4)), (Some(0), Some(5))]
    );
    assert_eq!(answer.lists["players"].capacity, Some(2));
    assert_eq!(answer.lists["players"].values, ["a", "b"]);
}

#[test]
fn distributed_without_priorities_takes_any_match() {
    let mut cluster = cluster(&[Fleet::new("a", 3)]);
    cluster.fill(START);
    let wanted = json!({"scheduling": "Distributed", "gameServerSelectors": [{"gameServerState": "ALLOCATED"}]});
    let taken = (0..60).map(|_| cluster.take(wanted.clone(), START).unwrap());
    assert_eq!(BTreeSet::from_iter(taken), [1, 2, 3].into());
}

#[test]
fn a_port_for_both_protocols_becomes_two() {
    let ports = "{ports: [{name: s, protocol: TCPUDP, portPolicy: Static, hostPort: 1}, \
                 {name: d, protocol: TCPUDP}, \
                 {name: n, portPolicy: None, containerPort: 2}]}";
    let ports = answer(read_fleet(ports, ""), json!({})).ports;
    assert_eq!(
        Vec::from_iter(ports.iter().map(|port| (&*port.name, port.port))),
        [
            ("s-tcp", 1),
            ("d-tcp", 7000),
            ("n", 2),
            ("d-udp", 7000),
            ("s-udp", 1)
        ]
    );
}

#[test]
fn a_fleet_without_servers_reports_its_counters_and_lists() {
    let fleet = Fleet::new("a", 0).counter("rooms", 1, 5).list("players", 2);
    let listing = cluster(&[fleet]).fleet_listing(START);
    let status = &listing["items"][0]["status"];
    assert_eq!(status["counters"]["rooms"]["capacity"], 0);
    assert_eq!(status["lists"]["players"]["capacity"], 0);
}

#[test]
fn counter_and_list_policies_keep_free_places() {
    let spec = "{counters: {rooms: {capacity: 10}}, lists: {players: {capacity: 4}}}";
    let start_match = json!({
        "counters": {"rooms": {"action": "Increment", "amount": 8}},
        "lists": {"players": {"addValues": ["a", "b", "c"]}},
    });
    // The fleet's size before any match, and after each of three.
    for (kind, key, size, min, max, expected) in [
        ("counter", "rooms", "12", 0, 100, [2, 2, 3, 4].map(Some)),
        ("counter", "rooms", "25", 0, 35, [3, 3, 3, 3].map(Some)),
        ("counter", "rooms", "25", 0, 25, [3, 2, 2, 2].map(Some)),
        ("counter", "rooms", "60%", 10, 100, [1, 2, 4, 6].map(Some)),
        ("counter", "absent", "5", 0, 100, [None; 4]),
        ("list", "players", "2", 13, 100, [4, 4, 4, 4].map(Some)),
        ("list", "players", "50%", 6, 100, [2, 2, 3, 5].map(Some)),
    ] {
        let settings =
            format!("{{key: {key}, bufferSize: {size}, minCapacity: {min}, maxCapacity: {max}}}");
        let autoscaler = format!(
            "---\nkind: FleetAutoscaler\nspec: {{fleetName: a, policy: {{type: {kind}, {kind}: {settings}}}}}"
        );
        let fleet = read_fleet(spec, &autoscaler);
        let [ScalingPolicy::Room(policy)] = &fleet.autoscaler.as_ref().unwrap().chain[..] else {
            panic!("{fleet:?}");
        };
        let mut cluster = cluster(std::slice::from_ref(&fleet));
        let sizes = expected.map(|_| {
            let status = cluster.status(&fleet, START);
            let size = policy.replicas(&fleet.template, &status, cluster.idle_servers(&fleet))?;
            cluster.set_replicas(&fleet, size, START);
            cluster.take(start_match.clone(), START);
            Some(size)
        });
        assert_eq!(sizes, expected, "{settings}");
    }
}

/// Server 1 is Ready, and ten more were started a second apart on its node. Returns the number of
/// the one that a scale-down by one deletes. `seed` picks the names.
fn first_deleted(scheduling: SchedulingStrategy, seed: i64) -> u64 {
    let fleet = Fleet {
        scheduling,
        ..Fleet::new("a", 1)
    };
    let settings = ClusterSettings {
        nodes: 1,
        startup_delay: seconds(60),
        ..ClusterSettings::default()
    };
    let epoch = Timestamp::from_second(seed).unwrap();
    let mut cluster = Cluster::new(settings, vec![fleet.clone()], epoch);
    for replicas in 2..=11 {
        cluster.set_replicas(&fleet, replicas, seconds(replicas as u64));
    }
    cluster.set_replicas(&fleet, 10, seconds(20));
    let left = cluster.numbers(State::Ready, seconds(100));
    (1..=11).find(|number| !left.contains(number)).unwrap()
}

#[test]
fn packed_deletes_a_starting_server_of_any_age_and_distributed_the_oldest_server() {
    let deleted =
        |scheduling| BTreeSet::from_iter((0..200).map(|seed| first_deleted(scheduling, seed)));
    assert_eq!(deleted(SchedulingStrategy::Packed), (2..=11).collect());
    assert_eq!(deleted(SchedulingStrategy::Distributed), [1].into());
}
