//! How many spare servers a fleet needs for the calls to come.
//!
//! A server that is not asked for now can serve no call for one *horizon*: a start-up and a sync.
//! So a fleet is a stock with a lead time. If `m` calls are expected in a horizon, their count has
//! a standard deviation of `√(c·m)`, where `c` is 1 for calls that come one by one and more for
//! calls that come in clumps. The stock is `m`, and `z` standard deviations as a margin.
//!
//! All counts are in servers. A call that shares a server, or that is divided among the clusters
//! of a tier, is a fraction of one.

use serde::{Deserialize, Serialize};

use super::{Seconds, history::History};

/// `m` is the average over the longest of these spans, in horizons, unless a shorter one differs.
const SPANS: [f64; 4] = [32.0, 8.0, 2.0, 1.0];
/// A difference of this many standard deviations is a change in traffic, and no chance.
const CHANGE: f64 = 3.0;
/// The history is noted this many times in a horizon.
const STEPS: u32 = 16;
/// Calls within this part of a horizon are one burst.
const BURST: f64 = 1.0 / 8.0;
/// `c` starts as if this many calls had come one by one, so that one burst does not set it.
const SINGLE_CALLS_AT_FIRST: f64 = 100.0;
/// `c` is measured over the longest span, or over this many calls if that is longer.
const CLUMP_MEMORY: f64 = 1000.0;
/// Each miss beyond the promised share adds this many servers to the margin, and each one fewer
/// takes as many off.
const SERVERS_PER_MISS: f64 = 0.2;
/// Misses raise `z` by at most this much, since some have causes that no margin cures.
const MOST_Z_ADDED: f64 = 4.0;
/// No margin could have met a sudden rush, so the misses of its first horizons do not raise `z`.
/// That holds only after a calm: rushes that keep coming are the fleet's ordinary traffic.
const RUSH_HORIZONS: f64 = 4.0;
const CALM_HORIZONS: f64 = 128.0;

#[derive(Clone, Debug)]
pub struct Forecast {
    history: History,
    /// When the history was last noted, and how many times that has been done.
    step: (Seconds, u32),
    /// The part of a server that the latest call wanted.
    call_size: f64,
    /// Fading sums of the variance of a horizon's count, and of the count. Their ratio is `c`.
    variance: f64,
    count: f64,
    /// What misses have added to `z`, or their absence has taken off.
    z_added: f64,
    /// The calls and misses of this horizon and of the last. They change `z` a horizon late,
    /// because a rush is known as one only after its first misses.
    unsettled: [(f64, f64); 2],
    /// When the latest run of rushes began, and when one was last seen.
    rushes: (Seconds, Seconds),
    /// The latest `m` and stock, and the history's total at that time.
    expected: f64,
    stock: f64,
    stock_is_of: f64,
}

/// What a forecast needs to know of its fleet.
#[derive(Clone, Copy)]
pub struct Terms {
    pub horizon: Seconds,
    pub sync: Seconds,
    pub at_once: f64,
    /// How many matches end in a second.
    pub ending_rate: f64,
    /// Whether the fleet gets the servers that it asks for. If not, a larger margin would not help.
    pub is_supplied: bool,
    /// Servers a second that are wanted by calls which the history does not hold yet.
    pub least_rate: f64,
}

/// What a new replica takes over from the others.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lessons {
    expected: f32,
    variance: f32,
    count: f32,
    z_added: f32,
}

impl Forecast {
    pub fn new(now: Seconds) -> Self {
        Self {
            history: History::new(now),
            step: (now, 0),
            call_size: 1.0,
            variance: 0.0,
            count: 0.0,
            z_added: 0.0,
            unsettled: Default::default(),
            rushes: (f64::MIN, f64::MIN),
            expected: 0.0,
            stock: 0.0,
            stock_is_of: -1.0,
        }
    }

    pub fn taught(now: Seconds, horizon: Seconds, lessons: Lessons) -> Self {
        let (span, count) = (SPANS[0] * horizon, SPANS[0] * f64::from(lessons.expected));
        Self {
            history: History::steady(now, span, count),
            variance: lessons.variance.into(),
            count: lessons.count.into(),
            z_added: lessons.z_added.into(),
            ..Self::new(now)
        }
    }

    pub fn lessons(&self) -> Lessons {
        Lessons {
            expected: self.expected as f32,
            variance: self.variance as f32,
            count: self.count as f32,
            z_added: self.z_added as f32,
        }
    }

    /// The servers to keep Ready or starting, as of the last [`update`](Self::update).
    pub fn stock(&self) -> f64 {
        self.stock
    }

    /// Counts calls that want `servers` together, and `call_size` each. The clock must have been
    /// [advanced](Self::advance).
    pub fn count(&mut self, servers: f64, call_size: f64, is_miss: bool) {
        self.history.add(servers);
        self.call_size = call_size;
        let (calls, misses) = &mut self.unsettled[0];
        *calls += servers;
        *misses += if is_miss { servers } else { 0.0 };
    }

