//! The gateway's own limits, and how it ends connections and itself.

use std::process::Command;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinHandle,
    time::timeout,
};

use crate::support::*;

const DROPPED: &str = "allocgate_connections_dropped_total";

async fn plaintext(cluster: &Cluster, flags: &[&str]) -> Gateway {
    let setup = Gateway::with(&[cluster.policy()]).flag("--disable-tls");
    flags
        .iter()
        .fold(setup, |setup, flag| setup.flag(*flag))
        .start()
        .await
}

async fn connect(gateway: &Gateway) -> TcpStream {
    TcpStream::connect(gateway.grpc.unwrap()).await.unwrap()
}

async fn http2(gateway: &Gateway) -> (SendRequest<Bytes>, JoinHandle<Result<(), h2::Error>>) {
    let mut builder = h2::client::Builder::new();
    let builder = builder.max_concurrent_reset_streams(10_000);
    let (sender, connection) = builder.handshake(connect(gateway).await).await.unwrap();
    (sender, tokio::spawn(connection))
}

fn grpc_head() -> http::request::Builder {
    http::Request::post("http://gateway/allocation.AllocationService/Allocate")
        .header("content-type", "application/grpc")
}

/// The headers of the answer to one gRPC frame.
async fn exchange(
    sender: &mut SendRequest<Bytes>,
    head: http::request::Builder,
    frame: &[u8],
) -> http::HeaderMap {
    *sender = sender.clone().ready().await.unwrap();
    let (response, mut body) = sender.send_request(head.body(()).unwrap(), false).unwrap();
    body.send_data(Bytes::copy_from_slice(frame), true).unwrap();
    response.await.unwrap().into_parts().0.headers
}

async fn rest_of(mut socket: TcpStream) -> String {
    let mut text = Vec::new();
    let _ = timeout(LIMIT, socket.read_to_end(&mut text))
        .await
        .expect("the gateway closes");
    String::from_utf8_lossy(&text).into()
}

#[needs(curl)]
#[tokio::test]
async fn calls_past_max_in_flight_are_refused_while_the_rest_go_on() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--max-in-flight=3")
        .start()
        .await;
    eu.fail(Fault::Hold);
    let held = tokio::spawn(gateway.call().burst(3));
    eventually("three calls", async || eu.requests().len() == 3).await;
    for via in Via::BOTH {
        let reply = gateway.call().via(via).await;
        assert_eq!(
            reply
                .assert_status(503, Code::Unavailable)
                .header("retry-after"),
            Some("1")
        );
    }
    eu.heal();
    assert!(held.await.unwrap().iter().all(Reply::is_allocated));
    assert!(gateway.call().grpc().await.is_allocated());
}

/// A paused clock moves only once every task, the connection's too, has nothing left to do.
async fn until_written() {
    tokio::time::pause();
    tokio::time::sleep(ms(1)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_burst_of_cancelled_calls_leaves_the_connection_open() {
    let eu = Cluster::start("eu", 3000);
    let gateway = plaintext(&eu, &[]).await;
    let (mut sender, connection) = http2(&gateway).await;
    exchange(&mut sender, grpc_head(), &[0; 5]).await;
    // Stopped, the gateway finds each call and its reset waiting side by side.
    gateway.signal("STOP");
    let calls: Vec<_> = (0..2000)
        .map(|_| {
            sender
                .send_request(grpc_head().body(()).unwrap(), false)
                .unwrap()
        })
        .collect();
    until_written().await;
    calls
        .into_iter()
        .for_each(|(_, mut body)| body.send_reset(h2::Reason::CANCEL));
    until_written().await;
    gateway.signal("CONT");
    assert_eq!(
        exchange(&mut sender, grpc_head(), &[0; 5]).await["allocgate-cluster"],
        "eu"
    );
    assert!(!connection.is_finished());
    assert_eq!(eu.allocated().len(), 2);
    gateway
        .wait_for_metric("allocgate_requests_total", "code=Canceled", 2000.0)
        .await;
}

#[tokio::test]
async fn gzip_works_and_other_encodings_get_the_protocols_refusal() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu, &[]).await;
    let (mut sender, _connection) = http2(&gateway).await;
    let gzip = |message: &[u8]| {
        let mut packed = Vec::new();
        let mut encoder = flate2::read::GzEncoder::new(message, flate2::Compression::fast());
        std::io::Read::read_to_end(&mut encoder, &mut packed).unwrap();
        [&[1][..], &(packed.len() as u32).to_be_bytes(), &packed].concat()
    };
    let encoded = |name| grpc_head().header("grpc-encoding", name);

    assert_eq!(
        exchange(&mut sender, encoded("gzip"), &gzip(b"\x0a\x07default")).await["allocgate-cluster"],
        "eu"
    );
    let refusal = exchange(&mut sender, encoded("zstd"), &[1, 0, 0, 0, 1, 0]).await;
    assert_eq!(
        (&refusal["grpc-status"], &refusal["grpc-accept-encoding"]),
        (&12.into(), &"gzip".try_into().unwrap())
    );
    let bomb = exchange(&mut sender, encoded("gzip"), &gzip(&vec![0; 2 << 20])).await;
    assert!(
        bomb["grpc-message"].to_str().unwrap().contains("MiB"),
        "{bomb:?}"
    );
    assert_eq!(eu.requests().len(), 1);
}

