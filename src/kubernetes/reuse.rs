//! Takes an ended match's stamps off a server that the game uses again.
//!
//! A server can return to Ready and then be allocated by the game's own `Allocate`, or by Agones's
//! allocator. It keeps its labels, so the last match's handle would reach the new match. A stamp is
//! *left over* if the watch has shown it on the server between matches, or if
//! [`managers`](crate::managers) says so. The agent ignores such stamps at once. It also removes
//! them as soon as it can, because a copy that starts later has not seen the server between its
//! matches.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use allocgate_agent::{REQUEST_TIME, WriteError};
use allocgate_api::{ORPHANED, ORPHANED_STAMP_ANNOTATION, RECEIPTS_ANNOTATION, is_stamp_label};
use allocgate_model::State;
use allocgate_telemetry::LogLimit;
use kube::{Api, ResourceExt, api::Patch};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    agent::{patch_params, write_error},
    game_server::GameServer,
    watch::{Change, NO_ANSWER},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

static FAILURE_LOG: LogLimit = LogLimit::new();

/// The left-over stamps in one namespace.
#[derive(Default)]
pub struct LeftOvers {
    servers: Mutex<Servers>,
    has_removals: Notify,
}

/// The servers that have left-over stamps, which are usually few.
#[derive(Default)]
struct Servers {
    by_name: HashMap<String, Known>,
    /// Those that need a write, the most urgent first.
    due: BTreeSet<(Rank, String)>,
}

struct Known {
    fingerprints: Vec<u64>,
    /// A list has begun, and has not had this server yet.
    is_unlisted: bool,
    removal: Option<Removal>,
}

/// The write that is still needed to take the stamps off a server's latest version.
struct Removal {
    patch: Value,
    rank: Rank,
}

/// A server that cannot be written holds up no other. One in a new match goes first, because a later
/// copy could not tell that its stamps are left over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    failures: u32,
    is_between_matches: bool,
}

/// A label that holds a stamp, or the annotation that holds the receipts.
pub struct Mark<'s> {
    pub key: &'s str,
    /// Differs from that of any later match's mark.
    fingerprint: u64,
}

