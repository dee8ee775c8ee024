//! The agent's [`ApiServer`]: one watch for each namespace, and merge patches for its writes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use allocgate_agent::{ApiServer, Event, Stale, Stored, View, WriteError};
use allocgate_api::MATCH_LABEL;
use allocgate_model::{self as model, State};
use futures_util::{
    FutureExt,
    future::{BoxFuture, select_ok},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams, VersionMatch},
};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    connection_failure,
    game_server::{GameServer, event_about},
    reap::Reaper,
    reuse::LeftOvers,
    watch::{Change, Checks, Watch, empty_list},
};

/// The agent's name in events and in `managedFields`.
const COMPONENT: &str = "allocgate-agent";
const CHECKS: Checks = Checks {
    every: Duration::from_secs(1),
    time_limit: Duration::from_secs(3),
    slowest_retry: Duration::from_secs(2),
    reads_storage: true,
};
/// How long the API server's cache gets to answer a list, before etcd is asked too.
const CACHE_TIME: Duration = Duration::from_millis(150);

pub struct GameServers {
    client: Client,
    namespaces: HashMap<String, Namespace>,
}

struct Namespace {
    watch: Watch,
    left_overs: Arc<LeftOvers>,
    _removals: AbortOnDropHandle<()>,
}

impl GameServers {
    /// Keeps the view up to date until it is dropped, and the reaper too. The client must not retry.
    pub fn watch(client: Client, view: &Arc<View>, reaper: Option<&Reaper>) -> Self {
        let watch = |namespace: &str| {
            let left_overs = Arc::<LeftOvers>::default();
            let mut tell_view = feed(view.clone(), namespace.into(), left_overs.clone());
            let mut tell_reaper = reaper.map(|reaper| reaper.feed(namespace));
            let tell = move |change| {
                tell_view(&change);
                if let Some(tell_reaper) = &mut tell_reaper {
                    tell_reaper(change);
                }
            };
            let api = Api::namespaced(client.clone(), namespace);
            let removals = tokio::spawn(left_overs.clone().remove(api.clone()));
            let followed = Namespace {
                watch: Watch::start(api, None, CHECKS, tell),
                left_overs,
                _removals: AbortOnDropHandle::new(removals),
            };
            (namespace.into(), followed)
        };
        Self {
            namespaces: view.namespaces().map(watch).collect(),
            client,
        }
    }

    fn api(&self, namespace: &str) -> Api<GameServer> {
        Api::namespaced(self.client.clone(), namespace)
    }

    fn stored(&self, namespace: &str, object: &GameServer) -> Stored {
        stored(object, &self.namespaces[namespace].left_overs)
    }
}

fn feed(
    view: Arc<View>,
    namespace: String,
    left_overs: Arc<LeftOvers>,
) -> impl FnMut(&Change<GameServer>) {
    let mut logged = None;
    move |change| {
        left_overs.follow(change);
        match change {
            Change::ListBegan => view.begin_list(&namespace),
            Change::Listed(object) => view.listed(stored(object, &left_overs)),
            Change::ListEnded(version) => view.end_list(&namespace, *version),
            Change::Applied(object) => view.watched(stored(object, &left_overs)),
            Change::Deleted(object) => {
                let mut gone = stored(object, &left_overs);
                gone.server.state = State::Starting;
                view.watched(gone);
            }
            Change::Current => {
                view.set_current(&namespace);
                logged = None;
                tracing::info!(namespace, "the view is current");
            }
            Change::Stale(cause) | Change::Forbidden(cause) => {
                let (why, is_forbidden) = (cause.clone(), matches!(change, Change::Forbidden(_)));
                view.set_stale(&namespace, Stale { why, is_forbidden });
                if logged.replace(cause.clone()).as_ref() != Some(cause) {
                    tracing::warn!(namespace, cause, "the view is stale, so calls are refused");
                }
            }
        }
    }
}