#[tokio::test]
async fn a_message_that_a_cluster_could_not_decode_never_reaches_one() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let label_key_not_utf8 = [0x42, 5, 0x0a, 3, 0x0a, 1, 0xff];
    for message in [&label_key_not_utf8[..], &[0x42, 9], &[0x08, 1]] {
        gateway
            .call()
            .raw(message.to_vec())
            .grpc()
            .await
            .assert_status(400, Code::InvalidArgument);
    }
    assert!(eu.received().is_empty());
}

#[tokio::test]
async fn slow_handshakes_headers_and_bodies_are_cut_off() {
    let eu = Cluster::start("eu", 9);
    let (gateway, tls_gateway) = (
        plaintext(&eu, &[]).await,
        Gateway::start(&[eu.policy()]).await,
    );
    let silent = connect(&tls_gateway).await;
    let (mut slow_head, mut slow_body) = (connect(&gateway).await, connect(&gateway).await);
    slow_head
        .write_all(b"POST /gameserverallocation HTTP/1.1\r\nhost:")
        .await
        .unwrap();
    slow_body
        .write_all(b"POST /gameserverallocation HTTP/1.1\r\ncontent-length: 2\r\n\r\n{")
        .await
        .unwrap();
    let (mut sender, _connection) = http2(&gateway).await;
    let (slow_stream, _body) = sender
        .send_request(grpc_head().body(()).unwrap(), false)
        .unwrap();

    assert_eq!(
        (rest_of(silent).await, rest_of(slow_head).await),
        (String::new(), String::new())
    );
    let answer = rest_of(slow_body).await;
    assert!(
        answer.starts_with("HTTP/1.1 400") && answer.contains("did not arrive within 5s"),
        "{answer}"
    );
    assert_eq!(slow_stream.await.unwrap().headers()["grpc-status"], "3");
    tls_gateway
        .wait_for_metric(DROPPED, "reason=handshake_timeout", 1.0)
        .await;
    assert!(eu.received().is_empty());
}

#[tokio::test]
async fn oversized_headers_are_refused() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu, &[]).await;
    let filler = "x".repeat(70 << 10);
    let mut socket = connect(&gateway).await;
    let _ = socket
        .write_all(format!("POST /gameserverallocation HTTP/1.1\r\nx: {filler}\r\n\r\n").as_bytes())
        .await;
    assert!(rest_of(socket).await.starts_with("HTTP/1.1 431"));
    let (mut sender, _connection) = http2(&gateway).await;
    let head = (0..70).fold(grpc_head(), |head, number| {
        head.header(format!("x-{number}"), &filler[..1024])
    });
    let (response, _) = sender.send_request(head.body(()).unwrap(), true).unwrap();
    assert_eq!(response.await.unwrap().status(), 431);
}

