//! Calls that wait, at Agones's pace. Each runs with the batches at several offsets.

use allocgate_api::Failure;
use tonic::Code;

use super::waits;
use crate::{
    routing::Verdict,
    simulation::{Change::*, Fault::*, Speed::*, *},
};

fn at_every_offset(clusters: usize, test: impl Fn(Scenario)) {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..25 {
        test(Scenario::new(&Vec::from_iter(
            (0..clusters).map(|_| Batched(rng.u64(..BATCH))),
        )));
    }
}

#[test]
fn one_failed_poll_costs_nobody_a_server() {
    for fault in [Internal, Reset(0), Refuse, Contention(Code::Unknown)] {
        at_every_offset(2, |world| {
            let run = world
                .call(6, waits(12_000))
                .at(2000, 0, FailNext(fault))
                .at(4000, 0, Add(6))
                .run(0);
            assert!(run.last_served() < 7500, "{fault:?}: {:?}", run.served());
        });
    }
}

#[test]
fn a_cluster_that_hangs_does_not_keep_the_queue_from_another() {
    for refill in [2000, 2700, 4000] {
        at_every_offset(2, |world| {
            let run = world
                .call(8, waits(30_000))
                .at(2000, 0, Fail(Some(Hang)))
                .at(refill, 1, Add(8))
                .run(0);
            assert!(run.last_served() <= refill + 2500, "{:?}", run.served());
        });
    }
}

#[test]
fn a_long_queue_drains_in_a_few_batches_and_an_empty_cluster_gets_one_poll_a_batch() {
    for clusters in 1..=3 {
        at_every_offset(clusters, |world| {
            let run = world
                .call(80, waits(30_000))
                .at(10_000, clusters - 1, Add(80))
                .run(0);
            assert!(run.last_served() <= 12_200, "{:?}", run.served());
            assert!((0..clusters).all(|cluster| run.asked(cluster, 3000..10_000) <= 15));
        });
    }
}

#[test]
fn a_trickle_is_taken_as_it_comes() {
    for gap in [50, 100, 700] {
        at_every_offset(2, |mut world| {
            world
                .changes
                .extend((0..40).map(|nth| (3000 + nth * gap, 1, Add(1))));
            let run = world.call(40, waits(60_000)).run(0);
            let mut served = run.served();
            served.sort();
            for (nth, (at, _)) in served.iter().enumerate() {
                assert!(*at <= 3000 + nth as u64 * gap + 1600, "{gap}: {served:?}");
            }
            assert!(
                served.len() == 40 && run.asked(1, 3000..60_000) <= 6 * 40,
                "{gap}: {}",
                run.asked(1, 3000..60_000)
            );
        });
    }
}

#[test]
fn the_first_in_queue_is_not_starved_at_an_empty_cluster() {
    at_every_offset(2, |mut world| {
        world
            .changes
            .extend((0..20).map(|nth| (3000 + nth * 1170, 1, Add(1))));
        let served = world.call(20, waits(60_000)).run(0).served();
        assert!(served[0].0 < 10_000, "{served:?}");
    });
}

#[test]
fn fast_clusters_serve_strictly_in_order_and_a_retry_keeps_its_place() {
    let mut world = Scenario::new(&[Steady(2); 3]);
    world
        .changes
        .extend((0..9).map(|nth| (3000 + nth * 700, nth as usize % 3, Add(1))));
    let first = Caller {
        leaves_after: Some(1500),
        retries: Some(1),
        ..waits(30_000)
    };
    let mut served = world
        .call(1, first)
        .call(
            8,
            Caller {
                at: 100,
                ..waits(30_000)
            },
        )
        .run(0)
        .served();
    served.rotate_right(1);
    assert!(served.len() == 9 && served.is_sorted(), "{served:?}");
}

#[test]
fn waits_that_reach_their_deadline_end_with_no_server() {
    for appears in [3000, 3500, 3750] {
        at_every_offset(3, |world| {
            let caller = Caller {
                deadline: 4900,
                ..waits(30_000)
            };
            let run = world.call(12, caller).at(appears, 2, Add(1)).run(0);
            assert_eq!(
                run.failed_with(Failure::NoServer),
                11,
                "{:?}",
                run.failures()
            );
            assert!(
                run.attempts()
                    .iter()
                    .all(|(_, request)| request.at + BATCH < 4912)
            );
        });
    }
}

