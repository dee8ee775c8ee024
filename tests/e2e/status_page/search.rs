//! With Redis, any replica finds a request id.

use super::*;

#[needs(chromium, redis)]
#[tokio::test]
async fn a_call_and_its_retry_are_found_from_each_of_three_replicas() {
    const ID: &str = "<b>match 7</b>";
    let (eu, mut redis) = (Cluster::start("eu", 1), Redis::start().await);
    let mut replicas = Vec::new();
    for name in ["a", "b", "c"] {
        let replica = Gateway::with(&[eu.policy()]).flag(redis.flag());
        replicas.push(replica.env("HOSTNAME", name).start().await);
    }
    for replica in &replicas[..2] {
        replica.call().header("x-request-id", ID).grpc().await;
    }
    let query = "?request=%3Cb%3Ematch+7%3C/b%3E";
    let search = async |replica: &Gateway, query: &str| -> Value {
        serde_json::from_str(&replica.get(&format!("/status{query}")).await.1).unwrap()
    };
    for replica in &replicas {
        let searched = async || search(replica, "?request=other").await["searched"].take();
        eventually("three replicas", async || searched().await[2].is_string()).await;
        let found = search(replica, query).await;
        let calls = found["recent_calls"].as_array().unwrap().iter();
        let calls =
            calls.map(|call| json!([call["replica"].as_str().unwrap()[..1], call["ending"]]));
        let expected = json!([["b", "no_server"], ["a", "allocated"]]);
        assert_eq!(Value::from_iter(calls), expected, "{found}");
        assert_eq!(found["complete"], true);
    }

    let address = replicas[2].admin.unwrap();
    let mut page = Browser::open(&format!("http://{address}/{query}")).await;
    page.wait_for_text("#found", "searched on 3 replicas").await;
    page.wait_for_text("#found tr.call", &format!("{ID} · on a:"))
        .await;
    redis.kill();
    page.wait_for_text("#found", "some calls may be missing")
        .await;
    let own = search(&replicas[0], query).await;
    assert_eq!(
        own["recent_calls"].as_array().unwrap().last().unwrap()["ending"],
        "allocated"
    );
    page.close().await;
}
