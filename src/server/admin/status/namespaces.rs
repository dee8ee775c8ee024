//! What each namespace's policies make of the clusters, for a request with no selector or placement header.

use std::collections::BTreeMap;

use allocgate_api::DEFAULT_NAMESPACE;
use allocgate_core::{
    gateway::Snapshot,
    routing::{Placement, Plan},
    upstream::Route,
};
use serde::Serialize;

use super::clusters::is_failing;

/// At most this many namespaces are listed for one cluster.
const MAX_LISTED: usize = 20;

#[derive(Default)]
pub struct Namespaces<'a> {
    /// The key is the cluster's name.
    pub memberships: BTreeMap<&'a str, Membership>,
    pub stranded: Vec<Stranded>,
}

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

/// A namespace in which no new match can start.
#[derive(Serialize)]
pub struct Stranded {
    pub namespace: String,
    pub reason: String,
}

impl<'a> Namespaces<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let mut members: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (index, policy) in snapshot.policies.all().iter().enumerate() {
            members.entry(&policy.namespace).or_default().push(index);
        }
        let default = members.remove_entry(DEFAULT_NAMESPACE);
        let mut all = Self::default();
        for (namespace, selected) in default.into_iter().chain(members) {
            all.add(snapshot, namespace, &selected);
        }
        all
    }

    fn add(&mut self, snapshot: &'a Snapshot, namespace: &str, selected: &[usize]) {
        let policies = snapshot.policies.all();
        let plan = Plan::new(policies, selected, &Placement::default(), false);
        for &(policy, _) in &plan.left_out {
            let name = &policies[policy].cluster_name;
            let drained_in = &mut self.membership(name, namespace).drained_in;
            if drained_in.len() < MAX_LISTED && drained_in.last().is_none_or(|at| at != namespace) {
                drained_in.push(namespace.to_owned());
            }
        }
        for (number, tier) in (1..).zip(&plan.tiers) {
            for choice in &tier.choices {
                let name = &policies[choice.policy].cluster_name;
                let roles = &mut self.membership(name, namespace).roles;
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

        let routes = || {
            plan.choices()
                .map(|choice| &*snapshot.routes[choice.policy])
        };
        if routes().all(|route| route.unusable().is_some() || is_down(route)) {
            let unusable = routes().filter(|route| route.unusable().is_some()).count();
            let causes = [
                (plan.left_out.len(), "drained or at weight 0"),
                (unusable, "unusable"),
                (routes().count() - unusable, "down"),
            ];
            let causes = causes.iter().filter(|(count, _)| *count > 0);
            let causes = causes.map(|(count, cause)| format!("{count} {cause}"));
            self.stranded.push(Stranded {
                namespace: namespace.to_owned(),
                reason: format!("of its policies, {}", Vec::from_iter(causes).join(", ")),
            });
        }
    }

    fn membership(&mut self, cluster: &'a str, namespace: &str) -> &mut Membership {
        let membership = self.memberships.entry(cluster).or_default();
        membership.home.get_or_insert_with(|| namespace.to_owned());
        membership
    }
}

impl Membership {
    pub fn is_drained_at_home(&self) -> bool {
        self.home.is_some() && self.drained_in.first() == self.home.as_ref()
    }
}

/// A route that is still connecting is neither up nor down.
fn is_down(route: &Route) -> bool {
    !route.is_up() && (route.cluster.is_shunned() || route.report().iter().any(is_failing))
}
