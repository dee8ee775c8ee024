//! Which replicas have not loaded the newest configuration.
//!
//! It goes only by what the replicas have published, so every replica's page names the same ones.

use allocgate_telemetry::ConfigKind;
use serde::Serialize;

use crate::admin::status::{
    configuration::title,
    replicas::{Content, Replica, Report},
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

    let verdicts = replicas.iter().map(|replica| {
        let own = &replica.report;
        let kinds = || ConfigKind::ALL.into_iter().filter(|_| is_compared(replica));
        let lags = Vec::from_iter(
            kinds().filter_map(|kind| Some((kind, ahead_of(own, kind, &compared)?))),
        );
        let rivals = Vec::from_iter(
            kinds().filter_map(|kind| Some((kind, rival_of(own, kind, &compared)?))),
        );
        let named = |others: &[(ConfigKind, &Report)]| {
            let names = others
                .iter()
                .map(|(kind, it)| format!("{} in {}", it.name, title(*kind)));
            listed(&Vec::from_iter(names))
        };
        let (level, configuration) = match (!own.refused.is_empty(), !lags.is_empty()) {
            _ if !replica.is_running() => (Tone::Idle, "is leaving, and is not compared".into()),
            (true, true) => (
                Tone::Bad,
                format!("has errors, and is behind {}", named(&lags)),
            ),
            (true, false) => (Tone::Bad, "has errors".into()),
            (false, true) => (Tone::Warn, format!("is behind {}", named(&lags))),
            _ if !rivals.is_empty() => (Tone::Warn, format!("differs from {}", named(&rivals))),
            _ if !is_compared(replica) => (Tone::Idle, "runs another release".into()),
            _ if compared.len() == 1 => (Tone::Idle, "has no replica to compare with".into()),
            _ => (Tone::Good, "has the newest configuration".into()),
        };
        ReplicaVerdict {
            level,
            behind_in: lags.iter().map(|(kind, _)| *kind).collect(),
            configuration,
        }
    });
    verdicts.collect()
}

/// The replica whose version of this kind is known to be newer, if there is one.
fn ahead_of<'a>(own: &Report, kind: ConfigKind, all: &[&'a Report]) -> Option<&'a Report> {
    let own = own.content(kind)?;
    let (editor, latest) = (all.iter())
        .filter_map(|it| Some((*it, it.content(kind)?)))
        .filter(|(_, content)| !content.replaced.is_empty())
        .max_by_key(|(report, content)| (content.since_ms, &report.name))?;
    (latest.digest != own.digest && is_older(own, latest)).then_some(editor)
}

/// Only an edit that a running replica has loaded shows an order. A later start does not, because a
/// replica can start on old files.
fn is_older(own: &Content, latest_edit: &Content) -> bool {
    own.since_ms <= latest_edit.since_ms || latest_edit.replaced.contains(&own.digest)
}

/// A replica that has another version, where nothing shows which of the two is newer.
fn rival_of<'a>(own: &Report, kind: ConfigKind, all: &[&'a Report]) -> Option<&'a Report> {
    let may_be_newest = |report: &Report| ahead_of(report, kind, all).is_none();
    let mut others = all.iter().filter(|it| it.digest(kind) != own.digest(kind));
    others
        .find(|it| may_be_newest(own) && may_be_newest(it))
        .copied()
}
