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
    /// Its only trouble is that another replica's version differs, and neither is known to be newer.
    #[serde(skip)]
    pub only_differs: bool,
    /// How its configuration compares, in words that complete "the replica".
    pub configuration: String,
}

/// What the replicas have loaded of one kind of configuration.
struct Versions<'a> {
    kind: ConfigKind,
    all: &'a [&'a Report],
    /// With the replica that loaded it.
    latest_edit: Option<(&'a Report, &'a Content)>,
}

pub fn judge(replicas: &[Replica]) -> Vec<ReplicaVerdict> {
    // Digests are comparable only within one release.
    let is_compared = |replica: &Replica| replica.is_running() && replica.differs_in.is_some();
    let compared = replicas.iter().filter(|replica| is_compared(replica));
    let compared = Vec::from_iter(compared.map(|replica| &replica.report));
    let versions = ConfigKind::ALL.map(|kind| Versions::of(kind, &compared));

    let verdicts = replicas.iter().map(|replica| {
        let own = &replica.report;
        let kinds = || versions.iter().filter(|_| is_compared(replica));
        let lags = Vec::from_iter(kinds().filter_map(|it| Some((it.kind, it.ahead_of(own)?))));
        let rivals = Vec::from_iter(kinds().filter_map(|it| Some((it.kind, it.rival_of(own)?))));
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
            only_differs: own.refused.is_empty() && lags.is_empty() && !rivals.is_empty(),
            configuration,
        }
    });
    verdicts.collect()
}

impl<'a> Versions<'a> {
    fn of(kind: ConfigKind, all: &'a [&'a Report]) -> Self {
        let latest_edit = (all.iter())
            .filter_map(|it| Some((*it, it.content(kind)?)))
            .filter(|(_, content)| !content.replaced.is_empty())
            .max_by_key(|(report, content)| (content.since_ms, &report.name));
        Self {
            kind,
            all,
            latest_edit,
        }
    }

    /// The replica whose version is known to be newer, if there is one.
    fn ahead_of(&self, own: &Report) -> Option<&'a Report> {
        let (own, (editor, latest)) = (own.content(self.kind)?, self.latest_edit?);
        (latest.digest != own.digest && is_older(own, latest)).then_some(editor)
    }

    /// A replica that has another version, where nothing shows which of the two is newer.
    fn rival_of(&self, own: &Report) -> Option<&'a Report> {
        let may_be_newest = |report: &Report| self.ahead_of(report).is_none();
        let differs = |other: &Report| other.digest(self.kind) != own.digest(self.kind);
        (self.all.iter().copied()).find(|it| differs(it) && may_be_newest(own) && may_be_newest(it))
    }
}

/// Only an edit that a running replica has loaded shows an order. A later start does not, because a
/// replica can start on old files.
fn is_older(own: &Content, latest_edit: &Content) -> bool {
    own.since_ms <= latest_edit.since_ms || latest_edit.replaced.contains(&own.digest)
}
