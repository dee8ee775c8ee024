//! The last minutes of the metrics, sampled off the call path.
//!
//! A series keeps only the steps in which something happened, so an idle cluster costs no
//! more than its totals.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use allocgate_core::queues::{self, QueueOutcome, Queues};
use allocgate_telemetry::{AttemptResult, ClusterMetrics, Ending};
use serde::{Serialize, Serializer};

pub const STEP: Duration = Duration::from_secs(5);
pub const STEPS: usize = 60;
/// Figures and verdicts use this many steps, which is a minute. Charts use all the steps.
const RECENT_STEPS: usize = 12;
/// The running step alone may hold a single call, which is too little for a verdict.
const ENOUGH_TO_JUDGE: u64 = 3;

pub const ENDINGS: usize = Ending::ALL.len();
pub const OUTCOMES: usize = AttemptResult::ALL.len();
pub const QUEUE_OUTCOMES: usize = QueueOutcome::ALL.len();

/// Counts by kind, and the time that all of them took.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tally<const KINDS: usize> {
    pub counts: [u64; KINDS],
    pub seconds: f64,
}

impl<const KINDS: usize> Default for Tally<KINDS> {
    fn default() -> Self {
        Self {
            counts: [0; KINDS],
            seconds: 0.0,
        }
    }
}

impl<const KINDS: usize> Tally<KINDS> {
    pub fn total(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn mean_seconds(&self) -> Option<f64> {
        let total = self.total();
        (total > 0).then(|| self.seconds / total as f64)
    }

    fn plus(self, other: &Self) -> Self {
        Self {
            counts: std::array::from_fn(|kind| self.counts[kind] + other.counts[kind]),
            seconds: self.seconds + other.seconds,
        }
    }

    fn since(self, earlier: &Self) -> Self {
        Self {
            counts: std::array::from_fn(|kind| self.counts[kind] - earlier.counts[kind]),
            seconds: self.seconds - earlier.seconds,
        }
    }
}

#[derive(Debug, Default)]
struct Series<const KINDS: usize> {
    totals: Tally<KINDS>,
    steps: VecDeque<(usize, Tally<KINDS>)>,
}

impl<const KINDS: usize> Series<KINDS> {
    fn sample(&mut self, step: usize, totals: Tally<KINDS>) {
        while self
            .steps
            .pop_front_if(|(at, _)| *at + STEPS <= step)
            .is_some()
        {}
        let new = totals.since(&self.totals);
        if new.total() == 0 {
            return;
        }
        self.totals = totals;
        match self.steps.back_mut() {
            Some((at, tally)) if *at == step => *tally = tally.plus(&new),
            _ => self.steps.push_back((step, new)),
        }
    }

    fn window(&self, step: usize) -> Window<KINDS> {
        let positioned = self
            .steps
            .iter()
            .map(|(at, tally)| (at + STEPS - 1 - step, *tally));
        Window(positioned.collect())
    }
}

/// The busy steps of a series, each with its position from 0 (oldest) to `STEPS - 1` (now).
#[derive(Debug, Default)]
pub struct Window<const KINDS: usize>(pub Vec<(usize, Tally<KINDS>)>);

impl<const KINDS: usize> Window<KINDS> {
    fn recent_steps(&self) -> impl DoubleEndedIterator<Item = &Tally<KINDS>> {
        let recent = self
            .0
            .iter()
            .filter(|(position, _)| *position >= STEPS - RECENT_STEPS);
        recent.map(|(_, tally)| tally)
    }

    pub fn last_minute(&self) -> Tally<KINDS> {
        self.recent_steps().fold(Tally::default(), Tally::plus)
    }

    /// The running step and the one before it: the last 5 to 10 s.
    pub fn latest(&self) -> Tally<KINDS> {
        let latest = self.0.iter().filter(|(position, _)| *position >= STEPS - 2);
        latest.fold(Tally::default(), |sum, (_, tally)| sum.plus(tally))
    }

    /// The latest steps of the last minute, as few as hold enough to judge by. The number is how
    /// many seconds have passed at most since the last of them had anything to count.
    pub fn lately(&self) -> (Tally<KINDS>, u64) {
        let mut sum = Tally::default();
        for tally in self.recent_steps().rev() {
            if sum.total() < ENOUGH_TO_JUDGE {
                sum = sum.plus(tally);
            }
        }
        let steps_ago = self.0.last().map_or(0, |(position, _)| STEPS - position);
        (sum, steps_ago as u64 * STEP.as_secs())
    }
}

/// A tally in JSON, with its kinds named.
#[derive(Serialize)]
struct Named {
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds_ago: Option<u64>,
    #[serde(flatten)]
    counts: std::collections::BTreeMap<&'static str, u64>,
    mean_seconds: Option<f64>,
}

impl Named {
    fn new<const KINDS: usize>(
        seconds_ago: Option<u64>,
        kinds: [&'static str; KINDS],
        tally: &Tally<KINDS>,
    ) -> Self {
        Self {
            seconds_ago,
            counts: kinds.into_iter().zip(tally.counts).collect(),
            mean_seconds: tally.mean_seconds(),
        }
    }
}

impl<const KINDS: usize> Window<KINDS> {
    fn serialize_as<S: Serializer>(
        &self,
        kinds: [&'static str; KINDS],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Activity {
            last_minute: Named,
            steps: Vec<Named>,
        }
        let named = |seconds_ago, tally: &Tally<KINDS>| Named::new(seconds_ago, kinds, tally);
        let ago = |position: usize| (STEPS - 1 - position) as u64 * STEP.as_secs();
        let activity = Activity {
            last_minute: named(None, &self.last_minute()),
            steps: self
                .0
                .iter()
                .map(|(position, tally)| named(Some(ago(*position)), tally))
                .collect(),
        };
        activity.serialize(serializer)
    }
}

impl Serialize for Window<ENDINGS> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize_as(Ending::ALL.map(Ending::as_str), serializer)
    }
}

