//! Keys and handles from before a policy edit that renames a cluster or changes its endpoints.

use allocgate_api::Failure;

use super::within;
use crate::simulation::{Change::*, Fault::*, Speed::*, *};

/// One policy, which leads to the first cluster, and a caller who later comes back to its server.
fn one_match(speeds: &[Speed], deadline: u64, steps: &[(u64, Then)]) -> Scenario {
    let caller = Caller {
        then: steps.to_vec(),
        ..within(deadline)
    };
    let mut world = Scenario::new(speeds).at(0, 0, Add(1)).call(1, caller);
    world.policies.truncate(1);
    world.retention = seconds(900);
    world
}

#[track_caller]
fn assert_all_succeed(run: &Run) {
    for call in &run.calls {
        assert!(call.server().is_some(), "{:?}: {:?}", call.then, call.reply);
    }
}

#[test]
fn a_retry_stays_away_from_its_cluster_under_a_new_name() {
    for retention in [0, 900] {
        let call = |at| Caller {
            at,
            key: Some(1),
            ..within(3000)
        };
        let mut world = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(2))
            .at(0, 0, FailNext(Reset(9000)))
            .at(3500, 0, Rename);
        world.callers.extend([0, 4000, 10_000].map(call));
        world.retention = seconds(retention);
        let run = world.run(0);
        assert_eq!((run.attempts().len(), run.served().len()), (1, 1));
    }
}

#[test]
fn a_release_that_only_another_cluster_can_be_asked_about_is_not_acknowledged() {
    for other in [Batched(0), Agent(5)] {
        let mut world = one_match(&[Batched(0), other], 30_000, &[(3000, Then::Release)]);
        world.retention = seconds(0);
        let run = world.at(2000, 0, Repoint(1)).run(0);
        assert!(run.calls[1].server().is_none(), "{:?}", run.calls[1]);
    }
}

#[test]
fn a_join_follows_its_match_to_an_old_endpoint_that_fails_its_health_check() {
    for (other, party) in [(Agent(5), 1), (Batched(0), 1), (Batched(0), 0)] {
        let run = one_match(&[Batched(0), other], 10_000, &[(3000, Then::Join(party))])
            .at(2000, 0, Repoint(1))
            .at(2000, 0, Down(true))
            .run(0);
        assert_all_succeed(&run);
    }
}

#[test]
fn joins_that_fail_at_an_old_endpoint_keep_no_new_call_from_its_successor() {
    let joins = Caller {
        then: vec![(3000, Then::Join(1))],
        ..within(3000)
    };
    let new_call = Caller {
        at: 3500,
        ..within(3000)
    };
    let mut world = Scenario::new(&[Steady(50); 3])
        .call(12, joins)
        .call(1, new_call)
        .at(2000, 0, Repoint(2))
        .at(2000, 0, Fail(Some(Internal)));
    world.changes.extend((0..3).map(|at| (0, at, Add(12))));
    world.policies.truncate(2);
    world.retention = seconds(900);
    assert_eq!(world.run(0).served()[12].1, 2);
}

#[test]
fn a_new_agent_that_stalls_leaves_time_for_the_old_allocator() {
    for step in [Then::Find, Then::Join(1), Then::Release] {
        let run = one_match(&[Steady(300), Agent(5)], 3000, &[(3000, step)])
            .at(2000, 0, Repoint(1))
            .at(2000, 1, FailLookups(Some(Hang)))
            .run(0);
        assert_all_succeed(&run);
    }
}

#[test]
fn a_crowd_that_passes_an_agent_does_not_hide_its_match_at_the_old_allocator() {
    for step in [Then::Find, Then::Join(0)] {
        let mut world = one_match(&[Batched(0), Agent(5)], 30_000, &[(3000, step)])
            .at(2000, 0, Repoint(1))
            .at(2000, 0, Down(true));
        // Callers with one key get the same handle.
        world.callers[0].key = Some(1);
        let another = world.callers[0].clone();
        assert_all_succeed(&world.call(20, another).run(0));
    }
}

