//! Matchmakers that send none of our headers, with the rule closing the loop.

use super::{closed_loop::*, launch::*};

/// These matches begin together at an empty fleet, and do not end.
pub fn burst(matches: usize, caller: Caller, query: &'static str, startup: f64) -> Scenario {
    Scenario {
        caller,
        burst: (5.0, matches),
        tiers: vec![Tier {
            startup,
            ..tier(query, 0)
        }],
        rate: |_| 0.0,
        match_length: 1e6,
        patience: 1e6,
        length: 10.0 + 5.0 * startup,
        ..rush()
    }
}

#[test]
fn retries_start_about_one_server_for_each_match() {
    use Caller::*;
    for caller in [
        Retries(1.0),
        Retries(2.0),
        Retries(5.0),
        WaitsAndRetries(3.0),
        Waits,
    ] {
        for (query, startup) in [("max=900&startup=15s", 15.0), ("max=900&startup=60s", 60.0)] {
            for (matches, most, replicas) in [
                (1, 4, 1),
                (15, 20, 1),
                (1, 4, 3),
                (15, 20, 3),
                (100, 110, 1),
            ] {
                let scenario = Scenario {
                    replicas,
                    has_redis: true,
                    ..burst(matches, caller, query, startup)
                };
                let run = scenario.run(1);
                let (created, wait) = (run.clusters[0].created, run.p95_wait());
                let case = format!("{caller:?} {query} {matches} on {replicas}: {created} {wait}");
                assert_eq!(run.calls.len(), matches, "{case}");
                // A caller without a key who stops waiting at one replica and starts at another is
                // two until they next exchange, and here all do so at the same moment.
                let is_in_step = matches!(caller, WaitsAndRetries(_)) && replicas > 1;
                let most = if is_in_step {
                    most.max(2 * matches as u32)
                } else {
                    most
                };
                assert!(created <= most && wait < startup + 8.0, "{case}");
            }
        }
    }
}

/// In about one run in ten, a review comes just after other replicas have served the calls.
#[test]
fn matches_that_are_served_together_on_three_replicas_count_once() {
    for batch in BATCHES {
        for (caller, scatter) in [
            (Caller::Waits, 0.0),
            (Caller::Retries(1.0), 0.0),
            (Caller::Retries(1.0), 1.0),
        ] {
            let scenario = Scenario {
                batch,
                scatter,
                replicas: 3,
                has_redis: true,
                sync: 2.0,
                length: 50.0,
                ..burst(15, caller, "max=900", 30.0)
            };
            let created = runs(&scenario, 30)
                .into_iter()
                .map(|it| it.clusters[0].created);
            let too_many = Vec::from_iter(created.filter(|created| *created > 17));
            // In one run in a hundred, scattered calls are counted slowly enough to look like a rush.
            let allowed = usize::from(scatter > 0.0);
            assert!(
                too_many.len() <= allowed,
                "{caller:?} {scatter} {batch}: {too_many:?}"
            );
        }
    }
}

#[test]
fn a_rush_of_retrying_callers_costs_about_what_one_of_waiting_callers_does() {
    let slow = |caller| Scenario {
        caller,
        tiers: vec![Tier {
            startup: 24.0,
            ..tier("max=900&buffer=4&startup=24s", 4)
        }],
        sync: 4.0,
        match_length: 100.0,
        patience: 80.0,
        length: 400.0,
        rate: |at| {
            if (80.0..200.0).contains(&at) {
                1.0
            } else {
                0.075
            }
        },
        ..rush()
    };
    let waiting = runs(&slow(Caller::Waits), 30);
    // Chance must not make a short rush look clumped, and so much dearer.
    let dear = waiting
        .iter()
        .filter(|run| run.idle() > 0.65 * 32.0 * 400.0);
    assert!(dear.count() <= 1);
    assert_median(&waiting, |run| run.idle() / (32.0 * 400.0), ..0.62);
    assert_median(&waiting, Outcome::p95_wait, ..1.1 * 24.0);
    // Their retries pile up, and must not pass for a rate of new matches.
    let retrying = runs(&slow(Caller::Retries(1.0)), 11);
    assert_median(&retrying, Outcome::p95_wait, ..1.1 * 24.0);
    assert_median(&retrying, |run| run.idle() / (32.0 * 400.0), ..0.58);
}

