//! The verdicts on clusters and fleets.

use super::*;

const MISSES: Attempts = Attempts {
    total: 10,
    empty: 9,
    contended: 0,
    seconds_ago: 5,
};

fn healths(diagnosis: &Diagnosis) -> Vec<Health> {
    Vec::from_iter(diagnosis.clusters.iter().map(|it| it.health))
}

#[test]
fn a_rush_shows_who_is_at_the_limit_and_who_is_starting() {
    let mut world = World::of(&["eu-1", "eu-2", "us-1"]);
    world.clusters[2].attempts = MISSES;
    world.traffic.waiting = 215;
    world.fleets = vec![
        fleet("eu-1", [100, 0, 0], 100),
        fleet("eu-2", [100, 0, 0], 100),
        fleet("us-1", [0, 0, 230], 500),
    ];
    world.fleets[2].waiting = 215;
    let diagnosis = world.diagnose();
    assert_eq!(
        lines(&diagnosis.summary.clusters),
        [
            "warn | eu-1 and eu-2 are full | arena is at its limit of 100, with 0 Ready",
            "warn | us-1 is starting servers | arena has 0 Ready, and is starting 230 more servers",
        ]
    );
    assert_eq!(
        line(&diagnosis.fleets_note.unwrap()),
        "warn | 215 calls are waiting. | At its limit: arena in eu-1 and arena in eu-2. Starting servers: arena in us-1."
    );
}

#[test]
fn each_state_of_a_fleet_has_its_condition_and_gives_its_cluster_a_health() {
    use {Condition as C, FleetState::*, Health as H, Tone::*};
    for (servers, max, state, [waiting, unmet], expected) in [
        ([5, 46, 0], 99, Scaling, [0, 0], (C::Following, Good, H::Up)),
        ([0, 0, 0], 99, Scaling, [0, 0], (C::AtZero, Good, H::Up)),
        ([0, 0, 0], 0, NotReporting, [0, 0], (C::AtZero, Good, H::Up)),
        ([0, 0, 0], 0, AtMax, [3, 3], (C::AtLimit, Bad, H::Full)),
        (
            [0, 0, 0],
            99,
            Scaling,
            [3, 0],
            (C::Starting, Warn, H::Starting),
        ),
        ([5, 4, 0], 9, AtMax, [0, 0], (C::AtMaximum, Good, H::Up)),
        ([5, 4, 0], 9, AtMax, [0, 7], (C::AtMaximum, Good, H::Up)),
        ([0, 9, 0], 9, AtMax, [9, 0], (C::AtLimit, Warn, H::AtLimit)),
        ([5, 4, 0], 9, AtMax, [1, 7], (C::AtLimit, Bad, H::AtLimit)),
        (
            [5, 0, 4],
            9,
            AtMax,
            [2, 0],
            (C::Starting, Warn, H::Starting),
        ),
        ([9, 0, 0], 9, AtMax, [2, 2], (C::AtLimit, Bad, H::Full)),
        (
            [0, 0, 9],
            99,
            NotDelivering,
            [0, 0],
            (C::Stuck, Warn, H::Stuck),
        ),
        (
            [0, 0, 9],
            99,
            NotDelivering,
            [2, 2],
            (C::Stuck, Bad, H::Stuck),
        ),
        ([9, 0, 0], 9, NotReporting, [0, 0], (C::Silent, Warn, H::Up)),
    ] {
        let mut world = World::of(&["eu"]);
        let mut arena = fleet("eu", servers, max);
        (arena.state, arena.waiting, arena.unmet) = (state, waiting, unmet);
        world.fleets.push(arena);
        let Diagnosis {
            fleets, clusters, ..
        } = world.diagnose();
        let seen = (fleets[0].condition, fleets[0].level, clusters[0].health);
        assert_eq!(seen, expected, "{:?}", world.fleets);
    }
}

#[test]
fn servers_that_are_ending_are_not_taken_for_ones_that_start() {
    let mut world = World::of(&["eu"]);
    world.fleets.push(fleet("eu", [163, 0, 37], 500));
    world.fleets[0].target = 163;
    assert_eq!(world.diagnose().fleets[0].condition, Condition::Following);
}

