//! How often a fleet's reviews come. A review does not say, so it is measured.

use super::Seconds;

/// The sync interval is taken to be Agones's default until the reviews show the real one.
const ASSUMED_SYNC: Seconds = 30.0;
const REMEMBERED_GAPS: usize = 16;
/// A fleet has stopped reporting after this many of its longer gaps, and at least this long.
const MISSED_REVIEWS: f64 = 3.0;
const LEAST_SILENCE: Seconds = 10.0;

#[derive(Clone, Debug)]
pub struct Cadence {
    /// The times between the latest reviews, newest first.
    gaps: Vec<Seconds>,
    sync: Seconds,
    /// The second longest of the gaps. The longest may have been an outage.
    long_gap: Seconds,
}

impl Default for Cadence {
    fn default() -> Self {
        Self::assumed(ASSUMED_SYNC)
    }
}

impl Cadence {
    pub fn assumed(sync: Seconds) -> Self {
        Self {
            gaps: Vec::new(),
            sync: sync.max(1.0),
            long_gap: 0.0,
        }
    }

    pub fn sync(&self) -> Seconds {
        self.sync
    }

    /// How long the fleet may go without a review before it counts as not reporting. That is longer for
    /// a replica that gets a random part of the reviews, and does not hear of the rest.
    pub fn patience(&self) -> Seconds {
        (MISSED_REVIEWS * self.sync.max(self.long_gap)).max(LEAST_SILENCE)
    }

    /// The sync interval is the median of the last three gaps, since a restart of Agones brings a
    /// review early and an outage brings one late.
    pub fn note_gap(&mut self, gap: Seconds) {
        self.gaps.truncate(REMEMBERED_GAPS - 1);
        self.gaps.insert(0, gap);
        let sync = match self.gaps[..] {
            [a, b, c, ..] => a.min(b).max(a.max(b).min(c)),
            _ => self.gaps.iter().copied().fold(0.0, f64::max),
        };
        self.sync = sync.max(1.0);
        let mut longest_first = self.gaps.clone();
        longest_first.sort_by(|a, b| b.total_cmp(a));
        self.long_gap = longest_first.get(1).copied().unwrap_or(0.0);
    }
}
