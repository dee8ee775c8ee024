//! A waiting call's side of one queue. Its ticket and its attempt leave the queue when they are
//! dropped, so a call that ends in any way holds nobody up.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::MutexGuard;
use tokio::{sync::Notify, time::Instant};

use super::{Availability, Kind, Position, State, Turn, WaitQueue, Words};
use crate::routing::{
    Outcome,
    timing::{OVERDUE, TWO_BATCHES},
};

pub struct Ticket {
    hold: Hold,
    position: Position,
    counts_as_waiting: bool,
    is_enqueued: bool,
}

/// One running attempt of a waiting call. The queue learns from how it ends.
pub struct QueuedAttempt {
    hold: Hold,
    began: Instant,
    outcome: Option<Outcome>,
}

/// Keeps a queue from being forgotten.
struct Hold {
    availability: Arc<Availability>,
    kind: Kind,
}

impl Ticket {
    pub fn new(availability: &Arc<Availability>, kind: Kind, position: Position) -> Self {
        Self {
            hold: Hold::new(availability, kind),
            position,
            counts_as_waiting: false,
            is_enqueued: false,
        }
    }

    pub fn is_from(&self, availability: &Arc<Availability>) -> bool {
        Arc::ptr_eq(&self.hold.availability, availability)
    }

    /// Whether the cluster has lately had too few servers for calls that are still waiting.
    pub fn has_backlog(&self, now: Instant) -> bool {
        self.hold.read(|_, queue| {
            // In a flood of other queues, this one's last "no server" can be many seconds old.
            let is_empty = queue.empty_at > queue.served_at || within(queue.empty_at, OVERDUE, now);
            let is_draining = queue.first().is_some() && within(queue.served_at, OVERDUE, now);
            queue.waiting_calls > 0 && is_empty || is_draining
        })
    }

    /// Whether the cluster has just said "no server", or that is its last word since `arrived`.
    pub fn was_empty(&self, arrived: Instant, now: Instant) -> bool {
        self.hold.read(|_, queue| {
            let is_last_word = queue.empty_at >= queue.served_at.max(Some(arrived));
            is_last_word || within(queue.empty_at, OVERDUE, now)
        })
    }

    /// Whether "no server" is the cluster's last word, and so recent that asking is pointless.
    pub fn is_empty_now(&self, now: Instant) -> bool {
        self.hold.read(|_, queue| {
            queue.empty_at >= queue.served_at && within(queue.empty_at, TWO_BATCHES, now)
        })
    }

    /// When this call may ask. `None` if others are ahead; it is woken once they are not.
    pub fn turn_at(&self, now: Instant) -> Option<Instant> {
        self.hold.read(|state, queue| match queue.first() {
            Some(first) if first < self.position => None,
            _ if queue.has_free_turns() => Some(now),
            _ => state.polls.time_for(self.hold.kind, queue),
        })
    }

    /// From now on, newcomers see that this call is waiting, even while it is at another cluster.
    pub fn count_as_waiting(&mut self, words: &Words) {
        if !std::mem::replace(&mut self.counts_as_waiting, true) {
            self.hold.availability.waiting.fetch_add(1, Relaxed);
            (self.hold.state()).add_waiting_call(self.hold.kind, words, Instant::now());
        }
    }

    /// Stands in the queue. `wake` is notified when the call's turn may have come. A waiting call
    /// does this at least once a second, which keeps the queue's group up to date.
    pub fn enter(&mut self, wake: &Arc<Notify>) {
        self.hold.state().regroup(self.hold.kind, Instant::now());
        if !std::mem::replace(&mut self.is_enqueued, true) {
            (self.hold).edit(|queue, _| queue.enter(self.position, wake.clone()));
        }
    }

    pub fn leave(&mut self) {
        if std::mem::take(&mut self.is_enqueued) {
            self.hold.edit(|queue, now| queue.leave(self.position, now));
        }
    }

    /// With `has_turn`, the attempt uses up a free turn if there is one, and otherwise the poll.
    pub fn begin_attempt(&self, has_turn: bool, now: Instant) -> QueuedAttempt {
        let hold = Hold::new(&self.hold.availability, self.hold.kind);
        let mut state = hold.state();
        let queue = &state.queues[&hold.kind];
        let group = queue.group;
        let turn = match has_turn {
            false => Turn::None,
            true if queue.has_free_turns() => Turn::Free,
            true => Turn::Poll,
        };
        if turn == Turn::Poll {
            state.polls.note_poll(group, now);
        }
        state.edit(hold.kind, now, |queue| queue.begin_attempt(turn, now));
        drop(state);
        QueuedAttempt {
            hold,
            began: now,
            outcome: None,
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave();
        if self.counts_as_waiting {
            self.hold.availability.waiting.fetch_sub(1, Relaxed);
            (self.hold.state()).remove_waiting_call(self.hold.kind, Instant::now());
        }
    }
}

impl QueuedAttempt {
    pub fn end(mut self, outcome: &Outcome) {
        // A request that ran out of time before it was sent says nothing about the cluster.
        self.outcome = (!matches!(outcome, Outcome::TooLate)).then(|| outcome.clone());
    }
}

impl Drop for QueuedAttempt {
    fn drop(&mut self) {
        let (mut state, now, outcome) = (self.hold.state(), Instant::now(), self.outcome.as_ref());
        state.polls.note_answer(outcome, now - self.began);
        state.edit(self.hold.kind, now, |queue| {
            queue.end_attempt(self.began, outcome, now);
        });
    }
}

impl Hold {
    fn new(availability: &Arc<Availability>, kind: Kind) -> Self {
        let availability = availability.clone();
        let hold = Self { availability, kind };
        hold.edit(|queue, _| queue.holds += 1);
        hold
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.availability.state.lock()
    }

    fn read<T>(&self, read: impl FnOnce(&State, &WaitQueue) -> T) -> T {
        let state = self.state();
        read(&state, &state.queues[&self.kind])
    }

    fn edit(&self, change: impl FnOnce(&mut WaitQueue, Instant)) {
        let now = Instant::now();
        (self.state()).edit(self.kind, now, |queue| change(queue, now));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.edit(|queue, _| queue.holds -= 1);
    }
}

pub(super) fn within(at: Option<Instant>, time: Duration, now: Instant) -> bool {
    at.is_some_and(|at| now < at + time)
}
