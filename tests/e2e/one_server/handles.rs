//! Find, join and release, by handle and by key.

use futures_util::future::join_all;

use super::*;

#[track_caller]
fn assert_released(reply: &Reply) {
    assert!(
        reply.answered && reply.http.is_none_or(|http| http == 202),
        "{reply:?}"
    );
    assert!(reply.http.is_some() || reply.code == Code::Ok, "{reply:?}");
}

/// Its servers have an empty list, `players`.
pub fn cluster(name: &str, servers: usize, batch: Duration) -> Cluster {
    Cluster::start_with(name, servers, |settings| {
        settings.fleets[0] = Fleet::new(name, servers)
            .list("players", 100)
            .counter("joins", 0, 100);
        settings.batch_delay = batch;
    })
}

fn joining(gateway: &Gateway, handle: &str) -> Call {
    let one_more = json!({"joins": {"action": "Increment", "amount": "1"}});
    gateway
        .call()
        .header(HANDLE, handle)
        .field("counters", one_more)
}

pub fn backfill(gateway: &Gateway) -> Call {
    let either = json!([{"gameServerState": "ALLOCATED"}, {"gameServerState": "READY"}]);
    gateway.call().field("gameServerSelectors", either)
}

fn joins(cluster: &Cluster) -> Vec<i64> {
    let servers = cluster.allocated().into_iter();
    servers
        .map(|server| server.counters["joins"].count)
        .collect()
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn every_client_finds_joins_and_releases_on_another_replica() {
    let eu = cluster("eu", 10, ms(0));
    let (one, other) = (
        Gateway::start(&[eu.policy()]).await,
        Gateway::start(&[eu.policy()]).await,
    );
    let story = async |via| {
        let (kept, declined) = (one.call().via(via).await, one.call().via(via).await);
        let (handle, unwanted) = (handle_of(&kept), handle_of(&declined));
        let joined = joining(&other, &handle).via(via).await;
        assert_eq!(
            (joined.server(), handle_of(&joined)),
            (kept.server(), handle.clone())
        );
        let found = find(other.call(), &handle, via).await;
        assert_eq!((found.server(), found.cluster()), (kept.server(), "eu"));
        assert_eq!(found.json["counters"]["joins"]["count"], "1");
        for answer in [&kept, &joined, &found] {
            assert!(!answer.json.to_string().contains("allocgate.dev/"));
        }

        assert_released(&release(other.call(), &unwanted, via).await);
        assert!(orphans(&eu).contains(&declined.server().to_owned()));
        let (found, again) = tokio::join!(
            find(one.call(), &unwanted, via),
            release(other.call(), &unwanted, via)
        );
        found.assert_status(404, Code::NotFound);
        again.assert_status(404, Code::NotFound);
        joining(&one, &unwanted)
            .via(via)
            .await
            .assert_status(404, Code::NotFound);
    };
    join_all(Via::ALL.map(story)).await;
    assert_eq!((eu.allocated().len(), orphans(&eu).len()), (8, 4));
    assert_eq!(joins(&eu).iter().sum::<i64>(), 4);
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_handle_outlives_a_restart_a_rename_a_drain_and_a_backfill() {
    let (eu, us) = (cluster("eu", 1, ms(0)), cluster("us", 1, ms(0)));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = gateway.call().grpc().await;
    let handle = handle_of(&first);
    let filled = backfill(&gateway).grpc().await;
    assert_eq!(
        (filled.server(), filled.header(HANDLE)),
        (first.server(), None)
    );

    gateway.set_policies(&[us.policy()]).await;
    assert_eq!(
        find(gateway.call(), &handle, Via::Tonic).await.server(),
        first.server()
    );
    let gateway = gateway.restart().await;
    find(gateway.call(), &handle, Via::Tonic)
        .await
        .assert_status(503, Code::Unavailable);
    // The name now leads to another cluster, whose "no such server" proves nothing.
    gateway
        .set_policies(&[us.policy().connection("clusterName", "eu")])
        .await;
    let (found, joined) = tokio::join!(
        find(gateway.call(), &handle, Via::Tonic),
        joining(&gateway, &handle).grpc()
    );
    found.assert_status(503, Code::Unavailable);
    joined.assert_status(503, Code::Unavailable);

    let renamed = eu.policy().connection("clusterName", "europe");
    gateway
        .set_policies(&[renamed.weight(0).annotation("drain", "true"), us.policy()])
        .await;
    assert_eq!(
        find(gateway.call(), &handle, Via::Tonic).await.cluster(),
        "europe"
    );
    assert_eq!(
        joining(&gateway, &handle).grpc().await.server(),
        first.server()
    );
    assert!(us.allocated().is_empty());
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn a_release_never_labels_a_server_that_another_call_has_had() {
    let story = async |reuse: &str| {
        let eu = cluster("eu", 1, ms(0));
        let gateway = Gateway::start(&[eu.policy()]).await;
        let call = gateway.call().header(KEY, "match");
        let first = call.clone().grpc().await;
        let handle = handle_of(&first);
        if reuse.starts_with("ready") {
            eu.return_to_ready(first.server());
        }
        let status = match reuse {
            "backfill" => (backfill(&gateway).grpc().await, 409).1,
            "ready, then backfill" => (backfill(&gateway).grpc().await, 404).1,
            "join" => (joining(&gateway, &handle).grpc().await, 409).1,
            "ready, then allocated" => (gateway.call().grpc().await, 404).1,
            _ => 404,
        };
        let by_handle = release(gateway.call(), &handle, Via::CurlHttp2).await;
        assert_eq!(by_handle.http, Some(status), "{reuse}");
        if status == 409 {
            release(call.clone(), "", Via::Tonic)
                .await
                .assert_status(409, Code::FailedPrecondition);
            assert_eq!(
                call.grpc().await.server(),
                first.server(),
                "its key still holds"
            );
        }
        stop(&gateway).await;
        assert_eq!(
            eu.allocated().len(),
            usize::from(reuse != "ready"),
            "{reuse}"
        );
        assert!(orphans(&eu).is_empty(), "{reuse}");
    };
    join_all(
        [
            "backfill",
            "join",
            "ready",
            "ready, then allocated",
            "ready, then backfill",
        ]
        .map(story),
    )
    .await;
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn a_garbled_handle_or_a_caller_without_the_right_reaches_no_cluster() {
    let eu = cluster("eu", 2, ms(0));
    let clients = "clients: [{name: a, match: {commonName: matchmaker}}, \
        {name: b, match: {commonName: other}, namespaces: [tests]}, \
        {name: c, match: {commonName: slow}, requestsPerSecond: 0.01, burst: 1}]";
    let gateway =
        Gateway::with(&[eu.policy(), eu.policy().namespace("tests")]).file("clients.yaml", clients);
    let gateway = gateway.flag("--clients-file=clients.yaml").start().await;
    let handle = handle_of(&gateway.call().grpc().await);
    let call_as = |name| gateway.call().identity(&PKI.callers.issue(name, &[]));
    let tester = call_as("other").field("namespace", "tests");
    for via in Via::BOTH {
        for (call, handle, http, code) in [
            (gateway.call(), &handle[1..], 400, Code::InvalidArgument),
            (gateway.call(), "nonsense", 400, Code::InvalidArgument),
            (tester.clone(), &handle[..], 403, Code::PermissionDenied),
        ] {
            find(call.clone(), handle, via)
                .await
                .assert_status(http, code);
            release(call.clone(), handle, via)
                .await
                .assert_status(http, code);
            call.header(HANDLE, handle)
                .via(via)
                .await
                .assert_status(http, code);
        }
        find(gateway.call(), "", via)
            .await
            .assert_status(400, Code::InvalidArgument);
    }
    assert_eq!(eu.received().len(), 1);
    find(call_as("slow"), &handle, Via::Tonic).await.server();
    find(call_as("slow"), &handle, Via::Tonic)
        .await
        .assert_says("over its request rate");
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_caller_cannot_move_a_handle_to_another_server() {
    let eu = cluster("eu", 2, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let first = gateway.call().grpc().await;
    let labels = json!({"labels": eu.allocated()[0].labels});
    eu.delete_server(first.server());
    backfill(&gateway)
        .field("metadata", labels)
        .grpc()
        .await
        .server();
    find(gateway.call(), &handle_of(&first), Via::Tonic)
        .await
        .assert_status(404, Code::NotFound);
}

#[needs(grpcurl)]
#[tokio::test]
async fn at_agones_pace_finds_and_joins_on_two_replicas_never_hide_a_live_server() {
    let eu = cluster("eu", 3, ms(500));
    let replicas = [
        Gateway::start(&[eu.policy()]).await,
        Gateway::start(&[eu.policy()]).await,
    ];
    let first = replicas[0].call().grpc().await;
    let handle = handle_of(&first);
    let each = |count| replicas.iter().cycle().take(count);
    let finds = join_all(each(60).map(|gateway| find(gateway.call(), &handle, Via::Tonic)));
    let joined = join_all(each(8).map(|gateway| joining(gateway, &handle).grpc()));
    let (found, joined) = tokio::join!(finds, joined);
    for reply in found.iter().chain(&joined) {
        assert_eq!(reply.server(), first.server());
    }
    assert_eq!(joins(&eu), [8]);
    let unstamped = eu
        .received()
        .into_iter()
        .filter(|request| request.stamp().is_none());
    assert!(unstamped.count() < 20, "finds share their lookups");
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn a_join_whose_answer_is_lost_is_applied_once() {
    let eu = cluster("eu", 3, ms(0));
    let gateway = Gateway::start(&[eu.policy()]).await;
    let (first, second) = (gateway.call().grpc().await, gateway.call().grpc().await);
    let join = joining(&gateway, &handle_of(&first)).header(KEY, "late player");
    // The write went through, and Agones reports it as it does contention.
    eu.fail_next(1, Fault::Lose(Loss::UpdateConflict));
    for _ in 0..2 {
        let joined = join.clone().grpc().await;
        assert_eq!(
            (joined.server(), handle_of(&joined)),
            (first.server(), handle_of(&first))
        );
    }
    let elsewhere = joining(&gateway, &handle_of(&second)).header(KEY, "late player");
    elsewhere.grpc().await.assert_says("different request");
    assert_eq!(
        find(join.clone(), "", Via::Tonic).await.server(),
        first.server()
    );
    release(join, "", Via::CurlHttp2)
        .await
        .assert_status(409, Code::FailedPrecondition);
    stop(&gateway).await;
    assert_eq!((joins(&eu).iter().sum::<i64>(), orphans(&eu).len()), (1, 0));
}

#[needs(curl, grpcurl, redis)]
#[tokio::test]
async fn a_release_frees_its_key_on_every_replica() {
    let (eu, redis) = (cluster("eu", 10, ms(0)), Redis::start().await);
    let replica = || Gateway::with(&[eu.policy()]).flag(redis.flag()).start();
    let (one, other) = tokio::join!(replica(), replica());
    let (here, there) = (
        one.call().header(KEY, "match"),
        other.call().header(KEY, "match"),
    );
    find(there.clone(), "", Via::CurlHttp1)
        .await
        .assert_status(404, Code::NotFound);
    release(there.clone(), "", Via::CurlHttp1)
        .await
        .assert_status(404, Code::NotFound);
    let mut released = Vec::new();
    for by_key in [false, true, false] {
        let fresh = here.clone().grpc().await;
        assert!(!released.contains(&fresh.server().to_owned()));
        let handle = handle_of(&fresh);
        assert_eq!(handle_of(&there.clone().rest().await), handle);
        assert_eq!(
            handle_of(&find(there.clone(), "", Via::Grpcurl).await),
            handle
        );
        assert_released(&match by_key {
            true => release(there.clone(), "", Via::Tonic).await,
            false => release(other.call(), &handle, Via::Tonic).await,
        });
        released.push(fresh.server().to_owned());
    }
    assert_eq!(orphans(&eu).len(), 3);
}

#[needs(curl, grpcurl, redis)]
#[tokio::test]
async fn releasing_a_key_stops_its_calls_and_gives_up_their_attempts() {
    let (eu, redis) = (cluster("eu", 1, ms(0)), Redis::start().await);
    let replica = || Gateway::with(&[eu.policy()]).flag(redis.flag()).start();
    let (one, other) = tokio::join!(replica(), replica());
    let call = one
        .call()
        .header(KEY, "match")
        .header("allocgate-wait", "25s");
    let cancel = async || {
        assert_released(&release(other.call().header(KEY, "match"), "", Via::CurlHttp2).await)
    };

    eu.fail_next(1, Fault::Hold);
    let in_flight = tokio::spawn(call.clone().grpc());
    wait_for_requests(&eu, 1).await;
    cancel().await;
    in_flight.await.unwrap().assert_status(499, Code::Cancelled);
    eu.release();
    wait_for_orphans(&eu, 1).await;

    let waiting = tokio::spawn(call.clone().rest());
    wait_for_requests(&eu, 3).await;
    cancel().await;
    waiting.await.unwrap().assert_status(499, Code::Cancelled);
    eu.delete_server(&orphans(&eu)[0]);
    call.field("scheduling", "Distributed")
        .grpc()
        .await
        .server();
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_server_never_handed_over_is_orphaned_early_unless_a_find_takes_it() {
    let eu = cluster("eu", 5, ms(0));
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--orphan-after=3s")
        .start()
        .await;
    let keyed = |key| gateway.call().header(KEY, key);
    let handed = keyed("handed").grpc().await;
    hang_up(&gateway, &eu, keyed("found"), Via::Tonic).await;
    eu.release();
    let found = find(keyed("found"), "", Via::Tonic).await;
    hang_up(&gateway, &eu, keyed("forgotten"), Via::Tonic).await;
    eu.release();
    wait_for_orphans(&eu, 1).await;
    assert_eq!(keyed("handed").grpc().await.server(), handed.server());
    assert_eq!(handle_of(&keyed("found").grpc().await), handle_of(&found));
    stop(&gateway).await;
    let forgotten = eu
        .requests()
        .into_iter()
        .rfind(|request| request.stamp().is_some());
    assert_eq!(orphans(&eu), [forgotten.unwrap().server.unwrap()]);
}

#[needs(curl, grpcurl, redis)]
#[tokio::test]
async fn a_release_outlasts_its_cluster_being_down_and_its_replica_being_killed() {
    let (eu, redis) = (cluster("eu", 2, ms(0)), Redis::start().await);
    let replica = || Gateway::with(&[eu.policy()]).flag(redis.flag()).start();
    let (doomed, survivor) = tokio::join!(replica(), replica());
    let first = doomed.call().header(KEY, "match").grpc().await;
    let handle = handle_of(&first);
    eu.refuse();
    find(doomed.call(), &handle, Via::CurlHttp2)
        .await
        .assert_status(503, Code::Unavailable);
    assert_released(&release(doomed.call(), &handle, Via::Tonic).await);
    doomed.signal("KILL");
    survivor
        .call()
        .header(KEY, "match")
        .grpc()
        .await
        .assert_status(503, Code::Unavailable);
    eu.heal();
    wait_for_orphans(&eu, 1).await;
    assert_eq!(orphans(&eu), [first.server()]);
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn without_tracking_there_is_no_handle() {
    let eu = cluster("eu", 1, ms(0));
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--track-attempts=false")
        .start()
        .await;
    let call = gateway.call().header(KEY, "match");
    assert_eq!(call.clone().grpc().await.header(HANDLE), None);
    release(call, "", Via::CurlHttp2)
        .await
        .assert_status(409, Code::FailedPrecondition);
    assert!(!format!("{:?}", eu.allocated()[0].labels).contains("allocgate"));
}

#[needs(grpcurl)]
#[tokio::test]
async fn a_server_from_behind_another_gateway_has_no_handle() {
    let eu = cluster("eu", 1, ms(0));
    let inner = Gateway::start(&[eu.policy()]).await;
    let address = inner.grpc.unwrap().to_string();
    let outer = Gateway::with(&[Policy::new("inner", &[&address])]).file(
        "certs/secrets/allocator-client/ca.crt",
        PKI.callers.cert_pem(),
    );
    write_identity(
        outer.path("certs/secrets/allocator-client"),
        &PKI.matchmaker,
    );
    let outer = outer.start().await;
    let call = outer.call().header(KEY, "match");
    for reply in [call.clone().grpc().await, call.clone().grpc().await] {
        assert_eq!((reply.cluster(), reply.header(HANDLE)), ("inner", None));
    }
    find(call, "", Via::Tonic)
        .await
        .assert_status(409, Code::FailedPrecondition);
}

#[needs(grpcurl, redis)]
#[tokio::test]
async fn a_handle_reaches_the_local_allocator_and_a_release_says_when_its_key_is_stuck() {
    let (local, mut redis) = (cluster("local", 1, ms(0)), Redis::start().await);
    let gateway = Gateway::with(&[local.policy().namespace("unused")])
        .flag(format!("--local-allocator={}", local.endpoint()))
        .flag("--local-allocator-secret=allocator-client")
        .flag(redis.flag());
    let gateway = gateway.start().await;
    let first = gateway
        .call()
        .json(json!({}))
        .header(KEY, "match")
        .grpc()
        .await;
    let handle = handle_of(&first);
    redis.kill();
    assert_eq!(
        find(gateway.call(), &handle, Via::Tonic).await.server(),
        first.server()
    );
    let stuck = release(gateway.call(), &handle, Via::Tonic).await;
    stuck
        .assert_status(503, Code::Unavailable)
        .assert_says("repeat the release");
    assert_eq!(orphans(&local), [first.server()]);
}

#[needs(curl, grpcurl, redis)]
#[tokio::test]
async fn no_key_replays_a_server_that_has_been_called_ended() {
    let redis = Redis::start().await;
    let story = async |way: &str| {
        let eu = cluster("eu", 2, ms(0));
        let replica = || Gateway::with(&[eu.policy()]).flag(redis.flag()).start();
        let (one, other) = tokio::join!(replica(), replica());
        let call = one.call().header(KEY, way);
        let first = call.clone().grpc().await;
        let handle = handle_of(&first);
        let join = joining(&one, &handle).header(KEY, format!("{way}, late player"));
        join.clone().grpc().await.server();
        let filling = backfill(&one).header(KEY, format!("{way}, backfill"));
        assert_eq!(filling.clone().grpc().await.server(), first.server());
        eu.delete_server(first.server());
        let told = match way {
            "key" => find(other.call().header(KEY, way), "", Via::CurlHttp2).await,
            "backfill's key" => find(filling.clone(), "", Via::Tonic).await,
            "handle" => find(other.call(), &handle, Via::Tonic).await,
            "release" => release(other.call(), &handle, Via::Tonic).await,
            _ => joining(&other, &handle).grpc().await,
        };
        told.assert_status(404, Code::NotFound);
        let next = call.grpc().await;
        assert_ne!(next.server(), first.server(), "{way}");
        assert_eq!(next.header("allocgate-replayed"), None);
        assert_eq!(filling.grpc().await.server(), next.server(), "{way}");
        assert!(!join.clone().deadline(ms(1000)).grpc().await.is_allocated());
        join.grpc().await.assert_status(404, Code::NotFound);
    };
    join_all(["key", "backfill's key", "handle", "release", "join"].map(story)).await;
}

#[needs(redis)]
#[tokio::test]
async fn a_redis_that_is_full_or_failing_still_learns_that_a_match_has_ended() {
    let story = async |trouble: &[&str]| {
        let (eu, redis) = (cluster("eu", 2, ms(0)), Redis::start().await);
        let replica = || Gateway::with(&[eu.policy()]).flag(redis.flag()).start();
        let (one, other) = tokio::join!(replica(), replica());
        let call = one.call().header(KEY, "match");
        let first = call.clone().grpc().await;
        eu.delete_server(first.server());
        redis.cli(trouble).await;
        let told = find(other.call(), &handle_of(&first), Via::Tonic).await;
        told.assert_status(404, Code::NotFound);
        redis.cli(&["ACL", "SETUSER", "default", "allkeys"]).await;
        let has_marker = async || redis.keys("allocgate:key:*").await.len() == 2;
        eventually("the marker", has_marker).await;
        redis.cli(&["CONFIG", "SET", "maxmemory", "0"]).await;
        assert_ne!(call.grpc().await.server(), first.server());
    };
    tokio::join!(
        story(&["CONFIG", "SET", "maxmemory", "1"]),
        story(&["ACL", "SETUSER", "default", "resetkeys"])
    );
}
