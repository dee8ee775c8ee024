//! Each cluster's health, the namespaces that have no cluster left, and the findings about both.

use std::collections::{BTreeMap, HashMap};

use allocgate_api::{DEFAULT_NAMESPACE, clip};
use allocgate_scaling::FleetCapacity;
use serde::Serialize;

use super::{
    ClusterFacts, Facts, Finding, FleetVerdict, Link, RouteFacts,
    fleets::{self, Condition},
};
use crate::admin::status::words::{MAX_LISTED, Tone, cluster_title, count, counted, listed};

const MAX_NAME_BYTES: usize = 40;

/// A cluster's health. Of two that are equally urgent, the earlier one is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// No policy for it can be used, as when its secret is missing.
    Unusable,
    Down,
    /// It takes calls, but some fail, or some of its addresses or policies do.
    Degraded,
    /// A fleet has run out, and no other has a Ready server or is starting one.
    #[serde(rename = "empty")]
    Full,
    AtLimit,
    Stuck,
    Starting,
    /// It answers "no server", and no fleet's report says why. Agones gives that answer both
    /// when it is full and when a selector matches nothing.
    #[serde(rename = "empty")]
    NoMatch,
    Connecting,
    Up,
    /// Drained in its first namespace, but other policies still send it new matches.
    PartlyDrained,
    /// Drained, or weight 0: it gets no new matches.
    Drained,
}

#[derive(Debug, Serialize)]
pub struct ClusterVerdict {
    pub health: Health,
    pub level: Tone,
    /// Why the cluster's health is anything other than up.
    pub reason: Option<String>,
}

/// A namespace in which no new match can start.
#[derive(Debug, Serialize)]
pub struct Stranded {
    pub namespace: String,
    pub reason: String,
}

type JudgedFleet<'a> = (&'a FleetCapacity, &'a FleetVerdict);

impl Health {
    /// The words of its pill.
    pub fn words(self) -> &'static str {
        match self {
            Self::Unusable => "unusable",
            Self::Down => "down",
            Self::Degraded => "degraded",
            Self::Full => "full",
            Self::AtLimit => "fleet at its limit",
            Self::Stuck => "fleet stuck",
            Self::Starting => "starting servers",
            Self::NoMatch => "no matching server",
            Self::Connecting => "connecting",
            Self::Up => "up",
            Self::PartlyDrained => "partly drained",
            Self::Drained => "drained",
        }
    }

    /// What a headline says after the names of this many clusters.
    fn predicate(self, clusters: usize) -> String {
        let [is, has] = if clusters == 1 {
            ["is", "has"]
        } else {
            ["are", "have"]
        };
        match self {
            Self::AtLimit => format!("{has} a fleet at its limit"),
            Self::Stuck => format!("{has} a stuck fleet"),
            Self::NoMatch => "had no matching server".into(),
            _ => format!("{is} {}", self.words()),
        }
    }

    fn because(self, level: Tone, reason: impl Into<String>) -> ClusterVerdict {
        ClusterVerdict {
            health: self,
            level,
            reason: Some(reason.into()),
        }
    }

    fn plainly(self, level: Tone) -> ClusterVerdict {
        ClusterVerdict {
            health: self,
            level,
            reason: None,
        }
    }
}

pub fn judge(facts: &Facts, fleets: &[FleetVerdict]) -> Vec<ClusterVerdict> {
    let mut by_cluster = HashMap::<_, Vec<_>>::new();
    for judged in facts.fleets.iter().zip(fleets) {
        by_cluster
            .entry(&judged.0.cluster)
            .or_default()
            .push(judged);
    }
    let verdicts = facts.clusters.iter().map(|cluster| {
        let fleets = by_cluster.get(&cluster.name).map_or(&[][..], Vec::as_slice);
        out_of_service(cluster).unwrap_or_else(|| in_service(cluster, fleets, facts))
    });
    verdicts.collect()
}

