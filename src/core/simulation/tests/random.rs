//! Random worlds, under the invariants.

use allocgate_api::Failure;
use fastrand::Rng;
use tonic::Code;

use crate::{
    routing::{Rules, Verdict},
    simulation::{Change::*, Fault::*, Speed::*, *},
};

const FAULTS: [Fault; 12] = [
    Hang,
    LoseAnswer,
    Reset(0),
    Reset(2500),
    Late(1000),
    Late(10_600),
    Internal,
    Contention(Code::Unknown),
    Contention(Code::Internal),
    Invalid,
    Refuse,
    Return,
];

fn random_world(rng: &mut Rng) -> Scenario {
    let speed = |rng: &mut Rng| match rng.u8(..3) {
        0 => Batched(rng.u64(..BATCH)),
        1 => Steady(rng.choice([1, 50, 450]).unwrap()),
        _ => Agent(rng.choice([5, 50, 450]).unwrap()),
    };
    let mut scenario = Scenario::new(&Vec::from_iter((0..rng.usize(1..5)).map(|_| speed(rng))));
    scenario.rules = Rules {
        fail_on_unknown: rng.u8(..5) == 0,
        stamped: rng.u8(..5) > 0,
        ..RULES
    };
    scenario.retention = seconds(rng.choice([0, 3600]).unwrap());
    scenario.replicas = rng.bool().then_some(3);
    for policy in &mut scenario.policies {
        policy.priority = rng.u32(..3);
        policy.spill_after = (rng.u8(..4) == 0).then(|| ms(rng.u64(..15_000)));
    }
    for _ in 0..rng.usize(..30) {
        let change = random_change(rng, scenario.replicas.is_some());
        let (at, cluster) = (rng.u64(..25_000), rng.usize(..scenario.speeds.len()));
        scenario.changes.push((at, cluster, change));
    }
    let has_backfills = rng.u8(..5) == 0;
    for _ in 0..rng.usize(1..30) {
        let backfills = has_backfills && rng.u8(..3) == 0;
        let prefers = (backfills && rng.bool()).then(|| ("allocgate-prefer", "selectors".into()));
        let caller = Caller {
            backfills,
            headers: Vec::from_iter(prefers),
            ..random_caller(rng)
        };
        // A second matchmaker makes the same call, with the same key.
        if rng.u8(..8) == 0 {
            let caller = Caller {
                key: Some(scenario.callers.len()),
                then: Vec::new(),
                ..caller
            };
            let at = caller.at + rng.u64(..2000);
            scenario
                .callers
                .extend([caller.clone(), Caller { at, ..caller }]);
        } else {
            scenario.callers.push(caller);
        }
    }
    scenario
}

fn random_change(rng: &mut Rng, has_shared_store: bool) -> Change {
    match rng.u8(..100) {
        0..28 => Add(rng.choice([1, 1, 3, 40]).unwrap()),
        28..36 => Drain(rng.u8(..3) == 0),
        36..42 => Down(rng.u8(..3) == 0),
        42..46 => MaxInFlight(rng.choice([None, Some(0), Some(1), Some(4)]).unwrap()),
        46..60 => Fail(rng.choice(FAULTS).filter(|_| rng.bool())),
        60..62 => Fail(Some(NoConnection)),
        62..70 => FailLookups(
            rng.choice([Hang, Internal, Contention(Code::Unknown)])
                .filter(|_| rng.u8(..3) == 0),
        ),
        70..73 if has_shared_store => PauseStore(rng.choice([1000, 6000]).unwrap()),
        73 if has_shared_store => WipeStore,
        74 if rng.bool() => rng.choice([EndMatches, Repoint(0)]).unwrap(),
        75 => Rename,
        76 => NewEndpoint,
        _ => FailNext(rng.choice(FAULTS).unwrap()),
    }
}

fn random_caller(rng: &mut Rng) -> Caller {
    let later = [Then::Find, Then::Join(1), Then::Join(3), Then::Release];
    Caller {
        at: rng.u64(..15_000),
        deadline: rng.choice([190, 950, 3000, 10_000, 30_000]).unwrap(),
        wait: rng
            .choice([100, 2000, 12_000, 30_000])
            .filter(|_| rng.u8(..3) > 0),
        leaves_after: (rng.u8(..5) == 0).then(|| rng.u64(..3000)),
        retries: rng.bool().then(|| rng.u32(..3)),
        kind: rng.u64(..2),
        party: rng.choice([0, 0, 0, 1, 1, 2, 2, 5]).unwrap(),
        stalls: rng.u8(..10) == 0,
        uses_keys_later: rng.bool(),
        then: Vec::from_iter(
            (0..rng.usize(..4)).map(|_| (rng.u64(..2000), rng.choice(later).unwrap())),
        ),
        ..Caller::default()
    }
}

/// `SIMULATION_SEEDS` sets how many, or a range such as `17..18`.
#[test]
fn random_worlds_never_break_the_invariants() {
    let setting = std::env::var("SIMULATION_SEEDS").unwrap_or("600".into());
    let (first, end) = setting.split_once("..").unwrap_or(("0", &setting));
    let seeds = first.parse().unwrap()..end.parse().unwrap();

    // The worlds must be varied enough to end in each of these ways.
    let verdicts = [
        Verdict::DeadlinePassed,
        Verdict::UnknownOutcome,
        Verdict::EarlierCallInDoubt,
        Verdict::Crowded,
        Verdict::NoTimeToAsk,
        Verdict::Empty,
        Verdict::Contention,
        Verdict::Invalid("simulated".into()),
        Verdict::Failed,
        Verdict::Unreachable,
    ];
    let mut unseen = Vec::from_iter(verdicts.map(Failure::from));
    unseen.extend([
        Failure::NoCluster("the matching policies leave no cluster".into()),
        Failure::CallerGone,
        Failure::Ended,
        Failure::MayBeShared,
        Failure::KeyHoldsNothing,
        Failure::PartyWasCut(String::new()),
        Failure::DoesNotFit(String::new()),
        crate::idempotency::KeyError::StoreDown.into(),
    ]);
    for seed in seeds.clone() {
        let run = random_world(&mut Rng::with_seed(seed)).run(seed);
        unseen.retain(|failure| {
            !run.calls
                .iter()
                .any(|call| call.failed_with(failure.clone()))
        });
    }
    assert!(unseen.is_empty() || seeds.count() < 600, "{unseen:#?}");
}
