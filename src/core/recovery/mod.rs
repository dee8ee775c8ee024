//! Finds the servers of attempts that nobody will be handed, and labels them orphaned.
//!
//! - A submitted attempt is one that nobody will be handed, or that was given back. An attempt that
//!   its idempotency key could still hand over stays in that key's record until it no longer can.
//!   So a recovery is never withdrawn, and running one twice, here or on another replica, is harmless.
//! - An attempt with an ALLOCATED selector may have landed on a live match, and is never labelled.
//! - Every submitted attempt ends up counted, or in the shared store for another replica.
//! - One task looks for one stamp, so its lookups never overlap.

mod mirror;
mod queue;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allocgate_api::Stamp;
use allocgate_telemetry::{Metrics, UnknownResult, register};
use prometheus::IntGauge;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::mirror::Mirror;
use self::queue::{Job, Queue, Refused};
use self::search::Conclusion;
use crate::lookup::SentAttempt;
use crate::store::{Put, Store, Stored, Sweep, Table};
use crate::upstream::Upstreams;

/// At shutdown, recovery stops once it has labelled no server for this long.
const LAST_EFFORT: Duration = Duration::from_secs(3);
/// It sits out a longer stall for servers that would certainly leak.
const LAST_EFFORT_FOR_KNOWN_SERVERS: Duration = Duration::from_secs(10);
const MAY_HAVE_SHARED: &str = "its ALLOCATED selector may have matched a live match";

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
    upstreams: Arc<Upstreams>,
    metrics: Arc<Metrics>,
    queue: Arc<Queue>,
    mirror: Option<Mirror>,
    runtime: Handle,
    tasks: TaskTracker,
    /// Notified for each server that is labelled.
    labelled: Notify,
    /// Cancelled when shutdown begins, and searches make their last effort.
    closing: CancellationToken,
    /// Cancelled when the time for that has run out.
    closed: CancellationToken,
}

