//! The agent's chart, and `allocgate agent` as that chart runs it and under that chart's Role.

use std::{collections::BTreeSet, path::Path};

use tempfile::TempDir;

use crate::{
    agent_pod::AgentPod,
    api_server::{Kubernetes, Namespace},
    chart::{Objects, helm, items, named, parent_chart, text},
    programs::{command, in_repository, read, run},
    support::*,
};

const AGENT: &str = "allocgate-agent";
const CHART: &str = "deploy/helm/allocgate-agent";
const RULES: [&str; 2] = [
    "deploy/helm/allocgate-agent/files/rules.yaml",
    "deploy/helm/allocgate-reaper/files/rules.yaml",
];
const STAMP: &str = "5b1e0c7a9d3f4e6281a0b9c8d7e6f501";

fn try_render(chart: &Path, values: &Value) -> Result<Objects, String> {
    let mut helm = command("helm");
    helm.args(["template", "allocgate", "--values", "-"])
        .arg(chart);
    let manifest = run(helm.env("KUBECONFIG", "/dev/null"), &values.to_string())?;
    Ok(Objects(serde_saphyr::from_multiple(&manifest).unwrap()))
}

fn render(mut values: Value) -> Objects {
    values["namespaces"] = json!(["games"]);
    try_render(&in_repository(CHART), &values).unwrap()
}

fn pod(objects: &Objects) -> &Value {
    &objects.get("Deployment", objects.names("Deployment")[0])["spec"]["template"]["spec"]
}

/// Without the command's name.
fn flags(objects: &Objects) -> BTreeSet<&str> {
    let arguments = items(&pod(objects)["containers"][0]["args"]);
    arguments[1..].iter().map(text).collect()
}

/// Stores the two Secrets under the names that Agones's chart gives them.
fn store_certificates(home: &Namespace, listener: &Issued, trusted: &Authority) {
    let pair = json!({"tls.crt": listener.cert_pem, "tls.key": listener.key_pem});
    let callers = json!({"client-ca.crt": trusted.cert_pem()});
    for (name, data) in [("allocator-tls", pair), ("allocator-client-ca", callers)] {
        home.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}));
    }
}

pub async fn install(home: &Namespace, values: Value) -> AgentPod {
    store_certificates(home, &PKI.allocator, &PKI.clusters);
    AgentPod::install(home, values).await
}

/// A call for any Ready server, with a gateway's certificate.
pub fn call(agent: &AgentPod, games: &Namespace) -> Call {
    let address = Some(agent.port.address);
    let call = Call::to(address, address).json(json!({"namespace": games.name}));
    call.trust(&PKI.clusters.cert_pem()).identity(&PKI.secret)
}

pub fn server(name: &str, state: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "agones.dev/v1",
        "kind": "GameServer",
        "metadata": {"name": name, "labels": labels},
        "status": {
            "state": state,
            "address": "127.0.0.1",
            "ports": [{"name": "default", "port": 7654}],
            "counters": {"players": {"count": 0, "capacity": 10}},
        },
    })
}

fn orphan() -> Value {
    server("orphan", "Allocated", json!({ATTEMPT_LABEL: "orphaned"}))
}

async fn until_event(games: &Namespace, server: &str, reason: &str) {
    let events = format!("events --field-selector involvedObject.name={server},reason={reason}");
    eventually(reason, async || {
        !items(&games.get(&events)["items"]).is_empty()
    })
    .await;
}

