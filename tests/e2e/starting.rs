//! What an operator sees of `serve`: a start that fails, the probes, and the logs.

use std::{fs, net::TcpListener};

use crate::support::*;

async fn assert_refused(setup: GatewayBuilder, names: &str) {
    let ended = finish(setup.command()).await;
    assert!(ended.code.is_some_and(|code| code != 0), "{ended:?}");
    // What loaded before the fault may have been logged.
    let said: Vec<_> = ended
        .stderr
        .lines()
        .filter(|line| !line.starts_with('{'))
        .collect();
    assert!(
        matches!(said[..], [line] if line.contains(names)),
        "{names}: {ended:?}"
    );
}

fn setup() -> GatewayBuilder {
    Gateway::with(&[Policy::new("here", &[])])
}

#[tokio::test]
async fn a_wrong_flag_or_variable_gives_one_line() {
    for (flag, names) in [
        ("--polcy-dir=x", "--polcy-dir"),
        ("--grpc-port=70000", "--grpc-port"),
        ("--connect-timeout=2", "--connect-timeout"),
        (
            "--http-unallocated-status-code=199",
            "--http-unallocated-status-code",
        ),
        (
            "--http-unallocated-status-code=204",
            "--http-unallocated-status-code",
        ),
        (
            "--http-unavailable-status-code=600",
            "--http-unavailable-status-code",
        ),
        ("--log-level=loud", "--log-level"),
    ] {
        assert_refused(setup().flag(flag), names).await;
    }
    assert_refused(setup().env("HTTP_UNALLOCATED_STATUS_CODE", "many"), "many").await;
    assert_refused(
        setup().flag("--grpc-port=-1").flag("--http-port=-1"),
        "-port",
    )
    .await;
}

#[tokio::test]
async fn a_missing_folder_gives_one_line() {
    for folder in ["certs/tls", "certs/client-ca", "policies"] {
        let setup = setup();
        fs::remove_dir_all(setup.path(folder)).unwrap();
        assert_refused(setup, folder).await;
    }
}

#[tokio::test]
async fn a_port_in_use_gives_one_line() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    for flag in ["--grpc-port", "--http-port", "--admin-port"] {
        assert_refused(setup().flag(format!("{flag}={port}")), &port).await;
    }
}

#[tokio::test]
async fn the_probes_depend_on_no_cluster() {
    let closed = ReservedPort::default();
    let gateway = Gateway::start(&[Policy::new("down", &[&closed.address.to_string()])]).await;
    gateway
        .call()
        .grpc()
        .await
        .assert_status(503, Code::Unavailable);
    for probe in ["/live", "/ready"] {
        assert_eq!(gateway.get(probe).await.0, 200, "{probe}");
    }
}

#[needs(curl)]
#[tokio::test]
async fn logs_are_json_and_hold_no_annotation_or_key() {
    let (eu, us) = (Cluster::start("eu", 9), Cluster::start("us", 9));
    let policies = [eu.policy(), us.policy().priority(2)];
    let gateway = Gateway::with(&policies)
        .flag("--log-level=TRACE")
        .start()
        .await;
    let call = gateway.call().field(
        "metadata",
        json!({"annotations": {"secret-name": "secret-value"}}),
    );
    let keyed = |key: &str| {
        call.clone()
            .header("idempotency-key", format!("secret-key-{key}"))
    };

    keyed("a").grpc().await.server();
    keyed("a")
        .field("scheduling", "Distributed")
        .rest()
        .await
        .assert_status(400, Code::InvalidArgument);
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    keyed("b").rest().await.server();
    eu.fail_next(1, Fault::Lose(Loss::Malformed));
    keyed("c").grpc().await.server();
    let misplaced = json!({"callerNotes": {"annotations": {"secret-name": "secret-value"}}});
    gateway.call().json(misplaced).rest().await.server();
    let mistyped = json!({"metadata": {"annotations": {"secret-name": ["secret-value"]}}});
    gateway
        .call()
        .json(mistyped)
        .rest()
        .await
        .assert_status(400, Code::InvalidArgument);
    // Agones quotes an annotation's key when it refuses it.
    let invalid = json!({"annotations": {"secret name": "secret-value"}});
    gateway
        .call()
        .field("metadata", invalid)
        .grpc()
        .await
        .assert_status(400, Code::InvalidArgument);
    eu.refuse();
    us.fill();
    keyed("d")
        .grpc()
        .await
        .assert_status(429, Code::ResourceExhausted);

    gateway.signal("TERM");
    assert!(gateway.exited().await.success());
    let logs = gateway.logs();
    assert!(logs.contains("callerNotes"), "{logs}");
    assert_eq!(gateway.logged("").len(), logs.lines().count(), "{logs}");
    let private_key = PKI.secret.key_pem.lines().nth(1).unwrap();
    for secret in [
        "secret-name",
        "secret name",
        "secret-value",
        "secret-key",
        private_key,
    ] {
        assert!(!logs.contains(secret), "{secret}: {logs}");
    }
}

#[tokio::test]
async fn sighup_does_not_end_the_gateway() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    gateway.signal("HUP");
    gateway.wait_for_log("files reload by themselves").await;
    assert_eq!(gateway.call().grpc().await.cluster(), "eu");
}