#[test]
fn the_old_and_the_new_endpoints_share_one_in_flight_limit() {
    let joins = Caller {
        then: vec![(5000, Then::Join(1))],
        ..within(30_000)
    };
    let new_calls = Caller {
        at: 5000,
        ..within(30_000)
    };
    let mut world = Scenario::new(&[Steady(400); 2])
        .at(0, 0, Add(12))
        .at(0, 1, Add(12))
        .call(12, joins)
        .call(12, new_calls)
        .at(2000, 0, MaxInFlight(Some(4)))
        .at(2000, 0, Repoint(1));
    world.policies.truncate(1);
    world.retention = seconds(900);
    let run = world.run(0);
    assert_all_succeed(&run);
    for at in (5000..10_000).step_by(100) {
        let requests = run.clusters.iter().flat_map(|cluster| &cluster.requests);
        let in_flight = requests.filter(|it| (it.at..it.answered_at.unwrap()).contains(&at));
        assert!(in_flight.count() <= 4, "{at}");
    }
}

#[test]
fn a_hung_cluster_under_the_same_name_keeps_nobody_from_the_old_one() {
    let hung = |world: Scenario| {
        let world = world.at(4000, 0, Repoint(1)).at(4000, 1, Fail(Some(Hang)));
        world.at(4000, 1, FailLookups(Some(Hang)))
    };
    for step in [Then::Find, Then::Join(1), Then::Release] {
        let run = hung(one_match(&[Batched(0); 2], 3000, &[(5000, step)])).run(0);
        assert_all_succeed(&run);
    }

    let mut world = hung(one_match(&[Batched(0); 2], 3000, &[]))
        .at(0, 0, FailNext(Reset(0)))
        .at(0, 0, FailLookups(Some(Internal)))
        .at(4000, 0, FailLookups(None));
    world.callers[0].key = Some(1);
    let retry = Caller {
        at: 5000,
        ..world.callers[0].clone()
    };
    let run = world.call(1, retry).run(0);
    assert_eq!(run.attempts().len(), 1);
    assert!(matches!(run.served()[..], [(5000..=6500, 0)]));
}

#[test]
fn a_lookup_that_is_still_hanging_at_the_new_endpoint_sends_others_back_to_the_old_one() {
    let lost = Caller {
        at: 1000,
        ..within(3000)
    };
    // Recovery fails at the old endpoint, and then waits 15 s for the new one.
    let run = one_match(&[Steady(10); 2], 2000, &[(9000, Then::Find)])
        .call(1, lost)
        .at(500, 0, FailNext(Reset(0)))
        .at(500, 0, FailLookups(Some(Internal)))
        .at(500, 1, FailLookups(Some(Hang)))
        .at(4000, 0, Repoint(1))
        .at(7000, 0, FailLookups(None))
        .run(0);
    assert!(run.calls[2].server().is_some(), "{:?}", run.calls[2]);
}

#[test]
fn only_the_first_call_meets_an_old_endpoint_that_hangs_or_fails() {
    for fault in [Hang, Internal] {
        let steps = [Then::Find, Then::Find, Then::Join(1)];
        let mut run = one_match(&[Steady(10)], 2000, &steps.map(|step| (70_000, step)))
            .at(4000, 0, NewEndpoint)
            .at(4000, 0, FailOldEndpoint(Some(fault), Some(fault)))
            .run(0);
        run.calls.remove(1);
        assert_all_succeed(&run);
        assert_eq!(faults_met(&run), 1, "{fault:?}");
    }
}

fn faults_met(run: &Run) -> usize {
    let requests = run.clusters[0].requests.iter();
    requests.filter(|it| it.fault.is_some()).count()
}

