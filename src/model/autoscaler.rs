//! An Agones `FleetAutoscaler`, and the figures of a fleet that it goes by.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::{GameServer, RoomBuffer, State, Template};

#[derive(Clone, Debug, PartialEq)]
pub struct Autoscaler {
    pub interval: Duration,
    /// The first policy that does not fail decides. A policy by itself is a chain of one.
    pub chain: Vec<ScalingPolicy>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ScalingPolicy {
    Buffer(Buffer),
    /// `Counter` or `List`.
    Room(RoomBuffer),
    Webhook(Webhook),
}

/// A buffer's size and limits. They count servers or, in a [`RoomBuffer`], places on servers.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    pub size: BufferSize,
    pub min: usize,
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferSize {
    Fixed(usize),
    /// A percentage of the whole fleet, under 100.
    Percent(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    /// The URL without its user and password, so that it may be logged.
    pub url: http::Uri,
    pub authorization: Option<String>,
    pub ca_pem: Option<Vec<u8>>,
}

impl Buffer {
    pub fn replicas(&self, allocated: usize) -> usize {
        let wanted = match self.size {
            BufferSize::Fixed(spare) => allocated + spare,
            BufferSize::Percent(spare) => (allocated * 100).div_ceil(100 - spare),
        };
        wanted.max(self.min).min(self.max)
    }
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetStatus {
    pub replicas: usize,
    pub ready_replicas: usize,
    pub reserved_replicas: usize,
    pub allocated_replicas: usize,
    pub allocations: u64,
    pub counters: BTreeMap<String, Total>,
    pub lists: BTreeMap<String, Total>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    pub(super) count: i64,
    pub(super) capacity: i64,
    pub(super) allocated_count: i64,
    allocated_capacity: i64,
}

impl FleetStatus {
    /// A fleet reports its template's counters and lists even while it has no servers.
    pub(super) fn empty(template: &Template) -> Self {
        let zero = |name: &String| (name.clone(), Total::default());
        Self {
            counters: template.counters.keys().map(zero).collect(),
            lists: template.lists.keys().map(zero).collect(),
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, server: &GameServer) {
        let allocated = server.state == State::Allocated;
        self.replicas += 1;
        self.ready_replicas += usize::from(server.state == State::Ready);
        self.allocated_replicas += usize::from(allocated);
        for (name, counter) in &server.counters {
            let total = self.counters.entry(name.clone()).or_default();
            total.add(counter.count, counter.capacity, allocated);
        }
        for (name, list) in &server.lists {
            let total = self.lists.entry(name.clone()).or_default();
            total.add(list.values.len() as i64, list.capacity, allocated);
        }
    }
}

impl Total {
    fn add(&mut self, count: i64, capacity: i64, allocated: bool) {
        self.count = self.count.saturating_add(count);
        self.capacity = self.capacity.saturating_add(capacity);
        if allocated {
            self.allocated_count = self.allocated_count.saturating_add(count);
            self.allocated_capacity = self.allocated_capacity.saturating_add(capacity);
        }
    }
}
