//! `allocgate reap`, with the arguments of its chart's Deployment and under that chart's Role.

use std::{fs, ops::Deref, sync::Arc, time::Instant};

use tempfile::NamedTempFile;
use tokio::{
    io,
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::{JoinHandle, JoinSet},
};

use crate::{
    api_server::{Kubernetes, Namespace},
    chart::{helm, text},
    programs::{command, in_repository, read, run, until_served},
    support::*,
};

const STAMP: &str = "5b1e0c7a9d3f4e6281a0b9c8d7e6f501";

struct Reaper {
    process: Process,
    admin: String,
    _kubeconfig: NamedTempFile,
}

impl Reaper {
    fn install(namespace: &Namespace, mut values: Value) {
        values["namespaces"] = json!([namespace.name]);
        values["bindAddress"] = "127.0.0.1".into();
        namespace.install_chart("allocgate-reaper", values);
    }

    async fn start(namespace: &Namespace) -> Self {
        let reaper = Self::start_on(namespace, &namespace.kubernetes.port).await;
        reaper.until_ready(true).await;
        reaper
    }

    async fn start_on(namespace: &Namespace, api: &ReservedPort) -> Self {
        let deployment = namespace.get("deployment/allocgate-reaper");
        let (mut command, kubeconfig) = namespace.pod_process(&deployment, api);
        command.arg("--admin-port=0");
        let process = Process::spawn(command);
        Self {
            admin: text(&process.wait_for_log("listening").await["admin"]).into(),
            process,
            _kubeconfig: kubeconfig,
        }
    }

    async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.admin)).await
    }

    async fn until_ready(&self, ready: bool) {
        let status = if ready { 200 } else { 503 };
        eventually("readiness to change", async || {
            self.get("/ready").await.0 == status
        })
        .await;
    }

    /// The name and reason of each deletion so far, sorted.
    fn deleted(&self) -> Vec<String> {
        let words = |line: &Value| format!("{} {}", text(&line["name"]), text(&line["reason"]));
        let mut deleted: Vec<_> = self
            .logged("deleted a GameServer")
            .iter()
            .map(words)
            .collect();
        deleted.sort();
        deleted
    }

    /// Once a new orphan has gone, so has everything that was due before it.
    async fn catch_up(&self, namespace: &Namespace, name: &str) {
        namespace.apply(server(name, "orphaned", "Allocated", 0));
        self.wait_for_log(&format!("\"name\":\"{name}\"")).await;
    }
}

impl Deref for Reaper {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

fn server(name: &str, label: &str, state: &str, players: usize) -> Value {
    json!({
        "apiVersion": "agones.dev/v1",
        "kind": "GameServer",
        "metadata": {"name": name, "labels": {ATTEMPT_LABEL: label, "agones.dev/fleet": "arena"}},
        "status": {
            "state": state,
            "counters": {"players": {"count": players, "capacity": 10}},
            "lists": {"players": {"values": vec!["someone"; players], "capacity": 10}},
        },
    })
}

fn apply_all(namespace: &Namespace, servers: impl IntoIterator<Item = Value>) {
    namespace.apply(json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(servers)}));
}

