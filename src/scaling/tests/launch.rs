//! The players' waits and the idle servers under the rule, over many seeds.

use super::closed_loop::{Autoscaler::*, *};

pub fn tier(query: &'static str, ready_at_first: u32) -> Tier {
    Tier {
        autoscaler: Webhook(query),
        startup: 6.0,
        ready_at_first,
        nodes_hold: usize::MAX,
        more_nodes_at: f64::MAX,
        opens_at: 0.0,
        lost_at: f64::MAX,
        rolls: 0.0..0.0,
    }
}

pub fn cloud() -> Tier {
    tier("max=900&startup=6s", 0)
}

/// A quiet evening, with a rush of thirteen times its rate.
pub fn rush() -> Scenario {
    Scenario {
        caller: Caller::Waits,
        burst: (0.0, 0),
        scatter: 0.0,
        tick: 0.0,
        jitter: 0.0,
        has_keys: false,
        balancing: Balancing::Random,
        batch: AGONES_BATCH,
        tiers: vec![tier("max=900&buffer=4&startup=6s", 4)],
        sync: 1.0,
        match_length: 25.0,
        patience: 20.0,
        length: 100.0,
        rate: |at| if (20.0..50.0).contains(&at) { 4.0 } else { 0.3 },
        replicas: 1,
        has_redis: false,
        counts_allocations: true,
        report_lag: 0.0,
    }
}

/// From 30 s on, to ten times the rate within ten start-ups. The calls stop at 90 s.
fn ramp() -> Scenario {
    Scenario {
        length: 90.0,
        rate: |at| match at {
            ..90.0 => 1.0 + 9.0 * ((at - 30.0) / 60.0).max(0.0),
            _ => 0.0,
        },
        ..rush()
    }
}

fn steady(tiers: Vec<Tier>) -> Scenario {
    Scenario {
        tiers,
        length: 150.0,
        rate: |_| 4.0,
        ..rush()
    }
}

fn own_hardware() -> Tier {
    tier("max=900&buffer=4&startup=6s", 40)
}

fn buffer(size: u32) -> Tier {
    Tier {
        autoscaler: Buffer(size),
        ..tier("", size)
    }
}

/// Runs the scenario once for each seed, and checks that every call gets a server.
#[track_caller]
pub fn runs(scenario: &Scenario, seeds: u64) -> Vec<Outcome> {
    let runs = Vec::from_iter((0..seeds).map(|seed| scenario.run(seed)));
    assert_eq!(runs.iter().map(Outcome::unserved).sum::<usize>(), 0);
    runs
}

#[track_caller]
pub fn assert_median(
    runs: &[Outcome],
    figure: impl Fn(&Outcome) -> f64,
    range: impl std::ops::RangeBounds<f64>,
) {
    let mut figures = Vec::from_iter(runs.iter().map(figure));
    figures.sort_by(f64::total_cmp);
    assert!(range.contains(&figures[runs.len() / 2]), "{figures:.2?}");
}

/// On a live Agones, this buffer left 109 of 156 calls without a server, at 396 server-seconds.
#[test]
fn the_model_starves_under_a_small_buffer_as_agones_does() {
    let tiers = vec![buffer(4)];
    let scenario = Scenario { tiers, ..rush() };
    let runs = Vec::from_iter((0..9).map(|seed| scenario.run(seed)));
    let refused = |run: &Outcome| run.unserved() as f64 / run.calls.len() as f64;
    assert_median(&runs, refused, 0.6..0.8);
    assert_median(&runs, Outcome::idle, 380.0..420.0);
}

#[test]
fn a_rush_waits_about_one_start_up_and_costs_far_less_than_a_large_buffer() {
    let ours = runs(&rush(), 21);
    assert!(ours.iter().all(|run| run.p95_wait() <= 1.25 * 6.0));
    let tiers = vec![buffer(32)];
    let buffered = Scenario { tiers, ..rush() }.run(0).idle();
    assert_median(&ours, |run| run.idle() / buffered, ..=0.62);
}

#[test]
fn a_steep_ramp_finds_most_servers_ready_and_the_rest_soon() {
    let runs = runs(&ramp(), 35);
    assert_median(&runs, |run| run.served_at_once(0.0), 0.88..);
    assert_median(&runs, Outcome::p95_wait, ..6.0 / 2.0);
}

