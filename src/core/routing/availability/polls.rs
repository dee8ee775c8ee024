//! Which of a cluster's wait queues polls it next.
//!
//! A cluster gets fifty polls a second, and they go to the queue that has been due longest. With
//! very many queues, each would then be polled too seldom. Nothing tells for sure a selector that
//! will never match from one whose servers are about to start. So every third poll is kept for the
//! *favourites*: the few queues that are most likely to be real.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::{Kind, ServedKinds, WaitQueue};

const SPACING: Duration = Duration::from_millis(20);
const FAVOURITES_LAST: Duration = Duration::from_secs(1);
const FAVOURITES_GET_ONE_POLL_IN: u64 = 3;
/// How many queues are favourites for their merits.
const MOST_PROMISING: usize = 24;
/// How many of both the oldest and the newest queues are, because they came before or after a flood.
const AT_EACH_END: usize = 4;

/// When a queue's poll is due, its number, and its kind.
type Due = (Instant, u64, Kind);

pub struct Polls {
    /// The queues that have a call standing in them, by when their poll is due.
    due: BTreeSet<Due>,
    /// The favourites among those.
    favourites_due: BTreeSet<Due>,
    favourites: HashSet<Kind>,
    pick_again_at: Instant,
    made: u64,
    not_before: Instant,
}

impl Polls {
    pub fn new(now: Instant) -> Self {
        Self {
            due: BTreeSet::new(),
            favourites_due: BTreeSet::new(),
            favourites: HashSet::default(),
            pick_again_at: now,
            made: 0,
            not_before: now,
        }
    }

    pub fn insert(&mut self, kind: Kind, queue: &WaitQueue) {
        if queue.first().is_some() {
            self.due.insert((queue.poll_due, queue.number, kind));
            if self.favourites.contains(&kind) {
                self.favourites_due
                    .insert((queue.poll_due, queue.number, kind));
            }
        }
    }

    pub fn remove(&mut self, kind: Kind, queue: &WaitQueue) {
        self.due.remove(&(queue.poll_due, queue.number, kind));
        self.favourites_due
            .remove(&(queue.poll_due, queue.number, kind));
    }

    pub fn next(&self) -> Option<Kind> {
        self.first_rank().map(|(.., (.., kind))| kind)
    }

    /// When this queue may poll. `None` if another goes first.
    pub fn time_for(&self, kind: Kind, queue: &WaitQueue) -> Option<Instant> {
        let rank = self.rank(&(queue.poll_due, queue.number, kind));
        let is_next = self.first_rank().is_none_or(|first| rank <= first);
        is_next.then_some(rank.0)
    }

    pub fn note_poll(&mut self, now: Instant) {
        self.not_before = now + SPACING;
        self.made += 1;
    }

    /// Does its work once a second at most, because it looks at every queue.
    pub fn pick_favourites(
        &mut self,
        queues: &HashMap<Kind, WaitQueue>,
        served: &ServedKinds,
        now: Instant,
    ) {
        if now < self.pick_again_at || self.due.is_empty() {
            return;
        }
        self.pick_again_at = now + FAVOURITES_LAST;
        let mut wanted = Vec::from_iter(queues.iter().filter(|(_, queue)| queue.waiting > 0));
        wanted.sort_unstable_by_key(|(_, queue)| (queue.formed_at, queue.number));
        let ends = (wanted.iter().take(AT_EACH_END)).chain(wanted.iter().rev().take(AT_EACH_END));
        self.favourites = ends.map(|(kind, _)| **kind).collect();

        // A flood usually comes from an id in a selector, so its queues all have one shape.
        let mut of_shape = HashMap::<_, usize>::default();
        wanted
            .iter()
            .for_each(|(_, queue)| *of_shape.entry(queue.shape).or_default() += 1);
        wanted.sort_by_cached_key(|(kind, queue)| {
            let is_new = served.last(**kind).is_none();
            (
                is_new,
                of_shape[&queue.shape],
                Reverse(queue.waiting),
                Reverse(queue.formed_at),
            )
        });
        (self.favourites).extend(wanted.iter().take(MOST_PROMISING).map(|(kind, _)| **kind));

        let due = self.due.iter().copied();
        self.favourites_due = (due.filter(|(.., kind)| self.favourites.contains(kind))).collect();
    }

    fn first_rank(&self) -> Option<(Instant, bool, Due)> {
        let firsts = [self.due.first(), self.favourites_due.first()];
        firsts.into_iter().flatten().map(|due| self.rank(due)).min()
    }

    /// The lowest rank polls first. It begins with the time at which that poll may go.
    fn rank(&self, due @ &(at, _, kind): &Due) -> (Instant, bool, Due) {
        let goes_ahead =
            self.made.is_multiple_of(FAVOURITES_GET_ONE_POLL_IN) && self.favourites.contains(&kind);
        (at.max(self.not_before), !goes_ahead, *due)
    }
}
