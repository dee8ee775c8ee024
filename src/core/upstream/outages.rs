//! When a cluster's API server was last seen to be down.
//!
//! Once that API server is back, Agones's allocator can write at once, but its watch may take over a
//! minute to reconnect. A match that begins meanwhile is missing from the caches of the other copies,
//! and drops out of its own copy's cache when the game writes to it. So misses do not show that such a
//! match has ended.

use std::{ops::Range, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Kubernetes's client pauses for up to a minute between two tries, and must then list all the servers.
/// The outage may also last a little longer than the failures that we see.
const LONGEST_STALE_WATCH: Duration = Duration::from_secs(120);

/// From the first failure of the latest outage, until every watch must have caught up.
#[derive(Default)]
pub struct Outages(Mutex<Option<Range<Instant>>>);

impl Outages {
    pub(super) fn note_failure(&self, sent_at: Instant) {
        let (mut latest, now) = (self.0.lock(), Instant::now());
        let ongoing = latest.as_ref().filter(|it| now < it.end);
        let start = ongoing.map_or(sent_at, |it| it.start.min(sent_at));
        *latest = Some(start..now + LONGEST_STALE_WATCH);
    }

    /// Whether lookups that began to miss at that time may have been blind to a match of this age.
    pub fn may_hide(&self, match_age: Duration, missing_since: Instant) -> bool {
        let latest = self.0.lock();
        (latest.as_ref()).is_some_and(|it| missing_since < it.end && match_age < it.start.elapsed())
    }
}
