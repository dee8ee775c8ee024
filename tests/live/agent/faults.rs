//! Dead copies, broken watches and an API server that does not answer.

use std::{collections::BTreeSet, time::Instant};

use super::*;

const REAPING: [&str; 2] = ["--players=list:players", "--grace=1s"];

async fn health(agent: &LiveAgent) -> Value {
    let check = agent
        .call()
        .path("/grpc.health.v1.Health/Check")
        .json(json!({}));
    check.via(Via::Grpcurl).await.json["status"].clone()
}

#[needs(agones)]
#[tokio::test]
async fn a_silent_watch_never_makes_it_say_no_server_or_miss_the_end_of_a_match() {
    let (eu, relay) = (
        LiveCluster::start("agent-silent").await,
        Relay::start().await,
    );
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent])]).await;
    let mut reply = gateway.call().grpc().await;
    let set_state = async |name: &str, state: &str| {
        // The agent's own checks must not have had time to notice.
        tokio::time::sleep(ms(100)).await;
        relay.silence_watches();
        eu.patch("gameservers", name, json!({"status": {"state": state}}))
            .await;
    };
    for round in 0..20 {
        // A slow API server is also slow to give a new watch the changes that it has missed.
        relay.delay(ms(if round < 10 { 0 } else { 60 }));
        set_state(reply.server(), "Ready").await;
        if round % 2 == 0 {
            let found = find(gateway.call(), &handle_of(&reply), Via::Tonic).await;
            found.assert_status(404, Code::NotFound);
        }
        reply = gateway.call().grpc().await;
        assert!(reply.is_allocated(), "round {round}: {reply:?}");
        gateway.call().grpc().await.assert_says(NO_SERVER);
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_server_can_be_had_the_moment_it_is_ready_and_is_listed_the_moment_it_is_taken() {
    let eu = LiveCluster::start("agent-moment").await;
    eu.add_fleet(lobbies("arena", 1, 4)).await;
    let (first, second) = (eu.agent(&[]).await, eu.agent(&[]).await);
    let gateway = gateway(&[eu.policy_for(&[&second])]).await;
    let (call, list) = (first.call(), gateway.call());
    for round in 0..300 {
        let reply = call.clone().grpc().await;
        assert!(reply.is_allocated(), "round {round}: {reply:?}");
        if round % 3 == 0 {
            let page = list_matches(list.clone(), "").await.json;
            assert_eq!(match_names(&page), [reply.server()], "round {round}");
        }
        let ready = json!({"status": {"state": "Ready"}});
        eu.patch("gameservers", reply.server(), ready).await;
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_busy_copy_gets_over_connections_that_have_died_silently() {
    let (eu, relay) = (LiveCluster::start("agent-dead").await, Relay::start().await);
    eu.add_fleet(lobbies("arena", 61, 4)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    // Each write that is held up opens another connection.
    relay.hold_answers();
    let (replies, ()) = tokio::join!(agent.call().burst(60), async {
        tokio::time::sleep(ms(1000)).await;
        relay.heal();
    });
    assert!(replies.iter().all(Reply::is_allocated), "{replies:?}");
    relay.silence();
    agent.until_ready(false).await;
    let recovery = tokio::time::timeout(ms(30_000), agent.until_ready(true)).await;
    recovery.expect("it tries one dead connection after another");
    agent.call().grpc().await.server();
}

#[needs(agones, grpcurl)]
#[tokio::test]
async fn while_its_view_is_stale_it_is_unhealthy_and_calls_go_elsewhere() {
    let (eu, us) = (
        LiveCluster::start("agent-stale").await,
        LiveCluster::start("agent-stale-us").await,
    );
    us.add_fleet(lobbies("arena", 1, 4)).await;
    let relay = Relay::start().await;
    let agent = eu.agent_behind(&relay, &[]).await;
    let gateway = gateway(&[eu.policy_for(&[&agent]), us.policy().priority(2)]).await;
    agent.call().grpc().await.assert_says(NO_SERVER);
    assert_eq!(health(&agent).await, "SERVING");

    relay.stall();
    let (at_once, ()) = tokio::join!(agent.call().rest(), eu.add_fleet(lobbies("arena", 1, 4)));
    at_once
        .assert_status(503, Code::Unavailable)
        .assert_says("stale");
    agent.until_ready(false).await;
    assert_eq!(health(&agent).await, "NOT_SERVING");
    assert_eq!(
        agent
            .metric(r#"allocgate_agent_current{namespace="agent-stale"}"#)
            .await,
        0.0
    );
    assert_eq!(gateway.call().rest().await.cluster(), us.name);
    let page = list_matches(gateway.call(), "").await.json;
    assert!(
        page["unanswered"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("stale"),
        "{page}"
    );

    relay.heal();
    agent.until_ready(true).await;
    assert_eq!(
        gateway
            .call()
            .header("allocgate-wait", "20s")
            .rest()
            .await
            .cluster(),
        eu.name
    );
}

#[needs(agones)]
#[tokio::test]
async fn a_write_whose_answer_is_lost_gives_one_server_and_one_room() {
    let (eu, relay) = (LiveCluster::start("agent-lost").await, Relay::start().await);
    eu.add_fleet(lobbies("other", 1, 50)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    let label = json!({"allocgate.dev/match": "other"});
    let other = agent
        .call()
        .field("metadata", json!({"labels": label}))
        .grpc()
        .await;
    let by_label = json!([{"gameServerState": "ALLOCATED", "matchLabels": label}]);
    let lookup = agent.call().field("gameServerSelectors", by_label);
    eu.add_fleet(lobbies("arena", 3, 50)).await;
    for round in 1..=3 {
        // These reads leave connections open, on which a write can go while answers are held.
        relay.hold_answers();
        tokio::join!(lookup.clone().burst(10), async {
            tokio::time::sleep(ms(500)).await;
            relay.heal();
        });
        relay.hold_answers();
        let call = tokio::spawn(seat(&any_seat(agent.call(), "arena"), round).grpc());
        eventually("the write", async || {
            eu.servers("Allocated")
                .await
                .iter()
                .map(rooms)
                .sum::<usize>()
                == round
        })
        .await;
        relay.cut();
        relay.heal();
        let reply = call.await.unwrap();
        eu.assert_allocated([&other, &reply]).await;
        assert_eq!(rooms(&eu.server(reply.server()).await.unwrap()), round);
        agent.until_ready(true).await;
    }
}

/// Half of the callers take whole servers and half take seats. Each retries under its key until it
/// is served, apart from a few without a key who hang up.
#[needs(agones, redis)]
#[tokio::test]
async fn under_load_and_faults_every_server_is_handed_over_once_or_reaped() {
    const CALLERS: usize = 300;
    let (eu, redis) = (
        LiveCluster::start("agent-chaos").await,
        Redis::start().await,
    );
    tokio::join!(
        eu.add_fleet(lobbies("duel", 190, 2)),
        eu.add_fleet(lobbies("lobby", 10, 40))
    );
    let relays = [Relay::start().await, Relay::start().await];
    let first = eu.agent_behind(&relays[0], &REAPING).await;
    let second = eu.agent_behind(&relays[1], &REAPING).await;
    let replicas = gateways(3, &[eu.policy_for(&[&first, &second])], &[&redis.flag()]).await;

    let duel = json!([{"matchLabels": {"agones.dev/fleet": "duel"}}]);
    let caller = async |number: usize| {
        tokio::time::sleep(ms(100 * number as u64)).await;
        let on = |replica: usize| match number % 2 {
            0 => replicas[replica % 3]
                .call()
                .field("gameServerSelectors", duel.clone()),
            _ => any_seat(replicas[replica % 3].call(), "lobby"),
        };
        let began = Instant::now();
        for tries in 0.. {
            let call =
                seat(&on(number + tries), number).header("idempotency-key", number.to_string());
            let reply = call.deadline(ms(3000)).grpc().await;
            assert!(
                reply.message != NO_SERVER && began.elapsed() < 2 * LIMIT,
                "{reply:?}"
            );
            if reply.is_allocated() {
                return reply;
            }
            tokio::time::sleep(ms(500)).await;
        }
        unreachable!()
    };
    // These are refused while their writes are held up, so their servers must be reaped.
    let impatient = async || {
        let call = replicas[0]
            .call()
            .field("gameServerSelectors", duel.clone());
        call.deadline(ms(300)).burst(4).await
    };
    let faults = async {
        let (mut first, mut second, mut replies) = (first, second, Vec::new());
        let pause = |time| tokio::time::sleep(ms(time));
        pause(2000).await;
        relays[0].hold_answers();
        replies.extend(impatient().await);
        first.signal("KILL");
        relays[0].heal();
        pause(2000).await;
        first = first.restart().await;
        relays[1].silence_watches();
        pause(2000).await;
        relays.iter().for_each(Relay::hold_answers);
        replies.extend(impatient().await);
        relays.iter().for_each(Relay::cut);
        relays.iter().for_each(Relay::heal);
        pause(3000).await;
        eu.agones.kubernetes.signal_api_server("STOP");
        replies.extend(impatient().await);
        pause(6000).await;
        eu.agones.kubernetes.signal_api_server("CONT");
        pause(4000).await;
        relays[0].stall();
        replies.extend(impatient().await);
        pause(2000).await;
        relays[0].heal();
        second.signal("TERM");
        assert!(second.exited().await.success());
        second = second.restart().await;
        (first, second, replies)
    };
    let (replies, (first, second, impatient)) =
        tokio::join!(join_all((0..CALLERS).map(caller)), faults);

    let whole = replies
        .iter()
        .step_by(2)
        .chain(impatient.iter().filter(|it| it.is_allocated()));
    let whole = Vec::from_iter(whole.map(Reply::server));
    assert_eq!(BTreeSet::from_iter(&whole).len(), whole.len());
    let handed_over = BTreeSet::from_iter(
        replies
            .iter()
            .map(Reply::server)
            .chain(whole)
            .map(String::from),
    );
    eventually("the other servers to be reaped", async || {
        eu.allocated().await == handed_over
    })
    .await;
    for server in eu.servers("Allocated").await {
        let sent_here = (0..CALLERS).filter(|number| replies[*number].server() == name_of(&server));
        let sent_here = BTreeSet::from_iter(sent_here.map(|number| number.to_string()));
        assert_eq!(
            (rooms(&server), BTreeSet::from_iter(players(&server))),
            (sent_here.len(), sent_here)
        );
    }
    let mut recovered = 0.0;
    for replica in &replicas {
        recovered += replica
            .metric("allocgate_unknown_outcomes_total", "result=recovered")
            .await;
    }
    let reaped = [first, second].map(|agent| agent.logged("deleted a GameServer").len());
    eprintln!("{recovered} recovered, {reaped:?} reaped");
    assert!(recovered > 0.0, "the faults lost no answer");
}
