//! Which of a cluster's wait queues polls it next, and how soon.
//!
//! A bug in a caller can leave thousands of queues waiting for selectors that match nothing. They
//! must not keep a real queue from its server, but only a poll tells the two apart for sure. So:
//!
//! - The cluster gets fifty polls a second. They go round the [`Group`]s of queues that look alike,
//!   so a queue that differs from a flood does not wait behind it.
//! - The cluster gets more only while that is too few to reach every queue soon, and while it
//!   answers as fast as an idle allocator does. These go to the queue that has been due longest.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Kind, WaitQueue, likeness::Group};
use crate::routing::{
    Outcome,
    timing::{ONE_BATCH, TWO_BATCHES},
};

/// In polls a second.
const USUAL_RATE: u32 = 50;
const TOP_RATE: u32 = 500;
/// The rate rises until every queue is polled this often.
const SECONDS_TO_POLL_ALL: u32 = 3;
/// An answer that takes longer, besides its round trip, shows that requests are piling up. Agones
/// compares each selector with every server, so a large cluster cannot take the top rate.
const IDLE_ANSWER_TIME: Duration = ONE_BATCH.saturating_add(Duration::from_millis(100));
/// Each such answer takes one part in this many off the rate.
const RATE_FALLS_BY_ONE_IN: u32 = 10;
/// Every group takes a turn. So if there are more than this, coarse groups are used for a while.
const MAX_FINE_GROUPS: usize = 64;
const COARSE_SPELL: Duration = Duration::from_secs(60);
/// A poll that is up to this late keeps the schedule, so that late timers do not lower the rate.
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub struct Polls {
    /// The queues that have a call standing in them. No group here is empty.
    groups: HashMap<Group, BTreeSet<Due>>,
    groups_polled_at: HashMap<Group, Instant>,
    coarse_until: Instant,
    polls_sent: u64,
    rate: u32,
    /// The quickest answer so far, which hardly waited for its batch.
    round_trip: Duration,
    not_before: Instant,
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
            groups: HashMap::default(),
            groups_polled_at: HashMap::default(),
            coarse_until: now,
            polls_sent: 0,
            rate: USUAL_RATE,
            round_trip: TWO_BATCHES,
            not_before: now,
        }
    }

    /// The group to put a queue in. A flood with many mixes of common words has too many fine ones.
    pub fn fine_or_coarse(&mut self, group: Group, now: Instant) -> Group {
        if self.groups.len() > MAX_FINE_GROUPS {
            self.coarse_until = now + COARSE_SPELL;
        }
        match now < self.coarse_until {
            true => group.coarse(),
            false => group,
        }
    }

    pub fn insert(&mut self, kind: Kind, queue: &WaitQueue) {
        if queue.first().is_some() {
            (self.groups.entry(queue.group).or_default()).insert(Due::of(kind, queue));
        }
    }

    pub fn remove(&mut self, kind: Kind, queue: &WaitQueue) {
        if let Some(queues) = self.groups.get_mut(&queue.group) {
            queues.remove(&Due::of(kind, queue));
            if queues.is_empty() {
                self.groups.remove(&queue.group);
            }
        }
    }

    pub fn next(&self) -> Option<Kind> {
        self.first_rank().map(|rank| rank.due.kind)
    }

    /// When this queue may poll. `None` if another goes first.
    pub fn time_for(&self, kind: Kind, queue: &WaitQueue) -> Option<Instant> {
        let rank = self.rank(queue.group, Due::of(kind, queue));
        let is_next = self.first_rank().is_none_or(|first| rank <= first);
        is_next.then_some(rank.may_poll_at)
    }

    pub fn note_poll(&mut self, group: Group, now: Instant) {
        let spacing = Duration::from_secs(1) / self.rate;
        self.not_before = (self.not_before + spacing).max(now + spacing - TIMER_SLACK);
        // The times of groups that have gone are dropped only once there are many. A group also leaves
        // `groups` while its only queue polls, and without its time it would go first on its return.
        if self.groups_polled_at.len() > self.groups.len() + 4 * MAX_FINE_GROUPS {
            (self.groups_polled_at).retain(|group, _| self.groups.contains_key(group));
        }
        self.groups_polled_at.insert(group, now);
        self.polls_sent += 1;
    }

    /// The rate rises by one for each prompt "no server", and falls for each late or failed answer.
    /// There is no outcome if the attempt was cancelled.
    pub fn note_answer(&mut self, outcome: Option<&Outcome>, took: Duration) {
        let is_empty = matches!(outcome, Some(Outcome::Empty));
        if is_empty {
            self.round_trip = self.round_trip.min(took);
        }
        let is_prompt = took <= TWO_BATCHES.min(self.round_trip + IDLE_ANSWER_TIME);
        let rate = match is_prompt && outcome.is_none_or(Outcome::is_healthy) {
            true => self.rate + u32::from(is_empty),
            false => self.rate - self.rate / RATE_FALLS_BY_ONE_IN,
        };
        self.rate = rate.min(self.rate_needed()).clamp(USUAL_RATE, TOP_RATE);
    }

    fn rate_needed(&self) -> u32 {
        let queues: usize = self.groups.values().map(BTreeSet::len).sum();
        queues as u32 / SECONDS_TO_POLL_ALL
    }

    fn first_rank(&self) -> Option<Rank> {
        let firsts = self.groups.iter();
        (firsts.filter_map(|(group, queues)| Some(self.rank(*group, *queues.first()?)))).min()
    }

    fn rank(&self, group: Group, due: Due) -> Rank {
        // About fifty polls a second go to the group that was polled least recently.
        let goes_by_group = (self.polls_sent).is_multiple_of((self.rate / USUAL_RATE).into());
        let group_polled_at = self.groups_polled_at.get(&group).copied();
        Rank {
            may_poll_at: due.at.max(self.not_before),
            group_polled_at: group_polled_at.filter(|_| goes_by_group),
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
