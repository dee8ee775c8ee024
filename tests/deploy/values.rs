//! The values file and its schema agree, and wrong values are refused by name.

use needs::needs;
use serde_json::{Value, json};

use crate::{
    chart::{CHART, render, try_render},
    programs::read,
};

/// Every value with its default. A commented key is a value; any other must only group values.
fn defaults() -> Vec<(String, Value)> {
    let mut found = Vec::new();
    let text = read(&format!("{CHART}/values.yaml"));
    let values: Value = serde_saphyr::from_str(&text).unwrap();
    let (mut path, mut commented, mut inside) = (Vec::new(), false, None);
    for line in text.lines() {
        let content = line.trim_start();
        if content.is_empty() || content.starts_with('#') {
            commented = content.starts_with("# ");
            continue;
        }
        let depth = (line.len() - content.len()) / 2;
        if inside.is_some_and(|value_depth| depth > value_depth) {
            continue;
        }
        let (key, rest) = content.split_once(':').unwrap();
        path.truncate(depth);
        path.push(key);
        inside = commented.then_some(depth);
        if std::mem::take(&mut commented) {
            let default = path.iter().fold(&values, |value, key| &value[key]);
            found.push((path.join("."), default.clone()));
        } else {
            assert!(rest.is_empty(), "{} has no comment", path.join("."));
        }
    }
    found
}

/// `{"a": {"b": value}}` for the path `a.b`.
fn at(path: &str, value: Value) -> Value {
    path.rsplit('.')
        .fold(value, |inner, key| json!({key: inner}))
}

/// The paths of the values that a schema names under `prefix`, down to the commented ones.
fn uncommented(schema: &Value, prefix: &str, commented: &[String]) -> Vec<String> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties
        .map(|(key, inner)| (format!("{prefix}{key}"), inner))
        .filter(|(path, _)| !commented.contains(path))
        .flat_map(|(path, inner)| {
            let group = format!("{path}.");
            match commented.iter().any(|value| value.starts_with(&group)) {
                true => uncommented(inner, &group, commented),
                false => vec![path],
            }
        })
        .collect()
}

/// The values file is the chart's reference.
#[test]
fn every_value_that_the_chart_takes_has_a_comment() {
    let defaults = defaults();
    assert!(defaults.contains(&("service.http.unallocatedStatusCode".into(), json!(429))));
    let commented: Vec<_> = defaults.into_iter().map(|(path, _)| path).collect();
    let schema = serde_json::from_str(&read(&format!("{CHART}/values.schema.json"))).unwrap();
    let values = read(&format!("{CHART}/values.yaml"));
    let (_, without_default) = values.split_once("## For a parent chart").unwrap();
    let others = uncommented(&schema, "", &commented);
    assert!(others.contains(&"apiServerQPS".into()));
    for path in others {
        assert!(without_default.contains(&format!("`{path}`")), "{path}");
    }
}

#[needs(helm)]
#[test]
fn the_schema_checks_every_value() {
    let mut values = json!({});
    let paths: Vec<_> = defaults().into_iter().map(|(path, _)| path).collect();
    for path in &paths {
        // No value takes a fraction.
        *path.split('.').fold(&mut values, |map, key| &mut map[key]) = json!(0.5);
    }
    let refusal = try_render(&values).err().unwrap();
    for path in paths {
        let pointer = format!("'/{}'", path.replace('.', "/"));
        assert!(refusal.contains(&pointer), "{path} may be anything");
    }
}

#[needs(helm)]
#[test]
fn a_wrong_value_is_refused_by_name() {
    for (path, value) in [
        ("replica", json!(2)),
        ("service.type", json!("NodePort")),
        ("service.serviceType", json!("ExternalName")),
        ("service.http.nodePort", json!(70000)),
        ("service.http.unallocatedStatusCode", json!(204)),
        ("service.http.unallocatedStatusCode", json!(600)),
        ("service.http.targetPort", json!(8080)),
        ("service.clusterIP", json!("None")),
        ("scaling", json!({"enabled": true, "targetPort": 8443})),
        ("scaling", json!({"enabled": true, "targetPort": 8080})),
        ("updateStrategy.type", json!("Rolling")),
        ("remoteAllocationTimeout", json!("10")),
        ("remoteAllocationTimeout", json!("0s")),
        ("terminationGracePeriodSeconds", json!(60)),
        ("autoscaling", json!({"enabled": true, "maxReplicas": 2})),
        ("pdb", json!({"minAvailable": 1, "maxUnavailable": 0})),
        (
            "updateStrategy",
            json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "0%"}}),
        ),
        (
            "service.grpc",
            json!({"port": 444, "targetPort": 8444, "portName": "https"}),
        ),
        (
            "service",
            json!({"serviceType": "NodePort", "http": {"nodePort": 30001}, "grpc": {"port": 444, "nodePort": 30001}}),
        ),
        ("idempotency.ttl", json!("169h")),
        (
            "queues.rules",
            json!([{"name": "a", "versions": [{"matchLabels": {"version": 1.1}, "weight": 1}]}]),
        ),
        (
            "clients.rules",
            json!([{"name": "a", "match": {}, "namespace": "x"}]),
        ),
        (
            "clients.rules",
            json!([{"name": "a", "match": [{"cn": "x"}]}]),
        ),
        (
            "clients.issuers",
            json!([{"name": "a", "issuer": "a", "audiences": ["a"]}]),
        ),
        (
            "clients.issuers",
            json!([{"name": "a", "issuer": "a", "audience": "a"}]),
        ),
        ("policies.source", json!("kubernetes")),
        (
            "policies",
            json!({"source": "kubernetes", "namespaces": ["games"]}),
        ),
        ("policies.anySecret", json!(true)),
        ("idempotency.redis.caFile", json!("/without/a/redis")),
        ("valkey.maxMemory", json!("256Mi")),
        ("extraVolumes", json!([{"name": "tls", "emptyDir": {}}])),
        ("extraVolumeMounts", json!([{"name": "without-a-path"}])),
        ("optionalMTLS", json!(true)),
        ("disableSecretCreation", json!(true)),
        ("generateTLS", json!(false)),
        ("generateClientTLS", json!(false)),
        ("tlsCert", json!("without its key")),
        ("tls.certManager", json!({"enabled": true})),
        ("policies.namespaces", json!(["with-the-files-source"])),
    ] {
        let Err(refusal) = try_render(&at(path, value.clone())) else {
            panic!("{path}: {value} was accepted");
        };
        let name = path.rsplit('.').next().unwrap();
        assert!(refusal.contains(name), "{path}: {refusal}");
    }
}

