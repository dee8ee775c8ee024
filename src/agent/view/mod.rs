//! The agent's copy of the Ready and Allocated servers, and of the calls that are queued for them.
//!
//! A server has two forms. It is *stored* as the API server last showed it, and *expected* to be
//! that with all its queued calls applied. A call chooses among the expected forms, so no two calls
//! count on the same server or seat.

mod choose;
mod index;
mod patience;
mod queue;
mod stamps;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocgate_api::{Failure, clip, pb};
use allocgate_model::{GameServer, State, selector};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::{
    choose::{Chosen, Tries},
    queue::{Batch, Verdict, Written},
};
use self::{index::Index, queue::Queue, stamps::Stamps};
use crate::{Stored, lookup::has_stamp, receipts::Receipt, request::WantedStamp};

/// A list that begins this long after an attempt was sent has that attempt's match. It allows for
/// the write, and for a difference between the gateway's clock and ours.
const WRITTEN_WITHIN: Duration = Duration::from_secs(10);

/// `namespace/name`.
pub type Key = Arc<str>;

/// Why the copy of a namespace may be out of date.
#[derive(Clone)]
pub struct Stale {
    pub why: String,
    /// The agent has no right to watch the namespace. No other copy has either.
    pub is_forbidden: bool,
}

pub struct View {
    namespaces: BTreeSet<String>,
    stale: watch::Sender<BTreeMap<String, Stale>>,
    servers: Mutex<Servers>,
}

#[derive(Default)]
struct Servers {
    entries: HashMap<Key, Entry>,
    /// Of the expected forms.
    index: Index,
    /// Of the stored forms.
    stamps: Stamps,
    /// The servers that have a queue.
    queued: HashSet<Key>,
    /// By namespace: the version up to which the watch has shown every change.
    watched_up_to: HashMap<String, u64>,
    /// By namespace: when the latest list began. The view is stale until that list has ended.
    listed_at: HashMap<String, SystemTime>,
}

#[derive(Default)]
struct Entry {
    stored: Arc<Stored>,
    queue: Option<Box<Queue>>,
    /// A list has begun, and has not had this server yet.
    is_unlisted: bool,
}

impl Entry {
    fn expected(&self) -> &GameServer {
        (self.queue.as_ref()).map_or(&self.stored.server, |queue| &queue.expected)
    }

    /// Keeps the version, so that an older one is still known to be older.
    fn mark_gone(&mut self) {
        Arc::make_mut(&mut self.stored).server.state = State::Starting;
    }
}

/// What the watch tells the view.
impl View {
    /// Every namespace is stale until [`Self::set_current`].
    pub fn new(namespaces: BTreeSet<String>) -> Arc<Self> {
        let unlisted = |namespace: &String| (namespace.clone(), Stale::until_listed());
        Arc::new(Self {
            stale: watch::Sender::new(namespaces.iter().map(unlisted).collect()),
            namespaces,
            servers: Mutex::default(),
        })
    }

    pub fn begin_list(&self, namespace: &str) {
        // A list that repeats a failed one keeps that failure as the reason.
        self.stale.send_modify(|stale| {
            stale
                .entry(namespace.into())
                .or_insert_with(Stale::until_listed);
        });
        let mut servers = self.servers.lock();
        (servers.listed_at).insert(namespace.into(), SystemTime::now());
        for entry in servers.entries.values_mut() {
            entry.is_unlisted |= entry.stored.server.namespace == namespace;
        }
    }

    /// A list replaces even a later version, because versions go back when etcd is restored.
    pub fn listed(&self, stored: Stored) {
        self.servers.lock().store(Arc::new(stored));
    }

    pub fn end_list(&self, namespace: &str, version: u64) {
        let mut servers = self.servers.lock();
        let is_gone =
            |entry: &Entry| entry.is_unlisted && entry.stored.server.namespace == namespace;
        let gone = servers.entries.iter().filter(|(_, entry)| is_gone(entry));
        for key in Vec::from_iter(gone.map(|(key, _)| key.clone())) {
            servers.edit(&key, Entry::mark_gone);
        }
        servers.watched_up_to.insert(namespace.into(), version);
    }

    /// A server that has been deleted comes in a state in which it cannot be allocated.
    pub fn watched(&self, stored: Stored) {
        let (namespace, version) = (stored.server.namespace.clone(), stored.version);
        let mut servers = self.servers.lock();
        servers.store_if_later(Arc::new(stored));
        servers.watched_up_to.insert(namespace, version);
    }

    pub fn set_current(&self, namespace: &str) {
        self.stale
            .send_if_modified(|stale| stale.remove(namespace).is_some());
    }

    pub fn set_stale(&self, namespace: &str, why: Stale) {
        self.stale
            .send_modify(|stale| drop(stale.insert(namespace.into(), why)));
    }

    /// It has the namespaces whose copy may be out of date.
    pub fn staleness(&self) -> watch::Receiver<BTreeMap<String, Stale>> {
        self.stale.subscribe()
    }

    /// The error says why calls should go to another copy. A forbidden namespace, such as one that
    /// has been deleted, would take every copy out of service, so it counts only if none is left.
    pub fn readiness(&self) -> Result<(), String> {
        let stale = self.stale.borrow();
        let has_none = stale.len() == self.namespaces.len();
        match (stale.iter()).find(|(_, stale)| has_none || !stale.is_forbidden) {
            Some((namespace, Stale { why, .. })) => {
                Err(format!("the view of {namespace} is stale: {why}"))
            }
            None => Ok(()),
        }
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.namespaces.iter().map(String::as_str)
    }
}

