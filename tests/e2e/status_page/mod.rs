//! The status page in headless Chromium, and the same as JSON.

mod alarms;
mod capacity;
mod reading;
mod replicas;
mod search;
mod truth;
mod using;

use crate::support::*;

async fn open(gateway: &Gateway) -> Browser {
    Browser::open(&format!("http://{}/", gateway.admin.unwrap())).await
}

/// The status, once the clusters are these, in this order and health.
async fn status_with(gateway: &Gateway, expected: &[(&str, &str)]) -> Value {
    eventually_some(&format!("{expected:?}"), async || {
        let status = gateway.status().await;
        let clusters = status["clusters"]["items"].as_array().unwrap().iter();
        let seen = clusters.map(|cluster| {
            (
                cluster["name"].as_str().unwrap(),
                cluster["health"].as_str().unwrap(),
            )
        });
        seen.eq(expected.iter().copied()).then_some(status)
    })
    .await
}

#[needs(chromium, curl)]
#[tokio::test]
async fn the_open_page_follows_a_failover_a_refused_edit_and_the_gateway_s_end() {
    let [eu, us, asia] = ["eu", "us", "asia"].map(|name| Cluster::start(name, 100));
    let policies = [
        eu.policy(),
        us.policy().priority(2).weight(300),
        asia.policy().priority(2),
    ];
    let gateway = Gateway::start(&policies).await;
    let mut page = open(&gateway).await;
    status_with(&gateway, &[("eu", "up"), ("asia", "up"), ("us", "up")]).await;
    gateway.call().burst(10).await;
    page.wait_for_text(".answer.good", "100% got a server 10 calls")
        .await;
    page.wait_for_text(".answer.good", "3 clusters up").await;
    let rows = page.texts("tr.cluster").await;
    assert!(
        rows[0].contains("up tier 1 · 100% 100% of all servers 10 allocated mean"),
        "{rows:?}"
    );
    assert!(
        rows[2].contains("tier 2 · 75% standby 0% of all servers no attempts"),
        "{rows:?}"
    );
    let bar =
        "document.querySelector('tr.cluster .chart path.good').getBoundingClientRect().height > 5";
    assert_eq!(page.evaluate(bar).await, true);
    assert!(page.texts("#configuration").await[0].contains("3 policies"));
    assert!(page.texts("#certificates").await[0].contains("shown to callers in "));

    eu.fail_next(1, Fault::status(7, "this gateway is not welcome"));
    assert_eq!(
        gateway
            .call()
            .header("x-request-id", "match-42")
            .rest()
            .await
            .attempts(),
        2
    );
    page.wait_for_text("tr.call", "eu rejected").await;
    let call = &page.texts("tr.call").await[0];
    for part in [
        "failed over",
        "this gateway is not welcome",
        " allocated ",
        "match-42",
    ] {
        assert!(call.contains(part), "{part}: {call}");
    }

    us.refuse();
    write(gateway.path("policies/edit.yaml"), "spec: [");
    page.wait_for_text(
        "tr.cluster.bad:nth-child(2)",
        &format!("us {} down", us.endpoint()),
    )
    .await;
    page.wait_for_text("tr.cluster.bad", "refused").await;
    page.wait_for_text("header + .refused", "edit.yaml").await;
    page.wait_for_text(".answer.bad", "us is down").await;
    assert_eq!(page.console, [""; 0], "nothing is blocked or missing");

    assert_eq!(
        page.evaluate("document.getElementById('stale').hidden")
            .await,
        true
    );
    gateway.signal("TERM");
    page.wait_for_text("#stale:not([hidden])", "does not answer")
        .await;
    page.close().await;
}

#[needs(chromium)]
#[tokio::test]
async fn among_fifty_clusters_the_trouble_is_on_the_first_screen_in_light_and_dark() {
    let (healthy, dead) = (Cluster::start("any", 10), Cluster::start("dead", 0));
    dead.refuse();
    let policy = |n| {
        Policy::new(
            &format!("cluster-{n}"),
            &[&if n == 47 {
                dead.endpoint()
            } else {
                healthy.endpoint()
            }],
        )
    };
    let gateway = Gateway::start(&Vec::from_iter((0..50).map(policy))).await;
    let mut page = open(&gateway).await;
    page.wait_for_text(".answer.bad", "cluster-47 is down")
        .await;
    let rows = page.texts("tr.cluster").await;
    assert_eq!(rows.len(), 50);
    assert!(
        rows[0].starts_with("cluster-47") && rows[0].contains("tier 1 · 2%"),
        "{}",
        rows[0]
    );
    let in_view =
        "document.querySelector('tr.cluster').getBoundingClientRect().bottom < innerHeight
        && document.documentElement.scrollWidth <= innerWidth";
    assert_eq!(page.evaluate(in_view).await, true);

    for (scheme, is_dark) in [("light", false), ("dark", true)] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        page.send("Emulation.setEmulatedMedia", features).await;
        let dark = r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0] < 128";
        assert_eq!(page.evaluate(dark).await, is_dark);
    }
    page.close().await;
}

