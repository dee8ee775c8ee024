//! The fleets' metrics. They are made anew for each scrape, so that a fleet's series end when it is
//! forgotten.

use std::sync::Weak;

use prometheus::{
    CounterVec, GaugeVec, IntCounter, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use super::{FleetCapacity, FleetState, Scaling};

type Figure = fn(&FleetCapacity) -> f64;

const GAUGES: [(&str, &str, Figure); 9] = [
    (
        "allocgate_fleet_ready",
        "Ready servers in a fleet's last report.",
        |fleet| fleet.ready.into(),
    ),
    (
        "allocgate_fleet_starting",
        "Servers in a fleet's last report that are not yet Ready.",
        |fleet| fleet.starting.into(),
    ),
    (
        "allocgate_fleet_at_once_target",
        "The at-once in a fleet's webhook URL.",
        |fleet| fleet.at_once_target,
    ),
    (
        "allocgate_fleet_allocated",
        "Allocated servers in a fleet's last report.",
        |fleet| fleet.allocated.into(),
    ),
    (
        "allocgate_fleet_target",
        "The last answer to a fleet's autoscaler.",
        |fleet| fleet.target.into(),
    ),
    (
        "allocgate_fleet_max",
        "The max in a fleet's webhook URL.",
        |fleet| fleet.max.into(),
    ),
    (
        "allocgate_fleet_waiting",
        "Calls that wait for a fleet's servers.",
        |fleet| fleet.waiting.into(),
    ),
    (
        "allocgate_fleet_unmet",
        "Servers that a fleet's calls want and no fleet can hold.",
        |fleet| fleet.unmet.into(),
    ),
    (
        "allocgate_fleet_reporting",
        "1 while a fleet's autoscaler calls the webhook.",
        |fleet| (fleet.state != FleetState::NotReporting).into(),
    ),
];

#[derive(Clone)]
pub struct FleetMetrics {
    scaling: Weak<Scaling>,
    described: Series,
}

#[derive(Clone)]
struct Series {
    gauges: [GaugeVec; GAUGES.len()],
    calls: CounterVec,
    unmatched: IntCounter,
}

impl Series {
    fn new() -> Self {
        const VALID: &str = "a valid metric name";
        // The label is not called `namespace`, because Prometheus uses that for the pod that it
        // scrapes.
        let labels = ["cluster", "fleet_namespace", "fleet", "at_once"];
        let calls = Opts::new(
            "allocgate_fleet_calls_total",
            "Calls whose first choice is a fleet, by whether they got a server at once.",
        );
        let unmatched = Opts::new(
            "allocgate_scaling_unmatched_calls_total",
            "Calls that found no server, and whose selectors no reporting fleet meets.",
        );
        let gauge = |(name, help, _)| GaugeVec::new(Opts::new(name, help), &labels[..3]);
        Self {
            gauges: GAUGES.map(|each| gauge(each).expect(VALID)),
            calls: CounterVec::new(calls, &labels).expect(VALID),
            unmatched: IntCounter::with_opts(unmatched).expect(VALID),
        }
    }

    fn all(&self) -> impl Iterator<Item = &dyn Collector> {
        let gauges = self.gauges.iter().map(|gauge| gauge as &dyn Collector);
        gauges.chain([&self.calls as &dyn Collector, &self.unmatched])
    }
}

impl FleetMetrics {
    pub fn new(scaling: Weak<Scaling>) -> Self {
        let described = Series::new();
        Self { scaling, described }
    }
}

impl Collector for FleetMetrics {
    fn desc(&self) -> Vec<&Desc> {
        self.described.all().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let capacity = self.scaling.upgrade().map(|it| it.capacity());
        let (capacity, series) = (capacity.unwrap_or_default(), Series::new());
        series.unmatched.inc_by(capacity.unmatched_calls);
        for fleet in &capacity.fleets {
            let (cluster, namespace, name) = (&*fleet.cluster, &*fleet.namespace, &*fleet.fleet);
            for (gauge, (.., figure)) in series.gauges.iter().zip(GAUGES) {
                (gauge.with_label_values(&[cluster, namespace, name])).set(figure(fleet));
            }
            for (at_once, calls) in ["true", "false"].into_iter().zip(fleet.calls) {
                let labels = [cluster, namespace, name, at_once];
                series.calls.with_label_values(&labels).inc_by(calls);
            }
        }
        series.all().flat_map(Collector::collect).collect()
    }
}
