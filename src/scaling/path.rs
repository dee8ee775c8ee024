//! The fleets that calls of one kind would try, in order, and which of them the calls count for.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Seconds,
    demand::{Calls, Start},
    fleet::{Access, Fleet},
    fleets::Fleets,
    kind::Kind,
    ledger::{Event, Try},
    review::Report,
};

/// A path has about this many places at most.
const MAX_PLACES: usize = 512;
/// What became of the calls that passed their first choice is measured over about this many.
const PASSED_MEMORY: f64 = 20.0;

pub struct Path {
    pub kind: Arc<Kind>,
    /// Calls divide among the places of a rung by weight, and go on to the next rung if those have
    /// no server.
    pub rungs: Vec<Vec<Place>>,
    /// The generation of the fleets that `rungs` is for, and their capacity changes if those matter.
    matched_at: Option<(u64, Option<u64>)>,
    /// Of the latest calls that their first choice did not serve, the part that was served at once
    /// by servers which our answers do not size.
    pub absorbed: f64,
}

#[derive(Clone, Copy)]
pub struct Place {
    /// The fleet's number, or `None` for a cluster in which no fleet that we know of matches.
    fleet: Option<u16>,
    /// An index into the kind's stops.
    stop: u16,
    pub weight: f32,
}

/// Where a call was served.
#[derive(Clone, Copy)]
struct Source {
    stop: usize,
    /// `None` if no fleet of that name reports.
    fleet: Option<usize>,
}

/// How a fleet meets a selector whose labels it has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    /// Such a fleet comes after all the others. It is not left out, because its capacities may have
    /// been raised since it had servers, and only new ones can show that.
    TooSmall,
}

/// The position of the first selector that the fleet meets best.
fn best_selector(kind: &Kind, fleet: &Report) -> Option<(Fit, usize)> {
    let selectors = kind.selectors.iter().zip(&kind.needs).enumerate();
    let matching = selectors.filter(|(_, (labels, _))| labels.matches(fleet));
    let fits = matching.map(|(at, (_, needs))| match needs.may_be_met_by(fleet) {
        true => (Fit::Whole, at),
        false => (Fit::TooSmall, at),
    });
    fits.min()
}

impl Place {
    pub fn fleet(&self) -> Option<usize> {
        self.fleet.map(usize::from)
    }
}

impl Path {
    pub fn new(kind: Arc<Kind>) -> Self {
        Self {
            kind,
            rungs: Vec::new(),
            matched_at: None,
            absorbed: 0.0,
        }
    }

    /// Matches the selectors again, if the fleets have changed.
    pub fn follow(&mut self, fleets: &Fleets) {
        let has_needs = self.kind.needs.iter().any(|needs| !needs.is_empty());
        let now = (
            fleets.generation(),
            has_needs.then(|| fleets.capacity_changes()),
        );
        if self.matched_at.replace(now) == Some(now) {
            return;
        }
        let (kind, mut room) = (&self.kind, MAX_PLACES);
        let mut rungs = BTreeMap::<(Fit, usize, usize), Vec<Place>>::new();
        let (mut tier, mut room_per_stop) = (None, 0);
        for (position, stop) in kind.stops.iter().enumerate() {
            // The clusters of a tier divide the room, so that each keeps its part of the calls.
            if tier.replace(stop.tier) != Some(stop.tier) {
                if room == 0 {
                    break;
                }
                let stops = kind.stops.iter().filter(|it| it.tier == stop.tier);
                room_per_stop = room.div_ceil(stops.count());
            }
            let mut stop_room = room_per_stop;
            let mut by_selector = BTreeMap::<(Fit, usize), Vec<Option<u16>>>::new();
            for number in fleets.in_pool(&stop.pool) {
                if let Some(first) = best_selector(kind, &fleets[number].report) {
                    by_selector
                        .entry(first)
                        .or_default()
                        .push(Some(number as u16));
                }
            }
            if by_selector.keys().all(|(fit, _)| *fit == Fit::TooSmall) {
                by_selector.insert((Fit::Whole, 0), vec![None]);
            }
            for (rank, ((fit, selector), mut matching)) in by_selector.into_iter().enumerate() {
                matching.truncate(stop_room);
                if matching.is_empty() {
                    break;
                }
                (stop_room, room) = (
                    stop_room - matching.len(),
                    room.saturating_sub(matching.len()),
                );
                let weight = stop.weight as f32 / matching.len() as f32;
                let step = if kind.by_selector { selector } else { rank };
                let stop_of = |fleet| Place {
                    fleet,
                    stop: position as u16,
                    weight,
                };
                let rung = rungs.entry((fit, stop.tier, step)).or_default();
                rung.extend(matching.into_iter().map(stop_of));
            }
        }
        self.rungs = rungs.into_values().collect();
    }

    pub fn fleets(&self) -> impl Iterator<Item = usize> {
        self.rungs.iter().flatten().filter_map(Place::fleet)
    }

    /// Whether a fleet that reports to us meets the calls' selectors.
    pub fn is_met(&self, now: Seconds, fleets: &Fleets) -> bool {
        self.fleets().any(|number| fleets[number].is_reporting(now))
    }

    /// The fleets that get the calls first, each with its part of them. If no fleet is usable, they
    /// are the first that are not drained.
    pub fn first_choice(&self, now: Seconds, fleets: &Fleets) -> Vec<(usize, f64)> {
        self.first_rung(now, fleets, None)
            .map_or_else(Vec::new, |(_, parts)| parts)
    }

