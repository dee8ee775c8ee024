//! How many spare servers a fleet needs for the calls to come.
//!
//! A server that is not asked for now can serve no call for one *horizon*: a start-up and a sync.
//! So a fleet is a stock with a lead time. If `m` calls are expected in a horizon, their count has
//! a standard deviation of `√(c·m)`, where `c` is 1 for calls that come one by one and more for
//! calls that come in clumps. The stock is `m`, and `z` standard deviations as a margin.
//!
//! [`Traffic`] gives `m` and `c`, and the promised share gives `z`. The misses that are seen then
//! correct the margin. [`Silences`] decides when the last server may go.

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    late::MOST_LATE,
    silence::Silences,
    traffic::{AllClumps, CALM_HORIZONS, Traffic, USUAL_SPAN},
};

/// The correction is at most this, since some misses have causes that no margin cures.
const MOST_CORRECTION: f64 = 24.0;
/// A horizon's misses count for at most this much, so only misses that keep coming raise it far.
const MOST_CORRECTION_STEP: f64 = 2.0;
/// The stock of a fleet that expects almost no calls. The rule rounds it up to one server.
const LEAST_STOCK: f64 = 0.01;
/// No margin could have met a sudden rush, so the misses of its first horizons correct nothing.
/// That holds only after a calm: rushes that keep coming are the fleet's ordinary traffic.
const RUSH_HORIZONS: f64 = 4.0;

#[derive(Clone, Debug)]
pub struct Forecast {
    traffic: Traffic,
    began_at: Seconds,
    silences: Silences,
    /// What misses have added to the margin, or their absence has taken off, in
    /// [units](Self::correction_unit).
    correction: f64,
    /// The calls and misses of this horizon and of the last. They are settled a horizon late,
    /// because a rush is known as one only after its first misses.
    unsettled: [(f64, f64); 2],
    ran_dry: bool,
    /// When the latest rush after a calm began.
    surprised_at: Seconds,
    /// The latest `m`.
    expected: f64,
    stock: f64,
    /// The traffic's total at the last update, which shows whether calls have come since.
    total_at_update: f64,
}

/// What a forecast needs to know of its fleet.
#[derive(Clone, Copy)]
pub struct Terms {
    pub horizon: Seconds,
    pub sync: Seconds,
    pub at_once: f64,
    /// How many matches end in a second.
    pub ending_rate: f64,
    /// How many starting servers are late. The calls that come meanwhile vary like any others.
    pub late: f64,
    /// Whether the fleet gets the servers that it asks for. If not, a larger margin would not help.
    pub is_supplied: bool,
    /// Whether it may have run out of Ready servers in the last two horizons. If not, its misses had
    /// another cause, such as a counter that no server meets.
    pub ran_dry: bool,
}

/// What a new replica takes over from the others.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lessons {
    expected: f32,
    stock: f32,
    clumps: AllClumps,
    correction: f32,
    /// The current silence and the longest.
    silences: (f32, f32),
}

impl Forecast {
    pub fn new(now: Seconds) -> Self {
        Self {
            traffic: Traffic::new(now),
            began_at: now,
            silences: Silences::default(),
            correction: 0.0,
            unsettled: Default::default(),
            ran_dry: true,
            surprised_at: f64::MIN,
            expected: 0.0,
            stock: 0.0,
            total_at_update: 0.0,
        }
    }

    pub fn taught(now: Seconds, horizon: Seconds, lessons: Lessons) -> Self {
        let traffic = Traffic::steady(now, horizon, lessons.expected.into(), lessons.clumps);
        let (silence, longest) = lessons.silences;
        Self {
            total_at_update: traffic.total(),
            traffic,
            silences: Silences::known(now - f64::from(silence), longest.into()),
            correction: lessons.correction.into(),
            expected: lessons.expected.into(),
            stock: lessons.stock.into(),
            ..Self::new(now)
        }
    }

    pub fn lessons(&self, now: Seconds) -> Lessons {
        Lessons {
            expected: self.expected as f32,
            stock: self.stock as f32,
            clumps: self.traffic.clumps,
            correction: self.correction as f32,
            silences: (
                self.silences.current(now) as f32,
                self.silences.longest() as f32,
            ),
        }
    }

    /// The servers to keep Ready or starting, as of the last [`update`](Self::update).
    pub fn stock(&self) -> f64 {
        self.stock
    }

    /// For how long this replica has watched the fleet without counting a call.
    pub fn quiet_for(&self, now: Seconds) -> Seconds {
        self.silences.current(now).min(now - self.began_at)
    }

    /// The part of a server that the latest call wanted.
    pub fn call_size(&self) -> f64 {
        self.traffic.call_size
    }

    /// About how many servers calls have wanted in the last [`USUAL_SPAN`] horizons.
    pub fn recently_wanted(&self) -> f64 {
        self.expected * USUAL_SPAN
    }

    pub fn set_call_size(&mut self, call_size: f64) {
        self.traffic.call_size = call_size;
    }

    /// Counts calls that want `servers` together. The clock must have been [advanced](Self::advance).
    pub fn count(&mut self, servers: f64, is_miss: bool) {
        self.traffic.count(servers);
        let (calls, misses) = &mut self.unsettled[0];
        *calls += servers;
        // No margin would have served a call that wakes a fleet from zero.
        if is_miss && self.stock > 0.0 {
            *misses += servers;
        }
    }

