//! The players whom an allocation itself put on its server.
//!
//! They are reservations, and do not show that anybody came. The gateway notes them in an
//! annotation, so that a reaper can tell them from real players without having watched the server.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::{Stamp, pb};

pub const RESERVED_ANNOTATION: &str = "allocgate.dev/reserved";
/// The annotation's largest size. Kubernetes limits an object's annotations together, and the rest
/// is left to the caller.
const MAX_BYTES: usize = 4096;

/// The annotation's content. It stays on GameServers across upgrades, so fields may be added but
/// never renamed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reserved {
    /// The stamp of the attempt that made the reservations.
    pub stamp: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, Party>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lists: BTreeMap<String, Party>,
}

/// Some players, without their names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Party {
    pub size: i64,
    /// A hash of a list's values that ignores their order. Empty for a counter or an empty list.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    digest: String,
}

impl Party {
    pub fn counted(size: i64) -> Self {
        Self {
            size,
            digest: String::new(),
        }
    }

    pub fn listed<'a>(values: impl IntoIterator<Item = &'a String>) -> Self {
        let values = BTreeSet::from_iter(values);
        if values.is_empty() {
            return Self::default();
        }
        let mut hash = Context::new(&SHA256);
        for value in &values {
            hash.update(&(value.len() as u64).to_be_bytes());
            hash.update(value.as_bytes());
        }
        Self {
            size: values.len() as i64,
            digest: hex::encode(&hash.finish().as_ref()[..8]),
        }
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
            let party = Party::counted(action.amount_to("Increment"));
            (reserved.counters).extend((party.size > 0).then(|| (name.clone(), party)));
        }
        for (name, action) in &request.lists {
            let deleted = BTreeSet::from_iter(&action.delete_values);
            let added = action.add_values.iter();
            let party = Party::listed(added.filter(|value| !deleted.contains(value)));
            (reserved.lists).extend((party.size > 0).then(|| (name.clone(), party)));
        }
        let text = serde_json::to_string(&reserved).expect("the keys are strings");
        let adds_nobody = reserved.counters.is_empty() && reserved.lists.is_empty();
        (!adds_nobody && text.len() <= MAX_BYTES).then_some(text)
    }
}