    /// Counts `calls` calls for their first choice. Returns `false` if no fleet that reports to us
    /// meets their selectors, and that matters: it does not for calls that another autoscaler's
    /// servers have served.
    pub fn count(&mut self, now: Seconds, fleets: &mut Fleets, event: &Event, calls: f64) -> bool {
        let source = self.source(fleets, event);
        let served_by = source.and_then(|source| source.fleet);
        if let Some(number) = served_by {
            fleets[number].note_served(calls, self.kind.sharing.as_ref());
        }
        let is_matched = self.is_met(now, fleets);
        let (served_here, parts) = match (self.first_rung(now, fleets, source), served_by) {
            (Some(first), _) => first,
            // The fleet that served the calls meets their selectors, whatever its `labels=` says.
            (None, Some(number)) => (true, vec![(number, 1.0)]),
            (None, None) => (false, Vec::new()),
        };
        if !served_here && event.begins_a_call() {
            let is_ours = served_by.is_some_and(|number| fleets[number].is_reporting(now));
            let absorbed = f64::from(u8::from(source.is_some() && !is_ours));
            self.absorbed += (absorbed - self.absorbed) * (1.0 - (-calls / PASSED_MEMORY).exp());
        }
        // A call that had waited says nothing of the calls that are coming now.
        if let Some(serving) = served_by.filter(|_| event.begins_a_call()) {
            let is_dry = |it: &(usize, f64)| it.0 != serving && fleets[it.0].last().ready == 0.0;
            if parts.iter().any(is_dry) {
                fleets[serving].stood_in_at = now;
            }
        }

        for (number, part) in parts {
            let fleet = &mut fleets[number];
            let calls = Calls {
                count: calls,
                part,
                servers_per_call: fleet.servers_per_call(self.kind.sharing.as_ref()),
            };
            if self.kind.sharing.is_some() && !served_here {
                fleet.seats.note_miss();
            }
            fleet.advance(now);
            let demand = &mut fleet.demand;
            demand.note_kind(&self.kind, calls.count * part);
            match *event {
                Event::Served { attempt, .. } => {
                    let start = if served_here {
                        Start::Served
                    } else {
                        Start::ServedElsewhere
                    };
                    attempt.inspect(|attempt| demand.come(now, calls, *attempt, start));
                    demand.retries.note_served(now, calls.servers());
                }
                Event::Waits(attempt) => demand.come(now, calls, attempt, Start::Unserved),
                Event::GaveUp { has_key, ended } => {
                    (demand.retries).leave(now, ended.seconds(), calls.servers(), has_key);
                }
                Event::Refused {
                    attempt: Try::Unknown,
                    arrived,
                    ended,
                } => demand.refuse(now, calls, arrived.seconds()..ended.seconds()),
                Event::Refused { attempt, ended, .. } => {
                    demand.come(now, calls, attempt, Start::Unserved);
                    (demand.retries).leave(now, ended.seconds(), calls.servers(), true);
                }
            }
        }
        is_matched
            || source.is_some_and(|_| !served_by.is_some_and(|it| fleets[it].is_reporting(now)))
    }

    fn source(&self, fleets: &Fleets, event: &Event) -> Option<Source> {
        let Event::Served { cluster, fleet, .. } = event else {
            return None;
        };
        let stops = self.kind.stops.iter().enumerate();
        let mut there = stops
            .filter(|(_, stop)| stop.pool.cluster == *cluster)
            .peekable();
        // A backfill can be served by a drained cluster, which is none of the stops.
        let first = there.peek().map_or(usize::MAX, |(position, _)| *position);
        let known = there.find_map(|(at, stop)| Some((at, fleets.find(&stop.pool, fleet)?)));
        Some(Source {
            stop: known.map_or(first, |(position, _)| position),
            fleet: known.map(|(_, number)| number),
        })
    }

    /// Returns whether that rung is the `source`, and its fleets with their parts. A place that our
    /// answers do not size takes its part only of the calls that it serves.
    fn first_rung(
        &self,
        now: Seconds,
        fleets: &Fleets,
        source: Option<Source>,
    ) -> Option<(bool, Vec<(usize, f64)>)> {
        let is_source = |place: &Place| {
            source.is_some_and(|source| {
                let is_stop = usize::from(place.stop) == source.stop;
                is_stop
                    && (source.fleet.is_none()
                        || place.fleet.is_none()
                        || place.fleet() == source.fleet)
            })
        };
        let first_with = |takes: &dyn Fn(&Place) -> bool| {
            let rung = self.rungs.iter().find(|rung| rung.iter().any(takes))?;
            let places = rung.iter().filter(|place| takes(place));
            let weight: f32 = places.clone().map(|place| place.weight).sum();
            let parts = places.filter_map(|it| Some((it.fleet()?, f64::from(it.weight / weight))));
            Some((rung.iter().any(is_source), Vec::from_iter(parts)))
        };
        let fleet = |place: &Place| place.fleet().map(|number| &fleets[number]);
        let is_mislabelled = |place: &Place| {
            place.fleet.is_none() && source.is_some_and(|source| source.fleet.is_some())
        };
        let can_serve = |it: &Fleet| it.is_usable(now) && it.report.limits.max > 0;
        first_with(&|it| fleet(it).is_some_and(can_serve) || is_source(it) && !is_mislabelled(it))
            .or_else(|| first_with(&|it| fleet(it).is_some_and(|it| it.access != Access::Drained)))
    }
}
