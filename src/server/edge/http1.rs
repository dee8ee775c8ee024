//! An HTTP/1.1 connection, which carries REST only.

mod metered;

use std::{
    io::ErrorKind,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use allocgate_telemetry::Protocol;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use http_body_util::Full;
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpStream,
    sync::oneshot,
    task::yield_now,
    time::{sleep, sleep_until, timeout},
};

use self::metered::{Buffered, Metered};
use super::{
    BODY_TIMEOUT, Limit, MAX_HEADER_BYTES,
    connection::{Io, into_socket, with_write_timeout},
    exchange::{CutShort, Outgoing, Transport, expects_invitation},
    session::Session,
};

/// An idle connection stays open this long, so that the caller closes first. Otherwise its next
/// request could cross our close. Google's load balancers keep an idle connection for 600 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(650);
/// HTTP/1.1 has no GOAWAY, so we wait this long for a request whose answer can say `connection:
/// close`. Closing unannounced could cross a busy caller's next request.
const CLOSE_NOTICE: Duration = Duration::from_secs(1);
/// A refused body with more than this to come is not read, and its connection ends.
const LONGEST_DISCARD: u64 = 16 << 10;

/// What a connection and its requests tell each other.
#[derive(Default)]
struct Shared {
    buffered: Buffered,
    /// Whether we end the connection while the caller may still be sending.
    is_cut_off: AtomicBool,
}

pub async fn serve(
    mut io: Io,
    session: Arc<Session>,
    start_by: tokio::time::Instant,
    closing: oneshot::Receiver<()>,
) {
    let shared = Arc::new(Shared::default());
    serve_requests(&mut io, &session, &shared, start_by, closing).await;
    if shared.is_cut_off.load(Relaxed) {
        let _ = timeout(BODY_TIMEOUT, linger(into_socket(io))).await;
    }
}

/// Closing a socket with unread bytes resets it, and the caller would lose our answer. So the rest
/// of its upload is thrown away here, where neither TLS nor hyper holds a buffer for it.
async fn linger(socket: TcpStream) {
    while socket.readable().await.is_ok() {
        let discarded = socket
            .try_read(&mut [0; 64 << 10])
            .map_err(|error| error.kind());
        match discarded {
            Ok(1..) | Err(ErrorKind::WouldBlock) => yield_now().await,
            Ok(0) | Err(_) => return,
        }
    }
}

async fn serve_requests(
    io: &mut Io,
    session: &Arc<Session>,
    shared: &Arc<Shared>,
    start_by: tokio::time::Instant,
    closing: oneshot::Receiver<()>,
) {
    let used = AtomicBool::new(false);
    let service = service_fn(|request| {
        used.store(true, Relaxed);
        // Only the connection's end frees the buffer that a large head has grown.
        if shared.buffered.clear() {
            shared.is_cut_off.store(true, Relaxed);
        }
        let (respond, response) = oneshot::channel();
        // hyper drops this future when the caller hangs up. The call must go on without it.
        tokio::spawn(Box::pin(exchange(
            session.clone(),
            shared.clone(),
            request,
            respond,
        )));
        async {
            let mut response = response.await?.map(Full::new);
            if session.is_closing() || shared.is_cut_off.load(Relaxed) {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, oneshot::error::RecvError>(response)
        }
    });
    let io = Metered::new(with_write_timeout(io), &shared.buffered, session);
    let mut connection = pin!(
        hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            // Without vectored writes hyper may copy an answer, which would then count as read at
            // once.
            .writev(true)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(io), service)
    );
    let end = async {
        let _ = closing.await;
        sleep(CLOSE_NOTICE).await;
    };
    let never_used = async {
        sleep_until(start_by).await;
        if used.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        ended = &mut connection => {
            let is_refused = ended.is_err_and(|error| error.is_parse());
            shared.is_cut_off.fetch_or(is_refused, Relaxed);
            return;
        }
        () = never_used => return session.edge.hit(Limit::HandshakeTime, "no complete request in time"),
        () = end => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn exchange(
    session: Arc<Session>,
    shared: Arc<Shared>,
    request: Request<Incoming>,
    respond: oneshot::Sender<Response<Outgoing>>,
) {
    let (head, body) = request.into_parts();
    let transport = Http1 {
        shared,
        body: Some(body),
        awaits_invitation: expects_invitation(&head.headers),
        respond: Some(respond),
    };
    if let Some(target) = session.target(&head, false) {
        session.dispatch(target, head, transport).await;
    }
}

struct Http1 {
    shared: Arc<Shared>,
    /// `None` once it has ended or was given up.
    body: Option<Incoming>,
    /// Whether the caller waits for `100 Continue`, which hyper sends when the body is first
    /// polled.
    awaits_invitation: bool,
    respond: Option<oneshot::Sender<Response<Outgoing>>>,
}

impl Transport for Http1 {
    fn invite(&mut self) {
        self.awaits_invitation = false;
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, CutShort>>> {
        let Some(body) = self.body.as_mut().filter(|_| !self.awaits_invitation) else {
            return Poll::Ready(None);
        };
        let frame = Pin::new(body).poll_frame(cx);
        match frame {
            Poll::Ready(None) => self.body = None,
            Poll::Ready(Some(_)) => drop(self.shared.buffered.clear()),
            Poll::Pending => {}
        }
        frame
            .map_ok(|frame| frame.into_data().unwrap_or_default())
            .map_err(|_| CutShort)
    }

    /// hyper reads one short chunk ahead, and leaves the rest to the kernel.
    fn poll_early(&mut self, _: &mut Context<'_>) -> usize {
        0
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.respond
            .as_mut()
            .map_or(Poll::Ready(()), |respond| respond.poll_closed(cx))
    }

    fn send(&mut self, _: Protocol, response: Response<Outgoing>) -> bool {
        let is_long = |body: &mut Incoming| {
            body.size_hint()
                .exact()
                .is_none_or(|left| left > LONGEST_DISCARD)
        };
        if self.body.take_if(is_long).is_some() {
            self.shared.is_cut_off.store(true, Relaxed);
        }
        self.respond
            .take()
            .is_some_and(|respond| respond.send(response).is_ok())
    }

    fn withdraw(&mut self) {}
}
