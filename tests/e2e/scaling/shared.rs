//! Replicas that share a Redis.

use super::*;

async fn two(policies: &[Policy], redis: &Redis) -> (Gateway, Gateway) {
    let start = || {
        let setup = Gateway::with(policies).flag(SCALING_PORT);
        setup.flag(redis.flag()).start()
    };
    tokio::join!(start(), start())
}

#[needs(curl, redis)]
#[tokio::test]
async fn demand_is_summed_and_a_dead_replicas_share_expires() {
    let (eu, redis) = (Cluster::start("eu", 0), Redis::start().await);
    let (one, two) = two(&[scaled(&eu)], &redis).await;
    assert_eq!(replicas(review(&one, "eu", ROOMY)).await, 0);
    let _calls = (wait(one.call(), 3), wait(two.call(), 4));
    until_waiting(&one, &[7]).await;
    until_waiting(&two, &[7]).await;
    let size = replicas(review(&two, "eu", ROOMY)).await;
    assert_within(size, 7..=11);
    one.wait_for_metric("allocgate_fleet_target", "", size as f64)
        .await;
    drop(two);
    until_waiting(&one, &[3]).await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_replica_that_stops_leaves_no_waiting_calls_in_its_share() {
    let (eu, redis) = (Cluster::start("eu", 0), Redis::start().await);
    let setup = Gateway::with(&[scaled(&eu)]).flag(SCALING_PORT);
    let gateway = setup.flag(redis.flag()).start().await;
    let share = async || {
        redis
            .cli(&["ZRANGE", "allocgate:roster:scaling", "0", "-1"])
            .await
    };
    let _calls = wait(gateway.call(), 4);
    eventually("the calls to be shared", async || {
        share().await.contains(r#""waiting":4"#)
    })
    .await;
    gateway.signal("TERM");
    assert!(gateway.exited().await.success());
    let last = share().await;
    assert!(last.contains(r#""waiting":0"#), "{last}");
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_keys_retries_on_two_replicas_are_one_call() {
    let (eu, redis) = (Cluster::start("eu", 0), Redis::start().await);
    let (one, two) = two(&[scaled(&eu)], &redis).await;
    replicas(review(&one, "eu", ROOMY)).await;
    let refuse = async |gateway: &Gateway, key: &str| {
        let call = gateway.call().header("idempotency-key", key);
        call.grpc().await.assert_says(NO_SERVER);
    };
    refuse(&one, "match-1").await;
    two.wait_for_metric(CALLS, "", 1.0).await;
    for gateway in [&two, &one, &two] {
        refuse(gateway, "match-1").await;
    }
    // Once a replica shows the other's waiting call, it has heard of all that came before.
    let _last = [(&one, "match-2"), (&two, "match-3")]
        .map(|(gateway, key)| wait(gateway.call().header("idempotency-key", key), 1));
    for gateway in [&one, &two] {
        until_waiting(gateway, &[2]).await;
        assert_eq!(gateway.metric(CALLS, "").await, 3.0);
    }
}

#[needs(curl, redis)]
#[tokio::test]
async fn calls_and_reviews_go_on_while_redis_is_frozen() {
    let (eu, redis) = (Cluster::start("eu", 0), Redis::start().await);
    let (one, two) = two(&[scaled(&eu)], &redis).await;
    replicas(review(&one, "eu", ROOMY)).await;
    let _theirs = wait(two.call(), 4);
    until_waiting(&one, &[4]).await;

    redis.signal("STOP");
    let _ours = wait(one.call(), 3);
    until_waiting(&one, &[3]).await;
    // The frozen replica's four calls are still in the forecast, but no longer wait.
    assert_within(replicas(review(&one, "eu", ROOMY)).await, 3..=8);
    redis.signal("CONT");
    until_waiting(&one, &[7]).await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn another_replica_sees_every_waiting_call_however_latencies_order_the_clusters() {
    let (empty, redis) = (Cluster::start("empty", 0), Redis::start().await);
    let names = Vec::from_iter((0..36).map(|number| format!("c{number:02}")));
    let policy = |name: &String| with_token(Policy::new(name, &[&empty.endpoint()]), name);
    let (one, two) = two(&Vec::from_iter(names.iter().map(policy)), &redis).await;
    for name in &names {
        replicas(review(&two, name, ROOMY)).await;
    }
    let (mut random, mut nearest) = (fastrand::Rng::with_seed(1), [0; 36]);
    let _calls = Vec::from_iter((0..400).map(|_| {
        let mut order = Vec::from_iter(0..names.len());
        random.shuffle(&mut order);
        nearest[order[0]] += 1;
        let latencies = order.iter().zip((10..).step_by(20));
        let latencies = Vec::from_iter(latencies.map(|(at, ms)| format!("{}={ms}", names[*at])));
        wait(
            one.call().header("allocgate-latency", latencies.join(",")),
            1,
        )
    }));
    until_waiting(&two, &nearest).await;
    let size = replicas(review(&two, &names[0], ROOMY)).await;
    assert_within(size, nearest[0]..=nearest[0] + 5);
}
