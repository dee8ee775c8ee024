//! What the rule learns from traffic and fleets that surprise it, over hours.

use super::{closed_loop::*, retrying::burst, *};

fn steady(startup: f64, length: f64) -> Scenario {
    Scenario {
        sync: 5.0,
        rate: |_| 0.5,
        match_length: 600.0,
        length,
        ..burst(0, Caller::Waits, "max=90000&startup=30s", startup)
    }
}

#[test]
fn one_burst_leaves_no_wider_margin_behind() {
    let rates: [fn(f64) -> f64; 2] = [|_| 0.5, |_| 0.02];
    for (rate, matches) in rates.into_iter().zip([500, 100]) {
        let scenario = Scenario {
            rate,
            burst: (6000.0, matches),
            ..steady(30.0, 8400.0)
        };
        let run = scenario.run(1);
        let (before, after) = (run.spare(4000.0..5900.0), run.spare(7200.0..8400.0));
        assert!(after < 1.2 * before + 2.0, "{matches}: {before} {after}");
    }
}

#[test]
fn a_long_want_of_nodes_leaves_no_wider_margin_behind() {
    let mut scenario = Scenario {
        patience: 60.0,
        ..steady(30.0, 6000.0)
    };
    let unlimited = scenario.run(1).spare(5400.0..6000.0);
    (
        scenario.tiers[0].nodes_hold,
        scenario.tiers[0].more_nodes_at,
    ) = (280, 4800.0);
    let run = scenario.run(1);
    let after = run.spare(5400.0..6000.0);
    assert!(
        run.unserved() > 0 && after < 1.3 * unlimited,
        "{unlimited} {after}"
    );
}

#[test]
fn a_rush_that_keeps_coming_back_is_provided_for() {
    let scenario = Scenario {
        rate: |at| if at % 900.0 < 60.0 { 3.8 } else { 0.5 },
        ..steady(30.0, 18_000.0)
    };
    let share = scenario.run(1).served_at_once(12_000.0);
    assert!(share > 0.93, "{share}");
}

#[test]
fn calls_that_are_refused_beside_ready_servers_do_not_widen_the_margin() {
    let (mut rig, mut spare) = (rig(&[]), 50);
    for review in 1..2000 {
        rig.now += 5.0;
        (0..4).for_each(|_| rig.call(&one_cluster(), None, served_by("a")));
        rig.call(&one_cluster(), Some(review), End::Unserved);
        let status = Status {
            allocations: 4 * review,
            ..status(100, spare, 0)
        };
        spare = rig.review("a", "max=1000", status) - 100;
    }
    // A horizon has 35 calls, and the margin for those is about 15.
    assert!(spare < 55, "{spare}");
}

#[test]
fn reserved_servers_are_part_of_the_buffer_again_once_the_calls_have_stopped() {
    let (mut rig, query) = (rig(&[]), "max=1000&buffer=4");
    let mut size = 4;
    let mut review = |rig: &mut Rig| {
        rig.now += 30.0;
        let status = Status {
            replicas: size,
            reserved_replicas: 4,
            ready_replicas: size - 4,
            ..EMPTY
        };
        size = rig.review("a", query, status);
        size
    };
    for _ in 0..3 {
        review(&mut rig);
        rig.call(&one_cluster(), None, served_by("a"));
    }
    let sizes = Vec::from_iter((0..200).map(|_| review(&mut rig)));
    assert!(sizes[0] > 4 && sizes[199] == 4, "{sizes:?}");
}

/// Agones counts an allocation at once, and shows the server as Allocated a moment later.
#[test]
fn an_allocation_that_two_reviews_show_counts_once() {
    let last_answer = |allocated_at_first| {
        let mut rig = rig(&[]);
        let review = |rig: &mut Rig, allocations, allocated| {
            rig.now += 1.0;
            let status = Status {
                allocations,
                ..status(allocated, 10 - allocated, 0)
            };
            rig.review("a", ROOMY, status)
        };
        (0..60).for_each(|_| _ = review(&mut rig, 0, 0));
        (0..5).for_each(|_| rig.call(&one_cluster(), None, served_by("a")));
        review(&mut rig, 5, allocated_at_first);
        (0..3).fold(0, |_, _| review(&mut rig, 5, 5))
    };
    assert_eq!(last_answer(0), last_answer(5));
}

#[test]
fn servers_that_take_longer_than_startup_says_come_on_top() {
    for (real_startup, least) in [(45.0, 0.96), (60.0, 0.85), (100.0, 0.75)] {
        let scenario = Scenario {
            rate: |_| 3.0,
            ..steady(real_startup, 4000.0)
        };
        let share = scenario.run(3).served_at_once(1200.0);
        assert!(share > least, "{real_startup}: {share}");
    }
}

#[test]
fn a_fleet_whose_servers_are_late_still_returns_to_zero() {
    let scenario = Scenario {
        rate: |at| if at < 600.0 { 1.0 } else { 0.0 },
        ..steady(75.0, 2400.0)
    };
    assert_eq!(scenario.run(1).spare(2000.0..2400.0), 0.0);
}
