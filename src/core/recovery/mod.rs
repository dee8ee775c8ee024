//! Finds the servers of attempts that nobody will be handed, and labels them orphaned.
//!
//! - A submitted attempt is never handed over, or was given back. Whatever might still be, through its idempotency
//!   key, stays in that key's record until it no longer can. So a recovery is never withdrawn, and
//!   running one twice, here or on another replica, is harmless.
//! - An attempt with an ALLOCATED selector may have landed on a live match and is never labelled.
//! - Every submitted attempt ends counted, or in the shared store for another replica.
//! - One task looks for one stamp, so its lookups never overlap.

mod clusters;
mod mirror;
mod queue;
mod search;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allocgate_api::{self as protocol, Stamp};
use allocgate_telemetry::UnknownResult;
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::clusters::{Clusters, RealClusters};
use self::mirror::Mirror;
use self::queue::{Queue, Refused, Ticket};
use self::search::End;
use crate::routing::Evidence;
use crate::store::{Put, Store, Stored, Sweep, Table};
use crate::upstream::Place;

/// An attempt that may have allocated a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub stamp: Stamp,
    pub place: Place,
    /// The request had an ALLOCATED selector.
    pub backfill: bool,
    /// No server carries the stamp: tracking was off, or another gateway replaced it.
    pub untracked: bool,
    pub sent_at: SystemTime,
    // The first release does not know the fields below. Without them, a search is only longer, and a replay
    // has no handle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    /// The lookups that its call and the retries have made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lookups: usize,
    /// They have made it so unlikely to have a server that a retry does not wait for more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleared: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub request_id: String,
    /// Of the server that it began a match on, or joined.
    #[serde(default, skip_serializing_if = "is_default")]
    pub handle: Option<protocol::Handle>,
    /// The stamp that began the match on which a backfill landed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backfilled: Option<Stamp>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Doubt {
    pub fn age(&self) -> Duration {
        self.sent_at.elapsed().unwrap_or_default()
    }

    /// The stamp that began its server's match, if that is known.
    pub fn match_stamp(&self) -> Option<Stamp> {
        (self.handle.as_ref().map(protocol::Handle::stamp)).or(self.backfilled)
    }

    pub fn can_be_labelled(&self) -> bool {
        !self.backfill && !self.untracked
    }
}

/// What this replica is looking for.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Pending {
    pub total: usize,
    pub by_cluster: BTreeMap<String, usize>,
}

pub struct Recovery {
    inner: Arc<Inner>,
}

struct Inner {
    clusters: Arc<dyn Clusters>,
    queue: Arc<Queue>,
    mirror: Option<Mirror>,
    runtime: Handle,
    tasks: TaskTracker,
    /// Shutdown has begun: make a last effort.
    closing: CancellationToken,
    /// The time for that has run out.
    closed: CancellationToken,
}

