//! Callers that send slowly, never finish, or do not read; and a log that nobody reads.

mod memory;

use std::{
    io::Write,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
};

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};

use crate::support::*;

const HELD: &str = "allocgate_held_bytes";
const MIB: usize = 1 << 20;
const REST_HEAD: &str = "POST /gameserverallocation HTTP/1.1\r\n";

async fn plaintext(cluster: &Cluster) -> Gateway {
    let setup = Gateway::with(&[cluster.policy()]);
    setup.flag("--disable-tls").start().await
}

/// `window` is how much of each answer it takes before it is read.
async fn http2(gateway: &Gateway, window: u32) -> SendRequest<Bytes> {
    let socket = TcpStream::connect(gateway.grpc.unwrap()).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let mut builder = h2::client::Builder::new();
    let handshake = builder.initial_window_size(window).handshake(socket);
    let (sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    sender
}

fn grpc(path: &str) -> http::Request<()> {
    let head = http::Request::post(format!("http://gateway/{path}"));
    let head = head.header("content-type", "application/grpc");
    head.body(()).unwrap()
}

fn allocate() -> http::Request<()> {
    grpc("allocation.AllocationService/Allocate")
}

fn orphans(cluster: &Cluster) -> usize {
    let allocated = cluster.allocated().into_iter();
    allocated.filter(GameServer::is_orphaned).count()
}

/// The start of a gRPC frame of 1 MiB, which lacks its last byte.
fn unfinished_frame() -> Bytes {
    let mut frame = vec![0; MIB + 4];
    frame[1..5].copy_from_slice(&(MIB as u32).to_be_bytes());
    frame.into()
}

#[needs(curl)]
#[tokio::test]
async fn bodies_that_never_end_are_refused_past_the_limit_while_small_calls_go_on() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu).await;
    let mut sender = http2(&gateway, 65_535).await;
    let start = unfinished_frame().slice(..100);
    let (answers, uploads): (Vec<_>, Vec<_>) = (0..1200)
        .map(|_| {
            let (answer, mut upload) = sender.send_request(allocate(), false).unwrap();
            upload.send_data(start.clone(), false).unwrap();
            (answer, upload)
        })
        .unzip();
    let (small, mut upload) = sender.send_request(allocate(), false).unwrap();
    upload.send_data(vec![0; 5].into(), true).unwrap();
    assert_eq!(small.await.unwrap().headers()["allocgate-cluster"], "eu");

    let mut refused = 0;
    for answer in answers {
        let status = &answer.await.unwrap().into_parts().0.headers["grpc-status"];
        assert!(status == "14" || status == "3", "{status:?}");
        refused += usize::from(status == "14");
    }
    assert!((1200 - 192..=1200 - 168).contains(&refused), "{refused}");
    let counted = gateway.metric("allocgate_client_refusals_total", "reason=overloaded");
    assert_eq!(counted.await, refused as f64);
    drop(uploads);
    gateway.wait_for_metric(HELD, "", 0.0).await;
    let large = format!("{}{{}}", " ".repeat(MIB - 2));
    assert!(gateway.call().raw(large).rest().await.is_allocated());
}

#[tokio::test]
async fn health_and_reflection_take_no_large_message() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu).await;
    let mut sender = http2(&gateway, 65_535).await;
    for path in [
        "grpc.health.v1.Health/Check",
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ] {
        let (answer, mut upload) = sender.send_request(grpc(path), false).unwrap();
        upload.send_data(unfinished_frame(), false).unwrap();
        let ended = async {
            let mut body = answer.await.ok()?.into_body();
            body.trailers().await.ok()
        };
        tokio::time::timeout(LIMIT, ended).await.expect(path);
    }
}

