//! A server returns to Ready, and is allocated again without the gateway.

use super::*;

#[derive(Debug, Clone, Copy)]
enum Bypass {
    Sdk,
    Allocator,
    Agent,
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_match_stays_ended_even_at_a_copy_that_starts_after_the_reuse() {
    let eu = LiveCluster::start("agent-reuse").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let server = name_of(&eu.servers("Ready").await[0]).to_owned();
    let game = eu.sdk(&server).await;
    let mut agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    for bypass in [Bypass::Sdk, Bypass::Allocator, Bypass::Agent] {
        let keyed = (gateway.call()).header("idempotency-key", format!("{bypass:?}"));
        let handle = handle_of(&keyed.clone().rest().await);
        game.ready().await;
        match bypass {
            Bypass::Sdk => drop(game.call("POST", "/allocate", json!({})).await),
            Bypass::Allocator => assert_eq!(eu.call().rest().await.server(), server),
            Bypass::Agent => assert_eq!(agent.call().rest().await.server(), server),
        }
        let is_allocated = |server: &Value| server["status"]["state"] == "Allocated";
        eu.until_server(&server, "the reuse", is_allocated).await;
        // An apply takes a share in the old label and the new state, and changes neither.
        let labels = eu.server(&server).await.unwrap()["metadata"]["labels"].take();
        let applied = json!({
            "apiVersion": "agones.dev/v1", "kind": "GameServer",
            "metadata": {"name": server, "labels": labels}, "status": {"state": "Allocated"},
        });
        eu.apply("gameservers", &server, applied).await;
        let before = eu.server(&server).await.unwrap();
        for _copy in ["that saw it Ready", "that did not"] {
            // A list waits for the agent's watch.
            let page = list_matches(gateway.call(), "").await;
            assert_eq!(match_names(&page.json), [server.as_str()]);
            let join = gateway.call().header("allocgate-allocation", &handle);
            for reply in [
                find(gateway.call(), &handle, Via::CurlHttp2).await,
                join.rest().await,
                release(gateway.call(), &handle, Via::CurlHttp2).await,
            ] {
                reply.assert_status(404, Code::NotFound);
            }
            agent = agent.restart().await;
            let is_back =
                async || match_names(&list_matches(gateway.call(), "").await.json).len() == 1;
            eventually("the gateway to reach the new copy", is_back).await;
        }
        keyed
            .rest()
            .await
            .assert_status(429, Code::ResourceExhausted);
        assert_eq!(eu.server(&server).await.unwrap(), before, "{bypass:?}");

        // The new match is open to backfills like any other.
        let backfill = seat(&any_seat(gateway.call(), "arena"), format!("{bypass:?}"));
        assert_eq!(backfill.rest().await.server(), server);
        game.ready().await;
    }
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_match_goes_on_whoever_else_writes_its_server() {
    let eu = LiveCluster::start("agent-same-match").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let began = gateway.call().rest().await;
    let (server, handle) = (began.server(), handle_of(&began));

    let game = eu.sdk(server).await;
    game.call("POST", "/allocate", json!({})).await;
    game.add_value("players", "ana").await;
    let backfill = seat(&any_seat(eu.call(), "arena"), "bo");
    assert_eq!(backfill.rest().await.server(), server);
    let label = json!({"metadata": {"labels": {"note": "watched"}}});
    eu.patch("gameservers", server, label).await;
    let found = find(gateway.call(), &handle, Via::CurlHttp2).await;
    assert_eq!(found.server(), server);

    // Without `managedFields`, as after some restores, the labels are believed.
    let cleared = json!({"metadata": {"managedFields": [{}]}});
    eu.patch("gameservers", server, cleared).await;
    game.add_value("players", "cy").await;
    let found = find(gateway.call(), &handle, Via::CurlHttp2).await;
    assert_eq!(found.server(), server);
}
