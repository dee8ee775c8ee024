//! The agent's own series.

use std::time::Duration;

use allocgate_api::CODE_NAMES;
use allocgate_model::State;
use allocgate_telemetry::{label_enum, register};
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
};

use crate::View;

label_enum! {
    Operation {
        Allocate = "allocate",
        Lookup = "lookup",
        List = "list",
    }
}

label_enum! {
    WriteResult {
        Done = "done",
        Conflict = "conflict",
        Refused = "refused",
        Unanswered = "unanswered",
    }
}

const SECONDS: [f64; 11] = [
    0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0,
];

pub struct Metrics {
    calls: IntCounterVec,
    call_duration: HistogramVec,
    writes: IntCounterVec,
    write_duration: Histogram,
    pub lost_events: IntCounter,
    current: IntGaugeVec,
    servers: IntGaugeVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Self {
        let counters = |name, help, labels: &[&str]| {
            register(registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let gauges = |name, help, labels: &[&str]| {
            register(registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let seconds = |name, help| HistogramOpts::new(name, help).buckets(SECONDS.into());
        let call_duration = seconds(
            "allocgate_agent_call_duration_seconds",
            "Time from a call's arrival to its answer.",
        );
        let write_duration = seconds(
            "allocgate_agent_write_duration_seconds",
            "Time that one write to the API server took.",
        );
        let lost_events = IntCounter::new(
            "allocgate_agent_lost_events_total",
            "Kubernetes events that could not be recorded.",
        );
        let metrics = Self {
            calls: counters(
                "allocgate_agent_calls_total",
                "Calls that the agent answered.",
                &["operation", "code"],
            ),
            call_duration: register(registry, HistogramVec::new(call_duration, &["operation"])),
            writes: counters(
                "allocgate_agent_writes_total",
                "Writes that calls make to GameServers, by how they ended.",
                &["result"],
            ),
            write_duration: register(registry, Histogram::with_opts(write_duration)),
            lost_events: register(registry, lost_events),
            current: gauges(
                "allocgate_agent_current",
                "1 while the view of the namespace is up to date.",
                &["namespace"],
            ),
            servers: gauges(
                "allocgate_agent_servers",
                "The Ready and the Allocated servers in the view.",
                &["namespace", "state"],
            ),
        };
        for operation in Operation::ALL.map(Operation::as_str) {
            metrics.call_duration.with_label_values(&[operation]);
            for code in ["OK", "ResourceExhausted", "Unavailable", "DeadlineExceeded"] {
                metrics.calls.with_label_values(&[operation, code]);
            }
        }
        for result in WriteResult::ALL {
            metrics.writes.with_label_values(&[result.as_str()]);
        }
        metrics
    }

    /// `code` is the number of a gRPC code.
    pub fn call(&self, operation: Operation, code: usize, took: Duration) {
        let operation = operation.as_str();
        (self.calls.with_label_values(&[operation, CODE_NAMES[code]])).inc();
        (self.call_duration.with_label_values(&[operation])).observe(took.as_secs_f64());
    }

    pub fn write(&self, result: WriteResult, took: Duration) {
        self.writes.with_label_values(&[result.as_str()]).inc();
        self.write_duration.observe(took.as_secs_f64());
    }

    pub fn show(&self, view: &View) {
        for namespace in view.namespaces() {
            let is_current = view.check_current(namespace).is_ok();
            (self.current.with_label_values(&[namespace])).set(is_current.into());
            for (state, name) in [(State::Ready, "Ready"), (State::Allocated, "Allocated")] {
                let count = view.count(namespace, state);
                (self.servers.with_label_values(&[namespace, name])).set(count as i64);
            }
        }
    }
}
