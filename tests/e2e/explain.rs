//! `allocgate explain`. It dials nothing, so these policies' endpoints need not exist.

use crate::support::*;

fn policy(name: &str) -> Policy {
    Policy::new(name, &[&format!("{name}.invalid")])
}

async fn explain(policies: &[Policy], flags: &str) -> Finished {
    let setup = Gateway::with(policies);
    let mut command = allocgate(["explain", "--policy-dir", "policies"]);
    command
        .args(flags.split_whitespace())
        .current_dir(setup.path(""));
    finish(command).await
}

async fn explained(policies: &[Policy], flags: &str) -> Value {
    let ended = explain(policies, &format!("--json {flags}")).await;
    assert_eq!(ended.code, Some(0), "{ended:?}");
    serde_json::from_str(&ended.stdout).unwrap()
}

/// As `a=0.75 b=0.25 | c=1.0`.
fn tiers(explanation: &Value) -> String {
    let cluster = |cluster: &Value| {
        format!(
            "{}={}",
            cluster["cluster"].as_str().unwrap(),
            cluster["share"]
        )
    };
    let tier = |tier: &Value| {
        tier["clusters"]
            .as_array()
            .unwrap()
            .iter()
            .map(cluster)
            .collect::<Vec<_>>()
            .join(" ")
    };
    explanation["tiers"]
        .as_array()
        .unwrap()
        .iter()
        .map(tier)
        .collect::<Vec<_>>()
        .join(" | ")
}

#[tokio::test]
async fn every_policy_has_a_share_or_a_reason() {
    let live = |name| policy(name).label("track", "live");
    let policies = [
        live("a").weight(300),
        live("b"),
        live("c").priority(7),
        live("a").name("again").priority(7),
        live("zero").weight(0),
        live("drained").annotation("drain", "true"),
        live("secretless").connection("secretName", "absent"),
        Policy::new("here", &[]).label("track", "live"),
        policy("beta").label("track", "beta"),
        policy("bare"),
        live("elsewhere").namespace("prod"),
    ];
    let explanation = explained(
        &policies,
        "--selector track=live --secrets-dir certs/secrets",
    )
    .await;
    assert_eq!(tiers(&explanation), "a=0.75 b=0.25 | c=1.0");
    let reasons = [
        ("default/again", "already tried in tier 1"),
        ("default/zero", "weight 0"),
        ("default/drained", "drained"),
        ("default/secretless", "secret absent is missing"),
        ("default/here", "--local-allocator"),
        ("default/beta", "label track is \"beta\""),
        ("default/bare", "no label track"),
        ("prod/elsewhere", "another namespace"),
    ];
    let left_out = explanation["leftOut"].as_array().unwrap();
    assert_eq!(left_out.len(), reasons.len());
    for (entry, (policy, reason)) in left_out.iter().zip(reasons) {
        assert!(
            entry["policy"] == policy && entry["reason"].as_str().unwrap().contains(reason),
            "{entry}"
        );
    }
}

#[tokio::test]
async fn the_placement_headers_are_flags() {
    let policies = [
        policy("eu"),
        policy("us").priority(2),
        policy("ap").priority(3).annotation("drain", "true"),
    ];
    for (flags, expected) in [
        ("", "eu=1.0 | us=1.0"),
        ("--latency eu=90,us=20;eu=30,us=60", "us=1.0 | eu=1.0"),
        (
            "--latency eu=90,us=20;eu=30,us=60 --max-latency 70",
            "us=1.0",
        ),
        (
            "--latency eu=90,us=20 --regions eu,us --wait 5s",
            "eu=1.0 | us=1.0",
        ),
        ("--regions ap,us --backfill", "ap=1.0 | us=1.0"),
    ] {
        assert_eq!(
            tiers(&explained(&policies, flags).await),
            expected,
            "{flags}"
        );
    }
    let nowhere = explained(&policies, "--regions mars").await;
    assert!(
        nowhere["noCluster"]
            .as_str()
            .unwrap()
            .ends_with("ap, eu, us"),
        "{nowhere}"
    );
}

#[tokio::test]
async fn bad_input_is_one_line_and_a_failure() {
    for (weight, flags, cause) in [
        (1, "--selector track", "key=value"),
        (1, "--latency eu=fast", "allocgate-latency"),
        (-1, "", "spec.weight"),
    ] {
        let ended = explain(&[policy("eu").weight(weight)], flags).await;
        assert!(
            ended.code == Some(1)
                && ended.stderr.lines().count() == 1
                && ended.stderr.contains(cause),
            "{ended:?}"
        );
    }
}
