//! Mutual TLS against the canned backend, and connections that close.

use std::{collections::HashSet, fs, path::Path, time::Duration};

use allocgate_loadtest::testing::{Behavior, Pki, serve};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Answer, Scripted, call_id, listen, run, server_in};

fn certificates() -> (TempDir, Pki) {
    let dir = TempDir::new().unwrap();
    let pki = Pki::create(dir.path()).unwrap();
    (dir, pki)
}

async fn backend(pki: &Pki, behavior: Behavior) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(serve(listener, pki.server_config().unwrap(), behavior));
    address.to_string()
}

fn tls_flags(ca: &Path, client: &Pki) -> String {
    let (cert, key) = (client.client_cert.display(), client.client_key.display());
    format!("--ca {} --cert {cert} --key {key}", ca.display())
}

#[tokio::test]
async fn the_backend_allocates_or_is_empty_after_its_delay() {
    let (_dir, pki) = certificates();
    let flags = tls_flags(&pki.ca, &pki);
    let delay = Duration::from_millis(50);
    for (empty, status, latency) in [
        (false, "OK", "latency_ms"),
        (true, "ResourceExhausted", "failed_latency_ms"),
    ] {
        let address = backend(&pki, Behavior { empty, delay }).await;
        let result = run(&format!("{address} --calls 10 {flags}")).await.result;
        assert_eq!(result["by_status"], json!({status: 10}));
        assert!(result[latency]["min"].as_f64().unwrap() >= 49.9);
    }
}

#[tokio::test]
async fn a_failed_handshake_stops_the_run_and_names_the_cause() {
    let ((_dir, pki), (_other_dir, other)) = (certificates(), certificates());
    let address = backend(&pki, Behavior::default()).await;
    let wrong_name = tls_flags(&pki.ca, &pki) + " --server-name other.example";
    for (flags, cause) in [
        (tls_flags(&other.ca, &pki), "invalid peer certificate"),
        (wrong_name, "not valid for name"),
        // The alert races with a reset, so only the outcome is certain.
        (tls_flags(&pki.ca, &other), "cannot connect"),
        (tls_flags(&pki.client_key, &pki), "no PEM certificate"),
    ] {
        let run = run(&format!("{address} {flags}")).await;
        assert!(run.stderr.contains(cause), "{flags}: {}", run.stderr);
        assert!(run.result.is_null());
        assert_eq!(run.code, Some(1));
    }
}

#[tokio::test]
async fn a_self_signed_server_is_trusted_by_its_own_certificate_as_an_editor_saved_it() {
    let (dir, pki) = certificates();
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let pem = params.self_signed(&key).unwrap().pem();
    fs::write(&pki.server_cert, &pem).unwrap();
    fs::write(&pki.server_key, key.serialize_pem()).unwrap();
    let address = backend(&pki, Behavior::default()).await;

    let saved = dir.path().join("saved.crt");
    fs::write(&saved, format!("\u{feff}{}", pem.replace('\n', " \r\n  "))).unwrap();
    let trusted = run(&format!("{address} {}", tls_flags(&saved, &pki))).await;
    assert_eq!(trusted.code, Some(0), "{}", trusted.stderr);
    let untrusted = run(&format!("{address} {}", tls_flags(&pki.ca, &pki))).await;
    assert_eq!(untrusted.code, Some(1));
}

#[tokio::test]
async fn a_goaway_fails_no_call_and_repeats_none() {
    let age = Duration::from_millis(100);
    let slow = |_, id: &str| Answer::After(Duration::from_millis(20), server_in("eu", id).into());
    let server = Scripted::start_with_age("grpc", age, slow).await;
    let run = server.run("--calls 200 --connections 1").await;
    assert_eq!(
        run.result["by_status"],
        json!({"OK": 200}),
        "{}",
        run.result
    );
    let requests = server.requests.lock().unwrap();
    let ids: HashSet<_> = requests.iter().map(|(_, body)| call_id(body)).collect();
    assert_eq!([ids.len(), requests.len()], [200, 200]);
}

#[tokio::test]
async fn only_a_refused_stream_is_sent_again() {
    for (reason, sends) in [
        (h2::Reason::REFUSED_STREAM, 3),
        (h2::Reason::INTERNAL_ERROR, 1),
    ] {
        let (listener, address) = listen().await;
        let server = tokio::spawn(async move {
            let (socket, _) = listener.accept().await.unwrap();
            let mut connection = h2::server::handshake(socket).await.unwrap();
            let mut received = 0;
            while let Some(Ok((_request, mut reply))) = connection.accept().await {
                received += 1;
                reply.send_reset(reason);
            }
            received
        });
        let run = run(&format!("http://{address} --calls 1 --connections 1")).await;
        assert_eq!(run.result["by_status"], json!({"ConnectionError": 1}));
        assert_eq!(server.await.unwrap(), sends);
    }
}
