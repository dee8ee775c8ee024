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
/// A rate that the calls leave in doubt is believed after this many start-ups, less a sync. Its
/// servers are then still Ready within three start-ups of the first call.
const DOUBTED_STARTUPS: f64 = 1.75;
/// A rate is believed only just after a call, since the last retries can come late and then stop.
const CALLS_GO_ON_WITHIN: Seconds = 1.5;
/// A believed rate stands for this many horizons. By then served calls show the rate themselves.
const BELIEVED_HORIZONS: f64 = 3.0;
/// It ends sooner after a silence in which this many calls should have come, unless that is only the
/// gap between two batches.
const REFUTING_CALLS: f64 = 7.0;

#[derive(Clone, Debug, Default)]
pub struct Shortages {
    current: Option<Shortage>,
    /// Servers a second that are wanted by callers who do not retry.
    pub believed_rate: f64,
    believed_until: Seconds,
    /// The longest gap between the calls from which the rate was taken.
    believed_gap: Seconds,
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
    longest_gap: Seconds,
    calls_at_onset: f64,
    /// When the onset's latest batch began, and its calls. A batch is the calls within [`LEAST_GAP`].
    batch: (Seconds, f64),
    largest_batch_at_onset: f64,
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
        self.end_silence(now);
        // Calls from before a fleet's first review are counted late, and must not look like its rate.
        if let Some(shortage) = &mut self.current
            && arrived >= shortage.since - LEAST_GAP
        {
            shortage.calls += calls;
            if now < shortage.since + self.onset.max(LEAST_ONSET) {
                shortage.note_calls_at_onset(arrived, calls);
            }
        }
    }

    /// A call has gone away without a server.
    pub fn note_departure(&mut self, now: Seconds) {
        self.end_silence(now);
        self.current.get_or_insert(Shortage {
            since: now,
            follows_a_pause: self.refusing.is_none(),
            ..Shortage::default()
        });
        self.refusing.get_or_insert((now, now)).1 = now;
    }

    fn end_silence(&mut self, now: Seconds) {
        if let Some(shortage) = &mut self.current {
            shortage.longest_gap = shortage.longest_gap.max(now - self.last_call);
        }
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

    /// `shows_pause` is whether calls come a steady time after earlier ones were refused.
    pub fn update(&mut self, now: Seconds, fleet: Pace, shows_pause: bool) {
        self.onset = (fleet.startup / 4.0).max(LEAST_ONSET);
        self.refusing = self.refusing.filter(|it| now <= it.1 + LONGEST_PAUSE);
        self.is_outage = (self.refusing).is_some_and(|it| now > it.0 + 1.5 * fleet.horizon);
        // Callers that never retry can be far apart, and must still be seen as one shortage.
        let silence = now - self.last_call;
        if silence > LONGEST_PAUSE.max(fleet.startup) {
            self.current = None;
        }
        let missing_calls = self.believed_rate * silence / fleet.call_size;
        let is_unusual = silence > self.onset.max(1.5 * self.believed_gap);
        if now > self.believed_until || is_unusual && missing_calls > REFUTING_CALLS {
            self.believed_rate = 0.0;
        }

        let Some(shortage) = &mut self.current else {
            return;
        };
        // A batch that is smaller than the first can be served whole, and leave servers over.
        let is_lull = fleet.has_ready && silence > CALLS_GO_ON_WITHIN;
        let enough = shortage.first_callers * if is_lull { 0.5 } else { 1.0 };
        if shortage.served >= enough - 1e-6 && now >= shortage.since + fleet.startup {
            shortage.relieved.get_or_insert((now, shortage.calls));
        }
        let Some((relieved_at, _)) = shortage.relieved else {
            return;
        };
        let would_help = !fleet.has_ready || self.refusing.is_none_or(|it| it.1 < relieved_at);
        if let Some(rate) = shortage.rate_of_new_callers(now, fleet, self.onset, shows_pause)
            && would_help
            && silence < CALLS_GO_ON_WITHIN
        {
            if rate > self.believed_rate {
                (self.believed_rate, self.believed_gap) = (rate, shortage.longest_gap);
                self.believed_until = now + BELIEVED_HORIZONS * fleet.horizon;
            }
            self.current = None;
        } else if now > relieved_at + 1.5 * fleet.horizon {
            self.current = None;
        }
    }
}

impl Shortage {
    fn note_calls_at_onset(&mut self, arrived: Seconds, calls: f64) {
        self.calls_at_onset += calls;
        if arrived > self.batch.0 + LEAST_GAP {
            self.batch = (arrived, 0.0);
        }
        self.batch.1 += calls;
        self.largest_batch_at_onset = self.largest_batch_at_onset.max(self.batch.1);
    }

    /// `None` while the calls may be retries.
    fn rate_of_new_callers(
        &self,
        now: Seconds,
        fleet: Pace,
        onset: Seconds,
        shows_pause: bool,
    ) -> Option<f64> {
        let time = now - self.since;
        // Three batches span only two gaps, so one batch is left out of the rate.
        let batch = self.largest_batch_at_onset;
        let rate = (self.calls - batch) / time;
        // Retries pile up as new callers join them, so their rate grows. The onset can have had one
        // batch fewer than its share, or fewer calls by chance.
        let has_grown =
            |missed: f64| rate > (self.calls_at_onset + missed) / onset * (1.0 + LEAST_RELIEF);
        if !self.calls_go_on(now, fleet, onset) || shows_pause && has_grown(batch) {
            return None;
        }
        let by_chance = 3.0 * (self.calls_at_onset * fleet.call_size).sqrt();
        if self.follows_a_pause && !has_grown(batch.max(by_chance)) {
            return Some(rate);
        }
        // These may be retries whose pauses vary, so the rate is believed only as far as twice what
        // was served.
        Some(rate.min(2.0 * self.served / time))
    }

    /// Whether the first callers have been served, and the calls are still as many as before.
    fn calls_go_on(&self, now: Seconds, fleet: Pace, onset: Seconds) -> bool {
        let Some((relieved_at, calls_before)) = self.relieved else {
            return false;
        };
        let (time_after, calls_after) = (now - relieved_at, self.calls - calls_before);
        let calls_in_gaps = calls_before - self.largest_batch_at_onset;
        let unchanged = calls_in_gaps / (relieved_at - self.since).max(onset) * time_after;
        let chance = 1.5 * (unchanged * fleet.call_size).sqrt();
        let relief = unchanged * LEAST_RELIEF;
        // Few calls cannot tell a small fall from chance. So at first the calls must be too many for a
        // fall to hide in them. Once time is up, any fall that chance could explain is taken for none.
        let sync = fleet.horizon - fleet.startup;
        let is_due = now >= self.since + DOUBTED_STARTUPS * fleet.startup - sync;
        let enough_calls = match is_due {
            true => unchanged - relief.max(chance),
            false => unchanged - relief + chance,
        };
        let is_long_enough = time_after >= (fleet.startup / 4.0).max(2.0);
        is_long_enough && calls_after >= enough_calls
    }
}
