//! A Redis that another tenant fills to its `maxmemory`, under each kind of policy.

use futures_util::future::join_all;

use super::*;

const SERVERS: [&str; 4] = ["redis-6", "redis-server", "redis-8", "valkey-9"];
const EVICTS: &str = "allocgate_idempotency_store_evicts";
const FULL: &str = "allocgate_idempotency_store_full";
const KEYS: usize = 20;

/// A Redis of 8 MB, and a gateway that has only the manual's rights in it.
async fn limited(server: &str, policy: &str, eu: &Cluster) -> (Redis, GatewayBuilder) {
    let mut redis = Redis::stopped();
    let limit = ["--maxmemory", "8mb", "--maxmemory-policy", policy];
    redis.run_as(server, &limit).await;
    let manual = include_str!("../../../../docs/redis.md");
    let acl = manual.lines().find(|line| line.starts_with("ACL SETUSER"));
    redis.cli(&Vec::from_iter(acl.unwrap().split(' '))).await;
    let url = format!("redis://allocgate:PASSWORD@{}", redis.address());
    let setup = Gateway::with(&[eu.policy()]).env("IDEMPOTENCY_STORE", url);
    (redis, setup)
}

/// Writes twice the limit, without TTLs. A script that has begun to write is not stopped, so Redis
/// is then far over its limit, and evicts all that it may.
async fn fill(redis: &Redis) {
    let script = "for n = 1, 1600 do redis.call('SET', 'other:' .. n, string.rep('x', 10000)) end";
    redis.cli(&["EVAL", script, "0"]).await;
}

async fn set_policy(redis: &Redis, policy: &str) {
    redis
        .cli(&["CONFIG", "SET", "maxmemory-policy", policy])
        .await;
}

/// The gateway believes a safe policy for 20 ms. A test does not wait for the metric instead,
/// because the next call must notice a change even before the gateway polls the policy again.
async fn outlast_the_last_safe_policy() {
    tokio::time::sleep(ms(25)).await;
}

async fn call_with_each_key(gateway: &Gateway) -> Vec<Reply> {
    join_all((0..KEYS).map(|key| gateway.call().header(KEY, key.to_string()).grpc())).await
}

