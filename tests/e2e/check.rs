//! `allocgate check`.

use std::fs;
use std::time::SystemTime;

use crate::support::*;

const DAY: Duration = Duration::from_secs(24 * 3600);
const ROUTING: &str = "--policy-dir policies --secrets-dir certs/secrets";

async fn check(setup: &GatewayBuilder, flags: &str) -> Finished {
    let mut command = allocgate(["check"]);
    command
        .args(flags.split_whitespace())
        .current_dir(setup.path(""));
    finish(command).await
}

#[track_caller]
fn assert_ends(ended: &Finished, code: i32, text: &str) {
    let said = ended.stdout.contains(text) || ended.stderr.contains(text);
    assert!(
        ended.code == Some(code) && said,
        "wanted {code} and {text:?}: {ended:#?}"
    );
}

#[tokio::test]
async fn a_good_layout_passes_without_a_dial() {
    let eu = Cluster::start("eu", 1);
    let setup =
        Gateway::with(&[eu.policy()]).file("clients.yaml", "clients: [{name: a, match: {}}]");
    let ended = check(&setup, &format!("{ROUTING} --tls-dir certs/tls --client-ca-dir certs/client-ca --clients-file clients.yaml")).await;
    assert_ends(&ended, 0, "policies: 1 policy in 1 namespace");
    assert_eq!(
        (
            ended
                .stdout
                .lines()
                .filter(|line| line.starts_with("ok"))
                .count(),
            ended.stderr.as_str()
        ),
        (5, "")
    );
    assert_eq!(eu.connections_accepted(), 0);
}

#[tokio::test]
async fn only_what_is_named_is_checked() {
    let eu = Cluster::start("eu", 1);
    let parts = [
        ("--policy-dir policies", "policies/policies.yaml"),
        ("--tls-dir certs/tls", "certs/tls/tls.key"),
        ("--client-ca-dir certs/client-ca", "certs/client-ca/ca.crt"),
        (
            "--secrets-dir certs/secrets",
            "certs/secrets/allocator-client/tls.crt",
        ),
        ("--clients-file clients.yaml", "clients.yaml"),
    ];
    for (_, broken) in parts {
        let setup = Gateway::with(&[eu.policy()])
            .file("clients.yaml", "clients: [{name: a, match: {}}]")
            .file(broken, "junk");
        for (flags, file) in parts {
            let (code, verdict) = if file == broken {
                (1, "FAILED")
            } else {
                (0, "ok")
            };
            assert_ends(&check(&setup, flags).await, code, verdict);
        }
    }
    assert_ends(&check(&Gateway::with(&[]), "").await, 1, "nothing to check");
}

#[tokio::test]
async fn every_error_is_listed_and_warnings_alone_pass() {
    let eu = Cluster::start("eu", 1);
    let setup = Gateway::with(&[eu.policy().weight(0), Policy::new("here", &[])])
        .file("policies/fleet.yaml", "kind: Fleet");
    let ended = check(&setup, ROUTING).await;
    for text in [
        "weight 0 is never chosen",
        "policy default/here is skipped",
        "note: policies/fleet.yaml:1",
    ] {
        assert_ends(&ended, 0, text);
    }

    let bad = [
        eu.policy().name("a").annotation("drian", "true"),
        Policy::new("b", &["host:0"]),
    ];
    let ended = check(&setup.file("policies/bad.yaml", policy_file(&bad)), ROUTING).await;
    for text in [
        "did you mean allocgate.dev/drain?",
        "allocationEndpoints[0]",
        "policies: 2 errors",
    ] {
        assert_ends(&ended, 1, text);
    }
}

#[tokio::test]
async fn what_a_reload_would_refuse_fails() {
    let eu = Cluster::start("eu", 1);
    let setup = Gateway::with(&[eu.policy().connection("secretName", "absent")]);
    assert_ends(&check(&setup, ROUTING).await, 1, "secret absent is missing");
    fs::remove_file(setup.path("policies/policies.yaml")).unwrap();
    assert_ends(&check(&setup, ROUTING).await, 1, "holds no policy");
}

