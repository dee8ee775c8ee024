//! Agones's allocator loses a server from its cache when a write to it fails.

use allocgate_api::Failure;

use super::{waits, within};
use crate::simulation::{Change::*, Speed::*, *};

fn coming_back(then: Then) -> Caller {
    Caller {
        then: vec![(3000, then)],
        ..within(30_000)
    }
}

#[test]
fn a_running_match_is_not_called_ended_during_an_outage_or_after_it() {
    // With a short batch pause, Agones's tries come too quickly for resyncs during the outage.
    for (speed, longest) in [
        (Batched(0), u64::MAX),
        (Batched(370), u64::MAX),
        (Steady(10), 4100),
    ] {
        for then in [Then::Find, Then::Join(0), Then::Join(1), Then::Release] {
            for outage_ends_at in [4100, 9000, 200_000]
                .into_iter()
                .filter(|at| *at <= longest)
            {
                let run = Scenario::new(&[speed])
                    .at(0, 0, Add(1))
                    .call(1, coming_back(then))
                    .at(2000, 0, FailWrites(true))
                    .at(outage_ends_at, 0, FailWrites(false))
                    .run(0);
                let (call, world) = (&run.calls[1], (speed, then, outage_ends_at));
                assert!(!call.failed_with(Failure::Ended), "{world:?}");
                if then == Then::Release {
                    assert_eq!(run.labelled().len(), 1, "{world:?}");
                } else if outage_ends_at < 5000 {
                    assert_eq!(call.server(), run.calls[0].server(), "{world:?}");
                }
            }
        }
    }
}

#[test]
fn ended_matches_cost_few_resyncs_and_none_at_an_agent() {
    for (speed, finds, expected) in [
        (Batched(0), 1, 1..=2),
        (Steady(10), 1, 1..=1),
        (Batched(0), 1000, 1..=50),
        (Agent(5), 100, 0..=0),
    ] {
        let run = Scenario::new(&[speed])
            .at(0, 0, Add(finds as usize))
            .call(finds, coming_back(Then::Find))
            .at(2500, 0, EndMatches)
            .run(0);
        let resyncs = run.clusters[0].resyncs;
        assert!(expected.contains(&resyncs), "{speed:?} {finds}: {resyncs}");
    }
}

#[test]
fn a_cluster_whose_writes_work_gets_one_resync_for_all_the_searches_at_a_time() {
    // For 20 s, ten finds of ended matches come each second, and two calls that get a server.
    let mut world = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(240))
        .at(2500, 0, EndMatches);
    for number in 0..200 {
        let then = vec![(3000 + 100 * number, Then::Find)];
        world = world.call(
            1,
            Caller {
                then,
                ..within(30_000)
            },
        );
    }
    for number in 0..40 {
        let at = 7000 + 500 * number;
        world = world.call(
            1,
            Caller {
                at,
                ..within(30_000)
            },
        );
    }
    let resyncs = world.run(0).clusters[0].resyncs;
    assert!((4..=8).contains(&resyncs), "{resyncs}");
}

#[test]
fn ready_servers_that_an_outage_has_hidden_are_given_out_again() {
    let run = Scenario::new(&[Batched(0)])
        .at(0, 0, Add(1))
        .at(0, 0, FailWrites(true))
        .call(1, waits(60_000))
        .at(5000, 0, FailWrites(false))
        .run(0);
    assert!(run.calls[0].server().is_some());
    assert!(run.calls[0].replied_at() < 32_000);
    assert_eq!(run.clusters[0].resyncs, 1);
}

/// To the gateway, a match that a stale watch hides looks like one that has ended.
#[test]
fn a_match_that_began_just_after_an_outage_is_not_called_ended_for_two_minutes() {
    let error = Fault::Contention(tonic::Code::Unknown);
    // When the match begins, how much later its caller comes back, and whether it is told "ended".
    for (at, later, is_ended) in [
        (0, 30_000, true),
        (20_000, 5000, false),
        (20_000, 120_000, true),
    ] {
        for then in [Then::Find, Then::Join(0), Then::Join(1), Then::Release] {
            let caller = |at, then| Caller {
                at,
                then,
                ..within(30_000)
            };
            let run = Scenario::new(&[Batched(0)])
                .at(0, 0, Add(1))
                .at(2000, 0, Fail(Some(error)))
                .call(1, caller(2500, vec![]))
                .at(10_000, 0, Fail(None))
                .call(1, caller(at, vec![(later, then)]))
                .at(22_000, 0, EndMatches)
                .run(0);
            let says_ended = run.calls.iter().any(|it| it.failed_with(Failure::Ended));
            assert_eq!(says_ended, is_ended, "{at} {later} {then:?}");
        }
    }
}

#[test]
fn a_caller_who_leaves_before_the_batch_shows_no_outage() {
    let leaves = Caller {
        at: 5010,
        leaves_after: Some(450),
        ..within(30_000)
    };
    let finds = Caller {
        at: 10_000,
        ..coming_back(Then::Find)
    };
    let run = Scenario::new(&[Batched(0)])
        .call(
            1,
            Caller {
                at: 490,
                ..within(30_000)
            },
        )
        .at(0, 0, Add(3))
        .call(1, leaves)
        .call(1, finds)
        .at(12_000, 0, EndMatches)
        .run(0);
    assert!(run.calls.last().unwrap().failed_with(Failure::Ended));
}
