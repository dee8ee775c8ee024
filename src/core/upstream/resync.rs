//! Makes Agones's allocator rebuild its cache of servers, so that a miss can be believed.
//!
//! Agones takes a server out of that cache to write to it. If the write fails, as every write does while
//! the API server restarts, the server stays out until it next changes. Agones then tries again, and
//! answers "no server". It has no call to mend this, but it rebuilds the cache whenever a request expires
//! before its batch. So a *resync* is a request for no server, with almost no time to live.

use std::time::Duration;

use allocgate_api::{Lookup, grpc, headers};
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Method, Route, outcome};
use crate::routing::Outcome;

const TIME_TO_LIVE: Duration = Duration::from_millis(2);
/// A batch may begin within that time, and answer the request in place of letting it expire.
const TRIES: usize = 3;
/// Agones logs each resync as an error, so searches that want one at about the same time share it.
const LEAST_GAP: Duration = Duration::from_millis(50);
/// Agones tries a failed write five times, each in a later batch. This pause puts a resync between any
/// two, unless the operator has shortened the batch pause.
const BETWEEN_TRIES: Duration = Duration::from_millis(400);

/// When a cluster was last sent a resync.
#[derive(Default)]
pub(super) struct Resyncs(Mutex<Option<Instant>>);

impl Resyncs {
    fn take_turn(&self) -> bool {
        let (mut latest, now) = (self.0.lock(), Instant::now());
        let is_due = latest.is_none_or(|at| now >= at + LEAST_GAP);
        if is_due {
            *latest = Some(now);
        }
        is_due
    }
}

impl Route {
    /// Runs a lookup after a resync.
    ///
    /// If writes still fail, the lookup loses its server again. Further resyncs let Agones pick that server
    /// at each try, so that it ends with an error and not with a miss.
    pub async fn with_resyncs<T>(&self, lookup: impl Future<Output = T>) -> T {
        self.resync().await;
        let keep_resyncing = async {
            sleep(BETWEEN_TRIES).await;
            loop {
                tokio::join!(self.resync(), sleep(BETWEEN_TRIES));
            }
        };
        tokio::select! {
            biased;
            looked = lookup => looked,
            never = keep_resyncing => never,
        }
    }

    /// If it fails, so will the lookup.
    async fn resync(&self) {
        if self.lookups.resyncs.take_turn() {
            let _ = timeout(BETWEEN_TRIES, self.send_resync()).await;
        }
    }

    async fn send_resync(&self) -> Result<(), String> {
        for _ in 0..TRIES {
            let stream = self.connect_for_lookup().await?;
            let headers = HeaderMap::from_iter([
                (headers::VIA.clone(), self.via.clone()),
                (grpc::TIMEOUT.clone(), grpc::timeout_value(TIME_TO_LIVE)),
            ]);
            let frame = Lookup::resync_frame(&self.place.namespace);
            let reply = (stream.send)(Method::Allocate, headers, frame).await;
            if !matches!(
                outcome::of_reply(reply, self.source(&stream.address)),
                Outcome::Empty
            ) {
                break;
            }
        }
        Ok(())
    }
}