impl Recovery {
    /// Recoveries are mirrored to `shared`, and overdue ones are taken from it.
    pub fn start(
        clusters: Arc<dyn Clusters>,
        shared: Option<Arc<Store>>,
        pending: IntGauge,
    ) -> Self {
        let inner = Arc::new(Inner {
            clusters,
            queue: Arc::new(Queue::new(pending, Handle::current())),
            mirror: shared.clone().map(Mirror::new),
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        if let Some(store) = shared {
            // Ends when shutdown begins.
            let sweep = inner.clone().sweep(store);
            tokio::spawn(inner.closing.clone().run_until_cancelled_owned(sweep));
        }
        Self { inner }
    }

    /// The caller promises that this attempt's server has not been and will never be handed over.
    pub fn submit(&self, doubt: Doubt) {
        if !doubt.can_be_labelled() {
            return self.abandon(
                &doubt,
                "--track-attempts is off, or the cluster is another gateway",
            );
        }
        match self.inner.queue.admit(&doubt) {
            Ok(ticket) => self.inner.spawn(doubt, ticket),
            Err(Refused::Duplicate) => {}
            Err(Refused::Full) => self.abandon(&doubt, "the recovery queue is full"),
        }
    }

    /// For a server that its caller gives back. Returns once any shared store has been told;
    /// `false` if neither it nor the queue took the job.
    pub async fn submit_durably(&self, doubt: Doubt) -> bool {
        let is_shared = match &self.inner.mirror {
            Some(mirror) => mirror.job(&doubt).share().await,
            None => false,
        };
        match self.inner.queue.admit(&doubt) {
            Ok(ticket) => self.inner.spawn(doubt, ticket),
            Err(Refused::Duplicate) => {}
            Err(Refused::Full) => return is_shared,
        }
        true
    }

    /// Counts and logs an attempt whose server, if there is one, stays unlabelled.
    pub fn abandon(&self, doubt: &Doubt, why: &str) {
        if doubt.backfill {
            let why = "its ALLOCATED selector may have matched a live match";
            self.inner.report(doubt, UnknownResult::Exempt, why);
        } else {
            self.inner.report(doubt, UnknownResult::Abandoned, why);
        }
    }

    /// The shared records for `doubts`, to be written in the step that takes them from their key.
    pub fn records_for(&self, doubts: &[Doubt]) -> Vec<(String, Put)> {
        let Some(mirror) = &self.inner.mirror else {
            return Vec::new();
        };
        doubts
            .iter()
            .filter(|doubt| doubt.can_be_labelled())
            .map(|doubt| mirror.record(doubt))
            .collect()
    }

    /// [`Self::submit`], once [`Self::records_for`] is written: what this replica has no route or
    /// no room for is left to the others.
    pub fn submit_recorded(&self, doubt: Doubt) {
        if !doubt.can_be_labelled() || self.inner.mirror.is_none() {
            self.submit(doubt);
        } else if self.inner.clusters.knows(&doubt.place)
            && let Ok(ticket) = self.inner.queue.admit(&doubt)
        {
            self.inner.spawn(doubt, ticket);
        }
    }

    pub fn pending(&self) -> Pending {
        self.inner.queue.pending()
    }

    /// Looks once more for everything pending, for at most `limit`. What is not found is left in
    /// the shared store, or else counted and logged.
    pub async fn shut_down(&self, limit: Duration) {
        let inner = &self.inner;
        inner.closing.cancel();
        inner.tasks.close();
        let _ = tokio::time::timeout(limit, inner.tasks.wait()).await;
        inner.closed.cancel();
        inner.tasks.wait().await;
    }
}

impl Inner {
    fn spawn(self: &Arc<Self>, doubt: Doubt, ticket: Ticket) {
        self.tasks
            .spawn_on(self.clone().recover(Box::new(doubt), ticket), &self.runtime);
    }

    /// Thousands of these sleep for minutes, so what is large and seldom used is boxed.
    async fn recover(self: Arc<Self>, doubt: Box<Doubt>, ticket: Ticket) {
        let mut shared = self
            .mirror
            .as_ref()
            .map(|mirror| Box::new(mirror.job(&doubt)));
        let taken_over = async {
            match &mut shared {
                Some(job) => Box::pin(job.hold()).await,
                None => std::future::pending().await,
            }
        };
        let end = tokio::select! {
            biased;
            () = self.closed.cancelled() => End::Interrupted,
            () = taken_over => return,
            end = search::run(&*self.clusters, &doubt, &ticket, &self.closing) => end,
        };
        if self.closing.is_cancelled()
            && !matches!(end, End::Labelled(_))
            && let Some(job) = &mut shared
            && Box::pin(job.leave()).await
        {
            return;
        }
        match &end {
            End::Labelled(server) => self.report(&doubt, UnknownResult::Orphaned, server),
            End::NotFound => self.report(&doubt, UnknownResult::NotFound, ""),
            End::Unanswered(cause) => self.report(&doubt, UnknownResult::Abandoned, cause),
            End::Interrupted => {
                self.report(
                    &doubt,
                    UnknownResult::Abandoned,
                    "the gateway is shutting down",
                );
                // The store may just have failed, and shutdown does not wait for it twice.
                return;
            }
        }
        if let Some(job) = &mut shared {
            Box::pin(job.remove()).await;
        }
    }

    async fn sweep(self: Arc<Self>, store: Arc<Store>) {
        let mut sweep = Sweep::new(Table::Recoveries);
        loop {
            // The store logs its own failures.
            let _ = sweep.round(&store, |stored| self.take_over(stored)).await;
            tokio::time::sleep(Sweep::INTERVAL).await;
        }
    }

    /// Takes a recovery whose holder has stopped renewing it.
    async fn take_over(self: &Arc<Self>, stored: Stored) -> bool {
        let (Some(mirror), Some(doubt)) = (&self.mirror, Mirror::doubt_in(&stored)) else {
            return false;
        };
        if !doubt.can_be_labelled() || !self.clusters.knows(&doubt.place) {
            let given_up = self.clusters.knows_any()
                && stored.overdue > Some(search::PATIENCE)
                && mirror.delete(&stored).await;
            if given_up {
                self.report(
                    &doubt,
                    UnknownResult::Abandoned,
                    "no replica has a route to the cluster",
                );
            }
            return given_up;
        }
        let Ok(ticket) = self.queue.admit(&doubt) else {
            return false;
        };
        let taken = mirror.take(&stored, &doubt).await;
        if taken {
            self.spawn(doubt, ticket);
        }
        taken
    }

    /// Not rate-limited: the stamp in this line is the only way left to find the server.
    /// `detail` is the name of a server that was labelled, or else why it was not.
    fn report(&self, doubt: &Doubt, result: UnknownResult, detail: &str) {
        let (cluster, namespace) = (&doubt.place.cluster, &doubt.place.namespace);
        let (stamp, request_id) = (doubt.stamp.to_string(), &doubt.request_id);
        macro_rules! log {
            ($level:ident, $($rest:tt)+) => {
                tracing::$level!(stamp, cluster, namespace, request_id, $($rest)+)
            };
        }
        match result {
            UnknownResult::Orphaned => log!(info, server = detail, "labelled a server orphaned"),
            UnknownResult::NotFound => log!(info, "gave up on an attempt: no server has its stamp"),
            UnknownResult::Exempt => log!(info, why = detail, "left an attempt unlabelled"),
            _ => log!(
                warn,
                why = detail,
                "gave up on an attempt: a server may have leaked"
            ),
        }
        self.clusters.count(cluster, result);
    }
}
