//! The calls without a key that a fleet has lately refused, and how many callers they came from.
//!
//! A caller makes one call at a time, and pauses before the next. So calls whose times overlap,
//! pause included, are from different callers. The pause is taken to be short until the calls show
//! a longer one, by arriving a fixed time after earlier ones were refused.
//!
//! All counts are in servers, as in the forecast.

use std::{collections::VecDeque, ops::Range};

use super::Seconds;

/// A caller that has not come back after this long has given up.
pub const LONGEST_PAUSE: Seconds = 10.0;
/// Calls that arrive closer together than this are from different callers. It is a little under a
/// second, which is what matchmakers usually pause for.
pub const LEAST_GAP: Seconds = 0.85;
/// The times are rounded to this, and pauses are tried in steps of it.
pub const STEP: Seconds = 0.1;
/// Two times are the same if they differ by no more than their rounding and a network's delay.
const TOLERANCE: Seconds = 1.6 * STEP;
/// A pause is believed if it leaves this many times fewer calls unexplained than any shorter one.
const CLEARER_BY: f64 = 3.0;
const BY_CHANCE: f64 = 5.0;
/// Within this many steps, pauses pair off some of the same calls, and so are not compared.
const NEIGHBOURS: usize = 4;
const KEPT_FOR: Seconds = 3.0 * LONGEST_PAUSE;
const MOST_KEPT: usize = 2048;
/// Other replicas' refusals are known after this long. The pause is measured as often.
const NEWS_DELAY: Seconds = 1.0;

#[derive(Clone, Debug, Default)]
pub struct Refusals {
    /// In order of arrival.
    calls: VecDeque<Refusal>,
    /// Zero unless the calls have shown one.
    pause: Seconds,
    measured_at: Seconds,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub arrived: Seconds,
    pub ended: Seconds,
    pub servers: f64,
}

impl Refusals {
    /// Returns the most callers that there were at one time with these.
    pub fn add(&mut self, new: Refusal) -> f64 {
        // Other replicas' refusals come late, so the order is not that of arrival.
        let place = (self.calls).partition_point(|it| it.arrived < new.arrived - STEP / 4.0);
        let is_same = |a: Seconds, b: Seconds| (a - b).abs() < STEP / 4.0;
        let twin = (self.calls.range_mut(place..))
            .take_while(|it| is_same(it.arrived, new.arrived))
            .find(|it| is_same(it.ended, new.ended));
        match twin {
            Some(twin) => twin.servers += new.servers,
            None => self.calls.insert(place, new),
        }
        let most = self.most_callers(new.arrived - STEP / 4.0..self.returns_after(&new));
        if self.calls.len() > MOST_KEPT {
            self.calls.pop_front();
        }
        most
    }

    /// If the pause has turned out to be longer than was thought, returns how many callers that makes
    /// since a call was last served.
    pub fn update(&mut self, now: Seconds, served_at: Seconds, call_size: f64) -> Option<f64> {
        while (self.calls.pop_front_if(|it| it.ended < now - KEPT_FOR)).is_some() {}
        if self.calls.back()?.ended < now - LONGEST_PAUSE {
            *self = Self::default();
        }
        if now < self.measured_at + NEWS_DELAY {
            return None;
        }
        self.measured_at = now;
        let pause = self.measure_pause(now, call_size)?;
        let is_longer = pause > std::mem::replace(&mut self.pause, pause) + TOLERANCE;
        is_longer.then(|| self.most_callers(served_at.max(now - pause - 2.0 * NEWS_DELAY)..now))
    }

    fn most_callers(&self, time: Range<Seconds>) -> f64 {
        let arrivals = self.calls.iter().map(|it| it.arrived);
        let within = arrivals.filter(|at| time.contains(at));
        within.fold(0.0, |most, at| self.callers_at(at).max(most))
    }

    fn callers_at(&self, at: Seconds) -> f64 {
        let arrived = self.calls.iter().take_while(|it| it.arrived <= at);
        let busy = arrived.filter(|it| at < self.returns_after(it));
        busy.map(|it| it.servers).sum()
    }

    /// The earliest that the caller of a refused call can call again.
    fn returns_after(&self, call: &Refusal) -> Seconds {
        let after_pause = call.ended + self.pause - TOLERANCE - STEP / 2.0;
        after_pause.max(call.arrived + LEAST_GAP)
    }

    /// Callers that do not retry, or whose pauses vary, show no pause.
    fn measure_pause(&self, now: Seconds, call_size: f64) -> Option<Seconds> {
        let (first, last) = (self.calls.front()?, self.calls.back()?);
        // The first tries of a shortage follow no refusal, and the latest calls have not all ended.
        let to = now - NEWS_DELAY - (last.ended - last.arrived);
        let window = first.arrived.midpoint(to)..to;
        let arrivals = Vec::from_iter(self.calls.iter().map(|it| (it.arrived, it.servers)));
        let mut ends = Vec::from_iter(self.calls.iter().map(|it| (it.ended, it.servers)));
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));

        let pauses =
            (0..(LONGEST_PAUSE / STEP) as usize + NEIGHBOURS).map(|step| step as f64 * STEP);
        let fits = pauses.map(|pause| {
            let returns = ends.iter().map(|(at, servers)| (at + pause, *servers));
            let unpaired = unpaired(arrivals.iter().copied(), returns);
            let within = unpaired.into_iter().filter(|(at, _)| window.contains(at));
            (pause, within.map(|(_, servers)| servers).sum::<f64>())
        });
        // A few calls can fit by chance, and so can the calls of one moment at each end of the window.
        let largest = arrivals.iter().fold(0.0, |most, it| it.1.max(most));
        let chance = (BY_CHANCE * call_size).max(2.0 * largest);
        // The shortest pause that fits is the true one, because one more round of tries fits too.
        let mut best_shorter = f64::MAX;
        for near in Vec::from_iter(fits).windows(2 * NEIGHBOURS) {
            best_shorter = best_shorter.min(near[0].1);
            let (pause, unexplained) = near[NEIGHBOURS];
            if pause > LEAST_GAP && CLEARER_BY * unexplained + chance < best_shorter {
                let best = near[NEIGHBOURS..].iter().min_by(|a, b| a.1.total_cmp(&b.1));
                return best.map(|(pause, _)| *pause);
            }
        }
        None
    }
}

/// Pairs off amounts that have the same time in two ordered series, and returns what is left of both.
fn unpaired(
    mut these: impl Iterator<Item = (Seconds, f64)>,
    mut those: impl Iterator<Item = (Seconds, f64)>,
) -> Vec<(Seconds, f64)> {
    let (mut this, mut that, mut left) = (these.next(), those.next(), Vec::new());
    while let (Some(a), Some(b)) = (&mut this, &mut that) {
        if (a.0 - b.0).abs() <= TOLERANCE {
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
