//! How long a cluster has lately taken to answer.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::timing::ANSWER;

/// A cluster that calls skip as too slow gives no new figures, so the old ones must run out.
const HOLDS_FOR: Duration = Duration::from_secs(60);
/// The newest answer's part in the mean is one in this many.
const SMOOTHING: u32 = 4;
const JITTER: Duration = Duration::from_millis(100);

/// Takes no lock. Of two answers at once, one may be lost.
#[derive(Debug)]
pub struct Pace {
    origin: Instant,
    mean_micros: AtomicU64,
    /// Since `origin`; 0 before the first answer.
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
        let took = took.min(ANSWER);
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
        let beyond_usual = self.usual(now).map_or(ANSWER / 2, |usual| usual * 3 / 2);
        beyond_usual.clamp(JITTER, ANSWER)
    }

    /// The time in which nearly every answer comes. A lucky run of batches makes the mean look short.
    pub fn at_worst(usual: Duration) -> Duration {
        ANSWER.min(4 * usual + JITTER)
    }
}
