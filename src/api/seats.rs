//! Whether a join's counter and list actions fit on its server.
//!
//! Agones never refuses an action: it cuts a list at its capacity and clamps a counter. So a join
//! carries a selector that matches its server only while every action can be applied whole.

use std::collections::HashSet;

use super::{ATTEMPT_LABEL, Server, Stamp, clip, pb};

pub(super) const MAX_NAME_BYTES: usize = 100;
/// The largest capacity that an allocation can give a list.
pub(super) const MAX_LIST_CAPACITY: i64 = 1000;

/// What a server must have for one request's actions to be applied whole.
#[derive(Debug, Default)]
pub struct Seats {
    /// The conditions, as a selector to merge into the join's own.
    pub selector: pb::GameServerSelector,
    /// Why the server, as it was last seen, does not meet that selector.
    pub shortfall: Option<String>,
}

/// What is known of one of a server's counters or lists.
#[derive(Clone, Copy)]
enum Usage {
    /// The server has not been seen.
    Unknown,
    /// The server does not have this counter or list.
    Absent,
    Known {
        used: i64,
        capacity: i64,
    },
}

impl Seats {
    /// Refuses the actions that Agones would accept and then leave out.
    pub(super) fn check(request: &pb::AllocationRequest) -> Result<(), String> {
        for (name, counter) in &request.counters {
            if !matches!(
                counter.action.as_deref(),
                None | Some("Increment" | "Decrement")
            ) {
                let name = clip(name, MAX_NAME_BYTES);
                return Err(format!(
                    "counter {name:?}: the action must be Increment or Decrement"
                ));
            }
        }
        for (name, list) in &request.lists {
            if list.capacity > Some(MAX_LIST_CAPACITY) {
                let name = clip(name, MAX_NAME_BYTES);
                return Err(format!(
                    "list {name:?}: the capacity may be {MAX_LIST_CAPACITY} at most"
                ));
            }
        }
        Ok(())
    }

    /// Without `seen`, every added value is taken to be new, and every capacity to stay as it is.
    pub fn needed(request: &pb::AllocationRequest, seen: Option<&pb::AllocationResponse>) -> Self {
        let mut seats = Self::default();
        for (name, action) in &request.counters {
            seats.add_counter(name, action, seen);
        }
        for (name, action) in &request.lists {
            seats.add_list(name, action, seen);
        }
        seats
    }

    /// Why `server`, as Agones answered with it, does not hold all that the request added. A counter
    /// or list that the server does not have is no reason: the game does not keep that count.
    pub fn cut(request: &pb::AllocationRequest, server: &pb::AllocationResponse) -> Option<String> {
        let mut seats = Self::default();
        for (name, action) in &request.counters {
            let added = action.amount_to("Increment");
            let capacity = server
                .counters
                .get(name)
                .and_then(|counter| counter.capacity);
            if let Some(capacity) = capacity.filter(|capacity| added > *capacity) {
                seats.fall_short(
                    "counter",
                    name,
                    &format!("has a capacity of {capacity}, and the call adds {added}"),
                );
            }
        }
        for (name, action) in &request.lists {
            let Some(list) = server.lists.get(name) else {
                continue;
            };
            let mut missing: HashSet<_> = action.add_values.iter().collect();
            for value in list.values.iter().chain(&action.delete_values) {
                missing.remove(value);
            }
            // A server that a lookup found may since have lost a player, and is then not full.
            let capacity = list.capacity.unwrap_or(0);
            let was_full = (list.values.len() + action.delete_values.len()) as i64 >= capacity;
            if was_full && !missing.is_empty() {
                let left_out = missing.len();
                seats.fall_short(
                    "list",
                    name,
                    &format!("has a capacity of {capacity}, which left {left_out} out"),
                );
            }
        }
        seats.shortfall
    }

    /// A selector can only speak of the room under the present capacity, so an action that sets
    /// another capacity can be guarded only once the present one is known.
    pub fn depend_on_capacity(request: &pb::AllocationRequest) -> bool {
        let counters = request.counters.values().map(|action| action.capacity);
        let lists = request.lists.values().map(|action| action.capacity);
        counters.chain(lists).any(|capacity| capacity.is_some())
    }

