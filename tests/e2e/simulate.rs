//! `allocgate simulate`, on the example Fleet.

use std::{convert::Infallible, sync::Arc};

use allocgate_net::tls::{Identity, ServerTls};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::support::*;

const EXAMPLE: &str = include_str!("../../fleets/arena.yaml");

fn arena(replicas: usize) -> String {
    EXAMPLE.replace("replicas: 200", &format!("replicas: {replicas}"))
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn it_allocates_from_a_fleet_file_and_lists_its_servers() {
    let cluster = Simulate::start(&arena(5), &["--startup-delay=1h"]).await;
    assert_eq!(cluster.in_state("Ready").await.len(), 5);
    let call = cluster
        .call()
        .field("lists", json!({"players": {"addValues": ["p1"]}}));
    for (index, via) in Via::ALL.into_iter().enumerate() {
        let reply = call.clone().via(via).await;
        let server = &cluster.servers().await[index];
        assert_eq!(
            (&server["apiVersion"], &server["kind"]),
            (&json!("agones.dev/v1"), &json!("GameServer"))
        );
        assert_eq!(server["metadata"]["name"], reply.server());
        assert_eq!(server["metadata"]["labels"]["agones.dev/fleet"], "arena");
        assert_eq!(server["status"]["state"], "Allocated");
        assert_eq!(
            server["status"]["lists"]["players"],
            json!({"capacity": 8, "values": ["p1"]})
        );
        for field in ["ports", "address", "nodeName"] {
            assert_eq!(server["status"][field], reply.json[field]);
        }
    }
    cluster.apply(&arena(7)).await;
    assert_eq!(cluster.in_state("Starting").await.len(), 2);
    assert_eq!(http_get(&format!("{}/ready", cluster.admin)).await.0, 200);
    cluster.process.signal("TERM");
    assert!(cluster.process.exited().await.success());
}

#[tokio::test]
async fn a_bad_edit_changes_nothing_until_it_is_fixed() {
    let cluster = Simulate::start(&arena(2), &[]).await;
    write(cluster.fleet_file(), arena(9).replace("Packed", "Tight"));
    let refusal = cluster.process.wait_for_log("fleets refused").await;
    assert!(
        refusal["error"]
            .as_str()
            .unwrap()
            .starts_with("fleets/arena.yaml:10: spec.scheduling"),
        "{refusal}"
    );
    assert_eq!(cluster.servers().await.len(), 2);
    cluster.apply(&arena(9)).await;
    assert_eq!(cluster.in_state("Ready").await.len(), 9);
}

#[tokio::test]
async fn a_start_that_cannot_work_gives_one_line() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = holder.local_addr().unwrap().port().to_string();
    for (fleet, flags, names) in [
        ("spec: [", &[][..], "fleets/arena.yaml"),
        (EXAMPLE, &["--fleet-dir=absent"], "absent"),
        (EXAMPLE, &["--port", &busy], &busy),
        (EXAMPLE, &["--admin-port", &busy], &busy),
        (EXAMPLE, &["--servers-per-node=0"], "--servers-per-node"),
        (EXAMPLE, &["--http-unallocated-status-code=418"], "429"),
    ] {
        let folder = TempDir::new().unwrap();
        let ended = finish(Simulate::command(&folder, fleet, flags)).await;
        let said: Vec<_> = ended
            .stderr
            .lines()
            .filter(|line| !line.starts_with('{'))
            .collect();
        assert!(
            ended.code > Some(0) && matches!(said[..], [line] if line.contains(names)),
            "{ended:?}"
        );
    }
}

#[tokio::test]
async fn finished_matches_and_orphans_are_replaced() {
    for (flag, labels) in [
        ("--match-length=50ms", json!({})),
        ("--orphan-grace=50ms", json!({ATTEMPT_LABEL: "orphaned"})),
    ] {
        let cluster = Simulate::start(&arena(1), &[flag]).await;
        let reply = cluster
            .call()
            .field("metadata", json!({"labels": labels}))
            .grpc()
            .await;
        let replacement =
            eventually_some(flag, async || cluster.in_state("Ready").await.pop()).await;
        assert_ne!(replacement, reply.server());
    }
}

/// A webhook that keeps the last review, with its URL and authorization, and answers as told.
#[derive(Default)]
struct Webhook {
    review: Value,
    answer: (u16, Value),
}

async fn serve_webhook(listener: tokio::net::TcpListener, webhook: Arc<Mutex<Webhook>>) {
    let Issued { cert_pem, key_pem } = &PKI.listener;
    let identity = Identity::from_pem(cert_pem.as_bytes(), key_pem.as_bytes()).unwrap();
    let answer = |request: http::Request<Incoming>| {
        let webhook = webhook.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            let mut webhook = webhook.lock();
            webhook.review = serde_json::from_slice(&body).unwrap();
            webhook.review["url"] = head.uri.to_string().into();
            webhook.review["authorization"] =
                head.headers["authorization"].to_str().unwrap().into();
            let response = http::Response::builder().status(webhook.answer.0);
            Ok::<_, Infallible>(response.body(webhook.answer.1.to_string()).unwrap())
        }
    };
    while let Ok((socket, _)) = listener.accept().await {
        let (stream, _) = ServerTls::new(&identity, None)
            .accept(socket)
            .await
            .unwrap();
        let http = http2::Builder::new(TokioExecutor::new());
        http.serve_connection(TokioIo::new(stream), service_fn(answer))
            .await
            .ok();
    }
}

