//! One replica's count of its calls: each call once, a key's retries as one, in bounded memory.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    num::NonZeroUsize,
    sync::Arc,
};

use foldhash::{HashMap, quality::FixedState};
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    demand::{Demand, LONGEST_SPAN, SPANS, Sharing},
    kind::Kind,
};

pub const MAX_KINDS: usize = 1024;
/// Callers' latencies can order the regions in countless ways. Once the ledger is half full of
/// kinds, a new kind keeps only this many tiers.
const TIERS_WHEN_CROWDED: usize = 3;
/// The ledger remembers this many keys, and as many servers.
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
const BIN: Seconds = 0.25;
const ENDINGS: usize = 20;
const LATEST_SERVERS: usize = 64;
/// A served call's weight in [`Sharing`] fades over about this many later ones.
const SHARING_MEMORY: f64 = 200.0;
const MAX_NEWS: usize = 1024;
const NEWS_LIFETIME: Seconds = 3.0;

pub struct Ledger {
    numbers: HashMap<Arc<Kind>, u64>,
    /// The tallies, by their kind's number. A number is never used again, so a call whose kind was
    /// dropped changes nothing when it ends.
    tallies: BTreeMap<u64, Tally>,
    last_number: u64,
    /// For each key that may be retried, its latest try.
    keys: LruCache<u64, Arrival>,
    /// Tries that other replicas have yet to hear of, and when each was noted.
    news: VecDeque<(Seconds, Try)>,
    /// The hashes of the servers that calls got, which tell a new server from a shared one.
    servers: LruCache<u64, ()>,
}

struct Tally {
    kind: Arc<Kind>,
    waiting: u32,
    /// The time of a bin's first arrival, and its count. Oldest first.
    bins: VecDeque<(Seconds, u32)>,
    endings: VecDeque<Option<usize>>,
    sharing: Sharing,
}

#[derive(Clone, Copy)]
struct Arrival {
    at: Seconds,
    /// The number of the call's kind, or `None` if another replica counts the call.
    kind: Option<u64>,
}

/// A key's hash and when it was tried. Of two replicas, the one with the later time counts the
/// key, whether or not their clocks agree.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Try(u64, Seconds);

/// A call that has been counted and has not ended.
pub struct Entry {
    arrival: Arrival,
    key: Option<u64>,
    is_retry: bool,
    pub waits: bool,
}

#[derive(Clone, Copy)]
pub enum End<'a> {
    Served {
        cluster: &'a str,
        server: &'a str,
    },
    Unserved,
    /// The call should not have been counted under this kind, and is taken out again.
    Withdrawn,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            numbers: HashMap::default(),
            tallies: BTreeMap::new(),
            last_number: 0,
            keys: LruCache::sparse(REMEMBERED),
            news: VecDeque::new(),
            servers: LruCache::sparse(REMEMBERED),
        }
    }
}

impl Ledger {
    /// When kinds must be dropped, those for which `has_fleet` holds go last.
    pub fn arrive(
        &mut self,
        now: Seconds,
        kind: Kind,
        key: Option<u64>,
        has_fleet: impl Fn(&Kind) -> bool,
    ) -> Entry {
        let number = self.number(kind, has_fleet);
        let tally = self.tallies.get_mut(&number).expect("just made or found");
        match tally.bins.back_mut() {
            Some((start, count)) if now < *start + BIN => *count += 1,
            _ => tally.bins.push_back((now, 1)),
        }
        tally.forget_old(now);
        let arrival = Arrival {
            at: now,
            kind: Some(number),
        };
        let earlier = key.and_then(|key| self.keys.pop(&key));
        if let Some((key, earlier)) = key.zip(earlier) {
            self.withdraw(earlier);
            self.note_try(now, key, arrival);
        }
        Entry {
            arrival,
            key,
            is_retry: earlier.is_some(),
            waits: false,
        }
    }

    /// Records that the call has found no server, and now waits for one.
    pub fn wait(&mut self, entry: &mut Entry) {
        if !std::mem::replace(&mut entry.waits, true)
            && let Some(tally) = self.tally(entry.arrival)
        {
            tally.waiting += 1;
            tally.note_ending(None);
        }
    }

    pub fn end(&mut self, now: Seconds, entry: &Entry, end: End<'_>) {
        if let Some(tally) = self.tally(entry.arrival) {
            tally.waiting -= u32::from(entry.waits);
        }
        match end {
            End::Served { cluster, server } => {
                let name = FixedState::default().hash_one((cluster, server));
                let is_new = self.servers.put(name, ()).is_none();
                if let Some(tally) = self.tally(entry.arrival) {
                    tally.note_served(cluster, is_new.then_some(name as u32));
                }
            }
            End::Unserved => {
                if let Some(tally) = self.tally(entry.arrival) {
                    tally.note_ending(None);
                }
                if let Some(key) = entry.key.filter(|_| !entry.is_retry) {
                    self.note_try(now, key, entry.arrival);
                }
            }
            End::Withdrawn => {
                let noted = entry.key.and_then(|key| self.keys.pop(&key));
                self.withdraw(noted.filter(|_| entry.is_retry).unwrap_or(entry.arrival));
            }
        }
    }

