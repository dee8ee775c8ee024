//! The callers that went away without a server, and will be back for one.
//!
//! A key shows which calls are one caller's. Without keys, one match that retries a refusal every
//! second looks like a new match every second. At first the cheaper reading is taken: the callers
//! are as few as the [`Refusals`] allow, and each wants one server. [`Shortages`] then finds out
//! whether that reading was right.
//!
//! All counts are in servers, as in the forecast.

use std::ops::Range;

use super::{
    Seconds,
    ledger::Try,
    refusals::{LEAST_GAP, LONGEST_PAUSE, Refusals},
    series::Series,
    shortage::{Pace, Shortages},
};

/// A caller with a key is waited for this much longer than any such caller has lately paused.
const KEYED_GRACE: Seconds = 2.0;
const LEAST_KEYED_PATIENCE: Seconds = 12.0;

#[derive(Clone, Debug, Default)]
pub struct Retries {
    /// The callers with a key that have not come back yet, by when they went away.
    keyed: Series,
    longest_keyed_pause: Seconds,
    /// How many callers without a key are taken to be coming back.
    keyless: f64,
    /// Every call without a key that went away lately. No more callers than that can be out.
    keyless_calls: Series,
    /// When callers that had been refused came back and got a server, or began to wait.
    came_back: Series,
    refusals: Refusals,
    /// The refusals whose callers have not been counted yet: the earliest arrival, and how many.
    uncounted: Option<(Seconds, f64)>,
    last_served: Seconds,
    shortages: Shortages,
}

impl Retries {
    pub fn callers(&self) -> f64 {
        self.keyed.total() + self.keyless
    }

    /// Servers a second that are wanted by callers who do not retry.
    pub fn believed_rate(&self) -> f64 {
        self.shortages.believed_rate
    }

    /// Whether refusals should no longer be taken for retries in the share served at once. That is so
    /// once they have gone on for longer than new servers should take, or have proved to be none.
    pub fn counts_every_call(&self) -> bool {
        self.shortages.is_outage || self.believed_rate() > 0.0
    }

    /// Notes calls that got a server or began to wait, or that have a key. Returns how many of them
    /// are new.
    pub fn come(&mut self, now: Seconds, calls: f64, attempt: Try) -> f64 {
        let is_retry = matches!(attempt, Try::Retry(_));
        (self.shortages).note_calls(now, now, if is_retry { 0.0 } else { calls });
        match attempt {
            Try::First => calls,
            Try::Retry(left) => {
                // After a longer pause the caller was thought to have given up, and is not listed.
                let pause = now - left.seconds();
                if pause < self.keyed_patience() + LEAST_GAP {
                    self.keyed.take(left.seconds(), calls);
                }
                if pause < LONGEST_PAUSE {
                    self.longest_keyed_pause = self.longest_keyed_pause.max(pause);
                }
                0.0
            }
            Try::Unknown => {
                let retries = self.keyless.min(calls);
                self.keyless -= retries;
                if retries > 0.0 {
                    self.came_back.add(now, retries);
                }
                match self.believed_rate() > 0.0 {
                    true => calls,
                    false => calls - retries,
                }
            }
        }
    }

    /// Notes calls that [came](Self::come), and went away without a server at `ended`.
    pub fn leave(&mut self, now: Seconds, ended: Seconds, calls: f64, has_key: bool) {
        if has_key {
            self.keyed.add(ended, calls);
        } else {
            self.keyless += calls;
            self.keyless_calls.add(now, calls);
        }
        self.shortages.note_departure(now);
        self.shortages.note_callers(now, self.callers());
    }

    /// Notes refused calls without a key. Their callers are counted later, many refusals at a time.
    pub fn refuse(&mut self, now: Seconds, time: Range<Seconds>, calls: f64) {
        let (since, uncounted) = self.uncounted.unwrap_or((time.start, 0.0));
        self.uncounted = Some((since.min(time.start), uncounted + calls));
        self.keyless_calls.add(now, calls);
        self.shortages.note_departure(now);
        self.shortages.note_calls(now, time.start, calls);
        self.refusals.add(time, calls);
    }

    /// Returns how many of the calls that were refused since the last time are from new callers.
    pub fn count_refused(&mut self, now: Seconds) -> f64 {
        let Some((since, calls)) = self.uncounted.take() else {
            return 0.0;
        };
        // Refusals are heard of late, so some of their callers may have been served meanwhile.
        let known = self.keyless + self.came_back.total_after(since);
        let new = (self.refusals.most_callers(since) - known).clamp(0.0, calls);
        self.keyless += new;
        self.shortages.note_callers(now, self.callers());
        // While a rate is believed, every served call counts as new, and these must not count twice.
        if self.believed_rate() > 0.0 { 0.0 } else { new }
    }

    /// Notes servers that calls took unseen by this replica. Returns how many were not for callers
    /// that it had refused.
    pub fn come_unseen(&mut self, now: Seconds, servers: f64) -> f64 {
        let new = self.come(now, servers, Try::Unknown);
        self.note_served(now, servers);
        new - self.keyed.take(now - LONGEST_PAUSE, new)
    }

    /// Returns how many more callers the refusals have turned out to be from.
    pub fn find_hidden_callers(&mut self, now: Seconds, call_size: f64) -> f64 {
        let Some(since) = self.refusals.update(now, call_size) else {
            return 0.0;
        };
        let callers = self.refusals.most_callers(since.max(self.last_served));
        let hidden = (callers - self.keyless).max(0.0);
        self.keyless += hidden;
        self.shortages.note_hidden_callers(hidden);
        hidden
    }

    pub fn note_served(&mut self, now: Seconds, calls: f64) {
        self.last_served = now;
        self.shortages.note_served(calls);
    }

    pub fn update(&mut self, now: Seconds, fleet: Pace) {
        self.keyed.forget_before(now - self.keyed_patience());
        self.keyless_calls.forget_before(now - LONGEST_PAUSE);
        self.came_back.forget_before(now - LONGEST_PAUSE);
        self.keyless = self.keyless.min(self.keyless_calls.total());
        self.shortages
            .update(now, fleet, self.refusals.shows_pause());
        if !self.shortages.is_refusing() {
            self.longest_keyed_pause = 0.0;
        }
    }

    fn keyed_patience(&self) -> Seconds {
        (self.longest_keyed_pause + KEYED_GRACE).max(LEAST_KEYED_PATIENCE)
    }
}