#[needs(helm)]
#[test]
fn values_written_for_agones_are_accepted() {
    let objects = render(json!({
        "install": true,
        "apiServerQPS": 400,
        "apiServerQPSBurst": 500,
        "allocationBatchWaitTime": "500ms",
        "topologySpreadConstraints": {},
        "pdb": {"enabled": true, "minAvailable": 1},
        "disableSecretCreation": true,
        "valkey": {"existingSecret": "ours"},
        "service": {"name": "agones-allocator"},
    }));
    assert!(objects.names("Service").contains(&"agones-allocator"));
    assert_eq!(objects.spec("PodDisruptionBudget")["minAvailable"], 1);
    assert!(objects.names("Secret").is_empty());
    let volumes = objects.pod()["volumes"].to_string();
    assert!(volumes.contains("\"allocator-tls\"") && volumes.contains("\"allocator-client-ca\""));
}

/// Every key that Agones's chart sets under `agones.allocator`, but for those inside `processor`.
#[needs(helm)]
#[test]
fn the_whole_default_block_of_agones_is_accepted_and_its_env_applies() {
    let probe = json!({"initialDelaySeconds": 3, "periodSeconds": 3, "failureThreshold": 3});
    let port = |name| json!({"enabled": true, "appProtocol": "", "port": 443, "portName": name, "targetPort": 8443, "nodePort": 0});
    let mut block = json!({
        "install": true, "replicas": 3, "logLevel": "info", "env": [],
        "pdb": {"enabled": false, "minAvailable": 1},
        "updateStrategy": {}, "annotations": {}, "resources": {}, "topologySpreadConstraints": [],
        "apiServerQPS": 400, "apiServerQPSBurst": 500, "allocationBatchWaitTime": "500ms",
        "healthCheck": probe, "readiness": probe,
        "tolerations": [{"key": "agones.dev/agones-system", "operator": "Equal", "value": "true", "effect": "NoExecute"}],
        "disableSecretCreation": false, "disableMTLS": false, "disableTLS": false,
        "generateTLS": true, "generateClientTLS": true, "tlsCert": "", "tlsKey": "", "clientCAs": {},
        "remoteAllocationTimeout": "10s", "totalRemoteAllocationTimeout": "30s",
        "processor": {"replicas": 2, "env": []},
    });
    block["service"] = json!({
        "name": "agones-allocator", "serviceType": "LoadBalancer", "externalTrafficPolicy": "Cluster",
        "clusterIP": "", "loadBalancerIP": "", "loadBalancerSourceRanges": [], "annotations": {},
        "ipFamilyPolicy": "", "ipFamilies": [], "http": port("https"), "grpc": port("grpc"),
    });
    block["service"]["http"]["unallocatedStatusCode"] = json!(429);
    block["healthCheck"]["timeoutSeconds"] = json!(1);
    block["serviceMetrics"] = json!({
        "name": "agones-allocator-metrics-service", "annotations": {},
        "http": {"enabled": true, "port": 8080, "portName": "http"},
    });
    render(block.clone());

    let given = [("LOG_LEVEL", "debug"), ("OTEL_SERVICE_NAME", "gate")]
        .map(|(name, value)| json!({"name": name, "value": value}));
    (block["env"], block["extraEnv"]) = (json!([given[0]]), json!([given[1]]));
    let objects = render(block);
    let env = objects.pod()["containers"][0]["env"].as_array().unwrap();
    assert!(env.ends_with(&given));
    assert_eq!(env.iter().filter(|it| it["name"] == "LOG_LEVEL").count(), 1);
}
