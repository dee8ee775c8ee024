//! Divides demand among the fleets on which its calls would be placed. What one fleet cannot hold
//! passes to the next.

use std::collections::BTreeMap;

use super::{
    Seconds,
    demand::{Demand, LONGEST_SPAN},
    fleet::{Fleet, Fleets},
    forecast::forecast,
    kind::{Kind, Pool},
};

/// Whether new matches can be placed in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Open,
    Down,
    Drained,
}

/// All that a replica knows at one moment.
#[derive(Clone, Copy)]
pub struct World<'a> {
    pub now: Seconds,
    pub fleets: &'a Fleets,
    pub demand: &'a [Demand],
    pub access: &'a dyn Fn(&Pool) -> Access,
}

/// One fleet's part of the demand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub waiting_calls: f64,
    /// The servers needed for those calls.
    pub waiting: f64,
    /// The servers needed for the calls that will come within the fleet's horizon.
    pub coming: f64,
    /// The part of `coming` that is steady traffic, and no sudden rush.
    pub steady: f64,
    /// The part of `waiting` and `coming` that no fleet can hold. It stays with the first choice.
    pub unmet: f64,
    /// Whether some of the fleet's calls may share a server.
    pub is_shared: bool,
    /// Whether the fleet fails to deliver the servers asked of it.
    pub is_slow: bool,
}

/// The demand of one kind, and the places that it tries. The slots of one rung share the demand by
/// weight, and what they cannot hold passes to the next rung.
struct Flow<'a> {
    demand: &'a Demand,
    servers_per_call: f64,
    rungs: Vec<Vec<Slot>>,
    first_fleet: usize,
}

#[derive(Clone, Copy)]
struct Slot {
    /// The fleet's index, or `None` for a cluster in which no fleet that we know of matches.
    fleet: Option<usize>,
    weight: f64,
    /// The part of the latest calls that were served here.
    served: f64,
}

impl Kind {
    pub fn has_fleet(&self, fleets: &Fleets) -> bool {
        let mut reachable = self.stops.iter().flat_map(|s| fleets.in_pool(&s.pool));
        reachable.any(|(_, fleet)| {
            let mut selectors = self.selectors.iter();
            selectors.any(|selector| selector.matches(&fleet.report.limits.labels))
        })
    }
}

/// Returns one load for each of `world.fleets`. If a fleet is `asking`, forecasts cover its
/// horizon, and it is still asked for servers that it has been slow to deliver.
pub fn spread(world: World<'_>, asking: Option<usize>) -> Vec<Load> {
    let fleets = world.fleets.all();
    let horizons = Vec::from_iter(fleets.iter().map(|fleet| fleet.horizon()));
    let access = Vec::from_iter(fleets.iter().map(|fleet| (world.access)(fleet.id().0)));
    let flows = world.demand.iter();
    let mut flows = Vec::from_iter(flows.filter_map(|one| Flow::new(one, world.fleets, &access)));
    // Calls with few places to go get room first.
    flows.sort_by_cached_key(|flow| flow.slots().count());

    let mut loads = vec![Load::default(); fleets.len()];
    let mut serving = vec![0.0; fleets.len()];
    for flow in &flows {
        for (fleet, slot) in flow.slots().filter_map(|slot| Some((slot.fleet?, slot))) {
            serving[fleet] += slot.served * flow.servers_within(horizons[fleet]) / horizons[fleet];
            loads[fleet].is_shared |= flow.demand.kind.shares;
        }
    }
    let mut rooms = Vec::from_iter(fleets.iter().enumerate().map(|(at, fleet)| {
        let slow_delivery = fleet.slow_delivery(serving[at]);
        loads[at].is_slow = slow_delivery.is_some();
        if access[at] != Access::Open || !fleet.is_reporting(world.now) {
            return 0.0;
        }
        let lead = asking.map_or(0.0, |asking| horizons[asking] - horizons[at]);
        room(fleet, slow_delivery.filter(|_| asking != Some(at)), lead)
    }));

    for flow in &flows {
        let servers = f64::from(flow.demand.waiting) * flow.servers_per_call;
        for (fleet, part, is_unmet) in flow.pour(servers, &mut rooms, |_| 1.0, 0.0) {
            loads[fleet].waiting += part;
            loads[fleet].waiting_calls += part / flow.servers_per_call;
            loads[fleet].unmet += if is_unmet { part } else { 0.0 };
        }
    }
    // One forecast is made for all calls that share a first choice, because one kind alone may have
    // too few calls.
    let mut groups = BTreeMap::<usize, Vec<&Flow>>::new();
    for flow in &flows {
        groups.entry(flow.first_fleet).or_default().push(flow);
    }
    for (first_fleet, group) in groups {
        let span = horizons[asking.unwrap_or(first_fleet)].min(LONGEST_SPAN / 2.0);
        let within = |spans| group.iter().map(|f| f.servers_within(spans * span)).sum();
        let age = group.iter().fold(0.0, |age, f| f.demand.age.max(age));
        let forecast = forecast(within, age / span, LONGEST_SPAN / span);
        let factor = forecast.calls / within(1.0).max(f64::MIN_POSITIVE);
        for flow in &group {
            let rate = factor * flow.servers_within(span) / span;
            for (fleet, part, is_unmet) in flow.pour(rate, &mut rooms, |at| horizons[at], rate) {
                loads[fleet].coming += part;
                loads[fleet].steady += part * forecast.steadiness;
                loads[fleet].unmet += if is_unmet { part } else { 0.0 };
            }
        }
    }
    loads
}

