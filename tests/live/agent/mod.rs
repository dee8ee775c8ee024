//! The agent, beside Agones's real controller, allocator and SDK server.

mod benchmark;
mod crowds;
mod faults;
mod flood;
mod given_up;
mod matches;
mod moves;
mod ports;
mod reuse;

use futures_util::future::join_all;

use crate::{harness::*, support::*};

const WRITES: &str = r#"allocgate_agent_writes_total{result="done"}"#;

fn lobbies(name: &str, replicas: usize, seats: usize) -> Value {
    let spec = json!({"lists": {"players": {"capacity": seats}}, "counters": {"rooms": {"capacity": 100_000}}});
    fleet(name, replicas, spec)
}

/// Asks for a running match of this fleet that has a free seat, and else for a Ready server.
fn any_seat(call: Call, fleet: &str) -> Call {
    let labels = json!({"agones.dev/fleet": fleet});
    let open = json!({"players": {"minAvailable": 1}});
    let selectors = json!([
        {"gameServerState": "ALLOCATED", "matchLabels": labels, "lists": open},
        {"matchLabels": labels},
    ]);
    call.field("gameServerSelectors", selectors)
}

/// Adds a player, and counts a room, which shows an action that ran twice.
fn seat(call: &Call, player: impl ToString) -> Call {
    let call = call.clone().field(
        "lists",
        json!({"players": {"addValues": [player.to_string()]}}),
    );
    call.field(
        "counters",
        json!({"rooms": {"action": "Increment", "amount": 1}}),
    )
}

fn players(server: &Value) -> Vec<String> {
    let values = server["status"]["lists"]["players"]["values"].clone();
    serde_json::from_value(values).unwrap_or_default()
}

fn rooms(server: &Value) -> usize {
    server["status"]["counters"]["rooms"]["count"]
        .as_u64()
        .unwrap() as usize
}

fn name_of(server: &Value) -> &str {
    server["metadata"]["name"].as_str().unwrap()
}

/// Gateways that have connected to their agents.
async fn gateways(count: usize, policies: &[Policy], flags: &[&str]) -> Vec<Gateway> {
    let start = async |_| {
        let builder = flags
            .iter()
            .fold(Gateway::with(policies), |it, flag| it.flag(*flag));
        let gateway = builder.start().await;
        gateway.until_agent_is_noticed().await;
        gateway
    };
    join_all((0..count).map(start)).await
}

async fn gateway(policies: &[Policy]) -> Gateway {
    gateways(1, policies, &[]).await.remove(0)
}