#[tokio::test]
async fn a_body_in_one_byte_chunks_is_counted_at_about_its_size_and_read_whole() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu).await;
    let chunks = "1\r\n \r\n".repeat(20_000);
    let request =
        format!("{REST_HEAD}connection: close\r\ntransfer-encoding: chunked\r\n\r\n{chunks}");
    let mut socket = TcpStream::connect(gateway.http.unwrap()).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();
    // The buffer doubles to 32 KiB, and the read buffers count as 96 KiB.
    let held = async || Some(gateway.metric(HELD, "").await).filter(|held| *held > 0.0);
    assert!(eventually_some("the bytes to count", held).await < 140_000.0);
    socket.write_all(b"2\r\n{}\r\n0\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
}

#[needs(curl)]
#[tokio::test]
async fn a_caller_that_expects_100_continue_is_invited_unless_it_is_refused() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::start(&[eu.policy()]).await;
    for via in [Via::CurlHttp1, Via::CurlHttp2] {
        // Longer than the gateway waits for a body, so curl cannot give up and send it anyway.
        let call = gateway.call().arguments(&["--expect100-timeout", "30"]);
        let call = call.header("expect", "100-Continue");
        assert!(call.clone().via(via).await.is_allocated(), "{via:?}");
        let too_large = call.raw(vec![b' '; 2 * MIB]).via(via).await;
        too_large.assert_status(413, Code::InvalidArgument);
    }
}

#[tokio::test]
async fn an_unread_answer_is_withdrawn_and_its_server_labelled_while_the_connection_goes_on() {
    let eu = Cluster::start("eu", 20);
    let gateway = plaintext(&eu).await;
    let mut sender = http2(&gateway, 0).await;
    let mut answers = Vec::new();
    for _ in 0..20 {
        let (answer, mut upload) = sender.send_request(allocate(), false).unwrap();
        upload.send_data(vec![0; 5].into(), true).unwrap();
        answers.push(answer.await.unwrap().into_body());
    }
    assert!(gateway.metric(HELD, "").await > 0.0);
    for mut answer in answers {
        let error = answer.data().await.unwrap().unwrap_err();
        assert_eq!(error.reason(), Some(h2::Reason::CANCEL));
    }
    gateway.wait_for_metric(HELD, "", 0.0).await;
    let (empty, mut upload) = sender.send_request(allocate(), false).unwrap();
    upload.send_data(vec![0; 5].into(), true).unwrap();
    assert_eq!(empty.await.unwrap().headers()["grpc-status"], "8");
    eventually("the labels", async || orphans(&eu) == 20).await;
}

#[tokio::test]
async fn an_unread_answer_stays_with_its_key_and_one_read_late_is_handed_over() {
    let eu = Cluster::start("eu", 9);
    let gateway = plaintext(&eu).await;
    let mut keyed = allocate();
    let key = http::HeaderValue::from_static("k");
    keyed.headers_mut().insert("idempotency-key", key);
    let mut sender = http2(&gateway, 16).await;
    let mut answer_to = async |head| {
        let (answer, mut upload) = sender.send_request(head, false).unwrap();
        upload.send_data(vec![0; 5].into(), true).unwrap();
        answer.await.unwrap().into_body()
    };
    let (_unread, mut slow) = (answer_to(keyed).await, answer_to(allocate()).await);
    while let Some(chunk) = slow.data().await {
        let read = chunk.unwrap().len();
        slow.flow_control().release_capacity(read).unwrap();
    }
    gateway
        .wait_for_metric("allocgate_requests_total", "code=Canceled", 1.0)
        .await;

    let retry = gateway
        .call()
        .json(json!({}))
        .header("idempotency-key", "k");
    assert_eq!(retry.grpc().await.server(), eu.allocated()[0].name);
    // The exit gives up whatever was not handed over.
    gateway.signal("TERM");
    drop((_unread, slow, sender));
    gateway.exited().await;
    assert_eq!((eu.allocated().len(), orphans(&eu)), (2, 0));
}

