//! What this replica's calls have done since the planner last looked. It is all of scaling that a
//! call touches, so each step here takes constant time.

use std::{num::NonZeroUsize, sync::Arc};

use aws_lc_rs::digest::{Context, SHA256};
use indexmap::IndexMap;
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::{Seconds, kind::Kind, series::STEP};

/// Calls of further kinds are not counted until the planner has looked. Waiting calls always are,
/// since the limit on waiting calls bounds those.
const MAX_KINDS: usize = 1 << 14;
const REMEMBERED_KEYS: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Event {
    /// `attempt` is `None` for a call that had waited.
    Served {
        attempt: Option<Try>,
        cluster: String,
        fleet: String,
    },
    Waits(Try),
    /// A waiting call ended without a server.
    GaveUp {
        has_key: bool,
        ended: Moment,
    },
    Refused {
        attempt: Try,
        arrived: Moment,
        ended: Moment,
    },
}

/// What an idempotency key tells of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Try {
    First,
    /// The key's previous call found no server, at this time.
    Retry(Moment),
    /// The call has no key.
    Unknown,
}

/// A time in milliseconds. It is rounded to a [`STEP`], so that calls at about one time are one event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(i64);

/// The calls of one kind that wait now, and how often each event has happened lately.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub waiting: u32,
    pub events: IndexMap<Event, u32>,
}

pub type Tallies = IndexMap<Arc<Kind>, Tally, foldhash::fast::RandomState>;

/// The hash of a caller's scope and idempotency key. It is the same in every build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(u64);

/// When a call with a key last found no server, or got one after such a miss. They are ordered by time,
/// so that a replica can keep the latest that it has heard of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LastTry(pub Moment, Got);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Got {
    Nothing,
    Server,
}

/// What replicas tell each other of a key: that it found no server, or that it has got one since.
pub type KeyNews = (Key, LastTry);

pub struct Ledger {
    tallies: Tallies,
    /// The keys that have found no server, on any replica. Their calls are retries until one gets a
    /// server. Replays are never counted, so a later call with that key is for a new match.
    tried: LruCache<Key, LastTry>,
    /// What this replica has put in `tried` since the planner last looked.
    keys: Vec<KeyNews>,
}

/// A call that has not ended.
pub struct Entry {
    pub kind: Arc<Kind>,
    pub key: Option<Key>,
    pub arrived: Seconds,
    pub waits: bool,
}

#[derive(Clone, Copy)]
pub enum End<'a> {
    /// `fleet` is empty for a server that belongs to none.
    Served {
        cluster: &'a str,
        fleet: &'a str,
    },
    Unserved,
    /// More servers would not have helped the call.
    Withdrawn,
}

impl Event {
    /// Each call has exactly one such event.
    pub fn begins_a_call(&self) -> bool {
        !matches!(
            self,
            Self::GaveUp { .. } | Self::Served { attempt: None, .. }
        )
    }

    /// Moves the times of another replica's event to our clock.
    pub fn shift(&mut self, by: Seconds) {
        if let Self::Served {
            attempt: Some(Try::Retry(before)),
            ..
        }
        | Self::Waits(Try::Retry(before))
        | Self::Refused {
            attempt: Try::Retry(before),
            ..
        } = self
        {
            before.shift(by);
        }
        match self {
            Self::GaveUp { ended, .. } => ended.shift(by),
            Self::Refused { arrived, ended, .. } => {
                arrived.shift(by);
                ended.shift(by);
            }
            Self::Served { .. } | Self::Waits(_) => {}
        }
    }
}

impl Moment {
    fn of(time: Seconds) -> Self {
        Self((time / STEP).round() as i64 * (STEP * 1000.0) as i64)
    }

    pub fn seconds(self) -> Seconds {
        self.0 as f64 / 1000.0
    }

    pub fn shift(&mut self, by: Seconds) {
        self.0 = self.0.saturating_add((by * 1000.0).round() as i64);
    }
}

