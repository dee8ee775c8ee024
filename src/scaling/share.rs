//! What replicas tell each other. A share is rewritten a few times a second and never stored for
//! long, so one that another release cannot read is simply left out.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    forecast::Lessons,
    kind::Kind,
    ledger::{Event, KeyNews, Tallies},
    review::Report,
    rule::Answer,
    seats::Seats,
    spread::ByKind,
};

/// News is repeated for this long, so that a replica which misses an exchange still hears it.
pub const NEWS_LIFETIME: Seconds = 3.0;
/// A share's kinds have at most this many stops together. To fit, they lose their last tiers.
const MAX_STOPS: usize = 1 << 14;
const MAX_KINDS: usize = 4096;
/// Of the kinds that no fleet meets, only this many are told.
const MAX_UNMATCHED_KINDS: usize = 64;
const MAX_KEYS: usize = 4096;

/// Its times are by the writer's clock, until [`Share::move_to_clock`].
#[derive(Serialize, Deserialize)]
pub struct Share {
    pub replica: u64,
    pub now: Seconds,
    pub kinds: Vec<(Arc<Kind>, Calls)>,
    pub keys: Vec<KeyNews>,
    /// Of fleets whose latest review came to the writer.
    pub reviews: Vec<Review>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Calls {
    pub waiting: u32,
    /// Each event with the number of its batch, and how many calls it happened to.
    pub events: Vec<(u64, Event, u32)>,
}

#[derive(Serialize, Deserialize)]
pub struct Review {
    pub at: Seconds,
    pub report: Arc<Report>,
    pub answer: Answer,
    pub lessons: Lessons,
    #[serde(default, skip_serializing_if = "Seats::is_unmeasured")]
    pub seats: Seats,
}

/// What this replica's calls have done lately, in the batches in which the ledger gave it.
#[derive(Default)]
pub struct News {
    batches: VecDeque<Batch>,
    count: u64,
}

struct Batch {
    number: u64,
    at: Seconds,
    tallies: Tallies,
    keys: Vec<KeyNews>,
}

impl Share {
    /// `written_at` is when it was written, by the reader's clock.
    pub fn move_to_clock(&mut self, written_at: Seconds) {
        let by = written_at - std::mem::replace(&mut self.now, written_at);
        for (_, calls) in &mut self.kinds {
            (calls.events.iter_mut()).for_each(|(_, event, _)| event.shift(by));
        }
        self.keys.iter_mut().for_each(|(_, last)| last.0.shift(by));
        self.reviews.iter_mut().for_each(|review| review.at += by);
    }
}

impl News {
    pub fn add(&mut self, now: Seconds, mut tallies: Tallies, keys: Vec<KeyNews>) {
        while (self.batches.pop_front_if(|it| now > it.at + NEWS_LIFETIME)).is_some() {}
        tallies.retain(|_, tally| !tally.events.is_empty());
        if !tallies.is_empty() {
            self.count += 1;
            self.batches.push_back(Batch {
                number: self.count,
                at: now,
                tallies,
                keys,
            });
        }
    }

    pub fn keys(&self) -> Vec<KeyNews> {
        let keys = self.batches.iter().rev().flat_map(|batch| &batch.keys);
        keys.take(MAX_KEYS).copied().collect()
    }

    pub fn kinds(
        &self,
        waiting: &ByKind,
        mut has_fleet: impl FnMut(&Arc<Kind>) -> bool,
    ) -> Vec<(Arc<Kind>, Calls)> {
        let mut kinds = IndexMap::<Arc<Kind>, Calls, foldhash::fast::RandomState>::default();
        for (kind, calls) in waiting {
            kinds.entry(kind.clone()).or_default().waiting = *calls as u32;
        }
        for Batch {
            number, tallies, ..
        } in &self.batches
        {
            for (kind, tally) in tallies {
                let events = tally.events.iter();
                let events = events.map(|(event, calls)| (*number, event.clone(), *calls));
                kinds.entry(kind.clone()).or_default().events.extend(events);
            }
        }
        kinds.sort_by_cached_key(|_, calls| Reverse((calls.waiting, calls.events.len())));
        let mut unmatched = 0;
        kinds.retain(|kind, _| {
            let has_fleet = has_fleet(kind);
            unmatched += usize::from(!has_fleet);
            has_fleet || unmatched <= MAX_UNMATCHED_KINDS
        });
        // Callers' latencies can order the regions in countless ways, but their first few tiers in
        // far fewer.
        for tiers in [8, 4, 2, 1] {
            let stops: usize = kinds.keys().map(|kind| kind.stops.len()).sum();
            if stops <= MAX_STOPS && kinds.len() <= MAX_KINDS {
                break;
            }
            for (kind, calls) in std::mem::take(&mut kinds) {
                let merged = kinds.entry(Arc::new(kind.shortened(tiers))).or_default();
                merged.waiting += calls.waiting;
                merged.events.extend(calls.events);
            }
        }
        let mut stops = 0;
        let fitting = kinds.into_iter().take(MAX_KINDS).take_while(|(kind, _)| {
            stops += kind.stops.len();
            stops <= MAX_STOPS
        });
        fitting.collect()
    }
}
