//! A circuit breaker. It opens after several failures in a row, and then lets only an occasional
//! trial through until one succeeds.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Each trial that fails costs one player a slow call, so trials are rare. At this interval, a
/// cluster that has recovered is still back in use within 5 s.
const TRIAL_INTERVAL: Duration = Duration::from_secs(3);

/// An open breaker stops counting as failing once a trial has been due for this long. A standby
/// cluster gets no calls, so it would otherwise look failing for ever.
const EVIDENCE_LASTS: Duration = Duration::from_secs(60);

/// While the breaker is closed and calls succeed, they take no lock and write nothing.
#[derive(Debug)]
pub struct Breaker {
    threshold: u32,
    failures_in_a_row: AtomicU32,
    next_trial: Mutex<Option<Instant>>,
}

impl Breaker {
    pub fn new(threshold: u32) -> Self {
        Self {
            threshold,
            failures_in_a_row: AtomicU32::new(0),
            next_trial: Mutex::new(None),
        }
    }

    pub fn is_open(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= self.threshold
    }

    /// Whether the breaker is open, and its last failure or trial is recent enough to go by.
    pub fn is_failing(&self, now: Instant) -> bool {
        self.is_open()
            && self
                .next_trial
                .lock()
                .is_some_and(|at| now < at + EVIDENCE_LASTS)
    }

    /// Whether [`admit`](Self::admit) would say yes.
    pub fn would_admit(&self, now: Instant) -> bool {
        !self.is_open() || self.next_trial.lock().is_none_or(|at| now >= at)
    }

    /// Whether a call may go. While open, saying yes uses up the trial.
    pub fn admit(&self, now: Instant) -> bool {
        if !self.is_open() {
            return true;
        }
        let mut next_trial = self.next_trial.lock();
        let due = next_trial.is_none_or(|at| now >= at);
        if due {
            *next_trial = Some(now + TRIAL_INTERVAL);
        }
        due
    }

    /// Returns whether this closed the breaker.
    pub fn succeeded(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) != 0
            && self.failures_in_a_row.swap(0, Relaxed) >= self.threshold
    }

    /// Returns whether this opened the breaker. Later failures do not put the trial off:
    /// calls that were sent long ago keep timing out after the cluster has recovered.
    pub fn failed(&self, now: Instant) -> bool {
        let mut next_trial = self.next_trial.lock();
        let opened =
            !self.is_open() && self.failures_in_a_row.fetch_add(1, Relaxed) + 1 == self.threshold;
        if opened {
            *next_trial = Some(now + TRIAL_INTERVAL);
        }
        opened
    }
}
