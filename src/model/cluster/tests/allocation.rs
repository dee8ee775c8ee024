use super::*;

fn selecting(selectors: Value) -> Value {
    json!({"gameServerSelectors": selectors})
}

#[test]
fn selectors_are_tried_in_order() {
    let [a, b, none] =
        ["a", "b", "none"].map(|name| json!({"matchLabels": {"agones.dev/fleet": name}}));
    let mut cluster = cluster(&[Fleet::new("a", 3), Fleet::new("b", 2)]);
    assert_eq!(cluster.take(selecting(json!([none, b, a])), START), Some(4));
    let deprecated = json!({"preferredGameServerSelectors": [b], "requiredGameServerSelector": a});
    assert_eq!(cluster.take(deprecated.clone(), START), Some(5));
    assert_eq!(cluster.take(deprecated, START), Some(1));
    let both = json!({"gameServerSelectors": [none], "requiredGameServerSelector": a});
    assert_eq!(cluster.take(both, START), None);
    assert_eq!(
        cluster.take(json!({"preferredGameServerSelectors": [none]}), START),
        Some(2)
    );
}

#[test]
fn a_request_sees_only_its_namespace() {
    let mut cluster = cluster(&[Fleet::new("a", 1).namespace("games")]);
    assert_eq!(cluster.take(json!({}), START), None);
    assert_eq!(cluster.take(json!({"namespace": "games"}), START), Some(1));
    assert_eq!(
        cluster.take(selecting(json!([{"gameServerState": "ALLOCATED"}])), START),
        None
    );
}

#[test]
fn expressions_match_as_in_kubernetes() {
    let fleets = [
        Fleet::new("a", 1).label("mode", "duel"),
        Fleet::new("b", 1).label("mode", "team"),
        Fleet::new("c", 1),
    ];
    for (operator, values, expected) in [
        ("In", json!(["team", "other"]), vec![2]),
        ("NotIn", json!(["team"]), vec![1, 3]),
        ("Exists", json!([]), vec![1, 2]),
        ("DoesNotExist", json!([]), vec![3]),
    ] {
        let mut cluster = cluster(&fleets);
        let wanted = selecting(
            json!([{"matchExpressions": [{"key": "mode", "operator": operator, "values": values}]}]),
        );
        let taken: Vec<_> = std::iter::from_fn(|| cluster.take(wanted.clone(), START)).collect();
        assert_eq!(taken, expected, "{operator}");
    }
}

#[test]
fn metadata_hides_meta_patch_even_when_empty() {
    let mut cluster = cluster(&[Fleet::new("a", 2)]);
    let patch = json!({"labels": {"old": "yes"}});
    cluster.take(json!({"metaPatch": patch}), START);
    cluster.take(json!({"metaPatch": patch, "metadata": {}}), START);
    let labels: Vec<_> = cluster
        .servers(START)
        .map(|server| server.label("old"))
        .collect();
    assert_eq!(labels, [Some("yes"), None]);
}

#[test]
fn packed_prefers_the_node_with_most_matches_and_distributed_with_priorities_goes_by_name() {
    for (scheduling, expected) in [("Packed", 5), ("Distributed", 1)] {
        let mut cluster = cluster(&[Fleet::new("a", 3), Fleet::new("b", 2)]);
        cluster.take(
            selecting(json!([{"matchLabels": {"agones.dev/fleet": "b"}}])),
            START,
        );
        assert_eq!(
            cluster.take(
                json!({"scheduling": scheduling, "priorities": [{"key": "rooms"}]}),
                START
            ),
            Some(expected)
        );
    }
}

#[test]
fn priorities_compare_available_capacity_and_put_servers_without_it_last() {
    let fleets = [
        Fleet::new("a", 1),
        Fleet::new("b", 1).counter("rooms", 5, 20),
        Fleet::new("c", 1).counter("rooms", 1, 2),
    ];
    for (order, expected) in [("Ascending", [3, 2, 1]), ("Descending", [2, 3, 1])] {
        let mut cluster = cluster(&fleets);
        let wanted = json!({"priorities": [{"type": "Counter", "key": "rooms", "order": order}]});
        assert_eq!(
            expected.map(|_| cluster.take(wanted.clone(), START).unwrap()),
            expected
        );
    }
}