#[test]
fn each_replica_sends_one_join_to_an_old_endpoint_that_can_read_but_not_write() {
    for seed in 0..20 {
        let steps = [(5000, Then::Join(0)), (10_000, Then::Join(0))];
        let mut world = one_match(&[Batched(0)], 30_000, &steps)
            .at(4000, 0, NewEndpoint)
            .at(4000, 0, FailOldEndpoint(None, Some(Internal)));
        (world.replicas, world.callers[0].key) = (Some(3), Some(1));
        let another = world.callers[0].clone();
        let run = world.call(11, another).run(seed);
        let failed = run.calls.iter().filter(|call| call.server().is_none());
        assert!((1..=3).contains(&faults_met(&run)), "seed {seed}");
        assert_eq!(failed.count(), faults_met(&run), "seed {seed}");
    }
}

#[test]
fn a_new_endpoint_that_has_found_one_match_is_believed_about_the_others() {
    let mut world = one_match(&[Batched(0)], 30_000, &[(5000, Then::Find)])
        .at(0, 0, Add(1))
        .at(4000, 0, NewEndpoint)
        .at(4000, 0, FailOldEndpoint(Some(Refuse), Some(Refuse)))
        .at(8000, 0, MaxInFlight(Some(100)))
        .at(9000, 0, EndMatches);
    let later = Caller {
        then: vec![(10_000, Then::Find)],
        ..within(30_000)
    };
    for retention in [0, 900] {
        world.retention = seconds(retention);
        let run = world.clone().call(1, later.clone()).run(0);
        assert!(run.calls[3].failed_with(Failure::Ended), "{:?}", run.calls);
    }
}

#[test]
fn a_retry_finds_its_server_at_once_when_an_endpoint_that_hung_is_replaced() {
    let call = |at| Caller {
        at,
        key: Some(1),
        ..within(3000)
    };
    let mut world = Scenario::new(&[Batched(0); 2])
        .at(0, 0, Add(1))
        .at(0, 0, FailOldEndpoint(Some(Hang), Some(LoseAnswer)))
        .at(11_000, 0, NewEndpoint)
        .at(11_000, 1, Add(1));
    world.callers.extend([0, 12_000].map(call));
    world.retention = seconds(900);
    assert!(matches!(world.run(0).served()[..], [(12_000..=12_500, 0)]));
}

#[test]
fn only_one_join_is_slowed_by_a_failed_write_when_the_name_means_another_cluster() {
    // The party never fits, so no write succeeds.
    let steps = [
        (1000, Then::Join(1)),
        (5000, Then::Join(9)),
        (1000, Then::Join(9)),
    ];
    let run = one_match(&[Steady(10); 2], 30_000, &steps)
        .at(500, 0, FailNext(Refuse))
        .at(4000, 0, Repoint(1))
        .run(0);
    let asked_since = |at| run.clusters[1].requests.iter().any(|it| it.at >= at);
    assert!(asked_since(run.calls[2].arrived) && !asked_since(run.calls[3].arrived));
}

#[test]
fn no_join_is_lost_if_the_old_endpoint_had_failed_a_write_before_the_edit() {
    let steps = [(1000, Then::Join(1)), (5000, Then::Join(1))];
    let run = one_match(&[Batched(0)], 30_000, &steps)
        .at(900, 0, FailOldEndpoint(None, Some(Refuse)))
        .at(4000, 0, NewEndpoint)
        .at(4000, 0, FailOldEndpoint(None, Some(Internal)))
        .run(0);
    assert!(run.calls[2].server().is_some(), "{:?}", run.calls[2]);
}

#[test]
fn joins_with_short_deadlines_also_leave_an_old_endpoint_whose_writes_hang() {
    let run = one_match(&[Steady(50)], 2000, &[(5000, Then::Join(1)); 3])
        .at(4000, 0, NewEndpoint)
        .at(4000, 0, FailOldEndpoint(None, Some(Hang)))
        .run(0);
    let joined = Vec::from_iter(run.calls[1..].iter().map(|it| it.server().is_some()));
    assert_eq!(joined, [false, true, true]);
}
