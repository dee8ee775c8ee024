use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::policy::{PolicySet, changes, read_clients, read_object};

const KEYS: &[&str] = &["cloud", "agones.dev/fleet", "y"];
/// Most of these look like something other than text to YAML.
const VALUES: &[&str] = &[
    "metal", "", "1.10", "true", "null", "~", "0x1F", "a: b # c", "é",
];
const NAMESPACES: &[&str] = &["default", "prod", "123"];
const ENDPOINTS: &[&str] = &[
    "a.example.com",
    "b:1",
    "192.0.2.7:8443",
    "::1",
    "[2001:db8::2]:65535",
];

prop_compose! {
    fn policy()(
        namespace in select(NAMESPACES),
        labels in btree_map(select(KEYS), select(VALUES), 0..3),
        endpoints in btree_set(select(ENDPOINTS), 0..3),
        priority in 0..=i32::MAX.unsigned_abs(),
        (weight, drain) in any::<(u32, bool)>(),
        max_in_flight in proptest::option::of(1..u32::MAX),
    ) -> Policy {
        Policy {
            namespace: namespace.into(),
            cluster_name: "cluster".into(),
            target_namespace: "games".into(),
            region: "cluster".into(),
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            endpoints: endpoints.into_iter().map(|text| text.parse().unwrap()).collect(),
            priority, weight, drain, max_in_flight,
            ..Policy::default()
        }
    }
}

fn policy_set() -> impl Strategy<Value = Vec<Policy>> {
    let named = |(index, policy)| Policy {
        name: format!("p{index}"),
        ..policy
    };
    vec(policy(), 1..8)
        .prop_map(move |policies| policies.into_iter().enumerate().map(named).collect())
}

fn to_object(policy: &Policy) -> Value {
    let mut annotations = json!({"allocgate.dev/drain": policy.drain.to_string()});
    if let Some(limit) = policy.max_in_flight {
        annotations["allocgate.dev/max-in-flight"] = limit.to_string().into();
    }
    json!({
        "apiVersion": "multicluster.agones.dev/v1",
        "kind": "GameServerAllocationPolicy",
        "metadata": {"name": policy.name, "namespace": policy.namespace, "labels": policy.labels, "annotations": annotations},
        "spec": {
            "priority": policy.priority,
            "weight": policy.weight,
            "connectionInfo": {
                "clusterName": policy.cluster_name,
                "namespace": policy.target_namespace,
                "allocationEndpoints": policy.endpoints.iter().map(ToString::to_string).collect::<Vec<_>>(),
            },
        },
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_is_read_back_in_every_format(set in policy_set()) {
        let objects: Vec<_> = set.iter().map(to_object).collect();
        let yaml = |value| serde_saphyr::to_string(value).unwrap();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        for text in [
            objects.iter().map(yaml).collect::<Vec<_>>().join("---\n"),
            objects.iter().map(|object| format!("{object:#}")).collect(),
            yaml(&list).replace('\n', "\r\n"),
            list.to_string(),
        ] {
            prop_assert_eq!(&policies(&text), &set, "{}", text);
        }
        let from_api: Vec<_> = objects.iter().flat_map(|object| read_object("", object).policies).collect();
        prop_assert_eq!(from_api, set);
    }

    /// A typo may change a value, but cannot make the policy vanish without an error.
    #[test]
    fn damage_never_drops_a_policy_silently(at: Index, removed in 0..6_usize, inserted in "[ \n\t:#&*<\\[\\]{}\"'!|>a1-]{0,3}", cut: bool) {
        let at = at.index(POLICY.len()).max(1);
        let rest = if cut { "" } else { &POLICY[POLICY.len().min(at + removed)..] };
        let reading = read(format!("{}{inserted}{rest}", &POLICY[..at]));
        let errors = reading.findings.errors.to_vec();
        prop_assert!(reading.policies.len() == 1 || !errors.is_empty());
        prop_assert!(errors.iter().all(|error| error.starts_with("p.yaml:") && !error.contains('\n')), "{:?}", errors);
    }

    #[test]
    fn noise_yields_nothing(bytes in vec(any::<u8>(), 0..200), text in "[ \n:,&*<\\[\\]{}?!ab-]{0,60}") {
        for noise in [&bytes, text.as_bytes()] {
            prop_assert_eq!(read(noise).policies, []);
            prop_assert_eq!(read_clients("c.yaml", noise).rules, []);
        }
    }

    #[test]
    fn selection_agrees_with_a_plain_scan(set in policy_set(), namespace in select(NAMESPACES), labels in vec((select(KEYS), select(VALUES)), 0..2), like: Index) {
        let model = like.get(&set);
        let own: Vec<_> = model.labels.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
        for (namespace, labels) in [(namespace, &labels), (&model.namespace, &own)] {
            let carries = |policy: &Policy, (key, value): &(&str, &str)| policy.labels.get(*key) == Some(&value.to_string());
            let matches = |index: &usize| set[*index].namespace == namespace && labels.iter().all(|label| carries(&set[*index], label));
            let expected: Vec<_> = (0..set.len()).filter(matches).collect();
            prop_assert_eq!(PolicySet::new(set.clone()).select(namespace, labels), expected);
        }
    }

    #[test]
    fn only_a_real_difference_is_a_change(old in policy_set(), other in policy(), at: Index) {
        let mut new = old.clone();
        new.reverse();
        prop_assert!(changes(&old, &new).is_empty());
        let target = at.get_mut(&mut new);
        let other = Policy { name: target.name.clone(), namespace: target.namespace.clone(), ..other };
        let differs = std::mem::replace(target, other) != *target;
        prop_assert_eq!(changes(&old, &new).len(), usize::from(differs));
    }
}
