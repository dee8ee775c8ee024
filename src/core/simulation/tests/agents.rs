//! Backfills at clusters that have an agent.

use std::collections::BTreeSet;

use allocgate_api::Failure;

use super::within;
use crate::{
    routing::Verdict,
    simulation::{Change::*, Fault::*, Speed::*, *},
};

fn backfill(deadline: u64) -> Caller {
    Caller {
        backfills: true,
        party: 1,
        ..within(deadline)
    }
}

/// Checks that the seated players are those whose calls were served, each once.
fn assert_seats_match_answers(run: &Run) {
    let servers = run.clusters.iter().flat_map(|cluster| &cluster.allocated);
    let mut seated = Vec::from_iter(servers.flat_map(|server| &server.lists["players"].values));
    let served = run.calls.iter().filter(|call| call.server().is_some());
    seated.sort();
    let served = BTreeSet::from_iter(served.flat_map(|call| &call.party));
    assert_eq!(seated, Vec::from_iter(served));
}

#[test]
fn a_crowd_fills_one_server_after_another_with_one_attempt_each() {
    let world = Scenario::new(&[Agent(5)]).at(0, 0, Add(20));
    let run = world.call(40, backfill(3000)).run(0);
    assert!(run.last_served() < 100, "{:?}", run.served());
    assert_eq!(run.clusters[0].allocated.len(), 10);
    assert_eq!(run.attempts().len(), 40);
    assert_seats_match_answers(&run);
}

#[test]
fn a_crowd_that_prefers_open_matches_packs_as_tightly() {
    let prefers = Caller {
        headers: vec![("allocgate-prefer", "selectors".into())],
        ..backfill(3000)
    };
    let world = Scenario::new(&[Agent(50), Agent(50)]);
    let mut world = world.at(0, 0, Add(10)).at(0, 1, Add(10));
    world.callers = vec![prefers; 40];
    for stamped in [true, false] {
        world.rules.stamped = stamped;
        let run = world.run(0);
        assert_eq!(run.served().len(), 40);
        assert_eq!(run.clusters[0].allocated.len(), 10);
        assert!(run.clusters[1].allocated.is_empty());
        assert_seats_match_answers(&run);
    }
}

#[test]
fn a_backfill_that_a_busy_agent_withdrew_is_seated_only_in_the_next_cluster() {
    // The first call's write holds the only server of cluster 0 past the second call's share of time.
    let world = Scenario::new(&[Agent(2000), Agent(5)]).at(0, 0, Add(1));
    let world = world.call(1, backfill(10_000)).call(1, backfill(2500));
    let mut world = world.at(0, 1, Add(1));
    world.callers[1].at = 10;
    let run = world.run(0);
    assert_eq!(Vec::from_iter(run.served().iter().map(|it| it.1)), [0, 1]);
    assert_seats_match_answers(&run);

    world.changes.pop();
    world.callers[1].deadline = 1900;
    let run = world.run(0);
    assert_eq!(
        run.failed_with(Failure::from(Verdict::Withdrawn)),
        1,
        "{:?}",
        run.failures()
    );
    assert_seats_match_answers(&run);
}

#[test]
fn a_lost_answer_costs_no_second_seat_however_many_backfills_follow() {
    for replicas in [None, Some(3)] {
        let mut world = Scenario::new(&[Agent(5), Agent(5)]);
        world.replicas = replicas;
        let world = (world.at(0, 0, Add(20)).at(0, 1, Add(20))).at(2, 0, FailNext(Reset(0)));
        let run = world.call(40, backfill(10_000)).run(0);
        assert!(run.served().iter().all(|(_, cluster)| *cluster == 0));
        assert_eq!(run.served().len(), 40);
        assert_seats_match_answers(&run);
    }
}
