//! The fleets as `/capacity`, the status page and the metrics show them.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Seconds, fleet::Access, planner::Planner, sites::Sites, unmatched::Unmatched};

#[derive(Debug, Default)]
pub struct Capacity {
    pub fleets: Vec<FleetCapacity>,
    /// Those with the most calls come first.
    unmatched: Vec<UnmatchedCalls>,
    /// A running count of this replica's unmatched calls that found no server.
    pub(super) unmatched_calls: u64,
}

/// Recent calls whose selectors no reporting fleet meets.
#[derive(Debug)]
struct UnmatchedCalls {
    selectors: Vec<String>,
    /// Each with the namespaces of the policies that lead to it.
    clusters: Vec<(String, Arc<Vec<String>>)>,
    calls: u64,
    waiting: u32,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetCapacity {
    pub cluster: String,
    pub region: String,
    pub namespace: String,
    pub fleet: String,
    pub ready: u32,
    pub starting: u32,
    pub allocated: u32,
    pub replicas: u32,
    pub target: u32,
    pub max: u32,
    pub waiting: u32,
    /// Servers that calls want and no fleet can hold.
    pub unmet: u32,
    pub age_seconds: u64,
    pub state: FleetState,
    #[serde(skip)]
    pub(super) at_once_target: f64,
    /// Running counts of the calls that had it as their first choice: those that were served at
    /// once, and the others.
    #[serde(skip)]
    pub(super) calls: [f64; 2],
    /// The namespaces of the policies that lead to this fleet.
    #[serde(skip)]
    namespaces: Arc<Vec<String>>,
}

/// Whether a fleet can take more demand and, if not, why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FleetState {
    #[default]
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
        let is_visible = |namespaces: &[String]| namespaces.iter().any(|name| allows(name));
        let fleets = Vec::from_iter(self.fleets.iter().filter(|it| is_visible(&it.namespaces)));
        let unmatched = self.unmatched.iter().filter_map(|it| {
            let clusters = it.clusters.iter().filter(|(_, lead)| is_visible(lead));
            let clusters = BTreeSet::from_iter(clusters.map(|(name, _)| name));
            (!clusters.is_empty()).then(|| {
                json!({"selectors": it.selectors, "clusters": clusters, "calls": it.calls, "waiting": it.waiting})
            })
        });
        #[derive(Serialize)]
        struct Body<'a> {
            fleets: Vec<&'a FleetCapacity>,
            unmatched: Vec<Value>,
        }
        let unmatched = unmatched.collect();
        serde_json::to_string(&Body { fleets, unmatched }).expect("every key is text")
    }

    pub(super) fn new(now: Seconds, planner: &Planner, sites: &Sites) -> Self {
        let mut fleets = Vec::new();
        // A call can be split between fleets. Rounding the running sum makes it count once in all.
        let mut waiting_so_far = 0.0_f64;
        for fleet in planner.fleets.sorted() {
            let (report, last, load) = (&fleet.report, fleet.last(), fleet.load);
            let Some(site) = sites.get(&report.pool) else {
                continue;
            };
            let (status, max, target) = (report.status, report.limits.max, fleet.answer.size);
            let waiting_before = waiting_so_far.round();
            waiting_so_far += load.waiting_calls;
            fleets.push(FleetCapacity {
                cluster: report.pool.cluster.clone(),
                region: site.region.clone(),
                namespace: report.pool.namespace.clone(),
                fleet: report.name.clone(),
                ready: status.ready_replicas,
                starting: last.starting as u32,
                allocated: status.allocated_replicas,
                replicas: status.replicas,
                target,
                max,
                waiting: (waiting_so_far.round() - waiting_before) as u32,
                unmet: load.unmet.round() as u32,
                age_seconds: (now - last.at) as u64,
                state: match fleet.access {
                    _ if !fleet.is_reporting(now) => FleetState::NotReporting,
                    Access::Drained => FleetState::Drained,
                    Access::Down => FleetState::Down,
                    Access::Open if fleet.delivery.slow_rate.is_some() => FleetState::NotDelivering,
                    Access::Open if target >= max => FleetState::AtMax,
                    Access::Open => FleetState::Scaling,
                },
                at_once_target: report.limits.at_once,
                calls: [fleet.demand.at_once, fleet.demand.not_at_once],
                namespaces: site.namespaces.clone(),
            });
        }
        Self {
            fleets,
            unmatched: unmatched(planner, sites),
            unmatched_calls: planner.unmatched_calls,
        }
    }
}

fn unmatched(planner: &Planner, sites: &Sites) -> Vec<UnmatchedCalls> {
    let entries = planner.unmatched.entries().map(|entry| {
        let (_, pools) = Unmatched::key(&entry.kind);
        let clusters = (pools.iter())
            .filter_map(|pool| Some((pool.cluster.clone(), sites.get(pool)?.namespaces.clone())));
        UnmatchedCalls {
            selectors: entry.selectors(),
            clusters: clusters.collect(),
            calls: entry.calls,
            waiting: entry.waiting(&planner.waiting),
        }
    });
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| Reverse(entry.calls));
    entries
}
