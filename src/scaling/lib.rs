//! The webhook that tells each cluster's FleetAutoscaler how many servers the calls need.
//!
//! On each sync an autoscaler sends a review with its fleet's figures, and is answered with a size.
//! From a call to that answer:
//!
//! 1. The call notes what became of it in the `ledger`, under its [`Kind`], which says where it
//!    could be served. If it `repeats` a refused request, its own refusal is first held back.
//! 2. A few times a second the `planner` takes those notes, and those of the other replicas. Each
//!    kind's `path` counts them as the `demand` of the calls' first choice.
//! 3. That demand has a `forecast`, from its past `traffic` and each `silence` in it, and an estimate of
//!    the callers whose `retries` are no new calls.
//! 4. `spread` lays waiting calls on fleets, and passes on what a fleet cannot hold.
//! 5. The `rule` adds these up for one fleet, and the `floor` says how far that may be cut, given
//!    the signs of `others` that size the fleet.
//!
//! All of those are pure. Only this file and `port` hold the clock, the locks and the sockets.
//! Neither a call nor a review waits for Redis, and nothing here changes where a call goes.

mod cadence;
mod capacity;
mod clumps;
mod delivery;
mod demand;
mod fleet;
mod fleets;
mod floor;
mod forecast;
mod history;
mod inputs;
mod kind;
mod late;
mod ledger;
mod lone;
mod metrics;
mod needs;
mod others;
mod path;
mod paths;
mod planner;
mod port;
mod refusals;
mod repeats;
mod retries;
mod review;
mod rule;
mod seats;
mod selector;
mod series;
mod share;
mod sharing;
mod shortage;
mod silence;
mod sites;
mod spread;
#[cfg(test)]
mod tests;
mod traffic;
mod unmatched;

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use allocgate_api::Request;
use allocgate_config::policy::Policy;
use allocgate_telemetry::{LogLimit, register};
use arc_swap::ArcSwap;
use foldhash::fast::FixedState;
use parking_lot::Mutex;
use prometheus::{IntCounterVec, Opts, Registry};
use tokio::{sync::Semaphore, task::spawn_blocking};

pub use self::{
    capacity::{Capacity, FleetCapacity, FleetState},
    inputs::{CallPlan, Candidate, Peers, Reachable},
    kind::Kind,
    ledger::End,
    lone::LoneFleet,
    port::{is_review, refuse_misdirected_review},
    review::{FLEET_LABEL, Status},
    unmatched::Mismatch,
};
use self::{
    fleets::TooManyFleets,
    ledger::{Entry, Key, Ledger},
    planner::{Planner, SHARE_LIFETIME},
    repeats::Repeats,
    review::Report,
    share::Share,
    sites::Sites,
};

/// A duration, or a point in time on one replica's clock.
type Seconds = f64;

/// The pause between two plans, and between two exchanges of shares. It is `PAUSE_FACTOR` times as
/// long as the last one took, within these bounds, so that many fleets cost little of a core.
const PAUSE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
const PAUSE_FACTOR: u32 = 10;

static UNMATCHED_LOG: LogLimit = LogLimit::new();

pub struct Scaling {
    /// A call takes no lock but this and the next.
    ledger: Mutex<Ledger>,
    repeats: Mutex<Repeats>,
    planner: Mutex<Planner>,
    /// Keeps all work on the planner to one thread.
    turn: Arc<Semaphore>,
    sites: ArcSwap<Sites>,
    started: Instant,
    reviews: IntCounterVec,
    /// The latest answer for callers, and when its computation began.
    latest_capacity: tokio::sync::Mutex<(Instant, Arc<Capacity>)>,
}

/// A call that counts as demand. If it is dropped without an [`end`](Self::end), it counts as
/// unserved.
pub struct Counted<'a> {
    scaling: &'a Scaling,
    entry: Option<Entry>,
}

impl Scaling {
    /// How long [`Peers`] should keep a replica's document unless it is published again.
    pub const SHARE_LIFETIME: Duration = Duration::from_secs(SHARE_LIFETIME as u64);

