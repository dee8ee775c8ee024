//! The admin port: plain HTTP, read-only.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{gateway::Gateway, telemetry::ConfigHealth};

const MAX_CONNECTIONS: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Admin {
    gateway: Arc<Gateway>,
    health: Arc<ConfigHealth>,
    /// Depends on no cluster and not on Redis: a replica that is taken out helps nobody.
    ready: AtomicBool,
}

impl Admin {
    pub fn new(gateway: Arc<Gateway>, health: Arc<ConfigHealth>) -> Arc<Self> {
        Arc::new(Self {
            gateway,
            health,
            ready: AtomicBool::new(true),
        })
    }

    pub fn fail_readiness(&self) {
        self.ready.store(false, Relaxed);
    }

    /// Runs until it is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let admin = self.clone();
            // Ends when the client closes, or sends nothing for hyper's 30 s.
            tokio::spawn(async move {
                let service = service_fn(|request| admin.clone().respond(request));
                let mut http = http1::Builder::new();
                let _ = http
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(socket), service)
                    .await;
                drop(place);
            });
        }
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (status, content_type, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => (
                StatusCode::METHOD_NOT_ALLOWED,
                "text/plain",
                "read-only\n".into(),
            ),
            "/ready" if !self.ready.load(Relaxed) => (
                StatusCode::SERVICE_UNAVAILABLE,
                "text/plain",
                "shutting down\n".into(),
            ),
            "/live" | "/ready" => (StatusCode::OK, "text/plain", "ok\n".into()),
            "/metrics" => {
                // With thousands of clusters this takes long enough to hold calls up.
                let text = tokio::task::spawn_blocking(move || {
                    self.gateway.upstreams.tidy();
                    prometheus::TextEncoder::new()
                        .encode_to_string(&self.gateway.metrics.registry().gather())
                });
                match text.await {
                    Ok(Ok(text)) => (StatusCode::OK, prometheus::TEXT_FORMAT, text),
                    _ => (
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "text/plain",
                        "cannot encode the metrics\n".into(),
                    ),
                }
            }
            _ => (StatusCode::NOT_FOUND, "text/plain", "not found\n".into()),
        };
        let response = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, content_type);
        Ok(response.body(body.into()).expect("a constant header"))
    }
}