fn servers(replies: &[Reply]) -> Vec<String> {
    replies
        .iter()
        .map(|reply| reply.server().to_owned())
        .collect()
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn a_full_redis_under_a_volatile_policy_loses_no_key() {
    let policies = [
        "volatile-lru",
        "volatile-ttl",
        "volatile-lfu",
        "volatile-random",
    ];
    for (server, policy) in SERVERS.into_iter().zip(policies) {
        let eu = Cluster::start("eu", 100);
        let (redis, setup) = limited(server, policy, &eu).await;
        let gateway = setup.start().await;
        gateway.wait_for_metric(STORE_UP, "", 1.0).await;
        let first = servers(&call_with_each_key(&gateway).await);
        eu.fail_next(1, Fault::Hold);
        let under_way = tokio::spawn(gateway.call().header(KEY, "under-way").grpc());
        wait_for_requests(&eu, KEYS + 1).await;

        fill(&redis).await;
        eu.release();
        assert!(under_way.await.unwrap().is_allocated(), "{server}");
        let refused = gateway.call().header(KEY, "new").grpc().await;
        refused
            .assert_status(503, Code::Unavailable)
            .assert_says("full");
        assert_eq!(
            servers(&call_with_each_key(&gateway).await),
            first,
            "{server}"
        );
        assert_eq!(eu.allocated().len(), KEYS + 1, "{server}");
        assert!(
            redis
                .cli(&["INFO", "stats"])
                .await
                .contains("evicted_keys:0"),
            "{server}"
        );
        assert_eq!(gateway.metric(FULL, "").await, 1.0);
        assert_eq!(gateway.metric(EVICTS, "").await, 0.0);
        assert!(gateway.get("/").await.1.contains("The key store is full"));
        assert_eq!(redis.cli(&["ACL", "LOG"]).await, "", "{server}");
    }
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn keys_in_a_full_redis_expire_and_their_unclaimed_servers_are_labelled() {
    join_all(SERVERS.map(async |server| {
        let eu = Cluster::start("eu", 10);
        let (redis, setup) = limited(server, "volatile-lru", &eu).await;
        let gateway = setup.flag("--idempotency-ttl=2s").start().await;
        gateway.wait_for_metric(STORE_UP, "", 1.0).await;
        hang_up(
            &gateway,
            &eu,
            gateway.call().header(KEY, "lost"),
            Via::Tonic,
        )
        .await;
        fill(&redis).await;
        eu.release();
        wait_for_orphans(&eu, 1).await;
        eventually("the records to go", async || {
            redis.keys("allocgate:*").await.is_empty()
        })
        .await;
    }))
    .await;
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn a_policy_that_turns_to_allkeys_gets_no_retry_a_second_server() {
    for server in SERVERS {
        let eu = Cluster::start("eu", 100);
        let (redis, setup) = limited(server, "noeviction", &eu).await;
        let gateway = setup.start().await;
        gateway.wait_for_metric(STORE_UP, "", 1.0).await;
        let first = servers(&call_with_each_key(&gateway).await);

        set_policy(&redis, "allkeys-lru").await;
        outlast_the_last_safe_policy().await;
        fill(&redis).await;
        let mut refused = 0;
        for (retry, first) in call_with_each_key(&gateway).await.iter().zip(first) {
            if retry.is_allocated() {
                assert_eq!(retry.server(), first, "{server}");
            } else {
                retry
                    .assert_status(503, Code::Unavailable)
                    .assert_says("maxmemory-policy");
                refused += 1;
            }
        }
        assert!(refused > 0, "{server} evicted no key");
        assert_eq!(eu.allocated().len(), KEYS, "{server}");
        assert!(gateway.call().grpc().await.is_allocated());
    }
}

#[needs(redis)]
#[tokio::test]
async fn an_evicting_policy_is_reported_before_any_call_and_until_it_is_mended() {
    let eu = Cluster::start("eu", 10);
    let (redis, setup) = limited("redis-server", "allkeys-lfu", &eu).await;
    let gateway = setup.start().await;
    let line = gateway.wait_for_log("Redis may evict").await;
    assert_eq!(
        (&line["level"], &line["policy"]),
        (&json!("ERROR"), &json!("allkeys-lfu"))
    );
    gateway.wait_for_metric(EVICTS, "", 1.0).await;
    assert!(
        gateway
            .get("/")
            .await
            .1
            .contains("maxmemory-policy is allkeys-lfu")
    );
    let call = gateway.call().header(KEY, "k");
    call.clone().grpc().await.assert_says("may evict keys");
    assert!(eu.requests().is_empty());

    // Without a limit, no policy evicts.
    redis.cli(&["CONFIG", "SET", "maxmemory", "0"]).await;
    gateway.wait_for_metric(EVICTS, "", 0.0).await;
    assert!(call.grpc().await.is_allocated());
    assert_eq!(gateway.status().await["key_store_problems"], json!([]));
}

#[needs(redis)]
#[tokio::test]
async fn fail_open_uses_an_evicting_redis_and_still_reports_it() {
    let eu = Cluster::start("eu", 10);
    let (_redis, setup) = limited("redis-server", "allkeys-lru", &eu).await;
    let gateway = setup.flag("--idempotency-fail-open").start().await;
    gateway.wait_for_metric(EVICTS, "", 1.0).await;
    let call = gateway.call().header(KEY, "k");
    assert_eq!(
        call.clone().grpc().await.server(),
        call.grpc().await.server()
    );
}

#[needs(redis, redis_releases)]
#[tokio::test]
async fn a_policy_that_cannot_be_seen_refuses_new_keys_until_info_is_granted() {
    join_all(SERVERS.map(async |server| {
        let eu = Cluster::start("eu", 10);
        let (redis, setup) = limited(server, "noeviction", &eu).await;
        let grant = async |right| redis.cli(&["ACL", "SETUSER", "allocgate", right]).await;
        grant("-info").await;
        let gateway = setup.start().await;
        gateway.wait_for_log("grant +info").await;
        gateway.wait_for_metric(EVICTS, "", 1.0).await;
        assert!(gateway.get("/").await.1.contains("Grant +info"));
        let call = gateway.call().header(KEY, "k");
        let refused = call.clone().grpc().await;
        refused
            .assert_status(503, Code::Unavailable)
            .assert_says("+info");
        assert!(eu.requests().is_empty());

        grant("+info").await;
        gateway.wait_for_metric(EVICTS, "", 0.0).await;
        let first = call.clone().grpc().await;
        let record = &redis.keys("allocgate:key:*").await[0];
        assert_eq!(
            redis.cli(&["HSTRLEN", record, "run"]).await,
            "40",
            "{server}"
        );

        grant("-info").await;
        outlast_the_last_safe_policy().await;
        assert_eq!(call.grpc().await.server(), first.server(), "{server}");
        gateway
            .call()
            .header(KEY, "new")
            .grpc()
            .await
            .assert_says("+info");
    }))
    .await;
}

#[needs(redis)]
#[tokio::test]
async fn a_server_without_info_is_used_only_with_fail_open() {
    let (eu, mut redis) = (Cluster::start("eu", 10), Redis::stopped());
    redis
        .run_as("redis-server", &["--rename-command", "INFO", ""])
        .await;
    let setup = || Gateway::with(&[eu.policy()]).flag(redis.flag());
    let strict = setup().start().await;
    strict.wait_for_metric(EVICTS, "", 1.0).await;
    strict
        .call()
        .header(KEY, "k")
        .grpc()
        .await
        .assert_says("+info");

    let tolerant = setup().flag("--idempotency-fail-open").start().await;
    tolerant.wait_for_metric(EVICTS, "", 1.0).await;
    let call = tolerant.call().header(KEY, "k");
    assert_eq!(
        call.clone().grpc().await.server(),
        call.grpc().await.server()
    );
}

#[needs(redis)]
#[tokio::test]
async fn records_that_the_previous_release_writes_late_in_a_rollout_lose_their_ttl() {
    let eu = Cluster::start("eu", 100);
    let (redis, setup) = limited("redis-server", "volatile-lru", &eu).await;
    let gateway = setup.start().await;
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    let first = servers(&call_with_each_key(&gateway).await);
    // These are behind the end of the index, then at its end, and then written over.
    let in_the_middle = "
        for _, key in ipairs(redis.call('KEYS', 'allocgate:key:*')) do
          redis.call('HDEL', key, 'no_ttl')
          redis.call('EXPIRE', key, 87000)
        end";
    let at_the_end = "
        local due = 9000000000000
        redis.call('HSET', 'allocgate:key:1', 'revision', ARGV[1], 'body', '{}', 'due', due, 'run', '')
        redis.call('EXPIRE', 'allocgate:key:1', 87000)
        redis.call('ZADD', 'allocgate:key-due', due, 1)";
    for (as_released, revision) in [(in_the_middle, ""), (at_the_end, "a"), (at_the_end, "b")] {
        // Time for passes that find nothing.
        tokio::time::sleep(ms(1200)).await;
        assert_eq!(redis.cli(&["EVAL", as_released, "0", revision]).await, "");
        eventually("the TTLs to go", async || {
            redis
                .cli(&["INFO", "keyspace"])
                .await
                .contains("expires=0,")
        })
        .await;
    }
    fill(&redis).await;
    assert_eq!(servers(&call_with_each_key(&gateway).await), first);
    assert_eq!(redis.keys("allocgate:key:*").await.len(), KEYS + 1);
}

#[needs(redis)]
#[tokio::test]
async fn records_of_the_previous_release_lose_their_ttl() {
    let eu = Cluster::start("eu", 100);
    let (redis, setup) = limited("redis-server", "volatile-lru", &eu).await;
    let gateway = setup.start().await;
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    let first = servers(&call_with_each_key(&gateway).await);
    stop(&gateway).await;
    // Several pages of further records, many of them due in the same millisecond.
    let as_released = "
        for n = 1, 500 do
          local due = 9000000000000 + math.floor(n / 200)
          redis.call('HSET', 'allocgate:key:' .. n, 'revision', n, 'body', '{}', 'due', due, 'run', '')
          redis.call('ZADD', 'allocgate:key-due', due, n)
        end
        for _, key in ipairs(redis.call('KEYS', 'allocgate:key:*')) do
          redis.call('HDEL', key, 'no_ttl')
          redis.call('EXPIRE', key, 87000)
        end";
    redis.cli(&["EVAL", as_released, "0"]).await;
    let keyspace = async || redis.cli(&["INFO", "keyspace"]).await;
    assert!(keyspace().await.contains("expires=520,"));

    let gateway = gateway.restart().await;
    eventually("the TTLs to go", async || {
        keyspace().await.contains("expires=0,")
    })
    .await;
    fill(&redis).await;
    assert_eq!(servers(&call_with_each_key(&gateway).await), first);
    assert_eq!(redis.keys("allocgate:key:*").await.len(), 520);
}
