//! Forecasts how many calls to provide for in the next span of time.
//!
//! The constants were tuned with the closed-loop tests. They trade idle servers after a sudden rush
//! against waits while traffic ramps up.

/// The usual count is the mean of this many spans.
const USUAL_SPANS: f64 = 8.0;
/// A jump in traffic is looked for in this many recent spans. Each is compared with the mean of the
/// `BEFORE_A_JUMP` spans before it.
const JUMP_MEMORY: u8 = 6;
const BEFORE_A_JUMP: f64 = 3.0;
/// Bounds on the ratio of the earlier spans' mean to a span's own count. Up to the first bound the
/// span is a jump, and from the second it is steady traffic.
const JUMP: (f64, f64) = (0.2, 0.4);

pub struct Forecast {
    pub calls: f64,
    /// From 0 for a sudden rush to 1 for traffic that has lately changed only by degrees.
    pub steadiness: f64,
}

/// `within(n)` is the count of the last `n` spans. The oldest call is `age` spans old, and none
/// is remembered for more than `memory`.
pub fn forecast(within: impl Fn(f64) -> f64, age: f64, memory: f64) -> Forecast {
    let latest = within(1.0);
    let rise = (latest - within(USUAL_SPANS) / USUAL_SPANS.min(memory)).max(0.0);
    // Headroom covers a rise that goes on, and a Poisson count's spread, which is its square root.
    // It is capped so that level traffic gets little, and a call or two get none.
    let headroom = (0.4 * rise + 4.0 * latest.sqrt())
        .min(4.0 * rise)
        .min(2.0 * (latest - 2.0).max(0.0));
    // A sudden rush gets servers for the calls seen so far and no headroom, since it may end as
    // suddenly.
    let steadiness = steadiness(within, age);
    Forecast {
        calls: latest + headroom * steadiness,
        steadiness,
    }
}

fn steadiness(within: impl Fn(f64) -> f64, age: f64) -> f64 {
    // Adding one keeps a few calls after a silence from counting as a jump.
    let mean = |from: f64, to: f64| (within(to) - within(from)) / (to - from) + 1.0;
    let starts = (0..=2 * JUMP_MEMORY).map(|half| 1.0 + f64::from(half) / 2.0);
    let steps = starts
        .filter(|start| start + 0.5 <= age)
        .map(|start| mean(start, age.min(start + BEFORE_A_JUMP)) / mean(start - 1.0, start));
    let steepest = steps.reduce(f64::min).unwrap_or(0.0);
    ((steepest - JUMP.0) / (JUMP.1 - JUMP.0)).clamp(0.0, 1.0)
}
