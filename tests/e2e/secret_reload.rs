//! The secrets that policies name come, go and break under a running gateway.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::support::*;

const SECRET: &str = "certs/secrets/allocator-client";

fn write_secret(gateway: &Gateway, name: &str, common_name: &str) {
    let folder = gateway.path("certs/secrets").join(name);
    write(folder.join("ca.crt"), PKI.clusters.cert_pem());
    write_identity(folder, &PKI.clusters.issue(common_name, &[]));
}

/// The common name that the cluster saw on this call.
async fn shown(call: Call, cluster: &Cluster) -> String {
    assert_eq!(call.grpc().await.cluster(), cluster.name);
    cluster
        .requests()
        .pop()
        .unwrap()
        .peer
        .unwrap()
        .common_name
        .unwrap()
}

async fn valid(gateway: &Gateway, value: f64) {
    gateway
        .wait_for_metric("allocgate_config_valid", "kind=secrets", value)
        .await;
}

#[tokio::test]
async fn a_missing_secret_takes_only_its_cluster_out_until_it_appears() {
    let (eu, us) = (Cluster::start("eu", 1), Cluster::start("us", 2));
    let gateway = Gateway::start(&[
        eu.policy().connection("secretName", "late"),
        us.policy().priority(2),
    ])
    .await;
    let line = gateway.wait_for_log("secret late is missing").await;
    assert!(
        line["level"] == "ERROR" && line["error"].as_str().unwrap().ends_with("left out: eu"),
        "{line}"
    );
    valid(&gateway, 0.0).await;
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
    assert_eq!(eu.connections_accepted(), 0);

    write_secret(&gateway, "late", "late");
    valid(&gateway, 1.0).await;
    assert_eq!(shown(gateway.call(), &eu).await, "late");

    fs::rename(gateway.path("certs/secrets/late"), gateway.path("gone")).unwrap();
    valid(&gateway, 0.0).await;
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
}

#[tokio::test]
async fn a_half_renewed_secret_keeps_its_old_content() {
    let eu = Cluster::start("eu", 10);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let (renewed, folder) = (PKI.clusters.issue("renewed", &[]), gateway.path(SECRET));

    write(folder.join("tls.crt"), &renewed.cert_pem);
    valid(&gateway, 0.0).await;
    gateway
        .wait_for_log("its last good version stays in use")
        .await;
    eu.drop_connections();
    eventually("a new connection", async || {
        eu.connections_accepted() > 1 && gateway.call().grpc().await.is_allocated()
    })
    .await;
    assert_eq!(shown(gateway.call(), &eu).await, "allocgate");

    write(folder.join("tls.key"), &renewed.key_pem);
    valid(&gateway, 1.0).await;
    assert_eq!(shown(gateway.call(), &eu).await, "renewed");

    write(folder.join("ca.crt"), "");
    valid(&gateway, 0.0).await;
    assert_eq!(shown(gateway.call(), &eu).await, "renewed");
}

#[tokio::test]
async fn broken_policies_do_not_hold_up_a_renewal() {
    let eu = Cluster::start("eu", 4000);
    let gateway = Gateway::start(&[eu.policy()]).await;
    write(gateway.path("policies/bad.yaml"), "a: [");
    gateway
        .wait_for_metric("allocgate_config_valid", "kind=policy", 0.0)
        .await;

    write_secret(&gateway, "allocator-client", "renewed");
    eventually("the new certificate", async || {
        shown(gateway.call(), &eu).await == "renewed"
    })
    .await;
    assert_eq!(
        gateway
            .metric("allocgate_config_valid", "kind=policy")
            .await,
        0.0
    );
}

#[tokio::test]
async fn a_namespaces_own_secret_wins_while_it_exists() {
    let eu = Cluster::start("eu", 8000);
    let gateway = Gateway::start(&[eu.policy(), eu.policy().namespace("prod")]).await;
    let prod = || gateway.call().field("namespace", "prod");

    write_secret(&gateway, "prod/allocator-client", "prod-only");
    eventually("prod's own secret", async || {
        shown(prod(), &eu).await == "prod-only"
    })
    .await;
    assert_eq!(shown(gateway.call(), &eu).await, "allocgate");

    fs::rename(gateway.path("certs/secrets/prod"), gateway.path("gone")).unwrap();
    eventually("the shared secret", async || {
        shown(prod(), &eu).await == "allocgate"
    })
    .await;
}

#[tokio::test]
async fn server_ca_is_joined_with_the_secrets_ca() {
    let (eu, us, other) = (
        Cluster::start("eu", 1),
        Cluster::start("us", 1),
        Authority::new("other"),
    );
    us.set_tls(
        &other.issue("allocator", LOOPBACK),
        &PKI.clusters.cert_pem(),
    );
    let with_ca = |cluster: &Cluster| {
        cluster
            .policy()
            .connection("serverCa", STANDARD.encode(other.cert_pem()))
    };
    let gateway = Gateway::start(&[with_ca(&eu), with_ca(&us).priority(2)]).await;
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
}

#[tokio::test]
async fn expiry_gauges_leave_with_their_cluster() {
    const EXPIRY: &str = "allocgate_certificate_expiry_timestamp_seconds";
    let (eu, us) = (Cluster::start("eu", 1), Cluster::start("us", 1));
    let gateway = Gateway::start(&[eu.policy(), us.policy()]).await;
    assert!(
        gateway
            .metric(EXPIRY, "role=cluster_client,name=allocator-client")
            .await
            > 0.0
    );
    assert!(gateway.metric(EXPIRY, "role=cluster_ca,name=us").await > 0.0);

    gateway.set_policies(&[eu.policy()]).await;
    assert_eq!(
        gateway.find_metric(EXPIRY, "role=cluster_ca,name=us").await,
        None
    );
}

#[tokio::test]
async fn a_secret_that_loses_its_ca_gets_a_warning() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    fs::remove_file(gateway.path(SECRET).join("ca.crt")).unwrap();
    let line = gateway.wait_for_log("has lost its ca.crt").await;
    assert_eq!(
        (&line["level"], &line["secret"]),
        (&json!("WARN"), &json!("allocator-client"))
    );
}
