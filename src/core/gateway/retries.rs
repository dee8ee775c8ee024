//! What a keyed call that got no server leaves, on this replica, for the next ones with its key:
//! its place in the queues, and its failure for the duplicates that waited behind it.

use std::{
    hash::{BuildHasher, Hash},
    num::NonZeroUsize,
    time::Duration,
};

use allocgate_api::{ClusterReport, Failure};
use foldhash::quality::RandomState;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::routing::timing::TWO_BATCHES;

/// How long after its call a retry still has that call's place.
const PLACE_KEPT: Duration = Duration::from_secs(30);
const MAX_NOTES: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const MAX_REPORTS: usize = 10;

pub struct Retries {
    hasher: RandomState,
    notes: Mutex<LruCache<u64, Note>>,
}

#[derive(Clone, Copy)]
pub struct RetryId {
    /// A hash of the caller and its key.
    key: u64,
    /// Equal for calls that would get the same answer from the clusters.
    question: u64,
}

struct Note {
    first_came: Instant,
    ended: Instant,
    /// The question that the call asked, its failure, and what each cluster said.
    failure: Option<(u64, Failure, Vec<ClusterReport>)>,
}

impl Retries {
    pub fn new() -> Self {
        Self {
            hasher: RandomState::default(),
            notes: Mutex::new(LruCache::sparse(MAX_NOTES)),
        }
    }

    pub fn id(&self, key: impl Hash, question: impl Hash) -> RetryId {
        RetryId {
            key: self.hasher.hash_one(key),
            question: self.hasher.hash_one(question),
        }
    }

    pub fn failed(
        &self,
        RetryId { key, question }: RetryId,
        first_came: Instant,
        failure: &Failure,
        reports: impl Iterator<Item = ClusterReport>,
    ) {
        // Other failures depend on the caller's own deadline and rights.
        let is_the_clusters_answer = matches!(
            failure,
            Failure::NoServer | Failure::Contention | Failure::Invalid(_) | Failure::Unavailable(_)
        );
        let reports = || reports.take(MAX_REPORTS).collect();
        let note = Note {
            first_came,
            ended: Instant::now(),
            failure: is_the_clusters_answer.then(|| (question, failure.clone(), reports())),
        };
        self.notes.lock().put(key, note);
    }

    pub fn first_came(&self, id: RetryId) -> Option<Instant> {
        self.read(id.key, |note| {
            (note.ended.elapsed() < PLACE_KEPT).then_some(note.first_came)
        })
    }

    /// The failure of a call with the same key and question that has just ended, after `arrived`.
    /// A hung attempt can hold the key for long after that, and servers may come meanwhile.
    pub fn failure_since(
        &self,
        arrived: Instant,
        id: RetryId,
    ) -> Option<(Failure, Vec<ClusterReport>)> {
        self.read(id.key, |note| {
            let (question, failure, reports) = note.failure.as_ref()?;
            let is_fresh = note.ended > arrived && note.ended.elapsed() < TWO_BATCHES;
            (is_fresh && *question == id.question).then(|| (failure.clone(), reports.clone()))
        })
    }

    fn read<T>(&self, key: u64, read: impl FnOnce(&Note) -> Option<T>) -> Option<T> {
        read(self.notes.lock().peek(&key)?)
    }
}
