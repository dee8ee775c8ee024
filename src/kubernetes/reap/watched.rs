//! What the reaper keeps of each GameServer.

use std::time::Instant;

use allocgate_api::{
    ATTEMPT_LABEL, ORPHANED, ORPHANED_STAMP_ANNOTATION, RESERVED_ANNOTATION, Reserved,
    UNJOINED_ANNOTATION,
};
use allocgate_model::LAST_ALLOCATED_ANNOTATION;
use kube::ResourceExt;

use super::{
    rule::{History, Phase, Sighting},
    sources::Sources,
};
use crate::game_server::{GameServer, Status, Tallies};

/// The servers of one GameServerSet run one version of one fleet's game.
const GAME_LABELS: [&str; 2] = ["agones.dev/gameserverset", "agones.dev/fleet"];

#[derive(Clone)]
pub struct Watched {
    pub uid: String,
    pub resource_version: String,
    /// Names the server's game. Within a namespace, it is equal for servers that run the same one.
    pub game: String,
    pub history: History,
}

impl Watched {
    pub fn new(server: &GameServer, before: Option<&Self>, sources: &Sources) -> Self {
        let uid = server.uid().unwrap_or_default();
        let before = before.filter(|before| before.uid == uid);
        let before = before.map(|before| &before.history);
        let mut games = GAME_LABELS
            .iter()
            .filter_map(|key| server.labels().get(*key));
        let game = games.next().or(server.metadata.generate_name.as_ref());
        Self {
            history: History::after(before, sighting(server, sources), Instant::now()),
            resource_version: server.resource_version().unwrap_or_default(),
            game: game.cloned().unwrap_or_else(|| server.name_any()),
            uid,
        }
    }
}

fn sighting(server: &GameServer, sources: &Sources) -> Sighting {
    let (no_status, no_spec) = (Status::default(), Tallies::default());
    let status = server.status.as_ref().unwrap_or(&no_status);
    let spec = server.spec.as_ref().unwrap_or(&no_spec);
    let annotations = server.annotations();
    let generation = server.metadata.generation.unwrap_or_default();
    Sighting {
        phase: match status.state.as_deref() {
            _ if server.metadata.deletion_timestamp.is_some() => Phase::Other,
            Some("Allocated") => Phase::Allocated,
            Some("RequestReady" | "Ready" | "Reserved") => Phase::Free,
            _ => Phase::Other,
        },
        label: (server.labels().get(ATTEMPT_LABEL).cloned()).unwrap_or_default(),
        has_outlived_match: server.has_outlived_match,
        last_allocated: annotations.get(LAST_ALLOCATED_ANNOTATION).cloned(),
        generation,
        is_noted_unjoined: annotations.get(UNJOINED_ANNOTATION) == Some(&generation.to_string()),
        players: sources.read(&status.tallies, spec, &reserved(server).unwrap_or_default()),
    }
}

/// Annotations outlive a match, so this one counts only if it is from the server's latest stamp.
fn reserved(server: &GameServer) -> Option<Reserved> {
    let stamp = match server.labels().get(ATTEMPT_LABEL)? {
        label if label == ORPHANED => server.annotations().get(ORPHANED_STAMP_ANNOTATION)?,
        stamp => stamp,
    };
    let reserved = serde_json::from_str(server.annotations().get(RESERVED_ANNOTATION)?).ok();
    reserved.filter(|reserved: &Reserved| reserved.stamp == *stamp)
}