#[test]
fn steady_traffic_finds_its_servers_ready_with_few_to_spare() {
    let runs = runs(&steady(vec![own_hardware()]), 5);
    assert_median(&runs, |run| run.served_at_once(30.0), 0.95..);
    let spare = |run: &Outcome| run.idle() / run.calls.len() as f64 / 6.0 - 1.0;
    assert_median(&runs, spare, ..0.8);
}

#[test]
fn three_replicas_with_redis_do_as_well_as_one() {
    let three = Scenario {
        replicas: 3,
        has_redis: true,
        ..rush()
    };
    let runs = runs(&three, 3);
    assert_median(&runs, Outcome::p95_wait, ..=1.25 * 6.0);
    assert_median(&runs, Outcome::idle, ..1900.0);
    // Replicas that disagree would each delete what the other starts.
    let created = |replicas| {
        let scenario = Scenario {
            replicas,
            has_redis: true,
            ..steady(vec![own_hardware()])
        };
        let runs = self::runs(&scenario, 3);
        f64::from(runs.iter().map(|run| run.clusters[0].created).sum::<u32>())
    };
    assert!(created(3) < 1.05 * created(1));
}

#[test]
fn three_replicas_without_redis_follow_the_fleets_own_figures() {
    for counts_allocations in [true, false] {
        let three = Scenario {
            replicas: 3,
            counts_allocations,
            ..steady(vec![own_hardware()])
        };
        assert_median(&runs(&three, 3), |run| run.served_at_once(60.0), 0.75..);
    }
}

#[test]
fn the_cloud_stays_at_zero_while_the_first_tier_copes() {
    for (first, counts_allocations) in [
        (own_hardware(), true),
        (own_hardware(), false),
        (buffer(60), true),
    ] {
        let scenario = Scenario {
            counts_allocations,
            ..steady(vec![first, cloud()])
        };
        assert_median(&runs(&scenario, 3), |run| run.clusters[1].idle, ..=0.0);
    }
}

#[test]
fn the_cloud_starts_before_the_first_tier_is_full_and_returns_to_zero() {
    let capped = tier("max=110&buffer=4&startup=6s", 4);
    let slow_cloud = Tier {
        startup: 15.0,
        ..tier("max=900&startup=15s", 0)
    };
    let short_of_nodes = Tier {
        nodes_hold: 110,
        ..own_hardware()
    };
    for (tiers, at_once) in [
        (vec![capped.clone(), cloud()], 0.9),
        (vec![capped, slow_cloud], 0.85),
        (vec![short_of_nodes, cloud()], 0.65),
    ] {
        let scenario = Scenario {
            tiers,
            length: 190.0,
            ..ramp()
        };
        let runs = runs(&scenario, 9);
        assert_median(&runs, |run| run.served_at_once(30.0), at_once..);
        for cloud in runs.iter().map(|run| &run.clusters[1]) {
            let mut running = cloud.answers.iter().filter(|(_, replicas)| *replicas > 0);
            assert!(running.all(|(at, _)| (30.0..180.0).contains(at)));
            assert!(cloud.allocations > 20);
        }
    }
}

#[test]
fn the_loss_of_the_first_tier_costs_one_start_up() {
    let lost = Tier {
        lost_at: 60.0,
        ..own_hardware()
    };
    let runs = runs(&steady(vec![lost, cloud()]), 3);
    let longest = |run: &Outcome| run.calls.iter().fold(0.0, |most, call| call.1.max(most));
    assert_median(&runs, longest, ..9.0);
    assert_median(&runs, |run| run.served_at_once(75.0), 0.9..);
}

#[test]
fn with_the_default_sync_steady_traffic_is_served_at_once() {
    let scenario = Scenario {
        sync: 30.0,
        length: 400.0,
        ..steady(vec![tier("max=900&startup=6s", 200), cloud()])
    };
    let runs = runs(&scenario, 3);
    assert_median(&runs, |run| run.served_at_once(0.0), 0.95..);
    assert_median(&runs, |run| run.clusters[1].idle, ..=0.0);
}
