//! With Redis, any replica's page shows them all.

use super::*;

#[needs(chromium, redis)]
#[tokio::test]
async fn each_page_sums_the_replicas_calls_and_compares_their_configuration() {
    let (eu, mut redis) = (Cluster::start("eu", 3), Redis::start().await);
    let start = async |name: &str, policy_dir: &str| {
        Gateway::with(&[eu.policy()])
            .file("elsewhere/a.yaml", policy_file(&[eu.policy()]))
            .flag(format!("--policy-dir={policy_dir}"))
            .flag(redis.flag())
            .env("HOSTNAME", name)
            .start()
            .await
    };
    let a = start("a", "policies").await;
    let b = start("b", "policies").await;
    let idle = start("idle", "elsewhere").await;
    a.call().burst(3).await;
    b.call().grpc().await;

    let mut page = open(&idle).await;
    page.wait_for_text(".answer.bad", "75%").await;
    page.wait_for_text(".answer.bad", "Calls, all 3 replicas")
        .await;
    let rows = page.texts("tr.replica").await;
    assert!(
        rows[0].ends_with("3 calls · 100% got a server has the newest configuration"),
        "{rows:?}"
    );
    assert!(
        rows[1].ends_with("1 call · 0% got a server has the newest configuration"),
        "{rows:?}"
    );

    b.set_policies(&[eu.policy().weight(7)]).await;
    page.wait_for_text(".answer.warn", "2 replicas are behind")
        .await;
    write(a.path("policies/edit.yaml"), "spec: [");
    page.wait_for_text(".answer.bad", "Errors on another replica a:")
        .await;

    drop((a, b));
    page.wait_until("document.querySelectorAll('tr.replica').length == 1")
        .await;
    redis.kill();
    page.wait_for_text("#replicas", "Redis does not answer")
        .await;
    page.close().await;
}
