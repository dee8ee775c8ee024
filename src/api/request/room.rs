//! Narrows a backfill's selectors to the running matches on which its actions fit whole.
//!
//! Agones cuts a list at its capacity and clamps a counter, and still calls that a success. Players
//! who were added to a running match cannot be taken back, so the selector has to prevent it.

use std::collections::{BTreeSet, HashMap};

use prost::Message;

use crate::{pb, stamp, wire};

const COUNTERS: u32 = 4;
const LISTS: u32 = 5;

/// How much the conditions may add to a request. Each selector repeats them, so without a limit
/// the request would grow by the product of its selectors and its actions.
const MAX_ADDED_BYTES: usize = 128 << 10;
/// The most that one condition takes, besides its name and value.
const CONDITION_BYTES: usize = 32;
/// A value that the attempt label never has.
const NO_SERVER: &[u8] = b"no-room";

/// The room that a request's actions take. An action that sets a capacity is left out, because a
/// selector can only speak of the room under the present one.
#[derive(Debug, Default)]
pub(super) struct Room {
    /// The least that each counter must have. Only the minimums are set.
    counters: Vec<(String, pb::CounterSelector)>,
    /// The values that each list gains. Agones cuts a list before it deletes from it, so deleted
    /// values make no room.
    lists: Vec<(String, BTreeSet<String>)>,
}

impl Room {
    /// `None` if the actions fit on any server.
    pub fn taken_by(request: pb::AllocationRequest) -> Option<Self> {
        let mut room = Self::default();
        for (name, action) in request.counters {
            let least = pb::CounterSelector {
                min_count: action.amount_to("Decrement"),
                min_available: action.amount_to("Increment"),
                ..Default::default()
            };
            if action.capacity.is_none() && least != Default::default() {
                room.counters.push((name, least));
            }
        }
        for (name, action) in request.lists {
            if action.capacity.is_none() && !action.add_values.is_empty() {
                (room.lists).push((name, BTreeSet::from_iter(action.add_values)));
            }
        }
        (!room.counters.is_empty() || !room.lists.is_empty()).then_some(room)
    }

    /// The conditions for players who are all new, which are equal for parties of the same size.
    pub fn for_newcomers(&self) -> pb::GameServerSelector {
        let lists = self.lists.iter().map(|(name, values)| {
            let least = pb::ListSelector {
                min_available: values.len() as i64,
                ..Default::default()
            };
            (name.clone(), least)
        });
        pb::GameServerSelector {
            counters: self.counters.iter().cloned().collect(),
            lists: lists.collect(),
            ..Default::default()
        }
    }

    /// How many selectors of one request can be narrowed. It is at least one.
    pub fn max_selectors(&self) -> usize {
        let counters = self.counters.iter().map(|(name, _)| name.len());
        let lists = (self.lists.iter())
            .map(|(name, values)| name.len() + lone(values).map_or(0, String::len));
        let bytes = counters.chain(lists).map(|text| text + CONDITION_BYTES);
        (MAX_ADDED_BYTES / (2 * bytes.sum::<usize>())).max(1)
    }

    /// The one or two selectors that take the place of `selector`, in the order to try them.
    ///
    /// A lone player needs no seat on a server that already lists them, so that server is asked
    /// for first. A selector names only one value of a list, so a party has no such second form.
    pub fn narrow(&self, selector: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let any = self.narrowed(selector, false);
        let listed = Some(self.narrowed(selector, true)).filter(|listed| *listed != any);
        listed.into_iter().chain([any])
    }

    fn narrowed(&self, selector: &[u8], is_listed: bool) -> Vec<u8> {
        let mut out = selector.to_vec();
        let mut can_match = true;
        // Returns the minimum to write over the caller's, or zero to leave that as it is. A negative
        // one is left for the cluster to call invalid. A maximum of zero is no limit.
        let mut raise = |min: i64, max: i64, needed: i64| {
            let is_too_low = (0..needed).contains(&min);
            let is_ruled_out = is_too_low && max != 0 && max < needed;
            can_match &= !is_ruled_out;
            if is_too_low && !is_ruled_out {
                needed
            } else {
                0
            }
        };
        let counters = entries(selector, COUNTERS);
        for (name, least) in &self.counters {
            let entry = counters.get(name.as_str()).copied().unwrap_or_default();
            let asked: pb::CounterSelector = decode_value(entry);
            let raised = pb::CounterSelector {
                min_count: raise(asked.min_count, asked.max_count, least.min_count),
                min_available: raise(
                    asked.min_available,
                    asked.max_available,
                    least.min_available,
                ),
                ..Default::default()
            };
            put_entry(&mut out, COUNTERS, name, entry, &raised);
        }
        let lists = entries(selector, LISTS);
        for (name, values) in &self.lists {
            let entry = lists.get(name.as_str()).copied().unwrap_or_default();
            let asked: pb::ListSelector = decode_value(entry);
            let mut raised = pb::ListSelector::default();
            let takes_full_lists = asked.min_available == 0 && asked.contains_value.is_empty();
            if let Some(player) = lone(values).filter(|_| is_listed && takes_full_lists) {
                raised.contains_value = player.clone();
            } else {
                let seated = &asked.contains_value;
                let seats =
                    values.len() - usize::from(!seated.is_empty() && values.contains(seated));
                raised.min_available =
                    raise(asked.min_available, asked.max_available, seats as i64);
            }
            put_entry(&mut out, LISTS, name, entry, &raised);
        }
        // Agones calls a minimum above the maximum invalid, and takes a request without selectors
        // to ask for any Ready server. So the selector stays, and asks for a label that none has.
        if !can_match {
            stamp::put_label(&mut out, NO_SERVER);
        }
        out
    }
}

/// The only value, unless it is the empty one, which a selector cannot ask for.
fn lone(values: &BTreeSet<String>) -> Option<&String> {
    (values.first()).filter(|value| values.len() == 1 && !value.is_empty())
}

/// A map's encoded entries by key. Of those with the same key, the last one counts.
fn entries(selector: &[u8], map: u32) -> HashMap<&str, &[u8]> {
    (wire::payloads(selector, map).map(|entry| (wire::text(entry, 1), entry))).collect()
}

fn decode_value<M: Message + Default>(entry: &[u8]) -> M {
    let value: Vec<u8> = wire::payloads(entry, 2).flatten().copied().collect();
    M::decode(&value[..]).unwrap_or_default()
}

/// Appends the caller's `entry` with the fields that are set in `raised`. A later entry replaces
/// an earlier one and is not merged with it, so it has to repeat all that the caller asked.
fn put_entry(out: &mut Vec<u8>, map: u32, name: &str, entry: &[u8], raised: &impl Message) {
    if raised.encoded_len() == 0 {
        return;
    }
    wire::put_message(out, map, |out| {
        wire::put_bytes(out, 1, name.as_bytes());
        wire::put_message(out, 2, |value| {
            value.extend(wire::payloads(entry, 2).flatten());
            value.extend(raised.encode_to_vec());
        });
    });
}
