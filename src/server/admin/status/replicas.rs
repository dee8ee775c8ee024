//! What replicas on one Redis tell each other, and the view of them all.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use allocgate_core::store::{StoreError, roster::Posted};
use allocgate_telemetry::{ConfigKind, ConfigReport, Ending};
use serde::{Deserialize, Serialize};

use super::{
    history::{ENDINGS, Tally, Window},
    words::counted,
};

pub const TOPIC: &str = "status";
pub const INTERVAL: Duration = Duration::from_secs(2);
pub const LIFETIME: Duration = Duration::from_secs(10);

/// Calls by the name of their ending, so that releases with different endings can add them up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts(BTreeMap<String, u64>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub last_minute: Counts,
    /// The calls of the last few seconds alone.
    pub latest: Counts,
    /// Calls that found no server, and wait for one.
    pub waiting: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub name: String,
    pub version: String,
    pub ready: bool,
    /// When the replica started, and when it wrote this, in milliseconds of Unix time.
    pub started_ms: u64,
    pub written_ms: u64,
    pub calls: Traffic,
    /// What it has in use, for each kind of configuration.
    pub contents: BTreeMap<String, Content>,
    /// The kinds that have errors.
    pub refused: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Content {
    /// Within one release, equal content has equal digests.
    pub digest: String,
    /// When it came into use, in milliseconds of Unix time.
    pub since_ms: u64,
    /// The digests of the contents before it, latest first. Empty if the replica started with it.
    pub replaced: Vec<String>,
}

#[derive(Serialize)]
pub struct Replica {
    #[serde(flatten)]
    pub report: Report,
    pub this: bool,
    /// It has missed its last reports, and is about to drop out.
    pub silent: bool,
    /// The kinds of configuration in which it differs from this replica. `None` for another release.
    pub differs_in: Option<Vec<ConfigKind>>,
}

#[derive(Serialize)]
pub struct Replicas<Row> {
    /// `false` while Redis does not answer: only this replica is known.
    pub complete: bool,
    /// The calls of all replicas together.
    pub calls: Traffic,
    /// The replicas, sorted by name.
    pub items: Vec<Row>,
}

impl Counts {
    pub fn of(&self, ending: Ending) -> u64 {
        self.0.get(ending.as_str()).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn words(&self) -> String {
        counted(self.total() as usize, "call", "calls")
    }

    /// The part that got a server, if there was any call.
    pub fn served(&self) -> Option<f64> {
        let served = self.of(Ending::Allocated) + self.of(Ending::FailedOver);
        (self.total() > 0).then(|| served as f64 / self.total() as f64)
    }

    fn add(&mut self, other: &Self) {
        for (ending, calls) in &other.0 {
            *self.0.entry(ending.clone()).or_default() += calls;
        }
    }
}

impl From<Tally<ENDINGS>> for Counts {
    fn from(tally: Tally<ENDINGS>) -> Self {
        let names = Ending::ALL.map(|ending| ending.as_str().to_owned());
        Self(names.into_iter().zip(tally.counts).collect())
    }
}

impl Report {
    pub fn new(
        name: &str,
        ready: bool,
        started: SystemTime,
        calls: &Window<ENDINGS>,
        waiting: u64,
        config: &ConfigReport,
    ) -> Self {
        let contents = config.contents.iter().map(|(kind, content)| {
            let text = |digest| format!("{digest:016x}");
            let content = Content {
                digest: text(content.digest),
                since_ms: unix_ms(content.since),
                replaced: content.replaced.iter().copied().map(text).collect(),
            };
            (kind.as_str().to_owned(), content)
        });
        let refused = config.refused.keys();
        Self {
            name: name.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready,
            started_ms: unix_ms(started),
            written_ms: unix_ms(SystemTime::now()),
            calls: Traffic {
                last_minute: calls.last_minute().into(),
                latest: calls.latest().into(),
                waiting,
            },
            contents: contents.collect(),
            refused: refused.map(|kind| kind.as_str().to_owned()).collect(),
        }
    }

    pub fn content(&self, kind: ConfigKind) -> Option<&Content> {
        self.contents.get(kind.as_str())
    }

    pub fn digest(&self, kind: ConfigKind) -> Option<&str> {
        Some(&self.content(kind)?.digest)
    }

    /// Whether this is a later run of the same replica. The name alone cannot tell, because hosts
    /// without `HOSTNAME` can share one.
    fn succeeds(&self, other: &Self) -> bool {
        self.name == other.name && self.started_ms > other.written_ms
    }

    fn differences(&self, other: &Self) -> Option<Vec<ConfigKind>> {
        let differs = |kind: &ConfigKind| self.digest(*kind) != other.digest(*kind);
        (self.version == other.version)
            .then(|| ConfigKind::ALL.into_iter().filter(differs).collect())
    }
}

fn unix_ms(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis() as u64
}

impl Replicas<Replica> {
    pub fn new(own: &Report, others: &Result<Vec<Posted<Report>>, StoreError>) -> Self {
        let posted = others.iter().flatten();
        let posted = posted.map(|posted| (&posted.document, posted.age));
        let reports = Vec::from_iter([(own, Duration::ZERO)].into_iter().chain(posted));
        let mut calls = Traffic::default();
        let mut items = Vec::new();
        for &(report, age) in &reports {
            // The last report of a replica's earlier run stays in Redis until it expires.
            let this = items.is_empty();
            if !this && reports.iter().any(|(other, _)| other.succeeds(report)) {
                continue;
            }
            let silent = age > LIFETIME / 2;
            calls.last_minute.add(&report.calls.last_minute);
            calls.latest.add(&report.calls.latest);
            // The calls that waited on a dead replica have ended with it.
            calls.waiting += if silent { 0 } else { report.calls.waiting };
            items.push(Replica {
                this,
                silent,
                differs_in: report.differences(own),
                report: report.clone(),
            });
        }
        items.sort_by(|a, b| a.report.name.cmp(&b.report.name));
        Self {
            complete: others.is_ok(),
            calls,
            items,
        }
    }
}

impl Replica {
    /// `false` for another replica that has died or is shutting down. Its successor may have
    /// another name, as a new pod does, and the two must not both count.
    pub fn is_running(&self) -> bool {
        self.this || self.report.ready && !self.silent
    }
}
