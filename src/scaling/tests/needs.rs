//! Fleets with the same labels, among which a selector chooses by lists and counters.

use serde_json::{Value, json};

use super::*;

/// The kind of a call for a Ready server with these conditions, in the tiers `a` and then `b`.
fn needing(conditions: Value) -> Kind {
    let request = json!({"gameServerSelectors": [conditions]}).to_string();
    let read = allocgate_api::json::read_request(request.as_bytes()).unwrap();
    let request = allocgate_api::Request::parse(read.message.into()).unwrap();
    let selectors = Vec::from_iter(request.decoded_selectors());
    kind(&[policy("a", 1, 1), policy("b", 2, 1)], &selectors)
}

fn party(players: u32) -> Kind {
    needing(json!({"lists": {"players": {"minAvailable": players}}}))
}

/// A review of servers whose list `players` and counter `rooms` hold this many. The counter starts at
/// half of that, and the Allocated servers are full.
fn holding(place: &str, status: Status, each: i64) -> Report {
    let (cluster, name) = place.split_once('/').unwrap();
    let sum = |servers: u32| each.saturating_mul(servers.into());
    let (all, full) = (sum(status.replicas), sum(status.allocated_replicas));
    let total = |count: i64| json!({"capacity": all, "allocatedCapacity": full, "count": count, "allocatedCount": full});
    let mut status = json!(status);
    status["lists"] = json!({"players": total(full)});
    status["counters"] = json!({"rooms": total(full + (all - full) / 2)});
    let request = json!({"uid": "1", "name": name, "namespace": "games", "status": status});
    let body = json!({"request": request}).to_string();
    review::read(cluster, ROOMY, body.as_bytes()).unwrap().1
}

#[test]
fn calls_count_for_the_fleets_whose_ready_servers_would_do() {
    let (large, both) = ([20, 0], [10, 10]);
    for (conditions, expected) in [
        (json!({"lists": {"players": {"minAvailable": 5}}}), large),
        (json!({"lists": {"players": {"minAvailable": 4}}}), both),
        (json!({"counters": {"rooms": {"minAvailable": 5}}}), large),
        (json!({"counters": {"rooms": {"minCount": 5}}}), large),
        // No fleet would do, unless its next servers are different.
        (json!({"lists": {"players": {"minAvailable": 51}}}), both),
    ] {
        let mut rig = rig(&[]);
        // What was seen holds while servers start, and while the fleet is empty.
        for status in [status(3, 2, 0), status(3, 0, 4), EMPTY] {
            rig.now += 1.0;
            rig.answer(holding("a/large", status, 50));
            rig.answer(holding("a/small", status, 4));
        }
        rig.wait(&needing(conditions.clone()), 20);
        assert_eq!(rig.waiting(), expected, "{conditions}");
    }
}

#[test]
fn a_tier_whose_servers_are_too_small_or_lack_the_list_is_passed_over() {
    let ready = status(0, 1, 0);
    for first in [holding("a/arena", ready, 4), report("a", ROOMY, ready)] {
        let mut rig = rig(&[("b", ROOMY)]);
        rig.answer(first);
        rig.wait(&party(8), 20);
        assert_eq!(rig.waiting(), [0, 20]);
    }
}

#[test]
fn only_ready_servers_rule_a_fleet_out_and_the_latest_count() {
    let mut rig = rig(&[("b", ROOMY)]);
    rig.wait(&party(8), 20);
    // A game may raise its capacity as it starts.
    for (status, capacity, expected) in [
        (status(0, 1, 5), 4, [20, 0]),
        (status(0, 6, 0), 4, [0, 20]),
        // A busy fleet always has starting servers, and they show a raised capacity.
        (status(3, 1, 2), 8, [20, 0]),
        (status(3, 1, 2), 4, [20, 0]),
        (status(3, 1, 0), 4, [0, 20]),
        (status(3, 1, 0), i64::MAX, [20, 0]),
    ] {
        rig.now += 1.0;
        rig.answer(holding("a/arena", status, capacity));
        assert_eq!(rig.waiting(), expected, "{status:?}");
    }
}

#[test]
fn players_on_a_server_that_is_not_allocated_do_not_rule_its_fleet_out() {
    let mut rig = rig(&[("b", ROOMY)]);
    rig.answer(holding("a/arena", status(0, 2, 0), 10));
    rig.wait(
        &needing(json!({"counters": {"rooms": {"minAvailable": 8}}})),
        20,
    );
    assert_eq!(rig.waiting(), [20, 0]);
}

#[test]
fn a_fleet_that_was_too_small_gets_the_calls_that_the_others_cannot_hold() {
    let mut rig = rig(&[("b", "max=5&startup=6s")]);
    for status in [status(0, 1, 0), EMPTY] {
        rig.now += 1.0;
        rig.answer(holding("a/arena", status, 4));
    }
    rig.wait(&party(8), 20);
    assert_eq!(rig.waiting(), [15, 5]);
}
