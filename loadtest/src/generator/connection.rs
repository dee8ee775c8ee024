//! Connections to the target, reopened when they close.
//!
//! A request is sent again only when the protocol proves that it was not processed:
//! anything else could allocate two servers for one call.

use std::{fmt, io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Uri, response, uri::Authority};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::Mutex,
};
use tokio_rustls::TlsConnector;

use super::Protocol;
use crate::{batched::Batched, wire};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RESENDS: usize = 2;

#[derive(Clone)]
pub struct Target {
    /// Always with a port.
    authority: Authority,
    tls: Option<Tls>,
}

#[derive(Clone)]
struct Tls {
    name: ServerName<'static>,
    http1: TlsConnector,
    http2: TlsConnector,
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Target {
    pub fn new(authority: Authority, tls: Option<(ClientConfig, ServerName<'static>)>) -> Self {
        let tls = tls.map(|(config, name)| {
            let offering = |protocol: &str| {
                let mut config = config.clone();
                config.alpn_protocols = vec![protocol.into()];
                TlsConnector::from(Arc::new(config))
            };
            Tls {
                name,
                http1: offering("http/1.1"),
                http2: offering("h2"),
            }
        });
        Self { authority, tls }
    }

    pub fn uri(&self, path: &'static str) -> Uri {
        Uri::builder()
            .scheme(if self.tls.is_some() { "https" } else { "http" })
            .authority(self.authority.clone())
            .path_and_query(path)
            .build()
            .expect("every part is valid")
    }

    async fn dial(&self, http1: bool) -> io::Result<Box<dyn Socket>> {
        let socket = TcpStream::connect(self.authority.as_str()).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(Box::new(socket));
        };
        let connector = if http1 { &tls.http1 } else { &tls.http2 };
        Ok(Box::new(connector.connect(tls.name.clone(), socket).await?))
    }

    async fn open_http1(&self) -> io::Result<Http1> {
        let socket = tokio::time::timeout(CONNECT_TIMEOUT, self.dial(true)).await??;
        let (sender, connection) =
            (http1::handshake(TokioIo::new(socket)).await).map_err(io::Error::other)?;
        // Ends when the sender is dropped or the peer closes.
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Returns after the server has answered a PING. Under TLS 1.3, that is the first
    /// sign that it has accepted the client certificate.
    async fn open_http2(&self) -> io::Result<Http2> {
        let open = async {
            let (sender, mut connection) = h2::client::Builder::new()
                .enable_push(false)
                .initial_connection_window_size(16 << 20)
                .handshake(Batched(self.dial(false).await?))
                .await
                .map_err(io::Error::other)?;
            let mut pings = connection.ping_pong().expect("taken once");
            let pong = tokio::select! {
                biased;
                closed = &mut connection => closed.and(Err(h2::Reason::REFUSED_STREAM.into())),
                pong = pings.ping(h2::Ping::opaque()) => pong,
            };
            pong.map_err(io::Error::other)?;
            // Ends when the last sender is dropped or the peer closes.
            tokio::spawn(connection);
            Ok(sender)
        };
        tokio::time::timeout(CONNECT_TIMEOUT, open).await?
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.authority.fmt(f)
    }
}

pub struct Reply {
    pub head: response::Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

type Http1 = http1::SendRequest<Full<Bytes>>;
type Http2 = h2::client::SendRequest<Bytes>;

/// Makes one call at a time.
pub struct Caller {
    target: Target,
    link: Link,
}

enum Link {
    /// `None` after a call that did not finish, which leaves the connection unusable.
    Http1(Option<Http1>),
    Http2 {
        own: Http2,
        /// The first caller to find the connection closed replaces it for all.
        newest: Arc<Mutex<Http2>>,
    },
}

impl Caller {
    pub async fn connect(target: &Target, protocol: Protocol) -> io::Result<Self> {
        let link = if protocol == Protocol::RestHttp1 {
            Link::Http1(Some(target.open_http1().await?))
        } else {
            let own = target.open_http2().await?;
            let newest = Arc::new(Mutex::new(own.clone()));
            Link::Http2 { own, newest }
        };
        let target = target.clone();
        Ok(Self { target, link })
    }

    /// Another caller, on the same connection if it has streams.
    pub fn share(&self) -> Self {
        let link = match &self.link {
            Link::Http1(_) => Link::Http1(None),
            Link::Http2 { own, newest } => Link::Http2 {
                own: own.clone(),
                newest: newest.clone(),
            },
        };
        let target = self.target.clone();
        Self { target, link }
    }

    pub async fn call(&mut self, request: impl Fn() -> Request<Bytes>) -> io::Result<Reply> {
        match &mut self.link {
            Link::Http1(idle) => {
                let mut sender = match idle.take() {
                    Some(mut sender) => match sender.ready().await {
                        Ok(()) => sender,
                        Err(_) => Box::pin(self.target.open_http1()).await?,
                    },
                    None => Box::pin(self.target.open_http1()).await?,
                };
                let reply = exchange_http1(&mut sender, request()).await?;
                *idle = Some(sender);
                Ok(reply)
            }
            Link::Http2 { own, newest } => {
                let mut resends = 0..RESENDS;
                loop {
                    if std::future::poll_fn(|cx| own.poll_ready(cx)).await.is_err() {
                        *own = Box::pin(reopen(&self.target, newest)).await?;
                    }
                    match exchange_http2(own, request()).await {
                        Err(error) if not_processed(&error) && resends.next().is_some() => {}
                        result => return result.map_err(io::Error::other),
                    }
                }
            }
        }
    }
}

async fn reopen(target: &Target, newest: &Mutex<Http2>) -> io::Result<Http2> {
    let mut newest = newest.lock().await;
    if newest.clone().ready().await.is_err() {
        *newest = target.open_http2().await?;
    }
    Ok(newest.clone())
}

/// A refused stream, or one above the last id of a graceful GOAWAY.
fn not_processed(error: &h2::Error) -> bool {
    error.is_remote()
        && match error.reason() {
            Some(h2::Reason::REFUSED_STREAM) => true,
            Some(h2::Reason::NO_ERROR) => error.is_go_away(),
            _ => false,
        }
}

async fn exchange_http1(sender: &mut Http1, request: Request<Bytes>) -> io::Result<Reply> {
    let response = sender.send_request(request.map(Full::new)).await;
    let (head, body) = response.map_err(io::Error::other)?.into_parts();
    let body = Limited::new(body, wire::MAX_BODY).collect().await;
    Ok(Reply {
        head,
        body: body.map_err(io::Error::other)?.to_bytes(),
        trailers: None,
    })
}

async fn exchange_http2(sender: &mut Http2, request: Request<Bytes>) -> Result<Reply, h2::Error> {
    let (head, body) = request.into_parts();
    let (response, mut stream) = sender.send_request(Request::from_parts(head, ()), false)?;
    stream.send_data(body, true)?;
    let (head, mut stream) = response.await?.into_parts();
    Ok(Reply {
        head,
        body: wire::read_body(&mut stream).await?,
        trailers: stream.trailers().await?,
    })
}
