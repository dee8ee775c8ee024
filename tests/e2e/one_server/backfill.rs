//! Requests that ask for a running match before a Ready server.

use super::{
    handles::{backfill, cluster},
    *,
};

#[tokio::test]
async fn a_backfill_passes_an_orphan_by_and_the_match_that_it_begins_is_its_own() {
    let eu = cluster("eu", 2, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let declined = backfill(&gateway).grpc().await;
    let released = release(gateway.call(), &handle_of(&declined), Via::Tonic).await;
    assert_eq!(released.code, Code::Ok);

    let begun = backfill(&gateway).grpc().await;
    assert_ne!(begun.server(), declined.server());
    let filled = backfill(&gateway).grpc().await;
    assert_eq!(
        (filled.server(), filled.header(HANDLE)),
        (begun.server(), None)
    );
    assert_eq!((begun.attempts(), filled.attempts()), (2, 1));
    let found = find(gateway.call(), &handle_of(&begun), Via::Tonic).await;
    assert_eq!(found.server(), begun.server());
    assert_eq!(orphans(&eu), [declined.server()]);
}

#[tokio::test]
async fn an_old_handle_does_not_reach_the_next_match_on_its_server() {
    let eu = cluster("eu", 1, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = gateway.call().grpc().await;
    let filling = backfill(&gateway).header(KEY, "late player");
    assert_eq!(filling.clone().grpc().await.server(), first.server());
    eu.return_to_ready(first.server());
    assert_eq!(backfill(&gateway).grpc().await.server(), first.server());
    let old = handle_of(&first);
    let (by_key, found, joined) = tokio::join!(
        find(filling, "", Via::Tonic),
        find(gateway.call(), &old, Via::Tonic),
        gateway.call().header(HANDLE, &old).grpc()
    );
    by_key.assert_status(404, Code::NotFound);
    found.assert_status(404, Code::NotFound);
    joined.assert_status(404, Code::NotFound);
}

#[tokio::test]
async fn a_ready_server_whose_answer_is_lost_is_labelled() {
    let eu = cluster("eu", 1, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    eu.fail(Fault::HoldAnswer);
    let caller = tokio::spawn(backfill(&gateway).grpc());
    wait_for_requests(&eu, 1).await;
    eu.release();
    eventually("the second part", async || eu.allocated().len() == 1).await;
    caller.abort();
    wait_for_orphans(&eu, 1).await;
}

#[tokio::test]
async fn a_retry_finds_the_match_that_it_began_after_others_have_backfilled_it() {
    let eu = cluster("eu", 2, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let keyed = backfill(&gateway).header(KEY, "match");
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    eu.fail_next(1, Fault::status(8, NO_SERVER));
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    assert!(!keyed.clone().grpc().await.is_allocated());
    eu.heal();
    let filled = backfill(&gateway).grpc().await;
    let retry = keyed.grpc().await;
    assert_eq!(retry.header("allocgate-replayed"), Some("true"));
    assert_eq!((retry.server(), eu.allocated().len()), (filled.server(), 1));
    handle_of(&retry);
}

#[tokio::test]
async fn a_cluster_is_asked_for_every_selector_in_order_before_the_next_cluster() {
    let (eu, us) = (cluster("eu", 0, ms(0)), cluster("us", 1, ms(0)));
    let gateway = Gateway::start(&[eu.policy(), us.policy().priority(2)]).await;
    let selector = |state, name| json!({"gameServerState": state, "matchLabels": {"mode": name}});
    let selectors = json!([
        selector("ALLOCATED", "a"),
        selector("ALLOCATED", "b"),
        selector("READY", "c"),
        selector("ALLOCATED", "d"),
    ]);
    let call = gateway.call().field("gameServerSelectors", selectors);
    call.grpc()
        .await
        .assert_status(429, Code::ResourceExhausted);
    for cluster in [&eu, &us] {
        let asked = cluster.requests().into_iter().map(|received| {
            let selectors = received.request.game_server_selectors.iter();
            String::from_iter(selectors.map(|selector| &*selector.match_labels["mode"]))
        });
        assert_eq!(Vec::from_iter(asked), ["ab", "c", "d"]);
    }
    assert!(eu.requests()[2].at < us.requests()[0].at);

    let endless = Vec::from_iter((0..9).flat_map(|_| [selector("ALLOCATED", "a"), json!({})]));
    (gateway
        .call()
        .field("gameServerSelectors", endless)
        .grpc()
        .await)
        .assert_status(400, Code::InvalidArgument)
        .assert_says("16 runs");
}

#[tokio::test]
async fn at_agones_pace_waiting_backfills_are_told_no_server_or_served_when_one_comes() {
    let eu = cluster("eu", 0, ms(500));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let short = backfill(&gateway).header("allocgate-wait", "20s");
    for reply in short.deadline(ms(4000)).burst(5).await {
        reply.assert_status(429, Code::ResourceExhausted);
    }
    let waiting = backfill(&gateway).header("allocgate-wait", "25s");
    let waiting = tokio::spawn(waiting.burst(12));
    wait_for_requests(&eu, eu.requests().len() + 26).await;
    eu.set_fleets(vec![Fleet::new("eu", 12)]);
    eu.fill();
    assert!(waiting.await.unwrap().iter().all(Reply::is_allocated));
}

#[tokio::test]
async fn a_call_that_finds_no_ready_server_asks_again_for_the_match_that_another_has_begun() {
    let eu = cluster("eu", 1, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    // Its first part misses, and its second is held while the other call takes the only server.
    eu.fail_next(1, Fault::status(8, NO_SERVER));
    eu.fail_next(1, Fault::Hold);
    let late = tokio::spawn(backfill(&gateway).grpc());
    wait_for_requests(&eu, 2).await;
    let begun = backfill(&gateway).grpc().await;
    eu.release();
    let late = late.await.unwrap();
    assert_eq!((late.server(), late.attempts()), (begun.server(), 3));
}

#[tokio::test]
async fn what_an_allocation_reserved_is_noted_without_names_and_hidden_from_callers() {
    const RESERVED: &str = "allocgate.dev/reserved";
    let eu = cluster("eu", 2, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let forged = gateway
        .call()
        .field("metadata", json!({"annotations": {RESERVED: "{}"}}));
    forged.clone().grpc().await.server();
    assert!(!eu.allocated()[0].annotations.contains_key(RESERVED));
    eu.delete_server(&eu.allocated()[0].name);

    let reply = forged
        .field(
            "lists",
            json!({"players": {"addValues": ["bo", "ana", "bo"]}}),
        )
        .field(
            "counters",
            json!({"joins": {"action": "Increment", "amount": "2"}}),
        );
    assert!(!reply.grpc().await.json.to_string().contains(RESERVED));
    // Reapers of later releases read this, so it must keep its form.
    let server = &eu.allocated()[0];
    assert_eq!(
        server.annotations[RESERVED].replace(&server.labels[ATTEMPT_LABEL], "STAMP"),
        r#"{"stamp":"STAMP","counters":{"joins":{"added":2}},"lists":{"players":{"added":["3d099d0f13df","24d4b96f58da"]}}}"#
    );
}

/// Its servers have three seats, both in the list `players` and in the counter `seats`.
fn lobbies(servers: usize) -> Cluster {
    Cluster::start_with("eu", servers, |settings| {
        settings.fleets[0] = Fleet::new("eu", servers)
            .list("players", 3)
            .counter("seats", 0, 3);
        settings.batch_delay = ms(0);
    })
}

fn adding(call: Call, players: &[&str]) -> Call {
    call.field("lists", json!({"players": {"addValues": players}}))
}

/// Asks only for a running match, whose list `players` meets these conditions.
fn running(gateway: &Gateway, players: Value) -> Call {
    let selector = json!({"gameServerState": "ALLOCATED", "lists": {"players": players}});
    gateway
        .call()
        .field("gameServerSelectors", json!([selector]))
}

/// Each Allocated server's players, joined by spaces and sorted.
fn matches(cluster: &Cluster) -> Vec<String> {
    let servers = cluster.allocated().into_iter();
    let mut matches =
        Vec::from_iter(servers.map(|server| server.lists["players"].values.join(" ")));
    matches.sort();
    matches
}

#[tokio::test]
async fn a_party_passes_over_a_match_that_has_room_for_only_some_of_it() {
    let eu = lobbies(3);
    let gateway = Gateway::start(&[eu.policy()]).await;
    adding(gateway.call(), &["ana", "bo"]).grpc().await.server();
    adding(gateway.call(), &["cy"]).grpc().await.server();
    let one_seat = || running(&gateway, json!({"minAvailable": 1}));
    adding(one_seat(), &["di", "ed", "di"])
        .grpc()
        .await
        .server();
    adding(backfill(&gateway), &["flo", "gus"])
        .grpc()
        .await
        .server();
    (adding(one_seat(), &["hal", "ivy"]).grpc().await).assert_status(429, Code::ResourceExhausted);
    // Agones cuts the list before it deletes from it.
    let swap = json!({"players": {"addValues": ["hal", "ivy"], "deleteValues": ["ana", "flo"]}});
    (one_seat().field("lists", swap).grpc().await).assert_status(429, Code::ResourceExhausted);
    assert_eq!(matches(&eu), ["ana bo", "cy di ed", "flo gus"]);
}

#[tokio::test]
async fn a_backfill_s_counter_is_never_clamped() {
    let eu = lobbies(1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let seats = async |action: &str, amount: u32| {
        let action = json!({"seats": {"action": action, "amount": amount}});
        let reply = backfill(&gateway).field("counters", action).grpc().await;
        (reply.code, eu.allocated()[0].counters["seats"].count)
    };
    assert_eq!(seats("Increment", 2).await, (Code::Ok, 2));
    assert_eq!(seats("Increment", 2).await, (Code::ResourceExhausted, 2));
    assert_eq!(seats("Decrement", 3).await, (Code::ResourceExhausted, 2));
    assert_eq!(seats("Increment", 1).await, (Code::Ok, 3));
    assert_eq!(seats("Decrement", 3).await, (Code::Ok, 0));
}

#[tokio::test]
async fn a_player_who_is_already_listed_needs_no_seat() {
    let eu = lobbies(2);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = adding(gateway.call(), &["ana", "bo"]).grpc().await;
    let with_ana = running(&gateway, json!({"containsValue": "ana"}));
    adding(with_ana, &["ana", "cy"]).grpc().await.server();
    adding(backfill(&gateway), &["di"]).grpc().await.server();
    let back = adding(backfill(&gateway), &["bo"]).grpc().await;
    assert_eq!((back.server(), back.attempts()), (first.server(), 1));
    assert_eq!(matches(&eu), ["ana bo cy", "di"]);
}

#[tokio::test]
async fn each_list_may_have_its_value_already_or_a_seat_for_it() {
    let eu = Cluster::start_with("eu", 0, |settings| {
        settings.fleets = vec![Fleet::new("eu", 3).list("players", 2).list("maps", 1)];
    });
    let gateway = Gateway::start(&[eu.policy()]).await;
    for player in ["ana", "bo", "ana", "cy"] {
        let lists = json!({"players": {"addValues": [player]}, "maps": {"addValues": ["dunes"]}});
        backfill(&gateway)
            .field("lists", lists)
            .grpc()
            .await
            .server();
    }
    assert_eq!(matches(&eu), ["ana bo", "cy"]);
}

#[tokio::test]
async fn what_a_backfill_s_selector_asked_for_still_holds() {
    let eu = lobbies(2);
    let gateway = Gateway::start(&[eu.policy()]).await;
    adding(gateway.call(), &["ana"]).grpc().await.server();
    for (conditions, party) in [
        (json!({"minAvailable": 3}), &["bo", "cy"][..]),
        (json!({"containsValue": "zed"}), &["bo", "cy"]),
        (json!({"containsValue": "zed"}), &["ana"]),
        (json!({"maxAvailable": 1}), &["ana"]),
        // No server can meet both, which is no fault of the request.
        (json!({"maxAvailable": 2}), &["bo", "cy", "di"]),
    ] {
        let reply = adding(running(&gateway, conditions), party).grpc().await;
        reply.assert_status(429, Code::ResourceExhausted);
    }
    let invalid = adding(running(&gateway, json!({"minAvailable": -1})), &["bo"]);
    invalid.grpc().await.assert_says("minAvailable");
    assert_eq!(matches(&eu), ["ana"]);
}

fn sized(call: Call, capacity: i64, players: &[&str]) -> Call {
    let action = json!({"capacity": capacity, "addValues": players});
    call.field("lists", json!({"players": action}))
}

#[tokio::test]
async fn calls_that_repeat_a_list_s_capacity_fill_matches_of_that_size_with_whole_parties() {
    for flag in ["--track-attempts=true", "--track-attempts=false"] {
        let eu = lobbies(3);
        let gateway = Gateway::with(&[eu.policy()]).flag(flag).start().await;
        for party in [&["a", "b"][..], &["c", "d"], &["e", "f"], &["b"]] {
            sized(backfill(&gateway), 5, party).grpc().await.server();
        }
        assert_eq!(matches(&eu), ["a b c d", "e f"], "{flag}");
        for server in eu.allocated() {
            assert_eq!(server.lists["players"].capacity, 5, "{flag}");
        }
    }
}

#[tokio::test]
async fn a_backfill_s_lower_capacity_drops_nobody_from_a_running_match() {
    let eu = lobbies(2);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = sized(gateway.call(), 6, &["a", "b", "c"]).grpc().await;
    // Three free seats show that the match is larger than this call wants it.
    sized(backfill(&gateway), 2, &["d", "e"])
        .grpc()
        .await
        .server();
    sized(backfill(&gateway), 3, &["f"]).grpc().await.server();
    let closing = sized(backfill(&gateway), 1, &[]).grpc().await;
    closing.server();
    assert_eq!(matches(&eu), ["a b c f", "d e"]);

    let asked = eu.requests().len();
    let only_running = sized(running(&gateway, json!({})), 7, &["g"]);
    (only_running.clone().grpc().await)
        .assert_status(400, Code::InvalidArgument)
        .assert_says(r#"list "players""#)
        .assert_says("join");
    assert_eq!(eu.requests().len(), asked);
    let joined = only_running.header(HANDLE, handle_of(&first)).grpc().await;
    assert_eq!(joined.json["lists"]["players"]["capacity"], "7");
    assert_eq!(matches(&eu), ["a b c f g", "d e"]);
    (sized(backfill(&gateway), -1, &["h"]).grpc().await).assert_says("capacity");
}

#[tokio::test]
async fn a_backfill_sets_a_counter_s_capacity_only_where_its_count_fits() {
    let eu = lobbies(1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let seats = async |call: Call, capacity: u32, action: &str, amount: u32| {
        let action = json!({"capacity": capacity, "action": action, "amount": amount});
        let reply = call
            .field("counters", json!({"seats": action}))
            .grpc()
            .await;
        let counter = &eu.allocated()[0].counters["seats"];
        (reply.code, counter.count, counter.capacity)
    };
    let (full, invalid) = (Code::ResourceExhausted, Code::InvalidArgument);
    for (capacity, action, amount, expected) in [
        (2, "Increment", 2, (Code::Ok, 2, 2)),
        (2, "Increment", 2, (full, 2, 2)),
        (3, "Increment", 2, (full, 2, 2)),
        (9, "Increment", 3, (Code::Ok, 5, 9)),
        (6, "Increment", 2, (full, 5, 9)),
        (4, "Decrement", 1, (full, 5, 9)),
        (4, "Increment", 5, (full, 5, 9)),
        (5, "Decrement", 5, (Code::Ok, 0, 5)),
        (5, "Increment", 5, (Code::Ok, 5, 5)),
    ] {
        let result = seats(backfill(&gateway), capacity, action, amount).await;
        assert_eq!(result, expected, "{action} {amount} of {capacity}");
    }
    let only_running = || running(&gateway, json!({}));
    assert_eq!(
        seats(only_running(), 6, "Increment", 6).await,
        (invalid, 5, 5)
    );
    assert_eq!(
        seats(only_running(), 6, "Increment", 1).await,
        (Code::Ok, 6, 6)
    );
}

#[tokio::test]
async fn an_action_that_agones_would_leave_out_is_refused_before_it_is_sent() {
    let eu = lobbies(1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    for call in [gateway.call(), backfill(&gateway)] {
        let misspelt = json!({"seats": {"action": "increment", "amount": 1}});
        (call.clone().field("counters", misspelt).grpc().await)
            .assert_status(400, Code::InvalidArgument)
            .assert_says("Increment or Decrement");
        (sized(call, 1001, &["ana"]).grpc().await)
            .assert_status(400, Code::InvalidArgument)
            .assert_says("1000 at most");
    }
    assert!(eu.requests().is_empty());
}
