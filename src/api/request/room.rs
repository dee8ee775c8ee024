//! Narrows a backfill's selectors to the running matches on which its actions fit whole.
//!
//! Agones cuts a list at its capacity and clamps a counter, and still calls that a success. Players
//! who were added to a running match cannot be taken back, so the selector has to prevent it.
//!
//! Agones sets a new capacity first, and drops whatever is above it. A selector can bound a
//! counter's count, so a counter's new capacity is safe. It cannot bound a list's length, nor ask for
//! a count of zero. Such a capacity is *withheld* from running matches, which keep their own.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::Hash,
    ops::RangeInclusive,
};

use prost::Message;

use crate::{clip, pb, seats::MAX_NAME_BYTES, stamp, wire};

const COUNTERS: u32 = 4;
const LISTS: u32 = 5;
const COUNTER_CAPACITY: u32 = 3;
const LIST_CAPACITY: u32 = 2;

/// How much the conditions may add to a request. Each selector repeats them, so without a limit
/// the request would grow by the product of its selectors and its actions.
const MAX_ADDED_BYTES: usize = 128 << 10;
/// The most that one condition takes, besides its name and value.
const CONDITION_BYTES: usize = 32;
/// Up to this many lists that get one value each are asked for in every combination.
const MAX_COMBINED: usize = 3;
/// A value that the attempt label never has.
const NO_SERVER: &[u8] = b"no-room";

type Bounds = RangeInclusive<i64>;
const NO_LIMIT: i64 = i64::MAX;

/// The room that a request's actions take in a running match, by the name of the counter or list.
#[derive(Debug, Default)]
pub(super) struct Room {
    counters: BTreeMap<String, CounterRoom>,
    lists: BTreeMap<String, ListRoom>,
    withheld_counters: BTreeSet<String>,
    withheld_lists: BTreeSet<String>,
}

#[derive(Debug, Hash)]
struct CounterRoom {
    count: Bounds,
    available: Bounds,
}

#[derive(Debug)]
struct ListRoom {
    /// Agones cuts a list before it deletes from it, so deleted values make no room.
    added: BTreeSet<String>,
    /// The withheld capacity. A match with more free seats is larger than the caller wants it.
    max_available: i64,
}

impl Room {
    /// `None` if the actions fit on any server.
    pub fn taken_by(request: pb::AllocationRequest) -> Option<Self> {
        let mut room = Self::default();
        for (name, action) in request.counters {
            room.add_counter(name, &action);
        }
        for (name, action) in request.lists {
            room.add_list(name, action);
        }
        let is_empty = room.counters.is_empty() && room.lists.is_empty();
        (!is_empty || !room.withheld_lists.is_empty()).then_some(room)
    }

    fn add_counter(&mut self, name: String, action: &pb::CounterAction) {
        let (added, removed) = (action.amount_to("Increment"), action.amount_to("Decrement"));
        let (count, available) = match valid(action.capacity) {
            None if added == 0 && removed == 0 => return,
            None => (removed..=NO_LIMIT, added..=NO_LIMIT),
            Some(capacity) if capacity != added => (removed..=capacity - added, 0..=NO_LIMIT),
            // Only a count of zero would fit.
            Some(capacity) => {
                self.withheld_counters.insert(name.clone());
                (removed..=NO_LIMIT, added..=capacity)
            }
        };
        self.counters.insert(name, CounterRoom { count, available });
    }

    fn add_list(&mut self, name: String, action: pb::ListAction) {
        let capacity = valid(action.capacity);
        if capacity.is_some() {
            self.withheld_lists.insert(name.clone());
        }
        if !action.add_values.is_empty() {
            let list = ListRoom {
                added: BTreeSet::from_iter(action.add_values),
                max_available: capacity.unwrap_or(NO_LIMIT),
            };
            self.lists.insert(name, list);
        }
    }

    /// Names the first counter or list whose capacity is withheld, if there is one.
    pub fn first_withheld(&self) -> Option<String> {
        let named = |kind, name: &String| format!("{kind} {:?}", clip(name, MAX_NAME_BYTES));
        let list = self.withheld_lists.first().map(|name| named("list", name));
        list.or_else(|| Some(named("counter", self.withheld_counters.first()?)))
    }

    /// Copies an entry of the request's `counters`, without a capacity that is withheld.
    pub fn put_counter_action(&self, out: &mut Vec<u8>, entry: &[u8]) {
        put_action(out, entry, &self.withheld_counters, COUNTER_CAPACITY);
    }

    /// Copies an entry of the request's `lists`, without a capacity that is withheld.
    pub fn put_list_action(&self, out: &mut Vec<u8>, entry: &[u8]) {
        put_action(out, entry, &self.withheld_lists, LIST_CAPACITY);
    }

    /// The conditions for players who are all new, which are equal for parties of the same size. A
    /// player whom one of the `selectors` names needs no seat, and so changes them.
    pub fn for_newcomers(
        &self,
        selectors: impl Iterator<Item = pb::GameServerSelector>,
    ) -> impl Hash {
        let lists = (self.lists.iter()).map(|(name, it)| (name, it.added.len(), it.max_available));
        let named = selectors.flat_map(|it| it.lists).filter(|(name, asked)| {
            (self.lists.get(name)).is_some_and(|list| list.added.contains(&asked.contains_value))
        });
        (&self.counters, Vec::from_iter(lists), named.count())
    }

