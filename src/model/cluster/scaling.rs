//! Keeps each fleet at its size, as Agones's fleet and server set controllers do.
//!
//! A fleet has one set for each template that still has servers. The current
//! set wants the fleet's replicas less the old sets' Allocated servers; an old
//! set wants none. Scaling never deletes an Allocated server.

use std::time::Duration;

use super::{Cluster, Timer};
use crate::{
    Fleet, FleetStatus, GameServer, MAX_SERVER_BYTES, MAX_SERVERS, Simulated, State, Template,
    inventory::Id, order,
};

const FLEET_LABEL: &str = "agones.dev/fleet";
const SET_LABEL: &str = "agones.dev/gameserverset";
const VERSION_ANNOTATION: &str = "agones.dev/sdk-version";
/// The release that the simulator is compared with.
const AGONES_VERSION: &str = "1.60.0";
const STATES: [State; 3] = [State::Starting, State::Ready, State::Allocated];

pub struct ServerSet {
    name: String,
    /// An index into the cluster's fleets.
    fleet: usize,
    template: Template,
    current: bool,
    desired: usize,
}

impl Cluster {
    /// Replaces the fleets. One that is left out goes with all its servers,
    /// Allocated ones too, as on `kubectl delete fleet`.
    pub fn apply(&mut self, fleets: Vec<Fleet>, now: Duration) {
        self.advance(now);
        let before = std::mem::replace(&mut self.fleets, fleets);
        for (id, mut set) in std::mem::take(&mut self.sets) {
            let old = &before[set.fleet];
            if let Some(index) = self.fleets.iter().position(|new| new.is(old)) {
                if self.fleets[index].autoscaler.is_some() {
                    self.fleets[index].replicas = self.room_for(index).min(old.replicas);
                }
                set.fleet = index;
                set.current = set.template == self.fleets[index].template;
                self.sets.insert(id, set);
                continue;
            }
            for server in self.ids(id, &STATES) {
                self.inventory.remove(server);
            }
        }
        for fleet in 0..self.fleets.len() {
            if !self
                .sets
                .values()
                .any(|set| set.fleet == fleet && set.current)
            {
                self.add_set(fleet);
            }
            self.scale(fleet, now);
        }
        for set in self.sets.keys().copied().collect::<Vec<_>>() {
            self.mark_overflow(set);
        }
    }

    /// An autoscaler's decision, cut to what the cluster can hold.
    pub fn set_replicas(&mut self, fleet: &Fleet, replicas: usize, now: Duration) {
        self.advance(now);
        let Some(index) = self.fleets.iter().position(|each| each.is(fleet)) else {
            return;
        };
        self.fleets[index].replicas = replicas.min(self.room_for(index));
        self.scale(index, now);
        for set in self.sets_of(fleet) {
            self.mark_overflow(set);
        }
    }

    pub fn status(&mut self, fleet: &Fleet, now: Duration) -> FleetStatus {
        self.advance(now);
        let key = (fleet.namespace.clone(), fleet.name.clone());
        let mut status = FleetStatus {
            allocations: self.allocations.get(&key).copied().unwrap_or(0),
            ..FleetStatus::empty(&fleet.template)
        };
        for set in self.sets_of(fleet) {
            for state in STATES {
                self.inventory
                    .members(set, state)
                    .for_each(|(_, server)| status.add(server));
            }
        }
        status
    }

    /// The servers that a scale-down may delete, in the order in which it would.
    pub fn idle_servers(&self, fleet: &Fleet) -> impl Iterator<Item = &GameServer> {
        let ids = self.sets_of(fleet).into_iter().flat_map(|set| {
            let idle = self.ids(set, &[State::Starting, State::Ready]);
            self.first_to_go(set, idle, usize::MAX)
        });
        ids.filter_map(|id| self.inventory.get(id))
    }

    pub(super) fn count_allocation(&mut self, set: usize) {
        let fleet = &self.fleets[self.sets[&set].fleet];
        let key = (fleet.namespace.clone(), fleet.name.clone());
        *self.allocations.entry(key).or_default() += 1;
    }

    fn sets_of(&self, fleet: &Fleet) -> Vec<usize> {
        let sets = self
            .sets
            .iter()
            .filter(|(_, set)| self.fleets[set.fleet].is(fleet));
        sets.map(|(id, _)| *id).collect()
    }

