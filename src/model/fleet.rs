//! The parts of an Agones `Fleet` that the simulator acts on.

use std::collections::BTreeMap;

use allocgate_api::{
    DEFAULT_NAMESPACE,
    pb::{Priority, allocation_request::SchedulingStrategy},
};

use super::Autoscaler;

/// The most servers in one cluster.
pub const MAX_SERVERS: usize = 100_000;
/// Every server holds its own copy of its template's metadata, counters and lists.
pub const MAX_SERVER_BYTES: usize = 256 << 20;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    pub namespace: String,
    pub name: String,
    /// The fleet's own metadata, which is sent to a webhook.
    pub metadata: Metadata,
    /// Allocated servers count towards it, so an allocation starts no replacement.
    pub replicas: usize,
    pub scheduling: SchedulingStrategy,
    pub priorities: Vec<Priority>,
    pub overflow: Metadata,
    pub template: Template,
    /// With an autoscaler, `replicas` is only the fleet's first size.
    pub autoscaler: Option<Autoscaler>,
}

/// What a new server looks like. Any change to it starts a new server set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    pub metadata: Metadata,
    pub ports: Vec<Port>,
    pub counters: BTreeMap<String, Counter>,
    pub lists: BTreeMap<String, List>,
    /// The template as it was written, with the parts that are not modelled. It is only compared.
    pub source: serde_json::Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub labels: Labels,
    pub annotations: Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// The port's number, or `None` for any free port of the node.
    pub fixed: Option<u16>,
    /// `TCPUDP`: it becomes `NAME-tcp` and `NAME-udp`, with one number.
    pub is_split: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Counter {
    pub count: i64,
    pub capacity: i64,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct List {
    pub values: Vec<String>,
    pub capacity: i64,
}

impl Counter {
    pub fn available(&self) -> i64 {
        self.capacity - self.count
    }
}

impl List {
    pub const MAX_CAPACITY: i64 = 1000;

    pub fn available(&self) -> i64 {
        self.capacity - self.values.len() as i64
    }
}

impl Fleet {
    /// A Packed fleet in the default namespace, whose servers have one port.
    pub fn new(name: &str, replicas: usize) -> Self {
        Self {
            namespace: DEFAULT_NAMESPACE.into(),
            name: name.into(),
            metadata: Metadata::default(),
            replicas,
            autoscaler: None,
            scheduling: SchedulingStrategy::Packed,
            priorities: Vec::new(),
            overflow: Metadata::default(),
            template: Template {
                ports: vec![Port {
                    name: "default".into(),
                    fixed: None,
                    is_split: false,
                }],
                ..Template::default()
            },
        }
    }

    /// Whether the two are versions of one fleet.
    pub fn is(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.name == other.name
    }

    /// Roughly the memory that each server needs for its copy of the template.
    pub fn bytes_per_server(&self) -> usize {
        const ENTRY_BYTES: usize = 64;
        let template = &self.template;
        let maps = [&template.metadata, &self.overflow].into_iter();
        let maps = maps.flat_map(|metadata| [&metadata.labels, &metadata.annotations]);
        let texts = maps.flatten().flat_map(|(key, value)| [key, value]);
        let texts = texts
            .chain(template.ports.iter().map(|port| &port.name))
            .chain(template.counters.keys())
            .chain(template.lists.keys())
            .chain(template.lists.values().flat_map(|list| &list.values));
        texts.map(|text| text.len() + ENTRY_BYTES).sum()
    }

    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = namespace.into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        let labels = &mut self.template.metadata.labels;
        labels.insert(key.into(), value.into());
        self
    }

    pub fn counter(mut self, name: &str, count: i64, capacity: i64) -> Self {
        let counter = Counter { count, capacity };
        self.template.counters.insert(name.into(), counter);
        self
    }

    pub fn list(mut self, name: &str, capacity: i64) -> Self {
        let values = Vec::new();
        let lists = &mut self.template.lists;
        lists.insert(name.into(), List { values, capacity });
        self
    }
}
