//! Calls that do not wait.

use allocgate_api::Failure;
use fastrand::Rng;
use tonic::Code;

use super::within;
use crate::{
    routing::Verdict,
    simulation::{Change::*, Fault::*, Speed::*, *},
};

/// One call to clusters that each have a server, and this fault.
fn in_order(deadline: u64, clusters: &[(u64, Option<Fault>)]) -> Scenario {
    let mut scenario = Scenario::new(&Vec::from_iter(
        clusters.iter().map(|(takes, _)| Steady(*takes)),
    ));
    for (index, (_, fault)) in clusters.iter().enumerate() {
        scenario = scenario.at(0, index, Add(1)).at(0, index, Fail(*fault));
    }
    scenario.call(1, within(deadline))
}

#[test]
fn the_verdict_does_not_depend_on_the_order() {
    let mut rng = Rng::with_seed(7);
    let faults = [
        None,
        Some(Internal),
        Some(Contention(Code::Unknown)),
        Some(Invalid),
        Some(Refuse),
        Some(Return),
    ];
    for _ in 0..300 {
        let mut faults = [0; 3].map(|_| rng.choice(faults).unwrap());
        let failure = |faults: &[Option<Fault>]| {
            let mut scenario = Scenario::new(&[Steady(100); 3]).call(1, within(30_000));
            scenario.changes.extend(
                faults
                    .iter()
                    .enumerate()
                    .map(|(at, fault)| (0, at, Fail(*fault))),
            );
            scenario.run(0).failures().concat()
        };
        let first = failure(&faults);
        rng.shuffle(&mut faults);
        assert_eq!(failure(&faults), first, "{faults:?}");
    }
}

#[test]
fn three_seconds_are_enough_to_leave_a_silent_or_hung_cluster() {
    for fault in [NoConnection, Hang] {
        let run = in_order(3000, &[(500, Some(fault)), (500, None)]).run(0);
        assert_eq!(run.served(), [(2000, 1)]);
    }
}

#[test]
fn a_normal_answer_is_never_given_up_on() {
    for deadline in (1050..4000).step_by(50) {
        let run = in_order(deadline, &[(1000, None), (1, None)]).run(0);
        assert_eq!((run.served(), run.attempts().len()), (vec![(1000, 0)], 1));
    }
}

#[test]
fn a_late_answer_wins_when_the_next_cluster_is_empty() {
    let scenario = Scenario::new(&[Steady(500), Steady(300)]).call(1, within(3000));
    let run = scenario
        .at(0, 0, Add(1))
        .at(0, 0, FailNext(Late(2000)))
        .run(0);
    assert_eq!((run.served(), run.attempts().len()), (vec![(2500, 0)], 2));
}

#[test]
fn contention_is_retried_twice_and_quickly_and_only_recovery_looks_it_up() {
    let run = in_order(30_000, &[(0, Some(Contention(Code::Unknown)))]).run(0);
    assert_eq!(
        (run.failed_with(Failure::Contention), run.attempts().len()),
        (1, 3)
    );
    assert!((30..120).contains(&run.calls[0].replied_at()));
    let lookups = run.clusters[0]
        .requests
        .iter()
        .filter(|request| request.is_lookup);
    assert_eq!(
        Vec::from_iter(lookups.map(|lookup| lookup.labels)),
        [true; 9]
    );
}

#[test]
fn a_cluster_known_to_be_down_is_tried_only_when_nobody_answers() {
    for (fault, expected) in [(None, 1), (Some(NoConnection), 0)] {
        let scenario = Scenario::new(&[Steady(1); 2]).call(1, within(30_000));
        let run = scenario.at(0, 0, Down(true)).at(0, 1, Fail(fault)).run(0);
        assert_eq!(
            Vec::from_iter(run.attempts().iter().map(|(cluster, _)| *cluster)),
            [expected]
        );
    }
}

#[test]
fn the_last_crowded_cluster_is_waited_for_while_its_answer_could_still_arrive() {
    let crowded = || in_order(10_000, &[(1, None); 2]).at(0, 0, MaxInFlight(Some(0)));
    let run = crowded().at(0, 1, MaxInFlight(Some(0))).run(0);
    assert_eq!(
        (
            run.failed_with(Verdict::Crowded.into()),
            run.calls[0].replied_at()
        ),
        (1, 9400)
    );
    // The first of two crowded clusters gets half of the time.
    let both = crowded()
        .at(0, 1, MaxInFlight(Some(1)))
        .at(0, 1, FailNext(Late(2000)))
        .at(0, 1, Add(1));
    let run = both
        .call(
            1,
            Caller {
                at: 10,
                ..within(10_000)
            },
        )
        .run(0);
    assert_eq!(run.served(), [(2001, 1), (5011, 1)]);
}

#[test]
fn a_cluster_that_cannot_answer_in_time_goes_unasked_and_a_fast_one_does_not() {
    let third = |takes| {
        Scenario::new(&[Steady(450), Steady(450), Steady(takes)])
            .at(0, 2, Add(1))
            .call(1, within(950))
            .run(0)
    };
    let run = third(450);
    assert_eq!(run.attempts().len(), 2);
    assert_eq!(run.failed_with(Verdict::NoTimeToAsk.into()), 1);
    assert_eq!(third(5).served(), [(905, 2)]);
}

#[test]
fn an_attempt_is_cancelled_when_its_caller_leaves_unless_a_key_can_keep_the_server() {
    for (retries, allocated) in [(None, 0), (Some(0), 20)] {
        let caller = Caller {
            leaves_after: Some(80),
            retries,
            ..within(30_000)
        };
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(20))
            .call(20, caller)
            .run(0);
        assert_eq!(
            (run.clusters[0].allocated.len(), run.labelled().len()),
            (allocated, allocated)
        );
    }
}
