//! The players whom an allocation itself put on its server.
//!
//! They are reservations, and do not show that anybody came. The gateway notes them in an
//! annotation, so that a reaper can tell them from real players without having watched the server.

use std::collections::{BTreeMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Stamp, pb, seats::MAX_LIST_CAPACITY};

pub const RESERVED_ANNOTATION: &str = "allocgate.dev/reserved";
/// The annotation's largest size. Kubernetes limits an object's annotations together, and the rest
/// is left to the caller. It holds twice as many players as the longest list.
const MAX_BYTES: usize = 32 << 10;
const HASH_DIGITS: usize = 12;

/// The annotation's content. It stays on GameServers across upgrades, so fields may be added but
/// never renamed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reserved {
    /// The stamp of the attempt that made the reservations.
    pub stamp: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, CounterNote>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lists: BTreeMap<String, ListNote>,
}

/// What an allocation did to a counter.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CounterNote {
    pub added: i64,
    /// The capacity that it set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<i64>,
}

/// What an allocation did to a list.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListNote {
    /// In the request's order, because Agones keeps the first ones if they do not all fit.
    pub added: Vec<PlayerHash>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deleted: Vec<PlayerHash>,
    /// The capacity that it set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<i64>,
}

/// Stands for a value of a list, which may be a player's name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlayerHash(String);

impl PlayerHash {
    pub fn of(value: &str) -> Self {
        Self(hex::encode(
            &digest(&SHA256, value.as_bytes()).as_ref()[..HASH_DIGITS / 2],
        ))
    }

    /// Hashes each value once. It stops when there are too many for an annotation.
    fn of_each(values: &[String]) -> Vec<Self> {
        let mut seen = HashSet::new();
        let distinct = values.iter().filter(|value| seen.insert(*value));
        distinct
            .take(MAX_BYTES / HASH_DIGITS + 1)
            .map(|value| Self::of(value))
            .collect()
    }
}

impl Reserved {
    /// The annotation's value. `None` if the request adds nobody, or has too many actions to note.
    pub(super) fn annotation_for(request: &pb::AllocationRequest, stamp: Stamp) -> Option<String> {
        let mut reserved = Self {
            stamp: stamp.into(),
            ..Self::default()
        };
        for (name, action) in &request.counters {
            let note = CounterNote {
                added: action.amount_to("Increment"),
                capacity: action.capacity,
            };
            (reserved.counters).extend((note.added > 0).then(|| (name.clone(), note)));
        }
        for (name, action) in &request.lists {
            if action.add_values.is_empty() {
                continue;
            }
            let note = ListNote {
                added: PlayerHash::of_each(&action.add_values),
                deleted: PlayerHash::of_each(&action.delete_values),
                // Agones ignores a larger one.
                capacity: action.capacity.filter(|new| *new <= MAX_LIST_CAPACITY),
            };
            reserved.lists.insert(name.clone(), note);
        }
        let text = serde_json::to_string(&reserved).expect("the keys are strings");
        let adds_nobody = reserved.counters.is_empty() && reserved.lists.is_empty();
        (!adds_nobody && text.len() <= MAX_BYTES).then_some(text)
    }
}
