//! The three answers on top of the page: do calls succeed, which cluster is the trouble, did my edit load.

use serde::Serialize;

use super::{
    clusters::{Cluster, Health},
    history::{ENDINGS, Window},
    view::{Certificate, Configuration},
    words::{Tone, count, counted, percent},
};
use crate::{protocol::clip, telemetry::Ending};

/// Below this part of the calls getting a server, players notice.
const ALARM_BELOW: f64 = 0.95;
const MAX_NAMED: usize = 3;
const MAX_DETAIL_BYTES: usize = 160;

#[derive(Serialize)]
pub struct Summary {
    pub calls: Answer,
    pub clusters: Answer,
    pub configuration: Answer,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    pub level: Tone,
    pub headline: String,
    pub detail: String,
}

impl Summary {
    pub fn new(
        calls: &Window<ENDINGS>,
        clusters: &[Cluster],
        configuration: &[Configuration],
        certificates: &[Certificate],
    ) -> Self {
        Self {
            calls: of_calls(calls.last_minute().counts),
            clusters: of_clusters(clusters),
            configuration: of_configuration(configuration, certificates),
        }
    }

    pub fn answers(&self) -> [(&'static str, &Answer); 3] {
        [
            ("Calls, last minute", &self.calls),
            ("Clusters", &self.clusters),
            ("Configuration", &self.configuration),
        ]
    }

    /// For the browser's tab.
    pub fn worst(&self) -> &Answer {
        let answers = self.answers().map(|(_, answer)| answer);
        answers
            .into_iter()
            .min_by_key(|answer| answer.level)
            .unwrap_or(&self.calls)
    }
}

fn answer(level: Tone, headline: impl Into<String>, detail: impl AsRef<str>) -> Answer {
    Answer {
        level,
        headline: headline.into(),
        detail: clip(detail.as_ref(), MAX_DETAIL_BYTES),
    }
}

pub fn ending_words(ending: Ending) -> &'static str {
    match ending {
        Ending::Allocated => "allocated",
        Ending::FailedOver => "failed over",
        Ending::NoServer => "no server",
        Ending::Refused => "refused",
        Ending::Failed => "failed",
    }
}

fn of_calls(counts: [u64; ENDINGS]) -> Answer {
    let total: u64 = counts.iter().sum();
    if total == 0 {
        return answer(Tone::Idle, "No calls", "Nobody asked for a server.");
    }
    let served = counts[Ending::Allocated as usize] + counts[Ending::FailedOver as usize];
    let part = served as f64 / total as f64;
    let level = match part {
        ..ALARM_BELOW => Tone::Bad,
        ..1.0 => Tone::Warn,
        _ => Tone::Good,
    };
    let mut detail = counted(total as usize, "call", "calls");
    for (ending, calls) in Ending::ALL.into_iter().zip(counts) {
        if calls > 0 && ending != Ending::Allocated {
            detail += &format!(" · {} {}", count(calls), ending_words(ending));
        }
    }
    answer(level, format!("{} got a server", percent(part)), detail)
}

/// `clusters` has those in trouble first.
fn of_clusters(clusters: &[Cluster]) -> Answer {
    let troubled = &clusters[..clusters.partition_point(|cluster| cluster.health.is_trouble())];
    let all = counted(clusters.len(), "cluster", "clusters");
    let with = |health| {
        clusters
            .iter()
            .filter(|cluster| cluster.health == health)
            .count()
    };
    let state = |cluster: &Cluster| {
        format!(
            "{} is {}",
            clip(cluster.title(), 40),
            cluster.health.as_str()
        )
    };
    match troubled {
        [] if clusters.is_empty() => answer(Tone::Bad, "No clusters", "No policy is loaded."),
        [] if with(Health::Up) == clusters.len() => {
            answer(Tone::Good, format!("{all} up"), "None is failing or empty.")
        }
        [] => answer(
            if with(Health::Up) == 0 {
                Tone::Warn
            } else {
                Tone::Good
            },
            format!("{} of {all} up", count(with(Health::Up) as u64)),
            format!(
                "{} drained, {} connecting",
                with(Health::Drained),
                with(Health::Connecting)
            ),
        ),
        [only] => answer(
            only.health.tone(),
            state(only),
            only.reason.as_deref().unwrap_or_default(),
        ),
        [worst, ..] => {
            let named: Vec<_> = troubled.iter().take(MAX_NAMED).map(state).collect();
            let more = if troubled.len() > MAX_NAMED {
                ", …"
            } else {
                ""
            };
            let headline = format!("{} of {all} in trouble", count(troubled.len() as u64));
            answer(worst.health.tone(), headline, named.join(", ") + more)
        }
    }
}

/// `certificates` has the soonest end first.
fn of_configuration(parts: &[Configuration], certificates: &[Certificate]) -> Answer {
    if let Some(part) = parts.iter().find(|part| part.refused.is_some()) {
        return answer(
            Tone::Bad,
            "An edit was refused",
            format!("{}: see the error above.", part.title()),
        );
    }
    if let Some(certificate) = certificates
        .first()
        .filter(|certificate| certificate.tone() == Tone::Bad)
    {
        let verb = if certificate.expires.seconds_ago > 0 {
            "expired"
        } else {
            "expires"
        };
        let headline = format!("A certificate {verb} {}", certificate.expires.relative());
        return answer(
            Tone::Bad,
            headline,
            format!("{}, {}", certificate.name, certificate.purpose()),
        );
    }
    let loaded = || {
        parts
            .iter()
            .filter_map(|part| Some((part, part.loaded.as_ref()?)))
    };
    let Some((part, latest)) = loaded().min_by_key(|(_, loaded)| loaded.at.seconds_ago) else {
        return answer(Tone::Idle, "Not loaded yet", "");
    };
    let when = latest.at.relative();
    let detail = format!("{}: {}", part.title(), latest.summary);
    match loaded()
        .map(|(_, loaded)| loaded.warnings.items.len() + loaded.warnings.omitted)
        .sum()
    {
        0 => answer(Tone::Good, format!("Loaded {when}"), detail),
        warnings => answer(
            Tone::Warn,
            format!(
                "Loaded {when}, {}",
                counted(warnings, "warning", "warnings")
            ),
            detail,
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failover_is_a_success_and_one_lost_call_is_never_hidden() {
        for (counts, level, headline, detail) in [
            (
                [0, 0, 0, 0, 0],
                Tone::Idle,
                "No calls",
                "Nobody asked for a server.",
            ),
            (
                [1, 2, 0, 0, 0],
                Tone::Good,
                "100% got a server",
                "3 calls · 2 failed over",
            ),
            (
                [99_999, 0, 0, 0, 1],
                Tone::Warn,
                "99.9% got a server",
                "100,000 calls · 1 failed",
            ),
            (
                [2, 0, 1, 1, 0],
                Tone::Bad,
                "50% got a server",
                "4 calls · 1 no server · 1 refused",
            ),
        ] {
            let answer = of_calls(counts);
            assert_eq!(
                (answer.level, &*answer.headline, &*answer.detail),
                (level, headline, detail)
            );
        }
    }
}
