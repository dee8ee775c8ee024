//! How calls are counted, and which fleets their demand falls on.

use allocgate_api::{Request, pb::label_match_expressions::Operator};

use super::{
    super::{Scaling, fleets::MAX_FLEETS_IN_POOL},
    *,
};

#[test]
fn refused_calls_count_even_before_the_fleets_first_review_and_invalid_ones_do_not() {
    let mut rig = rig(&[]);
    (0..50).for_each(|_| rig.call(&one_cluster(), None, End::Withdrawn));
    (0..10).for_each(|_| rig.call(&one_cluster(), None, End::Unserved));
    rig.plan();
    assert!((10..=13).contains(&rig.review("a", ROOMY, EMPTY)));
    assert_eq!(rig.counted(), [10]);
    assert_eq!(rig.planner.unmatched.entries().count(), 0);
}

#[test]
fn retries_are_one_call_for_as_long_as_they_last() {
    // Without a key, the count takes a longer shortage for an outage.
    for (key, tries) in [(Some(7), 200), (None, 9)] {
        let mut rig = rig(&[("a", ROOMY)]);
        for _ in 0..tries {
            rig.now += 1.0;
            rig.call(&one_cluster(), key, End::Unserved);
            assert!((1..=3).contains(&rig.review("a", ROOMY, EMPTY)));
        }
        rig.call(&one_cluster(), key, served_by("a"));
        assert_eq!((rig.counted(), rig.waiting()), (vec![1], vec![0]));
    }
}

#[test]
fn refused_callers_with_keys_and_without_add_up() {
    let mut rig = rig(&[("a", ROOMY)]);
    for _ in 0..9 {
        rig.now += 1.0;
        for key in [Some(1), Some(2), None, None, None] {
            rig.call(&one_cluster(), key, End::Unserved);
        }
        rig.review("a", ROOMY, EMPTY);
        assert_eq!((rig.counted(), rig.waiting()), (vec![5], vec![5]));
    }
}

#[test]
fn a_call_that_matches_too_many_fleets_still_counts_for_every_cluster_of_its_tier() {
    let (clusters, mut rig) = (["a", "b", "c", "d"], rig(&[]));
    for cluster in clusters {
        for number in 0..200 {
            let report = report(&format!("{cluster}/f{number}"), ROOMY, EMPTY);
            rig.planner.ask(0.0, report).unwrap();
        }
    }
    let policies = clusters.map(|name| policy(name, 1, 1));
    rig.wait(&kind(&policies, &[Default::default()]), 400);
    for cluster in rig.loads().chunks(200) {
        let waiting: f64 = cluster.iter().map(|load| load.waiting).sum();
        assert_eq!(waiting.round(), 100.0);
    }
}

#[test]
fn a_waiting_call_that_a_reload_moves_is_not_counted_again() {
    let mut rig = rig(&[("a", ROOMY), ("b", ROOMY)]);
    let mut entry = rig.wait(&one_cluster(), 1).remove(0);
    assert_eq!(rig.waiting(), [1, 0]);
    let moved = kind(&[policy("b", 1, 1)], &[arena()]);
    rig.ledger.change_kind(&mut entry, Arc::new(moved));
    assert_eq!((rig.counted(), rig.waiting()), (vec![1, 0], vec![0, 1]));
}

#[test]
fn waiting_calls_that_an_edit_leaves_without_a_fleet_are_unmatched_at_once() {
    let by_version = |version| kind(&[policy("a", 1, 1)], &[selector("version", version)]);
    for is_reload in [true, false] {
        let mut rig = rig(&[("a", "max=9&labels=version:1")]);
        let mut entries = rig.wait(&by_version("1"), 3);
        assert_eq!(rig.waiting(), [3]);
        if is_reload {
            for entry in &mut entries {
                rig.ledger.change_kind(entry, Arc::new(by_version("2")));
            }
        } else {
            rig.review("a", "max=9&labels=version:2", EMPTY);
        }
        rig.plan();
        assert_eq!(rig.waiting(), [0]);
        let unmatched = Vec::from_iter(rig.planner.unmatched.entries().map(|it| it.calls));
        assert_eq!(unmatched, [3]);
    }
}

