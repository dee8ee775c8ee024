//! The callers that went away without a server, and will be back for one.
//!
//! A key shows which calls are one caller's. Without keys, one match that retries a refusal every
//! second looks like a new match every second. At first the cheaper reading is taken: the callers
//! are as few as the [`Refusals`] allow, and each wants one server. When they have had those servers
//! and the calls still go on at the same rate, the callers were not retrying, and that rate is
//! believed.
//!
//! All counts are in servers, as in the forecast.

use std::ops::Range;

use super::{
    Seconds,
    ledger::Try,
    refusals::{LEAST_GAP, LONGEST_PAUSE, Refusals},
    series::Series,
};

/// A caller with a key is waited for this much longer than any such caller has lately paused, and
/// at least for the first of these.
const KEYED_PATIENCE: (Seconds, Seconds) = (12.0, 2.0);
/// Early in a shortage, few retries have piled up. That is a quarter of a start-up, and at least this.
const LEAST_ONSET: Seconds = 3.0;
/// Serving callers that retry takes at least this part off the calls.
const LEAST_RELIEF: f64 = 0.12;
/// A rate is believed only just after a call, since the last retries can come late and then stop.
const CALLS_GO_ON_WITHIN: Seconds = 1.5;
/// A believed rate stands for this many horizons. By then served calls show the rate themselves.
const BELIEVED_HORIZONS: f64 = 3.0;
/// It ends sooner after a silence in which this many calls should have come.
const REFUTING_CALLS: f64 = 7.0;

#[derive(Clone, Debug, Default)]
pub struct Retries {
    /// The callers with a key that have not come back yet, by when they went away.
    keyed: Series,
    longest_keyed_pause: Seconds,
    /// How many callers without a key are taken to be coming back.
    keyless: f64,
    /// Every call without a key that went away lately. No more callers than that can be out.
    keyless_calls: Series,
    refusals: Refusals,
    /// The refusals whose callers have not been counted yet: the earliest arrival, and how many.
    uncounted: Option<(Seconds, f64)>,
    shortage: Option<Shortage>,
    /// Servers a second that new callers want, and until when that is believed.
    believed: (f64, Seconds),
    last_call: Seconds,
    last_served: Seconds,
    /// From when to when calls have been going away without a pause.
    refusing: Option<(Seconds, Seconds)>,
    is_outage: bool,
    onset: Seconds,
}

/// A time in which callers keep going away without a server.
#[derive(Clone, Debug)]
struct Shortage {
    since: Seconds,
    /// If not, retries had piled up before it began.
    follows_a_pause: bool,
    /// Every call since then, but for retries that a key shows.
    calls: f64,
    calls_at_onset: f64,
    served: f64,
    /// The most that were retrying at once during the onset.
    first_callers: f64,
    /// When the first callers had been served, and `calls` at that time.
    relieved: Option<(Seconds, f64)>,
}

impl Retries {
    pub fn callers(&self) -> f64 {
        self.keyed.total() + self.keyless
    }

    /// Servers a second that are wanted by callers who do not retry.
    pub fn believed_rate(&self) -> f64 {
        self.believed.0
    }

    /// Whether refusals should no longer be taken for retries in the share served at once. That is so
    /// once they have gone on for longer than new servers should take, or have proved to be none.
    pub fn counts_every_call(&self) -> bool {
        self.is_outage || self.believed.0 > 0.0
    }

