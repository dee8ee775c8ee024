//! The clusters that one kind of request may use, in tiers, with their weights.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::BuildHasher,
    time::Duration,
};

use allocgate_config::policy::Policy;

use super::Placement;

/// The most names that an error message lists. A longer message would only be cut off.
const MAX_NAMED: usize = 30;

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// The tiers, in the order in which they are tried. Each has at least one choice.
    pub tiers: Vec<Tier>,
    /// Matching policies that this request cannot use, by index.
    pub left_out: Vec<(usize, LeftOut)>,
}

#[derive(Debug, Clone)]
pub struct Tier {
    pub priority: u32,
    pub choices: Vec<Choice>,
    /// Running totals of the weights, so that a draw is a binary search.
    totals: Vec<f64>,
}

/// One policy in a tier.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Choice {
    /// Index into the policies that the plan was made from.
    pub policy: usize,
    /// [`Choice::cluster_named`]: equal for policies that share a `clusterName`, in any plan.
    pub cluster: usize,
    /// A cluster's choices in a tier add up to the mean of its policies' weights.
    pub weight: f64,
    /// Its tier's position, before any split by selector.
    pub tier: usize,
    /// Under `allocgate-prefer: selectors`, the one selector to ask for.
    pub selector: Option<u8>,
    /// How long a call must have waited for its latency cap to allow this region.
    pub within_cap_after: Duration,
    pub spill_after: Duration,
}

impl Choice {
    pub fn cluster_named(name: &str) -> usize {
        foldhash::quality::FixedState::default().hash_one(name) as usize
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum LeftOut {
    #[error("weight 0")]
    WeightZero,
    #[error("drained, and the request has no ALLOCATED selector")]
    Drained,
    #[error("not in allocgate-clusters")]
    NotInClusters,
    #[error("region not in allocgate-regions")]
    NotInRegions,
    #[error("region above allocgate-max-latency")]
    TooFar,
    #[error("region not measured for every player, which allocgate-max-latency requires")]
    Unmeasured,
}

impl Plan {
    /// `selected` holds the positions in `policies` of those that match the request. `backfill`
    /// says whether the request has an ALLOCATED selector, without which drained clusters are left
    /// out.
    pub fn new(
        policies: &[Policy],
        selected: &[usize],
        placement: &Placement,
        backfill: bool,
    ) -> Self {
        let mut left_out = Vec::new();
        let mut grouped: BTreeMap<_, Vec<(usize, Duration)>> = BTreeMap::new();
        for &index in selected {
            let policy = &policies[index];
            let rank = placement.rank(policy);
            match rank {
                Err(reason) => left_out.push((index, reason)),
                Ok(_) if policy.drain && !backfill => left_out.push((index, LeftOut::Drained)),
                Ok((rank, within_cap_after)) => grouped
                    .entry((rank, policy.priority))
                    .or_default()
                    .push((index, within_cap_after)),
            }
        }

        let mut tiers = Vec::new();
        for ((_, priority), members) in grouped {
            let mut sharing: HashMap<&str, f64> = HashMap::new();
            for &(index, _) in &members {
                *sharing.entry(&policies[index].cluster_name).or_default() += 1.0;
            }
            let mut choices = Vec::new();
            for (index, within_cap_after) in members {
                let Policy {
                    cluster_name,
                    weight,
                    spill_after,
                    ..
                } = &policies[index];
                if *weight == 0 {
                    left_out.push((index, LeftOut::WeightZero));
                    continue;
                }
                choices.push(Choice {
                    policy: index,
                    cluster: Choice::cluster_named(cluster_name),
                    weight: f64::from(*weight) / sharing[cluster_name.as_str()],
                    tier: tiers.len(),
                    selector: None,
                    within_cap_after,
                    spill_after: spill_after.unwrap_or_default(),
                });
            }
            if !choices.is_empty() {
                tiers.push(Tier::new(priority, choices));
            }
        }
        Self { tiers, left_out }
    }

    /// A plan whose only choice is this policy.
    pub fn only(policy: Policy) -> Self {
        Self::new(&[policy], &[0], &Placement::default(), false)
    }

    /// Repeats each tier once for every selector, so that a whole tier is asked for one selector
    /// before the next. `may_ask` leaves out a policy that cannot take the selector.
    pub fn by_selector(&self, selectors: u8, may_ask: impl Fn(usize, u8) -> bool) -> Self {
        let passes = self
            .tiers
            .iter()
            .flat_map(|tier| (0..selectors).map(move |at| (tier, at)));
        let tiers = passes.filter_map(|(tier, at)| {
            let asked = tier
                .choices
                .iter()
                .filter(|choice| may_ask(choice.policy, at));
            let choices = Vec::from_iter(asked.map(|&choice| Choice {
                selector: Some(at),
                ..choice
            }));
            (!choices.is_empty()).then(|| Tier::new(tier.priority, choices))
        });
        Self {
            tiers: tiers.collect(),
            left_out: Vec::new(),
        }
    }

    pub fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.tiers.iter().flat_map(|tier| &tier.choices)
    }

    /// Explains a plan that has no tiers: why its policies were left out, and which regions or
    /// clusters the caller could have named.
    pub fn why_no_cluster(&self, policies: &[Policy]) -> String {
        let mut reasons: BTreeMap<LeftOut, usize> = BTreeMap::new();
        let mut names = BTreeSet::new();
        let by_cluster =
            (self.left_out.iter()).all(|(_, reason)| *reason == LeftOut::NotInClusters);
        for &(index, reason) in &self.left_out {
            *reasons.entry(reason).or_default() += 1;
            let Policy {
                cluster_name,
                region,
                ..
            } = &policies[index];
            names.insert(if by_cluster { cluster_name } else { region }.as_str());
        }
        let reasons = reasons
            .iter()
            .map(|(reason, count)| format!("{reason} ({count})"));
        let names: Vec<_> = names.into_iter().take(MAX_NAMED).collect();
        format!(
            "the matching policies leave no cluster: {}; their {} are: {}",
            reasons.collect::<Vec<_>>().join(", "),
            if by_cluster { "clusters" } else { "regions" },
            names.join(", "),
        )
    }
}

impl Tier {
    fn new(priority: u32, choices: Vec<Choice>) -> Self {
        let running = choices.iter().scan(0.0, |total, choice| {
            *total += choice.weight;
            Some(*total)
        });
        Self {
            priority,
            totals: running.collect(),
            choices,
        }
    }

    fn total(&self) -> f64 {
        self.totals[self.totals.len() - 1]
    }

    /// The part of this tier's calls that go to `choice` first, from 0 to 1.
    pub fn share(&self, choice: &Choice) -> f64 {
        choice.weight / self.total()
    }

    /// The position of the choice that `fraction`, from 0 to 1, falls on.
    pub(super) fn draw(&self, fraction: f64) -> usize {
        let point = fraction * self.total();
        let position = self.totals.partition_point(|&total| total <= point);
        position.min(self.choices.len() - 1)
    }
}
