//! Builds GameServerAllocationPolicy files.

use serde_json::{Value, json};

/// The object as JSON, open to any edit that has no method.
#[derive(Clone, Debug)]
pub struct Policy(pub Value);

impl Policy {
    /// Priority 1, weight 100, the default namespace on both sides, and the
    /// secret that every test gateway has. `name` is the cluster's name too.
    pub fn new(name: &str, endpoints: &[&str]) -> Self {
        Self(json!({
            "apiVersion": "multicluster.agones.dev/v1",
            "kind": "GameServerAllocationPolicy",
            "metadata": {"name": name, "namespace": "default"},
            "spec": {
                "priority": 1,
                "weight": 100,
                "connectionInfo": {
                    "clusterName": name,
                    "namespace": "default",
                    "allocationEndpoints": endpoints,
                    "secretName": "allocator-client",
                },
            },
        }))
    }

    pub fn name(self, name: &str) -> Self {
        self.set(&["metadata", "name"], name)
    }

    pub fn namespace(self, namespace: &str) -> Self {
        self.set(&["metadata", "namespace"], namespace)
    }

    pub fn label(self, key: &str, value: &str) -> Self {
        self.set(&["metadata", "labels", key], value)
    }

    /// Sets the annotation `allocgate.dev/{name}`.
    pub fn annotation(self, name: &str, value: &str) -> Self {
        let key = format!("allocgate.dev/{name}");
        self.set(&["metadata", "annotations", &key], value)
    }

    pub fn priority(self, priority: i64) -> Self {
        self.set(&["spec", "priority"], priority)
    }

    pub fn weight(self, weight: i64) -> Self {
        self.set(&["spec", "weight"], weight)
    }

    /// Sets a field of `connectionInfo`, such as `secretName` or `namespace`.
    pub fn connection(self, field: &str, value: impl Into<Value>) -> Self {
        self.set(&["spec", "connectionInfo", field], value)
    }

    fn set(mut self, path: &[&str], value: impl Into<Value>) -> Self {
        *path.iter().fold(&mut self.0, |node, key| &mut node[key]) = value.into();
        self
    }
}

/// One YAML document for each policy.
pub fn policy_file(policies: &[Policy]) -> String {
    let documents: Vec<_> = policies
        .iter()
        .map(|policy| format!("{:#}\n", policy.0))
        .collect();
    documents.join("---\n")
}
