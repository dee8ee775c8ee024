//! The paths of the kinds of call that were seen lately, so that selectors are not matched against
//! every fleet for each call.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Seconds, fleets::Fleets, kind::Kind, path::Path};

const KEPT_FOR: Seconds = 60.0;
/// With more paths than this, only those in use are kept.
const MAX_IDLE: usize = 1024;

/// Each kind's path, with the time of its last use.
#[derive(Default)]
pub struct Paths(HashMap<Arc<Kind>, (Path, Seconds)>);

impl Paths {
    pub fn get(&mut self, now: Seconds, kind: &Arc<Kind>, fleets: &Fleets) -> &mut Path {
        let entry = self.0.entry(kind.clone());
        let (path, used) = entry.or_insert_with(|| (Path::new(kind.clone()), now));
        *used = now;
        path.follow(fleets);
        path
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn tidy(&mut self, now: Seconds) {
        let kept_for = if self.count() > MAX_IDLE {
            0.0
        } else {
            KEPT_FOR
        };
        self.0.retain(|_, (_, used)| now <= *used + kept_for);
    }
}
