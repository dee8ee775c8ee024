//! The rule: how many servers a fleet should have. `docs/scaling.md` explains it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    fleet::{Access, Fleet},
    floor::{Floor, Held},
    late::MOST_LATE,
    others::{self, Excess},
    review::Report,
};

/// The spare servers are cut only when they are at least this many more than needed, because each cut may
/// delete a server that is about to be Ready.
const SLACK: f64 = 1.25;
/// A waiting call ends up to this long before the fleet's figures show that it took a server.
const REPORT_LAG: Seconds = 3.0;

/// An answer, with what the next one needs to know of it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub size: u32,
    /// How many reviews the fleet has had, as far as the answering replica knew.
    pub number: u64,
    /// The time between reviews.
    pub sync: f32,
    /// The servers that the rule wanted beyond the Allocated ones.
    wanted_spare: u32,
    /// What the answering replica itself wanted for the calls to come.
    pub coming: f32,
    /// The part of `wanted_spare` that was for waiting calls.
    pub waiting: f32,
    /// For how long `waiting` has been more than the calls that wait.
    waiting_held_for: f32,
    pub held: Held,
}

/// What a review has changed.
#[derive(Clone, Copy)]
pub struct Change {
    gap: Seconds,
    took: f64,
    /// The servers that were taken by calls which this replica knows of.
    pub served: f64,
    pub excess: Excess,
}

/// Takes in a review of a known fleet.
pub fn observe(fleet: &mut Fleet, at: Seconds, report: Arc<Report>, news_delay: Seconds) -> Change {
    let excess_servers = others::excess_servers(fleet, at, report.status.replicas);
    let gap = at - fleet.last().at;
    let served = fleet.served_since_review();
    let took = fleet.observe(at, report, news_delay);
    Change {
        gap,
        took,
        served: served.min(took),
        excess: others::judge_excess(fleet, at, excess_servers),
    }
}

/// Answers the review that the fleet has just taken in. `change` is `None` for its first.
pub fn answer(fleet: &mut Fleet, now: Seconds, change: Option<Change>) -> u32 {
    let Report { limits, status, .. } = &*fleet.report;
    let (allocated, last) = (f64::from(status.allocated_replicas), fleet.answer);

    let (waiting, waiting_held_for) = waiting(fleet, change);
    // Without new calls to uphold it, a forecast does not put back servers that have been cut.
    // Otherwise two replicas would start and delete the same ones again and again.
    let forecast = &fleet.demand.forecast;
    let ceiling = match forecast.quiet_for(now) > fleet.horizon() {
        true => fleet.last().ready + fleet.last().starting,
        false => f64::MAX,
    };
    let (stock, overflow) = (forecast.stock() + fleet.dissent(now), fleet.load.overflow);
    // A fleet that expects no calls returns to zero, however late its last servers were.
    let late = fleet.late.servers().min(MOST_LATE * (stock + overflow));
    let coming = match fleet.access {
        Access::Drained => 0.0,
        _ => (stock + late).min(ceiling) + overflow,
    };
    let needed = waiting + coming.max(limits.buffer.into());
    let mut spare = (needed - 1e-6).ceil().max(0.0);
    if coming > limits.buffer.into() && needed > f64::from(last.wanted_spare) - SLACK {
        spare = spare.max(f64::from(last.wanted_spare).min(ceiling + overflow.ceil()));
    }
    // Reserved servers are part of the spare ones, as in Agones's Buffer, or servers that reserve
    // themselves would be replaced without end. Only as many come on top as calls have lately wanted.
    let reserved = f64::from(status.reserved_replicas);
    let on_top = reserved.min(forecast.recently_wanted().round());
    let wanted = allocated + (spare + on_top).max(reserved + (waiting - 1e-6).ceil());

    let floor = Floor::new(fleet, now, change, waiting);
    let size = (wanted.max(floor.size) as u32)
        .max(limits.min)
        .min(limits.max);
    let held = floor.after(fleet, now, size);
    fleet.note_answer(Answer {
        size,
        number: last.number + 1,
        sync: fleet.cadence.sync() as f32,
        wanted_spare: spare as u32,
        coming: fleet.coming() as f32,
        waiting: waiting as f32,
        waiting_held_for: waiting_held_for as f32,
        held,
    });
    size
}

/// The servers for waiting calls, and for how long that has been more than the calls that wait.
fn waiting(fleet: &Fleet, change: Option<Change>) -> (f64, Seconds) {
    let last = fleet.answer;
    // The calls that the last answer provided for may have their servers before we hear of it.
    let served_unheard = fleet.taken_by_unheard_calls().min(last.waiting.into());
    let now_waiting = (fleet.load.waiting - served_unheard).max(0.0);
    let Some(Change { gap, took, .. }) = change else {
        return (now_waiting, 0.0);
    };
    // The figures still count as Ready a server that a call has just taken.
    let just_served = (f64::from(last.waiting) - took - now_waiting).min(fleet.last().ready);
    let held_for = f64::from(last.waiting_held_for);
    match just_served > 0.0 && held_for < REPORT_LAG {
        true => (now_waiting + just_served, held_for + gap),
        false => (now_waiting, 0.0),
    }
}