    /// Notes calls that got a server or began to wait, or that have a key. Returns how many of them
    /// are new.
    pub fn come(&mut self, now: Seconds, calls: f64, attempt: Try) -> f64 {
        let is_retry = matches!(attempt, Try::Retry(_));
        self.note_calls(now, if is_retry { 0.0 } else { calls });
        match attempt {
            Try::First => calls,
            Try::Retry(left) => {
                // After a longer pause, this caller was thought to have given up.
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
                match self.believed.0 > 0.0 {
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
        self.note_departure(now);
        self.note_callers(now);
        self.last_call = now;
    }

    /// Notes refused calls without a key. Their callers are counted later, many refusals at a time.
    pub fn refuse(&mut self, now: Seconds, time: Range<Seconds>, calls: f64) {
        let (since, uncounted) = self.uncounted.unwrap_or((time.start, 0.0));
        self.uncounted = Some((since.min(time.start), uncounted + calls));
        self.keyless_calls.add(now, calls);
        self.note_departure(now);
        // Calls from before a fleet's first review are counted late, and must not look like its rate.
        let is_late = (self.shortage.as_ref()).is_some_and(|it| time.start < it.since - LEAST_GAP);
        self.note_calls(now, if is_late { 0.0 } else { calls });
        self.refusals.add(time, calls);
    }

    /// Returns how many of the calls that were refused since the last time are from new callers.
    pub fn count_refused(&mut self, now: Seconds) -> f64 {
        let Some((since, calls)) = self.uncounted.take() else {
            return 0.0;
        };
        let new = (self.refusals.most_callers(since) - self.keyless).clamp(0.0, calls);
        self.keyless += new;
        self.note_callers(now);
        // While a rate is believed, every served call counts as new, and these must not count twice.
        if self.believed.0 > 0.0 { 0.0 } else { new }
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
        // Serving only some of the callers would hardly make the calls fewer.
        if let Some(shortage) = self.shortage.as_mut().filter(|_| hidden > 0.0) {
            shortage.first_callers += hidden;
            shortage.relieved = None;
        }
        hidden
    }

    pub fn note_served(&mut self, now: Seconds, calls: f64) {
        self.last_served = now;
        if let Some(shortage) = &mut self.shortage {
            shortage.served += calls;
        }
    }

    /// `has_ready` is whether the fleet has Ready servers. More would not help calls that are refused
    /// beside those.
    pub fn update(&mut self, now: Seconds, fleet: Pace, has_ready: bool) {
        self.onset = (fleet.startup / 4.0).max(LEAST_ONSET);
        self.keyed.forget_before(now - self.keyed_patience());
        self.keyless_calls.forget_before(now - LONGEST_PAUSE);
        self.keyless = self.keyless.min(self.keyless_calls.total());
        if (self
            .refusing
            .take_if(|(_, last)| now > *last + LONGEST_PAUSE))
        .is_some()
        {
            self.longest_keyed_pause = 0.0;
        }
        self.is_outage =
            (self.refusing).is_some_and(|(since, _)| now > since + 1.5 * fleet.horizon);
        // Callers that never retry can be far apart, and must still be seen as one shortage.
        if now > self.last_call + LONGEST_PAUSE.max(fleet.startup) {
            self.shortage = None;
        }
        let silence = now - self.last_call;
        let missing_calls = self.believed.0 * silence / fleet.call_size;
        if now > self.believed.1 || silence > self.onset && missing_calls > REFUTING_CALLS {
            self.believed.0 = 0.0;
        }
        let Some(shortage) = &mut self.shortage else {
            return;
        };
        if shortage.served >= shortage.first_callers - 1e-6 && now >= shortage.since + fleet.startup
        {
            shortage.relieved.get_or_insert((now, shortage.calls));
        }
        let Some((relieved_at, _)) = shortage.relieved else {
            return;
        };
        let would_help = !has_ready || self.refusing.is_none_or(|(_, last)| last < relieved_at);
        if let Some(rate) = shortage
            .rate_of_new_callers(now, fleet, self.onset)
            .filter(|_| would_help && silence < CALLS_GO_ON_WITHIN)
        {
            if rate > self.believed.0 {
                self.believed = (rate, now + BELIEVED_HORIZONS * fleet.horizon);
            }
            self.shortage = None;
        } else if now > relieved_at + fleet.horizon {
            self.shortage = None;
        }
    }

    fn keyed_patience(&self) -> Seconds {
        (self.longest_keyed_pause + KEYED_PATIENCE.1).max(KEYED_PATIENCE.0)
    }

    fn note_calls(&mut self, now: Seconds, calls: f64) {
        self.last_call = now;
        if let Some(shortage) = &mut self.shortage {
            shortage.calls += calls;
            if now < shortage.since + self.onset.max(LEAST_ONSET) {
                shortage.calls_at_onset += calls;
            }
        }
    }

    fn note_departure(&mut self, now: Seconds) {
        let follows_a_pause = self.refusing.is_none();
        self.refusing.get_or_insert((now, now)).1 = now;
        self.shortage.get_or_insert(Shortage {
            since: now,
            follows_a_pause,
            calls: 0.0,
            calls_at_onset: 0.0,
            served: 0.0,
            first_callers: 0.0,
            relieved: None,
        });
    }

    fn note_callers(&mut self, now: Seconds) {
        let callers = self.callers();
        if let Some(shortage) = &mut self.shortage
            && now < shortage.since + self.onset.max(LEAST_ONSET)
        {
            shortage.first_callers = shortage.first_callers.max(callers);
        }
    }
}

/// What [`Retries`] needs to know of its fleet.
#[derive(Clone, Copy)]
pub struct Pace {
    pub startup: Seconds,
    pub horizon: Seconds,
    /// The part of a server that one call wants.
    pub call_size: f64,
}

impl Shortage {
    /// `None` while serving the callers may have made the calls fewer, as it does for retries.
    fn rate_of_new_callers(&self, now: Seconds, fleet: Pace, onset: Seconds) -> Option<f64> {
        let (relieved_at, calls_before) = self.relieved?;
        let (time_after, calls_after) = (now - relieved_at, self.calls - calls_before);
        let deviation = |calls: f64| (calls * fleet.call_size).sqrt();
        let unchanged = calls_before / (relieved_at - self.since).max(onset) * time_after;
        if time_after < (fleet.startup / 4.0).max(2.0)
            || calls_after + 1.5 * deviation(calls_after) < unchanged * (1.0 - LEAST_RELIEF)
        {
            return None;
        }
        let time = now - self.since;
        let rate = self.calls / time;
        // A rate that has grown since the onset may still be retries that pile up. It is believed
        // only as far as twice what was served.
        let at_onset = (self.calls_at_onset + 3.0 * deviation(self.calls_at_onset)) / onset;
        let most = if self.follows_a_pause && rate <= at_onset * (1.0 + LEAST_RELIEF) {
            rate
        } else {
            2.0 * self.served / time
        };
        Some(rate.min(most))
    }
}