impl Recovery {
    /// Recoveries are mirrored to `shared`, and overdue ones are taken from it.
    pub fn start(
        upstreams: Arc<Upstreams>,
        metrics: Arc<Metrics>,
        shared: Option<Arc<Store>>,
    ) -> Self {
        let pending = IntGauge::new(
            "allocgate_recoveries_pending",
            "Attempts whose server this replica is looking for, to label it orphaned.",
        );
        let closing = CancellationToken::new();
        let inner = Arc::new(Inner {
            upstreams,
            queue: Arc::new(Queue::new(
                register(metrics.registry(), pending),
                closing.clone(),
            )),
            metrics,
            mirror: shared.clone().map(Mirror::new),
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            labelled: Notify::new(),
            closing,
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
    pub fn submit(&self, attempt: SentAttempt) {
        if !attempt.can_be_labelled() {
            return self.abandon(
                &attempt,
                "--track-attempts is off, or the cluster is another gateway",
            );
        }
        match self.inner.queue.admit(&attempt) {
            Ok(job) => self.inner.spawn(attempt, job),
            Err(Refused::Duplicate) => {}
            Err(Refused::Full) => self.abandon(&attempt, "the recovery queue is full"),
        }
    }

    /// Returns once this replica is no longer looking for the server with this stamp.
    pub async fn until_ended(&self, stamp: Stamp) {
        self.inner.queue.until_ended(stamp).await;
    }

    /// For a server that its caller gives back. Returns once any shared store has been told, or at
    /// the deadline; `false` if neither the store nor the queue took the job.
    pub async fn submit_durably(&self, attempt: SentAttempt, deadline: Instant) -> bool {
        let is_shared = match &self.inner.mirror {
            Some(mirror) => {
                timeout_at(deadline, mirror.copy_of(&attempt).share()).await == Ok(true)
            }
            None => false,
        };
        match self.inner.queue.admit(&attempt) {
            Ok(job) => self.inner.spawn(attempt, job),
            Err(Refused::Duplicate) => {}
            Err(Refused::Full) => return is_shared,
        }
        true
    }

    /// Counts and logs an attempt whose server, if there is one, stays unlabelled.
    pub fn abandon(&self, attempt: &SentAttempt, why: &str) {
        // Without tracking, a backfill is usually sent whole, and may have taken a Ready server.
        let is_join = attempt.handle.is_some();
        if attempt.backfill && (is_join || !attempt.untracked) {
            self.inner
                .report(attempt, UnknownResult::Exempt, MAY_HAVE_SHARED);
        } else {
            self.inner.report(attempt, UnknownResult::Abandoned, why);
        }
    }

    /// The shared records for `attempts`, to be written in the step that takes them from their key.
    pub fn records_for(&self, attempts: &[SentAttempt]) -> Vec<(String, Put)> {
        let Some(mirror) = &self.inner.mirror else {
            return Vec::new();
        };
        attempts
            .iter()
            .filter(|attempt| attempt.can_be_labelled())
            .map(|attempt| mirror.record(attempt))
            .collect()
    }

    /// [`Self::submit`], once [`Self::records_for`] is written: what this replica has no route or
    /// no room for is left to the others.
    pub fn submit_recorded(&self, attempt: SentAttempt) {
        if !attempt.can_be_labelled() || self.inner.mirror.is_none() {
            self.submit(attempt);
        } else if self.inner.has_route_for(&attempt)
            && let Ok(job) = self.inner.queue.admit(&attempt)
        {
            self.inner.spawn(attempt, job);
        }
    }

    pub fn pending(&self) -> Pending {
        self.inner.queue.pending()
    }

    /// Looks for everything pending as fast as the clusters allow. What is not found is left in the
    /// shared store, or else counted and logged.
    ///
    /// Without a shared store nobody else will label these servers, so this goes on for as long as
    /// it keeps finding them.
    pub async fn shut_down(&self) {
        let inner = &self.inner;
        inner.closing.cancel();
        inner.tasks.close();
        let is_alone = inner.mirror.is_none();
        let stall = || async {
            sleep(LAST_EFFORT).await;
            if is_alone && inner.queue.has_known_servers() {
                sleep(LAST_EFFORT_FOR_KNOWN_SERVERS - LAST_EFFORT).await;
            }
        };
        loop {
            tokio::select! {
                biased;
                () = inner.tasks.wait() => break,
                () = inner.labelled.notified(), if is_alone => {}
                () = stall() => break,
            }
        }
        inner.closed.cancel();
        inner.tasks.wait().await;
    }
}

impl Inner {
    fn has_route_for(&self, attempt: &SentAttempt) -> bool {
        !self.upstreams.ways_to(&attempt.place).is_empty()
    }

    fn spawn(self: &Arc<Self>, attempt: SentAttempt, job: Job) {
        self.tasks
            .spawn_on(self.clone().recover(Box::new(attempt), job), &self.runtime);
    }

    /// Thousands of these sleep for minutes, so what is large and seldom used is boxed.
    async fn recover(self: Arc<Self>, attempt: Box<SentAttempt>, job: Job) {
        let mut shared = self
            .mirror
            .as_ref()
            .map(|mirror| Box::new(mirror.copy_of(&attempt)));
        let taken_over = async {
            match &mut shared {
                Some(copy) => Box::pin(copy.hold()).await,
                None => std::future::pending().await,
            }
        };
        let end = tokio::select! {
            biased;
            () = self.closed.cancelled() => Conclusion::Interrupted,
            () = taken_over => return,
            end = search::run(&self.upstreams, &attempt, &job, &self.closing) => end,
        };
        if self.closing.is_cancelled()
            && !matches!(end, Conclusion::Labelled(_))
            && let Some(copy) = &mut shared
            && Box::pin(copy.leave()).await
        {
            return;
        }
        match &end {
            Conclusion::Labelled(server) => {
                self.labelled.notify_one();
                self.report(&attempt, UnknownResult::Orphaned, server);
            }
            Conclusion::NotFound if attempt.shared_stamp.is_some() => {
                self.report(&attempt, UnknownResult::Exempt, MAY_HAVE_SHARED);
            }
            Conclusion::NotFound => self.report(&attempt, UnknownResult::NotFound, ""),
            Conclusion::Unanswered(cause) => self.report(&attempt, UnknownResult::Abandoned, cause),
            Conclusion::Interrupted => {
                self.report(
                    &attempt,
                    UnknownResult::Abandoned,
                    "the gateway is shutting down",
                );
                // The store may just have failed, and shutdown does not wait for it twice.
                return;
            }
        }
        if let Some(copy) = &mut shared {
            Box::pin(copy.remove()).await;
        }
    }

    async fn sweep(self: Arc<Self>, store: Arc<Store>) {
        let mut sweep = Sweep::new(Table::Recoveries);
        loop {
            // The store logs its own failures.
            let _ = sweep.round(&store, |stored| self.take_over(stored)).await;
            sleep(Sweep::INTERVAL).await;
        }
    }

    /// Takes a recovery whose holder has stopped renewing it.
    async fn take_over(self: &Arc<Self>, stored: Stored) -> bool {
        let (Some(mirror), Some(attempt)) = (&self.mirror, Mirror::attempt_in(&stored)) else {
            return false;
        };
        if !attempt.can_be_labelled() || !self.has_route_for(&attempt) {
            let given_up = self.upstreams.has_routes()
                && stored.overdue > Some(search::WITHOUT_A_ROUTE)
                && mirror.delete(&stored).await;
            if given_up {
                self.report(
                    &attempt,
                    UnknownResult::Abandoned,
                    "no replica has a route to the cluster",
                );
            }
            return given_up;
        }
        let Ok(job) = self.queue.admit(&attempt) else {
            return false;
        };
        let taken = mirror.take(&stored, &attempt).await;
        if taken {
            self.spawn(attempt, job);
        }
        taken
    }

    /// These log lines are not rate-limited, because the stamp in one is the only way left to find the server.
    /// `detail` is the name of a server that was labelled, or else why it was not.
    fn report(&self, attempt: &SentAttempt, result: UnknownResult, detail: &str) {
        let (cluster, namespace) = (&attempt.place.cluster, &attempt.place.namespace);
        let (stamp, request_id) = (attempt.stamp.to_string(), &attempt.request_id);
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
        self.metrics.unknown_outcome(cluster, result);
    }
}
