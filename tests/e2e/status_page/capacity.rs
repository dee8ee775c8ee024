//! What the page says when calls find no server: which fleets are at their limit, starting or stuck.

use tokio::sync::watch;

use super::*;
use crate::scaling::{SCALING_PORT, replicas, review, scaled};

/// Stands in for the autoscaler of a cluster's fleet `arena`, until it is dropped.
pub struct Autoscaler(watch::Sender<[u32; 3]>);

impl Autoscaler {
    /// The figures are those of the Allocated, Ready and starting servers.
    pub fn start(gateway: &Gateway, cluster: &str, query: &str, figures: [u32; 3]) -> Self {
        let (sender, figures) = watch::channel(figures);
        let review = review(gateway, cluster, query);
        tokio::spawn(async move {
            while figures.has_changed().is_ok() {
                let [allocated, ready, starting] = *figures.borrow();
                let status = json!({
                    "replicas": allocated + ready + starting,
                    "readyReplicas": ready,
                    "allocatedReplicas": allocated,
                });
                let request =
                    json!({"uid": "u", "name": "arena", "namespace": "default", "status": status});
                replicas(review.clone().json(json!({"request": request}))).await;
                tokio::time::sleep(ms(700)).await;
            }
        });
        Self(sender)
    }

    fn report(&self, figures: [u32; 3]) {
        self.0.send_replace(figures);
    }
}

pub async fn scaling_gateway(policies: &[Policy]) -> Gateway {
    Gateway::with(policies).flag(SCALING_PORT).start().await
}

fn waiting(gateway: &Gateway) -> Call {
    gateway.call().header("allocgate-wait", "2m")
}

fn mistyped(gateway: &Gateway) -> Call {
    let selectors = json!([{"matchLabels": {"agones.dev/fleet": "arnea"}}]);
    gateway.call().field("gameServerSelectors", selectors)
}

#[needs(chromium, curl)]
#[tokio::test]
async fn a_rush_shows_the_full_clusters_and_the_one_that_starts_until_it_has_servers() {
    let [eu1, eu2, us] = ["eu-1", "eu-2", "us-1"].map(|name| Cluster::start(name, 0));
    let gateway = scaling_gateway(&[scaled(&eu1), scaled(&eu2), scaled(&us).priority(2)]).await;
    let _full = ["eu-1", "eu-2"].map(|it| Autoscaler::start(&gateway, it, "max=9", [9, 0, 0]));
    let cloud = Autoscaler::start(&gateway, "us-1", "max=500&startup=2m", [0, 0, 0]);
    let calls = tokio::spawn(waiting(&gateway).burst(30));

    let mut page = open(&gateway).await;
    let sentence = "30 calls are waiting. At its limit: arena in eu-1 and arena in eu-2. \
                    Starting servers: arena in us-1.";
    page.wait_for_text("#fleets .note.warn", sentence).await;
    let headlines = page.texts(".answer.warn strong").await;
    assert_eq!(
        headlines,
        ["30 calls are waiting", "eu-1 and eu-2 are full"]
    );
    assert!(page.texts(".also").await[0].starts_with("us-1 is starting servers"));
    let pills = page.texts("tr.cluster.warn .pill").await;
    assert_eq!(pills, ["full", "full", "starting servers"]);
    let pills = page.texts("tr.fleet.warn .pill").await;
    assert_eq!(pills, ["at its limit", "at its limit", "starting servers"]);

    us.set_fleets(vec![Fleet::new("arena", 76)]);
    assert!(calls.await.unwrap().iter().all(Reply::is_allocated));
    cloud.report([30, 46, 0]);
    page.wait_for_text("tr.fleet.good", "30 allocated · 46 ready")
        .await;
    assert_eq!(page.texts("tr.cluster .pill").await, ["full", "full", "up"]);
    page.close().await;
}

#[needs(chromium, curl)]
#[tokio::test]
async fn a_fleet_whose_servers_never_come_is_stuck() {
    let eu = Cluster::start("eu", 0);
    let gateway = scaling_gateway(&[scaled(&eu)]).await;
    let _fleet = Autoscaler::start(&gateway, "eu", "max=99&buffer=5&startup=1s", [0, 0, 5]);
    let mut page = open(&gateway).await;
    let headline = "eu has a stuck fleet arena has 0 Ready, and is late with 5 more servers";
    page.wait_for_text(".answer.warn", headline).await;

    let _calls = tokio::spawn(waiting(&gateway).burst(2));
    page.wait_for_text("tr.fleet.bad", "stuck 2 waiting").await;
    assert_eq!(page.texts("tr.cluster.bad .pill").await, ["fleet stuck"]);
    assert_eq!(
        page.texts(".answer.bad strong").await,
        ["eu has a stuck fleet"]
    );
    page.close().await;
}

#[needs(chromium, curl)]
#[tokio::test]
async fn the_fleets_sentence_counts_every_waiting_call_and_tells_unreachable_from_full() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 0));
    let gateway = scaling_gateway(&[scaled(&eu), scaled(&us)]).await;
    let _full = ["eu", "us"].map(|it| Autoscaler::start(&gateway, it, "max=9", [9, 0, 0]));
    let _calls = tokio::spawn(waiting(&gateway).burst(99));
    let mut page = open(&gateway).await;
    page.wait_for_text("tr.fleet.bad", "50 waiting").await;
    page.wait_for_text(
        "#fleets .note.bad",
        "99 calls are waiting. No fleet has room for all the calls.",
    )
    .await;

    us.refuse();
    let fleets = "At its limit: arena in eu. Unreachable: arena in us.";
    page.wait_for_text("#fleets .note.bad", fleets).await;
    assert_eq!(page.texts("tr.cluster.bad .pill").await, ["full", "down"]);
    page.close().await;
}

#[needs(chromium, curl)]
#[tokio::test]
async fn a_mistyped_fleet_is_blamed_on_the_selector_and_not_on_the_clusters() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 20));
    let gateway = scaling_gateway(&[scaled(&eu), scaled(&us)]).await;
    let _fleets = ["eu", "us"].map(|it| Autoscaler::start(&gateway, it, "max=99", [0, 20, 0]));
    for reply in mistyped(&gateway).burst(2).await {
        reply.assert_says(NO_SERVER);
    }
    let mut page = open(&gateway).await;
    page.wait_until("document.querySelectorAll('tr.fleet').length == 2")
        .await;
    let finding = "A selector matches no fleet Calls ask for agones.dev/fleet=arnea in eu, us";
    page.wait_for_text(".answer.bad .also", finding).await;
    assert_eq!(page.texts("tr.cluster.good .pill").await, ["up", "up"]);
    let note = "No fleet here matches agones.dev/fleet=arnea.";
    assert_eq!(page.texts("#fleets .note.warn").await, [note]);
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn without_reports_the_page_blames_neither_the_selector_nor_the_clusters() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 20));
    let policies = [scaled(&eu), scaled(&us)];
    for gateway in [
        Gateway::start(&policies).await,
        scaling_gateway(&policies).await,
    ] {
        mistyped(&gateway).burst(2).await;
        let mut page = open(&gateway).await;
        page.wait_for_text(".answer.warn", "eu and us had no matching server")
            .await;
        let all = &page.texts("main").await[0];
        assert!(all.contains("may be full or the calls' selectors may match nothing"));
        for claim in ["is full", "are full", "matches no fleet"] {
            assert!(!all.contains(claim), "{claim}: {all}");
        }
        page.close().await;
    }
}
