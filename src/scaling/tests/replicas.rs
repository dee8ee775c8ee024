//! What replicas make of each other, with Redis and without.

use fastrand::Rng;

use super::{super::planner::SHARE_LIFETIME, closed_loop::*, launch::*, retrying::burst, *};

#[test]
fn a_keys_retries_are_one_call_across_replicas_whose_clocks_differ() {
    let mut rigs = [0.0, 40.0, -40.0].map(|now| Rig { now, ..rig(&[]) });
    rigs[0].review("a", ROOMY, EMPTY);
    exchange(&mut rigs);
    for turn in 0..20 {
        let end = if turn < 19 {
            End::Unserved
        } else {
            served_by("a")
        };
        rigs[turn % 3].call(&one_cluster(), Some(7), end);
        rigs.iter_mut().for_each(|rig| rig.now += 0.3);
        exchange(&mut rigs);
        exchange(&mut rigs);
        assert_eq!(rigs.each_mut().map(Rig::counted), [[1]; 3], "turn {turn}");
    }
}

/// A replica of another build must find the same hash.
#[test]
fn a_keys_hash_is_the_start_of_a_sha_256() {
    let key = serde_json::to_string(&Key::new("lobby", b"match-1")).unwrap();
    assert_eq!(key, "11507437701066830035");
}

#[test]
fn a_dead_replicas_waiting_calls_expire() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[])];
    rigs[0].wait(&one_cluster(), 3);
    rigs[1].wait(&one_cluster(), 4);
    exchange(&mut rigs);
    assert_eq!(rigs.each_mut().map(Rig::waiting), [[7], [7]]);
    rigs[1].now += SHARE_LIFETIME;
    assert_eq!(rigs[1].waiting(), [4]);
}

#[test]
fn every_waiting_call_reaches_the_others_however_latencies_order_the_clusters() {
    let names = Vec::from_iter((0..36).map(|number| format!("c{number}")));
    for calls in [400, 5000] {
        let mut rng = Rng::with_seed(calls);
        let mut rigs = [rig(&[]), rig(&[])];
        for name in &names {
            rigs[0].review(name, ROOMY, EMPTY);
        }
        for _ in 0..calls {
            let policies = Vec::from_iter(names.iter().map(|it| policy(it, rng.u32(..), 1)));
            rigs[0].wait(&kind(&policies, &[arena()]), 1);
        }
        assert!(exchange(&mut rigs) < 1 << 20);
        let [own, heard] = rigs.each_mut().map(Rig::waiting);
        assert_eq!(u64::from(heard.iter().sum::<u32>()), calls);
        assert_eq!(own, heard);
    }
}

#[test]
fn calls_count_once_if_a_review_shows_their_servers_before_they_are_heard_of() {
    let taken = Status {
        allocations: 20,
        ..status(20, 0, 0)
    };
    // The calls are another replica's, or those of one that has too many fleets to count them first.
    for (serving, other_fleets) in [(1, 0), (0, 40)] {
        let mut rigs = Vec::from_iter((0..=serving).map(|_| rig(&[])));
        for number in 0..other_fleets {
            rigs[0].review(&format!("b/{number}"), ROOMY, EMPTY);
        }
        rigs[0].review("a", ROOMY, status(0, 0, 20));
        exchange(&mut rigs);
        let calls = rigs[serving].wait(&one_cluster(), 20);
        exchange(&mut rigs);
        rigs.iter_mut().for_each(|rig| rig.now += 2.0);
        rigs[0].review("a", ROOMY, status(0, 0, 20));

        rigs.iter_mut().for_each(|rig| rig.now += 2.0);
        for call in &calls {
            rigs[serving].ledger.end(4.0, call, served_by("a"));
        }
        let planner = &mut rigs[0].planner;
        let asked = planner.ask(4.0, report("a", ROOMY, taken)).unwrap();
        let size = planner.answer(4.0, asked);
        assert!(size <= 25, "{other_fleets}: {size}");

        exchange(&mut rigs);
        rigs[0].now += 2.0;
        let size = rigs[0].review("a", ROOMY, taken);
        assert!(size <= 25, "{other_fleets}: {size}");
    }
}

#[test]
fn calls_that_wait_because_others_took_the_servers_are_not_thought_to_have_got_them() {
    for sync in [2.0, 30.0] {
        let mut rigs = [rig(&[]), rig(&[])];
        rigs[0].review("a", ROOMY, status(0, 20, 0));
        rigs.iter_mut().for_each(|rig| rig.now += sync);
        rigs[1].wait(&one_cluster(), 20);
        exchange(&mut rigs);
        let taken = Status {
            allocations: 20,
            ..status(20, 0, 0)
        };
        let size = rigs[0].review("a", ROOMY, taken);
        assert!(size >= 40, "{sync}: {size}");
    }
}

