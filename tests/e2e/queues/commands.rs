//! `check` and `explain`.

use super::*;

async fn run(setup: &GatewayBuilder, arguments: &[&str]) -> Finished {
    let mut command = allocgate(arguments);
    command
        .arg("--queues-file=queues.yaml")
        .current_dir(setup.path(""));
    finish(command).await
}

#[tokio::test]
async fn check_names_a_mistake_and_a_client_that_does_not_exist() {
    let setup = with_queues(&[], weights(1, 1, "match: {client: loby},"));
    let setup = setup.file("clients.yaml", "clients: [{name: lobby, match: {}}]");
    let ended = run(&setup, &["check", "--clients-file=clients.yaml"]).await;
    assert!(
        ended.code == Some(0) && ended.stdout.contains("ok      queues: 1 queue"),
        "{ended:?}"
    );
    assert!(
        ended.stderr.contains("\"loby\" is not in the clients file"),
        "{ended:?}"
    );

    let ended = run(&setup.file(FILE, weights(1, 1, "mach: {},")), &["check"]).await;
    assert_eq!(ended.code, Some(1));
    assert!(
        ended
            .stderr
            .contains("queues.yaml:2: queues[0].mach: unknown key; did you mean match?")
    );
}

#[tokio::test]
async fn check_warns_of_a_region_that_no_policy_has() {
    for (region, warns) in [("europe", true), ("EU", false)] {
        let file = weights(1, 1, &format!("headers: {{allocgate-regions: {region}}},"));
        let setup = with_queues(&[Policy::new("eu", &["127.0.0.1:1"])], file);
        let ended = run(&setup, &["check", "--policy-dir=policies"]).await;
        assert_eq!(
            (ended.code, ended.stderr.contains("their regions are: eu")),
            (Some(0), warns)
        );
    }
}

#[tokio::test]
async fn explain_shows_the_queue_and_routes_by_its_headers() {
    let policies = ["eu", "us"].map(|name| Policy::new(name, &["127.0.0.1:1"]));
    let more = "match: {client: lobby, selects: {game: arena}}, headers: {allocgate-wait: 9s, allocgate-regions: {header: region}, idempotency-key: {label: id}},";
    let setup = with_queues(&policies, weights(95, 5, more));
    let call = [
        "explain",
        "--client=lobby",
        "--selects=game=arena",
        "-H",
        "region: us",
        "--metadata=id=7",
    ];
    let text = run(&setup, &call).await.stdout;
    for part in [
        "Queue arena",
        "5.0%  agones.dev/fleet=v2",
        "adds idempotency-key: 7",
        "waits up to 9s",
    ] {
        assert!(text.contains(part), "{text}");
    }
    let ended = run(&setup, &[&call[..], &["--json", "--wait=1.5s"]].concat()).await;
    let json: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(
        json["queue"]["headers"],
        json!({"allocgate-regions": "us", "idempotency-key": "7"})
    );
    assert_eq!(
        (
            &json["tiers"][0]["clusters"][0]["cluster"],
            &json["waitSeconds"]
        ),
        (&json!("us"), &json!(1.5))
    );
    assert!(
        run(&setup, &call[..2])
            .await
            .stdout
            .contains("No queue matches")
    );
}
