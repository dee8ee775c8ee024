//! What all ports share: binding, accepting connections, and serving plain HTTP/1.1 on them.
//!
//! - A failed accept never ends a port, and never makes it spin.
//! - A port that is at its limit of connections closes the oldest for a new one. So idle
//!   connections neither grow its memory nor shut others out.
//! - A serving future runs until it is dropped. The connections that it has accepted then go on.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinHandle,
    time::{Instant, timeout_at},
};
use tokio_io_timeout::TimeoutWriter;
use tower::{BoxError, Service};

/// When the process is out of file descriptors, accept fails at once, again and again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const BACKLOG: i32 = 4096;
/// TCP keepalive finds the connections of clients whose machine has vanished.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// These ports are reached from nearby, and a probe of Kubernetes waits for only a second.
const HTTP_CONNECTIONS: ConnectionLimit = ConnectionLimit {
    most: 512,
    grace: Duration::from_millis(50),
};
const MAX_HTTP_HEAD_BYTES: usize = 32 << 10;
const HTTP_WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub const TEXT: &str = "text/plain; charset=utf-8";
pub const JSON: &str = "application/json";

pub type Page = Response<Full<Bytes>>;

/// However its connections stall, a port takes `most` new ones in each `grace`. So one that is in
/// the kernel's backlog is accepted within `BACKLOG / most` times `grace`.
#[derive(Debug, Clone, Copy)]
pub struct ConnectionLimit {
    pub most: usize,
    /// How long a new connection is safe from being closed for another.
    pub grace: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{flag}: cannot listen on {address}: {source}")]
pub struct BindError {
    flag: &'static str,
    address: SocketAddr,
    source: io::Error,
}

/// Without `ip`, listens on every address of both families, or of IPv4 where there is no IPv6.
pub fn bind(flag: &'static str, ip: Option<IpAddr>, port: u16) -> Result<TcpListener, BindError> {
    let on = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        listen(address).map_err(|source| BindError {
            flag,
            address,
            source,
        })
    };
    match ip {
        Some(ip) => on(ip),
        None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.source.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => on(Ipv4Addr::UNSPECIFIED.into()),
        }),
    }
}

/// Accepted sockets inherit these options.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Waits for the next connection, and passes each failure on the way to `report`.
/// No connection is lost if the future is dropped.
pub async fn accept(listener: &TcpListener, report: impl Fn(io::Error)) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                report(error);
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Runs `serve` on a task of its own for each connection.
pub async fn serve_each<F>(
    listener: TcpListener,
    limit: ConnectionLimit,
    serve: impl Fn(TcpStream) -> F,
) where
    F: Future + Send + 'static,
{
    let places = Arc::new(Semaphore::new(limit.most));
    let mut open: VecDeque<(Instant, JoinHandle<()>)> = VecDeque::new();
    loop {
        let (socket, _) = accept(&listener, drop).await;
        open.retain(|(_, task)| !task.is_finished());
        if places.available_permits() == 0
            && let Some((accepted, oldest)) = open.front()
            && (timeout_at(*accepted + limit.grace, places.acquire()).await).is_err()
        {
            oldest.abort();
            open.pop_front();
        }
        let place = places.clone().acquire_owned().await;
        let connection = serve(socket);
        let task = tokio::spawn(async move {
            connection.await;
            drop(place);
        });
        open.push_back((Instant::now(), task));
    }
}

/// A connection ends when its client closes it, sends no request for hyper's 30 s, or stops reading.
pub async fn serve_http<S, B>(listener: TcpListener, service: S)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S: Clone + Send + Sync + 'static,
    S::Future: Send,
    B: Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    serve_each(listener, HTTP_CONNECTIONS, |socket| {
        let service = TowerToHyperService::new(service.clone());
        let mut socket = Box::pin(TimeoutWriter::new(socket));
        socket.as_mut().set_timeout_pinned(Some(HTTP_WRITE_TIMEOUT));
        http1::Builder::new()
            .timer(TokioTimer::new())
            .max_buf_size(MAX_HTTP_HEAD_BYTES)
            .serve_connection(TokioIo::new(socket), service)
    })
    .await;
}

/// Serves plain HTTP with the page that `route` gives for each request's method and path.
pub async fn serve_pages(
    listener: TcpListener,
    route: impl Fn(&Method, &str) -> Page + Send + Sync + 'static,
) {
    let route = Arc::new(route);
    let service = tower::service_fn(move |request: Request<Incoming>| {
        std::future::ready(Ok(route(request.method(), request.uri().path())))
    });
    serve_http(listener, service).await;
}

pub fn page(status: StatusCode, content_type: &str, body: impl Into<Bytes>) -> Page {
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, content_type);
    response
        .body(Full::new(body.into()))
        .expect("a constant header")
}

/// A page of one line of text.
pub fn line(status: StatusCode, text: &str) -> Page {
    page(status, TEXT, format!("{text}\n"))
}
