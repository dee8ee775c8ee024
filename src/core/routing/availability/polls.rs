//! Which of a cluster's wait queues polls it next, and how soon.
//!
//! A bug in a caller can leave thousands of queues waiting for selectors that match nothing. They
//! must not keep a real queue from its server, but only a poll tells the two apart for sure. So:
//!
//! - Queues are grouped by their [`Odds`] of being real. The groups take turns, and within a group
//!   the queue that has been due longest goes first.
//! - The cluster gets fifty polls a second. It gets more only while that is too few to reach every
//!   queue soon, and while it answers as fast as an idle allocator does.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Kind, WaitQueue};
use crate::routing::{
    Outcome,
    timing::{ONE_BATCH, TWO_BATCHES},
};

/// In polls a second.
const USUAL_RATE: u32 = 50;
const TOP_RATE: u32 = 500;
/// The rate rises until every queue is polled this often.
const ROUND_SECONDS: u32 = 3;
/// An answer that takes longer, besides its round trip, shows that requests are piling up. Agones
/// compares each selector with every server, so a large cluster cannot take the top rate.
const PROMPT: Duration = ONE_BATCH.saturating_add(Duration::from_millis(100));
/// Each such answer takes one part in this many off the rate.
const RATE_FALLS_BY_ONE_IN: u32 = 10;
/// A poll that a timer has woken this much too late does not put off the next one.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// A queue is part of a flood if this many of its shape exist, and the last one has just formed.
const FLOOD_SIZE: usize = 16;
const FLOOD_GAP: Duration = Duration::from_secs(1);

/// How likely a queue is to get a server. [`WaitQueue::odds`] has the rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Odds {
    Likely,
    Unknown,
    Unlikely,
}

pub struct Polls {
    /// One for each of the [`Odds`].
    groups: [Group; 3],
    /// For each shape of selectors, how many queues have it, and when the last of those formed.
    shapes: HashMap<u64, (usize, Instant)>,
    rate: u32,
    /// The quickest answer so far, which hardly waited for its batch.
    round_trip: Duration,
    not_before: Instant,
}

#[derive(Default)]
struct Group {
    /// The queues that have a call standing in them.
    queues: BTreeSet<Due>,
    polled_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Due {
    at: Instant,
    queue_number: u64,
    kind: Kind,
}

/// The lowest rank polls first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    may_poll_at: Instant,
    group_polled_at: Option<Instant>,
    due: Due,
}

impl Polls {
    pub fn new(now: Instant) -> Self {
        Self {
            groups: Default::default(),
            shapes: HashMap::default(),
            rate: USUAL_RATE,
            round_trip: TWO_BATCHES,
            not_before: now,
        }
    }

    pub fn insert(&mut self, kind: Kind, queue: &WaitQueue) {
        if queue.first().is_some() {
            (self.groups[queue.odds() as usize].queues).insert(Due::of(kind, queue));
        }
    }

    pub fn remove(&mut self, kind: Kind, queue: &WaitQueue) {
        (self.groups[queue.odds() as usize].queues).remove(&Due::of(kind, queue));
    }

    /// Counts a queue that calls have begun to wait in, and returns whether it is part of a flood.
    /// A flood usually comes from an id in a selector, so its queues all have one shape.
    pub fn add_shape(&mut self, shape: u64, now: Instant) -> bool {
        let (queues, formed_at) = self.shapes.entry(shape).or_insert((0, now));
        let is_flood = *queues >= FLOOD_SIZE && now < *formed_at + FLOOD_GAP;
        (*queues, *formed_at) = (*queues + 1, now);
        is_flood
    }

    pub fn remove_shape(&mut self, shape: u64) {
        match self.shapes.get_mut(&shape) {
            Some((queues @ 2.., _)) => *queues -= 1,
            _ => drop(self.shapes.remove(&shape)),
        }
    }

    pub fn next(&self) -> Option<Kind> {
        self.first_rank().map(|rank| rank.due.kind)
    }

    /// When this queue may poll. `None` if another goes first.
    pub fn time_for(&self, kind: Kind, queue: &WaitQueue) -> Option<Instant> {
        let rank = self.rank(queue.odds(), Due::of(kind, queue));
        let is_next = self.first_rank().is_none_or(|first| rank <= first);
        is_next.then_some(rank.may_poll_at)
    }

    pub fn note_poll(&mut self, odds: Odds, now: Instant) {
        let spacing = Duration::from_secs(1) / self.rate;
        self.not_before = (self.not_before + spacing).max(now + spacing - TIMER_SLACK);
        self.groups[odds as usize].polled_at = Some(now);
    }

    /// The rate rises by one for each prompt "no server", and falls for each late or failed answer.
    /// There is no outcome if the attempt was cancelled.
    pub fn note_answer(&mut self, outcome: Option<&Outcome>, took: Duration) {
        let is_empty = matches!(outcome, Some(Outcome::Empty));
        if is_empty {
            self.round_trip = self.round_trip.min(took);
        }
        let is_prompt = took <= TWO_BATCHES.min(self.round_trip + PROMPT);
        let rate = match is_prompt && outcome.is_none_or(Outcome::is_healthy) {
            true => self.rate + u32::from(is_empty),
            false => self.rate - self.rate / RATE_FALLS_BY_ONE_IN,
        };
        self.rate = rate.min(self.rate_needed()).clamp(USUAL_RATE, TOP_RATE);
    }

    fn rate_needed(&self) -> u32 {
        let queues: usize = self.groups.iter().map(|group| group.queues.len()).sum();
        queues as u32 / ROUND_SECONDS
    }

    fn first_rank(&self) -> Option<Rank> {
        let first = |odds| Some(self.rank(odds, *self.groups[odds as usize].queues.first()?));
        let firsts = [Odds::Likely, Odds::Unknown, Odds::Unlikely].map(first);
        firsts.into_iter().flatten().min()
    }

    fn rank(&self, odds: Odds, due: Due) -> Rank {
        Rank {
            may_poll_at: due.at.max(self.not_before),
            group_polled_at: self.groups[odds as usize].polled_at,
            due,
        }
    }
}

impl Due {
    fn of(kind: Kind, queue: &WaitQueue) -> Self {
        Self {
            at: queue.poll_due,
            queue_number: queue.number,
            kind,
        }
    }
}
