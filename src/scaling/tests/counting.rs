//! How calls are counted, and which fleets their demand falls on.

use allocgate_api::pb::label_match_expressions::Operator;

use super::{
    super::{
        ledger::MAX_KINDS,
        replica::{MAX_FLEETS_IN_POOL, SHARE_LIFETIME},
    },
    *,
};

const ROOMY: &str = "max=1000&startup=6s";
const EMPTY: Status = Status {
    replicas: 0,
    ready_replicas: 0,
    reserved_replicas: 0,
    allocated_replicas: 0,
    allocations: 0,
};

fn one_cluster() -> Kind {
    kind(&[policy("a", 1, 1)], &[arena()])
}

fn two_tiers() -> Kind {
    kind(&[policy("a", 1, 1), policy("b", 2, 1)], &[arena()])
}

/// A rig that knows these empty fleets.
fn rig(fleets: &[(&str, &str)]) -> Rig {
    let mut rig = Rig::default();
    for (place, query) in fleets {
        rig.review(place, query, EMPTY);
    }
    rig
}

impl Rig {
    fn arrivals(&mut self) -> f64 {
        let demand = self.replica.demand(self.now);
        demand.iter().map(|one| one.arrived_within(512.0)).sum()
    }

    fn waiting(&mut self) -> Vec<u32> {
        let loads = self.loads();
        Vec::from_iter(loads.iter().map(|load| load.waiting.round() as u32))
    }
}

#[test]
fn refused_calls_count_and_invalid_ones_do_not() {
    let mut rig = rig(&[]);
    (0..50).for_each(|_| rig.call(&one_cluster(), None, End::Withdrawn));
    assert_eq!(rig.review("a", ROOMY, EMPTY), 0);
    (0..10).for_each(|_| rig.call(&one_cluster(), None, End::Unserved));
    assert!((10..=16).contains(&rig.review("a", ROOMY, EMPTY)));
}

#[test]
fn a_keys_retries_are_one_call_for_as_long_as_they_last() {
    let mut rig = rig(&[]);
    for _ in 0..200 {
        rig.now += 1.0;
        rig.call(&one_cluster(), Some(7), End::Unserved);
        assert_eq!(rig.review("a", ROOMY, EMPTY), 1);
    }
}

#[test]
fn a_keys_retries_are_one_call_across_replicas_whose_clocks_differ() {
    let mut rigs = [0.0, 40.0, -40.0].map(|now| Rig { now, ..rig(&[]) });
    for turn in 0..20 {
        let (cluster, server) = ("a", "s");
        let end = match turn {
            ..19 => End::Unserved,
            _ => End::Served { cluster, server },
        };
        rigs[turn % 3].call(&one_cluster(), Some(7), end);
        rigs.iter_mut().for_each(|rig| rig.now += 0.3);
        exchange(&mut rigs);
        exchange(&mut rigs);
        assert_eq!(rigs.each_mut().map(Rig::arrivals), [1.0; 3], "turn {turn}");
    }
}

#[test]
fn a_tier_shares_by_weight_and_passes_on_what_it_cannot_hold() {
    let policies = [policy("a", 1, 30), policy("b", 1, 10), policy("c", 2, 1)];
    let mut rig = rig(&[("a", "max=40"), ("b", "max=20"), ("c", "max=15")]);
    let kind = kind(&policies, &[arena()]);
    for (more, expected) in [(40, [30, 10, 0]), (16, [40, 16, 0]), (14, [40, 20, 10])] {
        rig.wait(&kind, more);
        assert_eq!(rig.waiting(), expected);
    }
    rig.wait(&kind, 9);
    assert_eq!(rig.waiting(), [43, 21, 15]);
}

#[test]
fn a_cluster_that_is_down_drained_or_silent_passes_all_on() {
    for access in [Access::Down, Access::Drained, Access::Open] {
        let mut rig = rig(&[("a", ROOMY), ("b", ROOMY)]);
        rig.wait(&two_tiers(), 5);
        assert_eq!(rig.waiting(), [5, 0]);
        rig.closed.push(("a".into(), access));
        if access == Access::Open {
            rig.now += 91.0;
            rig.review("b", ROOMY, EMPTY);
        }
        assert_eq!(rig.waiting(), [0, 5], "{access:?}");
    }
}

