//! What a fleet's past calls say of the next horizon's: how many to expect, and how they clump.
//!
//! All counts are in servers. A call that shares a server, or that is divided among the clusters
//! of a tier, is a fraction of one.

use super::{Seconds, clumps::Clumps, history::History};

/// Calls are averaged since the traffic last changed, and usually over at most this many horizons.
pub const USUAL_SPAN: f64 = 32.0;
/// Where those hold fewer clumps than this, the average goes further back for them.
const LEAST_CLUMPS: f64 = 8.0;
/// Nothing is averaged over more than this, which is long enough to last through a quiet night.
const LONGEST_MEMORY: Seconds = 8.0 * 3600.0;
/// A change is looked for this many [parts](Past::shortest_part) back, and twice as far, and so on.
const FEWEST_PARTS: f64 = 4.0;
/// The callers of one burst are counted over a second or two, as they retry and as other replicas tell
/// of them. In finer parts than this, such a burst would look like a steady rush.
const SHORTEST_PART: Seconds = 1.0;
/// A count that strays by this many standard deviations is no chance.
const BEYOND_CHANCE: f64 = 3.0;
/// After a silence any call is a surprise, so a rise must rest on at least this many clumps.
const LEAST_RISE: f64 = 6.0;
/// A ramp shows when the latest horizons have more calls than those before. These are their numbers.
const RISE_SPANS: (f64, f64) = (1.5, 6.0);
/// The history is noted this many times in a horizon.
const STEPS: u32 = 16;
/// Clumping is measured in windows of these many horizons. A matchmaker that sends a batch on each
/// tick looks steady in a horizon, and clumped only in the shorter windows.
const CLUMP_WINDOWS: [f64; 3] = [1.0, 0.25, 1.0 / STEPS as f64];
/// Clumping is measured over this many calls, but over no fewer horizons than the usual span.
const CLUMP_MEMORY_CALLS: f64 = 2000.0;
/// A burst or a rush is taken for a single event if there has been none for this many horizons.
pub const CALM_HORIZONS: f64 = 128.0;
/// A horizon holds a burst if it is this many standard deviations, and clumps, above the usual.
const BURST: f64 = 6.0;
/// A burst is in the windows that clumping is measured in for this many horizons.
const BURST_HORIZONS: f64 = 3.25;

#[derive(Clone, Debug)]
pub struct Traffic {
    history: History,
    /// When the history was last noted, and how many times that has been done.
    step: (Seconds, u32),
    changed_at: Seconds,
    /// When the traffic was last seen to jump, within two horizons.
    pub jumped_at: Seconds,
    burst_at: Seconds,
    /// The total once the latest burst was over.
    total_after_burst: f64,
    /// Until then the calls are those of a single burst, and say nothing of the usual traffic.
    pub unusual_until: Seconds,
    /// The part of a server that the latest call wanted.
    pub call_size: f64,
    pub clumps: AllClumps,
}

/// One for each of the [`CLUMP_WINDOWS`].
pub type AllClumps = [Clumps; CLUMP_WINDOWS.len()];

impl Traffic {
    pub fn new(now: Seconds) -> Self {
        Self {
            history: History::new(now),
            step: (now, 0),
            changed_at: f64::MIN,
            jumped_at: f64::MIN,
            burst_at: f64::MIN,
            total_after_burst: 0.0,
            unusual_until: f64::MIN,
            call_size: 1.0,
            clumps: AllClumps::default(),
        }
    }

    /// Traffic that has long brought `count` in each horizon.
    pub fn steady(now: Seconds, horizon: Seconds, count: f64, clumps: AllClumps) -> Self {
        Self {
            history: History::steady(now, USUAL_SPAN * horizon, USUAL_SPAN * count),
            clumps,
            ..Self::new(now)
        }
    }

    pub fn total(&self) -> f64 {
        self.history.total()
    }

    /// The clock must have been [advanced](Self::advance).
    pub fn count(&mut self, servers: f64) {
        self.history.add(servers);
    }

    /// Counts servers that calls took since `from`, unseen by the gateway.
    pub fn count_unseen(&mut self, from: Seconds, now: Seconds, servers: f64) {
        self.history.add_since(from, now, servers);
    }

