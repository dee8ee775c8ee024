//! A server returns to Ready, and is allocated again without the gateway.

use std::{collections::HashSet, sync::Mutex};

use super::{benchmark::add_servers, *};

#[derive(Debug, Clone, Copy)]
enum Bypass {
    Sdk,
    Allocator,
}

async fn reuse(eu: &LiveCluster, game: &Sdk<'_>, server: &str, bypass: Bypass) {
    game.ready().await;
    match bypass {
        Bypass::Sdk => drop(game.call("POST", "/allocate", json!({})).await),
        Bypass::Allocator => assert_eq!(eu.call().rest().await.server(), server),
    }
    let is_allocated = |server: &Value| server["status"]["state"] == "Allocated";
    eu.until_server(server, "the reuse", is_allocated).await;
}

/// Returns the server as it then is.
async fn until_unstamped(eu: &LiveCluster, server: &str) -> Option<Value> {
    let is_unstamped = |it: &Value| !it["metadata"]["labels"].to_string().contains("allocgate");
    eu.until_server(server, "the old stamps to go", is_unstamped)
        .await;
    eu.server(server).await
}

/// A list waits for the agent's watch, and for the gateway to reach a new copy.
async fn until_listed(gateway: &Gateway, server: &str) {
    let is_listed = async || match_names(&list_matches(gateway.call(), "").await.json) == [server];
    eventually("the new match to be listed", is_listed).await;
}

/// An endpoint in `common` shows each gateway that another's handles are for its cluster.
fn through(eu: &LiveCluster, endpoint: String, common: &ReservedPort) -> [Policy; 1] {
    let endpoints = vec![endpoint, common.address.to_string()];
    [eu.policy().connection("allocationEndpoints", endpoints)]
}

