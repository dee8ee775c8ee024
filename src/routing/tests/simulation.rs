//! The failover machine against scripted clusters, on a virtual clock in milliseconds.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{plan, policy};
use crate::{
    policy::Policy,
    routing::{Answer, AttemptId, Failover, Placement, Rules, Sighting, Standing, Step, Verdict},
};

const RULES: Rules = Rules {
    connect_timeout: Duration::from_secs(2),
    fail_on_unknown: false,
    stamped: true,
};
const NEVER: u64 = 1 << 30;
const FAILURES: [Answer; 8] = [
    Answer::Crowded,
    Answer::Empty,
    Answer::Contention,
    Answer::Invalid,
    Answer::Refused,
    Answer::Unreachable,
    Answer::Returned,
    Answer::Unknown,
];

#[derive(Debug, Default)]
struct Run {
    /// When each attempt started, on which policy, and what it was scripted to end in.
    tries: Vec<(u64, usize, Answer)>,
    lookups: usize,
    first_server_at: Option<u64>,
    ended_at: u64,
}

enum Event {
    Answered(AttemptId, Answer),
    LookedUp(AttemptId, Sighting),
}

struct World<'a> {
    policies: &'a [Policy],
    rules: Rules,
    deadline: u64,
    standing: &'a dyn Fn(usize) -> Standing,
}

impl World<'_> {
    fn run(
        &self,
        seed: u64,
        mut attempt: impl FnMut(usize) -> (u64, Answer),
        mut lookup: impl FnMut() -> (u64, Sighting),
    ) -> (Verdict, Run) {
        let (start, plan) = (Instant::now(), plan(self.policies, &Placement::default()));
        let clock = |ms| start + Duration::from_millis(ms);
        let millis = |at: Instant| (at - start).as_nanos().div_ceil(1_000_000) as u64;
        let mut machine = Failover::new(
            &plan,
            self.rules,
            clock(self.deadline),
            Rng::with_seed(seed),
        );
        let (mut run, mut events, mut now) = (Run::default(), Vec::new(), 0);
        for _ in 0..1000 {
            match machine.step(clock(now), self.standing) {
                Step::Try {
                    attempt: id,
                    policy,
                    connect_by,
                } => {
                    let (takes, answer) = attempt(policy);
                    run.tries.push((now, policy, answer));
                    let mut ends = now + takes;
                    if matches!(answer, Answer::Unreachable | Answer::Crowded) {
                        ends = ends.min(millis(connect_by));
                    } else {
                        machine.sent(clock(now), id);
                    }
                    events.push((ends, Event::Answered(id, answer)));
                }
                Step::LookUp(id) => {
                    let (takes, sighting) = lookup();
                    run.lookups += 1;
                    events.push((now + takes, Event::LookedUp(id, sighting)));
                }
                Step::Overdue(_) => {}
                Step::Wait(until) => {
                    assert!(until > clock(now), "a wait that is already over would spin");
                    events.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
                    let Some((at, event)) = events.pop_if(|(at, _)| *at <= millis(until)) else {
                        now = millis(until);
                        continue;
                    };
                    now = at;
                    if let Event::Answered(_, Answer::Allocated)
                    | Event::LookedUp(_, Sighting::Found) = event
                    {
                        run.first_server_at.get_or_insert(now);
                    }
                    match event {
                        Event::Answered(id, answer) => machine.answered(clock(now), id, answer),
                        Event::LookedUp(id, sighting) => {
                            machine.looked_up(clock(now), id, sighting)
                        }
                    }
                }
                Step::Finish(verdict) => {
                    return (
                        verdict,
                        Run {
                            ended_at: now,
                            ..run
                        },
                    );
                }
            }
        }
        panic!("the call did not end: {run:?}");
    }
}

/// Clusters in a fixed order, each with one behaviour; lookups miss.
fn in_order(rules: Rules, deadline: u64, script: &[(u64, Answer)]) -> (Verdict, Run) {
    let policies: Vec<_> = (0..script.len())
        .map(|at| policy(&at.to_string(), at as u32, 1))
        .collect();
    let world = World {
        policies: &policies,
        rules,
        deadline,
        standing: &|_| Standing::Ready,
    };
    world.run(0, |policy| script[policy], || (300, Sighting::Miss))
}

