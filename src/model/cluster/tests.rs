mod allocation;
mod as_in_agones;
mod handles;
mod overflow;

use std::time::Duration;

use allocgate_api::{ATTEMPT_LABEL, ORPHANED, json::read_request, pb};
use jiff::Timestamp;
use prost::Message;
use serde_json::{Value, json};

use super::{Cluster, ClusterSettings, Refused, Taken};
use crate::{Autoscaler, Fleet, MAX_SERVER_BYTES, State};

const START: Duration = Duration::ZERO;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Nodes hold three servers each.
fn cluster(fleets: &[Fleet]) -> Cluster {
    cluster_with(fleets, |_| {})
}

fn cluster_with(fleets: &[Fleet], edit: impl FnOnce(&mut ClusterSettings)) -> Cluster {
    let mut settings = ClusterSettings {
        servers_per_node: 3,
        ..ClusterSettings::default()
    };
    edit(&mut settings);
    Cluster::new(settings, fleets.to_vec(), Timestamp::UNIX_EPOCH)
}

/// In the default namespace, unless it names one.
fn request(mut json: Value) -> pb::AllocationRequest {
    if json["namespace"].is_null() {
        json["namespace"] = "default".into();
    }
    let read = read_request(json.to_string().as_bytes()).unwrap();
    assert_eq!(read.ignored, [""; 0]);
    pb::AllocationRequest::decode(&*read.message).unwrap()
}

/// A server's place in the order of creation, from 1.
fn number(name: &str) -> u64 {
    u64::from_str_radix(name.rsplit('-').next().unwrap(), 16).unwrap()
}

impl Cluster {
    fn take(&mut self, json: Value, now: Duration) -> Option<u64> {
        match self.allocate(&request(json), &mut Taken::new(), now) {
            Ok(answer) => Some(number(&answer.game_server_name)),
            Err(Refused::NoServer) => None,
            Err(Refused::Invalid(fault)) => panic!("{fault}"),
        }
    }

    fn numbers(&mut self, state: State, now: Duration) -> Vec<u64> {
        let servers = self.servers(now).filter(|server| server.state == state);
        servers.map(|server| number(&server.name)).collect()
    }
}

#[test]
fn first_replicas_are_ready_and_later_ones_start_slowly() {
    let mut cluster = cluster_with(&[Fleet::new("a", 1)], |settings| {
        settings.startup_delay = seconds(10)
    });
    cluster.apply(vec![Fleet::new("a", 2)], seconds(5));
    assert_eq!(cluster.take(json!({}), seconds(5)), Some(1));
    assert_eq!(cluster.numbers(State::Starting, seconds(14)), [2]);
    assert_eq!(cluster.take(json!({}), seconds(14)), None);
    assert_eq!(cluster.take(json!({}), seconds(15)), Some(2));
}

#[test]
fn a_match_ends_on_time_and_its_server_is_replaced() {
    let mut cluster = cluster_with(&[Fleet::new("a", 1)], |settings| {
        settings.match_length = Some(seconds(60));
        settings.startup_delay = seconds(10);
    });
    cluster.take(json!({}), seconds(1));
    let backfill = json!({"gameServerSelectors": [{"gameServerState": "ALLOCATED"}]});
    assert_eq!(cluster.take(backfill, seconds(60)), Some(1));
    // The replacement started at 61, though nobody looked until now.
    assert_eq!(cluster.numbers(State::Ready, seconds(71)), [2]);
    assert_eq!(cluster.servers(seconds(71)).count(), 1);
}

#[test]
fn an_orphan_shuts_down_after_its_grace_unless_it_is_stamped_again() {
    let mut cluster = cluster_with(&[Fleet::new("a", 2)], |settings| {
        settings.orphan_grace = Some(seconds(5))
    });
    let relabel = |from: &str, to: &str| {
        json!({
            "gameServerSelectors": [{"gameServerState": "ALLOCATED", "matchLabels": {ATTEMPT_LABEL: from}}, {}],
            "metadata": {"labels": {ATTEMPT_LABEL: to}},
        })
    };
    assert_eq!(cluster.take(relabel("none", ORPHANED), START), Some(1));
    assert_eq!(
        cluster.take(relabel(ORPHANED, "saved"), seconds(4)),
        Some(1)
    );
    assert_eq!(
        cluster.take(relabel("saved", ORPHANED), seconds(4)),
        Some(1)
    );
    assert_eq!(cluster.numbers(State::Allocated, seconds(8)), [1]);
    assert_eq!(cluster.numbers(State::Ready, seconds(9)), [2, 3]);
    assert_eq!(cluster.numbers(State::Allocated, seconds(9)), [0; 0]);
}

#[test]
fn every_hit_changes_last_allocated() {
    let mut cluster = cluster(&[Fleet::new("a", 1)]);
    let any = json!({"gameServerSelectors": [{"gameServerState": "ALLOCATED"}, {}]});
    let times = [START, START, seconds(1)].map(|now| {
        cluster.take(any.clone(), now).unwrap();
        let annotations = &cluster.servers(now).next().unwrap().annotations;
        annotations["agones.dev/last-allocated"]
            .parse::<Timestamp>()
            .unwrap()
    });
    assert!(times.is_sorted_by(|a, b| a < b), "{times:?}");
}

