//! What `helm template` makes of the values.

use needs::needs;
use serde_json::{Value, json};

use crate::chart::{items, named, render};

#[needs(helm)]
#[test]
fn the_defaults_are_safe() {
    let objects = render(json!({}));
    let service = objects.spec("Service");
    assert_eq!(service["type"], "LoadBalancer");
    let one_port = json!([{"name": "https", "protocol": "TCP", "port": 443, "targetPort": 8443}]);
    assert_eq!(service["ports"], one_port);
    let admin = objects.get("Service", "allocgate-metrics");
    assert_eq!(admin["spec"]["type"], "ClusterIP");

    let (pod, container) = (objects.pod(), objects.container());
    assert_eq!(pod["securityContext"]["runAsNonRoot"], true);
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(pod["enableServiceLinks"], false);
    assert_eq!(pod["automountServiceAccountToken"], false);
    let spread = &pod["topologySpreadConstraints"][0];
    assert_eq!(spread["topologyKey"], "topology.kubernetes.io/zone");
    let status = named(&container["env"], "HTTP_UNALLOCATED_STATUS_CODE");
    assert_eq!(status["value"], "429");
    assert_eq!(objects.spec("PodDisruptionBudget")["maxUnavailable"], 1);
    assert!(objects.names("ClusterRole").is_empty());
}

#[needs(helm)]
#[test]
fn the_grace_period_outlasts_the_drain() {
    let grace = |values| render(values).pod()["terminationGracePeriodSeconds"].clone();
    assert_eq!(grace(json!({})), 15 + 30 + 10 + 5 + 5);
    let slow = json!({
        "readinessShutdownDuration": 0,
        "totalRemoteAllocationTimeout": "1m30s",
        "remoteAllocationTimeout": "1500ms",
    });
    assert_eq!(grace(slow), 90 + 2 + 5 + 5);
    assert_eq!(grace(json!({"terminationGracePeriodSeconds": 61})), 61);
}

#[needs(helm)]
#[test]
fn the_service_reaches_every_protocol_that_is_on() {
    for (service, listens, targets) in [
        (
            json!({"http": {"targetPort": 9000}}),
            ["9000", "9000"],
            vec![9000],
        ),
        (
            json!({"grpc": {"port": 444}}),
            ["8443", "8443"],
            vec![8443, 8443],
        ),
        (
            json!({"grpc": {"port": 444, "targetPort": 9000}}),
            ["8443", "9000"],
            vec![8443, 9000],
        ),
        (
            json!({"http": {"enabled": false}, "grpc": {"targetPort": 9000}}),
            ["-1", "9000"],
            vec![9000],
        ),
        (
            json!({"grpc": {"enabled": false}}),
            ["8443", "-1"],
            vec![8443],
        ),
    ] {
        let objects = render(json!({"service": service}));
        let env = &objects.container()["env"];
        let set = ["HTTP_PORT", "GRPC_PORT"].map(|name| named(env, name)["value"].clone());
        assert_eq!(set, listens, "{service}");
        let ports = items(&objects.spec("Service")["ports"]).iter();
        let reached: Vec<Value> = ports.map(|port| port["targetPort"].clone()).collect();
        assert_eq!(reached, targets, "{service}");
    }
}

#[needs(helm)]
#[test]
fn a_change_of_policies_or_certificates_restarts_nothing() {
    let [before, after] = ["first", "second"].map(|text| {
        render(json!({
            "policies": {"files": {format!("{text}.yaml"): text}, "secretNames": ["eu"]},
            "clients": {"rules": [{"name": text, "match": {}}]},
            "queues": {"rules": [{"name": text}]},
            "clientCAs": {"ca.crt": text},
            "tls": {"dnsNames": [text]},
        }))
    });
    let policies = &after.get("ConfigMap", "allocgate-policies")["data"];
    assert_eq!(*policies, json!({"second.yaml": "second"}));
    assert_eq!(before.spec("Deployment"), after.spec("Deployment"));
    assert!(!after.pod().to_string().contains("subPath"));
}

