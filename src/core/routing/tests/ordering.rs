use allocgate_api::headers::{CLUSTERS, LATENCY, MAX_LATENCY, REGIONS};
use std::collections::HashMap;

use allocgate_config::policy::Policy;
use proptest::{collection, prelude::*, test_runner::RngSeed};

use super::{plan, policy};
use crate::routing::{LeftOut, Order, Placement, Plan};

fn policies() -> impl Strategy<Value = Vec<Policy>> {
    let one = ("[a-e]", 0..3u32, 0..50u32)
        .prop_map(|(name, priority, weight)| policy(&name, priority, weight));
    collection::vec(one, 1..9)
}

fn regions_in_order(
    latency: Option<&str>,
    max: Option<&str>,
    regions: Option<&str>,
) -> Vec<String> {
    let policies = [policy("eu", 1, 1), policy("us", 2, 1), policy("asia", 3, 1)];
    let given = [
        (&LATENCY, latency),
        (&MAX_LATENCY, max),
        (&REGIONS, regions),
    ];
    let given = given
        .into_iter()
        .filter_map(|(name, text)| Some((name, text?)));
    let plan = plan(&policies, &Placement::parse(given).unwrap());
    plan.choices()
        .map(|choice| policies[choice.policy].region.clone())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_weighted_policy_comes_once_in_priority_order(policies in policies(), seed: u64) {
        let plan = plan(&policies, &Placement::default());
        fastrand::seed(seed);
        let mut order: Vec<_> = Order::new(&plan).map(|choice| choice.policy).collect();
        prop_assert!(order.is_sorted_by_key(|&index| policies[index].priority));
        order.sort();
        prop_assert_eq!(order, (0..policies.len()).filter(|&index| policies[index].weight > 0).collect::<Vec<_>>());
    }

    #[test]
    fn first_draws_match_each_clusters_mean_weight(mut policies in policies(), seed: u64) {
        policies.iter_mut().for_each(|policy| policy.priority = 0);
        let mut weights: HashMap<&str, Vec<f64>> = HashMap::new();
        for policy in &policies {
            weights.entry(&policy.cluster_name).or_default().push(policy.weight.into());
        }
        let mean = |weights: &Vec<f64>| weights.iter().sum::<f64>() / weights.len() as f64;
        let total: f64 = weights.values().map(mean).sum();
        prop_assume!(total > 0.0);
        let plan = plan(&policies, &Placement::default());
        fastrand::seed(seed);
        let firsts: Vec<_> = (0..4000).map(|_| Order::new(&plan).next().unwrap().policy).collect();
        for (name, weights) in weights {
            let share = firsts.iter().filter(|&&index| policies[index].cluster_name == name).count() as f64 / 4000.0;
            prop_assert!((share - mean(&weights) / total).abs() < 0.04, "{name}: {share}");
        }
    }

    #[test]
    fn regions_go_by_mean_latency_within_the_limit(players in collection::vec([0..200u32, 0..200u32, 0..200u32], 1..5), limit in 100..220u32) {
        let header: Vec<_> = players.iter().map(|[eu, us, asia]| format!("eu={eu},us={us},asia={asia}")).collect();
        let column = |at: usize| players.iter().map(move |player| player[at]);
        let mut expected: Vec<_> = (0..3).filter(|&at| column(at).all(|ms| ms <= limit)).collect();
        expected.sort_by_key(|&at| column(at).sum::<u32>());
        let expected: Vec<_> = expected.into_iter().map(|at| ["eu", "us", "asia"][at]).collect();
        prop_assert_eq!(regions_in_order(Some(&header.join(";")), Some(&limit.to_string()), None), expected);
    }
}

#[test]
fn later_draws_follow_the_remaining_weights() {
    let plan = plan(
        &[
            policy("a", 0, 1_000_000),
            policy("b", 0, 30),
            policy("c", 0, 10),
        ],
        &Placement::default(),
    );
    fastrand::seed(3);
    let b_second = (0..4000)
        .filter(|_| Order::new(&plan).nth(1).unwrap().policy == 1)
        .count();
    assert!((2880..3120).contains(&b_second), "{b_second}");
}

#[test]
fn unmeasured_regions_come_last_and_a_region_list_wins() {
    assert_eq!(
        regions_in_order(Some("ASIA = 9.5"), None, None),
        ["asia", "eu", "us"]
    );
    assert_eq!(
        regions_in_order(Some("us=90,asia=5; us=80"), None, None),
        ["us", "asia", "eu"]
    );
    assert_eq!(
        regions_in_order(Some("us=90,asia=5; us=80"), Some("100"), None),
        ["us"]
    );
    assert_eq!(
        regions_in_order(Some("eu=1,us=90"), None, Some("us, mars, eu")),
        ["us", "eu"]
    );
    assert_eq!(
        regions_in_order(Some("eu=1,us=90"), Some("50"), Some("us,eu")),
        ["eu"]
    );
}

#[test]
fn a_player_with_no_figures_is_unmeasured_everywhere() {
    for latency in ["eu=20;;eu=30", ";eu=20", "eu=20; ;"] {
        assert!(
            regions_in_order(Some(latency), Some("50"), None).is_empty(),
            "{latency}"
        );
    }
    assert_eq!(regions_in_order(Some("eu=20; "), Some("50"), None), ["eu"]);
}

#[test]
fn bad_placement_values_name_the_header() {
    let huge = "eu=1;".repeat(2000);
    for latency in [
        "",
        "eu",
        "=3",
        "eu=-1",
        "eu=NaN",
        "eu=inf",
        "eu=1,eu=2",
        "eu=3ms",
        &huge,
    ] {
        let error = Placement::parse([(&LATENCY, latency)]).unwrap_err();
        assert!(error.starts_with("allocgate-latency: "), "{error}");
    }
    for caps in [
        "x",
        "",
        "50@1s",
        "50,100",
        "50,40@1s",
        "50,60@2s,70@1s",
        "50,60@5",
        "50,",
    ] {
        let error = Placement::parse([(&MAX_LATENCY, caps)]).unwrap_err();
        assert!(error.starts_with("allocgate-max-latency: "), "{error}");
    }
    assert!(
        Placement::parse([(&REGIONS, " , ")])
            .unwrap_err()
            .starts_with("allocgate-regions: ")
    );
}

#[test]
fn a_drained_cluster_takes_only_backfill() {
    let policies = [
        Policy {
            drain: true,
            ..policy("eu", 0, 1)
        },
        policy("us", 0, 0),
    ];
    let new_match = plan(&policies, &Placement::default());
    assert_eq!(
        new_match.left_out,
        [(0, LeftOut::Drained), (1, LeftOut::WeightZero)]
    );
    let why = new_match.why_no_cluster(&policies);
    assert!(
        why.contains("drained") && why.contains("weight 0") && why.ends_with("eu, us"),
        "{why}"
    );
    assert_eq!(
        Plan::new(&policies, &[0, 1], &Placement::default(), true)
            .choices()
            .count(),
        1
    );
}

#[test]
fn a_mistyped_cluster_is_answered_with_the_clusters_names() {
    let policies = [Policy {
        region: "europe".into(),
        ..policy("eu-1", 0, 1)
    }];
    let placement = Placement::parse([(&CLUSTERS, "eu1")]).unwrap();
    let why = plan(&policies, &placement).why_no_cluster(&policies);
    assert!(why.ends_with("their clusters are: eu-1"), "{why}");
}
