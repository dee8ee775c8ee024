//! What each fleet is doing, and the sentence that sums the fleets up.

use std::collections::{BTreeSet, HashMap};

use allocgate_scaling::{FleetCapacity, FleetState};
use serde::Serialize;

use super::{Facts, Finding, Link, RouteFacts};
use crate::admin::status::words::{Tone, capitalized, count, counted, listed, waiting_calls};

/// A report this fresh says more about a fleet than the calls of the last few seconds do.
const FRESH_REPORT_SECONDS: u64 = 3;

/// The sentence names the fleets in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// It may not grow, and it has no server left or calls want more than it can hold.
    AtLimit,
    /// The servers that were asked for do not become Ready in time.
    Stuck,
    Unreachable,
    /// Calls wait for it or it has no Ready server, and it can still grow.
    Starting,
    Silent,
    /// It is silent while Redis is failing, and so may be reporting to another replica.
    Unknown,
    /// It may not grow, but it has servers to spare.
    AtMaximum,
    Following,
    AtZero,
    Connecting,
    Drained,
}

#[derive(Debug, Serialize)]
pub struct FleetVerdict {
    pub condition: Condition,
    pub level: Tone,
}

impl Condition {
    /// The words of its pill, which also complete "the fleet is".
    pub fn words(self) -> &'static str {
        match self {
            Self::AtLimit => "at its limit",
            Self::Stuck => "stuck",
            Self::Unreachable => "unreachable",
            Self::Starting => "starting servers",
            Self::Silent => "not reporting",
            Self::Unknown => "unknown without Redis",
            Self::AtMaximum => "at its maximum, with spare servers",
            Self::Following => "following demand",
            Self::AtZero => "at zero",
            Self::Connecting => "connecting",
            Self::Drained => "drained",
        }
    }
}

pub fn judge(facts: &Facts) -> Vec<FleetVerdict> {
    let mut routes = HashMap::<_, Vec<_>>::new();
    for cluster in facts.clusters {
        for route in cluster.routes.iter().filter(|route| !route.is_drained) {
            let pool = (&cluster.name, &route.target_namespace);
            routes.entry(pool).or_default().push(route);
        }
    }
    let calls_are_refused = facts.is_refusing() && !facts.is_mostly_mismatches();
    let verdicts = facts.fleets.iter().map(|fleet| {
        let routes = routes.get(&(&fleet.cluster, &fleet.namespace));
        let is_wanted = is_wanted(fleet, calls_are_refused);
        let condition = condition(fleet, routes.map_or(&[], Vec::as_slice), is_wanted, facts);
        let level = level(fleet, condition, is_wanted);
        FleetVerdict { condition, level }
    });
    verdicts.collect()
}

/// `routes` are those by which new matches may come to the fleet.
fn condition(
    fleet: &FleetCapacity,
    routes: &[&RouteFacts],
    is_wanted: bool,
    facts: &Facts,
) -> Condition {
    // A fleet that shrinks counts its ending servers as `starting`, so that figure cannot tell
    // whether servers are on their way.
    let is_refilling = fleet.ready == 0 && fleet.target > in_use(fleet);
    let is_fully_grown = fleet.replicas >= fleet.max && fleet.starting == 0;
    match fleet.state {
        _ if routes.is_empty() => Condition::Drained,
        _ if routes.iter().all(|it| it.link.fault().is_some()) => Condition::Unreachable,
        _ if routes.iter().all(|it| it.link != Link::Up) => Condition::Connecting,
        // A maximum of 0 is how a fleet is retired, and its autoscaler is deleted next.
        _ if fleet.max == 0 && !is_wanted => Condition::AtZero,
        FleetState::NotReporting if facts.key_store.failure.is_some() => Condition::Unknown,
        FleetState::NotReporting => Condition::Silent,
        FleetState::NotDelivering => Condition::Stuck,
        _ if is_exhausted(fleet) => Condition::AtLimit,
        FleetState::AtMax if is_wanted && (fleet.unmet > 0 || is_fully_grown) => Condition::AtLimit,
        _ if is_wanted || is_refilling => Condition::Starting,
        FleetState::AtMax => Condition::AtMaximum,
        _ if fleet.replicas == 0 => Condition::AtZero,
        _ => Condition::Following,
    }
}

