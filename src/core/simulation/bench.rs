//! Recovery and two simulated clusters with no gateway, for the tests of keys and recovery.

use std::sync::Arc;

use allocgate_api::{ATTEMPT_LABEL, DEFAULT_NAMESPACE, Stamp, pb};
use allocgate_config::policy::Policy;
use allocgate_model::Taken;
use allocgate_telemetry::{Metrics, UnknownResult};

use super::{Fault, Request, SimulatedCluster, Speed, ms, seconds};
use crate::{
    lookup::SentAttempt,
    recovery::Recovery,
    store::Store,
    upstream::{Place, RouteSpec, Upstreams},
};

/// The cluster `eu` answers in 300 ms, and the cluster `dead` never does.
pub struct Bench {
    pub recovery: Arc<Recovery>,
    pub eu: Arc<SimulatedCluster>,
    pub dead: Arc<SimulatedCluster>,
    upstreams: Arc<Upstreams>,
    metrics: Arc<Metrics>,
}

impl Bench {
    pub fn new(shared: Option<&Arc<Store>>) -> Self {
        let bench = Self::without_policies(shared);
        bench.load_policies(&[&bench.eu, &bench.dead]);
        bench
    }

    pub fn without_policies(shared: Option<&Arc<Store>>) -> Self {
        let metrics = Metrics::new();
        let upstreams = Upstreams::new(seconds(0), metrics.clone());
        let [eu, dead] = ["eu", "dead"].map(|name| SimulatedCluster::new(name, Speed::Steady(300)));
        dead.state().lookup_fault = Some(Fault::Hang);
        Self {
            recovery: Arc::new(Recovery::start(
                upstreams.clone(),
                metrics.clone(),
                shared.cloned(),
            )),
            eu,
            dead,
            upstreams,
            metrics,
        }
    }

    pub fn load_policies(&self, clusters: &[&SimulatedCluster]) {
        let policies = Vec::from_iter(clusters.iter().map(|cluster| policy(&cluster.name)));
        let specs = policies
            .iter()
            .zip(clusters)
            .map(|(policy, cluster)| RouteSpec {
                policy,
                allocator: Ok(cluster.allocator()),
                local: false,
            });
        self.upstreams.replace(&Vec::from_iter(specs));
        self.upstreams.tidy();
    }

    /// An attempt that has a server in `eu`.
    pub fn allocated(&self) -> SentAttempt {
        let attempt = unanswered("eu");
        self.allocate_for(attempt.stamp);
        attempt
    }

    pub fn allocate_for(&self, stamp: Stamp) {
        let request = pb::AllocationRequest {
            namespace: DEFAULT_NAMESPACE.into(),
            metadata: Some(pb::MetaPatch {
                labels: [(ATTEMPT_LABEL.into(), stamp.into())].into(),
                ..Default::default()
            }),
            ..Default::default()
        };
        self.eu.add_servers(1);
        let now = ms(self.eu.now());
        self.eu
            .state()
            .model
            .allocate(&request, &mut Taken::new(), now)
            .unwrap();
    }

    pub fn lookups(&self) -> Vec<Request> {
        [&self.eu, &self.dead]
            .map(|cluster| cluster.state().requests.clone())
            .concat()
    }

    pub fn labelled(&self) -> Vec<Stamp> {
        let hits = self
            .lookups()
            .into_iter()
            .filter(|lookup| lookup.server.is_some());
        Vec::from_iter(hits.map(|hit| hit.stamp.unwrap().parse().unwrap()))
    }

    pub fn counted(&self, result: UnknownResult) -> usize {
        counted(&self.metrics, result)
    }
}

/// An attempt that was sent to this cluster just now, and has no server there.
pub fn unanswered(cluster: &str) -> SentAttempt {
    let place = Place {
        cluster: cluster.into(),
        namespace: DEFAULT_NAMESPACE.into(),
        endpoints: vec![format!("{cluster}.example.com:443")],
    };
    SentAttempt::new(Stamp::new(), place)
}

/// Its region has the cluster's name too.
pub fn policy(cluster: &str) -> Policy {
    Policy {
        namespace: DEFAULT_NAMESPACE.into(),
        name: cluster.into(),
        cluster_name: cluster.into(),
        target_namespace: DEFAULT_NAMESPACE.into(),
        region: cluster.into(),
        weight: 1,
        endpoints: vec!["example.com".parse().unwrap()],
        ..Policy::default()
    }
}

/// The sum of `allocgate_unknown_outcomes_total` for this result.
pub fn counted(metrics: &Metrics, result: UnknownResult) -> usize {
    let families = metrics.registry().gather();
    let family = families
        .iter()
        .filter(|family| family.name() == "allocgate_unknown_outcomes_total");
    let series = family.flat_map(|family| family.get_metric());
    let wanted = series.filter(|series| {
        series
            .get_label()
            .iter()
            .any(|label| label.value() == result.as_str())
    });
    wanted
        .map(|series| series.get_counter().get_value() as usize)
        .sum()
}
