mod closed_loop;
mod counting;
mod launch;
mod properties;

use std::time::Duration;

use allocgate_api::pb::{self, game_server_selector::GameServerState};
use allocgate_config::policy::Policy;

use super::{
    CallPlan, Candidate, Seconds,
    fleet::{Report, Status},
    kind::{Kind, Pool},
    ledger::{End, Entry},
    replica::Replica,
    review, rule,
    spread::{Access, Load, World, spread},
};

fn policy(cluster: &str, priority: u32, weight: u32) -> Policy {
    Policy {
        cluster_name: cluster.into(),
        target_namespace: "games".into(),
        region: cluster.into(),
        priority,
        weight,
        scaling_tokens: vec![[0; 32]],
        ..Policy::default()
    }
}

fn selector(key: &str, value: &str) -> pb::GameServerSelector {
    pb::GameServerSelector {
        match_labels: [(key.into(), value.into())].into(),
        ..Default::default()
    }
}

fn arena() -> pb::GameServerSelector {
    selector("agones.dev/fleet", "arena")
}

fn running(mut selector: pb::GameServerSelector) -> pb::GameServerSelector {
    selector.set_game_server_state(GameServerState::Allocated);
    selector
}

/// A plan in which every policy with a weight may be used, and each priority is a tier.
impl CallPlan for &[Policy] {
    fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let usable = self.iter().enumerate().filter(|(_, it)| it.weight > 0);
        usable.map(|(index, policy)| Candidate {
            policy: index,
            tier: policy.priority as usize,
            weight: policy.weight.into(),
            ..Candidate::default()
        })
    }
}

fn try_kind(policies: &[Policy], selectors: &[pb::GameServerSelector]) -> Option<Kind> {
    Kind::of(
        &policies,
        policies,
        selectors.iter().cloned(),
        Duration::ZERO,
    )
}

fn kind(policies: &[Policy], selectors: &[pb::GameServerSelector]) -> Kind {
    try_kind(policies, selectors).unwrap()
}

/// A report of the fleet `arena`, or of the one that `place` names as `cluster/fleet`.
fn report(place: &str, query: &str, status: Status) -> Report {
    let (cluster, name) = place.split_once('/').unwrap_or((place, "arena"));
    let request =
        serde_json::json!({"uid": "1", "name": name, "namespace": "games", "status": status});
    let body = serde_json::json!({"request": request}).to_string();
    review::read(cluster, query, body.as_bytes()).unwrap().1
}

fn status(allocated: u32, ready: u32, starting: u32) -> Status {
    Status {
        replicas: allocated + ready + starting,
        ready_replicas: ready,
        allocated_replicas: allocated,
        ..Status::default()
    }
}

/// A replica on a virtual clock.
#[derive(Default)]
struct Rig {
    replica: Replica,
    now: Seconds,
    closed: Vec<(String, Access)>,
}

impl Rig {
    fn look<T>(&mut self, visit: impl FnOnce(World<'_>) -> T) -> T {
        let access = |pool: &Pool| {
            let closed = self.closed.iter().find(|(name, _)| *name == pool.cluster);
            closed.map_or(Access::Open, |(_, access)| *access)
        };
        visit(World {
            now: self.now,
            demand: &self.replica.demand(self.now),
            fleets: &self.replica.fleets,
            access: &access,
        })
    }

    fn review(&mut self, place: &str, query: &str, status: Status) -> u32 {
        let fleet = self.look(|world| rule::decide(world, report(place, query, status)));
        let target = fleet.last().target;
        self.replica.record(self.now, fleet).unwrap();
        target
    }

    /// The fleets' loads, sorted by cluster and fleet name.
    fn loads(&mut self) -> Vec<Load> {
        self.look(|world| spread(world, None))
    }

    fn call(&mut self, kind: &Kind, key: Option<u64>, end: End<'_>) {
        let entry = self.replica.arrive(self.now, kind.clone(), key);
        self.replica.ledger.end(self.now, &entry, end);
    }

    fn wait(&mut self, kind: &Kind, calls: usize) -> Vec<Entry> {
        let wait = |_| {
            let mut entry = self.replica.arrive(self.now, kind.clone(), None);
            self.replica.ledger.wait(&mut entry);
            entry
        };
        (0..calls).map(wait).collect()
    }
}

/// Exchanges the rigs' shares, as Redis would. Their clocks need not agree.
fn exchange(rigs: &mut [Rig]) {
    let written = |rig: &mut Rig| serde_json::to_vec(&rig.replica.share(rig.now)).unwrap();
    let shares = Vec::from_iter(rigs.iter_mut().map(written));
    for (own, rig) in rigs.iter_mut().enumerate() {
        let others = shares.iter().enumerate().filter(|(at, _)| *at != own);
        let others = others.map(|(_, share)| (0.0, serde_json::from_slice(share).unwrap()));
        rig.replica.hear(rig.now, others);
    }
}
