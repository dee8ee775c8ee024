//! The admin port serves the probes, the metrics and the status page over plain HTTP.
//!
//! - It only reads. No request to it changes anything.
//! - It asks for no credentials, so it shows no secret and nothing of a request's metadata.
//! - Pages are rendered on a few blocking threads, so that no call or probe waits for one.

mod status;

use std::{
    convert::Infallible,
    env,
    net::SocketAddr,
    panic,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use allocgate_core::{gateway::Gateway, store::Store};
use allocgate_net::listener::{self, JSON, Page, line, page};
use allocgate_scaling as scaling;
use allocgate_telemetry::ConfigHealth;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::body::Incoming;
use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tower::ServiceBuilder;
use tower_http::{catch_panic::CatchPanicLayer, set_header::SetResponseHeaderLayer};

use self::status::{Board, Search, Searches};

/// At most this many pages are rendered at once, which leaves the other threads to the calls.
const MAX_RENDERS: usize = 2;
/// How much the pages that are not yet read may hold together. A larger page takes all of it.
const MAX_UNREAD_BYTES: usize = 16 << 20;

const HTML: &str = "text/html; charset=utf-8";

pub struct Admin {
    gateway: Arc<Gateway>,
    board: Arc<Board>,
    searches: Searches,
    renders: Arc<Semaphore>,
    unread_bytes: Arc<Semaphore>,
}

/// A page, which counts as unread until its connection has sent it or has closed.
struct Unread {
    text: String,
    _counted: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

impl Admin {
    /// `address` is any address that this replica listens on. It becomes part of the replica's
    /// name.
    pub fn new(
        gateway: Arc<Gateway>,
        health: Arc<ConfigHealth>,
        address: SocketAddr,
        store: Arc<Store>,
    ) -> Arc<Self> {
        // In Kubernetes, HOSTNAME is the pod's name.
        let name = match env::var("HOSTNAME") {
            Ok(host) => format!("{host}:{}", address.port()),
            Err(_) => address.to_string(),
        };
        Arc::new(Self {
            searches: Searches::new(name.clone(), &store),
            board: Board::new(name, store, gateway.clone(), health),
            gateway,
            renders: Arc::new(Semaphore::new(MAX_RENDERS)),
            unread_bytes: Arc::new(Semaphore::new(MAX_UNREAD_BYTES)),
        })
    }

    pub fn fail_readiness(&self) {
        self.board.ready.store(false, Relaxed);
    }

    /// Keeps the charts and the other replicas up to date, until it is dropped.
    pub async fn keep_current(self: Arc<Self>) {
        let journal = &self.gateway.observer.journal;
        tokio::join!(
            self.board.clone().keep_current(),
            self.searches.keep_current(journal)
        );
    }

    /// Runs until it is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let always = |name, value: &str| {
            SetResponseHeaderLayer::overriding(
                name,
                HeaderValue::try_from(value).expect("printable ASCII"),
            )
        };
        let service = ServiceBuilder::new()
            .layer(always(
                header::CONTENT_SECURITY_POLICY,
                &status::content_security_policy(),
            ))
            .layer(always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .layer(always(header::CACHE_CONTROL, "no-store"))
            .layer(CatchPanicLayer::new())
            .service_fn(move |request| self.clone().respond(request));

        listener::serve_http(listener, service).await;
    }

    async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Result<Page, Infallible> {
        let ready = self.board.ready.load(Relaxed);
        let query = request.uri().query().unwrap_or_default();
        Ok(match request.uri().path() {
            _ if scaling::is_review(request.method(), request.uri()) => {
                scaling::refuse_misdirected_review().map(Into::into)
            }
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                let mut refusal = line(StatusCode::METHOD_NOT_ALLOWED, "read-only");
                refusal
                    .headers_mut()
                    .insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
                refusal
            }
            "/ready" if !ready => line(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
            "/live" | "/ready" => line(StatusCode::OK, "ok"),
            "/metrics" => self.render(prometheus::TEXT_FORMAT, Self::metrics).await,
            "/" => {
                let search = self.search(query).await;
                self.render(HTML, move |admin| {
                    status::render(&admin.board.status(), search.as_ref())
                })
                .await
            }
            "/capacity" => {
                self.render(JSON, |admin| admin.gateway.capacity().to_json(|_| true))
                    .await
            }
            "/status" => {
                let search = self.search(query).await;
                let json = move |admin: &Self| {
                    let json = match search {
                        Some(search) => serde_json::to_string(&search),
                        None => serde_json::to_string(&admin.board.status()),
                    };
                    json.expect("every key is text")
                };
                self.render(JSON, json).await
            }
            _ => line(StatusCode::NOT_FOUND, "not found"),
        })
    }

    async fn search(&self, query: &str) -> Option<Search> {
        let (id, journal) = (request_id(query)?, &self.gateway.observer.journal);
        Some(self.searches.find(journal, &id).await)
    }

    /// Renders on a blocking thread, because with thousands of clusters a page takes long enough to
    /// hold up calls and probes.
    async fn render(
        self: Arc<Self>,
        content_type: &str,
        write: impl FnOnce(&Self) -> String + Send + 'static,
    ) -> Page {
        let turn = self.renders.clone().acquire_owned().await;
        let unread_bytes = self.unread_bytes.clone();
        let written = tokio::task::spawn_blocking(move || (write(&self), turn));
        match written.await.map_err(|error| error.try_into_panic()) {
            // The turn is kept until the page is counted, so that few pages wait for that.
            Ok((mut text, _turn)) => {
                text.shrink_to_fit();
                let bytes = text.len().min(MAX_UNREAD_BYTES) as u32;
                let _counted = unread_bytes.acquire_many_owned(bytes).await.ok();
                let body = Bytes::from_owner(Unread { text, _counted });
                page(StatusCode::OK, content_type, body)
            }
            Err(Ok(panic)) => panic::resume_unwind(panic),
            Err(Err(_)) => line(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
        }
    }

    fn metrics(&self) -> String {
        self.gateway.upstreams.tidy();
        let mut text = String::new();
        let mut write = |families: &[_]| {
            let written = prometheus::TextEncoder::new().encode_utf8(families, &mut text);
            written.expect("gathered families have a name and a series");
        };
        write(&self.gateway.metrics.registry().gather());
        if let Some(scaling) = &self.gateway.scaling {
            scaling.each_metric(|family| write(&[family]));
        }
        text
    }
}

fn request_id(query: &str) -> Option<String> {
    let (_, id) = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "request")?;
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}
