//! The webhook that tells each cluster's FleetAutoscaler how many servers the calls need.
//!
//! Each call is counted under its [`Kind`], which says where it could be served. On each sync an
//! autoscaler sends a review with its fleet's figures, and is answered with a size. Replicas
//! publish their counts, called shares, to each other.
//!
//! - `rule::decide` is the whole decision. It is pure, as is all that it reads. Only this file and
//!   `port` hold the clock, the lock and the sockets.
//! - Neither a call nor a review waits for Redis: one task exchanges shares through it.
//! - Nothing here changes where a call goes.

mod capacity;
mod demand;
mod fleet;
mod forecast;
mod inputs;
mod kind;
mod ledger;
mod port;
mod replica;
mod review;
mod rule;
mod sites;
mod spread;
#[cfg(test)]
mod tests;

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use allocgate_config::policy::Policy;
use allocgate_telemetry::register;
use arc_swap::ArcSwap;
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use prometheus::{IntCounterVec, Opts, Registry};

use self::{
    capacity::FleetGauges,
    fleet::Report,
    ledger::Entry,
    replica::{Replica, SHARE_LIFETIME, TooManyFleets},
    sites::Sites,
    spread::World,
};
pub use self::{
    capacity::{Capacity, FleetCapacity, FleetState},
    inputs::{CallPlan, Candidate, Peers, Reachable},
    kind::Kind,
    ledger::End,
    port::{is_review, refuse_misdirected_review},
};

/// A duration, or a point in time on one replica's clock.
type Seconds = f64;

/// Replicas exchange shares this often, so on average demand takes this long to reach another
/// replica.
const EXCHANGE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Scaling {
    replica: Mutex<Replica>,
    sites: ArcSwap<Sites>,
    started: (Instant, Seconds),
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
        let since_epoch = UNIX_EPOCH.elapsed().unwrap_or_default();
        let scaling = Arc::new(Self {
            replica: Mutex::default(),
            sites: ArcSwap::default(),
            started: (Instant::now(), since_epoch.as_secs_f64()),
            reviews,
            latest_capacity: (Instant::now(), Arc::default()).into(),
        });
        register(registry, Ok(FleetGauges::new(Arc::downgrade(&scaling))));
        scaling
    }

    /// `routes` is parallel to `policies`.
    pub fn publish(&self, policies: &[Policy], routes: &[Arc<impl Reachable>]) {
        self.sites.store(Arc::new(Sites::new(policies, routes)));
    }

    /// `key` is the caller's scope and its idempotency key.
    pub fn count(&self, kind: Kind, key: Option<(&str, &[u8])>) -> Counted<'_> {
        let key = key.map(|key| FixedState::default().hash_one(key));
        Counted {
            scaling: self,
            entry: Some(self.with(|replica, now| replica.arrive(now, kind, key))),
        }
    }

    /// Takes time in proportion to the kinds of call, so it belongs on a blocking thread.
    pub fn capacity(&self) -> Capacity {
        self.look(Capacity::new)
    }

    /// Callers who ask at the same time share one answer, so that together they take one thread at
    /// most.
    pub async fn capacity_for_caller(self: &Arc<Self>) -> Arc<Capacity> {
        let asked = Instant::now();
        let mut latest = self.latest_capacity.lock().await;
        if latest.0 <= asked {
            let (scaling, now) = (self.clone(), Instant::now());
            let capacity = tokio::task::spawn_blocking(move || scaling.capacity());
            *latest = (now, Arc::new(capacity.await.unwrap_or_default()));
        }
        latest.1.clone()
    }

    /// Forgets silent fleets and trades shares with the other replicas, until it is dropped.
    pub async fn keep_up(self: Arc<Self>, peers: Option<impl Peers>) {
        loop {
            let sites = self.sites.load_full();
            self.with(|replica, now| replica.tidy(now, |pool| sites.get(pool).is_some()));
            if let Some(peers) = &peers
                && let Some(others) = peers.exchange(&self.with(Replica::share)).await
            {
                let shares = others.into_iter();
                let shares = shares.map(|(age, share)| (age.as_secs_f64(), share));
                self.with(|replica, now| replica.hear(now, shares));
            }
            tokio::time::sleep(EXCHANGE_INTERVAL).await;
        }
    }

    fn review(&self, report: Report) -> Result<u32, TooManyFleets> {
        let fleet = self.look(|world, _| rule::decide(world, report));
        let target = fleet.last().target;
        self.with(|replica, now| replica.record(now, fleet))?;
        Ok(target)
    }

    /// Visits a copy of the state, so that no call waits for the lock meanwhile.
    fn look<T>(&self, visit: impl FnOnce(World<'_>, &Sites) -> T) -> T {
        let (now, fleets, demand) =
            self.with(|replica, now| (now, replica.fleets.clone(), replica.demand(now)));
        let sites = self.sites.load_full();
        let world = World {
            now,
            fleets: &fleets,
            demand: &demand,
            access: &|pool| sites.access(pool),
        };
        visit(world, &sites)
    }

    /// The clock is read under the lock, so the replica never sees it go back.
    fn with<T>(&self, visit: impl FnOnce(&mut Replica, Seconds) -> T) -> T {
        let mut replica = self.replica.lock();
        let (instant, since_epoch) = self.started;
        visit(&mut replica, since_epoch + instant.elapsed().as_secs_f64())
    }
}

impl Counted<'_> {
    /// Records that the call has found no server, and now waits for one.
    pub fn waits(&mut self) {
        if let Some(entry) = self.entry.as_mut().filter(|entry| !entry.waits) {
            self.scaling.with(|replica, _| replica.ledger.wait(entry));
        }
    }

    pub fn end(&mut self, end: End<'_>) {
        if let Some(entry) = self.entry.take() {
            (self.scaling).with(|replica, now| replica.ledger.end(now, &entry, end));
        }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.end(End::Unserved);
    }
}
