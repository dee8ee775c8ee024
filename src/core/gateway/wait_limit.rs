//! Limits how many calls may be waiting, whether for a server or behind another call.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use allocgate_api::Failure;
use allocgate_telemetry::register;
use prometheus::{IntGauge, Registry};

use super::admission::Permit;

pub struct WaitLimit {
    limit: usize,
    count: AtomicUsize,
    gauge: IntGauge,
    queueing: AtomicU64,
}

/// Counts as one waiting call until it is dropped.
pub struct WaitPermit<'a> {
    all: &'a WaitLimit,
    is_queueing: bool,
}

impl WaitLimit {
    pub fn new(limit: usize, registry: &Registry) -> Self {
        let gauge = IntGauge::new(
            "allocgate_waiting_calls",
            "Calls that wait under allocgate-wait, or behind another call for the same key or server.",
        );
        Self {
            limit,
            count: AtomicUsize::new(0),
            gauge: register(registry, gauge),
            queueing: AtomicU64::new(0),
        }
    }

    /// The calls that have found no server. The others may yet be served at once.
    pub fn queueing(&self) -> u64 {
        self.queueing.load(Relaxed)
    }

    /// `None` when too many calls are waiting already.
    pub fn admit(&self, permit: &Permit<'_>) -> Option<WaitPermit<'_>> {
        let limit = permit.part_of(self.limit);
        let one_more = |count| (count < limit).then_some(count + 1);
        self.count.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        self.gauge.inc();
        Some(WaitPermit {
            all: self,
            is_queueing: false,
        })
    }

    /// For a call that may turn out not to wait at all. The function says whether the call may wait.
    /// From its first yes until it is dropped, the call counts as waiting.
    pub fn admit_on_first_need(&self, permit: &Permit<'_>) -> impl FnMut() -> bool {
        let mut admitted = None;
        move || {
            admitted = admitted.take().or_else(|| self.admit(permit));
            admitted.is_some()
        }
    }
}

/// For a call that cannot wait behind another.
pub fn no_room_to_wait() -> Failure {
    Failure::busy(
        "an earlier call for the same idempotency-key or server is still running, and too many calls are waiting already; call again",
    )
}

impl WaitPermit<'_> {
    pub fn count_as_queueing(&mut self) {
        if !std::mem::replace(&mut self.is_queueing, true) {
            self.all.queueing.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for WaitPermit<'_> {
    fn drop(&mut self) {
        self.all.gauge.dec();
        self.all.count.fetch_sub(1, Relaxed);
        if self.is_queueing {
            self.all.queueing.fetch_sub(1, Relaxed);
        }
    }
}
