//! What one cluster has lately said about each kind of server, and who is waiting for one.
//!
//! Agones takes as long to say "no server" as to allocate one, so this replica remembers it. Calls
//! that do not wait then try other clusters first. Calls that wait form one queue for each kind:
//!
//! - While the cluster is empty, only the first call in a queue polls it.
//! - Each server that a queue gets gives further calls a turn. So a long queue drains in a few
//!   batches, and a trickle of servers is taken as it comes.
//! - All the queues of a cluster share one rate of polls.

mod likeness;
mod polls;
mod queue;
mod ticket;

use std::{
    collections::BTreeSet,
    num::NonZeroUsize,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{
    likeness::WordCounts,
    polls::Polls,
    queue::{Turn, WaitQueue},
};
pub use self::{
    likeness::Words,
    ticket::{QueuedAttempt, Ticket},
};

/// How many kinds are remembered besides those that calls are waiting for.
const MAX_IDLE_KINDS: usize = 256;
const MAX_SERVED_KINDS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A deferral lasts this much longer than it was asked to, so that one call probes the cluster
/// before all of them come back.
const GRACE: Duration = Duration::from_secs(2);

/// A hash that is equal for attempts that would find the same servers.
pub type Kind = u64;

/// A call's position in every queue: when it first came, and a tie-breaker.
pub type Position = (Instant, u64);

/// The queue that polls next, when it is due, and its first call.
type Poller = (Kind, Instant, Option<Position>);

pub struct Availability {
    /// While this is false, a call that does not wait takes no lock and hashes no selector.
    defers_any: AtomicBool,
    /// How many tickets count as waiting, in all the queues.
    waiting: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    queues: HashMap<Kind, WaitQueue>,
    queues_made: u64,
    /// The queues that no ticket or attempt holds, by when the cluster last answered for them.
    idle: BTreeSet<(Instant, Kind)>,
    word_counts: WordCounts,
    polls: Polls,
    /// The poller that was last woken.
    poller: Option<Poller>,
    /// When the cluster last gave a server of each kind. This is kept apart from the queues, so that
    /// a flood of new kinds cannot evict it.
    served: LruCache<Kind, Instant>,
    deferrals_end: Instant,
}

impl Availability {
    pub fn new(now: Instant) -> Self {
        Self {
            defers_any: AtomicBool::new(false),
            waiting: AtomicUsize::new(0),
            state: Mutex::new(State {
                queues: HashMap::default(),
                queues_made: 0,
                idle: BTreeSet::new(),
                word_counts: WordCounts::default(),
                polls: Polls::new(now),
                poller: None,
                served: LruCache::sparse(MAX_SERVED_KINDS),
                deferrals_end: now,
            }),
        }
    }

    /// The cluster has said "no server". Calls are to go elsewhere first for `defer_for`.
    pub fn note_empty(&self, kind: Kind, now: Instant, defer_for: Duration) {
        let mut state = self.state.lock();
        let deferral = (!defer_for.is_zero())
            .then(|| now + defer_for.min(PROBE_INTERVAL)..now + defer_for + GRACE);
        if let Some(deferral) = &deferral {
            state.deferrals_end = state.deferrals_end.max(deferral.end);
            self.defers_any.store(true, Relaxed);
        }
        state.edit(kind, now, |queue| {
            (queue.heard_at, queue.empty_at, queue.deferral) = (now, Some(now), deferral);
        });
    }

    /// The cluster has given a server.
    pub fn note_served(&self, kind: Kind, now: Instant) {
        let mut state = self.state.lock();
        state.served.put(kind, now);
        if let Some(queue) = state.queues.get_mut(&kind) {
            (queue.served_at, queue.deferral) = (Some(now), None);
        }
    }

    /// While this is false, no queue has a backlog.
    pub fn has_waiting_calls(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    pub fn last_served(&self, kind: Kind) -> Option<Instant> {
        self.state.lock().served.peek(&kind).copied()
    }

    /// Whether calls for some kind are being sent elsewhere first.
    pub fn defers_any(&self) -> bool {
        self.defers_any.load(Relaxed)
    }

    /// Whether this call should try other clusters first. Once a second the answer is no, and that
    /// call finds out whether the cluster has refilled.
    pub fn defers(&self, kind: Kind, now: Instant) -> bool {
        let mut state = self.state.lock();
        if now >= state.deferrals_end {
            self.defers_any.store(false, Relaxed);
        }
        let queue = state.queues.get_mut(&kind);
        let Some(deferral) = queue.and_then(|queue| queue.deferral.as_mut()) else {
            return false;
        };
        let is_probe = now >= deferral.start;
        if is_probe {
            deferral.start = now + PROBE_INTERVAL;
        }
        !is_probe && now < deferral.end
    }
}

impl State {
    /// Changes a queue, keeps the indexes in step, and wakes the calls whose turn may have come.
    fn edit(&mut self, kind: Kind, now: Instant, change: impl FnOnce(&mut WaitQueue)) {
        let queue = (self.queues.entry(kind)).or_insert_with(|| {
            self.queues_made += 1;
            WaitQueue::new(self.queues_made, now)
        });
        self.idle.remove(&(queue.heard_at, kind));
        self.polls.remove(kind, queue);
        change(queue);
        self.polls.insert(kind, queue);
        if queue.has_free_turns() {
            queue.wake_first();
        }
        if queue.holds == 0 {
            self.idle.insert((queue.heard_at, kind));
        }
        if self.idle.len() > MAX_IDLE_KINDS
            && let Some((_, oldest)) = self.idle.pop_first()
        {
            self.queues.remove(&oldest);
        }
        self.wake_new_poller();
    }

    fn add_waiting_call(&mut self, kind: Kind, words: &Words, now: Instant) {
        let is_first = self.queues[&kind].waiting_calls == 0;
        let was_served = self.served.contains(&kind);
        let traits = is_first.then(|| self.word_counts.add(words, was_served, now));
        self.edit(kind, now, |queue| {
            queue.traits = traits.or(queue.traits.take());
            queue.waiting_calls += 1;
        });
    }

    fn remove_waiting_call(&mut self, kind: Kind, now: Instant) {
        let mut traits = None;
        self.edit(kind, now, |queue| {
            queue.waiting_calls -= 1;
            traits = queue.traits.take_if(|_| queue.waiting_calls == 0);
        });
        if let Some(traits) = traits {
            self.word_counts.remove(&traits);
        }
    }

    /// A queue's group goes out of date as other queues come and go.
    fn regroup(&mut self, kind: Kind, now: Instant) {
        let queue = &self.queues[&kind];
        let group =
            (queue.traits.as_ref()).map(|it| self.word_counts.group(it, queue.waiting_calls));
        let group = group.map(|group| self.polls.fine_or_coarse(group, now));
        if let Some(group) = group.filter(|group| *group != queue.group) {
            self.edit(kind, now, |queue| queue.group = group);
        }
    }

    fn wake_new_poller(&mut self) {
        let next = self.polls.next().map(|kind| (kind, &self.queues[&kind]));
        let poller = next.map(|(kind, queue)| (kind, queue.poll_due, queue.first()));
        if std::mem::replace(&mut self.poller, poller) != poller
            && let Some((_, queue)) = next
        {
            queue.wake_first();
        }
    }
}
