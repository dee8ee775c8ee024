//! A [`World`] owns the facts, so that a test can change a few and read the diagnosis.

mod calls;
mod capacity;
mod properties;
mod replicas;

use std::time::Duration;

use allocgate_core::store::{self, roster::Posted};
use allocgate_scaling::{FleetCapacity, FleetState, Mismatch};

use super::{clusters::Health, fleets::Condition, *};
use crate::admin::status::{
    history::{ENDINGS, Tally},
    replicas::{Content, Counts, Replica, Replicas, Report, Traffic},
};

#[derive(Default)]
struct World {
    traffic: Traffic,
    clusters: Vec<ClusterFacts>,
    fleets: Vec<FleetCapacity>,
    mismatches: Vec<Mismatch>,
    key_store: store::Health,
    keys_fail_open: bool,
    held_edits: Vec<String>,
    replicas: Vec<Replica>,
}

impl World {
    /// These clusters are up, and nothing else is known.
    fn of(clusters: &[&str]) -> Self {
        let cluster = |name: &&str| ClusterFacts {
            name: name.to_string(),
            routes: vec![route("default")],
            ..ClusterFacts::default()
        };
        Self {
            clusters: clusters.iter().map(cluster).collect(),
            ..Self::default()
        }
    }

    fn diagnose(&self) -> Diagnosis {
        diagnose(&Facts {
            traffic: &self.traffic,
            clusters: &self.clusters,
            fleets: &self.fleets,
            mismatches: &self.mismatches,
            key_store: &self.key_store,
            keys_fail_open: self.keys_fail_open,
            configuration: &[],
            held_edits: &self.held_edits,
            certificates: &[],
            issuers: &[],
            replicas: &self.replicas,
        })
    }
}

fn route(namespace: &str) -> RouteFacts {
    RouteFacts {
        namespace: Some(namespace.into()),
        target_namespace: "games".into(),
        is_drained: false,
        link: Link::Up,
    }
}

/// The fleet `arena`, which has been asked for as many servers as it has.
fn fleet(cluster: &str, [allocated, ready, starting]: [u32; 3], max: u32) -> FleetCapacity {
    let mut fleet = FleetCapacity::default();
    (fleet.cluster, fleet.namespace, fleet.fleet) =
        (cluster.into(), "games".into(), "arena".into());
    (fleet.allocated, fleet.ready, fleet.starting) = (allocated, ready, starting);
    fleet.replicas = allocated + ready + starting;
    (fleet.target, fleet.max) = (fleet.replicas, max);
    if fleet.target >= max {
        fleet.state = FleetState::AtMax;
    }
    fleet
}

fn mismatch() -> Mismatch {
    Mismatch {
        selectors: "agones.dev/fleet=arnea".into(),
        clusters: "eu".into(),
        advice: "check the calls' selectors".into(),
        calls: 2.0,
    }
}

fn counts(counts: [u64; ENDINGS]) -> Counts {
    let seconds = 0.0;
    Tally { counts, seconds }.into()
}

/// A replica whose policies have had this digest since this time, and had `replaced` before.
fn report(name: &str, digest: &str, since_ms: u64, replaced: Option<&str>) -> Report {
    let content = Content {
        digest: digest.into(),
        since_ms,
        replaced: Vec::from_iter(replaced.map(Into::into)),
    };
    Report {
        name: name.into(),
        ready: true,
        contents: [("policy".into(), content)].into(),
        ..Report::default()
    }
}

/// The replicas as `own` sees them. Each of the others comes with its report's age in seconds.
fn seen_by<'a>(
    own: &Report,
    others: impl IntoIterator<Item = (&'a Report, u64)>,
) -> Replicas<Replica> {
    let posted = others.into_iter().map(|(report, age)| Posted {
        age: Duration::from_secs(age),
        document: report.clone(),
    });
    Replicas::new(own, &Ok(posted.collect()))
}

fn line(finding: &Finding) -> String {
    [finding.level.as_str(), &finding.headline, &finding.detail].join(" | ")
}

fn lines(answer: &Answer) -> Vec<String> {
    Vec::from_iter([&answer.main].into_iter().chain(&answer.also).map(line))
}
