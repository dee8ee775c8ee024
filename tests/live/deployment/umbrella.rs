//! Both charts as conditional subcharts beside Agones's own, with the values for a mesh and a private CA.

use super::installed::policy_values;
use crate::{
    chart::{CHART, parent_chart},
    harness::*,
    pod::{self, on_any_ports},
    programs::in_repository,
    stores::PrivateRedis,
    support::*,
};

#[needs(agones, helm, redis)]
#[tokio::test]
async fn a_subchart_beside_agones_allocates_with_mesh_values_and_a_private_ca() {
    let eu = LiveCluster::start("umbrella-games").await;
    eu.add_fleet(fleet("arena", 3, json!({}))).await;
    let namespace = eu.agones.kubernetes.namespace("umbrella");
    let store = PrivateRedis::start(&namespace).await;
    let chart = parent_chart(&[
        (&agones_source().join("install/helm/agones"), "agones"),
        (&in_repository(CHART), "allocgate"),
        (&in_repository("deploy/helm/allocgate-reaper"), "reaper"),
    ]);
    let mut parent = json!({
        "global": {"team": "sre"},
        // The running Agones keeps its definitions and webhooks. This chart's pods do not run.
        "agones": {
            "agones": {
                "crds": {"install": false},
                "registerApiService": false,
                "registerWebhooks": false,
                // One more webhook depends on this value.
                "extensions": {"disableSecret": true},
            },
            "gameservers": {"namespaces": [namespace.name]},
        },
        "allocgate": PrivateRedis::values(),
        "reaper": {
            "namespaces": [eu.name],
            "players": "ignore",
            "grace": "1s",
            "bindAddress": "127.0.0.1",
            "labels": {"sidecar.istio.io/inject": "true"},
        },
    });
    let values = &mut parent["allocgate"];
    values["policies"] = policy_values(&eu, &namespace);
    values["labels"] = json!({"sidecar.istio.io/inject": "true"});
    values["annotations"] = json!({"linkerd.io/inject": "enabled"});
    // The mesh would bring the encryption.
    values["disableTLS"] = true.into();
    values["service"] = json!({"serviceType": "ClusterIP"});
    values["networkPolicy"] = json!({"enabled": true, "extraIngress": [
        {"ports": [{"port": 15008}]},
        {"from": [{"ipBlock": {"cidr": "169.254.7.127/32"}}]},
    ]});
    let mut upgrade = |is_enabled: bool| {
        parent["allocgate"]["enabled"] = is_enabled.into();
        parent["reaper"]["enabled"] = is_enabled.into();
        namespace
            .upgrade(chart.path(), &[], parent.clone())
            .unwrap();
        let deployments = namespace.kubectl("get deployments -o name");
        assert!(deployments.contains("/agones-allocator\n"), "{deployments}");
        assert_eq!(deployments.contains("/allocgate\n"), is_enabled);
        assert_eq!(deployments.contains("/allocgate-reaper\n"), is_enabled);
        assert!(!deployments.contains("valkey"), "{deployments}");
    };
    upgrade(false);
    upgrade(true);

    // A sidecar speaks to the pod what the Service's port names, for REST and gRPC alike.
    let service = namespace.get("service/allocgate");
    assert_eq!(service["spec"]["ports"][0]["appProtocol"], "http2");
    let (mut gateways, mut replies) = (Vec::new(), Vec::new());
    for client in [Via::Tonic, Via::CurlHttp2] {
        let process = pod::prepare(&namespace, &namespace.kubernetes.port);
        let gateway = on_any_ports(process).start().await;
        let call = gateway
            .call()
            .plaintext()
            .field("namespace", namespace.name);
        replies.push(call.header("idempotency-key", "match-1").via(client).await);
        gateways.push(gateway);
    }
    eu.assert_allocated(&replies).await;
    assert_eq!(eu.allocated().await.len(), 1);
    assert_eq!(store.redis.keys("allocgate:key:*").await.len(), 1);

    // The subchart's role lets its reaper delete a released server in the games' namespace.
    let deployment = namespace.get("deployment/allocgate-reaper");
    let (mut command, _kubeconfig) = namespace.pod_process(&deployment, &namespace.kubernetes.port);
    command.arg("--admin-port=0");
    let reaper = Process::spawn(command);
    let call = gateways[0].call().plaintext();
    let released = release(call, &handle_of(&replies[0]), Via::Tonic).await;
    assert_eq!(released.code, Code::Ok);
    eu.until_gone(replies[0].server()).await;
    reaper.wait_for_log("deleted a GameServer").await;
}
