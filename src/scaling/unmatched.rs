//! Calls whose selectors no reporting fleet meets. No fleet grows for them, so an operator must be
//! told.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, VecDeque},
    num::NonZeroUsize,
    sync::Arc,
};

use allocgate_api::clip;
use lru::LruCache;

use super::{
    Seconds,
    fleet::Fleet,
    fleets::Fleets,
    kind::{Kind, Pool},
    ledger::Event,
    review::{FLEET_LABEL, Report},
    selector::Selector,
    spread::ByKind,
};

const MAX_ENTRIES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const KEPT_FOR: Seconds = 300.0;
/// An entry is logged again this often while its calls go on.
const LOGGED_EVERY: Seconds = 60.0;
/// A fleet's first review can come a sync after its first calls, which then still count for it.
const EVENTS_KEPT_FOR: Seconds = 60.0;
const MAX_EVENTS: usize = 64;
const MAX_TEXT_BYTES: usize = 256;
/// The status page counts the calls of the last minute, so it shows an entry for as long.
const SHOWN_FOR: Seconds = 60.0;
const MAX_SHOWN: usize = 3;

/// Calls that differ only in the order of their clusters are one entry.
pub struct Unmatched(LruCache<(Vec<Selector>, BTreeSet<Pool>), Entry>);

pub struct Entry {
    pub kind: Arc<Kind>,
    pub calls: u64,
    /// About the calls of the minute before `last_call`. Older ones fade out of it.
    recent_calls: f64,
    last_call: Seconds,
    logged: Option<Seconds>,
    pub events: VecDeque<Missed>,
}

/// An event that counted for no fleet.
pub struct Missed {
    pub at: Seconds,
    pub event: Event,
    pub calls: u32,
}

/// What the log and the status page say of an entry.
#[derive(Debug)]
pub struct Mismatch {
    pub selectors: String,
    pub clusters: String,
    pub advice: String,
    /// About how many such calls came in the last minute, or are still waiting.
    pub calls: f64,
}

impl Default for Unmatched {
    fn default() -> Self {
        Self(LruCache::new(MAX_ENTRIES))
    }
}

impl Unmatched {
    /// `is_lost` is whether the calls counted for no fleet at all.
    pub fn note(&mut self, kind: &Arc<Kind>, missed: Missed, is_lost: bool) {
        let entry = self
            .0
            .get_or_insert_mut(Self::key(kind), || Entry::new(missed.at, kind));
        entry.recent_calls = entry.recent_calls_at(missed.at);
        entry.last_call = missed.at;
        if missed.event.begins_a_call() {
            entry.calls += u64::from(missed.calls);
            entry.recent_calls += f64::from(missed.calls);
        }
        if is_lost {
            if entry.events.len() == MAX_EVENTS {
                entry.events.pop_front();
            }
            entry.events.push_back(missed);
        }
    }

    /// Gives waiting calls an entry if they have none. It displaces no other entry, or a flood's calls
    /// would do so in every plan.
    pub fn add_waiting(&mut self, now: Seconds, kind: &Arc<Kind>, waiting: &ByKind) {
        if self.0.len() < MAX_ENTRIES.get() && !self.0.contains(&Self::key(kind)) {
            let mut entry = Entry::new(now, kind);
            let calls = entry.waiting(waiting);
            (entry.calls, entry.recent_calls) = (calls.into(), calls.into());
            self.0.put(Self::key(kind), entry);
        }
    }

    pub fn key(kind: &Kind) -> (Vec<Selector>, BTreeSet<Pool>) {
        let pools = kind.stops.iter().map(|stop| stop.pool.clone());
        (kind.selectors.clone(), pools.collect())
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().map(|(_, entry)| entry)
    }

    /// Drops the old entries, and takes out those that a fleet has come to meet.
    pub fn tidy(&mut self, now: Seconds, mut is_met: impl FnMut(&Arc<Kind>) -> bool) -> Vec<Entry> {
        let ended = self
            .0
            .iter()
            .filter(|(_, it)| now > it.last_call + KEPT_FOR || is_met(&it.kind));
        let ended = Vec::from_iter(ended.map(|(key, _)| key.clone()));
        let mut ended = Vec::from_iter(ended.iter().filter_map(|key| self.0.pop(key)));
        for entry in &mut ended {
            entry.events.retain(|it| now <= it.at + EVENTS_KEPT_FOR);
        }
        ended
    }

    /// `allows` is the log's limit. An entry that it refuses stays due.
    pub fn due_for_log(
        &mut self,
        now: Seconds,
        fleets: &Fleets,
        allows: impl Fn() -> bool,
    ) -> Vec<Mismatch> {
        let entries = self.0.iter_mut().map(|(_, entry)| entry);
        let due = entries.filter(|it| it.logged.is_none_or(|at| it.last_call > at + LOGGED_EVERY));
        Vec::from_iter(due.take_while(|_| allows()).map(|entry| {
            entry.logged = Some(now);
            entry.describe(fleets, entry.recent_calls_at(now))
        }))
    }