#[test]
fn a_key_that_has_had_its_server_counts_anew_on_every_replica() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[("a", ROOMY)])];
    for (replica, end, counted) in [
        (0, End::Unserved, 1),
        (1, served_by("a"), 1),
        (0, served_by("a"), 2),
        (1, End::Unserved, 3),
        (0, served_by("a"), 3),
    ] {
        rigs.iter_mut().for_each(|rig| rig.now += 1.0);
        rigs[replica].call(&one_cluster(), Some(7), end);
        exchange(&mut rigs);
        assert_eq!(rigs.each_mut().map(|rig| rig.counted()[0]), [counted; 2]);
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

/// Two calls a second, for this long. `end` says what becomes of them, and `reports` which fleets
/// send reviews. Returns the largest answer to the last of those.
fn traffic(rig: &mut Rig, seconds: u32, end: End<'_>, reports: &[(&str, &str)]) -> u32 {
    let answers = (0..seconds).map(|_| {
        for _ in 0..2 {
            rig.now += 0.5;
            rig.call(&two_tiers(), None, end);
        }
        let review = |_, (place, query): &(&str, &str)| rig.review(place, query, status(0, 1, 0));
        reports.iter().fold(0, review)
    });
    answers.skip(10).max().unwrap()
}

#[test]
fn a_cluster_with_its_own_autoscaler_holds_what_it_is_seen_to_serve() {
    let mut rig = rig(&[("b", ROOMY)]);
    traffic(&mut rig, 40, served_by("a"), &[("b", ROOMY)]);
    assert_eq!(traffic(&mut rig, 20, served_by("a"), &[("b", ROOMY)]), 0);
    assert!(traffic(&mut rig, 20, served_by("b"), &[("b", ROOMY)]) >= 14);
}

#[test]
fn a_fleet_that_a_schedule_sizes_holds_what_it_is_seen_to_serve() {
    let (both, only_next) = ([("a", ROOMY), ("b", ROOMY)], [("b", ROOMY)]);
    let mut rig = rig(&both);
    traffic(&mut rig, 40, served_by("a"), &both);
    assert_eq!(traffic(&mut rig, 60, served_by("a"), &only_next), 0);
    // Its forecast has kept up, for when the schedule ends.
    assert!(rig.review("a", ROOMY, status(0, 1, 0)) >= 14);
    traffic(&mut rig, 30, served_by("a"), &only_next);
    assert!(traffic(&mut rig, 20, served_by("b"), &only_next) >= 14);
}

#[test]
fn overflow_that_a_cluster_with_its_own_autoscaler_serves_goes_no_further() {
    let policies = [policy("a", 1, 1), policy("b", 2, 1), policy("c", 3, 1)];
    let (kind, mut rig) = (kind(&policies, &[arena()]), rig(&[]));
    let mut answer = |source| {
        (0..100).fold(0, |ready, _| {
            rig.now += 1.0;
            (0..2).for_each(|_| rig.call(&kind, None, served_by(source)));
            rig.review("a", "max=5&startup=6s", status(5, 0, 0));
            rig.review("c", ROOMY, status(0, ready, 0))
        })
    };
    assert_eq!(answer("b"), 0);
    assert!(answer("c") >= 14);
}

#[test]
fn servers_that_reserve_themselves_are_part_of_the_buffer() {
    let (mut rig, mut size) = (rig(&[]), 0);
    for _ in 0..50 {
        rig.now += 30.0;
        let status = Status {
            replicas: size,
            reserved_replicas: size,
            ..EMPTY
        };
        size = rig.review("a", "max=99&buffer=4", status);
        assert_eq!(size, 4);
    }
    // A call makes room for one more beside them, however many reserve themselves.
    rig.call(&one_cluster(), None, served_by("a"));
    for _ in 0..10 {
        rig.now += 5.0;
        let status = Status {
            replicas: size,
            reserved_replicas: size - 1,
            allocations: 1,
            ..status(1, 0, 0)
        };
        size = rig.review("a", "max=99&buffer=4", status);
        assert_eq!(size, 1 + 4 + 1);
    }
}

#[test]
fn calls_that_no_fleet_meets_are_told_with_what_to_add() {
    let by_game = kind(&[policy("a", 1, 1)], &[selector("game", "duel")]);
    let mut rig = rig(&[("a/other", "max=9&labels=game:chess")]);
    rig.wait(&by_game, 3);
    assert_eq!(rig.review("a", "max=9&labels=version:2", EMPTY), 0);
    let entry = rig.planner.unmatched.entries().next().unwrap();
    assert_eq!(
        (entry.selectors(), entry.calls),
        (vec!["game=duel".into()], 3)
    );
    let advice = entry.advice(&rig.planner.fleets);
    assert!(
        advice.ends_with("arena in a, that makes labels=game:duel,version:2"),
        "{advice}"
    );

    let mut labelled = report("a", ROOMY, EMPTY);
    labelled.fleet_labels.insert("game".into(), "duel".into());
    assert!(rig.answer(labelled) >= 3);
    assert_eq!(
        (
            rig.planner.unmatched.entries().count(),
            rig.planner.unmatched_calls
        ),
        (0, 3)
    );
}

#[test]
fn a_fleet_counts_the_calls_that_it_serves_whatever_its_labels_say() {
    let by_game = kind(&[policy("a", 1, 1)], &[selector("game", "duel")]);
    let mut rig = rig(&[("a", ROOMY)]);
    (0..5).for_each(|_| rig.call(&by_game, None, served_by("a")));
    assert_eq!(rig.counted(), [5]);
    assert_eq!(rig.planner.unmatched.entries().count(), 1);
}

#[test]
fn a_flood_of_selectors_is_bounded_and_hides_no_real_demand() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[])];
    rigs[0].call(&one_cluster(), None, End::Unserved);
    for number in 0..5000 {
        let junk = kind(&[policy("a", 1, 1)], &[selector("n", &number.to_string())]);
        rigs[0].wait(&junk, 2);
    }
    assert!(try_kind(&[policy("a", 1, 1)], &[selector("n", &"x".repeat(3000))]).is_none());
    assert!(exchange(&mut rigs) < 20_000);
    for rig in &mut rigs {
        assert_eq!(rig.waiting(), [1]);
        assert!((60..=64).contains(&rig.planner.unmatched.entries().count()));
    }
}

