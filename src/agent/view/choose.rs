//! Chooses a call's server, in Agones's order, and queues the call for it.

use std::{cell::Cell, sync::Arc};

use allocgate_api::{Failure, pb};
use allocgate_model::{GameServer, NodeLoad, State, order, selector};
use prost::Message;
use tokio::sync::{oneshot, watch};

use super::{
    Entry, Key, Servers, View,
    patience::Patience,
    queue::{Claim, Queue, Verdict},
};
use crate::{allocate::Call, lookup::answer, request::Allocation};

/// After a lost race, a call draws its server from this many equally good ones on each node.
const SPREAD: usize = 64;
/// Other calls wait while one chooses, so its work is limited. It is counted as the bytes of each
/// selector and priority, times the servers that it is compared with.
const MAX_WORK: usize = 64 << 20;
/// What a comparison costs however short its selector is.
const COMPARISON_BYTES: usize = 64;

pub enum Chosen {
    /// A server has this attempt's receipt.
    AppliedBefore(Box<pb::AllocationResponse>),
    Queued {
        server: Key,
        /// The queue is new, so nothing is writing it yet.
        needs_writer: bool,
        verdict: oneshot::Receiver<Verdict>,
    },
    /// The servers that match are taken by calls whose writes could still fail. Each of these
    /// changes when one of those writes ends.
    PromisedToOthers(Vec<watch::Receiver<()>>),
    Nothing,
}

/// What a call's earlier choices have come to.
#[derive(Default)]
pub struct Tries {
    pub lost_races: u64,
    /// The API server would not write these servers.
    pub refused: Vec<Key>,
}

struct Search<'s> {
    servers: &'s Servers,
    allocation: &'s Allocation,
    tries: &'s Tries,
    work: Cell<usize>,
    patience: Cell<Patience>,
    /// A server that matches was passed over for the length of its queue.
    has_passed_over: Cell<bool>,
}

impl View {
    pub(crate) fn choose(&self, call: &Arc<Call>, tries: &Tries) -> Result<Chosen, Failure> {
        let allocation = &call.allocation;
        self.check_current(&allocation.namespace)?;
        let mut servers = self.servers.lock();
        let search = Search {
            servers: &servers,
            allocation,
            tries,
            work: Cell::new(0),
            patience: Cell::default(),
            has_passed_over: Cell::new(false),
        };
        if let Some(server) = search.applied_before() {
            return Ok(Chosen::AppliedBefore(answer(server).into()));
        }
        let Some((server, position)) = search.best() else {
            let writes = search.writes_in_the_way();
            search.check_work()?;
            return Ok(match writes.is_empty() {
                true => Chosen::Nothing,
                false => Chosen::PromisedToOthers(writes),
            });
        };
        search.check_work()?;

        let (claim, verdict) = Claim::new(call.clone(), position, search.patience.get());
        let needs_writer = servers.edit(&server, |entry| {
            let is_new = entry.queue.is_none();
            let queue = entry.queue.get_or_insert_with(|| Queue::new(&entry.stored));
            queue.push(claim);
            is_new
        });
        Ok(Chosen::Queued {
            server,
            needs_writer: needs_writer == Some(true),
            verdict,
        })
    }
}

/// The number of a part, and of a selector within it.
pub type Position = (usize, usize);

