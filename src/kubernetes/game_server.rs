//! Agones's GameServer object, of which only the fields that we use are read.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use allocgate_api::MATCH_LABEL;
use allocgate_model::State;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

use crate::managers::{Manager, state_changed_after_match_began};

#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Sent")]
pub struct GameServer {
    pub metadata: ObjectMeta,
    pub spec: Option<Tallies>,
    pub status: Option<Status>,
    /// Its state has changed since a gateway began a match on it, so that match is over.
    pub has_outlived_match: bool,
}

#[derive(Deserialize)]
struct Sent {
    metadata: Metadata,
    spec: Option<Tallies>,
    status: Option<Status>,
}

/// `managedFields` is often the larger part of an object, so `ObjectMeta` would be slow to parse.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    generate_name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    deletion_timestamp: Option<Time>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    managed_fields: Option<Vec<Manager>>,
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

impl From<Sent> for GameServer {
    fn from(
        Sent {
            metadata,
            spec,
            status,
        }: Sent,
    ) -> Self {
        let label = (metadata.labels.as_ref()).and_then(|labels| labels.get(MATCH_LABEL));
        let managers = metadata.managed_fields.unwrap_or_default();
        let has_outlived_match =
            label.is_some_and(|label| state_changed_after_match_began(label, &managers));
        let metadata = ObjectMeta {
            name: metadata.name,
            generate_name: metadata.generate_name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            deletion_timestamp: metadata.deletion_timestamp,
            labels: metadata.labels,
            annotations: metadata.annotations,
            ..ObjectMeta::default()
        };
        Self {
            metadata,
            spec,
            status,
            has_outlived_match,
        }
    }
}

impl GameServer {
    /// [`State::Starting`] stands for every state in which it cannot be allocated.
    pub fn state(&self) -> State {
        match self.status.as_ref().and_then(|it| it.state.as_deref()) {
            _ if self.metadata.deletion_timestamp.is_some() => State::Starting,
            Some("Ready") => State::Ready,
            Some("Allocated") => State::Allocated,
            _ => State::Starting,
        }
    }

    pub fn is_reserved(&self) -> bool {
        self.status.as_ref().and_then(|it| it.state.as_deref()) == Some("Reserved")
    }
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
