//! A caller's slip and an operator's slow edit, neither of which may change who gets what.

use std::{fs::File, io::Write};

use futures_util::future::join_all;

use crate::{harness::*, support::*};

#[needs(agones)]
#[tokio::test]
async fn a_mistyped_header_allocates_nothing() {
    let (eu, us) = tokio::join!(LiveCluster::start("slip-eu"), LiveCluster::start("slip-us"));
    join_all([&eu, &us].map(|cluster| cluster.add_fleet(fleet("arena", 1, json!({}))))).await;
    let policies = [
        eu.policy(),
        us.policy().priority(2).annotation("region", "us"),
    ];
    let gateway = Gateway::start(&policies).await;

    for via in Via::BOTH {
        (gateway
            .call()
            .header("allocgate-region", "us")
            .via(via)
            .await)
            .assert_status(400, Code::InvalidArgument)
            .assert_says("did you mean allocgate-regions?");
    }
    let meant = gateway
        .call()
        .header("allocgate-regions", "us")
        .rest()
        .await;
    us.assert_allocated([&meant]).await;
    eu.assert_allocated([]).await;
}

/// Two calls a second.
async fn traffic(gateway: &Gateway, seconds: u64) -> Vec<Reply> {
    let calls = (0..2 * seconds).map(async |number| {
        tokio::time::sleep(ms(500 * number)).await;
        gateway.call().grpc().await
    });
    join_all(calls).await
}

#[needs(agones)]
#[tokio::test]
async fn no_call_is_refused_while_a_policy_file_is_written_in_place() {
    let (eu, us) = tokio::join!(LiveCluster::start("edit-eu"), LiveCluster::start("edit-us"));
    // Only the cluster of the file's second document has servers.
    us.add_fleet(fleet("arena", 30, json!({}))).await;
    let gateway = Gateway::start(&[eu.policy(), us.policy()]).await;
    let path = gateway.path("policies/policies.yaml");
    let mut replies = Vec::new();

    // The first pause is longer than the time given to a writer that has closed the file.
    for (stays_open, pause, weight) in [(true, 11, 7), (false, 2, 8)] {
        let mut file = File::create(&path).unwrap();
        write!(file, "{}", policy_file(&[eu.policy()])).unwrap();
        let writer = stays_open.then_some(file);
        replies.extend(traffic(&gateway, pause).await);

        let append = || File::options().append(true).open(&path).unwrap();
        let rest = policy_file(&[us.policy().weight(weight)]);
        write!(writer.unwrap_or_else(append), "---\n{rest}").unwrap();
        replies.extend(traffic(&gateway, 1).await);
        us.assert_allocated(&replies).await;
        gateway.wait_for_log(&format!("-> {weight})")).await;
    }
    assert_eq!(us.allocated().await.len(), replies.len());
}
