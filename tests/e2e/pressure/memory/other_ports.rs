//! The scaling port and the admin port, under more stalled connections than they hold.

use std::{net::SocketAddr, os::fd::AsFd};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{tls::unfinished_hello, *};
use crate::scaling::{SCALING_PORT, replicas, review, scaled};

/// Opens connections that each send these bytes, or as many as the kernel takes, and then stall.
async fn stalled(address: Option<SocketAddr>, count: usize, sent: &[u8]) -> Vec<TcpStream> {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut sockets = Vec::new();
    for _ in 0..count {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4 << 10).unwrap();
        let mut socket = socket.connect(address.unwrap()).await.unwrap();
        let _ = socket.write(sent).await;
        sockets.push(socket);
    }
    sockets
}

/// It asks the kernel, because the runtime may not have heard of the close yet.
fn is_open(socket: &TcpStream) -> bool {
    let socket = std::net::TcpStream::from(socket.as_fd().try_clone_to_owned().unwrap());
    (socket.peek(&mut [0])).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

#[needs(curl)]
#[tokio::test]
async fn idle_connections_make_way_for_a_review_and_a_probe() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let eu = Cluster::start("eu", 0);
    let setup = Gateway::with(&[scaled(&eu)]).flag(SCALING_PORT);
    // Without a handshake to time out, an idle connection would stay for ten seconds.
    let gateway = setup.flag("--disable-tls").start().await;

    let idle = stalled(gateway.scaling, 1100, b"").await;
    let reviewing = review(&gateway, "eu", "max=9&min=3").plaintext();
    assert_eq!(replicas(reviewing).await, 3);
    // Just as many of the oldest were closed as the rest and the review needed.
    let open = Vec::from_iter(idle.iter().map(is_open));
    assert_eq!(open, [vec![false; 77], vec![true; 1023]].concat());

    let idle = stalled(gateway.admin, 600, b"GET /live HT").await;
    assert_eq!(gateway.get("/live").await.0, 200);
    let open = Vec::from_iter(idle.iter().map(is_open));
    assert_eq!(open, [vec![false; 89], vec![true; 511]].concat());
}

#[tokio::test]
async fn a_connection_that_reads_no_pages_is_closed() {
    let gateway = plaintext(&Cluster::start("eu", 0)).await;
    let mut socket = stalled(gateway.admin, 1, b"").await.remove(0);
    let requests = "GET / HTTP/1.1\r\n\r\n".repeat(1000);
    let asking = async { while socket.write_all(requests.as_bytes()).await.is_ok() {} };
    tokio::time::timeout(LIMIT, asking).await.unwrap();
    assert_eq!(gateway.get("/metrics").await.0, 200);
}

#[needs(curl)]
#[tokio::test]
#[ignore = "a measurement"]
async fn floods() {
    let user = BASE64_STANDARD.encode("eu:s3cret-of-eu");
    let upload = |length: usize| {
        let head = format!("POST /autoscale?max=1 HTTP/1.1\r\nauthorization: Basic {user}");
        format!(
            "{head}\r\ncontent-length: {length}\r\n\r\n{}",
            " ".repeat(length - 1)
        )
        .into()
    };
    let head = format!("GET /live HTTP/1.1\r\nx: {}", "a".repeat(31 * KIB));
    let pages = "GET /metrics HTTP/1.1\r\n\r\n".repeat(1200);
    let floods: [(_, _, _, Vec<u8>); _] = [
        ("scaling: idle", true, 4000, Vec::new()),
        ("scaling: ClientHellos", true, 4000, unfinished_hello()),
        ("scaling: bodies of 16 KiB", false, 4000, upload(16 * KIB)),
        ("scaling: bodies of 1 MiB", false, 1500, upload(MIB)),
        ("admin: heads", true, 4000, head.into()),
        ("admin: unread pages", true, 600, pages.into()),
    ];
    for (what, has_tls, count, sent) in floods {
        let eu = Cluster::start("eu", 0);
        let setup = Gateway::with(&[scaled(&eu)]).flag(SCALING_PORT);
        let gateway = (setup.flag(format!("--disable-tls={}", !has_tls)).start()).await;
        let before = bytes_of(&gateway, "VmRSS:");
        let is_admin = what.starts_with("admin");
        let port = if is_admin {
            gateway.admin
        } else {
            gateway.scaling
        };
        let _sockets = stalled(port, count, &sent).await;
        let started = std::time::Instant::now();
        let call = review(&gateway, "eu", "max=9");
        match (is_admin, has_tls) {
            (true, _) => assert_eq!(gateway.get("/live").await.0, 200),
            (_, true) => assert_eq!(replicas(call).await, 0),
            _ => assert_eq!(replicas(call.plaintext()).await, 0),
        }
        let waited = started.elapsed();
        tokio::time::sleep(Duration::from_secs(6)).await;
        let growth = (bytes_of(&gateway, "VmHWM:") - before) / MIB;
        println!("{what}: {growth} MiB, and the next request took {waited:.1?}");
    }
}