#[test]
fn a_waiting_call_follows_a_drain_and_its_end() {
    at_every_offset(2, |world| {
        let world = world
            .at(0, 1, Drain(true))
            .at(0, 1, Add(5))
            .call(5, waits(30_000));
        let run = world
            .at(2000, 0, Drain(true))
            .at(3000, 0, Add(5))
            .at(6000, 1, Drain(false))
            .run(0);
        assert!(
            run.last_served() < 8500 && run.served().iter().all(|(_, cluster)| *cluster == 1),
            "{:?}",
            run.served()
        );
        assert_eq!(run.asked(0, 2001..30_000), 0);
    });
}

#[test]
fn calls_that_wait_at_a_crowded_cluster_follow_a_drain_and_spill() {
    at_every_offset(2, |world| {
        let mut world = (world.at(0, 0, Add(1000)).at(0, 1, Add(1000)))
            .at(0, 0, MaxInFlight(Some(20)))
            .call(400, waits(600_000));
        world.policies[1].spill_after = Some(ms(500_000));
        let alone = world.run(0).last_served();
        assert!(alone <= 400 / 20 * BATCH + 2000, "{alone}");

        world.policies[1].spill_after = Some(ms(3000));
        let spilled = world.run(0).last_served();
        assert!(spilled <= 6500, "{spilled}");

        world.policies[1].spill_after = Some(ms(500_000));
        let run = world.at(2000, 0, Drain(true)).run(0);
        assert_eq!(run.asked(0, 3200..600_000), 0);
        assert!(run.last_served() <= 6000, "{}", run.last_served());
    });
}

#[test]
fn a_call_returns_to_the_cluster_that_lost_its_answer_however_long_another_takes_to_fail() {
    at_every_offset(2, |world| {
        let world = world.at(0, 0, Add(5)).at(0, 0, FailNext(Internal));
        let run = (world.at(0, 1, Fail(Some(NoConnection))))
            .call(1, waits(60_000))
            .run(0);
        assert!(run.last_served() < 8000, "{:?}", run.served());
    });
}

#[test]
fn a_wait_sits_out_an_outage_that_begins_with_its_first_request() {
    for key in [None, Some(1)] {
        let caller = Caller {
            key,
            ..waits(60_000)
        };
        for outage in [1000, 2000, 10_000] {
            let world = Scenario::new(&[Batched(0); 2])
                .at(0, 0, Add(5))
                .at(0, 0, FailNext(Internal))
                .at(1, 0, Fail(Some(NoConnection)))
                .at(0, 1, Fail(Some(NoConnection)));
            let run = (world.at(outage, 0, Fail(None)).call(1, caller.clone())).run(0);
            let served = run.served();
            assert!(
                matches!(served[..], [(at, _)] if at < outage + 8000),
                "{outage}: {:?}",
                run.calls
            );
        }
    }
}

#[test]
fn distinct_selectors_share_one_rate_of_polls() {
    let mut world = Scenario::new(&[Steady(1); 3]);
    world.callers.extend((0..1000).map(|kind| Caller {
        kind,
        ..waits(6000)
    }));
    let run = world.run(0);
    // Each selector is polled once in three seconds, where a lone one would be fifteen times.
    let polls = [0, 1, 2].map(|cluster| run.asked(cluster, 2500..5500));
    assert!(
        polls.iter().all(|it| (900..=1005).contains(it)),
        "{polls:?}"
    );
    assert_eq!(run.failed_with(Failure::NoServer), 1000);
}