    pub fn demand(&mut self, now: Seconds) -> Vec<Demand> {
        self.retain(|_, tally| {
            tally.forget_old(now);
            tally.waiting > 0 || !tally.bins.is_empty()
        });
        let tallies = self.tallies.values();
        tallies.map(|tally| tally.demand(now)).collect()
    }

    pub fn news(&self, now: Seconds) -> Vec<Try> {
        let fresh = self.news.iter().filter(|(at, _)| now < at + NEWS_LIFETIME);
        fresh.map(|(_, tried)| *tried).collect()
    }

    /// Takes in another replica's [`news`](Self::news).
    pub fn hear(&mut self, news: &[Try]) {
        for &Try(key, at) in news {
            self.keep_later(key, Arrival { at, kind: None });
        }
    }

    fn note_try(&mut self, now: Seconds, key: u64, arrival: Arrival) {
        self.keep_later(key, arrival);
        if self.news.len() == MAX_NEWS {
            self.news.pop_front();
        }
        self.news.push_back((now, Try(key, arrival.at)));
    }

    fn keep_later(&mut self, key: u64, arrival: Arrival) {
        let Some(known) = self.keys.put(key, arrival) else {
            return;
        };
        if known.at < arrival.at {
            return self.withdraw(known);
        }
        self.keys.put(key, known);
        if known.at > arrival.at {
            self.withdraw(arrival);
        }
    }

    fn withdraw(&mut self, arrival: Arrival) {
        if let Some(Tally { bins, .. }) = self.tally(arrival) {
            let after = bins.partition_point(|(start, _)| *start <= arrival.at);
            if let Some((_, count)) = bins.range_mut(..after).next_back() {
                *count = count.saturating_sub(1);
            }
        }
    }

    fn tally(&mut self, arrival: Arrival) -> Option<&mut Tally> {
        self.tallies.get_mut(&arrival.kind?)
    }

    fn number(&mut self, mut kind: Kind, has_fleet: impl Fn(&Kind) -> bool) -> u64 {
        if self.tallies.len() >= MAX_KINDS / 2 && !self.numbers.contains_key(&kind) {
            let first = kind.stops.first().map_or(0, |stop| stop.tier);
            kind.stops
                .retain(|stop| stop.tier < first + TIERS_WHEN_CROWDED);
        }
        if let Some(number) = self.numbers.get(&kind) {
            return *number;
        }
        if self.tallies.len() == MAX_KINDS {
            self.drop_least_useful(has_fleet);
        }
        let kind = Arc::new(kind);
        self.last_number += 1;
        self.numbers.insert(kind.clone(), self.last_number);
        let tally = Tally {
            kind,
            waiting: 0,
            bins: VecDeque::new(),
            endings: VecDeque::new(),
            sharing: Sharing::default(),
        };
        self.tallies.insert(self.last_number, tally);
        self.last_number
    }

    /// Drops a quarter of the kinds at a time, so that a flood of new kinds causes few scans.
    fn drop_least_useful(&mut self, has_fleet: impl Fn(&Kind) -> bool) {
        let mut ranked = Vec::from_iter(self.tallies.iter().map(|(number, tally)| {
            let worth = (has_fleet(&tally.kind), tally.waiting, tally.bins.len());
            (worth, *number)
        }));
        ranked.sort_unstable();
        for (_, number) in &ranked[..MAX_KINDS / 4] {
            self.tallies.remove(number);
        }
        self.retain(|_, _| true);
    }

    fn retain(&mut self, keep: impl FnMut(&u64, &mut Tally) -> bool) {
        self.tallies.retain(keep);
        self.numbers
            .retain(|_, number| self.tallies.contains_key(number));
    }
}

impl Tally {
    fn forget_old(&mut self, now: Seconds) {
        let is_old = |(start, _): &mut (Seconds, u32)| *start < now - LONGEST_SPAN;
        while self.bins.pop_front_if(is_old).is_some() {}
    }

    fn note_ending(&mut self, stop: Option<usize>) {
        self.endings.truncate(ENDINGS - 1);
        self.endings.push_front(stop);
    }

    fn note_served(&mut self, cluster: &str, new_server: Option<u32>) {
        let mut stops = self.kind.stops.iter();
        let stop = stops.position(|stop| stop.pool.cluster == cluster);
        self.note_ending(stop);
        if self.kind.shares {
            let (sharing, fading) = (&mut self.sharing, 1.0 - 1.0 / SHARING_MEMORY);
            sharing.calls = sharing.calls * fading + 1.0;
            sharing.new_servers *= fading;
            if let Some(name) = new_server {
                sharing.new_servers += 1.0;
                sharing.latest.truncate(LATEST_SERVERS - 1);
                sharing.latest.insert(0, name);
            }
        }
    }

    fn demand(&self, now: Seconds) -> Demand {
        let (mut bins, mut total) = (self.bins.iter().rev().peekable(), 0);
        Demand {
            kind: self.kind.clone(),
            waiting: self.waiting,
            arrivals: SPANS.map(|span| {
                while let Some((_, count)) = bins.next_if(|(at, _)| now - at - BIN / 2.0 <= span) {
                    total += count;
                }
                total
            }),
            age: self.bins.front().map_or(0.0, |(at, _)| now - at),
            endings: self.endings.iter().copied().collect(),
            sharing: self.sharing.clone(),
        }
    }
}