    pub fn new(registry: &Registry) -> Arc<Self> {
        let reviews = Opts::new(
            "allocgate_scaling_reviews_total",
            "Requests to the scaling port, by status: 200, or the number of the refusal.",
        );
        let reviews = register(registry, IntCounterVec::new(reviews, &["status"]));
        for status in ["200", "400", "401", "403"] {
            reviews.with_label_values(&[status]);
        }
        Arc::new(Self {
            ledger: Mutex::default(),
            repeats: Mutex::default(),
            planner: Planner::new(fastrand::u64(..)).into(),
            turn: Semaphore::new(1).into(),
            sites: ArcSwap::default(),
            started: Instant::now(),
            reviews,
            latest_capacity: (Instant::now(), Arc::default()).into(),
        })
    }

    /// `routes` is parallel to `policies`.
    pub fn publish(&self, policies: &[Policy], routes: &[Arc<impl Reachable>]) {
        self.sites.store(Arc::new(Sites::new(policies, routes)));
    }

    /// `key` is the caller's scope and its idempotency key.
    pub fn count(&self, kind: Kind, key: Option<(&str, &[u8])>) -> Counted<'_> {
        let entry = Entry {
            kind: Arc::new(kind),
            key: key.map(|(scope, key)| Key::new(scope, key)),
            arrived: self.now(),
            waits: false,
        };
        Counted {
            scaling: self,
            entry: Some(entry),
        }
    }

    /// Takes time in proportion to the fleets, so it belongs on a blocking thread.
    pub fn capacity(&self) -> Capacity {
        self.with(|planner, now| {
            if planner.is_small() {
                self.plan(planner, now);
            }
            Capacity::new(now, planner, &self.sites.load())
        })
    }

    /// The latest calls whose selectors match none of the fleets that report. It too belongs on a
    /// blocking thread.
    pub fn mismatches(&self) -> Vec<Mismatch> {
        self.with(|planner, now| {
            (planner.unmatched).mismatches(now, &planner.fleets, &planner.waiting)
        })
    }

    /// Callers who ask at the same time share one answer.
    pub async fn capacity_for_caller(self: &Arc<Self>) -> Arc<Capacity> {
        let asked = Instant::now();
        let mut latest = self.latest_capacity.lock().await;
        if latest.0 <= asked {
            let (now, capacity) = (Instant::now(), self.off_runtime(Self::capacity).await);
            *latest = (now, Arc::new(capacity.unwrap_or_default()));
        }
        latest.1.clone()
    }

    /// Plans, and trades shares with the other replicas, until it is dropped. The two run side by
    /// side, so that a slow Redis delays no plan.
    pub async fn keep_up(self: Arc<Self>, peers: Option<Arc<impl Peers>>) {
        let planning = async {
            loop {
                let began = Instant::now();
                self.off_runtime(Self::plan_and_warn).await;
                pause_after(began).await;
            }
        };
        let exchanging = async {
            while let Some(peers) = &peers {
                let began = Instant::now();
                self.exchange(&**peers).await;
                pause_after(began).await;
            }
        };
        tokio::join!(planning, exchanging);
    }

    /// Tells the other replicas that this one's calls have ended. Their callers will wait elsewhere now,
    /// and would count twice until this replica's last share expired.
    pub async fn leave(self: &Arc<Self>, peers: &impl Peers) {
        let _ = tokio::time::timeout(PAUSE.1, self.exchange(peers)).await;
    }

    fn plan_and_warn(&self) {
        let warnings = self.with(|planner, now| {
            let sites = self.sites.load();
            planner.tidy(now, |pool| sites.get(pool).is_some());
            self.plan(planner, now);
            planner
                .unmatched
                .due_for_log(now, &planner.fleets, || UNMATCHED_LOG.allow().is_some())
        });
        for Mismatch {
            selectors,
            clusters,
            advice,
            ..
        } in warnings
        {
            let message = "no fleet meets these calls' selectors";
            tracing::warn!(selectors, clusters, advice, "{message}");
        }
    }

    async fn exchange(self: &Arc<Self>, peers: &impl Peers) -> Option<()> {
        let share = self.off_runtime(|scaling| {
            scaling.with(|planner, now| {
                scaling.count_calls(planner, now);
                planner.share(now)
            })
        });
        // With thousands of fleets a share is megabytes of JSON. Writing and reading it must hold up
        // neither calls nor reviews, so it takes no turn at the planner.
        let share = share.await?;
        let own = spawn_blocking(move || serde_json::to_vec(&share));
        let others = peers.exchange(own.await.ok()?.ok()?).await?;
        let read_at = self.now();
        let read = move |(age, text): (Duration, Vec<u8>)| {
            let mut share: Share = serde_json::from_slice(&text).ok()?;
            share.move_to_clock(read_at - age.as_secs_f64());
            Some(share)
        };
        let others = spawn_blocking(move || others.into_iter().filter_map(read).collect());
        let others: Vec<Share> = others.await.ok()?;
        let hear = move |scaling: &Self| {
            for share in &others {
                scaling.ledger.lock().hear(&share.keys);
            }
            scaling.with(|planner, now| {
                scaling.count_calls(planner, now);
                planner.hear(now, others);
            });
        };
        self.off_runtime(hear).await
    }

    fn review(&self, report: Report) -> Result<u32, TooManyFleets> {
        self.with(|planner, now| {
            // The calls are counted first, so that the servers which the review shows as taken are
            // known to be theirs.
            if planner.is_small() {
                self.count_calls(planner, now);
            }
            let asked = planner.ask(now, report)?;
            if planner.is_small() {
                self.plan(planner, now);
            }
            Ok(planner.answer(now, asked))
        })
    }

    fn count_calls(&self, planner: &mut Planner, now: Seconds) {
        let taken = self.ledger.lock().take();
        planner.count(now, taken);
    }

    fn plan(&self, planner: &mut Planner, now: Seconds) {
        self.count_calls(planner, now);
        let sites = self.sites.load();
        planner.plan(now, |pool| sites.access(pool));
    }

    /// Runs work on the planner where it holds up no call and no probe. `None` if it panicked.
    async fn off_runtime<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let (scaling, turn) = (self.clone(), self.turn.clone().acquire_owned().await);
        let done = spawn_blocking(move || (work(&scaling), turn));
        done.await.ok().map(|(result, _)| result)
    }

    /// The clock is read under the lock, so the planner never sees it go back.
    fn with<T>(&self, visit: impl FnOnce(&mut Planner, Seconds) -> T) -> T {
        let mut planner = self.planner.lock();
        visit(&mut planner, self.now())
    }

    fn now(&self) -> Seconds {
        self.started.elapsed().as_secs_f64()
    }
}

