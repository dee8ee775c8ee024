//! The scaling port: TLS without a client certificate, and one review on each connection.
//!
//! Every answer has the status 200. After any other, Agones writes the webhook's URL, token
//! included, into the cluster's events and its own log. A refusal is plain text instead: Agones
//! cannot parse it, so the review fails and a `Chain` falls back. It must not be JSON, because a
//! JSON answer without `response` crashes controllers before 1.59.

use std::{convert::Infallible, error::Error, io::ErrorKind, sync::Arc, time::Duration};

use allocgate_api::clip;
use allocgate_net::{
    listener::{ConnectionLimit, JSON, TEXT, serve_each},
    tls::ServerTls,
};
use allocgate_telemetry::LogLimit;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_util::either::Either;

use super::{
    Scaling, review,
    sites::{Credentials, Reporter},
};

const PATH: &str = "/autoscale";
/// A review takes up to three round trips, which may be to another continent. An unfinished
/// handshake is the most that a stranger can make a connection hold, and rustls ends it at 64 KiB.
const CONNECTIONS: ConnectionLimit = ConnectionLimit {
    most: 1024,
    grace: Duration::from_secs(1),
};
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A review carries the fleet's annotations, which Kubernetes holds to 256 KiB.
const MAX_BODY_BYTES: usize = 1 << 20;
const SMALL_BODY_BYTES: usize = 16 << 10;
/// The bytes that larger bodies, and those of unknown length, may hold together while they arrive.
static LARGE_BODIES: Semaphore = Semaphore::const_new(16 << 20);
const MAX_DISCARDED_BYTES: u64 = 32 << 20;
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// Agones gives up after 15 s.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// Refusals of strangers and of known clusters have a limit each, so that a scanner's lines cannot
/// hide a fleet's mistake.
static REFUSAL_LOGS: [LogLimit; 2] = [const { LogLimit::new() }; _];
static HANDSHAKE_LOG: LogLimit = LogLimit::new();

/// A status and a cause. The status appears in the text, the log and the metric, and is never the
/// HTTP status of the answer.
type Refusal = (StatusCode, String);

impl Scaling {
    /// Runs until it is dropped. Without `tls`, it serves plaintext.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        tls: Option<watch::Receiver<Arc<ServerTls>>>,
    ) {
        serve_each(listener, CONNECTIONS, |socket| {
            let tls = tls.as_ref().map(|tls| tls.borrow().clone());
            timeout(
                CONNECTION_TIMEOUT,
                self.clone().serve_connection(socket, tls),
            )
        })
        .await;
    }

    async fn serve_connection(self: Arc<Self>, socket: TcpStream, tls: Option<Arc<ServerTls>>) {
        let mut stream = match tls {
            None => Either::Left(socket),
            Some(tls) => match timeout(STEP_TIMEOUT, tls.accept_anyone(socket)).await {
                Ok(Ok(stream)) => Either::Right(stream),
                // Load balancers probe by connecting and leaving.
                Ok(Err(error)) if error.kind() != ErrorKind::UnexpectedEof => {
                    if let Some(suppressed) = HANDSHAKE_LOG.allow() {
                        tracing::warn!(%error, suppressed, "handshake on the scaling port failed");
                    }
                    return;
                }
                _ => return,
            },
        };
        // hyper itself answers a head that it cannot parse, with a 4xx, and has no setting against
        // that. So it writes to a buffer, and such an answer is replaced.
        let mut answer = Vec::new();
        let buffered = TokioIo::new(tokio::io::join(&mut stream, &mut answer));
        let served = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(buffered, service_fn(|r| self.respond(r)))
            .await;
        if let Some(error) = served.err().filter(hyper::Error::is_parse) {
            let text = self.refuse(None, bad_head(&error));
            let length = text.len();
            answer = format!(
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: {TEXT}\r\n\
                 content-length: {length}\r\n\r\n{text}"
            )
            .into();
        }
        if stream.write_all(&answer).await.is_err() || stream.shutdown().await.is_err() {
            return;
        }
        // Closing on an upload in progress would reset the connection before our answer is read.
        let mut rest = stream.take(MAX_DISCARDED_BYTES);
        let _ = tokio::io::copy(&mut rest, &mut tokio::io::sink()).await;
    }

    async fn respond(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let sites = self.sites.load_full();
        let authorization = request.headers().get(header::AUTHORIZATION);
        let credentials = authorization.and_then(Credentials::read);
        let reporter = credentials.as_ref().and_then(|c| sites.authenticate(c));
        let (content_type, body) = match self.handle(request, reporter.as_ref()).await {
            Ok(answer) => {
                self.reviews.with_label_values(&["200"]).inc();
                (JSON, answer)
            }
            Err((status, mut cause)) => {
                if let Some((credentials, _)) = credentials.as_ref().zip(reporter) {
                    cause = clip(&cause.replace(&credentials.token, "***"), 500);
                }
                // Any other user name stays out of the log: it may be a token in the wrong place.
                let cluster = credentials.as_ref().map(|each| each.cluster.as_str());
                let cluster = cluster.filter(|cluster| sites.has_cluster(cluster));
                (TEXT, self.refuse(cluster, (status, cause)))
            }
        };
        Ok(ok(content_type, body))
    }

    /// Logs and counts a refusal, and returns its text.
    fn refuse(&self, cluster: Option<&str>, refusal: Refusal) -> String {
        self.reviews.with_label_values(&[refusal.0.as_str()]).inc();
        log(cluster, refusal)
    }

    async fn handle(
        self: &Arc<Self>,
        request: Request<Incoming>,
        reporter: Option<&Reporter>,
    ) -> Result<String, Refusal> {
        let (head, body) = request.into_parts();
        if head.uri.path() != PATH {
            return Err((StatusCode::NOT_FOUND, format!("this port serves {PATH}")));
        }
        let reporter = reporter.ok_or_else(|| {
            let cause = "the URL needs CLUSTER:TOKEN@ before its host, with the token's SHA-256 in \
                         that cluster's allocgate.dev/scaling-token-sha256";
            (StatusCode::UNAUTHORIZED, cause.into())
        })?;
        if head.method != Method::POST {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
        }
        let query = head.uri.query().unwrap_or_default();
        let (uid, report) = review::read(&reporter.cluster, query, &read(body).await?)
            .map_err(|cause| (StatusCode::BAD_REQUEST, cause))?;
        if !reporter.pools.contains(&report.pool) {
            let cause = format!(
                "no policy with this token has connectionInfo.namespace {:?}",
                report.pool.namespace
            );
            return Err((StatusCode::FORBIDDEN, cause));
        }
        let replicas = (self
            .off_runtime(move |scaling| scaling.review(report))
            .await)
            .ok_or_else(|| (StatusCode::INTERNAL_SERVER_ERROR, "the rule failed".into()))?
            .map_err(|full| (StatusCode::TOO_MANY_REQUESTS, full.to_string()))?;
        Ok(json!({"response": {"uid": uid, "scale": true, "replicas": replicas}}).to_string())
    }
}

