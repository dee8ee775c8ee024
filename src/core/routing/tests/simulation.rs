//! Random worlds under the invariants, and calls that do not wait.

use std::collections::HashSet;

use allocgate_api::Failure;
use fastrand::Rng;

use super::world::{Change::*, Fault::*, Speed::*, *};
use crate::routing::{Rules, Standing};

const FAULTS: [Fault; 13] = [
    Hang,
    LoseAnswer,
    Reset(0),
    Reset(2500),
    Late(1000),
    Late(10_600),
    Internal,
    Contention,
    Invalid,
    Refuse,
    Return,
    Crowd,
    NoConnection,
];

fn within(deadline: u64) -> Caller {
    Caller {
        deadline,
        ..Caller::default()
    }
}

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

fn random_world(rng: &mut Rng) -> Scenario {
    let speed = |rng: &mut Rng| match rng.bool() {
        true => Batched(rng.u64(..BATCH)),
        false => Steady(rng.choice([1, 50, 450]).unwrap()),
    };
    let mut scenario = Scenario::new(&Vec::from_iter((0..rng.usize(1..5)).map(|_| speed(rng))));
    scenario.rules = Rules {
        fail_on_unknown: rng.u8(..5) == 0,
        stamped: rng.u8(..5) > 0,
        ..RULES
    };
    for policy in &mut scenario.policies {
        policy.priority = rng.u32(..3);
        policy.spill_after = (rng.u8(..4) == 0).then(|| ms(rng.u64(..15_000)));
    }
    let standings = [
        Standing::Ready,
        Standing::Ready,
        Standing::Later,
        Standing::Crowded,
        Standing::Down,
    ];
    for _ in 0..rng.usize(..30) {
        let change = match rng.u8(..12) {
            0..3 => Add(rng.choice([1, 1, 3, 40]).unwrap()),
            3 => Drain(rng.u8(..3) == 0),
            4 => Stand(rng.choice(standings).unwrap()),
            5 | 6 => Fail(rng.choice(FAULTS).filter(|_| rng.bool())),
            7 => FailLookups(rng.u8(..3) == 0),
            _ => FailNext(rng.choice(FAULTS).unwrap()),
        };
        scenario.changes.push((
            rng.u64(..25_000),
            rng.usize(..scenario.speeds.len()),
            change,
        ));
    }
    for _ in 0..rng.usize(1..30) {
        scenario.callers.push(Caller {
            at: rng.u64(..15_000),
            deadline: rng.choice([200, 1000, 3000, 10_000, 30_000]).unwrap(),
            wait: rng
                .choice([100, 2000, 12_000, 30_000])
                .filter(|_| rng.u8(..3) > 0),
            leaves_after: (rng.u8(..5) == 0).then(|| rng.u64(..3000)),
            retries: rng.bool().then(|| rng.u32(..3)),
            kind: rng.u64(..2),
            ..Caller::default()
        });
    }
    scenario
}

/// `SIMULATION_SEEDS` sets how many.
#[test]
fn random_worlds_never_break_the_invariants() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(600, |seeds| seeds.parse().unwrap());
    let (mut failures, mut served) = (HashSet::new(), 0);
    for seed in 0..seeds {
        let run = random_world(&mut Rng::with_seed(seed)).run(seed);
        failures.extend(run.failures().iter().map(|failure| format!("{failure:?}")));
        served += run.served().len();
    }
    assert!(served > 0);
    // Every verdict, a plan without clusters, and a caller who left.
    assert_eq!(failures.len(), 12, "{failures:#?}");
}

#[test]
fn the_verdict_does_not_depend_on_the_order() {
    let mut rng = Rng::with_seed(7);
    let faults = [
        None,
        Some(Internal),
        Some(Contention),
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
            scenario.run(0).failures()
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
    for deadline in (1001..4000).step_by(50) {
        let run = in_order(deadline, &[(1000, None), (1, None)]).run(0);
        assert_eq!((run.served(), run.requests.len()), (vec![(1000, 0)], 1));
    }
}

#[test]
fn a_late_answer_wins_when_the_next_cluster_is_empty() {
    let scenario = Scenario::new(&[Steady(500), Steady(300)]).call(1, within(3000));
    let run = scenario
        .at(0, 0, Add(1))
        .at(0, 0, FailNext(Late(2000)))
        .run(0);
    assert_eq!((run.served(), run.requests.len()), (vec![(2500, 0)], 2));
}

#[test]
fn contention_is_retried_twice_and_quickly_with_no_lookup() {
    let run = in_order(30_000, &[(0, Some(Contention))]).run(0);
    assert_eq!(
        (run.failures(), run.requests.len()),
        (vec![Failure::Contention], 3)
    );
    assert!((30..120).contains(&run.calls[0].reply.as_ref().unwrap().0));
    assert!(
        run.requests
            .iter()
            .all(|request| (request.lookups, request.owners) == (0, 1))
    );
}

#[test]
fn a_cluster_known_to_be_down_is_tried_only_when_nobody_answers() {
    for (fault, expected) in [(None, &[1][..]), (Some(NoConnection), &[1, 0])] {
        let scenario = Scenario::new(&[Steady(1); 2]).call(1, within(30_000));
        let run = scenario
            .at(0, 0, Stand(Standing::Down))
            .at(0, 1, Fail(fault))
            .run(0);
        assert_eq!(
            Vec::from_iter(run.requests.iter().map(|request| request.cluster)),
            expected
        );
    }
}

#[test]
fn the_last_crowded_cluster_is_waited_for_while_its_answer_could_still_arrive() {
    let crowded = Stand(Standing::Crowded);
    let run = in_order(10_000, &[(1, Some(Crowd)); 2])
        .at(0, 0, crowded)
        .at(0, 1, crowded)
        .run(0);
    assert_eq!(
        (run.requests[1].at, run.calls[0].reply.as_ref().unwrap().0),
        (5000, 9400)
    );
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
    assert_eq!(run.requests.len(), 2);
    assert!(format!("{:?}", run.failures()).contains("went unasked"));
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
            run.requests
                .iter()
                .filter(|request| request.allocated)
                .count(),
            allocated
        );
        assert!(run.requests.iter().all(|request| request.owners == 1));
    }
}

#[test]
fn a_retry_does_not_call_a_cluster_unreachable_or_empty_for_its_own_doubt() {
    let scenario = Scenario::new(&[Batched(0), Batched(0)])
        .at(0, 0, Add(5))
        .at(0, 0, FailNext(Hang));
    let run = scenario
        .call(
            1,
            Caller {
                retries: Some(5),
                ..within(3000)
            },
        )
        .run(0);
    let retry = format!("{:?}", run.failures()[1]);
    assert!(
        retry.contains("an earlier call with this idempotency-key"),
        "{retry}"
    );
    assert!(run.served()[0].0 > 15_000);
}
