//! The series on the call path. Handles are resolved once: a call looks nothing up by name.

use std::{collections::HashMap, sync::Arc, time::Duration};

use allocgate_api::CODE_NAMES;
use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry,
};
use tonic::Code;

use super::{label_enum, register};

label_enum! {
    Protocol {
        Grpc = "grpc",
        Rest = "rest",
    }
}

label_enum! {
    /// How one attempt ended.
    AttemptResult {
        Allocated = "allocated",
        Empty = "empty",
        Contention = "contention",
        Rejected = "rejected",
        Unreachable = "unreachable",
        Unknown = "unknown",
    }
}

label_enum! {
    /// What became of an attempt whose server was not simply handed over.
    UnknownResult {
        /// Found in time, and handed over.
        Recovered = "recovered",
        /// Found and labelled.
        Orphaned = "orphaned",
        /// The cluster kept saying that it has no such server.
        NotFound = "not_found",
        /// Given up without an answer from the cluster: a server may have leaked.
        Abandoned = "abandoned",
        /// The request had an ALLOCATED selector, so its server may be a live match.
        Exempt = "exempt",
    }
}

/// Histogram buckets, which are finest around the half second that an Agones batch takes.
const SECONDS: [f64; 14] = [
    0.001, 0.005, 0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.0, 5.0, 10.0, 30.0,
];

pub struct Metrics {
    registry: Registry,
    /// The series are indexed by protocol, and then by gRPC code.
    requests: [[(IntCounter, Histogram); CODE_NAMES.len()]; Protocol::ALL.len()],
    /// Counts the calls that got "no server". Their code is configurable, so it may not tell them
    /// from other calls.
    pub unallocated: IntCounter,
    attempts: IntCounterVec,
    attempt_duration: HistogramVec,
    cluster_up: IntGaugeVec,
    cluster_drained: IntGaugeVec,
    unknown_outcomes: IntCounterVec,
    tls_refusals: IntCounterVec,
    clusters: Mutex<HashMap<String, Arc<ClusterMetrics>>>,
}

pub struct ClusterMetrics {
    /// In the order of [`AttemptResult::ALL`].
    pub attempts: [IntCounter; AttemptResult::ALL.len()],
    pub duration: Histogram,
    pub up: IntGauge,
    pub drained: IntGauge,
}

impl ClusterMetrics {
    pub fn attempt(&self, result: AttemptResult, took: Duration) {
        self.attempts[result as usize].inc();
        self.duration.observe(took.as_secs_f64());
    }
}

/// A registry with the series that describe the process itself.
pub fn process_registry() -> Registry {
    let registry = Registry::new();
    register(&registry, Ok(super::logging::DROPPED.clone()));
    #[cfg(all(target_os = "linux", feature = "process"))]
    registry
        .register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))
        .expect("a metric name used once");
    registry
}

pub fn tls_refusals(registry: &Registry) -> IntCounterVec {
    let options = Opts::new(
        "allocgate_tls_refusals_total",
        "Failed TLS handshakes with callers and with clusters, by cause.",
    );
    register(registry, IntCounterVec::new(options, &["side", "cause"]))
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let registry = process_registry();
        let counters = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histograms = |name, help, labels: &[&str]| {
            let options = HistogramOpts::new(name, help).buckets(SECONDS.into());
            register(&registry, HistogramVec::new(options, labels))
        };
        let by_call = ["protocol", "code"];
        let calls = counters(
            "allocgate_requests_total",
            "Allocation calls answered.",
            &by_call,
        );
        let call_duration = histograms(
            "allocgate_request_duration_seconds",
            "Time from a call's arrival to its answer.",
            &by_call,
        );
        let up = Opts::new("allocgate_cluster_up", "1 while a cluster takes calls.");
        let drained = Opts::new(
            "allocgate_cluster_drained",
            "1 while no policy gives a cluster new matches.",
        );
        Arc::new(Self {
            requests: Protocol::ALL.map(|protocol| {
                CODE_NAMES.map(|code| {
                    let labels = [protocol.as_str(), code];
                    (
                        calls.with_label_values(&labels),
                        call_duration.with_label_values(&labels),
                    )
                })
            }),
            unallocated: register(
                &registry,
                IntCounter::new(
                    "allocgate_unallocated_total",
                    "Calls that ended with no server in any cluster.",
                ),
            ),
            attempts: counters(
                "allocgate_attempts_total",
                "Attempts on clusters, by outcome.",
                &["cluster", "outcome"],
            ),
            attempt_duration: histograms(
                "allocgate_attempt_duration_seconds",
                "Time that one attempt took.",
                &["cluster"],
            ),
            cluster_up: register(&registry, IntGaugeVec::new(up, &["cluster"])),
            cluster_drained: register(&registry, IntGaugeVec::new(drained, &["cluster"])),
            unknown_outcomes: counters(
                "allocgate_unknown_outcomes_total",
                "Attempts that may have allocated a server that no caller got, by what became of it.",
                &["cluster", "result"],
            ),
            tls_refusals: tls_refusals(&registry),
            clusters: Mutex::default(),
            registry,
        })
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn tls_refusals(&self) -> &IntCounterVec {
        &self.tls_refusals
    }

    pub fn request(&self, protocol: Protocol, code: Code, took: Duration) {
        let (count, duration) = &self.requests[protocol as usize][code as usize];
        count.inc();
        duration.observe(took.as_secs_f64());
    }

    /// The time that all calls so far took.
    pub fn request_seconds(&self) -> f64 {
        let series = self.requests.iter().flatten();
        series.map(|(_, duration)| duration.get_sample_sum()).sum()
    }

    /// A cluster's series, started at zero if it is new.
    pub fn cluster(&self, name: &str) -> Arc<ClusterMetrics> {
        let mut clusters = self.clusters.lock();
        if let Some(known) = clusters.get(name) {
            return known.clone();
        }
        for result in UnknownResult::ALL {
            self.unknown_outcomes
                .with_label_values(&[name, result.as_str()]);
        }
        let series = Arc::new(ClusterMetrics {
            attempts: AttemptResult::ALL
                .map(|result| self.attempts.with_label_values(&[name, result.as_str()])),
            duration: self.attempt_duration.with_label_values(&[name]),
            up: self.cluster_up.with_label_values(&[name]),
            drained: self.cluster_drained.with_label_values(&[name]),
        });
        clusters.insert(name.to_owned(), series.clone());
        series
    }

    /// Drops the call series of a cluster that has left the policies.
    pub fn retire_cluster(&self, name: &str) {
        self.clusters.lock().remove(name);
        for result in AttemptResult::ALL {
            let _ = self.attempts.remove_label_values(&[name, result.as_str()]);
        }
        let _ = self.attempt_duration.remove_label_values(&[name]);
        let _ = self.cluster_up.remove_label_values(&[name]);
        let _ = self.cluster_drained.remove_label_values(&[name]);
    }

    /// Drops a cluster's remaining series, once no recovery can reach the cluster any more.
    pub fn forget_unknown_outcomes(&self, name: &str) {
        for result in UnknownResult::ALL {
            let _ = self
                .unknown_outcomes
                .remove_label_values(&[name, result.as_str()]);
        }
    }

    pub fn unknown_outcome(&self, cluster: &str, result: UnknownResult) {
        let labels = [cluster, result.as_str()];
        self.unknown_outcomes.with_label_values(&labels).inc();
    }
}