#[test]
fn a_new_replica_takes_over_the_others_forecast() {
    let mut rigs = [rig(&[]), rig(&[])];
    let (mut size, mut allocations) = (0, 0);
    let mut review = |rig: &mut Rig| {
        rig.now += 30.0;
        (0..10).for_each(|_| rig.call(&one_cluster(), None, served_by("a")));
        allocations += 10;
        let status = Status {
            allocations,
            ..status(100, size, 0)
        };
        size = rig.review("a", "max=1000&startup=90s", status) - 100;
        size
    };
    let before = (0..150).fold(0, |_, _| review(&mut rigs[0]));
    exchange(&mut rigs);
    for number in 0..20 {
        let after = review(&mut rigs[1]);
        // At first it has not seen matches end, and so provides for one more sync's calls.
        let most = before + if number < 8 { 10 } else { 3 };
        assert!(
            before > 40 && (before - 1..=most).contains(&after),
            "{before} {after}"
        );
    }
}

#[test]
fn a_new_replica_keeps_the_last_server_for_as_long_as_the_others_would() {
    let mut rigs = [rig(&[]), rig(&[])];
    let mut size = 0;
    let mut pass_hours = |rig: &mut Rig, hours: u32| {
        for _ in 0..120 * hours {
            rig.now += 30.0;
            size = rig.review("a", "max=1000", status(0, size, 0));
        }
        size
    };
    for hours in [3, 2] {
        rigs[0].call(&one_cluster(), Some(hours.into()), End::Unserved);
        pass_hours(&mut rigs[0], hours);
    }
    exchange(&mut rigs);
    assert_eq!([3, 2].map(|hours| pass_hours(&mut rigs[1], hours)), [1, 0]);
}

#[test]
fn replicas_that_share_nothing_never_cut_a_fleet_that_has_none_ready() {
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let mut rigs = [(); 3].map(|()| rig(&[]));
        let (mut size, mut waiting) = (0, 0);
        for _ in 0..40 {
            rigs.iter_mut().for_each(|rig| rig.now += 1.0);
            let calls = rng.usize(..4);
            rigs[rng.usize(..3)].wait(&one_cluster(), calls);
            waiting += calls as u32;
            let query = "max=1000&startup=60s";
            let next = rigs[rng.usize(..3)].review("a", query, status(0, 0, size));
            assert!(next >= size, "seed {seed}: {size}, then {next}");
            size = next;
        }
        assert!(
            (waiting * 3 / 4..waiting * 2).contains(&size),
            "seed {seed}: {waiting} {size}"
        );
    }
}

#[test]
fn replicas_that_have_lost_redis_do_not_take_each_others_servers_for_a_rolling_update() {
    let mut rigs = [rig(&[("a", ROOMY)]), rig(&[("a", ROOMY)])];
    let after_50_matches = |starting| Status {
        allocations: 50,
        ..status(0, 0, starting)
    };
    (0..50).for_each(|_| rigs[0].call(&one_cluster(), None, served_by("a")));
    exchange(&mut rigs);
    let mut size = 0;
    for second in 0..1000 {
        rigs.iter_mut().for_each(|rig| rig.now += 1.0);
        let rig = &mut rigs[second % 2];
        let calls = [2, 2, 0, 1].get(second.wrapping_sub(990));
        rig.wait(&one_cluster(), *calls.unwrap_or(&0));
        let starting = if second < 990 { 0 } else { size };
        size = rig.review("a", ROOMY, after_50_matches(starting));
        assert!(size >= starting, "{second}: {starting}, then {size}");
    }
}

#[test]
fn replicas_that_share_nothing_start_a_few_matches_in_one_start_up_and_then_rest() {
    for (caller, most) in [(Caller::Waits, 10), (Caller::Retries(1.0), 20)] {
        let scenario = Scenario {
            replicas: 3,
            length: 500.0,
            ..burst(5, caller, "max=900", 30.0)
        };
        for run in runs(&scenario, 10) {
            let Cluster {
                created,
                deleted_in_need,
                ..
            } = run.clusters[0];
            let wait = run.p95_wait();
            assert!(
                created <= most && deleted_in_need == 0 && wait < 50.0,
                "{caller:?}: {created} {deleted_in_need} {wait}"
            );
        }
    }
}

#[test]
fn replicas_that_are_seldom_reviewed_do_not_cut_servers_that_are_slow_to_start() {
    let scenario = Scenario {
        replicas: 3,
        balancing: Balancing::None,
        sync: 5.0,
        ..burst(5, Caller::Waits, "max=900&startup=10s", 60.0)
    };
    for seed in 0..40 {
        let deleted = scenario.run(seed).clusters[0].deleted_in_need;
        assert_eq!(deleted, 0, "{seed}");
    }
}

