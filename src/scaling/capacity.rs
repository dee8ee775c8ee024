//! The fleets as `/capacity`, the status page and the metrics show them.

use std::sync::{Arc, Weak};

use prometheus::{
    GaugeVec, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};
use serde::Serialize;

use super::{
    Scaling,
    sites::Sites,
    spread::{Access, World, spread},
};

#[derive(Debug, Default)]
pub struct Capacity {
    pub fleets: Vec<FleetCapacity>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetCapacity {
    pub cluster: String,
    pub region: String,
    pub namespace: String,
    pub fleet: String,
    pub ready: u32,
    pub allocated: u32,
    pub replicas: u32,
    pub target: u32,
    pub max: u32,
    pub waiting: u32,
    /// Servers that calls want and no fleet can hold.
    pub unmet: u32,
    pub age_seconds: u64,
    pub state: FleetState,
    /// The namespaces of the policies that lead to this fleet.
    #[serde(skip)]
    namespaces: Arc<Vec<String>>,
}

/// Whether a fleet can take more demand and, if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FleetState {
    Scaling,
    AtMax,
    NotDelivering,
    NotReporting,
    Down,
    Drained,
}

impl Capacity {
    /// The body of `/capacity`, with only the fleets of the namespaces that `allows` accepts.
    pub fn to_json(&self, allows: impl Fn(&str) -> bool) -> String {
        let fleets = self.fleets.iter();
        let visible = fleets.filter(|fleet| fleet.namespaces.iter().any(|name| allows(name)));
        serde_json::json!({"fleets": Vec::from_iter(visible)}).to_string()
    }

    pub(super) fn new(world: World<'_>, sites: &Sites) -> Self {
        let mut fleets = Vec::new();
        // A call can be split between fleets. Rounding the running sum makes it count once in all.
        let mut waiting_so_far = 0.0_f64;
        for (fleet, load) in world.fleets.all().iter().zip(spread(world, None)) {
            let ((pool, name), last) = (fleet.id(), fleet.last());
            let Some(site) = sites.get(pool) else {
                continue;
            };
            let (status, max) = (fleet.report.status, fleet.report.limits.max);
            let waiting_before = waiting_so_far.round();
            waiting_so_far += load.waiting_calls;
            fleets.push(FleetCapacity {
                cluster: pool.cluster.clone(),
                region: site.region.clone(),
                namespace: pool.namespace.clone(),
                fleet: name.into(),
                ready: status.ready_replicas,
                allocated: status.allocated_replicas,
                replicas: status.replicas,
                target: last.target,
                max,
                waiting: (waiting_so_far.round() - waiting_before) as u32,
                unmet: load.unmet.round() as u32,
                namespaces: site.namespaces.clone(),
                age_seconds: (world.now - last.at) as u64,
                state: match (world.access)(pool) {
                    _ if !fleet.is_reporting(world.now) => FleetState::NotReporting,
                    Access::Drained => FleetState::Drained,
                    Access::Down => FleetState::Down,
                    Access::Open if load.is_slow => FleetState::NotDelivering,
                    Access::Open if last.target >= max => FleetState::AtMax,
                    Access::Open => FleetState::Scaling,
                },
            });
        }
        Self { fleets }
    }
}

type Figure = fn(&FleetCapacity) -> u32;

const GAUGES: [(&str, &str, Figure); 7] = [
    (
        "allocgate_fleet_ready",
        "Ready servers in a fleet's last report.",
        |fleet| fleet.ready,
    ),
    (
        "allocgate_fleet_allocated",
        "Allocated servers in a fleet's last report.",
        |fleet| fleet.allocated,
    ),
    (
        "allocgate_fleet_target",
        "The last answer to a fleet's autoscaler.",
        |fleet| fleet.target,
    ),
    (
        "allocgate_fleet_max",
        "The max in a fleet's webhook URL.",
        |fleet| fleet.max,
    ),
    (
        "allocgate_fleet_waiting",
        "Calls that wait for a fleet's servers.",
        |fleet| fleet.waiting,
    ),
    (
        "allocgate_fleet_unmet",
        "Servers that a fleet's calls want and no fleet can hold.",
        |fleet| fleet.unmet,
    ),
    (
        "allocgate_fleet_reporting",
        "1 while a fleet's autoscaler calls the webhook.",
        |fleet| (fleet.state != FleetState::NotReporting).into(),
    ),
];

/// The gauges are made anew for each scrape, so that a fleet's series end when it is forgotten.
#[derive(Clone)]
pub struct FleetGauges {
    scaling: Weak<Scaling>,
    described: [GaugeVec; GAUGES.len()],
}

impl FleetGauges {
    pub fn new(scaling: Weak<Scaling>) -> Self {
        let described = Self::empty();
        Self { scaling, described }
    }

    fn empty() -> [GaugeVec; GAUGES.len()] {
        // The label is not called `namespace`, because Prometheus uses that for the pod that it
        // scrapes.
        let labels = ["cluster", "fleet_namespace", "fleet"];
        GAUGES.map(|(name, help, _)| {
            GaugeVec::new(Opts::new(name, help), &labels).expect("a valid metric name")
        })
    }
}

impl Collector for FleetGauges {
    fn desc(&self) -> Vec<&Desc> {
        self.described.iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let capacity = self.scaling.upgrade().map(|s| s.capacity());
        let gauges = Self::empty();
        for fleet in capacity.unwrap_or_default().fleets {
            let labels = [&fleet.cluster, &fleet.namespace, &fleet.fleet];
            for (gauge, (.., figure)) in gauges.iter().zip(GAUGES) {
                gauge.with_label_values(&labels).set(figure(&fleet).into());
            }
        }
        gauges.iter().flat_map(Collector::collect).collect()
    }
}
