//! The chart's own Valkey, started with the command of its Deployment, behind the chart's gateway.

use crate::{
    api_server::Kubernetes,
    chart::{items, named, render, try_render},
    pod::{self, Pod, cluster_secret},
    programs::run,
    support::*,
};

#[needs(curl, etcd, helm, kubernetes, openssl, redis_releases)]
#[tokio::test]
async fn by_default_a_retry_on_another_replica_gets_the_same_server() {
    let namespace = Kubernetes::shared().await.namespace("valkey");
    let eu = Cluster::start("eu", 5);
    namespace.apply(cluster_secret("allocator-client", &PKI.secret));
    let policies = json!({
        "files": {"eu.yaml": eu.policy().namespace(namespace.name).0},
        "secretNames": ["allocator-client"],
    });
    let mut first = Pod::install(&namespace, json!({"policies": policies, "valkey": {}})).await;
    let mut valkey = first.valkey.take().unwrap();
    let second = pod::prepare_with(&namespace, &namespace.kubernetes.port, Some(&valkey));
    let second = pod::on_any_ports(second).start().await;

    let keyed = |gateway| pod::call(gateway, &namespace).header("idempotency-key", "match-1");
    let server = keyed(&first.gateway).rest().await.server().to_owned();
    assert_eq!(keyed(&second).grpc().await.server(), server);

    valkey.restart().await;
    let retry = eventually_some("the gateway to reconnect", async || {
        Some(keyed(&second).grpc().await).filter(Reply::is_allocated)
    });
    assert_eq!(retry.await.server(), server);
    assert_eq!(eu.allocated().len(), 1);

    let policy = run(&mut valkey.cli("config get maxmemory-policy"), "").unwrap();
    assert_eq!(policy, "maxmemory-policy\nnoeviction\n");
    let stranger = run(valkey.cli("dbsize").env_clear(), "").unwrap_err();
    assert!(stranger.contains("NOAUTH"), "{stranger}");
    let password = &valkey.environment[0].1;
    assert!(password.len() >= 32 && !second.logs().contains(password));
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn with_no_default_storage_class_the_notes_name_a_value_that_an_upgrade_can_set() {
    let namespace = Kubernetes::shared().await.namespace("storage");
    let notes = namespace.install(json!({}));
    assert!(
        notes.contains("valkey.persistence.storageClass="),
        "{notes}"
    );
    assert!(
        notes.contains("valkey.persistence.enabled=false"),
        "{notes}"
    );

    namespace.install(json!({"valkey": {"persistence": {"storageClass": "ssd"}}}));
    let claim = namespace.get("pvc/allocgate-valkey");
    assert_eq!(claim["spec"]["storageClassName"], "ssd");

    // A wrong class is corrected as the docs say. No controller here would lift the finalizer.
    let corrected = json!({"valkey": {"persistence": {"storageClass": "fast"}}});
    namespace.kubectl(r#"patch pvc allocgate-valkey -p {"metadata":{"finalizers":null}}"#);
    namespace.kubectl("delete deployment,pvc allocgate-valkey");
    namespace.install(corrected);
    let claim = namespace.get("pvc/allocgate-valkey");
    assert_eq!(claim["spec"]["storageClassName"], "fast");

    namespace.install(json!({"valkey": {"persistence": {"enabled": false}}}));
    let pod = &namespace.get("deployment/allocgate-valkey")["spec"]["template"]["spec"];
    assert_eq!(pod["volumes"], json!([{"name": "data", "emptyDir": {}}]));
}

#[needs(curl, etcd, helm, kubernetes, openssl, redis_releases)]
#[tokio::test]
async fn by_default_a_restart_leaks_no_unclaimed_server() {
    let namespace = Kubernetes::shared().await.namespace("valkey-restart");
    let eu = Cluster::start("eu", 5);
    namespace.apply(cluster_secret("allocator-client", &PKI.secret));
    let policies = json!({
        "files": {"eu.yaml": eu.policy().namespace(namespace.name).0},
        "secretNames": ["allocator-client"],
    });
    let values = json!({"policies": policies, "valkey": {}, "idempotency": {"orphanAfter": "5s"}});
    let mut pod = Pod::install(&namespace, values).await;
    let mut valkey = pod.valkey.take().unwrap();

    eu.fail_next(1, Fault::HoldAnswer);
    let keyed = pod.call(&namespace).header("idempotency-key", "match-1");
    let caller = tokio::spawn(keyed.grpc());
    eventually("the attempt", async || !eu.requests().is_empty()).await;
    caller.abort();
    pod.gateway
        .wait_for_metric("allocgate_requests_total", "code=Canceled", 1.0)
        .await;
    eu.release();
    let record = run(&mut valkey.cli("keys allocgate:key:*"), "").unwrap();
    let body = format!("hget {} body", record.trim());
    eventually("the call to end", async || {
        let body = run(&mut valkey.cli(&body), "").unwrap();
        body.contains(r#""owner":null"#)
    })
    .await;

    valkey.restart().await;
    let is_labelled = async || eu.allocated()[0].is_orphaned();
    eventually("the server to be labelled", is_labelled).await;
}

#[needs(helm)]
#[test]
fn the_gateway_is_told_that_its_store_is_durable_only_when_it_is() {
    let arguments = |arguments: &[&str]| json!({"valkey": {"extraArgs": arguments}});
    let ours =
        |durable| json!({"idempotency": {"redis": {"existingSecret": "ours", "durable": durable}}});
    for (values, is_durable) in [
        (json!({}), true),
        (json!({"valkey": {"persistence": {"enabled": false}}}), true),
        (arguments(&["--loglevel", "debug"]), true),
        (arguments(&["--AppendFsync", "everysec"]), false),
        (arguments(&["--appendonly no"]), false),
        (arguments(&["--no-appendfsync-on-rewrite", "yes"]), false),
        (
            json!({"extraArgs": ["--idempotency-store=redis://ours"]}),
            false,
        ),
        (ours(false), false),
        (ours(true), true),
    ] {
        let objects = render(values.clone());
        let variable = named(&objects.container()["env"], "REDIS_DURABLE");
        assert_eq!(variable["value"] == "true", is_durable, "{values}");
    }
}

#[needs(helm)]
#[test]
fn a_redis_that_is_named_in_any_way_takes_its_place() {
    let url = "redis://redis.example.com";
    let variable = json!([{"name": "IDEMPOTENCY_STORE", "value": url}]);
    for values in [
        json!({"idempotency": {"redis": {"existingSecret": "ours"}}}),
        json!({"extraEnv": variable}),
        json!({"env": variable}),
        json!({"env": [{"name": "IDEMPOTENCY_STORE", "valueFrom": {"secretKeyRef": {"name": "ours", "key": "url"}}}]}),
        json!({"extraArgs": [format!("--idempotency-store={url}")]}),
        json!({"extraArgs": ["--idempotency-store", url]}),
    ] {
        let manifest = Value::from(render(values.clone()).0).to_string();
        assert!(!manifest.contains("valkey"), "{values}");
    }
}

#[needs(helm)]
#[test]
fn with_a_password_of_ones_own_nothing_creates_a_secret() {
    let objects =
        render(json!({"disableSecretCreation": true, "valkey": {"existingSecret": "ours"}}));
    assert!(objects.names("Secret").is_empty());
    let rights = objects.get("Role", "allocgate-setup").to_string();
    assert!(!rights.contains("secrets"), "{rights}");
    for (name, variable) in [
        ("allocgate", "VALKEY_PASSWORD"),
        ("allocgate-valkey", "REDISCLI_AUTH"),
    ] {
        let pod = &objects.get("Deployment", name)["spec"]["template"]["spec"];
        let source = &named(&pod["containers"][0]["env"], variable)["valueFrom"];
        let expected = json!({"name": "ours", "key": "password"});
        assert_eq!(source["secretKeyRef"], expected);
    }
}

#[needs(helm)]
#[test]
fn several_replicas_with_no_shared_store_are_refused() {
    let variable = |value: &str| json!([{"name": "IDEMPOTENCY_STORE", "value": value}]);
    for mut values in [
        json!({"valkey": {"enabled": false}}),
        json!({"extraEnv": variable("memory")}),
        json!({"extraEnv": variable("Memory\n")}),
        json!({"extraEnv": variable("")}),
        json!({"env": [{"name": "IDEMPOTENCY_STORE"}]}),
        json!({"extraArgs": ["--idempotency-store=MEMORY"]}),
        json!({"extraArgs": ["--idempotency-store= memory"]}),
        json!({"extraArgs": ["--idempotency-store="]}),
        json!({"extraArgs": ["--idempotency-store", "memory"]}),
    ] {
        let is_refused = |values: &Value| {
            try_render(values).is_err_and(|refusal| refusal.contains("need a shared store"))
        };
        assert!(is_refused(&values), "{values}");
        values["replicas"] = 1.into();
        assert_eq!(render(values.clone()).names("Deployment"), ["allocgate"]);
        values["autoscaling"] = json!({"enabled": true, "minReplicas": 1});
        assert!(is_refused(&values), "{values}");
    }
}

#[needs(helm)]
#[test]
fn only_the_gateway_reaches_it_also_through_a_mesh() {
    let objects =
        render(json!({"networkPolicy": {"enabled": true, "egress": [{"ports": [{"port": 443}]}]}}));
    let policy = &objects.get("NetworkPolicy", "allocgate-valkey")["spec"];
    assert_eq!(
        objects.selected(&policy["podSelector"]["matchLabels"]),
        ["allocgate-valkey"]
    );
    let [rule] = items(&policy["ingress"]) else {
        panic!("not one rule: {policy}");
    };
    let peer = |peers: &Value| objects.selected(&peers[0]["podSelector"]["matchLabels"]);
    assert_eq!(peer(&rule["from"]), ["allocgate"]);
    // Linkerd moves an opaque port's connections to 4143, and Istio's ambient mode to 15008.
    assert_eq!(
        rule["ports"],
        json!([{"port": 6379}, {"port": 4143}, {"port": 15008}])
    );
    let egress = &objects.spec("NetworkPolicy")["egress"][1];
    assert_eq!(peer(&egress["to"]), ["allocgate-valkey"]);
    assert_eq!(egress["ports"], rule["ports"]);
}