    /// Moves the clock, and returns how many horizons have ended.
    pub fn advance(&mut self, now: Seconds, horizon: Seconds) -> u32 {
        let (step, mut ended) = (horizon / f64::from(STEPS), 0);
        // Steps beyond the usual span would only note the same count again.
        self.step.0 = self.step.0.max(now - (USUAL_SPAN + 1.0) * horizon);
        while self.step.0 + step <= now {
            self.step = (self.step.0 + step, self.step.1.wrapping_add(1));
            let (at, number) = self.step;
            self.history.note(at);
            self.look_for_burst(at, horizon);
            if at >= self.unusual_until {
                self.measure_clumps(at, horizon);
            }
            if number.is_multiple_of(STEPS) {
                let (oldest, coarse) =
                    (at - self.memory(at, horizon) * horizon, at - 3.0 * horizon);
                self.history.thin(oldest, coarse, horizon / 2.0);
                ended += 1;
            }
        }
        ended
    }

    /// The count to expect in the next horizon.
    pub fn expect(&mut self, now: Seconds, horizon: Seconds) -> f64 {
        let memory = self.memory(now, horizon);
        let past = Past {
            history: &self.history,
            now,
            horizon,
            // The gap between two batches must not pass for a fall, nor one batch for a rise.
            clumping: self.most_clumping(),
        };
        let age = (now - self.changed_at) / horizon;
        if let Some((span, is_rise)) = past.find_change(age, memory) {
            self.changed_at = now - span * horizon;
            if is_rise && span <= 2.0 {
                self.jumped_at = now;
            }
        }
        let span = ((now - self.changed_at) / horizon).clamp(0.5, memory);
        // A fall is believed at once, but a rise is not multiplied beyond the calls that have come.
        let average = match span < 1.0 {
            true => past.average(span).min(past.average(1.0)),
            false => past.average(span),
        };
        average.max(past.continue_rise())
    }

    /// The variance of a horizon's count, divided by its mean. It is 1 for whole calls that come one
    /// by one.
    pub fn clumping(&self) -> f64 {
        self.clumps[0].clumping(self.call_size)
    }

    /// About the size of the batches in which the calls come, as far as those are too regular to show
    /// in [`Self::clumping`].
    pub fn batch(&self) -> f64 {
        self.most_clumping() - self.clumping()
    }

    /// The most horizons that calls are now averaged over.
    fn memory(&self, now: Seconds, horizon: Seconds) -> f64 {
        let enough = self.history.span_of(now, LEAST_CLUMPS * self.clumping());
        (enough.min(LONGEST_MEMORY) / horizon).max(USUAL_SPAN)
    }

    /// The clumping in whichever length of window shows the most.
    fn most_clumping(&self) -> f64 {
        let clumpings = self.clumps.map(|it| it.clumping(self.call_size));
        clumpings.into_iter().fold(0.0, f64::max)
    }

    /// One burst, such as the catching up after an outage, would otherwise widen the margin for hours.
    fn look_for_burst(&mut self, now: Seconds, horizon: Seconds) {
        let count = |span| self.history.within(now, span * horizon);
        // The usual count is that of eight horizons, leaving out the latest three, where a burst may be.
        let usual = (count(11.0) - count(3.0)) / 8.0;
        let clumping = self.most_clumping();
        let is_burst = count(1.0) > usual + BURST * ((clumping * usual).sqrt() + clumping);
        if is_burst && now > self.unusual_until {
            // Bursts that keep coming, or that are most of a fleet's calls, are its usual traffic.
            let calm = now - self.burst_at;
            let calls_between = self.total() - self.total_after_burst - count(1.0);
            let bursts_are_most_calls = calm < LONGEST_MEMORY && calls_between < count(1.0);
            if calm > CALM_HORIZONS * horizon && !bursts_are_most_calls {
                self.unusual_until = now + BURST_HORIZONS * horizon;
            }
            self.burst_at = now;
        }
        if now < self.burst_at + BURST_HORIZONS * horizon {
            self.total_after_burst = self.total();
        }
    }

    fn measure_clumps(&mut self, now: Seconds, horizon: Seconds) {
        let steps = f64::from(STEPS);
        let count = |span| self.history.within(now, span * horizon);
        let calls = (count(2.0) - count(1.0)) / self.call_size;
        let per_horizon = (calls / CLUMP_MEMORY_CALLS).max(horizon / LONGEST_MEMORY);
        let faded = per_horizon.min(1.0 / USUAL_SPAN) / steps;
        for (clumps, window) in self.clumps.iter_mut().zip(CLUMP_WINDOWS) {
            let [one, two, three] = [1.0, 2.0, 3.0].map(|n| count(n * window));
            clumps.measure([three - two, two - one, one], 1.0 / (window * steps), faded);
        }
    }
}

