//! Slows down callers that repeat a refused request at once.
//!
//! Without a key, calls that come close together count as different matches. That is about right
//! behind Agones's allocator, whose batches let a caller try only twice a second. The agent refuses in
//! milliseconds, so one match in a retry loop would pass for hundreds. Its refusals are therefore
//! held until the next half second on the wall clock, which all replicas share.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::Seconds;

/// The time between two batches of Agones's allocator, by default.
const BATCH: Seconds = 0.5;
/// Batches that follow each other sooner than this are not Agones's, even if the network is uneven.
const TOO_SOON: Seconds = 0.9 * BATCH;
/// Holding goes on for this long after the last hold. A caller's tries may miss one of several replicas
/// many times in a row, and each replica that forgets lets through a few tries that look like new matches.
const HOLDS_FOR: Seconds = 30.0;
/// The first hold is at most this. If tries go round the replicas in turn, a full hold at one replica
/// would look like Agones's own pace to the others, and they would never begin to hold.
const FIRST_HOLD: Seconds = BATCH / 5.0;
const REMEMBERED_REQUESTS: NonZeroUsize = NonZeroUsize::new(1 << 12).unwrap();

/// The requests that were lately refused, by their hashes.
pub struct Repeats(LruCache<u64, Refused>);

struct Refused {
    /// When the latest batch of refusals began. A batch is the calls that were under way then.
    batch_at: Seconds,
    held_at: Seconds,
}

impl Default for Repeats {
    fn default() -> Self {
        Self(LruCache::sparse(REMEMBERED_REQUESTS))
    }
}

impl Repeats {
    /// How long to hold the refusal of a call that `took` this long to find no server. `now` is by
    /// the wall clock.
    pub fn hold(&mut self, request: u64, now: Seconds, took: Seconds) -> Seconds {
        let last = self.0.get_or_insert_mut(request, || Refused {
            batch_at: f64::MIN,
            held_at: f64::MIN,
        });
        let is_new_batch = now - took > last.batch_at;
        let is_too_soon = is_new_batch && now < last.batch_at + TOO_SOON;
        if is_new_batch {
            last.batch_at = now;
        }
        // A call that took this long has been slowed down enough.
        let is_quick = took < BATCH / 2.0;
        let is_holding = now < last.held_at + HOLDS_FOR;
        if is_quick && (is_too_soon || is_holding) {
            last.held_at = now;
            return (BATCH - now % BATCH).min(if is_holding { BATCH } else { FIRST_HOLD });
        }
        0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_quick_repeats_of_a_request_are_held_and_those_are_refused_together() {
        let mut repeats = Repeats::default();
        for (request, now, took, refused_at) in [
            (1, 10.02, 0.02, 10.02),
            (1, 10.03, 0.02, 10.03),
            (2, 10.05, 0.01, 10.05),
            (1, 10.11, 0.01, 10.21),
            (1, 10.31, 0.01, 10.5),
            (1, 11.61, 0.01, 12.0),
            (1, 12.41, 0.4, 12.41),
            (1, 12.42, 0.01, 12.5),
            (1, 22.01, 0.01, 22.5),
            (1, 55.01, 0.01, 55.01),
            (1, 56.02, 0.01, 56.02),
        ] {
            let at = now + repeats.hold(request, now, took);
            assert!((at - refused_at).abs() < 1e-9, "{now}: {at}");
        }
    }

    #[test]
    fn nothing_is_added_to_the_time_of_agones_s_own_batches() {
        let (mut repeats, mut rng) = (Repeats::default(), fastrand::Rng::with_seed(1));
        for batch in 1..1000 {
            let now = 0.1 + f64::from(batch) * BATCH;
            for _ in 0..rng.usize(..4) {
                assert_eq!(repeats.hold(1, now, BATCH * rng.f64()), 0.0);
            }
        }
    }
}
