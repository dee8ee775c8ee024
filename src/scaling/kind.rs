//! What a call could be served by, in names that mean the same on every replica.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use allocgate_api::pb::{self, game_server_selector::GameServerState};
use allocgate_config::policy::Policy;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{CallPlan, Candidate, needs::Needs, selector::Selector, sharing::Sharing};

const MAX_STOPS: usize = 128;
const MAX_SELECTORS: usize = 16;
const MAX_SELECTOR_BYTES: usize = 2048;

/// A namespace in a cluster: where a policy leads, and where fleets live.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub struct Pool {
    pub cluster: String,
    pub namespace: String,
}

/// Calls of one kind would take the same new servers, in the same order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kind {
    /// The pools that the calls would try, sorted by tier.
    pub stops: Vec<Stop>,
    /// The calls' selectors for Ready servers.
    pub selectors: Vec<Selector>,
    /// What each of those selectors asks of lists and counters.
    pub needs: Vec<Needs>,
    /// `Some` if there is also a selector for Allocated servers, so that the call may need no new
    /// one.
    pub sharing: Option<Sharing>,
    /// Whether the calls have `allocgate-prefer: selectors`.
    pub by_selector: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stop {
    pub pool: Pool,
    pub tier: usize,
    pub weight: u64,
}

// Replicas send each other many pools, so one is written without the names of its fields.
impl From<(String, String)> for Pool {
    fn from((cluster, namespace): (String, String)) -> Self {
        Self { cluster, namespace }
    }
}

impl From<Pool> for (String, String) {
    fn from(pool: Pool) -> Self {
        (pool.cluster, pool.namespace)
    }
}

impl Pool {
    pub fn of(policy: &Policy) -> Self {
        Self {
            cluster: policy.cluster_name.clone(),
            namespace: policy.target_namespace.clone(),
        }
    }
}

impl Kind {
    /// `None` if the call can take no new server from a cluster that scales through us.
    /// `patience` is how long it would wait, for its latency cap to relax. `request` is decoded
    /// only for a call that may share a server.
    pub fn of(
        plan: &impl CallPlan,
        policies: &[Policy],
        selectors: impl Iterator<Item = pb::GameServerSelector>,
        request: impl Fn() -> pb::AllocationRequest,
        patience: Duration,
    ) -> Option<Self> {
        let reachable = plan
            .candidates()
            .filter(|one| one.within_cap_after <= patience);
        // Under `allocgate-prefer: selectors` a policy comes once for each selector.
        let mut seen = BTreeSet::new();
        let distinct = reachable.filter(|choice| seen.insert(choice.policy));
        let mut choices = Vec::from_iter(distinct.take(MAX_STOPS));
        let rank = |choice: &Candidate| (choice.within_cap_after, choice.tier);
        choices.sort_by_key(|choice| (rank(choice), choice.policy));

        let (mut stops, mut scales) = (Vec::new(), false);
        let mut first_tiers = BTreeMap::new();
        for (tier, members) in choices.chunk_by(|a, b| rank(a) == rank(b)).enumerate() {
            for choice in members {
                let policy = &policies[choice.policy];
                // A call visits a cluster once, and takes no new server from a drained one.
                if *first_tiers.entry(&policy.cluster_name).or_insert(tier) == tier && !policy.drain
                {
                    scales |= !policy.scaling_tokens.is_empty();
                    stops.push(Stop {
                        pool: Pool::of(policy),
                        tier,
                        weight: (choice.weight * 1000.0).ceil() as u64,
                    });
                }
            }
        }
        let mut kind = scales.then_some(Self {
            stops,
            selectors: Vec::new(),
            needs: Vec::new(),
            sharing: None,
            by_selector: choices.iter().any(|choice| choice.by_selector),
        })?;
        let (mut bytes, mut for_running_matches) = (0, Vec::new());
        for selector in selectors.take(MAX_SELECTORS) {
            if selector.game_server_state() == GameServerState::Allocated {
                for_running_matches.push(selector);
            } else {
                bytes += selector.encoded_len();
                if bytes > MAX_SELECTOR_BYTES {
                    break;
                }
                kind.needs.push(Needs::of(&selector));
                kind.selectors.push(selector.into());
            }
        }
        if !for_running_matches.is_empty() {
            kind.sharing = Some(Sharing::of(&for_running_matches, &request()));
        }
        (!kind.selectors.is_empty()).then_some(kind)
    }

    /// The same calls, as if they tried only their first `tiers` tiers.
    pub fn shortened(&self, tiers: usize) -> Self {
        let kept = self.stops.chunk_by(|a, b| a.tier == b.tier).take(tiers);
        Self {
            stops: kept.flatten().cloned().collect(),
            selectors: self.selectors.clone(),
            needs: self.needs.clone(),
            sharing: self.sharing.clone(),
            by_selector: self.by_selector,
        }
    }
}
