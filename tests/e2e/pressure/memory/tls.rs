//! What connections cost over TLS: in the handshake, idle, and stopped in the middle of something.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    crypto::aws_lc_rs::{default_provider, sign::any_supported_type},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::*;

const DROPPED: &str = "allocgate_connections_dropped_total";
const UPKEEP: &str = "allocgate_connection_bytes";
const CLIENT_HELLO: u8 = 1;
const SETTINGS: u8 = 4;

/// The matchmaker's certificate, followed by so many bytes of others that lead nowhere.
fn client(alpn: &str, padding: usize) -> Arc<ClientConfig> {
    let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(der(&PKI.callers.cert_pem())).unwrap();
    let mut chain = vec![der(&PKI.matchmaker.cert_pem)];
    if padding > 0 {
        let name = format!("{}.example.com", "a".repeat(50));
        let names = vec![name.as_str(); padding / (name.len() + 2)];
        chain.push(der(&PKI.clusters.issue("other", &names).cert_pem));
    }
    let key = PrivateKeyDer::from_pem_slice(PKI.matchmaker.key_pem.as_bytes()).unwrap();
    let pair = CertifiedKey::new(chain, any_supported_type(&key).unwrap());
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
    config.alpn_protocols = vec![alpn.into()];
    config.into()
}

