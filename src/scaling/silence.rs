//! Whether a fleet that has had no call for a while should still expect one.
//!
//! The call that ends a silence misses if the fleet has gone to zero meanwhile. Whatever the traffic,
//! only about one silence in a hundred is longer than the hundred before it. So a fleet that keeps its
//! spare servers through any silence up to that length can promise 99%, however rare its calls are.

use super::Seconds;

/// A fleet that is used less often than this returns to zero between its calls.
const LONGEST: Seconds = 86_400.0;
/// Silences grow as night falls, so the next may be this many times as long as any before.
const GROWTH: f64 = 2.0;
/// The silence of a fleet that has had no call. It is finite, because replicas tell it in JSON.
const NEVER: Seconds = 1e9;

/// The calls are taken in rounds. A round has as many calls as the promise allows one miss in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silences {
    last_call: Option<Seconds>,
    /// The longest silence in this round, and in the round before.
    longest: [Seconds; 2],
    calls_in_round: f64,
}

impl Silences {
    /// Takes over what another replica has seen.
    pub fn known(last_call: Seconds, longest: Seconds) -> Self {
        Self {
            last_call: Some(last_call),
            longest: [longest, 0.0],
            calls_in_round: 0.0,
        }
    }

    /// Notes calls that have come since the last time.
    pub fn end(&mut self, now: Seconds, calls: f64, at_once: f64) {
        let silence = self.current(now);
        if silence < LONGEST {
            self.longest[0] = self.longest[0].max(silence);
        }
        self.last_call = Some(now);
        self.calls_in_round += calls;
        let rounds = self.calls_in_round * (1.0 - at_once);
        if rounds >= 1.0 {
            let before = if rounds < 2.0 { self.longest[0] } else { 0.0 };
            (self.longest, self.calls_in_round) = ([0.0, before], 0.0);
        }
    }

    /// The time since the latest call.
    pub fn current(&self, now: Seconds) -> Seconds {
        self.last_call.map_or(NEVER, |at| now - at)
    }

    pub fn longest(&self) -> Seconds {
        self.longest[0].max(self.longest[1])
    }

    /// Whether the fleet has lately been silent for about this long, and then had calls again.
    pub fn is_ordinary(&self, now: Seconds) -> bool {
        self.current(now) < (GROWTH * self.longest()).min(LONGEST)
    }
}
