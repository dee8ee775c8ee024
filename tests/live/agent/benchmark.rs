//! The agent beside Agones's allocator. docs/performance.md has the method and the figures.

use std::{collections::BTreeSet, fs, time::Instant};

use futures_util::{StreamExt, stream};

use super::*;

const SAMPLES: usize = 100;
const BURST: usize = 1000;
const CALLERS: usize = 100;

/// Servers that Agones makes Ready without a pod, a hundred to a node. Pods would take most of the
/// two cores, and play no part in an allocation.
pub async fn add_servers(cluster: &LiveCluster, group: &str, count: usize, seats: usize) {
    let server = |number: usize| {
        let mut spec = lobbies(group, 0, seats)["spec"]["template"]["spec"].take();
        spec["ports"] = json!([{"name": "default", "portPolicy": "Static", "hostPort": 7000 + number % 100, "containerPort": 7654}]);
        let metadata = json!({
            "name": format!("{group}-{number:05}"),
            "labels": {"agones.dev/fleet": group, "agones.dev/gameserverset": format!("{group}-1"), "game": "arena", "version": "1.0"},
            "annotations": {"agones.dev/dev-address": format!("192.0.2.{}", number / 100 + 1)},
        });
        json!({"apiVersion": "agones.dev/v1", "kind": "GameServer", "metadata": metadata, "spec": spec})
    };
    let create = async |number| drop(cluster.create(server(number)).await);
    stream::iter(0..count).for_each_concurrent(4, create).await;
    let is_ready = |server: &Value| server["status"]["state"] == "Ready";
    for number in count.saturating_sub(100)..count {
        cluster
            .until_server(&format!("{group}-{number:05}"), "Ready", is_ready)
            .await;
    }
    // The controller's events trail behind.
    tokio::time::sleep(ms(3000 + 3 * count.min(2000) as u64)).await;
}

fn from(call: Call, group: &str) -> Call {
    call.field(
        "gameServerSelectors",
        json!([{"matchLabels": {"agones.dev/fleet": group}}]),
    )
}

/// In milliseconds, after a pause of random length.
async fn time<T>(work: impl Future<Output = T>) -> (f64, T) {
    tokio::time::sleep(ms(fastrand::u64(40..120))).await;
    let began = Instant::now();
    let result = work.await;
    (began.elapsed().as_secs_f64() * 1000.0, result)
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// In milliseconds, from ticks of 10.
fn cpu_time(process: &Process) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields
        .skip(11)
        .take(2)
        .map(|ticks| 10.0 * ticks.parse::<f64>().unwrap())
        .sum()
}

fn peak_mebibytes(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
}