#[test]
fn callers_that_never_retry_get_their_fleet_within_three_start_ups() {
    let rates: [fn(f64) -> f64; 3] = [|_| 0.5, |_| 2.0, |_| 20.0];
    let fleets = [("max=9000&startup=8s", 8.0), ("max=9000&startup=60s", 60.0)];
    for (batch, (query, startup)) in BATCHES
        .into_iter()
        .flat_map(|batch| fleets.map(|it| (batch, it)))
    {
        for (rate, replicas) in rates.into_iter().zip([1, 3, 1]) {
            let scenario = Scenario {
                batch,
                rate,
                replicas,
                has_redis: true,
                length: 7.0 * startup,
                ..burst(0, Caller::GivesUp, query, startup)
            };
            // Where calls are few, one run says little.
            let seeds = if rate(0.0) * startup < 10.0 { 31 } else { 3 };
            let runs = Vec::from_iter((0..seeds).map(|seed| scenario.run(seed)));
            assert_median(&runs, |run| run.served_at_once(3.0 * startup + 2.0), 0.9..);
        }
    }
}

#[test]
fn an_ordinary_gap_between_rare_calls_does_not_end_the_belief_in_their_rate() {
    let scenario = Scenario {
        rate: |_| 0.3,
        length: 150.0,
        ..burst(0, Caller::GivesUp, "max=9000", 30.0)
    };
    let shares = (0..30).map(|seed| scenario.run(seed).served_at_once(110.0));
    let mean = shares.sum::<f64>() / 30.0;
    assert!(mean > 0.95, "{mean}");
}

#[test]
fn the_cloud_takes_what_a_full_first_tier_refuses_and_no_multiple_of_it() {
    // The cloud needs about 110 servers, and more for a while if refused callers come back.
    for (caller, limit) in [(Caller::GivesUp, 160.0), (Caller::Retries(1.0), 200.0)] {
        let scenario = Scenario {
            caller,
            tiers: vec![tier("max=30&startup=6s", 0), cloud()],
            rate: |_| 4.0,
            length: 120.0,
            ..rush()
        };
        let runs = Vec::from_iter((0..3).map(|seed| scenario.run(seed)));
        assert_median(&runs, |run| run.served_at_once(30.0), 0.9..);
        let most = |run: &Outcome| run.clusters[1].answers.iter().map(|it| it.1).max();
        assert_median(&runs, |run| most(run).unwrap().into(), ..limit);
    }
}

#[test]
fn retries_that_are_out_of_step_show_their_pause_and_start_about_one_server_for_each_match() {
    for pause in [1.0, 2.0, 3.3, 5.0, 8.0] {
        for (matches, replicas) in [(15, 3), (100, 1)] {
            let scenario = Scenario {
                scatter: pause,
                replicas,
                has_redis: true,
                ..burst(matches, Caller::Retries(pause), "max=9000", 30.0)
            };
            let runs = runs(&scenario, 5);
            let created = |run: &Outcome| f64::from(run.clusters[0].created) / matches as f64;
            assert!(runs.iter().all(|run| created(run) <= 2.0), "{pause}");
            assert_median(&runs, created, 1.0..1.35);
            // All are asked for before the first are Ready.
            assert_median(&runs, Outcome::p95_wait, ..59.0);
        }
    }
}

#[test]
fn a_caller_that_pauses_for_long_or_backs_off_is_still_one_caller() {
    use Caller::*;
    for caller in [
        Retries(10.0),
        Retries(15.0),
        Retries(30.0),
        BacksOff(10.0),
        BacksOff(30.0),
    ] {
        for (matches, most, has_keys) in [(1, 4, false), (15, 20, false), (15, 20, true)] {
            let scenario = Scenario {
                has_keys,
                ..burst(matches, caller, "max=9000&startup=90s", 90.0)
            };
            let run = scenario.run(1);
            let created = run.clusters[0].created;
            assert!(
                run.calls.len() == matches && created <= most,
                "{caller:?}: {created}"
            );
        }
    }
}

#[test]
fn batches_do_not_make_the_fleet_delete_its_starting_servers_between_them() {
    for (caller, has_keys) in [
        (Caller::Waits, false),
        (Caller::GivesUp, false),
        (Caller::GivesUp, true),
    ] {
        let scenario = Scenario {
            has_keys,
            tick: 15.0,
            sync: 2.0,
            rate: |_| 2.0,
            match_length: 300.0,
            length: 900.0,
            ..burst(0, caller, "max=9000", 30.0)
        };
        let run = scenario.run(0);
        let (cluster, share) = (&run.clusters[0], run.served_at_once(200.0));
        let created = f64::from(cluster.created) / cluster.allocations as f64;
        assert!(
            created < 1.4 && share > 0.95,
            "{caller:?}: {created} {share}"
        );
    }
}

