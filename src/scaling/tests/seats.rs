//! Calls that may share a server.

use serde_json::{Value, json};

use super::*;

/// The kind of a call with these actions, whose selectors for running matches have these conditions.
fn backfill_kind(mut request: Value, conditions: &[Value]) -> Kind {
    let mut selectors = conditions.to_vec();
    (selectors.iter_mut()).for_each(|it| it["gameServerState"] = "ALLOCATED".into());
    selectors.push(json!({}));
    request["gameServerSelectors"] = selectors.into();
    let read = allocgate_api::json::read_request(request.to_string().as_bytes()).unwrap();
    let request = allocgate_api::Request::parse(read.message.into()).unwrap();
    let policies = [policy("a", 1, 1)];
    let (selectors, decoded) = (request.decoded_selectors(), || request.decoded());
    Kind::of(
        &&policies[..],
        &policies,
        selectors,
        decoded,
        Duration::ZERO,
    )
    .unwrap()
}

fn adding(party: usize) -> Value {
    json!({"lists": {"players": {"addValues": vec![""; party]}}})
}

fn lobby_kind(party: usize) -> Kind {
    backfill_kind(adding(party), &[json!({})])
}

/// A review of servers whose list `players` and counter `seats` have these capacities.
fn lobbies(status: Status, players: u32, seats: u32) -> Report {
    let total = |each| json!({"capacity": each * status.replicas, "allocatedCapacity": each * status.allocated_replicas});
    let mut status = json!(status);
    (status["lists"], status["counters"]) = (
        json!({"players": total(players)}),
        json!({"seats": total(seats)}),
    );
    status["counters"]["seats"]["count"] = 3.into();
    let request = json!({"uid": "1", "name": "arena", "namespace": "games", "status": status});
    let body = json!({"request": request}).to_string();
    review::read("a", ROOMY, body.as_bytes()).unwrap().1
}

#[test]
fn shared_fleets_are_sized_by_their_seats() {
    let mut told = rig(&[]);
    told.wait(&lobby_kind(1), 60);
    assert_eq!(told.review("a", "max=99&seats=50", EMPTY), 2);

    // Without `seats`, one server is started, whose capacity the next review shows.
    // Parties of 4 fill five servers exactly, so the calls that are still to come need a sixth.
    for (party, expected) in [(1, 2), (3, 4), (4, 6)] {
        let mut rig = rig(&[]);
        rig.wait(&lobby_kind(party), 60);
        assert_eq!(rig.review("a", ROOMY, EMPTY), 1);
        rig.now += 1.0;
        assert_eq!(rig.answer(lobbies(status(0, 0, 1), 50, 0)), expected);
    }
}

#[test]
fn where_nothing_tells_the_seats_they_are_measured() {
    let kind = kind(&[policy("a", 1, 1)], &[running(arena()), arena()]);
    for rooms in [1, 4, 50] {
        let mut rig = rig(&[("a", ROOMY)]);
        for calls in (10..=3000).step_by(10) {
            rig.now += 1.0;
            (0..10).for_each(|_| rig.call(&kind, None, served_by("a")));
            rig.review("a", ROOMY, status(calls / rooms, 1, 0));
        }
        rig.wait(&kind, 1000);
        let ratio = rig.loads()[0].waiting * f64::from(rooms) / 1000.0;
        assert!((0.65..1.2).contains(&ratio), "{rooms}: {ratio}");
    }
}

#[test]
fn lobbies_that_start_before_they_are_full_are_sized_by_how_full_they_get() {
    for (players, sync) in [(4_u32, 2_u32), (25, 2), (50, 2), (4, 30)] {
        let mut rigs = [rig(&[]), rig(&[])];
        for second in (sync..=40 * players).step_by(sync as usize) {
            rigs[0].now += f64::from(sync);
            (0..sync).for_each(|_| rigs[0].call(&lobby_kind(1), None, served_by("a")));
            rigs[0].call(&lobby_kind(1), Some(second.into()), End::Unserved);
            rigs[0].answer(lobbies(status(second.div_ceil(players), 1, 0), 50, 0));
        }
        // A new replica need not learn it again.
        exchange(&mut rigs);
        for rig in &mut rigs {
            rig.wait(&lobby_kind(1), 1000);
            let ratio = rig.loads()[0].waiting * f64::from(players) / 1000.0;
            assert!((0.85..1.15).contains(&ratio), "{players} {sync}: {ratio}");
        }
    }
}

