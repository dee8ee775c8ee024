//! A canned Agones allocator that costs as little CPU as possible.
//!
//! It keeps no servers: every allocation gets the same one, carrying the request's
//! labels and annotations, and a lookup of an allocated server always misses.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderName, HeaderValue, header::CONTENT_TYPE};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::{
    batched::Batched,
    wire::{self, Metadata, Pair, Port, Request, Response},
};

/// Answers, as text, the most calls that have waited out the delay at once.
pub const PEAK_PATH: &str = "/peak-waiting";

/// The limit on Agones's port for gRPC and REST together.
const MAX_STREAMS: u32 = 250;
const SERVING: &[u8] = &[0, 0, 0, 0, 2, 0x08, 1];
const NO_SERVER: &str = "there is no available GameServer to allocate";
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_CONTENT: HeaderValue = HeaderValue::from_static("application/grpc");

#[derive(Clone, Copy, Default)]
pub struct Behavior {
    /// Answer every allocation with "no server".
    pub empty: bool,
    /// How long an allocation or a lookup takes. Health checks are never delayed.
    pub delay: Duration,
}

#[derive(Default)]
struct Backend {
    behavior: Behavior,
    waiting: AtomicUsize,
    peak_waiting: AtomicUsize,
}

/// Serves until accepting fails.
pub async fn serve(listener: TcpListener, tls: ServerConfig, behavior: Behavior) -> io::Error {
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let backend = Arc::new(Backend {
        behavior,
        ..Backend::default()
    });
    loop {
        match listener.accept().await {
            // The task ends with its connection; the peer reports any failure.
            Ok((socket, _)) => tokio::spawn(backend.clone().converse(acceptor.clone(), socket)),
            Err(error) => return error,
        };
    }
}

impl Backend {
    async fn converse(self: Arc<Self>, acceptor: TlsAcceptor, socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        let mut connection = h2::server::Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_connection_window_size(16 << 20)
            .handshake(Batched(acceptor.accept(socket).await.ok()?))
            .await
            .ok()?;
        loop {
            let (request, reply) = connection.accept().await?.ok()?;
            tokio::spawn(self.clone().answer(request, reply));
        }
    }

    async fn answer(
        self: Arc<Self>,
        mut request: http::Request<RecvStream>,
        mut reply: SendResponse<Bytes>,
    ) -> Result<(), h2::Error> {
        let body = wire::read_body(request.body_mut()).await?;
        match request.uri().path() {
            wire::GRPC_PATH => {
                let Some(request) = wire::unframe::<Request>(body) else {
                    return refuse(reply, "3", "not an AllocationRequest");
                };
                self.wait().await;
                if self.behavior.empty || is_lookup(&request) {
                    return refuse(reply, "8", NO_SERVER);
                }
                let server = game_server(request.metadata.unwrap_or_default());
                send(reply, wire::frame(&server))
            }
            wire::HEALTH_PATH => send(reply, Bytes::from_static(SERVING)),
            PEAK_PATH => reply
                .send_response(http::Response::new(()), false)?
                .send_data(self.peak_waiting.load(Relaxed).to_string().into(), true),
            _ => refuse(reply, "12", "unknown method"),
        }
    }

    async fn wait(&self) {
        if !self.behavior.delay.is_zero() {
            let waiting = self.waiting.fetch_add(1, Relaxed) + 1;
            self.peak_waiting.fetch_max(waiting, Relaxed);
            tokio::time::sleep(self.behavior.delay).await;
            self.waiting.fetch_sub(1, Relaxed);
        }
    }
}

fn is_lookup(request: &Request) -> bool {
    matches!(&request.selectors[..], [only] if only.state == wire::STATE_ALLOCATED)
}

/// A fleet's server, with the labels and annotations that Agones puts on one.
fn game_server(mut metadata: Metadata) -> Response {
    metadata.labels.extend([
        Pair::new("agones.dev/fleet", "arena"),
        Pair::new("agones.dev/gameserverset", "arena-7xk2p"),
    ]);
    metadata.annotations.extend([
        Pair::new(
            "agones.dev/last-allocated",
            "2026-01-15T18:04:05.123456789Z",
        ),
        Pair::new(
            "agones.dev/ready-container-id",
            "containerd://5f1c9b0e7a3d48c2b6e4f09a1d7c3e58b2a6f4d09c8e7b1a3f5d2c4e6a8b0d1f",
        ),
        Pair::new("agones.dev/sdk-version", "1.53.0"),
    ]);
    Response {
        name: "arena-7xk2p-9fj4w".into(),
        ports: vec![Port {
            name: "default".into(),
            port: 7654,
        }],
        address: "192.0.2.17".into(),
        node_name: "game-pool-3f9a1c2e-k8vd".into(),
        source: "local".into(),
        metadata: Some(metadata),
        addresses: vec![
            Pair::new("ExternalIP", "192.0.2.17"),
            Pair::new("PodIP", "10.8.3.41"),
        ],
    }
}

fn grpc_head() -> http::Response<()> {
    let mut head = http::Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT);
    head
}

fn send(mut reply: SendResponse<Bytes>, body: Bytes) -> Result<(), h2::Error> {
    let mut stream = reply.send_response(grpc_head(), false)?;
    stream.send_data(body, false)?;
    let ok = HeaderValue::from_static("0");
    stream.send_trailers(HeaderMap::from_iter([(GRPC_STATUS, ok)]))
}

fn refuse(
    mut reply: SendResponse<Bytes>,
    code: &'static str,
    message: &'static str,
) -> Result<(), h2::Error> {
    let mut head = grpc_head();
    let headers = head.headers_mut();
    headers.insert(GRPC_STATUS, HeaderValue::from_static(code));
    headers.insert("grpc-message", HeaderValue::from_static(message));
    reply.send_response(head, true).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Selector;

    #[test]
    fn only_a_lone_allocated_selector_is_a_lookup() {
        let request = |states: &[i32]| Request {
            selectors: states
                .iter()
                .map(|&state| Selector {
                    state,
                    ..Selector::default()
                })
                .collect(),
            ..Request::default()
        };
        assert!(is_lookup(&request(&[wire::STATE_ALLOCATED])));
        assert!(!is_lookup(&request(&[wire::STATE_ALLOCATED, 0])));
        assert!(!is_lookup(&request(&[0])));
    }
}
