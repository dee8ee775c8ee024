//! The two orders in which Agones takes servers. `Less` goes first.

use std::{cmp::Ordering, hash::BuildHasher};

use allocgate_api::pb::{
    self,
    allocation_request::SchedulingStrategy,
    priority::{Order, Type},
};
use foldhash::quality::FixedState;

use super::{Fleet, GameServer, State, inventory::Inventory};

/// How many servers a node has in each of the two states. The greater load is the fuller node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeLoad {
    pub allocated: usize,
    pub ready: usize,
}

/// Which of two matching servers a request prefers. Where they are equal, Agones goes by name.
/// `shuffle` seeds the order where it is random.
pub fn for_allocation(
    request: &pb::AllocationRequest,
    shuffle: u64,
    (a, load_of_a): (&GameServer, NodeLoad),
    (b, load_of_b): (&GameServer, NodeLoad),
) -> Ordering {
    let by_strategy = match request.scheduling() {
        SchedulingStrategy::Packed => load_of_b.cmp(&load_of_a),
        SchedulingStrategy::Distributed if request.priorities.is_empty() => by_lot(shuffle, a, b),
        SchedulingStrategy::Distributed => Ordering::Equal,
    };
    by_strategy.then_with(|| by_priorities(&request.priorities, a, b))
}

/// Whether the request prefers no server of a node to another.
pub fn goes_by_node_alone(request: &pb::AllocationRequest) -> bool {
    request.scheduling() == SchedulingStrategy::Packed && request.priorities.is_empty()
}

/// Which of two servers a fleet gives up first: by deleting it or, if it is
/// Allocated, by marking it as overflow.
pub(super) fn for_scale_down(
    fleet: &Fleet,
    inventory: &Inventory,
    a: &GameServer,
    b: &GameServer,
) -> Ordering {
    let load = |server: &GameServer| {
        let node = inventory.node(server);
        node.count(State::Allocated) + node.count(State::Ready)
    };
    let priorities = || by_priorities(&fleet.priorities, a, b);
    match fleet.scheduling {
        SchedulingStrategy::Packed => (load(a), &a.node_name, a.state)
            .cmp(&(load(b), &b.node_name, b.state))
            .then_with(priorities)
            .then_with(|| match a.state {
                // Agones goes by name, and its names are random. Ours sort by age, so they would
                // always give up the server that is nearest to Ready.
                State::Starting => by_lot(0, a, b),
                State::Ready | State::Allocated => Ordering::Equal,
            }),
        SchedulingStrategy::Distributed => {
            priorities().then(a.simulated.created.cmp(&b.simulated.created))
        }
    }
    .then_with(|| a.name.cmp(&b.name))
}

/// A random order that is the same for the same seed.
pub fn by_lot(seed: u64, a: &GameServer, b: &GameServer) -> Ordering {
    let lot = |server: &GameServer| FixedState::with_seed(seed).hash_one(&server.name);
    lot(a).cmp(&lot(b))
}

/// Compares available capacity. A server without the counter or list goes last
/// in either order.
fn by_priorities(priorities: &[pb::Priority], a: &GameServer, b: &GameServer) -> Ordering {
    let compare = |priority: &pb::Priority| {
        let available = |server: &GameServer| match priority.r#type() {
            Type::Counter => Some(server.counters.get(&priority.key)?.available()),
            Type::List => Some(server.lists.get(&priority.key)?.available()),
        };
        match (available(a), available(b), priority.order()) {
            (Some(a), Some(b), Order::Ascending) => a.cmp(&b),
            (Some(a), Some(b), Order::Descending) => b.cmp(&a),
            (a, b, _) => a.is_none().cmp(&b.is_none()),
        }
    };
    let mut verdicts = priorities.iter().map(compare);
    verdicts
        .find(|order| order.is_ne())
        .unwrap_or(Ordering::Equal)
}
