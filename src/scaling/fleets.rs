//! Every fleet that is known, by its pool and name.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::{Seconds, fleet::Fleet, kind::Pool, needs, review::Report};

pub const MAX_FLEETS: usize = 4096;
pub const MAX_FLEETS_IN_POOL: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error(
    "too many fleets; the limits are {MAX_FLEETS_IN_POOL} in one namespace of a cluster, and {MAX_FLEETS} in all"
)]
pub struct TooManyFleets;

/// A fleet's number holds until the next [`generation`](Self::generation).
#[derive(Default)]
pub struct Fleets {
    all: Vec<Fleet>,
    numbers: BTreeMap<Pool, BTreeMap<String, usize>>,
    generation: u64,
    capacity_changes: u64,
}

impl Fleets {
    /// It changes whenever a selector may have come to match other fleets.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// How often a fleet's Ready servers have been seen with other capacities than before.
    pub fn capacity_changes(&self) -> u64 {
        self.capacity_changes
    }

    pub fn all(&self) -> &[Fleet] {
        &self.all
    }

    pub fn all_mut(&mut self) -> &mut [Fleet] {
        &mut self.all
    }

    /// By pool, and then by name.
    pub fn sorted(&self) -> impl Iterator<Item = &Fleet> {
        let numbers = self.numbers.values().flat_map(BTreeMap::values);
        numbers.map(|number| &self.all[*number])
    }

    pub fn in_pool(&self, pool: &Pool) -> impl Iterator<Item = usize> {
        let pool = self.numbers.get(pool);
        pool.into_iter().flat_map(BTreeMap::values).copied()
    }

    pub fn find(&self, pool: &Pool, name: &str) -> Option<usize> {
        self.numbers.get(pool)?.get(name).copied()
    }

    /// If there is no room, the pool's silent fleets make way.
    pub fn add(&mut self, now: Seconds, fleet: Fleet) -> Result<usize, TooManyFleets> {
        let pool = &fleet.report.pool;
        let is_full = |fleets: &Self| {
            fleets.all.len() >= MAX_FLEETS || fleets.in_pool(pool).count() >= MAX_FLEETS_IN_POOL
        };
        if is_full(self) {
            self.retain(|other| other.report.pool != *pool || other.is_reporting(now));
            if is_full(self) {
                return Err(TooManyFleets);
            }
        }
        self.all.push(fleet);
        self.index(self.all.len() - 1);
        self.generation += 1;
        Ok(self.all.len() - 1)
    }

    /// Prepares a known fleet's next report.
    pub fn follow(&mut self, number: usize, mut report: Report) -> Arc<Report> {
        let known = &self.all[number].report;
        if known.limits.labels != report.limits.labels || known.fleet_labels != report.fleet_labels
        {
            self.generation += 1;
        }
        // An empty fleet reports no capacities. Its next servers will be like its last, unless its count
        // of allocations shows that it has been created again.
        let is_same_fleet = report.status.allocations >= known.status.allocations;
        if report.status.replicas == 0 && is_same_fleet {
            report.capacities.clone_from(&known.capacities);
        }
        needs::carry_over(&mut report, is_same_fleet.then_some(&**known));
        self.capacity_changes += u64::from(report.ready_capacities != known.ready_capacities);
        Arc::new(report)
    }

    pub fn retain(&mut self, keep: impl Fn(&Fleet) -> bool) {
        let before = self.all.len();
        self.all.retain(keep);
        if self.all.len() < before {
            self.numbers.clear();
            (0..self.all.len()).for_each(|number| self.index(number));
            self.generation += 1;
        }
    }

    fn index(&mut self, number: usize) {
        let Report { pool, name, .. } = &*self.all[number].report;
        let pool = self.numbers.entry(pool.clone()).or_default();
        pool.insert(name.clone(), number);
    }
}

impl Index<usize> for Fleets {
    type Output = Fleet;

    fn index(&self, number: usize) -> &Fleet {
        &self.all[number]
    }
}

impl IndexMut<usize> for Fleets {
    fn index_mut(&mut self, number: usize) -> &mut Fleet {
        &mut self.all[number]
    }
}
