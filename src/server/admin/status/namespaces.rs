//! What each namespace's policies make of the clusters, for a request with no selector or placement header.

use std::collections::BTreeMap;

use allocgate_api::DEFAULT_NAMESPACE;
use allocgate_config::policy::Policy;
use allocgate_core::{
    gateway::Snapshot,
    routing::{Placement, Plan},
};
use serde::Serialize;

/// At most this many namespaces are listed for one cluster.
const MAX_LISTED: usize = 20;

/// One cluster's place in each namespace that has a policy for it, with `default` first.
#[derive(Default, Serialize)]
pub struct Membership {
    pub roles: Vec<Role>,
    /// The namespaces in which one of its policies is drained or has weight 0.
    pub drained_in: Vec<String>,
    /// The first namespace that has a policy for it.
    #[serde(skip)]
    pub home: Option<String>,
}

#[derive(Serialize)]
pub struct Role {
    pub namespace: String,
    /// Tiers count from 1, in the order in which they are tried.
    pub tier: usize,
    pub priority: u32,
    /// Its part of the calls that reach its tier.
    pub intended_share: f64,
}

/// The key is the cluster's name.
type Memberships<'a> = BTreeMap<&'a str, Membership>;

pub fn memberships(snapshot: &Snapshot) -> Memberships<'_> {
    let policies = snapshot.policies.all();
    let mut members: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (index, policy) in policies.iter().enumerate() {
        members.entry(&policy.namespace).or_default().push(index);
    }
    let default = members.remove_entry(DEFAULT_NAMESPACE);
    let mut all = Memberships::new();
    for (namespace, selected) in default.into_iter().chain(members) {
        add(&mut all, policies, namespace, &selected);
    }
    all
}

fn add<'a>(all: &mut Memberships<'a>, policies: &'a [Policy], namespace: &str, selected: &[usize]) {
    let plan = Plan::new(policies, selected, &Placement::default(), false);
    for &(policy, _) in &plan.left_out {
        let drained_in = &mut membership(all, &policies[policy]).drained_in;
        if drained_in.len() < MAX_LISTED && drained_in.last().is_none_or(|at| at != namespace) {
            drained_in.push(namespace.to_owned());
        }
    }
    for (number, tier) in (1..).zip(&plan.tiers) {
        for choice in &tier.choices {
            let roles = &mut membership(all, &policies[choice.policy]).roles;
            let has_room = roles.len() < MAX_LISTED;
            match roles.last_mut() {
                Some(role) if role.namespace == namespace && role.tier == number => {
                    role.intended_share += tier.share(choice);
                }
                _ if has_room => roles.push(Role {
                    namespace: namespace.to_owned(),
                    tier: number,
                    priority: tier.priority,
                    intended_share: tier.share(choice),
                }),
                _ => {}
            }
        }
    }
}

fn membership<'m, 'a>(all: &'m mut Memberships<'a>, policy: &'a Policy) -> &'m mut Membership {
    let membership = all.entry(&policy.cluster_name).or_default();
    (membership.home).get_or_insert_with(|| policy.namespace.clone());
    membership
}

impl Membership {
    pub fn is_drained_at_home(&self) -> bool {
        self.home.is_some() && self.drained_in.first() == self.home.as_ref()
    }
}