#[test]
fn lone_players_in_a_quiet_spell_do_not_make_a_crowd_need_a_server_each() {
    let mut rig = rig(&[]);
    for allocated in 0..100 {
        rig.now += 30.0;
        rig.call(&lobby_kind(1), None, served_by("a"));
        rig.answer(lobbies(status(allocated, 1, 0), 50, 0));
    }
    rig.wait(&lobby_kind(1), 60);
    assert!(rig.loads()[0].waiting < 4.0);
}

#[test]
fn a_crowd_that_agones_spreads_over_many_lobbies_says_little_of_their_seats() {
    let mut rig = rig(&[]);
    for allocated in [0, 10] {
        rig.now += 2.0;
        (0..allocated).for_each(|_| rig.call(&lobby_kind(1), None, served_by("a")));
        rig.answer(lobbies(status(allocated, 10 - allocated, 0), 50, 0));
    }
    rig.wait(&lobby_kind(1), 50);
    assert!(rig.loads()[0].waiting < 2.5);
}

#[test]
fn a_join_among_plain_calls_does_not_multiply_them() {
    for query in [ROOMY, "max=1000&seats=50"] {
        let mut rig = rig(&[("a", query)]);
        (0..5).for_each(|_| rig.call(&one_cluster(), None, End::Unserved));
        rig.count();
        rig.call(&lobby_kind(1), None, End::Unserved);
        assert!((5..=7).contains(&rig.review("a", query, EMPTY)), "{query}");
    }
}

#[test]
fn a_server_holds_as_many_whole_parties_as_the_first_limit_allows() {
    let counting = |action| json!({"counters": {"seats": {"action": action, "amount": 1}}});
    let (mut both, mut sets_capacity, mut tagged) = (adding(1), adding(1), adding(25));
    both["counters"] = counting("Increment")["counters"].take();
    sets_capacity["lists"]["players"]["capacity"] = 6.into();
    tagged["lists"]["teams"] = json!({"addValues": ["red"], "capacity": 2});
    let counter = |conditions: Value| json!({"counters": {"seats": conditions}});
    let (any, nearly_empty) = (json!({}), counter(json!({"maxCount": 1})));
    let has_room = json!({"lists": {"players": {"minAvailable": 25}}});
    let list = |conditions: Value| json!({"lists": {"players": conditions}});
    let (has_few, is_own) = (
        list(json!({"minAvailable": 97})),
        list(json!({"containsValue": "me"})),
    );
    let mut has_room_and_flag = counter(json!({"minAvailable": 4}));
    has_room_and_flag["lists"] = has_room["lists"].clone();
    // The list holds 100. The counter holds 4, and starts at 3.
    for (request, conditions, per_server) in [
        (both.clone(), vec![&any], 4),
        (both, vec![&has_room], 4),
        (sets_capacity, vec![&any], 6),
        (adding(60), vec![&any], 1),
        (adding(40), vec![&any], 2),
        (tagged, vec![&has_room], 4),
        (adding(25), vec![&has_room_and_flag], 4),
        (json!({}), vec![&has_room_and_flag], 4),
        (counting("Increment"), vec![&nearly_empty], 2),
        (counting("Increment"), vec![&nearly_empty, &any], 4),
        (counting("Increment"), vec![&any, &nearly_empty], 4),
        (counting("Decrement"), vec![&any], 3),
        (adding(1), vec![&has_few], 4),
        (adding(2), vec![&has_few], 2),
        (adding(1), vec![&is_own, &has_few], 4),
        (adding(25), vec![&has_few, &any], 4),
        (adding(25), vec![&has_few, &has_room], 4),
        (
            counting("Increment"),
            vec![&counter(json!({"minAvailable": 3}))],
            2,
        ),
        (
            counting("Decrement"),
            vec![&counter(json!({"minCount": 2}))],
            2,
        ),
    ] {
        let (mut rig, conditions) = (rig(&[]), Vec::from_iter(conditions.into_iter().cloned()));
        rig.wait(&backfill_kind(request.clone(), &conditions), 24);
        rig.answer(lobbies(status(0, 1, 0), 100, 4));
        assert_eq!(rig.waiting(), [24 / per_server], "{request} {conditions:?}");
    }
}

/// Fills 40 lobbies with so many players each, while the reviews show these capacities in turn.
fn after_lobbies_of(players: u32, capacities: &[u32]) -> Rig {
    let mut rig = rig(&[]);
    for (allocations, capacity) in (0..40).zip(capacities.iter().cycle()) {
        rig.now += 10.0;
        rig.call(&lobby_kind(1), Some(allocations), End::Unserved);
        (0..players).for_each(|_| rig.call(&lobby_kind(1), None, served_by("a")));
        let status = Status {
            allocations,
            ..status(2, 1, 0)
        };
        rig.answer(lobbies(status, *capacity, 0));
    }
    rig.now += 60.0;
    rig
}