/// Whether a request on another port is a review: by its path, or by the query that each one needs.
pub fn is_review(method: &Method, uri: &Uri) -> bool {
    let mut pairs = uri.query().unwrap_or_default().split('&');
    method == Method::POST && (uri.path() == PATH || pairs.any(|pair| pair.starts_with("max=")))
}

/// The callers' ports and the admin port answer a review with this. A 404 would have Agones print the token.
pub fn refuse_misdirected_review() -> Response<Bytes> {
    let cause = "this is not the scaling port; put that of --scaling-port in the webhook's URL";
    ok(
        TEXT,
        log(None, (StatusCode::MISDIRECTED_REQUEST, cause.into())),
    )
}

/// Returns the refusal's text.
fn log(cluster: Option<&str>, (status, cause): Refusal) -> String {
    let status = status.as_u16();
    if let Some(suppressed) = REFUSAL_LOGS[usize::from(cluster.is_some())].allow() {
        tracing::warn!(cluster, status, cause, suppressed, "review refused");
    }
    format!("refused ({status}): {cause}\n")
}

fn ok<B: From<String>>(content_type: &'static str, body: String) -> Response<B> {
    let mut response = Response::new(body.into());
    let content_type = HeaderValue::from_static(content_type);
    (response.headers_mut()).insert(header::CONTENT_TYPE, content_type);
    response
}

fn bad_head(error: &hyper::Error) -> Refusal {
    if error.is_parse_too_large() {
        let cause = format!("the URL and headers are larger than {MAX_HEAD_BYTES} bytes");
        return (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, cause);
    }
    let cause = format!("the request is not HTTP/1.1: {error}");
    (StatusCode::BAD_REQUEST, cause)
}

async fn read(body: Incoming) -> Result<Vec<u8>, Refusal> {
    let too_large = || {
        let cause = format!("the body is larger than {MAX_BODY_BYTES} bytes");
        (StatusCode::PAYLOAD_TOO_LARGE, cause)
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match timeout(STEP_TIMEOUT, collect(body)).await {
        Ok(Ok(whole)) => Ok(whole),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(_)) => Err((StatusCode::BAD_REQUEST, "the body was cut short".into())),
        Err(_) => {
            let cause = format!("the body did not arrive within {STEP_TIMEOUT:?}");
            Err((StatusCode::REQUEST_TIMEOUT, cause))
        }
    }
}

/// Copies each piece, because a piece that is kept holds on to a whole read buffer.
async fn collect(body: Incoming) -> Result<Vec<u8>, Box<dyn Error + Send + Sync>> {
    let length = (body.size_hint().exact()).map_or(MAX_BODY_BYTES, |length| length as usize);
    let _counted = match length {
        ..=SMALL_BODY_BYTES => None,
        _ => Some(LARGE_BODIES.acquire_many(length as u32).await?),
    };
    let mut whole = Vec::with_capacity(length);
    let mut body = Limited::new(body, MAX_BODY_BYTES);
    while let Some(frame) = body.frame().await {
        whole.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(whole)
}