/// Whether calls lack its servers now. `unmet` alone does not show that, because it includes the
/// calls that are only expected, and stays high for minutes after a rush.
fn is_wanted(fleet: &FleetCapacity, calls_are_refused: bool) -> bool {
    let has_just_had_servers = fleet.ready > 0 && fleet.age_seconds < FRESH_REPORT_SECONDS;
    fleet.waiting > 0 || fleet.unmet > 0 && calls_are_refused && !has_just_had_servers
}

fn level(fleet: &FleetCapacity, condition: Condition, is_wanted: bool) -> Tone {
    match condition {
        Condition::Unreachable => Tone::Bad,
        // Calls wait or are refused, and no other fleet can take them.
        Condition::AtLimit | Condition::Stuck if is_wanted && fleet.unmet > 0 => Tone::Bad,
        Condition::AtLimit | Condition::Stuck | Condition::Starting | Condition::Silent => {
            Tone::Warn
        }
        Condition::AtMaximum | Condition::Following | Condition::AtZero => Tone::Good,
        Condition::Unknown | Condition::Connecting | Condition::Drained => Tone::Idle,
    }
}

/// The servers that are Allocated or Reserved.
fn in_use(fleet: &FleetCapacity) -> u32 {
    (fleet.replicas).saturating_sub(fleet.ready.saturating_add(fleet.starting))
}

/// Whether the fleet has no Ready server, and can have none until a match ends.
pub fn is_exhausted(fleet: &FleetCapacity) -> bool {
    fleet.ready == 0 && in_use(fleet) >= fleet.max
}

/// Explains a fleet's trouble in its cluster's row.
pub fn reason(fleet: &FleetCapacity, condition: Condition) -> String {
    let (name, ready) = (&fleet.fleet, count(fleet.ready.into()));
    let missing = (fleet.target).saturating_sub(in_use(fleet).saturating_add(fleet.ready));
    let missing = counted(missing as usize, "more server", "more servers");
    let max = count(fleet.max.into());
    match condition {
        Condition::AtLimit if fleet.replicas < fleet.max => {
            format!("{name} has {ready} Ready, and is growing to its limit of {max}")
        }
        // Calls would not lack a server if those of its last report were still Ready.
        Condition::AtLimit if fleet.ready > 0 => {
            format!("{name} is at its limit of {max}, and calls need more")
        }
        Condition::AtLimit => format!("{name} is at its limit of {max}, with 0 Ready"),
        Condition::Stuck => format!("{name} has {ready} Ready, and is late with {missing}"),
        Condition::Starting if fleet.target > in_use(fleet).saturating_add(fleet.ready) => {
            format!("{name} has {ready} Ready, and is starting {missing}")
        }
        Condition::Starting => format!("{name} is asked for more servers at its next sync"),
        _ => format!("{name} is {}", condition.words()),
    }
}

/// The fleets in this condition, each as "arena in eu-1".
pub fn names(facts: &Facts, verdicts: &[FleetVerdict], condition: Condition) -> Vec<String> {
    let fleets = facts.fleets.iter().zip(verdicts);
    let chosen = fleets.filter(|(_, verdict)| verdict.condition == condition);
    Vec::from_iter(chosen.map(|(fleet, _)| format!("{} in {}", fleet.fleet, fleet.cluster)))
}

/// Its headline has the totals, and its detail names the fleets that are in trouble.
pub fn note(facts: &Facts, verdicts: &[FleetVerdict]) -> Option<Finding> {
    let troubled = verdicts.iter().filter(|it| it.level.is_trouble());
    let conditions = BTreeSet::from_iter(troubled.clone().map(|it| it.condition));
    let mut groups = Vec::from_iter(conditions.into_iter().map(|condition| {
        let names = listed(&names(facts, verdicts, condition));
        format!("{}: {names}.", capitalized(condition.words()))
    }));
    let mismatches = facts.mismatches.iter();
    groups.extend(mismatches.map(|it| format!("No fleet here matches {}.", it.selectors)));
    if groups.is_empty() {
        return None;
    }

    let mut totals = Vec::new();
    if facts.waiting() > 0 {
        totals.push(format!("{}.", waiting_calls(facts.waiting())));
    }
    // An unreachable fleet is red too, but more room would not help its calls.
    let mut short = (verdicts.iter()).filter(|it| it.condition != Condition::Unreachable);
    if short.any(|it| it.level == Tone::Bad) {
        totals.push("No fleet has room for all the calls.".into());
    }
    let level = troubled.map(|it| it.level).min().unwrap_or(Tone::Warn);
    Some(Finding::new(level, totals.join(" "), groups.join(" ")))
}
