//! One HTTP/2 connection to an allocator, and the count of streams in use on it.

use std::{
    future::poll_fn,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
};

use allocgate_net::tls::{ClientTls, Refusal, RefusalCause, Unconfirmed};
use bytes::Bytes;
use h2::client::SendRequest;
use tokio::{net::TcpStream, sync::Notify, task::AbortHandle};

const CONNECTION_WINDOW: u32 = 16 << 20;
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// An allocator may allow any number of streams on one connection. We use at most this many, so
/// that one lost connection cannot take every call with it.
const MAX_STREAMS: usize = 1000;

thread_local! {
    static THIS_THREAD: ThreadId = thread::current().id();
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0}")]
    Connect(#[from] std::io::Error),
    #[error("TLS: {0}")]
    Tls(#[from] Refusal),
    #[error(
        "the connection ended before HTTP/2 began ({0}); does the cluster trust our client certificate?"
    )]
    Http2(h2::Error),
    #[error("no connection within --connect-timeout")]
    Timeout,
    #[error("all {0} connections are full")]
    TooMany(usize),
}

impl DialError {
    pub fn is_refused_or_closed(&self) -> bool {
        match self {
            Self::Connect(_) | Self::Http2(_) => true,
            Self::Tls(refusal) => refusal.cause == RefusalCause::Disconnected,
            Self::Timeout | Self::TooMany(_) => false,
        }
    }
}

pub struct Link {
    sender: SendRequest<Bytes>,
    driven: Arc<Driven>,
    driver: AbortHandle,
    /// The thread that does this connection's I/O.
    home: ThreadId,
    streams: AtomicUsize,
    /// How many calls other threads have sent over this link.
    pub borrowed: AtomicU32,
    /// How many health checks have passed since the last call.
    pub idle_rounds: AtomicU32,
    /// Set by the first stream to fail with the connection, so that one loss counts once.
    pub blamed: AtomicBool,
}

/// What the connection's task tells the link.
#[derive(Default)]
struct Driven {
    max_streams: AtomicUsize,
    closed: AtomicBool,
}

/// The right to open one stream.
pub struct Slot {
    pub link: Arc<Link>,
}

impl Link {
    /// Ready once the peer has answered a PING. Only that shows that it accepted our
    /// certificate, so a refused handshake is never mistaken for a lost request.
    pub async fn dial(
        address: SocketAddr,
        tls: &ClientTls,
        server_name: &str,
        on_close: Arc<Notify>,
    ) -> Result<Arc<Self>, DialError> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (stream, refusal) = Unconfirmed::new(tls.connect(socket, server_name).await?);
        let failed = |error| match refusal.get() {
            Some(refusal) => DialError::Tls(refusal.clone()),
            None => DialError::Http2(error),
        };
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(stream)
            .await
            .map_err(failed)?;
        let mut pings = connection.ping_pong().expect("taken once");
        tokio::select! {
            biased;
            pong = pings.ping(h2::Ping::opaque()) => pong.map(|_| ()).map_err(failed)?,
            end = &mut connection => return Err(failed(end.err().unwrap_or(h2::Reason::NO_ERROR.into()))),
        }

        let driven = Arc::new(Driven::default());
        driven
            .max_streams
            .store(connection.max_concurrent_send_streams(), Relaxed);
        let shared = driven.clone();
        // Ends when the peer closes, or when the link and all its streams are gone.
        let driver = tokio::spawn(poll_fn(move |cx| {
            if Pin::new(&mut connection).poll(cx).is_pending() {
                shared
                    .max_streams
                    .store(connection.max_concurrent_send_streams(), Relaxed);
                return Poll::Pending;
            }
            // Only an unexpected close brings the next health check forward. A link that we retired
            // ourselves says nothing about the address.
            if !shared.closed.swap(true, Relaxed) {
                on_close.notify_one();
            }
            Poll::Ready(())
        }));
        Ok(Arc::new(Self {
            sender,
            driven,
            driver: driver.abort_handle(),
            home: THIS_THREAD.with(|id| *id),
            streams: AtomicUsize::new(0),
            borrowed: AtomicU32::new(0),
            idle_rounds: AtomicU32::new(0),
            blamed: AtomicBool::new(false),
        }))
    }

    pub fn is_on_this_thread(&self) -> bool {
        THIS_THREAD.with(|id| *id == self.home)
    }

    pub fn is_closed(&self) -> bool {
        self.driven.closed.load(Relaxed)
    }

    /// Stops the link from taking new streams. Those in flight go on.
    pub fn retire(&self) {
        self.driven.closed.store(true, Relaxed);
    }

    /// Closes the link at once, which fails the streams in flight.
    pub fn cut(&self) {
        self.retire();
        self.driver.abort();
    }

    /// A stream for a call. `None` if the link is full, closed, or has had a GOAWAY.
    pub fn reserve(self: &Arc<Self>) -> Option<(Slot, SendRequest<Bytes>)> {
        // One stream is kept for health checks, because a link that has gone silent soon fills up
        // with calls, and could not be checked then.
        self.reserve_below((self.max_streams().saturating_sub(1)).max(1))
    }

    pub fn reserve_for_check(self: &Arc<Self>) -> Option<(Slot, SendRequest<Bytes>)> {
        self.reserve_below(self.max_streams())
    }

    fn max_streams(&self) -> usize {
        self.driven.max_streams.load(Relaxed).min(MAX_STREAMS)
    }

    fn reserve_below(self: &Arc<Self>, limit: usize) -> Option<(Slot, SendRequest<Bytes>)> {
        if self.is_closed() {
            return None;
        }
        let taken = self.streams.fetch_add(1, Relaxed);
        let slot = Slot { link: self.clone() };
        if taken >= limit {
            return None;
        }
        let mut sender = self.sender.clone();
        if let Poll::Ready(Err(_)) = sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
            self.retire();
            return None;
        }
        Some((slot, sender))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.link.streams.fetch_sub(1, Relaxed);
    }
}
