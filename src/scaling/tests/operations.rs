//! What operators do to fleets and policies while the calls go on.

use super::{closed_loop::*, launch::*, retrying::burst, *};

fn steady(rate: fn(f64) -> f64, caller: Caller) -> Scenario {
    Scenario {
        rate,
        sync: 2.0,
        match_length: 60.0,
        length: 400.0,
        ..burst(0, caller, "max=9000&startup=20s", 20.0)
    }
}

fn largest_answer(run: &Outcome, from: Seconds) -> f64 {
    let answers = run.clusters[0].answers.iter().filter(|it| it.0 > from);
    answers.map(|it| it.1).max().unwrap().into()
}

#[test]
fn a_rolling_update_does_not_make_the_fleet_grow() {
    let rates: [fn(f64) -> f64; 2] = [|_| 0.2, |_| 2.0];
    // Replicas that share nothing keep as many of the update's servers as another might have asked for.
    for (replicas, has_redis, most) in [(1, false, 1.1), (3, true, 1.1), (3, false, 1.7)] {
        for (rate, seed) in rates
            .into_iter()
            .flat_map(|it| (0..8).map(move |n| (it, n)))
        {
            let mut scenario = Scenario {
                replicas,
                has_redis,
                ..steady(rate, Caller::Waits)
            };
            let without = largest_answer(&scenario.run(seed), 300.0);
            scenario.tiers[0].rolls = 300.0..360.0;
            let with = largest_answer(&scenario.run(seed), 300.0);
            assert!(
                with <= most * without + 1.0,
                "{replicas} {has_redis} {} {seed}: {without}, and {with} in an update",
                rate(0.0)
            );
        }
    }
}

#[test]
fn rolling_back_a_build_that_never_became_ready_does_not_make_the_fleet_grow() {
    let mut scenario = Scenario {
        has_redis: true,
        sync: 2.0,
        length: 120.0,
        ..burst(0, Caller::Waits, "max=9000&buffer=8", 1e6)
    };
    scenario.tiers[0].rolls = 60.0..120.0;
    assert_eq!(largest_answer(&scenario.run(0), 0.0), 8.0);
}

#[test]
fn the_second_tier_goes_on_serving_until_a_new_first_tier_is_ready() {
    let rates: [fn(f64) -> f64; 2] = [|_| 1.0, |_| 10.0];
    for (rate, replicas) in rates.into_iter().zip([3, 1]) {
        let mut scenario = Scenario {
            replicas,
            has_redis: true,
            length: 340.0,
            ..steady(rate, Caller::Waits)
        };
        scenario.tiers.push(scenario.tiers[0].clone());
        scenario.tiers[0].opens_at = 200.0;
        let runs = runs(&scenario, 8);
        let share = runs
            .iter()
            .map(|run| run.served_at_once(200.0))
            .sum::<f64>()
            / 8.0;
        assert!(share > 0.99, "{replicas}: {share}");
        let left = |run: &Outcome| f64::from(run.clusters[1].spare.last().unwrap().1);
        assert_median(&runs, left, ..=4.0);
    }
}

#[test]
fn a_former_first_choice_does_not_grow_for_serving_the_calls_that_had_waited() {
    let mut rig = rig(&[("a", ROOMY), ("b", ROOMY)]);
    let mut entries = rig.wait(&two_tiers(), 4);
    rig.now += 2.0;
    let size = rig.review("a", ROOMY, EMPTY);
    let swapped = Arc::new(kind(&[policy("a", 2, 1), policy("b", 1, 1)], &[arena()]));
    rig.now += 2.0;
    for entry in &mut entries {
        rig.ledger.change_kind(entry, swapped.clone());
        rig.ledger.end(rig.now, entry, served_by("a"));
    }
    let next = rig.review("a", ROOMY, status(4, size - 4, 0));
    assert!(next <= size + 1, "{size}, and then {next}");
}

#[test]
fn a_renamed_cluster_starts_no_more_servers_for_the_calls_that_wait() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[])];
    rigs[1].wait(&kind(&[policy("b", 1, 1)], &[arena()]), 6);
    exchange(&mut rigs);
    assert_eq!(rigs[0].review("b", ROOMY, status(0, 0, 7)), 7);
}