#[test]
fn chance_seldom_makes_callers_that_never_retry_look_like_retries() {
    let scenario = Scenario {
        rate: |_| 5.0,
        length: 150.0,
        ..burst(0, Caller::GivesUp, "max=9000", 30.0)
    };
    for seed in 0..40 {
        let share = scenario.run(seed).served_at_once(92.0);
        assert!(share > 0.8, "{seed}: {share}");
    }
}

#[test]
fn retries_after_random_pauses_start_about_two_servers_for_each_match() {
    for (pause, jitter) in [(1.0, 1.0), (2.0, 4.0)] {
        for matches in [15, 100] {
            let scenario = Scenario {
                scatter: pause + jitter,
                jitter,
                ..burst(matches, Caller::Retries(pause), "max=9000", 30.0)
            };
            let created = |run: &Outcome| f64::from(run.clusters[0].created) / matches as f64;
            assert_median(&runs(&scenario, 3), created, 1.0..2.5);
        }
    }
}

#[test]
fn long_pauses_that_vary_a_little_do_not_pass_for_callers_that_never_retry() {
    for (query, startup, sync, pause) in [
        ("max=9000", 30.0, 1.0, 5.0),
        ("max=9000&startup=90s", 90.0, 30.0, 10.0),
    ] {
        for matches in [4, 12, 60] {
            let scenario = Scenario {
                sync,
                scatter: 1.1 * pause,
                jitter: 0.1 * pause,
                ..burst(matches, Caller::Retries(pause), query, startup)
            };
            let created = |run: &Outcome| f64::from(run.clusters[0].created) / matches as f64;
            assert_median(&runs(&scenario, 5), created, 1.0..2.0);
        }
    }
}

/// Serving the first callers takes a fifth off these calls, which must not be put down to chance.
#[test]
fn many_callers_whose_pause_does_not_show_are_never_believed_as_a_rate() {
    for batch in BATCHES {
        let scenario = Scenario {
            batch,
            sync: 2.0,
            scatter: 5.5,
            jitter: 0.5,
            length: 135.0,
            ..burst(100, Caller::Retries(5.0), "max=9000", 30.0)
        };
        for run in runs(&scenario, 30) {
            let created = run.clusters[0].created;
            assert!(created <= 200, "{batch}: {created}");
        }
    }
}

#[test]
fn batches_that_are_never_retried_get_most_of_their_fleet_within_three_start_ups() {
    let rates: [fn(f64) -> f64; 2] = [|_| 20.0, |_| 2.0];
    for (rate, tick) in rates.into_iter().zip([5.0, 13.0]) {
        let scenario = Scenario {
            rate,
            tick,
            sync: 2.0,
            length: 135.0,
            ..burst(0, Caller::GivesUp, "max=9000", 30.0)
        };
        let shares = (0..30).map(|seed| scenario.run(seed).served_at_once(tick + 90.0));
        let mean = shares.sum::<f64>() / 30.0;
        assert!(mean > 0.85, "{tick}: {mean}");
    }
}

#[test]
fn one_batch_of_keyed_matches_and_a_later_call_are_no_rate() {
    let scenario = Scenario {
        has_keys: true,
        scatter: 0.5,
        sync: 2.0,
        rate: |at| if (55.0..80.0).contains(&at) { 0.1 } else { 0.0 },
        ..burst(60, Caller::Retries(1.0), "max=9000", 30.0)
    };
    for run in runs(&scenario, 5) {
        let (created, matches) = (run.clusters[0].created, run.calls.len() as u32);
        assert!(created <= matches + 8, "{created} for {matches}");
    }
}

#[test]
fn quick_retries_that_stop_together_do_not_pass_for_slow_ones() {
    for patience in [12.0, 1e6] {
        for seed in 0..12 {
            let scenario = Scenario {
                scatter: 0.2,
                patience,
                ..burst(100, Caller::Retries(0.2), "max=9000", 30.0)
            };
            let created = scenario.run(seed).clusters[0].created;
            assert!(created <= 300, "{patience} {seed}: {created}");
        }
    }
}

