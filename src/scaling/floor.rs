//! The size below which a replica has no grounds to cut a fleet.
//!
//! Replicas without a Redis each see only some of the calls, and Agones asks any one of them. A cut
//! deletes starting servers first, so one replica must not undo what another has just asked for.

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    fleet::{Access, Fleet},
    rule::Change,
    traffic::USUAL_SPAN,
};

/// Signs of other replicas or callers are heeded for this many horizons.
const WARY_HORIZONS: f64 = 4.0;
/// The fewest servers that were starting in a horizon are two or three standard deviations below
/// their mean, and the spare ones should be as far above it.
const FLOW_MARGIN: f64 = 5.0;
/// In standard deviations, for a fleet that serves another's calls.
const STAND_IN_MARGIN: f64 = 3.0;
/// While Redis works, replicas exchange their answers more often than this.
const IN_TOUCH_FOR: Seconds = 2.0;
/// A replica whose own calls have taken this many servers, and nobody else's any, is the only one.
const ALONE_AFTER: f64 = 10.0;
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
    /// The servers that the answer gave beyond those in use.
    spare: f32,
    /// The most servers for waiting calls since a call last got one.
    most_waiting: f32,
}

/// By how much a fleet that now reports `replicas` is larger than this replica has asked it to be.
pub fn excess(fleet: &Fleet, now: Seconds, replicas: u32) -> f64 {
    // A cut takes a moment to show, so the last size is no surprise either. Among other replicas it
    // is, unless the fleet is shrinking: one of them has put the servers back.
    let before = fleet.report.status.replicas;
    let is_put_back = replicas >= before && has_other_takers(fleet, now);
    let explained = fleet.answer.size.max(if is_put_back { 0 } else { before });
    replicas.saturating_sub(explained).into()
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
        let protected = lately.fold(inherited, |most, sample| most.max(sample.protected));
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
        let finds_others_at_work = change.is_none() && last.starting > 0.0;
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
        let doubts = last.ready == 0.0 || fleet.hides_allocations() || has_met_others(fleet, now);
        let starting = if doubts { spare - last.ready } else { 0.0 };
        Held {
            protected: self.inherited.max(starting) as f32,
            spare: spare as f32,
            most_waiting: self.most_waiting as f32,
        }
    }
}

fn inherited(fleet: &Fleet, now: Seconds, change: Option<Change>) -> f64 {
    let spare = f64::from(fleet.report.status.replicas) - fleet.last().in_use;
    let may_have_unheard_replicas = has_other_takers(fleet, now) && !is_in_touch(fleet, now);
    match change {
        Some(Change { excess: 0.0, .. }) => 0.0,
        Some(Change { is_surge: true, .. }) if !may_have_unheard_replicas => 0.0,
        // It may as well be another replica's forecast, which could be about twice ours.
        Some(Change { is_surge: true, .. }) => spare.min(2.0 * (fleet.coming() + 1.0)).floor(),
        _ => spare,
    }
}

/// Whether an excess is to be put down to a rolling update. That runs above our answer by up to the
/// old version's spare servers, so if those were inherited, each review would raise the next.
///
/// With no server Ready, the excess could as well be for calls that wait at another replica.
pub fn is_surge(fleet: &Fleet, now: Seconds, excess: f64) -> bool {
    let last = fleet.last();
    let last_sign_of_others = (fleet.unseen_at.max(fleet.outgrew_at)).max(fleet.heard_others_at);
    let is_alone = last_sign_of_others == f64::MIN && last.took >= ALONE_AFTER;
    let is_wary = now < fleet.outgrew_at + WARY_HORIZONS * fleet.horizon();
    let knows_all_waiting = is_alone || is_in_touch(fleet, now) && !is_wary;
    fits_a_surge(fleet, excess) && (last.ready > 0.0 || knows_all_waiting)
}

/// Whether an excess is a sign that somebody else sizes the fleet too.
pub fn is_sign_of_others(fleet: &Fleet, now: Seconds, excess: f64) -> bool {
    match is_in_touch(fleet, now) {
        true => !fits_a_surge(fleet, excess),
        false => excess > 0.0 && !is_surge(fleet, now, excess),
    }
}

fn fits_a_surge(fleet: &Fleet, excess: f64) -> bool {
    excess <= fleet.last().ready.max(fleet.answer.held.spare.into())
}

/// Whether another replica's forecast may still rest on calls that this one has not seen.
fn has_other_takers(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.unseen_at + USUAL_SPAN * fleet.horizon()
}

/// Whether this replica hears the others' answers through Redis.
fn is_in_touch(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.heard_others_at + IN_TOUCH_FOR
}

fn has_met_others(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.unseen_at.max(fleet.outgrew_at) + WARY_HORIZONS * fleet.horizon()
}
