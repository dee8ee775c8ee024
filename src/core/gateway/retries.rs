//! What a keyed call that got no server leaves, on this replica, for the next ones with its key:
//! its place in line, and its failure for the duplicates that waited behind it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

use allocgate_api::{ClusterReport, Failure};
use parking_lot::Mutex;

use super::reply::Trail;

/// How long after its call a retry still has that call's place.
const PLACE_KEPT: Duration = Duration::from_secs(30);
/// Notes are kept in two generations of at most this many.
const GENERATION: usize = 10_000;
const MAX_REPORTS: usize = 10;

#[derive(Default)]
pub struct Retries {
    hasher: RandomState,
    /// The newer generation first.
    notes: Mutex<[HashMap<u64, Note>; 2]>,
}

struct Note {
    first_came: Instant,
    ended: Instant,
    /// With the question that it answers.
    failure: Option<(u64, Failure, Vec<ClusterReport>)>,
}

impl Retries {
    pub fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    pub fn failed(
        &self,
        (key, question): (u64, u64),
        first_came: Instant,
        failure: &Failure,
        trail: &Trail<'_>,
    ) {
        // The others depend on the caller's own deadline and rights.
        let is_the_clusters_answer = matches!(
            failure,
            Failure::NoServer | Failure::Contention | Failure::Invalid(_) | Failure::Unavailable(_)
        );
        let reports = || trail.reports().take(MAX_REPORTS).collect();
        let note = Note {
            first_came,
            ended: Instant::now(),
            failure: is_the_clusters_answer.then(|| (question, failure.clone(), reports())),
        };
        let [newer, older] = &mut *self.notes.lock();
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(key, note);
    }

    pub fn first_came(&self, key: u64) -> Option<Instant> {
        self.read(key, |note| {
            (note.ended.elapsed() < PLACE_KEPT).then_some(note.first_came)
        })
    }

    pub fn failure_since(
        &self,
        arrived: Instant,
        key: u64,
        question: u64,
    ) -> Option<(Failure, Trail<'static>)> {
        self.read(key, |note| {
            let (asked, failure, reports) = note.failure.as_ref()?;
            let trail = || Trail {
                not_asked: reports.clone(),
                ..Trail::default()
            };
            (note.ended > arrived && *asked == question).then(|| (failure.clone(), trail()))
        })
    }

    fn read<T>(&self, key: u64, read: impl FnOnce(&Note) -> Option<T>) -> Option<T> {
        read(self.notes.lock().iter().find_map(|notes| notes.get(&key))?)
    }
}
