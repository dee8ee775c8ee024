//! What a call that may join a running match takes of a server, and so how many such calls one holds.

use std::collections::BTreeMap;

use allocgate_api::pb;
use serde::{Deserialize, Serialize};

const MAX_ROOMS: usize = 4;
const MAX_ROOM_BYTES: usize = 256;

/// The lists and counters in which the call takes seats.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sharing {
    rooms: Vec<(Room, Take)>,
    /// The call changes none of them, and only asks for free seats that the game will fill.
    only_asks: bool,
}

/// How such calls fit in the room that fills first.
#[derive(Clone, Copy)]
pub struct Fit {
    /// How many of them fill a server.
    pub calls: f64,
    /// The seats that each takes.
    pub seats: f64,
    /// A small counter that a call only asks about is usually a flag, such as "not started".
    pub may_be_a_flag: bool,
}

/// The name of a list or of a counter.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Room(String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Take {
    seats: i64,
    /// The capacity that the call gives a new match, in place of the template's.
    capacity: Option<i64>,
    /// The call joins no match whose count is above this.
    max_count: Option<i64>,
    /// The call joins no match that has fewer free seats than this.
    min_free: i64,
}

impl Room {
    pub fn list(name: &str) -> Self {
        Self(format!("list:{name}"))
    }

    pub fn counter(name: &str) -> Self {
        Self(format!("counter:{name}"))
    }

    /// A counter of free seats, which calls decrement. Its capacity is the count that it starts with.
    pub fn countdown(name: &str) -> Self {
        Self(format!("countdown:{name}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Sharing {
    /// `selectors` are the call's selectors for running matches.
    pub fn of(selectors: &[pb::GameServerSelector], request: &pb::AllocationRequest) -> Self {
        let changed = usable(changed_rooms(selectors, request));
        let only_asks = changed.is_empty();
        let rooms = match only_asks {
            true => usable(asked_rooms(selectors)),
            false => changed,
        };
        Self { rooms, only_asks }
    }

    pub fn takes_seats(&self) -> bool {
        !self.rooms.is_empty()
    }

    /// It is `None` if neither the call nor the `reported` capacities tell the size of any room.
    pub fn fit(&self, reported: &BTreeMap<Room, f64>) -> Option<Fit> {
        let fits = self.rooms.iter().filter_map(|(room, take)| {
            let calls = take.calls(reported.get(room).copied())?;
            Some(Fit {
                calls,
                seats: take.seats as f64,
                may_be_a_flag: self.only_asks && calls == 1.0,
            })
        });
        let by_calls = |one: &Fit, other: &Fit| one.calls.total_cmp(&other.calls);
        match self.only_asks {
            true => fits.max_by(by_calls),
            false => fits.min_by(by_calls),
        }
    }
}

impl Take {
    fn of(seats: i64) -> Self {
        Self {
            seats,
            ..Self::default()
        }
    }

    /// A party is never split, so the seats that are too few for another stay empty.
    fn calls(&self, reported_capacity: Option<f64>) -> Option<f64> {
        let seats = self.seats as f64;
        let capacity = self.capacity.map(|it| it as f64).or(reported_capacity);
        let never_taken = (self.min_free as f64 - seats).max(0.0);
        let by_capacity = capacity.map(|capacity| capacity - never_taken);
        let by_count = self.max_count.map(|count| count as f64 + seats);
        let most = by_capacity.into_iter().chain(by_count).reduce(f64::min)?;
        Some((most.round() / seats).floor().max(1.0))
    }
}

fn changed_rooms(
    selectors: &[pb::GameServerSelector],
    request: &pb::AllocationRequest,
) -> BTreeMap<Room, Take> {
    let mut rooms = BTreeMap::new();
    let is_tested = |name: &String| {
        (selectors.iter()).any(|it| it.lists.contains_key(name) || it.counters.contains_key(name))
    };
    // A list may hold tags, such as the teams, which repeat and take no room. If the selectors test
    // some of what the call changes, the other lists are taken to be of that kind.
    let tests_any = request
        .lists
        .keys()
        .chain(request.counters.keys())
        .any(is_tested);
    // The call keeps joining a match for as long as its most lenient selector allows.
    for (name, action) in request
        .lists
        .iter()
        .filter(|it| !tests_any || is_tested(it.0))
    {
        let tests = selectors.iter().map(|it| it.lists.get(name));
        // A selector that names a value is for a player's own match, and seats no newcomer.
        let tests = tests.filter(|test| test.is_none_or(|it| it.contains_value.is_empty()));
        let added = Take {
            capacity: action.capacity,
            min_free: least(tests.map(|test| Some(test?.min_available))),
            ..Take::of(action.add_values.len() as i64)
        };
        rooms.insert(Room::list(name), added);
    }
    for (name, action) in &request.counters {
        let tests = || selectors.iter().map(|it| it.counters.get(name));
        // Zero is no maximum.
        let maxima = tests().map(|test| Some(test?.max_count).filter(|count| *count > 0));
        let raised = Take {
            seats: action.amount_to("Increment"),
            capacity: action.capacity,
            max_count: maxima.reduce(|one, other| Some(one?.max(other?))).flatten(),
            min_free: least(tests().map(|test| Some(test?.min_available))),
        };
        let lowered = Take {
            min_free: least(tests().map(|test| Some(test?.min_count))),
            ..Take::of(action.amount_to("Decrement"))
        };
        rooms.insert(Room::counter(name), raised);
        rooms.insert(Room::countdown(name), lowered);
    }
    rooms
}

/// The lowest of the selectors' minimums. A selector that sets none accepts zero.
fn least(minimums: impl Iterator<Item = Option<i64>>) -> i64 {
    minimums.min().flatten().unwrap_or(0)
}

fn asked_rooms(selectors: &[pb::GameServerSelector]) -> BTreeMap<Room, Take> {
    let asked = selectors.iter().flat_map(|selector| {
        let (lists, counters) = (selector.lists.iter(), selector.counters.iter());
        (lists.map(|(name, it)| (Room::list(name), it.min_available)))
            .chain(counters.map(|(name, it)| (Room::counter(name), it.min_available)))
    });
    let asked = asked.filter(|(_, seats)| *seats > 0);
    BTreeMap::from_iter(asked.map(|(room, seats)| (room, Take::of(seats))))
}

fn usable(rooms: BTreeMap<Room, Take>) -> Vec<(Room, Take)> {
    let rooms = rooms.into_iter();
    let usable = rooms.filter(|(room, take)| take.seats > 0 && room.0.len() <= MAX_ROOM_BYTES);
    usable.take(MAX_ROOMS).collect()
}
