//! The agent's chart under its own Role, with the certificates that Agones's chart makes.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::agent_pod::AgentPod;
use crate::{
    api_server::Namespace,
    harness::*,
    programs::{command, run},
    release::decode,
    support::*,
};

/// The allocator's address, which is only a name here: nothing connects to it.
const ALLOCATOR_IP: &str = "127.0.0.2";

/// Stores the Secrets that Agones's chart makes for its allocator, even when it installs none.
fn store_agones_secrets(home: &Namespace, load_balancer_ip: &str) {
    let values = json!({
        "agones": {"allocator": {"install": false, "service": {"loadBalancerIP": load_balancer_ip}}},
        "gameservers": {"namespaces": [home.name]},
    });
    let mut helm = command("helm");
    helm.args(["template", "agones", "--values=-", "--namespace", home.name])
        .arg("--show-only=templates/service/allocation.yaml")
        .arg(agones_source().join("install/helm/agones"));
    let manifest = run(helm.env("KUBECONFIG", "/dev/null"), &values.to_string()).unwrap();
    let secrets: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
    home.apply(json!({"apiVersion": "v1", "kind": "List", "items": secrets}));
}

fn secret(home: &Namespace, name: &str, key: &str) -> String {
    decode(&home.get(&format!("secret/{name}"))["data"][key])
}

/// A gateway with the client certificate and the CA that Agones's chart made.
async fn gateway(home: &Namespace, policy: Policy) -> Gateway {
    let mut gateway = Gateway::with(&[policy]);
    for (file, content) in [
        (
            "tls.crt",
            secret(home, "allocator-client.default", "tls.crt"),
        ),
        (
            "tls.key",
            secret(home, "allocator-client.default", "tls.key"),
        ),
        ("ca.crt", secret(home, "allocator-tls-ca", "tls-ca.crt")),
    ] {
        gateway = gateway.file(&format!("certs/secrets/allocator-client/{file}"), content);
    }
    let gateway = gateway.start().await;
    gateway.until_agent_is_noticed().await;
    gateway
}

#[needs(agones, helm)]
#[tokio::test]
async fn a_match_lives_and_is_reaped_under_the_chart_s_role_with_agones_s_secrets() {
    let eu = LiveCluster::start("agent-chart").await;
    let lobbies = json!({"lists": {"players": {"capacity": 4}}});
    eu.add_fleet(fleet("arena", 4, lobbies)).await;
    let home = eu.agones.kubernetes.namespace("agent-chart-system");
    store_agones_secrets(&home, "");
    let values = json!({"namespaces": [eu.name], "players": "list:players", "grace": "1s"});
    let agent = AgentPod::install(&home, values).await;
    let endpoints = [agent.port.address.to_string()];
    let policy = eu
        .policy()
        .connection("allocationEndpoints", endpoints.to_vec());

    // By default Agones's certificate has no name, so the policy lists the certificate itself.
    let listed = BASE64_STANDARD.encode(secret(&home, "allocator-tls", "tls.crt"));
    let first = gateway(&home, policy.clone().connection("serverCa", listed)).await;
    let seat = |player: &str| {
        first
            .call()
            .field("lists", json!({"players": {"addValues": [player]}}))
    };
    let began = seat("ana").rest().await;
    let (name, handle) = (began.server(), handle_of(&began));
    assert_eq!(
        seat("bo").header(HANDLE, &handle).grpc().await.server(),
        name
    );
    let server = eu.server(name).await.unwrap();
    assert_eq!(server["status"]["state"], "Allocated");
    assert_eq!(
        server["status"]["lists"]["players"]["values"],
        json!(["ana", "bo"])
    );
    assert_eq!(find(first.call(), &handle, Via::Tonic).await.server(), name);

    let declined = seat("cy").rest().await;
    let page = list_matches(first.call(), "contains=players:bo").await;
    assert_eq!(match_names(&page.json), [name]);
    let released = release(first.call(), &handle_of(&declined), Via::CurlHttp2).await;
    assert_eq!(released.http, Some(202));
    eu.until_gone(declined.server()).await;
    let gone = find(first.call(), &handle_of(&declined), Via::CurlHttp2).await;
    gone.assert_status(404, Code::NotFound);
    eu.assert_allocated([&began]).await;
    for (server, reason) in [(name, "Allocated:"), (declined.server(), "Reaped:")] {
        eventually(reason, async || {
            eu.events(server)
                .await
                .iter()
                .any(|event| event.starts_with(reason))
        })
        .await;
    }

    // An upgrade of Agones renews its certificates. This one gives them the allocator's address.
    store_agones_secrets(&home, ALLOCATOR_IP);
    agent.sync();
    let second = gateway(&home, policy.annotation("server-name", ALLOCATOR_IP)).await;
    assert_eq!(
        find(second.call(), &handle, Via::Tonic).await.server(),
        name
    );
    assert!(!agent.process.logs().contains("forbidden"));
}
