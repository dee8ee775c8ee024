//! Deletes the GameServers that the [`Rule`] condemns, in one cluster.
//!
//! A deletion names the uid and resourceVersion that were judged, so the API server refuses it if
//! anything has changed. That also lets two copies run at once: only one of them succeeds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use allocgate_api::UNJOINED_ANNOTATION;
use futures_util::future::join_all;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use parking_lot::Mutex;
use prometheus::Registry;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    report::{Metrics, SPARINGS},
    rule::{Objection, Reason, Rule, Verdict},
    sources::Sources,
    survey::Survey,
    watched::Watched,
};
use crate::{
    Mirror, Seen, Status,
    game_server::{GameServer, event_about},
    watch::{Change, Checks, Watch},
};

const ROUND: Duration = Duration::from_millis(250);
const NOTES_PER_ROUND: usize = 5;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Settings {
    pub namespaces: BTreeSet<String>,
    pub players: Sources,
    pub rule: Rule,
    pub deletions_per_second: NonZeroU32,
    pub dry_run: bool,
}

pub struct Reaper {
    settings: Settings,
    client: Client,
    /// By namespace.
    mirrors: BTreeMap<String, Mirror<Watched>>,
    survey: Arc<Mutex<Survey>>,
    pace: DefaultDirectRateLimiter,
    metrics: Metrics,
}

/// A server's namespace and name.
type Key = (Option<String>, String);

impl Reaper {
    /// It sees nothing until [`Self::watch`] is called, or the agent's watches feed it.
    pub fn new(settings: Settings, client: Client, registry: &Registry) -> Self {
        let mirror = |namespace: &String| (namespace.clone(), Mirror::default());
        let quota = Quota::per_second(settings.deletions_per_second);
        Self {
            mirrors: settings.namespaces.iter().map(mirror).collect(),
            pace: RateLimiter::direct(quota.allow_burst(NonZeroU32::MIN)),
            metrics: Metrics::new(registry),
            survey: Arc::default(),
            settings,
            client,
        }
    }

    /// Starts watches of its own, which end when the result is dropped.
    pub fn watch(&self) -> impl Sized + use<> {
        let watch = |namespace: &String| {
            Watch::start(
                self.api(namespace),
                None,
                Checks::RELAXED,
                self.feed(namespace),
            )
        };
        Vec::from_iter(self.mirrors.keys().map(watch))
    }

    /// It needs the Ready servers too, to see what each allocation changes.
    pub(crate) fn feed(&self, namespace: &str) -> impl FnMut(Change<GameServer>) + use<> {
        let (here, sources) = (namespace.to_owned(), self.settings.players.clone());
        let survey = self.survey.clone();
        self.mirrors[namespace].feed(move |server, before: Option<&Watched>| {
            let kept = Watched::new(&server, before, &sources);
            survey.lock().note(&here, &server, &kept, &sources);
            kept
        })
    }

    fn api(&self, namespace: &str) -> Api<GameServer> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn is_ready(&self) -> bool {
        let mut mirrors = self.mirrors.iter();
        mirrors.all(|(_, mirror)| mirror.seen().status == Status::Current)
    }

    /// Runs until it is dropped. Trouble in one namespace holds up no other.
    pub async fn run(&self) {
        let mirrors = self.mirrors.iter();
        let namespaces =
            join_all(mirrors.map(|(namespace, mirror)| self.reap_namespace(namespace, mirror)));
        tokio::join!(namespaces, self.report_missing_sources());
    }

