//! A player whom a full match lists already, among newcomers for whom there is no seat.

use super::{waits, within};
use crate::simulation::{Change::*, Speed::*, *};

const SPEEDS: [Speed; 3] = [Agent(5), Batched(0), Batched(333)];

fn player(at: u64, caller: Caller) -> Caller {
    Caller {
        at,
        backfills: true,
        party: 1,
        ..caller
    }
}

/// The first four callers fill the only match of cluster 0, which is done by 8 s.
fn with_a_full_match(speeds: &[Speed]) -> Scenario {
    let world = Scenario::new(speeds).at(0, 0, Add(1));
    (0..4).fold(world, |world, nth| {
        world.call(1, player(2000 * nth, within(10_000)))
    })
}

fn returning(at: u64, caller: Caller) -> Caller {
    Caller {
        returns_as: Some(2),
        ..player(at, caller)
    }
}

#[test]
fn a_returning_player_who_waits_does_not_queue_behind_newcomers() {
    for (speed, headers) in SPEEDS.into_iter().flat_map(|speed| {
        let prefers = vec![("allocgate-prefer", "selectors".into())];
        [(speed, Vec::new()), (speed, prefers)]
    }) {
        let waits = |wait| Caller {
            headers: headers.clone(),
            ..waits(wait)
        };
        let run = with_a_full_match(&[speed])
            .call(6, player(10_000, waits(20_000)))
            .call(1, returning(15_000, waits(5000)))
            .run(0);
        let back = run.calls.last().unwrap();
        assert_eq!(back.server(), run.calls[2].server(), "{speed:?}");
        assert!(back.replied_at() < 16_000, "{speed:?}: {back:?}");
    }
}

#[test]
fn a_returning_player_is_not_sent_past_the_cluster_that_has_just_refused_a_newcomer() {
    for speed in SPEEDS {
        let mut world = with_a_full_match(&[speed, Agent(5)]).at(0, 1, Add(9));
        for second in 10..20 {
            world = (world.call(1, player(1000 * second, within(10_000))))
                .call(1, returning(1000 * second + 300, within(10_000)));
        }
        let run = world.run(0);
        for call in &run.calls[4..] {
            let cluster = Run::cluster_of(call.server().unwrap());
            let is_newcomer = call.caller.returns_as.is_none();
            assert_eq!(cluster, usize::from(is_newcomer), "{speed:?}: {call:?}");
        }
    }
}

#[test]
fn newcomers_ask_for_their_own_match_once_and_take_no_seat_out_of_turn() {
    let mut world = with_a_full_match(&[Agent(5)]).at(15_000, 0, Add(1));
    for nth in 0..200 {
        world = world.call(1, player(10_000 + 50 * nth, waits(12_000)));
    }
    let run = world.run(0);
    let served = (run.calls.iter()).filter(|call| call.server().is_some());
    assert_eq!(
        Vec::from_iter(served.map(|call| call.by)),
        Vec::from_iter(0..8)
    );
    // In these four seconds 80 calls arrive, and the queue is polled about 20 times.
    assert!((80..=105).contains(&run.asked(0, 16_000..20_000)));
}

#[test]
fn looking_for_a_returning_player_costs_no_call_its_server() {
    for clusters in [1, 2] {
        let world = with_a_full_match(&[Batched(0), Batched(0)][..clusters]);
        let run = (world.call(1, player(10_010, within(1300))))
            .at(11_005, clusters - 1, Add(1))
            .call(1, player(11_010, within(1300)))
            .run(0);
        assert!(run.calls[5].server().is_some(), "{:?}", run.failures());
    }
}

#[test]
fn a_waiting_backfill_does_not_sit_out_spill_after_for_a_drained_cluster() {
    let mut world = with_a_full_match(&[Agent(5), Agent(5)]);
    world.policies[1].spill_after = Some(ms(8000));
    let world = world.at(9000, 0, Drain(true)).at(9000, 1, Add(1));
    let run = world.call(1, player(10_000, waits(20_000))).run(0);
    assert!(matches!(run.served()[4..], [(..10_100, 1)]));
}
