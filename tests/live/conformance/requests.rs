//! Allocation requests, one after another, so that each sees what the earlier ones did.

use std::{collections::BTreeSet, env};

use super::{generated::Generator, *};
use crate::programs::read;

const GENERATED_REQUESTS: usize = 600;

/// Fleets of one server each, whose names therefore sort alike in both clusters.
fn numbered(prefix: &str, count: usize, spec: Value, labels: Value) -> Vec<Value> {
    let numbered = |number| {
        let mut fleet = fleet(&format!("{prefix}-{number:02}"), 1, spec.clone());
        fleet["spec"]["template"]["metadata"] = json!({"labels": labels});
        fleet
    };
    (0..count).map(numbered).collect()
}

#[needs(agones)]
#[tokio::test]
async fn recorded_requests_get_the_same_answers() {
    let spec = json!({
        "counters": {"rooms": {"count": 1, "capacity": 200}},
        "lists": {"players": {"values": ["p1"], "capacity": 4}},
    });
    let mut fleets = numbered("recorded", 20, spec.clone(), json!({"a": "b"}));
    fleets.push(fleet("arena", 1, spec));
    let twins = Twins::start("default", fleets).await;

    // First, while every server is Ready: Agones does not read a missing namespace as the default.
    for body in ["", "{}", r#"{"namespace": "other"}"#] {
        let reply = twins.send(Via::CurlHttp2, |call| call.raw(body)).await;
        reply.unwrap().assert_says(NO_SERVER);
    }
    let mut allocated = 0;
    for line in read("tests/fixtures/rest-requests.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        // The gateway forwards every request with multi-cluster allocation off. `Distributed`
        // takes a server at random, so it is given a fleet to choose from.
        let body = (case["body"].as_str().unwrap())
            .replace(r#""enabled":true"#, r#""enabled":false"#)
            .replace(r#""enabled": true"#, r#""enabled": false"#)
            .replace(
                r#"},"scheduling":"Distributed"}"#,
                r#"},"scheduling":"Distributed","gameServerSelectors":[{"matchLabels":{"agones.dev/fleet":"recorded-19"}}]}"#,
            );
        let reply = twins
            .send(Via::CurlHttp1, |call| call.raw(body.clone()))
            .await;
        let reply = reply.unwrap_or_else(|difference| panic!("{}\n{difference}", case["name"]));
        assert_eq!(reply.http == Some(400), case["status"] == 400, "{case}");
        allocated += usize::from(reply.is_allocated());
    }
    assert!(allocated >= 15, "{allocated}");
    // Agones answers these without reading the body. Over HTTP/2 that can reset the stream, and
    // curl then reports the reset.
    for (path, method) in [("/gameserverallocation", "PUT"), ("/other", "POST")] {
        let request = |call: Call| call.path(path).arguments(&["-X", method]);
        twins.send(Via::CurlHttp1, request).await.unwrap();
    }
}

#[needs(agones)]
#[tokio::test]
async fn generated_requests_get_the_same_answers() {
    let seed = env::var("CONFORMANCE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut generator = Generator::new(seed);
    let fleets = (0..24).map(|number| generator.fleet(&format!("fleet-{number:02}")));
    let twins = Twins::start("generated", fleets.collect()).await;
    let mut outcomes = [0; 3];
    for number in 0..GENERATED_REQUESTS {
        let mut request = generator.request();
        request["namespace"] = twins.real.name.into();
        // Only REST shows the status 422, which tonic reads as Unknown.
        let via = Via::BOTH[number % 2];
        let reply = twins.send(via, |call| call.json(request.clone())).await;
        let reply = reply.unwrap_or_else(|difference| {
            panic!("seed {seed}, request {number}: {request}\n{difference}")
        });
        outcomes[match reply.code {
            Code::Ok => 0,
            Code::ResourceExhausted => 1,
            _ => 2,
        }] += 1;
    }
    eprintln!("allocated, no server, invalid: {outcomes:?}");
    assert!(outcomes.iter().all(|count| *count > 30), "{outcomes:?}");
    twins.until_fleets_agree().await;
}

#[needs(agones)]
#[tokio::test]
async fn distributed_takes_any_match_and_every_hit_is_a_new_allocation() {
    let twins = Twins::start("distributed", vec![fleet("arena", 3, json!({}))]).await;
    for _ in 0..3 {
        twins.send(Via::Tonic, |call| call).await.unwrap().server();
    }
    let request = json!({
        "namespace": twins.real.name,
        "scheduling": "Distributed",
        "gameServerSelectors": [{"gameServerState": "ALLOCATED"}],
    });
    for call in [twins.real.call(), twins.simulated.call()] {
        let (mut servers, mut times) = (BTreeSet::new(), Vec::new());
        for _ in 0..60 {
            let reply = call.clone().json(request.clone()).grpc().await;
            servers.insert(reply.server().to_owned());
            let time = &reply.json["metadata"]["annotations"]["agones.dev/last-allocated"];
            times.push(time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
        }
        assert_eq!(servers.len(), 3);
        assert!(times.is_sorted_by(|earlier, later| earlier < later));
    }
}