    /// Makes the selector match only until another call reaches the server. Room that was worked
    /// out from a capacity means nothing once another join has changed that capacity.
    pub fn only_while_unchanged(&mut self, seen: &Server) {
        let label = |stamp: Stamp| (ATTEMPT_LABEL.into(), stamp.into());
        (self.selector.match_labels).extend(seen.latest_stamp().map(label));
    }

    fn add_counter(
        &mut self,
        name: &str,
        action: &pb::CounterAction,
        seen: Option<&pb::AllocationResponse>,
    ) {
        let (added, removed) = (action.amount_to("Increment"), action.amount_to("Decrement"));
        let usage = match seen.and_then(|server| server.counters.get(name)) {
            Some(counter) => Usage::Known {
                used: counter.count.unwrap_or(0),
                capacity: counter.capacity.unwrap_or(0),
            },
            None if seen.is_some() => Usage::Absent,
            None => Usage::Unknown,
        };
        let selector = pb::CounterSelector {
            min_count: removed,
            // Unlike the room, this holds even if another call has just changed the capacity.
            max_count: (action.capacity).map_or(0, |new| new.saturating_sub(added).max(0)),
            min_available: self.room("counter", name, added, action.capacity, usage),
            ..Default::default()
        };
        if let Usage::Known { used, .. } = usage
            && used < removed
        {
            let why = format!("is at {used}, and the join takes {removed} off it");
            self.fall_short("counter", name, &why);
        }
        self.selector.counters.insert(name.into(), selector);
    }

    fn add_list(
        &mut self,
        name: &str,
        action: &pb::ListAction,
        seen: Option<&pb::AllocationResponse>,
    ) {
        let list = seen.and_then(|server| server.lists.get(name));
        let mut new: HashSet<_> = action.add_values.iter().collect();
        let values = list.iter().flat_map(|list| &list.values);
        let listed = Vec::from_iter(values.filter(|value| new.remove(value)));
        let usage = match list {
            Some(list) => Usage::Known {
                used: list.values.len() as i64,
                capacity: list.capacity.unwrap_or(0),
            },
            None if seen.is_some() => Usage::Absent,
            None => Usage::Unknown,
        };
        let selector = pb::ListSelector {
            min_available: self.room("list", name, new.len() as i64, action.capacity, usage),
            // A player needs no seat only while still listed. A selector can name just one of them.
            contains_value: listed.first().map_or_else(String::new, ToString::to_string),
            ..Default::default()
        };
        self.selector.lists.insert(name.into(), selector);
    }

    /// The room that must be free under the present capacity.
    fn room(
        &mut self,
        kind: &str,
        name: &str,
        added: i64,
        new_capacity: Option<i64>,
        usage: Usage,
    ) -> i64 {
        let Usage::Known { used, capacity } = usage else {
            if matches!(usage, Usage::Absent) {
                self.fall_short(kind, name, "is not on this server");
            }
            return added;
        };
        // A negative capacity is left for the cluster to call invalid.
        let limit = new_capacity.filter(|new| *new >= 0).unwrap_or(capacity);
        if used > limit {
            let why = format!("holds {used}, which is more than a capacity of {limit}");
            self.fall_short(kind, name, &why);
        } else if used.saturating_add(added) > limit {
            let why = format!("holds {used} of {limit}, and the join adds {added}");
            self.fall_short(kind, name, &why);
        }
        added.saturating_add(capacity.saturating_sub(limit)).max(0)
    }

    fn fall_short(&mut self, kind: &str, name: &str, why: &str) {
        let name = clip(name, MAX_NAME_BYTES);
        self.shortfall
            .get_or_insert_with(|| format!("{kind} {name:?} {why}"));
    }
}

impl pb::CounterAction {
    /// The amount, if this is `action`. It is zero for another action, and for an amount that the
    /// cluster will call invalid.
    pub fn amount_to(&self, action: &str) -> i64 {
        let amount = self
            .amount
            .filter(|_| self.action.as_deref() == Some(action));
        amount.unwrap_or(0).max(0)
    }
}
