//! Tells callers that retry from callers that are new, where no idempotency key says so.
//!
//! One match that retries a refusal every second looks like a new match every second. At first the
//! cheaper reading is taken: the callers are as many as the refusals of one second, and each wants
//! one server. When they have had those servers and the calls still go on at the same rate, the
//! callers were not retrying, and that rate is believed.
//!
//! All counts are in servers, as in the forecast.

use std::collections::VecDeque;

use super::{Seconds, demand::Try};

/// Calls that arrive closer together than this are from different callers. It is a little under a
/// second, which is what matchmakers usually pause for.
const LEAST_PAUSE: Seconds = 0.85;
/// A caller that has not come back after this long has given up.
const LONGEST_PAUSE: Seconds = 10.0;
/// Refusals are counted in bins of this length.
pub const BIN: Seconds = 0.1;
/// Early in a shortage, few retries have piled up. That is a quarter of a start-up, and at least this.
const LEAST_ONSET: Seconds = 3.0;
/// A believed rate stands for this many horizons. By then served calls show the rate themselves.
const BELIEVED_HORIZONS: f64 = 3.0;

#[derive(Clone, Debug, Default)]
pub struct Retries {
    /// The callers that went away without a server, and are taken to be coming back.
    callers: f64,
    /// The part of those that was refused without a key.
    keyless: f64,
    /// When calls lately went away without a server, and how many. Oldest first.
    departures: VecDeque<(Seconds, f64)>,
    /// When the latest refused calls without a key arrived, and how many. Oldest first.
    refusals: VecDeque<(Seconds, f64)>,
    shortage: Option<Shortage>,
    /// Servers a second that new callers want, and until when that is believed.
    believed: (f64, Seconds),
    last_call: Seconds,
    /// Since when calls have been going away without a pause.
    refusing_since: Seconds,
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
        self.callers
    }

    /// Servers a second that are wanted by callers who do not retry.
    pub fn believed_rate(&self) -> f64 {
        self.believed.0
    }

    /// Whether calls have been going away for longer than new servers should take.
    pub fn is_outage(&self) -> bool {
        self.is_outage
    }

    /// Notes calls that got a server or began to wait. Returns how many of them are new, if they
    /// have no key to tell.
    pub fn come(&mut self, now: Seconds, calls: f64, attempt: Try) -> f64 {
        self.note_calls(now, if attempt == Try::Retry { 0.0 } else { calls });
        let retries = match attempt {
            Try::First => 0.0,
            Try::Unknown if self.believed.0 > 0.0 => 0.0,
            _ => self.callers.min(calls),
        };
        self.callers -= retries;
        if attempt == Try::Unknown {
            self.keyless = (self.keyless - retries).max(0.0);
        }
        calls - retries
    }

    /// Notes calls that [came](Self::come), and have now gone away without a server.
    pub fn leave(&mut self, now: Seconds, calls: f64) {
        self.callers += calls;
        self.note_departure(now, calls);
        self.last_call = now;
    }

    /// Notes calls without a key that arrived at `arrived` and were refused. Returns how many of
    /// them are new.
    pub fn refuse(&mut self, now: Seconds, arrived: Seconds, calls: f64) -> f64 {
        // Other replicas' refusals come late, so the order is not that of arrival.
        let place = self
            .refusals
            .partition_point(|(at, _)| *at < arrived - BIN / 2.0);
        match self.refusals.get_mut(place) {
            Some((at, count)) if *at < arrived + BIN / 2.0 => *count += calls,
            _ => self.refusals.insert(place, (arrived, calls)),
        }
        let is_near = |end: Seconds, at: Seconds| (0.0..LEAST_PAUSE).contains(&(end - at));
        let arrived = self.refusals[place].0;
        let ends = self.refusals.range(place..).map(|(at, _)| *at);
        let together = ends.take_while(|end| is_near(*end, arrived)).map(|end| {
            let near = self.refusals.iter().filter(|(at, _)| is_near(end, *at));
            near.map(|(_, count)| count).sum::<f64>()
        });
        let known = self.keyless.min(self.callers);
        let new = (together.fold(0.0, f64::max) - known).clamp(0.0, calls);
        (self.callers, self.keyless) = (self.callers + new, known + new);
        self.note_departure(now, calls);
        // Calls from before a fleet's first review are counted late, and must not look like its rate.
        let is_late = (self.shortage.as_ref()).is_some_and(|it| arrived < it.since - LEAST_PAUSE);
        self.note_calls(now, if is_late { 0.0 } else { calls });
        new
    }

    pub fn note_served(&mut self, calls: f64) {
        if let Some(shortage) = &mut self.shortage {
            shortage.served += calls;
        }
    }

    /// `has_ready` is whether the fleet has Ready servers. More would not help calls that are refused
    /// beside those.
    pub fn update(&mut self, now: Seconds, fleet: Pace, has_ready: bool) {
        self.onset = (fleet.startup / 4.0).max(LEAST_ONSET);
        for times in [&mut self.departures, &mut self.refusals] {
            while (times.pop_front_if(|(at, _)| *at < now - LONGEST_PAUSE)).is_some() {}
        }
        let departed: f64 = self.departures.iter().map(|(_, count)| count).sum();
        self.callers = self.callers.min(departed);
        self.is_outage = departed > 0.0 && now > self.refusing_since + 1.5 * fleet.horizon;
        if now > self.last_call + LONGEST_PAUSE {
            self.shortage = None;
        }
        if now > self.believed.1.min(self.last_call + LONGEST_PAUSE) {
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
        let would_help = !has_ready || self.departures.back().is_none_or(|it| it.0 < relieved_at);
        if let Some(rate) = shortage
            .rate_of_new_callers(now, fleet, self.onset)
            .filter(|_| would_help)
        {
            if rate > self.believed.0 {
                self.believed = (rate, now + BELIEVED_HORIZONS * fleet.horizon);
            }
            self.shortage = None;
        } else if now > relieved_at + fleet.horizon {
            self.shortage = None;
        }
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

    fn note_departure(&mut self, now: Seconds, calls: f64) {
        let follows_a_pause = self.departures.is_empty();
        if follows_a_pause {
            self.refusing_since = now;
        }
        match self.departures.back_mut() {
            Some((at, count)) if now < *at + BIN => *count += calls,
            _ => self.departures.push_back((now, calls)),
        }
        let shortage = self.shortage.get_or_insert(Shortage {
            since: now,
            follows_a_pause,
            calls: 0.0,
            calls_at_onset: 0.0,
            served: 0.0,
            first_callers: 0.0,
            relieved: None,
        });
        if now < shortage.since + self.onset.max(LEAST_ONSET) {
            shortage.first_callers = shortage.first_callers.max(self.callers);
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
            || calls_after + 1.5 * deviation(calls_after) < unchanged
        {
            return None;
        }
        let time = now - self.since;
        let rate = self.calls / time;
        // A rate that has grown since the onset may still be retries that pile up. It is believed
        // only as far as twice what was served.
        let at_onset = (self.calls_at_onset + 3.0 * deviation(self.calls_at_onset)) / onset;
        let most = if self.follows_a_pause && rate <= at_onset {
            rate
        } else {
            2.0 * self.served / time
        };
        Some(rate.min(most))
    }
}