impl ApiServer for GameServers {
    fn write<'a>(
        &'a self,
        before: &'a Stored,
        after: &'a model::GameServer,
    ) -> BoxFuture<'a, Result<Stored, WriteError>> {
        let old = &before.server;
        let mut status = json!({"state": after.state});
        // An empty map would be written as one, where the server has none.
        for (field, changes) in [
            ("counters", json!(changed(&old.counters, &after.counters))),
            ("lists", json!(changed(&old.lists, &after.lists))),
        ] {
            if changes != json!({}) {
                status[field] = changes;
            }
        }
        let patch = Patch::Merge(json!({
            "metadata": {
                "resourceVersion": before.version.to_string(),
                "labels": changed(&old.labels, &after.labels),
                "annotations": changed(&old.annotations, &after.annotations),
            },
            "status": status,
        }));
        Box::pin(async move {
            let written = self
                .api(&after.namespace)
                .patch(&after.name, &patch_params(), &patch)
                .await;
            written
                .map(|object| self.stored(&after.namespace, &object))
                .map_err(write_error)
        })
    }

    fn get<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Stored>, String>> {
        Box::pin(async move {
            let found = self.api(namespace).get_opt(name).await.map_err(describe)?;
            Ok(found.map(|object| self.stored(namespace, &object)))
        })
    }

    fn in_matches<'a>(
        &'a self,
        namespace: &'a str,
        matches: &'a [&'a str],
    ) -> BoxFuture<'a, Result<Vec<Stored>, String>> {
        // The values have been checked as labels, so none can have a comma or a bracket.
        let params =
            ListParams::default().labels(&format!("{MATCH_LABEL} in ({})", matches.join(",")));
        // Before etcd 3.4.31 and 3.5.13, a plain list reads every GameServer from etcd, which takes
        // seconds for thousands. A list from the cache is as sure if it is not older than etcd's
        // latest version. But with such an etcd, the cache gets that far only when a server changes.
        Box::pin(async move {
            let api = self.api(namespace);
            let from_cache = async {
                let latest = api.list_metadata(&empty_list()).await?.metadata;
                let fresh = params
                    .clone()
                    .at(&latest.resource_version.unwrap_or_default());
                api.list(&fresh.matching(VersionMatch::NotOlderThan)).await
            };
            let plain = sleep(CACHE_TIME).then(|()| api.list(&params));
            let lists = [from_cache.boxed(), plain.boxed()];
            let (found, _) = select_ok(lists).await.map_err(describe)?;
            Ok(found.iter().map(|it| self.stored(namespace, it)).collect())
        })
    }

    fn catch_up<'a>(&'a self, namespace: &'a str) -> BoxFuture<'a, Result<(), String>> {
        self.namespaces[namespace].watch.catch_up().boxed()
    }

    fn record(&self, event: Event) -> BoxFuture<'_, Result<(), String>> {
        let mut object = event_about(&event.namespace, &event.name, &event.uid, COMPONENT);
        (object.reason, object.message) = (Some(event.reason.into()), Some(event.message));
        object.count = event.count.try_into().ok();
        if event.is_warning {
            object.type_ = Some("Warning".into());
        }
        let api = Api::namespaced(self.client.clone(), &event.namespace);
        Box::pin(async move {
            let created = api.create(&PostParams::default(), &object).await;
            created.map(drop).map_err(describe)
        })
    }
}

/// The entries that differ, as a merge patch has them: `None` removes one.
fn changed<'m, V: PartialEq>(
    before: &'m BTreeMap<String, V>,
    after: &'m BTreeMap<String, V>,
) -> BTreeMap<&'m String, Option<&'m V>> {
    let keys = before.keys().chain(after.keys());
    let differing = keys.filter(|key| before.get(*key) != after.get(*key));
    differing.map(|key| (key, after.get(key))).collect()
}

pub(crate) fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(COMPONENT.into()),
        ..PatchParams::default()
    }
}

pub(crate) fn write_error(error: kube::Error) -> WriteError {
    let kind = match &error {
        kube::Error::Api(status) => match status.code {
            404 | 409 => return WriteError::Conflict,
            400 | 413 | 422 => WriteError::Invalid,
            401 | 403 => WriteError::Forbidden,
            429 => WriteError::Throttled,
            _ => WriteError::Unanswered,
        },
        _ => WriteError::Unanswered,
    };
    kind(describe(error))
}

fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => allocgate_api::clip(status.message.trim(), 500),
        error => connection_failure(&error),
    }
}

fn stored(object: &GameServer, left_overs: &LeftOvers) -> Stored {
    let status = object.status.clone().unwrap_or_default();
    let mut server = model::GameServer {
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
        state: object.state(),
        labels: object.labels().clone(),
        annotations: object.annotations().clone(),
        node_name: status.node_name.unwrap_or_default(),
        address: status.address.unwrap_or_default(),
        player_slots: (status.players)
            .map(|it| it.capacity.unwrap_or(0).saturating_sub(it.count())),
        ..Default::default()
    };
    // A Ready server shows its old labels, so that the write which allocates it removes them.
    if server.state == State::Allocated {
        for mark in left_overs.on(object) {
            match mark.is_label() {
                true => server.labels.remove(mark.key),
                false => server.annotations.remove(mark.key),
            };
        }
    }
    let addresses = status.addresses.into_iter().flatten();
    server.addresses = addresses.map(|it| (it.r#type, it.address)).collect();
    let ports = status.ports.into_iter().flatten();
    server.ports = ports
        .map(|it| (it.name, it.port.try_into().unwrap_or(0)))
        .collect();
    for (name, counter) in status.tallies.counters.into_iter().flatten() {
        let (count, capacity) = (counter.count(), counter.capacity.unwrap_or(0));
        server
            .counters
            .insert(name, model::Counter { count, capacity });
    }
    for (name, list) in status.tallies.lists.into_iter().flatten() {
        let (values, capacity) = (list.values.unwrap_or_default(), list.capacity.unwrap_or(0));
        server.lists.insert(name, model::List { values, capacity });
    }
    let version = object.metadata.resource_version.as_deref();
    Stored {
        server,
        uid: object.uid().unwrap_or_default(),
        version: version.and_then(|text| text.parse().ok()).unwrap_or(0),
    }
}
