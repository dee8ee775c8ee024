//! Which selectors a cluster has just had no server for.
//!
//! An empty answer takes as long as a full one, so calls go elsewhere first while one call a
//! second finds out whether the cluster has refilled.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const MAX_ENTRIES: usize = 256;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long an entry outlives its time, so that one call probes and not all of them at once.
const GRACE: Duration = Duration::from_secs(2);

/// Selectors are named by a hash, which is computed only if something is remembered.
#[derive(Debug, Default)]
pub struct EmptyMemory {
    in_use: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    entries: HashMap<u64, Entry>,
    all_stale_at: Option<Instant>,
}

#[derive(Debug)]
struct Entry {
    next_probe: Instant,
    stale_at: Instant,
}

impl EmptyMemory {
    pub fn remember(&self, selectors: u64, now: Instant, time: Duration) {
        if time.is_zero() {
            return;
        }
        let mut state = self.state.lock();
        if state.entries.len() >= MAX_ENTRIES && !state.entries.contains_key(&selectors) {
            let oldest = state.entries.iter().min_by_key(|(_, entry)| entry.stale_at);
            if let Some(key) = oldest.map(|(key, _)| *key) {
                state.entries.remove(&key);
            }
        }
        let entry = Entry {
            next_probe: now + time.min(PROBE_INTERVAL),
            stale_at: now + time + GRACE,
        };
        state.all_stale_at = state.all_stale_at.max(Some(entry.stale_at));
        state.entries.insert(selectors, entry);
        self.in_use.store(true, Relaxed);
    }

    pub fn forget(&self, selectors: impl FnOnce() -> u64) {
        if self.in_use.load(Relaxed) {
            let selectors = selectors();
            self.state.lock().entries.remove(&selectors);
        }
    }

    /// Whether this call should try other clusters first. The call that is told no is the probe.
    pub fn defers(&self, selectors: impl FnOnce() -> u64, now: Instant) -> bool {
        if !self.in_use.load(Relaxed) {
            return false;
        }
        let selectors = selectors();
        let mut state = self.state.lock();
        if state.all_stale_at.is_none_or(|at| now >= at) {
            *state = State::default();
            self.in_use.store(false, Relaxed);
        }
        let Some(entry) = state.entries.get_mut(&selectors) else {
            return false;
        };
        let probe_due = now >= entry.next_probe;
        if probe_due {
            entry.next_probe = now + PROBE_INTERVAL;
        }
        !probe_due && now < entry.stale_at
    }
}
