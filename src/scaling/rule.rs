//! The rule: how many servers a fleet should have. `docs/scaling.md` explains it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Seconds,
    fleet::{Access, Fleet},
    review::Report,
    traffic::LONGEST_SPAN,
};

/// The spare servers are cut only when they are at least this many more than needed, because each cut may
/// delete a server that is about to be Ready.
const SLACK: f64 = 1.5;
/// A waiting call ends up to this long before the fleet's figures show that it took a server.
const REPORT_LAG: Seconds = 3.0;
/// Signs of other replicas or callers are heeded for this many horizons.
const WARY_HORIZONS: f64 = 4.0;
/// The fewest servers that were starting in a horizon are two or three standard deviations below
/// their mean, and the spare ones should be as far above it.
const FLOW_MARGIN: f64 = 5.0;
/// Starting servers are given up on when none has been Ready for this long, and for two horizons.
const STUCK_AFTER: Seconds = 600.0;

/// An answer, with what the next one needs to know of it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub size: u32,
    /// How many reviews the fleet has had, as far as the answering replica knew.
    pub number: u64,
    /// The time between reviews.
    pub sync: f32,
    /// The servers that the rule wanted beyond the Allocated ones.
    spare: u32,
    /// What the answering replica itself wanted for the calls to come.
    pub coming: f32,
    /// The servers that the answer gave beyond those in use.
    kept: u32,
    /// The part of `spare` that was for waiting calls.
    waiting: f32,
    /// For how long `waiting` has been more than the calls that wait.
    waiting_held_for: f32,
    /// For one horizon, no cut leaves fewer spare servers than this.
    pub protected: f32,
}

/// What a review has changed.
#[derive(Clone, Copy)]
pub struct Change {
    gap: Seconds,
    took: f64,
    /// By how much the fleet is larger than we have asked it to be.
    excess: f64,
}

/// Takes in a review of a known fleet.
pub fn observe(fleet: &mut Fleet, at: Seconds, report: Arc<Report>) -> Change {
    // A cut takes a moment to show, so the last size is no surprise either.
    let explained = fleet.answer.size.max(fleet.report.status.replicas);
    let excess = report.status.replicas.saturating_sub(explained).into();
    let gap = at - fleet.last().at;
    let took = fleet.observe(at, report);
    if excess > 0.0 {
        fleet.outgrew_at = at;
    }
    Change { gap, took, excess }
}

/// Answers the review that the fleet has just taken in. `change` is `None` for its first.
pub fn answer(fleet: &mut Fleet, now: Seconds, change: Option<Change>) -> u32 {
    let Report { limits, status, .. } = &*fleet.report;
    let (allocated, last) = (f64::from(status.allocated_replicas), fleet.answer);

    let (waiting, waiting_held_for) = waiting(fleet, change);
    let coming = match fleet.access {
        Access::Drained => 0.0,
        _ => fleet.coming() + fleet.dissent(now),
    };
    let needed = waiting + coming.max(limits.buffer.into());
    let mut spare = (needed - 1e-6).ceil().max(0.0);
    if coming > limits.buffer.into() && needed > f64::from(last.spare) - SLACK {
        spare = spare.max(last.spare.into());
    }
    // Reserved servers are part of the spare ones, as in Agones's Buffer, or servers that reserve
    // themselves would be replaced without end. A fleet that serves calls is not of that kind.
    let reserved = f64::from(status.reserved_replicas);
    let wanted = match now < fleet.served_at + WARY_HORIZONS * fleet.horizon() {
        true => allocated + reserved + spare,
        false => allocated + spare.max(reserved + (waiting - 1e-6).ceil()),
    };

    let inherited = inherited(fleet, now, change);
    let size = wanted.max(least_size(fleet, now, inherited, waiting)) as u32;
    let size = size.max(limits.min).min(limits.max);
    let protected = match doubts_own_view(fleet, now) {
        true => inherited.max(f64::from(size) - fleet.last().in_use - fleet.last().ready),
        false => inherited,
    };
    fleet.note_answer(Answer {
        size,
        number: last.number + 1,
        sync: (fleet.horizon() - limits.startup) as f32,
        spare: spare as u32,
        coming: fleet.coming() as f32,
        kept: size.saturating_sub(fleet.last().in_use as u32),
        waiting: waiting as f32,
        waiting_held_for: waiting_held_for as f32,
        protected: protected as f32,
    });
    size
}

/// The servers for waiting calls, and for how long that has been more than the calls that wait.
fn waiting(fleet: &Fleet, change: Option<Change>) -> (f64, Seconds) {
    let (now_waiting, last) = (fleet.load.waiting, fleet.answer);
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

/// The spare servers that somebody else has asked for, who may know of calls that we do not.
fn inherited(fleet: &Fleet, now: Seconds, change: Option<Change>) -> f64 {
    let last = fleet.last();
    let spare = f64::from(fleet.report.status.replicas) - last.in_use;
    match change.map(|change| change.excess) {
        Some(0.0) => 0.0,
        // A rolling update runs above our answer too, by as many as the old servers that are Ready.
        // If those were inherited, each review would raise the next.
        Some(excess) if excess <= last.ready => {
            // Where others take servers too, it may as well be their forecast, if that is near ours.
            let has_others = now < fleet.unseen_at + LONGEST_SPAN * fleet.horizon();
            let theirs = if has_others {
                2.0 * fleet.coming() + 2.0
            } else {
                0.0
            };
            spare.min(theirs).max(spare - last.ready).floor()
        }
        _ => spare,
    }
}

/// Whether calls that this replica does not see may need the fleet's starting servers. With none
/// Ready, some may be waiting elsewhere.
fn doubts_own_view(fleet: &Fleet, now: Seconds) -> bool {
    fleet.last().ready == 0.0 || fleet.hides_allocations() || has_met_others(fleet, now)
}

fn has_met_others(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.unseen_at.max(fleet.outgrew_at) + WARY_HORIZONS * fleet.horizon()
}

/// The size below which this replica has no grounds to go.
fn least_size(fleet: &Fleet, now: Seconds, inherited: f64, waiting: f64) -> f64 {
    let (last, horizon) = (fleet.last(), fleet.horizon());
    let size = f64::from(fleet.report.status.replicas);
    if fleet.access == Access::Drained || now > fleet.worked_at + STUCK_AFTER.max(2.0 * horizon) {
        return 0.0;
    }
    let lately = fleet
        .since(horizon)
        .iter()
        .filter(|it| it.at > now - horizon);
    let protected = lately.fold(inherited, |most, sample| most.max(sample.protected));
    let mut kept = size.min(last.in_use + protected);
    // A fleet that always has servers starting is using them, whether or not its figures say so. It
    // keeps the spare servers that it had, as far as such a flow needs them.
    if fleet.hides_allocations() {
        let samples = fleet.since(horizon).iter();
        let flow = samples.fold(f64::MAX, |least, it| least.min(it.starting));
        let had = f64::from(fleet.answer.kept);
        kept = kept.max(last.in_use + had.min(flow + FLOW_MARGIN * flow.sqrt()));
    }
    // Replicas that do not share their calls each add their own new ones to what the others asked
    // for. Otherwise the fleet would grow only for the busiest replica's.
    match last.ready == 0.0 && has_met_others(fleet, now) {
        true => {
            kept + (waiting - f64::from(fleet.answer.waiting) - 1e-3)
                .ceil()
                .max(0.0)
        }
        false => kept,
    }
}