#[test]
fn with_nowhere_else_to_go_a_cluster_that_is_down_is_asked_and_a_drained_one_is_not() {
    for (access, asked) in [(Access::Down, true), (Access::Drained, false)] {
        let mut rig = rig(&[]);
        rig.closed.push(("a".into(), access));
        rig.wait(&one_cluster(), 5);
        assert_eq!(rig.review("a", ROOMY, EMPTY) >= 5, asked);
    }
}

#[test]
fn a_fleet_that_does_not_deliver_is_still_asked_while_the_next_takes_over() {
    let mut rig = rig(&[]);
    rig.wait(&two_tiers(), 5);
    let mut asked = 0;
    for second in 0..20 {
        rig.now = second.into();
        asked = rig.review("a", ROOMY, status(0, 0, asked));
        assert!(asked >= 5);
        let next = rig.review("b", ROOMY, EMPTY);
        assert_eq!(next >= 5, second >= 11, "{next} at {second} s");
    }
    rig.now += 1.0;
    rig.review("a", ROOMY, status(0, asked, 0));
    assert_eq!(rig.waiting(), [5, 0]);
}

#[test]
fn a_cluster_with_its_own_autoscaler_holds_what_it_is_seen_to_serve() {
    let mut rig = rig(&[]);
    let (cluster, server) = ("a", "s");
    (0..30).for_each(|_| rig.call(&two_tiers(), None, End::Served { cluster, server }));
    assert_eq!(rig.review("b", ROOMY, EMPTY), 0);
    (0..30).for_each(|_| rig.call(&two_tiers(), None, End::Unserved));
    assert!(rig.review("b", ROOMY, EMPTY) >= 30);
}

#[test]
fn selectors_find_fleets_by_name_by_labels_and_in_order() {
    let expression = |operator: Operator, values: &[&str]| pb::GameServerSelector {
        match_expressions: vec![pb::LabelMatchExpressions {
            key: "version".into(),
            operator: operator.into(),
            values: values.iter().map(ToString::to_string).collect(),
        }],
        ..Default::default()
    };
    let version = |value| selector("version", value);
    for (selectors, expected) in [
        (vec![arena()], [6, 0, 0]),
        (vec![pb::GameServerSelector::default()], [2, 2, 2]),
        (vec![version("3")], [0, 0, 0]),
        (vec![version("3"), version("1"), version("2")], [0, 0, 6]),
        (vec![version("2"), version("1")], [0, 4, 2]),
        (vec![expression(Operator::In, &["1", "3"])], [0, 0, 6]),
        (vec![expression(Operator::NotIn, &["1"])], [3, 3, 0]),
        (vec![expression(Operator::Exists, &[])], [0, 3, 3]),
        (vec![expression(Operator::DoesNotExist, &[])], [6, 0, 0]),
    ] {
        let mut rig = rig(&[
            ("a/arena", "max=9"),
            ("a/new", "max=4&labels=version:2"),
            ("a/old", "max=9&labels=game:x,version:1"),
        ]);
        rig.wait(&kind(&[policy("a", 1, 1)], &selectors), 6);
        assert_eq!(rig.waiting(), expected, "{selectors:?}");
    }
}

#[test]
fn preferring_selectors_keeps_the_second_choice_for_overflow() {
    let policies = [policy("a", 1, 1), policy("b", 1, 1)];
    let selectors = [selector("agones.dev/fleet", "new"), arena()];
    for (by_selector, expected) in [(false, [3, 3]), (true, [6, 0])] {
        let mut rig = rig(&[("a/new", ROOMY), ("b/arena", ROOMY)]);
        let kind = kind(&policies, &selectors);
        rig.wait(
            &Kind {
                by_selector,
                ..kind
            },
            6,
        );
        assert_eq!(rig.waiting(), expected);
    }
}

