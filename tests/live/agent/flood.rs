//! How soon a waiting call is served while 1,500 others wait for selectors that match nothing.
//! docs/performance.md has the method and the figures.

use std::time::Instant;

use tokio::time::sleep;

use super::{
    benchmark::{add_servers, median},
    *,
};

const FLOOD: usize = 1500;
/// The calls that get a server, of each of two kinds.
const SERVED: usize = 8;

/// The one label that a call selects by.
type Label = (&'static str, String);

fn a_name() -> String {
    String::from_iter((0..fastrand::u8(5..12)).map(|_| fastrand::lowercase()))
}

fn a_mode() -> Label {
    ("mode", a_name())
}

/// This flood uses the ordinary calls' label.
fn an_id() -> Label {
    ("mode", fastrand::u32(..).to_string())
}

/// This flood's values look like those of the ordinary calls.
fn an_owner() -> Label {
    ("owner", a_name())
}

/// Three floods at once.
fn a_mix() -> Label {
    match fastrand::u8(..3) {
        0 => an_id(),
        1 => an_owner(),
        _ => ("mode", format!("party-{}", a_name())),
    }
}

fn waiting_for(call: &Call, (key, value): &Label) -> Call {
    let selectors = json!([{"matchLabels": {*key: value}}]);
    let call = call.clone().field("gameServerSelectors", selectors);
    call.header("allocgate-wait", "2m")
        .hang_up_after(ms(120_000))
}

/// The median seconds of calls that do not wait, sent over five seconds. They find no server, which
/// takes an allocator as long as to choose one.
async fn time_without_waiting(call: &Call) -> f64 {
    let selectors = json!([{"matchLabels": {"wanted": "nothing"}}]);
    let time = async |_| {
        sleep(ms(fastrand::u64(..5000))).await;
        let (call, began) = (call.clone(), Instant::now());
        let reply = call
            .field("gameServerSelectors", selectors.clone())
            .grpc()
            .await;
        reply.assert_says(NO_SERVER);
        began.elapsed().as_secs_f64()
    };
    median(join_all((0..50).map(time)).await)
}

async fn flood(cluster: &LiveCluster, gateway: &Gateway, label: fn() -> Label) -> String {
    let (call, servers) = (gateway.call(), cluster.servers("Ready").await);
    let calm = time_without_waiting(&call).await;
    let mut labels = Vec::from_iter((0..FLOOD).map(|_| label()));
    // Both kinds arrive in the middle of the flood, and neither has been served before.
    let alike = labels[FLOOD / 2..][..SERVED].to_vec();
    let ordinary = Vec::from_iter((0..SERVED).map(|_| a_mode()));
    labels.splice(FLOOD / 2..FLOOD / 2, ordinary.clone());
    let mut calls = std::collections::HashMap::new();
    for label in labels {
        let reply = waiting_for(&call, &label).grpc();
        let answered = tokio::spawn(async move { (reply.await, Instant::now()) });
        calls.insert(label, answered);
        sleep(ms(1)).await;
    }
    sleep(ms(5000)).await;
    let polls = async || gateway.metric("allocgate_attempts_total", "").await;
    let before = polls().await;
    sleep(ms(5000)).await;
    let rate = (polls().await - before) / 5.0;
    let flooded = time_without_waiting(&call).await;

    let mut labelled = Vec::new();
    for (label @ (key, value), server) in alike.iter().chain(&ordinary).zip(&servers) {
        let patch = json!({"metadata": {"labels": {*key: value}}});
        cluster.patch("gameservers", name_of(server), patch).await;
        labelled.push((calls.remove(label).unwrap(), Instant::now()));
        sleep(ms(450)).await;
    }
    let mut longest = [0.0_f64; 2];
    for (number, (answered, labelled_at)) in labelled.into_iter().enumerate() {
        let (reply, answered_at) = answered.await.unwrap();
        assert_eq!(reply.server(), name_of(&servers[number]));
        let kind = &mut longest[number / SERVED];
        *kind = kind.max((answered_at - labelled_at).as_secs_f64());
    }
    calls.values().for_each(|call| call.abort());
    let [alike, ordinary] = longest;
    format!(
        "{rate:.0} polls a second; from a label to its call's answer, at most {alike:.1} s for the \
         flood's own calls and {ordinary:.1} s for ordinary ones; a call that does not wait takes \
         {flooded:.3} s, and {calm:.3} s without the flood"
    )
}

/// In seconds. No gateway can ask about all the selectors sooner than this.
async fn time_to_answer_each_once(cluster: &LiveCluster) -> f64 {
    let (call, began) = (cluster.call(), Instant::now());
    for reply in join_all((0..FLOOD).map(|_| waiting_for(&call, &an_id()).grpc())).await {
        reply.assert_says(NO_SERVER);
    }
    began.elapsed().as_secs_f64()
}

#[needs(agones)]
#[tokio::test]
#[ignore = "a measurement"]
async fn waiting_calls_in_a_flood() {
    for (name, servers) in [
        ("flood-100", 100),
        ("flood-3000", 3000),
        ("flood-10000", 10_000),
    ] {
        let cluster = LiveCluster::start(name).await;
        add_servers(&cluster, "arena", servers, 4).await;
        let direct = time_to_answer_each_once(&cluster).await;
        println!("{servers} servers: Agones answers the flood's requests once in {direct:.1} s");
        let agent = cluster.agent(&[]).await;
        let policies = [
            ("Agones", cluster.policy()),
            ("agent", cluster.policy_for(&[&agent])),
        ];
        let floods = [
            ("ids", an_id as fn() -> Label),
            ("names", an_owner),
            ("three kinds", a_mix),
        ];
        for (allocator, policy) in policies {
            for (values, label) in floods {
                let gateway = Gateway::start(std::slice::from_ref(&policy)).await;
                let figures = flood(&cluster, &gateway, label).await;
                println!("{servers} servers, {allocator}, a flood of {values}: {figures}");
            }
        }
    }
}