/// What the API server lets the agent's account do in a namespace, beyond what it lets any account do.
fn rights(home: &Namespace, there: &Namespace) -> Vec<String> {
    let of = |account: &str| -> BTreeSet<String> {
        let user = format!("system:serviceaccount:{}:{account}", home.name);
        let table = there.kubectl(&format!("auth can-i --list --no-headers --as {user}"));
        let words =
            |line: &str| Vec::from_iter(line.split_whitespace().filter(|it| *it != "[]")).join(" ");
        table.lines().map(words).collect()
    };
    of(AGENT).difference(&of("nobody")).cloned().collect()
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn one_pod_allocates_looks_up_and_reaps_under_its_role() {
    let kubernetes = Kubernetes::shared().await;
    let [home, games] = ["agent-home", "agent-games"].map(|name| kubernetes.namespace(name));
    for name in ["first", "second"] {
        games.apply(server(name, "Ready", json!({})));
    }
    let values = json!({"namespaces": [games.name], "players": "counter:players", "grace": "0"});
    let agent = install(&home, values).await;
    assert_eq!(
        rights(&home, &games),
        [
            "events [create]",
            "gameservers.agones.dev [get list watch patch delete]"
        ]
    );

    let stamp = json!({ATTEMPT_LABEL: STAMP});
    let stamped = call(&agent, &games).field("metadata", json!({"labels": stamp}));
    let (stamped, plain) = (stamped.grpc().await, call(&agent, &games).rest().await);
    assert_ne!(stamped.server(), plain.server());
    let stored = || games.get(&format!("gameserver/{}", stamped.server()));
    let before = stored();
    assert_eq!(before["status"]["state"], "Allocated");
    until_event(&games, stamped.server(), "Allocated").await;

    let selectors = json!([{"gameServerState": "ALLOCATED", "matchLabels": stamp}]);
    let lookup = call(&agent, &games).field("gameServerSelectors", selectors);
    assert_eq!(lookup.grpc().await.server(), stamped.server());
    assert_eq!(stored(), before);

    games.apply(orphan());
    until_event(&games, "orphan", "Reaped").await;
    let names = games.kubectl("get gameservers -o jsonpath={.items[*].metadata.name}");
    assert_eq!(names, "first second");

    let (metrics, rules) = (agent.get("/metrics").await.1, RULES.map(read).concat());
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    for alerted_on in words.filter(|word| word.starts_with("allocgate_")) {
        assert!(
            metrics.contains(&format!("# TYPE {alerted_on} ")),
            "{alerted_on}"
        );
    }
    assert!(!agent.process.logs().contains("forbidden"));

    // A stopping pod leaves the Service, and still answers those who have not noticed.
    agent.process.signal("TERM");
    eventually("readiness to fail", async || {
        agent.probe("readinessProbe").await == 503
    })
    .await;
    let late = call(&agent, &games).grpc().await;
    late.assert_status(429, Code::ResourceExhausted);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn without_players_it_may_not_delete_and_it_may_do_nothing_elsewhere() {
    let kubernetes = Kubernetes::shared().await;
    let [home, eu, us] =
        ["agent-role", "agent-role-eu", "agent-role-us"].map(|name| kubernetes.namespace(name));
    for namespace in [&home, &eu, &us] {
        namespace.apply(server("ready", "Ready", json!({})));
    }
    let agent = install(&home, json!({"namespaces": [eu.name, us.name]})).await;
    for games in [&eu, &us] {
        assert_eq!(
            rights(&home, games),
            [
                "events [create]",
                "gameservers.agones.dev [get list watch patch]"
            ]
        );
        assert_eq!(call(&agent, games).grpc().await.server(), "ready");
    }
    assert!(!agent.get("/metrics").await.1.contains("allocgate_reaper"));

    // A right in the whole cluster would show here too.
    assert_eq!(rights(&home, &home), [""; 0]);
    let elsewhere = call(&agent, &home).grpc().await;
    assert!(
        elsewhere.answered && !elsewhere.is_allocated(),
        "{elsewhere:?}"
    );
    assert_eq!(home.get("gameserver/ready")["status"]["state"], "Ready");
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_namespace_that_it_may_not_watch_costs_the_others_nothing() {
    let kubernetes = Kubernetes::shared().await;
    let [home, eu, us] =
        ["agent-lost", "agent-lost-eu", "agent-lost-us"].map(|name| kubernetes.namespace(name));
    eu.apply(server("ready", "Ready", json!({})));
    let agent = install(&home, json!({"namespaces": [eu.name, us.name]})).await;
    let address = agent.port.address.to_string();
    let policy =
        |games: &Namespace| Policy::new("eu", &[&address]).connection("namespace", games.name);
    let spare = Cluster::start("spare", 1);
    let policies = [
        policy(&eu),
        spare.policy().priority(2),
        policy(&us).namespace("lost"),
    ];
    let gateway = Gateway::start(&policies).await;

    us.kubectl("delete rolebindings --all");
    agent.process.wait_for_log("calls are refused").await;
    let refused = call(&agent, &us).grpc().await;
    refused
        .assert_status(403, Code::PermissionDenied)
        .assert_says("grant list and watch");
    for _ in 0..30 {
        let lost = gateway
            .call()
            .field("namespace", json!("lost"))
            .grpc()
            .await;
        lost.assert_status(503, Code::Unavailable);
        assert_eq!(agent.probe("readinessProbe").await, 200);
    }
    assert_eq!(gateway.call().grpc().await.server(), "ready");

    eu.kubectl("delete rolebindings --all");
    eventually("readiness to fail", async || {
        agent.probe("readinessProbe").await == 503
    })
    .await;
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn it_takes_over_from_a_reaper_with_that_release_s_values() {
    let kubernetes = Kubernetes::shared().await;
    let [old, home, games] =
        ["agent-old", "agent-new", "agent-moved"].map(|name| kubernetes.namespace(name));
    let values = json!({"namespaces": [games.name], "players": "counter:players", "grace": "45s"});
    old.install_chart("allocgate-reaper", values);
    let values = old.helm(
        &["get", "values", "allocgate-reaper", "--output", "yaml"],
        "",
    );
    home.install_chart(AGENT, serde_saphyr::from_str(&values.unwrap()).unwrap());
    old.helm(&["uninstall", "allocgate-reaper"], "").unwrap();

    assert!(rights(&home, &games)[1].ends_with("delete]"));
    let deployment = home.get("deployment/allocgate-agent").to_string();
    assert!(deployment.contains("--grace=45s"), "{deployment}");
    assert_eq!(items(&old.get("deployments")["items"]).len(), 0);
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn only_trusted_callers_get_in_and_changed_secrets_need_no_restart() {
    let home = Kubernetes::shared().await.namespace("agent-certificates");
    home.apply(server("ready", "Ready", json!({})));
    let agent = install(&home, json!({"namespaces": [home.name]})).await;
    let (old, new) = (&PKI.clusters, &Authority::new("renewed"));
    let newcomer = new.issue("gateway", &[]);
    let is_answered = async |caller: &Issued, trusting: &Authority| {
        let call = call(&agent, &home).identity(caller);
        call.trust(&trusting.cert_pem()).rest().await.answered
    };

    assert!(!is_answered(&newcomer, old).await);
    assert!(!call(&agent, &home).anonymous().rest().await.answered);
    for cause in ["untrusted", "no_certificate"] {
        let line = format!("allocgate_tls_refusals_total{{cause=\"{cause}\",side=\"caller\"}} 1\n");
        eventually(&line, async || {
            agent.get("/metrics").await.1.contains(&line)
        })
        .await;
    }
    assert_eq!(call(&agent, &home).rest().await.server(), "ready");

    store_certificates(&home, &PKI.allocator, new);
    agent.sync();
    eventually("the new client CA", async || {
        is_answered(&newcomer, old).await
    })
    .await;
    assert!(!is_answered(&PKI.secret, old).await);

    store_certificates(&home, &new.issue("agent", LOOPBACK), new);
    agent.sync();
    eventually("the new certificate", async || {
        is_answered(&newcomer, new).await
    })
    .await;
    assert!(!is_answered(&newcomer, old).await);
}

#[needs(helm)]
#[test]
fn every_flag_is_a_variable_and_a_value() {
    let mut values = json!({});
    let mut expected = BTreeSet::new();
    // None of these is a default.
    for (flag, path, value) in [
        ("grpc-port", "service.grpc.targetPort", json!(9443)),
        ("admin-port", "adminPort", json!(9090)),
        ("bind-address", "bindAddress", json!("::")),
        ("tls-dir", "tlsDir", json!("/pair")),
        ("client-ca-dir", "clientCaDir", json!("/trusted")),
        ("max-in-flight", "maxInFlight", json!(1_000_000)),
        ("max-connections", "maxConnections", json!(2_000_000)),
        ("max-connection-age", "maxConnectionAge", json!(0)),
        (
            "readiness-shutdown-duration",
            "readinessShutdownDuration",
            json!("1m"),
        ),
        ("log-level", "logLevel", json!("debug")),
        ("players", "players", json!("list:players")),
        ("grace", "grace", json!("7s")),
        ("unjoined-after", "unjoinedAfter", json!("1h")),
        ("deletions-per-second", "deletionsPerSecond", json!(3)),
        ("dry-run", "dryRun", json!(true)),
    ] {
        expected.insert(format!("--{flag}={}", value.to_string().trim_matches('"')));
        *path.split('.').fold(&mut values, |map, key| &mut map[key]) = value;
    }
    expected.insert("--namespaces=games".into());
    assert_eq!(
        Vec::from_iter(flags(&render(values))),
        Vec::from_iter(&expected)
    );

    let help = run(&mut allocgate(["agent", "--help"]), "").unwrap();
    let offered = help
        .lines()
        .filter_map(|line| line.strip_prefix("      --"));
    let offered = BTreeSet::from_iter(offered.map(|line| line.split([' ', '[']).next().unwrap()));
    let set = expected
        .iter()
        .map(|flag| flag[2..].split_once('=').unwrap().0);
    assert_eq!(offered, set.collect());
    let help = Vec::from_iter(help.split_whitespace()).join(" ");
    for flag in offered {
        let variable = flag.to_uppercase().replace('-', "_");
        assert!(help.contains(&format!("[env: {variable}=]")), "{flag}");
    }
}

#[needs(helm)]
#[test]
fn the_reaper_s_values_mean_the_same() {
    let released = in_repository("tests/deploy/fixtures/allocgate-reaper-0.1.0.tgz");
    let changed = json!({
        "namespaces": ["eu", "us"], "players": "counter:seats", "grace": "45s", "unjoinedAfter": "10m",
        "deletionsPerSecond": 5, "dryRun": true, "logLevel": "WARN", "adminPort": 9090, "bindAddress": "::",
        "image": {"repository": "studio/allocgate", "tag": "7", "pullPolicy": "Always", "pullSecrets": ["pull"]},
        "nodeSelector": {"pool": "system"}, "tolerations": [{"operator": "Exists"}], "priorityClassName": "high",
    });
    let least = json!({"namespaces": ["eu"], "players": "ignore", "image": {"tag": "7"}});
    for reaper in [released, in_repository("deploy/helm/allocgate-reaper")] {
        let defaults = run(command("helm").args(["show", "values"]).arg(&reaper), "").unwrap();
        // One file is an edited copy of the chart's own, so it has every value. The other leans on the defaults.
        let mut whole: Value = serde_saphyr::from_str(&defaults).unwrap();
        whole
            .as_object_mut()
            .unwrap()
            .extend(changed.as_object().unwrap().clone());
        for values in [&whole, &least] {
            let before = try_render(&reaper, values).unwrap();
            let after = try_render(&in_repository(CHART), values).unwrap();
            assert!(
                flags(&before).is_subset(&flags(&after)),
                "{:?}",
                flags(&after)
            );
            let (before, after) = (pod(&before), pod(&after));
            for field in [
                "nodeSelector",
                "tolerations",
                "priorityClassName",
                "securityContext",
                "imagePullSecrets",
            ] {
                assert_eq!(before[field], after[field], "{field}");
            }
            for field in ["image", "imagePullPolicy", "securityContext"] {
                assert_eq!(
                    before["containers"][0][field], after["containers"][0][field],
                    "{field}"
                );
            }
        }
    }
    let listed = render(json!({"players": ["counter:a", "list:b"]}));
    assert!(flags(&listed).contains("--players=counter:a,list:b"));
}

#[needs(helm)]
#[test]
fn a_rollout_leaves_no_gap_and_the_grace_period_outlasts_the_drain() {
    let objects = render(json!({}));
    let deployment = &objects.get("Deployment", AGENT)["spec"];
    assert_eq!(deployment["replicas"], 2);
    assert_eq!(deployment["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
    let budget = &objects.get("PodDisruptionBudget", AGENT)["spec"];
    let spread = &pod(&objects)["topologySpreadConstraints"][1];
    assert_eq!(spread["topologyKey"], "kubernetes.io/hostname");
    for labels in [
        &budget["selector"]["matchLabels"],
        &spread["labelSelector"]["matchLabels"],
        &objects.get("Service", AGENT)["spec"]["selector"],
    ] {
        assert_eq!(objects.selected(labels), [AGENT]);
    }
    // The 7 s are 2 for the last events, and 5 to spare.
    let afterwards = allocgate_agent::LONGEST_CALL.as_secs() + 7;
    assert_eq!(
        pod(&objects)["terminationGracePeriodSeconds"],
        15 + afterwards
    );
    let slower = render(json!({"readinessShutdownDuration": "1m500ms"}));
    assert_eq!(
        pod(&slower)["terminationGracePeriodSeconds"],
        61 + afterwards
    );
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn the_service_can_change_its_type() {
    let home = Kubernetes::shared().await.namespace("agent-service");
    for kind in ["LoadBalancer", "NodePort", "ClusterIP"] {
        let service = json!({
            "serviceType": kind, "loadBalancerSourceRanges": ["10.0.0.0/8"], "externalTrafficPolicy": "Local",
            "annotations": {"team": "sre"}, "grpc": {"port": 9443, "nodePort": 30017},
        });
        home.install_chart(
            AGENT,
            json!({"namespaces": [home.name], "service": service}),
        );
        let service = home.get("service/allocgate-agent");
        let (spec, port) = (&service["spec"], &service["spec"]["ports"][0]);
        assert_eq!(service["metadata"]["annotations"]["team"], "sre");
        assert_eq!((text(&spec["type"]), &port["port"]), (kind, &json!(9443)));
        assert_eq!(
            spec["loadBalancerSourceRanges"].is_array(),
            kind == "LoadBalancer"
        );
        assert!(kind != "NodePort" || port["nodePort"] == 30017, "{port}");
        let deployment = home.get("deployment/allocgate-agent");
        let ports = &deployment["spec"]["template"]["spec"]["containers"][0]["ports"];
        assert_eq!(
            named(ports, text(&port["targetPort"]))["containerPort"],
            8443
        );
    }
}

#[needs(helm)]
#[test]
fn an_extra_volume_can_take_a_secret_s_place() {
    let volume = json!({"name": "tls", "csi": {"driver": "csi.example.com"}});
    let mount = json!({"name": "tls", "mountPath": "/etc/allocgate/tls"});
    let objects = render(json!({
        "tls": {"existingSecret": ""}, "clientCA": {"existingSecret": "gateways"},
        "extraVolumes": [volume], "extraVolumeMounts": [mount],
    }));
    let trusted = json!({"name": "allocgate-client-ca", "secret": {"secretName": "gateways"}});
    assert_eq!(pod(&objects)["volumes"], json!([trusted, volume]));
    assert_eq!(
        items(&pod(&objects)["containers"][0]["volumeMounts"])[1..],
        [mount]
    );
}

#[needs(helm)]
#[test]
fn a_wrong_value_is_refused_by_name() {
    for (name, value) in [
        ("namespaces", json!([])),
        ("replica", json!(2)),
        ("players", json!("players")),
        ("unjoinedAfter", json!("1m")),
        ("adminPort", json!(8443)),
        ("readinessShutdownDuration", json!(15)),
        ("tls", json!({"existingSecret": ""})),
        ("clientCA", json!({"existingSecret": ""})),
        ("service", json!({"type": "NodePort"})),
    ] {
        let mut values = json!({"namespaces": ["games"]});
        values[name] = value;
        let refusal = run(&mut helm("template", AGENT), &values.to_string()).unwrap_err();
        assert!(refusal.contains(name), "{name}: {refusal}");
    }
}

#[needs(helm)]
#[test]
fn it_can_be_turned_off_and_can_be_a_subchart_twice() {
    let on = json!({"enabled": true});
    let off = render(json!({"enabled": false, "podMonitor": on, "prometheusRule": on}));
    assert!(off.0.iter().all(Value::is_null));

    let chart = in_repository(CHART);
    let parent = parent_chart(&[(&chart, "live"), (&chart, "playtest"), (&chart, "unused")]);
    let each = json!({"namespaces": ["games"], "podMonitor": on});
    let values = json!({"global": {"team": "sre"}, "live": each, "playtest": each, "unused": {"enabled": false}});
    let objects = try_render(parent.path(), &values).unwrap();
    assert_eq!(
        objects.names("Deployment"),
        ["allocgate-live", "allocgate-playtest"]
    );
    let monitor = &objects.get("PodMonitor", "allocgate-live")["spec"];
    assert_eq!(
        objects.selected(&monitor["selector"]["matchLabels"]),
        ["allocgate-live"]
    );
}

#[needs(helm, prometheus)]
#[test]
fn the_alerts_fire_when_they_should_and_a_package_has_the_reaper_s_too() {
    let tests = in_repository("tests/deploy/fixtures/agent-rules-test.yaml");
    let report = run(command("promtool").args(["test", "rules"]).arg(tests), "").unwrap();
    assert!(report.contains("SUCCESS"), "{report}");

    let folder = TempDir::new().unwrap();
    let mut package = command("helm");
    package
        .args(["package", "--version=1.0.0"])
        .arg(in_repository(CHART));
    run(package.current_dir(&folder), "").unwrap();
    let package = folder.path().join("allocgate-agent-1.0.0.tgz");
    let groups =
        RULES.map(|path| serde_saphyr::from_str::<Value>(&read(path)).unwrap()["groups"][0].take());
    for (players, expected) in [("", &groups[..1]), ("ignore", &groups[..])] {
        let values = json!({"namespaces": ["games"], "players": players, "prometheusRule": {"enabled": true}});
        let objects = try_render(&package, &values).unwrap();
        assert_eq!(
            items(&objects.get("PrometheusRule", AGENT)["spec"]["groups"]),
            expected
        );
    }
    for alert in items(&groups[0]["rules"])
        .iter()
        .filter_map(|rule| rule["alert"].as_str())
    {
        assert!(
            read("docs/deploy.md").contains(alert),
            "the docs lack {alert}"
        );
    }
}
