//! One route's latest failures. They say in what order to try the [`ways`](super::ways) to a server,
//! and whether its misses can be believed.
//!
//! Breakers do not show these, because they count only attempts. An endpoint that passes its health
//! checks can still fail lookups, or be able to read but not to write.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use tokio::time::Instant;

use super::{outages::Outages, stalls::Stalls};
use crate::routing::timing::TWO_BATCHES;

/// A healthy allocator may be silent for a whole batch, and then for a write.
const HEALTHY_SILENCE: Duration = Duration::from_millis(800);

/// Requests that succeed take no lock.
#[derive(Default)]
pub struct Failures {
    /// Any success clears this.
    latest: ArcSwapOption<Failed>,
    /// A read that succeeds does not clear this.
    has_failed_a_write: AtomicBool,
    pub stalls: Stalls,
    pub outages: Outages,
}

struct Failed {
    at: Instant,
    was_slow: bool,
}

/// What a request does to its server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

impl Failures {
    pub(super) fn latest(&self) -> Option<Instant> {
        self.latest.load().as_ref().map(|latest| latest.at)
    }

    pub fn has_failed_a_write(&self) -> bool {
        self.has_failed_a_write.load(Relaxed)
    }

    pub fn forget_writes(&self) {
        self.has_failed_a_write.store(false, Relaxed);
    }

    pub(super) fn failed(&self, access: Access, sent_at: Instant) {
        self.failed_after(access, sent_at, sent_at.elapsed());
    }

    /// `silence` is how long the request was open. For a cancelled request, that is less than the time
    /// since `sent_at`, because it is blamed only once it would have been overdue.
    pub(super) fn failed_after(&self, access: Access, sent_at: Instant, silence: Duration) {
        let (at, was_slow) = (Instant::now(), sent_at.elapsed() >= TWO_BATCHES);
        self.latest.store(Some(Failed { at, was_slow }.into()));
        (self.has_failed_a_write).fetch_or(access == Access::Write, Relaxed);
        // A stall is forgotten as soon as the cluster gives a server. An outage is remembered for two
        // minutes, so a request that was cancelled early must not count as one.
        if self.stalls.got_no_answer(sent_at) && silence > HEALTHY_SILENCE {
            self.outages.note_failure(sent_at);
        }
    }

    /// Agones gives the same error for five lost races as for five writes that did not reach the API
    /// server. But in a race, some other request gets a server.
    pub(super) fn could_not_write(&self, sent_at: Instant) {
        if self.stalls.served_at() <= sent_at {
            self.outages.note_failure(sent_at);
        }
    }

    /// An answer without a server has written nothing, so it clears no failed write.
    pub(super) fn got_an_answer(&self) {
        if self.latest().is_some() {
            self.latest.store(None);
        }
    }

    pub(super) fn got_a_server(&self, access: Access, now: Instant) {
        self.got_an_answer();
        self.stalls.got_a_server(now);
        if access == Access::Write && self.has_failed_a_write() {
            self.forget_writes();
        }
    }

    /// For a route that is retired. If it fails quickly, it costs little to ask it first once more.
    pub(super) fn keep_only_if_slow(&self) {
        (self.latest).rcu(|latest| latest.clone().filter(|it| it.was_slow));
    }
}