#[test]
fn edits_of_the_url_and_repeated_reviews_do_not_change_the_sync_interval() {
    let mut rig = rig(&[]);
    let reviews = [(30.0, 9); 4].into_iter();
    for (gap, max) in reviews.chain([(3.0, 8), (3.0, 7), (0.1, 7), (0.1, 7)]) {
        rig.now += gap;
        rig.review("a", &format!("max={max}&startup=10s"), EMPTY);
    }
    assert_eq!(rig.planner.fleets.all()[0].horizon(), 40.0);
}

#[test]
fn a_fleet_that_keeps_running_dry_is_not_called_slow_once_its_servers_come_on_time() {
    let mut rig = rig(&[]);
    let mut is_slow_after = |seconds: u64, status: &dyn Fn(u64) -> Status| {
        for second in 1..=seconds {
            rig.now += 1.0;
            rig.review("a", "min=10&max=10&startup=10s", status(second));
        }
        rig.planner.fleets.all()[0].delivery.slow_rate.is_some()
    };
    assert!(is_slow_after(40, &|_| status(0, 0, 10)));
    // Each server is taken as it becomes Ready, and its match ends at once.
    let on_time = |allocations| Status {
        allocations,
        ..status(0, 0, 10)
    };
    assert!(!is_slow_after(40, &on_time));
}

#[test]
fn a_fleet_that_loses_its_spare_servers_is_slow_only_if_their_replacements_are() {
    let (mut rig, mut allocations) = (rig(&[]), 0);
    let mut is_slow_after = |taken: u64, ready: u32| {
        (rig.now, allocations) = (rig.now + 2.0, allocations + taken);
        let status = Status {
            allocations,
            ..status(10, ready, 12 - ready)
        };
        rig.review("a", "min=22&max=22&startup=8s", status);
        rig.planner.fleets.all()[0].delivery.slow_rate.is_some()
    };
    assert!(!(0..20).any(|_| is_slow_after(1, 8)));
    // As in a `Recreate` update. The new servers have 14 s.
    assert!(!(0..7).any(|_| is_slow_after(0, 0)));
    assert!((0..2).any(|_| is_slow_after(0, 0)));
}

#[test]
fn calls_do_not_count_for_a_fleet_that_may_have_no_servers() {
    let mut rig = rig(&[("a", "max=0"), ("b", ROOMY)]);
    let both = kind(&[policy("a", 1, 1), policy("b", 1, 1)], &[arena()]);
    (0..10).for_each(|_| rig.call(&both, None, served_by("b")));
    assert_eq!(rig.counted(), [0, 10]);
}

#[test]
fn a_full_fleet_that_is_used_past_the_gateway_does_not_keep_another_from_shrinking() {
    let (mut rig, mut size) = (rig(&[]), 0);
    for review in 0..100 {
        rig.now += 2.0;
        let full = Status {
            allocations: 2 * review,
            ..status(9, 0, 1)
        };
        rig.review("a", "max=10&startup=8s", full);
        let buffer = if review < 50 { 5 } else { 0 };
        let query = format!("max=99&startup=8s&buffer={buffer}");
        size = rig.review("b", &query, status(0, size, 0));
    }
    assert_eq!(size, 0);
}

#[test]
fn a_stuck_update_does_not_grow_because_some_servers_are_taken_past_the_gateway() {
    let (mut rigs, mut size) = ([rig(&[])], 8_u32);
    for review in 0..100 {
        rigs[0].now += 2.0;
        exchange(&mut rigs);
        let surge = if review > 50 { size.div_ceil(4) } else { 0 };
        let status = Status {
            allocations: review / 10,
            ..status(0, 0, size + surge)
        };
        size = rigs[0].review("a", "max=99&buffer=8", status);
        assert!(size <= 10, "{review}: {size}");
    }
}

#[test]
fn the_second_tier_keeps_its_servers_for_as_long_as_the_first_is_short_of_nodes() {
    let mut scenario = Scenario {
        match_length: 12.0,
        length: 900.0,
        sync: 2.0,
        rate: |_| 0.5,
        ..burst(0, Caller::Waits, "max=20&startup=10s", 10.0)
    };
    scenario.tiers.push(scenario.tiers[0].clone());
    scenario.tiers[0].nodes_hold = 9;
    let runs = runs(&scenario, 8);
    let share = runs.iter().map(|run| run.served_at_once(100.0));
    let share = share.sum::<f64>() / 8.0;
    assert!(share > 0.995, "{share}");
}
