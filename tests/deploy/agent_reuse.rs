//! The agent under its Role, while servers are allocated again without a gateway.
//!
//! kubectl makes all those writes, so `managedFields` reveals no reuse here.

use crate::{
    agent::{call, install, server},
    api_server::{Kubernetes, Namespace},
    support::*,
};

const MATCH_LABEL: &str = "allocgate.dev/match";

fn patch(games: &Namespace, name: &str, patch: Value) {
    games.kubectl(&format!("patch gameserver/{name} --type merge -p {patch}"));
}

fn enter(games: &Namespace, name: &str, state: &str) {
    patch(games, name, json!({"status": {"state": state}}));
}

fn metadata(games: &Namespace, name: &str) -> Value {
    games.get(&format!("gameserver/{name}"))["metadata"].take()
}

async fn until_labels(games: &Namespace, name: &str, labels: Value) {
    let has_them = async || metadata(games, name)["labels"] == labels;
    eventually("the old stamps to go", has_them).await;
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn no_attempt_of_the_last_match_is_found_on_a_server_that_allocated_itself() {
    let kubernetes = Kubernetes::shared().await;
    let [home, games] = ["reuse-home", "reuse-games"].map(|name| kubernetes.namespace(name));
    games.apply(server("lobby", "Allocated", json!({"map": "dunes"})));
    let agent = install(&home, json!({"namespaces": [games.name]})).await;
    let select = |labels| {
        let selectors = json!([{"gameServerState": "ALLOCATED", "matchLabels": labels}]);
        call(&agent, &games).field("gameServerSelectors", selectors)
    };
    let backfill = async |stamp: &str| {
        let metadata = json!({"labels": {ATTEMPT_LABEL: stamp}});
        let reply = select(json!({})).field("metadata", metadata).grpc().await;
        assert_eq!(reply.server(), "lobby");
    };
    for between in ["Ready", "RequestReady", "Reserved"] {
        let [ana, bo, cy] = ["ana", "bo", "cy"].map(|player| format!("{player}-{between}"));
        backfill(&ana).await;
        backfill(&bo).await;
        let find = async |stamp: &str| select(json!({ATTEMPT_LABEL: stamp})).grpc().await;
        assert_eq!(find(&ana).await.server(), "lobby");

        enter(&games, "lobby", between);
        enter(&games, "lobby", "Allocated");
        until_labels(&games, "lobby", json!({"map": "dunes"})).await;
        backfill(&cy).await;
        for ended in [ana, bo] {
            (find(&ended).await).assert_status(429, Code::ResourceExhausted);
        }
        assert_eq!(find(&cy).await.server(), "lobby");
    }
}

#[needs(curl, etcd, helm, kubernetes, openssl)]
#[tokio::test]
async fn only_a_server_that_awaits_or_runs_a_new_match_loses_its_stamps() {
    let kubernetes = Kubernetes::shared().await;
    let [home, games] = ["stamps-home", "stamps-games"].map(|name| kubernetes.namespace(name));
    let stamps = |stamp: &str| json!({"map": "dunes", ATTEMPT_LABEL: stamp, MATCH_LABEL: stamp});
    let stamp = |name: &str, state: &str, label: &str, orphaned_stamp: &str| {
        let annotations = json!({"allocgate.dev/orphaned-stamp": orphaned_stamp});
        let metadata = json!({"labels": stamps(label), "annotations": annotations});
        let change = json!({"metadata": metadata, "status": {"state": state}});
        patch(&games, name, change);
    };
    let (kept, reused) = (["idle", "restamped", "released"], ["self", "was-orphan"]);
    for name in kept.into_iter().chain(reused) {
        games.apply(server(name, "Starting", json!({})));
        let is_orphan = ["released", "was-orphan"].contains(&name);
        let label = if is_orphan { "orphaned" } else { "a" };
        stamp(name, "RequestReady", label, "a");
    }
    let waiting = [("ready", "Ready"), ("reserved", "Reserved")];
    for (name, state) in waiting {
        games.apply(server(name, state, stamps("a")));
    }
    let _agent = install(&home, json!({"namespaces": [games.name]})).await;

    stamp("restamped", "Allocated", "b", "a");
    // As if the watch had missed a whole match, and seen only its release.
    stamp("released", "Allocated", "orphaned", "b");
    for name in reused {
        enter(&games, name, "Allocated");
        until_labels(&games, name, json!({"map": "dunes"})).await;
    }
    for (name, _) in waiting {
        until_labels(&games, name, json!({"map": "dunes"})).await;
    }
    let labels = kept.map(|name| metadata(&games, name)["labels"].take());
    assert_eq!(labels, ["a", "b", "orphaned"].map(stamps));
}
