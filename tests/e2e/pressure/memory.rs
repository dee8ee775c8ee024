//! The gateway's peak resident memory under uploads that it refuses, and heads that never end.
//! The cost of the connections themselves is in `tls`, and the scaling and admin ports are in
//! `other_ports`.
//!
//! `cargo test --test e2e pressure::memory -- --nocapture` prints the figures.

mod other_ports;
mod tls;

use futures_util::future::join_all;
use tokio::{io::AsyncRead, sync::Mutex};

use super::*;

const CONNECTIONS: usize = 3000;
const KIB: usize = 1 << 10;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const END_HEADERS: u8 = 4;

/// Each measurement takes thousands of sockets, and much of the kernel's memory for them.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

fn bytes_of(gateway: &Gateway, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.unwrap().split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() * KIB
}

/// Sends the same bytes on each connection, waits until `ends` for each, and returns what that gave.
async fn within_the_limit<T>(
    what: &str,
    gateway: &Gateway,
    connections: usize,
    sent: &[u8],
    ends: impl AsyncFn(&mut TcpStream) -> T,
) -> Vec<T> {
    let _turn = ONE_AT_A_TIME.lock().await;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let before = bytes_of(gateway, "VmRSS:");
    let callers = (0..connections).map(async |_| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_send_buffer_size(64 << 10).unwrap();
        let mut socket = socket.connect(gateway.http.unwrap()).await.unwrap();
        // The gateway may close the connection first.
        let _ = socket.write_all(sent).await;
        (ends(&mut socket).await, socket)
    });
    let ended = tokio::time::timeout(LIMIT, join_all(callers))
        .await
        .unwrap();
    let (growth, limit) = (
        bytes_of(gateway, "VmHWM:") - before,
        256 * MIB + connections * 32 * KIB,
    );
    println!("{what}: {} MiB of {} MiB", growth / MIB, limit / MIB);
    assert!(growth <= limit, "{what}: {} MiB", growth / MIB);
    ended.into_iter().map(|(result, _)| result).collect()
}

/// Empty if the connection ends without an answer.
async fn status(socket: &mut (impl AsyncRead + Unpin)) -> String {
    let mut start = [0; "HTTP/1.1 200".len()];
    let read = socket.read_exact(&mut start).await;
    read.map_or(String::new(), |_| {
        String::from_utf8_lossy(&start[9..]).into()
    })
}

async fn closed(socket: &mut TcpStream) {
    let _ = tokio::io::copy(socket, &mut tokio::io::sink()).await;
}

async fn until_frame(socket: &mut (impl AsyncRead + Unpin), kind: u8) {
    let mut header = [0; 9];
    while header[3] != kind {
        socket.read_exact(&mut header).await.unwrap();
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        socket
            .read_exact(&mut vec![0; length as usize])
            .await
            .unwrap();
    }
}

fn upload(announced: usize, sent: usize) -> String {
    format!(
        "{REST_HEAD}content-length: {announced}\r\n\r\n{}",
        " ".repeat(sent)
    )
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A header as HPACK spells it out.
fn field(name: &str, value: &str) -> Vec<u8> {
    let (name, value) = (name.as_bytes(), value.as_bytes());
    [&[0, name.len() as u8], name, &[value.len() as u8], value].concat()
}

fn post(path: &str) -> Vec<u8> {
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", "gateway"),
        (":path", path),
    ];
    fields.map(|(name, value)| field(name, value)).concat()
}

/// They fill a connection's window. The answer to the last frame shows that all were taken in.
fn http2_uploads(head: &[u8]) -> Vec<u8> {
    let mut sent = Vec::new();
    for stream in (1..240).step_by(2) {
        sent.extend(frame(1, END_HEADERS, stream, head));
        sent.extend(frame(0, 0, stream, &[b' '; 16_000]).repeat(4));
    }
    sent.extend(frame(PING, 0, 0, &[0; 8]));
    sent
}