/// The verdict on a cluster that can take no new match, however many servers it has.
fn out_of_service(cluster: &ClusterFacts) -> Option<ClusterVerdict> {
    let links = || {
        let open = cluster.routes.iter().filter(|route| !route.is_drained);
        open.map(|route| &route.link)
    };
    if links().next().is_none() {
        // Switching a cluster off is what it is drained for, so that is no outage.
        let mut faults = cluster.routes.iter().map(|route| route.link.fault());
        let reason = match faults.clone().flatten().next() {
            Some(why) if faults.all(|it| it.is_some()) => {
                format!("gets no new matches, and cannot be reached: {why}")
            }
            _ => "gets no new matches".into(),
        };
        return Some(Health::Drained.because(Tone::Idle, reason));
    }
    if links().any(|link| *link == Link::Up) {
        return None;
    }
    let down = links().find(|link| matches!(link, Link::Down(_)));
    Some(match down.or(links().find(|link| link.fault().is_some())) {
        Some(Link::Down(why)) => Health::Down.because(Tone::Bad, why),
        Some(Link::Unusable(why)) => Health::Unusable.because(Tone::Bad, why),
        _ => Health::Connecting.plainly(Tone::Idle),
    })
}

fn in_service(cluster: &ClusterFacts, fleets: &[JudgedFleet], facts: &Facts) -> ClusterVerdict {
    let troubles = [
        fault(cluster).map(|why| Health::Degraded.because(Tone::Warn, why)),
        shortage(fleets),
        unexplained_misses(cluster, fleets, facts),
    ];
    let troubles = troubles.into_iter().flatten();
    match troubles.min_by_key(|verdict| (verdict.level, verdict.health)) {
        Some(worst) => worst,
        None if cluster.is_drained_at_home => {
            Health::PartlyDrained.because(Tone::Idle, "other policies still send it new matches")
        }
        None => Health::Up.plainly(Tone::Good),
    }
}

/// Why some calls fail in a cluster that takes others.
fn fault(cluster: &ClusterFacts) -> Option<String> {
    let unusable = cluster.routes.iter().find_map(|route| match &route.link {
        Link::Unusable(why) => Some(format!("one of its policies cannot be used: {why}")),
        _ => None,
    });
    let is_contended = cluster.attempts.contended * 2 > cluster.attempts.total;
    unusable
        .or_else(|| cluster.failing_addresses.clone())
        .or_else(|| cluster.fresh_error.clone())
        .or_else(|| is_contended.then(|| "reports contention for most calls".into()))
}

/// The trouble of the cluster's worst fleet. A silent fleet says nothing about its cluster.
fn shortage(fleets: &[JudgedFleet]) -> Option<ClusterVerdict> {
    let has_servers = fleets
        .iter()
        .any(|(fleet, verdict)| match verdict.condition {
            Condition::AtLimit => !fleets::is_exhausted(fleet),
            Condition::Starting | Condition::Silent | Condition::Unknown => true,
            _ => fleet.ready > 0,
        });
    let troubles = fleets.iter().filter_map(|(fleet, verdict)| {
        let health = match verdict.condition {
            Condition::AtLimit if has_servers => Health::AtLimit,
            Condition::AtLimit => Health::Full,
            Condition::Stuck => Health::Stuck,
            Condition::Starting => Health::Starting,
            Condition::Unreachable => Health::Degraded,
            _ => return None,
        };
        Some(health.because(verdict.level, fleets::reason(fleet, verdict.condition)))
    });
    troubles.min_by_key(|verdict| (verdict.level, verdict.health))
}

/// Misses count only where the fleets' reports know no better. A waiting call polls many times, so
/// they would outnumber the allocations long after the fleet has refilled.
fn unexplained_misses(
    cluster: &ClusterFacts,
    fleets: &[JudgedFleet],
    facts: &Facts,
) -> Option<ClusterVerdict> {
    let attempts = cluster.attempts;
    if attempts.empty * 2 <= attempts.total {
        return None;
    }
    let reporting = fleets
        .iter()
        .filter(|(_, it)| !matches!(it.condition, Condition::Silent | Condition::Unknown));
    let reason = match reporting.map(|(fleet, _)| fleet.age_seconds).min() {
        None => {
            "it answered \"no server\" to most of its latest attempts; no fleet reports from it, \
             so it may be full or the calls' selectors may match nothing"
        }
        Some(age) if age <= attempts.seconds_ago || facts.is_mostly_mismatches() => return None,
        Some(_) => "it has answered \"no server\" to most attempts since its fleets last reported",
    };
    Some(Health::NoMatch.because(Tone::Warn, reason))
}