/// What the agent's calls ask of it.
impl View {
    pub(crate) fn check_current(&self, namespace: &str) -> Result<(), Failure> {
        if !self.namespaces.contains(namespace) {
            return Err(Failure::Forbidden(format!(
                "namespace {:?} is not in the agent's --namespaces",
                clip(namespace, 63)
            )));
        }
        match self.stale.borrow().get(namespace).cloned() {
            Some(Stale {
                why,
                is_forbidden: true,
            }) => Err(Failure::Forbidden(format!(
                "the agent cannot watch this namespace: {why}"
            ))),
            Some(Stale { why, .. }) => Err(stale(why)),
            None => Ok(()),
        }
    }

    /// Takes the answer to a read or a write, which may be ahead of the watch.
    pub(crate) fn learn(&self, stored: Arc<Stored>) {
        let mut servers = self.servers.lock();
        // If the watch is past this version, it may also have shown the server's end.
        if servers.watched_up_to.get(&stored.server.namespace) < Some(&stored.version) {
            servers.store_if_later(stored);
        }
    }

    /// For a server that the API server does not have, unless a new one has taken its name since.
    pub(crate) fn forget(&self, known: &Stored) {
        self.servers.lock().edit(&key_of(&known.server), |entry| {
            if entry.stored.uid == known.uid {
                entry.mark_gone();
            }
        });
    }

    pub(crate) fn later_version(&self, known: &Stored) -> Option<Arc<Stored>> {
        let servers = self.servers.lock();
        let stored = &servers.entries.get(&key_of(&known.server))?.stored;
        (stored.version > known.version).then(|| stored.clone())
    }

    /// The stored server that has this stamp.
    pub(crate) fn find(&self, namespace: &str, wanted: &WantedStamp) -> Option<Arc<Stored>> {
        let servers = self.servers.lock();
        let by_label = servers.index.by_node(namespace, &wanted.selector());
        // A server with a queue is indexed by labels that it does not have yet.
        let keys = (by_label.flat_map(|(_, keys)| keys))
            .chain(servers.stamps.server_with(Receipt::of(&wanted.stamp)))
            .chain(&servers.queued);
        let mut candidates = keys.map(|key| &servers.entries[key].stored);
        let found =
            candidates.find(|it| it.server.namespace == namespace && has_stamp(&it.server, wanted));
        found.cloned()
    }

    /// Whether this is a match that the view has had, and has seen end.
    pub(crate) fn saw_end(&self, wanted: &WantedStamp) -> bool {
        wanted.is_match()
            && self
                .servers
                .lock()
                .stamps
                .saw_end(Receipt::of(&wanted.stamp))
    }

    /// Whether this match could be running, if the watch had silently stopped.
    pub(crate) fn may_have_missed(&self, namespace: &str, wanted: &WantedStamp) -> bool {
        let listed_at = self.servers.lock().listed_at.get(namespace).copied();
        let age_at_list = || listed_at?.duration_since(wanted.sent_at?).ok();
        let was_listed =
            age_at_list() > Some(WRITTEN_WITHIN) && self.check_current(namespace).is_ok();
        !was_listed && !self.saw_end(wanted)
    }

    pub(crate) fn may_lack_receipt(&self, namespace: &str, wanted: &WantedStamp) -> bool {
        let time = wanted.sent_at.unwrap_or(SystemTime::UNIX_EPOCH);
        let servers = self.servers.lock();
        let mut busy = servers.stamps.lacking_receipts_from(time);
        busy.any(|key| servers.entries[key].stored.server.namespace == namespace)
    }

    pub(crate) fn matching(
        &self,
        namespace: &str,
        wanted: &pb::GameServerSelector,
    ) -> Vec<Arc<Stored>> {
        let servers = self.servers.lock();
        let stored = servers.entries.values().map(|entry| &entry.stored);
        let fits = |it: &&Arc<Stored>| {
            it.server.namespace == namespace && selector::matches(wanted, &it.server)
        };
        stored.filter(fits).cloned().collect()
    }

    pub(crate) fn count(&self, namespace: &str, state: State) -> usize {
        self.servers.lock().index.count(namespace, state)
    }
}

impl Stale {
    fn until_listed() -> Self {
        Self {
            why: "the GameServers are being listed".into(),
            is_forbidden: false,
        }
    }
}

impl Servers {
    fn store_if_later(&mut self, stored: Arc<Stored>) {
        let known = self.entries.get(&key_of(&stored.server));
        if known.is_none_or(|entry| entry.stored.version < stored.version) {
            self.store(stored);
        }
    }

    fn store(&mut self, stored: Arc<Stored>) {
        let key = key_of(&stored.server);
        self.entries.entry(key.clone()).or_default();
        self.edit(&key, |entry| {
            (entry.stored, entry.is_unlisted) = (stored, false)
        });
    }

    /// An entry changes only through this, so the indexes always agree with it.
    fn edit<T>(&mut self, key: &str, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let (key, mut entry) = self.entries.remove_entry(key)?;
        self.index.remove(&key, entry.expected());
        let before = entry.stored.clone();
        let result = change(&mut entry);
        if !Arc::ptr_eq(&before, &entry.stored) {
            self.stamps
                .replace(&key, &before.server, &entry.stored.server);
        }
        self.index.insert(&key, entry.expected());
        match entry.queue {
            Some(_) => self.queued.insert(key.clone()),
            None => self.queued.remove(&key),
        };
        if entry.queue.is_some() || entry.stored.server.state != State::Starting {
            self.entries.insert(key, entry);
        }
        Some(result)
    }
}

fn key_of(server: &GameServer) -> Key {
    format!("{}/{}", server.namespace, server.name).into()
}

pub fn stale(why: String) -> Failure {
    Failure::busy(format!("the agent's view of its cluster is stale: {why}"))
}
