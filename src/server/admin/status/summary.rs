//! The three answers on top of the page: do calls succeed, which cluster is the trouble, did my edit load.

use allocgate_api::clip;
use allocgate_telemetry::Ending;
use serde::Serialize;

use super::{
    clusters::{Cluster, Health},
    issuers::Issuer,
    namespaces::Stranded,
    replicas::{Replica, Traffic},
    view::{Certificate, Configuration},
    words::{Tone, count, counted, percent},
};

/// Calls are shown as failing when less than this share of them gets a server.
const ALARM_BELOW: f64 = 0.95;
const MAX_NAMED: usize = 3;
const MAX_DETAIL_BYTES: usize = 240;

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
    pub fn answers(&self) -> [(&'static str, &Answer); 3] {
        [
            ("Calls", &self.calls),
            ("Clusters", &self.clusters),
            ("Configuration", &self.configuration),
        ]
    }

    /// The most alarming of the three answers, which the browser's tab shows.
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

/// Chooses the worst news as the headline. The minute's average alone would hide an outage that has
/// just begun, and would leave out the calls that are still waiting.
pub fn of_calls(traffic: &Traffic) -> Answer {
    let Traffic {
        last_minute,
        latest,
        waiting,
    } = traffic;
    let mut detail = last_minute.words() + " in the last minute";
    for ending in Ending::ALL {
        if ending != Ending::Allocated && last_minute.of(ending) > 0 {
            detail += &format!(
                " · {} {}",
                count(last_minute.of(ending)),
                ending_words(ending)
            );
        }
    }
    let got = |part| format!("{} got a server", percent(part));
    let of_latest = || format!("of the latest {}", latest.words());
    let ended = match (last_minute.served(), latest.served()) {
        (None, _) => answer(Tone::Idle, "No calls", "None has ended in the last minute."),
        (Some(minute), Some(now)) if now < minute.min(ALARM_BELOW) => {
            let detail = format!("{}, and {} of {detail}", of_latest(), percent(minute));
            answer(Tone::Bad, got(now), detail)
        }
        (Some(minute @ ..ALARM_BELOW), Some(now @ ALARM_BELOW..)) => {
            let detail = format!("{detail} · but {} {}", percent(now), of_latest());
            answer(Tone::Warn, got(minute), detail)
        }
        (Some(minute @ ..ALARM_BELOW), _) => answer(Tone::Bad, got(minute), detail),
        (Some(minute @ ..1.0), _) => answer(Tone::Warn, got(minute), detail),
        (Some(minute), _) => answer(Tone::Good, got(minute), detail),
    };
    let waits = counted(*waiting as usize, "call is waiting", "calls are waiting");
    match ended.level {
        _ if *waiting == 0 => ended,
        Tone::Bad => answer(
            Tone::Bad,
            ended.headline,
            format!("{} · {waits}", ended.detail),
        ),
        Tone::Idle => answer(Tone::Warn, waits, "No cluster has a server for them."),
        _ => {
            let detail = format!("Of those that ended, {}: {}", ended.headline, ended.detail);
            answer(Tone::Warn, waits, detail)
        }
    }
}

/// `clusters` has those in trouble first.
pub fn of_clusters(clusters: &[Cluster], stranded: &[Stranded]) -> Answer {
    let health = of_health(clusters);
    match stranded {
        // A cluster that is down is the more useful headline. The banner names the namespaces
        // anyway.
        _ if health.level == Tone::Bad => health,
        [] => health,
        [only] => {
            let headline = format!("No cluster left in {}", only.namespace);
            answer(Tone::Bad, headline, &only.reason)
        }
        _ => answer(
            Tone::Bad,
            "Namespaces have no cluster left",
            "They are listed above.",
        ),
    }
}

fn of_health(clusters: &[Cluster]) -> Answer {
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
            cluster.health.words()
        )
    };
    match troubled {
        [] if clusters.is_empty() => answer(Tone::Bad, "No clusters", "No policy is loaded."),
        [] if with(Health::Up) == clusters.len() => {
            answer(Tone::Good, format!("{all} up"), "None is failing or full.")
        }
        [] => answer(
            if with(Health::Up) + with(Health::PartlyDrained) == 0 {
                Tone::Warn
            } else {
                Tone::Good
            },
            format!("{} of {all} up", count(with(Health::Up) as u64)),
            [Health::Drained, Health::PartlyDrained, Health::Connecting]
                .into_iter()
                .filter(|health| with(*health) > 0)
                .map(|health| format!("{} {}", with(health), health.words()))
                .collect::<Vec<_>>()
                .join(", "),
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

/// `certificates` must be sorted with the soonest expiry first.
pub fn of_configuration(
    parts: &[Configuration],
    certificates: &[Certificate],
    issuers: &[Issuer],
    replicas: &[Replica],
) -> Answer {
    if let Some((part, refused)) = parts
        .iter()
        .find_map(|part| Some((part, part.refused.as_ref()?)))
    {
        return answer(
            Tone::Bad,
            if refused.in_part {
                "Live, with errors"
            } else {
                "An edit was refused"
            },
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
    let issuer_that_is = |tone, headline| {
        let issuer = issuers.iter().find(|issuer| issuer.tone() == tone)?;
        Some(answer(
            tone,
            headline,
            format!("{}: {}", issuer.name, issuer.state()),
        ))
    };
    if let Some(keyless) = issuer_that_is(Tone::Bad, "A token issuer has no key") {
        return keyless;
    }
    if let Some(replica) = replicas
        .iter()
        .find(|replica| !replica.report.refused.is_empty())
    {
        let detail = format!("{}: see its own page.", replica.report.name);
        return answer(Tone::Bad, "Errors on another replica", detail);
    }
    if let Some(failing) = issuer_that_is(Tone::Warn, "A token issuer is failing") {
        return failing;
    }
    if let Some((replica, difference)) = replicas
        .iter()
        .find_map(|replica| Some((replica, replica.difference()?)))
    {
        let detail = format!("{} {difference}", replica.report.name);
        return answer(Tone::Warn, "The replicas differ", detail);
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
    use super::{
        super::history::{ENDINGS, Tally},
        *,
    };

    const NONE: [u64; ENDINGS] = [0; ENDINGS];

    fn said(last_minute: [u64; ENDINGS], latest: [u64; ENDINGS], waiting: u64) -> String {
        let [last_minute, latest] = [last_minute, latest].map(|counts| {
            Tally {
                counts,
                seconds: 0.0,
            }
            .into()
        });
        let answer = of_calls(&Traffic {
            last_minute,
            latest,
            waiting,
        });
        [answer.level.as_str(), &answer.headline, &answer.detail].join(" | ")
    }

    #[test]
    fn a_failover_is_a_success_and_one_lost_call_is_never_hidden() {
        for (counts, expected) in [
            (NONE, "idle | No calls | None has ended in the last minute."),
            (
                [1, 2, 0, 0, 0],
                "good | 100% got a server | 3 calls in the last minute · 2 failed over",
            ),
            (
                [99_999, 0, 0, 0, 1],
                "warn | 99.9% got a server | 100,000 calls in the last minute · 1 failed",
            ),
            (
                [2, 0, 1, 1, 0],
                "bad | 50% got a server | 4 calls in the last minute · 1 no server · 1 refused",
            ),
        ] {
            assert_eq!(said(counts, counts, 0), expected);
            assert_eq!(said(counts, NONE, 0), expected);
        }
    }

    #[test]
    fn the_start_and_the_end_of_an_outage_show_at_once() {
        assert_eq!(
            said([240, 0, 0, 0, 60], [0, 0, 0, 0, 40], 0),
            "bad | 0% got a server | of the latest 40 calls, and 80% of 300 calls in the last minute · 60 failed"
        );
        assert_eq!(
            said([240, 0, 0, 0, 60], [40, 0, 0, 0, 0], 0),
            "warn | 80% got a server | 300 calls in the last minute · 60 failed · but 100% of the latest 40 calls"
        );
    }

    #[test]
    fn calls_that_wait_are_never_good_news() {
        assert!(
            said([9, 0, 0, 0, 0], NONE, 16).starts_with("warn | 16 calls are waiting | Of those")
        );
        assert!(said(NONE, NONE, 1).starts_with("warn | 1 call is waiting"));
        let failing = said([0, 0, 9, 0, 0], NONE, 2);
        assert!(failing.starts_with("bad | 0%") && failing.ends_with("2 calls are waiting"));
    }
}
