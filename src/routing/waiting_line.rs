//! Whose turn it is among the calls that wait for the same kind of server.
//!
//! While the clusters are empty, only the first call asks them. Once servers appear, the front
//! of the line widens with each success, so that a long line drains in a few round trips.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// The first few servers go strictly in order; after that, a call may pass a few neighbours.
const SUCCESSES_PER_EXTRA_TURN: usize = 3;
const MAX_TURNS: usize = 256;
/// Longer than a round over several healthy clusters; a front that takes longer is stuck on a bad one.
const EMPTY_HOLDS_FOR: Duration = Duration::from_secs(3);

/// `W` is whatever wakes a waiting call.
#[derive(Debug)]
pub struct WaitingLine<W> {
    calls: BTreeMap<u64, W>,
    next_ticket: u64,
    /// Since the last "empty". `None` until there has been one: nobody is held back.
    successes: Option<usize>,
    empty_at: Option<Instant>,
}

impl<W> Default for WaitingLine<W> {
    fn default() -> Self {
        Self {
            calls: BTreeMap::new(),
            next_ticket: 0,
            successes: None,
            empty_at: None,
        }
    }
}

impl<W> WaitingLine<W> {
    pub fn join(&mut self, waker: W) -> u64 {
        self.next_ticket += 1;
        self.calls.insert(self.next_ticket, waker);
        self.next_ticket
    }

    pub fn leave(&mut self, ticket: u64, got_server: bool) {
        self.calls.remove(&ticket);
        if let Some(successes) = self.successes.as_mut().filter(|_| got_server) {
            *successes += 1;
        }
    }

    pub fn found_empty(&mut self, now: Instant) {
        (self.successes, self.empty_at) = (Some(0), Some(now));
    }

    /// Whether the front's last "empty" can stand for a call that has not asked itself.
    pub fn is_freshly_empty(&self, now: Instant) -> bool {
        self.successes == Some(0) && self.empty_at.is_some_and(|at| now < at + EMPTY_HOLDS_FOR)
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_turn(&self, ticket: u64) -> bool {
        self.successes.is_none() || self.front().any(|(&holder, _)| holder == ticket)
    }

    /// The calls to wake after one has left.
    pub fn front(&self) -> impl Iterator<Item = (&u64, &W)> {
        let turns = self
            .successes
            .map_or(0, |successes| 1 + successes / SUCCESSES_PER_EXTRA_TURN);
        self.calls.iter().take(turns.min(MAX_TURNS))
    }
}
