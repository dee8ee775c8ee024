//! Everything that the page shows, which is also the JSON of `/status`. Every list is bounded.

use std::{collections::BTreeMap, time::SystemTime};

use allocgate_api::clip;
use allocgate_core::recovery::Pending;
use allocgate_scaling::FleetCapacity;
use allocgate_telemetry::{CertificateRole, ConfigKind, ConfigReport};
use serde::Serialize;

use super::{
    calls::RecentCall,
    clusters::Cluster,
    history::{ENDINGS, Window},
    issuers::Issuer,
    key_store::Problem,
    namespaces::Stranded,
    queues::Queue,
    replicas::{Replicas, Report},
    summary::{Summary, of_calls, of_clusters, of_configuration},
    words::{Moment, Tone},
};

const MAX_CLUSTERS: usize = 200;
const MAX_QUEUES: usize = 50;
const MAX_CERTIFICATES: usize = 12;
const MAX_MESSAGES: usize = 20;
const MAX_MESSAGE_BYTES: usize = 2000;
const MAX_RECOVERY_ROWS: usize = 12;
/// A certificate this close to its expiry is an alarm. cert-manager would have renewed it by now,
/// even if its lifetime is only an hour.
const EXPIRY_ALARM_SECONDS: i64 = 15 * 60;
const EXPIRY_NOTICE_SECONDS: i64 = 7 * 86_400;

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
    pub clusters: Shown<Cluster>,
    pub fleets: Shown<FleetCapacity>,
    pub queues: Shown<Queue>,
    pub namespaces_without_cluster: Shown<Stranded>,
    pub configuration: Vec<Configuration>,
    /// Files that are not yet complete, each with what it waits for.
    pub held_edits: Shown<String>,
    pub issuers: Vec<Issuer>,
    /// This is empty while the store takes new keys and keeps them.
    pub key_store_problems: Vec<Problem>,
    /// The certificates, with the soonest expiry first.
    pub certificates: Shown<Certificate>,
    pub recoveries: Recoveries,
    /// Failed or failed-over calls, latest first.
    pub recent_calls: Vec<RecentCall>,
    /// `None` without Redis.
    pub replicas: Option<Replicas>,
}

/// The start of a list that may be long.
#[derive(Serialize)]
pub struct Shown<T> {
    pub items: Vec<T>,
    pub omitted: usize,
}

impl<T> Shown<T> {
    fn first(limit: usize, mut items: Vec<T>) -> Self {
        let omitted = items.len().saturating_sub(limit);
        items.truncate(limit);
        Self { items, omitted }
    }
}

#[derive(Serialize)]
pub struct Configuration {
    pub kind: ConfigKind,
    /// The version in use.
    pub loaded: Option<Loaded>,
    /// A later edit that is not in use, or not all of it.
    pub refused: Option<Refused>,
}

#[derive(Serialize)]
pub struct Loaded {
    pub at: Moment,
    pub summary: String,
    pub warnings: Shown<String>,
}

#[derive(Serialize)]
pub struct Refused {
    pub at: Moment,
    pub errors: Shown<String>,
    pub in_part: bool,
}

#[derive(Serialize)]
pub struct Certificate {
    pub role: CertificateRole,
    pub name: String,
    pub expires: Moment,
}

#[derive(Serialize)]
pub struct Recoveries {
    pub pending: usize,
    pub by_cluster: BTreeMap<String, usize>,
}

/// What a status is made from.
pub struct Facts {
    pub now: SystemTime,
    pub started: SystemTime,
    pub own: Report,
    pub replicas: Option<Replicas>,
    pub calls: Window<ENDINGS>,
    pub clusters: Vec<Cluster>,
    pub fleets: Vec<FleetCapacity>,
    pub queues: Vec<Queue>,
    pub stranded: Vec<Stranded>,
    pub config: ConfigReport,
    pub held_edits: Vec<String>,
    pub issuers: Vec<Issuer>,
    pub key_store: Vec<Problem>,
    pub pending: Pending,
    pub recent_calls: Vec<RecentCall>,
}

