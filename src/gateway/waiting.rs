//! The lines of calls that wait for capacity, one for each set of selectors and clusters.

use std::{collections::HashMap, sync::Arc, time::Instant};

use parking_lot::Mutex;
use prometheus::{IntGauge, Registry};
use tokio::sync::Notify;

use super::admission::Permit;
use crate::{routing::WaitingLine, telemetry::register};

/// Only calls that ask to wait touch this lock.
pub struct Lines {
    lines: Mutex<HashMap<u64, WaitingLine<Arc<Notify>>>>,
    waiting: IntGauge,
    limit: usize,
}

/// Leaves the line when dropped.
pub struct Ticket<'a> {
    lines: &'a Lines,
    line: u64,
    number: u64,
    wake: Arc<Notify>,
    pub got_server: bool,
}

impl Lines {
    pub fn new(limit: usize, registry: &Registry) -> Self {
        let waiting = IntGauge::new(
            "allocgate_waiting_calls",
            "Calls in line under allocgate-wait.",
        );
        Self {
            lines: Mutex::default(),
            waiting: register(registry, waiting),
            limit,
        }
    }

    /// `None` when too many calls are waiting already.
    pub fn join(&self, line: u64, permit: &Permit<'_>) -> Option<Ticket<'_>> {
        let mut lines = self.lines.lock();
        if self.waiting.get() >= permit.part_of(self.limit) as i64 {
            return None;
        }
        self.waiting.inc();
        let wake = Arc::new(Notify::new());
        let number = lines.entry(line).or_default().join(wake.clone());
        Some(Ticket {
            lines: self,
            line,
            number,
            wake,
            got_server: false,
        })
    }
}

impl Ticket<'_> {
    fn with_line<T>(&self, visit: impl FnOnce(&mut WaitingLine<Arc<Notify>>) -> T) -> T {
        visit(self.lines.lines.lock().entry(self.line).or_default())
    }

    pub async fn turn(&self) {
        while !self.with_line(|line| line.has_turn(self.number)) {
            self.wake.notified().await;
        }
    }

    pub fn found_empty(&self) {
        self.with_line(|line| line.found_empty(Instant::now()));
    }

    pub fn is_freshly_empty(&self) -> bool {
        self.with_line(|line| line.is_freshly_empty(Instant::now()))
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.lines.lock();
        let line = lines.entry(self.line).or_default();
        line.leave(self.number, self.got_server);
        line.front().for_each(|(_, wake)| wake.notify_one());
        if line.is_empty() {
            lines.remove(&self.line);
        }
        self.lines.waiting.dec();
    }
}
