//! Keys, joins, finds, releases and recovery, together with the calls around them.

use std::collections::HashMap;

use allocgate_api::Failure;
use tonic::Code;

use super::{waits, within};
use crate::{
    idempotency::KeyError,
    routing::Verdict,
    simulation::{Change::*, Fault::*, Speed::*, cluster::SEATS, *},
};

fn keyed(caller: Caller) -> Caller {
    Caller {
        retries: Some(0),
        ..caller
    }
}

fn then(steps: &[(u64, Then)]) -> Caller {
    Caller {
        then: steps.to_vec(),
        ..within(30_000)
    }
}

#[test]
fn keyed_calls_that_wait_are_told_at_once_when_the_store_fails_them() {
    for change in [WipeStore, PauseStore(6000)] {
        for fails_at in [5000, 5400, 5900] {
            let mut world = Scenario::new(&[Batched(0)])
                .call(150, keyed(waits(60_000)))
                .call(
                    1,
                    Caller {
                        at: 2000,
                        ..waits(60_000)
                    },
                )
                .at(fails_at, 0, change)
                .at(fails_at + 500, 0, Add(200));
            world.replicas = Some(1);
            let run = world.run(0);
            let (behind, keyed) = run.calls.split_last().unwrap();
            assert!(
                keyed
                    .iter()
                    .all(|call| call.failed_with(KeyError::StoreDown.into()))
            );
            assert!(
                keyed
                    .iter()
                    .all(|call| call.replied_at() <= fails_at + 3500),
                "{change:?}"
            );
            assert!(
                behind.server().is_some() && behind.replied_at() <= fails_at + 4000,
                "{change:?} {behind:?}"
            );
        }
    }
}

#[test]
fn a_short_pause_of_the_store_costs_no_waiting_call_its_server() {
    let mut world = Scenario::new(&[Batched(0)])
        .call(50, keyed(waits(60_000)))
        .at(5000, 0, PauseStore(2000))
        .at(9000, 0, Add(50));
    world.replicas = Some(3);
    assert!(world.run(0).last_served() < 12_000);
}

#[test]
fn a_store_that_is_slow_within_its_timeout_costs_no_waiting_call_its_key() {
    for latency in [700, 1100, 1450] {
        let mut world = Scenario::new(&[Batched(0)])
            .call(3, keyed(waits(60_000)))
            .at(1000, 0, SlowStore(latency))
            .at(20_000, 0, Add(3));
        world.replicas = Some(1);
        assert_eq!(world.run(0).served().len(), 3, "{latency}");
    }
}

#[test]
fn a_duplicate_is_not_told_a_no_server_that_is_seconds_old() {
    let call = |at, deadline| Caller {
        at,
        deadline,
        key: Some(1),
        ..waits(30_000)
    };
    let run = Scenario::new(&[Steady(10); 2])
        .call(1, call(0, 4000))
        .call(1, call(3000, 8000))
        .at(2500, 1, FailNext(Hang))
        .at(5000, 0, Add(1))
        .run(0);
    assert!(run.calls[0].failed_with(Failure::NoServer));
    assert!(run.calls[1].failed_with(KeyError::StillRunning.into()));
}

#[test]
fn duplicates_count_as_waiting_and_leave_room_for_other_calls() {
    for duplicate in [waits(60_000), within(30_000)] {
        let stuck = |caller| Caller {
            key: Some(1),
            game: Some("unknown".into()),
            ..caller
        };
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(10))
            .call(1, stuck(waits(60_000)))
            .call(
                100,
                stuck(Caller {
                    at: 1000,
                    ..duplicate
                }),
            )
            .call(
                10,
                Caller {
                    at: 2000,
                    ..within(3000)
                },
            );
        world.max_in_flight = 20;
        assert_eq!(world.run(0).served().len(), 10);
    }
}

#[test]
fn misses_at_another_endpoint_of_the_same_name_clear_no_attempt() {
    for fail_on_unknown in [true, false] {
        let call = |at| Caller {
            at,
            key: Some(1),
            ..within(3000)
        };
        let mut world = Scenario::new(&[Batched(0), Batched(0)])
            .at(0, 0, Add(1))
            .at(0, 1, Add(1))
            .at(0, 0, FailNext(Reset(0)))
            .at(0, 0, FailLookups(Some(Hang)))
            .at(5000, 0, Repoint(1));
        world.callers.extend([0, 20_000, 30_000, 40_000].map(call));
        world.policies.truncate(1);
        world.rules.fail_on_unknown = fail_on_unknown;
        let run = world.run(0);
        assert_eq!((run.served(), run.asked(1, 0..u64::MAX)), (vec![], 0));
        assert_eq!(run.abandoned, 1);
    }
}

