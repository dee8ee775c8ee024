//! The binary, started with the arguments, environment and volumes of an installed release.

use crate::{
    api_server::Kubernetes,
    chart::{items, named, render, text},
    pod::{Pod, cluster_secret},
    programs::run,
    stores::PrivateRedis,
    support::*,
};

#[needs(curl, etcd, helm, kubernetes, openssl, redis_releases)]
#[tokio::test]
async fn the_default_release_starts_and_answers_its_probes() {
    let namespace = Kubernetes::shared().await.namespace("defaults");
    let pod = Pod::install(&namespace, json!({"valkey": {}})).await;
    let deployment = namespace.get("deployment/allocgate");
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let request = &container[probe]["httpGet"];
        let port = &named(&container["ports"], text(&request["port"]))["containerPort"];
        let url = format!("http://127.0.0.1:{port}{}", text(&request["path"]));
        assert_eq!(http_get(&url).await.0, 200, "{probe}");
    }
    let call = pod.call(&namespace);
    for client in Via::BOTH {
        let reply = call.clone().via(client).await;
        reply.assert_status(400, Code::FailedPrecondition);
    }
    assert!(!call.anonymous().rest().await.answered);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn values_reach_the_process() {
    let namespace = Kubernetes::shared().await.namespace("configured");
    let (eu, local) = (Cluster::start("eu", 2), Cluster::start("local", 1));
    namespace.apply(cluster_secret("allocator-client", &PKI.secret));
    namespace.apply(cluster_secret("local-client", &PKI.secret));
    namespace.kubectl("create secret generic store --from-literal url=memory");
    let values = json!({
        "service": {"http": {"unallocatedStatusCode": 404}, "grpc": {"port": 9443}},
        "policies": {
            "files": {"eu.yaml": eu.policy().namespace(namespace.name).0},
            "secretNames": ["allocator-client"],
        },
        "localAllocator": {"address": local.endpoint(), "secretName": "local-client"},
        "clients": {"rules": [{
            "name": "ours",
            "match": {"commonName": "matchmaker"},
            "namespaces": [namespace.name, "default"],
            "operations": ["allocate"],
        }]},
        "queues": {"rules": [{
            "name": "arena",
            "match": {"namespace": namespace.name},
            "versions": [{"matchLabels": {"agones.dev/fleet": "eu"}, "weight": 1_000_000}],
            "headers": {"allocgate-regions": {"header": "region"}},
        }]},
        "idempotency": {"redis": {"existingSecret": "store"}},
        "maxInFlight": 2_000_000,
        "readinessShutdownDuration": 0,
    });
    let pod = Pod::install(&namespace, values).await;
    let service = namespace.get("service/allocgate");
    let target = |name| &named(&service["spec"]["ports"], name)["targetPort"];
    assert_eq!(*target("https"), pod.gateway.http.unwrap().port());
    assert_eq!(*target("grpc"), pod.gateway.grpc.unwrap().port());

    let call = pod.call(&namespace);
    for client in Via::BOTH {
        let reply = call.clone().via(client).await;
        assert_eq!(
            (reply.cluster(), reply.header("allocgate-queue")),
            ("eu", Some("arena"))
        );
    }
    for client in Via::BOTH {
        let reply = call.clone().via(client).await;
        reply.assert_status(404, Code::NotFound);
    }
    // The alert on capacity must not depend on the status.
    pod.gateway
        .wait_for_metric("allocgate_unallocated_total", "", 2.0)
        .await;
    let reply = call.clone().json(json!({})).rest().await;
    assert_eq!(reply.server(), local.allocated()[0].name);
    let reply = call.field("namespace", "other").rest().await;
    reply.assert_status(403, Code::PermissionDenied);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_plaintext_release_needs_no_certificates() {
    let namespace = Kubernetes::shared().await.namespace("plaintext");
    let pod = Pod::install(&namespace, json!({"disableTLS": true})).await;
    assert!(
        !namespace
            .kubectl("get secrets")
            .contains("kubernetes.io/tls")
    );
    let reply = pod.gateway.call().plaintext().rest().await;
    reply.assert_status(400, Code::FailedPrecondition);
}

/// A misspelt variable would be ignored without a word.
#[needs(helm)]
#[test]
fn every_variable_of_the_chart_is_a_flag() {
    let help = run(&mut allocgate(["serve", "--help"]), "").unwrap();
    let common = json!({
        "localAllocator": {"address": "local:443", "secretName": "local"},
        "clients": {"existingConfigMap": "clients"},
        "queues": {"existingConfigMap": "queues"},
        "idempotency": {"redis": {"existingSecret": "redis", "caFile": "/ca.crt"}},
    });
    let watching = json!({
        "policies": {"source": "kubernetes", "namespaces": ["games"], "secretNames": ["eu"]},
        "idempotency": {"redis": {"existingSecret": "redis"}},
    });
    for objects in [render(common), render(watching)] {
        for variable in items(&objects.container()["env"]) {
            let flag = format!(
                "--{}",
                text(&variable["name"]).to_lowercase().replace('_', "-")
            );
            let mut words = help.split([' ', '[', '\n']);
            assert!(words.any(|word| word == flag), "serve has no {flag}");
        }
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl, redis)]
#[tokio::test]
async fn a_mounted_private_ca_lets_the_gateway_trust_a_redis() {
    let namespace = Kubernetes::shared().await.namespace("private-ca");
    let (eu, store) = (
        Cluster::start("eu", 2),
        PrivateRedis::start(&namespace).await,
    );
    namespace.apply(cluster_secret("allocator-client", &PKI.secret));
    let mut values = PrivateRedis::values();
    values["policies"] = json!({
        "files": {"eu.yaml": eu.policy().namespace(namespace.name).0},
        "secretNames": ["allocator-client"],
    });
    let pod = Pod::install(&namespace, values).await;
    let call = pod.call(&namespace).header("idempotency-key", "match-1");
    assert_eq!(call.grpc().await.cluster(), "eu");
    assert_eq!(store.redis.keys("allocgate:key:*").await.len(), 1);
}
