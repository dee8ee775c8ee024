//! The servers, the nodes they run on, and the indexes that keep a search short.
//!
//! A server changes only through [`Inventory::update`], so the indexes always
//! agree with it. Ids rise with creation and are never reused.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use allocgate_api::pb::allocation_request::SchedulingStrategy;

use super::{GameServer, Labels, NodeLoad, State};

pub type Id = u64;

const FIRST_PORT: u16 = 7000;

#[derive(Default)]
pub struct Node {
    by_state: [usize; 3],
    ports: HashSet<u16>,
}

impl Node {
    pub fn count(&self, state: State) -> usize {
        self.by_state[state as usize]
    }

    pub fn load(&self) -> NodeLoad {
        NodeLoad {
            allocated: self.count(State::Allocated),
            ready: self.count(State::Ready),
        }
    }

    fn total(&self) -> usize {
        self.by_state.iter().sum()
    }
}

pub struct Inventory {
    servers: BTreeMap<Id, GameServer>,
    nodes: Vec<Node>,
    node_capacity: usize,
    /// Each node's number of servers and its index, so that nodes sort by load.
    by_load: BTreeSet<(usize, usize)>,
    by_set: HashMap<(usize, State), BTreeSet<Id>>,
    /// The Ready servers, grouped by set and node. No group is empty.
    ready: BTreeMap<(usize, usize), BTreeSet<Id>>,
    /// The Ready servers that are in no group.
    ready_edited: BTreeSet<Id>,
    allocated_by_label: HashMap<(String, String), BTreeSet<Id>>,
}

impl Inventory {
    pub fn new(nodes: usize, node_capacity: usize) -> Self {
        Self {
            servers: BTreeMap::new(),
            nodes: (0..nodes).map(|_| Node::default()).collect(),
            node_capacity,
            by_load: (0..nodes).map(|node| (0, node)).collect(),
            by_set: HashMap::new(),
            ready: BTreeMap::new(),
            ready_edited: BTreeSet::new(),
            allocated_by_label: HashMap::new(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &GameServer> {
        self.servers.values()
    }

    pub fn get(&self, id: Id) -> Option<&GameServer> {
        self.servers.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<Id> {
        let found = self.servers.iter().find(|(_, server)| server.name == name);
        found.map(|(id, _)| *id)
    }

    pub fn node(&self, server: &GameServer) -> &Node {
        &self.nodes[server.simulated.node]
    }

    pub fn count(&self, set: usize, state: State) -> usize {
        self.by_set.get(&(set, state)).map_or(0, BTreeSet::len)
    }

    pub fn members(&self, set: usize, state: State) -> impl Iterator<Item = (Id, &GameServer)> {
        self.resolve(self.by_set.get(&(set, state)))
    }

    /// One Ready server of the set from each node. Unless edited, they differ
    /// only in node and name, so the best of them is among these.
    pub fn ready_samples(&self, set: usize) -> impl Iterator<Item = (Id, &GameServer)> {
        let groups = self.ready.range((set, 0)..(set + 1, 0));
        let firsts = groups.filter_map(|(_, ids)| ids.first());
        firsts.map(|id| (*id, &self.servers[id]))
    }

    pub fn ready_edited(&self) -> impl Iterator<Item = (Id, &GameServer)> {
        self.resolve(Some(&self.ready_edited))
    }

    /// The Allocated servers that carry the rarest of these labels.
    pub fn allocated_with_rarest(
        &self,
        labels: &Labels,
    ) -> impl Iterator<Item = (Id, &GameServer)> {
        let carriers = |(key, value): (&String, &String)| {
            self.allocated_by_label.get(&(key.clone(), value.clone()))
        };
        let groups = labels.iter().map(carriers);
        self.resolve(groups.min_by_key(|ids| ids.map(BTreeSet::len)).flatten())
    }

    fn resolve<'a>(
        &'a self,
        ids: Option<&'a BTreeSet<Id>>,
    ) -> impl Iterator<Item = (Id, &'a GameServer)> {
        ids.into_iter().flatten().map(|id| (*id, &self.servers[id]))
    }

    /// The node for a new server. When all are full a node is added, as a
    /// cluster autoscaler would.
    pub fn place(&mut self, scheduling: SchedulingStrategy) -> usize {
        let open = || self.by_load.range(..(self.node_capacity, 0));
        let wanted = match scheduling {
            SchedulingStrategy::Packed => open().next_back(),
            SchedulingStrategy::Distributed => open().next(),
        };
        let first_alike = wanted.and_then(|(load, _)| self.by_load.range((*load, 0)..).next());
        first_alike.map(|(_, node)| *node).unwrap_or_else(|| {
            self.by_load.insert((0, self.nodes.len()));
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        })
    }

    fn recount(&mut self, server: &GameServer, change: fn(usize) -> usize) {
        let node = &mut self.nodes[server.simulated.node];
        self.by_load.remove(&(node.total(), server.simulated.node));
        node.by_state[server.state as usize] = change(node.count(server.state));
        self.by_load.insert((node.total(), server.simulated.node));
    }

    /// Reserves a port of the node until its server is removed.
    pub fn take_port(&mut self, node: usize) -> u16 {
        let taken = &mut self.nodes[node].ports;
        // Starting past the taken ones finds a free port at once while a node fills.
        let start = FIRST_PORT.saturating_add(taken.len() as u16);
        let free = (start..=u16::MAX).find(|port| taken.insert(*port));
        free.unwrap_or(u16::MAX)
    }

    pub fn insert(&mut self, id: Id, server: GameServer) {
        self.recount(&server, |count| count + 1);
        let members = self.by_set.entry((server.simulated.set, server.state));
        members.or_default().insert(id);
        match server.state {
            State::Starting => {}
            State::Ready if server.simulated.edited => {
                self.ready_edited.insert(id);
            }
            State::Ready => {
                let group = self
                    .ready
                    .entry((server.simulated.set, server.simulated.node));
                group.or_default().insert(id);
            }
            State::Allocated => {
                for label in server.labels.clone() {
                    self.allocated_by_label.entry(label).or_default().insert(id);
                }
            }
        }
        self.servers.insert(id, server);
    }

    /// Does nothing if the server is gone.
    pub fn update<T>(&mut self, id: Id, change: impl FnOnce(&mut GameServer) -> T) -> Option<T> {
        let mut server = self.unindex(id)?;
        let result = change(&mut server);
        self.insert(id, server);
        Some(result)
    }

    pub fn remove(&mut self, id: Id) -> Option<GameServer> {
        let server = self.unindex(id)?;
        for (_, port) in &server.ports {
            self.nodes[server.simulated.node].ports.remove(port);
        }
        Some(server)
    }

    fn unindex(&mut self, id: Id) -> Option<GameServer> {
        let server = self.servers.remove(&id)?;
        let emptied = |ids: &mut BTreeSet<Id>| ids.remove(&id) && ids.is_empty();
        self.recount(&server, |count| count - 1);
        let members = (server.simulated.set, server.state);
        if self.by_set.get_mut(&members).is_some_and(emptied) {
            self.by_set.remove(&members);
        }
        self.ready_edited.remove(&id);
        let group = (server.simulated.set, server.simulated.node);
        if self.ready.get_mut(&group).is_some_and(emptied) {
            self.ready.remove(&group);
        }
        if server.state == State::Allocated {
            for label in server.labels.clone() {
                if self.allocated_by_label.get_mut(&label).is_some_and(emptied) {
                    self.allocated_by_label.remove(&label);
                }
            }
        }
        Some(server)
    }
}
