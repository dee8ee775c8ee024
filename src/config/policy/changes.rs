//! The difference between two readings of the configuration, in words for the log.

use std::fmt::Debug;

use foldhash::HashMap;

use super::{Lines, Policy};

/// Moving a policy is no change.
pub fn changes(old: &[Policy], new: &[Policy]) -> Lines {
    let mut lines = Lines::default();
    let mut left: HashMap<_, _> = old
        .iter()
        .map(|policy| ((&policy.namespace, &policy.name), policy))
        .collect();
    for policy in new {
        match left
            .remove(&(&policy.namespace, &policy.name))
            .map(|before| differences(before, policy))
        {
            None => lines.push(format!("added {}", policy.id())),
            Some(fields) if fields.is_empty() => {}
            Some(fields) => lines.push(format!("changed {} ({})", policy.id(), fields.join(", "))),
        }
    }
    let removed = old
        .iter()
        .filter(|policy| left.contains_key(&(&policy.namespace, &policy.name)));
    lines.extend(removed.map(|policy| format!("removed {}", policy.id())));
    lines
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
        spill_after,
        scaling_tokens,
    } = new;
    let addresses =
        |list: &Vec<_>| format!("[{}]", list.iter().map(plain).collect::<Vec<_>>().join(" "));
    [
        compare("priority", &old.priority, priority, plain),
        compare("weight", &old.weight, weight, plain),
        compare("drain", &old.drain, drain, plain),
        compare("max-in-flight", &old.max_in_flight, max_in_flight, optional),
        compare("spill-after", &old.spill_after, spill_after, |after| {
            optional(&after.as_ref().map(debug))
        }),
        compare("clusterName", &old.cluster_name, cluster_name, plain),
        compare("region", &old.region, region, plain),
        compare("namespace", &old.target_namespace, target_namespace, plain),
        compare("labels", &old.labels, labels, debug),
        compare("allocationEndpoints", &old.endpoints, endpoints, addresses),
        compare("secretName", &old.secret_name, secret_name, optional),
        compare("server-name", &old.server_name, server_name, optional),
        (old.server_ca != *server_ca).then(|| "serverCa".to_owned()),
        (old.scaling_tokens != *scaling_tokens).then(|| "scaling-token-sha256".to_owned()),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// One phrase for each entry that differs, in a file whose first matching entry applies.
/// `differences` names the parts in which two entries of one name differ.
pub fn entry_changes<T>(
    before: &[T],
    now: &[T],
    name: impl Fn(&T) -> &str,
    differences: impl Fn(&T, &T) -> Vec<String>,
) -> Vec<String> {
    let [old, new] =
        [before, now].map(|all| HashMap::from_iter(all.iter().map(|it| (name(it), it))));
    let describe = |entry: &T| match old.get(name(entry)).map(|old| differences(old, entry)) {
        None => Some(format!("added {}", name(entry))),
        Some(parts) if parts.is_empty() => None,
        Some(parts) => Some(format!("changed {} ({})", name(entry), parts.join(", "))),
    };
    let [old_names, names] = [before, now].map(|all| all.iter().map(&name));
    let removed = old_names.clone().filter(|name| !new.contains_key(name));
    let is_in_order = (names.filter(|name| old.contains_key(name)))
        .eq(old_names.filter(|name| new.contains_key(name)));
    (now.iter().filter_map(describe))
        .chain(removed.map(|name| format!("removed {name}")))
        .chain((!is_in_order).then(|| "changed the order".to_owned()))
        .collect()
}