impl Key {
    pub fn new(scope: &str, key: &[u8]) -> Self {
        let mut digest = Context::new(&SHA256);
        for part in [&(scope.len() as u64).to_be_bytes(), scope.as_bytes(), key] {
            digest.update(part);
        }
        let first = digest.finish().as_ref().first_chunk().copied();
        Self(u64::from_be_bytes(first.expect("a digest has 32 bytes")))
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            tallies: Tallies::default(),
            tried: LruCache::sparse(REMEMBERED_KEYS),
            keys: Vec::new(),
        }
    }
}

impl Ledger {
    /// Records that the call has found no server, and now waits for one.
    pub fn wait(&mut self, entry: &mut Entry) {
        entry.waits = true;
        self.tallies.entry(entry.kind.clone()).or_default().waiting += 1;
        let attempt = self.note_miss(entry.key, Moment::of(entry.arrived));
        self.note(entry, Event::Waits(attempt));
    }

    /// Gives a call the kind that it has after a reload.
    pub fn change_kind(&mut self, entry: &mut Entry, kind: Arc<Kind>) {
        if entry.waits {
            self.tallies[&entry.kind].waiting -= 1;
            self.tallies.entry(kind.clone()).or_default().waiting += 1;
        }
        entry.kind = kind;
    }

    pub fn end(&mut self, now: Seconds, entry: &Entry, end: End<'_>) {
        if entry.waits {
            self.tallies[&entry.kind].waiting -= 1;
        }
        let ended = Moment::of(now);
        let event = match end {
            End::Served { cluster, fleet } => {
                let attempt = self.attempt(entry.key);
                if matches!(attempt, Try::Retry(_)) {
                    self.remember(entry.key, LastTry(ended, Got::Server));
                }
                Event::Served {
                    attempt: (!entry.waits).then_some(attempt),
                    cluster: cluster.into(),
                    fleet: fleet.into(),
                }
            }
            End::Unserved if entry.waits => {
                self.note_miss(entry.key, ended);
                let has_key = entry.key.is_some();
                Event::GaveUp { has_key, ended }
            }
            End::Unserved => match self.note_miss(entry.key, ended) {
                // One key's refusals at one moment would be summed, as if several callers had left.
                Try::Retry(before) if before == ended => return,
                attempt => Event::Refused {
                    attempt,
                    arrived: Moment::of(entry.arrived),
                    ended,
                },
            },
            End::Withdrawn => return,
        };
        self.note(entry, event);
    }

    /// Hands over the events so far, and the keys that other replicas should hear of.
    pub fn take(&mut self) -> (Tallies, Vec<KeyNews>) {
        let still_waiting = self.tallies.iter().filter(|(_, it)| it.waiting > 0);
        let still_waiting =
            Tallies::from_iter(still_waiting.map(|(kind, &Tally { waiting, .. })| {
                let events = IndexMap::new();
                (kind.clone(), Tally { waiting, events })
            }));
        let tallies = std::mem::replace(&mut self.tallies, still_waiting);
        (tallies, std::mem::take(&mut self.keys))
    }

    /// Takes in what other replicas say of keys. It is told more than once, and not in order.
    pub fn hear(&mut self, keys: &[KeyNews]) {
        for &(key, told) in keys {
            let latest = self.tried.get_or_insert_mut(key, || told);
            *latest = told.max(*latest);
        }
    }

    fn attempt(&self, key: Option<Key>) -> Try {
        match key.map(|key| self.tried.peek(&key)) {
            None => Try::Unknown,
            Some(Some(LastTry(before, Got::Nothing))) => Try::Retry(*before),
            Some(_) => Try::First,
        }
    }

    fn note_miss(&mut self, key: Option<Key>, at: Moment) -> Try {
        let attempt = self.attempt(key);
        self.remember(key, LastTry(at, Got::Nothing));
        attempt
    }

    fn remember(&mut self, key: Option<Key>, last: LastTry) {
        if let Some(key) = key {
            self.tried.put(key, last);
            self.keys.push((key, last));
        }
    }

    fn note(&mut self, entry: &Entry, event: Event) {
        if self.tallies.len() < MAX_KINDS || self.tallies.contains_key(&entry.kind) {
            let tally = self.tallies.entry(entry.kind.clone()).or_default();
            *tally.events.entry(event).or_default() += 1;
        }
    }
}
