//! Keeps calls away from something that keeps failing them, but for one trial now and then.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A trial that fails costs one player a slow call; this still brings a cluster back in 5 s.
const TRIAL_INTERVAL: Duration = Duration::from_secs(3);

/// A standby gets no calls, so nothing would ever close its breaker.
const EVIDENCE_LASTS: Duration = Duration::from_secs(60);

/// While closed, it takes no lock and writes nothing.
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

    /// For reports: it is open, and calls have wanted it lately.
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
