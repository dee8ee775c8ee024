//! Validated policies, and the selection of a request's candidates.

use std::collections::BTreeMap;

use super::Endpoint;

/// Stands for a missing namespace, in a policy or a request.
pub const DEFAULT_NAMESPACE: &str = "default";

/// One `GameServerAllocationPolicy`, with its defaults filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub namespace: String,
    pub name: String,
    /// May be blank. Policies that share it are one cluster.
    pub cluster_name: String,
    /// The namespace to allocate from, in that cluster.
    pub target_namespace: String,
    pub region: String,
    pub labels: BTreeMap<String, String>,
    pub priority: u32,
    pub weight: u32,
    /// A policy without endpoints stands for the local cluster.
    pub endpoints: Vec<Endpoint>,
    pub secret_name: Option<String>,
    /// The cluster's CA, as PEM.
    pub server_ca: Option<Vec<u8>>,
    pub server_name: Option<String>,
    pub drain: bool,
    pub max_in_flight: Option<u32>,
    /// How long a waiting call waits for the tiers ahead before it comes here.
    pub spill_after: Option<std::time::Duration>,
    /// The SHA-256 of each token that this cluster's FleetAutoscalers may bring.
    pub scaling_tokens: Vec<[u8; 32]>,
    /// Where it was read, as `file:line`.
    pub origin: String,
}

impl Policy {
    /// `namespace/name`: unique in a set.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn matches(&self, labels: &[(&str, &str)]) -> bool {
        labels
            .iter()
            .all(|(key, value)| self.labels.get(*key).is_some_and(|own| own == value))
    }
}

#[derive(Debug, Default)]
pub struct PolicySet {
    policies: Vec<Policy>,
    namespaces: foldhash::HashMap<String, Members>,
}

/// Indexes of one namespace's policies, ascending.
#[derive(Debug, Default)]
struct Members {
    all: Vec<usize>,
    by_label: foldhash::HashMap<String, foldhash::HashMap<String, Vec<usize>>>,
}

impl PolicySet {
    pub fn new(policies: Vec<Policy>) -> Self {
        let mut namespaces = foldhash::HashMap::<String, Members>::default();
        for (index, policy) in policies.iter().enumerate() {
            let members = namespaces.entry(policy.namespace.clone()).or_default();
            members.all.push(index);
            for (key, value) in &policy.labels {
                members
                    .by_label
                    .entry(key.clone())
                    .or_default()
                    .entry(value.clone())
                    .or_default()
                    .push(index);
            }
        }
        PolicySet {
            policies,
            namespaces,
        }
    }

    pub fn all(&self) -> &[Policy] {
        &self.policies
    }

    pub fn summary(&self) -> String {
        let (policies, namespaces) = (self.policies.len(), self.namespaces.len());
        let policy_word = if policies == 1 { "policy" } else { "policies" };
        let namespace_word = if namespaces == 1 {
            "namespace"
        } else {
            "namespaces"
        };
        format!("{policies} {policy_word} in {namespaces} {namespace_word}")
    }

    /// Ascending indexes into [`all`](Self::all) of the namespace's policies that carry every label.
    ///
    /// Only the policies with the rarest label are looked at, so a large set does not slow a narrow request.
    pub fn select(&self, namespace: &str, labels: &[(&str, &str)]) -> Vec<usize> {
        let namespace = if namespace.is_empty() {
            DEFAULT_NAMESPACE
        } else {
            namespace
        };
        let Some(members) = self.namespaces.get(namespace) else {
            return Vec::new();
        };
        let carrying = |(key, value): &(&str, &str)| {
            let found = members
                .by_label
                .get(*key)
                .and_then(|values| values.get(*value));
            found.map_or(&[][..], Vec::as_slice)
        };
        let fewest = labels
            .iter()
            .map(carrying)
            .min_by_key(|indexes| indexes.len())
            .unwrap_or(&members.all);
        fewest
            .iter()
            .copied()
            .filter(|index| self.policies[*index].matches(labels))
            .collect()
    }
}
