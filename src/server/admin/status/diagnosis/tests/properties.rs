//! What holds for the diagnosis of any facts, even of those that disagree with each other.

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 3000;

fn rarely(rng: &mut Rng) -> bool {
    rng.u8(..6) == 0
}

fn few(rng: &mut Rng) -> u32 {
    [0, 0, 1, 9][rng.usize(..4)]
}

fn random_route(rng: &mut Rng) -> RouteFacts {
    let mut route = route(["default", "ranked"][rng.usize(..2)]);
    route.is_drained = rarely(rng);
    if rarely(rng) {
        route.target_namespace = "other".into();
    }
    route.link = match rng.u8(..12) {
        0 => Link::Down("refused".into()),
        1 => Link::Unusable("no secret".into()),
        2 => Link::Connecting,
        _ => Link::Up,
    };
    route
}

fn random_fleet(rng: &mut Rng, cluster: &str) -> FleetCapacity {
    let servers = [few(rng), few(rng), few(rng)];
    let mut fleet = fleet(cluster, servers, servers.iter().sum::<u32>() + few(rng));
    if rarely(rng) {
        fleet.state = [FleetState::NotDelivering, FleetState::NotReporting][rng.usize(..2)];
    }
    if rarely(rng) {
        (fleet.waiting, fleet.unmet) = (few(rng), few(rng));
    }
    fleet.age_seconds = few(rng).into();
    fleet
}

fn random_world(rng: &mut Rng) -> World {
    let mut world = World::of(&["a", "b", "c", "d"][..rng.usize(..=4)]);
    for cluster in &mut world.clusters {
        cluster.routes = Vec::from_iter((0..rng.u8(1..3)).map(|_| random_route(rng)));
        cluster.fresh_error = rarely(rng).then(|| "reset".into());
        (cluster.attempts.total, cluster.attempts.seconds_ago) = (9, 5);
        cluster.attempts.empty = few(rng).into();
        (world.fleets).extend((0..rng.u8(..3)).map(|_| random_fleet(rng, &cluster.name)));
    }
    world.traffic.last_minute = counts([9, 0, rarely(rng).into(), 0, 0]);
    world.traffic.latest = world.traffic.last_minute.clone();
    world.traffic.waiting = rarely(rng).into();
    world.mismatches.extend(rarely(rng).then(mismatch));
    world.key_store.failure = rarely(rng).then(|| "refused".into());
    world.keys_fail_open = rng.bool();
    world
        .held_edits
        .extend(rarely(rng).then(|| "a.yaml".into()));
    let [own, mut other] = ["a", "b"].map(|name| {
        let mut digest = || ["v1", "v2", "v3"][rng.usize(..3)];
        let (digest, before) = (digest(), digest());
        report(
            name,
            digest,
            rng.u64(..3),
            (before != digest).then_some(before),
        )
    });
    other.refused.extend(rarely(rng).then(|| "policy".into()));
    world.replicas = seen_by(&own, [(&other, few(rng).into())]).items;
    world
}

fn for_each_world(check: impl Fn(u64, &World, Diagnosis)) {
    for seed in 0..SEEDS {
        let world = random_world(&mut Rng::with_seed(seed));
        check(seed, &world, world.diagnose());
    }
}

#[test]
fn no_headline_is_calmer_than_anything_that_it_covers() {
    for_each_world(|seed, world, it| {
        let covers = |headline: Tone, levels: Vec<Tone>| {
            let worst = levels.into_iter().filter(|level| level.is_trouble()).min();
            assert!(worst.is_none_or(|worst| headline <= worst), "seed {seed}");
        };
        let fleets = Vec::from_iter(it.fleets.iter().map(|it| it.level));
        let note = it.fleets_note.map_or(Tone::Good, |note| note.level);
        covers(note, fleets.clone());

        let clusters = it.summary.clusters.main.level;
        covers(clusters, fleets);
        covers(clusters, it.clusters.iter().map(|it| it.level).collect());
        covers(clusters, it.stranded.iter().map(|_| Tone::Bad).collect());

        let calls = it.summary.calls.main.level;
        covers(calls, it.key_store.iter().map(|it| it.level).collect());
        let waits = world.fleets.iter().any(|fleet| fleet.waiting > 0);
        assert!(
            calls.is_trouble() || !waits && world.mismatches.is_empty(),
            "seed {seed}"
        );

        let configuration = it.summary.configuration.main.level;
        covers(
            configuration,
            it.replicas.iter().map(|it| it.level).collect(),
        );
        covers(
            configuration,
            world.held_edits.iter().map(|_| Tone::Warn).collect(),
        );
    });
}

#[test]
fn a_cluster_and_its_fleets_tell_one_story() {
    for_each_world(|seed, world, it| {
        for (cluster, verdict) in world.clusters.iter().zip(&it.clusters) {
            let fleets = world.fleets.iter().zip(&it.fleets);
            let fleets = Vec::from_iter(fleets.filter(|(fleet, _)| fleet.cluster == cluster.name));
            let has = |condition| fleets.iter().any(|(_, it)| it.condition == condition);
            let in_use = fleets
                .iter()
                .filter(|(_, it)| it.condition != Condition::Drained);
            let holds = match verdict.health {
                Health::Full => {
                    let is_dry = fleets.iter().all(|(fleet, _)| fleet.ready == 0);
                    is_dry && has(Condition::AtLimit) && !has(Condition::Starting)
                }
                Health::Up => (in_use.clone())
                    .all(|(_, it)| !it.level.is_trouble() || it.condition == Condition::Silent),
                Health::Down | Health::Unusable => {
                    in_use.clone().all(|(_, it)| it.level != Tone::Good)
                }
                Health::Drained => in_use.count() == 0 && verdict.level == Tone::Idle,
                _ => true,
            };
            assert!(holds, "seed {seed}: {verdict:?} with {fleets:?}");
        }
    });
}

#[test]
fn replicas_that_differ_never_all_blame_each_other() {
    for_each_world(|seed, world, it| {
        let differ = world.replicas.iter().any(|replica| {
            replica.is_running() && replica.differs_in.as_ref().is_some_and(|it| !it.is_empty())
        });
        let behind = it.replicas.iter().filter(|it| !it.behind_in.is_empty());
        assert!(behind.count() <= usize::from(differ), "seed {seed}");
        let is_shown = it.replicas.iter().any(|it| it.level.is_trouble());
        assert!(is_shown || !differ, "seed {seed}");
    });
}
