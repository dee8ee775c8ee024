//! The allocator and the passing of time. Fleets are kept at size in [`scaling`].
//!
//! Every entry point first runs the timers that are due, each at its own time,
//! so the state never depends on how often the cluster was looked at.

mod scaling;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use allocgate_api::pb;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Fleet, GameServer, State,
    inventory::{Id, Inventory},
    order, selector, validate,
};

#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// Each node's name starts with this.
    pub name: String,
    /// Nodes at the start; more are added when these are full.
    pub nodes: usize,
    pub servers_per_node: usize,
    /// How long a server takes from Starting to Ready. The first replicas start Ready.
    pub startup_delay: Duration,
    /// The time from a server's first allocation to its shutdown. Without it, matches never end.
    pub match_length: Option<Duration>,
    /// The time from the orphaned label to the server's shutdown. Without it, orphans stay.
    pub orphan_grace: Option<Duration>,
}

impl Default for ClusterSettings {
    fn default() -> Self {
        Self {
            name: "sim".into(),
            nodes: 3,
            servers_per_node: 100,
            startup_delay: Duration::ZERO,
            match_length: None,
            orphan_grace: None,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Refused {
    NoServer,
    Invalid(String),
}

/// The servers that one batch has taken. They are hidden from the rest of it.
pub type Taken = BTreeSet<Id>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Started,
    MatchOver,
    OrphanGraceOver,
}

pub struct Cluster {
    settings: ClusterSettings,
    epoch: Timestamp,
    fleets: Vec<Fleet>,
    sets: BTreeMap<usize, scaling::ServerSet>,
    inventory: Inventory,
    timers: BTreeSet<(Duration, Id, Timer)>,
    random: fastrand::Rng,
    sets_made: usize,
    servers_made: Id,
    last_allocated: Duration,
    /// How many Ready servers each fleet has given out, by its namespace and name.
    allocations: BTreeMap<(String, String), u64>,
}

impl Cluster {
    /// A cluster whose first replicas are Ready. Time zero is shown as `epoch`,
    /// which also seeds the names, so that clusters and runs do not share any.
    pub fn new(settings: ClusterSettings, fleets: Vec<Fleet>, epoch: Timestamp) -> Self {
        let mut cluster = Self {
            inventory: Inventory::new(settings.nodes, settings.servers_per_node),
            settings,
            epoch,
            fleets: Vec::new(),
            sets: BTreeMap::new(),
            timers: BTreeSet::new(),
            random: fastrand::Rng::with_seed(epoch.as_nanosecond() as u64),
            sets_made: 0,
            servers_made: 0,
            last_allocated: Duration::ZERO,
            allocations: BTreeMap::new(),
        };
        let startup_delay = std::mem::take(&mut cluster.settings.startup_delay);
        cluster.apply(fleets, Duration::ZERO);
        cluster.settings.startup_delay = startup_delay;
        cluster
    }

    /// The servers, oldest first.
    pub fn servers(&mut self, now: Duration) -> impl Iterator<Item = &GameServer> {
        self.advance(now);
        self.inventory.all()
    }

    /// The servers as `kubectl get gameservers -o json` lists them.
    pub fn listing(&mut self, now: Duration) -> Value {
        let epoch = self.epoch;
        let mut servers: Vec<_> = self.servers(now).collect();
        servers.sort_by_key(|server| (&server.namespace, &server.name));
        let items: Vec<_> = servers.iter().map(|each| each.to_object(epoch)).collect();
        list(items)
    }

    /// The fleets' sizes, as `kubectl get fleets -o json` lists them.
    pub fn fleet_listing(&mut self, now: Duration) -> Value {
        let items = self.fleets.clone().into_iter().map(|fleet| {
            json!({
                "apiVersion": "agones.dev/v1",
                "kind": "Fleet",
                "metadata": {"name": fleet.name, "namespace": fleet.namespace},
                "spec": {"replicas": fleet.replicas},
                "status": self.status(&fleet, now),
            })
        });
        list(items.collect())
    }

    pub fn allocate(
        &mut self,
        request: &pb::AllocationRequest,
        taken: &mut Taken,
        now: Duration,
    ) -> Result<pb::AllocationResponse, Refused> {
        validate::check_request(request).map_err(Refused::Invalid)?;
        self.advance(now);
        let selectors = selector::selectors(request);
        let shuffle = self.random.u64(..);
        let found = selectors
            .iter()
            .find_map(|each| self.best(request, each, taken, shuffle));
        let id = found.ok_or(Refused::NoServer)?;
        taken.insert(id);
        // The last-allocated time must change with every allocation, even while the clock stands
        // still.
        self.last_allocated = now.max(self.last_allocated + Duration::from_nanos(1));
        let at = self.epoch + self.last_allocated;
        let allocate = |server: &mut GameServer| {
            server.allocate(request, at);
            server.to_answer()
        };
        self.hand_out(id, allocate, now).ok_or(Refused::NoServer)
    }

    /// An agent's write, which leaves the server Allocated. `false` if the server is no longer as
    /// it was `before`.
    pub fn write(&mut self, before: &GameServer, after: GameServer, now: Duration) -> bool {
        self.advance(now);
        let id = self.inventory.named(&before.name);
        let id = id.filter(|id| self.inventory.get(*id) == Some(before));
        id.and_then(|id| self.hand_out(id, |server| *server = after, now))
            .is_some()
    }

    /// Makes an allocator's change to a server, and sets off what follows from it.
    fn hand_out<T>(
        &mut self,
        id: Id,
        change: impl FnOnce(&mut GameServer) -> T,
        now: Duration,
    ) -> Option<T> {
        let was_overflow = self.is_marked_as_overflow(id);
        let (set, was_ready, result) = self.inventory.update(id, |server| {
            let mut set_timer = |wait: Option<Duration>, timer| {
                let due = wait.map(|wait| (now.saturating_add(wait), id, timer));
                self.timers.extend(due);
            };
            let was_ready = server.state == State::Ready;
            if was_ready {
                set_timer(self.settings.match_length, Timer::MatchOver);
            }
            let result = change(server);
            if !server.is_orphaned() {
                server.simulated.orphaned_at = None;
            } else if server.simulated.orphaned_at.is_none() {
                server.simulated.orphaned_at = Some(now);
                set_timer(self.settings.orphan_grace, Timer::OrphanGraceOver);
            }
            (server.simulated.set, was_ready, result)
        })?;
        if was_ready {
            self.count_allocation(set);
        }
        // A patch can overwrite a mark, and Agones then marks a server again.
        if was_overflow && !self.is_marked_as_overflow(id) {
            self.mark_overflow(set);
        }
        Some(result)
    }

    /// Allocates every Ready server, as a rush of other players would.
    pub fn fill(&mut self, now: Duration) {
        let namespaces: BTreeSet<_> = self.fleets.iter().map(|f| f.namespace.clone()).collect();
        for namespace in namespaces {
            let request = pb::AllocationRequest {
                namespace,
                ..Default::default()
            };
            // The loop is bounded, because a match of no length frees its server at once.
            for _ in 0..self.inventory.all().count() {
                if self.allocate(&request, &mut Taken::new(), now).is_err() {
                    break;
                }
            }
        }
    }

    /// Shuts down the Allocated servers that `ended` picks; their fleets replace them.
    pub fn end_matches(&mut self, ended: impl Fn(&GameServer) -> bool, now: Duration) {
        self.advance(now);
        let sets = self.sets.keys();
        let allocated = sets.flat_map(|set| self.inventory.members(*set, State::Allocated));
        let ids: Vec<_> = allocated
            .filter(|(_, server)| ended(server))
            .map(|(id, _)| id)
            .collect();
        for id in ids {
            self.shut_down(id, now);
        }
    }

    pub fn delete(&mut self, name: &str, now: Duration) {
        self.advance(now);
        if let Some(id) = self.inventory.named(name) {
            self.shut_down(id, now);
        }
    }

    /// A change that the game makes to its own server.
    pub fn edit(&mut self, name: &str, edit: impl FnOnce(&mut GameServer), now: Duration) {
        self.advance(now);
        let Some(id) = self.inventory.named(name) else {
            return;
        };
        let edited = self.inventory.update(id, |server| {
            edit(server);
            server.simulated.edited = true;
            if server.state == State::Ready {
                server.simulated.orphaned_at = None;
                self.timers.retain(|(_, timed, _)| *timed != id);
            }
            server.simulated.set
        });
        if let Some(set) = edited {
            self.scale_fleet_of(set, now);
        }
    }

    fn best(
        &self,
        request: &pb::AllocationRequest,
        wanted: &pb::GameServerSelector,
        taken: &Taken,
        shuffle: u64,
    ) -> Option<Id> {
        let inventory = &self.inventory;
        // Agones does not read an empty namespace as `default`: it finds no server there.
        let fits = |(id, server): &(Id, &GameServer)| {
            server.namespace == request.namespace
                && !taken.contains(id)
                && selector::matches(wanted, server)
        };
        let first = |a: &(Id, &GameServer), b: &(Id, &GameServer)| {
            let [a, b] = [a.1, b.1].map(|server| (server, inventory.node(server).load()));
            order::for_allocation(request, shuffle, a, b).then_with(|| a.0.name.cmp(&b.0.name))
        };
        let sets = self.sets.keys().copied();
        let best = if selector::wanted_state(wanted) == State::Ready {
            // One unedited Ready server of a set matches if and only if they all do.
            sets.filter(|set| {
                inventory
                    .ready_samples(*set)
                    .next()
                    .as_ref()
                    .is_some_and(fits)
            })
            .flat_map(|set| inventory.ready_samples(set))
            .chain(inventory.ready_edited().filter(fits))
            .min_by(first)
        } else if wanted.match_labels.is_empty() {
            let allocated = sets.flat_map(|set| inventory.members(set, State::Allocated));
            allocated.filter(fits).min_by(first)
        } else {
            let carriers = inventory.allocated_with_rarest(&wanted.match_labels);
            carriers.filter(fits).min_by(first)
        };
        best.map(|(id, _)| id)
    }

    fn advance(&mut self, now: Duration) {
        while self.timers.first().is_some_and(|(due, ..)| *due <= now)
            && let Some((due, id, timer)) = self.timers.pop_first()
        {
            match timer {
                Timer::Started => {
                    self.inventory
                        .update(id, |server| server.state = State::Ready);
                }
                Timer::MatchOver => self.shut_down(id, due),
                // A later allocation may have replaced the label, which saves the server.
                Timer::OrphanGraceOver => {
                    let since = self
                        .inventory
                        .get(id)
                        .and_then(|server| server.simulated.orphaned_at);
                    if since
                        .is_some_and(|since| due.checked_sub(since) >= self.settings.orphan_grace)
                    {
                        self.shut_down(id, due);
                    }
                }
            }
        }
    }
}

fn list(items: Vec<Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": ""}, "items": items})
}