/// How many servers the fleet can hold beyond those in use, `lead` seconds from now.
fn room(fleet: &Fleet, slow_delivery: Option<f64>, lead: Seconds) -> f64 {
    let last = fleet.last();
    let in_use = last.taken + fleet.growth() * lead.max(0.0);
    // A slow fleet's servers come in clumps, as its matches end, so only half of them are counted
    // on.
    let deliverable =
        slow_delivery.map_or(f64::MAX, |rate| last.ready + rate * fleet.horizon() / 2.0);
    (f64::from(fleet.report.limits.max) - in_use).clamp(0.0, deliverable)
}

impl<'a> Flow<'a> {
    /// `None` if no fleet could serve it.
    fn new(demand: &'a Demand, fleets: &Fleets, access: &[Access]) -> Option<Self> {
        let kind = &demand.kind;
        let mut rungs = BTreeMap::<(usize, usize), Vec<Slot>>::new();
        for (position, stop) in kind.stops.iter().enumerate() {
            let (weight, served) = (stop.weight as f64, demand.served_by(position));
            let mut by_selector = BTreeMap::<usize, Vec<usize>>::new();
            for (at, fleet) in fleets.in_pool(&stop.pool) {
                let mut selectors = kind.selectors.iter();
                if let Some(first) = selectors.position(|s| s.matches(&fleet.report.limits.labels))
                    && access[at] != Access::Drained
                {
                    by_selector.entry(first).or_default().push(at);
                }
            }
            if by_selector.is_empty() {
                rungs.entry((stop.tier, 0)).or_default().push(Slot {
                    fleet: None,
                    weight,
                    served,
                });
            }
            for (rank, (selector, matching)) in by_selector.into_iter().enumerate() {
                let step = if kind.by_selector { selector } else { rank };
                let among = matching.len() as f64;
                let slots = matching.into_iter().map(|at| Slot {
                    fleet: Some(at),
                    weight: weight / among,
                    served: if rank == 0 { served / among } else { 0.0 },
                });
                rungs.entry((stop.tier, step)).or_default().extend(slots);
            }
        }
        Some(Self {
            demand,
            servers_per_call: demand.servers_per_call(),
            first_fleet: rungs.values().flatten().find_map(|slot| slot.fleet)?,
            rungs: rungs.into_values().collect(),
        })
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.rungs.iter().flatten()
    }

    fn servers_within(&self, span: Seconds) -> f64 {
        self.demand.arrived_within(span) * self.servers_per_call
    }

    /// Divides `amount` among the slots, rung by rung. Returns each fleet's part in servers, and
    /// whether that part is unmet. One unit of `amount` takes `size(fleet)` servers. A cluster
    /// without a known fleet holds as much of `rate` as it is seen to serve.
    fn pour(
        &self,
        mut amount: f64,
        rooms: &mut [f64],
        size: impl Fn(usize) -> f64,
        rate: f64,
    ) -> Vec<(usize, f64, bool)> {
        let mut parts = Vec::new();
        let holds = |slot: &Slot, rooms: &[f64]| {
            slot.fleet
                .map_or(slot.served * rate, |at| rooms[at].max(0.0) / size(at))
        };
        for rung in &self.rungs {
            if amount <= 0.0 {
                break;
            }
            // The slots that fill up soonest go first, so that the others share what those leave.
            let mut slots = rung.clone();
            let depth = |slot: &Slot| holds(slot, rooms) / slot.weight;
            slots.sort_by(|a, b| depth(a).total_cmp(&depth(b)));
            let mut weight: f64 = slots.iter().map(|slot| slot.weight).sum();
            for slot in slots {
                let part = holds(&slot, rooms).min(amount * (slot.weight / weight).min(1.0));
                (amount, weight) = (amount - part, weight - slot.weight);
                if let Some(at) = slot.fleet {
                    rooms[at] -= part * size(at);
                    parts.push((at, part * size(at), false));
                }
            }
        }
        if amount > 1e-9 {
            let holds_first = |rung: &&Vec<Slot>| rung.iter().any(|slot| slot.fleet.is_some());
            let first = self.rungs.iter().find(holds_first).into_iter().flatten();
            let first = first.filter_map(|slot| Some((slot.fleet?, slot.weight)));
            let total: f64 = first.clone().map(|(_, weight)| weight).sum();
            parts.extend(first.map(|(at, weight)| (at, amount * weight / total * size(at), true)));
        }
        parts
    }
}