#[test]
fn a_call_spills_after_its_time_at_its_end_or_in_an_outage() {
    at_every_offset(2, |mut world| {
        world.policies[1].spill_after = Some(ms(10_000));
        let mut world = world.at(0, 1, Add(10));
        let mut spills_at = |caller: Caller, change| {
            world.callers = vec![caller];
            world.changes.push((4000, 0, change));
            let run = world.run(0);
            assert_eq!(run.served().len(), 1, "{:?}", run.failures());
            run.clusters[1].requests[0].at
        };
        assert!((10_000..=10_500).contains(&spills_at(waits(30_000), Add(0))));
        assert!((5000..=5500).contains(&spills_at(waits(5000), Add(0))));
        assert!((3300..=3800).contains(&spills_at(
            Caller {
                deadline: 5000,
                ..waits(30_000)
            },
            Add(0)
        )));
        assert!(
            spills_at(
                Caller {
                    wait: None,
                    ..waits(0)
                },
                Add(0)
            ) <= 500
        );
        assert!((4000..=5000).contains(&spills_at(waits(30_000), Down(true))));
    });
}

#[test]
fn a_latency_cap_relaxes_as_the_call_waits() {
    let placement = |caps: &str| {
        let latency = ("allocgate-latency", "0=40,1=90,2=150".into());
        vec![latency, ("allocgate-max-latency", caps.into())]
    };
    for (caps, wait, cluster, at) in [
        ("50,100@3s,200@6s", 9000, 1, 3000),
        ("50,100@3s,200@6s", 9000, 2, 6000),
        ("10,50@2s", 9000, 0, 2000),
    ] {
        let caller = Caller {
            headers: placement(caps),
            ..waits(wait)
        };
        let run = Scenario::new(&[Steady(1); 3])
            .at(0, cluster, Add(1))
            .call(1, caller)
            .run(0);
        assert_eq!(run.served(), [(at + 1, cluster)], "{caps}");
    }
    let caller = Caller {
        headers: placement("50,100@3s"),
        ..waits(2000)
    };
    let run = Scenario::new(&[Steady(1); 3])
        .at(0, 1, Add(1))
        .call(1, caller)
        .run(0);
    assert_eq!(run.failed_with(Failure::NoServer), 1);
}

#[test]
fn shutdown_ends_long_waits_and_lets_short_ones_finish() {
    let world = Scenario::new(&[Batched(0)])
        .call(50, waits(600_000))
        .call(1, waits(9000));
    let run = world.at(2000, 0, EndLongWaits).at(5000, 0, Add(60)).run(0);
    assert_eq!(
        (
            run.failed_with(Failure::shutting_down()),
            run.served().len()
        ),
        (50, 1)
    );
    let mut long_waits = run.calls.iter().filter(|call| call.server().is_none());
    assert!(long_waits.all(|call| call.replied_at() <= 3000));
}

#[test]
fn a_cluster_that_nobody_waits_for_is_asked_in_its_place() {
    at_every_offset(2, |world| {
        let later = Caller {
            at: 1100,
            ..waits(5000)
        };
        let mut world = world.at(0, 1, Add(99)).at(1000, 0, Add(20));
        world.remember_empty = ms(0);
        let run = world.call(1, waits(5000)).call(20, later).run(0);
        let in_time = |&(at, cluster): &(u64, usize)| cluster == 0 && at < 1120 + BATCH;
        assert!(run.served()[1..].iter().all(in_time), "{:?}", run.served());
    });
}

#[test]
fn newcomers_do_not_pass_a_call_that_is_away_at_another_cluster() {
    at_every_offset(3, |world| {
        let later = Caller {
            at: 5000,
            ..waits(20_000)
        };
        let run = world.call(1, waits(20_000)).call(50, later).run(0);
        assert!((0..3).all(|cluster| run.asked(cluster, 5000..7000) <= 5));
    });
}

#[test]
fn a_queue_that_is_seldom_polled_still_remembers_its_no_server() {
    let mut world = Scenario::new(&[Steady(500); 3]);
    world.callers.extend((0..3000).map(|kind| Caller {
        at: kind,
        kind,
        ..waits(35_000)
    }));
    assert_eq!(world.run(0).failed_with(Failure::NoServer), 3000);
}

fn numbered() -> String {
    format!("none{}", fastrand::u32(..))
}

fn with_an_id() -> String {
    let (first, second) = (fastrand::u16(..), fastrand::u64(..1 << 48));
    format!("match-{first:04x}-{second:012x}")
}

fn a_numbered_arena() -> String {
    format!("arena{}", fastrand::u32(..))
}

