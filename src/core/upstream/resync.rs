//! Makes Agones's allocator rebuild its cache of servers, so that "no server" can be believed.
//!
//! Agones takes a server out of that cache to write to it. If the write fails, as every write does while
//! the API server restarts, the server stays out until it next changes. Agones then tries again, and
//! answers "no server". The cache also lacks the servers that became Ready while Agones's watch was broken.
//! Agones has no call to mend this, but it rebuilds the cache whenever a request expires before its batch.
//! So a *resync* is a request for no server, with almost no time to live.
//!
//! A resync also puts back the servers that are being written, which makes other requests collide. So a
//! cluster whose writes are known to work gets as few as will do.

use std::time::Duration;

use allocgate_api::{Lookup, grpc, headers};
use futures_util::future::join_all;
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Method, Route, Stream, outcome};
use crate::routing::Outcome;

const TIME_TO_LIVE: Duration = Duration::from_millis(2);
/// A batch may begin within that time, and answer the request in place of letting it expire.
const TRIES: usize = 3;
/// Searches that want a resync at about the same time share it.
const LEAST_GAP: Duration = Duration::from_millis(50);
/// Agones tries a failed write five times, each in a later batch. This pause puts a resync between any
/// two, unless the operator has shortened the batch pause.
const BETWEEN_TRIES: Duration = Duration::from_millis(400);
/// A cluster that refuses calls gets a resync this often. Agones logs an error for each.
const WHILE_EMPTY: Duration = Duration::from_secs(30);

/// A route's latest resync. A new route counts as having had one.
pub(super) struct Resyncs(Mutex<Resync>);

struct Resync {
    at: Instant,
    /// When the route had last given a server by then, and so had written to one.
    served_at: Instant,
}

impl Default for Resyncs {
    fn default() -> Self {
        let (at, served_at) = (Instant::now(), Instant::now());
        Self(Mutex::new(Resync { at, served_at }))
    }
}

impl Resyncs {
    /// Says whether to send a resync now. None is needed if, since this search first missed, a write has
    /// worked and a resync has followed it: that resync has brought the server back for good.
    fn take_turn(&self, missing_since: Instant, served_at: Instant, gap: Duration) -> bool {
        let (mut latest, at) = (self.0.lock(), Instant::now());
        let is_due = latest.served_at <= missing_since && at >= latest.at + gap;
        if is_due {
            *latest = Resync { at, served_at };
        }
        is_due
    }
}

impl Route {
    /// Runs a request for a server that has been missing since that time, after a resync.
    ///
    /// If writes still fail, the request loses its server again. Further resyncs let Agones pick that server
    /// at each try, so that it ends with an error and not with a miss.
    pub async fn with_resyncs<T>(
        &self,
        missing_since: Instant,
        request: impl Future<Output = T>,
    ) -> T {
        self.resync(missing_since).await;
        let keep_resyncing = async {
            sleep(BETWEEN_TRIES).await;
            loop {
                tokio::join!(self.resync(missing_since), sleep(BETWEEN_TRIES));
            }
        };
        tokio::select! {
            biased;
            answer = request => answer,
            never = keep_resyncing => never,
        }
    }

    /// For an attempt that has just found no server. A hidden Ready server never changes by itself, and
    /// its fleet does not replace it, so it would stay hidden for good.
    pub(super) fn resync_now_and_then(&self, now: Instant) {
        let served_at = self.failures.stalls.served_at();
        if self.resyncs.take_turn(now, served_at, WHILE_EMPTY) {
            let route = self.clone();
            tokio::spawn(async move { timeout(BETWEEN_TRIES, route.resync_every_copy()).await });
        }
    }

    async fn resync(&self, missing_since: Instant) {
        let served_at = self.failures.stalls.served_at();
        if self.resyncs.take_turn(missing_since, served_at, LEAST_GAP) {
            let _ = timeout(BETWEEN_TRIES, self.resync_every_copy()).await;
        }
    }

    async fn resync_every_copy(&self) {
        for _ in 0..TRIES {
            let streams = self.stream_to_each_address().await;
            let outcomes = join_all(streams.into_iter().map(|it| self.send_resync(it))).await;
            if !outcomes.iter().any(|it| matches!(it, Outcome::Empty)) {
                return;
            }
        }
    }

    /// Each copy of the allocator has its own cache, and the next request may go to any.
    async fn stream_to_each_address(&self) -> Vec<Stream> {
        let (mut streams, mut rest) = (Vec::<Stream>::new(), self.allocator.clone().ok());
        while let Some(allocator) = rest
            && let Ok(stream) = allocator.connect().await
        {
            streams.push(stream);
            rest = allocator.without(streams.iter().map(|it| it.address.clone()).collect());
        }
        streams
    }

    async fn send_resync(&self, Stream { address, send }: Stream) -> Outcome {
        let headers = HeaderMap::from_iter([
            (headers::VIA.clone(), self.via.clone()),
            (grpc::TIMEOUT.clone(), grpc::timeout_value(TIME_TO_LIVE)),
        ]);
        let frame = Lookup::resync_frame(&self.place.namespace);
        let reply = send(Method::Allocate, headers, frame).await;
        outcome::of_reply(reply, self.source(&address))
    }
}