#[test]
fn backfill_fills_a_server_before_it_takes_the_next() {
    let mut cluster = cluster(&[Fleet::new("a", 2).counter("rooms", 0, 2)]);
    let room = json!({"rooms": {"minAvailable": 1}});
    let wanted = json!({
        "gameServerSelectors": [{"gameServerState": "ALLOCATED", "counters": room}, {"counters": room}],
        "counters": {"rooms": {"action": "Increment", "amount": 1}},
    });
    let taken: Vec<_> = std::iter::from_fn(|| cluster.take(wanted.clone(), START)).collect();
    assert_eq!(taken, [1, 1, 2, 2]);
}

#[test]
fn counter_and_list_selectors_have_inclusive_bounds() {
    let mut fleet = Fleet::new("a", 1)
        .counter("rooms", 3, 10)
        .list("players", 4);
    fleet.template.lists.get_mut("players").unwrap().values = vec!["p1".into()];
    for (selector, matches) in [
        (
            json!({"counters": {"rooms": {"minCount": 3, "maxCount": 3, "minAvailable": 7, "maxAvailable": 7}}}),
            true,
        ),
        (json!({"counters": {"rooms": {"minCount": 4}}}), false),
        (json!({"counters": {"rooms": {"maxCount": 2}}}), false),
        (json!({"counters": {"rooms": {"maxAvailable": 6}}}), false),
        (json!({"counters": {"other": {}}}), false),
        (
            json!({"lists": {"players": {"containsValue": "p1", "minAvailable": 3, "maxAvailable": 3}}}),
            true,
        ),
        (
            json!({"lists": {"players": {"containsValue": "p2"}}}),
            false,
        ),
        (json!({"lists": {"players": {"minAvailable": 4}}}), false),
        (json!({"lists": {"other": {}}}), false),
    ] {
        let taken = cluster(std::slice::from_ref(&fleet)).take(selecting(json!([selector])), START);
        assert_eq!(taken.is_some(), matches, "{selector}");
    }
}

#[test]
fn actions_stay_within_capacity() {
    let mut cluster = cluster(&[Fleet::new("a", 1)
        .counter("up", 1, 5)
        .counter("down", 1, 5)
        .counter("cut", 5, 5)
        .list("players", 9)]);
    let actions = request(json!({
        "counters": {
            "up": {"action": "Increment", "amount": 9},
            "down": {"action": "Decrement", "amount": 2},
            "cut": {"action": "Decrement", "amount": 1, "capacity": 3},
            "absent": {"capacity": 1},
        },
        "lists": {"players": {"capacity": 3, "addValues": ["a", "b", "a", "c", "d"], "deleteValues": ["b"]}},
    }));
    let answer = cluster
        .allocate(&actions, &mut Taken::new(), START)
        .unwrap();
    let counts = ["up", "down", "cut"].map(|name| answer.counters[name].count.unwrap());
    assert_eq!((counts, answer.counters.len()), ([5, 0, 2], 3));
    assert_eq!(answer.lists["players"].values, ["a", "c"]);
}

#[test]
fn invalid_requests_are_refused_and_allocate_nothing() {
    let mut cluster = cluster(&[Fleet::new("a", 1)]);
    for invalid in [
        selecting(json!([{}, {"matchLabels": {"a b": "c"}}])),
        selecting(json!([{"matchLabels": {"a": "-c"}}])),
        selecting(json!([{"matchExpressions": [{"key": "a", "operator": "In"}]}])),
        selecting(json!([{"counters": {"rooms": {"minCount": -1}}}])),
        selecting(json!([{"lists": {"players": {"minAvailable": 3, "maxAvailable": 2}}}])),
        json!({"metadata": {"labels": {"a": "x".repeat(64)}}}),
        json!({"metadata": {"labels": {"Upper.example/a": "x"}}}),
        json!({"metaPatch": {"annotations": {"a/b/c": "x"}}}),
        json!({"counters": {"rooms": {"action": "Increment"}}}),
        json!({"counters": {"rooms": {"capacity": -1}}}),
        json!({"lists": {"players": {"capacity": -1}}}),
        json!({"gameServerSelectors": [{}], "requiredGameServerSelector": {"matchLabels": {"a b": "c"}}}),
        json!({"gameServerSelectors": [{}], "preferredGameServerSelectors": [{"matchLabels": {"a b": "c"}}]}),
        json!({"priorities": [{"type": "List"}]}),
    ] {
        let result = cluster.allocate(&request(invalid.clone()), &mut Taken::new(), START);
        assert!(matches!(result, Err(Refused::Invalid(_))), "{invalid}");
    }
    assert_eq!(cluster.numbers(State::Ready, START), [1]);
}
