//! Replicas that share their demand through a Redis, in front of many clusters.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::*;

const CLUSTERS: usize = 36;
const CALLS: usize = 400;
/// A server for every call would be more than a small machine can start.
const MAX: usize = 2;

/// A waiting call to which the cluster of this number is nearest, and the others in a random order.
fn call_near(
    nearest: usize,
    clusters: &[LiveCluster],
    gateway: &Gateway,
    random: &mut fastrand::Rng,
) -> Call {
    let mut order = Vec::from_iter(clusters.iter().map(|cluster| cluster.name));
    order.swap(0, nearest);
    random.shuffle(&mut order[1..]);
    let latencies = order.iter().zip((10..).step_by(20));
    let latencies = Vec::from_iter(latencies.map(|(name, ms)| format!("{name}={ms}")));
    waiting(gateway.call(), 300).header("allocgate-latency", latencies.join(","))
}

/// Waits until every replica shows waiting calls, listed by cluster, of which `holds` is true.
async fn until_all_see(replicas: &[Gateway], what: &str, holds: impl Fn(&[usize]) -> bool) {
    let seen_by = async |replica| {
        let capacity = capacity(replica).await;
        let fleets = capacity["fleets"].as_array().unwrap().iter();
        Vec::from_iter(fleets.map(|fleet| fleet["waiting"].as_u64().unwrap() as usize))
    };
    let started = Instant::now();
    loop {
        let seen = join_all(replicas.iter().map(seen_by)).await;
        if seen.iter().all(|waiting| holds(waiting)) {
            return;
        }
        assert!(started.elapsed() < LIMIT, "not all see {what}: {seen:?}");
        sleep(ms(250)).await;
    }
}

/// The size that Agones has given each cluster's fleet, once all have had a few more reviews.
async fn sizes(clusters: &[LiveCluster], replicas: &[Gateway]) -> Vec<usize> {
    let reviews = (3 * CLUSTERS / replicas.len()) as u32;
    join_all(replicas.iter().map(|it| after_reviews(it, reviews))).await;
    let size = async |cluster: &LiveCluster| {
        let fleet = cluster.get("fleets", "arena").await.unwrap();
        fleet["spec"]["replicas"].as_u64().unwrap_or(0) as usize
    };
    join_all(clusters.iter().map(size)).await
}

/// Has the games of a cluster's full fleet call `Ready()`.
async fn finish_starting(cluster: &LiveCluster) {
    let servers = eventually_some("the fleet's pods to run", async || {
        sleep(ms(200)).await;
        Some(cluster.servers("Scheduled").await).filter(|servers| servers.len() == MAX)
    })
    .await;
    for server in servers {
        let name = server["metadata"]["name"].as_str().unwrap();
        let ready = json!({"status": {"state": "RequestReady"}});
        cluster.patch("gameservers", name, ready).await;
    }
}

#[needs(agones, redis)]
#[tokio::test]
async fn every_replica_sees_every_waiting_call_however_latencies_order_the_clusters() {
    // With Agones's usual pause between batches, a call would need 18 s to hear from every cluster.
    let allocator = Arc::new(LiveAllocator::start(&["--allocation-batch-wait-time=10ms"]).await);
    let mut clusters = Vec::new();
    for number in 0..CLUSTERS {
        let name = format!("shared-{number:02}").leak();
        clusters.push(LiveCluster::behind(allocator.clone(), name).await);
    }
    let policies = Vec::from_iter(clusters.iter().map(LiveCluster::scaled_policy));
    let redis = Redis::start().await;
    let replica = |_| {
        let setup = Gateway::with(&policies).flag("--scaling-port=0");
        setup.flag(redis.flag()).start()
    };
    let replicas = join_all((0..3).map(replica)).await;
    // Each replica answers for a third of the fleets. No game is Ready until the test says so, which
    // keeps the number of waiting calls exact.
    for (cluster, replica) in clusters.iter().zip(replicas.iter().cycle()) {
        let url = cluster.scaling_url(replica, &format!("max={MAX}&startup=5m"));
        cluster.create(slow_fleet("arena", 3600)).await;
        cluster.create(autoscaler("arena", webhook(&url))).await;
    }
    join_all(replicas.iter().map(|it| until_fleets_report(it, CLUSTERS))).await;
    assert_eq!(sizes(&clusters, &replicas).await, [0; CLUSTERS]);

    // A few calls show that the right fleets grow, which all the calls cannot, since they fill
    // every fleet. None comes to the replica that answers for its nearest cluster.
    let (mut random, mut calls) = (fastrand::Rng::with_seed(1), JoinSet::new());
    let mut nearest = [0; CLUSTERS];
    for number in (0..CLUSTERS).step_by(7) {
        let replica = &replicas[(number + 1) % replicas.len()];
        calls.spawn(call_near(number, &clusters, replica, &mut random).grpc());
        nearest[number] += 1;
    }
    until_all_see(&replicas, "the first calls", |seen| seen == nearest).await;
    for (cluster, _) in clusters.iter().zip(nearest).filter(|(_, calls)| *calls > 0) {
        let has_grown = |fleet: &Value| fleet["spec"]["replicas"].as_u64() > Some(0);
        cluster
            .until("fleets", "arena", "a server", has_grown)
            .await;
    }
    let first_sizes = sizes(&clusters, &replicas).await;
    println!("for {} calls, the sizes are {first_sizes:?}", calls.len());
    let grown = Vec::from_iter(first_sizes.iter().map(|size| usize::from(*size > 0)));
    assert_eq!(grown, nearest, "the sizes are {first_sizes:?}");

    // One replica takes most of the calls, because all that it has to tell must fit in one message.
    while calls.len() < CALLS {
        let replica = &replicas[usize::from(calls.len() % 10 == 0)];
        let number = random.usize(..CLUSTERS);
        calls.spawn(call_near(number, &clusters, replica, &mut random).grpc());
    }
    let sum_is = |count| move |seen: &[usize]| seen.iter().sum::<usize>() == count;
    until_all_see(&replicas, "all the calls", sum_is(CALLS)).await;
    for cluster in &clusters {
        until_sized(cluster, "arena", MAX as u32).await;
    }
    assert_eq!(sizes(&clusters, &replicas).await, [MAX; CLUSTERS]);
    until_all_see(&replicas, "all the calls still", sum_is(CALLS)).await;

    for cluster in &clusters {
        finish_starting(cluster).await;
    }
    let mut replies = Vec::new();
    while replies.len() < MAX * CLUSTERS {
        let reply = tokio::time::timeout(LIMIT, calls.join_next()).await;
        let reply = reply.unwrap_or_else(|_| panic!("only {} were served", replies.len()));
        replies.push(reply.unwrap().unwrap());
    }
    assert_served(&replies);
    for cluster in &clusters {
        let its_own = |reply: &&Reply| reply.cluster() == cluster.name;
        cluster
            .assert_allocated(replies.iter().filter(its_own))
            .await;
    }
    until_all_see(&replicas, "the calls that are left", sum_is(calls.len())).await;
}
