mod closed_loop;
mod counting;
mod incidents;
mod launch;
mod needs;
mod operations;
mod promise;
mod properties;
mod replicas;
mod retrying;
mod seats;

use std::{sync::Arc, time::Duration};

use allocgate_api::pb::{self, game_server_selector::GameServerState};
use allocgate_config::policy::Policy;

use super::{
    CallPlan, Candidate, Seconds,
    fleet::Access,
    kind::{Kind, Pool},
    ledger::{End, Entry, Key, Ledger},
    planner::Planner,
    review::{self, Report, Status},
    share::Share,
    spread::Load,
};

const ROOMY: &str = "max=1000&startup=6s";
const EMPTY: Status = Status {
    replicas: 0,
    ready_replicas: 0,
    reserved_replicas: 0,
    allocated_replicas: 0,
    allocations: 0,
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
        Default::default,
        Duration::ZERO,
    )
}

fn kind(policies: &[Policy], selectors: &[pb::GameServerSelector]) -> Kind {
    try_kind(policies, selectors).unwrap()
}

fn one_cluster() -> Kind {
    kind(&[policy("a", 1, 1)], &[arena()])
}

fn two_tiers() -> Kind {
    kind(&[policy("a", 1, 1), policy("b", 2, 1)], &[arena()])
}

fn served_by(cluster: &str) -> End<'_> {
    let fleet = "arena";
    End::Served { cluster, fleet }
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
struct Rig {
    ledger: Ledger,
    planner: Planner,
    now: Seconds,
    closed: Vec<(String, Access)>,
}

/// A rig that knows these empty fleets.
fn rig(fleets: &[(&str, &str)]) -> Rig {
    let mut rig = Rig {
        ledger: Ledger::default(),
        planner: Planner::new(fastrand::u64(..)),
        now: 0.0,
        closed: Vec::new(),
    };
    for (place, query) in fleets {
        rig.review(place, query, EMPTY);
    }
    rig
}

impl Rig {
    fn count(&mut self) {
        self.planner.count(self.now, self.ledger.take());
    }

    fn plan(&mut self) {
        self.count();
        self.planner.plan(self.now, |pool: &Pool| {
            let closed = self.closed.iter().find(|(name, _)| *name == pool.cluster);
            closed.map_or(Access::Open, |(_, access)| *access)
        });
    }

    fn answer(&mut self, report: Report) -> u32 {
        self.count();
        let asked = self.planner.ask(self.now, report).unwrap();
        self.plan();
        self.planner.answer(self.now, asked)
    }

    fn review(&mut self, place: &str, query: &str, status: Status) -> u32 {
        self.answer(report(place, query, status))
    }

    /// The fleets' loads, sorted by cluster and fleet name.
    fn loads(&mut self) -> Vec<Load> {
        self.plan();
        Vec::from_iter(self.planner.fleets.sorted().map(|fleet| fleet.load))
    }

    fn waiting(&mut self) -> Vec<u32> {
        let loads = self.loads();
        Vec::from_iter(loads.iter().map(|load| load.waiting.round() as u32))
    }

    /// The calls that have counted for each fleet.
    fn counted(&mut self) -> Vec<u32> {
        self.plan();
        let demands = self.planner.fleets.sorted().map(|fleet| &fleet.demand);
        Vec::from_iter(demands.map(|it| (it.at_once + it.not_at_once).round() as u32))
    }

    fn arrive(&self, kind: &Kind, key: Option<u64>) -> Entry {
        Entry {
            kind: Arc::new(kind.clone()),
            key: key.map(|key| Key::new("", &key.to_be_bytes())),
            arrived: self.now,
            waits: false,
        }
    }

    fn call(&mut self, kind: &Kind, key: Option<u64>, end: End<'_>) {
        self.ledger.end(self.now, &self.arrive(kind, key), end);
    }

    fn wait(&mut self, kind: &Kind, calls: usize) -> Vec<Entry> {
        let wait = |_| {
            let mut entry = self.arrive(kind, None);
            self.ledger.wait(&mut entry);
            entry
        };
        (0..calls).map(wait).collect()
    }
}

/// Exchanges the rigs' shares, as Redis would. Their clocks need not agree. Returns the size of the
/// largest share.
fn exchange(rigs: &mut [Rig]) -> usize {
    let shares = Vec::from_iter(rigs.iter_mut().map(|rig| {
        rig.count();
        serde_json::to_vec(&rig.planner.share(rig.now)).unwrap()
    }));
    for (own, rig) in rigs.iter_mut().enumerate() {
        let others = shares.iter().enumerate().filter(|(at, _)| *at != own);
        let others = others.map(|(_, share)| serde_json::from_slice(share).unwrap());
        let mut others: Vec<Share> = others.collect();
        for share in &mut others {
            share.move_to_clock(rig.now);
            rig.ledger.hear(&share.keys);
        }
        rig.planner.hear(rig.now, others);
    }
    shares.iter().map(Vec::len).max().unwrap()
}