impl LeftOvers {
    /// The marks on this version of a server that belong to no running match.
    pub fn on<'s>(&self, server: &'s GameServer) -> Vec<Mark<'s>> {
        if server.state() != State::Allocated {
            return marks(server).collect();
        }
        let servers = self.servers.lock();
        let known = (server.metadata.name.as_ref()).and_then(|name| servers.by_name.get(name));
        if known.is_none() && !server.has_outlived_match {
            return Vec::new();
        }
        // The last match's receipts are void without its label, so these may be the new match's.
        let is_left_over = |mark: &Mark| {
            server.has_outlived_match && mark.is_label()
                || known.is_some_and(|known| known.fingerprints.contains(&mark.fingerprint))
        };
        marks(server).filter(is_left_over).collect()
    }

    pub fn follow(&self, change: &Change<GameServer>) {
        match change {
            Change::ListBegan => (self.servers.lock().by_name.values_mut())
                .for_each(|known| known.is_unlisted = true),
            Change::Listed(server) | Change::Applied(server) => self.note(server),
            Change::ListEnded(_) => self.servers.lock().forget_unlisted(),
            Change::Deleted(server) => drop(self.servers.lock().take(&server.name_any())),
            Change::Current | Change::Stale(_) | Change::Forbidden(_) => {}
        }
    }

    fn note(&self, server: &GameServer) {
        let (name, left_over) = (server.name_any(), self.on(server));
        if left_over.is_empty() {
            self.servers.lock().take(&name);
            return;
        }
        // Only a Ready, Allocated or Reserved server is written. Any other is about to be deleted or
        // to become Ready.
        let is_worth_a_write = server.state() != State::Starting || server.is_reserved();
        let removal = is_worth_a_write.then(|| Removal {
            patch: removal(server, &left_over),
            rank: Rank {
                failures: 0,
                is_between_matches: server.state() != State::Allocated,
            },
        });
        let known = Known {
            fingerprints: left_over.iter().map(|mark| mark.fingerprint).collect(),
            is_unlisted: false,
            removal,
        };
        self.servers.lock().put(name, known);
        self.has_removals.notify_one();
    }

    /// Writes one server at a time, and never returns.
    pub async fn remove(self: Arc<Self>, api: Api<GameServer>) {
        loop {
            let Some((name, patch)) = self.servers.lock().next_removal() else {
                self.has_removals.notified().await;
                continue;
            };
            let written = write(&api, &name, &patch).await;
            self.servers.lock().settle(&name, &patch, written.is_ok());
            let Err(cause) = written else {
                continue;
            };
            if let Some(suppressed) = FAILURE_LOG.allow() {
                tracing::warn!(
                    namespace = api.namespace(),
                    name,
                    cause,
                    suppressed,
                    "cannot remove an ended match's labels from a GameServer"
                );
            }
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

impl Servers {
    fn take(&mut self, name: &str) -> Option<Known> {
        let (name, known) = self.by_name.remove_entry(name)?;
        if let Some(removal) = &known.removal {
            self.due.remove(&(removal.rank, name));
        }
        Some(known)
    }

    fn put(&mut self, name: String, known: Known) {
        self.take(&name);
        if let Some(removal) = &known.removal {
            self.due.insert((removal.rank, name.clone()));
        }
        self.by_name.insert(name, known);
    }

    fn forget_unlisted(&mut self) {
        self.by_name.retain(|_, known| !known.is_unlisted);
        self.due.retain(|(_, name)| self.by_name.contains_key(name));
    }

    fn next_removal(&self) -> Option<(String, Value)> {
        let (_, name) = self.due.first()?;
        let removal = self.by_name[name].removal.as_ref()?;
        Some((name.clone(), removal.patch.clone()))
    }

    fn settle(&mut self, name: &str, patch: &Value, is_done: bool) {
        let Some(mut known) = self.take(name) else {
            return;
        };
        // During the write, the watch may have brought a newer version with a removal of its own.
        match known.removal.as_mut().filter(|it| it.patch == *patch) {
            Some(_) if is_done => known.removal = None,
            Some(failed) => failed.rank.failures += 1,
            None => {}
        }
        self.put(name.into(), known);
    }
}

impl Mark<'_> {
    pub fn is_label(&self) -> bool {
        self.key != RECEIPTS_ANNOTATION
    }
}

fn marks(server: &GameServer) -> impl Iterator<Item = Mark<'_>> {
    let labels = (server.labels().iter()).filter(|(key, _)| is_stamp_label(key));
    let receipts = server.annotations().get_key_value(RECEIPTS_ANNOTATION);
    labels.chain(receipts).map(|(key, value)| {
        // Every orphan has the same labels, so the stamp that they replaced tells two apart.
        let orphan =
            (value == ORPHANED).then(|| server.annotations().get(ORPHANED_STAMP_ANNOTATION));
        let identity = (&server.metadata.uid, key, value, orphan);
        Mark {
            key,
            fingerprint: BuildHasherDefault::<DefaultHasher>::default().hash_one(identity),
        }
    })
}

fn removal(server: &GameServer, marks: &[Mark]) -> Value {
    let mut metadata = json!({"resourceVersion": server.metadata.resource_version});
    for mark in marks {
        let map = if mark.is_label() {
            "labels"
        } else {
            "annotations"
        };
        metadata[map][mark.key] = Value::Null;
    }
    json!({"metadata": metadata})
}

async fn write(api: &Api<GameServer>, name: &str, patch: &Value) -> Result<(), String> {
    let (params, patch) = (patch_params(), Patch::Merge(patch));
    let written = timeout(REQUEST_TIME, api.patch(name, &params, &patch)).await;
    match written.map_err(|_| NO_ANSWER)?.map_err(write_error) {
        // After a conflict, the watch brings the newer version, and with it another removal.
        Ok(_) | Err(WriteError::Conflict) => Ok(()),
        Err(
            WriteError::Invalid(why)
            | WriteError::Forbidden(why)
            | WriteError::Throttled(why)
            | WriteError::Unanswered(why),
        ) => Err(why),
    }
}
