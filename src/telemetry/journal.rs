//! How calls ended, and the latest ones that failed or failed over.
//!
//! It holds configured names, clipped text and no part of a request's body but its namespace.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::Serialize;

use super::{AttemptResult, CallRecord, Protocol, label_enum};
use crate::protocol::clip;

const MAX_ENTRIES: usize = 20;
const MAX_ATTEMPTS: usize = 8;
const MAX_MESSAGE_BYTES: usize = 300;

label_enum! {
    /// How a call ended, whichever statuses the operator has configured.
    Ending {
        Allocated = "allocated",
        /// Allocated, but not by the first attempt's own answer.
        FailedOver = "failed_over",
        NoServer = "no_server",
        /// The caller's own doing: a bad request, no right, no matching policy.
        Refused = "refused",
        Failed = "failed",
    }
}

/// The latest of the calls that went one way.
#[derive(Debug, Clone, Serialize)]
pub struct JournalEntry {
    #[serde(skip)]
    pub at: SystemTime,
    pub count: usize,
    pub ending: Ending,
    pub code: &'static str,
    pub message: String,
    pub seconds: f64,
    pub protocol: Protocol,
    pub request_id: String,
    pub namespace: String,
    pub attempts: Vec<JournalAttempt>,
    /// Attempts between the first ones and the last, in a call that made many.
    pub attempts_omitted: usize,
}

#[derive(Debug, Clone, Serialize)]
pub struct JournalAttempt {
    pub cluster: String,
    pub outcome: AttemptResult,
    pub message: String,
    /// `None`: the cluster was known to be down, and not tried.
    pub seconds: Option<f64>,
}

impl From<&CallRecord<'_>> for JournalEntry {
    fn from(call: &CallRecord<'_>) -> Self {
        let skipped = call.skipped.iter().map(|report| {
            (
                &*report.cluster,
                AttemptResult::Unreachable,
                &*report.message,
                None,
            )
        });
        let made = call.attempts.iter().map(|attempt| {
            (
                attempt.cluster,
                attempt.outcome,
                attempt.error,
                Some(attempt.took.as_secs_f64()),
            )
        });
        let all = call.skipped.len() + call.attempts.len();
        let kept = made
            .chain(skipped)
            .enumerate()
            .filter(|(index, _)| index + 1 < MAX_ATTEMPTS || index + 1 == all);
        let attempts = kept.map(|(_, (cluster, outcome, message, seconds))| JournalAttempt {
            cluster: cluster.to_owned(),
            outcome,
            message: clip(message, MAX_MESSAGE_BYTES),
            seconds,
        });
        Self {
            at: SystemTime::now(),
            count: 1,
            ending: call.ending,
            code: call.code,
            message: clip(call.error, MAX_MESSAGE_BYTES),
            seconds: call.took.as_secs_f64(),
            protocol: call.protocol,
            request_id: call.request_id.clone(),
            namespace: call.namespace.clone(),
            attempts: attempts.collect(),
            attempts_omitted: all.saturating_sub(MAX_ATTEMPTS),
        }
    }
}

impl JournalEntry {
    fn path(&self) -> impl Iterator<Item = (&str, AttemptResult)> {
        self.attempts
            .iter()
            .map(|attempt| (&*attempt.cluster, attempt.outcome))
    }

    fn went_like(&self, other: &Self) -> bool {
        (self.ending, &self.message, &self.namespace)
            == (other.ending, &other.message, &other.namespace)
            && self.path().eq(other.path())
    }
}

#[derive(Default)]
pub struct Journal {
    endings: [AtomicU64; Ending::ALL.len()],
    entries: Mutex<VecDeque<JournalEntry>>,
}

impl Journal {
    pub fn count(&self, ending: Ending) {
        self.endings[ending as usize].fetch_add(1, Relaxed);
    }

    /// In the order of [`Ending::ALL`].
    pub fn counts(&self) -> [u64; Ending::ALL.len()] {
        self.endings.each_ref().map(|count| count.load(Relaxed))
    }

    /// Calls that went the same way share an entry, so that a flood does not hide the rest.
    pub fn add(&self, mut entry: JournalEntry) {
        let mut entries = self.entries.lock();
        let alike = entries.iter().position(|earlier| earlier.went_like(&entry));
        let earlier = alike.and_then(|position| entries.remove(position));
        entry.count += earlier.map_or(0, |earlier| earlier.count);
        entries.truncate(MAX_ENTRIES - 1);
        entries.push_front(entry);
    }

    /// Latest first.
    pub fn entries(&self) -> Vec<JournalEntry> {
        self.entries.lock().iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(message: impl ToString, request_id: impl ToString) -> JournalEntry {
        JournalEntry {
            at: SystemTime::UNIX_EPOCH,
            count: 1,
            ending: Ending::Failed,
            code: "Unavailable",
            message: message.to_string(),
            seconds: 0.0,
            protocol: Protocol::Rest,
            request_id: request_id.to_string(),
            namespace: "default".into(),
            attempts: Vec::new(),
            attempts_omitted: 0,
        }
    }

    #[test]
    fn a_flood_of_one_failure_does_not_push_out_another() {
        let journal = Journal::default();
        journal.add(failure("rare", "first"));
        (0..1000).for_each(|id| journal.add(failure("flood", id)));
        let entries = journal.entries();
        let seen: Vec<_> = entries
            .iter()
            .map(|entry| (&*entry.message, entry.count, &*entry.request_id))
            .collect();
        assert_eq!(seen, [("flood", 1000, "999"), ("rare", 1, "first")]);
    }

    #[test]
    fn only_the_latest_entries_are_kept() {
        let journal = Journal::default();
        (0..100).for_each(|id| journal.add(failure(id, id)));
        let entries = journal.entries();
        assert_eq!((entries.len(), &*entries[0].message), (MAX_ENTRIES, "99"));
    }
}
