//! Whether a fleet delivers the servers that are asked of it.
//!
//! A fleet is *slow* once it has had ample time for them, has not delivered them, and has run out of
//! Ready servers. On full nodes, matches that end free a few places now and then. So a slow fleet
//! stays slow through a short good spell, or the next tier would be cut just before it is needed.

use super::{Seconds, fleet::Sample};

/// A fleet that has had Ready servers for this many ample times is not slow, however late they come.
const DRY_MEMORY: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    /// If the fleet is slow, how many servers a second it does deliver.
    pub slow_rate: Option<f64>,
    /// When its servers were last seen to take longer than `startup`.
    behind_at: Option<Seconds>,
    /// When it was last seen without a Ready server.
    dry_at: Option<Seconds>,
}

impl Delivery {
    /// `since` gives the samples of the last so many seconds, and the one before.
    pub fn update<'f>(&mut self, since: impl Fn(Seconds) -> &'f [Sample], startup: Seconds) {
        let ample = 1.5 * startup + 2.0;
        let samples = since(ample);
        let (first, last) = (&samples[0], &samples[samples.len() - 1]);
        if is_behind(since(startup), startup) {
            self.behind_at = Some(last.at);
        }
        if last.ready == 0.0 {
            self.dry_at = Some(last.at);
        }
        let delivered = last.delivered_since(first);
        // `took` can miss servers, so a fleet that always has one Ready does not become slow.
        let is_dry = delivered == 0.0 || samples.iter().any(|sample| sample.ready == 0.0);
        let within = |at: Option<Seconds>, time| at.is_some_and(|at| last.at < at + time);
        let stays_slow = self.slow_rate.is_some()
            && within(self.behind_at, ample)
            && within(self.dry_at, DRY_MEMORY * ample);
        let is_slow = stays_slow || is_dry && is_behind(samples, ample) && !has_lost_ready(samples);
        self.slow_rate = is_slow.then(|| delivered / (last.at - first.at));
    }
}

/// Whether more servers have been missing throughout this time than have come in it.
fn is_behind(samples: &[Sample], time: Seconds) -> bool {
    let [earlier @ .., last] = samples else {
        return false;
    };
    let missing = |sample: &Sample| f64::from(sample.size) - sample.in_use - sample.ready;
    let owed = earlier.iter().map(missing).fold(f64::MAX, f64::min);
    let first = earlier.first().filter(|first| first.at <= last.at - time);
    first.is_some_and(|first| last.delivered_since(first) < owed)
}

/// Whether Ready servers disappeared without a call taking them, as in a crash or a `Recreate` update.
/// Their replacements have then not had the full time to start. Agones can count an allocation one
/// review before its server stops being Ready, so the allocations of two reviews are allowed for.
fn has_lost_ready(samples: &[Sample]) -> bool {
    (1..samples.len()).any(|at| {
        let took = samples[at].took - samples[at.saturating_sub(2)].took;
        samples[at].ready + took < samples[at - 1].ready
    })
}