fn a_random_word() -> String {
    String::from_iter((0..12).map(|_| fastrand::lowercase()))
}

/// Its length and letters are those of a fleet's name.
fn a_name() -> String {
    String::from_iter((0..fastrand::u8(4..9)).map(|_| fastrand::lowercase()))
}

fn a_ulid() -> String {
    String::from_iter((0..26).map(|_| fastrand::alphanumeric()))
}

fn either() -> String {
    fastrand::choice([numbered, a_random_word]).unwrap()()
}

/// From 3 s to 6 s, 1,500 calls begin to wait, each for a game that no server has.
fn flooded(mut world: Scenario, game: fn() -> String) -> Scenario {
    fastrand::seed(2);
    world.callers.extend((1..=1500).map(|nth| Caller {
        at: 3000 + 2 * nth,
        game: Some(game()),
        ..waits(20_000)
    }));
    world
}

fn ordinary(at: u64) -> Caller {
    Caller {
        at,
        ..waits(40_000)
    }
}

#[test]
fn an_ordinary_call_goes_ahead_of_a_flood_of_ids() {
    for game in [numbered, with_an_id, a_numbered_arena, a_ulid] {
        let world = Scenario::new(&[Batched(0)]).call(1, ordinary(4500));
        let run = flooded(world, game).at(12_000, 0, Add(1)).run(0);
        let served = run.served();
        assert!(matches!(served[..], [(..=13_500, _)]), "{served:?}");
        let polls = run.asked(0, 10_000..20_000);
        assert!(polls <= 5005, "{polls}");
    }
}

#[test]
fn an_ordinary_call_goes_ahead_even_if_the_cluster_is_too_slow_to_poll_the_whole_flood() {
    let with_a_name = || format!("party-{}", a_name());
    for game in [numbered, a_ulid, a_random_word, either, with_a_name] {
        for calls_for_each in [1, 2] {
            let mut world = Scenario::new(&[Steady(10)])
                .at(4000, 0, Fail(Some(Late(900))))
                .call(1, ordinary(4500));
            for _ in 0..calls_for_each {
                world = flooded(world, game);
            }
            let run = world.at(12_000, 0, Add(1)).run(0);
            let served = run.served();
            assert!(matches!(served[..], [(..=17_000, _)]), "{served:?}");
            let polls = run.asked(0, 10_000..20_000);
            assert!(polls <= 505, "{polls}");
        }
    }
}

#[test]
fn an_ordinary_call_goes_ahead_of_a_flood_in_which_no_two_mix_the_same_common_words() {
    let mixed = || {
        [(); 4]
            .map(|()| format!("w{}", fastrand::u8(10..40)))
            .join("-")
    };
    let world = Scenario::new(&[Steady(10)])
        .at(4000, 0, Fail(Some(Late(900))))
        .call(1, ordinary(4500));
    let run = flooded(world, mixed).run(0);
    let polls = run.attempts().into_iter().map(|(_, request)| request);
    let own = polls.filter(|it| run.calls[it.call.unwrap()].caller.game.is_none());
    let own = Vec::from_iter(own.map(|request| request.at));
    assert!(
        own.len() > 10 && own.windows(2).all(|two| two[1] - two[0] <= 4000),
        "{own:?}"
    );
}

#[test]
fn an_ordinary_call_stays_ahead_while_the_flood_changes_its_form() {
    let world = Scenario::new(&[Steady(10)])
        .at(4000, 0, Fail(Some(Late(900))))
        .call(1, ordinary(4500));
    let mut world = flooded(world, a_ulid);
    world.callers.extend((0..500).map(|nth| Caller {
        at: 9000 + 2 * nth,
        game: Some(with_an_id()),
        ..waits(20_000)
    }));
    let served = world.at(12_000, 0, Add(1)).run(0).served();
    assert!(matches!(served[..], [(..=17_000, _)]), "{served:?}");
}

