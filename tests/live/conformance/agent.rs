//! The agent against Agones's allocator, each in a namespace of its own with the same fleets.

use std::{collections::BTreeSet, env};

use super::{generated::Generator, *};

const NODES: usize = 3;

/// Agones counts a node's servers across namespaces, so each side has nodes of its own.
async fn side(namespace: &'static str, fleets: &[Value]) -> LiveCluster {
    let cluster = LiveCluster::start_with(namespace, &["--allocation-batch-wait-time=5ms"]).await;
    for number in 0..NODES {
        add_node(&cluster.api, &format!("{namespace}-{number}")).await;
    }
    let add = async |(number, fleet): (usize, &Value)| {
        let (mut fleet, node) = (
            fleet.clone(),
            format!("{namespace}-{}", number * number % 7 % NODES),
        );
        fleet["spec"]["template"]["spec"]["template"]["metadata"] =
            json!({"labels": {ON_NODE: node}});
        cluster.add_fleet(fleet).await
    };
    futures_util::future::join_all(fleets.iter().enumerate().map(add)).await;
    cluster
}

/// Each server's fleet, all that it is stored with, and the kinds of event that allocations gave it.
async fn outcome(cluster: &LiveCluster, before: &[Value]) -> Vec<Value> {
    let mut outcome = Vec::new();
    for (mut server, before) in cluster.list("gameservers").await.into_iter().zip(before) {
        assert_eq!(server["spec"], before["spec"]);
        for field in ["uid", "finalizers", "ownerReferences"] {
            assert_eq!(server["metadata"][field], before["metadata"][field]);
        }
        let events = cluster
            .events(server["metadata"]["name"].as_str().unwrap())
            .await;
        let reasons = events
            .iter()
            .map(|event| event.split_once(':').unwrap().0.to_owned());
        let reasons =
            reasons.filter(|reason| reason == "Allocated" || reason.ends_with("ActionError"));
        server["metadata"]["labels"]["agones.dev/gameserverset"].take();
        let annotations = server["metadata"]["annotations"].as_object_mut().unwrap();
        annotations.remove("allocgate.dev/receipts");
        let was_allocated = annotations.remove("agones.dev/last-allocated").is_some();
        for field in ["nodeName", "ports"] {
            assert_eq!(server["status"][field].take(), before["status"][field]);
        }
        let (metadata, reasons) = (&server["metadata"], BTreeSet::from_iter(reasons));
        let status = without_empty_lists(server["status"].clone());
        outcome.push(json!([
            metadata["labels"],
            metadata["annotations"],
            was_allocated,
            status,
            reasons
        ]));
    }
    outcome
}

/// Go writes an empty map as nothing, and a field that it has no value for as null.
fn without_empty_lists(mut status: Value) -> Value {
    status
        .as_object_mut()
        .unwrap()
        .retain(|_, value| !value.is_null() && *value != json!({}));
    status
}

#[needs(agones)]
#[tokio::test]
async fn the_agent_answers_generated_requests_and_leaves_servers_as_agones_does() {
    let seed = env::var("CONFORMANCE_SEED").map_or(2, |seed| seed.parse().unwrap());
    let mut generator = Generator::new(seed);
    let fleets =
        Vec::from_iter((0..40).map(|number| generator.fleet(&format!("fleet-{number:02}"))));
    let (theirs, ours) = tokio::join!(side("by-agones", &fleets), side("by-agent", &fleets));
    let before = [
        theirs.list("gameservers").await,
        ours.list("gameservers").await,
    ];
    let agent = ours.agent(&[]).await;

    let mut outcomes = [0; 3];
    for number in 0..600 {
        let request = generator.request();
        let send = |call: Call, namespace| {
            call.json(request.clone())
                .field("namespace", namespace)
                .via(Via::BOTH[number % 2])
        };
        let (expected, found) = tokio::join!(
            send(theirs.call(), theirs.name),
            send(agent.call(), ours.name)
        );
        assert_eq!(
            comparable(&found),
            comparable(&expected),
            "seed {seed}, request {number}: {request}"
        );
        outcomes[[Code::Ok, Code::ResourceExhausted]
            .iter()
            .position(|it| *it == found.code)
            .unwrap_or(2)] += 1;
        // Agones's count of each node's servers comes from its watch, which lags behind its answer.
        tokio::time::sleep(ms(if found.is_allocated() { 15 } else { 0 })).await;
    }
    eprintln!("allocated, no server, invalid: {outcomes:?}");
    assert!(outcomes.iter().all(|count| *count > 30), "{outcomes:?}");

    // Both leave events out after a burst of 25, but not the same ones, so only their kinds are
    // compared, and only on servers with fewer.
    let (expected, found) = (
        outcome(&theirs, &before[0]).await,
        outcome(&ours, &before[1]).await,
    );
    let events = theirs.list("events").await;
    for ((mut expected, mut found), server) in expected.into_iter().zip(found).zip(&before[0]) {
        let about = events
            .iter()
            .filter(|it| it["involvedObject"]["name"] == server["metadata"]["name"]);
        if about
            .map(|it| it["count"].as_u64().unwrap_or(1))
            .sum::<u64>()
            >= 25
        {
            (expected[4], found[4]) = Default::default();
        }
        assert_eq!(found, expected);
    }

    for body in ["", "{}"] {
        agent.call().raw(body).rest().await.assert_says(NO_SERVER);
    }
    let elsewhere = agent.call().field("namespace", theirs.name).rest().await;
    elsewhere
        .assert_status(403, Code::PermissionDenied)
        .assert_says("--namespaces");
}
