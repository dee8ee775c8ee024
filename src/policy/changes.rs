//! The difference between two policy sets, in words for the log. Moving a policy is no change.

use std::fmt::{self, Debug};

use foldhash::HashMap;

use super::Policy;

const MAX_LISTED: usize = 20;

#[derive(Debug, Default)]
pub struct Changes {
    pub added: usize,
    pub removed: usize,
    pub changed: usize,
    listed: Vec<String>,
}

impl Changes {
    pub fn between(old: &[Policy], new: &[Policy]) -> Self {
        let mut changes = Changes::default();
        let mut left: HashMap<_, _> = old
            .iter()
            .map(|policy| ((&policy.namespace, &policy.name), policy))
            .collect();
        for policy in new {
            match left
                .remove(&(&policy.namespace, &policy.name))
                .map(|before| differences(before, policy))
            {
                None => {
                    changes.added += 1;
                    changes.list(|| format!("added {}", policy.id()));
                }
                Some(fields) if fields.is_empty() => {}
                Some(fields) => {
                    changes.changed += 1;
                    changes.list(|| format!("changed {} ({})", policy.id(), fields.join(", ")));
                }
            }
        }
        for policy in old
            .iter()
            .filter(|policy| left.contains_key(&(&policy.namespace, &policy.name)))
        {
            changes.removed += 1;
            changes.list(|| format!("removed {}", policy.id()));
        }
        changes
    }

    fn list(&mut self, describe: impl FnOnce() -> String) {
        if self.listed.len() < MAX_LISTED {
            self.listed.push(describe());
        }
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.added + self.removed + self.changed {
            0 => f.write_str("none"),
            1..=MAX_LISTED => f.write_str(&self.listed.join("; ")),
            total => write!(
                f,
                "{}; and {} more",
                self.listed.join("; "),
                total - MAX_LISTED
            ),
        }
    }
}

fn differences(old: &Policy, new: &Policy) -> Vec<String> {
    fn compare<T: PartialEq + ?Sized>(
        field: &str,
        old: &T,
        new: &T,
        show: impl Fn(&T) -> String,
    ) -> Option<String> {
        (old != new).then(|| format!("{field} {} -> {}", show(old), show(new)))
    }
    fn plain<T: ToString>(value: &T) -> String {
        value.to_string()
    }
    fn optional<T: ToString>(value: &Option<T>) -> String {
        value.as_ref().map_or("none".to_owned(), T::to_string)
    }
    fn debug<T: Debug>(value: &T) -> String {
        format!("{value:?}")
    }
    // Naming every field makes a new one a compile error here.
    let Policy {
        namespace: _,
        name: _,
        origin: _,
        cluster_name,
        target_namespace,
        region,
        labels,
        priority,
        weight,
        endpoints,
        secret_name,
        server_ca,
        server_name,
        drain,
        max_in_flight,
    } = new;
    let addresses =
        |list: &Vec<_>| format!("[{}]", list.iter().map(plain).collect::<Vec<_>>().join(" "));
    [
        compare("priority", &old.priority, priority, plain),
        compare("weight", &old.weight, weight, plain),
        compare("drain", &old.drain, drain, plain),
        compare("max-in-flight", &old.max_in_flight, max_in_flight, optional),
        compare("clusterName", &old.cluster_name, cluster_name, plain),
        compare("region", &old.region, region, plain),
        compare("namespace", &old.target_namespace, target_namespace, plain),
        compare("labels", &old.labels, labels, debug),
        compare("allocationEndpoints", &old.endpoints, endpoints, addresses),
        compare("secretName", &old.secret_name, secret_name, optional),
        compare("server-name", &old.server_name, server_name, optional),
        (old.server_ca != *server_ca).then(|| "serverCa".to_owned()),
    ]
    .into_iter()
    .flatten()
    .collect()
}