#[test]
fn a_call_of_the_floods_own_shape_goes_ahead_if_it_came_apart_from_it_or_has_company() {
    for (at, calls) in [(1000, 1), (9000, 1), (4500, 2)] {
        let real = Caller {
            kind: 1000,
            ..ordinary(at)
        };
        let mut world = Scenario::new(&[Batched(0)]).call(calls, real);
        // The flood's selectors differ from the real one only in a number.
        world.callers.extend((1..=1500).map(|nth| Caller {
            at: 3000 + 2 * nth,
            kind: 1000 + nth,
            ..waits(20_000)
        }));
        let run = world.run(0);
        let polls = run.attempts().into_iter().filter(|(_, request)| {
            let is_real = run.calls[request.call.unwrap()].caller.kind == 1000;
            is_real && (10_000..20_000).contains(&request.at)
        });
        // One of the flood is polled three or four times meanwhile.
        let polls = polls.count();
        assert!(polls >= 18, "{at}: {polls}");
    }
}

#[test]
fn every_call_of_a_flood_polls_in_time_to_be_served_within_five_seconds() {
    let mut world = Scenario::new(&[Batched(0)]);
    world.callers.extend((1..=1500).map(|nth| Caller {
        at: 3000 + 2 * nth,
        kind: 1000 + nth,
        ..waits(20_000)
    }));
    // No server comes, so nothing ever shows which of these calls is real.
    let run = world.run(0);
    for ready_at in (6000..17_000).step_by(250) {
        let requests = run.clusters[0].requests.iter();
        let polls = requests.filter(|it| (ready_at..ready_at + 5000 - BATCH).contains(&it.at));
        let calls = std::collections::BTreeSet::from_iter(polls.map(|request| request.call));
        assert_eq!(calls.len(), 1500, "{ready_at}");
    }
    assert!(run.asked(0, 10_000..20_000) <= 5005);
}

#[test]
fn a_wait_on_a_cluster_that_only_refuses_sends_nothing_too_late() {
    // The gateway forgets a cluster's pace after a minute without an answer.
    for deadline in (3000..4500).step_by(250) {
        let caller = Caller {
            at: 70_000,
            deadline,
            // The call waits for its cap to relax, which happens too late to be of use.
            headers: vec![
                ("allocgate-latency", "0=40,1=90".into()),
                (
                    "allocgate-max-latency",
                    format!("50,100@{}ms", deadline - 300),
                ),
            ],
            ..waits(30_000)
        };
        let run = Scenario::new(&[Steady(450); 2])
            .at(0, 0, Fail(Some(Refuse)))
            .call(1, caller)
            .run(0);
        let last = run.attempts().iter().map(|(_, request)| request.at).max();
        assert!(last.unwrap() + 450 <= 70_000 + deadline, "{deadline}");
    }
}

#[test]
fn a_lone_new_selector_that_looks_like_the_floods_is_served_within_five_seconds() {
    let far_away = Steady(900);
    for (game, clusters, ready_at) in [
        (a_name as fn() -> String, &[Batched(0)][..], 6000),
        (a_name, &[far_away], 13_100),
        (a_name, &[Batched(0); 3], 12_000),
    ] {
        let world = Scenario::new(clusters).call(1, ordinary(4500));
        let run = (flooded(world, game).at(ready_at, clusters.len() - 1, Add(1))).run(0);
        let served = run.served();
        assert!(
            matches!(served[..], [(at, _)] if at <= ready_at + 5000),
            "{ready_at}: {served:?}"
        );
        let polls = run.asked(0, 10_000..20_000);
        assert!(polls <= 5005, "{polls}");
    }
}

#[test]
fn a_slow_cluster_gets_no_extra_polls_and_its_likely_queues_still_go_first() {
    for (calls, was_served) in [(1, true), (2, false)] {
        let mut world = Scenario::new(&[Steady(10)])
            .at(4000, 0, Fail(Some(Late(900))))
            .call(calls, ordinary(4500));
        if was_served {
            world = world.at(0, 0, Add(1)).call(1, waits(5000));
        }
        let run = flooded(world, a_name).at(12_000, 0, Add(2)).run(0);
        let served = run.served();
        assert_eq!(served.len(), 2);
        assert!(served.iter().all(|(at, _)| *at <= 16_000), "{served:?}");
        let polls = run.asked(0, 10_000..20_000);
        assert!(polls <= 505, "{polls}");
    }
}

