//! Redis as people rent it: old and new, Valkey, under an ACL, and in cluster mode.

use super::*;

/// The servers that the manual names. `redis-server` is Debian's, Redis 7.
const SERVERS: [&str; 4] = ["redis-6", "redis-server", "redis-8", "valkey-9"];

/// The manual's ACL command, for a user whose password is `PASSWORD`.
fn documented_acl() -> Vec<&'static str> {
    let manual = include_str!("../../../docs/redis.md");
    let line = manual.lines().find(|line| line.starts_with("ACL SETUSER"));
    line.unwrap().split(' ').collect()
}

/// A replay, and a server that goes from its key to recovery: every operation on the store.
async fn use_every_operation(eu: &Cluster, url: &str) -> Gateway {
    let gateway = Gateway::with(&[eu.policy()])
        .env("IDEMPOTENCY_STORE", url)
        .flag("--idempotency-ttl=3s")
        .start()
        .await;
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    let call = gateway.call().header(KEY, "replayed");
    assert_eq!(
        call.clone().grpc().await.server(),
        call.grpc().await.server()
    );
    let lost = gateway.call().header(KEY, "lost");
    hang_up(&gateway, eu, lost, Via::Tonic).await;
    eu.release();
    wait_for_orphans(eu, 1).await;
    gateway
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn every_server_works_under_the_documented_acl_and_says_when_it_is_full() {
    let checks = SERVERS.map(async |server| {
        let (eu, mut redis) = (Cluster::start("eu", 10), Redis::stopped());
        redis.run_as(server, &[]).await;
        redis.cli(&documented_acl()).await;
        let url = format!("redis://allocgate:PASSWORD@{}/3", redis.address());
        let gateway = use_every_operation(&eu, &url).await;

        eu.fail_next(1, Fault::Hold);
        let under_way = tokio::spawn(gateway.call().header(KEY, "under-way").grpc());
        wait_for_requests(&eu, 3).await;
        redis.cli(&["CONFIG", "SET", "maxmemory", "1"]).await;
        eu.release();
        assert_eq!(under_way.await.unwrap().cluster(), "eu", "{server}");
        let refused = gateway.call().header(KEY, "new").grpc().await;
        assert!(refused.message.contains("full"), "{server}: {refused:?}");
        assert_eq!(gateway.metric(STORE_UP, "").await, 1.0, "{server}");
        assert_eq!(redis.cli(&["ACL", "LOG"]).await, "", "{server}");
    });
    futures_util::future::join_all(checks).await;
}

#[needs(redis)]
#[tokio::test]
async fn scripts_touch_only_the_keys_that_they_declare() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let monitor = Process::spawn(redis.cli_command(&["MONITOR"]));
    eventually("the monitor", async || monitor.stdout().contains("OK")).await;
    use_every_operation(&eu, &redis.url()).await;

    let (commands, mut declared, mut touched) = (monitor.stdout(), Vec::new(), String::new());
    for line in commands.lines() {
        let words: Vec<_> = line.split('"').skip(1).step_by(2).collect();
        match words[..] {
            ["EVALSHA", _, count, ref rest @ ..] => {
                declared = rest[..count.parse().unwrap()].to_vec();
                assert!(!declared.is_empty(), "{line}");
            }
            [_, key, ..] if line.contains(" lua] ") => {
                assert!(declared.contains(&key), "{line} after {declared:?}");
                touched += key;
            }
            _ => {}
        }
    }
    for kind in [":key:", ":key-due", ":recovery:", ":recovery-due"] {
        assert!(touched.contains(kind), "{kind}");
    }
}

/// A node in cluster mode that has the slots from 0 to `last_slot`, and the port of its bus.
async fn shard(server: &str, last_slot: u16) -> (Redis, ReservedPort) {
    let (mut redis, bus) = (Redis::stopped(), ReservedPort::default());
    let (bus_port, last_slot) = (bus.port().to_string(), last_slot.to_string());
    let arguments = [
        "--cluster-enabled",
        "yes",
        "--cluster-port",
        &bus_port,
        "--cluster-require-full-coverage",
        "no",
    ];
    redis.run_as(server, &arguments).await;
    redis
        .cli(&["CLUSTER", "ADDSLOTSRANGE", "0", &last_slot])
        .await;
    wait_for_cluster(&redis, "cluster_state:ok").await;
    (redis, bus)
}

async fn wait_for_cluster(redis: &Redis, fact: &str) {
    eventually(fact, async || {
        redis.cli(&["CLUSTER", "INFO"]).await.contains(fact)
    })
    .await;
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn cluster_mode_works_with_one_shard() {
    let checks = SERVERS[1..].iter().map(async |server| {
        let (redis, _bus) = shard(server, 16383).await;
        redis.cli(&documented_acl()).await;
        let url = format!("redis://allocgate:PASSWORD@{}", redis.address());
        let gateway = use_every_operation(&Cluster::start("eu", 10), &url).await;
        assert!(gateway.logged("store failed").is_empty(), "{server}");
    });
    futures_util::future::join_all(checks).await;
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn a_cluster_that_cannot_work_is_named_once_however_it_shows() {
    let ways = [
        ("redis-server", "", "two shards"),
        ("valkey-9", "", "two shards"),
        ("redis-server", "/1", "one shard"),
        ("redis-server", "", "two shards, no INFO"),
    ];
    let checks = ways.map(async |(server, database, way)| {
        let eu = Cluster::start("eu", 10);
        let (redis, _bus) = shard(
            server,
            if way.starts_with("two shards") {
                16382
            } else {
                16383
            },
        )
        .await;
        let (mut other, bus) = (Redis::stopped(), ReservedPort::default());
        if way.starts_with("two shards") {
            let (port, bus) = (other.address().port().to_string(), bus.port().to_string());
            other
                .run_as(
                    server,
                    &["--cluster-enabled", "yes", "--cluster-port", &bus],
                )
                .await;
            other.cli(&["CLUSTER", "ADDSLOTS", "16383"]).await;
            redis
                .cli(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus])
                .await;
            wait_for_cluster(&redis, "cluster_size:2").await;
        }
        if way.ends_with("no INFO") {
            redis.cli(&["ACL", "SETUSER", "default", "-info"]).await;
        }
        let gateway = Gateway::with(&[eu.policy()])
            .flag(redis.flag() + database)
            .start()
            .await;
        gateway.wait_for_log("cluster mode").await;
        for _ in 0..3 {
            let refused = gateway.call().header(KEY, "k").grpc().await;
            refused.assert_status(503, Code::Unavailable);
        }
        assert!(gateway.call().grpc().await.is_allocated());
        stop(&gateway).await;
        assert_eq!(gateway.logged("cluster mode").len(), 1);
        assert!(gateway.logged("store failed").is_empty());
    });
    futures_util::future::join_all(checks).await;
}

/// The memory store keeps the same body as Redis, and counts 320 bytes more.
#[needs(redis)]
#[tokio::test]
async fn a_key_costs_no_more_than_the_manual_says() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let setup = Gateway::with(&[eu.policy()]).flag(redis.flag());
    let gateway = setup.start().await;
    let answer = gateway.call().header(KEY, "k").grpc().await.bytes.len();
    let record = &redis.keys("allocgate:key:*").await[0];
    let body: usize = redis
        .cli(&["HSTRLEN", record, "body"])
        .await
        .parse()
        .unwrap();
    assert!(body + 320 <= 1020 + answer * 4 / 3, "{body} for {answer}");
}
