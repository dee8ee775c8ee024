//! A client's `operations`.

use super::*;

const FILE: &str = "clients.yaml";

fn clients(operations: &str) -> String {
    format!(
        "clients:
  - {{name: on-call, match: {{commonName: on-call}}, operations: {operations}}}
  - {{name: rest, match: {{}}}}"
    )
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_may_do_only_its_operations_and_an_edit_acts_at_once() {
    let eu = with_agent("eu", 20);
    let setup = Gateway::with(&[eu.policy()]).file(FILE, clients("[]"));
    let gateway = start(setup.flag("--clients-file=clients.yaml")).await;
    let on_call = gateway.call().identity(&PKI.callers.issue("on-call", &[]));
    let cases = [
        ("[]", vec![]),
        ("[List, find]", vec!["find", "list"]),
        ("[allocate]", vec!["allocate", "join"]),
        ("[release]", vec!["release"]),
    ];
    for (loads, (operations, expected)) in (1..).zip(cases) {
        write(gateway.path(FILE), clients(operations));
        let labels = "kind=clients,result=ok";
        (gateway.wait_for_metric("allocgate_reloads_total", labels, loads.into())).await;
        for via in Via::BOTH {
            let handle = handle_of(&gateway.call().grpc().await);
            let replies = [
                ("allocate", on_call.clone().via(via).await),
                ("find", find(on_call.clone(), &handle, via).await),
                (
                    "join",
                    on_call.clone().header(HANDLE, &handle).via(via).await,
                ),
                ("list", list_matches(on_call.clone(), "").await),
                ("release", release(on_call.clone(), &handle, via).await),
            ];
            for (operation, reply) in replies {
                match expected.contains(&operation) {
                    true => assert!(
                        reply.code == Code::Ok || matches!(reply.http, Some(200 | 202)),
                        "{operation}: {reply:?}"
                    ),
                    false => {
                        (reply.assert_status(403, Code::PermissionDenied))
                            .assert_says("operations");
                    }
                }
            }
        }
    }
}

#[tokio::test]
async fn a_slip_in_the_operations_is_an_error_and_grants_nothing() {
    for (operations, cause) in [("[look]", "not one of"), ("", "has no value")] {
        let setup = Gateway::with(&[]).file(FILE, clients(operations));
        let ended = finish(setup.flag("--clients-file=clients.yaml").command()).await;
        assert!(
            ended.code == Some(1) && ended.stderr.contains(cause),
            "{ended:?}"
        );
    }
}
