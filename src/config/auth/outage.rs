//! How long an issuer's last good keys stay in use while its fetches bring no new ones.

use std::time::{Duration, Instant};

/// An issuer that is starting may answer with no key for a moment. One that goes on doing so for
/// this long has withdrawn its keys.
const EMPTY_IS_BELIEVED_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy)]
pub struct Outage {
    since: Instant,
    /// The first of an unbroken run of answers with no usable key.
    empty_since: Option<Instant>,
}

impl Outage {
    /// The outage after one more fetch that failed, or that `was_empty`.
    pub fn after_fetch(before: Option<Self>, now: Instant, was_empty: bool) -> Self {
        let empty_since = before.and_then(|before| before.empty_since);
        Self {
            since: before.map_or(now, |before| before.since),
            empty_since: was_empty.then(|| empty_since.unwrap_or(now)),
        }
    }

    pub fn keys_end(&self, keep_keys_for: Duration) -> Instant {
        let end = self.since + keep_keys_for;
        (self.empty_since).map_or(end, |since| end.min(since + EMPTY_IS_BELIEVED_AFTER))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_outlast_a_short_run_of_empty_answers_but_not_a_long_one() {
        let (start, mut outage) = (Instant::now(), None);
        let minute = |minutes: u64| start + Duration::from_secs(60 * minutes);
        for (at, was_empty, end) in [
            (0, false, 60),
            (30, true, 35),
            (31, false, 60),
            (40, true, 45),
            (44, true, 45),
            (50, false, 60),
            (58, true, 60),
        ] {
            let now = outage.insert(Outage::after_fetch(outage, minute(at), was_empty));
            assert_eq!(now.keys_end(minute(60) - start), minute(end), "{at}");
        }
    }
}
