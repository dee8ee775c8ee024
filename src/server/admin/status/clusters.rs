//! One row for each cluster: where it stands in the policies, and how it is doing.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::SystemTime,
};

use allocgate_config::policy::Policy;
use allocgate_core::{
    gateway::Snapshot,
    upstream::{AddressReport, Route},
};
use allocgate_telemetry::{AttemptResult, label_enum};
use serde::Serialize;

use super::{
    calls::{RecentCall, moved_from},
    history::{History, OUTCOMES, Window},
    namespaces::Membership,
    words::{Moment, Tone, counted},
};

const MAX_ADDRESSES: usize = 20;
/// How long one failed call marks a cluster that is otherwise up.
const ERROR_SECONDS: i64 = 30;

label_enum! {
    /// A cluster's health. The variants are ordered from worst to best.
    Health {
        /// No policy for it can be used, as when its secret is missing.
        Unusable = "unusable",
        Down = "down",
        /// It takes calls, but some fail, or some of its addresses or policies do.
        Degraded = "degraded",
        /// It mostly answers "no server".
        Empty = "empty",
        Connecting = "connecting",
        Up = "up",
        /// Drained in its first namespace, but other policies still send it new matches.
        PartlyDrained = "partly_drained",
        /// Drained, or weight 0: it gets no new matches.
        Drained = "drained",
    }
}

impl Health {
    pub fn tone(self) -> Tone {
        match self {
            Self::Unusable | Self::Down => Tone::Bad,
            Self::Degraded | Self::Empty => Tone::Warn,
            Self::Up => Tone::Good,
            Self::Connecting | Self::PartlyDrained | Self::Drained => Tone::Idle,
        }
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Empty => "full",
            Self::PartlyDrained => "partly drained",
            _ => self.as_str(),
        }
    }

    pub fn is_trouble(self) -> bool {
        self.tone() <= Tone::Warn
    }
}

#[derive(Serialize)]
pub struct Cluster {
    pub name: String,
    pub region: String,
    pub has_agent: bool,
    pub health: Health,
    /// Why the cluster's health is anything other than up.
    pub reason: Option<String>,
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

/// Every cluster, those in trouble first.
pub fn rows(
    snapshot: &Snapshot,
    mut memberships: BTreeMap<&str, Membership>,
    history: &History,
    calls: &[RecentCall],
    now: SystemTime,
) -> Vec<Cluster> {
    let policies = snapshot.policies.all();
    let mut members: BTreeMap<&str, (Option<&Policy>, Vec<&Route>)> = BTreeMap::new();
    let by_policy = policies.iter().map(Some).zip(&snapshot.routes);
    for (policy, route) in by_policy.chain(snapshot.local_route().map(|route| (None, route))) {
        let (_, routes) = members
            .entry(&route.cluster.name)
            .or_insert((policy, Vec::new()));
        routes.push(route);
    }
    let row = |(name, (policy, routes)): (&str, (Option<&Policy>, Vec<&Route>))| {
        let cluster = &routes[0].cluster;
        let mut row = Cluster {
            name: name.to_owned(),
            region: policy.map_or(name, |policy| &policy.region).to_owned(),
            has_agent: routes.iter().any(|route| route.is_agent()),
            health: Health::Up,
            reason: None,
            last_error: cluster.last_error().map(|(at, message)| LastError {
                at: Moment::new(at, now),
                message,
            }),
            moved_to: moved_from(name, calls),
            membership: memberships.remove(name).unwrap_or_default(),
            actual_share: None,
            attempts: history.cluster(&cluster.metrics),
            addresses: addresses(&routes),
        };
        (row.health, row.reason) = diagnose(&row, &routes, policy.is_some());
        row.addresses.truncate(MAX_ADDRESSES);
        row
    };
    let mut rows: Vec<_> = members.into_iter().map(row).collect();

    let allocated =
        |row: &Cluster| row.attempts.last_minute().counts[AttemptResult::Allocated as usize];
    let all: u64 = rows.iter().map(allocated).sum();
    for row in &mut rows {
        row.actual_share = (all > 0).then(|| allocated(row) as f64 / all as f64);
    }
    rows.sort_by_key(|row| {
        let tier = row
            .membership
            .roles
            .first()
            .map_or(usize::MAX, |role| role.tier);
        (row.health.tone().min(Tone::Good), tier)
    });
    rows
}

/// Lists each address of these routes once, with the failing ones first.
fn addresses(routes: &[&Route]) -> Vec<AddressReport> {
    let mut addresses: Vec<_> = routes.iter().flat_map(|route| route.report()).collect();
    addresses.sort_by_key(|report| !is_failing(report));
    let mut seen = HashSet::new();
    addresses.retain(|report| seen.insert((report.endpoint.clone(), report.address)));
    addresses
}

pub fn is_failing(report: &AddressReport) -> bool {
    report.down || report.breaker_open
}

fn diagnose(row: &Cluster, routes: &[&Route], has_policy: bool) -> (Health, Option<String>) {
    let unusable = routes.iter().find_map(|route| route.unusable());
    let failing = row
        .addresses
        .iter()
        .filter(|report| is_failing(report))
        .count();
    let from_check = row
        .addresses
        .iter()
        .filter(|report| report.down)
        .find_map(|report| {
            Some(format!(
                "{}: {}",
                report.endpoint,
                report.last_error.as_ref()?
            ))
        });
    let from_call = row.last_error.as_ref().map(|error| error.message.clone());
    let has_fresh_error = row
        .last_error
        .as_ref()
        .is_some_and(|error| error.at.seconds_ago < ERROR_SECONDS);
    let lately = row.attempts.lately();
    let mostly = |result: AttemptResult| lately.counts[result as usize] * 2 > lately.total();

    if routes.iter().all(|route| route.unusable().is_some()) {
        (Health::Unusable, unusable.map(str::to_owned))
    } else if !routes.iter().any(|route| route.is_up()) {
        match from_check
            .or(from_call
                .filter(|_| failing > 0 || has_fresh_error || routes[0].cluster.is_shunned()))
        {
            Some(why) => (Health::Down, Some(why)),
            None => (Health::Connecting, None),
        }
    } else if let Some(why) = unusable {
        (
            Health::Degraded,
            Some(format!("one of its policies cannot be used: {why}")),
        )
    } else if failing > 0 {
        let all = counted(row.addresses.len(), "address", "addresses");
        let why = from_check.or(from_call).unwrap_or_default();
        (
            Health::Degraded,
            Some(format!("{failing} of {all} down: {why}")),
        )
    } else if has_policy && row.membership.roles.is_empty() {
        let why = if routes.iter().any(|route| route.drain) {
            "takes only ALLOCATED selectors"
        } else {
            "weight 0"
        };
        (Health::Drained, Some(why.into()))
    } else if has_fresh_error {
        (Health::Degraded, from_call)
    } else if mostly(AttemptResult::Empty) {
        (
            Health::Empty,
            Some("has no free server for most calls".into()),
        )
    } else if mostly(AttemptResult::Contention) {
        (
            Health::Degraded,
            Some("reports contention for most calls".into()),
        )
    } else if row.membership.is_drained_at_home() {
        let why = "other policies still send it new matches";
        (Health::PartlyDrained, Some(why.into()))
    } else {
        (Health::Up, None)
    }
}