/// Calls and bare writes take turns, so that both meet the same machine.
async fn time_to_a_server(cluster: &LiveCluster, gateway: &Gateway) {
    add_servers(cluster, "timed", SAMPLES, 4).await;
    add_servers(cluster, "bare", SAMPLES, 4).await;
    let (mut calls, mut writes) = (Vec::new(), Vec::new());
    for number in 0..SAMPLES {
        // A call is as likely to arrive at any moment of Agones's pause.
        tokio::time::sleep(ms(fastrand::u64(..500))).await;
        let (took, reply) = time(from(gateway.call(), "timed").grpc()).await;
        calls.extend(reply.is_allocated().then_some(took));
        let server = cluster.server(&format!("bare-{number:05}")).await.unwrap();
        let version = json!({"resourceVersion": server["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": version, "status": {"state": "Allocated"}});
        writes.push(
            time(cluster.patch("gameservers", name_of(&server), patch))
                .await
                .0,
        );
    }
    assert_eq!(calls.len(), SAMPLES);
    let (call, write) = (median(calls), median(writes));
    println!(
        "  median call {call:.1} ms, write {write:.1} ms: {:.2} x",
        call / write
    );
}

async fn crowd(cluster: &LiveCluster, gateway: &Gateway, group: &str, spread: u64) {
    add_servers(cluster, group, 10, 50).await;
    let player = async |number: u64| {
        tokio::time::sleep(ms(spread * number / 60)).await;
        seat(&any_seat(gateway.call(), group), number).grpc().await
    };
    let replies = join_all((0..60).map(player)).await;
    let served = Vec::from_iter(
        replies
            .iter()
            .filter(|it| it.is_allocated())
            .map(Reply::server),
    );
    let servers = BTreeSet::from_iter(&served).len();
    println!(
        "  60 players in {spread} ms: {} refused, on {servers} servers",
        60 - served.len()
    );
}

async fn joins(cluster: &LiveCluster, gateway: &Gateway) {
    add_servers(cluster, "joined", 1, 100).await;
    let began = from(gateway.call(), "joined").grpc().await;
    let join = gateway.call().header(HANDLE, handle_of(&began));
    let (took, replies) = time(join_all((0..100).map(|number| seat(&join, number).grpc()))).await;
    let seated = replies.iter().filter(|reply| reply.is_allocated()).count();
    println!("  100 joins: {seated} seated, in {took:.0} ms");
}

async fn burst(cluster: &LiveCluster, gateway: &Gateway, allocator: &Process) {
    add_servers(cluster, "burst", BURST, 4).await;
    let cpu_before = cpu_time(allocator);
    let calls = stream::iter(0..BURST).map(|_| from(gateway.call(), "burst").grpc());
    let (took, replies) = time(calls.buffer_unordered(CALLERS).collect::<Vec<_>>()).await;
    let served = replies.iter().filter(|reply| reply.is_allocated()).count() as f64;
    // The events are part of the cost.
    tokio::time::sleep(ms(10_000)).await;
    let cpu = (cpu_time(allocator) - cpu_before) / served;
    println!(
        "  {served} allocations: {:.0} a second, {cpu:.2} ms of CPU each",
        served / took * 1000.0
    );
}

#[needs(agones)]
#[tokio::test]
#[ignore = "a measurement"]
async fn the_agent_beside_agones_s_allocator() {
    let cases: [(_, &[_]); 3] = [
        ("bench-agent", &[]),
        ("bench-10ms", &["--allocation-batch-wait-time=10ms"]),
        ("bench-500ms", &[]),
    ];
    for (name, flags) in cases {
        let cluster = LiveCluster::start_with(name, flags).await;
        let mut agent = None;
        if name == "bench-agent" {
            cluster.allocator.process.signal("KILL");
            agent = Some(cluster.agent(&["--players=list:players"]).await);
        }
        let policy =
            (agent.as_ref()).map_or(cluster.policy(), |agent| cluster.policy_for(&[agent]));
        let gateway = Gateway::start(&[policy]).await;
        println!("{name}");
        time_to_a_server(&cluster, &gateway).await;
        crowd(&cluster, &gateway, "spread", 2000).await;
        crowd(&cluster, &gateway, "sudden", 0).await;
        joins(&cluster, &gateway).await;
        burst(
            &cluster,
            &gateway,
            agent.as_deref().unwrap_or(&cluster.allocator.process),
        )
        .await;
    }
}

#[needs(agones)]
#[tokio::test]
#[ignore = "a measurement"]
async fn the_agent_with_ten_thousand_servers() {
    let mut sides = Vec::new();
    for (name, count) in [("bench-100", 100), ("bench-10000", 10_000)] {
        let cluster = LiveCluster::start(name).await;
        cluster.allocator.process.signal("KILL");
        add_servers(&cluster, "arena", count, 4).await;
        let agent = cluster.agent(&["--players=list:players"]).await;
        let gateway = gateway(&[cluster.policy_for(&[&agent])]).await;
        sides.push((cluster, agent, gateway));
    }
    let by_seats = json!([{"type": "List", "key": "players"}]);
    let compare = async |what: &str, samples: usize, call: &dyn Fn(&Gateway, usize) -> Call| {
        let mut times = [Vec::new(), Vec::new()];
        for number in 0..samples {
            for ((.., gateway), times) in sides.iter().zip(&mut times) {
                let (took, reply) = time(call(gateway, number).grpc()).await;
                assert!(reply.is_allocated(), "{reply:?}");
                times.push(took);
            }
        }
        let [small, large] = times.map(median);
        println!(
            "{what}: {small:.1} ms with 100, {large:.1} ms with 10,000: {:.2} x",
            large / small
        );
    };
    let plain = |gateway: &Gateway| from(gateway.call(), "arena");
    compare("Packed", 25, &|gateway, _| plain(gateway)).await;
    compare("Distributed", 25, &|gateway, _| {
        plain(gateway).field("scheduling", "Distributed")
    })
    .await;
    compare("priorities", 25, &|gateway, _| {
        plain(gateway).field("priorities", by_seats.clone())
    })
    .await;

    // The large cluster is filled to the same share, with a player on each server.
    let (cluster, agent, gateway) = &sides[1];
    let calls = stream::iter(0..7425)
        .map(|number| seat(&plain(gateway), format!("player-{number:020}")).grpc());
    let replies = calls.buffer_unordered(20).collect::<Vec<_>>().await;
    assert!(replies.iter().all(Reply::is_allocated));
    tokio::time::sleep(ms(20_000)).await;
    compare("a seat", 50, &|gateway, number| {
        seat(&any_seat(gateway.call(), "arena"), number)
    })
    .await;

    let (took, page) = time(list_matches(gateway.call(), "contains=players:7")).await;
    println!(
        "where a player is: {took:.0} ms, {} match",
        match_names(&page.json).len()
    );
    cluster.delete("gameservers", replies[0].server()).await;
    let (took, found) = time(find(gateway.call(), &handle_of(&replies[0]), Via::Tonic)).await;
    println!("an ended match: {:?} in {took:.0} ms", found.code);
    println!(
        "peak memory: {} MiB with 100, {} MiB with 10,000",
        peak_mebibytes(&sides[0].1),
        peak_mebibytes(agent)
    );

    // A copy has to list the servers for a match that began within 10 s of its own start.
    tokio::time::sleep(ms(10_000)).await;
    let (cluster, agent, gateway) = sides.remove(1);
    let (took, agent) = time(agent.restart()).await;
    println!(
        "a restart: ready in {took:.0} ms, with {} MiB",
        peak_mebibytes(&agent)
    );
    tokio::time::sleep(ms(2000)).await;
    let handle = handle_of(&replies[0]);
    for changes_a_second in [10, 0] {
        let games = async {
            for reply in replies.iter().skip(1).take(10 * changes_a_second) {
                let label = json!({"metadata": {"labels": {"round": "2"}}});
                cluster.patch("gameservers", reply.server(), label).await;
                tokio::time::sleep(ms(1000 / changes_a_second as u64)).await;
            }
        };
        let ((took, found), ()) =
            tokio::join!(time(find(gateway.call(), &handle, Via::Tonic)), games);
        println!(
            "a match that ended before it, with {changes_a_second} changes a second: {:?} in {took:.0} ms",
            found.code
        );
        tokio::time::sleep(ms(20_000)).await;
    }

    let brief = plain(&gateway).grpc().await;
    cluster.delete("gameservers", brief.server()).await;
    let _agent = agent.restart().await;
    tokio::time::sleep(ms(5000)).await;
    let (took, found) = time(find(gateway.call(), &handle_of(&brief), Via::Tonic)).await;
    println!(
        "a match that began and ended just before a restart, with no change since: {:?} in {took:.0} ms",
        found.code
    );
}