#[tokio::test]
async fn a_connection_that_is_not_read_is_closed() {
    let eu = Cluster::start("eu", 100);
    let gateway = plaintext(&eu).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut socket = socket.connect(gateway.http.unwrap()).await.unwrap();
    // An answer repeats the annotations, so a few of them fill the socket's buffers.
    let body = json!({"metadata": {"annotations": {"a": "x".repeat(200_000)}}}).to_string();
    let request = format!("{REST_HEAD}content-length: {}\r\n\r\n{body}", body.len());
    let flood = async { while socket.write_all(request.as_bytes()).await.is_ok() {} };
    tokio::time::timeout(LIMIT, flood).await.unwrap();
    gateway
        .wait_for_metric("allocgate_connections", "", 0.0)
        .await;
    gateway.wait_for_metric(HELD, "", 0.0).await;
    eventually("the last server's label", async || orphans(&eu) == 1).await;
}

/// Starts it with this standard error. Nothing tells its ports, so they are chosen for it.
async fn logging_to(stderr: UnixStream, cluster: &Cluster) -> Unheard {
    let ports = [(); 2].map(|()| ReservedPort::default());
    let setup = Gateway::with(&[cluster.policy()])
        .flag(format!("--grpc-port={}", ports[0].port()))
        .flag(format!("--http-port={}", ports[0].port()))
        .flag(format!("--admin-port={}", ports[1].port()));
    let mut command = tokio::process::Command::from(setup.command());
    let command = command.stderr(OwnedFd::from(stderr)).kill_on_drop(true);
    let child = command.spawn().unwrap();
    let listens = async || TcpStream::connect(ports[1].address).await.is_ok();
    eventually("the admin port", listens).await;
    Unheard {
        child,
        ports,
        _setup: setup,
    }
}

struct Unheard {
    child: tokio::process::Child,
    ports: [ReservedPort; 2],
    _setup: GatewayBuilder,
}

impl Unheard {
    async fn assert_serves(&self) {
        let call = Call::to(Some(self.ports[0].address), Some(self.ports[0].address));
        let served = async || call.clone().rest().await.is_allocated();
        eventually("a server", served).await;
        // This one is logged.
        assert!(!call.clone().anonymous().rest().await.answered);
        assert!(served().await);
        assert_eq!(self.get("/live").await.0, 200);
    }

    async fn get(&self, path: &str) -> (u16, String) {
        http_get(&format!("http://{}{path}", self.ports[1].address)).await
    }
}

#[needs(curl)]
#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_neither_calls_nor_the_exit() {
    let (mut full, _unread) = UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while full.write(&[b'\n'; 512]).is_ok() {}
    full.set_nonblocking(false).unwrap();
    let eu = Cluster::start("eu", 9);
    let mut gateway = logging_to(full, &eu).await;
    gateway.assert_serves().await;
    send_signal(gateway.child.id().unwrap(), "TERM");
    let exit = tokio::time::timeout(LIMIT, gateway.child.wait()).await;
    assert_eq!(exit.unwrap().unwrap().code(), Some(0));
}

#[needs(curl)]
#[tokio::test]
async fn lines_that_the_log_does_not_take_are_counted() {
    let eu = Cluster::start("eu", 9);
    let (closed, _) = UnixStream::pair().unwrap();
    let gateway = logging_to(closed, &eu).await;
    gateway.assert_serves().await;
    let (_, metrics) = gateway.get("/metrics").await;
    let series = "allocgate_log_dropped_total{reason=\"unread\"} ";
    let dropped = metrics.lines().find_map(|line| line.strip_prefix(series));
    assert_ne!(dropped.unwrap(), "0");
}

#[needs(openssl)]
#[tokio::test]
async fn an_address_as_the_server_name_is_not_logged() {
    let gateway = Gateway::start(&[Cluster::start("eu", 1).policy()]).await;
    let address = gateway.grpc.unwrap().to_string();
    let mut openssl = Command::new(program("openssl"));
    openssl.args(["s_client", "-connect", &address, "-servername", "127.0.0.1"]);
    finish(openssl).await;
    gateway.wait_for_log("no_certificate").await;
    assert!(!gateway.logs().contains("SNI"), "{}", gateway.logs());
}