#[test]
fn contention_on_a_lookup_shows_that_the_server_exists() {
    for code in [Code::Unknown, Code::Internal, Code::Aborted] {
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(1))
            .at(0, 0, FailNext(Reset(0)))
            .at(0, 0, FailLookups(Some(Contention(code))))
            .at(200_000, 0, FailLookups(None))
            .call(1, within(3000))
            .run(0);
        assert!(matches!(run.labelled()[..], [200_000..203_000]), "{code:?}");
    }
}

#[test]
fn contention_under_the_code_internal_opens_no_breaker() {
    let run = Scenario::new(&[Steady(50), Steady(50)])
        .at(0, 0, Add(20))
        .at(0, 1, Add(20))
        .at(0, 0, Fail(Some(Contention(Code::Internal))))
        .at(1000, 0, Fail(None))
        .call(10, within(3000))
        .call(
            10,
            Caller {
                at: 1100,
                ..within(3000)
            },
        )
        .run(0);
    assert!(
        run.served()[10..].iter().all(|(_, cluster)| *cluster == 0),
        "{:?}",
        run.served()
    );
}

#[test]
fn a_join_that_was_hidden_still_has_its_resends() {
    // The server's own backfills hide it from the join's first two attempts.
    let backfill = |at| Caller {
        at,
        backfills: true,
        ..within(3000)
    };
    let mut world = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(1))
        .call(1, then(&[(600, Then::Join(1))]));
    world.callers.extend([1001, 1501].map(backfill));
    let world =
        world
            .at(2400, 0, FailNext(Return))
            .at(2400, 0, FailNext(Contention(Code::Aborted)));
    let run = world.run(0);
    let index = run
        .calls
        .iter()
        .position(|call| call.then.is_some())
        .unwrap();
    let attempts = run
        .attempts()
        .into_iter()
        .filter(|(_, attempt)| attempt.call == Some(index));
    assert!(
        run.calls[index].server().is_some() && attempts.count() == 5,
        "{:#?}",
        run.attempts()
    );
}

#[test]
fn a_join_or_a_find_takes_no_longer_for_asking_to_wait() {
    for step in [Then::Join(1), Then::Find] {
        let caller = Caller {
            then: vec![(1000, step)],
            ..waits(600_000)
        };
        let busy = Some(Contention(Code::Aborted));
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(1))
            .at(1000, 0, FailLookups(busy))
            .at(1000, 0, Fail(Some(Hang)))
            .call(1, caller);
        world.rules.attempt_timeout = seconds(100);
        let later = &world.run(0).calls[1];
        assert_eq!(later.replied_at() - later.arrived, 30_000, "{later:?}");
    }
}

#[test]
fn finds_of_ended_matches_keep_to_max_in_flight_and_leave_room_for_other_calls() {
    for (limit, most_lookups) in [(Some(20), 10), (None, 128)] {
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(1010))
            .call(1000, then(&[(5000, Then::Find)]))
            .at(3000, 0, EndMatches)
            .at(3000, 0, MaxInFlight(limit))
            .call(
                10,
                Caller {
                    at: 7000,
                    ..then(&[(500, Then::Find)])
                },
            )
            .run(0);
        let mut by_batch = HashMap::<_, usize>::new();
        for lookup in run.clusters[0]
            .requests
            .iter()
            .filter(|request| request.is_lookup)
        {
            *by_batch.entry(lookup.answered_at).or_default() += 1;
        }
        assert_eq!(by_batch.values().max(), Some(&most_lookups));
        assert!(run.last_served() <= 7500);
        for find in run.calls.iter().filter(|call| call.then.is_some()) {
            let first = run.allocations().find(|first| first.by == find.by).unwrap();
            match find.by < 1000 {
                true => assert!(find.failed_with(Failure::Ended), "{find:?}"),
                false => assert!(
                    find.server() == first.server() && find.replied_at() <= find.arrived + 5000,
                    "{find:?}"
                ),
            }
        }
    }
}

#[test]
fn joins_of_ended_matches_leave_room_for_other_calls() {
    for party in [0, 1] {
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(1020))
            .call(1000, then(&[(5000, Then::Join(party))]))
            .at(3000, 0, EndMatches)
            .at(3000, 0, MaxInFlight(Some(20)));
        world.callers.extend((0..20).map(|nth| Caller {
            at: 5600 + 300 * nth,
            ..then(&[(500, Then::Join(party))])
        }));
        let run = world.run(0);
        assert!((run.allocations()).all(|call| call.replied_at() <= call.arrived + 1000));
        assert_eq!(run.served().len(), 1020);
        for join in run.calls.iter().filter(|call| call.then.is_some()) {
            match join.by < 1000 {
                true => assert!(join.failed_with(Failure::Ended), "{join:?}"),
                false => assert!(
                    join.server().is_some() && join.replied_at() <= join.arrived + 5000,
                    "{join:?}"
                ),
            }
        }
    }
}