async fn socket(gateway: &Gateway) -> TcpStream {
    let socket = TcpStream::connect(gateway.http.unwrap()).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// A connection that has had one answer.
async fn used(gateway: &Gateway, config: &Arc<ClientConfig>) -> TlsStream<TcpStream> {
    let name = "localhost".try_into().unwrap();
    let connecting = TlsConnector::from(config.clone()).connect(name, socket(gateway).await);
    let mut tls = connecting.await.unwrap();
    if config.alpn_protocols == [b"h2"] {
        let head = frame(1, END_HEADERS, 1, &post("/gameserverallocation"));
        let (settings, body) = (frame(SETTINGS, 0, 0, &[]), frame(0, 1, 1, b"{}"));
        let sent = [PREFACE, &settings, &head, &body].concat();
        tls.write_all(&sent).await.unwrap();
        until_frame(&mut tls, 1).await;
    } else {
        let sent = format!("{REST_HEAD}content-length: 2\r\n\r\n{{}}");
        tls.write_all(sent.as_bytes()).await.unwrap();
        assert_eq!(status(&mut tls).await, "429");
    }
    tls
}

/// Checks that more connections add no more than 32 KiB each, beside what they take of the 256 MiB.
/// The limit then holds for any number of them.
async fn are_paid_for<T>(what: &str, count: usize, open: impl AsyncFn(&Gateway) -> T) {
    let _turn = ONE_AT_A_TIME.lock().await;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let eu = Cluster::start("eu", 0);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let open_many = async |count| {
        let opening = stream::iter(0..count).map(|_| open(&gateway));
        let open: Vec<_> = opening.buffer_unordered(24).collect().await;
        // The gateway tells nobody when it has read the last bytes.
        tokio::time::sleep(Duration::from_millis(200)).await;
        let held = gateway.metric(HELD, "").await + gateway.metric(UPKEEP, "").await;
        (open, bytes_of(&gateway, "VmRSS:") as f64, held)
    };
    let (_first, resident_before, held_before) = open_many(count / 4).await;
    let (_more, resident, held) = open_many(count).await;
    let each = |bytes: f64| bytes / (count * KIB) as f64;
    let (cost, counted) = (each(resident - resident_before), each(held - held_before));
    println!("{what}: {cost:.1} KiB each, of {:.1} KiB", 32.0 + counted);
    assert!(cost <= 32.0 + counted, "{what}");
}

pub fn unfinished_hello() -> Vec<u8> {
    let hello = [&[CLIENT_HELLO, 0, 0xff, 0][..], &[0; 63 * KIB]].concat();
    let record = |part: &[u8]| [&[22, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat();
    hello.chunks(16 * KIB).flat_map(record).collect()
}

#[tokio::test]
async fn client_hellos_that_never_end() {
    let eu = Cluster::start("eu", 1);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let sent = unfinished_hello();
    // The first connection to be closed has found the room full. A usual call must still pass.
    let is_first = AtomicBool::new(true);
    let ends = async |socket: &mut TcpStream| {
        closed(socket).await;
        if is_first.swap(false, Relaxed) {
            assert!(gateway.call().grpc().await.is_allocated());
        }
    };
    within_the_limit("ClientHellos", &gateway, 8000, &sent, ends).await;
    assert!(gateway.metric(DROPPED, "reason=memory").await > 0.0);
    // Only the connection of that call is left.
    let is_freed = async || gateway.metric(UPKEEP, "").await < (8 * KIB) as f64;
    eventually("the room to be freed", is_freed).await;
}

#[tokio::test]
async fn certificate_chains_that_never_end() {
    let config = client("h2", 60 * KIB);
    are_paid_for("unfinished chains", 100, async |gateway| {
        let mut socket = socket(gateway).await;
        let name = "localhost".try_into().unwrap();
        let mut tls = ClientConnection::new(config.clone(), name).unwrap();
        socket.write_all(&output(&mut tls)).await.unwrap();
        while tls.is_handshaking() {
            let mut bytes = [0; 4 * KIB];
            let read = socket.read(&mut bytes).await.unwrap();
            assert!(tls.read_tls(&mut &bytes[..read]).unwrap() > 0);
            tls.process_new_packets().unwrap();
        }
        let flight = output(&mut tls);
        socket.write_all(&flight[..59 * KIB]).await.unwrap();
        socket
    })
    .await;
}

fn output(tls: &mut ClientConnection) -> Vec<u8> {
    let mut bytes = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut bytes).unwrap();
    }
    bytes
}

#[tokio::test]
async fn idle_connections() {
    for (what, alpn, padding, count) in [
        ("idle HTTP/2", "h2", 0, 800),
        ("idle HTTP/1.1", "http/1.1", 0, 800),
        ("idle with a long chain", "h2", 60 * KIB, 200),
    ] {
        let config = client(alpn, padding);
        are_paid_for(what, count, async |gateway| used(gateway, &config).await).await;
    }
}

#[tokio::test]
async fn records_that_never_end() {
    let config = client("h2", 0);
    let record = [&[23, 3, 3, 0x40, 0][..], &[0; 16 * KIB - 1]].concat();
    are_paid_for("unfinished records", 600, async |gateway| {
        let mut tls = used(gateway, &config).await;
        tls.get_mut().0.write_all(&record).await.unwrap();
        tls
    })
    .await;
}

#[tokio::test]
async fn frames_and_heads_that_fill_a_read_buffer() {
    let frame = frame(1, END_HEADERS, 3, &[0; 16 * KIB]);
    let head = format!("{REST_HEAD}x: {}", "a".repeat(15 * KIB));
    for (what, alpn, sent) in [
        ("unfinished frames", "h2", &frame[..16 * KIB]),
        ("unfinished heads", "http/1.1", head.as_bytes()),
    ] {
        let config = client(alpn, 0);
        are_paid_for(what, 600, async |gateway| {
            let mut tls = used(gateway, &config).await;
            tls.write_all(sent).await.unwrap();
            tls
        })
        .await;
    }
}

#[tokio::test]
async fn connections_that_once_had_many_streams() {
    let config = client("h2", 0);
    let streams = (3..200).step_by(2);
    let head = |stream| frame(1, END_HEADERS | 1, stream, &post("/absent"));
    let burst: Vec<_> = streams.clone().flat_map(head).collect();
    are_paid_for("idle after 100 streams", 200, async |gateway| {
        let mut tls = used(gateway, &config).await;
        tls.write_all(&burst).await.unwrap();
        for _ in streams.clone() {
            until_frame(&mut tls, 1).await;
        }
        tls
    })
    .await;
}

#[tokio::test]
async fn what_tls_cannot_send_is_counted_until_its_connection_is_closed() {
    let eu = Cluster::start("eu", 100);
    let gateway = Gateway::start(&[eu.policy()]).await;
    let name = "localhost".try_into().unwrap();
    let connecting =
        TlsConnector::from(client("http/1.1", 0)).connect(name, socket(&gateway).await);
    let mut tls = connecting.await.unwrap();
    // An answer repeats the annotations, so a few of them fill the socket's buffers.
    let body = json!({"metadata": {"annotations": {"a": "x".repeat(200_000)}}}).to_string();
    let request = format!("{REST_HEAD}content-length: {}\r\n\r\n{body}", body.len());
    tokio::spawn(async move { while tls.write_all(request.as_bytes()).await.is_ok() {} });
    let is_counted = async || gateway.metric(UPKEEP, "").await > (80 * KIB) as f64;
    eventually("the unsent bytes to count", is_counted).await;
    gateway.wait_for_metric(UPKEEP, "", 0.0).await;
}
