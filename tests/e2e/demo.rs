//! `allocgate demo`, as a newcomer meets it: from any folder, by pasting what it prints.

use std::{env, fs, net::TcpListener, process::Command};

use tempfile::TempDir;

use crate::support::*;

/// Runs far from the checkout, with a temporary folder whose name needs quoting.
fn demo(home: &TempDir, flags: &[&str]) -> Command {
    let temporary = home.path().join("it's temporary");
    fs::create_dir(&temporary).unwrap();
    let mut command = allocgate(["demo"]);
    command
        .args(flags)
        .current_dir(home)
        .env("TMPDIR", temporary);
    command
}

fn files_left(home: &TempDir) -> usize {
    fs::read_dir(home.path().join("it's temporary"))
        .unwrap()
        .count()
}

struct Demo {
    process: Process,
    home: TempDir,
}

impl Demo {
    async fn start(flags: &[&str]) -> Self {
        let home = TempDir::new().unwrap();
        let process = Process::spawn(demo(
            &home,
            &[&["--port=0", "--admin-port=0"], flags].concat(),
        ));
        let printed = async || process.stdout().contains("Ctrl-C") || !process.is_running();
        eventually("the guide", printed).await;
        Self { process, home }
    }

    fn line(&self, part: &str) -> String {
        let guide = self.process.stdout();
        guide
            .lines()
            .find(|line| line.contains(part))
            .expect(part)
            .trim()
            .into()
    }

    /// Runs the printed line that contains `part`, and returns its output.
    async fn paste(&self, part: &str) -> String {
        let line = self.line(part);
        program(line.split(' ').next().unwrap());
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &line])
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap());
        let ended = finish(shell).await;
        assert_eq!(ended.code, Some(0), "{line}: {ended:?}");
        ended.stdout
    }

    /// The cluster that serves the printed curl line, from its node's name.
    async fn served_by(&self) -> String {
        let answer: Value = serde_json::from_str(&self.paste("curl --cacert").await).unwrap();
        let node = answer["nodeName"]
            .as_str()
            .unwrap_or_else(|| panic!("{answer}"));
        node.split_once("-node").unwrap().0.into()
    }

    async fn admin(&self, path: &str) -> (u16, String) {
        http_get(&(self.line("Status page: ").replace("Status page: ", "") + path)).await
    }

    async fn rest_calls(&self) -> u32 {
        let (_, metrics) = self.admin("metrics").await;
        let series = r#"allocgate_requests_total{code="OK",protocol="rest"} "#;
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(series))
            .unwrap()
            .parse()
            .unwrap()
    }
}

#[tokio::test]
async fn once_prints_the_answer_whatever_the_ports_and_environment() {
    let home = TempDir::new().unwrap();
    // Busy already if this fails.
    let _usual_ports =
        [8443, 8080, 9441, 9442, 9443].map(|port| TcpListener::bind(("127.0.0.1", port)));
    let mut command = demo(&home, &["--once", "--log-level=warn"]);
    command
        .env("POLICY_SOURCE", "kubernetes")
        .env("DISABLE_TLS", "true");
    let ended = finish(command).await;
    assert_eq!((ended.code, &*ended.stderr), (Some(0), ""), "{ended:?}");
    let answer: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert!(
        answer["gameServerName"]
            .as_str()
            .unwrap()
            .starts_with("arena-")
    );
    assert!(answer["nodeName"].as_str().unwrap().starts_with("eu-"));
    assert_eq!(files_left(&home), 0);
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn the_printed_lines_allocate_and_show_a_failover() {
    let demo = Demo::start(&[]).await;
    assert!(
        demo.paste("grpcurl ")
            .await
            .contains(r#""gameServerName": "arena-"#)
    );
    assert!(demo.served_by().await.starts_with("eu-"));
    assert_eq!(demo.admin("").await.0, 200);

    let seated: Value = serde_json::from_str(&demo.paste("addValues").await).unwrap();
    let page: Value = serde_json::from_str(&demo.paste("/matches").await).unwrap();
    assert_eq!(json!(match_names(&page)), json!([seated["gameServerName"]]));

    demo.paste("eu-1/kill").await;
    assert_eq!(demo.served_by().await, "eu-2");
    demo.paste("eu-2/fill").await;
    assert_eq!(demo.served_by().await, "us-1");
    for cluster in ["eu-1", "eu-2"] {
        demo.paste(&format!("{cluster}/revive")).await;
        eventually(cluster, async || demo.served_by().await == cluster).await;
    }

    let before = demo.rest_calls().await;
    demo.paste("traffic/start").await;
    eventually("traffic", async || demo.rest_calls().await >= before + 3).await;

    demo.process.signal("INT");
    assert!(demo.process.exited().await.success());
    assert_eq!(files_left(&demo.home), 0);
}

#[needs(curl)]
#[tokio::test]
async fn a_rush_starts_the_cloud_cluster_from_zero() {
    let demo = Demo::start(&[]).await;
    let line = demo.line("traffic/rush");
    let listing = line
        .replace("curl -X POST ", "")
        .replace("traffic/rush", "us-1/fleets");
    let cloud = async |figure: &str| {
        let fleets: Value = serde_json::from_str(&http_get(&listing).await.1).unwrap();
        let sizes = fleets["items"].as_array().unwrap().iter();
        sizes
            .map(|it| it["status"][figure].as_u64().unwrap())
            .sum::<u64>()
    };
    assert_eq!(cloud("replicas").await, 0);
    demo.paste("traffic/rush").await;
    eventually("matches in us-1", async || {
        cloud("allocatedReplicas").await > 0
    })
    .await;
}

#[needs(curl)]
#[tokio::test]
async fn one_line_rolls_a_version_out_and_another_takes_it_back() {
    let demo = Demo::start(&[]).await;
    let is_served_by = async |fleet: &str| {
        let answer: Value = serde_json::from_str(&demo.paste("curl --cacert").await).unwrap();
        answer["metadata"]["labels"]["agones.dev/fleet"] == fleet
    };
    assert!(is_served_by("arena").await);
    demo.paste("version/rollout").await;
    for weight in ["weight: 5}", "weight: 50}", "arena-next}, weight: 100}"] {
        let has_weight = async || {
            fs::read_to_string(demo.line("queues.yaml"))
                .unwrap()
                .contains(weight)
        };
        eventually(weight, has_weight).await;
    }
    eventually("the new version", async || is_served_by("arena-next").await).await;
    demo.paste("version/rollback").await;
    eventually("the old version", async || is_served_by("arena").await).await;
    assert!(
        demo.admin("metrics")
            .await
            .1
            .contains("allocgate_unallocated_total 0")
    );
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn its_files_can_be_edited_while_traffic_runs() {
    let demo = Demo::start(&["--traffic"]).await;
    eventually("traffic", async || demo.rest_calls().await >= 3).await;
    let edit = |part: &str, from: &str, to: &str| {
        let path = demo.line(part);
        write(&path, fs::read_to_string(&path).unwrap().replace(from, to));
    };
    edit("clusters.yaml", "priority: 2", "priority: 0");
    eventually("us-1 to go first", async || {
        demo.served_by().await == "us-1"
    })
    .await;

    edit("arena.yaml", "version: \"1.0\"", "version: \"2.0\"");
    let listing = demo
        .line("eu-1/kill")
        .replace("curl -X POST ", "")
        .replace("kill", "gameservers");
    eventually("new servers", async || {
        http_get(&listing).await.1.contains(r#""version": "2.0""#)
    })
    .await;
}
