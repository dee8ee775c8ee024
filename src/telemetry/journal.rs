//! How calls ended, and the latest ones, to be listed or found by their id.
//!
//! It holds configured names, clipped text and no part of a request's body but its namespace.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use allocgate_api::clip;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{AttemptResult, CallRecord, Protocol, label_enum};

/// For each ending, so that calls which got a server never push out those which did not.
const MAX_GROUPS: usize = 10;
const MAX_ATTEMPTS: usize = 8;
const MAX_MESSAGE_BYTES: usize = 300;
/// Each ending has this much room, so that a flood of one does not push out another.
const MAX_HISTORY_BYTES: usize = 2 << 20;
/// A search returns at most this many calls. There can be several, since retries may share an id.
pub const MAX_FOUND: usize = 20;
/// Ids are clipped to this length, as in a [`CallRecord`].
pub const MAX_ID_BYTES: usize = 128;

label_enum! {
    /// How a call ended, whichever statuses the operator has configured.
    Ending {
        Allocated = "allocated",
        /// Allocated, but not by the first choice of cluster, or not by the attempt's own answer.
        FailedOver = "failed_over",
        NoServer = "no_server",
        /// The caller's own doing: a bad request, no right, no matching policy.
        Refused = "refused",
        Failed = "failed",
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JournalEntry {
    /// Each reader writes it in a form of its own.
    #[serde(skip, default = "SystemTime::now")]
    pub at: SystemTime,
    pub ending: Ending,
    pub code: Cow<'static, str>,
    pub message: String,
    pub seconds: f64,
    pub protocol: Protocol,
    pub request_id: String,
    pub namespace: String,
    /// The cluster that gave the server.
    pub cluster: Option<String>,
    pub server: Option<String>,
    pub attempts: Vec<JournalAttempt>,
    /// Attempts between the first ones and the last, in a call that made many.
    pub attempts_omitted: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JournalAttempt {
    pub cluster: String,
    pub outcome: AttemptResult,
    pub message: String,
    /// `None`: the cluster was known to be down, and not tried.
    pub seconds: Option<f64>,
}

/// Calls that went the same way.
#[derive(Clone)]
pub struct Group {
    /// Stays the same as calls join the group.
    pub number: u64,
    pub count: usize,
    pub latest: Arc<JournalEntry>,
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
        let mut all: Vec<_> = made.chain(skipped).collect();
        // A served call ends with the cluster that served it.
        if call.server.is_some() {
            all.rotate_right(call.skipped.len());
        }
        let attempts_omitted = all.len().saturating_sub(MAX_ATTEMPTS);
        if attempts_omitted > 0 {
            all.drain(MAX_ATTEMPTS - 1..all.len() - 1);
        }
        let attempts = all
            .iter()
            .map(|&(cluster, outcome, message, seconds)| JournalAttempt {
                cluster: cluster.to_owned(),
                outcome,
                message: clip(message, MAX_MESSAGE_BYTES),
                seconds,
            });
        Self {
            at: SystemTime::now(),
            ending: call.ending,
            code: call.code.into(),
            message: clip(call.error, MAX_MESSAGE_BYTES),
            seconds: call.took.as_secs_f64(),
            protocol: call.protocol,
            request_id: call.request_id.clone(),
            namespace: call.namespace.clone(),
            cluster: call.cluster.as_deref().map(str::to_owned),
            server: call.server.map(|name| clip(name, MAX_MESSAGE_BYTES)),
            attempts: attempts.collect(),
            attempts_omitted,
        }
    }
}

impl JournalEntry {
    /// Whether its server came from a cluster that had none when the call first asked.
    pub fn has_waited(&self) -> bool {
        let was_empty = |cluster: &str| self.outcomes().contains(&(cluster, AttemptResult::Empty));
        self.cluster.as_deref().is_some_and(was_empty)
    }

    /// Waiting calls differ only in how often they asked, so this leaves out order and repeats.
    fn outcomes(&self) -> BTreeSet<(&str, AttemptResult)> {
        let attempts = self.attempts.iter();
        BTreeSet::from_iter(attempts.map(|attempt| (&*attempt.cluster, attempt.outcome)))
    }

    fn went_like(&self, other: &Self) -> bool {
        (&self.message, &self.namespace) == (&other.message, &other.namespace)
            && self.outcomes() == other.outcomes()
    }

    fn bytes(&self) -> usize {
        let texts = [&self.message, &self.request_id, &self.namespace]
            .into_iter()
            .chain(&self.cluster)
            .chain(&self.server);
        let attempts = self.attempts.iter().map(|attempt| {
            size_of::<JournalAttempt>() + attempt.cluster.len() + attempt.message.len()
        });
        size_of::<Self>() + texts.map(String::len).chain(attempts).sum::<usize>()
    }
}

#[derive(Default)]
struct History {
    entries: VecDeque<Arc<JournalEntry>>,
    bytes: usize,
    /// Latest first.
    groups: VecDeque<Group>,
}

#[derive(Default)]
pub struct Journal {
    endings: [AtomicU64; Ending::ALL.len()],
    /// Calls that succeeded at once are kept only until their count reaches this.
    keep_allocations_until: AtomicU64,
    histories: [Mutex<History>; Ending::ALL.len()],
    groups_made: AtomicU64,
}

impl Journal {
    pub fn count(&self, ending: Ending) {
        self.endings[ending as usize].fetch_add(1, Relaxed);
    }

    /// In the order of [`Ending::ALL`].
    pub fn counts(&self) -> [u64; Ending::ALL.len()] {
        self.endings.each_ref().map(|count| count.load(Relaxed))
    }

    /// Calls that went well are kept only within this allowance, so that under load they cost nothing.
    pub fn keep_next_allocations(&self, calls: u64) {
        self.keep_allocations_until
            .store(self.allocations() + calls, Relaxed);
    }

    pub fn wants(&self, ending: Ending) -> bool {
        ending != Ending::Allocated
            || self.allocations() < self.keep_allocations_until.load(Relaxed)
    }

    fn allocations(&self) -> u64 {
        self.endings[Ending::Allocated as usize].load(Relaxed)
    }

    pub fn add(&self, entry: JournalEntry) {
        let entry = Arc::new(entry);
        let mut history = self.histories[entry.ending as usize].lock();
        if entry.ending != Ending::Allocated {
            self.group(&mut history.groups, entry.clone());
        }
        history.bytes += entry.bytes();
        history.entries.push_back(entry);
        while history.bytes > MAX_HISTORY_BYTES
            && let Some(oldest) = history.entries.pop_front()
        {
            history.bytes -= oldest.bytes();
        }
    }

    fn group(&self, groups: &mut VecDeque<Group>, latest: Arc<JournalEntry>) {
        let alike = groups
            .iter()
            .position(|group| group.latest.went_like(&latest));
        let earlier = alike.and_then(|position| groups.remove(position));
        let (number, count) = match earlier {
            Some(earlier) => (earlier.number, earlier.count + 1),
            None => (self.groups_made.fetch_add(1, Relaxed), 1),
        };
        groups.truncate(MAX_GROUPS - 1);
        groups.push_front(Group {
            number,
            count,
            latest,
        });
    }

    /// The calls that got no server, and then those that got one late, each latest first. Calls that
    /// went the same way are one group, so a flood of them hides no other.
    pub fn groups(&self) -> Vec<Group> {
        let histories = self.histories.iter();
        let mut groups =
            Vec::from_iter(histories.flat_map(|history| history.lock().groups.clone()));
        groups.sort_by_key(|Group { latest, .. }| {
            (latest.ending == Ending::FailedOver, Reverse(latest.at))
        });
        groups
    }

    /// Latest first.
    pub fn find(&self, request_id: &str) -> Vec<Arc<JournalEntry>> {
        let id = clip(request_id, MAX_ID_BYTES);
        let mut found = Vec::new();
        for history in &self.histories {
            let history = history.lock();
            let entries = history.entries.iter().rev();
            let matching = entries.filter(|entry| entry.request_id == id);
            found.extend(matching.take(MAX_FOUND).cloned());
        }
        found.sort_by_key(|entry| Reverse(entry.at));
        found.truncate(MAX_FOUND);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(message: impl ToString, request_id: impl ToString) -> JournalEntry {
        JournalEntry {
            at: SystemTime::UNIX_EPOCH,
            ending: Ending::Failed,
            code: "Unavailable".into(),
            message: message.to_string(),
            seconds: 0.0,
            protocol: Protocol::Rest,
            request_id: request_id.to_string(),
            namespace: "default".into(),
            cluster: None,
            server: None,
            attempts: Vec::new(),
            attempts_omitted: 0,
        }
    }

    #[test]
    fn a_flood_of_one_failure_does_not_push_out_another() {
        let journal = Journal::default();
        journal.add(failure("rare", "first"));
        (0..1000).for_each(|id| journal.add(failure("flood", id)));
        let groups = journal.groups();
        let seen: Vec<_> = groups
            .iter()
            .map(|Group { count, latest, .. }| (&*latest.message, *count, &*latest.request_id))
            .collect();
        assert_eq!(seen, [("flood", 1000, "999"), ("rare", 1, "first")]);
    }

    #[test]
    fn only_the_latest_groups_are_kept() {
        let journal = Journal::default();
        (0..100).for_each(|id| journal.add(failure(id, id)));
        let groups = journal.groups();
        assert_eq!(
            (groups.len(), &*groups[0].latest.message),
            (MAX_GROUPS, "99")
        );
    }

    #[test]
    fn calls_that_got_a_server_push_out_no_failure_and_stand_below_it() {
        let journal = Journal::default();
        journal.add(failure("rare", "failed"));
        for id in 0..100 {
            journal.add(JournalEntry {
                at: SystemTime::now(),
                ending: Ending::FailedOver,
                ..failure(id, id)
            });
        }
        assert_eq!(journal.groups()[0].latest.request_id, "failed");
    }

    #[test]
    fn the_history_of_each_ending_is_bounded_on_its_own() {
        let journal = Journal::default();
        journal.add(failure("rare", "failed"));
        for id in 0..50_000 {
            journal.add(JournalEntry {
                ending: Ending::Refused,
                ..failure("flood", id)
            });
        }
        let found = ["failed", "0", "45000", "49999"].map(|id| journal.find(id).len());
        assert_eq!(found, [1, 0, 1, 1]);
    }

    #[test]
    fn calls_that_went_well_are_kept_within_their_allowance() {
        let journal = Journal::default();
        journal.keep_next_allocations(2);
        let wanted = [(); 3].map(|()| {
            let wanted = journal.wants(Ending::Allocated);
            journal.count(Ending::Allocated);
            wanted
        });
        assert_eq!(wanted, [true, true, false]);
        assert!(journal.wants(Ending::Failed));
    }
}
