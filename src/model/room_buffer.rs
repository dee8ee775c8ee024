//! Agones's `Counter` and `List` autoscaler policies, which keep free places instead of free servers.

use std::collections::BTreeMap;

use allocgate_api::pb::priority::Type;

use super::{Buffer, BufferSize, Counter, FleetStatus, GameServer, List, Template};

#[derive(Clone, Debug, PartialEq)]
pub struct RoomBuffer {
    pub kind: Type,
    pub key: String,
    /// Its limits are on the capacity of the whole fleet.
    pub buffer: Buffer,
}

/// The places of one server or of a fleet, wide enough that no sum overflows.
#[derive(Clone, Copy)]
struct Room {
    free: i128,
    capacity: i128,
}

impl Room {
    fn new(count: i64, capacity: i64) -> Self {
        Self {
            free: (capacity - count).into(),
            capacity: capacity.into(),
        }
    }
}

impl RoomBuffer {
    /// `idle` is in the order of a scale-down. `None` if the policy fails: the template lacks the
    /// key, or more servers are needed and a new one has no room.
    pub fn replicas<'a>(
        &self,
        template: &Template,
        status: &FleetStatus,
        idle: impl Iterator<Item = &'a GameServer>,
    ) -> Option<usize> {
        let new_server = self.room_in(&template.counters, &template.lists)?;
        let total = match self.kind {
            Type::Counter => status.counters.get(&self.key)?,
            Type::List => status.lists.get(&self.key)?,
        };
        let (min, max) = (self.buffer.min as i128, self.buffer.max as i128);
        let used = i128::from(total.allocated_count);
        let wanted = match self.buffer.size {
            BufferSize::Fixed(places) => places as i128,
            BufferSize::Percent(_) if used == 0 && new_server.capacity >= min => return Some(1),
            BufferSize::Percent(free) => rounded_up(used * 100, 100 - free as i128)? - used,
        };
        let mut fleet = Room::new(total.count, total.capacity);
        let grown = |more: i128| usize::try_from(status.replicas as i128 + more).ok();
        if fleet.capacity < min {
            return grown(rounded_up(min - fleet.capacity, new_server.capacity)?);
        }
        if fleet.free < wanted && fleet.capacity <= max {
            let needed = rounded_up(wanted - fleet.free, new_server.free.max(0))?;
            return grown(needed.min((max - fleet.capacity) / new_server.capacity));
        }
        // Spare places are removed first. Only a fleet without any is cut down to its maximum.
        let has_spare = fleet.free > wanted;
        let mut replicas = status.replicas;
        for server in idle {
            let gone = self.room_in(&server.counters, &server.lists);
            let gone = gone.unwrap_or(Room::new(0, 0));
            let goes = match has_spare {
                true => fleet.free - gone.free >= wanted && fleet.capacity - gone.capacity >= min,
                false => fleet.capacity > max,
            };
            if !goes {
                break;
            }
            fleet.free -= gone.free;
            fleet.capacity -= gone.capacity;
            replicas -= 1;
        }
        Some(replicas.max(1))
    }

    fn room_in(
        &self,
        counters: &BTreeMap<String, Counter>,
        lists: &BTreeMap<String, List>,
    ) -> Option<Room> {
        match self.kind {
            Type::Counter => (counters.get(&self.key)).map(|it| Room::new(it.count, it.capacity)),
            Type::List => {
                (lists.get(&self.key)).map(|it| Room::new(it.values.len() as i64, it.capacity))
            }
        }
    }
}

fn rounded_up(dividend: i128, divisor: i128) -> Option<i128> {
    (dividend + divisor - 1).checked_div(divisor)
}
