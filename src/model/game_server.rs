//! One game server: what an allocation does to it, and how it is shown.
//!
//! A Fleet can give a server more than its counters and lists have room for. As in Agones, an action
//! cuts such a count or list only where it sets the capacity, changes the count or adds a value.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use allocgate_api::{
    ATTEMPT_LABEL, ORPHANED, clip,
    pb::{self, allocation_response as answer},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Counter, Labels, List, Metadata, validate::metadata_patch};

pub const LAST_ALLOCATED_ANNOTATION: &str = "agones.dev/last-allocated";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub enum State {
    /// In a real cluster, this stands for every state in which a server cannot be allocated.
    #[default]
    Starting,
    Ready,
    Allocated,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GameServer {
    pub namespace: String,
    pub name: String,
    pub state: State,
    pub labels: Labels,
    pub annotations: Labels,
    pub node_name: String,
    pub address: String,
    /// Each address's type, such as `PodIP`, and the address.
    pub addresses: Vec<(String, String)>,
    pub ports: Vec<(String, u16)>,
    pub counters: BTreeMap<String, Counter>,
    pub lists: BTreeMap<String, List>,
    /// Its room for players under Agones's older `PlayerTracking` gate, if that is on.
    pub player_slots: Option<i64>,
    pub simulated: Simulated,
}

/// What only a simulated cluster keeps of a server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Simulated {
    pub created: Duration,
    /// Since when it has carried the orphaned label.
    pub(super) orphaned_at: Option<Duration>,
    /// Changed by its game, so that even when Ready it may differ from its template.
    pub(super) edited: bool,
    pub(super) set: usize,
    pub(super) node: usize,
}

/// An action that had no effect. Agones records it as a warning event.
#[derive(Clone, Debug, PartialEq)]
pub struct IgnoredAction {
    /// The event's reason, as Agones spells it.
    pub reason: &'static str,
    pub message: String,
}

impl IgnoredAction {
    fn new(reason: &'static str, name: &str, why: &str) -> Self {
        let message = format!("{:?}: {why}", clip(name, 100));
        Self { reason, message }
    }
}

impl GameServer {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn is_orphaned(&self) -> bool {
        self.label(ATTEMPT_LABEL) == Some(ORPHANED)
    }

    pub fn set_players(&mut self, key: &str, players: u32) {
        if let Some(list) = self.lists.get_mut(key) {
            list.values = (1..=players).map(|each| format!("player-{each}")).collect();
        }
        if let Some(counter) = self.counters.get_mut(key) {
            counter.count = players.into();
        }
    }

    pub(super) fn carries(&self, metadata: &Metadata) -> bool {
        let within = |wanted: &Labels, held: &Labels| {
            wanted
                .iter()
                .all(|(key, value)| held.get(key) == Some(value))
        };
        within(&metadata.labels, &self.labels) && within(&metadata.annotations, &self.annotations)
    }

    pub fn patch(&mut self, labels: &Labels, annotations: &Labels) {
        self.labels.extend(labels.clone());
        self.annotations.extend(annotations.clone());
    }

    /// All that an allocation does to its server.
    pub fn allocate(
        &mut self,
        request: &pb::AllocationRequest,
        at: Timestamp,
    ) -> Vec<IgnoredAction> {
        self.state = State::Allocated;
        if let Some(patch) = metadata_patch(request) {
            self.patch(&patch.labels, &patch.annotations);
        }
        (self.annotations).insert(LAST_ALLOCATED_ANNOTATION.into(), at.to_string());
        let mut ignored = self.act_on_counters(request);
        ignored.extend(self.act_on_lists(request));
        ignored
    }

    /// As in Agones, the allocation stands whatever an action does. Nothing comes of one on a
    /// counter that the server lacks, or of an unknown action.
    fn act_on_counters(&mut self, request: &pb::AllocationRequest) -> Vec<IgnoredAction> {
        let mut ignored = Vec::new();
        for (name, action) in &request.counters {
            let mut ignore =
                |why| ignored.push(IgnoredAction::new("CounterActionError", name, why));
            let Some(counter) = self.counters.get_mut(name) else {
                if action.capacity.is_some() || action.action.is_some() {
                    ignore("the GameServer has no such counter");
                }
                continue;
            };
            if let Some(capacity) = action.capacity {
                (counter.capacity, counter.count) = (capacity, counter.count.min(capacity));
            }
            let amount = action.amount.unwrap_or(0);
            let count = match action.action.as_deref() {
                Some("Decrement") => counter.count - amount,
                // Agones's sum wraps around too, which leaves the counter at zero.
                Some("Increment") => counter.count.wrapping_add(amount),
                Some(_) => {
                    ignore("the action must be Increment or Decrement");
                    continue;
                }
                None => continue,
            };
            counter.count = count.min(counter.capacity).max(0);
        }
        ignored
    }