impl Serialize for Window<OUTCOMES> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize_as(AttemptResult::ALL.map(AttemptResult::as_str), serializer)
    }
}

#[derive(Default)]
pub struct History {
    step: usize,
    calls: Series<ENDINGS>,
    /// The key is the address of a cluster's metrics, which the entry keeps alive. A name would not
    /// do: a cluster that leaves and comes back has new metrics, which start from zero.
    clusters: HashMap<usize, (Arc<ClusterMetrics>, Series<OUTCOMES>)>,
    /// The versions of the queues, by address for the same reason.
    versions: HashMap<usize, VersionHistory>,
}

struct VersionHistory {
    _source: Arc<queues::Series>,
    calls: Series<QUEUE_OUTCOMES>,
    matches: Series<1>,
}

impl Serialize for Tally<QUEUE_OUTCOMES> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = QueueOutcome::ALL.map(QueueOutcome::as_str);
        Named::new(None, names, self).serialize(serializer)
    }
}

impl History {
    /// Adds what happened since the last sample to the running step. Other clusters are forgotten.
    pub fn sample<'a>(
        &mut self,
        calls: Tally<ENDINGS>,
        clusters: impl Iterator<Item = &'a Arc<ClusterMetrics>>,
    ) {
        self.calls.sample(self.step, calls);
        let mut before = std::mem::take(&mut self.clusters);
        for metrics in clusters {
            let counts = metrics.attempts.each_ref().map(|counter| counter.get());
            let key = Arc::as_ptr(metrics).addr();
            if counts == [0; OUTCOMES] || self.clusters.contains_key(&key) {
                continue;
            }
            let mut series = before
                .remove(&key)
                .map(|(_, series)| series)
                .unwrap_or_default();
            let seconds = metrics.duration.get_sample_sum();
            series.sample(self.step, Tally { counts, seconds });
            self.clusters.insert(key, (metrics.clone(), series));
        }
    }

    /// As [`Self::sample`], for the versions of these queues.
    pub fn sample_queues(&mut self, queues: &Queues) {
        let mut before = std::mem::take(&mut self.versions);
        for source in queues.all().iter().flat_map(|queue| queue.series()) {
            let Some(queues::Counts {
                calls,
                matches,
                seconds,
            }) = source.counts()
            else {
                continue;
            };
            let key = Arc::as_ptr(source).addr();
            let mut history = before.remove(&key).unwrap_or_else(|| VersionHistory {
                _source: source.clone(),
                calls: Series::default(),
                matches: Series::default(),
            });
            let tally = |counts| Tally { counts, seconds };
            history.calls.sample(self.step, tally(calls));
            history.matches.sample(
                self.step,
                Tally {
                    counts: [matches],
                    seconds: 0.0,
                },
            );
            self.versions.insert(key, history);
        }
    }

    /// The calls that drew this version in the last minute, and the matches that began on it.
    pub fn version(&self, source: &Arc<queues::Series>) -> (Tally<QUEUE_OUTCOMES>, u64) {
        let known = self.versions.get(&Arc::as_ptr(source).addr());
        known.map_or_else(Default::default, |history| {
            let matches = history.matches.window(self.step).last_minute().total();
            (history.calls.window(self.step).last_minute(), matches)
        })
    }

    /// Starts the next step. A sample must follow before anything is read.
    pub fn advance(&mut self) {
        self.step += 1;
    }

    pub fn calls(&self) -> Window<ENDINGS> {
        self.calls.window(self.step)
    }

    pub fn cluster(&self, metrics: &Arc<ClusterMetrics>) -> Window<OUTCOMES> {
        let known = self.clusters.get(&Arc::as_ptr(metrics).addr());
        known
            .map(|(_, series)| series.window(self.step))
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allocgate_telemetry::Metrics;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn an_attempt_moves_through_the_window_and_out_of_it() {
        let cluster = Metrics::new().cluster("eu");
        let mut history = History::default();
        for took in [SECOND, 3 * SECOND] {
            cluster.attempt(AttemptResult::Empty, took);
            history.sample(Tally::default(), [&cluster, &cluster].into_iter());
        }
        for age in 0..STEPS {
            let window = history.cluster(&cluster);
            let [(position, tally)] = window.0[..] else {
                panic!("{window:?}")
            };
            assert_eq!(
                (position, tally.total(), tally.mean_seconds()),
                (STEPS - 1 - age, 2, Some(2.0))
            );
            assert_eq!(
                window.last_minute().total(),
                if age < RECENT_STEPS { 2 } else { 0 }
            );
            history.advance();
            history.sample(Tally::default(), [&cluster].into_iter());
        }
        assert!(history.cluster(&cluster).0.is_empty());
    }

    #[test]
    fn only_busy_clusters_of_the_current_policies_take_memory() {
        let metrics = Metrics::new();
        let clusters: Vec<_> = (0..100).map(|n| metrics.cluster(&n.to_string())).collect();
        let mut history = History::default();
        for _ in 0..3 * STEPS {
            clusters[0].attempt(AttemptResult::Allocated, SECOND);
            history.advance();
            history.sample(Tally::default(), clusters.iter());
        }
        assert_eq!(history.clusters.len(), 1);
        assert_eq!(history.cluster(&clusters[0]).0.len(), STEPS);
        history.sample(Tally::default(), clusters[1..].iter());
        assert!(history.clusters.is_empty());
    }
}
