//! Lays waiting calls on the fleets that have room for them, and passes on the part of each
//! fleet's forecast that it cannot hold.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{
    Seconds,
    fleet::{Access, Fleet},
    fleets::Fleets,
    kind::Kind,
    others::has_unheard_calls,
    path::{Path, Place},
    paths::Paths,
};

/// What a fleet is asked for beside its own forecast.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub waiting_calls: f64,
    /// The servers needed for those calls, and for callers that keep retrying.
    pub waiting: f64,
    /// Its part of the forecasts that earlier fleets cannot hold.
    pub overflow: f64,
    /// The overflow of the fleets whose calls only other replicas see. We cannot tell where those calls
    /// go next, so every fleet has the same total. It starts no servers, and only limits cuts.
    pub stray_overflow: f64,
    /// The servers that its calls want and no fleet can hold.
    pub unmet: f64,
}

/// Amounts by kind of call.
pub type ByKind = IndexMap<Arc<Kind>, f64, foldhash::fast::RandomState>;

/// Sets each fleet's load. `waiting` counts the waiting calls of all replicas.
pub fn spread(now: Seconds, fleets: &mut Fleets, paths: &mut Paths, waiting: &ByKind) {
    let mut rooms = Vec::from_iter(fleets.all().iter().map(room));
    let mut loads = vec![Load::default(); rooms.len()];
    // A fleet that has stopped reporting may serve calls, but cannot be asked for more.
    let silent = fleets.all().iter().map(|fleet| !fleet.is_reporting(now));
    let is_silent = Vec::from_iter(silent);
    (rooms.iter_mut().zip(&is_silent)).for_each(|(room, is)| *room *= f64::from(u8::from(!is)));

    let mut callers = waiting.clone();
    for fleet in fleets.all() {
        let retrying = match fleet.demand.retries.callers() {
            0.0 => continue,
            servers => servers / mean_call_size(fleet),
        };
        for (kind, part) in kinds(fleet) {
            *callers.entry(kind.clone()).or_default() += retrying * part;
        }
    }
    // Calls with few places to go get room first.
    callers.sort_by_cached_key(|kind, _| paths.get(now, kind, fleets).fleets().count());
    for (kind, calls) in &callers {
        let path = paths.get(now, kind, fleets);
        let size = |number: usize| fleets[number].servers_per_call(kind.sharing.as_ref());
        let really_waiting = waiting.get(kind).map_or(0.0, |waiting| waiting / calls);
        let (mut parts, left) = pour(path, *calls, &mut rooms, size);
        // What no fleet can hold stays with the first choice.
        for (number, part) in path
            .first_choice(now, fleets)
            .into_iter()
            .filter(|_| left > 0.0)
        {
            loads[number].unmet += left * part * size(number);
            parts.push((number, left * part));
        }
        for (number, calls) in parts {
            loads[number].waiting += calls * size(number);
            loads[number].waiting_calls += calls * really_waiting;
        }
    }

    // In calls a second, since the next fleets have horizons and seats of their own.
    let (mut overflows, mut stray_overflow) = (ByKind::default(), 0.0);
    let longest = fleets.all().iter().map(Fleet::horizon).fold(0.0, f64::max);
    for (number, fleet) in fleets.all().iter().enumerate() {
        // Seats that players leave take no room, so even a full fleet goes on serving some calls.
        let refills = if fleet.is_usable(now) {
            fleet.refills()
        } else {
            0.0
        };
        let (stock, horizon) = (
            (fleet.demand.forecast.stock() - refills).max(0.0),
            fleet.horizon(),
        );
        // A fleet that starts more slowly must hear of the overflow sooner, so the room is that at
        // the end of its horizon.
        let excess = |later: Seconds| {
            let room = rooms[number] - fleet.growth() * (later - horizon).max(0.0);
            (stock - room.max(0.0)).max(0.0)
        };
        // A silent fleet keeps its servers, and the calls that it misses count for the next.
        let keeps_servers = is_silent[number] && fleet.access == Access::Open;
        let has_overflow = !keeps_servers && excess(longest) > 0.0;
        if has_overflow && fleet.demand.kinds.is_empty() && has_unheard_calls(fleet, now) {
            stray_overflow += excess(longest);
        }
        let call_size = if has_overflow {
            mean_call_size(fleet)
        } else {
            1.0
        };
        for (kind, part) in kinds(fleet).filter(|_| has_overflow) {
            let path = paths.get(now, kind, fleets);
            let calls = excess(next_horizon(path, fleets, number)) / call_size;
            let calls = calls * part * (1.0 - path.absorbed);
            // What is absorbed only fades towards all, and its remnant must start no server.
            if path.absorbed < 0.98 {
                *overflows.entry(kind.clone()).or_default() += calls / horizon;
            }
        }
        rooms[number] = if has_overflow {
            0.0
        } else {
            rooms[number] - stock
        };
    }
    for (kind, rate) in &overflows {
        let path = paths.get(now, kind, fleets);
        let size = |number: usize| {
            fleets[number].servers_per_call(kind.sharing.as_ref()) * fleets[number].horizon()
        };
        let (parts, left) = pour(path, *rate, &mut rooms, size);
        for (number, rate) in parts {
            loads[number].overflow += rate * size(number);
        }
        for (number, part) in path
            .first_choice(now, fleets)
            .into_iter()
            .filter(|_| left > 0.0)
        {
            loads[number].unmet += left * part * size(number);
        }
    }
    for (fleet, load) in fleets.all_mut().iter_mut().zip(loads) {
        fleet.load = Load {
            stray_overflow,
            ..load
        };
    }
}