    /// Nothing comes of an action on a list that the server lacks, or of a capacity above 1000.
    fn act_on_lists(&mut self, request: &pb::AllocationRequest) -> Vec<IgnoredAction> {
        let mut ignored = Vec::new();
        for (name, action) in &request.lists {
            let mut ignore = |why| ignored.push(IgnoredAction::new("ListActionError", name, why));
            let Some(list) = self.lists.get_mut(name) else {
                if *action != pb::ListAction::default() {
                    ignore("the GameServer has no such list");
                }
                continue;
            };
            let capacity = action.capacity.filter(|it| *it <= List::MAX_CAPACITY);
            if capacity != action.capacity {
                ignore("the capacity may be 1000 at most");
            }
            list.capacity = capacity.unwrap_or(list.capacity);
            if capacity.is_some() {
                list.values.truncate(list.capacity as usize);
            }
            if !action.add_values.is_empty() {
                let mut seen = HashSet::new();
                let values = list.values.iter().chain(&action.add_values);
                let values = values.filter(|value| seen.insert(*value));
                list.values = values.take(list.capacity as usize).cloned().collect();
            }
            let deleted: HashSet<_> = action.delete_values.iter().collect();
            list.values.retain(|value| !deleted.contains(value));
        }
        ignored
    }

    pub fn to_answer(&self) -> pb::AllocationResponse {
        let port = |(name, port): &(String, u16)| answer::GameServerStatusPort {
            name: name.clone(),
            port: i32::from(*port),
        };
        let address = |(kind, address): &(String, String)| answer::GameServerStatusAddress {
            r#type: kind.into(),
            address: address.into(),
        };
        let counter = |(name, counter): (&String, &Counter)| {
            let (count, capacity) = (Some(counter.count), Some(counter.capacity));
            (name.clone(), answer::CounterStatus { count, capacity })
        };
        let list = |(name, list): (&String, &List)| {
            let (values, capacity) = (list.values.clone(), Some(list.capacity));
            (name.clone(), answer::ListStatus { values, capacity })
        };
        pb::AllocationResponse {
            game_server_name: self.name.clone(),
            ports: self.ports.iter().map(port).collect(),
            address: self.address.clone(),
            addresses: self.addresses.iter().map(address).collect(),
            node_name: self.node_name.clone(),
            source: "local".into(),
            metadata: Some(answer::GameServerMetadata {
                labels: self.labels.clone(),
                annotations: self.annotations.clone(),
            }),
            counters: self.counters.iter().map(counter).collect(),
            lists: self.lists.iter().map(list).collect(),
        }
    }

    /// The Kubernetes object, without the pod's template.
    pub(super) fn to_object(&self, epoch: Timestamp) -> Value {
        let ports = |number_key: &str| -> Vec<Value> {
            let ports = self.ports.iter();
            ports
                .map(|(name, port)| json!({"name": name, number_key: port}))
                .collect()
        };
        let addresses = self.addresses.iter();
        let addresses = addresses.map(|(kind, address)| json!({"type": kind, "address": address}));
        json!({
            "apiVersion": "agones.dev/v1",
            "kind": "GameServer",
            "metadata": {
                "name": self.name,
                "namespace": self.namespace,
                "creationTimestamp": format!("{:.0}", epoch + self.simulated.created),
                "labels": self.labels,
                "annotations": self.annotations,
            },
            "spec": {"ports": ports("hostPort")},
            "status": {
                "state": self.state,
                "address": self.address,
                "addresses": Vec::from_iter(addresses),
                "ports": ports("port"),
                "nodeName": self.node_name,
                "counters": self.counters,
                "lists": self.lists,
            },
        })
    }
}
