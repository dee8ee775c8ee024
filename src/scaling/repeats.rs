//! Slows down callers that repeat a refused request at once.
//!
//! Without a key, calls that come close together count as different matches. That is about right
//! behind Agones's allocator, whose batches let a caller try only twice a second. The agent refuses in
//! milliseconds, so one match in a retry loop would pass for hundreds. Its refusals are therefore
//! held back to Agones's pace.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::Seconds;

/// The time between two batches of Agones's allocator, by default.
const PACE: Seconds = 0.5;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 12).unwrap();

pub struct Repeats {
    /// For each request, the time of its latest batch of refusals, which may be still to come.
    batches: LruCache<u64, Seconds>,
}

impl Default for Repeats {
    fn default() -> Self {
        Self {
            batches: LruCache::sparse(REMEMBERED),
        }
    }
}

impl Repeats {
    /// When to tell a call that it gets no server. `request` is the hash of what it asked for.
    ///
    /// A call is refused with the first batch after its arrival. That is at once, unless the same
    /// request has been refused within the last half second.
    pub fn time_to_refuse(&mut self, now: Seconds, arrived: Seconds, request: u64) -> Seconds {
        let batch_at = self.batches.get_or_insert_mut(request, || f64::MIN);
        if arrived >= *batch_at {
            *batch_at = now.max(*batch_at + PACE);
        }
        now.max(*batch_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_repeats_of_a_request_are_held_and_those_are_refused_together() {
        let mut repeats = Repeats::default();
        // Each is a call's arrival, when it finds no server, its request, and when it is told so.
        for (arrived, now, request, told) in [
            (10.0, 10.02, 1, 10.02),
            (10.01, 10.03, 1, 10.03),
            (10.04, 10.05, 2, 10.05),
            (10.1, 10.11, 1, 10.52),
            (10.3, 10.31, 1, 10.52),
            (10.6, 10.61, 1, 11.02),
            (12.0, 12.01, 1, 12.01),
        ] {
            let at = repeats.time_to_refuse(now, arrived, request);
            assert!((at - told).abs() < 1e-9, "{arrived}: {at}");
        }
    }

    #[test]
    fn nothing_is_added_to_the_time_of_agones_s_own_batches() {
        let (mut repeats, mut rng) = (Repeats::default(), fastrand::Rng::with_seed(1));
        for batch in 1..100 {
            let now = f64::from(batch) * PACE;
            for _ in 0..rng.usize(..4) {
                assert_eq!(repeats.time_to_refuse(now, now - PACE * rng.f64(), 1), now);
            }
        }
    }
}
