//! What holds of the rule for any reports and any calls.

use fastrand::Rng;

use super::{
    super::{history::History, review::Limits},
    *,
};

const SEEDS: u64 = 150;

/// Three clusters in random tiers with random limits, after a random past.
struct Case {
    rig: Rig,
    rng: Rng,
    kind: Kind,
    queries: [String; 3],
    waiting: Vec<Entry>,
}

const CLUSTERS: [&str; 3] = ["a", "b", "c"];

impl Case {
    fn new(seed: u64, mut check: impl FnMut(&Report, u32)) -> Self {
        let mut rng = Rng::with_seed(seed);
        let policies = CLUSTERS.map(|name| policy(name, rng.u32(1..3), rng.u32(1..100)));
        let queries = CLUSTERS.map(|_| {
            let max = [0, 5, 80, 100_000][rng.usize(..4)];
            let (min, buffer) = (rng.u32(..=max.min(4)), rng.u32(..6));
            let startup = [0, 2, 30, 120][rng.usize(..4)];
            format!("max={max}&min={min}&buffer={buffer}&startup={startup}s")
        });
        let mut case = Self {
            rig: rig(&[]),
            kind: kind(&policies, &[arena()]),
            waiting: Vec::new(),
            queries,
            rng,
        };
        for _ in 0..60 {
            let (rig, rng, kind) = (&mut case.rig, &mut case.rng, &case.kind);
            rig.now += [0.0, 0.3, 1.0, 30.0][rng.usize(..4)];
            match rng.u32(..5) {
                0 => case.waiting.extend(rig.wait(kind, rng.usize(..8))),
                1 => (0..rng.u32(..8)).for_each(|_| rig.call(kind, None, End::Unserved)),
                _ => {
                    let at = rng.usize(..3);
                    let mut status = status(rng.u32(..60), rng.u32(..20), rng.u32(..20));
                    (status.reserved_replicas, status.allocations) = (rng.u32(..3), rng.u64(..99));
                    let answer = rig.review(CLUSTERS[at], &case.queries[at], status);
                    check(&report(CLUSTERS[at], &case.queries[at], status), answer);
                }
            }
        }
        case
    }
}

#[test]
fn an_answer_is_within_the_limits_and_covers_the_matches_and_the_buffer() {
    for seed in 0..SEEDS {
        Case::new(seed, |Report { limits, status, .. }, answer| {
            let least = (status.allocated_replicas + limits.buffer).clamp(limits.min, limits.max);
            assert!((least..=limits.max).contains(&answer), "seed {seed}");
        });
    }
}

#[test]
fn any_figures_get_an_answer_within_the_limits() {
    let mut rng = Rng::with_seed(1);
    let mut rig = rig(&[]);
    rig.wait(&kind(&[policy("a", 1, 1)], &[arena()]), 3);
    for _ in 0..2000 {
        rig.now += [0.0, 1e-9, 1.0, 1e5][rng.usize(..4)];
        let mut extreme = || [0, 1, u32::MAX][rng.usize(..3)];
        let status = Status {
            replicas: extreme(),
            ready_replicas: extreme(),
            reserved_replicas: extreme(),
            allocated_replicas: extreme(),
            allocations: u64::from(extreme()) << 32,
        };
        assert!((2..=9).contains(&rig.review("a", "min=2&max=9&startup=1h", status)));
    }
}

#[test]
fn every_waiting_call_is_laid_on_exactly_one_fleet() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, |_, _| {});
        let laid: f64 = case.rig.loads().iter().map(|load| load.waiting_calls).sum();
        assert!((laid - case.waiting.len() as f64).abs() < 1e-4, "{seed}");
    }
}

#[test]
fn waiting_calls_are_provided_for_at_once() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, |_, _| {});
        let (at, status) = (case.rng.usize(..3), status(case.rng.u32(..60), 0, 0));
        (case.rig).wait(&kind(&[policy(CLUSTERS[at], 1, 1)], &[arena()]), 25);
        let Limits { max, buffer, .. } = report("a", &case.queries[at], status).limits;
        let least = (status.allocated_replicas + 25 + buffer).min(max);
        let answer = case.rig.review(CLUSTERS[at], &case.queries[at], status);
        assert!(answer >= least, "seed {seed}");
    }
}

#[test]
fn when_the_calls_stop_a_fleet_falls_to_its_rest_and_stays() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, |_, _| {});
        for entry in &case.waiting {
            case.rig.ledger.end(case.rig.now, entry, End::Unserved);
        }
        let query = "max=100000&min=1&buffer=2&startup=20s";
        let (sync, matches) = ([5.0, 30.0][case.rng.usize(..2)], case.rng.u32(..2) * 10);
        let mut review = |spare| {
            case.rig.now += sync;
            case.rig.review("a", query, status(matches, spare, 0)) - matches
        };
        // The first few show the pace of its reviews, and that the other fleets are silent.
        let mut spare = (0..(300.0 / sync) as u32).fold(0, |spare, _| review(spare));
        for _ in 0..400 {
            let next = review(spare);
            assert!(next <= spare, "{seed}: {spare} {next}");
            spare = next;
        }
        assert_eq!(spare, 2, "seed {seed}");
    }
}

#[test]
fn bursts_a_start_up_apart_do_not_make_it_flap() {
    let (mut rig, kind) = (rig(&[]), kind(&[policy("a", 1, 1)], &[arena()]));
    let mut answers = vec![0];
    for second in 0..300 {
        rig.now = second.into();
        if second % 14 == 0 {
            (0..20).for_each(|_| rig.call(&kind, None, served_by("a")));
        }
        answers.push(rig.review(
            "a",
            "max=99&startup=10s",
            status(0, answers[second as usize], 0),
        ));
    }
    let settled = &answers[150..];
    let (least, most) = (settled.iter().min().unwrap(), settled.iter().max().unwrap());
    assert!(*least >= 20 && most - least <= 3, "{settled:?}");
}

#[test]
fn thinning_a_history_never_spreads_calls_over_the_silence_after_them() {
    for seed in 0..SEEDS {
        let (mut rng, mut history) = (Rng::with_seed(seed), History::new(0.0));
        let last_call = rng.u32(1..50);
        for second in 1..200 {
            history.add(if second <= last_call { 1.0 } else { 0.0 });
            let now = f64::from(second);
            history.note(now);
            history.thin(0.0, now - 20.0, 8.0);
        }
        assert_eq!(history.within(199.0, 191.0 - f64::from(last_call)), 0.0);
    }
}
