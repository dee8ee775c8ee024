//! Attempts that carry all the parts of a call.

use allocgate_api::{MATCH_LABEL, parts, pb};
use prost::Message;

use super::*;

#[needs(curl)]
#[tokio::test]
async fn one_attempt_seats_a_player_and_only_a_new_match_has_a_handle() {
    let eu = with_agent("eu", 2);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    let mut replies = Vec::new();
    for player in ["ana", "bo", "cy", "di", "ed"] {
        replies.push(seat(&gateway, player).grpc().await);
    }
    let seen = (replies.iter()).map(|it| (it.code, it.attempts(), it.header(HANDLE).is_some()));
    assert_eq!(
        Vec::from_iter(seen),
        [
            (Code::Ok, 1, true),
            (Code::Ok, 1, false),
            (Code::Ok, 1, true),
            (Code::Ok, 1, false),
            (Code::ResourceExhausted, 1, false)
        ]
    );
    let found = find(gateway.call(), &handle_of(&replies[0]), Via::Tonic).await;
    assert_eq!(found.server(), replies[1].server());
}

#[needs(curl)]
#[tokio::test]
async fn a_lost_answer_is_found_whichever_part_was_served() {
    let eu = with_agent("eu", 3);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    for (player, has_handle) in [("ana", true), ("bo", false)] {
        eu.fail_next(1, Fault::Lose(Loss::Reset));
        let reply = seat(&gateway, player).grpc().await;
        assert_eq!(reply.server(), eu.allocated()[0].name);
        assert_eq!(reply.header(HANDLE).is_some(), has_handle);
    }
    assert_eq!(rooms(&eu), [2]);
}

#[needs(curl)]
#[tokio::test]
async fn a_retry_books_no_second_room_however_many_calls_came_between() {
    let eu = with_agent("eu", 2);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    // The same player needs no further seat, so every call lands on one server.
    let call = seat(&gateway, "ana");
    let server = call.clone().grpc().await.server().to_owned();
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    let keyed = call.clone().header(KEY, "once");
    assert!(!keyed.clone().grpc().await.is_allocated());
    for _ in 0..40 {
        assert_eq!(call.clone().grpc().await.server(), server);
    }
    eu.heal();
    assert_eq!(keyed.grpc().await.server(), server);
    assert_eq!(rooms(&eu), [42]);
}

#[needs(curl)]
#[tokio::test]
async fn of_the_servers_that_nobody_got_only_a_new_match_is_labelled() {
    let eu = with_agent("eu", 3);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    let running = seat(&gateway, "ana").grpc().await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    for player in ["bo", "cy"] {
        eu.fail_next(1, Fault::Lose(Loss::Unavailable));
        assert!(!seat(&gateway, player).grpc().await.is_allocated());
    }
    assert_eq!(rooms(&eu).iter().sum::<i64>(), 3);
    eu.heal();
    for result in ["result=orphaned", "result=exempt"] {
        let series = "allocgate_unknown_outcomes_total";
        gateway.wait_for_metric(series, result, 1.0).await;
    }
    for server in eu.allocated() {
        assert_eq!(server.is_orphaned(), server.name != running.server());
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_cannot_add_a_part_of_its_own() {
    let eu = with_agent("eu", 1);
    let gateway = start(Gateway::with(&[eu.policy()])).await;
    let frame = |request: Value| {
        let request = allocgate_api::json::read_request(request.to_string().as_bytes());
        let request = pb::AllocationRequest::decode(&*request.unwrap().message).unwrap();
        [vec![0; 5], request.encode_to_vec()].concat().into()
    };
    let hopeless = json!({
        "namespace": "default",
        "multiClusterSetting": {"enabled": true},
        "gameServerSelectors": [{"matchLabels": {"no": "such"}}],
    });
    let forged = json!({"namespace": "default", "metadata": {"labels": {MATCH_LABEL: "mine"}}});
    let both = parts::join([frame(hopeless), frame(forged)]).slice(5..);
    gateway.call().raw(both).grpc().await.assert_says(NO_SERVER);
    assert!(eu.allocated().is_empty());
}
