//! Seeded faults and callers, judged by the clusters' own record.
//!
//! `CHAOS_CALLS` sets the size and `CHAOS_SEED` the seed; `--nocapture` shows the counts. The seed
//! fixes the faults and the callers, not how they interleave.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use futures_util::{StreamExt, future::join_all, stream};

use needs::needs;

use super::{
    chaos_later::{PLAYERS, live_and_reap},
    *,
};

const TTL: Duration = Duration::from_secs(3);
const LATEST_ALLOCATION: Duration = Duration::from_millis(2500);
const FAULT_SHARE: f64 = 0.2;
const CALLERS_AT_ONCE: usize = 64;

/// What one caller saw.
#[derive(Default)]
struct Seen {
    /// With their handles.
    servers: HashMap<String, String>,
    hung_up: bool,
    /// It was given a server more than once, while its key was sure to last.
    repeat_checked: bool,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

fn faults() -> Vec<Fault> {
    let mut faults = vec![
        Fault::Lose(Loss::Reset),
        Fault::Lose(Loss::Unavailable),
        Fault::Lose(Loss::Silence),
        Fault::Lose(Loss::Malformed),
        Fault::Late(ms(300)),
        Fault::Late(LATEST_ALLOCATION),
        Fault::LoseThenAllocate(Loss::Reset, ms(300)),
        Fault::LoseThenAllocate(Loss::Unavailable, LATEST_ALLOCATION),
        Fault::Drop(Loss::Reset),
        Fault::RefuseStream,
        Fault::contention(),
        Fault::update_conflict(),
        Fault::Lose(Loss::UpdateConflict),
    ];
    // A cut connection takes every call on it along, so it is rarer.
    faults.extend_from_within(..);
    faults.push(Fault::Lose(Loss::Disconnect));
    faults
}

/// One caller's allocation, with its duplicates and retries. Its servers are labelled `call`.
async fn caller(
    gateways: &[Gateway],
    index: usize,
    mut random: fastrand::Rng,
    sent: &AtomicUsize,
) -> Seen {
    let (keyed, mut seen, started) = (random.bool(), Seen::default(), Instant::now());
    let (duplicates, retries) = if keyed {
        (random.usize(1..=2), random.usize(..=2))
    } else {
        (1, 0)
    };
    let mut successes = 0;
    for _ in 0..=retries {
        let calls = (0..duplicates).map(|_| {
            let mut call = gateways[random.usize(..gateways.len())].call();
            call = call.field("metadata", json!({"labels": {"call": index.to_string()}}));
            if keyed {
                call = call.header(KEY, index.to_string());
            }
            call = match random.u8(..4) {
                0 => call.hang_up_after(ms(random.u64(100..400))),
                1 => call.deadline(ms(random.u64(100..1500))),
                _ => call,
            };
            if random.bool() {
                call = call.header("allocgate-wait", format!("{}ms", random.u64(1..3000)));
            }
            sent.fetch_add(1, Relaxed);
            call.via(if random.u8(..10) == 0 {
                Via::CurlHttp2
            } else {
                Via::Tonic
            })
        });
        for reply in join_all(calls).await {
            seen.hung_up |= !reply.answered;
            if reply.is_allocated() {
                let handle = handle_of(&reply);
                let earlier = seen.servers.insert(reply.server().into(), handle.clone());
                assert!(earlier.is_none_or(|earlier| earlier == handle));
                successes += 1;
            }
        }
        // Any later, and the key may rightly have expired between two calls.
        if started.elapsed() < TTL {
            assert!(
                seen.servers.len() <= 1,
                "key {index} got {:?}",
                seen.servers
            );
            seen.repeat_checked = successes > 1;
        }
        if !seen.servers.is_empty() && random.bool() {
            break;
        }
    }
    seen
}

/// The servers that the gateways' access logs say were sent to a caller.
fn answered_with(gateways: &[Gateway]) -> HashSet<String> {
    let logs: String = gateways.iter().map(|gateway| gateway.stdout()).collect();
    let calls = logs
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    calls
        .filter(|call| call["code"] == "OK")
        .map(|call| call["server"].as_str().unwrap().to_owned())
        .collect()
}

fn resize(cluster: &Cluster, servers: usize) {
    cluster.set_fleets(vec![
        Fleet::new(&cluster.name, servers).counter(PLAYERS, 0, 10),
    ]);
}

async fn chaos(replicas: usize, store: String) {
    let (calls, seed) = (
        setting("CHAOS_CALLS", 200) as usize,
        setting("CHAOS_SEED", 1),
    );
    let mut random = fastrand::Rng::with_seed(seed);
    let clusters = ["eu", "us", "asia"]
        .map(|name| Cluster::start_with(name, 0, |settings| settings.agent = name == "asia"));
    let start_gateways = || {
        join_all((0..replicas).map(|_| {
            Gateway::with(&clusters.each_ref().map(Cluster::policy))
                .flag(&store)
                .flag("--access-log")
                .flag(format!("--idempotency-ttl={}s", TTL.as_secs()))
                .flag("--remote-allocation-timeout=1s")
                .start()
        }))
    };
    let gateways = start_gateways().await;
    for cluster in &clusters {
        cluster.fail_randomly(random.u64(..), FAULT_SHARE, faults());
    }

    let (sent, mut reloads, mut churn) = (AtomicUsize::new(0), 0, random.fork());
    let callers = stream::iter(0..calls).map(|index| {
        let (seen, index) = (
            caller(&gateways, index, random.fork(), &sent),
            index.to_string(),
        );
        async { (index, seen.await) }
    });
    let reloading = async {
        loop {
            // Spells without a free server, so that calls wait.
            for cluster in &clusters {
                match reloads % 8 {
                    2 => resize(cluster, 2 * calls),
                    7 => resize(cluster, 0),
                    _ => {}
                }
            }
            let absent = churn.usize(..=clusters.len());
            let present = clusters
                .iter()
                .enumerate()
                .filter(|(index, _)| *index != absent);
            let policies =
                present.map(|(_, cluster)| cluster.policy().weight(churn.i64(1..1_000_000)));
            gateways[reloads % replicas]
                .set_policies(&policies.collect::<Vec<_>>())
                .await;
            reloads += 1;
            tokio::time::sleep(ms(300)).await;
        }
    };
    let seen: HashMap<String, Seen> = tokio::select! {
        seen = callers.buffer_unordered(CALLERS_AT_ONCE).collect() => seen,
        () = reloading => unreachable!(),
    };

    clusters.iter().for_each(|cluster| cluster.heal());
    // Not a limit: until then, more servers are allocated and keys of handed ones expire.
    tokio::time::sleep(TTL.max(LATEST_ALLOCATION) + ms(1500)).await;
    let handed: HashSet<_> = seen.values().flat_map(|seen| seen.servers.keys()).collect();
    assert_eq!(
        handed.len(),
        seen.values().map(|seen| seen.servers.len()).sum::<usize>(),
        "two callers share a server"
    );
    let allocated = || clusters.iter().flat_map(|cluster| cluster.allocated());

    let unaccounted = || -> Vec<_> {
        let answered = answered_with(&gateways);
        allocated()
            .filter(|server| !server.is_orphaned() && !answered.contains(&server.name))
            .collect()
    };
    let (mut left, mut progressed) = (unaccounted(), Instant::now());
    while !left.is_empty() {
        assert!(
            progressed.elapsed() < LIMIT,
            "seed {seed}: leaked {left:#?}"
        );
        tokio::time::sleep(ms(500)).await;
        let before = std::mem::replace(&mut left, unaccounted());
        if left.len() < before.len() {
            progressed = Instant::now();
        }
    }
    join_all(gateways.iter().map(stop)).await;

    let answered = answered_with(&gateways);
    let (mut labelled, mut crossed) = (0, 0);
    for server in allocated() {
        let (received, was_sent) = (
            handed.contains(&server.name),
            answered.contains(&server.name),
        );
        assert!(
            was_sent || !received,
            "seed {seed}: not in the access log: {server:?}"
        );
        assert_ne!(was_sent, server.is_orphaned(), "seed {seed}: {server:?}");
        labelled += usize::from(server.is_orphaned());
        if was_sent && !received {
            // The one excuse: the answer was on its way when its caller hung up.
            assert!(
                seen[&server.labels["call"]].hung_up,
                "seed {seed}: lost {server:?}"
            );
            crossed += 1;
        }
    }
    let lookups = clusters.iter().flat_map(|cluster| cluster.lookups());
    let found: HashSet<_> = lookups.filter_map(|lookup| lookup.server).collect();
    let recovered = found.iter().filter(|name| handed.contains(name)).count();
    let repeats = seen.values().filter(|seen| seen.repeat_checked).count();
    assert!(
        recovered > 0 && labelled > 0 && reloads > 0 && repeats > 0,
        "the faults did not bite"
    );
    println!(
        "replicas {replicas}, seed {seed}: {calls} callers, {} requests, {} hung up, {reloads} reloads; \
         {} allocated, {} received ({recovered} after a lookup), {labelled} labelled, \
         {crossed} sent as the caller hung up; {repeats} keys answered again with the same server",
        sent.into_inner(),
        seen.values().filter(|seen| seen.hung_up).count(),
        allocated().count(),
        handed.len(),
    );

    let gateways = start_gateways().await;
    for cluster in &clusters {
        resize(cluster, 2 * calls);
        cluster.fail_randomly(random.u64(..), FAULT_SHARE, faults());
    }
    let handed = seen.values().flat_map(|seen| &seen.servers);
    live_and_reap(&clusters, &gateways, handed, random).await;
}

#[needs(curl)]
#[tokio::test]
async fn in_memory() {
    chaos(1, "--idempotency-store=memory".into()).await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn two_replicas_on_redis() {
    let redis = Redis::start().await;
    chaos(2, redis.flag()).await;
}