#[test]
fn a_cluster_that_begins_to_fail_gets_no_more_extra_polls() {
    let world = Scenario::new(&[Batched(0)]).at(10_000, 0, Fail(Some(Refuse)));
    let run = flooded(world, a_random_word).run(0);
    assert!(run.asked(0, 8000..10_000) > 500 && run.asked(0, 12_000..20_000) <= 405);
}

#[test]
fn an_invalid_request_is_told_so_even_if_it_has_queued_behind_others() {
    let run = Scenario::new(&[Batched(0)])
        .call(1, waits(5000))
        .call(
            1,
            Caller {
                at: 2000,
                ..waits(20_000)
            },
        )
        .at(6000, 0, Fail(Some(Invalid)))
        .run(0);
    let second = &run.calls[1];
    assert!(
        second.failed_with(Failure::Invalid("simulated".into())) && second.replied_at() <= 7000,
        "{second:?}"
    );
}

#[test]
fn one_clusters_rejection_does_not_end_the_wait_at_another() {
    for fault in [Late(1500), LoseAnswer, Hang, Internal, Refuse] {
        let run = Scenario::new(&[Batched(0); 2])
            .at(0, 0, Fail(Some(Invalid)))
            .call(1, waits(30_000))
            .at(4000, 1, FailNext(fault))
            .at(20_000, 1, Add(1))
            .run(0);
        let served = run.served();
        assert!(matches!(served[..], [(_, 1)]), "{fault:?}: {served:?}");
    }
}

#[test]
fn a_newcomer_does_not_overtake_a_call_that_a_flood_keeps_from_polling() {
    let world = Scenario::new(&[Steady(10)])
        .at(4000, 0, Fail(Some(Late(900))))
        .call(1, ordinary(4500));
    let world = flooded(world, || a_random_word()[..5].into());
    let run = world.run(0);
    let mut attempts = run.attempts().into_iter().map(|(_, request)| request);
    let poll =
        attempts.find(|it| it.at > 9000 && run.calls[it.call.unwrap()].caller.game.is_none());
    // The newcomer arrives between two polls, or while one is running. The server comes after that.
    for at in [9000, poll.unwrap().at + 300] {
        let run = (world.clone().call(1, ordinary(at)).at(at + 800, 0, Add(1))).run(0);
        let served = run.allocations().filter(|call| call.server().is_some());
        assert_eq!(
            Vec::from_iter(served.map(|call| call.caller.at)),
            [4500],
            "{at}"
        );
    }
}

#[test]
fn a_fleet_that_runs_dry_is_not_asked_in_a_burst_for_servers_that_it_gave_long_ago() {
    let for_another_game = Caller {
        game: Some("none".into()),
        ..waits(20_000)
    };
    let mut world = Scenario::new(&[Steady(2)])
        .call(1, for_another_game)
        .call(1, waits(1500))
        .at(5000, 0, Add(20));
    let arrivals = (0..=20).map(|nth| 6000 + 20 * nth);
    world.callers.extend(arrivals.map(ordinary));
    let run = world.run(0);
    assert_eq!(run.served().len(), 20);
    assert!(
        run.asked(0, 6400..6800) <= 6,
        "{}",
        run.asked(0, 6400..6800)
    );
}

#[test]
fn a_deadline_that_cuts_the_first_round_short_is_no_proof_of_no_server() {
    let hurried = Caller {
        at: 1000,
        deadline: 190,
        ..waits(10_000)
    };
    // Under its new name, nothing is known of the second cluster's pace.
    let run = Scenario::new(&[Steady(10), Steady(450)])
        .at(0, 1, Add(1))
        .at(500, 1, Rename)
        .call(1, hurried)
        .run(0);
    assert_eq!(run.failed_with(Verdict::DeadlinePassed.into()), 1);
}

#[test]
fn shutdown_ends_a_long_wait_in_the_middle_of_a_round() {
    let run = Scenario::new(&[Batched(0); 40])
        .call(1, waits(600_000))
        .at(2100, 0, EndLongWaits)
        .run(0);
    assert_eq!(
        (
            run.failed_with(Failure::shutting_down()),
            run.calls[0].replied_at()
        ),
        (1, 2500)
    );
}
