//! What a call could be served by, in names that mean the same on every replica.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use allocgate_api::pb::{
    self, game_server_selector::GameServerState, label_match_expressions::Operator,
};
use allocgate_config::policy::Policy;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{CallPlan, Candidate};

const MAX_STOPS: usize = 128;
const MAX_SELECTORS: usize = 16;
const MAX_SELECTOR_BYTES: usize = 2048;

/// A namespace in a cluster: where a policy leads, and where fleets live.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// Whether there is also a selector for Allocated servers, so that the call may need no new
    /// one.
    pub shares: bool,
    /// Whether the calls have `allocgate-prefer: selectors`.
    pub by_selector: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stop {
    pub pool: Pool,
    pub tier: usize,
    pub weight: u64,
}

/// A selector's conditions on labels. Counters and lists are left out, because a server that has
/// not started has none to compare.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selector(Vec<Condition>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Condition {
    key: String,
    /// The values that the label may have. `None` allows any.
    values: Option<Vec<String>>,
    negated: bool,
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
    /// `patience` is how long it would wait, for its latency cap to relax.
    pub fn of(
        plan: &impl CallPlan,
        policies: &[Policy],
        selectors: impl Iterator<Item = pb::GameServerSelector>,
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
            shares: false,
            by_selector: choices.iter().any(|choice| choice.by_selector),
        })?;
        let mut bytes = 0;
        for selector in selectors.take(MAX_SELECTORS) {
            if selector.game_server_state() == GameServerState::Allocated {
                kind.shares = true;
            } else {
                bytes += selector.encoded_len();
                if bytes > MAX_SELECTOR_BYTES {
                    break;
                }
                kind.selectors.push(selector.into());
            }
        }
        (!kind.selectors.is_empty()).then_some(kind)
    }
}

impl From<pb::GameServerSelector> for Selector {
    fn from(selector: pb::GameServerSelector) -> Self {
        let labels = selector.match_labels.into_iter();
        let labels = labels.map(|(key, value)| Condition {
            key,
            values: Some(vec![value]),
            negated: false,
        });
        let expressions = selector.match_expressions.into_iter().map(|expression| {
            let operator = expression.operator();
            Condition {
                key: expression.key,
                values: matches!(operator, Operator::In | Operator::NotIn)
                    .then_some(expression.values),
                negated: matches!(operator, Operator::NotIn | Operator::DoesNotExist),
            }
        });
        Self(labels.chain(expressions).collect())
    }
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|condition| {
            let allowed = |value| condition.values.as_ref().is_none_or(|v| v.contains(value));
            labels.get(&condition.key).is_some_and(allowed) != condition.negated
        })
    }
}
