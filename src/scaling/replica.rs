//! What one replica knows: its own calls, every fleet, and what the other replicas last said.

use std::{cmp::Reverse, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    demand::Demand,
    fleet::{Fleet, Fleets},
    kind::{Kind, Pool},
    ledger::{Entry, Ledger, Try},
};

/// A replica that has said nothing for this long is taken to be dead.
pub const SHARE_LIFETIME: Seconds = 5.0;
pub const MAX_FLEETS: usize = 4096;
pub const MAX_FLEETS_IN_POOL: usize = 256;
/// These limits keep a share small, however many kinds there are.
const MAX_SHARED_KINDS: usize = 512;
const MAX_SHARED_STOPS: usize = 4096;

#[derive(Default)]
pub struct Replica {
    pub ledger: Ledger,
    pub fleets: Arc<Fleets>,
    /// The fleets whose latest review came to this replica.
    reviewed: Fleets,
    /// Each other replica's demand, and when it was written.
    others: Vec<(Seconds, Vec<Demand>)>,
}

/// What a replica tells the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    /// When the share was written. This and the fleets' times are by the writer's clock.
    now: Seconds,
    demand: Vec<Demand>,
    tries: Vec<Try>,
    fleets: Vec<Arc<Fleet>>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "too many fleets; the limits are {MAX_FLEETS_IN_POOL} in one namespace of a cluster, and {MAX_FLEETS} in all"
)]
pub struct TooManyFleets;

impl Replica {
    pub fn arrive(&mut self, now: Seconds, kind: Kind, key: Option<u64>) -> Entry {
        (self.ledger).arrive(now, kind, key, |kind| kind.has_fleet(&self.fleets))
    }

    /// The demand of all live replicas together.
    pub fn demand(&mut self, now: Seconds) -> Vec<Demand> {
        self.others.retain(|(at, _)| now < at + SHARE_LIFETIME);
        let others = self.others.iter().flat_map(|(_, demand)| demand).cloned();
        Demand::sum(self.ledger.demand(now).into_iter().chain(others))
    }

    /// Keeps a fleet that this replica has answered.
    pub fn record(&mut self, now: Seconds, fleet: Fleet) -> Result<(), TooManyFleets> {
        let fleet = Arc::new(fleet);
        self.put(now, fleet.clone())?;
        self.reviewed.put(fleet);
        Ok(())
    }

    /// Drops the fleets that have long been silent, or whose pool is no longer `known`.
    pub fn tidy(&mut self, now: Seconds, known: impl Fn(&Pool) -> bool) {
        Arc::make_mut(&mut self.fleets)
            .retain(|fleet| !fleet.is_forgotten(now) && known(fleet.id().0));
        self.reviewed.retain(|own| {
            let current = self.fleets.get(own.id());
            current.is_some_and(|current| std::ptr::eq(current, own))
        });
    }

    pub fn share(&mut self, now: Seconds) -> Share {
        let mut demand = self.ledger.demand(now);
        demand.sort_by_cached_key(|one| {
            Reverse((one.kind.has_fleet(&self.fleets), one.waiting, one.arrivals))
        });
        demand.truncate(MAX_SHARED_KINDS);
        let mut stops = 0;
        demand.retain(|one| {
            stops += one.kind.stops.len();
            stops <= MAX_SHARED_STOPS
        });
        Share {
            now,
            demand,
            tries: self.ledger.news(now),
            fleets: self.reviewed.all().to_vec(),
        }
    }

    /// Takes every other replica's share, each with its age.
    pub fn hear(&mut self, now: Seconds, shares: impl Iterator<Item = (Seconds, Share)>) {
        self.others.clear();
        for (age, share) in shares {
            self.ledger.hear(&share.tries);
            self.others.push((now - age, share.demand));
            for mut fleet in share.fleets.into_iter().filter(|fleet| fleet.is_whole()) {
                let own = self.fleets.get(fleet.id());
                if own.is_none_or(|own| own.reviews < fleet.reviews) {
                    Arc::make_mut(&mut fleet).shift(now - age - share.now);
                    let _ = self.put(now, fleet);
                }
            }
        }
    }

    fn put(&mut self, now: Seconds, fleet: Arc<Fleet>) -> Result<(), TooManyFleets> {
        let (fleets, pool) = (Arc::make_mut(&mut self.fleets), fleet.id().0);
        let is_full = |fleets: &Fleets| {
            fleets.all().len() >= MAX_FLEETS || fleets.in_pool(pool).count() >= MAX_FLEETS_IN_POOL
        };
        if fleets.get(fleet.id()).is_none() && is_full(fleets) {
            fleets.retain(|other| other.id().0 != pool || other.is_reporting(now));
            if is_full(fleets) {
                return Err(TooManyFleets);
            }
        }
        fleets.put(fleet);
        Ok(())
    }
}