#[test]
fn fleets_are_bounded_and_silent_ones_are_forgotten() {
    let mut rig = rig(&[]);
    for number in 0..MAX_FLEETS_IN_POOL {
        rig.review(&format!("a/f{number}"), ROOMY, EMPTY);
    }
    assert!(
        rig.planner
            .ask(0.0, report("a/more", ROOMY, EMPTY))
            .is_err()
    );
    rig.review("b", ROOMY, EMPTY);
    rig.now = 100.0;
    rig.review("a/more", ROOMY, EMPTY);
    rig.planner.tidy(1000.0, |_| true);
    assert_eq!(rig.loads().len(), 1);
}

#[test]
fn a_key_that_is_retried_without_a_pause_is_one_caller() {
    let mut rig = rig(&[("a", ROOMY)]);
    for number in 1..=200 {
        rig.now += 0.004;
        rig.call(&one_cluster(), Some(7), End::Unserved);
        if number % 60 == 0 {
            assert_eq!(rig.waiting(), [1]);
        }
    }
}

#[test]
fn only_a_call_without_a_key_that_has_not_waited_has_its_refusal_held() {
    let request = Request::parse(Default::default()).ok().unwrap();
    let is_held = |key, waits| {
        let scaling = Scaling::new(&Default::default());
        let refuse = |_| {
            let mut call = scaling.count(one_cluster(), key);
            if waits {
                call.waits();
            }
            call.hold_for_refusal(&request)
        };
        (0..2).map(refuse).any(|hold| !hold.is_zero())
    };
    assert!(is_held(None, false));
    assert!(!is_held(None, true));
    assert!(!is_held(Some(("lobby", &b"match-1"[..])), false));
}