#[needs(helm)]
#[test]
fn existing_objects_are_used_and_not_created() {
    let objects = render(json!({
        "policies": {"existingConfigMap": "our-policies"},
        "clients": {"existingConfigMap": "our-clients"},
        "queues": {"existingConfigMap": "our-queues"},
        "tls": {"existingSecret": "our-tls"},
        "clientCA": {"existingSecret": "our-callers"},
        "idempotency": {"redis": {"existingSecret": "our-redis"}},
        "autoscaling": {"keepReplicas": false},
    }));
    assert!(objects.names("Secret").is_empty() && objects.names("ConfigMap").is_empty());
    assert!(objects.names("Job").is_empty() && objects.names("Role").is_empty());
    let volume = |name| named(&objects.pod()["volumes"], name);
    assert_eq!(volume("policies")["configMap"]["name"], "our-policies");
    assert_eq!(volume("clients")["configMap"]["name"], "our-clients");
    assert_eq!(volume("queues")["configMap"]["name"], "our-queues");
    assert_eq!(volume("tls")["secret"]["secretName"], "our-tls");
    assert_eq!(volume("client-ca")["secret"]["secretName"], "our-callers");
    let store = named(&objects.container()["env"], "IDEMPOTENCY_STORE");
    let reference = json!({"name": "our-redis", "key": "url"});
    assert_eq!(store["valueFrom"]["secretKeyRef"], reference);
}

#[needs(helm)]
#[test]
fn cert_manager_fills_the_secret_that_is_mounted() {
    let objects = render(json!({"tls": {
        "certManager": {"enabled": true, "issuerRef": {"name": "studio"}, "duration": "1h"},
        "dnsNames": ["allocate.example.com"],
        "ipAddresses": ["192.0.2.7"],
    }}));
    let certificate = objects.spec("Certificate");
    let mounted = named(&objects.pod()["volumes"], "tls");
    assert_eq!(certificate["secretName"], "allocgate-tls");
    assert_eq!(mounted["secret"]["secretName"], "allocgate-tls");
    assert_eq!(certificate["issuerRef"]["name"], "studio");
    assert_eq!(certificate["dnsNames"], json!(["allocate.example.com"]));
    assert_eq!(certificate["ipAddresses"], json!(["192.0.2.7"]));
    assert!(!objects.names("Secret").contains(&"allocgate-tls"));
}

#[needs(helm)]
#[test]
fn the_service_monitor_selects_only_the_admin_service() {
    let objects = render(json!({"serviceMonitor": {"enabled": true}}));
    let monitor = objects.spec("ServiceMonitor");
    let wanted = monitor["selector"]["matchLabels"].as_object().unwrap();
    let mut selected = objects.names("Service");
    selected.retain(|name| {
        let labels = &objects.get("Service", name)["metadata"]["labels"];
        wanted.iter().all(|(key, value)| labels[key] == *value)
    });
    assert_eq!(selected, ["allocgate-metrics"]);
    let port = &objects.get("Service", selected[0])["spec"]["ports"][0];
    assert_eq!(monitor["endpoints"][0]["port"], port["name"]);
    assert_eq!(port["targetPort"], "admin");
}

#[needs(helm)]
#[test]
fn the_scaling_port_has_a_service_of_its_own_once_it_is_enabled() {
    assert!(
        !render(json!({}))
            .names("Service")
            .contains(&"allocgate-scaling")
    );
    let clusters = json!([{"ipBlock": {"cidr": "192.0.2.0/24"}}]);
    let objects = render(json!({
        "scaling": {"enabled": true, "port": 443, "targetPort": 9444, "loadBalancerIP": "192.0.2.7"},
        "networkPolicy": {"enabled": true, "scaling": clusters},
    }));
    let service = &objects.get("Service", "allocgate-scaling")["spec"];
    let port = json!({"name": "scaling", "protocol": "TCP", "port": 443, "targetPort": "scaling"});
    assert_eq!(service["ports"], json!([port]));
    assert_eq!(service["loadBalancerIP"], "192.0.2.7");
    let container = objects.container();
    assert_eq!(named(&container["ports"], "scaling")["containerPort"], 9444);
    assert_eq!(named(&container["env"], "SCALING_PORT")["value"], "9444");
    let rule = json!({"ports": [{"port": 9444}], "from": clusters});
    assert!(items(&objects.spec("NetworkPolicy")["ingress"]).contains(&rule));
    let job = &objects.job()["spec"]["template"]["spec"];
    let names = job["containers"][0]["args"].to_string();
    assert!(names.contains("allocgate-scaling.") && names.contains("192.0.2.7"));
}
