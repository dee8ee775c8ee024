//! The fleets' metrics. They are made anew for each scrape, so that a fleet's series end when it is
//! forgotten.

use prometheus::{
    CounterVec, GaugeVec, IntCounter, Opts,
    core::Collector,
    proto::{LabelPair, Metric, MetricFamily},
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

const VALID: &str = "a valid metric name";
/// The label is not called `namespace`, because Prometheus uses that for the pod that it scrapes.
const LABELS: [&str; 4] = ["cluster", "fleet_namespace", "fleet", "at_once"];

impl Scaling {
    /// Each family is made only when it is asked for, because those of thousands of fleets would
    /// take tens of megabytes together. It belongs on a blocking thread.
    pub fn each_metric(&self, mut visit: impl FnMut(MetricFamily)) {
        let capacity = self.capacity();
        let mut show = |metric: &dyn Collector| {
            let families = metric.collect().into_iter();
            for mut family in families.filter(|it| !it.get_metric().is_empty()) {
                family.mut_metric().sort_by(|a, b| values(a).cmp(values(b)));
                visit(family);
            }
        };
        for (name, help, figure) in GAUGES {
            let gauge = GaugeVec::new(Opts::new(name, help), &LABELS[..3]).expect(VALID);
            for it in &capacity.fleets {
                let labels = [&it.cluster, &it.namespace, &it.fleet];
                gauge.with_label_values(&labels).set(figure(it));
            }
            show(&gauge);
        }

        let calls = Opts::new(
            "allocgate_fleet_calls_total",
            "Calls whose first choice is a fleet, by whether they got a server at once.",
        );
        let calls = CounterVec::new(calls, &LABELS).expect(VALID);
        for it in &capacity.fleets {
            for (at_once, count) in ["true", "false"].into_iter().zip(it.calls) {
                let labels = [&it.cluster, &it.namespace, &it.fleet, at_once];
                calls.with_label_values(&labels).inc_by(count);
            }
        }
        show(&calls);

        let unmatched = IntCounter::new(
            "allocgate_scaling_unmatched_calls_total",
            "Calls that found no server, and whose selectors no reporting fleet meets.",
        );
        let unmatched = unmatched.expect(VALID);
        unmatched.inc_by(capacity.unmatched_calls);
        show(&unmatched);
    }
}

fn values(series: &Metric) -> impl Iterator<Item = &str> {
    series.get_label().iter().map(LabelPair::value)
}