#[test]
fn random_faults_never_break_the_invariants() {
    let mut verdicts = std::collections::BTreeSet::new();
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        let policies: Vec<_> = (0..rng.usize(1..7))
            .map(|_| policy(&rng.u8(..5).to_string(), rng.u32(..3), rng.u32(1..9)))
            .collect();
        let standings: Vec<_> = (policies.iter())
            .map(|_| {
                rng.choice([
                    Standing::Ready,
                    Standing::Ready,
                    Standing::Later,
                    Standing::Crowded,
                    Standing::Down,
                ])
                .unwrap()
            })
            .collect();
        let rules = Rules {
            fail_on_unknown: rng.u8(..4) == 0,
            stamped: rng.u8(..4) > 0,
            ..RULES
        };
        let deadline = rng.choice([200, 1000, 3000, 30_000]).unwrap();
        let world = World {
            policies: &policies,
            rules,
            deadline,
            standing: &|policy| standings[policy],
        };
        let delay = |rng: &mut Rng| rng.choice([0, 1, 300, 500, 1600, 10_000, NEVER]).unwrap();
        let mut lookup_rng = rng.fork();
        let (verdict, run) = world.run(
            seed,
            |_| {
                (
                    delay(&mut rng),
                    FAILURES
                        .get(rng.usize(..10))
                        .copied()
                        .unwrap_or(Answer::Allocated),
                )
            },
            || {
                (
                    delay(&mut lookup_rng),
                    lookup_rng
                        .choice([Sighting::Found, Sighting::Miss, Sighting::Failed])
                        .unwrap(),
                )
            },
        );
        verdicts.insert(verdict);

        let context = format!("seed {seed}: {verdict:?} {run:?}");
        assert!(run.ended_at <= deadline, "{context}");
        assert_eq!(
            run.first_server_at,
            (verdict == Verdict::Allocated).then_some(run.ended_at),
            "{context}"
        );
        assert!(rules.stamped || run.lookups == 0, "{context}");
        let cluster = |policy: usize| &policies[policy].cluster_name;
        for (at, &(_, policy, answer)) in run.tries.iter().enumerate() {
            let later = &run.tries[at + 1..];
            if !matches!(
                answer,
                Answer::Contention | Answer::Unreachable | Answer::Returned
            ) {
                assert!(
                    later.iter().all(|next| cluster(next.1) != cluster(policy)),
                    "{context}"
                );
            }
            if rules.fail_on_unknown && matches!(answer, Answer::Unknown | Answer::Allocated) {
                assert!(later.is_empty(), "{context}");
            }
        }
        if verdict == Verdict::Empty {
            assert!(
                run.tries.iter().all(|tried| tried.2 != Answer::Crowded),
                "{context}"
            );
            for policy in (0..policies.len()).filter(|&policy| standings[policy] != Standing::Down)
            {
                assert!(
                    run.tries
                        .iter()
                        .any(|tried| cluster(tried.1) == cluster(policy)),
                    "{context}"
                );
            }
        }
    }
    assert_eq!(verdicts.len(), 8, "every verdict occurs: {verdicts:?}");
}

#[test]
fn the_verdict_does_not_depend_on_the_order() {
    let mut rng = Rng::with_seed(7);
    for _ in 0..500 {
        let mut script: Vec<_> = (0..3)
            .map(|_| (rng.u64(..500), rng.choice(FAILURES).unwrap()))
            .collect();
        let first = in_order(RULES, 30_000, &script).0;
        rng.shuffle(&mut script);
        assert_eq!(in_order(RULES, 30_000, &script).0, first, "{script:?}");
    }
}

#[test]
fn three_seconds_are_enough_to_leave_a_silent_or_hung_cluster() {
    for first in [Answer::Unreachable, Answer::Unknown] {
        let (verdict, run) = in_order(RULES, 3000, &[(NEVER, first), (500, Answer::Allocated)]);
        assert_eq!((verdict, run.ended_at), (Verdict::Allocated, 2000));
    }
}

#[test]
fn a_normal_answer_is_never_given_up_on() {
    for deadline in (1001..4000).step_by(50) {
        let (verdict, run) = in_order(
            RULES,
            deadline,
            &[(1000, Answer::Allocated), (1, Answer::Allocated)],
        );
        assert_eq!(
            (verdict, run.tries.len()),
            (Verdict::Allocated, 1),
            "{deadline}"
        );
    }
}

#[test]
fn a_late_answer_wins_when_the_next_cluster_is_empty() {
    let (verdict, run) = in_order(
        RULES,
        3000,
        &[(2500, Answer::Allocated), (300, Answer::Empty)],
    );
    assert_eq!(
        (verdict, run.tries.len(), run.ended_at),
        (Verdict::Allocated, 2, 2500)
    );
}

#[test]
fn contention_is_retried_twice_and_quickly() {
    let (verdict, run) = in_order(RULES, 30_000, &[(0, Answer::Contention)]);
    assert_eq!((verdict, run.tries.len()), (Verdict::Contention, 3));
    assert!((30..120).contains(&run.ended_at), "{run:?}");
}

#[test]
fn a_cluster_known_to_be_down_is_tried_only_when_nobody_answers() {
    let policies = [policy("down", 0, 1), policy("up", 1, 1)];
    let standing = |policy| {
        if policy == 0 {
            Standing::Down
        } else {
            Standing::Ready
        }
    };
    let world = World {
        policies: &policies,
        rules: RULES,
        deadline: 30_000,
        standing: &standing,
    };
    for (answer, expected) in [(Answer::Empty, &[1][..]), (Answer::Unreachable, &[1, 0])] {
        let (_, run) = world.run(0, |_| (1, answer), || unreachable!());
        assert_eq!(
            run.tries.iter().map(|tried| tried.1).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn the_last_crowded_cluster_is_waited_for_while_its_answer_could_still_arrive() {
    let policies = [policy("a", 0, 1), policy("b", 1, 1)];
    let world = World {
        policies: &policies,
        rules: RULES,
        deadline: 10_000,
        standing: &|_| Standing::Crowded,
    };
    let (verdict, run) = world.run(0, |_| (NEVER, Answer::Crowded), || unreachable!());
    assert_eq!(
        (verdict, run.tries[1].0, run.ended_at),
        (Verdict::Crowded, 5000, 9300)
    );
}
