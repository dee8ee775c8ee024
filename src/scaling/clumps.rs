//! How much more a fleet's calls vary than calls that come one by one.

use serde::{Deserialize, Serialize};

/// Clumping starts as if this many calls had come one by one, so that a few calls do not set it.
const SINGLE_CALLS_AT_FIRST: f64 = 25.0;

/// Fading sums over windows of one length: of the variance of a window's count, of the count, and of
/// its square. Replicas tell each other thousands of these a second, and so in a short form.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "[f32; 3]", into = "[f32; 3]")]
pub struct Clumps {
    variance: f64,
    count: f64,
    square: f64,
}

impl Clumps {
    /// Takes the counts of three windows in a row. `weight` is the part of a window by which they
    /// have moved since the last time, and the sums fade by the part `faded`.
    ///
    /// The product of the middle window's two differences averages to the variance, and is zero where
    /// traffic has only stepped up or down.
    pub fn measure(&mut self, [before, middle, after]: [f64; 3], weight: f64, faded: f64) {
        self.variance += (middle - before) * (middle - after) * weight - self.variance * faded;
        self.count += middle * weight - self.count * faded;
        self.square += middle * middle * weight - self.square * 2.0 * faded;
    }

    /// The variance of a window's count, divided by its mean. It is `call_size` for calls that come
    /// one by one.
    pub fn clumping(&self, call_size: f64) -> f64 {
        let assumed = SINGLE_CALLS_AT_FIRST * call_size;
        let measured = (self.variance + assumed * call_size) / (self.count + assumed);
        // Over a few busy windows, single calls look clumped by chance. That much is taken off.
        let windows = (self.count * self.count / self.square).max(1.0);
        let chance = 2.0 * call_size / windows.sqrt();
        (measured - chance).max(call_size)
    }
}

impl From<[f32; 3]> for Clumps {
    fn from(sums: [f32; 3]) -> Self {
        let [variance, count, square] = sums.map(f64::from);
        Self {
            variance,
            count,
            square,
        }
    }
}

impl From<Clumps> for [f32; 3] {
    fn from(clumps: Clumps) -> Self {
        [clumps.variance, clumps.count, clumps.square].map(|sum| sum as f32)
    }
}
