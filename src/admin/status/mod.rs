//! The status page and its JSON: one view, built on request from what the gateway keeps anyway.
//!
//! It shows no secret and nothing of a request's metadata, and no call waits for it.

mod chart;
mod clusters;
mod history;
mod page;
mod summary;
mod view;
mod words;

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;

pub use self::page::{content_security_policy, render};
use self::{
    history::{History, STEP, Tally},
    view::{Facts, Status},
};
use crate::{
    gateway::{Gateway, Snapshot},
    telemetry::ConfigHealth,
};

pub struct Board {
    gateway: Arc<Gateway>,
    health: Arc<ConfigHealth>,
    started: SystemTime,
    history: Mutex<History>,
}

impl Board {
    pub fn new(gateway: Arc<Gateway>, health: Arc<ConfigHealth>) -> Arc<Self> {
        Arc::new(Self {
            gateway,
            health,
            started: SystemTime::now(),
            history: Mutex::default(),
        })
    }

    /// Closes a step of the charts at each interval. Runs until it is dropped.
    pub async fn keep_history(self: Arc<Self>) {
        let mut steps = tokio::time::interval_at(tokio::time::Instant::now() + STEP, STEP);
        loop {
            steps.tick().await;
            let board = self.clone();
            let _ = tokio::task::spawn_blocking(move || {
                let mut history = board.history.lock();
                board.sample(&mut history, &board.gateway.snapshot());
                history.advance();
            })
            .await;
        }
    }

    /// Takes time in proportion to the policies, so it belongs on a blocking thread.
    pub fn status(&self, ready: bool) -> Status {
        let mut history = self.history.lock();
        let (snapshot, now) = (self.gateway.snapshot(), SystemTime::now());
        self.sample(&mut history, &snapshot);
        Status::new(Facts {
            now,
            started: self.started,
            ready,
            calls: history.calls(),
            clusters: clusters::rows(&snapshot, &history, now),
            config: self.health.report(),
            pending: self.gateway.recovery.pending(),
            journal: self.gateway.observer.journal.entries(),
        })
    }

    fn sample(&self, history: &mut History, snapshot: &Snapshot) {
        let calls = Tally {
            counts: self.gateway.observer.journal.counts(),
            seconds: self.gateway.metrics.request_seconds(),
        };
        let routes = snapshot.routes.iter().chain(snapshot.local_route());
        history.sample(calls, routes.map(|route| &route.cluster.metrics));
    }
}
