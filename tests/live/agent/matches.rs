//! Finds, replays, releases and lists.

use super::*;

#[needs(agones, grpcurl)]
#[tokio::test]
async fn a_find_writes_nothing_and_one_lookup_shows_that_a_match_has_ended() {
    let eu = LiveCluster::start("agent-find").await;
    eu.add_fleet(lobbies("arena", 4, 4)).await;
    let mut agent = eu.agent(&["--players=list:players", "--grace=1s"]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let keyed = |key: &str| gateway.call().header("idempotency-key", key);
    let (ended, reused, declined) = (
        keyed("a").rest().await,
        keyed("b").rest().await,
        keyed("c").rest().await,
    );

    let before = eu.server(ended.server()).await.unwrap();
    for via in Via::ALL {
        assert_eq!(
            find(gateway.call(), &handle_of(&ended), via).await.server(),
            ended.server()
        );
    }
    let replay = keyed("a").rest().await;
    assert_eq!(
        (replay.server(), replay.header("allocgate-replayed")),
        (ended.server(), Some("true"))
    );
    assert_eq!(eu.server(ended.server()).await.unwrap(), before);
    assert_eq!(
        eu.events(ended.server())
            .await
            .iter()
            .filter(|it| *it == "Allocated: Allocated")
            .count(),
        1
    );

    // A release is no allocation to the game, and the same process reaps it.
    let last_allocated =
        |server: &Value| server["metadata"]["annotations"]["agones.dev/last-allocated"].clone();
    let before = eu.server(declined.server()).await.unwrap();
    assert_eq!(
        release(gateway.call(), &handle_of(&declined), Via::CurlHttp2)
            .await
            .http,
        Some(202)
    );
    assert_eq!(
        last_allocated(&eu.server(declined.server()).await.unwrap()),
        last_allocated(&before)
    );
    eu.until_gone(declined.server()).await;

    eu.sdk(reused.server()).await.ready().await;
    eu.patch(
        "gameservers",
        ended.server(),
        json!({"status": {"state": "Shutdown"}}),
    )
    .await;
    // Nobody has asked about this match, so only the check of the replay can know.
    let afresh = keyed("a").rest().await;
    assert_ne!(afresh.server(), ended.server());
    assert_eq!(afresh.header("allocgate-replayed"), None);

    // The second agent has seen none of these matches.
    let misses = r#"allocgate_agent_calls_total{code="ResourceExhausted",operation="lookup"}"#;
    for _ in 0..2 {
        for over in [&ended, &reused, &declined] {
            let before = agent.metric(misses).await;
            let found = find(gateway.call(), &handle_of(over), Via::CurlHttp2).await;
            found.assert_status(404, Code::NotFound);
            assert_eq!(agent.metric(misses).await, before + 1.0);
            let joined = seat(&gateway.call().header(HANDLE, handle_of(over)), "ana")
                .rest()
                .await;
            joined.assert_status(404, Code::NotFound);
        }
        agent = agent.restart().await;
        eventually("the live match", async || {
            find(gateway.call(), &handle_of(&afresh), Via::Tonic)
                .await
                .is_allocated()
        })
        .await;
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_retry_is_not_handed_the_next_match_on_its_server() {
    let (eu, relay) = (LiveCluster::start("agent-next").await, Relay::start().await);
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let server = gateway.call().grpc().await.server().to_owned();
    let has_cat = |server: &Value| players(server) == ["cat"];

    let backfill = seat(&any_seat(gateway.call(), "arena"), "cat").header("idempotency-key", "cat");
    relay.hold_answers();
    let lost = tokio::spawn(backfill.clone().deadline(ms(1000)).grpc());
    eu.until_server(&server, "the seat", has_cat).await;
    agent.signal("KILL");
    assert!(!lost.await.unwrap().is_allocated());
    let emptied = json!({"state": "Ready", "lists": {"players": {"values": []}}});
    (eu.patch("gameservers", &server, json!({"status": emptied}))).await;
    relay.heal();
    let _agent = agent.restart().await;
    let other = seat(&gateway.call(), "other").header("allocgate-wait", "20s");
    assert_eq!(other.grpc().await.server(), server);

    let retry = backfill.header("allocgate-wait", "40s").grpc().await;
    assert_eq!(
        retry.json["lists"]["players"]["values"],
        json!(["other", "cat"]),
        "{retry:?}"
    );
}

#[needs(agones)]
#[tokio::test]
async fn a_replay_is_checked_in_a_match_that_the_game_began() {
    let eu = LiveCluster::start("agent-lobby").await;
    eu.add_fleet(lobbies("arena", 2, 4)).await;
    let agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let lobby = name_of(&eu.servers("Ready").await[0]).to_owned();
    let sdk = eu.sdk(&lobby).await;
    sdk.call("POST", "/allocate", json!({})).await;
    eventually("the lobby", async || {
        match_names(&list_matches(gateway.call(), "").await.json) == [&*lobby]
    })
    .await;

    let keyed = |player: &str| {
        let call = seat(&any_seat(gateway.call(), "arena"), player);
        call.header("idempotency-key", player).grpc()
    };
    for player in ["ana", "bo", "ana"] {
        assert_eq!(keyed(player).await.server(), lobby);
    }
    assert_eq!(rooms(&eu.server(&lobby).await.unwrap()), 2);
    sdk.call("POST", "/shutdown", json!({})).await;
    eu.until_gone(&lobby).await;
    let afresh = keyed("ana").await;
    assert_ne!(afresh.server(), lobby);
    assert_eq!(afresh.header("allocgate-replayed"), None);
}

#[needs(agones)]
#[tokio::test]
async fn a_match_that_began_at_the_allocator_goes_on_at_the_agent() {
    let eu = LiveCluster::start_with("agent-mixed", &["--allocation-batch-wait-time=5ms"]).await;
    eu.add_fleet(lobbies("arena", 8, 3)).await;
    let agent = eu.agent(&[]).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let began = seat(&gateway.call(), "ana").rest().await;
    let both = [eu.allocator.endpoint(), agent.address().to_string()];
    gateway
        .set_policies(&[eu.policy().connection("allocationEndpoints", both.to_vec())])
        .await;

    // Each of these goes to the allocator or to the agent, at random.
    for number in 0..20 {
        let reply = seat(&any_seat(gateway.call(), "arena"), number)
            .rest()
            .await;
        assert!(reply.is_allocated(), "{reply:?}");
        assert!(
            !reply.json["metadata"].to_string().contains("allocgate.dev"),
            "{reply:?}"
        );
        assert_eq!(
            find(gateway.call(), &handle_of(&began), Via::Tonic)
                .await
                .server(),
            began.server()
        );
    }
    let servers = eu.servers("Allocated").await;
    assert_eq!(
        Vec::from_iter(servers.iter().map(|it| players(it).len())),
        [3; 7]
    );
    for _ in 0..10 {
        let page = list_matches(gateway.call(), "").await.json;
        assert_eq!(match_names(&page).len(), 7, "{page}");
    }
}

#[needs(agones)]
#[tokio::test]
async fn the_person_on_call_finds_a_player_and_what_runs_in_a_draining_cluster() {
    let (eu, us, old) = (
        LiveCluster::start("agent-list-eu").await,
        LiveCluster::start("agent-list-us").await,
        LiveCluster::start("agent-list-old").await,
    );
    tokio::join!(
        eu.add_fleet(lobbies("arena", 6, 4)),
        us.add_fleet(lobbies("arena", 4, 4))
    );
    let (eu_agent, us_agent) = (eu.agent(&[]).await, us.agent(&[]).await);
    let mut policies = [
        eu.policy_for(&[&eu_agent]),
        us.policy_for(&[&us_agent]),
        old.policy(),
    ];
    let (token, mut on_call) = static_token("on-call").await;
    on_call["operations"] = json!(["list"]);
    let clients = json!({"clients": [on_call, {"name": "rest", "match": {}}]}).to_string();
    let gateway = Gateway::with(&policies)
        .file("clients.yaml", clients)
        .flag("--clients-file=clients.yaml");
    let gateway = gateway.start().await;
    let mut names = Vec::new();
    for (number, cluster) in [eu.name; 5].into_iter().chain([us.name; 3]).enumerate() {
        let call =
            seat(&gateway.call(), format!("player-{number}")).header("allocgate-clusters", cluster);
        let mode = json!({"labels": {"mode": (["duel", "raid"][number % 2])}});
        names.push(
            call.field("metadata", mode)
                .rest()
                .await
                .server()
                .to_owned(),
        );
    }
    policies[1] = policies[1].clone().annotation("drain", "true");
    gateway.set_policies(&policies).await;

    let on_call = gateway
        .call()
        .header("authorization", format!("Bearer {token}"));
    on_call
        .clone()
        .rest()
        .await
        .assert_status(403, Code::PermissionDenied);
    let listed = async |query: &str| list_matches(on_call.clone(), query).await.json;
    let page = listed("contains=players:player-6").await;
    assert_eq!(page["matches"][0]["cluster"], us.name);
    assert_eq!(match_names(&page), [names[6].clone()]);
    assert_eq!(
        page["unanswered"],
        json!([{"cluster": old.name, "reason": "it has no agent"}])
    );
    assert!(!page.to_string().contains("allocgate.dev"), "{page}");
    assert_eq!(
        match_names(&listed(&format!("cluster={}", us.name)).await),
        names[5..]
    );
    assert_eq!(
        match_names(&listed("labelSelector=mode+notin+(duel)").await).len(),
        4
    );

    let (mut all, mut next) = (Vec::new(), String::new());
    for size in [3, 3, 2] {
        let page = listed(&format!("limit=3&continue={next}")).await;
        assert_eq!(match_names(&page).len(), size);
        all.extend(match_names(&page));
        next = page["continue"].as_str().unwrap().into();
    }
    assert_eq!((all, &*next), (names, ""));
}

#[needs(agones, curl)]
#[tokio::test]
async fn a_list_keeps_to_its_caller_s_namespaces_and_rate() {
    let eu = LiveCluster::start("agent-list-rights").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent(&[]).await;
    let running = agent.call().grpc().await;
    let policy = || eu.policy_for(&[&agent]);
    let clients =
        "clients: [{name: a, match: {}, namespaces: [default], requestsPerSecond: 0.01, burst: 1}]";
    let setup = Gateway::with(&[policy(), policy().namespace("prod")]);
    let setup = (setup.file("clients.yaml", clients)).flag("--clients-file=clients.yaml");
    let gateway = setup.start().await;
    gateway.until_agent_is_noticed().await;
    let list = async |query| list_matches(gateway.call(), query).await;
    (list("namespace=prod").await).assert_status(403, Code::PermissionDenied);
    assert_eq!(match_names(&list("").await.json), [running.server()]);
    list("").await.assert_status(503, Code::Unavailable);
}

#[needs(agones)]
#[tokio::test]
async fn a_backfill_s_key_finds_a_match_that_began_without_the_gateway_until_it_ends() {
    let eu = LiveCluster::start("agent-foreign").await;
    eu.add_fleet(lobbies("arena", 1, 50)).await;
    let (began, agent) = (eu.call().grpc().await, eu.agent(&[]).await);
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let keyed = |number: usize| gateway.call().header("idempotency-key", number.to_string());
    // Later backfills overwrite every label of the first.
    for number in 0..40 {
        let reply = seat(&any_seat(keyed(number), "arena"), number).grpc().await;
        assert_eq!(reply.server(), began.server());
    }
    assert_eq!(
        find(keyed(0), "", Via::Tonic).await.server(),
        began.server()
    );
    eu.delete("gameservers", began.server()).await;
    assert_eq!(find(keyed(0), "", Via::Tonic).await.code, Code::NotFound);
}
