//! Everything that the page shows, which is also the JSON of `/status`. Every list is bounded.

use std::{cmp::Reverse, collections::BTreeMap, ops::Deref, time::SystemTime};

use allocgate_core::{recovery::Pending, store};
use allocgate_scaling::{FleetCapacity, Mismatch};
use allocgate_telemetry::ConfigReport;
use serde::Serialize;

use super::{
    calls::RecentCall,
    clusters::Cluster,
    configuration::{self, Certificate, Configuration},
    diagnosis::{
        ClusterFacts, ClusterVerdict, Facts, Finding, FleetVerdict, ReplicaVerdict, Stranded,
        Summary, diagnose,
    },
    history::{ENDINGS, Window},
    issuers::Issuer,
    queues::Queue,
    replicas::{Replica, Replicas, Report},
    words::{Moment, Tone},
};

const MAX_CLUSTERS: usize = 200;
const MAX_QUEUES: usize = 50;
const MAX_CERTIFICATES: usize = 12;
pub const MAX_MESSAGES: usize = 20;
const MAX_RECOVERY_ROWS: usize = 12;

#[derive(Serialize)]
pub struct Status {
    pub version: &'static str,
    pub now: Moment,
    pub started: Moment,
    pub ready: bool,
    pub summary: Summary,
    pub calls: Window<ENDINGS>,
    /// Calls that found no server, and wait for one.
    pub waiting: u64,
    pub clusters: Shown<Judged<Cluster, ClusterVerdict>>,
    pub fleets: Shown<Judged<FleetCapacity, FleetVerdict>>,
    pub fleets_note: Option<Finding>,
    pub queues: Shown<Queue>,
    pub namespaces_without_cluster: Shown<Stranded>,
    pub configuration: Vec<Configuration>,
    /// Files that are not yet complete, each with what it waits for.
    pub held_edits: Shown<String>,
    pub issuers: Vec<Issuer>,
    /// This is empty while the store takes new keys and keeps them.
    pub key_store_problems: Vec<Finding>,
    /// The certificates, with the soonest expiry first.
    pub certificates: Shown<Certificate>,
    pub recoveries: Recoveries,
    /// The calls that got no server, and then those that got one late.
    pub recent_calls: Vec<RecentCall>,
    /// `None` without Redis.
    pub replicas: Option<Replicas<Judged<Replica, ReplicaVerdict>>>,
}

/// The start of a list that may be long.
#[derive(Serialize)]
pub struct Shown<T> {
    pub items: Vec<T>,
    pub omitted: usize,
}

impl<T> Shown<T> {
    pub fn first(limit: usize, mut items: Vec<T>) -> Self {
        let omitted = items.len().saturating_sub(limit);
        items.truncate(limit);
        Self { items, omitted }
    }
}

/// A row with the diagnosis's verdict on it. In JSON the two are one object.
#[derive(Serialize)]
pub struct Judged<Row, Verdict> {
    #[serde(flatten)]
    row: Row,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl<Row, Verdict> Deref for Judged<Row, Verdict> {
    type Target = Row;

    fn deref(&self) -> &Row {
        &self.row
    }
}

fn judged<Row, Verdict>(rows: Vec<Row>, verdicts: Vec<Verdict>) -> Vec<Judged<Row, Verdict>> {
    let pairs = rows.into_iter().zip(verdicts);
    Vec::from_iter(pairs.map(|(row, verdict)| Judged { row, verdict }))
}

#[derive(Serialize)]
pub struct Recoveries {
    pub pending: usize,
    pub by_cluster: BTreeMap<String, usize>,
}

/// What a status is made from.
pub struct Gathered {
    pub now: SystemTime,
    pub started: SystemTime,
    pub own: Report,
    pub replicas: Option<Replicas<Replica>>,
    pub calls: Window<ENDINGS>,
    pub clusters: Vec<(Cluster, ClusterFacts)>,
    pub fleets: Vec<FleetCapacity>,
    pub mismatches: Vec<Mismatch>,
    pub queues: Vec<Queue>,
    pub config: ConfigReport,
    pub held_edits: Vec<String>,
    pub issuers: Vec<Issuer>,
    pub key_store: store::Health,
    pub keys_fail_open: bool,
    pub pending: Pending,
    pub recent_calls: Vec<RecentCall>,
}

impl Status {
    pub fn new(from: Gathered) -> Self {
        let now = from.now;
        let configuration = configuration::parts(&from.config, now);
        let certificates = configuration::certificates(from.config, now);
        let (clusters, cluster_facts): (Vec<_>, Vec<_>) = from.clusters.into_iter().unzip();
        let diagnosis = diagnose(&Facts {
            traffic: (from.replicas.as_ref()).map_or(&from.own.calls, |all| &all.calls),
            clusters: &cluster_facts,
            fleets: &from.fleets,
            mismatches: &from.mismatches,
            key_store: &from.key_store,
            keys_fail_open: from.keys_fail_open,
            configuration: &configuration,
            held_edits: &from.held_edits,
            certificates: &certificates,
            issuers: &from.issuers,
            replicas: from.replicas.as_ref().map_or(&[], |all| &all.items),
        });

        // Trouble comes first, so that cutting a list short never hides it.
        let mut clusters = judged(clusters, diagnosis.clusters);
        clusters.sort_by_key(|it| (it.verdict.level.min(Tone::Good), it.tier()));
        let mut fleets = judged(from.fleets, diagnosis.fleets);
        fleets.sort_by_key(|it| it.verdict.level);
        let mut busiest = Vec::from_iter(from.pending.by_cluster);
        busiest.sort_by_key(|(_, pending)| Reverse(*pending));
        Self {
            version: env!("CARGO_PKG_VERSION"),
            now: Moment::new(now, now),
            started: Moment::new(from.started, now),
            ready: from.own.ready,
            summary: diagnosis.summary,
            calls: from.calls,
            waiting: from.own.calls.waiting,
            clusters: Shown::first(MAX_CLUSTERS, clusters),
            fleets: Shown::first(MAX_CLUSTERS, fleets),
            fleets_note: diagnosis.fleets_note,
            queues: Shown::first(MAX_QUEUES, from.queues),
            namespaces_without_cluster: Shown::first(MAX_MESSAGES, diagnosis.stranded),
            configuration,
            held_edits: Shown::first(MAX_MESSAGES, from.held_edits),
            issuers: from.issuers,
            key_store_problems: diagnosis.key_store,
            certificates: Shown::first(MAX_CERTIFICATES, certificates),
            recoveries: Recoveries {
                pending: from.pending.total,
                by_cluster: busiest.into_iter().take(MAX_RECOVERY_ROWS).collect(),
            },
            recent_calls: from.recent_calls,
            replicas: from.replicas.map(|all| Replicas {
                complete: all.complete,
                calls: all.calls,
                items: judged(all.items, diagnosis.replicas),
            }),
        }
    }
}