impl Status {
    pub fn new(facts: Facts) -> Self {
        let now = facts.now;
        let configuration = configuration(&facts.config, now);
        let certificates = certificates(facts.config, now);
        let mut busiest: Vec<_> = facts.pending.by_cluster.into_iter().collect();
        busiest.sort_by_key(|(_, pending)| std::cmp::Reverse(*pending));
        let traffic = facts
            .replicas
            .as_ref()
            .map_or(&facts.own.calls, |all| &all.calls);
        let replicas = facts.replicas.as_ref().map_or(&[][..], |all| &all.items);
        let summary = Summary {
            calls: of_calls(traffic),
            clusters: of_clusters(&facts.clusters, &facts.stranded),
            configuration: of_configuration(
                &configuration,
                &certificates,
                &facts.issuers,
                replicas,
            ),
        };
        Self {
            version: env!("CARGO_PKG_VERSION"),
            now: Moment::new(now, now),
            started: Moment::new(facts.started, now),
            ready: facts.own.ready,
            summary,
            calls: facts.calls,
            waiting: facts.own.calls.waiting,
            clusters: Shown::first(MAX_CLUSTERS, facts.clusters),
            fleets: Shown::first(MAX_CLUSTERS, facts.fleets),
            queues: Shown::first(MAX_QUEUES, facts.queues),
            namespaces_without_cluster: Shown::first(MAX_MESSAGES, facts.stranded),
            configuration,
            held_edits: Shown::first(MAX_MESSAGES, facts.held_edits),
            issuers: facts.issuers,
            key_store_problems: facts.key_store,
            certificates: Shown::first(MAX_CERTIFICATES, certificates),
            recoveries: Recoveries {
                pending: facts.pending.total,
                by_cluster: busiest.into_iter().take(MAX_RECOVERY_ROWS).collect(),
            },
            recent_calls: facts.recent_calls,
            replicas: facts.replicas,
        }
    }
}

fn configuration(report: &ConfigReport, now: SystemTime) -> Vec<Configuration> {
    let messages = |all: &[String]| {
        Shown::first(
            MAX_MESSAGES,
            all.iter()
                .map(|text| clip(text, MAX_MESSAGE_BYTES))
                .collect(),
        )
    };
    let parts = ConfigKind::ALL.map(|kind| Configuration {
        kind,
        loaded: report.loaded.get(&kind).map(|loaded| Loaded {
            at: Moment::new(loaded.at, now),
            summary: clip(&loaded.summary, MAX_MESSAGE_BYTES),
            warnings: messages(&loaded.warnings),
        }),
        refused: report.refused.get(&kind).map(|refused| Refused {
            at: Moment::new(refused.at, now),
            errors: messages(&refused.errors),
            in_part: refused.in_part,
        }),
    });
    parts
        .into_iter()
        .filter(|part| part.loaded.is_some() || part.refused.is_some())
        .collect()
}

fn certificates(report: ConfigReport, now: SystemTime) -> Vec<Certificate> {
    let mut certificates = Vec::new();
    for (role, ends) in report.expiries {
        certificates.extend(ends.into_iter().map(|(name, end)| Certificate {
            role,
            name,
            expires: Moment::new(end, now),
        }));
    }
    certificates.sort_by_key(|certificate| -certificate.expires.seconds_ago);
    certificates
}

pub fn title(kind: ConfigKind) -> &'static str {
    match kind {
        ConfigKind::Policy => "Policies",
        ConfigKind::Tls => "Server certificate",
        ConfigKind::ClientCa => "Client CAs",
        ConfigKind::Secrets => "Secrets",
        ConfigKind::Clients => "Clients file",
        ConfigKind::Queues => "Queues file",
    }
}

impl Configuration {
    pub fn title(&self) -> &'static str {
        title(self.kind)
    }

    /// What serves calls after an edit that went live but for its errors.
    pub fn serving_in_part(&self) -> &'static str {
        match self.kind {
            ConfigKind::Secrets => {
                "The policies that name them are live. Each line says what became of their clusters."
            }
            _ => {
                "Each policy is live in its last good version. One that never had any is left out."
            }
        }
    }
}

impl Certificate {
    pub fn purpose(&self) -> &'static str {
        match self.role {
            CertificateRole::Server => "shown to callers",
            CertificateRole::ClientCa => "trusted for callers",
            CertificateRole::ClusterClient => "shown to clusters",
            CertificateRole::ClusterCa => "trusted for clusters",
        }
    }

    pub fn tone(&self) -> Tone {
        match -self.expires.seconds_ago {
            ..EXPIRY_ALARM_SECONDS => Tone::Bad,
            EXPIRY_ALARM_SECONDS..EXPIRY_NOTICE_SECONDS => Tone::Warn,
            _ => Tone::Idle,
        }
    }
}
