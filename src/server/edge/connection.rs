//! A connection's life: the handshake, and the reasons to end it.

use std::{
    future::pending,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocgate_net::tls::{Peer, Refusal, RefusalCause, ServerTls};
use allocgate_telemetry::LogLimit;
use tokio::{
    io::{AsyncBufReadExt, AsyncWrite, BufReader},
    net::TcpStream,
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::server::TlsStream;
use tokio_util::{either::Either, task::AbortOnDropHandle};

use super::{
    ANSWER_TIMEOUT, BODY_TIMEOUT, Edge, HANDSHAKE_TIMEOUT, Limit, Serves, http1, http2,
    session::Session,
    upkeep::{CountedSocket, Upkeep},
};

const HTTP2_PREFACE: &[u8] = b"PRI ";
/// How long before its certificate ends a caller is asked to reconnect.
const RENEWAL_NOTICE: Duration = Duration::from_secs(30);
/// A certificate is still valid during its last second.
const LAST_SECOND: Duration = Duration::from_millis(1100);
const AGE_JITTER: f64 = 0.1;
/// Sleeps are cut to this length, because a certificate's expiry can be too far off for a timer.
const LONGEST_SLEEP: Duration = Duration::from_secs(365 * 24 * 3600);

/// Each cause has its own limit, so that a scanner's lines cannot hide a matchmaker's expired
/// certificate.
static REFUSAL_LOGS: [LogLimit; RefusalCause::ALL.len()] = [const { LogLimit::new() }; _];

/// The small buffer holds the bytes that tell HTTP/2 from HTTP/1.1; larger reads bypass it.
pub type Io = BufReader<Box<Either<TcpStream, TlsStream<CountedSocket>>>>;
type TlsVersions = Option<watch::Receiver<Arc<ServerTls>>>;

impl Edge {
    pub(super) async fn serve_connection(
        self: &Arc<Self>,
        socket: std::net::TcpStream,
        from: SocketAddr,
        serves: Serves,
    ) {
        let start_by = Instant::now() + HANDSHAKE_TIMEOUT;
        let mut tls = self.tls.clone();
        let upkeep = Upkeep::new(self.clone());
        let handshake = Box::pin(timeout_at(
            start_by,
            self.handshake(socket, from, &mut tls, &upkeep),
        ));
        let (io, peer, is_http2) = match handshake.await {
            Ok(Some(accepted)) => accepted,
            Ok(None) => return,
            Err(_) => {
                return self.hit(
                    Limit::HandshakeTime,
                    &format!("{from} sent no request in time"),
                );
            }
        };
        let session = Session::new(self.clone(), serves, from, peer, upkeep);
        let (close, closing) = oneshot::channel();
        // The connection gets a task of its own, so that its many wake-ups do not poll the timers
        // below.
        let mut served = AbortOnDropHandle::new(if is_http2 {
            tokio::spawn(http2::serve(io, session.clone(), start_by, closing))
        } else {
            tokio::spawn(http1::serve(io, session.clone(), start_by, closing))
        });

        let mut distrusted = std::pin::pin!(self.until_distrusted(&session, tls, from));
        let mut is_trusted = true;
        tokio::select! {
            _ = &mut served => return,
            () = &mut distrusted => is_trusted = false,
            () = sleep_until(self.retirement(&session)) => {}
            () = self.draining.cancelled() => {}
        }
        session.begin_closing();
        let _ = close.send(());
        let last_call_ends = Instant::now() + self.backend.longest_call() + BODY_TIMEOUT;
        if is_trusted {
            tokio::select! {
                _ = timeout_at(last_call_ends, &mut served) => return,
                () = distrusted => {}
            }
        }
        let _ = timeout_at(last_call_ends, served).await;
    }

    /// Returns the stream, the caller, and whether the caller speaks HTTP/2.
    async fn handshake(
        &self,
        socket: std::net::TcpStream,
        from: SocketAddr,
        tls: &mut TlsVersions,
        upkeep: &Arc<Upkeep>,
    ) -> Option<(Io, Option<Peer>, bool)> {
        let socket = TcpStream::from_std(socket).ok()?;
        let (stream, peer, negotiated_http2) =
            match tls.as_mut().map(|tls| tls.borrow_and_update().clone()) {
                None => (Either::Left(socket), None, false),
                Some(tls) => {
                    let upkeep = upkeep.clone();
                    let accepted = tls.accept(CountedSocket { socket, upkeep }).await;
                    let (stream, peer) = accepted
                        .inspect_err(|refusal| self.refused(refusal, from))
                        .ok()?;
                    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                    (Either::Right(stream), peer, http2)
                }
            };
        upkeep.handshake_ended(peer.as_ref()).ok()?;
        let mut io = BufReader::with_capacity(HTTP2_PREFACE.len(), Box::new(stream));
        let is_http2 = negotiated_http2 || io.fill_buf().await.ok()? == HTTP2_PREFACE;
        Some((io, peer, is_http2))
    }

    fn refused(&self, refusal: &Refusal, from: SocketAddr) {
        // Load balancers probe by connecting and leaving.
        if refusal.cause == RefusalCause::Disconnected {
            return;
        }
        let cause = refusal.cause.as_str();
        self.tls_refusals
            .with_label_values(&["caller", cause])
            .inc();
        if let Some(suppressed) = REFUSAL_LOGS[refusal.cause as usize].allow() {
            tracing::warn!(%from, cause, error = refusal.message, suppressed, "caller refused");
        }
    }

    /// When to ask the caller to reconnect: to spread over new replicas, or to show a renewed certificate.
    fn retirement(&self, session: &Session) -> Instant {
        let age = Some(self.settings.max_connection_age).filter(|age| !age.is_zero());
        let age = age.map(|age| age.mul_f64(1.0 + AGE_JITTER * (2.0 * fastrand::f64() - 1.0)));
        let peer = session.certificate.peer.load();
        let valid_for = peer.as_deref().map(validity_left);
        // Near the expiry, ask after half of the time that is left. A caller that has not renewed
        // yet can then use the rest.
        let renewal = valid_for.map(|left| {
            left.saturating_sub(RENEWAL_NOTICE)
                .max(left / 2)
                .max(left.min(LAST_SECOND / 2))
        });
        Instant::now()
            + age
                .into_iter()
                .chain(renewal)
                .min()
                .unwrap_or(LONGEST_SLEEP)
    }

    /// Ends, having shut the caller out, when its certificate expires or its trust is removed.
    async fn until_distrusted(&self, session: &Session, tls: TlsVersions, from: SocketAddr) {
        let (Some(mut tls), Some(mut peer)) = (tls, session.certificate.peer.load_full()) else {
            return pending().await;
        };
        loop {
            tokio::select! {
                Ok(()) = tls.changed() => {}
                () = sleep(validity_left(&peer) + LAST_SECOND) => {}
            }
            let current = tls.borrow_and_update().clone();
            match current.recheck(&peer) {
                Ok(rechecked) => peer = Arc::new(rechecked),
                Err(refusal) => {
                    self.refused(&refusal, from);
                    return (session.certificate)
                        .shut_out("this connection's certificate is no longer trusted".into());
                }
            }
            session.certificate.peer.store(Some(peer.clone()));
        }
    }
}

pub fn with_write_timeout<T: AsyncWrite>(io: T) -> Pin<Box<TimeoutWriter<T>>> {
    let mut io = TimeoutWriter::new(io);
    io.set_timeout(Some(ANSWER_TIMEOUT));
    Box::pin(io)
}

/// Frees the TLS session and its buffers.
pub fn into_socket(io: Io) -> TcpStream {
    match *io.into_inner() {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.into_inner().0.socket,
    }
}

fn validity_left(peer: &Peer) -> Duration {
    peer.not_after
        .duration_since(SystemTime::now())
        .unwrap_or_default()
        .min(LONGEST_SLEEP)
}
