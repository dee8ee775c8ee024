//! What the reaper deletes and spares, with players written by Agones's allocator and SDK server.

use futures_util::future::join_all;

use crate::{harness::*, support::*};

const SOURCES: &str = "--players=list:players,counter:seats";

fn game(name: &str, replicas: usize) -> Value {
    let spec =
        json!({"lists": {"players": {"capacity": 4}}, "counters": {"seats": {"capacity": 4}}});
    fleet(name, replicas, spec)
}

fn from(gateway: &Gateway, fleet: &str) -> Call {
    let selector = json!([{"matchLabels": {"agones.dev/fleet": fleet}}]);
    gateway.call().field("gameServerSelectors", selector)
}

fn party(call: Call) -> Call {
    call.field("lists", json!({"players": {"addValues": ["ana", "bo"]}}))
        .field(
            "counters",
            json!({"seats": {"action": "Increment", "amount": 2}}),
        )
}

async fn decline(gateway: &Gateway, reply: &Reply) {
    let released = release(gateway.call(), &handle_of(reply), Via::CurlHttp2).await;
    assert_eq!(released.http, Some(202));
}

async fn until_metric(reaper: &Reaper, line: &str) {
    eventually(line, async || reaper.get("/metrics").await.1.contains(line)).await;
}

async fn allocated(cluster: &LiveCluster) -> Vec<String> {
    let servers = cluster.servers("Allocated").await.into_iter();
    (servers.map(|server| server["metadata"]["name"].as_str().unwrap().into())).collect()
}

fn sorted<const N: usize>(replies: [&Reply; N]) -> [&str; N] {
    let mut names = replies.map(Reply::server);
    names.sort();
    names
}

