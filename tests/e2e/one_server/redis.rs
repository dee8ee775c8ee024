//! One gateway, and a Redis that is down, frozen, full or rolled back.

mod durable;
mod eviction;
mod tls;

use super::*;

/// A gateway that has reached its Redis.
async fn connected() -> (Cluster, Redis, Gateway) {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .start()
        .await;
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    (eu, redis, gateway)
}

async fn assert_no_password(gateway: &Gateway) {
    let mut texts = vec![gateway.logs(), gateway.stdout()];
    for page in ["/", "/status", "/metrics"] {
        texts.push(gateway.get(page).await.1);
    }
    assert!(
        texts.iter().all(|text| !text.contains("hunter2")),
        "{texts:?}"
    );
}

#[needs(curl, redis)]
#[tokio::test]
async fn while_redis_is_down_only_keyed_calls_fail() {
    let (eu, mut redis) = (Cluster::start("eu", 10), Redis::stopped());
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .flag("--log-level=debug")
        .start()
        .await;
    for outage in ["from the start", "later"] {
        let keyed = gateway.call().header(KEY, outage);
        gateway.wait_for_metric(STORE_UP, "", 0.0).await;
        for via in Via::BOTH {
            let refused = keyed.clone().via(via).await;
            refused
                .assert_status(503, Code::Unavailable)
                .assert_says("idempotency store is unavailable");
            assert!(gateway.call().via(via).await.is_allocated());
        }
        assert_eq!(gateway.get("/ready").await.0, 200);
        redis.run(&[]).await;
        gateway.wait_for_metric(STORE_UP, "", 1.0).await;
        assert!(keyed.grpc().await.is_allocated());
        redis.kill();
    }
    assert_eq!(eu.requests().len(), 6);
    assert_no_password(&gateway).await;
}

#[needs(redis)]
#[tokio::test]
async fn a_frozen_redis_holds_up_neither_calls_without_a_key_nor_their_recovery() {
    let (eu, redis, gateway) = connected().await;
    redis.signal("STOP");
    assert!(gateway.call().grpc().await.is_allocated());
    hang_up(&gateway, &eu, gateway.call(), Via::Tonic).await;
    eu.release();
    wait_for_orphans(&eu, 1).await;
    gateway
        .call()
        .header(KEY, "k")
        .grpc()
        .await
        .assert_status(503, Code::Unavailable);
    redis.signal("CONT");
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    assert!(gateway.call().header(KEY, "k").grpc().await.is_allocated());
}

#[needs(redis)]
#[tokio::test]
async fn a_hand_over_cut_short_by_the_deadline_keeps_its_server_for_the_retry() {
    let (eu, redis, gateway) = connected().await;
    eu.fail_next(1, Fault::HoldAnswer);
    let keyed = gateway.call().header(KEY, "k");
    let first = tokio::spawn(keyed.clone().deadline(ms(2000)).grpc());
    wait_for_requests(&eu, 1).await;
    redis.signal("STOP");
    eu.release();
    // The client would report its own timeout if the gateway waited for Redis.
    first.await.unwrap().assert_status(503, Code::Unavailable);
    redis.signal("CONT");
    eventually("the retry", async || {
        keyed.clone().grpc().await.is_allocated()
    })
    .await;
    assert_eq!((eu.allocated().len(), orphans(&eu).len()), (1, 0));
}

#[needs(curl)]
#[tokio::test]
async fn fail_open_goes_on_without_the_guarantee() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::stopped());
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .flag("--idempotency-fail-open")
        .start()
        .await;
    let call = gateway.call().header(KEY, "k");
    assert_ne!(
        call.clone().grpc().await.server(),
        call.rest().await.server()
    );
    assert_eq!(
        gateway
            .metric("allocgate_keyed_calls_total", "result=unguarded")
            .await,
        2.0
    );
}

/// Even under fail-open: the attempt is on record, and would be labelled when its key expires.
#[needs(redis)]
#[tokio::test]
async fn a_server_is_not_handed_over_unless_redis_has_confirmed_it() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .flag("--idempotency-fail-open")
        .start()
        .await;
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    eu.fail_next(1, Fault::HoldAnswer);
    let call = gateway.call().header(KEY, "k");
    let first = tokio::spawn(call.clone().grpc());
    wait_for_requests(&eu, 1).await;
    redis.signal("STOP");
    eu.release();
    first.await.unwrap().assert_status(503, Code::Unavailable);
    gateway.wait_for_metric(STORE_UP, "", 0.0).await;
    redis.signal("CONT");
    gateway.wait_for_metric(STORE_UP, "", 1.0).await;
    assert_eq!(call.grpc().await.server(), eu.allocated()[0].name);
    stop(&gateway).await;
    assert_eq!((eu.requests().len(), orphans(&eu).len()), (1, 0));
}

