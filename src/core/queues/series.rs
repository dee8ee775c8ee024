//! Counts calls by queue and version.
//!
//! A version's series begin with its queue's first call, so a long file costs Prometheus only what
//! is used. They end when the version has left the file.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use allocgate_telemetry::label_enum;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use super::{Queue, Queues};

const SECONDS: [f64; 12] = [
    0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0,
];

label_enum! {
    /// How a call ended.
    QueueOutcome {
        /// It began a match on the version that it drew, or it drew none.
        Allocated = "allocated",
        /// It began a match on another version.
        FellBack = "fell_back",
        /// It got seats in a running match.
        Backfilled = "backfilled",
        /// It got the server of an earlier call with its key.
        Replayed = "replayed",
        NoServer = "no_server",
        Refused = "refused",
        Failed = "failed",
    }
}

/// The series of one version, or of a queue's calls that drew none.
pub struct Series {
    queue: String,
    version: String,
    metrics: OnceLock<Box<Metrics>>,
}

struct Metrics {
    calls: [IntCounter; QueueOutcome::ALL.len()],
    matches: IntCounter,
    wait: Histogram,
}

/// What one version's series have counted so far.
#[derive(Debug, Clone, Copy)]
pub struct Counts {
    /// The calls that drew it, in the order of [`QueueOutcome::ALL`].
    pub calls: [u64; QueueOutcome::ALL.len()],
    /// The matches that began on it, whichever version their calls drew.
    pub matches: u64,
    pub seconds: f64,
}

impl Queue {
    /// Counts a call that has ended, under the version that it drew.
    pub fn count(&self, drawn: Option<usize>, outcome: QueueOutcome, took: Duration) {
        let metrics = self.metrics(drawn);
        metrics.calls[outcome as usize].inc();
        metrics.wait.observe(took.as_secs_f64());
    }

    /// Counts a match that has begun on the version that was `given`, and returns its call's outcome.
    pub fn count_match(&self, drawn: Option<usize>, given: Option<usize>) -> QueueOutcome {
        self.metrics(given).matches.inc();
        match drawn.is_none() || drawn == given {
            true => QueueOutcome::Allocated,
            false => QueueOutcome::FellBack,
        }
    }

    /// One for each version, and a last one for the calls that drew none.
    pub fn series(&self) -> &[Arc<Series>] {
        &self.series
    }

    fn metrics(&self, version: Option<usize>) -> &Metrics {
        self.series[version.unwrap_or(self.rule.versions.len())].begun()
    }
}

impl Series {
    pub(super) fn new(queue: &str, version: &str) -> Self {
        Self {
            queue: queue.into(),
            version: version.into(),
            metrics: OnceLock::new(),
        }
    }

    /// `None` until they have begun.
    pub fn counts(&self) -> Option<Counts> {
        self.metrics.get().map(|metrics| Counts {
            calls: metrics.calls.each_ref().map(IntCounter::get),
            matches: metrics.matches.get(),
            seconds: metrics.wait.get_sample_sum(),
        })
    }

    pub(super) fn names(&self) -> (&str, &str) {
        (&self.queue, &self.version)
    }

    fn begun(&self) -> &Metrics {
        (self.metrics).get_or_init(|| Box::new(Metrics::new(&self.queue, &self.version)))
    }
}

impl Metrics {
    fn new(queue: &str, version: &str) -> Self {
        const VALID: &str = "constant names";
        let options = |name, help| {
            let options = Opts::new(name, help).const_label("queue", queue);
            options.const_label("version", version)
        };
        let calls = options(
            "allocgate_queue_calls_total",
            "Calls that a queue applied to, by the version that they drew and how they ended.",
        );
        let matches = options(
            "allocgate_queue_matches_total",
            "Matches that a queue's calls began, by the version of the server.",
        );
        let wait = options(
            "allocgate_queue_wait_seconds",
            "Time from a call's arrival to its answer, by the version that it drew.",
        );
        Self {
            calls: QueueOutcome::ALL.map(|outcome| {
                let options = calls.clone().const_label("outcome", outcome.as_str());
                IntCounter::with_opts(options).expect(VALID)
            }),
            matches: IntCounter::with_opts(matches).expect(VALID),
            wait: Histogram::with_opts(HistogramOpts::from(wait).buckets(SECONDS.into()))
                .expect(VALID),
        }
    }

    fn each(&self) -> impl Iterator<Item = &dyn Collector> {
        let counters = self.calls.iter().chain([&self.matches]);
        (counters.map(|it| it as &dyn Collector)).chain([&self.wait as &dyn Collector])
    }
}

/// Gives Prometheus the series of the queues that are in use at each scrape.
pub struct QueueCollector<F> {
    current: F,
    described: Metrics,
}

impl<F> QueueCollector<F> {
    pub fn new(current: F) -> Self {
        let described = Metrics::new("", "");
        Self { current, described }
    }
}

impl<F: Fn() -> Arc<Queues> + Send + Sync> Collector for QueueCollector<F> {
    fn desc(&self) -> Vec<&Desc> {
        self.described.each().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let queues = (self.current)();
        let is_used =
            |queue: &&Arc<Queue>| queue.series.iter().any(|it| it.metrics.get().is_some());
        let series = queues.all.iter().filter(is_used).flat_map(|it| &it.series);
        let metrics = series.flat_map(|series| series.begun().each());
        metrics.flat_map(Collector::collect).collect()
    }
}