#[tokio::test]
async fn a_chain_follows_its_webhook_and_falls_back_to_its_buffer() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let decision = |scale, replicas| {
        (
            200,
            json!({"response": {"scale": scale, "replicas": replicas}}),
        )
    };
    let webhook = Arc::new(Mutex::new(Webhook::default()));
    webhook.lock().answer = decision(true, 3);
    tokio::spawn(serve_webhook(listener, webhook.clone()));
    let autoscaler = json!({
        "kind": "FleetAutoscaler",
        "metadata": {"name": "arena", "namespace": "games"},
        "spec": {
            "fleetName": "arena",
            "sync": {"fixedInterval": {"seconds": 1}},
            "policy": {"type": "Chain", "chain": [
                {"type": "Webhook", "webhook": {
                    "url": format!("https://eu:secret@{address}/autoscale?max=9"),
                    "caBundle": BASE64_STANDARD.encode(PKI.callers.cert_pem()),
                }},
                {"type": "Buffer", "buffer": {"bufferSize": 5, "maxReplicas": 9}},
            ]},
        },
    });
    let cluster = Simulate::start(&format!("{}---\n{autoscaler}", arena(0)), &[]).await;
    let ready = async |count: usize| {
        eventually("the fleet's size", async || {
            cluster.in_state("Ready").await.len() == count
        })
        .await;
    };
    ready(3).await;

    webhook.lock().answer = decision(false, 0);
    let players = json!({"players": {"addValues": ["p1", "p2"]}});
    cluster.call().field("lists", players).grpc().await.server();
    let review = eventually_some("a review of the allocation", async || {
        Some(webhook.lock().review.clone())
            .filter(|review| review["request"]["status"]["allocations"] == 1)
    })
    .await;
    assert_eq!(review["url"], format!("https://{address}/autoscale?max=9"));
    assert_eq!(review["authorization"], "Basic ZXU6c2VjcmV0");
    let request = &review["request"];
    assert_eq!(
        [&request["namespace"], &request["name"]],
        ["games", "arena"]
    );
    let status = json!({
        "replicas": 3, "readyReplicas": 2, "reservedReplicas": 0, "allocatedReplicas": 1, "allocations": 1,
        "counters": {"rooms": {"count": 0, "capacity": 12, "allocatedCount": 0, "allocatedCapacity": 4}},
        "lists": {"players": {"count": 2, "capacity": 24, "allocatedCount": 2, "allocatedCapacity": 8}},
    });
    assert_eq!(request["status"], status);
    let (_, fleets) = http_get(&format!("{}/fleets", cluster.admin)).await;
    assert_eq!(
        serde_json::from_str::<Value>(&fleets).unwrap()["items"][0]["status"],
        status
    );

    webhook.lock().answer = (400, json!("no such key"));
    ready(5).await;
    let failure = cluster.process.wait_for_log("webhook failed").await;
    assert_eq!(failure["error"], r#"400 Bad Request: "no such key""#);
    assert!(!cluster.process.logs().contains("secret"));

    webhook.lock().answer = decision(true, 0);
    ready(0).await;
    assert_eq!(
        cluster.names("/metadata/labels/open", "false").await,
        cluster.in_state("Allocated").await
    );
}

/// Sends the request that docs/simulator.md shows.
#[needs(curl)]
#[tokio::test]
async fn a_backfill_through_the_gateway_avoids_overflowed_servers() {
    let page = include_str!("../../docs/simulator.md");
    let request = page
        .split("```json\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let cluster = Simulate::start(&arena(3), &[]).await;
    let policy =
        Policy::new("eu", &[&cluster.address.to_string()]).connection("namespace", "games");
    let gateway = Gateway::start(&[policy]).await;
    assert!(
        gateway
            .call()
            .burst(3)
            .await
            .iter()
            .all(Reply::is_allocated)
    );
    let backfill = gateway.call().json(serde_json::from_str(request).unwrap());
    let closed = async || cluster.names("/metadata/labels/open", "false").await;

    cluster.apply(&arena(2)).await;
    let overflowed = closed().await;
    assert_eq!(overflowed.len(), 1);
    // The two open servers have four rooms each.
    for reply in backfill.clone().burst(8).await {
        assert_ne!(reply.server(), overflowed[0]);
    }
    backfill
        .clone()
        .rest()
        .await
        .assert_status(429, Code::ResourceExhausted);

    cluster
        .apply(&arena(4).replace("arena:1.0", "arena:1.1"))
        .await;
    let old_version = closed().await;
    assert_eq!(old_version.len(), 3);
    assert!(!old_version.contains(&backfill.grpc().await.server().into()));
}