async fn assert_ended(gateway: &Gateway, handle: &str) {
    let join = gateway.call().header("allocgate-allocation", handle);
    for reply in [
        find(gateway.call(), handle, Via::CurlHttp2).await,
        join.rest().await,
        release(gateway.call(), handle, Via::CurlHttp2).await,
    ] {
        reply.assert_status(404, Code::NotFound);
    }
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_match_stays_ended_at_the_copy_that_saw_the_reuse_and_at_later_ones() {
    let eu = LiveCluster::start("agent-reuse").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let server = name_of(&eu.servers("Ready").await[0]).to_owned();
    let game = eu.sdk(&server).await;
    let mut agent = eu.agent(&[]).await;
    let common = ReservedPort::default();
    let gateway = gateway(&through(&eu, agent.address().to_string(), &common)).await;
    let without_agent = Gateway::start(&through(&eu, eu.allocator.endpoint(), &common)).await;
    // In none of these cases can `managedFields` reveal the reuse.
    for (first, bypass, is_released) in [
        (&without_agent, Bypass::Allocator, false),
        (&gateway, Bypass::Sdk, false),
        (&gateway, Bypass::Sdk, true),
    ] {
        let handle = handle_of(&first.call().rest().await);
        if is_released {
            release(gateway.call(), &handle, Via::CurlHttp2).await;
        }
        let cleared = json!({"metadata": {"managedFields": [{}]}});
        if matches!(bypass, Bypass::Sdk) {
            eu.patch("gameservers", &server, cleared).await;
        }
        reuse(&eu, &game, &server, bypass).await;
        until_listed(&gateway, &server).await;
        assert_ended(&gateway, &handle).await;

        let before = until_unstamped(&eu, &server).await;
        agent = agent.restart().await;
        until_listed(&gateway, &server).await;
        assert_ended(&gateway, &handle).await;
        assert_eq!(eu.server(&server).await, before);

        // The new match is open to backfills like any other.
        let player = format!("{bypass:?}-{is_released}");
        let backfill = seat(&any_seat(gateway.call(), "arena"), player);
        assert_eq!(backfill.rest().await.server(), server);
        game.ready().await;
    }
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_match_stays_ended_if_the_only_copy_dies_between_the_matches() {
    let eu = LiveCluster::start("agent-dies-between").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let server = name_of(&eu.servers("Ready").await[0]).to_owned();
    let game = eu.sdk(&server).await;
    let mut agent = eu.agent(&[]).await;
    let common = ReservedPort::default();
    let gateway = gateway(&through(&eu, agent.address().to_string(), &common)).await;
    let without_agent = Gateway::start(&through(&eu, eu.allocator.endpoint(), &common)).await;
    // Agones's allocator begins both matches, so `managedFields` cannot reveal the reuse.
    for is_released in [false, true] {
        let handle = handle_of(&without_agent.call().rest().await);
        if is_released {
            release(gateway.call(), &handle, Via::CurlHttp2).await;
        }
        game.ready().await;
        until_unstamped(&eu, &server).await;
        agent.signal("KILL");
        assert_eq!(eu.call().rest().await.server(), server);

        agent = agent.restart().await;
        until_listed(&gateway, &server).await;
        assert_ended(&gateway, &handle).await;
        let backfill = seat(&any_seat(gateway.call(), "arena"), is_released.to_string());
        assert_eq!(backfill.rest().await.server(), server);
        game.ready().await;
    }
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_match_stays_ended_though_no_copy_saw_the_reuse() {
    let eu = LiveCluster::start("agent-unseen-reuse").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let server = name_of(&eu.servers("Ready").await[0]).to_owned();
    let game = eu.sdk(&server).await;
    let mut agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    for bypass in [Bypass::Sdk, Bypass::Allocator] {
        let keyed = (gateway.call()).header("idempotency-key", format!("{bypass:?}"));
        let handle = handle_of(&keyed.clone().rest().await);
        agent.signal("KILL");
        reuse(&eu, &game, &server, bypass).await;
        // An apply takes a share in the old label and the new state, and changes neither.
        let labels = eu.server(&server).await.unwrap()["metadata"]["labels"].take();
        let applied = json!({
            "apiVersion": "agones.dev/v1", "kind": "GameServer",
            "metadata": {"name": server, "labels": labels}, "status": {"state": "Allocated"},
        });
        eu.apply("gameservers", &server, applied).await;

        agent = agent.restart().await;
        until_listed(&gateway, &server).await;
        assert_ended(&gateway, &handle).await;
        (keyed.rest().await).assert_status(429, Code::ResourceExhausted);
        until_unstamped(&eu, &server).await;
        game.ready().await;
    }
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_released_server_is_no_orphan_after_a_reuse_that_no_copy_saw() {
    let eu = LiveCluster::start("agent-unseen-orphan").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let server = name_of(&eu.servers("Ready").await[0]).to_owned();
    let game = eu.sdk(&server).await;
    let mut agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    for bypass in [Bypass::Sdk, Bypass::Allocator] {
        let handle = handle_of(&gateway.call().rest().await);
        release(gateway.call(), &handle, Via::CurlHttp2).await;
        agent.signal("KILL");
        reuse(&eu, &game, &server, bypass).await;

        agent = agent.restart().await;
        until_listed(&gateway, &server).await;
        assert_ended(&gateway, &handle).await;
        until_unstamped(&eu, &server).await;
        let backfill = seat(&any_seat(gateway.call(), "arena"), format!("{bypass:?}"));
        assert_eq!(backfill.rest().await.server(), server);
        game.ready().await;
    }
}

/// The program that labels this orphan is not the one that made it Allocated.
#[needs(agones, curl)]
#[tokio::test]
async fn a_match_that_agones_s_allocator_began_is_reaped_once_the_agent_has_released_it() {
    let eu = LiveCluster::start("agent-releases-older").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent(&["--players=list:players", "--grace=1s"]).await;
    let common = ReservedPort::default();
    let gateway = gateway(&through(&eu, agent.address().to_string(), &common)).await;
    let without_agent = Gateway::start(&through(&eu, eu.allocator.endpoint(), &common)).await;
    let began = without_agent.call().rest().await;
    release(gateway.call(), &handle_of(&began), Via::CurlHttp2).await;
    eu.until_gone(began.server()).await;
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_direct_call_to_the_agent_begins_a_new_match() {
    let eu = LiveCluster::start("agent-direct-reuse").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let keyed = gateway.call().header("idempotency-key", "k");
    let began = keyed.clone().rest().await;
    eu.sdk(began.server()).await.ready().await;
    let again = agent.call().rest().await;
    assert_eq!(again.server(), began.server());
    assert!(!again.json.to_string().contains("allocgate.dev/match"));
    assert_ended(&gateway, &handle_of(&began)).await;

    let _agent = agent.restart().await;
    until_listed(&gateway, began.server()).await;
    assert_ended(&gateway, &handle_of(&began)).await;
    (keyed.rest().await).assert_status(429, Code::ResourceExhausted);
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

/// Each removal of an old match's stamps races with the next allocation, at either copy.
#[needs(agones, curl)]
#[tokio::test]
async fn servers_that_are_reused_at_once_keep_their_new_matches_and_lose_the_old() {
    const SERVERS: usize = 12;
    let eu = LiveCluster::start("agent-reuse-load").await;
    add_servers(&eu, "arena", SERVERS, 4).await;
    let agents = [eu.agent(&[]).await, eu.agent(&[]).await];
    let gateway = gateway(&[eu.policy_for(&agents.each_ref())]).await;
    let in_use = Mutex::new(HashSet::new());
    let play_matches = async |_| {
        for _ in 0..40 {
            let began = gateway.call().header("allocgate-wait", "20s").grpc().await;
            let (server, handle) = (began.server(), handle_of(&began));
            assert!(
                in_use.lock().unwrap().insert(server.to_owned()),
                "{server} was given twice"
            );
            let find = || find(gateway.call(), &handle, Via::CurlHttp2);
            assert_eq!(find().await.server(), server);

            in_use.lock().unwrap().remove(server);
            let ready = json!({"status": {"state": "Ready"}});
            eu.patch("gameservers", server, ready).await;
            find().await.assert_status(404, Code::NotFound);
        }
    };
    join_all((0..SERVERS).map(play_matches)).await;
    for server in eu.servers("Ready").await {
        until_unstamped(&eu, name_of(&server)).await;
    }
}
