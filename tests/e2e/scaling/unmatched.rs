//! Calls whose selectors no reporting fleet meets.

use super::*;

const UNMATCHED: &str = "allocgate_scaling_unmatched_calls_total";
const WARNING: &str = "no fleet meets these calls' selectors";

async fn until_unmatched(gateway: &Gateway, expected: Value) {
    eventually(&format!("{expected} unmatched"), async || {
        capacity(gateway).await["unmatched"] == expected
    })
    .await;
}

#[needs(curl)]
#[tokio::test]
async fn a_missing_label_is_reported_with_its_cure_which_then_works() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    replicas(review(&gateway, "eu", ROOMY)).await;
    assert_eq!(gateway.metric(UNMATCHED, "").await, 0.0);
    let _calls = wait(selecting(&gateway, json!({"mode": "duel"})), 3);
    let entry = json!({"selectors": ["mode=duel"], "clusters": ["eu"], "calls": 3, "waiting": 3});
    until_unmatched(&gateway, json!([entry])).await;
    assert_eq!(gateway.metric(UNMATCHED, "").await, 3.0);
    assert_eq!(replicas(review(&gateway, "eu", ROOMY)).await, 0);
    let line = gateway.wait_for_log(WARNING).await;
    assert_eq!([&line["selectors"], &line["clusters"]], ["mode=duel", "eu"]);
    let advice = line["advice"].as_str().unwrap();
    assert!(
        advice.starts_with("add mode:duel to `labels=` "),
        "{advice}"
    );

    let cured = review(&gateway, "eu", "max=99&labels=mode:duel");
    assert_within(replicas(cured).await, 3..=6);
    assert_eq!(capacity(&gateway).await["unmatched"], json!([]));
    assert_eq!(gateway.metric(UNMATCHED, "").await, 3.0);
}

#[needs(curl)]
#[tokio::test]
async fn a_fleets_own_labels_count_unless_the_url_says_otherwise() {
    let eu = Cluster::start("eu", 0);
    let gateway = start(&[scaled(&eu)]).await;
    let size = async |fleet: &str, query: &str, mode: &str| {
        let mut body = review_of(fleet, 0, 0);
        body["request"]["labels"] = json!({"mode": mode});
        replicas(review(&gateway, "eu", query).json(body)).await
    };
    let sizes = async || {
        [
            size("duel", ROOMY, "duel").await,
            size("overruled", "max=99&labels=mode:race", "duel").await,
            size("race", ROOMY, "race").await,
        ]
    };
    assert_eq!(sizes().await, [0, 0, 0]);
    let _calls = wait(selecting(&gateway, json!({"mode": "duel"})), 4);
    until_waiting(&gateway, &[4, 0, 0]).await;
    let [duel, others @ ..] = sizes().await;
    assert_within(duel, 4..=8);
    assert_eq!(others, [0, 0]);
    assert_eq!(gateway.metric(UNMATCHED, "").await, 0.0);
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_sees_only_the_unmatched_calls_of_its_own_namespaces() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 0));
    let clients = "clients: [{name: a, match: {commonName: matchmaker}, namespaces: [NAMESPACES]}]";
    let policies = [scaled(&eu).namespace("prod"), scaled(&us)];
    let gateway = Gateway::with(&policies)
        .file(
            "clients.yaml",
            clients.replace("NAMESPACES", "prod, default"),
        )
        .flag("--clients-file=clients.yaml");
    let gateway = gateway.flag(SCALING_PORT).start().await;
    for namespace in ["prod", "default"] {
        let call = selecting(&gateway, json!({"of": namespace})).field("namespace", namespace);
        call.grpc().await.assert_says(NO_SERVER);
    }
    let seen = async || capacity_for_caller(&gateway).rest().await.json["unmatched"].take();
    assert_eq!(seen().await.as_array().unwrap().len(), 2);

    write(
        gateway.path("clients.yaml"),
        clients.replace("NAMESPACES", "prod"),
    );
    let own = json!([{"selectors": ["of=prod"], "clusters": ["eu"], "calls": 1, "waiting": 0}]);
    eventually("only the caller's own entry", async || seen().await == own).await;
    assert_eq!(
        capacity(&gateway).await["unmatched"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[tokio::test]
async fn a_selectors_text_stays_text() {
    // A cluster that is up would refuse this selector, and the call would not count.
    let down = ReservedPort::default();
    let policy = Policy::new("eu", &[&down.address.to_string()]);
    let gateway = start(&[with_token(policy, "eu")]).await;
    let text = "\"}\n<b>\u{1b}[31m";
    let reply = selecting(&gateway, json!({"mode": text})).grpc().await;
    assert!(!reply.is_allocated());
    let shown = format!("mode={text}");
    let entry = json!({"selectors": [shown], "clusters": ["eu"], "calls": 1, "waiting": 0});
    until_unmatched(&gateway, json!([entry])).await;
    assert_eq!(gateway.wait_for_log(WARNING).await["selectors"], shown);
    assert!(!gateway.logs().contains('\u{1b}'));
}