    async fn reap_namespace(&self, namespace: &str, mirror: &Mirror<Watched>) {
        for reason in [Reason::Orphaned, Reason::Unjoined] {
            (self.metrics.deleted).with_label_values(&[namespace, reason.label()]);
        }
        self.metrics.failed.with_label_values(&[namespace]);
        let (mut reported, mut spared) = (Status::Starting, HashSet::new());
        // Maps a uid to the version that was dealt with, so that a lagging watch causes no second
        // deletion.
        let mut settled = HashMap::new();
        loop {
            self.report_watch(namespace, mirror, &mut reported);
            let (doomed, unnoted) = self.review(namespace, mirror, &mut spared);
            let earlier = std::mem::take(&mut settled);
            for key in doomed {
                let judge = || match self.judge(namespace, mirror, &key)? {
                    (server, Verdict::Delete(reason)) => Some((server, reason)),
                    _ => None,
                };
                let Some((mut server, reason)) = judge() else {
                    continue;
                };
                let (name, before) = (key.1.as_str(), earlier.get(&server.uid));
                if self.settings.dry_run {
                    if before.is_none() {
                        let reason = reason.label();
                        tracing::info!(namespace, name, reason, "would delete a GameServer");
                    }
                } else if before != Some(&server.resource_version) {
                    self.pace.until_ready().await;
                    let Some((latest, reason)) = judge() else {
                        continue;
                    };
                    server = latest;
                    if !self.delete(namespace, name, &server, reason).await {
                        sleep(PAUSE_AFTER_FAILURE).await;
                        continue;
                    }
                }
                settled.insert(server.uid, server.resource_version);
            }
            // Only a few notes are written each round, so that they never hold deletions up for
            // long.
            for key in unnoted.iter().take(NOTES_PER_ROUND) {
                if let Some((server, Verdict::NoteUnjoined)) = self.judge(namespace, mirror, key)
                    && !self.note_unjoined(namespace, &key.1, &server).await
                {
                    sleep(PAUSE_AFTER_FAILURE).await;
                    break;
                }
            }
            sleep(ROUND).await;
        }
    }

    /// Returns the servers to delete and those to note as unjoined. Counts those that are spared,
    /// and logs each that is not yet among the uids in `spared`.
    fn review(
        &self,
        namespace: &str,
        mirror: &Mirror<Watched>,
        spared: &mut HashSet<(String, Objection)>,
    ) -> (Vec<Key>, Vec<Key>) {
        let (mut doomed, mut unnoted, mut counts) = (Vec::new(), Vec::new(), HashMap::new());
        let (seen, logged) = (mirror.seen(), std::mem::take(spared));
        for (key, server) in &seen.objects {
            match self.verdict(namespace, &seen, server) {
                Verdict::Delete(_) => doomed.push(key.clone()),
                Verdict::NoteUnjoined if !self.settings.dry_run => unnoted.push(key.clone()),
                Verdict::Spare(reason, objection) => {
                    *counts.entry((reason, objection)).or_default() += 1;
                    let case = (server.uid.clone(), objection);
                    if !logged.contains(&case) {
                        let (name, due, why) = (&key.1, reason.label(), objection.explanation());
                        let reason = objection.label();
                        tracing::warn!(namespace, name, due, reason, why, "spared a GameServer");
                    }
                    spared.insert(case);
                }
                Verdict::NoteUnjoined | Verdict::Leave => {}
            }
        }
        for sparing in SPARINGS {
            let count = counts.get(&sparing).copied().unwrap_or(0);
            self.metrics.set_spared(namespace, sparing, count);
        }
        (doomed, unnoted)
    }

    /// Returns the server's latest version, with the verdict on it.
    fn judge(
        &self,
        namespace: &str,
        mirror: &Mirror<Watched>,
        key: &Key,
    ) -> Option<(Watched, Verdict)> {
        let seen = mirror.seen();
        let server = seen.objects.get(key)?;
        Some((server.clone(), self.verdict(namespace, &seen, server)))
    }

    fn verdict(&self, namespace: &str, seen: &Seen<Watched>, server: &Watched) -> Verdict {
        let (rule, current_since) = (self.settings.rule, seen.current_since.into_std());
        let game_counts = self.survey.lock().game_counts(namespace, server);
        match rule.verdict(&server.history, game_counts, current_since, Instant::now()) {
            Verdict::Delete(_) | Verdict::NoteUnjoined if seen.status != Status::Current => {
                Verdict::Leave
            }
            verdict => verdict,
        }
    }

