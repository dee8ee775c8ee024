//! Clusters that move between Agones's allocator and the agent, or that list both.

use super::*;

/// From when this returns, the API server answers 500 to the agent's writes in this cluster, and to
/// nobody else's. The cluster must have a running match.
async fn break_writes(cluster: &LiveCluster, agent: &LiveAgent) {
    let by_agent = "request.options.?fieldManager.orValue('') == 'allocgate-agent'";
    cluster.fail_writes(by_agent).await;
    let any_match = json!([{"gameServerState": "ALLOCATED"}]);
    let write = agent.call().field("gameServerSelectors", any_match);
    eventually("the webhook to take effect", async || {
        write.clone().grpc().await.code == Code::DeadlineExceeded
    })
    .await;
}

fn with_both(cluster: &LiveCluster, agent: &LiveAgent) -> Policy {
    let both = vec![cluster.allocator.endpoint(), agent.address().to_string()];
    cluster.policy().connection("allocationEndpoints", both)
}

async fn until_one_address_is_an_agent(gateway: &Gateway) {
    eventually("the gateway to notice the agent", async || {
        (gateway.status().await.to_string()).contains(r#""agent":true"#)
    })
    .await;
}

async fn release_and_await_label(cluster: &LiveCluster, gateway: &Gateway, began: &Reply) {
    let released = release(gateway.call(), &handle_of(began), Via::Tonic).await;
    assert_eq!(released.code, Code::Ok, "{released:?}");
    (cluster.until_server(began.server(), "its label", is_orphaned)).await;
}

#[needs(agones)]
#[tokio::test]
async fn a_match_can_be_joined_after_its_cluster_was_renamed_and_has_moved_to_the_agent() {
    let eu = LiveCluster::start("agent-moved").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let began = gateway.call().grpc().await;
    let agent = eu.agent(&[]).await;
    for policy in [eu.policy(), eu.policy_for(&[&agent])] {
        let renamed = policy.connection("clusterName", "europe");
        gateway.set_policies(&[renamed]).await;
    }
    eu.allocator.process.signal("KILL");
    // By then the gateway has stopped checking the old endpoint.
    tokio::time::sleep(ms(4500)).await;
    let join = gateway.call().header(HANDLE, handle_of(&began));
    assert_eq!(seat(&join, "ana").grpc().await.server(), began.server());
}

#[needs(agones)]
#[tokio::test]
async fn a_running_match_is_reached_through_the_agent_although_its_old_allocator_still_runs() {
    let eu = LiveCluster::start("agent-takes-over").await;
    eu.add_fleet(lobbies("arena", 1, 50)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let began = gateway.call().grpc().await;
    let (handle, agent) = (handle_of(&began), eu.agent(&[]).await);
    gateway.set_policies(&[eu.policy_for(&[&agent])]).await;
    gateway.until_agent_is_noticed().await;

    let before = eu.server(began.server()).await;
    let found = find(gateway.call(), &handle, Via::Tonic).await;
    assert_eq!(eu.server(found.server()).await, before);
    let join = gateway.call().header(HANDLE, &handle);
    for joined in join_all((0..20).map(|number| seat(&join, number).grpc())).await {
        assert_eq!(joined.server(), began.server());
    }
    let served = r#"allocgate_agent_calls_total{code="OK",operation="allocate"}"#;
    assert_eq!(agent.metric(served).await, 20.0);
    eu.delete("gameservers", began.server()).await;
    let ended = find(gateway.call(), &handle, Via::Tonic).await;
    assert_eq!(ended.code, Code::NotFound);
}

#[needs(agones)]
#[tokio::test]
async fn a_new_match_is_not_joined_through_an_agent_that_the_policy_no_longer_names() {
    let eu = LiveCluster::start("agent-left").await;
    eu.add_fleet(lobbies("arena", 2, 4)).await;
    let agent = eu.agent(&[]).await;
    let gateway = Gateway::start(&[eu.policy_for(&[&agent])]).await;
    gateway.call().grpc().await.server();
    gateway.set_policies(&[eu.policy()]).await;
    let began = gateway.call().grpc().await;
    let join = gateway.call().header(HANDLE, handle_of(&began));
    assert_eq!(seat(&join, "ana").grpc().await.server(), began.server());
    let served = r#"allocgate_agent_calls_total{code="OK",operation="allocate"}"#;
    assert_eq!(agent.metric(served).await, 1.0);
}

#[needs(agones)]
#[tokio::test]
async fn a_join_passes_an_agent_that_refuses_its_namespace() {
    let (eu, other) = (
        LiveCluster::start("agent-passed").await,
        LiveCluster::start("agent-passed-other").await,
    );
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let began = gateway.call().grpc().await;
    let stranger = other.agent(&[]).await;
    gateway.set_policies(&[eu.policy_for(&[&stranger])]).await;
    gateway.until_agent_is_noticed().await;
    let join = gateway.call().header(HANDLE, handle_of(&began));
    assert_eq!(seat(&join, "ana").grpc().await.server(), began.server());
}

#[needs(agones)]
#[tokio::test]
async fn no_call_fails_when_a_policy_also_lists_an_agent_that_refuses_its_namespace() {
    let (eu, other) = (
        LiveCluster::start("agent-beside").await,
        LiveCluster::start("agent-beside-other").await,
    );
    eu.add_fleet(lobbies("arena", 21, 4)).await;
    let stranger = other.agent(&[]).await;
    let policies = [with_both(&eu, &stranger)];
    let gateway = Gateway::start(&policies).await;
    until_one_address_is_an_agent(&gateway).await;
    let matches = gateway.call().burst(20).await;
    eu.assert_allocated(&matches).await;

    // Each of these meets the refusal on a replica that has not heard of it.
    let new_replica = async || {
        let gateway = Gateway::start(&policies).await;
        until_one_address_is_an_agent(&gateway).await;
        gateway
    };
    let found = find(
        new_replica().await.call(),
        &handle_of(&matches[0]),
        Via::Tonic,
    )
    .await;
    assert_eq!(found.server(), matches[0].server());
    release_and_await_label(&eu, &new_replica().await, &matches[1]).await;
    let replica = new_replica().await;
    let join = async |began| {
        seat(&replica.call().header(HANDLE, handle_of(began)), "ana")
            .grpc()
            .await
    };
    for (joined, began) in join_all(matches[2..].iter().map(join))
        .await
        .iter()
        .zip(&matches[2..])
    {
        assert_eq!(joined.server(), began.server());
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_release_reaches_the_allocator_when_the_agent_beside_it_cannot_write() {
    let eu = LiveCluster::start("agent-beside-broken").await;
    eu.add_fleet(lobbies("arena", 2, 4)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let (began, agent) = (gateway.call().burst(2).await, eu.agent(&[]).await);
    gateway.set_policies(&[with_both(&eu, &agent)]).await;
    until_one_address_is_an_agent(&gateway).await;
    break_writes(&eu, &agent).await;
    for began in &began {
        release_and_await_label(&eu, &gateway, began).await;
    }
}

#[needs(agones, redis)]
#[tokio::test]
async fn after_a_move_back_from_an_agent_that_cannot_write_only_the_first_joins_fail() {
    let (eu, redis) = (LiveCluster::start("agent-back").await, Redis::start().await);
    eu.add_fleet(lobbies("arena", 1, 50)).await;
    let agent = eu.agent(&[]).await;
    let replicas = gateways(3, &[eu.policy_for(&[&agent])], &[&redis.flag()]).await;
    let began = replicas[0].call().grpc().await;
    break_writes(&eu, &agent).await;
    for replica in &replicas {
        replica.set_policies(&[eu.policy()]).await;
    }

    let join = async |number: usize| {
        let call = replicas[number % 3]
            .call()
            .header(HANDLE, handle_of(&began));
        let reply = seat(&call, number).grpc().await;
        reply.is_allocated().then(|| number.to_string())
    };
    let mut seated = Vec::from_iter(join_all((0..12).map(join)).await.into_iter().flatten());
    assert!(seated.len() >= 9, "{seated:?}");
    let later = join_all((12..18).map(join)).await;
    seated.extend(later.into_iter().map(|player| player.expect("a seat")));
    let mut on_server = players(&eu.server(began.server()).await.unwrap());
    on_server.sort();
    seated.sort();
    assert_eq!(on_server, seated);
}

#[needs(agones)]
#[tokio::test]
async fn neither_an_impatient_caller_nor_a_slow_answer_sends_finds_to_the_allocator() {
    let (eu, relay) = (
        LiveCluster::start("agent-impatient").await,
        Relay::start().await,
    );
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    let gateway = Gateway::start(&[with_both(&eu, &agent)]).await;
    until_one_address_is_an_agent(&gateway).await;
    let began = gateway.call().grpc().await;
    let (handle, before) = (handle_of(&began), eu.server(began.server()).await);
    relay.delay(ms(150));
    let impatient = find(gateway.call().deadline(ms(100)), &handle, Via::Tonic).await;
    assert!(!impatient.is_allocated());
    relay.delay(ms(0));
    relay.hold_answers();
    let (slow, ()) = tokio::join!(find(gateway.call(), &handle, Via::Tonic), async {
        tokio::time::sleep(ms(2000)).await;
        relay.heal();
    });
    slow.server();
    let found = find(gateway.call(), &handle, Via::Tonic).await;
    assert_eq!(eu.server(found.server()).await, before);
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_list_passes_an_agent_that_refuses_its_namespace() {
    let (eu, other) = (
        LiveCluster::start("agent-list-passed").await,
        LiveCluster::start("agent-list-other").await,
    );
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let (agent, stranger) = tokio::join!(eu.agent(&[]), other.agent(&[]));
    let running = agent.call().grpc().await;
    let gateway = gateway(&[eu.policy_for(&[&agent, &stranger])]).await;
    for _ in 0..12 {
        let page = list_matches(gateway.call(), "").await.json;
        assert_eq!(match_names(&page), [running.server()]);
    }
}

#[needs(agones)]
#[tokio::test]
async fn after_a_move_to_the_agent_a_key_is_replayed_until_its_match_ends() {
    let eu = LiveCluster::start("agent-replays").await;
    eu.add_fleet(lobbies("arena", 2, 4)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let keyed = gateway.call().header("idempotency-key", "match-1");
    let (began, agent) = (keyed.clone().grpc().await, eu.agent(&[]).await);
    gateway.set_policies(&[eu.policy_for(&[&agent])]).await;
    gateway.until_agent_is_noticed().await;
    assert_eq!(keyed.clone().grpc().await.server(), began.server());
    eu.delete("gameservers", began.server()).await;
    assert_ne!(keyed.grpc().await.server(), began.server());
}

#[needs(agones)]
#[tokio::test]
async fn after_a_move_back_to_the_allocator_a_replay_does_not_allocate_its_server_again() {
    let eu = LiveCluster::start("agent-replays-back").await;
    eu.add_fleet(lobbies("arena", 2, 4)).await;
    let agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let keyed = gateway.call().header("idempotency-key", "match-1");
    let began = keyed.clone().grpc().await;
    gateway.set_policies(&[eu.policy()]).await;
    agent.signal("KILL");
    // This find shows that the new endpoint leads to the match, and outlasts its first health check.
    let found = find(gateway.call(), &handle_of(&began), Via::Tonic).await;
    assert_eq!(found.code, Code::Ok);
    let before = eu.server(began.server()).await;
    assert_eq!(keyed.grpc().await.server(), began.server());
    assert_eq!(eu.server(began.server()).await, before);
}

#[needs(agones)]
#[tokio::test]
async fn the_agent_does_not_call_a_match_ended_because_the_allocator_left_no_receipt() {
    let eu = LiveCluster::start("agent-no-receipt").await;
    eu.add_fleet(lobbies("arena", 2, 50)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let (began, agent) = (eu.call().grpc().await, eu.agent(&[]).await);
    let keyed = gateway.call().header("idempotency-key", "ana");
    let backfill = seat(&any_seat(keyed, "arena"), "ana");
    assert_eq!(backfill.clone().grpc().await.server(), began.server());
    gateway.set_policies(&[eu.policy_for(&[&agent])]).await;
    gateway.until_agent_is_noticed().await;
    // A hit through the agent shows that it leads to the same cluster.
    let by_key = gateway.call().header("idempotency-key", "ana");
    find(by_key, "", Via::Tonic).await.server();
    for number in 0..40 {
        seat(&any_seat(gateway.call(), "arena"), number)
            .grpc()
            .await
            .server();
    }
    assert_eq!(backfill.grpc().await.server(), began.server());
    assert_eq!(rooms(&eu.server(began.server()).await.unwrap()), 41);
}