#[needs(agones)]
#[tokio::test]
async fn an_orphan_goes_with_its_reservations_and_stays_with_a_player() {
    for (name, is_watched) in [("orphans-watched", true), ("orphans-unwatched", false)] {
        let eu = LiveCluster::start(name).await;
        eu.add_fleet(game("arena", 6)).await;
        let gateway = Gateway::with(&[eu.policy()]).flag("--orphan-after=1s");
        let gateway = gateway.start().await;
        let start = || eu.reap(&[SOURCES, "--grace=1s"]);
        let early = match is_watched {
            true => Some(start().await),
            false => None,
        };

        let call = party(gateway.call());
        let replies = call.clone().burst(4).await;
        let [declined, playing, entered, left] = &replies[..] else {
            unreachable!()
        };
        eu.sdk(entered.server())
            .await
            .add_value("players", "cy")
            .await;
        eu.sdk(left.server())
            .await
            .remove_value("players", "bo")
            .await;
        for reply in [declined, entered, left] {
            decline(&gateway, reply).await;
        }
        // The caller hangs up while the allocator is frozen, so its answer is lost.
        eu.allocator.process.signal("STOP");
        let lost = call
            .header("idempotency-key", "lost")
            .hang_up_after(ms(400));
        assert!(!lost.grpc().await.answered);
        eu.allocator.process.signal("CONT");
        let labelled = gateway.wait_for_log("labelled a server orphaned").await;

        let reaper = match early {
            Some(reaper) => reaper,
            None => start().await,
        };
        eu.until_gone(declined.server()).await;
        eu.until_gone(labelled["server"].as_str().unwrap()).await;
        assert_eq!(allocated(&eu).await, sorted([playing, entered, left]));
        let spared = format!(r#"spared_orphans{{namespace="{name}",reason="has_players"}} 2"#);
        until_metric(&reaper, &spared).await;
        assert_eq!(reaper.logged("spared a GameServer").len(), 2);
    }
}

#[needs(agones)]
#[tokio::test]
async fn an_orphan_whose_party_was_cut_goes_with_a_reaper_that_starts_later() {
    let eu = LiveCluster::start("orphans-cut").await;
    let with_bot = json!({"lists": {"players": {"capacity": 4, "values": ["bot"]}}});
    tokio::join!(
        eu.add_fleet(game("arena", 8)),
        eu.add_fleet(fleet("bots", 1, with_bot))
    );
    let gateway = Gateway::start(&[eu.policy()]).await;
    // Returns the orphan that a call with these actions leaves, whether or not it is handed over.
    let orphan = async |name: &str, fleet: &str, actions: Value| {
        let mut call = from(&gateway, fleet).field("metadata", json!({"labels": {"case": name}}));
        for (kind, action) in actions.as_object().unwrap() {
            call = call.field(kind, action.clone());
        }
        let reply = call.rest().await;
        if reply.is_allocated() {
            decline(&gateway, &reply).await;
        }
        let servers = eu.servers("Allocated").await;
        let server = servers
            .iter()
            .find(|server| server["metadata"]["labels"]["case"] == name);
        let server = server.expect(name)["metadata"]["name"].as_str().unwrap();
        eu.until_server(server, "the label", |server| {
            server["metadata"]["labels"][ATTEMPT_LABEL] == "orphaned"
        })
        .await;
        server.to_owned()
    };
    let list = |action| json!({"lists": {"players": action}});
    let counter = |action| json!({"counters": {"seats": action}});
    let six = ["f", "b", "f", "e", "a", "d", "c"];
    let cut = [
        ("list", "arena", list(json!({"addValues": six}))),
        (
            "smaller",
            "arena",
            list(json!({"addValues": six, "capacity": 2})),
        ),
        (
            "deleted",
            "arena",
            list(json!({"addValues": six, "deleteValues": ["b"]})),
        ),
        ("bot", "bots", list(json!({"addValues": six}))),
        (
            "counter",
            "arena",
            counter(json!({"action": "Increment", "amount": 6})),
        ),
        ("replaced", "arena", list(json!({"addValues": six}))),
        ("left", "arena", list(json!({"addValues": six}))),
        (
            "one-less",
            "arena",
            counter(json!({"action": "Increment", "amount": 6})),
        ),
        (
            "locked",
            "arena",
            counter(json!({"action": "Increment", "amount": 4})),
        ),
    ];
    let orphans = join_all(cut.map(|(name, fleet, actions)| orphan(name, fleet, actions))).await;
    let [unused @ .., replaced, left, one_less, locked] = &orphans[..] else {
        unreachable!()
    };

    // The list is full again, and of the party, but not of those whom Agones kept.
    let sdk = eu.sdk(replaced).await;
    sdk.remove_value("players", "a").await;
    sdk.add_value("players", "c").await;
    eu.sdk(left).await.remove_value("players", "a").await;
    eu.sdk(one_less).await.set_count("seats", 3).await;
    // Two of four have come, and the game closes the match by lowering its capacity.
    let sdk = eu.sdk(locked).await;
    sdk.set_count("seats", 2).await;
    (sdk.call("PATCH", "/v1beta1/counters/seats", json!({"capacity": 2}))).await;
    eu.until_server(locked, "the new capacity", |server| {
        server["status"]["counters"]["seats"] == json!({"count": 2, "capacity": 2})
    })
    .await;

    let reaper = eu.reap(&[SOURCES, "--grace=0"]).await;
    for server in unused {
        eu.until_gone(server).await;
    }
    let spared = r#"spared_orphans{namespace="orphans-cut",reason="has_players"} 4"#;
    until_metric(&reaper, spared).await;
    let live = [replaced, left, one_less, locked].map(String::clone);
    assert_eq!(eu.allocated().await, live.into());
}

#[needs(agones)]
#[tokio::test]
async fn a_match_allocated_past_the_gateway_is_safe_under_an_old_orphan_label() {
    let eu = LiveCluster::start("orphans-reused").await;
    eu.add_fleet(game("arena", 1)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = party(gateway.call()).rest().await;
    decline(&gateway, &first).await;
    let sdk = eu.sdk(first.server()).await;
    for player in ["ana", "bo"] {
        sdk.remove_value("players", player).await;
    }
    sdk.ready().await;
    let others = json!({"players": {"addValues": ["cy", "di"]}});
    let direct = eu.call().field("lists", others);
    eventually("the server", async || {
        direct.clone().rest().await.is_allocated()
    })
    .await;
    let reaper = eu.reap(&["--players=list:players", "--grace=0"]).await;
    assert_eq!(reaper.wait_for_log("spared").await["reason"], "has_players");
    assert_eq!(allocated(&eu).await, [first.server()]);
}

#[needs(agones)]
#[tokio::test]
async fn a_reaper_that_starts_after_an_orphan_has_allocated_itself_again_spares_it() {
    let eu = LiveCluster::start("orphans-reused-unseen").await;
    eu.add_fleet(game("arena", 2)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let (reused, unused) = (gateway.call().rest().await, gateway.call().rest().await);
    decline(&gateway, &reused).await;
    decline(&gateway, &unused).await;
    let sdk = eu.sdk(reused.server()).await;
    sdk.ready().await;
    sdk.call("POST", "/allocate", json!({})).await;
    let is_allocated = |server: &Value| server["status"]["state"] == "Allocated";
    (eu.until_server(reused.server(), "the reuse", is_allocated)).await;

    let reaper = eu.reap(&["--players=list:players", "--grace=0"]).await;
    eu.until_gone(unused.server()).await;
    assert_eq!(allocated(&eu).await, [reused.server()]);
    assert_eq!(reaper.wait_for_log("spared").await["reason"], "reused");
}

#[needs(agones)]
#[tokio::test]
async fn an_earlier_match_s_reservations_neither_condemn_nor_save_the_next() {
    let eu = LiveCluster::start("rematch").await;
    eu.add_fleet(game("arena", 1)).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    let seats = json!({"seats": {"action": "Increment", "amount": 2}});
    let first = gateway.call().field("counters", seats).rest().await;
    let sdk = eu.sdk(first.server()).await;
    sdk.set_count("seats", 0).await;
    sdk.ready().await;
    let next = || gateway.call().header("allocgate-wait", "20s");
    let second = next().rest().await;
    sdk.set_count("seats", 2).await;
    decline(&gateway, &second).await;
    let flags = [
        "--players=counter:seats",
        "--players=list:players",
        "--grace=0",
    ];
    let reaper = eu.reap(&flags).await;
    assert_eq!(reaper.wait_for_log("spared").await["reason"], "has_players");

    // This time the game leaves its count behind.
    sdk.ready().await;
    let third = party(next()).rest().await;
    assert_eq!(third.server(), first.server());
    decline(&gateway, &third).await;
    eu.until_gone(third.server()).await;
}

#[needs(agones)]
#[tokio::test]
async fn only_servers_that_nobody_can_have_joined_count_as_unjoined() {
    let eu = LiveCluster::start("unjoined").await;
    tokio::join!(
        eu.add_fleet(game("lists", 5)),
        eu.add_fleet(game("counts", 2)),
        eu.add_fleet(game("silent", 2))
    );
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = eu.reap(&[SOURCES, "--unjoined-after=1m"]).await;
    let allocate = |fleet| from(&gateway, fleet).rest();
    let (lobby, abandoned, counted, silent, reserved, silent_reserved) = tokio::join!(
        allocate("lists"),
        allocate("lists"),
        allocate("counts"),
        allocate("silent"),
        party(from(&gateway, "lists")).rest(),
        party(from(&gateway, "silent")).rest()
    );
    eu.sdk(counted.server()).await.set_count("seats", 1).await;
    let sdk = eu.sdk(lobby.server()).await;
    sdk.add_value("players", "ana").await;
    sdk.remove_value("players", "ana").await;
    eu.until_server(abandoned.server(), "the reaper's note", |server| {
        server["metadata"]["annotations"]["allocgate.dev/unjoined-at-generation"].is_string()
    })
    .await;
    first.signal("TERM");
    first.exited().await;

    // A player comes and goes while no reaper runs.
    let unseen = allocate("lists").await;
    let sdk = eu.sdk(unseen.server()).await;
    sdk.add_value("players", "bo").await;
    sdk.remove_value("players", "bo").await;

    let second = eu.reap(&[SOURCES, "--unjoined-after=2s"]).await;
    eu.sdk(counted.server()).await.set_count("seats", 2).await;
    let (later, later_counted) = tokio::join!(allocate("lists"), allocate("counts"));
    for reply in [&abandoned, &later, &later_counted] {
        eu.until_gone(reply.server()).await;
    }
    let live = [
        &lobby,
        &counted,
        &silent,
        &reserved,
        &silent_reserved,
        &unseen,
    ];
    assert_eq!(allocated(&eu).await, sorted(live));
    for (reason, count) in [("never_filled", 1), ("reserved", 1), ("unwatched", 2)] {
        let line = format!(r#"spared_unjoined{{namespace="unjoined",reason="{reason}"}} {count}"#);
        until_metric(&second, &line).await;
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_mistyped_source_is_named_before_the_first_orphan() {
    let eu = LiveCluster::start("mistyped").await;
    eu.add_fleet(game("arena", 1)).await;
    let reaper = eu.reap(&["--players=list:player", "--grace=0"]).await;
    let error = reaper.wait_for_log("correct --players").await;
    assert_eq!(
        (&error["source"], &error["found"]),
        (&json!("list:player"), &json!("counter:seats,list:players"))
    );
    until_metric(&reaper, r#"source_missing{source="list:player"} 1"#).await;
    let gateway = Gateway::start(&[eu.policy()]).await;
    decline(&gateway, &gateway.call().rest().await).await;
    until_metric(
        &reaper,
        r#"spared_orphans{namespace="mistyped",reason="no_source"} 1"#,
    )
    .await;
}
