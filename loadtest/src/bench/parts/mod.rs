//! The measurements of `compare`. Each function returns one section of the report.

pub mod cpu;
pub mod empty;
pub mod failover;
pub mod features;
pub mod fleets;
pub mod h2load;
pub mod handshakes;
pub mod latency;
pub mod memory;
pub mod reload;
pub mod threads;
mod turns;

use std::{path::PathBuf, time::Duration};

use super::rig::Rig;
use crate::{
    error::Result,
    generator::{Bound, Plan, Summary},
};

pub struct Bench {
    pub rig: Rig,
    pub duration: Duration,
    pub rounds: usize,
    pub baseline: Option<PathBuf>,
}

impl Bench {
    fn closed_loop(&self) -> Plan {
        Plan::closed_loop(Bound::Time(self.duration))
    }

    /// Runs every subject once a round, each round starting one subject further on, so
    /// that none always goes first. Returns each subject's results in round order.
    async fn interleave<S, T>(
        &self,
        subjects: &[S],
        run: impl AsyncFn(&S) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds {
            for turn in 0..subjects.len() {
                let index = (round + turn) % subjects.len();
                results[index].push(run(&subjects[index]).await?);
            }
        }
        Ok(results)
    }

    async fn each_round<T>(&self, mut run: impl AsyncFnMut() -> Result<T>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for _ in 0..self.rounds {
            results.push(run().await?);
        }
        Ok(results)
    }
}

fn p50(run: &Summary) -> f64 {
    run.latency_ms.map_or(f64::NAN, |latency| latency.p50)
}

fn p99(run: &Summary) -> f64 {
    run.latency_ms.map_or(f64::NAN, |latency| latency.p99)
}

fn slowest(run: &Summary) -> f64 {
    run.latency_ms.map_or(f64::NAN, |latency| latency.max)
}

fn attempts_per_call(run: &Summary) -> f64 {
    run.attempts as f64 / run.allocated as f64
}