fn servers_for_a_hundred_players(mut rig: Rig, next: Report) -> f64 {
    rig.answer(next);
    rig.wait(&lobby_kind(1), 100);
    rig.loads()[0].waiting
}

#[test]
fn how_full_lobbies_got_is_forgotten_when_the_fleet_gets_another_capacity() {
    let idle = Status {
        allocations: 39,
        ..status(0, 1, 0)
    };
    for (players, capacities, next, expected) in [
        (2, &[2][..], 50, 2.0),
        (50, &[50], 2, 50.0),
        (4, &[50], 50, 25.0),
        // The game sets its own capacity as it starts.
        (4, &[1000, 4, 502], 502, 25.0),
    ] {
        let rig = after_lobbies_of(players, capacities);
        let servers = servers_for_a_hundred_players(rig, lobbies(idle, next, 0));
        assert!(
            (servers / expected - 1.0).abs() < 0.15,
            "{capacities:?} {next}: {servers}"
        );
    }
}

#[test]
fn an_empty_fleet_is_taken_to_be_like_its_last_servers_unless_it_was_created_again() {
    for (allocations, expected) in [(39, 50.0), (0, 1.0)] {
        let empty = lobbies(
            Status {
                allocations,
                ..EMPTY
            },
            0,
            0,
        );
        let servers = servers_for_a_hundred_players(after_lobbies_of(2, &[2]), empty);
        assert!((servers - expected).abs() < 1.0, "{allocations}: {servers}");
    }
}

#[test]
fn a_party_needs_its_seats_whoever_was_served_before() {
    for (before, party, expected) in [(1, 10, 12.0), (10, 1, 1.2)] {
        let mut rig = rig(&[]);
        for allocated in 0..40 {
            rig.now += 10.0;
            (0..20 / before).for_each(|_| rig.call(&lobby_kind(before), None, served_by("a")));
            rig.answer(lobbies(status(allocated, 1, 0), 20, 0));
        }
        rig.wait(&lobby_kind(party), 24);
        let ratio = rig.loads()[0].waiting / expected;
        assert!((0.99..1.1).contains(&ratio), "{party}: {ratio}");
    }
}

#[test]
fn seats_that_were_filled_again_and_again_do_not_make_a_server_hold_more() {
    let only_asking = |room: Value| backfill_kind(json!({}), &[room]);
    let asks_for_a_seat = only_asking(json!({"lists": {"players": {"minAvailable": 1}}}));
    let asks_for_a_flag = only_asking(json!({"counters": {"seats": {"minAvailable": 1}}}));
    for (kind, expected) in [
        (lobby_kind(1), 8.9..9.1),
        (asks_for_a_seat, 8.9..9.1),
        (asks_for_a_flag, 0.0..1.0),
    ] {
        let mut rig = rig(&[]);
        for _ in 0..300 {
            rig.now += 2.0;
            (0..14).for_each(|_| rig.call(&kind, None, served_by("a")));
            rig.answer(lobbies(status(4, 1, 0), 10, 1));
        }
        rig.wait(&kind, 90);
        let servers = rig.loads()[0].waiting;
        assert!(expected.contains(&servers), "{kind:?}: {servers}");
    }
}

#[test]
fn a_full_fleet_passes_on_only_the_calls_that_its_refilled_seats_cannot_take() {
    let policies = [policy("a", 1, 1), policy("b", 2, 1)];
    let kind = kind(&policies, &[running(arena()), arena()]);
    // Ten calls come each second, which fill seven servers in a horizon.
    let overflow = |refilled: usize| {
        let mut rig = rig(&[]);
        for _ in 0..200 {
            rig.now += 1.0;
            for call in 0..10 {
                let cluster = if call < refilled { "a" } else { "b" };
                rig.call(&kind, None, served_by(cluster));
            }
            rig.review("a", "max=4&startup=6s&seats=10", status(4, 0, 0));
            rig.review("b", "max=99&startup=6s&seats=10", status(9, 9, 0));
        }
        rig.loads()[1].overflow
    };
    let (all, half, none) = (overflow(10), overflow(5), overflow(0));
    assert!(
        all < 4.0 && half >= 3.5 && none >= 7.0,
        "{all} {half} {none}"
    );
}