#[test]
fn a_server_back_in_ready_keeps_its_labels_and_outlives_its_last_match() {
    let mut cluster = cluster_with(&[Fleet::new("a", 2)], |settings| {
        settings.match_length = Some(seconds(10))
    });
    cluster.take(json!({"metadata": {"labels": {"map": "dust"}}}), START);
    let name = cluster.servers(START).next().unwrap().name.clone();
    cluster.edit(&name, |server| server.state = State::Ready, seconds(5));
    let on_dust = json!({"gameServerSelectors": [{"matchLabels": {"map": "dust"}}]});
    assert_eq!(cluster.take(on_dust.clone(), seconds(11)), Some(1));
    assert_eq!(cluster.take(on_dust, seconds(11)), None);
    cluster.delete(&name, seconds(12));
    assert_eq!(cluster.numbers(State::Ready, seconds(12)), [2, 3]);
}

#[test]
fn packed_fills_a_node_at_a_time_and_distributed_spreads() {
    let nodes = |scheduling| -> Vec<_> {
        let mut cluster = cluster(&[Fleet {
            scheduling,
            ..Fleet::new("a", 10)
        }]);
        cluster
            .servers(START)
            .map(|server| server.simulated.node)
            .collect()
    };
    use pb::allocation_request::SchedulingStrategy::{Distributed, Packed};
    assert_eq!(nodes(Packed), [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]);
    assert_eq!(nodes(Distributed), [0, 1, 2, 0, 1, 2, 0, 1, 2, 3]);
}

#[test]
fn scaling_down_empties_the_least_full_node_and_spares_matches() {
    let mut cluster = cluster(&[Fleet::new("a", 5)]);
    cluster.take(json!({}), START);
    cluster.apply(vec![Fleet::new("a", 3)], START);
    assert_eq!(cluster.numbers(State::Ready, START), [2, 3]);
    cluster.apply(vec![Fleet::new("a", 0)], START);
    assert_eq!(cluster.numbers(State::Allocated, START), [1]);
    assert_eq!(cluster.servers(START).count(), 1);
}

#[test]
fn an_autoscaled_fleet_keeps_its_size_through_an_edit_and_stays_within_the_cluster() {
    let autoscaler = Some(Autoscaler {
        interval: seconds(1),
        chain: Vec::new(),
    });
    let fleet = Fleet {
        autoscaler,
        ..Fleet::new("a", 0)
    };
    let mut cluster = cluster(std::slice::from_ref(&fleet));
    cluster.set_replicas(&fleet, 4, START);
    cluster.apply(vec![fleet.clone().label("version", "2")], START);
    assert_eq!(cluster.numbers(State::Ready, START), [5, 6, 7, 8]);

    let mut heavy = fleet.clone();
    let annotations = &mut heavy.template.metadata.annotations;
    annotations.insert("a".into(), "x".repeat(MAX_SERVER_BYTES / 8));
    cluster.apply(vec![heavy], START);
    cluster.set_replicas(&fleet, 20, START);
    assert_eq!(cluster.status(&fleet, START).replicas, 7);
}

#[test]
fn a_deleted_fleet_takes_its_matches_with_it() {
    let mut cluster = cluster(&[Fleet::new("a", 2), Fleet::new("b", 1)]);
    cluster.fill(START);
    cluster.apply(vec![Fleet::new("b", 1)], START);
    assert_eq!(cluster.numbers(State::Allocated, START), [3]);
}

#[test]
fn fleets_keep_their_size_and_ports_stay_unique_whatever_happens() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cluster = cluster_with(&[], |settings| {
            settings.match_length = Some(seconds(20));
            settings.startup_delay = seconds(3);
        });
        let (mut replicas, mut given) = (0, std::collections::HashSet::new());
        for now in (0..150).map(seconds) {
            if rng.u8(..10) == 0 {
                replicas = rng.usize(..15);
                let version = rng.u8(..3).to_string();
                cluster.apply(
                    vec![Fleet::new("a", replicas).label("version", &version)],
                    now,
                );
            }
            let had_ready = !cluster.numbers(State::Ready, now).is_empty();
            let taken = cluster.take(json!({}), now);
            assert_eq!(taken.is_some(), had_ready, "seed {seed}");
            assert!(
                taken.is_none_or(|number| given.insert(number)),
                "seed {seed}"
            );
            let allocated = cluster.numbers(State::Allocated, now).len();
            let sockets: std::collections::HashSet<_> = cluster
                .servers(now)
                .map(|server| (server.simulated.node, server.ports[0].1))
                .collect();
            assert_eq!(
                cluster.servers(now).count(),
                replicas.max(allocated),
                "seed {seed}"
            );
            assert_eq!(sockets.len(), replicas.max(allocated), "seed {seed}");
        }
    }
}
