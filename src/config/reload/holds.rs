//! Edits that are held back because they may not be complete, for the log and the status page.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

/// Maps each hold's number to its reason and its end. A hold that lasts until a writer closes its
/// file has no end.
static HOLDS: Mutex<BTreeMap<u64, (String, Option<Instant>)>> = Mutex::new(BTreeMap::new());

/// A hold is listed until it ends or is dropped.
pub struct Hold {
    number: u64,
    until: Option<Instant>,
}

impl Hold {
    pub fn while_open(path: &Path) -> Self {
        let why = "a program is still writing it; it loads once that closes it";
        Self::begin(format!("{}: {why}", path.display()), None)
    }

    pub fn begin(why: String, until: Option<Instant>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        HOLDS.lock().insert(number, (why.clone(), until));
        tracing::info!(why, "an edit is held back");
        Self { number, until }
    }

    pub fn is_over(&self) -> bool {
        has_passed(self.until)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        HOLDS.lock().remove(&self.number);
    }
}

fn has_passed(until: Option<Instant>) -> bool {
    until.is_some_and(|until| until <= Instant::now())
}

pub fn held_edits() -> Vec<String> {
    let holds = HOLDS.lock();
    let running = holds.values().filter(|(_, until)| !has_passed(*until));
    running.map(|(why, _)| why.clone()).collect()
}

/// The first end of a hold after `time`. No file event announces it.
pub fn next_end_after(time: Instant) -> Option<Instant> {
    let holds = HOLDS.lock();
    let ends = holds.values().filter_map(|(_, until)| *until);
    ends.filter(|until| *until > time).min()
}