#[needs(curl)]
#[tokio::test]
async fn connections_past_the_limit_are_closed_until_one_ends() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu, &["--max-connections=2"]).await;
    let held = [http2(&gateway).await, http2(&gateway).await];
    assert_eq!(rest_of(connect(&gateway).await).await, "");
    gateway
        .wait_for_metric(DROPPED, "reason=max_connections", 1.0)
        .await;
    drop(held);
    gateway
        .wait_for_metric("allocgate_connections", "", 0.0)
        .await;
    assert!(gateway.call().rest().await.is_allocated());
}

#[needs(curl, util_linux)]
#[tokio::test]
async fn running_out_of_file_descriptors_neither_spins_nor_kills_the_listener() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu, &[]).await;
    let open = std::fs::read_dir(format!("/proc/{}/fd", gateway.pid()))
        .unwrap()
        .count();
    let mut limit = Command::new(program("prlimit"));
    limit.args([
        format!("--pid={}", gateway.pid()),
        format!("--nofile={}", open + 10),
    ]);
    assert!(limit.status().unwrap().success());

    let started = std::time::Instant::now();
    let held = futures_util::future::join_all((0..40).map(|_| connect(&gateway))).await;
    gateway.wait_for_log("accept_failed").await;
    tokio::time::sleep(ms(300)).await;
    drop(held);
    assert!(gateway.call().rest().await.is_allocated());
    let failures = gateway.metric(DROPPED, "reason=accept_failed").await;
    assert!(
        failures <= started.elapsed().as_secs_f64() * 20.0 + 1.0,
        "{failures} failed accepts"
    );
}

#[tokio::test]
async fn an_old_connection_is_ended_without_failing_its_calls() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu, &["--max-connection-age=2s"]).await;
    eu.fail(Fault::Hold);
    let (mut sender, connection) = http2(&gateway).await;
    let mut probe = sender.clone();
    let call = tokio::spawn(async move { exchange(&mut sender, grpc_head(), &[0; 5]).await });
    let mut socket = connect(&gateway).await;
    socket
        .write_all(b"POST /gameserverallocation HTTP/1.1\r\n\r\n")
        .await
        .unwrap();

    eventually("GOAWAY", async || {
        std::future::poll_fn(|cx| probe.poll_ready(cx))
            .await
            .is_err()
    })
    .await;
    eu.release();
    assert_eq!(call.await.unwrap()["allocgate-cluster"], "eu");
    assert!(rest_of(socket).await.starts_with("HTTP/1.1 200"));
    drop(probe);
    connection.await.unwrap().unwrap();
}

#[needs(curl)]
#[tokio::test]
async fn sigterm_fails_readiness_serves_on_then_finishes_the_calls_in_flight() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--readiness-shutdown-duration=4s")
        .start()
        .await;
    let health = async || {
        gateway
            .call()
            .path("/grpc.health.v1.Health/Check")
            .raw(Vec::new())
            .grpc()
            .await
            .bytes
    };
    assert_eq!(
        (gateway.get("/ready").await.0, &health().await[..]),
        (200, &[8, 1][..])
    );
    eu.fail_next(2, Fault::Hold);
    let held = [Via::Tonic, Via::CurlHttp1].map(|via| tokio::spawn(gateway.call().via(via)));
    eventually("two calls in flight", async || eu.requests().len() == 2).await;

    gateway.signal("TERM");
    eventually("readiness to fail", async || {
        gateway.get("/ready").await.0 == 503
    })
    .await;
    assert_eq!(
        (gateway.get("/live").await.0, &health().await[..]),
        (200, &[8, 2][..])
    );
    assert!(gateway.call().new_connection().grpc().await.is_allocated());

    eventually("the port to close", async || {
        TcpStream::connect(gateway.grpc.unwrap()).await.is_err()
    })
    .await;
    assert!(gateway.is_running());
    eu.release();
    for call in held {
        assert!(call.await.unwrap().is_allocated());
    }
    assert_eq!(gateway.exited().await.code(), Some(0));
}
