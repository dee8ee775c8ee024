//! The calls without a key that a fleet has lately refused, and how many callers they came from.
//!
//! A caller makes one call at a time, and pauses before the next. So calls whose times overlap,
//! pause included, are from different callers. The pause is taken to be short until the calls show
//! a longer one, by arriving a fixed time after earlier ones were refused.
//!
//! All counts are in servers, as in the forecast.

use std::ops::Range;

use super::{
    Seconds,
    series::{STEP, Series},
};

/// A caller that has not come back after this long has given up.
pub const LONGEST_PAUSE: Seconds = 32.0;
/// Calls that arrive closer together than this are from different callers. It is a little under a
/// second, which is what matchmakers usually pause for.
pub const LEAST_GAP: Seconds = 0.85;
/// Pauses are tried in these steps, the finest first. The coarse one finds pauses that vary a little.
const GRAINS: [Seconds; 2] = [STEP, 4.0 * STEP];
/// Two times are the same if they differ by no more than this many steps. At the finest, that is
/// their rounding and a network's delay.
const TOLERANCE: f64 = 1.6;
/// A pause is believed if it leaves this many times fewer calls unexplained than any shorter one,
/// apart from a few calls that may fit by chance.
const CLEARER_BY: f64 = 3.0;
const FIT_BY_CHANCE: f64 = 5.0;
/// Within this many steps, pauses pair off some of the same calls, and so are not compared.
const NEIGHBOURS: usize = 4;
const KEPT_FOR: Seconds = 4.0 * LONGEST_PAUSE;
/// Other replicas usually tell of their refusals within this long.
const HEARD_WITHIN: Seconds = 1.0;
/// The pause is measured again when the calls that it rests on have grown by this part.
const MEASURED_EVERY: f64 = 0.1;

#[derive(Clone, Debug, Default)]
pub struct Refusals {
    arrivals: Series,
    ends: Series,
    /// How long the latest refusal took.
    took: Seconds,
    /// The least that callers pause for. It is zero unless the calls have shown a pause.
    pause: Seconds,
    measure_at: Seconds,
}

impl Refusals {
    pub fn add(&mut self, time: Range<Seconds>, servers: f64) {
        self.arrivals.add(time.start, servers);
        self.ends.add(time.end, servers);
        self.took = time.end - time.start;
    }

    pub fn shows_pause(&self) -> bool {
        self.pause > 0.0
    }

    /// The most callers that there were at one time, from `since` on.
    pub fn most_callers(&self, since: Seconds) -> f64 {
        let (since, pause) = (since - STEP / 2.0, self.pause);
        // A caller is busy from its arrival until its pause is over. Those that are busy at `since`
        // are the ones that end late enough, less the ones that arrive later.
        let mut busy = self.ends.total_after(since - pause) - self.arrivals.total_after(since);
        let mut ends = self.ends.after(since - pause).peekable();
        let mut most = 0.0_f64;
        for (at, servers) in self.arrivals.after(since) {
            busy += servers;
            while let Some((_, back)) = ends.next_if(|(end, _)| end + pause <= at) {
                busy -= back;
            }
            let close = (self.arrivals.after(at - LEAST_GAP)).take_while(|it| it.0 <= at);
            most = most.max(busy).max(close.map(|(_, servers)| servers).sum());
        }
        most
    }

    /// If the pause has turned out to be longer than was thought, returns since when the callers
    /// should be counted again.
    pub fn update(&mut self, now: Seconds, call_size: f64) -> Option<Seconds> {
        self.arrivals.forget_before(now - KEPT_FOR);
        self.ends.forget_before(now - KEPT_FOR);
        if self.ends.iter().next_back()?.0 < now - LONGEST_PAUSE {
            *self = Self::default();
        }
        let (first, _) = self.arrivals.iter().next()?;
        if now < self.measure_at {
            return None;
        }
        self.measure_at = now + ((now - first) * MEASURED_EVERY).max(HEARD_WITHIN);
        // The latest calls have not all ended.
        let time = first..now - HEARD_WITHIN - self.took;
        let measure = |grain| Some((self.measure_pause(time.clone(), call_size, grain)?, grain));
        let (pause, grain) = GRAINS.into_iter().find_map(measure)?;
        let least = pause - TOLERANCE * grain - STEP / 2.0;
        let is_longer = least > std::mem::replace(&mut self.pause, least) + TOLERANCE * STEP;
        is_longer.then_some(now - pause - self.took - 2.0 * HEARD_WITHIN)
    }

    /// Callers that do not retry, or whose pauses vary widely, show no pause.
    fn measure_pause(
        &self,
        time: Range<Seconds>,
        call_size: f64,
        grain: Seconds,
    ) -> Option<Seconds> {
        // The first tries of a shortage follow no refusal, so only the later half must be explained.
        let window = time.start.midpoint(time.end)..time.end;
        let unexplained = |step: usize| {
            let (from, pause) = (window.start - HEARD_WITHIN, step as f64 * grain);
            let returns = (self.ends.after(from - pause)).map(|(at, count)| (at + pause, count));
            let left = unpaired(self.arrivals.after(from), returns, TOLERANCE * grain).into_iter();
            let within = left.filter(|(at, _)| window.contains(at));
            within.map(|(_, servers)| servers).sum::<f64>()
        };
        // The calls of one moment at each end of the window can fit by chance too.
        let largest = self.arrivals.iter().fold(0.0, |most, it| it.1.max(most));
        let chance = (FIT_BY_CHANCE * call_size).max(2.0 * largest);

        // The shortest pause that fits is the true one, because one more round of tries fits too.
        let longest = LONGEST_PAUSE.min(window.end - window.start + HEARD_WITHIN);
        let (mut fits, mut best_shorter) = (Vec::new(), f64::MAX);
        // The first few steps would pair each call with its own refusal, if that came quickly.
        for step in NEIGHBOURS..(longest / grain) as usize {
            let fit = unexplained(step);
            fits.push(fit);
            let Some(shorter) = fits.iter().nth_back(NEIGHBOURS) else {
                continue;
            };
            best_shorter = best_shorter.min(*shorter);
            if best_shorter <= chance {
                break;
            }
            if step as f64 * grain > LEAST_GAP && CLEARER_BY * fit + chance < best_shorter {
                let near = (step..step + NEIGHBOURS).map(|step| (step, unexplained(step)));
                let (best, _) = near.min_by(|a, b| a.1.total_cmp(&b.1))?;
                return Some(best as f64 * grain);
            }
        }
        None
    }
}

/// Pairs off amounts that have the same time in two ordered series, and returns what is left of both.
fn unpaired(
    mut these: impl Iterator<Item = (Seconds, f64)>,
    mut those: impl Iterator<Item = (Seconds, f64)>,
    tolerance: Seconds,
) -> Vec<(Seconds, f64)> {
    let (mut this, mut that, mut left) = (these.next(), those.next(), Vec::new());
    while let (Some(a), Some(b)) = (&mut this, &mut that) {
        if (a.0 - b.0).abs() <= tolerance {
            let paired = a.1.min(b.1);
            (a.1, b.1) = (a.1 - paired, b.1 - paired);
        }
        if a.1 == 0.0 || b.1 > 0.0 && a.0 < b.0 {
            left.extend(std::mem::replace(&mut this, these.next()));
        } else {
            left.extend(std::mem::replace(&mut that, those.next()));
        }
    }
    left.extend(this.into_iter().chain(these).chain(that).chain(those));
    left
}