/// How many servers the fleet can hold beyond those in use.
fn room(fleet: &Fleet) -> f64 {
    if fleet.access != Access::Open {
        return 0.0;
    }
    let last = fleet.last();
    // A slow fleet's servers come in clumps, as its matches end, so only half of them are counted
    // on.
    let deliverable = |rate: f64| last.ready + rate * fleet.horizon() / 2.0;
    let deliverable = fleet.delivery.slow_rate.map_or(f64::MAX, deliverable);
    (f64::from(fleet.report.limits.max) - last.in_use).clamp(0.0, deliverable)
}

/// The kinds of the fleet's latest calls, each with its part of them.
fn kinds(fleet: &Fleet) -> impl Iterator<Item = (&Arc<Kind>, f64)> {
    let kinds = fleet.demand.kinds.iter();
    let total: f64 = kinds.clone().map(|(_, weight)| weight).sum();
    let kinds = kinds.map(move |(kind, weight)| (kind, weight / total));
    kinds.filter(|(_, part)| *part > 1e-3)
}

/// The part of a server that the fleet's latest calls wanted, on average.
fn mean_call_size(fleet: &Fleet) -> f64 {
    let sizes =
        kinds(fleet).map(|(kind, part)| part * fleet.servers_per_call(kind.sharing.as_ref()));
    sizes.sum()
}

/// The longest horizon in the rung that follows the fleet's own.
fn next_horizon(path: &Path, fleets: &Fleets, own: usize) -> Seconds {
    let rungs = path
        .rungs
        .iter()
        .map(|it| it.iter().filter_map(Place::fleet));
    let mut later = rungs
        .skip_while(|rung| rung.clone().all(|it| it != own))
        .skip(1);
    let next = later.find(|rung| rung.clone().next().is_some());
    let horizons = next.into_iter().flatten().map(|it| fleets[it].horizon());
    horizons.fold(0.0, f64::max)
}

/// Divides `amount` among the path's fleets, rung by rung, where one unit takes `size(fleet)`
/// servers of a fleet's room. Returns each fleet's part, and what is left.
fn pour(
    path: &Path,
    mut amount: f64,
    rooms: &mut [f64],
    size: impl Fn(usize) -> f64,
) -> (Vec<(usize, f64)>, f64) {
    let mut parts = Vec::new();
    for rung in &path.rungs {
        if amount <= 1e-9 {
            return (parts, 0.0);
        }
        let places = rung.iter().filter_map(|place| {
            let number = place.fleet().filter(|number| rooms[*number] > 0.0)?;
            Some((
                number,
                f64::from(place.weight),
                rooms[number] / size(number),
            ))
        });
        // The fleets that fill up soonest go first, so that the others share what those leave.
        let mut places = Vec::from_iter(places);
        places.sort_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
        let mut weights: f64 = places.iter().map(|(_, weight, _)| weight).sum();
        for (number, weight, holds) in places {
            let part = holds.min(amount * (weight / weights).min(1.0));
            (amount, weights) = (amount - part, weights - weight);
            rooms[number] -= part * size(number);
            parts.push((number, part));
        }
    }
    (parts, if amount > 1e-9 { amount } else { 0.0 })
}
