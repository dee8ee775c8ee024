//! The rule: how many servers a fleet should have. `docs/scaling.md` explains it.

use std::sync::Arc;

use super::{
    Seconds,
    fleet::{Fleet, Grant, Report},
    spread::{Load, World, spread},
};

/// After steady traffic, spare servers that are not needed are kept for this many horizons.
const STEADY_HOLD: f64 = 3.0;
/// The spare servers count as needed while the forecast is above this share of them.
const STILL_NEEDED: f64 = 0.8;
/// Agones's default `maxSurge`: a rolling update may run this far above our answer.
const SURGE: f64 = 1.25;

/// The fleet as it is known after this review. Its last sample's `target` is the answer.
pub fn decide(world: World<'_>, report: Report) -> Fleet {
    let known = world.fleets.get((&report.pool, &report.name));
    let mut fleet = Fleet::observe(known, report, world.now);
    let mut fleets = world.fleets.clone();
    let place = fleets.put(Arc::new(fleet.clone()));
    let fleets = &fleets;
    let load = spread(World { fleets, ..world }, Some(place))[place];

    let Report { limits, status, .. } = &fleet.report;
    let coming = load.coming.max(own_forecast(&fleet, &load));
    let is_needed = known.is_none_or(|known| coming > STILL_NEEDED * known.grant.spare);
    let mut grant = left_over(known, &fleet, load.waiting, is_needed);
    grant.spare = grant.spare.max(coming).max(limits.buffer.into());
    if is_needed {
        let steadiness = load.steady / load.coming.max(f64::MIN_POSITIVE);
        grant.held_for = half_life(&fleet).max(STEADY_HOLD * steadiness * fleet.horizon());
    }
    grant.was_slow = load.is_slow;
    let wanted = (status.taken() + grant.for_waiting + grant.spare - 1e-6).ceil() as u32;
    // The grant is cut to what `max` allows, so that servers it refused are not asked for later.
    let room = (f64::from(limits.max) - status.taken()).max(0.0);
    (grant.for_waiting, grant.spare) = (grant.for_waiting.min(room), grant.spare.min(room));
    fleet.answer(wanted.max(limits.min).min(limits.max), grant);
    fleet
}

/// Forecasts the servers needed from the fleet's own figures, which covers calls that this replica
/// does not see.
fn own_forecast(fleet: &Fleet, load: &Load) -> f64 {
    // Where calls share servers, `allocations` may count each of them, so the servers in use are
    // counted instead.
    let took = |span| fleet.rise(span, |s| if load.is_shared { s.taken } else { s.took });
    // A backlog that is served all at once would look like a high rate over one horizon, so two are
    // checked as well.
    took(fleet.horizon()).min(took(2.0 * fleet.horizon()) / 2.0)
}

/// What remains of the last grant, with servers for the calls that are `waiting` now.
fn left_over(known: Option<&Fleet>, fleet: &Fleet, waiting: f64, is_needed: bool) -> Grant {
    let (now, half_life) = (fleet.last(), half_life(fleet));
    let replicas = f64::from(fleet.report.status.replicas);
    // Takes the fleet's present size as our own grant, because whoever asked for those servers may
    // have known more than we do.
    let adopted = |wary_for| Grant {
        for_waiting: waiting,
        spare: (replicas - now.taken - waiting).max(0.0),
        held_for: half_life,
        wary_for,
        ..Grant::default()
    };
    let Some(known) = known else {
        return adopted(0.0);
    };
    let (last, mut grant) = (known.last(), known.grant);
    let gap = now.at - last.at;
    let explained = f64::from(last.target.max(known.report.status.replicas));
    if replicas > (SURGE * explained).ceil() && grant.wary_for <= gap {
        return adopted(fleet.horizon());
    }
    grant.wary_for = (grant.wary_for - gap).max(0.0);

    // A waiting call ends before its server shows in the fleet's figures, so the servers granted
    // for it are kept a little longer.
    let unshown = grant.for_waiting - (now.took - last.took);
    grant.for_waiting = waiting.max(unshown - fading(unshown, gap / half_life));

    let standing = now.ready.min(f64::from(last.target) - now.taken) - grant.for_waiting;
    if standing >= grant.spare + 1.0 {
        grant.spare = standing;
    }
    if !is_needed {
        let past_hold = gap - grant.held_for;
        grant.held_for = (-past_hold).max(0.0);
        grant.spare -= fading(grant.spare.min(dispensable(fleet)), past_hold / half_life);
    }
    grant
}

/// The most spare servers that a fleet may give up. A busy fleet gives up none until we have
/// watched it for two horizons.
fn dispensable(fleet: &Fleet) -> f64 {
    let (now, span) = (fleet.last(), 2.0 * fleet.horizon());
    if now.taken == 0.0 {
        return f64::MAX;
    }
    if fleet.since(span)[0].at > now.at - span {
        return 0.0;
    }
    if fleet.report.status.allocations > 0 && now.ready > 0.0 {
        return f64::MAX;
    }
    // The fleet's figures may hide calls that we do not see, so only servers that stood idle can
    // go.
    let lately = fleet.since(half_life(fleet)).iter();
    let idle = lately.fold(now.ready, |least, sample| least.min(sample.ready));
    // The starting servers show how many calls took lately. The next span may take more, so a
    // margin is kept.
    let starting = f64::from(fleet.report.status.replicas) - now.taken - now.ready;
    (idle - 1.5 * starting.max(0.0).sqrt()).max(0.0)
}

/// The half-life with which unneeded spare servers are removed once their hold is over. It is also
/// the shortest hold.
fn half_life(fleet: &Fleet) -> Seconds {
    (fleet.horizon() / 3.0).max(2.0)
}

/// How many of `servers` to remove after this many half-lives. At most half go at once, until the
/// last one.
fn fading(servers: f64, half_lives: f64) -> f64 {
    let half_lives = half_lives.clamp(0.0, 1.0);
    (servers * (1.0 - 0.5_f64.powf(half_lives)))
        .max(half_lives)
        .min(servers)
}
