//! Agones's GameServer object, of which only the fields that we use are read.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Deserializer};

#[derive(Debug, Clone, Deserialize)]
pub struct GameServer {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    pub spec: Option<Tallies>,
    pub status: Option<Status>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub state: Option<String>,
    pub address: Option<String>,
    pub addresses: Option<Vec<Address>>,
    pub ports: Option<Vec<Port>>,
    pub node_name: Option<String>,
    /// Only with Agones's older `PlayerTracking` gate.
    pub players: Option<Counter>,
    #[serde(flatten)]
    pub tallies: Tallies,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Address {
    pub r#type: String,
    pub address: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Port {
    pub name: String,
    pub port: i64,
}

/// The counters and lists of a GameServer's spec, or of its status.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Tallies {
    pub counters: Option<HashMap<String, Counter>>,
    pub lists: Option<HashMap<String, List>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Counter {
    pub count: Option<i64>,
    pub capacity: Option<i64>,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct List {
    pub values: Option<Vec<String>>,
    pub capacity: Option<i64>,
}

/// `managedFields` is often the larger part of an object, and parsing it the larger part of the work.
fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Used {
        name: Option<String>,
        generate_name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let used = Used::deserialize(from)?;
    Ok(ObjectMeta {
        name: used.name,
        generate_name: used.generate_name,
        namespace: used.namespace,
        uid: used.uid,
        resource_version: used.resource_version,
        generation: used.generation,
        deletion_timestamp: used.deletion_timestamp,
        labels: used.labels,
        annotations: used.annotations,
        ..ObjectMeta::default()
    })
}

impl Resource for GameServer {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "GameServer".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "agones.dev".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "gameservers".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// A Normal event from `component` about a server. It has no reason or message yet.
pub fn event_about(namespace: &str, name: &str, uid: &str, component: &str) -> Event {
    let now = Time(k8s_openapi::jiff::Timestamp::now());
    Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{name}-")),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(GameServer::api_version(&()).into()),
            kind: Some(GameServer::kind(&()).into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        },
        type_: Some("Normal".into()),
        source: Some(EventSource {
            component: Some(component.into()),
            host: None,
        }),
        count: Some(1),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now),
        ..Event::default()
    }
}
