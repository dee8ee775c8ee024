//! The simulator on the wire, with no gateway: the other tests rely on each of these.

use crate::support::*;

fn stamped(cluster: &Cluster, stamp: &str) -> Call {
    cluster
        .call()
        .field("metadata", json!({"labels": {ATTEMPT_LABEL: stamp}}))
}

fn lookup(cluster: &Cluster, stamp: &str) -> Call {
    let selector = json!({"gameServerState": "ALLOCATED", "matchLabels": {ATTEMPT_LABEL: stamp}});
    cluster
        .call()
        .field("gameServerSelectors", json!([selector]))
}

#[needs(curl, grpcurl)]
#[tokio::test]
async fn every_client_allocates_until_the_fleet_is_used_up() {
    let cluster = Cluster::start("eu", 4);
    for via in Via::ALL {
        let reply = cluster.call().header("x-probe", "1").via(via).await;
        let request = cluster.requests().pop().unwrap();
        assert_eq!(request.server.as_deref(), Some(reply.server()));
        assert_eq!(request.header("x-probe"), Some("1"));
        assert_eq!(reply.json["source"], "local");
    }
    assert_eq!(cluster.allocated().len(), 4);
    for via in Via::ALL {
        let reply = cluster.call().via(via).await;
        assert_eq!(
            reply.assert_status(429, Code::ResourceExhausted).message,
            NO_SERVER
        );
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_wrong_path_or_method_is_answered_though_its_body_is_still_arriving() {
    let cluster = Cluster::start("eu", 1);
    let call = cluster.call().raw(" ".repeat(3 << 20));
    for (path, method, status) in [
        ("/gameserverallocation", "PUT", 501),
        ("/other", "POST", 404),
    ] {
        let call = call.clone().path(path).arguments(&["-X", method]);
        let reply = call.via(Via::CurlHttp2).await;
        assert_eq!(reply.http, Some(status), "{reply:?}");
    }
}

#[needs(grpcurl)]
#[tokio::test]
async fn an_invalid_request_gets_the_raw_status_422() {
    let cluster = Cluster::start("eu", 1);
    let call = cluster
        .call()
        .field("metadata", json!({"labels": {"not valid": "x"}}));
    let reply = call.via(Via::Grpcurl).await;
    assert!(
        String::from_utf8_lossy(&reply.bytes).contains("Code(422)"),
        "{reply:?}"
    );
    assert!(cluster.allocated().is_empty());
}

#[needs(curl)]
#[tokio::test]
async fn the_status_for_no_server_is_configurable() {
    for (status, code) in [(200, Code::Ok), (503, Code::Unavailable)] {
        let cluster = Cluster::start_with("eu", 0, |settings| settings.unallocated_status = status);
        for via in Via::BOTH {
            assert!(
                !cluster
                    .call()
                    .via(via)
                    .await
                    .assert_status(status, code)
                    .is_allocated()
            );
        }
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_without_a_certificate_is_refused() {
    let cluster = Cluster::start("eu", 1);
    for via in Via::BOTH {
        assert!(!cluster.call().anonymous().via(via).await.answered);
    }
    assert!(cluster.received().is_empty());
}

#[tokio::test]
async fn a_lost_answer_leaves_a_server_that_its_stamp_finds() {
    let cluster = Cluster::start("eu", 5);
    for (index, loss) in [
        Loss::Reset,
        Loss::Disconnect,
        Loss::Unavailable,
        Loss::Malformed,
    ]
    .into_iter()
    .enumerate()
    {
        let stamp = index.to_string();
        cluster.fail(Fault::Lose(loss));
        assert!(!stamped(&cluster, &stamp).grpc().await.is_allocated());
        let found = lookup(&cluster, &stamp).grpc().await;
        assert_eq!(
            cluster.requests()[index].server.as_deref(),
            Some(found.server())
        );
        assert_eq!(cluster.lookups()[index].lookup, Some(stamp));
    }
    assert_eq!(lookup(&cluster, "other").grpc().await.message, NO_SERVER);
    assert_eq!(cluster.allocated().len(), 4);
}

#[needs(curl)]
#[tokio::test]
async fn hanging_up_does_not_stop_an_update_that_has_begun() {
    let cluster = Cluster::start("eu", 1);
    cluster.fail_next(1, Fault::Hold);
    let call = tokio::spawn(stamped(&cluster, "a").rest());
    eventually("the request", async || cluster.requests().len() == 1).await;
    call.abort();
    eventually("the hang-up", async || cluster.connections_open() == 0).await;
    assert_eq!(lookup(&cluster, "a").grpc().await.message, NO_SERVER);
    cluster.release();
    eventually("the allocation", async || cluster.allocated().len() == 1).await;
}

#[needs(curl)]
#[tokio::test]
async fn a_call_whose_caller_left_before_its_batch_is_dropped_except_by_older_agones() {
    for older in [false, true] {
        let cluster = Cluster::start_with("eu", 1, |settings| settings.ignore_cancellation = older);
        cluster.fail(Fault::HoldInQueue);
        let call = tokio::spawn(cluster.call().rest());
        eventually("the request", async || cluster.requests().len() == 1).await;
        call.abort();
        eventually("the hang-up", async || cluster.connections_open() == 0).await;
        cluster.release();
        let served = |request: &Received| request.dropped || request.server.is_some();
        eventually("the batch", async || served(&cluster.requests()[0])).await;
        assert_eq!(cluster.allocated().len(), usize::from(older));
    }
}

#[tokio::test]
async fn a_server_that_a_batch_has_taken_is_hidden_from_the_rest_of_it() {
    let cluster = Cluster::start_with("eu", 2, |settings| settings.batch_delay = ms(500));
    cluster.fail(Fault::HoldInQueue);
    let shared = json!([{"gameServerState": "ALLOCATED"}, {}]);
    let call = cluster.call().field("gameServerSelectors", shared);
    let burst = tokio::spawn(call.clone().burst(3));
    eventually("the requests", async || cluster.requests().len() == 3).await;
    cluster.heal();
    let replies = burst.await.unwrap();
    assert_eq!(
        replies.iter().filter(|reply| reply.is_allocated()).count(),
        2
    );
    assert!(call.grpc().await.is_allocated());
    assert_eq!(cluster.allocated().len(), 2);
}

#[tokio::test]
async fn the_usual_contention_is_unknown_and_may_have_allocated() {
    let cluster = Cluster::start("eu", 3);
    let faults = [Fault::update_conflict(), Fault::Lose(Loss::UpdateConflict)];
    for (allocated, fault) in faults.into_iter().enumerate() {
        cluster.fail_next(1, fault);
        let reply = cluster.call().grpc().await;
        assert_eq!(reply.code, Code::Unknown);
        assert_eq!(reply.message, "could not update the selected GameServer");
        assert_eq!(cluster.allocated().len(), allocated);
    }
    cluster.fail_next(1, Fault::AllocateTwice);
    assert!(cluster.call().grpc().await.is_allocated());
    assert_eq!(cluster.allocated().len(), 3);
}

#[needs(curl)]
#[tokio::test]
async fn faults_come_in_the_order_queued_and_allocate_nothing() {
    let cluster = Cluster::start("eu", 1);
    cluster.fail_next(1, Fault::RefuseStream);
    cluster.fail_next(2, Fault::contention());
    cluster.fail_next(1, Fault::Answer("\x12\x02gs".into()));
    cluster.call().grpc().await.assert_says("REFUSED_STREAM");
    for via in Via::BOTH {
        cluster
            .call()
            .via(via)
            .await
            .assert_status(409, Code::Aborted);
    }
    assert_eq!(cluster.call().grpc().await.server(), "gs");
    assert!(cluster.allocated().is_empty());
    assert!(cluster.call().grpc().await.is_allocated());
}

#[tokio::test]
async fn a_seed_gives_the_same_faults_again() {
    let cluster = Cluster::start("eu", 100);
    let (call, mut runs) = (cluster.call(), [Vec::new(), Vec::new()]);
    for run in &mut runs {
        cluster.fail_randomly(7, 0.5, vec![Fault::contention(), Fault::status(13, "")]);
        for _ in 0..30 {
            run.push(call.clone().grpc().await.code);
        }
    }
    assert_eq!(runs[0], runs[1]);
    assert!(
        [Code::Ok, Code::Aborted, Code::Internal]
            .iter()
            .all(|code| runs[0].contains(code))
    );
}

#[tokio::test]
async fn a_refusing_cluster_comes_back_on_its_port() {
    let cluster = Cluster::start("eu", 2);
    cluster.call().grpc().await.server();
    cluster.refuse();
    assert_eq!(cluster.connections_open(), 0);
    let error = std::net::TcpStream::connect(cluster.address()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
    cluster.heal();
    cluster.call().grpc().await.server();
    assert_eq!(cluster.connections_accepted(), 2);
}

#[tokio::test]
async fn silence_covers_open_and_new_connections() {
    let cluster = Cluster::start("eu", 5);
    let open = cluster.call();
    open.clone().grpc().await.server();
    cluster.silence();
    for call in [open.clone(), cluster.call()] {
        call.hang_up_after(ms(200))
            .grpc()
            .await
            .assert_says("hung up");
    }
    assert_eq!(cluster.requests().len(), 1);
    cluster.heal();
    open.grpc().await.server();
}

#[needs(grpcurl)]
#[tokio::test]
async fn health_is_apart_from_allocation() {
    let cluster = Cluster::start("eu", 1);
    let check = || {
        cluster
            .call()
            .json(json!({}))
            .path("/grpc.health.v1.Health/Check")
            .via(Via::Grpcurl)
    };
    cluster.fail(Fault::Hang);
    assert!(!cluster.call().hang_up_after(ms(200)).grpc().await.answered);
    assert_eq!(check().await.json["status"], "SERVING");
    cluster.set_health(Health::NotServing);
    assert_eq!(check().await.json["status"], "NOT_SERVING");
    cluster.set_health(Health::Unimplemented);
    assert_eq!(check().await.code, Code::Unimplemented);
}

#[tokio::test]
async fn a_connection_carries_only_so_many_streams() {
    let cluster = Cluster::start_with("eu", 6, |settings| settings.max_streams = 2);
    let call = cluster.call();
    // The client learns the limit with this first answer.
    call.clone().grpc().await.server();
    cluster.fail(Fault::Hold);
    let burst = tokio::spawn(call.burst(5));
    eventually("two held calls", async || cluster.requests().len() >= 3).await;
    tokio::time::sleep(ms(100)).await;
    assert_eq!(cluster.requests().len(), 3);
    cluster.heal();
    assert!(burst.await.unwrap().iter().all(Reply::is_allocated));
}
