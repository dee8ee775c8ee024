//! What a key promises. Each test runs over gRPC and REST, in memory and on Redis.

use futures_util::future::join_all;

use super::*;

struct Rig {
    eu: Cluster,
    gateway: Gateway,
    via: Via,
    _redis: Option<Redis>,
}

impl Rig {
    fn call(&self, key: &str) -> Call {
        self.gateway.call().header(KEY, key)
    }

    async fn send(&self, key: &str) -> Reply {
        self.call(key).via(self.via).await
    }

    async fn send_other_request(&self, key: &str) -> Reply {
        let metadata = json!({"labels": {"mode": "other"}});
        self.call(key)
            .field("metadata", metadata)
            .via(self.via)
            .await
    }

    /// Ends a call whose attempt allocated, with neither its answer nor a lookup getting through.
    async fn leave_in_doubt(&self, key: &str) {
        self.eu.fail_lookups(Fault::Drop(Loss::Unavailable));
        self.eu.fail_next(1, Fault::Lose(Loss::Reset));
        assert!(!self.send(key).await.is_allocated());
    }
}

async fn in_every_setting(flags: &[&str], test: impl AsyncFn(Rig)) {
    let settings = Via::BOTH
        .into_iter()
        .flat_map(|via| [(via, false), (via, true)]);
    join_all(settings.map(async |(via, shared)| {
        let eu = Cluster::start("eu", 5);
        let redis = if shared {
            Some(Redis::start().await)
        } else {
            None
        };
        let flags = flags
            .iter()
            .map(ToString::to_string)
            // Four gateways start together, and so may be slow to connect.
            .chain(["--connect-timeout=20s".into()])
            .chain(redis.as_ref().map(Redis::flag));
        let gateway = flags
            .fold(Gateway::with(&[eu.policy()]), GatewayBuilder::flag)
            .start()
            .await;
        test(Rig {
            eu,
            gateway,
            via,
            _redis: redis,
        })
        .await;
    }))
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn the_same_caller_key_and_request_get_the_same_server() {
    in_every_setting(&[], async |rig| {
        let first = rig.send("match-1").await;
        assert_eq!(first.header("allocgate-replayed"), None);
        let renewed = PKI.callers.issue("matchmaker", &[]);
        for via in Via::BOTH {
            let again = rig.call("match-1").identity(&renewed).via(via).await;
            assert_eq!((again.server(), again.cluster()), (first.server(), "eu"));
            assert_eq!(again.json["source"], first.json["source"]);
            assert_eq!(again.header("allocgate-replayed"), Some("true"));
        }
        rig.send_other_request("match-1")
            .await
            .assert_status(400, Code::InvalidArgument)
            .assert_says("different request");
        assert_eq!(rig.eu.received().len(), 1);

        assert_ne!(rig.send("match-2").await.server(), first.server());
        let other_caller = rig
            .call("match-1")
            .identity(&PKI.callers.issue("lobby", &[]));
        assert_ne!(other_caller.via(rig.via).await.server(), first.server());
        assert!(!rig.gateway.logs().contains("match-1"));
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn map_order_and_spelling_do_not_make_another_request() {
    in_every_setting(&[], async |rig| {
        let first = r#"{"metadata": {"labels": {"a": "1", "b": "2", "c": "3"}}}"#;
        let first = rig.call("k").raw(first).rest().await;
        let second =
            r#"{"metaPatch": {"labels": {"c": "3", "b": "2", "a": "1"}}, "namespace": "default"}"#;
        assert_eq!(
            rig.call("k").raw(second).rest().await.server(),
            first.server()
        );
        // Field 7, with three map entries in yet another order.
        let entries =
            [b"b2", b"c3", b"a1"].map(|&[key, value]| [0x0a, 6, 0x0a, 1, key, 0x12, 1, value]);
        let third = [&[0x3a, 24][..], &entries.concat()].concat();
        assert_eq!(
            rig.call("k").raw(third).grpc().await.server(),
            first.server()
        );
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn concurrent_duplicates_wait_for_the_first() {
    in_every_setting(&[], async |rig| {
        rig.eu.fail_next(1, Fault::Hold);
        let calls: Vec<_> = (0..8)
            .map(|_| tokio::spawn(rig.call("k").via(rig.via)))
            .collect();
        wait_for_requests(&rig.eu, 1).await;
        let impatient = rig.call("k").deadline(ms(1000)).via(rig.via).await;
        impatient
            .assert_status(504, Code::DeadlineExceeded)
            .assert_says("still running");
        rig.eu.release();
        let replies: Vec<_> = join_all(calls)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert!(
            replies
                .iter()
                .all(|reply| reply.server() == replies[0].server())
        );
        assert_eq!(
            replies
                .iter()
                .filter(|reply| reply.header("allocgate-replayed").is_none())
                .count(),
            1
        );
        assert_eq!(rig.eu.requests().len(), 1);
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_retry_after_a_timeout_gets_the_first_calls_server() {
    // The retry must not have to sit out the first attempt.
    in_every_setting(&["--remote-allocation-timeout=5m"], async |rig| {
        // The first allocates after the timeout; the second's answer is lost for good.
        for (index, fault) in [Fault::Hold, Fault::Lose(Loss::Silence)]
            .into_iter()
            .enumerate()
        {
            let key = index.to_string();
            rig.eu.fail_lookups(Fault::status(8, NO_SERVER));
            rig.eu.fail_next(1, fault);
            while rig.eu.requests().len() == index {
                let first = rig.call(&key).deadline(ms(500)).via(rig.via).await;
                assert!(!first.is_allocated());
            }
            rig.eu.heal();
            let retry = rig.send(&key).await;
            assert_eq!(
                Some(retry.server()),
                rig.eu.requests()[index].server.as_deref()
            );
            assert_eq!(retry.header("allocgate-replayed"), Some("true"));
        }
        stop(&rig.gateway).await;
        assert_eq!((rig.eu.requests().len(), orphans(&rig.eu).len()), (2, 0));
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_definite_failure_frees_the_key() {
    in_every_setting(&[], async |rig| {
        rig.eu.fail_next(1, Fault::status(8, NO_SERVER));
        rig.send("k")
            .await
            .assert_status(429, Code::ResourceExhausted);
        let reply = rig.send_other_request("k").await;
        assert_eq!(
            (reply.cluster(), reply.header("allocgate-replayed")),
            ("eu", None)
        );
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn an_unknown_outcome_keeps_the_key_and_the_cluster_is_not_asked_again() {
    in_every_setting(&[], async |rig| {
        rig.leave_in_doubt("k").await;
        rig.send_other_request("k")
            .await
            .assert_status(400, Code::InvalidArgument);
        assert!(!rig.send("k").await.is_allocated());
        rig.eu.heal();
        assert_eq!(rig.send("k").await.server(), rig.eu.allocated()[0].name);
        stop(&rig.gateway).await;
        assert_eq!((rig.eu.requests().len(), orphans(&rig.eu).len()), (1, 0));
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn an_unknown_outcome_keeps_the_key_without_tracking_too() {
    in_every_setting(&["--track-attempts=false"], async |rig| {
        rig.leave_in_doubt("k").await;
        rig.send_other_request("k")
            .await
            .assert_status(400, Code::InvalidArgument);
        assert!(!rig.send("k").await.is_allocated());
        assert_eq!(
            rig.send("fine").await.server(),
            rig.send("fine").await.server()
        );
        stop(&rig.gateway).await;
        assert_eq!(rig.eu.received().len(), 2);
        assert!(
            rig.eu
                .allocated()
                .iter()
                .all(|server| server.label(ATTEMPT_LABEL).is_none())
        );
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn an_expired_key_labels_only_what_it_never_handed_over() {
    in_every_setting(&["--idempotency-ttl=1s"], async |rig| {
        let handed = rig.send("handed").await;
        hang_up(&rig.gateway, &rig.eu, rig.call("hung-up"), rig.via).await;
        rig.eu.release();
        rig.leave_in_doubt("in-doubt").await;
        rig.eu.heal();
        wait_for_orphans(&rig.eu, 2).await;
        let fresh = rig.send("hung-up").await;
        assert_ne!(rig.send("handed").await.server(), handed.server());
        stop(&rig.gateway).await;
        let orphans = orphans(&rig.eu);
        assert_eq!(orphans.len(), 2);
        assert!(
            orphans
                .iter()
                .all(|name| name != handed.server() && name != fresh.server())
        );
    })
    .await;
}

#[needs(curl, redis)]
#[tokio::test]
async fn a_key_is_at_most_255_bytes() {
    in_every_setting(&[], async |rig| {
        rig.send(&"k".repeat(256))
            .await
            .assert_status(400, Code::InvalidArgument)
            .assert_says("255");
        assert!(rig.eu.received().is_empty());
        assert!(rig.send(&"k".repeat(255)).await.is_allocated());
    })
    .await;
}

#[tokio::test]
async fn keys_in_memory_label_their_unclaimed_servers_at_shutdown() {
    let eu = Cluster::start("eu", 5);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let handed = gateway.call().header(KEY, "handed").grpc().await;
    hang_up(
        &gateway,
        &eu,
        gateway.call().header(KEY, "unclaimed"),
        Via::Tonic,
    )
    .await;
    eu.release();
    stop(&gateway).await;
    assert_eq!(orphans(&eu).len(), 1);
    assert_ne!(orphans(&eu)[0], handed.server());
}

#[needs(curl)]
#[tokio::test]
async fn a_duplicate_whose_caller_has_left_gives_up_its_place() {
    const IN_FLIGHT: &str = "allocgate_in_flight";
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--total-remote-allocation-timeout=5m")
        .start()
        .await;
    let keyed = gateway
        .call()
        .header(KEY, "k")
        .header("allocgate-wait", "5m");
    let _first = tokio::spawn(keyed.clone().grpc());
    gateway
        .wait_for_metric("allocgate_waiting_calls", "", 1.0)
        .await;
    for via in [Via::Tonic, Via::CurlHttp1] {
        let duplicate = tokio::spawn(keyed.clone().via(via));
        gateway.wait_for_metric(IN_FLIGHT, "", 2.0).await;
        duplicate.abort();
        gateway.wait_for_metric(IN_FLIGHT, "", 1.0).await;
    }
}

#[needs(redis)]
#[tokio::test]
async fn a_lost_answer_is_found_by_a_replica_that_knows_its_cluster_under_another_name() {
    let (eu, redis) = (Cluster::start("eu", 2), Redis::start().await);
    let start = async |policy| Gateway::with(&[policy]).flag(redis.flag()).start().await;
    let before = start(eu.policy()).await;
    let renamed = start(eu.policy().connection("clusterName", "europe")).await;
    eu.fail_lookups(Fault::Drop(Loss::Unavailable));
    eu.fail_next(1, Fault::Lose(Loss::Reset));
    assert!(!before.call().header(KEY, "k").grpc().await.is_allocated());
    // While the lookups fail, the cluster is not asked for another server.
    assert!(!renamed.call().header(KEY, "k").grpc().await.is_allocated());
    eu.heal();
    let retry = renamed.call().header(KEY, "k").grpc().await;
    let [only] = &eu.allocated()[..] else {
        panic!("the retry took a second server");
    };
    assert_eq!(retry.server(), only.name);
}
