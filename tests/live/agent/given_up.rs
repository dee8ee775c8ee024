//! A server that has been given up or has ended is not handed to anyone, even just afterwards.

use tokio::time::sleep;

use super::*;

const KEY: &str = "idempotency-key";

#[needs(agones)]
#[tokio::test]
async fn a_player_whose_party_was_too_large_does_not_get_the_party_s_server() {
    let (eu, relay) = (LiveCluster::start("agent-cut").await, Relay::start().await);
    eu.add_fleet(lobbies("arena", 4, 2)).await;
    let agent = eu.agent_behind(&relay, &[]).await;
    relay.delay(ms(20));
    for (policy, first) in [(eu.policy_for(&[&agent]), "ana"), (eu.policy(), "di")] {
        let gateway = Gateway::start(&[policy]).await;
        let adding = |players: &[&str]| {
            (gateway.call()).field("lists", json!({"players": {"addValues": players}}))
        };
        let too_large = adding(&[first, "bo", "cy"]).grpc().await;
        too_large.assert_status(409, Code::FailedPrecondition);

        let own_match = json!({"players": {"containsValue": first}});
        let selectors = json!([{"gameServerState": "ALLOCATED", "lists": own_match}, {}]);
        let alone = adding(&[first]).field("gameServerSelectors", selectors);
        let alone = alone.grpc().await;
        assert_eq!(alone.json["lists"]["players"]["values"], json!([first]));
    }
    let servers = eu.servers("Allocated").await;
    assert_eq!(servers.iter().filter(|it| is_orphaned(it)).count(), 2);
}

#[needs(agones)]
#[tokio::test]
async fn a_release_is_carried_out_by_the_other_copy_if_one_dies() {
    let eu = LiveCluster::start("agent-release-dies").await;
    eu.add_fleet(lobbies("arena", 12, 4)).await;
    let (dying, other) = tokio::join!(eu.agent(&[]), eu.agent(&[]));
    let gateway = gateway(&[eu.policy_for(&[&dying, &other])]).await;
    let matches = join_all((0..12).map(|_| gateway.call().grpc())).await;

    dying.signal("STOP");
    let release_and_read = async |began: &Reply| {
        let released = release(gateway.call(), &handle_of(began), Via::Tonic).await;
        let server = eu.server(began.server()).await.unwrap();
        (released.code, is_orphaned(&server))
    };
    let kill = async {
        sleep(ms(300)).await;
        dying.signal("KILL");
    };
    let (results, ()) = tokio::join!(join_all(matches.iter().map(release_and_read)), kill);
    assert_eq!(results, [(Code::Ok, true); 12]);
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_replay_is_checked_before_the_first_health_check_and_although_a_copy_dies() {
    let (eu, redis) = (
        LiveCluster::start("agent-replay").await,
        Redis::start().await,
    );
    eu.add_fleet(lobbies("arena", 12, 4)).await;
    let (dying, other) = tokio::join!(eu.agent(&[]), eu.agent(&[]));
    let policies = [eu.policy_for(&[&dying, &other])];
    let mut gateway = gateways(1, &policies, &[&redis.flag()]).await.remove(0);
    let call_all = |gateway: &Gateway| {
        join_all((0..12).map(|key| gateway.call().header(KEY, key.to_string()).grpc()))
    };
    let mut replies = call_all(&gateway).await;

    for has_restarted in [true, false] {
        for reply in &replies {
            let ready = json!({"status": {"state": "Ready"}});
            eu.patch("gameservers", reply.server(), ready).await;
        }
        dying.signal("STOP");
        if has_restarted {
            other.signal("STOP");
            gateway = gateway.restart().await;
        }
        let go_on = async {
            sleep(ms(300)).await;
            dying.signal(if has_restarted { "CONT" } else { "KILL" });
            other.signal("CONT");
        };
        (replies, ()) = tokio::join!(call_all(&gateway), go_on);
        let replayed = replies
            .iter()
            .filter_map(|it| it.header("allocgate-replayed"));
        assert_eq!(replayed.count(), 0, "{has_restarted}");
    }
}
