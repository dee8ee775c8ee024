//! What the watched servers have shown of their games, beyond each one's own history.

use std::collections::{BTreeSet, HashSet};

use super::{
    sources::{Source, Sources},
    watched::Watched,
};
use crate::game_server::GameServer;

/// At most this many other counters and lists are remembered, to suggest what a mistyped source
/// meant.
const MAX_OTHER_SOURCES: usize = 32;

/// A survey forgets nothing, so that a game is still known to count its players in an hour with no
/// match. It grows by one name for each version of a fleet, and for each named server outside a
/// fleet.
#[derive(Default)]
pub struct Survey {
    /// The games that have been seen to add players, by namespace and [`Watched::game`].
    games_that_count: HashSet<(String, String)>,
    /// The counters and lists that servers have. It is `None` until a server has been seen.
    declared: Option<BTreeSet<Source>>,
}

impl Survey {
    pub fn note(&mut self, namespace: &str, server: &GameServer, kept: &Watched, named: &Sources) {
        if kept.history.shows_game_counts {
            (self.games_that_count).insert((namespace.into(), kept.game.clone()));
        }
        let declared = self.declared.get_or_insert_default();
        for source in (server.status.iter()).flat_map(|status| status.tallies.sources()) {
            if declared.len() < MAX_OTHER_SOURCES || named.0.contains(&source) {
                declared.insert(source);
            }
        }
    }

    pub fn game_counts(&self, namespace: &str, server: &Watched) -> bool {
        (self.games_that_count).contains(&(namespace.into(), server.game.clone()))
    }

    /// If no server has had this source, lists the sources that servers do have, for a message.
    pub fn instead_of(&self, source: &Source) -> Option<String> {
        let declared = self.declared.as_ref().filter(|all| !all.contains(source))?;
        Some(Vec::from_iter(declared.iter().map(Source::to_string)).join(","))
    }
}
