//! Retries that reach other replicas, which share a Redis.

use futures_util::future::join_all;

use crate::{harness::*, support::*};

const KEYS: usize = 20;

/// Another tenant writes twice the limit, half of it with a TTL.
const FILL: &str = "
    for n = 1, 800 do
      redis.call('SET', 'cache:' .. n, string.rep('x', 10000), 'EX', 3600)
      redis.call('SET', 'other:' .. n, string.rep('x', 10000))
    end";

#[needs(agones, redis)]
#[tokio::test]
async fn a_key_has_one_server_on_every_replica_also_once_redis_is_full() {
    let (eu, mut redis) = (LiveCluster::start("replicas").await, Redis::stopped());
    // The spare servers are there for a retry to take by mistake.
    eu.add_fleet(fleet("arena", KEYS + 5, json!({}))).await;
    (redis.run(&["--maxmemory", "8mb", "--maxmemory-policy", "volatile-lru"])).await;
    let gateways = eu.replicas(&redis).await;
    let call = |replica: usize, key: usize| {
        let call = gateways[replica].call();
        call.header("idempotency-key", format!("match-{key}"))
    };
    let call_with_each_key =
        |replica| join_all((0..KEYS).map(move |key| call(replica, key).grpc()));
    let servers =
        |replies: &[Reply]| Vec::from_iter(replies.iter().map(|it| it.server().to_owned()));

    // All three replicas get each key at once.
    let mut first = join_all((0..3).map(call_with_each_key)).await;
    for replies in &first {
        assert_eq!(servers(replies), servers(&first[0]));
    }
    eu.assert_allocated(&first[0]).await;
    assert_eq!(eu.allocated().await.len(), KEYS);

    redis.cli(&["EVAL", FILL, "0"]).await;
    let all_are_evicted = async || redis.keys("cache:*").await.is_empty();
    eventually("Redis to evict all that it may", all_are_evicted).await;
    gateways[0].signal("KILL");
    for replica in [1, 2] {
        let retries = call_with_each_key(replica).await;
        assert_eq!(servers(&retries), servers(&first[0]));
        let new_key = call(replica, KEYS).rest().await;
        (new_key.assert_status(503, Code::Unavailable)).assert_says("full");
    }
    eu.assert_allocated(&first[0]).await;

    // A full Redis still learns that a match has ended, so its key does not replay it.
    let ended = &first[0][0];
    eu.delete("gameservers", ended.server()).await;
    eu.until_gone(ended.server()).await;
    let found = find(gateways[1].call(), &handle_of(ended), Via::Tonic).await;
    found.assert_status(404, Code::NotFound);
    let afresh = call(2, 0).grpc().await;
    (afresh.assert_status(503, Code::Unavailable)).assert_says("full");

    // Once there is room again, a key that had been evicted would get a second server.
    redis.cli(&["CONFIG", "SET", "maxmemory", "64mb"]).await;
    first[0][0] = call(2, 0).grpc().await;
    assert_eq!(servers(&call_with_each_key(1).await), servers(&first[0]));
    let new_key = call(2, KEYS).rest().await;
    eu.assert_allocated(first[0].iter().chain([&new_key])).await;
}