impl<'s> Search<'s> {
    fn applied_before(&self) -> Option<&'s GameServer> {
        let receipts = self.allocation.parts.iter().map(|part| part.receipt);
        let keys = receipts.filter_map(|receipt| self.servers.stamps.server_with(receipt));
        let mut servers = keys.map(|key| &self.servers.entries[key].stored.server);
        servers.find(|server| server.namespace == self.allocation.namespace)
    }

    fn selectors(&self) -> impl Iterator<Item = (Position, &'s pb::GameServerSelector)> + use<'s> {
        (self.allocation.parts.iter().enumerate()).flat_map(|(number, part)| {
            let selectors = part.request.game_server_selectors.iter().enumerate();
            selectors.map(move |(at, selector)| ((number, at), selector))
        })
    }

    fn best(&self) -> Option<(Key, Position)> {
        // Allocators that all take the first server by name keep colliding. Calls that can share a
        // server do best to collide, because they then end up on the same one.
        let can_share = |(_, wanted)| selector::wanted_state(wanted) == State::Allocated;
        let draws_lots = self.tries.lost_races > 0 && !self.selectors().any(can_share);
        self.patiently(|| {
            self.selectors().find_map(|(position, wanted)| {
                let best = || self.best_for(position.0, wanted, draws_lots);
                // A selector that names a value of each list is for a player's own match, which no
                // later selector can replace.
                let mut lists = wanted.lists.values();
                let names_values = lists.len() > 0 && lists.all(|it| !it.contains_value.is_empty());
                let best = match names_values {
                    true => self.patiently(best),
                    false => best(),
                };
                Some((best?.clone(), position))
            })
        })
    }

    /// Repeats a search with more patience, for as long as only long queues make it fail.
    fn patiently<T>(&self, search: impl Fn() -> Option<T>) -> Option<T> {
        let had_passed_over = self.has_passed_over.take();
        loop {
            let found = search();
            if found.is_some() || !self.has_passed_over.take() {
                self.has_passed_over.set(had_passed_over);
                return found;
            }
            self.patience.update(Patience::doubled);
        }
    }

    fn best_for(
        &self,
        part: usize,
        wanted: &pb::GameServerSelector,
        draws_lots: bool,
    ) -> Option<&'s Key> {
        let part = &self.allocation.parts[part];
        // Seeded by the stamp, so that two copies choose alike if both are sent one attempt.
        let seed = u64::from_be_bytes(part.receipt.0).wrapping_add(self.tries.lost_races);
        let from_each_node = match order::goes_by_node_alone(&part.request) {
            true if draws_lots => SPREAD,
            true => 1,
            false => usize::MAX,
        };
        let fits = self.test_for(wanted);
        let nodes = self
            .servers
            .index
            .by_node(&self.allocation.namespace, wanted);
        type Candidate<'c> = (&'c Key, (&'c GameServer, NodeLoad));
        let priorities = part.request.priorities.iter();
        let cost: usize = priorities.map(|it| COMPARISON_BYTES + it.key.len()).sum();
        let goes_before = |(key, a): Candidate<'_>, (other_key, b): Candidate<'_>| {
            self.work.set(self.work.get() + cost);
            let among_equals = || match draws_lots {
                true => order::by_lot(seed, a.0, b.0),
                false => key.cmp(other_key),
            };
            let preference = order::for_allocation(&part.request, seed, a, b);
            preference.then_with(among_equals).is_lt()
        };
        let mut best = None;
        for (load, keys) in nodes {
            let mut left = from_each_node;
            for key in keys {
                self.check_work().ok()?;
                let entry = &self.servers.entries[key];
                let server = entry.expected();
                // Matching costs more than ordering, so only a server that would win is matched.
                if best.is_none_or(|best| goes_before((key, (server, load)), best)) {
                    if !fits(key, server) || self.passes_over(entry) {
                        continue;
                    }
                    best = Some((key, (server, load)));
                }
                left -= 1;
                if left == 0 {
                    break;
                }
            }
        }
        best.map(|(key, _)| key)
    }

    fn passes_over(&self, entry: &Entry) -> bool {
        let is_too_long = (entry.queue.as_ref())
            .is_some_and(|queue| !self.patience.get().accepts(queue.expected_wait()));
        self.has_passed_over.update(|has| has || is_too_long);
        is_too_long
    }

    /// The writes to servers that match as they are stored, but not as they are expected to be.
    fn writes_in_the_way(&self) -> Vec<watch::Receiver<()>> {
        let tests = Vec::from_iter(self.selectors().map(|(_, wanted)| self.test_for(wanted)));
        let queued = self
            .servers
            .queued
            .iter()
            .take_while(|_| self.check_work().is_ok());
        let in_the_way = queued.filter_map(|key| {
            let entry = &self.servers.entries[key];
            let matches = tests.iter().any(|fits| fits(key, &entry.stored.server));
            entry.queue.as_ref().filter(|_| matches)
        });
        in_the_way.map(|queue| queue.settled.subscribe()).collect()
    }

    /// A function that says whether a server will do for this selector, and counts the work.
    fn test_for(&self, wanted: &pb::GameServerSelector) -> impl Fn(&Key, &GameServer) -> bool {
        let cost = COMPARISON_BYTES + wanted.encoded_len();
        move |key, server| {
            self.work.set(self.work.get() + cost);
            selector::matches(wanted, server)
                && server.namespace == self.allocation.namespace
                && !self.tries.refused.contains(key)
        }
    }

    fn check_work(&self) -> Result<(), Failure> {
        if self.work.get() <= MAX_WORK {
            return Ok(());
        }
        Err(Failure::BadRequest(
            "the selectors or priorities are too many or too long to compare with this many servers; narrow them with matchLabels".into(),
        ))
    }
}