#[test]
fn quick_retries_start_only_a_few_servers_for_each_match_however_fast_the_allocator_refuses() {
    for batch in BATCHES {
        for pause in [0.0, 0.1, 0.3] {
            for (matches, replicas, most) in [(1, 1, 6), (1, 3, 9), (15, 1, 50), (15, 3, 50)] {
                let scenario = Scenario {
                    batch,
                    replicas,
                    has_redis: true,
                    length: 60.0,
                    ..burst(matches, Caller::Retries(pause), "max=9000", 30.0)
                };
                for run in runs(&scenario, 5) {
                    let created = run.clusters[0].created;
                    assert!(
                        created <= most,
                        "{batch} {pause} {matches} on {replicas}: {created}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_retry_loop_that_comes_back_to_a_replica_seldom_looks_like_a_rush() {
    let scenario = Scenario {
        batch: BATCHES[1],
        replicas: 3,
        has_redis: true,
        sync: 2.0,
        length: 45.0,
        ..burst(1, Caller::Retries(0.0), "max=9000", 30.0)
    };
    let created = runs(&scenario, 80)
        .into_iter()
        .map(|it| it.clusters[0].created);
    let too_many = Vec::from_iter(created.filter(|created| *created > 10));
    assert!(too_many.len() <= 1, "{too_many:?}");
}

/// Each try goes to the next of three replicas, in front of an agent. It has no matches yet.
fn round_three_replicas(pause: f64, query: &'static str, startup: f64) -> Scenario {
    Scenario {
        balancing: Balancing::RoundRobin,
        batch: BATCHES[1],
        replicas: 3,
        has_redis: true,
        sync: 2.0,
        ..burst(0, Caller::Retries(pause), query, startup)
    }
}

#[test]
fn a_short_start_up_does_not_make_one_burst_of_retries_a_rush() {
    for (matches, pause, scatter, most) in [(1, 0.0, 0.0, 9), (15, 1.0, 0.5, 17)] {
        for seed in 0..40_u32 {
            let scenario = Scenario {
                scatter,
                burst: (5.0 + f64::from(seed) / 20.0, matches),
                ..round_three_replicas(pause, "max=9000&startup=8s", 8.0)
            };
            let created = scenario.run(seed.into()).clusters[0].created;
            assert!(created <= most, "{matches} matches, seed {seed}: {created}");
        }
    }
}

#[test]
fn retry_loops_that_go_round_the_replicas_in_turn_are_held_by_each() {
    for seed in 0..60 {
        let scenario = Scenario {
            scatter: 0.5,
            burst: (5.0 + f64::from(seed % 20_u32) / 20.0, 15),
            length: 95.0,
            ..round_three_replicas(0.0, "max=9000", 30.0)
        };
        let created = scenario.run(seed.into()).clusters[0].created;
        assert!(created <= 60, "{seed}: {created}");
    }
}

#[test]
fn callers_with_keys_that_give_up_in_a_long_shortage_stop_counting() {
    let largest = |caller, jitter, replicas| {
        let mut scenario = Scenario {
            jitter,
            replicas,
            has_keys: true,
            has_redis: true,
            rate: |_| 0.5,
            patience: 60.0,
            length: 400.0,
            ..burst(0, caller, "max=5000", 30.0)
        };
        scenario.tiers[0].nodes_hold = 0;
        let answers = scenario.run(1).clusters.remove(0).answers;
        f64::from(answers.iter().map(|it| it.1).max().unwrap())
    };
    let waiting = largest(Caller::Waits, 0.0, 1);
    for (pause, jitter, replicas) in [(1.0, 0.0, 1), (1.0, 4.0, 1), (0.1, 0.0, 3), (1.0, 2.0, 3)] {
        let ratio = largest(Caller::Retries(pause), jitter, replicas) / waiting;
        assert!((0.8..1.25).contains(&ratio), "{pause} {replicas}: {ratio}");
    }
}

#[test]
fn retries_that_pile_up_on_full_nodes_are_not_believed_as_a_rate() {
    let mut scenario = Scenario {
        rate: |_| 0.5,
        match_length: 120.0,
        patience: 60.0,
        length: 900.0,
        ..burst(0, Caller::Retries(1.0), "max=5000", 30.0)
    };
    scenario.tiers[0].nodes_hold = 40;
    for run in (0..3).map(|seed| scenario.run(seed)) {
        let most = run.clusters[0].answers.iter().map(|it| it.1).max().unwrap();
        assert!(most < 200, "{most}");
    }
}

#[test]
fn with_the_default_sync_callers_that_never_retry_wait_two_syncs_more() {
    let scenario = Scenario {
        sync: 30.0,
        rate: |_| 5.0,
        length: 300.0,
        ..burst(0, Caller::GivesUp, "max=9000", 30.0)
    };
    let runs = Vec::from_iter((0..3).map(|seed| scenario.run(seed)));
    assert_median(&runs, |run| run.served_at_once(150.0), 0.95..);
}

#[test]
fn the_share_served_at_once_shows_an_outage() {
    let scenario = Scenario {
        rate: |_| 5.0,
        match_length: 60.0,
        length: 600.0,
        ..burst(0, Caller::GivesUp, "max=100", 30.0)
    };
    let run = scenario.run(1);
    let (real, reported) = (run.served_at_once(0.0), run.reported_at_once);
    assert!(
        real < 0.3 && (reported - real).abs() < 0.05,
        "{real} {reported}"
    );
}
