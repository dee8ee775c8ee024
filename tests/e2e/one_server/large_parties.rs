//! Agones cuts a party that is too large for a Ready server, and still allocates that server.

use super::*;

#[needs(curl)]
#[tokio::test]
async fn a_party_that_was_cut_gets_409_and_its_server_is_labelled() {
    let eu = Cluster::start_with("eu", 0, |settings| {
        let fleet = Fleet::new("eu", 12).list("players", 2);
        settings.fleets = vec![fleet.counter("seats", 0, 2)];
    });
    let gateway = Gateway::start(&[eu.policy()]).await;
    let adding = |list: &str, players: &[&str]| {
        (gateway.call()).field("lists", json!({list: {"addValues": players}}))
    };
    let seating = |amount: u32| {
        let action = json!({"action": "Increment", "amount": amount});
        gateway.call().field("counters", json!({"seats": action}))
    };
    for via in Via::BOTH {
        let too_large = [
            (adding("players", &["ana", "bo", "cy"]), r#"list "players""#),
            (seating(3), r#"counter "seats""#),
        ];
        for (call, what) in too_large {
            for call in [call.clone(), call.header(KEY, "match")] {
                let reply = call.via(via).await;
                (reply.assert_status(409, Code::FailedPrecondition)).assert_says(what);
            }
        }
    }
    wait_for_orphans(&eu, 8).await;

    let served = [
        // The refusals have left the key free.
        adding("players", &["ana", "bo"]).header(KEY, "match"),
        seating(2),
        adding("absent", &["ana", "bo", "cy"]),
        adding("absent", &["ana", "bo", "cy"]).header(KEY, "other"),
    ];
    for call in served {
        call.grpc().await.server();
    }
    stop(&gateway).await;
    assert_eq!((eu.allocated().len(), orphans(&eu).len()), (12, 8));
}