#[test]
fn finds_of_live_matches_that_share_lookups_each_get_their_own_server() {
    let run = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(200))
        .call(200, then(&[(5000, Then::Find)]))
        .at(3000, 0, MaxInFlight(Some(20)))
        .run(0);
    assert!(
        run.calls
            .iter()
            .all(|call| call.server().is_some() && call.replied_at() <= 16_000)
    );
}

#[test]
fn a_find_that_waited_behind_another_caller_gives_its_own_handle_or_none() {
    // The owner's step and the backfill's find both begin at about 3 s, in either order.
    for step in [Then::Find, Then::Join(1)] {
        for backfill_pause in [1480, 1520] {
            let backfill = Caller {
                at: 1000,
                backfills: true,
                uses_keys_later: true,
                ..keyed(then(&[(backfill_pause, Then::Find)]))
            };
            let run = Scenario::new(&[Batched(0)])
                .at(0, 0, Add(1))
                .call(1, then(&[(2500, step)]))
                .call(1, backfill)
                .run(0);
            assert_eq!(run.calls.len(), 4);
            for call in &run.calls {
                assert!(call.server().is_some(), "{call:?}");
                assert_eq!(call.handle.is_some(), call.by == 0, "{call:?}");
            }
        }
    }
}

#[test]
fn a_release_pauses_between_labels_that_meet_contention() {
    let run = Scenario::new(&[Steady(1)])
        .at(0, 0, Add(1))
        .at(0, 0, FailLabels(Some(Contention(Code::Aborted))))
        .at(4000, 0, FailLabels(None))
        .call(1, then(&[(1000, Then::Release)]))
        .run(0);
    assert!(matches!(run.labelled()[..], [4000..4500]));
    let requests = run.clusters[0].requests.len();
    assert!(requests <= 20, "{requests}");
}

#[test]
fn releases_of_ended_matches_do_not_delay_the_label_of_a_real_orphan() {
    for (releases, limit) in [(400, None), (400, Some(8)), (10_100, None)] {
        let hasty = Caller {
            deadline: 950,
            ..then(&[(20_000, Then::Release)])
        };
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(releases as usize + 1))
            .call(releases, hasty)
            .at(15_000, 0, EndMatches)
            .at(15_000, 0, MaxInFlight(limit))
            .at(33_000, 0, FailNext(LoseAnswer))
            .call(
                1,
                Caller {
                    at: 33_000,
                    leaves_after: Some(100),
                    ..within(3000)
                },
            );
        world.max_in_flight = 20_000;
        let labelled = world.run(0).labelled();
        assert!(
            matches!(labelled[..], [..=38_000]),
            "{releases}: {labelled:?}"
        );
    }
}

#[test]
fn a_real_release_does_not_wait_behind_those_of_ended_matches() {
    // An outage defers the real release together with the others.
    for (releases, limit, outage) in [
        (2000, None, None),
        (2000, Some(20), None),
        (2000, None, Some(Internal)),
        (2000, None, Some(Hang)),
        (2000, Some(20), Some(Internal)),
    ] {
        let real = Caller {
            at: 11_000,
            ..then(&[(9500, Then::Release)])
        };
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(releases as usize + 1))
            .call(releases, then(&[(20_000, Then::Release)]))
            .at(10_000, 0, EndMatches)
            .call(1, real)
            .at(15_000, 0, MaxInFlight(limit))
            .at(15_000, 0, FailLookups(outage))
            .at(45_000, 0, FailLookups(None));
        world.max_in_flight = 20_000;
        let can_be_labelled_at = outage.map_or(21_000, |_| 45_000);
        let labelled = world.run(0).labelled();
        assert!(
            matches!(labelled[..], [at] if at <= can_be_labelled_at + 5000),
            "{limit:?} {outage:?}: {labelled:?}"
        );
    }
}

#[test]
fn misses_do_not_end_a_match_while_the_cluster_s_writes_may_be_hanging() {
    // A call that gets a server, during the hang or after it, shows that writes go through.
    for (find_after, other_call_at, is_ended) in [
        (5000, None, false),
        (50_000, None, true),
        (16_000, Some(15_000), true),
        (4500, Some(5000), true),
    ] {
        let at = |at| Caller {
            at,
            ..within(30_000)
        };
        let world = Scenario::new(&[Batched(0)]).at(0, 0, Add(3));
        let world = world.call(1, then(&[(find_after, Then::Find)]));
        let world = world.at(2000, 0, EndMatches).at(3000, 0, FailNext(Hang));
        let world = (world.call(1, at(4000))).call(
            other_call_at.is_some().into(),
            at(other_call_at.unwrap_or(0)),
        );
        let run = world.run(0);
        let find = run.calls.iter().find(|call| call.then.is_some()).unwrap();
        let hangs = Failure::busy("the cluster's writes hang");
        let expected = if is_ended { Failure::Ended } else { hangs };
        assert!(find.failed_with(expected), "{find:?}");
    }
}

