//! Judges what the gateway knows. The page takes its headlines, and its verdicts on clusters, fleets
//! and replicas, from [`diagnose`] alone, so that they cannot contradict each other.
//!
//! It is a pure function with no clock, lock or socket, and works from the bottom up:
//!
//! 1. `fleets` judges each fleet by its last report, and by whether calls can reach it.
//! 2. `clusters` judges each cluster by its connections, its fleets and its latest attempts.
//! 3. `replicas` finds those that have not loaded the newest configuration.
//! 4. `calls`, `clusters` and `configuration` each list their findings. The most urgent one of a
//!    list is its headline, so no headline is calmer than anything that it covers.

mod calls;
mod clusters;
mod configuration;
mod facts;
mod fleets;
mod replicas;
#[cfg(test)]
mod tests;

use allocgate_api::clip;
use serde::Serialize;

pub use self::{
    clusters::{ClusterVerdict, Stranded},
    facts::{Attempts, ClusterFacts, Facts, Link, RouteFacts},
    fleets::FleetVerdict,
    replicas::ReplicaVerdict,
};
use super::words::Tone;

/// How many findings stand below a headline.
const MAX_ALSO: usize = 3;
const MAX_HEADLINE_BYTES: usize = 120;
const MAX_DETAIL_BYTES: usize = 600;

/// The lists of verdicts are parallel to the lists in the [`Facts`].
pub struct Diagnosis {
    pub summary: Summary,
    pub clusters: Vec<ClusterVerdict>,
    pub fleets: Vec<FleetVerdict>,
    /// The sentence above the fleets. There is none while they all do well.
    pub fleets_note: Option<Finding>,
    pub stranded: Vec<Stranded>,
    pub key_store: Vec<Finding>,
    pub replicas: Vec<ReplicaVerdict>,
}

/// The three answers on top of the page: do calls succeed, where is the trouble, did my edit load.
#[derive(Serialize)]
pub struct Summary {
    pub calls: Answer,
    pub clusters: Answer,
    pub configuration: Answer,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    #[serde(flatten)]
    pub main: Finding,
    /// Further trouble, with the most urgent first.
    pub also: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Tone,
    pub headline: String,
    pub detail: String,
}

pub fn diagnose(facts: &Facts) -> Diagnosis {
    let fleets = fleets::judge(facts);
    let clusters = clusters::judge(facts, &fleets);
    let stranded = clusters::stranded(facts);
    let key_store = calls::key_store_problems(facts);
    let replicas = replicas::judge(facts.replicas);
    Diagnosis {
        summary: Summary {
            calls: Answer::of(calls::findings(facts, &key_store)),
            clusters: Answer::of(clusters::findings(facts, &clusters, &fleets, &stranded)),
            configuration: Answer::of(configuration::findings(facts, &replicas)),
        },
        fleets_note: fleets::note(facts, &fleets),
        clusters,
        fleets,
        stranded,
        key_store,
        replicas,
    }
}

impl Summary {
    pub fn answers(&self) -> [(&'static str, &Answer); 3] {
        [
            ("Calls", &self.calls),
            ("Clusters", &self.clusters),
            ("Configuration", &self.configuration),
        ]
    }

    /// The most urgent of the three headlines, which the browser's tab shows.
    pub fn worst(&self) -> &Finding {
        let headlines = self.answers().map(|(_, answer)| &answer.main);
        let worst = headlines.into_iter().min_by_key(|finding| finding.level);
        worst.unwrap_or(&self.calls.main)
    }
}

impl Answer {
    /// Of two findings that are equally urgent, the earlier one stands first.
    fn of(mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.level);
        let mut findings = findings.into_iter();
        let main = findings
            .next()
            .expect("every list has a finding for good times");
        let trouble = findings.filter(|finding| finding.level.is_trouble());
        Self {
            main,
            also: trouble.take(MAX_ALSO).collect(),
        }
    }
}

impl Finding {
    fn new(level: Tone, headline: impl AsRef<str>, detail: impl AsRef<str>) -> Self {
        Self {
            level,
            headline: clip(headline.as_ref(), MAX_HEADLINE_BYTES),
            detail: clip(detail.as_ref(), MAX_DETAIL_BYTES),
        }
    }
}
