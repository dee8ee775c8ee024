//! Gathers each cluster's row, and the facts by which the diagnosis judges it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::SystemTime,
};

use allocgate_config::policy::Policy;
use allocgate_core::{
    gateway::Snapshot,
    upstream::{AddressReport, Route},
};
use allocgate_telemetry::AttemptResult;
use serde::Serialize;

use super::{
    calls::{RecentCall, moved_from},
    diagnosis::{Attempts, ClusterFacts, Link, RouteFacts},
    history::{History, OUTCOMES, Window},
    namespaces::{Membership, memberships},
    words::{Moment, counted},
};

const MAX_ADDRESSES: usize = 20;
/// How long one failed call marks a cluster that is otherwise up.
const ERROR_SECONDS: i64 = 30;

#[derive(Serialize)]
pub struct Cluster {
    pub name: String,
    pub region: String,
    pub has_agent: bool,
    pub last_error: Option<LastError>,
    /// The clusters that took its calls in the last minute.
    pub moved_to: BTreeSet<String>,
    #[serde(flatten)]
    pub membership: Membership,
    /// Its part of all the servers allocated in the last minute.
    pub actual_share: Option<f64>,
    pub attempts: Window<OUTCOMES>,
    pub addresses: Vec<AddressReport>,
}

#[derive(Serialize)]
pub struct LastError {
    pub at: Moment,
    pub message: String,
}

/// A route and its policy. The route of `--local-allocator` has no policy.
type Member<'a> = (Option<&'a Policy>, &'a Route);

/// Every cluster, sorted by name.
pub fn gather(
    snapshot: &Snapshot,
    history: &History,
    calls: &[RecentCall],
    now: SystemTime,
) -> Vec<(Cluster, ClusterFacts)> {
    let mut memberships = memberships(snapshot);
    let mut members: BTreeMap<&str, Vec<Member>> = BTreeMap::new();
    let by_policy = (snapshot.policies.all().iter().map(Some)).zip(&snapshot.routes);
    for (policy, route) in by_policy.chain(snapshot.local_route().map(|route| (None, route))) {
        let members = members.entry(&route.cluster.name).or_default();
        members.push((policy, route));
    }
    let row = |(name, members): (&str, Vec<Member>)| {
        let (policy, Route { cluster, .. }) = members[0];
        let mut row = Cluster {
            name: name.to_owned(),
            region: policy.map_or(name, |policy| &policy.region).to_owned(),
            has_agent: members.iter().any(|(_, route)| route.is_agent()),
            last_error: cluster.last_error().map(|(at, message)| LastError {
                at: Moment::new(at, now),
                message,
            }),
            moved_to: moved_from(name, calls),
            membership: memberships.remove(name).unwrap_or_default(),
            actual_share: None,
            attempts: history.cluster(&cluster.metrics),
            addresses: addresses(&members),
        };
        let facts = row.facts(&members);
        row.addresses.truncate(MAX_ADDRESSES);
        (row, facts)
    };
    let mut rows: Vec<_> = members.into_iter().map(row).collect();

    let allocated =
        |row: &Cluster| row.attempts.last_minute().counts[AttemptResult::Allocated as usize];
    let all: u64 = rows.iter().map(|(row, _)| allocated(row)).sum();
    for (row, _) in &mut rows {
        row.actual_share = (all > 0).then(|| allocated(row) as f64 / all as f64);
    }
    rows
}

/// Lists each address of these routes once, with the failing ones first.
fn addresses(members: &[Member]) -> Vec<AddressReport> {
    let mut addresses: Vec<_> = members
        .iter()
        .flat_map(|(_, route)| route.report())
        .collect();
    addresses.sort_by_key(|report| !is_failing(report));
    let mut seen = HashSet::new();
    addresses.retain(|report| seen.insert((report.endpoint.clone(), report.address)));
    addresses
}

fn is_failing(report: &AddressReport) -> bool {
    report.down || report.breaker_open
}

impl Cluster {
    /// Its tier in the first namespace that sends it new matches.
    pub fn tier(&self) -> usize {
        (self.membership.roles.first()).map_or(usize::MAX, |role| role.tier)
    }

    fn facts(&self, members: &[Member]) -> ClusterFacts {
        let routes = members.iter().map(|(policy, route)| RouteFacts {
            namespace: policy.map(|policy| policy.namespace.clone()),
            target_namespace: route.place.namespace.clone(),
            is_drained: policy.is_some_and(|policy| policy.drain || policy.weight == 0),
            link: self.link(*policy, route),
        });
        let failing = self.addresses.iter().filter(|it| is_failing(it)).count();
        let (attempts, seconds_ago) = self.attempts.lately();
        ClusterFacts {
            name: self.name.clone(),
            routes: routes.collect(),
            is_drained_at_home: self.membership.is_drained_at_home(),
            failing_addresses: (failing > 0).then(|| {
                let all = counted(self.addresses.len(), "address", "addresses");
                format!("{failing} of {all} down: {}", self.cause(&self.addresses))
            }),
            fresh_error: self.fresh_error().map(str::to_owned),
            attempts: Attempts {
                total: attempts.total(),
                empty: attempts.counts[AttemptResult::Empty as usize],
                contended: attempts.counts[AttemptResult::Contention as usize],
                seconds_ago,
            },
        }
    }

    fn link(&self, policy: Option<&Policy>, route: &Route) -> Link {
        match (route.unusable(), policy) {
            (Some(why), None) => return Link::Unusable(why.to_owned()),
            (Some(why), Some(policy)) => {
                return Link::Unusable(format!("{}: policy {}: {why}", policy.origin, policy.id()));
            }
            (None, _) if route.is_up() => return Link::Up,
            (None, _) => {}
        }
        let addresses = route.report();
        let has_failed = route.cluster.is_shunned() || self.fresh_error().is_some();
        if has_failed || addresses.iter().any(is_failing) {
            Link::Down(self.cause(&addresses))
        } else {
            Link::Connecting
        }
    }

    /// Why these addresses fail: what a health check found, or else what the last call did.
    fn cause(&self, addresses: &[AddressReport]) -> String {
        let mut down = addresses.iter().filter(|report| report.down);
        let from_check =
            down.find_map(|it| Some(format!("{}: {}", it.endpoint, it.last_error.as_ref()?)));
        let from_call = || self.last_error.as_ref().map(|error| error.message.clone());
        from_check.or_else(from_call).unwrap_or_default()
    }

    fn fresh_error(&self) -> Option<&str> {
        let error = self.last_error.as_ref()?;
        (error.at.seconds_ago < ERROR_SECONDS).then_some(&error.message)
    }
}