#[tokio::test]
async fn http1_uploads_of_callers_without_a_right() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::with(&[eu.policy()])
        .flag("--disable-tls")
        .flag("--clients-file=clients.yaml")
        .file(
            "clients.yaml",
            "clients: [{name: a, match: {commonName: a}, namespaces: [default]}]",
        )
        .start()
        .await;
    let sent = upload(MIB, 300 * KIB);
    let statuses = within_the_limit(
        "forbidden uploads",
        &gateway,
        CONNECTIONS,
        sent.as_bytes(),
        status,
    )
    .await;
    assert!(
        statuses
            .iter()
            .all(|status| ["401", "403"].contains(&&**status)),
        "{statuses:?}"
    );
}

#[tokio::test]
async fn http1_uploads_that_find_no_room() {
    for size in [MIB, 80 * KIB] {
        let gateway = plaintext(&Cluster::start("eu", 1)).await;
        let (what, sent) = (
            format!("uploads of {} KiB", size / KIB),
            upload(size, size - 1),
        );
        let statuses =
            within_the_limit(&what, &gateway, CONNECTIONS, sent.as_bytes(), status).await;
        let count = |wanted| statuses.iter().filter(|status| *status == wanted).count();
        assert!(count("503") > 0);
        assert_eq!(count("503") + count("400"), CONNECTIONS);
        gateway.wait_for_metric(HELD, "", 0.0).await;
    }
}

#[tokio::test]
async fn large_heads_that_never_end() {
    let http1 = format!(
        "GET /ready HTTP/1.1\r\n\r\n{REST_HEAD}x: {}",
        "a".repeat(63 * KIB)
    );
    let fields = (0..1500).flat_map(|number| field(&format!("h{number}"), "v"));
    let block = Vec::from_iter(post("/").into_iter().chain(fields));
    let http2 = [PREFACE, &frame(4, 0, 0, &[]), &frame(1, 0, 1, &block)].concat();
    for (what, sent) in [
        ("HTTP/1.1 heads", http1.as_bytes()),
        ("HTTP/2 heads", &http2),
    ] {
        let gateway = plaintext(&Cluster::start("eu", 1)).await;
        within_the_limit(what, &gateway, CONNECTIONS, sent, closed).await;
        let dropped = gateway.metric(
            "allocgate_connections_dropped_total",
            "reason=large_headers",
        );
        assert!(dropped.await > 0.0);
        gateway.wait_for_metric(HELD, "", 0.0).await;
    }
}

#[needs(curl)]
#[tokio::test]
async fn large_heads_are_served_and_leave_nothing_behind() {
    let eu = Cluster::start("eu", 9);
    let gateway = Gateway::start(&[eu.policy()]).await;
    for via in [Via::CurlHttp1, Via::CurlHttp2, Via::Tonic] {
        let call = gateway.call().header("x-large", "Z".repeat(50 * KIB));
        assert!(call.via(via).await.is_allocated(), "{via:?}");
        gateway.wait_for_metric(HELD, "", 0.0).await;
    }
}

#[tokio::test]
async fn a_small_refused_body_keeps_its_connection() {
    let gateway = plaintext(&Cluster::start("eu", 1)).await;
    let mut socket = TcpStream::connect(gateway.http.unwrap()).await.unwrap();
    let refused = format!(
        "POST /absent HTTP/1.1\r\ncontent-length: 15000\r\n\r\n{}",
        " ".repeat(15_000)
    );
    let last = "GET /ready HTTP/1.1\r\nconnection: close\r\n\r\n";
    socket
        .write_all((refused.repeat(5) + last).as_bytes())
        .await
        .unwrap();
    let mut answers = String::new();
    socket.read_to_string(&mut answers).await.unwrap();
    assert_eq!(answers.matches("HTTP/1.1 404").count(), 5, "{answers}");
    assert!(answers.contains("HTTP/1.1 200"), "{answers}");
}

#[tokio::test]
async fn http2_uploads_whose_refusals_are_not_read() {
    let gateway = plaintext(&Cluster::start("eu", 1)).await;
    let no_window_for_answers = [PREFACE, &frame(4, 0, 0, &[0, 4, 0, 0, 0, 0])].concat();
    let uploads = http2_uploads(&post("/absent"));
    let upload = async |socket: &mut TcpStream| {
        until_frame(socket, WINDOW_UPDATE).await;
        socket.write_all(&uploads).await.unwrap();
        until_frame(socket, PING).await;
    };
    within_the_limit(
        "HTTP/2 uploads",
        &gateway,
        100,
        &no_window_for_answers,
        upload,
    )
    .await;
}
