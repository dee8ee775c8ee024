//! The calls that wait for capacity: how many may, their lines, and how one is woken.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Wake, Waker},
};

use allocgate_telemetry::register;
use parking_lot::Mutex;
use prometheus::{IntGauge, Registry};
use tokio::sync::Notify;

use super::admission::Permit;
use crate::routing::Lines;

pub struct Waiters {
    /// Only calls that ask to wait touch this lock.
    pub lines: Mutex<Lines>,
    count: IntGauge,
    in_line: AtomicU64,
    limit: usize,
}

/// Counts as one waiting call until it is dropped.
pub struct Waiter<'a> {
    all: &'a Waiters,
    is_in_line: bool,
    bell: Arc<Bell>,
}

struct Bell(Notify);

impl Waiters {
    pub fn new(limit: usize, registry: &Registry) -> Self {
        let count = IntGauge::new(
            "allocgate_waiting_calls",
            "Calls in line under allocgate-wait.",
        );
        Self {
            lines: Mutex::default(),
            count: register(registry, count),
            in_line: AtomicU64::new(0),
            limit,
        }
    }

    /// Those that have found no server. The others may yet be served at once.
    pub fn in_line(&self) -> u64 {
        self.in_line.load(Relaxed)
    }

    /// `None` when too many calls are waiting already.
    pub fn admit(&self, permit: &Permit<'_>) -> Option<Waiter<'_>> {
        let _one_at_a_time = self.lines.lock();
        (self.count.get() < permit.part_of(self.limit) as i64).then(|| {
            self.count.inc();
            Waiter {
                all: self,
                is_in_line: false,
                bell: Arc::new(Bell(Notify::new())),
            }
        })
    }
}

impl Waiter<'_> {
    pub fn count_as_in_line(&mut self) {
        if !std::mem::replace(&mut self.is_in_line, true) {
            self.all.in_line.fetch_add(1, Relaxed);
        }
    }

    pub fn waker(&self) -> Waker {
        self.bell.clone().into()
    }

    pub fn woken(&self) -> impl Future<Output = ()> {
        self.bell.0.notified()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.all.count.dec();
        self.all.in_line.fetch_sub(self.is_in_line.into(), Relaxed);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
