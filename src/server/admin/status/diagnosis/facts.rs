//! What a diagnosis is made from. All of it is plain data.

use allocgate_core::store;
use allocgate_scaling::{FleetCapacity, Mismatch};
use allocgate_telemetry::Ending;

use crate::admin::status::{
    configuration::{Certificate, Configuration},
    issuers::Issuer,
    replicas::{Replica, Traffic},
};

pub struct Facts<'a> {
    /// The calls of all the replicas that are known.
    pub traffic: &'a Traffic,
    pub clusters: &'a [ClusterFacts],
    pub fleets: &'a [FleetCapacity],
    /// Recent calls whose selectors match none of the fleets that report.
    pub mismatches: &'a [Mismatch],
    pub key_store: &'a store::Health,
    /// Whether `--idempotency-fail-open` is set.
    pub keys_fail_open: bool,
    pub configuration: &'a [Configuration],
    pub held_edits: &'a [String],
    /// The certificate that expires soonest is first.
    pub certificates: &'a [Certificate],
    pub issuers: &'a [Issuer],
    /// This is empty without Redis.
    pub replicas: &'a [Replica],
}

#[derive(Clone, Debug, Default)]
pub struct ClusterFacts {
    /// The name as the policies give it. Agones allows a blank one.
    pub name: String,
    /// There is one for each of its policies, and one for `--local-allocator`.
    pub routes: Vec<RouteFacts>,
    /// Whether it is drained in the namespace that its row shows.
    pub is_drained_at_home: bool,
    /// How many of its addresses fail, and why, if any does.
    pub failing_addresses: Option<String>,
    /// The error of an attempt that has only just failed.
    pub fresh_error: Option<String>,
    pub attempts: Attempts,
}

#[derive(Clone, Debug)]
pub struct RouteFacts {
    /// The policy's namespace. `--local-allocator` has none.
    pub namespace: Option<String>,
    /// The namespace in the cluster, which is that of its fleets.
    pub target_namespace: String,
    /// The policy is drained or has weight 0, so it gives the cluster no new matches.
    pub is_drained: bool,
    pub link: Link,
}

/// Whether a route leads anywhere. The text says why it does not.
#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    Up,
    /// It has no connection yet, and no error.
    Connecting,
    Down(String),
    /// It cannot even be dialled, as when its secret is missing.
    Unusable(String),
}

/// A cluster's latest few attempts on this replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts {
    pub total: u64,
    pub empty: u64,
    pub contended: u64,
    /// At most this long has passed since the last of them.
    pub seconds_ago: u64,
}

impl Facts<'_> {
    /// Whether calls are being told "no server" now.
    pub(super) fn is_refusing(&self) -> bool {
        self.traffic.latest.of(Ending::NoServer) > 0
    }

    /// Whether most of the calls that lack a server have a selector that matches no fleet.
    pub(super) fn is_mostly_mismatches(&self) -> bool {
        let mismatched: f64 = self.mismatches.iter().map(|it| it.calls).sum();
        let lacking = self.traffic.last_minute.of(Ending::NoServer) + self.waiting();
        mismatched * 2.0 > lacking as f64
    }

    /// How many calls wait for a server. The fleets' shares reach this replica sooner than the
    /// other replicas' totals do, and their sum must never exceed the total that the page shows.
    pub(super) fn waiting(&self) -> u64 {
        let shares = self.fleets.iter().map(|fleet| u64::from(fleet.waiting));
        self.traffic.waiting.max(shares.sum())
    }
}

impl Link {
    pub(super) fn fault(&self) -> Option<&str> {
        match self {
            Self::Down(why) | Self::Unusable(why) => Some(why),
            Self::Up | Self::Connecting => None,
        }
    }
}