#[test]
fn replicas_that_see_no_call_keep_the_next_tiers_servers_for_the_overflow() {
    let slow = |query, ready| Tier {
        startup: 8.0,
        ..tier(query, ready)
    };
    let scenario = Scenario {
        replicas: 3,
        balancing: Balancing::None,
        tiers: vec![
            slow("max=10&buffer=5&startup=8s", 5),
            slow("max=900&startup=8s", 0),
        ],
        sync: 2.0,
        rate: |_| 0.3,
        match_length: 30.0,
        length: 400.0,
        ..rush()
    };
    let shares = (0..20).map(|seed| scenario.run(seed).served_at_once(60.0));
    let mean = shares.sum::<f64>() / 20.0;
    assert!(mean > 0.98, "{mean}");
}

#[test]
fn a_fleet_whose_reviews_go_to_any_replica_is_seldom_taken_for_silent() {
    let (mut rig, mut rng) = (rig(&[("a", ROOMY)]), Rng::with_seed(1));
    let is_silent = |rig: &Rig| !rig.planner.fleets.all()[0].is_reporting(rig.now);
    let mut silent = 0;
    for _ in 0..3000 {
        rig.now += 2.0;
        silent += u32::from(is_silent(&rig));
        if rng.usize(..3) == 0 {
            rig.review("a", ROOMY, EMPTY);
        }
    }
    assert!(silent < 30, "{silent}");

    // One long gap among regular reviews does not slow down the noticing of the next.
    for gap in [2.0; 20].into_iter().chain([300.0, 2.0, 2.0]) {
        rig.now += gap;
        rig.review("a", ROOMY, EMPTY);
    }
    rig.now += 11.0;
    assert!(is_silent(&rig));
}

#[test]
fn reviews_that_do_not_yet_show_the_last_answer_seldom_cost_a_second_start_up() {
    for (replicas, has_redis, most_slow) in [(1, false, 0), (3, true, 0), (3, false, 4)] {
        let scenario = Scenario {
            replicas,
            has_redis,
            report_lag: 1.5,
            length: 100.0,
            ..burst(5, Caller::Waits, "max=900", 30.0)
        };
        let runs = runs(&scenario, 40);
        let slow = runs.iter().filter(|run| run.p95_wait() > 55.0).count();
        assert!(slow <= most_slow, "{replicas} {has_redis}: {slow}");
    }
}

#[test]
fn a_replica_that_first_meets_a_starting_fleet_adds_its_own_waiting_calls() {
    let scenario = Scenario {
        replicas: 3,
        ..burst(60, Caller::Waits, "max=900&startup=60s", 60.0)
    };
    assert!(runs(&scenario, 6).iter().all(|run| run.p95_wait() < 80.0));
}

#[test]
fn a_replica_that_knows_nothing_shrinks_no_fleet() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..150 {
        let status = status(rng.u32(1..500), rng.u32(..50), rng.u32(..50));
        let mut rig = rig(&[]);
        assert_eq!(rig.review("a", "max=1000", status), status.replicas);
        // With none Ready, its spare servers are in demand, whoever's calls those are.
        let busy = Status {
            ready_replicas: 0,
            ..status
        };
        for _ in 0..19 {
            rig.now += 30.0;
            assert_eq!(rig.review("a", "max=1000", busy), status.replicas);
        }
        // Servers that have not started in ten minutes, and that no call wants, are given up.
        rig.now += 60.0;
        assert_eq!(rig.review("a", "max=1000", busy), status.allocated_replicas);
    }
}

#[test]
fn a_replica_that_sees_no_call_keeps_what_a_steady_fleet_uses() {
    let (mut rig, mut spare) = (rig(&[]), 145);
    for review in 1..200 {
        rig.now += 30.0;
        let status = Status {
            allocations: 60 * review,
            ..status(200, spare - 60, 60)
        };
        spare = rig.review("a", "max=1000", status) - 200;
        // Sixty start in each start-up, and the margin is for the 120 of a horizon.
        let most = if review < 20 { 145 } else { 100 };
        assert!((90..=most).contains(&spare), "{review}: {spare}");
    }
}

#[test]
fn a_rise_that_another_replica_ordered_is_kept_and_a_rolling_updates_surge_is_not() {
    let mut rig = rig(&[]);
    let mut review = |status| {
        rig.now += 1.0;
        rig.review("a", "max=1000&buffer=4", status)
    };
    assert_eq!(review(status(40, 4, 0)), 44);
    // Agones starts new servers beside the old Ready ones, and then deletes those.
    for (ready, starting) in [(4, 4), (4, 4), (6, 2), (8, 0), (5, 0), (4, 0)] {
        assert_eq!(review(status(40, ready, starting)), 44);
    }
    assert_eq!(review(status(40, 4, 30)), 74);
}
