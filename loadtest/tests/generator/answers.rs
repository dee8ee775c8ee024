//! What is sent, and how answers are checked and counted.

use serde_json::{Value, json};

use crate::support::{
    Answer, CALL_LABEL, PROTOCOLS, Scripted, call_id, field, framed, label, server_in,
};

#[tokio::test]
async fn every_kind_of_wrong_answer_is_caught() {
    for protocol in PROTOCOLS {
        let server = Scripted::start(protocol, |call, id| {
            let own = (CALL_LABEL, id.to_owned());
            let stamp = ("allocgate.dev/attempt", "abc".to_owned());
            let server = |name, address, labels| Answer::Server {
                name,
                address,
                cluster: "eu",
                labels,
            };
            match call {
                0 => server("", "192.0.2.1", vec![own]),
                1 => server("gs-1", "", vec![own]),
                2 => server("gs-1", "192.0.2.1", vec![]),
                3 => server("gs-1", "192.0.2.1", vec![own, stamp]),
                4 => server_in("eu", "00000000-000000000000"),
                5 => Answer::Garbage,
                6 => server("", "", vec![]),
                _ => server_in("eu", id),
            }
        })
        .await;
        let run = server.run("--calls 8").await;
        let expected = json!({
            "no server name": 1,
            "no address": 1,
            "the request's label is missing": 1,
            "the attempt label was left in": 1,
            "another call's server": 1,
            "not an AllocationResponse": 1,
        });
        assert_eq!(run.result["wrong_answers"], expected, "{protocol}");
        let statuses = json!({"OK": 1, "WrongAnswer": 6, "EmptyAnswer": 1});
        assert_eq!(run.result["by_status"], statuses, "{protocol}");
        assert_eq!(run.result["by_cluster"], json!({"eu": 1}), "{protocol}");
        assert_eq!(run.code, Some(1));
    }
}

#[tokio::test]
async fn calls_are_counted_by_status_and_by_cluster() {
    for protocol in PROTOCOLS {
        let server = Scripted::start(protocol, |call, id| match call % 10 {
            0..4 => server_in("eu", id),
            4..6 => server_in("us", id),
            6..8 => Answer::Status { grpc: 8, http: 429 },
            8 => Answer::Status {
                grpc: 14,
                http: 503,
            },
            _ => Answer::Status {
                grpc: 422,
                http: 422,
            },
        })
        .await;
        let result = server.run("--calls 50").await.result;
        let statuses = json!({"OK": 30, "ResourceExhausted": 10, "Unavailable": 5, "Code 422": 5});
        assert_eq!(result["by_status"], statuses, "{protocol}");
        assert_eq!(result["by_cluster"], json!({"eu": 20, "us": 10}));
        assert_eq!([&result["allocated"], &result["failed"]], [30, 20]);
        assert_eq!(result["first_messages"]["Unavailable"], "no luck");
    }
}

#[tokio::test]
async fn flags_shape_the_request() {
    let flags = "--calls 1 --namespace games --selector mode=duel --policy-selector cloud=metal \
                 -H allocgate-regions:eu --idempotency-keys --timeout 1m30s";
    for protocol in PROTOCOLS {
        let server = Scripted::start(protocol, |_, id| server_in("eu", id)).await;
        assert_eq!(server.run(flags).await.code, Some(0));
        let (head, body) = server.requests.lock().unwrap().remove(0);
        let id = call_id(&body);
        assert_eq!(head.headers["allocgate-regions"], "eu");
        assert_eq!(head.headers["idempotency-key"], id);
        assert_eq!(head.headers["grpc-timeout"], "90000m");
        if protocol == "grpc" {
            let enabled = vec![0x08, 1];
            let message = [
                field(1, b"games"),
                field(2, &[enabled, field(2, &label("cloud", "metal"))].concat()),
                field(7, &label(CALL_LABEL, &id)),
                field(8, &label("mode", "duel")),
            ];
            assert_eq!(head.uri.path(), "/allocation.AllocationService/Allocate");
            assert_eq!(body, framed(&message.concat()));
        } else {
            let expected = json!({
                "namespace": "games",
                "multiClusterSetting": {
                    "enabled": true,
                    "policySelector": {"matchLabels": {"cloud": "metal"}},
                },
                "metadata": {"labels": {CALL_LABEL: id}},
                "gameServerSelectors": [{"matchLabels": {"mode": "duel"}}],
            });
            assert_eq!(head.uri.path(), "/gameserverallocation");
            assert_eq!(serde_json::from_slice::<Value>(&body).unwrap(), expected);
        }
    }
}
