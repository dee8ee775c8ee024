//! What we know of one `clusterName`, whichever policies lead to it.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU8, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    time::SystemTime,
};

use allocgate_telemetry::ClusterMetrics;
use http::HeaderValue;
use parking_lot::Mutex;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use tokio::{sync::Notify, time::Instant};

use crate::routing::{Availability, Breaker, Pace};

/// A cluster's breaker takes more failures to open than an address's, so that one bad endpoint
/// drops out before its whole cluster does.
const FAILURES_TO_OPEN: u32 = 5;

pub struct Cluster {
    pub name: String,
    /// The name as `allocgate-cluster` carries it.
    pub header: HeaderValue,
    pub metrics: Arc<ClusterMetrics>,
    pub availability: Arc<Availability>,
    pub pace: Pace,
    share_label: AtomicU8,
    pub(super) breaker: Breaker,
    /// Whether its last failure was a timeout. Asking such a cluster again costs a call seconds,
    /// while a quick error costs it little.
    hanging: AtomicBool,
    last_error: Mutex<Option<(SystemTime, String)>>,
    in_flight: AtomicU32,
    permit_freed: Notify,
}

/// The right to one request under `allocgate.dev/max-in-flight`.
pub struct InFlightPermit(Arc<Cluster>);

impl Cluster {
    pub(super) fn new(name: &str, metrics: Arc<ClusterMetrics>) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            header: Self::header_for(name),
            metrics,
            availability: Arc::new(Availability::new(Instant::now())),
            pace: Pace::new(Instant::now()),
            share_label: AtomicU8::new(fastrand::u8(..)),
            breaker: Breaker::new(FAILURES_TO_OPEN),
            hanging: AtomicBool::new(false),
            last_error: Mutex::default(),
            in_flight: AtomicU32::new(0),
            permit_freed: Notify::new(),
        })
    }

    pub fn header_for(name: &str) -> HeaderValue {
        let encoded = utf8_percent_encode(name.trim(), CONTROLS).to_string();
        HeaderValue::try_from(encoded).expect("only printable ASCII is left")
    }

    /// Which of the `allocgate.dev/share-N` labels the next backfill or join takes.
    pub fn next_share_label(&self) -> u8 {
        self.share_label.fetch_add(1, Relaxed)
    }

    /// Whether the cluster has failed so many calls in a row that new ones go elsewhere.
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

    pub(super) fn has_permit(&self, limit: u32) -> bool {
        self.in_flight.load(Acquire) < limit
    }

    pub(super) fn try_permit(self: &Arc<Self>, limit: u32) -> Option<InFlightPermit> {
        let more = |in_flight| (in_flight < limit).then_some(in_flight + 1);
        self.in_flight.fetch_update(AcqRel, Acquire, more).ok()?;
        Some(InFlightPermit(self.clone()))
    }

    pub(super) async fn permit(self: &Arc<Self>, limit: u32) -> InFlightPermit {
        loop {
            let mut freed = std::pin::pin!(self.permit_freed.notified());
            freed.as_mut().enable();
            if let Some(permit) = self.try_permit(limit) {
                return permit;
            }
            freed.await;
        }
    }
}

impl Drop for InFlightPermit {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, AcqRel);
        self.0.permit_freed.notify_one();
    }
}
