//! Plays the scheduler, the kubelet and the game. No container runs: a pod is Running
//! at once, and its game calls `Ready()`. Annotations give a game other habits.

use std::{collections::HashSet, sync::Arc, thread};

use futures_util::StreamExt;
use http::Method;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{WatchStreamExt, watcher},
};

use super::{Api, api::collection};
use crate::{api_server::Kubernetes, support::*};

/// A GameServer annotation: how long its game takes to be Ready. The default is no time.
pub const START_SECONDS: &str = "test.allocgate.dev/start-seconds";

/// A GameServer annotation: its game shuts down this long after it is Allocated. The default is never.
pub const MATCH_SECONDS: &str = "test.allocgate.dev/match-seconds";

/// A GameServer annotation: once its game is Ready, it calls `Reserve()` with no time limit.
pub const RESERVES: &str = "test.allocgate.dev/reserves";

/// A pod's label: the node, from [`add_node`], to put it on.
pub const ON_NODE: &str = "test.allocgate.dev/node";

const NODE: &str = "node-1";

pub async fn add_node(api: &Api, name: &str) {
    let status = json!({"addresses": [{"type": "ExternalIP", "address": "192.0.2.1"}]});
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status});
    api.create(None, node).await;
}

pub async fn start(kubernetes: &Arc<Kubernetes>) {
    add_node(&Api::new(kubernetes), NODE).await;
    let kubernetes = kubernetes.clone();
    // It has a thread of its own, because each test's runtime ends with that test.
    thread::spawn(move || play(&kubernetes));
}

#[tokio::main(flavor = "current_thread")]
async fn play(kubernetes: &Kubernetes) {
    let api = Api::new(kubernetes);
    let pods = watch(&api, GroupVersionKind::gvk("", "v1", "Pod"), |path, pod| {
        tokio::spawn(run_pod(api.clone(), path, pod));
    });
    let mut seen = HashSet::new();
    let kind = GroupVersionKind::gvk("agones.dev", "v1", "GameServer");
    let games = watch(&api, kind, |path, server| {
        if let Some(step) = next_step(&server)
            && seen.insert((server.metadata.uid, step.from))
        {
            tokio::spawn(take_step(api.clone(), path, step));
        }
    });
    tokio::join!(pods, games);
}

/// Shows `changed` each new or changed object, with its path.
async fn watch(api: &Api, kind: GroupVersionKind, mut changed: impl FnMut(String, DynamicObject)) {
    let resource = ApiResource::from_gvk(&kind);
    let all = kube::Api::<DynamicObject>::all_with(api.0.clone(), &resource);
    let events = watcher(all, watcher::Config::default()).default_backoff();
    let mut objects = events.applied_objects().boxed();
    while let Some(object) = objects.next().await {
        let Ok(object) = object else { continue };
        let (namespace, name) = (&object.metadata.namespace, &object.metadata.name);
        let path = collection(&kind.api_version(), namespace.as_deref(), &resource.plural);
        changed(format!("{path}/{}", name.as_ref().unwrap()), object);
    }
}

/// Failed writes are ignored here and below: Agones may delete a server at any moment.
async fn run_pod(api: Api, path: String, pod: DynamicObject) {
    let (method, ending, body) = if pod.metadata.deletion_timestamp.is_some() {
        (Method::DELETE, "?gracePeriodSeconds=0", Value::Null)
    } else if pod.data["spec"]["nodeName"].is_null() {
        let node = pod.labels().get(ON_NODE).map_or(NODE, String::as_str);
        let binding = json!({"metadata": {"name": pod.metadata.name}, "target": {"name": node}});
        (Method::POST, "/binding", binding)
    } else if pod.data["status"]["phase"] == "Pending" {
        let status = json!({"phase": "Running", "podIPs": [{"ip": "192.0.2.200"}]});
        (Method::PATCH, "/status", json!({"status": status}))
    } else {
        return;
    };
    api.send(method, &(path + ending), &body).await.ok();
}

/// A change of state that a game makes through its SDK server.
struct Step {
    from: &'static str,
    to: &'static str,
    after: Duration,
}

fn next_step(server: &DynamicObject) -> Option<Step> {
    let annotation = |name: &str| server.metadata.annotations.as_ref()?.get(name);
    let seconds = |name| annotation(name).map(|text| text.parse().unwrap());
    let (from, to, seconds) = match server.data["status"]["state"].as_str()? {
        "Scheduled" => (
            "Scheduled",
            "RequestReady",
            seconds(START_SECONDS).unwrap_or(0.0),
        ),
        "Ready" => ("Ready", "Reserved", annotation(RESERVES).map(|_| 0.0)?),
        "Allocated" => ("Allocated", "Shutdown", seconds(MATCH_SECONDS)?),
        _ => return None,
    };
    let after = Duration::from_secs_f64(seconds);
    Some(Step { from, to, after })
}

async fn take_step(api: Api, path: String, step: Step) {
    tokio::time::sleep(step.after).await;
    // The version in the patch keeps it from reviving a server that has been shut down meanwhile.
    while let Some(server) = api.get(&path).await
        && server["status"]["state"] == step.from
    {
        let patch = json!({
            "metadata": {"resourceVersion": server["metadata"]["resourceVersion"]},
            "status": {"state": step.to},
        });
        api.send(Method::PATCH, &path, &patch).await.ok();
    }
}
