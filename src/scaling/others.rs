//! What a replica can tell of the others that size a fleet.
//!
//! Without Redis it has only the fleet's figures to go by. Servers may be taken by calls that it has
//! not seen, or the fleet may be larger than it has asked for. A rolling update has that second
//! effect too, so the two must be told apart.
//!
//! The signs answer two questions. Calls may be *waiting* at another replica for a few horizons after
//! either sign ([`has_met_others`]). Its *forecast* may rest on calls that it served for as long as
//! calls are averaged ([`may_have_unheard_forecast`]).

use super::{Seconds, fleet::Fleet, traffic::USUAL_SPAN};

/// Signs of other replicas or callers are heeded for this many horizons.
const WARY_HORIZONS: f64 = 4.0;
/// While Redis works, replicas exchange their answers more often than this.
const IN_TOUCH_FOR: Seconds = 2.0;
/// A replica whose own calls have taken this many servers, and nobody else's any, is the only one.
const ALONE_AFTER: f64 = 10.0;

/// When each sign of others was last seen in one fleet.
#[derive(Clone, Copy, Debug)]
pub struct Others {
    /// Calls that no replica has told us of took servers.
    pub took_at: Seconds,
    /// The fleet grew without our asking.
    grew_at: Seconds,
    /// This replica heard all that the others had to tell.
    pub heard_at: Seconds,
}

/// The servers that a fleet has beyond what this replica has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Excess {
    None,
    /// A rolling update runs above our answer by up to the old version's spare servers.
    Surge,
    /// Another replica may have asked for them.
    Unexplained,
}

impl Default for Others {
    fn default() -> Self {
        Self {
            took_at: f64::MIN,
            grew_at: f64::MIN,
            heard_at: f64::MIN,
        }
    }
}

/// By how much a fleet that now reports `replicas` is larger than this replica has asked it to be.
pub fn excess_servers(fleet: &Fleet, now: Seconds, replicas: u32) -> f64 {
    // A cut takes a moment to show, so the last size is no surprise either. Among other replicas it
    // is, unless the fleet is shrinking: one of them has put the servers back.
    let before = fleet.report.status.replicas;
    let is_put_back = replicas >= before && has_other_takers(fleet, now);
    let explained = fleet.answer.size.max(if is_put_back { 0 } else { before });
    replicas.saturating_sub(explained).into()
}

/// Decides where the excess servers in the latest review came from, and notes a sign of others.
pub fn judge_excess(fleet: &mut Fleet, now: Seconds, servers: f64) -> Excess {
    if servers == 0.0 {
        return Excess::None;
    }
    let (last, others, is_in_touch) = (fleet.last(), fleet.others, is_in_touch(fleet, now));
    let fits_a_surge = servers <= last.ready.max(fleet.answer.held.spare.into());
    let last_sign = others.took_at.max(others.grew_at).max(others.heard_at);
    let is_alone = last_sign == f64::MIN && last.took >= ALONE_AFTER;
    // Redis may work for us and not for some other replica, which then shows by growing the fleet.
    let is_wary = now < others.grew_at + WARY_HORIZONS * fleet.horizon();
    let knows_all_waiting = is_alone || is_in_touch && !is_wary;
    // With no server Ready, the excess could as well be for calls that wait at another replica.
    if fits_a_surge && (last.ready > 0.0 || knows_all_waiting) {
        return Excess::Surge;
    }
    // An update's surge comes on top of each answer. If replicas kept all of it as each other's
    // servers, every review would add another surge to the fleet.
    if may_have_unheard_forecast(fleet, now) && shows_every_call(fleet) {
        return Excess::Surge;
    }
    // Redis would have told of such calls. So the update must not keep this replica wary for ever.
    if !(fits_a_surge && is_in_touch) {
        fleet.others.grew_at = now;
    }
    Excess::Unexplained
}

/// Whether the fleet has lately shown calls or servers that this replica cannot account for.
pub fn has_met_others(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.others.took_at.max(fleet.others.grew_at) + WARY_HORIZONS * fleet.horizon()
}

/// Whether another replica may have a forecast for this fleet that we have not been told of.
pub fn may_have_unheard_forecast(fleet: &Fleet, now: Seconds) -> bool {
    has_unheard_calls(fleet, now) || fleet.load.stray_overflow > 0.0
}

/// Whether the fleet has served calls that only other replicas know of.
pub fn has_unheard_calls(fleet: &Fleet, now: Seconds) -> bool {
    has_other_takers(fleet, now) && !is_in_touch(fleet, now)
}

/// Whether another replica's forecast may still rest on calls that this one has not seen.
fn has_other_takers(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.others.took_at + USUAL_SPAN * fleet.horizon()
}

/// Whether the fleet has lately had a server for every call, and has counted them. All replicas then
/// know of the same calls, and none has grounds for many more servers than this one.
fn shows_every_call(fleet: &Fleet) -> bool {
    let mut lately = fleet.since(fleet.horizon()).iter();
    !fleet.hides_allocations() && lately.all(|sample| sample.ready > 0.0)
}

/// Whether Redis has just told of the other replicas' calls.
pub fn is_in_touch(fleet: &Fleet, now: Seconds) -> bool {
    now < fleet.others.heard_at + IN_TOUCH_FOR
}