    /// A source that no server has is usually mistyped, and leaves the reaper nothing to go by.
    async fn report_missing_sources(&self) {
        loop {
            // One namespace's list may not have come yet, and may hold the source.
            for source in self.settings.players.0.iter().filter(|_| self.is_ready()) {
                let (found, source) = (self.survey.lock().instead_of(source), source.to_string());
                let missing = self.metrics.source_missing.with_label_values(&[&source]);
                if let Some(found) = found.as_ref().filter(|_| missing.get() == 0) {
                    let message = "no GameServer has this counter or list; correct --players";
                    tracing::error!(source, found, "{message}");
                }
                missing.set(found.is_some().into());
            }
            sleep(ROUND).await;
        }
    }

    fn report_watch(&self, namespace: &str, mirror: &Mirror<Watched>, reported: &mut Status) {
        let seen = mirror.seen();
        let watching = self.metrics.watching.with_label_values(&[namespace]);
        watching.set((seen.status == Status::Current).into());
        match &seen.status {
            status if status == reported => {}
            Status::Stale(cause) => tracing::warn!(namespace, cause, "cannot watch GameServers"),
            _ => tracing::info!(
                namespace,
                servers = seen.objects.len(),
                "watching GameServers"
            ),
        }
        reported.clone_from(&seen.status);
    }

    /// Lets a reaper that starts later, or another copy, go on with this server. The note holds
    /// only while the generation stays as it is. Returns whether the API server allowed it.
    async fn note_unjoined(&self, namespace: &str, name: &str, server: &Watched) -> bool {
        let note = Patch::Merge(json!({"metadata": {
            "resourceVersion": server.resource_version,
            "annotations": {UNJOINED_ANNOTATION: server.history.generation().to_string()},
        }}));
        let (api, plainly) = (self.api(namespace), PatchParams::default());
        let patch = unless_changed(api.patch(name, &plainly, &note));
        let complaint = "cannot annotate a GameServer";
        self.ask(namespace, name, complaint, patch).await.is_some()
    }

    /// Returns `false` if the request failed, so that this version is worth another try.
    async fn delete(&self, namespace: &str, name: &str, server: &Watched, reason: Reason) -> bool {
        let only_as_seen = DeleteParams::default().preconditions(Preconditions {
            uid: Some(server.uid.clone()),
            resource_version: Some(server.resource_version.clone()),
        });
        let api = self.api(namespace);
        let delete = unless_changed(api.delete(name, &only_as_seen));
        let deleted = self
            .ask(namespace, name, "cannot delete a GameServer", delete)
            .await;
        if deleted == Some(true) {
            let label = reason.label();
            tracing::info!(
                namespace,
                name,
                uid = server.uid,
                reason = label,
                "deleted a GameServer"
            );
            self.metrics
                .deleted
                .with_label_values(&[namespace, label])
                .inc();
            let events = Api::namespaced(self.client.clone(), namespace);
            let mut event = event_about(namespace, name, &server.uid, "allocgate-reaper");
            (event.reason, event.message) =
                (Some("Reaped".into()), Some(reason.event_message().into()));
            let plainly = PostParams::default();
            self.ask(
                namespace,
                name,
                "cannot record an event",
                events.create(&plainly, &event),
            )
            .await;
        }
        deleted.is_some()
    }

    async fn ask<T>(
        &self,
        namespace: &str,
        name: &str,
        complaint: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Option<T> {
        let cause = match timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(kube::Error::Api(status))) => status.message,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the API server does not answer".into(),
        };
        tracing::warn!(namespace, name, cause, "{complaint}");
        self.metrics.failed.with_label_values(&[namespace]).inc();
        None
    }
}

/// `false` if the server has gone or changed since it was judged.
async fn unless_changed<T>(write: impl Future<Output = kube::Result<T>>) -> kube::Result<bool> {
    match write.await {
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(false),
        result => result.map(|_| true),
    }
}