/// The history as seen from one moment. Spans are in horizons, and end at that moment.
struct Past<'a> {
    history: &'a History,
    now: Seconds,
    horizon: Seconds,
    clumping: f64,
}

impl Past<'_> {
    fn count(&self, span: f64) -> f64 {
        self.history.within(self.now, span * self.horizon)
    }

    /// Spans are divided into parts of at least this many horizons, to tell a burst from a rate.
    fn shortest_part(&self) -> f64 {
        (1.0 / f64::from(STEPS)).max(SHORTEST_PART / self.horizon)
    }

    /// A horizon's average count. One burst is no rate, so the busiest two neighbouring parts of the
    /// span count only as far as chance and one clump explain them.
    fn average(&self, span: f64) -> f64 {
        let parts = (span / self.shortest_part()).round();
        let (count, parts) = (self.count(span), parts.clamp(FEWEST_PARTS, 16.0));
        if count == 0.0 {
            return 0.0;
        }
        let mut counts = [0.0; 17];
        for (part, count) in (1..=parts as u32).zip(&mut counts[1..]) {
            *count = self.count(span * f64::from(part) / parts);
        }
        let burst = counts
            .windows(3)
            .fold(0.0, |most, it| (it[2] - it[0]).max(most));
        let usual = (count - burst).max(0.0) * 2.0 / (parts - 2.0);
        let explained = usual + BEYOND_CHANCE * (self.clumping * usual).sqrt() + self.clumping;
        (count - (burst - explained).max(0.0)) / span
    }

    /// The span that differs most from the rest of the last `age` horizons, if that is no chance,
    /// and whether it has more calls. No more than `memory` horizons are compared.
    fn find_change(&self, age: f64, memory: f64) -> Option<(f64, bool)> {
        // The longer traffic has been steady, the more often chance has had its try. So the bar rises,
        // from three standard deviations to about four and a half.
        let mut bar = 10.0 + 2.0 * age.clamp(1.0, 128.0).ln();
        let (whole, mut change) = (age.min(memory), None);
        let all = self.count(whole);
        let shortest = FEWEST_PARTS * self.shortest_part();
        let spans = std::iter::successors(Some(shortest), |span| Some(2.0 * span));
        for span in spans.take_while(|span| *span < 0.75 * whole) {
            let surprise =
                |recent: f64, all: f64| deviance(recent, all, span / whole) / self.clumping;
            let recent = self.count(span);
            if surprise(recent, all) <= bar {
                continue;
            }
            // The busier side must differ without its largest burst, too.
            let is_rise = recent / span > all / whole;
            let (recent, all) = match is_rise {
                true => {
                    let trimmed = self.average(span) * span;
                    (trimmed, all - recent + trimmed)
                }
                false => (recent, recent.max(self.average(whole) * whole)),
            };
            // A rise must also lift the last horizon, or it would lower the average.
            let is_enough = !is_rise
                || recent >= LEAST_RISE * self.clumping
                    && self.count(span.max(1.0)) > all / whole * span.max(1.0);
            if is_enough && surprise(recent, all) > bar && is_rise == (recent / span > all / whole)
            {
                (bar, change) = (surprise(recent, all), Some((span, is_rise)));
            }
        }
        change
    }

    /// The next horizon's count if a rise goes on, or 0 if there is none. An average alone would
    /// always lag behind a ramp.
    fn continue_rise(&self) -> f64 {
        let (recent, earlier) = RISE_SPANS;
        let count_before = |span: f64| self.count(recent + earlier) - self.count(span);
        let before = count_before(recent) / earlier;
        let is_rise = |latest: f64| {
            let variance = self.clumping * (latest / recent + before / earlier);
            latest - before > 2.0 * variance.sqrt() && latest * recent >= LEAST_RISE * self.clumping
        };
        if !is_rise(self.count(recent) / recent) {
            return 0.0;
        }
        let latest = self.average(recent);
        // No more is added than the traffic had at first, so a jump from little is not multiplied.
        let further = ((latest - before) * 2.0 / 3.0).min(count_before(earlier) / recent);
        if is_rise(latest) {
            latest + further
        } else {
            0.0
        }
    }
}

/// How unlikely it is that `part` of `all` calls fall in `share` of the time, if their rate is
/// steady. This is the G-test's statistic, which is about the square of the standard deviations.
fn deviance(part: f64, all: f64, share: f64) -> f64 {
    let term = |count: f64, share: f64| match count > 0.0 {
        true => count * (count / (all * share)).ln(),
        false => 0.0,
    };
    2.0 * (term(part, share) + term(all - part, 1.0 - share))
}
