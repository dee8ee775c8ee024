//! The status page and its JSON: one view, built on request from what the gateway keeps anyway.
//!
//! It shows no secret and nothing of a request's metadata, and no call waits for it.

mod calls;
mod chart;
mod clusters;
mod configuration;
mod diagnosis;
mod history;
mod issuers;
mod namespaces;
mod page;
mod queues;
mod replicas;
mod search;
mod view;
mod words;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use allocgate_config::reload;
use allocgate_core::{
    gateway::{Gateway, Snapshot},
    store::{
        Store, StoreError,
        roster::{Posted, Roster},
    },
};
use allocgate_telemetry::{ConfigHealth, ConfigReport};
use parking_lot::Mutex;
use tokio::time::{self, Instant};

use self::{
    calls::RecentCall,
    history::{ENDINGS, History, STEP, Tally, Window},
    issuers::Issuer,
    replicas::{Replicas, Report},
    view::{Gathered, Status},
};
pub use self::{
    page::{content_security_policy, render},
    search::{Search, Searches},
};

/// In each step, up to this many successful calls are kept so that they can be found by their id.
const ALLOCATIONS_KEPT: u64 = 1000;

pub struct Board {
    /// Readiness depends on no cluster and not on Redis. Every replica would fail at once, and
    /// taking them out of service would help nobody.
    pub ready: AtomicBool,
    name: String,
    gateway: Arc<Gateway>,
    health: Arc<ConfigHealth>,
    started: SystemTime,
    history: Mutex<History>,
    store: Arc<Store>,
    roster: Option<Roster>,
    others: Mutex<Result<Vec<Posted<Report>>, StoreError>>,
}

impl Board {
    /// `name` tells this replica from the others that share `store`.
    pub fn new(
        name: String,
        store: Arc<Store>,
        gateway: Arc<Gateway>,
        health: Arc<ConfigHealth>,
    ) -> Arc<Self> {
        let journal = &gateway.observer.journal;
        journal.keep_next_allocations(ALLOCATIONS_KEPT);
        Arc::new(Self {
            ready: AtomicBool::new(true),
            name,
            gateway,
            health,
            started: SystemTime::now(),
            history: Mutex::default(),
            roster: store.roster(replicas::TOPIC, replicas::LIFETIME),
            store,
            others: Mutex::new(Err(StoreError::Down)),
        })
    }

    /// Runs until it is dropped.
    pub async fn keep_current(self: Arc<Self>) {
        tokio::join!(self.keep_history(), self.exchange_reports());
    }

    /// Closes a step of the charts at each interval.
    async fn keep_history(self: &Arc<Self>) {
        let mut steps = time::interval_at(Instant::now() + STEP, STEP);
        loop {
            steps.tick().await;
            let journal = &self.gateway.observer.journal;
            journal.keep_next_allocations(ALLOCATIONS_KEPT);
            let board = self.clone();
            let _ = tokio::task::spawn_blocking(move || {
                let mut history = board.history.lock();
                board.sample(&mut history, &board.gateway.snapshot());
                history.advance();
            })
            .await;
        }
    }

    async fn exchange_reports(self: &Arc<Self>) {
        let Some(roster) = &self.roster else { return };
        loop {
            let board = self.clone();
            let own = tokio::task::spawn_blocking(move || {
                let mut history = board.history.lock();
                board.sample(&mut history, &board.gateway.snapshot());
                board.report(&history.calls(), &board.health.report())
            });
            if let Ok(own) = own.await {
                let others = roster.exchange(&own).await;
                *self.others.lock() = others;
            }
            time::sleep(replicas::INTERVAL).await;
        }
    }

    /// Takes time in proportion to the policies, so it belongs on a blocking thread.
    pub fn status(&self) -> Status {
        let mut history = self.history.lock();
        let (snapshot, now) = (self.gateway.snapshot(), SystemTime::now());
        self.sample(&mut history, &snapshot);
        let (calls, config) = (history.calls(), self.health.report());
        let own = self.report(&calls, &config);
        let groups = self.gateway.observer.journal.groups().into_iter();
        let recent_calls = Vec::from_iter(groups.map(|group| RecentCall::new(group, now)));
        let issuers = self.gateway.issuers().into_iter();
        let scaling = self.gateway.scaling.as_ref();
        Status::new(Gathered {
            now,
            started: self.started,
            calls,
            clusters: clusters::gather(&snapshot, &history, &recent_calls, now),
            fleets: self.gateway.capacity().fleets,
            mismatches: scaling.map_or_else(Vec::new, |scaling| scaling.mismatches()),
            queues: queues::rows(&snapshot.queues, &history),
            config,
            held_edits: reload::held_edits(),
            issuers: Vec::from_iter(issuers.map(|report| Issuer::new(report, now))),
            key_store: self.store.health(),
            keys_fail_open: self.gateway.keys.fails_open(),
            pending: self.gateway.recovery.pending(),
            recent_calls,
            replicas: self
                .roster
                .is_some()
                .then(|| Replicas::new(&own, &self.others.lock())),
            own,
        })
    }

    fn report(&self, calls: &Window<ENDINGS>, config: &ConfigReport) -> Report {
        let ready = self.ready.load(Relaxed);
        Report::new(
            &self.name,
            ready,
            self.started,
            calls,
            self.gateway.waiting(),
            config,
        )
    }

    fn sample(&self, history: &mut History, snapshot: &Snapshot) {
        let calls = Tally {
            counts: self.gateway.observer.journal.counts(),
            seconds: self.gateway.metrics.request_seconds(),
        };
        let routes = snapshot.routes.iter().chain(snapshot.local_route());
        history.sample(calls, routes.map(|route| &route.cluster.metrics));
        history.sample_queues(&snapshot.queues);
    }
}
