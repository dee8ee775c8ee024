//! What the agent's two ports refuse and report.

use std::collections::BTreeSet;

use super::*;
use crate::programs::read;

#[needs(agones, curl)]
#[tokio::test]
async fn input_past_a_limit_is_refused_and_takes_no_server() {
    let eu = LiveCluster::start("agent-limits").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent(&[]).await;

    let metadata = json!({"annotations": {"a": "x".repeat(1 << 20)}});
    let large = agent.call().field("metadata", metadata);
    for via in [Via::Tonic, Via::CurlHttp1, Via::CurlHttp2] {
        (large.clone().via(via).await).assert_status(413, Code::InvalidArgument);
    }
    let nested = format!(r#"{{"x": {}{}}}"#, "[".repeat(65), "]".repeat(65));
    (agent.call().raw(nested).rest().await)
        .assert_status(400, Code::InvalidArgument)
        .assert_says("64 levels");
    let selectors = agent
        .call()
        .field("gameServerSelectors", vec![json!({}); 10_001]);
    selectors.grpc().await.assert_says("10000 selectors");
    let padded = agent.call().header("padding", "x".repeat(65 << 10));
    assert_eq!(padded.via(Via::CurlHttp1).await.http, Some(431));

    assert!(eu.servers("Allocated").await.is_empty());
    eu.assert_allocated([&agent.call().grpc().await]).await;
}

#[needs(agones)]
#[tokio::test]
async fn every_metric_is_documented() {
    let eu = LiveCluster::start("agent-metrics").await;
    let agent = eu.agent(&[]).await;
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split([' ', '`']);
        let ours = words.filter(|word| word.starts_with("allocgate_agent_"));
        ours.map(String::from).collect()
    };
    let page = agent.get("/metrics").await.1;
    let types = page.lines().filter(|line| line.starts_with("# TYPE"));
    let served = BTreeSet::from_iter(types.flat_map(names));
    assert_eq!(served, names(&read("docs/agent.md")));
}

#[needs(agones, curl)]
#[tokio::test]
async fn only_trusted_certificates_get_a_server_and_the_trust_reloads() {
    let eu = LiveCluster::start("agent-trust").await;
    eu.add_fleet(lobbies("arena", 3, 4)).await;
    let agent = eu.agent(&[]).await;
    let authority = Authority::new("another authority");
    let stranger = agent.call().identity(&authority.issue("stranger", &[]));
    assert!(!stranger.clone().rest().await.answered);
    assert!(!agent.call().anonymous().rest().await.answered);
    assert!(eu.servers("Allocated").await.is_empty());

    agent.trust(&authority.cert_pem());
    let is_served = async || stranger.clone().rest().await.is_allocated();
    eventually("the new client CA", is_served).await;
    assert!(!agent.call().rest().await.answered);
    assert_eq!(eu.servers("Allocated").await.len(), 1);
}
