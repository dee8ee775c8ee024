//! What replicas on one Redis tell each other, and the view of them all.

use std::{collections::BTreeMap, time::Duration};

use allocgate_core::store::{StoreError, roster::Posted};
use allocgate_telemetry::{ConfigKind, ConfigReport, Ending};
use serde::{Deserialize, Serialize};

use super::{
    history::{ENDINGS, Tally, Window},
    view::title,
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
    pub calls: Traffic,
    /// A digest for each kind of configuration. Within one release, equal content has equal
    /// digests.
    pub digests: BTreeMap<String, String>,
    /// The kinds that have errors.
    pub refused: Vec<String>,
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
pub struct Replicas {
    /// `false` while Redis does not answer: only this replica is known.
    pub complete: bool,
    /// The calls of all replicas together.
    pub calls: Traffic,
    /// The replicas, sorted by name.
    pub items: Vec<Replica>,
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
        calls: &Window<ENDINGS>,
        waiting: u64,
        config: &ConfigReport,
    ) -> Self {
        let digests = config.digests.iter();
        let refused = config.refused.keys();
        Self {
            name: name.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready,
            calls: Traffic {
                last_minute: calls.last_minute().into(),
                latest: calls.latest().into(),
                waiting,
            },
            digests: digests
                .map(|(kind, digest)| (kind.as_str().to_owned(), format!("{digest:016x}")))
                .collect(),
            refused: refused.map(|kind| kind.as_str().to_owned()).collect(),
        }
    }

    fn differences(&self, other: &Self) -> Option<Vec<ConfigKind>> {
        let differs =
            |kind: &ConfigKind| self.digests.get(kind.as_str()) != other.digests.get(kind.as_str());
        (self.version == other.version)
            .then(|| ConfigKind::ALL.into_iter().filter(differs).collect())
    }
}

impl Replicas {
    pub fn new(own: &Report, others: &Result<Vec<Posted<Report>>, StoreError>) -> Self {
        let reports = others
            .iter()
            .flatten()
            .map(|posted| (&posted.document, posted.age));
        let mut calls = Traffic::default();
        let mut items = Vec::new();
        for (report, age) in [(own, Duration::ZERO)].into_iter().chain(reports) {
            calls.last_minute.add(&report.calls.last_minute);
            calls.latest.add(&report.calls.latest);
            calls.waiting += report.calls.waiting;
            items.push(Replica {
                this: items.is_empty(),
                silent: age > LIFETIME / 2,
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
    /// What sets its configuration apart, if anything does.
    pub fn difference(&self) -> Option<String> {
        let kinds = self.differs_in.as_ref().filter(|kinds| !kinds.is_empty())?;
        let titles: Vec<_> = kinds.iter().map(|kind| title(*kind)).collect();
        Some(format!(
            "differs from this replica in: {}",
            titles.join(", ")
        ))
    }
}
