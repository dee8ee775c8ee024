//! The commands of docs/guide.md, as they are written there, on real clusters instead of the demo's.

use std::{env, process::Command};

use crate::{
    harness::*,
    programs::{in_repository, read},
    support::*,
};

struct Shell<'a> {
    guide: String,
    gateway: &'a Gateway,
}

impl Shell<'_> {
    /// Runs the guide's first command that contains `text`, and returns what it printed.
    async fn run(&self, text: &str) -> String {
        let is_command = |line: &&str| line.starts_with("gate ") || line.starts_with("python3 ");
        let mut commands = self.guide.lines().filter(is_command);
        let line = commands.find(|line| line.contains(text)).expect(text);
        let gate = &self.guide[self.guide.find("gate() {").unwrap()..];
        let gate = gate.split("```").next().unwrap();
        let mut bash = Command::new("bash");
        bash.args(["-c", &format!("{gate}{line}")])
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap())
            .env("CERTS", self.gateway.path("certs/client"))
            .current_dir(in_repository(""));
        let ended = finish(bash).await;
        assert_eq!(ended.code, Some(0), "{line}: {ended:?}");
        ended.stdout
    }

    /// The head and the JSON of an answer that has this status.
    async fn gate(&self, text: &str, status: u16) -> (String, Value) {
        let printed = self.run(text).await;
        let (head, body) = printed.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with(&format!("HTTP/2 {status}")), "{printed}");
        (head.into(), serde_json::from_str(body).unwrap_or_default())
    }
}

#[needs(agones, python, redis)]
#[tokio::test]
async fn a_matchmaker_gets_retries_waits_for_and_gives_back_servers() {
    let (eu, us) = tokio::join!(LiveCluster::start("eu-1"), LiveCluster::start("us-1"));
    let players = json!({"lists": {"players": {"capacity": 8}}});
    eu.add_fleet(fleet("arena", 3, players.clone())).await;
    us.create(fleet("arena", 0, players)).await;
    let redis = Redis::start().await;
    let agent = us.agent(&[]).await;
    let endpoints = [agent.address().to_string()].to_vec();
    let with_agent = (us.scaled_policy()).connection("allocationEndpoints", endpoints);
    // The guide's port is free, because the suite has a network of its own.
    let setup = Gateway::with(&[eu.scaled_policy(), with_agent.priority(2)])
        .flag("--grpc-port=8443")
        .flag("--http-port=8443")
        .flag("--scaling-port=0")
        .flag(redis.flag())
        .file("certs/client/ca.crt", PKI.callers.cert_pem());
    write_identity(setup.path("certs/client"), &PKI.matchmaker);
    let gateway = setup.start().await;
    for (cluster, query) in [(&eu, "max=100&min=3&startup=2s"), (&us, "max=5&startup=2s")] {
        let url = cluster.scaling_url(&gateway, query);
        cluster.create(autoscaler("arena", webhook(&url))).await;
        let is_scaled = |it: &Value| it["status"]["ableToScale"] == true;
        (cluster.until("fleetautoscalers", "arena", "a review", is_scaled)).await;
    }
    let _reaper = eu.reap(&["--players=list:players", "--grace=1s"]).await;
    let shell = Shell {
        guide: read("docs/guide.md"),
        gateway: &gateway,
    };

    // Get a server.
    let (_, first) = shell.gate("match-1", 200).await;
    let kept = first["gameServerName"].as_str().unwrap();
    let status = &eu.server(kept).await.unwrap()["status"];
    assert_eq!(status["state"], "Allocated");
    assert_eq!(first["address"], status["address"]);
    assert_eq!(first["ports"], status["ports"]);

    // Retry with a key.
    let (head, again) = shell.gate("match-1", 200).await;
    assert!(head.contains("allocgate-replayed: true"), "{head}");
    assert_eq!(again["gameServerName"], kept);
    assert_eq!(eu.servers("Allocated").await.len(), 1);

    // Give it back, by its key and then through the example.
    let (_, declined) = shell.gate("match-2", 200).await;
    shell.gate("DELETE", 202).await;
    eu.until_gone(declined["gameServerName"].as_str().unwrap())
        .await;
    let printed: Value = serde_json::from_str(&shell.run("matchmaker.py").await).unwrap();
    assert_eq!(printed["cluster"], "eu-1");
    eu.until_gone(printed["name"].as_str().unwrap()).await;
    let allocated = eu.servers("Allocated").await;
    let names = allocated.iter().map(|server| &server["metadata"]["name"]);
    assert_eq!(Vec::from_iter(names), [kept]);

    // Wait for a server, with Europe gone and the other cluster at zero.
    assert!(us.list("gameservers").await.is_empty());
    eu.allocator.process.signal("KILL");
    let (head, waited) = shell.gate("allocgate-wait", 200).await;
    assert!(head.contains("allocgate-cluster: us-1"), "{head}");
    let allocated = us.servers("Allocated").await;
    let names = allocated.iter().map(|server| &server["metadata"]["name"]);
    assert_eq!(Vec::from_iter(names), [&waited["gameServerName"]]);

    // Seat a player in that match, and find them.
    let (_, seated) = shell.gate("addValues", 200).await;
    assert_eq!(seated["gameServerName"], waited["gameServerName"]);
    let (_, page) = shell.gate("/matches", 200).await;
    assert_eq!(json!(match_names(&page)), json!([waited["gameServerName"]]));
    assert_eq!(page["unanswered"][0]["cluster"], "eu-1");
}
