//! The reaper's metrics, and the words in which it gives its reasons.

use allocgate_telemetry::register;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry};

use super::rule::{Objection, Reason};

/// Every way in which the rule can spare a server.
pub const SPARINGS: [(Reason, Objection); 7] = [
    (Reason::Orphaned, Objection::HasPlayers),
    (Reason::Orphaned, Objection::NoSource),
    (Reason::Orphaned, Objection::Reused),
    (Reason::Unjoined, Objection::NoSource),
    (Reason::Unjoined, Objection::NeverFilled),
    (Reason::Unjoined, Objection::Reserved),
    (Reason::Unjoined, Objection::Unwatched),
];

pub struct Metrics {
    pub deleted: IntCounterVec,
    pub failed: IntCounterVec,
    pub watching: IntGaugeVec,
    pub source_missing: IntGaugeVec,
    spared_orphans: IntGaugeVec,
    spared_unjoined: IntGaugeVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Self {
        let counters = |name, help, labels: &[&str]| {
            register(registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let gauges = |name, help, labels: &[&str]| {
            register(registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        Self {
            deleted: counters(
                "allocgate_reaper_deletions_total",
                "GameServers deleted.",
                &["namespace", "reason"],
            ),
            failed: counters(
                "allocgate_reaper_failures_total",
                "Writes that the API server refused or did not answer.",
                &["namespace"],
            ),
            watching: gauges(
                "allocgate_reaper_watching",
                "1 while the namespace's GameServers are being watched.",
                &["namespace"],
            ),
            source_missing: gauges(
                "allocgate_reaper_source_missing",
                "1 if GameServers have been seen, and none had this counter or list of --players.",
                &["source"],
            ),
            spared_orphans: gauges(
                "allocgate_reaper_spared_orphans",
                "Orphans that are not deleted, because they may have a match.",
                &["namespace", "reason"],
            ),
            spared_unjoined: gauges(
                "allocgate_reaper_spared_unjoined",
                "Servers that show no arrival after --unjoined-after, but may have a match.",
                &["namespace", "reason"],
            ),
        }
    }

    pub fn set_spared(
        &self,
        namespace: &str,
        (reason, objection): (Reason, Objection),
        count: usize,
    ) {
        let gauges = match reason {
            Reason::Orphaned => &self.spared_orphans,
            Reason::Unjoined => &self.spared_unjoined,
        };
        (gauges.with_label_values(&[namespace, objection.label()])).set(count as i64);
    }
}

impl Reason {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Orphaned => "orphaned",
            Self::Unjoined => "unjoined",
        }
    }

    pub(super) fn event_message(self) -> &'static str {
        match self {
            Self::Orphaned => "Deleted: it was labelled orphaned",
            Self::Unjoined => "Deleted: no player joined it",
        }
    }
}

impl Objection {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::HasPlayers => "has_players",
            Self::NoSource => "no_source",
            Self::Reused => "reused",
            Self::NeverFilled => "never_filled",
            Self::Reserved => "reserved",
            Self::Unwatched => "unwatched",
        }
    }

    pub(super) fn explanation(self) -> &'static str {
        match self {
            Self::HasPlayers => "it has players that its allocation did not list",
            Self::NoSource => "it has none of the counters and lists of --players",
            Self::Reused => "it returned to Ready, and was then allocated past the gateway",
            Self::NeverFilled => "its game has not been seen to add a player to --players",
            Self::Reserved => {
                "it has only the players that its allocation listed, who may be playing"
            }
            Self::Unwatched => "players may have come and gone while no reaper was watching",
        }
    }
}
