//! What the calls of one kind add up to, on one replica or on all of them.

use std::{collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Seconds, kind::Kind};

/// Arrivals are counted over each of these spans, in seconds. A count over any other span is
/// interpolated.
pub const SPANS: [f64; 28] = [
    1., 2., 3., 4., 5., 6., 8., 10., 12., 16., 20., 24., 32., 40., 48., 64., 80., 96., 128., 160.,
    192., 256., 320., 384., 512., 640., 768., 1024.,
];
pub const LONGEST_SPAN: f64 = SPANS[SPANS.len() - 1];
/// Until calls that may share a server have been served, this many are taken to fill one.
const ASSUMED_SHARERS: f64 = 10.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Demand {
    pub kind: Arc<Kind>,
    pub waiting: u32,
    /// Parallel to [`SPANS`].
    pub arrivals: [u32; SPANS.len()],
    /// The age of the oldest arrival that is remembered.
    pub age: Seconds,
    /// For the latest calls, the stop that served each. `None`: it waited or was refused.
    pub endings: Vec<Option<usize>>,
    pub sharing: Sharing,
}

/// How calls that may share a server have been served lately.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sharing {
    pub calls: f64,
    pub new_servers: f64,
    /// Hashes of the latest new servers' names.
    pub latest: Vec<u32>,
}

impl Demand {
    /// Calls that arrived in the last `span` seconds.
    pub fn arrived_within(&self, span: f64) -> f64 {
        let mut shorter = (0.0, 0.0);
        for (known, count) in SPANS.into_iter().zip(self.arrivals.map(f64::from)) {
            if span <= known {
                return shorter.1 + (count - shorter.1) * (span - shorter.0) / (known - shorter.0);
            }
            shorter = (known, count);
        }
        shorter.1
    }

    /// The part of the latest calls that this stop served.
    pub fn served_by(&self, stop: usize) -> f64 {
        let served = self.endings.iter().filter(|ending| **ending == Some(stop));
        served.count() as f64 / self.endings.len().max(1) as f64
    }

    pub fn servers_per_call(&self) -> f64 {
        if !self.kind.shares {
            return 1.0;
        }
        let Sharing {
            calls,
            new_servers,
            latest,
        } = &self.sharing;
        // Each replica counts a server as new when it first meets it, so the repeats are taken out.
        let distinct = latest.iter().collect::<HashSet<_>>().len();
        let really_new = new_servers * distinct as f64 / latest.len().max(1) as f64;
        (really_new + 1.0) / (calls + ASSUMED_SHARERS)
    }

    /// Joins replicas' figures, kind by kind.
    pub fn sum(parts: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut sums = Vec::<Self>::new();
        let mut places = foldhash::HashMap::default();
        for part in parts {
            let place = *places.entry(part.kind.clone()).or_insert(sums.len());
            let Some(sum) = sums.get_mut(place) else {
                sums.push(part);
                continue;
            };
            sum.waiting = sum.waiting.saturating_add(part.waiting);
            for (total, count) in sum.arrivals.iter_mut().zip(part.arrivals) {
                *total = total.saturating_add(count);
            }
            sum.age = sum.age.max(part.age);
            sum.endings.extend(part.endings);
            sum.sharing.calls += part.sharing.calls;
            sum.sharing.new_servers += part.sharing.new_servers;
            sum.sharing.latest.extend(part.sharing.latest);
        }
        sums
    }
}
