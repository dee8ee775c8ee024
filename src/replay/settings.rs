//! The webhook's query, and the cluster that it is tried on.

use std::time::Duration;

use allocgate_scaling::LoneFleet;

/// Agones keeps replicas in 32 signed bits.
const NO_LIMIT: u32 = i32::MAX as u32;

/// A Fleet's `scheduling`, which decides the servers that a scale-down deletes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheduling {
    Packed,
    Distributed,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub max: Option<u32>,
    pub min: u32,
    pub buffer: u32,
    pub startup: Duration,
    pub at_once: Option<f64>,
    pub seats: Option<u32>,
    pub sync: Duration,
    pub scheduling: Scheduling,
    /// How long a call waits for a server before it gives up.
    pub wait: Duration,
}

impl Settings {
    /// Refuses what the webhook would refuse.
    pub fn check(&self) -> Result<(), String> {
        self.rule().map(drop)
    }

    pub(crate) fn rule(&self) -> Result<LoneFleet, String> {
        LoneFleet::new(&self.query(self.limit()))
    }

    pub(crate) fn limit(&self) -> u32 {
        self.max.unwrap_or(NO_LIMIT)
    }

    /// The query of the webhook's URL, with this `max`.
    pub(crate) fn query(&self, max: u32) -> String {
        let pairs = [
            Some(format!("max={max}")),
            (self.min > 0).then(|| format!("min={}", self.min)),
            (self.buffer > 0).then(|| format!("buffer={}", self.buffer)),
            Some(format!("startup={}s", self.startup.as_secs_f64())),
            self.at_once.map(|share| format!("at-once={share}")),
            self.seats.map(|seats| format!("seats={seats}")),
        ];
        Vec::from_iter(pairs.into_iter().flatten()).join("&")
    }
}
