//! Finds out whether the callers that a fleet refuses are retrying, by what serving them does.
//!
//! Callers that retry stop calling once they have a server. If the first callers of a shortage have
//! had theirs and the calls go on at the same rate, each call is a new match, and that rate is
//! believed.
//!
//! All counts are in servers, as in the forecast.

use super::{
    Seconds,
    refusals::{LEAST_GAP, LONGEST_PAUSE},
};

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
pub struct Shortages {
    current: Option<Shortage>,
    /// Servers a second that are wanted by callers who do not retry.
    pub believed_rate: f64,
    believed_until: Seconds,
    last_call: Seconds,
    /// From when to when calls have been going away without a pause.
    refusing: Option<(Seconds, Seconds)>,
    /// Whether that has lasted for longer than new servers should take.
    pub is_outage: bool,
    onset: Seconds,
}

/// A time in which callers keep going away without a server.
#[derive(Clone, Debug, Default)]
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

/// What must be known of the fleet.
#[derive(Clone, Copy)]
pub struct Pace {
    pub startup: Seconds,
    pub horizon: Seconds,
    /// The part of a server that one call wants.
    pub call_size: f64,
    /// More servers would not help calls that are refused beside Ready ones.
    pub has_ready: bool,
}

impl Shortages {
    pub fn is_refusing(&self) -> bool {
        self.refusing.is_some()
    }

    pub fn note_calls(&mut self, now: Seconds, arrived: Seconds, calls: f64) {
        self.last_call = now;
        // Calls from before a fleet's first review are counted late, and must not look like its rate.
        if let Some(shortage) = &mut self.current
            && arrived >= shortage.since - LEAST_GAP
        {
            shortage.calls += calls;
            if now < shortage.since + self.onset.max(LEAST_ONSET) {
                shortage.calls_at_onset += calls;
            }
        }
    }

    /// A call has gone away without a server.
    pub fn note_departure(&mut self, now: Seconds) {
        self.current.get_or_insert(Shortage {
            since: now,
            follows_a_pause: self.refusing.is_none(),
            ..Shortage::default()
        });
        self.refusing.get_or_insert((now, now)).1 = now;
        self.last_call = now;
    }

    /// `callers` are now taken to be retrying.
    pub fn note_callers(&mut self, now: Seconds, callers: f64) {
        if let Some(shortage) = &mut self.current
            && now < shortage.since + self.onset.max(LEAST_ONSET)
        {
            shortage.first_callers = shortage.first_callers.max(callers);
        }
    }

    /// There were more first callers than was thought. Serving only the others would hardly make the
    /// calls fewer, so the shortage is not relieved until these have their servers too.
    pub fn note_hidden_callers(&mut self, callers: f64) {
        if let Some(shortage) = self.current.as_mut().filter(|_| callers > 0.0) {
            shortage.first_callers += callers;
            shortage.relieved = None;
        }
    }

    pub fn note_served(&mut self, calls: f64) {
        if let Some(shortage) = &mut self.current {
            shortage.served += calls;
        }
    }

    pub fn update(&mut self, now: Seconds, fleet: Pace) {
        self.onset = (fleet.startup / 4.0).max(LEAST_ONSET);
        self.refusing = self.refusing.filter(|it| now <= it.1 + LONGEST_PAUSE);
        self.is_outage = (self.refusing).is_some_and(|it| now > it.0 + 1.5 * fleet.horizon);
        // Callers that never retry can be far apart, and must still be seen as one shortage.
        let silence = now - self.last_call;
        if silence > LONGEST_PAUSE.max(fleet.startup) {
            self.current = None;
        }
        let missing_calls = self.believed_rate * silence / fleet.call_size;
        if now > self.believed_until || silence > self.onset && missing_calls > REFUTING_CALLS {
            self.believed_rate = 0.0;
        }

        let Some(shortage) = &mut self.current else {
            return;
        };
        if shortage.served >= shortage.first_callers - 1e-6 && now >= shortage.since + fleet.startup
        {
            shortage.relieved.get_or_insert((now, shortage.calls));
        }
        let Some((relieved_at, _)) = shortage.relieved else {
            return;
        };
        let would_help = !fleet.has_ready || self.refusing.is_none_or(|it| it.1 < relieved_at);
        if let Some(rate) = shortage.rate_of_new_callers(now, fleet, self.onset)
            && would_help
            && silence < CALLS_GO_ON_WITHIN
        {
            if rate > self.believed_rate {
                self.believed_rate = rate;
                self.believed_until = now + BELIEVED_HORIZONS * fleet.horizon;
            }
            self.current = None;
        } else if now > relieved_at + fleet.horizon {
            self.current = None;
        }
    }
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
