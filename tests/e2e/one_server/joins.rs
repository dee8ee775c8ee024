//! A join is applied whole or not at all.

use futures_util::future::join_all;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};

use super::*;

/// One match on a server with four seats, of which `ana` and `bo` have two.
async fn lobby(batch: Duration) -> (Cluster, Gateway, String) {
    let eu = Cluster::start_with("eu", 0, |settings| {
        let fleet = Fleet::new("eu", 2)
            .list("players", 4)
            .counter("seats", 2, 4);
        (settings.fleets, settings.batch_delay) = (vec![fleet], batch);
    });
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = gateway.call().json(adding(&["ana", "bo"])).grpc().await;
    let handle = handle_of(&first);
    (eu, gateway, handle)
}

fn adding(players: &[&str]) -> Value {
    json!({"lists": {"players": {"addValues": players}}})
}

fn seats(action: &str, amount: u32) -> Value {
    json!({"counters": {"seats": {"action": action, "amount": amount}}})
}

fn join(gateway: &Gateway, handle: &str, body: Value) -> Call {
    gateway.call().json(body).header(HANDLE, handle)
}

fn state(eu: &Cluster) -> (String, i64) {
    let [server] = &eu.allocated()[..] else {
        panic!("a join took another server");
    };
    let players = server.lists["players"].values.join(" ");
    (players, server.counters["seats"].count)
}

