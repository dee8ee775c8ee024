//! Agones's allocator loses a server from its cache when a write to it fails.

use allocgate_api::Failure;

use super::within;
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
