//! Which replicas have not loaded the newest configuration.
//!
//! It goes only by what the replicas have published, so every replica's page names the same ones.

use allocgate_telemetry::ConfigKind;
use serde::Serialize;

use crate::admin::status::{
    configuration::title,
    replicas::{Replica, Report},
    words::{Tone, listed},
};

#[derive(Debug, Serialize)]
pub struct ReplicaVerdict {
    pub level: Tone,
    /// The kinds of configuration of which another replica has a newer version.
    pub behind_in: Vec<ConfigKind>,
    /// How its configuration compares, in words that complete "the replica".
    pub configuration: String,
}

pub fn judge(replicas: &[Replica]) -> Vec<ReplicaVerdict> {
    // Digests are comparable only within one release.
    let is_compared = |replica: &Replica| replica.is_running() && replica.differs_in.is_some();
    let compared = replicas.iter().filter(|replica| is_compared(replica));
    let compared = Vec::from_iter(compared.map(|replica| &replica.report));
    let leaders = ConfigKind::ALL.map(|kind| Some((kind, leader(kind, &compared)?)));

    let verdicts = replicas.iter().map(|replica| {
        let report = &replica.report;
        let lags = leaders.iter().flatten().filter(|(kind, leader)| {
            is_compared(replica) && report.digest(*kind) != leader.digest(*kind)
        });
        let behind_in = Vec::from_iter(lags.clone().map(|(kind, _)| *kind));
        let lags = lags.map(|(kind, leader)| format!("{} in {}", leader.name, title(*kind)));
        let lags = listed(&Vec::from_iter(lags));
        let (has_errors, is_behind) = (!report.refused.is_empty(), !behind_in.is_empty());
        let (level, configuration) = match (has_errors, is_behind) {
            _ if !replica.is_running() => (Tone::Idle, "is leaving, and is not compared".into()),
            (true, true) => (Tone::Bad, format!("has errors, and is behind {lags}")),
            (true, false) => (Tone::Bad, "has errors".into()),
            (false, true) => (Tone::Warn, format!("is behind {lags}")),
            _ if is_compared(replica) => (Tone::Good, "has the newest configuration".into()),
            _ => (Tone::Idle, "runs another release".into()),
        };
        ReplicaVerdict {
            level,
            behind_in,
            configuration,
        }
    });
    verdicts.collect()
}

/// The replica that was the last to bring a new version of this kind into use.
fn leader<'a>(kind: ConfigKind, reports: &[&'a Report]) -> Option<&'a Report> {
    let contents = || {
        reports
            .iter()
            .filter_map(|it| Some((*it, it.content(kind)?)))
    };
    // A replica that starts with what another has, or has already replaced, brings nothing new.
    let new = contents().filter(|(_, own)| {
        own.replaced.is_some()
            || !contents().any(|(_, other)| {
                other.replaced.as_ref() == Some(&own.digest)
                    || other.digest == own.digest && other.since_ms < own.since_ms
            })
    });
    let latest = new.max_by_key(|(report, content)| (content.since_ms, &report.name));
    latest.map(|(report, _)| report)
}