#[needs(curl)]
#[tokio::test]
async fn a_join_that_does_not_fit_gets_409_and_changes_nothing() {
    let mut both = adding(&["cy"]);
    both["counters"] = seats("Increment", 3)["counters"].take();
    let cases = [
        (
            adding(&["cy", "di", "ed"]),
            r#"list "players" holds 2 of 4"#,
        ),
        (seats("Increment", 3), r#"counter "seats" holds 2 of 4"#),
        (seats("Decrement", 3), r#"counter "seats" is at 2"#),
        (both, r#"counter "seats""#),
        (
            json!({"lists": {"player": {"addValues": ["cy"]}}}),
            r#"list "player" is not on"#,
        ),
        (
            json!({"lists": {"players": {"addValues": ["cy"], "capacity": 2}}}),
            "holds 2 of 2",
        ),
        (
            json!({"counters": {"seats": {"capacity": 1}}}),
            "holds 2, which is more than a capacity of 1",
        ),
    ];
    let check = async |(body, message): (Value, &str)| {
        let (eu, gateway, handle) = lobby(ms(0)).await;
        let call = join(&gateway, &handle, body).header(KEY, "late");
        for via in Via::BOTH {
            (call.clone().via(via).await)
                .assert_status(409, Code::FailedPrecondition)
                .assert_says(message);
        }
        assert_eq!(state(&eu), ("ana bo".into(), 2));
        // The server is still its first caller's alone.
        let released = release(gateway.call(), &handle, Via::Tonic).await;
        assert_eq!(released.code, Code::Ok);
    };
    join_all(cases.map(check)).await;
}

#[tokio::test]
async fn players_who_are_listed_need_no_seat_and_a_new_capacity_counts() {
    let (eu, gateway, handle) = lobby(ms(0)).await;
    let wider = json!({"lists": {"players": {"addValues": ["ed"], "capacity": 5}}});
    for (body, players, count) in [
        (adding(&["ana", "bo", "cy", "cy", "di"]), "ana bo cy di", 2),
        (adding(&["di", "ana"]), "ana bo cy di", 2),
        (wider, "ana bo cy di ed", 2),
        (seats("Increment", 2), "ana bo cy di ed", 4),
        (seats("Decrement", 4), "ana bo cy di ed", 0),
    ] {
        join(&gateway, &handle, body).grpc().await.server();
        assert_eq!(state(&eu), (players.into(), count));
    }
    for invalid in [
        json!({"counters": {"seats": {"action": "Increment", "amount": -1}}}),
        seats("increment", 1),
        json!({"lists": {"players": {"addValues": ["flo"], "capacity": 2000}}}),
    ] {
        (join(&gateway, &handle, invalid).grpc().await).assert_status(400, Code::InvalidArgument);
    }
}

/// Starts a join that widens the lobby to five, and returns once the cluster is holding it.
async fn held_join(eu: &Cluster, gateway: &Gateway, handle: &str) -> JoinHandle<Reply> {
    eu.fail_next(1, Fault::HoldInQueue);
    let body = json!({"lists": {"players": {"addValues": ["cy"], "capacity": 5}}});
    let held = tokio::spawn(join(gateway, handle, body).grpc());
    wait_for_requests(eu, 2).await;
    held
}

#[tokio::test]
async fn a_join_that_sets_a_capacity_drops_nobody_whom_another_replica_has_just_added() {
    let (eu, gateway, handle) = lobby(ms(0)).await;
    let other = Gateway::start(&[eu.policy()]).await;
    let held = held_join(&eu, &gateway, &handle).await;
    let wider = json!({"lists": {"players": {"addValues": ["a", "b", "c", "d"], "capacity": 8}}});
    join(&other, &handle, wider).grpc().await.server();
    eu.release();
    (held.await.unwrap())
        .assert_status(409, Code::FailedPrecondition)
        .assert_says("holds 6, which is more than a capacity of 5");
    assert_eq!(state(&eu).0, "ana bo a b c d");
}

#[tokio::test]
async fn a_listed_player_who_leaves_during_a_join_is_seated_again_or_the_join_gets_409() {
    for (party, meanwhile, code, after) in [
        (&["ana"][..], "bo", Code::Ok, "bo ana"),
        (&["ana"], "bo x y z", Code::FailedPrecondition, "bo x y z"),
        (&["bo", "cy", "ana"], "ana", Code::Ok, "ana cy bo"),
    ] {
        let (eu, gateway, handle) = lobby(ms(0)).await;
        eu.fail_next(1, Fault::HoldInQueue);
        // A join that names a capacity looks at the server first.
        let body = json!({"lists": {"players": {"addValues": party, "capacity": 4}}});
        let held = tokio::spawn(join(&gateway, &handle, body).grpc());
        wait_for_requests(&eu, 2).await;
        eu.edit_server(&eu.allocated()[0].name, |server| {
            let values = meanwhile.split(' ').map(String::from).collect();
            server.lists.get_mut("players").unwrap().values = values;
        });
        eu.release();
        assert_eq!((held.await.unwrap().code, &*state(&eu).0), (code, after));
    }
}

#[tokio::test]
async fn a_join_is_told_if_a_capacity_that_the_game_set_meanwhile_left_it_out() {
    let (eu, gateway, handle) = lobby(ms(0)).await;
    let held = held_join(&eu, &gateway, &handle).await;
    eu.edit_server(&eu.allocated()[0].name, |server| {
        let players = server.lists.get_mut("players").unwrap();
        players.capacity = 8;
        players.values.extend(["a", "b", "c"].map(String::from));
    });
    eu.release();
    (held.await.unwrap())
        .assert_status(409, Code::FailedPrecondition)
        .assert_says("left 1 out");
}

#[tokio::test]
async fn a_retry_of_the_join_that_took_the_last_seats_is_not_told_that_they_are_gone() {
    let (eu, gateway, handle) = lobby(ms(0)).await;
    let call = join(&gateway, &handle, seats("Increment", 2)).header(KEY, "late");
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    assert!(!call.clone().grpc().await.is_allocated());
    eu.heal();
    assert_eq!(call.grpc().await.header("allocgate-replayed"), Some("true"));
    assert_eq!(state(&eu).1, 4);
}

#[tokio::test]
async fn at_agones_pace_a_crowd_on_three_replicas_gets_exactly_the_free_seats() {
    let (eu, first, handle) = lobby(ms(500)).await;
    let policies = [eu.policy()];
    let (second, third) = tokio::join!(Gateway::start(&policies), Gateway::start(&policies));
    let replicas = [first, second, third];
    let crowd = (0..60).map(async |number| {
        let party = [format!("p{number}"), format!("q{number}")];
        let body = adding(&[&party[0], &party[1]]);
        (
            party,
            join(&replicas[number % 3], &handle, body).grpc().await,
        )
    });
    let replies = join_all(crowd).await.into_iter();
    let (joined, refused): (Vec<_>, _) = replies.partition(|(_, reply)| reply.is_allocated());
    assert_eq!(joined.len(), 1);
    assert_eq!(state(&eu).0, format!("ana bo {}", joined[0].0.join(" ")));
    for (_, reply) in refused {
        reply.assert_status(409, Code::FailedPrecondition);
    }
}

#[tokio::test]
async fn a_join_goes_to_a_cluster_s_new_endpoint_long_after_the_old_one_has_stopped() {
    let eu = Cluster::start("eu", 1);
    let (old, to) = (ReservedPort::default(), eu.address());
    let listener = TcpListener::bind(old.address).await.unwrap();
    let relay = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut near, _)) = listener.accept().await {
            connections.spawn(async move {
                copy_bidirectional(&mut near, &mut TcpStream::connect(to).await?).await
            });
        }
    });
    let gateway = Gateway::start(&[Policy::new("eu", &[&old.address.to_string()])]).await;
    let began = gateway.call().grpc().await;
    gateway.set_policies(&[eu.policy()]).await;
    relay.abort();
    // An endpoint that has left the policies is checked for three seconds, and then forgotten.
    tokio::time::sleep(ms(4500)).await;
    let joined = join(&gateway, &handle_of(&began), json!({})).grpc().await;
    assert_eq!(joined.server(), began.server());
}

#[tokio::test]
async fn a_join_reaches_its_match_after_the_cluster_s_name_has_gone_to_another_cluster_s_agent() {
    let (eu, gateway, handle) = lobby(ms(0)).await;
    let other = Cluster::start_with("eu", 1, |settings| settings.agent = true);
    gateway.set_policies(&[other.policy()]).await;
    gateway.until_agent_is_noticed().await;
    let joined = join(&gateway, &handle, adding(&["cy"])).grpc().await;
    assert!(joined.is_allocated(), "{joined:?}");
    assert_eq!(state(&eu).0, "ana bo cy");
}

#[tokio::test]
async fn finds_still_take_turns_at_the_allocator_after_its_name_has_gone_to_another_agent() {
    let (_eu, gateway, handle) = lobby(ms(300)).await;
    let other = Cluster::start_with("eu", 1, |settings| settings.agent = true);
    gateway.set_policies(&[other.policy()]).await;
    gateway.until_agent_is_noticed().await;
    for found in join_all((0..30).map(|_| find(gateway.call(), &handle, Via::Tonic))).await {
        assert!(found.is_allocated(), "{found:?}");
    }
}
