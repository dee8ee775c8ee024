//! Joins, backfills and the end of a match, through three replicas that share a Redis.

use futures_util::future::join_all;

use crate::{harness::*, support::*};

const MATCH_LABEL: &str = "allocgate.dev/match";

fn lobby(replicas: usize) -> Value {
    let spec =
        json!({"lists": {"players": {"capacity": 5}}, "counters": {"seats": {"capacity": 3}}});
    fleet("arena", replicas, spec)
}

fn adding(gateway: &Gateway, players: &[&str]) -> Call {
    (gateway.call()).field("lists", json!({"players": {"addValues": players}}))
}

fn backfill(gateway: &Gateway) -> Call {
    let either = json!([{"gameServerState": "ALLOCATED"}, {"gameServerState": "READY"}]);
    gateway.call().field("gameServerSelectors", either)
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_join_is_applied_whole_or_refused() {
    let (eu, redis) = tokio::join!(LiveCluster::start("joins"), Redis::start());
    eu.add_fleet(lobby(2)).await;
    let gateways = eu.replicas(&redis).await;
    let first = adding(&gateways[0], &["ana", "bo"]).rest().await;
    let (name, handle) = (first.server(), handle_of(&first));
    let began = eu.server(name).await.unwrap()["metadata"]["labels"][MATCH_LABEL].clone();
    let status = async || eu.server(name).await.unwrap()["status"].take();

    let crowd = (0..12).map(async |number| {
        let party = [format!("p{number}"), format!("q{number}")];
        let call = adding(&gateways[number % 3], &[&party[0], &party[1]]);
        (party, call.header(HANDLE, &handle).grpc().await)
    });
    let replies = join_all(crowd).await.into_iter();
    let (joined, refused): (Vec<_>, _) = replies.partition(|(_, reply)| reply.is_allocated());
    for (_, reply) in refused {
        (reply.assert_status(409, Code::FailedPrecondition)).assert_says(r#"list "players""#);
    }
    let [([p, q], _)] = &joined[..] else {
        panic!("{joined:?}");
    };
    assert_eq!(
        status().await["lists"]["players"]["values"],
        json!(["ana", "bo", p, q])
    );

    let seats = |amount: u32| json!({"seats": {"action": "Increment", "amount": amount}});
    let join = |players| adding(&gateways[1], players).header(HANDLE, &handle);
    (join(&["cy"]).field("counters", seats(4)).rest().await)
        .assert_status(409, Code::FailedPrecondition)
        .assert_says(r#"counter "seats""#);
    assert_eq!(status().await["lists"]["players"]["values"][4], Value::Null);
    // Only one of these three needs a seat, and then neither does.
    join(&["ana", "bo", "cy"])
        .field("counters", seats(3))
        .rest()
        .await
        .server();
    join(&["cy", "ana"]).rest().await.server();
    let end = eu.server(name).await.unwrap();
    assert_eq!(
        end["status"]["lists"]["players"]["values"],
        json!(["ana", "bo", p, q, "cy"])
    );
    assert_eq!(end["status"]["counters"]["seats"]["count"], 3);
    assert_eq!(end["metadata"]["labels"][MATCH_LABEL], began);
    assert_eq!(eu.servers("Allocated").await.len(), 1);
}

#[needs(agones, redis)]
#[tokio::test]
async fn of_joins_that_each_make_the_same_room_only_one_is_applied() {
    let (eu, redis) = tokio::join!(LiveCluster::start("resizes"), Redis::start());
    eu.add_fleet(lobby(1)).await;
    let gateways = eu.replicas(&redis).await;
    let first = adding(&gateways[0], &["a", "b", "c", "d", "e"])
        .rest()
        .await;

    let joins = gateways.iter().enumerate().map(async |(number, gateway)| {
        let party = [format!("p{number}"), format!("q{number}")];
        let action = json!({"players": {"capacity": 8, "addValues": party}});
        let call = gateway.call().field("lists", action);
        (party, call.header(HANDLE, handle_of(&first)).grpc().await)
    });
    let replies = join_all(joins).await.into_iter();
    let (joined, refused): (Vec<_>, _) = replies.partition(|(_, reply)| reply.is_allocated());
    for (_, reply) in refused {
        (reply.assert_status(409, Code::FailedPrecondition)).assert_says("holds 7 of 8");
    }
    let [([p, q], _)] = &joined[..] else {
        panic!("{joined:?}");
    };
    assert_eq!(
        eu.server(first.server()).await.unwrap()["status"]["lists"]["players"],
        json!({"capacity": 8, "values": ["a", "b", "c", "d", "e", p, q]})
    );
}

#[needs(agones)]
#[tokio::test]
async fn a_backfill_goes_where_its_whole_party_fits() {
    let eu = LiveCluster::start("parties").await;
    eu.add_fleet(lobby(3)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let send = async |players: &[&str], conditions: Value| {
        let running = json!({"gameServerState": "ALLOCATED", "lists": {"players": conditions}});
        let selectors = json!([running, {"gameServerState": "READY"}]);
        (adding(&gateway, players)
            .field("gameServerSelectors", selectors)
            .rest())
        .await
    };
    let one_seat = || json!({"minAvailable": 1});
    let first = send(&["a", "b", "c", "d"], one_seat()).await;
    // The first match has one free seat, so one party gets a Ready server and the next follows it.
    let second = send(&["e", "f"], one_seat()).await;
    assert_ne!(second.server(), first.server());
    assert_eq!(send(&["g", "h"], json!({})).await.server(), second.server());
    // Only "i" needs a seat, and then the full match still takes a player whom it lists.
    let with_a = json!({"containsValue": "a"});
    assert_eq!(send(&["a", "i"], with_a).await.server(), first.server());
    assert_eq!(send(&["b"], json!({})).await.server(), first.server());
    // No match can have two free seats and at most one, and Agones must not call that invalid.
    let third = send(&["j", "k"], json!({"maxAvailable": 1})).await;

    let seats = async |action: &str, amount: u32| {
        let action = json!({"seats": {"action": action, "amount": amount}});
        backfill(&gateway).field("counters", action).rest().await
    };
    (seats("Increment", 4).await).assert_status(429, Code::ResourceExhausted);
    let counted = seats("Increment", 2).await;
    (seats("Decrement", 3).await).assert_status(429, Code::ResourceExhausted);
    assert_eq!(seats("Decrement", 2).await.server(), counted.server());

    for (reply, players) in [
        (first, json!(["a", "b", "c", "d", "i"])),
        (second, json!(["e", "f", "g", "h"])),
        (third, json!(["j", "k"])),
    ] {
        let status = eu.server(reply.server()).await.unwrap()["status"].take();
        assert_eq!(status["lists"]["players"]["values"], players);
        assert_eq!(status["counters"]["seats"]["count"], 0);
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_backfill_that_sets_a_capacity_cuts_no_party_and_drops_no_player() {
    let eu = LiveCluster::start("capacities").await;
    eu.add_fleet(lobby(2)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let sized = |capacity: u32, players: &[&str]| {
        let action = json!({"capacity": capacity, "addValues": players});
        backfill(&gateway).field("lists", json!({"players": action}))
    };
    let first = sized(4, &["a", "b", "c"]).rest().await;
    let second = sized(4, &["d", "e"]).rest().await;
    assert_eq!(sized(4, &["f", "g"]).rest().await.server(), second.server());
    // Agones would shorten the list to two players before it added this one.
    assert_eq!(sized(2, &["h"]).rest().await.server(), first.server());
    (sized(4, &["i"]).rest().await).assert_status(429, Code::ResourceExhausted);
    let only_running = json!([{"gameServerState": "ALLOCATED"}]);
    let refused = sized(2, &["i"]).field("gameServerSelectors", only_running);
    (refused.rest().await).assert_status(400, Code::InvalidArgument);

    let with_a = json!({"players": {"containsValue": "a"}});
    let with_a = json!([{"gameServerState": "ALLOCATED", "lists": with_a}, {}]);
    for (capacity, amount, code, expected) in [
        (3, 3, Code::Ok, [3, 3]),
        (3, 3, Code::ResourceExhausted, [3, 3]),
        (4, 2, Code::ResourceExhausted, [3, 3]),
        (9, 2, Code::Ok, [5, 9]),
        (4, 1, Code::ResourceExhausted, [5, 9]),
        (6, 1, Code::Ok, [6, 6]),
    ] {
        let action = json!({"capacity": capacity, "action": "Increment", "amount": amount});
        let call = gateway.call().field("gameServerSelectors", with_a.clone());
        let reply = call
            .field("counters", json!({"seats": action}))
            .grpc()
            .await;
        let server = eu.server(first.server()).await.unwrap();
        let seats = &server["status"]["counters"]["seats"];
        assert_eq!(
            (reply.code, json!([seats["count"], seats["capacity"]])),
            (code, json!(expected))
        );
    }
    for (reply, players) in [
        (first, ["a", "b", "c", "h"]),
        (second, ["d", "e", "f", "g"]),
    ] {
        let server = eu.server(reply.server()).await.unwrap();
        let expected = json!({"capacity": 4, "values": players});
        assert_eq!(server["status"]["lists"]["players"], expected);
    }
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_key_whose_server_has_ended_gets_a_live_one() {
    let (eu, redis) = tokio::join!(LiveCluster::start("ended"), Redis::start());
    eu.add_fleet(lobby(2)).await;
    let gateways = eu.replicas(&redis).await;
    let keyed = |at: usize| gateways[at].call().header("idempotency-key", "match");
    let first = keyed(0).rest().await;
    let sdk = eu.sdk(first.server()).await;
    sdk.call("POST", "/shutdown", json!({})).await;
    eu.until_gone(first.server()).await;
    (find(keyed(1), "", Via::CurlHttp2).await).assert_status(404, Code::NotFound);
    let next = keyed(2).rest().await;
    assert_eq!(
        eu.server(next.server()).await.unwrap()["status"]["state"],
        "Allocated"
    );
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_retried_backfill_keeps_its_seat_in_its_match_and_gets_a_new_one_in_the_next() {
    tokio::join!(
        retry_after_another_backfill("next-match", true),
        retry_after_another_backfill("same-match", false)
    );
}

/// The replica that begins the matches sends no backfill.
async fn retry_after_another_backfill(name: &'static str, has_match_ended: bool) {
    let (eu, redis) = tokio::join!(LiveCluster::start(name), Redis::start());
    eu.add_fleet(lobby(1)).await;
    let gateways = eu.replicas(&redis).await;
    let server = gateways[1].call().rest().await.server().to_owned();
    let cat = |gateway| {
        let call = backfill(gateway).header("idempotency-key", "cat");
        call.field("lists", json!({"players": {"addValues": ["cat"]}}))
    };

    // The first replica never reads the answer.
    eu.allocator.process.signal("STOP");
    let lost = tokio::spawn(cat(&gateways[0]).grpc());
    tokio::time::sleep(ms(500)).await;
    gateways[0].signal("STOP");
    eu.allocator.process.signal("CONT");
    let has_cat = |server: &Value| server["status"]["lists"]["players"]["values"] == json!(["cat"]);
    eu.until_server(&server, "the seat", has_cat).await;
    gateways[0].signal("KILL");
    assert!(!lost.await.unwrap().is_allocated());

    if has_match_ended {
        let emptied = json!({"state": "Ready", "lists": {"players": {"values": []}}});
        (eu.patch("gameservers", &server, json!({"status": emptied}))).await;
        let next = gateways[1].call().header("allocgate-wait", "20s");
        assert_eq!(next.grpc().await.server(), server);
    }
    // A backfill by another route overwrites the stamp, and is sure to leave the share label alone.
    let overwritten = json!({"metadata": {"labels": {"allocgate.dev/attempt": "another"}}});
    eu.patch("gameservers", &server, overwritten).await;
    let retry = cat(&gateways[2]).header("allocgate-wait", "50s");
    let retry = retry.grpc().await;
    assert_eq!(
        retry.json["lists"]["players"]["values"],
        json!(["cat"]),
        "{retry:?}"
    );
    let was_replayed = retry.header("allocgate-replayed").is_some();
    assert_eq!(was_replayed, !has_match_ended);
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_backfill_takes_no_orphan_and_only_a_new_match_changes_the_match_label() {
    let (eu, redis) = tokio::join!(LiveCluster::start("backfill"), Redis::start());
    eu.add_fleet(lobby(2)).await;
    let gateways = eu.replicas(&redis).await;
    let declined = gateways[0].call().rest().await;
    let released = release(gateways[1].call(), &handle_of(&declined), Via::CurlHttp2).await;
    assert_eq!(released.http, Some(202));
    let first = backfill(&gateways[2]).rest().await;
    let (name, old) = (first.server(), handle_of(&first));
    assert_ne!(name, declined.server());

    let sdk = eu.sdk(name).await;
    let label = async || eu.server(name).await.unwrap()["metadata"]["labels"][MATCH_LABEL].take();
    let began = label().await;
    assert!(began.is_string());
    assert_eq!(backfill(&gateways[0]).rest().await.server(), name);
    assert_eq!(
        gateways[1]
            .call()
            .header(HANDLE, &old)
            .rest()
            .await
            .server(),
        name
    );
    assert_eq!(
        find(gateways[2].call(), &old, Via::Tonic).await.server(),
        name
    );
    assert_eq!(label().await, began);

    sdk.ready().await;
    let next = backfill(&gateways[0])
        .header("allocgate-wait", "20s")
        .rest()
        .await;
    assert_eq!(next.server(), name);
    assert_ne!(label().await, began);
    let (found, joined) = tokio::join!(
        find(gateways[1].call(), &old, Via::Tonic),
        gateways[2].call().header(HANDLE, &old).grpc()
    );
    found.assert_status(404, Code::NotFound);
    joined.assert_status(404, Code::NotFound);
    assert_eq!(
        find(gateways[1].call(), &handle_of(&next), Via::Tonic)
            .await
            .server(),
        name
    );
}

#[needs(agones)]
#[tokio::test]
#[ignore = "a measurement"]
async fn a_crowd_of_backfills_through_the_gateway_and_straight_to_agones() {
    let eu = LiveCluster::start("crowd").await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    for round in 0..6 {
        let (name, is_direct) = (format!("lobby-{round}"), round % 2 == 0);
        let seats = json!({"lists": {"players": {"capacity": 50}}});
        eu.add_fleet(fleet(&name, 10, seats)).await;
        let labels = json!({"agones.dev/fleet": name});
        let selectors = json!([
            {"gameServerState": "ALLOCATED", "matchLabels": labels, "lists": {"players": {"minAvailable": 1}}},
            {"matchLabels": labels},
        ]);
        let call = if is_direct { eu.call() } else { gateway.call() };
        let call = call.field("gameServerSelectors", selectors);
        let players = (0..60).map(async |number| {
            tokio::time::sleep(ms(number * 1000 / 30)).await;
            let seat = json!({"players": {"addValues": [number.to_string()]}});
            let started = std::time::Instant::now();
            let reply = call.clone().field("lists", seat).grpc().await;
            reply.is_allocated().then(|| started.elapsed())
        });
        let mut served = Vec::from_iter(join_all(players).await.into_iter().flatten());
        served.sort();
        let (refused, median) = (60 - served.len(), served[served.len() / 2]);
        println!("direct {is_direct}: {refused} of 60 refused, median {median:.2?}");
        let seated = eu.servers("Allocated").await.into_iter();
        let seated =
            seated.filter(|server| server["metadata"]["labels"]["agones.dev/fleet"] == name);
        let seats = seated.map(|server| {
            server["status"]["lists"]["players"]["values"]
                .as_array()
                .unwrap()
                .len()
        });
        assert_eq!(seats.sum::<usize>(), served.len());
    }
}

#[needs(agones, redis)]
#[tokio::test]
async fn a_backfill_is_applied_once_on_a_server_that_still_has_an_ended_match_s_label() {
    let eu = LiveCluster::start("left-over-label").await;
    eu.add_fleet(lobby(1)).await;
    let redis = Redis::start().await;
    let replicas = eu.replicas(&redis).await;
    let ended = replicas[0].call().grpc().await;
    let game = eu.sdk(ended.server()).await;
    game.ready().await;
    let found = find(replicas[0].call(), &handle_of(&ended), Via::Tonic).await;
    assert_eq!(found.code, Code::NotFound);
    game.call("POST", "/allocate", json!({})).await;
    let is_allocated = |server: &Value| server["status"]["state"] == "Allocated";
    (eu.until_server(ended.server(), "the reuse", is_allocated)).await;

    let backfill = json!({
        "gameServerSelectors": [{"gameServerState": "ALLOCATED"}],
        "counters": {"seats": {"action": "Increment", "amount": 1}},
    });
    for gateway in &replicas {
        let call = gateway.call().json(backfill.clone());
        let call = call
            .header("idempotency-key", "k")
            .header("allocgate-wait", "5s");
        assert_eq!(call.grpc().await.server(), ended.server());
    }
    let server = eu.server(ended.server()).await.unwrap();
    assert_eq!(server["status"]["counters"]["seats"]["count"], 1);
}