#[tokio::test]
async fn a_certificate_near_its_end_warns_and_one_outside_its_dates_fails() {
    let (eu, now) = (Cluster::start("eu", 1), SystemTime::now());
    let setup = Gateway::with(&[eu.policy()]);
    for (valid, code, text) in [
        (now - 90 * DAY..now + DAY, 0, "expires soon"),
        (now - 90 * DAY..now - DAY, 1, "expired at"),
        (now + DAY..now + 90 * DAY, 1, "is not valid before"),
    ] {
        let identity = PKI.clusters.issue_valid("old", LOOPBACK, valid);
        write(setup.path("certs/client-ca/ca.crt"), &identity.cert_pem);
        write_identity(setup.path("certs/secrets/allocator-client"), &identity);
        write_identity(setup.path("certs/tls"), &identity);
        for flags in [
            ROUTING,
            "--secrets-dir certs/secrets",
            "--tls-dir certs/tls",
            "--client-ca-dir certs/client-ca",
        ] {
            assert_ends(&check(&setup, flags).await, code, text);
        }
    }
}

#[tokio::test]
async fn a_secrets_folder_checked_alone_warns_of_an_old_ca_and_of_a_wrong_level() {
    let (eu, now) = (Cluster::start("eu", 1), SystemTime::now());
    let old = PKI
        .clusters
        .issue_valid("old", LOOPBACK, now - 2 * DAY..now - DAY);
    let setup =
        Gateway::with(&[eu.policy()]).file("certs/secrets/allocator-client/ca.crt", &old.cert_pem);
    assert_ends(
        &check(&setup, "--secrets-dir certs/secrets").await,
        0,
        "expired at",
    );
    let too_deep = "--secrets-dir certs/secrets/allocator-client";
    assert_ends(&check(&setup, too_deep).await, 0, "holds no secret");
}

#[tokio::test]
async fn a_probe_asks_each_endpoint_for_its_health_and_never_allocates() {
    let clusters = ["serving", "old", "draining", "stranger"].map(|name| Cluster::start(name, 1));
    let [serving, old, draining, stranger] = &clusters;
    let closed = ReservedPort::default();
    old.set_health(Health::Unimplemented);
    draining.set_health(Health::NotServing);
    stranger.set_tls(
        &Authority::new("unknown").issue("allocator", LOOPBACK),
        &PKI.clusters.cert_pem(),
    );
    let flags = format!("{ROUTING} --probe --connect-timeout 30s");

    let healthy = Gateway::with(&[
        serving.policy(),
        serving.policy().namespace("twin"),
        old.policy(),
    ]);
    let ended = check(&healthy, &flags).await;
    assert_ends(&ended, 0, &format!("ok      old at {}", old.endpoint()));
    assert_eq!(
        (serving.connections_accepted(), serving.health_checks()),
        (1, 1)
    );

    let faulty = [
        draining.policy(),
        stranger.policy(),
        Policy::new("closed", &[&closed.address.to_string()]),
    ];
    let ended = check(
        &healthy.file("policies/faulty.yaml", policy_file(&faulty)),
        &flags,
    )
    .await;
    for text in [
        "ok      serving",
        "NOT_SERVING",
        "FAILED  stranger",
        "FAILED  closed",
    ] {
        assert_ends(&ended, 1, text);
    }
    assert!(clusters.iter().all(|cluster| cluster.received().is_empty()));
}

#[tokio::test]
async fn a_trusted_by_that_names_no_file_gets_a_warning() {
    let clients = "clients: [{name: a, match: [{trustedBy: ca.crt}, {trustedBy: studio.crt}]}]";
    let setup = Gateway::with(&[]).file("clients.yaml", clients);
    let ended = check(
        &setup,
        "--client-ca-dir certs/client-ca --clients-file clients.yaml",
    )
    .await;
    assert_ends(&ended, 0, r#"trustedBy "studio.crt" is no usable file"#);
    assert_eq!(ended.stderr.lines().count(), 1);
}