    /// The most servers that the cluster's limits leave for this fleet.
    fn room_for(&self, fleet: usize) -> usize {
        let (mut servers, mut bytes) = (MAX_SERVERS, MAX_SERVER_BYTES);
        for (_, other) in self
            .fleets
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != fleet)
        {
            servers = servers.saturating_sub(other.replicas);
            bytes = bytes.saturating_sub(other.replicas * other.bytes_per_server());
        }
        servers.min(bytes / self.fleets[fleet].bytes_per_server().max(1))
    }

    pub(super) fn shut_down(&mut self, id: Id, now: Duration) {
        if let Some(server) = self.inventory.remove(id) {
            self.scale_fleet_of(server.simulated.set, now);
        }
    }

    pub(super) fn scale_fleet_of(&mut self, set: usize, now: Duration) {
        self.scale(self.sets[&set].fleet, now);
    }

    /// Whether the server has its fleet's marks of overflow.
    pub(super) fn is_marked_as_overflow(&self, id: Id) -> bool {
        self.inventory.get(id).is_some_and(|server| {
            server.carries(&self.fleets[self.sets[&server.simulated.set].fleet].overflow)
        })
    }

    fn add_set(&mut self, fleet: usize) {
        let suffix: String = (0..5).map(|_| self.random.digit(36)).collect();
        let set = ServerSet {
            name: format!("{}-{suffix}", self.fleets[fleet].name),
            fleet,
            template: self.fleets[fleet].template.clone(),
            current: true,
            desired: 0,
        };
        self.sets.insert(self.sets_made, set);
        self.sets_made += 1;
    }

    fn scale(&mut self, fleet: usize, now: Duration) {
        let sets = self.sets.iter().filter(|(_, set)| set.fleet == fleet);
        let mut sets: Vec<_> = sets.map(|(id, set)| (set.current, *id)).collect();
        // Old sets go first, because the servers that they still hold are taken off the current
        // set's size.
        sets.sort_unstable();
        let mut room = self.fleets[fleet].replicas;
        for (current, id) in sets {
            self.resize(id, if current { room } else { 0 }, now);
            let allocated = self.inventory.count(id, State::Allocated);
            room = room.saturating_sub(allocated);
            if !current && allocated == 0 {
                self.sets.remove(&id);
            }
        }
    }

    fn resize(&mut self, set: usize, desired: usize, now: Duration) {
        self.sets.entry(set).and_modify(|set| set.desired = desired);
        let size: usize = STATES
            .iter()
            .map(|state| self.inventory.count(set, *state))
            .sum();
        for _ in size..desired {
            self.start_server(set, now);
        }
        if size > desired {
            let idle = self.ids(set, &[State::Starting, State::Ready]);
            for id in self.first_to_go(set, idle, size - desired) {
                self.inventory.remove(id);
            }
        }
    }

    pub(super) fn mark_overflow(&mut self, set: usize) {
        let marks = self.fleets[self.sets[&set].fleet].overflow.clone();
        let allocated = self.inventory.members(set, State::Allocated);
        let unmarked = allocated.filter(|(_, server)| !server.carries(&marks));
        let unmarked: Vec<_> = unmarked.map(|(id, _)| id).collect();
        // The servers to mark are the Allocated ones beyond the desired number, less those already
        // marked.
        let missing = unmarked.len().saturating_sub(self.sets[&set].desired);
        for id in self.first_to_go(set, unmarked, missing) {
            self.inventory
                .update(id, |server| server.patch(&marks.labels, &marks.annotations));
        }
    }

    fn ids(&self, set: usize, states: &[State]) -> Vec<Id> {
        let members = states
            .iter()
            .flat_map(|state| self.inventory.members(set, *state));
        members.map(|(id, _)| id).collect()
    }

    fn first_to_go(&self, set: usize, ids: Vec<Id>, count: usize) -> Vec<Id> {
        let fleet = &self.fleets[self.sets[&set].fleet];
        let with_server = |id| Some((id, self.inventory.get(id)?));
        let mut servers: Vec<_> = ids.into_iter().filter_map(with_server).collect();
        servers.sort_by(|a, b| order::for_scale_down(fleet, &self.inventory, a.1, b.1));
        servers.iter().take(count).map(|(id, _)| *id).collect()
    }

    fn start_server(&mut self, set_id: usize, now: Duration) {
        self.servers_made += 1;
        let (id, set) = (self.servers_made, &self.sets[&set_id]);
        let (fleet, template) = (&self.fleets[set.fleet], &set.template);
        let node = self.inventory.place(fleet.scheduling);
        let mut labels = template.metadata.labels.clone();
        labels.insert(FLEET_LABEL.into(), fleet.name.clone());
        labels.insert(SET_LABEL.into(), set.name.clone());
        let mut annotations = template.metadata.annotations.clone();
        annotations.insert(VERSION_ANNOTATION.into(), AGONES_VERSION.into());
        let (mut ports, mut udp_ports) = (Vec::new(), Vec::new());
        for port in &template.ports {
            let number = port.fixed.unwrap_or_else(|| self.inventory.take_port(node));
            if port.is_split {
                ports.push((format!("{}-tcp", port.name), number));
                udp_ports.push((port.fixed.is_some(), format!("{}-udp", port.name), number));
            } else {
                ports.push((port.name.clone(), number));
            }
        }
        // Agones appends the UDP halves, those of dynamic ports first.
        udp_ports.sort_by_key(|(is_fixed, ..)| *is_fixed);
        ports.extend(
            udp_ports
                .into_iter()
                .map(|(_, name, number)| (name, number)),
        );
        // Ranges reserved for documentation: nobody's machine answers there.
        let address = format!("192.0.2.{}", node % 254 + 1);
        let pod_address = format!("198.51.100.{}", id % 254 + 1);
        let server = GameServer {
            namespace: fleet.namespace.clone(),
            // The id is padded, so that names sort as ids do.
            name: format!("{}-{id:06x}", set.name),
            state: State::Starting,
            labels,
            annotations,
            node_name: format!("{}-node-{:03}", self.settings.name, node + 1),
            addresses: vec![
                ("ExternalIP".into(), address.clone()),
                ("PodIP".into(), pod_address),
            ],
            address,
            ports,
            counters: template.counters.clone(),
            lists: template.lists.clone(),
            player_slots: None,
            simulated: Simulated {
                created: now,
                orphaned_at: None,
                edited: false,
                set: set_id,
                node,
            },
        };
        self.inventory.insert(id, server);
        let ready_at = now.saturating_add(self.settings.startup_delay);
        self.timers.insert((ready_at, id, Timer::Started));
    }
}