async fn pause_after(began: Instant) {
    tokio::time::sleep((began.elapsed() * PAUSE_FACTOR).clamp(PAUSE.0, PAUSE.1)).await;
}

impl Counted<'_> {
    /// Records that the call has found no server, and now waits for one.
    pub fn waits(&mut self) {
        if let Some(entry) = self.entry.as_mut().filter(|entry| !entry.waits) {
            self.scaling.ledger.lock().wait(entry);
        }
    }

    /// Takes the kind that the call has now. A reload can change it.
    pub fn follow(&mut self, kind: Kind) {
        if let Some(entry) = self.entry.as_mut().filter(|entry| *entry.kind != kind) {
            self.scaling
                .ledger
                .lock()
                .change_kind(entry, Arc::new(kind));
        }
    }

    /// How long to hold the refusal of this request, so that a retry loop does not pass for many
    /// matches. Retries with a key, and calls that have waited, are counted rightly at any pace.
    pub fn hold_for_refusal(&self, request: &Request) -> Duration {
        let Some(entry) = (self.entry.as_ref()).filter(|it| it.key.is_none() && !it.waits) else {
            return Duration::ZERO;
        };
        let request = FixedState::default().hash_one((&entry.kind, request.canonical()));
        let wall_clock = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let took = self.scaling.now() - entry.arrived;
        Duration::from_secs_f64(self.scaling.repeats.lock().hold(request, wall_clock, took))
    }

    pub fn end(&mut self, end: End<'_>) {
        if let Some(entry) = self.entry.take() {
            let now = self.scaling.now();
            self.scaling.ledger.lock().end(now, &entry, end);
        }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.end(End::Unserved);
    }
}