#[needs(redis)]
#[tokio::test]
async fn a_snapshot_from_before_the_hand_over_does_not_get_a_live_match_labelled() {
    let (eu, mut redis) = (Cluster::start("eu", 10), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .flag("--idempotency-ttl=1s")
        .start()
        .await;
    eu.fail_next(1, Fault::Hold);
    let call = tokio::spawn(gateway.call().header(KEY, "k").grpc());
    wait_for_requests(&eu, 1).await;
    redis.cli(&["SAVE"]).await;
    eu.release();
    assert!(call.await.unwrap().is_allocated());
    eventually("the key to expire", async || {
        redis.keys("allocgate:*").await.is_empty()
    })
    .await;
    redis.kill();
    redis.run(&[]).await;
    gateway
        .wait_for_metric(UNKNOWN, "cluster=eu,result=abandoned", 1.0)
        .await;
    stop(&gateway).await;
    assert!(orphans(&eu).is_empty());
}

#[needs(redis)]
#[tokio::test]
async fn redis_holds_versioned_records_without_the_key_and_outlasts_them() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .start()
        .await;
    let call = gateway.call().header(KEY, "secret-ticket");
    assert_eq!(
        call.clone().grpc().await.server(),
        call.clone().grpc().await.server()
    );
    let record = &redis.keys("allocgate:key:*").await[0];
    let body = redis.cli(&["HGET", record, "body"]).await;
    assert!(body.starts_with(r#"{"format":1,"#), "{body}");
    assert!(!format!("{record}{body}").contains("secret-ticket"));
    assert_eq!(redis.cli(&["TTL", record]).await, "-1");

    redis
        .cli(&["HSET", record, "body", r#"{"format":2}"#, "due", "0"])
        .await;
    redis
        .cli(&[
            "ZADD",
            "allocgate:key-due",
            "0",
            &record["allocgate:key:".len()..],
        ])
        .await;
    gateway.wait_for_log("this version cannot read").await;
    call.grpc().await.assert_status(503, Code::Unavailable);
    assert_eq!(
        redis.cli(&["HGET", record, "body"]).await,
        r#"{"format":2}"#
    );
}

#[needs(redis)]
#[tokio::test]
async fn a_full_redis_refuses_new_keys_and_serves_those_it_has() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let gateway = Gateway::with(&[eu.policy()])
        .flag(redis.flag())
        .start()
        .await;
    let old = gateway.call().header(KEY, "old");
    let server = old.clone().grpc().await;
    assert!(old.clone().grpc().await.is_allocated());
    eu.fail_next(1, Fault::Hold);
    let under_way = tokio::spawn(gateway.call().header(KEY, "under-way").grpc());
    wait_for_requests(&eu, 2).await;
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]).await;
    eu.release();
    assert_eq!(under_way.await.unwrap().cluster(), "eu");
    gateway
        .call()
        .header(KEY, "new")
        .grpc()
        .await
        .assert_status(503, Code::Unavailable)
        .assert_says("full");
    assert_eq!(old.grpc().await.server(), server.server());
    assert_eq!(eu.requests().len(), 2);
}

#[needs(curl, redis)]
#[tokio::test]
async fn no_mistake_prints_the_password() {
    let (eu, redis) = (Cluster::start("eu", 10), Redis::start().await);
    let wrong = redis.flag().replace("test@", "wrong@");
    let gateway = Gateway::with(&[eu.policy()])
        .flag(wrong)
        .flag("--log-level=debug")
        .start()
        .await;
    let refused = gateway.call().header(KEY, "k").rest().await;
    refused.assert_status(503, Code::Unavailable);
    assert!(!format!("{refused:?}").contains("hunter2"));
    let cause = gateway.wait_for_log("the idempotency store failed").await["cause"].to_string();
    assert!(cause.contains("WRONGPASS"), "{cause}");
    assert_no_password(&gateway).await;

    for url in [
        format!("redis://:{REDIS_PASSWORD}@127.0.0.1"),
        "reddis://:hunter2@127.0.0.1".into(),
    ] {
        let setup = Gateway::with(&[eu.policy()]).env("IDEMPOTENCY_STORE", url);
        let refused = finish(setup.command()).await;
        assert!(
            refused.code != Some(0) && refused.stderr.contains("percent-encode"),
            "{refused:?}"
        );
        let help = finish(setup.flag("--help").command()).await;
        assert!(!format!("{refused:?}{help:?}").contains("hunter2"));
    }
}
