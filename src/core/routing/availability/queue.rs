//! The calls that wait for one kind of server in one cluster, and how many of them may ask for it.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use super::{
    Position,
    likeness::{Group, Traits},
    ticket::within,
};
use crate::routing::{
    Outcome,
    timing::{BURST_ANSWER, OVERDUE},
};

/// Short enough for a poll to land in every batch.
const POLL_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// How long a poll is kept for a first call that is away at another cluster.
const POLL_KEPT: Duration = Duration::from_millis(100);
/// About what an allocator serves in a second.
const MAX_TURNS: usize = 256;
/// Each server gives the queue further free turns. The first server after a miss gives this many.
const TURNS_FOR_THE_FIRST: usize = 4;
/// A later one gives this many, and so does any that came while another attempt missed.
const TURNS_IN_A_TRICKLE: usize = 2;
/// From this many servers in a row on, the cluster is taken to have plenty.
const PLENTY: usize = 4;
const TURNS_IN_PLENTY: usize = 40;

/// What lets an attempt ask the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// The call has not queued, or is making its last try.
    None,
    Free,
    Poll,
}

pub struct WaitQueue {
    /// Queues are numbered as they are made, and of two that are due together the older goes first.
    pub number: u64,
    /// The calls that could take a turn now. One that is busy with an attempt is not among them,
    /// and so holds nobody up.
    calls: BTreeMap<Position, Arc<Notify>>,
    /// The calls that wait for this kind, including those that are busy with an attempt.
    pub waiting_calls: usize,
    /// It has these while any call waits for this kind.
    pub traits: Option<Traits>,
    pub group: Group,
    /// The queue is not forgotten while a ticket or a running attempt holds it.
    pub holds: usize,
    /// How many calls may ask without waiting for a poll.
    free_turns: usize,
    attempts_running: usize,
    pub poll_due: Instant,
    /// When the poll that is running began.
    polled_at: Option<Instant>,
    pub heard_at: Instant,
    pub empty_at: Option<Instant>,
    pub served_at: Option<Instant>,
    servers_in_a_row: usize,
    /// From when the next probe is due to when calls stop going elsewhere first.
    pub deferral: Option<Range<Instant>>,
}

impl WaitQueue {
    pub fn new(number: u64, now: Instant) -> Self {
        Self {
            number,
            calls: BTreeMap::new(),
            waiting_calls: 0,
            traits: None,
            group: Group::default(),
            holds: 0,
            free_turns: 0,
            attempts_running: 0,
            poll_due: now,
            polled_at: None,
            heard_at: now,
            empty_at: None,
            served_at: None,
            servers_in_a_row: 0,
            deferral: None,
        }
    }

    pub fn first(&self) -> Option<Position> {
        self.calls.keys().next().copied()
    }

    pub fn wake_first(&self) {
        if let Some(first) = self.calls.values().next() {
            first.notify_one();
        }
    }

    pub fn has_free_turns(&self) -> bool {
        self.free_turns > 0 && self.attempts_running < MAX_TURNS
    }

    pub fn enter(&mut self, position: Position, wake: Arc<Notify>) {
        self.calls.insert(position, wake);
    }

    pub fn leave(&mut self, position: Position, now: Instant) {
        if self.first() == Some(position) {
            // Where clusters answer fast, the first call is back at once. Keeping the poll for it
            // means that servers go strictly in order.
            let latest = self.heard_at + POLL_PAUSE + POLL_KEPT;
            self.poll_due = self.poll_due.max(latest.min(now + POLL_KEPT));
        }
        self.calls.remove(&position);
    }

    pub fn begin_attempt(&mut self, turn: Turn, now: Instant) {
        match turn {
            Turn::None => {}
            Turn::Free => self.free_turns -= 1,
            // A poll that hangs must not hold up the next one for long.
            Turn::Poll => (self.polled_at, self.poll_due) = (Some(now), now + BURST_ANSWER),
        }
        self.attempts_running += 1;
    }

    /// There is no outcome if the attempt was cancelled, or if the call has another part of its
    /// request to send.
    pub fn end_attempt(&mut self, began: Instant, outcome: Option<&Outcome>, now: Instant) {
        self.attempts_running -= 1;
        self.heard_at = now;
        self.polled_at.take_if(|at| *at == began);
        if self.polled_at.is_none() {
            let has_failed = outcome.is_some_and(|outcome| !outcome.is_healthy());
            let pause = if has_failed {
                PAUSE_AFTER_FAILURE
            } else {
                POLL_PAUSE
            };
            self.poll_due = now + pause;
        }
        let was_lately_empty = within(self.empty_at, OVERDUE, now);
        match outcome {
            // Turns that nobody is waiting for would pile up, and be spent on an empty cluster.
            Some(Outcome::Allocated(_)) if self.waiting_calls == 0 && !was_lately_empty => {}
            Some(Outcome::Allocated(_)) => {
                self.servers_in_a_row += 1;
                let has_run_dry_meanwhile =
                    self.empty_at.is_some_and(|at| at + POLL_PAUSE / 2 > began);
                let more = match self.servers_in_a_row {
                    _ if has_run_dry_meanwhile => TURNS_IN_A_TRICKLE,
                    1 => TURNS_FOR_THE_FIRST,
                    2..PLENTY => TURNS_IN_A_TRICKLE,
                    _ => TURNS_IN_PLENTY,
                };
                self.free_turns = MAX_TURNS.min(self.free_turns + more);
            }
            // A miss cancels the free turns, unless a server came in the same batch.
            _ if self.served_at.is_none_or(|at| at + POLL_PAUSE < now) => self.free_turns = 0,
            _ => {}
        }
        if matches!(outcome, Some(Outcome::Empty)) {
            self.servers_in_a_row = 0;
        }
    }
}
