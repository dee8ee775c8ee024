//! REST's JSON through the real binary with curl, against what the real allocator did.

use prost::Message;

use crate::support::*;

fn cases(lines: &str) -> Vec<Value> {
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(hex.as_str().unwrap()).unwrap()
}

/// What a cluster acts on, once defaults and deprecated twins are resolved.
fn meaning(mut request: pb::AllocationRequest) -> pb::AllocationRequest {
    if request.game_server_selectors.is_empty() {
        request.game_server_selectors = request.preferred_game_server_selectors.clone();
        request.game_server_selectors.push(
            request
                .required_game_server_selector
                .clone()
                .unwrap_or_default(),
        );
    }
    // The gateway sends selectors of the other state only if these find no server.
    let selectors = &mut request.game_server_selectors;
    let same_state = |a: &pb::GameServerSelector, b: &pb::GameServerSelector| {
        a.game_server_state == b.game_server_state
    };
    selectors.truncate(selectors.chunk_by(same_state).next().unwrap().len());
    for selector in selectors {
        (selector.match_expressions).retain(|expression| expression.key != ATTEMPT_LABEL);
    }
    let mut metadata = request
        .metadata
        .clone()
        .or(request.meta_patch.clone())
        .unwrap_or_default();
    for entries in [&mut metadata.labels, &mut metadata.annotations] {
        entries.retain(|key, _| !key.starts_with("allocgate.dev/"));
    }
    assert!(
        !request
            .multi_cluster_setting
            .as_ref()
            .is_some_and(|setting| setting.enabled)
    );
    pb::AllocationRequest {
        multi_cluster_setting: None,
        required_game_server_selector: None,
        preferred_game_server_selectors: Vec::new(),
        meta_patch: None,
        metadata: Some(metadata),
        scheduling: request.scheduling().into(),
        ..request
    }
}

#[needs(curl)]
#[tokio::test]
async fn recorded_requests_reach_the_cluster_with_the_same_meaning() {
    let eu = Cluster::start("eu", 0);
    let answer = pb::AllocationResponse {
        game_server_name: "gs-1".into(),
        ..Default::default()
    };
    eu.fail(Fault::Answer(answer.encode_to_vec().into()));
    let gateway = Gateway::start(&[eu.policy().connection("namespace", "games")]).await;
    let mut forwarded = 0;
    for case in cases(include_str!("../fixtures/rest-requests.jsonl")) {
        let (name, body) = (&case["name"], case["body"].as_str().unwrap().to_owned());
        let reply = gateway.call().raw(body).via(Via::CurlHttp1).await;
        assert_eq!(json!(reply.http), case["status"], "{name}: {reply:?}");
        if reply.http == Some(200) {
            let mut theirs =
                pb::AllocationRequest::decode(&*bytes(&case["forwarded_hex"])).unwrap();
            // Agones dropped this selector, and so asked for any server.
            if name == "snake_case name" {
                theirs.game_server_selectors = vec![pb::GameServerSelector {
                    match_labels: [("a".into(), "b".into())].into(),
                    ..Default::default()
                }];
            }
            assert_eq!(
                meaning(eu.received()[forwarded].request.clone()),
                meaning(theirs),
                "{name}"
            );
            forwarded += 1;
        } else {
            assert_eq!(reply.code, Code::InvalidArgument, "{name}");
        }
        assert_eq!(eu.received().len(), forwarded, "{name}");
    }
    assert_eq!(forwarded, 19);
}

#[needs(curl)]
#[tokio::test]
async fn recorded_answers_reach_the_caller_as_the_same_json() {
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    for mut case in cases(include_str!("../fixtures/rest-responses.jsonl")) {
        case["json"]["source"] = eu.endpoint().into();
        for client in [Via::CurlHttp1, Via::CurlHttp2] {
            eu.fail_next(1, Fault::Answer(bytes(&case["upstream_hex"]).into()));
            let reply = gateway.call().via(client).await;
            assert_eq!(reply.json, case["json"], "{}", case["name"]);
            assert_eq!(reply.header("content-type"), Some("application/json"));
        }
    }
    assert_eq!(eu.requests().len(), 8);
}

#[needs(curl)]
#[tokio::test]
async fn an_ignored_key_is_counted_each_time_and_logged_at_a_limited_rate() {
    const IGNORED: &str = "allocgate_ignored_json_keys_total";
    const CALLS: usize = 20;
    let eu = Cluster::start("eu", 30);
    let gateway = Gateway::start(&[eu.policy()]).await;
    assert!(gateway.call().rest().await.is_allocated());
    assert_eq!(gateway.metric(IGNORED, "").await, 0.0);

    let unknown = gateway
        .call()
        .field("matchmakerContext", json!({"token": "hunter2"}));
    let replies = futures_util::future::join_all((0..CALLS).map(|_| unknown.clone().rest())).await;
    assert!(replies.iter().all(Reply::is_allocated));
    assert_eq!(gateway.metric(IGNORED, "").await, CALLS as f64);
    gateway.signal("TERM");
    gateway.exited().await;
    assert!((1..CALLS).contains(&gateway.logged("matchmakerContext").len()));
    assert!(!gateway.logs().contains("hunter2"));
}

#[needs(curl)]
#[tokio::test]
async fn a_body_as_people_save_it_works_and_a_bad_one_is_named() {
    let eu = Cluster::start("eu", 5);
    let gateway = Gateway::start(&[eu.policy()]).await;
    for body in ["", "\u{feff}{\r\n\t\"namespace\": \"default\"\r\n}\r\n"] {
        assert!(
            gateway.call().raw(body).rest().await.is_allocated(),
            "{body:?}"
        );
    }
    for (body, message) in [
        (
            r#"{"metadata":{"annotations":{"pin":1234}}}"#.to_owned(),
            "metadata.annotations.* must be a string",
        ),
        (
            format!("{{\"x\":{}", "[".repeat(500_000)),
            "x nests deeper than 64 levels",
        ),
    ] {
        let reply = gateway.call().raw(body).rest().await;
        reply
            .assert_status(400, Code::InvalidArgument)
            .assert_says(message);
    }
    assert_eq!(eu.requests().len(), 2);
}

#[needs(curl)]
#[tokio::test]
async fn a_slip_in_a_key_gives_the_right_fleet_or_names_the_field() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let call = |outer: &str, inner: &str| {
        let body = json!({outer: [{inner: {"agones.dev/fleet": "hunter2"}}]});
        gateway.call().raw(body.to_string()).rest()
    };
    for (outer, inner) in [
        ("gameServerSelectors", "matchLabels"),
        ("game_server_selectors", "match_labels"),
        ("GameServerSelectors", "MatchLabels"),
        ("selectors", "match-labels"),
    ] {
        // No server is of that fleet, so any that is given is a wrong one.
        (call(outer, inner).await).assert_status(429, Code::ResourceExhausted);
        let sent = eu.received().pop().unwrap().request;
        let labels = &sent.game_server_selectors[0].match_labels;
        assert_eq!(labels["agones.dev/fleet"], "hunter2", "{outer} {inner}");
    }
    for (outer, inner, message) in [
        (
            "gameServerSelector",
            "matchLabels",
            "gameServerSelector is not a field; did you mean gameServerSelectors?",
        ),
        (
            "gameServerSelectors",
            "matchLabel",
            "gameServerSelectors[0].matchLabel is not a field; did you mean matchLabels?",
        ),
    ] {
        let reply = call(outer, inner).await;
        reply.assert_status(400, Code::InvalidArgument);
        assert_eq!(reply.json["message"], message);
    }
    assert!(eu.allocated().is_empty());
}
