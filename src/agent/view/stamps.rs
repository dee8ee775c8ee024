//! What the stored servers have shown of attempts and matches.

use std::{num::NonZeroUsize, time::SystemTime};

use allocgate_api::MATCH_LABEL;
use allocgate_model::{GameServer, State};
use foldhash::HashMap;
use lru::LruCache;

use super::Key;
use crate::receipts::{Receipt, Receipts};

/// For a match that ended before these, the API server has to be asked.
const MAX_ENDED_MATCHES: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

pub struct Stamps {
    receipts: HashMap<Receipt, Key>,
    /// The servers that have dropped receipts, each with the time before which some are missing.
    incomplete: HashMap<Key, SystemTime>,
    ended_matches: LruCache<Receipt, ()>,
}

impl Default for Stamps {
    fn default() -> Self {
        Self {
            receipts: HashMap::default(),
            incomplete: HashMap::default(),
            ended_matches: LruCache::sparse(MAX_ENDED_MATCHES),
        }
    }
}

impl Stamps {
    pub fn replace(&mut self, key: &Key, before: &GameServer, after: &GameServer) {
        for receipt in Receipts::on(before).all() {
            self.receipts.remove(&receipt);
        }
        let receipts = Receipts::on(after);
        (self.receipts).extend(receipts.all().map(|receipt| (receipt, key.clone())));
        match receipts.incomplete_before() {
            Some(time) => self.incomplete.insert(key.clone(), time),
            None => self.incomplete.remove(key),
        };
        if let Some(ended) = match_on(before).filter(|stamp| Some(*stamp) != match_on(after)) {
            self.ended_matches.put(Receipt::of(ended), ());
        }
    }

    pub fn server_with(&self, receipt: Receipt) -> Option<&Key> {
        self.receipts.get(&receipt)
    }

    pub fn saw_end(&self, match_stamp: Receipt) -> bool {
        self.ended_matches.contains(&match_stamp)
    }

    pub fn lacking_receipts_from(&self, time: SystemTime) -> impl Iterator<Item = &Key> {
        let lacking = self
            .incomplete
            .iter()
            .filter(move |(_, before)| time <= **before);
        lacking.map(|(key, _)| key)
    }
}

/// The stamp that began the match which the server is running.
fn match_on(server: &GameServer) -> Option<&str> {
    (server.label(MATCH_LABEL)).filter(|_| server.state == State::Allocated)
}
