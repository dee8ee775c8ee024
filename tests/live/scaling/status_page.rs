//! The status page's diagnosis, from the reports of Agones's own autoscaler.

use super::*;

#[needs(agones, chromium)]
#[tokio::test]
async fn the_page_explains_a_mistyped_fleet_and_a_rush() {
    let metal = LiveCluster::start("page-metal").await;
    let cloud = LiveCluster::start("page-cloud").await;
    let policies = [metal.scaled_policy(), cloud.scaled_policy().priority(2)];
    let gateway = Gateway::with(&policies)
        .flag("--scaling-port=0")
        .start()
        .await;
    for (cluster, startup, query) in [
        (&metal, 1, "max=3&buffer=3&startup=10s"),
        (&cloud, 12, "max=40&startup=20s"),
    ] {
        cluster.create(slow_fleet("arena", startup)).await;
        let policy = webhook(&cluster.scaling_url(&gateway, query));
        cluster.create(autoscaler("arena", policy)).await;
    }
    until_fleets_report(&gateway, 2).await;
    let mut page = Browser::open(&format!("http://{}/", gateway.admin.unwrap())).await;
    page.wait_for_text("tr.fleet.good", "3 ready").await;

    let selectors = json!([{"matchLabels": {"agones.dev/fleet": "arnea"}}]);
    let mistyped = gateway.call().field("gameServerSelectors", selectors);
    for reply in mistyped.burst(2).await {
        reply.assert_says(NO_SERVER);
    }
    page.wait_for_text(".answer", "A selector matches no fleet")
        .await;
    assert_eq!(page.texts("tr.cluster .pill").await, ["up", "up"]);

    let rush = tokio::spawn(waiting(gateway.call(), 50).burst(13));
    let sentence = "10 calls are waiting. At its limit: arena in page-metal. \
                    Starting servers: arena in page-cloud.";
    page.wait_for_text("#fleets .note.warn", sentence).await;
    let pills = page.texts("tr.cluster .pill").await;
    assert_eq!(pills, ["full", "starting servers"]);

    assert_served(&rush.await.unwrap());
    page.wait_for_text("tr.fleet.good", "10 allocated").await;
    assert_eq!(page.texts("tr.cluster .pill").await, ["full", "up"]);
    page.close().await;
}
