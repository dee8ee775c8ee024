//! What a call that may join a running match takes of a server, and so how many such calls one holds.

use std::collections::BTreeMap;

use allocgate_api::pb;
use serde::{Deserialize, Serialize};

const MAX_ROOMS: usize = 4;
const MAX_ROOM_BYTES: usize = 256;

/// The lists and counters in which the call takes seats.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sharing(Vec<(Room, Take)>);

/// The name of a list or of a counter.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Room(String);

/// What a call asks of one room. As in Agones's selectors, zero stands for what it does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Take {
    added: i64,
    /// The capacity that the call gives a new match, in place of the template's.
    capacity: i64,
    min_available: i64,
    max_count: i64,
}

impl Room {
    pub fn list(name: &str) -> Self {
        Self(format!("list:{name}"))
    }

    pub fn counter(name: &str) -> Self {
        Self(format!("counter:{name}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Sharing {
    /// `selector` is the call's selector for running matches.
    pub fn of(selector: &pb::GameServerSelector, request: &pb::AllocationRequest) -> Self {
        let mut rooms = BTreeMap::<Room, Take>::new();
        for (name, action) in &request.lists {
            let take = rooms.entry(Room::list(name)).or_default();
            take.added = action.add_values.len() as i64;
            take.capacity = action.capacity.unwrap_or(0);
        }
        for (name, action) in &request.counters {
            let take = rooms.entry(Room::counter(name)).or_default();
            take.added = action.amount_to("Increment");
            take.capacity = action.capacity.unwrap_or(0);
        }
        for (name, asked) in &selector.lists {
            rooms.entry(Room::list(name)).or_default().min_available = asked.min_available;
        }
        for (name, asked) in &selector.counters {
            let take = rooms.entry(Room::counter(name)).or_default();
            (take.min_available, take.max_count) = (asked.min_available, asked.max_count);
        }
        rooms.retain(|room, take| take.seats().is_some() && room.0.len() <= MAX_ROOM_BYTES);
        Self(rooms.into_iter().take(MAX_ROOMS).collect())
    }

    pub fn takes_seats(&self) -> bool {
        !self.0.is_empty()
    }

    /// How many of the calls fill a server, going by the room that fills first. It is `None` if
    /// neither the call nor the `reported` capacities tell the size of any.
    pub fn calls_per_server(&self, reported: &BTreeMap<Room, f64>) -> Option<f64> {
        let rooms = self.0.iter();
        let calls = rooms.filter_map(|(room, take)| take.calls(reported.get(room).copied()));
        calls.reduce(f64::min)
    }
}

impl Take {
    /// If the call adds nothing, the game is taken to fill the free seats that it asks for.
    fn seats(&self) -> Option<f64> {
        given(self.added).or(given(self.min_available))
    }

    /// A party is never split, so the seats that are too few for another stay empty.
    fn calls(&self, reported_capacity: Option<f64>) -> Option<f64> {
        let capacity = given(self.capacity).or(reported_capacity);
        let needs_free = self.added.max(self.min_available) as f64;
        let by_capacity = capacity.map(|capacity| capacity.round() - needs_free);
        let limits = by_capacity.into_iter().chain(given(self.max_count));
        let fullest_to_join = limits.reduce(f64::min)?;
        Some((fullest_to_join / self.seats()?).floor().max(0.0) + 1.0)
    }
}

fn given(number: i64) -> Option<f64> {
    (number > 0).then_some(number as f64)
}
