//! How long a cluster has lately taken to answer.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::timing::ONE_BATCH;

/// The mean is forgotten this long after the last answer. Calls skip a cluster that looks too slow,
/// so nothing else would ever correct its mean.
const HOLDS_FOR: Duration = Duration::from_secs(60);
/// The mean is a moving average, in which the newest answer has a weight of 1 / `SMOOTHING`.
const SMOOTHING: u32 = 4;
const JITTER: Duration = Duration::from_millis(100);

/// A cluster's mean answer time. It takes no lock, so one of two updates at once may be lost, which
/// does no harm to an estimate.
#[derive(Debug)]
pub struct Pace {
    origin: Instant,
    mean_micros: AtomicU64,
    /// When the last answer came, counted from `origin`. It is 0 before the first answer.
    answered_micros: AtomicU64,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            origin: now,
            mean_micros: AtomicU64::new(0),
            answered_micros: AtomicU64::new(0),
        }
    }

    pub fn answered(&self, now: Instant, took: Duration) {
        let took = took.min(ONE_BATCH);
        let smoothed = |mean: Duration| (mean * (SMOOTHING - 1) + took) / SMOOTHING;
        let mean = self.usual(now).map_or(took, smoothed);
        self.mean_micros.store(mean.as_micros() as u64, Relaxed);
        let at = (now - self.origin).as_micros() as u64;
        self.answered_micros.store(at.max(1), Relaxed);
    }

    fn last_answer(&self) -> Option<Instant> {
        let micros = self.answered_micros.load(Relaxed);
        (micros > 0).then(|| self.origin + Duration::from_micros(micros))
    }

    pub fn usual(&self, now: Instant) -> Option<Duration> {
        self.last_answer()
            .filter(|&at| now < at + HOLDS_FOR)
            .map(|_| Duration::from_micros(self.mean_micros.load(Relaxed)))
    }

    /// How long a request must have gone unanswered for that to say something about the cluster.
    pub fn long_silence(&self, now: Instant) -> Duration {
        let beyond_usual = self.usual(now).map_or(ONE_BATCH / 2, |usual| usual * 3 / 2);
        beyond_usual.clamp(JITTER, ONE_BATCH)
    }

    /// The time within which nearly every answer comes. It is far above the mean, because requests
    /// that happen to arrive just before their batches make the mean look short.
    pub fn at_worst(usual: Duration) -> Duration {
        ONE_BATCH.min(4 * usual + JITTER)
    }
}
