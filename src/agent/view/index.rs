//! Finds the servers that a selector could match, without going through the others.
//!
//! A *term* is the hash of a namespace and a state, and perhaps of one label. Hashes can collide,
//! so whoever asks still compares each server with the selector.

use std::{collections::BTreeSet, hash::BuildHasher, iter::successors};

use allocgate_api::pb;
use allocgate_model::{GameServer, Labels, NodeLoad, State, selector::wanted_state};
use foldhash::{HashMap, quality::RandomState};

use super::Key;

type Term = u64;
/// The hash of a node's name.
type Node = u64;

#[derive(Default)]
pub struct Index {
    hasher: RandomState,
    members: BTreeSet<(Term, Node, Key)>,
    sizes: HashMap<Term, usize>,
    loads: HashMap<Node, NodeLoad>,
}

impl Index {
    pub fn insert(&mut self, key: &Key, server: &GameServer) {
        let Some(node) = self.recount_node(server, |count| count + 1) else {
            return;
        };
        for term in self.terms(&server.namespace, server.state, &server.labels) {
            self.members.insert((term, node, key.clone()));
            *self.sizes.entry(term).or_default() += 1;
        }
    }

    pub fn remove(&mut self, key: &Key, server: &GameServer) {
        let Some(node) = self.recount_node(server, |count| count - 1) else {
            return;
        };
        for term in self.terms(&server.namespace, server.state, &server.labels) {
            self.members.remove(&(term, node, key.clone()));
            if let Some(size @ 2..) = self.sizes.remove(&term) {
                self.sizes.insert(term, size - 1);
            }
        }
    }

    pub fn count(&self, namespace: &str, state: State) -> usize {
        self.size(self.terms(namespace, state, &Labels::new())[0])
    }

    /// The servers that have the selector's state and the rarest of its labels: for each node, its
    /// load and those servers in the order of their names.
    pub fn by_node<'i>(
        &'i self,
        namespace: &str,
        wanted: &pb::GameServerSelector,
    ) -> impl Iterator<Item = (NodeLoad, impl Iterator<Item = &'i Key> + use<'i>)> + use<'i> {
        let terms = self.terms(namespace, wanted_state(wanted), &wanted.match_labels);
        let term = terms.into_iter().min_by_key(|term| self.size(*term));
        let term = term.expect("the state is a term");
        let from = move |node| {
            let rest = self.members.range((term, node, Key::default())..);
            rest.take_while(move |(other, ..)| *other == term)
        };
        let first_node_from = move |node| from(node).next().map(|(_, node, _)| *node);
        let nodes = successors(first_node_from(0), move |node| {
            first_node_from(node.checked_add(1)?)
        });
        nodes.map(move |node| {
            let members = from(node).take_while(move |(_, other, _)| *other == node);
            (self.loads[&node], members.map(|(.., key)| key))
        })
    }

    fn size(&self, term: Term) -> usize {
        self.sizes.get(&term).copied().unwrap_or(0)
    }

    fn terms(&self, namespace: &str, state: State, labels: &Labels) -> Vec<Term> {
        let labels = [None].into_iter().chain(labels.iter().map(Some));
        Vec::from_iter(labels.map(|label| self.hasher.hash_one((namespace, state, label))))
    }

    /// Returns the server's node, or `None` if the server is in a state that is not indexed.
    fn recount_node(&mut self, server: &GameServer, change: fn(usize) -> usize) -> Option<Node> {
        let node = self.hasher.hash_one(&server.node_name);
        let mut load = self.loads.get(&node).copied().unwrap_or_default();
        match server.state {
            State::Starting => return None,
            State::Ready => load.ready = change(load.ready),
            State::Allocated => load.allocated = change(load.allocated),
        }
        match load == NodeLoad::default() {
            true => self.loads.remove(&node),
            false => self.loads.insert(node, load),
        };
        Some(node)
    }
}