/// `default` is first.
pub fn stranded(facts: &Facts) -> Vec<Stranded> {
    let mut namespaces = BTreeMap::<_, Vec<&RouteFacts>>::new();
    for route in facts.clusters.iter().flat_map(|cluster| &cluster.routes) {
        if let Some(name) = &route.namespace {
            let key = (name != DEFAULT_NAMESPACE, name);
            namespaces.entry(key).or_default().push(route);
        }
    }
    let stranded = namespaces.into_iter().filter_map(|((_, name), routes)| {
        let mut causes = [(0, "drained or at weight 0"), (0, "unusable"), (0, "down")];
        for route in routes {
            let cause = match route.link {
                _ if route.is_drained => 0,
                Link::Unusable(_) => 1,
                Link::Down(_) => 2,
                Link::Up | Link::Connecting => return None,
            };
            causes[cause].0 += 1;
        }
        let causes = causes.iter().filter(|(policies, _)| *policies > 0);
        let causes = Vec::from_iter(causes.map(|(policies, cause)| format!("{policies} {cause}")));
        Some(Stranded {
            namespace: name.clone(),
            reason: format!("of its policies, {}", causes.join(", ")),
        })
    });
    stranded.collect()
}

pub fn findings(
    facts: &Facts,
    verdicts: &[ClusterVerdict],
    fleets: &[FleetVerdict],
    stranded: &[Stranded],
) -> Vec<Finding> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (cluster, verdict) in facts.clusters.iter().zip(verdicts) {
        groups
            .entry(verdict.health)
            .or_default()
            .push((cluster, verdict));
    }
    let mut findings = Vec::from_iter(groups.values().filter_map(|group| of_group(group)));
    findings.extend(match stranded {
        [] => None,
        [only] => {
            let headline = format!("No cluster left in namespace {}", only.namespace);
            Some(Finding::new(Tone::Bad, headline, &only.reason))
        }
        _ => {
            let headline = format!("No cluster left in {} namespaces", stranded.len());
            Some(Finding::new(Tone::Bad, headline, "They are listed above."))
        }
    });
    let silent = fleets::names(facts, fleets, Condition::Silent);
    if !silent.is_empty() {
        let headline = counted(silent.len(), "fleet is", "fleets are") + " not reporting";
        let detail = format!("The gateway cannot scale {}.", listed(&silent));
        findings.push(Finding::new(Tone::Warn, headline, detail));
    }
    if findings.is_empty() {
        findings.push(of_calm(verdicts));
    }
    findings
}

/// One finding for the clusters that have the same health, if that is trouble.
fn of_group(group: &[(&ClusterFacts, &ClusterVerdict)]) -> Option<Finding> {
    let level = group.iter().map(|(_, verdict)| verdict.level).min();
    let level = level.filter(|level| level.is_trouble())?;
    let name = |cluster: &ClusterFacts| clip(cluster_title(&cluster.name), MAX_NAME_BYTES);
    let subject = match group {
        [_] | [_, _] => listed(&Vec::from_iter(group.iter().map(|(it, _)| name(it)))),
        _ => counted(group.len(), "cluster", "clusters"),
    };
    let headline = format!("{subject} {}", group[0].1.health.predicate(group.len()));

    // Clusters that share a reason are named together, so that it is said once.
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for (cluster, verdict) in group {
        let reason = verdict.reason.as_deref().unwrap_or_default();
        reasons.entry(reason).or_default().push(name(cluster));
    }
    let reasons = reasons.into_iter().take(MAX_LISTED);
    let reasons = reasons.map(|(reason, names)| match listed(&names) {
        names if names == subject => reason.to_owned(),
        names => format!("{names}: {reason}"),
    });
    let detail = Vec::from_iter(reasons).join(" · ");
    Some(Finding::new(level, headline, detail))
}

fn of_calm(verdicts: &[ClusterVerdict]) -> Finding {
    let with = |health| verdicts.iter().filter(|it| it.health == health).count();
    let (up, all) = (
        with(Health::Up),
        counted(verdicts.len(), "cluster", "clusters"),
    );
    if verdicts.is_empty() {
        return Finding::new(Tone::Bad, "No clusters", "No policy is loaded.");
    }
    if up == verdicts.len() {
        return Finding::new(Tone::Good, format!("{all} up"), "None is failing or full.");
    }
    let others = [Health::Drained, Health::PartlyDrained, Health::Connecting];
    let others = others.into_iter().filter(|health| with(*health) > 0);
    let others = others.map(|health| format!("{} {}", with(health), health.words()));
    let level = match up + with(Health::PartlyDrained) {
        0 => Tone::Warn,
        _ => Tone::Good,
    };
    let headline = format!("{} of {all} up", count(up as u64));
    Finding::new(level, headline, Vec::from_iter(others).join(", "))
}
