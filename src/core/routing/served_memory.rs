//! Which selectors a cluster has just had a server for.

use std::time::Instant;

use parking_lot::Mutex;

use super::timing::PATIENCE;

/// Selectors are named by a hash. Two that fall on one slot push each other out.
#[derive(Debug, Default)]
pub struct ServedMemory(Mutex<[Option<(u64, Instant)>; 32]>);

impl ServedMemory {
    pub fn remember(&self, selectors: u64, now: Instant) {
        let mut slots = self.0.lock();
        let at = selectors as usize % slots.len();
        slots[at] = Some((selectors, now));
    }

    /// Whether that was within the last two batches.
    pub fn has_served(&self, selectors: u64, now: Instant) -> bool {
        let slots = self.0.lock();
        slots[selectors as usize % slots.len()]
            .is_some_and(|(served, at)| served == selectors && now < at + PATIENCE)
    }
}