    /// Counts servers that calls took since `from`, unseen by the gateway.
    pub fn count_unseen(&mut self, from: Seconds, now: Seconds, servers: f64) {
        self.traffic.count_unseen(from, now, servers);
    }

    pub fn advance(&mut self, now: Seconds, horizon: Seconds, at_once: f64) {
        for _ in 0..self.traffic.advance(now, horizon) {
            self.settle_misses(at_once);
        }
    }

    /// `least_rate` is the servers a second that are wanted by calls which the traffic does not show.
    pub fn update(&mut self, now: Seconds, terms: Terms, least_rate: f64) {
        let horizon = terms.horizon;
        self.advance(now, horizon, terms.at_once);
        let calm_since = self.traffic.jumped_at;
        let m = (self.traffic.expect(now, horizon)).max(least_rate * horizon);
        if self.traffic.jumped_at > calm_since + CALM_HORIZONS * horizon {
            self.surprised_at = now;
        }
        let usual_from =
            (self.surprised_at + RUSH_HORIZONS * horizon).max(self.traffic.unusual_until);
        if !terms.is_supplied || now < usual_from {
            self.unsettled = Default::default();
        }
        self.ran_dry = terms.ran_dry;

        let new_calls = (self.traffic.total() - self.total_at_update) / self.traffic.call_size;
        self.total_at_update = self.traffic.total();
        let has_new_calls = new_calls > 0.0 || least_rate > 0.0;
        if has_new_calls {
            self.silences.end(now, new_calls, terms.at_once);
        }

        // Agones replaces the servers of matches that end without waiting for the next sync.
        let replaced = terms.ending_rate.min(m / horizon) * terms.sync;
        let mut margin = self.margin(m, replaced, terms);
        // A sudden rush may end as suddenly, so it earns its whole margin only by lasting. The
        // traffic that a replica finds when it starts is no rush.
        if least_rate == 0.0 && self.surprised_at > self.began_at + 1.5 * horizon {
            margin *= ((now - self.surprised_at) / (RUSH_HORIZONS * horizon)).clamp(0.5, 1.0);
        }
        // `at-once=0.5` asks for no margin, so it also keeps no servers through a long silence.
        let outlasts_silence = terms.at_once > 0.5 && self.silences.is_ordinary(now);
        let is_used = outlasts_silence || self.silences.current(now) < USUAL_SPAN * horizon;
        let (m, stock) = match is_used && m > 1e-6 {
            true => (m, m - replaced + margin),
            false => (0.0, 0.0),
        };
        let stock = stock.max(if outlasts_silence { LEAST_STOCK } else { 0.0 });
        // An average can rise a little as its span moves over old calls, which must start no server.
        if has_new_calls || stock < self.stock {
            (self.expected, self.stock) = (m, stock);
        }
    }

    /// The servers for chance, beyond those for the `m` expected calls.
    fn margin(&self, m: f64, replaced: f64, terms: Terms) -> f64 {
        let (c, call_size) = (self.traffic.clumping(), self.traffic.call_size);
        let z = normal_quantile(terms.at_once);
        // A horizon can hold one batch more than its share. On average over the batches' timing, that
        // adds this to the variance.
        let of_batches = self.traffic.batch().min(m).powi(2) / 6.0;
        let of_calls = c * (m + terms.late.min(MOST_LATE * m));
        let deviation = (of_calls + of_batches + call_size * replaced).sqrt();
        // Small counts have a longer tail than the normal distribution (Cornish and Fisher).
        // It is bounded so that a single call keeps one spare server, and not two.
        let tail = (c * (z * z - 1.0) / 6.0).clamp(0.0, 2.0 * deviation);
        let corrected = z * deviation + self.correction * self.correction_unit(m);
        corrected.max(0.0) + tail
    }

    /// The standard deviation of `m` calls that come one by one. It leaves out the clumping, or the
    /// misses from before that was measured would widen the margin twice.
    fn correction_unit(&self, m: f64) -> f64 {
        let call_size = self.traffic.call_size;
        (call_size * m.max(call_size)).sqrt()
    }

    fn settle_misses(&mut self, at_once: f64) {
        let [latest, (calls, misses)] = self.unsettled;
        self.unsettled = [Default::default(), latest];
        let misses = if self.ran_dry { misses } else { 0.0 };
        let z = normal_quantile(at_once);
        // Each miss beyond the promised share adds this many servers to the margin, and each one
        // fewer takes as many off. It is a fifth at 99%, and more where misses are rarer.
        let servers_per_miss = (z * z / 25.0).max(0.1);
        let servers = servers_per_miss * (misses - (1.0 - at_once) * calls);
        let step = (servers / self.correction_unit(self.expected)).min(MOST_CORRECTION_STEP);
        // The formula is further off for calls in clumps, so their misses count up to twice.
        let units_per_deviation = (self.traffic.clumping() / self.traffic.call_size).sqrt();
        self.correction += step * units_per_deviation.min(2.0);
        self.correction = (self.correction).clamp(-z * units_per_deviation, MOST_CORRECTION);
    }
}

/// The `z` below which this share of a normal distribution lies, to within 0.04. This is the
/// approximation by Tukey's lambda distribution.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}
