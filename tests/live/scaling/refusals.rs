//! What Agones's autoscaler controller makes of the scaling port's refusals.

use super::*;

/// Every token in these tests contains it.
const SECRET: &str = "s3cret";

fn with_fallback(url: &str, buffer: u32) -> Value {
    let mut first = webhook(url);
    first["id"] = "allocgate".into();
    let buffer = json!({"bufferSize": buffer, "maxReplicas": 9});
    json!({"type": "Chain", "chain": [first, {"id": "fallback", "type": "Buffer", "buffer": buffer}]})
}

async fn until_event(cluster: &LiveCluster, autoscaler: &str, text: &str) {
    eventually(&format!("{text:?} about {autoscaler}"), async || {
        tokio::time::sleep(ms(200)).await;
        let events = cluster.events(autoscaler).await;
        events.iter().any(|event| event.contains(text))
    })
    .await;
}

async fn assert_no_token_is_shown(cluster: &LiveCluster, gateway: &Gateway) {
    let events = cluster.list("events").await;
    let events = Vec::from_iter(events.iter().map(Value::to_string));
    let mut statuses = cluster.list("fleetautoscalers").await;
    let statuses = Vec::from_iter(statuses.iter_mut().map(|each| each["status"].to_string()));
    // At the debug level, Agones attaches the whole FleetAutoscaler to some lines, whatever the
    // webhook answers. Only their messages and errors are the gateway's doing.
    let mut logged = cluster.agones.controller.logged(cluster.name);
    for line in logged.iter_mut().filter(|line| line["severity"] == "debug") {
        line["fas"].take();
    }
    let logged = Vec::from_iter(logged.iter().map(Value::to_string));
    assert!(logged.iter().any(|line| line.contains("error calculating")));
    for text in [events, statuses, logged, vec![gateway.logs()]].concat() {
        assert!(!text.contains(SECRET), "{text:.2000}");
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_refused_review_fails_and_the_token_stays_out_of_events_and_logs() {
    let eu = LiveCluster::start("refusals").await;
    let elsewhere = LiveCluster::start("refusals-elsewhere").await;
    let setup = Gateway::with(&[eu.scaled_policy()]).flag("--scaling-port=0");
    // Otherwise the callers' port would end a review at the handshake.
    let gateway = setup.flag("--disable-mtls").start().await;
    let [scaling, callers] = [gateway.scaling, gateway.http].map(|it| it.unwrap().to_string());
    let url = |query: &str| eu.scaling_url(&gateway, query);
    let good = url("max=9&min=2");
    let cases = [
        (&eu, "query", url("max=9&bufer=1"), 400),
        (&eu, "token", good.replace("-of-", "-for-"), 401),
        (&elsewhere, "namespace", good.clone(), 403),
        (&eu, "path", good.replace("autoscale", "scale"), 404),
        (&eu, "port", good.replace(&scaling, &callers), 421),
        (&eu, "head", url(&"x".repeat(20_000)), 431),
    ];
    for (cluster, name, url, status) in cases {
        // A bare Webhook reports its failure as an event. A Chain goes on to its next entry.
        let chained = format!("{name}-chained");
        for (fleet_name, policy) in [(name, webhook(&url)), (&chained, with_fallback(&url, 1))] {
            cluster.create(fleet(fleet_name, 0, json!({}))).await;
            cluster.create(autoscaler(fleet_name, policy)).await;
        }
        until_event(cluster, name, "Error calculating desired fleet size").await;
        until_sized(cluster, &chained, 1).await;
        assert_no_token_is_shown(cluster, &gateway).await;
        until_event(cluster, name, "invalid character 'r'").await;
        until_sized(cluster, name, 0).await;
        let line = gateway.wait_for_log(&format!(r#""status":{status}"#)).await;
        assert_eq!(line["message"], "review refused");
        for name in [name, &chained] {
            cluster.delete("fleetautoscalers", name).await;
        }
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_chain_follows_the_gateway_and_falls_back_in_silence_when_it_is_gone() {
    let eu = LiveCluster::start("fallback").await;
    let gateway = scaling_gateway(&eu).await;
    let url = eu.scaling_url(&gateway, "max=2&min=2");
    for (name, policy) in [("bare", webhook(&url)), ("chained", with_fallback(&url, 3))] {
        eu.create(fleet(name, 0, json!({}))).await;
        eu.create(autoscaler(name, policy)).await;
        until_sized(&eu, name, 2).await;
    }

    // An overloaded gateway looks like this one: the connection opens, and nothing comes back.
    gateway.signal("STOP");
    until_event(&eu, "bare", "Client.Timeout").await;
    until_sized(&eu, "chained", 3).await;
    gateway.signal("CONT");
    until_sized(&eu, "chained", 2).await;

    gateway.signal("TERM");
    gateway.exited().await;
    until_event(&eu, "bare", "connection refused").await;
    until_sized(&eu, "chained", 3).await;
    until_sized(&eu, "bare", 2).await;
    assert_no_token_is_shown(&eu, &gateway).await;
}
