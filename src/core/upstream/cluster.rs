//! What we know of one `clusterName`, whichever policies lead to it.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU8, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    time::{Instant, SystemTime},
};

use allocgate_telemetry::ClusterMetrics;
use http::HeaderValue;
use parking_lot::Mutex;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use tokio::sync::Notify;

use crate::routing::{Breaker, EmptyMemory, Pace, ServedMemory};

/// Above an address's, so that one bad endpoint drops out before its cluster does.
const FAILURES_TO_OPEN: u32 = 5;

pub struct Cluster {
    pub name: String,
    /// The name as `allocgate-cluster` carries it.
    pub header: HeaderValue,
    pub metrics: Arc<ClusterMetrics>,
    pub empties: EmptyMemory,
    /// Only for requests that may share a server.
    pub served: ServedMemory,
    pub pace: Pace,
    share_turn: AtomicU8,
    pub(super) breaker: Breaker,
    /// Its last failure was silence, which makes asking again costly.
    hanging: AtomicBool,
    last_error: Mutex<Option<(SystemTime, String)>>,
    seated: AtomicU32,
    seat_freed: Notify,
}

/// One attempt's place under `allocgate.dev/max-in-flight`.
pub struct Seat(Arc<Cluster>);

impl Cluster {
    pub(super) fn new(name: &str, metrics: Arc<ClusterMetrics>) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            header: Self::header_for(name),
            metrics,
            empties: EmptyMemory::default(),
            served: ServedMemory::default(),
            pace: Pace::new(Instant::now()),
            share_turn: AtomicU8::new(fastrand::u8(..)),
            breaker: Breaker::new(FAILURES_TO_OPEN),
            hanging: AtomicBool::new(false),
            last_error: Mutex::default(),
            seated: AtomicU32::new(0),
            seat_freed: Notify::new(),
        })
    }

    pub fn header_for(name: &str) -> HeaderValue {
        let encoded = utf8_percent_encode(name.trim(), CONTROLS).to_string();
        HeaderValue::try_from(encoded).expect("only printable ASCII is left")
    }

    /// Which label of the ring the next request that may share a server takes.
    pub fn next_turn(&self) -> u8 {
        self.share_turn.fetch_add(1, Relaxed)
    }

    /// It has failed so many calls in a row that they go elsewhere.
    pub fn is_shunned(&self) -> bool {
        self.breaker.is_failing(Instant::now())
    }

    pub fn is_hanging(&self) -> bool {
        self.hanging.load(Relaxed)
    }

    /// The last attempt that failed through the cluster's fault, and when.
    pub fn last_error(&self) -> Option<(SystemTime, String)> {
        self.last_error.lock().clone()
    }

    pub(super) fn note_error(&self, error: &str) {
        *self.last_error.lock() = Some((SystemTime::now(), error.to_owned()));
    }

    pub(super) fn succeeded(&self) {
        if self.breaker.succeeded() {
            tracing::info!(cluster = self.name, "cluster answers calls again");
        }
    }

    pub(super) fn failed(&self, now: Instant, hanging: bool) {
        self.hanging.store(hanging, Relaxed);
        if self.breaker.failed(now) {
            tracing::warn!(
                cluster = self.name,
                hanging,
                "cluster keeps failing calls; sending them elsewhere"
            );
        }
    }

    pub(super) fn has_seat(&self, limit: u32) -> bool {
        self.seated.load(Acquire) < limit
    }

    pub(super) fn take_seat(self: &Arc<Self>, limit: u32) -> Option<Seat> {
        let more = |seated| (seated < limit).then_some(seated + 1);
        self.seated.fetch_update(AcqRel, Acquire, more).ok()?;
        Some(Seat(self.clone()))
    }

    pub(super) async fn wait_for_seat(self: &Arc<Self>, limit: u32) -> Seat {
        loop {
            let mut freed = std::pin::pin!(self.seat_freed.notified());
            freed.as_mut().enable();
            if let Some(seat) = self.take_seat(limit) {
                return seat;
            }
            freed.await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.seated.fetch_sub(1, AcqRel);
        self.0.seat_freed.notify_one();
    }
}
