//! Many calls for few servers.

use std::collections::BTreeSet;

use super::*;

#[needs(agones)]
#[tokio::test]
async fn a_crowd_packs_tightly_through_three_replicas_and_two_copies() {
    let (eu, cloud) = (
        LiveCluster::start("agent-crowd").await,
        LiveCluster::start("agent-crowd-cloud").await,
    );
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    let policies = [
        eu.policy_for(&[&first, &second]),
        cloud.policy().priority(2),
    ];
    let replicas = gateways(3, &policies, &[]).await;
    // The players come within two seconds, then all at once, and then for small matches.
    for (name, seats, servers, spread, used) in [
        ("a", 50, 10, 2000, 2),
        ("b", 50, 6, 0, 2),
        ("c", 4, 20, 0, 15),
    ] {
        tokio::join!(
            eu.add_fleet(lobbies(name, servers, seats)),
            cloud.add_fleet(lobbies(name, 2, seats))
        );
        let player = async |number: usize| {
            tokio::time::sleep(ms(spread * number as u64 / 60)).await;
            seat(&any_seat(replicas[number % 3].call(), name), number)
                .grpc()
                .await
        };
        let replies = join_all((0..60).map(player)).await;
        let names = BTreeSet::from_iter(replies.iter().map(Reply::server));
        assert!(
            replies
                .iter()
                .all(|reply| reply.cluster() == eu.name && reply.attempts() == 1)
        );
        assert_eq!(names.len(), used, "fleet {name}");
        for server in names {
            let sent_here = (0..60).filter(|number| replies[*number].server() == server);
            let (stored, sent_here) = (eu.server(server).await.unwrap(), Vec::from_iter(sent_here));
            let listed = BTreeSet::from_iter(players(&stored).iter().map(|it| it.parse().unwrap()));
            assert_eq!(
                (Vec::from_iter(listed), rooms(&stored)),
                (sent_here.clone(), sent_here.len())
            );
            // Only the call that began the match has its handle.
            let handles = Vec::from_iter(
                sent_here
                    .iter()
                    .filter_map(|it| replies[*it].header(HANDLE)),
            );
            assert_eq!(handles.len(), 1);
            assert_eq!(
                find(replicas[0].call(), handles[0], Via::Tonic)
                    .await
                    .server(),
                server
            );
        }
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_crowd_that_prefers_open_matches_opens_one_lobby() {
    let eu = LiveCluster::start("agent-crowd-prefers").await;
    eu.add_fleet(lobbies("arena", 4, 50)).await;
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    let replicas = gateways(3, &[eu.policy_for(&[&first, &second])], &[]).await;
    let player = |number: usize| {
        let call = any_seat(replicas[number % 3].call(), "arena");
        seat(&call.header("allocgate-prefer", "selectors"), number).grpc()
    };
    let replies = join_all((0..24).map(player)).await;
    assert_eq!(
        BTreeSet::from_iter(replies.iter().map(Reply::server)).len(),
        1
    );
}

#[needs(agones)]
#[tokio::test]
async fn a_returning_player_gets_their_full_match_while_newcomers_wait_or_go_elsewhere() {
    let (eu, cloud) = (
        LiveCluster::start("returning").await,
        LiveCluster::start("returning-cloud").await,
    );
    tokio::join!(
        eu.add_fleet(lobbies("arena", 1, 1)),
        cloud.add_fleet(lobbies("arena", 1, 50))
    );
    let (agent, cloud_agent) = (eu.agent(&[]).await, cloud.agent(&[]).await);
    let player = |gateway: &Gateway, name: &str| {
        let selectors = json!([{"gameServerState": "ALLOCATED"}, {}]);
        let call = gateway.call().field("gameServerSelectors", selectors);
        call.field("lists", json!({"players": {"addValues": [name]}}))
    };
    for own in [eu.policy_for(&[&agent]), eu.policy()] {
        let gateway = Gateway::start(std::slice::from_ref(&own)).await;
        let began = player(&gateway, "ana").grpc().await;
        let waiting = async |name, after| {
            tokio::time::sleep(ms(after)).await;
            let call = player(&gateway, name).header("allocgate-wait", "6s");
            call.grpc().await
        };
        let newcomers = join_all(["bo", "cy", "di", "ed"].map(|name| waiting(name, 0)));
        let (refused, back) = tokio::join!(newcomers, waiting("ana", 2000));
        assert!(!refused.iter().any(Reply::is_allocated));
        assert_eq!((back.server(), back.attempts()), (began.server(), 1));

        let next_tier = cloud.policy_for(&[&cloud_agent]).priority(2);
        gateway.set_policies(&[own, next_tier]).await;
        for name in ["bo", "cy", "di"] {
            assert_eq!(player(&gateway, name).grpc().await.cluster(), cloud.name);
            assert_eq!(
                player(&gateway, "ana").grpc().await.server(),
                began.server()
            );
        }
    }
}

#[needs(agones)]
#[tokio::test]
async fn joins_share_writes_and_only_those_without_a_seat_are_refused() {
    let eu = LiveCluster::start("agent-joins").await;
    eu.add_fleet(lobbies("arena", 2, 100)).await;
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    let replicas = gateways(3, &[eu.policy_for(&[&first, &second])], &[]).await;
    let began = replicas[0].call().grpc().await;
    let join = |number: usize| {
        seat(
            &replicas[number % 3]
                .call()
                .header(HANDLE, handle_of(&began)),
            number,
        )
    };

    let replies = join_all((0..120).map(|number| join(number).grpc())).await;
    let (seated, refused): (Vec<_>, Vec<_>) =
        (0..120).partition(|number| replies[*number].is_allocated());
    for number in &refused {
        replies[*number]
            .assert_status(409, Code::FailedPrecondition)
            .assert_says("holds 100 of 100");
    }
    let stored = eu.server(began.server()).await.unwrap();
    let listed = BTreeSet::from_iter(players(&stored).iter().map(|it| it.parse().unwrap()));
    assert_eq!(
        (Vec::from_iter(listed), rooms(&stored), refused.len()),
        (seated.clone(), 100, 20)
    );
    let writes = first.metric(WRITES).await + second.metric(WRITES).await;
    assert!(writes < 80.0, "{writes} writes");
    // A player who is listed needs no seat.
    assert_eq!(join(seated[0]).grpc().await.server(), began.server());
    assert_eq!(eu.allocated().await.len(), 1);
}

#[needs(agones)]
#[tokio::test]
async fn a_game_sees_the_metadata_of_every_session() {
    let eu = LiveCluster::start("agent-sessions").await;
    eu.add_fleet(lobbies("arena", 1, 100)).await;
    let agent = eu.agent(&[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let version = eu.servers("Ready").await[0]["metadata"]["resourceVersion"].clone();
    let session = |number: usize| {
        let metadata = json!({"annotations": {"session": number.to_string()}});
        seat(&any_seat(gateway.call(), "arena"), number)
            .field("metadata", metadata)
            .grpc()
    };
    for (number, reply) in join_all((0..30).map(session)).await.iter().enumerate() {
        assert_eq!(
            reply.json["metadata"]["annotations"]["session"],
            number.to_string()
        );
    }
    let (path, version) = (eu.path("gameservers"), version.as_str().unwrap());
    let watch = http::Request::get(format!(
        "{path}?watch=true&timeoutSeconds=1&resourceVersion={version}"
    ));
    let changes = eu
        .api
        .0
        .request_text(watch.body(Vec::new()).unwrap())
        .await
        .unwrap();
    let sessions = changes.lines().map(|line| {
        let change: Value = serde_json::from_str(line).unwrap();
        change["object"]["metadata"]["annotations"]["session"].to_string()
    });
    assert_eq!(BTreeSet::from_iter(sessions).len(), 30);
}

#[needs(agones)]
#[tokio::test]
async fn past_the_api_servers_rate_a_player_has_the_one_seat_that_was_answered_or_none() {
    let (eu, cloud, relay) = (
        LiveCluster::start("agent-rate").await,
        LiveCluster::start("agent-rate-cloud").await,
        Relay::start().await,
    );
    let (slow, quick) = (eu.agent_behind(&relay, &[]).await, cloud.agent(&[]).await);
    let policies = [
        eu.policy_for(&[&slow]),
        cloud.policy_for(&[&quick]).priority(2),
    ];
    let replicas = gateways(3, &policies, &[]).await;
    // The one lobby can be written some twenty times before a call's deadline.
    cloud.add_fleet(lobbies("spills", 2, 100)).await;
    // Each case has its fleet, and its calls' deadline and wait.
    for (name, deadline, wait) in [
        ("spills", 3000, "0"),
        ("stays", 3000, "0"),
        ("cut", 3000, "20s"),
        ("waits", 30_000, "1s"),
    ] {
        let can_spill = name == "spills";
        eu.add_fleet(lobbies(name, 1, 100)).await;
        relay.delay(ms(50));
        let player = async |number: usize| {
            tokio::time::sleep(ms(20 * number as u64)).await;
            let metadata = json!({"annotations": {"session": number.to_string()}});
            let call = seat(&any_seat(replicas[number % 3].call(), name), number);
            call.field("metadata", metadata)
                .header("allocgate-wait", wait)
                .deadline(ms(deadline))
                .grpc()
                .await
        };
        let replies = join_all((0..60).map(player)).await;
        tokio::time::sleep(ms(1000)).await;
        relay.delay(ms(0));

        let mut servers = [
            eu.servers("Allocated").await,
            cloud.servers("Allocated").await,
        ]
        .concat();
        servers.retain(|server| name_of(server).starts_with(name));
        for (number, reply) in replies.iter().enumerate() {
            let seats = servers
                .iter()
                .filter(|it| players(it).contains(&number.to_string()));
            let answered = reply.is_allocated().then(|| reply.server());
            assert_eq!(
                Vec::from_iter(seats.map(name_of)),
                Vec::from_iter(answered),
                "{reply:?}"
            );
            if !reply.is_allocated() {
                assert!(!can_spill && deadline == 3000, "{reply:?}");
                reply
                    .assert_status(503, Code::Unavailable)
                    .assert_says("too busy");
            }
        }
        let in_eu = replies
            .iter()
            .filter(|it| it.is_allocated() && it.cluster() == eu.name);
        // A call that has nowhere else to go comes back, which is its third attempt.
        let has_come_back = in_eu.clone().any(|reply| reply.attempts() >= 3);
        assert!(wait != "0" || has_come_back != can_spill, "fleet {name}");
        let expected = if name == "waits" { 60..61 } else { 5..55 };
        assert!(expected.contains(&in_eu.count()), "fleet {name}");
    }
}

#[needs(agones)]
#[tokio::test]
async fn two_copies_the_allocator_and_the_game_give_no_server_or_seat_twice() {
    let eu = LiveCluster::start_with("agent-writers", &["--allocation-batch-wait-time=5ms"]).await;
    tokio::join!(
        eu.add_fleet(lobbies("duel", 60, 2)),
        eu.add_fleet(lobbies("lobby", 1, 150))
    );
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    let ways = [first.call(), second.call(), eu.call()];

    let duel = json!([{"matchLabels": {"agones.dev/fleet": "duel"}}]);
    let calls = (0..90).map(|number| {
        ways[number % 3]
            .clone()
            .field("gameServerSelectors", duel.clone())
    });
    let replies = join_all(calls.map(Call::grpc)).await;
    let served = Vec::from_iter(replies.iter().filter(|reply| reply.is_allocated()));
    assert_eq!(served.len(), 60);
    eu.assert_allocated(served).await;
    for (number, reply) in replies
        .iter()
        .enumerate()
        .filter(|(number, _)| number % 3 < 2)
    {
        assert!(
            reply.is_allocated() || reply.message == NO_SERVER,
            "call {number}: {reply:?}"
        );
    }

    let lobby = seat(&any_seat(first.call(), "lobby"), "host")
        .grpc()
        .await
        .server()
        .to_owned();
    let sdk = eu.sdk(&lobby).await;
    let game = async {
        for number in 0..3 {
            sdk.add_value("players", &format!("walk-in-{number}")).await;
        }
    };
    let player = async |number: usize| {
        tokio::time::sleep(ms(30 * number as u64)).await;
        seat(&any_seat(ways[number % 3].clone(), "lobby"), number)
            .grpc()
            .await
    };
    let (replies, ()) = tokio::join!(join_all((0..120).map(player)), game);
    let mut expected =
        BTreeSet::from(["host", "walk-in-0", "walk-in-1", "walk-in-2"].map(String::from));
    for (number, reply) in replies.iter().enumerate() {
        // Agones's allocator may give up on a server that others keep writing.
        assert!(
            reply.is_allocated() || number % 3 == 2,
            "call {number}: {reply:?}"
        );
        expected.extend(reply.is_allocated().then(|| number.to_string()));
    }
    let stored = eu.server(&lobby).await.unwrap();
    assert_eq!(rooms(&stored), expected.len() - 3);
    assert_eq!(BTreeSet::from_iter(players(&stored)), expected);
}

#[needs(agones)]
#[tokio::test]
async fn an_attempt_happens_once_on_a_busy_server_whichever_copy_is_asked() {
    let eu = LiveCluster::start("agent-once").await;
    eu.add_fleet(lobbies("arena", 1, 10)).await;
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    // The clones of a call share its connection, once it has one.
    let (first, second) = (first.call(), second.call());
    let server = first.clone().grpc().await.server().to_owned();
    second.clone().grpc().await.assert_says(NO_SERVER);
    let room = |agent: &Call, stamp: &str| {
        let call = agent.clone().field(
            "gameServerSelectors",
            json!([{"gameServerState": "ALLOCATED"}]),
        );
        let call = call.field(
            "counters",
            json!({"rooms": {"action": "Increment", "amount": 1}}),
        );
        call.field("metadata", json!({"labels": {ATTEMPT_LABEL: stamp}}))
            .grpc()
    };
    let assert_served = |replies: Vec<Reply>| {
        replies
            .iter()
            .for_each(|reply| assert_eq!(reply.server(), server))
    };
    let stamps = Vec::from_iter((0..300).map(|number| format!("{number:032x}")));
    for _ in 0..2 {
        let twice = stamps
            .iter()
            .flat_map(|stamp| [room(&first, stamp), room(&second, stamp)]);
        assert_served(join_all(twice).await);
        assert_eq!(rooms(&eu.server(&server).await.unwrap()), 300);
    }

    // What the server keeps is bounded. A lookup from before that is told so, and not "no server".
    let stamp = allocgate_api::Stamp::for_sharing(0).to_string();
    let by = |label: &str| json!({"gameServerState": "ALLOCATED", "matchLabels": {label: stamp}});
    let lookup = second.clone().field(
        "gameServerSelectors",
        json!([by(ATTEMPT_LABEL), by("allocgate.dev/share-0")]),
    );
    lookup.clone().grpc().await.assert_says(NO_SERVER);
    room(&first, &stamp).await.server();
    let others = |from: usize| {
        join_all((from..from + 1000).map(|number| room(&first, &format!("{number:032x}"))))
    };
    assert_served(others(1000).await);
    assert_eq!(lookup.clone().grpc().await.server(), server);
    assert_served(others(2000).await);
    lookup
        .grpc()
        .await
        .assert_status(503, Code::Unavailable)
        .assert_says("may have happened");
    let stored = eu.server(&server).await.unwrap();
    let receipts = stored["metadata"]["annotations"]["allocgate.dev/receipts"]
        .as_str()
        .unwrap();
    assert_eq!((rooms(&stored), receipts.len() / 1024), (2301, 16));
}