#[test]
fn a_lookup_that_queues_for_its_turn_is_not_taken_for_a_hang() {
    let slow_and_in_vain = Caller {
        at: 4000,
        game: Some("none".into()),
        ..within(30_000)
    };
    let run = Scenario::new(&[Steady(400)])
        .at(0, 0, Add(1))
        .at(0, 0, MaxInFlight(Some(1)))
        .call(1, then(&[(3650, Then::Find)]))
        .at(2000, 0, EndMatches)
        .at(3000, 0, FailNext(Late(2400)))
        .call(1, slow_and_in_vain)
        .run(0);
    let find = run.calls.iter().find(|call| call.then.is_some()).unwrap();
    assert!(find.failed_with(Failure::Ended), "{find:?}");
}

#[test]
fn a_party_that_is_too_large_is_told_well_before_its_deadline_although_the_label_hangs() {
    let too_large = Caller {
        party: SEATS + 1,
        ..within(1000)
    };
    let run = Scenario::new(&[Steady(200)])
        .at(0, 0, Add(1))
        .at(0, 0, FailLabels(Some(Hang)))
        .at(5000, 0, FailLabels(None))
        .call(1, too_large)
        .run(0);
    let (at, answer) = run.calls[0].reply.clone().unwrap();
    assert!(answer.unwrap_err().contains("players"));
    assert!(at <= 600, "{at}");
}

#[test]
fn a_release_is_answered_by_its_deadline_while_the_store_and_the_cluster_hang() {
    let caller = Caller {
        deadline: 1000,
        ..keyed(then(&[(2000, Then::Release)]))
    };
    let mut world = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(1))
        .call(1, caller)
        .at(2000, 0, FailLookups(Some(Hang)))
        .at(2000, 0, PauseStore(6000));
    world.replicas = Some(1);
    let run = world.run(0);
    assert_eq!(run.calls[1].replied_at() - run.calls[1].arrived, 1000);
    assert_eq!(run.labelled().len(), 1);
}

#[test]
fn shutdown_labels_every_server_that_keys_in_memory_never_handed_over() {
    for (servers, limit) in [(400, None), (3000, None), (400, Some(20))] {
        let gone = Caller {
            leaves_after: Some(1),
            ..keyed(within(3000))
        };
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(servers))
            .call(servers as u64, gone)
            .at(5000, 0, MaxInFlight(limit))
            .at(5000, 0, ShutDown)
            .run(0);
        assert_eq!((run.labelled().len(), run.abandoned), (servers, 0));
        assert!(servers > 400 || limit.is_some() || run.shut_down_at <= Some(8000));
    }
}

#[test]
fn a_retry_does_not_call_a_cluster_unreachable_or_empty_for_its_own_doubt() {
    let run = Scenario::new(&[Batched(0), Batched(0)])
        .at(0, 0, Add(5))
        .at(0, 0, FailNext(Hang))
        .call(
            1,
            Caller {
                retries: Some(9),
                ..within(3000)
            },
        )
        .run(0);
    assert!(
        run.failed_with(Verdict::EarlierCallInDoubt.into()) > 0,
        "{:?}",
        run.failures()
    );
    assert_eq!(
        run.failed_with(Failure::NoServer) + run.failed_with(Verdict::Unreachable.into()),
        0
    );
    assert!(run.served()[0].0 > 15_000);
}

#[test]
fn shutdown_sits_out_a_stall_of_the_cluster_for_servers_that_would_leak() {
    let gone = Caller {
        leaves_after: Some(1),
        ..keyed(within(3000))
    };
    let run = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(100))
        .call(100, gone)
        .at(5000, 0, FailLookups(Some(Late(5000))))
        .at(5000, 0, ShutDown)
        .run(0);
    assert_eq!((run.labelled().len(), run.abandoned), (100, 0));
}

#[test]
fn the_debris_of_a_dead_endpoint_does_not_delay_an_orphan_at_its_successor() {
    let gone = |at| Caller {
        at,
        leaves_after: Some(100),
        ..within(3000)
    };
    let mut world = Scenario::new(&[Batched(0), Batched(0)])
        .at(0, 0, Fail(Some(Hang)))
        .at(0, 0, FailLookups(Some(Internal)))
        .call(400, gone(0))
        .at(10_000, 0, Repoint(1))
        .at(10_000, 1, Add(1))
        .at(10_000, 1, FailNext(LoseAnswer))
        .call(1, gone(20_000));
    world.policies.truncate(1);
    assert!(matches!(world.run(0).labelled()[..], [..=25_000]));
}
