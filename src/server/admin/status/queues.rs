//! The queues, each with what its versions were meant to get and what they got in the last minute.

use std::cmp::Reverse;

use allocgate_core::queues::{self, QueueOutcome, Queues};
use serde::Serialize;

use super::{
    history::{History, QUEUE_OUTCOMES, Tally},
    words::{Tone, count},
};

#[derive(Serialize)]
pub struct Queue {
    pub name: String,
    pub matches: String,
    /// Each as `name: value`, or with the place that the value is taken from.
    pub headers: Vec<String>,
    /// One without a name is for the calls that drew no version, and the matches on other servers.
    pub versions: Vec<Version>,
}

#[derive(Serialize)]
pub struct Version {
    pub name: String,
    pub weight: Option<u32>,
    /// The part of the calls that draw it.
    pub intended_share: Option<f64>,
    /// The part of the queue's new matches that began on it.
    pub actual_share: Option<f64>,
    /// The calls that drew it.
    pub last_minute: Tally<QUEUE_OUTCOMES>,
}

/// Trouble comes first, then the queues that have had calls, and otherwise the file's order holds.
pub fn rows(all: &Queues, history: &History) -> Vec<Queue> {
    let mut rows = Vec::from_iter(all.all().iter().map(|queue| Queue::new(queue, history)));
    rows.sort_by_cached_key(|row| {
        let has_calls = row.versions.iter().any(|it| it.last_minute.total() > 0);
        (
            row.versions.iter().map(Version::tone).min(),
            Reverse(has_calls),
        )
    });
    rows
}

impl Queue {
    fn new(queue: &queues::Queue, history: &History) -> Self {
        let rule = &queue.rule;
        let recent = Vec::from_iter(queue.series().iter().map(|it| history.version(it)));
        let all_matches: u64 = recent.iter().map(|(_, matches)| matches).sum();
        let versions = rule.versions.iter().map(Some).chain([None]).zip(recent);
        let shown = versions.filter(|(version, (calls, matches))| {
            version.is_some() || rule.versions.is_empty() || calls.total() + matches > 0
        });
        let versions = shown.map(|(version, (calls, matches))| Version {
            name: version.map(|it| it.name.clone()).unwrap_or_default(),
            weight: version.map(|it| it.weight),
            intended_share: version.map(|it| queue.share(it)),
            actual_share: (all_matches > 0).then(|| matches as f64 / all_matches as f64),
            last_minute: calls,
        });
        Self {
            name: rule.name.clone(),
            matches: rule.matcher.to_string(),
            headers: Vec::from_iter(
                rule.headers
                    .iter()
                    .map(|(name, from)| format!("{name}: {from}")),
            ),
            versions: versions.collect(),
        }
    }
}

impl Version {
    fn calls(&self, outcome: QueueOutcome) -> u64 {
        self.last_minute.counts[outcome as usize]
    }

    /// Some calls fall back in any healthy rollout, so that is trouble only when most do.
    pub fn tone(&self) -> Tone {
        if self.calls(QueueOutcome::NoServer) + self.calls(QueueOutcome::Failed) > 0 {
            Tone::Bad
        } else if self.calls(QueueOutcome::FellBack) > self.calls(QueueOutcome::Allocated) {
            Tone::Warn
        } else {
            Tone::Idle
        }
    }

    pub fn outcome_words(&self) -> String {
        let seen = (QueueOutcome::ALL.into_iter()).filter(|outcome| self.calls(*outcome) > 0);
        let words = seen.map(|outcome| {
            let name = outcome.as_str().replace('_', " ");
            format!("{} {name}", count(self.calls(outcome)))
        });
        Vec::from_iter(words).join(" · ")
    }
}
