//! The size below which a replica has no grounds to cut a fleet.
//!
//! Replicas without a Redis each see only some of the calls, and Agones asks any one of them. A cut
//! deletes starting servers first, so one replica must not undo what another has just asked for.

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    fleet::{Access, Fleet},
    others::{Excess, has_met_others, is_in_touch, may_have_unheard_forecast},
    rule::Change,
};

/// The fewest servers that were starting in a horizon are two or three standard deviations below
/// their mean, and the spare ones should be as far above it.
const FLOW_MARGIN: f64 = 5.0;
/// In standard deviations, for a fleet that serves another's calls.
const STAND_IN_MARGIN: f64 = 3.0;
/// Starting servers are given up on when none has been Ready for this long, and for two horizons.
const STUCK_AFTER: Seconds = 600.0;

pub struct Floor {
    pub size: f64,
    /// The spare servers that somebody else has asked for, who may know of calls that we do not.
    inherited: f64,
    most_waiting: f64,
}

/// What an answer leaves for the floors of later ones.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Held {
    /// For one horizon, no cut leaves fewer spare servers than this.
    pub protected: f32,
    /// The spare servers that it kept because somebody else had asked for them.
    inherited: f32,
    /// The servers that the answer gave beyond those in use.
    pub spare: f32,
    /// The most servers for waiting calls since a call last got one.
    most_waiting: f32,
}

impl Floor {
    /// `waiting` is the servers for the waiting calls that this replica knows of.
    pub fn new(fleet: &Fleet, now: Seconds, change: Option<Change>, waiting: f64) -> Self {
        let (last, horizon, held) = (fleet.last(), fleet.horizon(), fleet.answer.held);
        let inherited = inherited(fleet, now, change);
        let lately = fleet
            .since(horizon)
            .iter()
            .filter(|it| it.at > now - horizon);
        let mut protected = lately.fold(inherited, |most, sample| most.max(sample.protected));
        // With none Ready, calls may be waiting elsewhere, however long ago our last review was.
        if last.ready == 0.0 {
            protected = protected.max(held.spare.into());
        }
        // A review can be too old to show the last answer, and a replica that has not heard of that
        // answer then undoes it. So while its own calls wait, each replica repeats its last answer.
        let asked = match last.ready == 0.0 && waiting > 0.0 {
            true => fleet.answer.size,
            false => 0,
        };
        let replicas = fleet.report.status.replicas.max(asked);
        let mut size = f64::from(replicas).min(last.in_use + protected);

        // A fleet that always has servers starting is using them, whether or not its figures say so.
        // It keeps the spare servers that it had, as far as such a flow needs them.
        if fleet.hides_allocations() {
            let starting = fleet.since(horizon).iter().map(|it| it.starting);
            let fewest = starting.fold(f64::MAX, f64::min);
            let needed = fewest + FLOW_MARGIN * fewest.sqrt();
            size = size.max(last.in_use + needed.min(held.spare.into()));
        }

        // Calls count for their first choice, which may be new and not yet able to serve them. The
        // fleet that serves them meanwhile sees its own calls fall, and must not be cut for that.
        if now < fleet.stood_in_at + horizon {
            let taken = last.took - fleet.since(horizon)[0].took;
            let needed = taken + STAND_IN_MARGIN * taken.sqrt();
            size = size.max(last.in_use + needed.min(held.spare.into()));
        }

        // Each replica adds its own new waiting calls to what the others asked for. Otherwise the
        // fleet would grow only for the busiest replica's. Callers who come and go are added once.
        let served = change.map_or(0.0, |change| change.served);
        let added_before = match last.ready {
            0.0 => (f64::from(held.most_waiting) - served).max(f64::from(fleet.answer.waiting)),
            _ => 0.0,
        };
        let finds_others_at_work =
            change.is_none() && last.starting > 0.0 && !is_in_touch(fleet, now);
        if last.ready == 0.0 && (finds_others_at_work || has_met_others(fleet, now)) {
            size += (waiting - added_before - 1e-3).ceil().max(0.0);
        }

        let is_stuck = now > fleet.worked_at + STUCK_AFTER.max(2.0 * horizon);
        let is_given_up = is_stuck || fleet.access == Access::Drained;
        Self {
            size: if is_given_up { 0.0 } else { size },
            inherited,
            most_waiting: waiting.max(added_before),
        }
    }

    /// What is held once the fleet has been given this size.
    pub fn after(&self, fleet: &Fleet, now: Seconds, size: u32) -> Held {
        let last = fleet.last();
        let spare = (f64::from(size) - last.in_use).max(0.0);
        // Calls that this replica does not see may need the starting servers. With none Ready, some
        // may be waiting elsewhere.
        let doubts = last.ready == 0.0 || has_met_others(fleet, now);
        let starting = if doubts { spare - last.ready } else { 0.0 };
        Held {
            protected: self.inherited.max(starting) as f32,
            inherited: self.inherited as f32,
            spare: spare as f32,
            most_waiting: self.most_waiting as f32,
        }
    }
}

fn inherited(fleet: &Fleet, now: Seconds, change: Option<Change>) -> f64 {
    let spare = f64::from(fleet.report.status.replicas) - fleet.last().in_use;
    let stray = fleet.load.stray_overflow;
    // Another replica's forecast could be about twice ours.
    let of_others = spare.min(2.0 * (fleet.coming() + stray + 1.0)).floor();
    match change.map_or(Excess::Unexplained, |change| change.excess) {
        Excess::Unexplained => spare,
        Excess::Surge if may_have_unheard_forecast(fleet, now) => of_others,
        // Another replica may have asked for these to take a full fleet's overflow. They can stand unused
        // for a long time, so they are kept for as long as that fleet overflows.
        Excess::None if stray > 0.0 => of_others.min(fleet.answer.held.inherited.into()),
        // If a rolling update's servers were kept, each review would raise the next.
        Excess::Surge | Excess::None => 0.0,
    }
}
