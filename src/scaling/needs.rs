//! The capacities that a selector needs of a Ready server, and whether a fleet's servers have them.
//!
//! A review has only totals, so one server with players would distort any figure for free seats. But no
//! server has more free seats, or a higher count, than its capacity.

use allocgate_api::pb;
use serde::{Deserialize, Serialize};

use super::{review::Report, sharing::Room};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Needs(Vec<(Room, i64)>);

impl Needs {
    pub fn of(selector: &pb::GameServerSelector) -> Self {
        let lists = (selector.lists.iter()).map(|(name, it)| (Room::list(name), it.min_available));
        let counters = (selector.counters.iter()).map(|(name, it)| {
            let least = it.min_available.saturating_add(it.min_count);
            (Room::counter(name), least)
        });
        Self(lists.chain(counters).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A fleet whose Ready servers have not been seen yet may meet any.
    pub fn may_be_met_by(&self, fleet: &Report) -> bool {
        fleet.ready_capacities.as_ref().is_none_or(|capacities| {
            (self.0.iter()).all(|(room, least)| capacities.get(room).is_some_and(|it| it >= least))
        })
    }
}

/// A review shows the capacities of Ready servers only if the fleet has Ready or Reserved servers, and
/// none that is starting. Otherwise this takes `ready_capacities` from the fleet's last report.
pub fn carry_over(report: &mut Report, last: Option<&Report>) {
    let known = last.and_then(|last| last.ready_capacities.as_ref());
    let status = &report.status;
    let started = status
        .ready_replicas
        .saturating_add(status.reserved_replicas);
    if started > 0 && started.saturating_add(status.allocated_replicas) >= status.replicas {
        return;
    }
    // A game may raise its capacities as it starts, so starting servers cannot lower the known ones.
    let seen = std::mem::replace(&mut report.ready_capacities, known.cloned());
    if let Some((known, seen)) = report.ready_capacities.as_mut().zip(seen) {
        let at_least_known = |(room, capacity): (Room, i64)| {
            let capacity = capacity.max(known.get(&room).copied().unwrap_or(0));
            (room, capacity)
        };
        *known = seen.into_iter().map(at_least_known).collect();
    }
}