fn names(namespace: &Namespace) -> String {
    namespace.kubectl("get gameservers -o jsonpath={.items[*].metadata.name}")
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn only_empty_orphans_go_and_each_leaves_a_trace() {
    let kubernetes = Kubernetes::shared().await;
    let elsewhere = kubernetes.namespace("reap-elsewhere");
    elsewhere.apply(server("orphan", "orphaned", "Allocated", 0));
    for (name, players) in [
        ("reap-counter", "counter:players"),
        ("reap-list", "list:players"),
    ] {
        let namespace = kubernetes.namespace(name);
        let mut uncounted = server("uncounted", "orphaned", "Allocated", 0);
        uncounted["status"] =
            json!({"state": "Allocated", "counters": null, "lists": {"rooms": {"values": null}}});
        // As Agones's finalizer does, this keeps the object for a while after its deletion.
        let mut orphan = server("orphan", "orphaned", "Allocated", 0);
        orphan["metadata"]["finalizers"] = json!(["agones.dev/controller"]);
        apply_all(
            &namespace,
            [
                orphan,
                uncounted,
                server("playing", "orphaned", "Allocated", 2),
                server("ready", "orphaned", "Ready", 0),
                server("stamped", STAMP, "Allocated", 0),
            ],
        );
        Reaper::install(&namespace, json!({"players": players, "grace": "0"}));
        let reaper = Reaper::start(&namespace).await;
        // Allocated past the gateway, with the label of an earlier match still on it.
        namespace.apply(server("ready", "orphaned", "Allocated", 0));
        reaper.catch_up(&namespace, "z").await;

        assert_eq!(reaper.deleted(), ["orphan orphaned", "z orphaned"]);
        assert_eq!(names(&namespace), "orphan playing ready stamped uncounted");
        let orphan = &namespace.get("gameserver/orphan")["metadata"];
        assert!(orphan["deletionTimestamp"].is_string());
        let event =
            &namespace.get("events --field-selector involvedObject.name=orphan")["items"][0];
        assert_eq!(event["reason"], "Reaped");
        assert_eq!(event["involvedObject"]["uid"], orphan["uid"]);
        let counted = format!(
            "allocgate_reaper_deletions_total{{namespace=\"{name}\",reason=\"orphaned\"}} 2\n"
        );
        let metrics = reaper.get("/metrics").await.1;
        assert!(metrics.contains(&counted));
        for reason in ["has_players", "no_source", "reused"] {
            let spared = format!("spared_orphans{{namespace=\"{name}\",reason=\"{reason}\"}} 1\n");
            assert!(metrics.contains(&spared), "{metrics}");
        }
        let rules = read("deploy/helm/allocgate-reaper/files/rules.yaml");
        let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for alerted_on in words.filter(|word| word.starts_with("allocgate_")) {
            assert!(
                metrics.contains(&format!("# TYPE {alerted_on} ")),
                "{alerted_on}"
            );
        }
        reaper.signal("TERM");
        assert!(reaper.exited().await.success());
    }
    assert_eq!(names(&elsewhere), "orphan");
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_server_that_nobody_ever_joined_goes_too() {
    let namespace = Kubernetes::shared().await.namespace("reap-unjoined");
    let mut foreign = server("foreign", "", "Allocated", 0);
    foreign["metadata"]["labels"] = json!({});
    apply_all(
        &namespace,
        [foreign, server("between-rounds", STAMP, "Allocated", 3)],
    );
    Reaper::install(
        &namespace,
        json!({"players": ["counter:players", "list:players"], "unjoinedAfter": "4s"}),
    );
    // In a rollout, the old pod stays until it has noted the servers that the new one did not see begin.
    let deployment = namespace.get("deployment/allocgate-reaper");
    assert!(deployment["spec"]["minReadySeconds"].as_u64() > Some(15));
    let reaper = Reaper::start(&namespace).await;
    // Outside a fleet, nothing says that this one runs the same game.
    let mut solo = server("solo", STAMP, "Allocated", 0);
    solo["metadata"]["labels"] = json!({ATTEMPT_LABEL: STAMP});
    namespace.apply(solo);
    namespace.apply(server("between-rounds", STAMP, "Allocated", 4));
    namespace.apply(server("between-rounds", STAMP, "Allocated", 0));
    namespace.apply(server("unjoined", STAMP, "Allocated", 0));
    eventually("the reaper's note", async || {
        let annotations = &namespace.get("gameserver/unjoined")["metadata"]["annotations"];
        annotations["allocgate.dev/unjoined-at-generation"] == "1"
    })
    .await;
    reaper.wait_for_log("deleted").await;
    assert_eq!(reaper.deleted(), ["unjoined unjoined"]);
    assert_eq!(names(&namespace), "between-rounds foreign solo");
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn a_dry_run_deletes_nothing_and_two_paced_copies_delete_each_server_once() {
    const ORPHANS: usize = 12;
    let namespace = Kubernetes::shared().await.namespace("reap-twice");
    let orphan = |number| server(&format!("s{number}"), "orphaned", "Allocated", 1);
    apply_all(&namespace, (1..ORPHANS).map(orphan));
    Reaper::install(
        &namespace,
        json!({"players": "ignore", "grace": "0", "dryRun": true}),
    );
    let dry = Reaper::start(&namespace).await;
    dry.wait_for_log("would delete").await;
    dry.catch_up(&namespace, "z").await;
    assert_eq!(dry.logged("would delete").len(), ORPHANS);
    assert_eq!(names(&namespace).split(' ').count(), ORPHANS);

    Reaper::install(
        &namespace,
        json!({"players": "ignore", "grace": "0", "deletionsPerSecond": 3}),
    );
    let started = Instant::now();
    let copies = [
        Reaper::start(&namespace).await,
        Reaper::start(&namespace).await,
    ];
    let deleted = || copies.iter().flat_map(Reaper::deleted).count();
    eventually("the deletions", async || deleted() >= ORPHANS).await;
    assert!(started.elapsed() > ms(1600), "six each, at three a second");
    assert_eq!((deleted(), names(&namespace)), (ORPHANS, String::new()));
    assert!(copies.iter().all(|copy| copy.logged("cannot").is_empty()));
}

/// Stands between a reaper and the API server, until it is aborted.
async fn relay(port: &ReservedPort, api: &ReservedPort, silence: &Arc<Notify>) -> JoinHandle<()> {
    let listener = TcpListener::bind(port.address).await.unwrap();
    let (api, silence) = (api.address, silence.clone());
    tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut near, _)) = listener.accept().await {
            let silence = silence.clone();
            connections.spawn(async move {
                let mut far = TcpStream::connect(api).await.unwrap();
                tokio::select! {
                    _ = io::copy_bidirectional(&mut near, &mut far) => {}
                    () = silence.notified() => std::future::pending().await,
                }
            });
        }
    })
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn what_changed_unseen_is_spared_and_a_broken_watch_restarts_the_clocks() {
    const GRACE: Duration = Duration::from_secs(3);
    let namespace = Kubernetes::shared().await.namespace("reap-unseen");
    let orphan = |name| server(name, "orphaned", "Allocated", 0);
    apply_all(&namespace, ["joined", "remade", "z"].map(orphan));
    Reaper::install(
        &namespace,
        json!({"players": "counter:players", "grace": "3s"}),
    );
    let (port, api, silence) = (
        ReservedPort::default(),
        &namespace.kubernetes.port,
        Arc::default(),
    );
    let first = relay(&port, api, &silence).await;
    let reaper = Reaper::start_on(&namespace, &port).await;
    reaper.until_ready(true).await;
    reaper.signal("STOP");
    silence.notify_waiters();
    namespace.kubectl("delete gameserver remade");
    let joined = server("joined", "orphaned", "Allocated", 1);
    apply_all(
        &namespace,
        [joined, server("remade", STAMP, "Allocated", 0)],
    );
    reaper.signal("CONT");
    reaper.wait_for_log("deleted").await;
    assert_eq!(reaper.deleted(), ["z orphaned"]);

    let outage = async |open: JoinHandle<()>, meanwhile: &dyn Fn()| {
        open.abort();
        reaper.until_ready(false).await;
        meanwhile();
        let (back, open) = (Instant::now(), relay(&port, api, &silence).await);
        reaper.until_ready(true).await;
        (back, open)
    };
    let (_, second) = outage(first, &|| namespace.apply(orphan("patient"))).await;
    tokio::time::sleep(GRACE / 3).await;
    let (back, _third) = outage(second, &|| {}).await;
    reaper.wait_for_log("patient").await;
    assert!(back.elapsed() >= GRACE);
    assert_eq!(names(&namespace), "joined remade");
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn the_role_allows_nothing_more_and_its_loss_is_reported() {
    let namespace = Kubernetes::shared().await.namespace("reap-role");
    Reaper::install(&namespace, json!({"players": "ignore"}));
    let role = "reap-role:allocgate-reaper";
    assert_eq!(
        namespace.get(&format!("role/{role}"))["rules"],
        json!([
            {"apiGroups": ["agones.dev"], "resources": ["gameservers"], "verbs": ["list", "watch", "delete"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        ])
    );
    namespace.kubectl(&format!("delete rolebinding {role}"));
    let reaper = Reaper::start_on(&namespace, &namespace.kubernetes.port).await;
    let complaint = reaper.wait_for_log("cannot watch").await;
    assert!(text(&complaint["cause"]).contains("grant list and watch"));
    assert_eq!(
        (reaper.get("/live").await.0, reaper.get("/ready").await.0),
        (200, 503)
    );
    Reaper::install(&namespace, json!({"players": "ignore"}));
    reaper.until_ready(true).await;
}

#[needs(helm, prometheus)]
#[test]
fn the_chart_s_alerts_fire_when_they_should() {
    let tests = in_repository("tests/deploy/fixtures/reaper-rules-test.yaml");
    let report = run(command("promtool").args(["test", "rules"]).arg(tests), "").unwrap();
    assert!(report.contains("SUCCESS"), "{report}");

    let values =
        json!({"namespaces": ["games"], "players": "ignore", "prometheusRule": {"enabled": true}});
    let mut template = helm("template", "allocgate-reaper");
    template.arg("--show-only=templates/rules.yaml");
    let rendered = run(&mut template, &values.to_string()).unwrap();
    let parse = |yaml: &str| serde_saphyr::from_str::<Value>(yaml).unwrap();
    let rules = read("deploy/helm/allocgate-reaper/files/rules.yaml");
    assert_eq!(parse(&rendered)["spec"], parse(&rules));
}

#[test]
fn wrong_flags_are_refused_by_name() {
    for (flags, named) in [
        ("--namespaces=games", "--players"),
        ("--namespaces=, --players=ignore", "--namespaces"),
        ("--namespaces=Games --players=ignore", "--namespaces"),
        ("--namespaces=games --players=players", "--players"),
        ("--namespaces=games --players=counter:", "--players"),
        ("--namespaces=games --players=list:a,ignore", "--players"),
        ("--namespaces=games --players=,", "--players"),
        (
            "--namespaces=games --players=ignore --unjoined-after=1m",
            "--unjoined-after",
        ),
        (
            "--namespaces=games --players=list:a --unjoined-after=0",
            "--unjoined-after",
        ),
    ] {
        let refusal = run(allocgate(["reap"]).args(flags.split(' ')), "").unwrap_err();
        assert!(refusal.contains(named), "{flags}: {refusal}");
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
#[ignore = "a measurement, of a minute or more"]
async fn memory_with_ten_thousand_servers() {
    let namespace = Arc::new(Kubernetes::start().await).namespace("reap-many");
    let variable = |number| json!({"name": format!("SETTING_{number}"), "value": "x".repeat(60)});
    let container = json!({"name": "game", "env": Vec::from_iter((0..30).map(variable))});
    let many = (0..10_000).map(|number| {
        let label = if number % 100 == 0 { "orphaned" } else { STAMP };
        let mut server = server(&format!("shooter-x7k2p-{number:05}"), label, "Allocated", 0);
        server["spec"] = json!({"template": {"spec": {"containers": [container]}}});
        server
    });
    namespace
        .create_all("agones.dev/v1", "gameservers", many)
        .await;
    Reaper::install(
        &namespace,
        json!({"players": "list:players", "grace": "1s", "unjoinedAfter": "1h"}),
    );
    let reaper = Reaper::start(&namespace).await;
    until_served(&reaper, "the deletions", || {
        (reaper.deleted().len() == 100).then_some(())
    })
    .await;
    assert_eq!(reaper.wait_for_log("watching").await["servers"], 10_000);
    let status = fs::read_to_string(format!("/proc/{}/status", reaper.pid())).unwrap();
    let memory = status
        .lines()
        .filter(|line| line.starts_with("VmHWM") || line.starts_with("Rss"));
    println!("{}", Vec::from_iter(memory).join("\n"));
}