#[test]
fn a_call_that_can_take_no_new_server_from_a_scaled_cluster_is_no_demand() {
    let (mut drained, mut unscaled) = (policy("a", 1, 1), policy("a", 1, 1));
    drained.drain = true;
    unscaled.scaling_tokens.clear();
    assert!(try_kind(&[policy("a", 1, 1)], &[running(arena())]).is_none());
    assert!(try_kind(&[drained], &[running(arena()), arena()]).is_none());
    assert!(try_kind(&[unscaled], &[arena()]).is_none());
}

#[test]
fn calls_that_share_servers_count_as_the_servers_they_took_on_any_number_of_replicas() {
    let kind = kind(&[policy("a", 1, 1)], &[running(arena()), arena()]);
    for (replicas, rooms) in [(1, 1), (1, 4), (1, 50), (3, 1), (3, 4), (3, 50)] {
        let mut rigs = Vec::from_iter((0..replicas).map(|_| rig(&[("a", ROOMY)])));
        for call in 0..1500 {
            let (cluster, server) = ("a", &(call / rooms).to_string());
            rigs[call % replicas].call(&kind, None, End::Served { cluster, server });
        }
        exchange(&mut rigs);
        rigs[0].wait(&kind, 1000);
        let ratio = rigs[0].loads()[0].waiting * rooms as f64 / 1000.0;
        assert!((0.85..1.2).contains(&ratio), "{replicas} {rooms}: {ratio}");
    }
}

#[test]
fn one_call_that_could_share_starts_an_empty_fleet_and_thirty_start_a_few() {
    let kind = kind(&[policy("a", 1, 1)], &[running(arena()), arena()]);
    let mut rig = rig(&[]);
    rig.wait(&kind, 1);
    assert_eq!(rig.review("a", ROOMY, EMPTY), 1);
    rig.wait(&kind, 29);
    assert!((3..10).contains(&rig.review("a", ROOMY, EMPTY)));
}

#[test]
fn a_flood_of_selectors_is_bounded_and_hides_no_real_demand() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[])];
    rigs[0].call(&one_cluster(), None, End::Unserved);
    for number in 0..5 * MAX_KINDS {
        let junk = kind(&[policy("a", 1, 1)], &[selector("n", &number.to_string())]);
        rigs[0].wait(&junk, 2);
    }
    assert!(rigs[0].replica.demand(0.0).len() <= MAX_KINDS);
    assert!(try_kind(&[policy("a", 1, 1)], &[selector("n", &"x".repeat(3000))]).is_none());
    exchange(&mut rigs);
    for rig in &mut rigs {
        assert_eq!(rig.review("a", ROOMY, EMPTY), 1);
        assert!(
            rig.replica
                .ledger
                .demand(2000.0)
                .iter()
                .all(|d| d.waiting > 0)
        );
    }
}

#[test]
fn a_dead_replicas_share_expires() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[])];
    rigs[0].wait(&one_cluster(), 3);
    rigs[1].wait(&one_cluster(), 4);
    exchange(&mut rigs);
    assert_eq!(rigs.each_mut().map(Rig::waiting), [[7], [7]]);
    rigs[1].now += SHARE_LIFETIME;
    assert_eq!(rigs[1].waiting(), [4]);
}

#[test]
fn fleets_are_bounded_and_silent_ones_are_forgotten() {
    let mut rig = rig(&[]);
    for number in 0..MAX_FLEETS_IN_POOL {
        rig.review(&format!("a/f{number}"), ROOMY, EMPTY);
    }
    let one_more = rig.look(|world| rule::decide(world, report("a/more", ROOMY, EMPTY)));
    assert!(rig.replica.record(0.0, one_more).is_err());
    rig.review("b", ROOMY, EMPTY);
    rig.now = 100.0;
    rig.review("a/more", ROOMY, EMPTY);
    rig.replica.tidy(1000.0, |_| true);
    assert_eq!(rig.loads().len(), 1);
}
