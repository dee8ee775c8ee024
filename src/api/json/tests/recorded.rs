//! What the real allocator did with the same input.

use prost::Message;
use serde_json::Value;

use crate::{
    json::{read_request_as_agones, write_response},
    pb::{AllocationRequest, allocation_request::SchedulingStrategy},
};

fn cases(lines: &str) -> Vec<Value> {
    let cases: Vec<_> = lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(!cases.is_empty());
    cases
}

fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(hex.as_str().unwrap()).unwrap()
}

/// What a cluster acts on, once defaults and deprecated twins are resolved.
fn meaning(mut request: AllocationRequest) -> AllocationRequest {
    if request.game_server_selectors.is_empty() {
        request.game_server_selectors = request.preferred_game_server_selectors;
        let required = request.required_game_server_selector.unwrap_or_default();
        request.game_server_selectors.push(required);
    }
    AllocationRequest {
        game_server_selectors: request.game_server_selectors,
        scheduling: SchedulingStrategy::try_from(request.scheduling)
            .unwrap_or_default()
            .into(),
        metadata: Some(request.metadata.or(request.meta_patch).unwrap_or_default()),
        priorities: request.priorities,
        counters: request.counters,
        lists: request.lists,
        ..Default::default()
    }
}

#[test]
fn requests_mean_what_the_real_allocator_forwarded() {
    for case in cases(include_str!("../../fixtures/rest-requests.jsonl")) {
        let (name, body) = (&case["name"], case["body"].as_str().unwrap());
        if case["status"] == 400 {
            assert!(read_request_as_agones(body.as_bytes()).is_err(), "{name}");
            continue;
        }
        let ours = read_request_as_agones(body.as_bytes()).unwrap().message;
        let ours = AllocationRequest::decode(ours.as_slice()).unwrap();
        assert_eq!(ours.namespace, "default", "{name}");
        assert!(
            ours.multi_cluster_setting.as_ref().unwrap().enabled,
            "{name}"
        );
        let theirs = AllocationRequest::decode(bytes(&case["forwarded_hex"]).as_slice()).unwrap();
        assert_eq!(meaning(ours), meaning(theirs), "{name}");
    }
}

#[test]
fn answers_are_what_the_real_allocator_wrote() {
    for case in cases(include_str!("../../fixtures/rest-responses.jsonl")) {
        let mut message = bytes(&case["upstream_hex"]);
        message.extend_from_slice(b"\x32\x08ENDPOINT");
        let ours: Value = serde_json::from_slice(&write_response(&message).unwrap()).unwrap();
        assert_eq!(ours, case["json"], "{}", case["name"]);
    }
}