#[test]
fn misses_count_only_while_no_newer_report_or_wrong_selector_explains_them() {
    let mut world = World::of(&["eu"]);
    world.clusters[0].attempts = MISSES;
    let said = line(&world.diagnose().summary.clusters.main);
    assert!(
        said.starts_with("warn | eu had no matching server") && said.contains("may be full or")
    );

    world.fleets.push(fleet("eu", [0, 46, 0], 100));
    assert_eq!(healths(&world.diagnose()), [Health::Up]);
    world.fleets[0].age_seconds = 25;
    assert_eq!(healths(&world.diagnose()), [Health::NoMatch]);

    world.mismatches.push(mismatch());
    let diagnosis = world.diagnose();
    assert_eq!(healths(&diagnosis), [Health::Up]);
    let said = line(&diagnosis.summary.calls.main);
    assert!(said.starts_with("warn | A selector matches no fleet") && said.contains("=arnea"));

    // Two mistyped calls do not explain a hundred refusals.
    world.traffic.last_minute = counts([0, 0, 100, 0, 0]);
    assert_eq!(healths(&world.diagnose()), [Health::NoMatch]);
}

#[test]
fn a_full_fleet_is_red_while_calls_are_refused_although_none_waits() {
    let mut world = World::of(&["eu"]);
    world.fleets.push(fleet("eu", [9, 0, 0], 9));
    world.fleets[0].unmet = 20;
    assert_eq!(world.diagnose().summary.clusters.main.level, Tone::Warn);
    world.traffic.latest = counts([0, 0, 30, 0, 0]);
    assert_eq!(world.diagnose().summary.clusters.main.level, Tone::Bad);
    world.fleets[0].ready = 9;
    assert_eq!(world.diagnose().summary.clusters.main.level, Tone::Good);
    world.fleets[0].age_seconds = 20;
    assert_eq!(world.diagnose().summary.clusters.main.level, Tone::Bad);
}

#[test]
fn without_redis_a_silent_fleet_may_be_reporting_elsewhere() {
    let mut world = World::of(&["eu"]);
    world.fleets.push(fleet("eu", [0, 3, 0], 9));
    world.fleets[0].state = FleetState::NotReporting;
    world.key_store.failure = Some("refused".into());
    let diagnosis = world.diagnose();
    assert_eq!(diagnosis.fleets[0].condition, Condition::Unknown);
    assert_eq!(diagnosis.summary.clusters.main.level, Tone::Good);
}

#[test]
fn the_sentence_gives_the_total_and_asks_no_room_of_an_unreachable_fleet() {
    let mut world = World::of(&["eu", "us"]);
    for (cluster, waiting) in [("eu", 50), ("us", 49)] {
        let mut arena = fleet(cluster, [9, 0, 0], 9);
        (arena.waiting, arena.unmet) = (waiting, waiting);
        world.fleets.push(arena);
    }
    world.clusters[1].routes[0].link = Link::Down("refused".into());
    assert_eq!(
        line(&world.diagnose().fleets_note.unwrap()),
        "bad | 99 calls are waiting. No fleet has room for all the calls. | At its limit: arena in eu. Unreachable: arena in us."
    );
}

#[test]
fn a_cluster_that_is_switched_off_is_an_outage_only_while_a_policy_wants_it() {
    let mut world = World::of(&["eu", "old"]);
    world.fleets.push(fleet("old", [0, 0, 0], 9));
    world.fleets[0].state = FleetState::NotReporting;
    let mut off = route("default");
    (off.is_drained, off.link) = (true, Link::Down("refused".into()));
    world.clusters[1].routes = vec![off.clone()];
    let diagnosis = world.diagnose();
    assert_eq!(
        lines(&diagnosis.summary.clusters),
        ["good | 1 of 2 clusters up | 1 drained"]
    );
    assert!(diagnosis.fleets_note.is_none());

    (off.is_drained, off.namespace) = (false, Some("ranked".into()));
    world.clusters[1].routes.push(off);
    assert_eq!(
        lines(&world.diagnose().summary.clusters),
        [
            "bad | old is down | refused",
            "bad | No cluster left in namespace ranked | of its policies, 1 down"
        ]
    );
}