    /// How many selectors of one request can be narrowed. It is at least one.
    pub fn max_selectors(&self) -> usize {
        let counters = self.counters.keys().map(String::len);
        let lists = (self.lists.iter())
            .map(|(name, list)| name.len() + lone(&list.added).map_or(0, String::len));
        let bytes = counters.chain(lists).map(|text| text + CONDITION_BYTES);
        let most =
            MAX_ADDED_BYTES.checked_div(self.combinations().len().max(2) * bytes.sum::<usize>());
        most.unwrap_or(usize::MAX).max(1)
    }

    /// The selectors that take the place of `selector`, in the order to try them.
    ///
    /// A lone player needs no seat on a server that already lists them, so that server is asked
    /// for first. A selector names only one value of a list, so a party has no such form.
    pub fn narrow(&self, selector: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let mut forms = Vec::new();
        for listed in self.combinations() {
            let form = self.narrowed(selector, &listed);
            if !forms.contains(&form) {
                forms.push(form);
            }
        }
        forms.into_iter()
    }

    /// The first of those selectors, if it needs no seat and the others do.
    pub fn for_returning_player(&self, selector: &[u8]) -> Option<Vec<u8>> {
        let mut forms = self.narrow(selector);
        let first = forms.next().filter(|_| forms.next().is_some())?;
        let asked = pb::GameServerSelector::decode(&first[..]).ok()?.lists;
        let needs_a_seat = |name| asked.get(name).is_some_and(|it| it.min_available > 0);
        (!self.lists.keys().any(needs_a_seat)).then_some(first)
    }

    /// The sets of lists that may have their one added value already, the largest first.
    fn combinations(&self) -> Vec<Vec<&String>> {
        let lists = self.lists.iter().filter(|it| lone(&it.1.added).is_some());
        let names = Vec::from_iter(lists.map(|(name, _)| name));
        if names.len() > MAX_COMBINED {
            return vec![names, Vec::new()];
        }
        let mut sets = vec![Vec::new()];
        for name in names {
            let with_it = Vec::from_iter(sets.iter().map(|set| [&set[..], &[name]].concat()));
            sets.extend(with_it);
        }
        sets.sort_by_key(|set| Reverse(set.len()));
        sets
    }

    /// `listed` is sorted, and names the lists that must have their added value already.
    fn narrowed(&self, selector: &[u8], listed: &[&String]) -> Vec<u8> {
        let mut out = selector.to_vec();
        let mut can_match = true;
        let mut within = |min, max, needed: &Bounds| {
            let bounds = tighten(min, max, needed);
            can_match &= bounds.is_some();
            bounds.unwrap_or_default()
        };
        let counters = entries(selector, COUNTERS);
        for (name, needed) in &self.counters {
            let entry = counters.get(name.as_str()).copied().unwrap_or_default();
            let asked: pb::CounterSelector = decode_value(entry);
            let mut raised = pb::CounterSelector::default();
            (raised.min_count, raised.max_count) =
                within(asked.min_count, asked.max_count, &needed.count);
            (raised.min_available, raised.max_available) =
                within(asked.min_available, asked.max_available, &needed.available);
            put_entry(&mut out, COUNTERS, name, entry, &raised);
        }
        let lists = entries(selector, LISTS);
        for (name, list) in &self.lists {
            let entry = lists.get(name.as_str()).copied().unwrap_or_default();
            let asked: pb::ListSelector = decode_value(entry);
            let mut raised = pb::ListSelector::default();
            let takes_full_lists = asked.min_available == 0 && asked.contains_value.is_empty();
            let is_listed = listed.binary_search(&name).is_ok();
            let mut seated = &asked.contains_value;
            if let Some(player) = lone(&list.added).filter(|_| is_listed && takes_full_lists) {
                (raised.contains_value, seated) = (player.clone(), player);
            }
            let is_seated = !seated.is_empty() && list.added.contains(seated);
            let seats = (list.added.len() - usize::from(is_seated)) as i64;
            (raised.min_available, raised.max_available) = within(
                asked.min_available,
                asked.max_available,
                &(seats..=list.max_available),
            );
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

/// A negative capacity is left for the cluster to call invalid.
fn valid(capacity: Option<i64>) -> Option<i64> {
    capacity.filter(|capacity| *capacity >= 0)
}

/// The minimum and maximum to write over the caller's, with zero for one that stays as it is.
/// `None` if no value is within both the caller's bounds and the `needed` ones.
fn tighten(min: i64, max: i64, needed: &Bounds) -> Option<(i64, i64)> {
    // A negative bound is left for the cluster to call invalid.
    if min < 0 || max < 0 {
        return Some((0, 0));
    }
    let max = if max == 0 { NO_LIMIT } else { max };
    let (low, high) = (min.max(*needed.start()), max.min(*needed.end()));
    let changed = |new, old| if new == old { 0 } else { new };
    (low <= high).then(|| (changed(low, min), changed(high, max)))
}

fn put_action(out: &mut Vec<u8>, entry: &[u8], withheld: &BTreeSet<String>, capacity: u32) {
    let name = wire::text(entry, 1);
    if !withheld.contains(name) {
        return out.extend_from_slice(entry);
    }
    wire::put_bytes(out, 1, name.as_bytes());
    wire::put_message(out, 2, |action| {
        (wire::payloads(entry, 2).flat_map(wire::valid_fields))
            .filter(|field| field.number != capacity)
            .for_each(|field| action.extend_from_slice(field.raw));
    });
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