    /// Counts servers that calls took since `from`, unseen by the gateway.
    pub fn count_unseen(&mut self, from: Seconds, now: Seconds, servers: f64) {
        self.history.add_since(from, now, servers);
    }

    pub fn advance(&mut self, now: Seconds, horizon: Seconds, at_once: f64) {
        let step = horizon / f64::from(STEPS);
        // Steps beyond the longest span would all be forgotten again.
        self.step.0 = self.step.0.max(now - (SPANS[0] + 1.0) * horizon);
        while self.step.0 + step <= now {
            self.step = (self.step.0 + step, self.step.1.wrapping_add(1));
            let (at, number) = self.step;
            self.history.note(at);
            self.measure_clumps(at, horizon);
            if number.is_multiple_of(STEPS) {
                self.settle_misses(at_once);
                let (oldest, coarse) = (at - SPANS[0] * horizon, at - 3.0 * horizon);
                self.history.thin(oldest, coarse, horizon / 2.0);
            }
        }
    }

    pub fn update(&mut self, now: Seconds, terms: Terms) {
        let (horizon, at_once) = (terms.horizon, terms.at_once);
        self.advance(now, horizon, at_once);
        let (expected, is_rush) = self.expect(now, horizon);
        if is_rush {
            if now > self.rushes.1 + CALM_HORIZONS * horizon {
                self.rushes.0 = now;
            }
            self.rushes.1 = now;
        }
        if !terms.is_supplied || is_rush && now < self.rushes.0 + RUSH_HORIZONS * horizon {
            self.unsettled = Default::default();
        }

        let (m, c) = (expected.max(terms.least_rate * horizon), self.clumping());
        let z_at_first = normal_quantile(at_once);
        // The last term allows for the long tail of small counts, which are not yet normal.
        let margin = (z_at_first + self.z_added) * (c * m).sqrt() + c * z_at_first.powi(2) / 6.0;
        // Agones replaces the servers of matches that end without waiting for the next sync.
        let replaced = terms.ending_rate.min(m / horizon) * terms.sync;
        let stock = if m > 1e-6 { m - replaced + margin } else { 0.0 };
        // After calls have stopped, a long span can come to agree with the silence again. Its
        // average must not then restart the fleet.
        let has_news = self.history.total() != self.stock_is_of || terms.least_rate > 0.0;
        if has_news || stock < self.stock {
            (self.expected, self.stock) = (m, stock);
        }
        self.stock_is_of = self.history.total();
    }

    /// Returns `m`, and whether traffic has risen within the last two horizons.
    fn expect(&self, now: Seconds, horizon: Seconds) -> (f64, bool) {
        let count = |span: f64| self.history.within(now, span * horizon);
        let (mut m, mut is_rush) = (count(SPANS[0]) / SPANS[0], false);
        for span in SPANS[1..].iter().copied() {
            let (count, one_call) = (count(span), self.call_size / span);
            let chance = CHANGE * (self.clumping() * (m + one_call) / span).sqrt();
            if count / span < m - chance {
                (m, is_rush) = (count / span, false);
            } else if count / span > m + chance {
                // One burst is no rate, so a rise must show without the busiest moment.
                let burst = self.history.busiest(now, span * horizon, BURST * horizon);
                let sustained = (count - burst) / (span - BURST);
                if sustained > m + chance {
                    (m, is_rush) = (sustained, span <= 2.0);
                }
            }
        }
        (m, is_rush)
    }

    /// `c`: the variance of a horizon's count, divided by its mean.
    fn clumping(&self) -> f64 {
        let assumed = SINGLE_CALLS_AT_FIRST * self.call_size;
        let measured = (self.variance + assumed * self.call_size) / (self.count + assumed);
        measured.max(self.call_size)
    }

    /// Compares a horizon's count with those on both sides of it. The product of the two
    /// differences averages to the variance, and is zero where traffic has only stepped up or down.
    fn measure_clumps(&mut self, now: Seconds, horizon: Seconds) {
        let [one, two, three] = [1.0, 2.0, 3.0].map(|n| self.history.within(now, n * horizon));
        let (after, middle, before) = (one, two - one, three - two);
        let steps = f64::from(STEPS);
        let faded = (middle / self.call_size / CLUMP_MEMORY).min(1.0 / SPANS[0]) / steps;
        self.variance += (middle - before) * (middle - after) / steps - self.variance * faded;
        self.count += middle / steps - self.count * faded;
    }

    fn settle_misses(&mut self, at_once: f64) {
        let [latest, (calls, misses)] = self.unsettled;
        self.unsettled = [Default::default(), latest];
        let deviation = (self.clumping() * self.expected).sqrt();
        let servers = SERVERS_PER_MISS * (misses - (1.0 - at_once) * calls);
        let added = self.z_added + servers / deviation.max(self.call_size);
        self.z_added = added.clamp(-normal_quantile(at_once), MOST_Z_ADDED);
    }
}

/// The `z` below which this share of a normal distribution lies, to within 0.04. This is the
/// approximation by Tukey's lambda distribution.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}
