//! The gateway in front of the real agent, with the simulator in place of Kubernetes.

mod lost_answers;
mod matches;
mod operations;

use crate::support::*;

const KEY: &str = "idempotency-key";

/// Its servers have two seats in `players`, and count `rooms`.
fn with_agent(name: &str, servers: usize) -> Cluster {
    Cluster::start_with(name, servers, |settings| {
        let fleet = Fleet::new(name, servers).list("players", 2);
        settings.fleets[0] = fleet.counter("rooms", 0, 100);
        settings.agent = true;
    })
}

/// Returns once the gateway has noticed an agent.
async fn start(setup: GatewayBuilder) -> Gateway {
    let gateway = setup.start().await;
    gateway.until_agent_is_noticed().await;
    gateway
}

/// Puts a player into an open match, or else into a new one, and counts a room.
fn seat(gateway: &Gateway, player: &str) -> Call {
    let either = json!([{"gameServerState": "ALLOCATED"}, {}]);
    let call = gateway.call().field("gameServerSelectors", either);
    call.field("lists", json!({"players": {"addValues": [player]}}))
        .field(
            "counters",
            json!({"rooms": {"action": "Increment", "amount": 1}}),
        )
}

/// The rooms of each Allocated server, fullest first.
fn rooms(cluster: &Cluster) -> Vec<i64> {
    let servers = cluster.allocated().into_iter();
    let mut rooms = Vec::from_iter(servers.map(|server| server.counters["rooms"].count));
    rooms.sort_by_key(|count| -count);
    rooms
}