#[needs(chromium, curl)]
#[tokio::test]
async fn users_text_stays_text_and_secrets_stay_out() {
    const MARKUP: &str = r#""'><img src=x onerror=alert(1)><script>alert(2)</script>"#;
    const PRIVATE: &str = "hunter2";
    let eu = Cluster::start("eu", 5);
    let policy = eu
        .policy()
        .connection("clusterName", MARKUP)
        .annotation("region", "eu");
    let gateway = Gateway::with(&[policy]).flag("--access-log").start().await;
    let call = gateway
        .call()
        .field("metadata", json!({"annotations": {"token": PRIVATE}}));
    let call = call.header("x-request-id", "<i>id</i>");
    assert!(
        call.clone()
            .header("idempotency-key", PRIVATE)
            .rest()
            .await
            .is_allocated()
    );
    eu.fail_next(1, Fault::status(7, MARKUP));
    call.clone()
        .rest()
        .await
        .assert_status(503, Code::Unavailable);
    // Kubernetes quotes the value that it finds invalid.
    eu.fail_next(
        1,
        Fault::status(422, &format!("Invalid value: {PRIVATE:?}")),
    );
    call.clone().rest().await.assert_says(PRIVATE);
    call.field("namespace", MARKUP)
        .rest()
        .await
        .assert_status(400, Code::FailedPrecondition);
    write(gateway.path("policies/<u>.yaml"), "spec: [");

    let mut page = open(&gateway).await;
    page.wait_for_text(".refused", "<u>.yaml").await;
    assert_eq!(page.texts("tr.cluster b").await, [MARKUP]);
    let calls = page.texts("tr.call").await;
    assert_eq!(calls.len(), 3);
    assert!(
        calls
            .iter()
            .all(|call| call.contains(MARKUP) && call.contains("<i>id</i>")),
        "{calls:?}"
    );
    assert_eq!(
        page.evaluate("document.querySelectorAll('main :is(img, script, i, u)').length")
            .await,
        0
    );
    page.close().await;

    for text in [
        gateway.get("/").await.1,
        gateway.get("/status").await.1,
        gateway.logs(),
        gateway.stdout(),
    ] {
        assert!(
            !text.contains(PRIVATE) && !text.contains("PRIVATE KEY"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn the_json_says_why_each_cluster_is_not_serving() {
    let [full, spare, drained] = [("full", 0), ("spare", 5), ("drained", 5)]
        .map(|(name, servers)| Cluster::start(name, servers));
    let gateway = Gateway::with(&[
        full.policy(),
        spare.policy().priority(7),
        drained.policy().annotation("drain", "true"),
        Policy::new("keyless", &[&spare.endpoint()])
            .priority(9)
            .connection("secretName", "absent"),
    ])
    .flag("--http-unallocated-status-code=200")
    .start()
    .await;
    assert_eq!(gateway.call().grpc().await.cluster(), "spare");
    spare.fill();
    gateway
        .call()
        .header("allocgate-regions", "full")
        .grpc()
        .await;

    let status = status_with(
        &gateway,
        &[
            ("keyless", "unusable"),
            ("full", "empty"),
            ("spare", "up"),
            ("drained", "drained"),
        ],
    )
    .await;
    let clusters = &status["clusters"]["items"];
    assert!(clusters[0]["reason"].as_str().unwrap().contains("absent"));
    assert_eq!(clusters[1]["attempts"]["last_minute"]["empty"], 2);
    assert_eq!(
        clusters[2]["roles"],
        json!([{"namespace": "default", "tier": 2, "priority": 7, "intended_share": 1.0}])
    );
    assert_eq!(clusters[2]["actual_share"], 1.0);
    // An empty answer is no success, even when it is sent with status 200.
    assert_eq!(status["summary"]["calls"]["headline"], "50% got a server");
    assert_eq!(status["recent_calls"][0]["ending"], "no_server");
    assert_eq!(status["recent_calls"][1]["ending"], "failed_over");
}

#[tokio::test]
async fn a_pending_recovery_is_shown_with_its_cluster() {
    let [eu, us] = ["eu", "us"].map(|name| Cluster::start(name, 5));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    eu.fail_lookups(Fault::status(14, "busy"));
    assert_eq!(gateway.call().grpc().await.cluster(), "us");
    let pending = json!({"pending": 1, "by_cluster": {"eu": 1}});
    eventually("a pending recovery", async || {
        gateway.status().await["recoveries"] == pending
    })
    .await;
    assert!(
        gateway
            .get("/")
            .await
            .1
            .contains("1 attempt may have allocated")
    );
    assert_eq!(
        gateway.status().await["recent_calls"][0]["attempts"][0]["outcome"],
        "unknown"
    );
}

#[tokio::test]
async fn the_view_of_very_many_clusters_is_cut_short_after_those_in_trouble() {
    let any = Cluster::start("any", 1);
    let mut policies =
        Vec::from_iter((0..500).map(|n| Policy::new(&format!("c{n}"), &[&any.endpoint()])));
    policies.push(any.policy().priority(9).connection("secretName", "absent"));
    let gateway = Gateway::start(&policies).await;
    let clusters = &gateway.status().await["clusters"];
    assert_eq!(
        (&clusters["items"][0]["name"], &clusters["omitted"]),
        (&json!("any"), &json!(301))
    );
    assert!(gateway.get("/").await.1.contains("and 301 more"));
}

#[needs(curl)]
#[tokio::test]
async fn the_admin_port_is_read_only_and_its_pages_are_locked_down() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let head = async |method: &str, path: &str| {
        let mut curl = std::process::Command::new(program("curl"));
        curl.args([
            "-sS",
            "--noproxy",
            "*",
            "-o",
            "/dev/null",
            "-D",
            "-",
            "-X",
            method,
        ]);
        curl.arg(format!("http://{}{path}", gateway.admin.unwrap()));
        finish(curl).await.stdout
    };
    for (path, kind) in [
        ("/", "text/html; charset=utf-8"),
        ("/status", "application/json"),
    ] {
        let headers = head("GET", path).await;
        for line in [
            kind,
            "content-security-policy: default-src 'none'",
            "x-content-type-options: nosniff",
            "cache-control: no-store",
        ] {
            assert!(headers.contains(line), "{line}: {headers}");
        }
        assert!(head("POST", path).await.starts_with("HTTP/1.1 405"));
    }
    assert!(head("GET", "/nothing").await.starts_with("HTTP/1.1 404"));
}
