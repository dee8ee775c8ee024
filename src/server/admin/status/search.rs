//! Finds calls by their `x-request-id`, on this replica and on the others that share its Redis.
//!
//! Calls are too many to copy to Redis. So a replica publishes only the ids that somebody is
//! searching for, and the others publish what they have under those ids.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocgate_api::clip;
use allocgate_core::store::{Store, roster::Roster};
use allocgate_telemetry::{Journal, JournalEntry, MAX_FOUND, MAX_ID_BYTES};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{calls::RecentCall, words::Moment};

const TOPIC: &str = "searches";
const INTERVAL: Duration = Duration::from_secs(1);
/// The interval while a search lacks an answer.
const BUSY_INTERVAL: Duration = Duration::from_millis(100);
/// A replica that has published nothing for this long has stopped.
const LIFETIME: Duration = Duration::from_secs(3);
/// A search stays published for this long, so that a page which refreshes need not wait again.
const OPEN_FOR: Duration = Duration::from_secs(10);
/// How many ids a replica asks for, and how many it answers, at one time.
const MAX_IDS: usize = 16;
/// How many calls a replica publishes for one id.
const MAX_SHARED: usize = 5;

/// The calls with one `x-request-id`.
#[derive(Serialize)]
pub struct Search {
    #[serde(skip)]
    pub id: String,
    /// Latest first.
    pub recent_calls: Vec<RecentCall>,
    /// The replicas that have looked.
    pub searched: BTreeSet<String>,
    /// `false` if Redis or one of the replicas did not answer.
    pub complete: bool,
}

pub struct Searches {
    name: String,
    roster: Option<Roster>,
    /// Latest first, each with the time when it was last asked for.
    open: Mutex<VecDeque<(String, Instant)>>,
    opened: Notify,
    /// `None` while Redis does not answer.
    others: watch::Sender<Option<Vec<Note>>>,
}

/// What one replica publishes.
#[derive(Serialize, Deserialize)]
struct Note {
    replica: String,
    asks: Vec<String>,
    answers: BTreeMap<String, Vec<Call>>,
}

type Call = (SystemTime, Arc<JournalEntry>);

impl Searches {
    pub fn new(name: String, store: &Store) -> Self {
        let roster = store.roster(TOPIC, LIFETIME);
        Self {
            name,
            others: watch::Sender::new(roster.is_none().then(Vec::new)),
            roster,
            open: Mutex::default(),
            opened: Notify::new(),
        }
    }

    /// Asks the other replicas and answers them, until it is dropped.
    pub async fn keep_current(&self, journal: &Journal) {
        let Some(roster) = &self.roster else { return };
        loop {
            let own = self.note(journal);
            let others: Option<Vec<Note>> = (roster.exchange(&own).await.ok())
                .map(|posted| posted.into_iter().map(|it| it.document).collect());
            let mut notes = others.iter().flatten();
            let is_busy = notes.any(|other| other.awaits(&own) || own.awaits(other));
            self.others.send_replace(others);
            sleep(BUSY_INTERVAL).await;
            if !is_busy {
                let _ = timeout(INTERVAL - BUSY_INTERVAL, self.opened.notified()).await;
            }
        }
    }

    pub async fn find(&self, journal: &Journal, id: &str) -> Search {
        let id = clip(id, MAX_ID_BYTES);
        self.publish(&id);
        let is_answered = |others: &Option<Vec<Note>>| {
            let mut notes = others.iter().flatten();
            notes.all(|note| note.answers.contains_key(&id))
        };
        let mut others = self.others.subscribe();
        let _ = timeout_at(Instant::now() + LIFETIME, others.wait_for(is_answered)).await;

        let (own, others) = (calls_in(journal, &id, MAX_FOUND), others.borrow());
        let answers = (others.iter().flatten())
            .filter_map(|note| Some((&note.replica, note.answers.get(&id)?)));
        let answers = Vec::from_iter([(&self.name, &own)].into_iter().chain(answers));
        // The note of a replica's earlier run can outlast its restart by a moment.
        let searched = BTreeSet::from_iter(answers.iter().map(|(name, _)| name.to_string()));
        Search {
            recent_calls: rows(&answers),
            searched,
            complete: others.is_some() && is_answered(&others),
            id,
        }
    }

    fn publish(&self, id: &str) {
        let mut open = self.open.lock();
        open.retain(|(other, _)| other != id);
        open.truncate(MAX_IDS - 1);
        open.push_front((id.to_owned(), Instant::now()));
        self.opened.notify_one();
    }

    fn note(&self, journal: &Journal) -> Note {
        let mut open = self.open.lock();
        open.retain(|(_, asked_at)| asked_at.elapsed() < OPEN_FOR);
        let others = self.others.borrow();
        let asked = others.iter().flatten().flat_map(|note| &note.asks);
        let answer = |id: &String| (id.clone(), calls_in(journal, id, MAX_SHARED));
        Note {
            replica: self.name.clone(),
            asks: open.iter().map(|(id, _)| id.clone()).collect(),
            answers: asked.take(MAX_IDS).map(answer).collect(),
        }
    }
}

impl Note {
    fn awaits(&self, other: &Self) -> bool {
        self.asks.iter().any(|id| !other.answers.contains_key(id))
    }
}

fn calls_in(journal: &Journal, id: &str, most: usize) -> Vec<Call> {
    let found = journal.find(id).into_iter().take(most);
    found.map(|call| (call.at, call)).collect()
}

fn rows(answers: &[(&String, &Vec<Call>)]) -> Vec<RecentCall> {
    let calls =
        (answers.iter()).flat_map(|(replica, calls)| calls.iter().map(move |call| (replica, call)));
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|(_, (at, _))| Reverse(*at));
    let now = SystemTime::now();
    let row = |(replica, (at, call)): (&&String, &Call)| {
        let since_1970 = at.duration_since(SystemTime::UNIX_EPOCH);
        RecentCall {
            row: format!("found-{}", since_1970.unwrap_or_default().as_nanos()),
            at: Moment::new(*at, now),
            count: 1,
            replica: Some(replica.to_string()),
            call: call.clone(),
        }
    };
    calls.into_iter().take(MAX_FOUND).map(row).collect()
}