    /// The few current entries with the most calls, among those whose selectors are in doubt.
    pub fn mismatches(&self, now: Seconds, fleets: &Fleets, waiting: &ByKind) -> Vec<Mismatch> {
        let is_current = |it: &&Entry| now < it.last_call + SHOWN_FOR || it.waiting(waiting) > 0;
        let mut entries = Vec::from_iter(self.entries().filter(is_current));
        entries.sort_by_cached_key(|entry| (Reverse(entry.calls), entry.selectors()));
        let doubted = entries
            .iter()
            .filter(|it| it.has_doubtful_selectors(now, fleets));
        let calls = |it: &Entry| it.recent_calls_at(now).max(it.waiting(waiting).into());
        Vec::from_iter(
            doubted
                .take(MAX_SHOWN)
                .map(|it| it.describe(fleets, calls(it))),
        )
    }
}

impl Entry {
    fn new(now: Seconds, kind: &Arc<Kind>) -> Self {
        Self {
            kind: kind.clone(),
            calls: 0,
            recent_calls: 0.0,
            last_call: now,
            logged: None,
            events: VecDeque::new(),
        }
    }

    /// How many of these calls are among the `waiting`.
    pub fn waiting(&self, waiting: &ByKind) -> u32 {
        let key = Unmatched::key(&self.kind);
        let own =
            (waiting.iter()).filter(|(it, _)| it.selectors == key.0 && Unmatched::key(it) == key);
        own.map(|(_, calls)| calls).sum::<f64>() as u32
    }

    fn recent_calls_at(&self, now: Seconds) -> f64 {
        self.recent_calls * (-(now - self.last_call).max(0.0) / SHOWN_FOR).exp()
    }

    /// Nothing speaks against the selectors while no fleet reports, or if a silent fleet meets them.
    fn has_doubtful_selectors(&self, now: Seconds, fleets: &Fleets) -> bool {
        let is_met =
            |fleet: &Fleet| (self.kind.selectors.iter()).any(|it| it.matches(&fleet.report));
        self.in_reach(fleets).any(|fleet| fleet.is_reporting(now))
            && !self.in_reach(fleets).any(is_met)
    }

    fn in_reach<'a>(&self, fleets: &'a Fleets) -> impl Iterator<Item = &'a Fleet> {
        let numbers = (self.kind.stops.iter()).flat_map(|stop| fleets.in_pool(&stop.pool));
        numbers.map(|number| &fleets[number])
    }

    fn describe(&self, fleets: &Fleets, calls: f64) -> Mismatch {
        let clusters = self.kind.stops.iter().map(|it| it.pool.cluster.as_str());
        let clusters = Vec::from_iter(BTreeSet::from_iter(clusters)).join(", ");
        Mismatch {
            selectors: self.selectors().join(" or "),
            clusters: clip(&clusters, MAX_TEXT_BYTES),
            advice: self.advice(fleets),
            calls,
        }
    }

    pub fn selectors(&self) -> Vec<String> {
        let selectors = self.kind.selectors.iter();
        Vec::from_iter(selectors.map(|it| clip(&it.to_string(), MAX_TEXT_BYTES)))
    }

    /// Names the fleet that lacks the fewest labels, among those that no known label rules out.
    pub fn advice(&self, fleets: &Fleets) -> String {
        let mut in_reach = self.in_reach(fleets).map(|it| &*it.report).peekable();
        if in_reach.peek().is_none() {
            return "no fleet of these clusters reports; give the fleet a FleetAutoscaler that calls \
                    the scaling port"
                .into();
        }
        let near = in_reach.flat_map(|fleet| {
            let selectors = self.kind.selectors.iter();
            selectors.filter_map(move |it| Some((it.lacking_in(fleet)?, fleet)))
        });
        match near.min_by_key(|(lacking, _)| lacking.len()) {
            None => "every fleet that reports has another name or other labels; check the calls' \
                     selectors, and that their fleet has a FleetAutoscaler"
                .into(),
            Some((lacking, fleet)) if lacking.is_empty() => format!(
                "{} in {} meets them, but has stopped reporting",
                fleet.name, fleet.pool.cluster
            ),
            Some((lacking, fleet)) => format!(
                "add {} to `labels=` in the webhook URL of the fleet whose servers have those \
                 labels; for {} in {}, that makes labels={}",
                clip(&lacking.join(","), MAX_TEXT_BYTES),
                fleet.name,
                fleet.pool.cluster,
                clip(&with_given_labels(lacking.clone(), fleet), MAX_TEXT_BYTES),
            ),
        }
    }
}

/// The whole value of `labels=`, which may be given only once.
fn with_given_labels(mut labels: Vec<String>, fleet: &Report) -> String {
    let given = fleet
        .limits
        .labels
        .iter()
        .filter(|(key, _)| *key != FLEET_LABEL);
    labels.extend(given.map(|(key, value)| format!("{key}:{value}")));
    labels.join(",")
}
