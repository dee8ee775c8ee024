//! One request's body and its answer, bounded in time and memory, over either version of HTTP.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use allocgate_api::{Failure, MAX_REQUEST_BYTES, grpc};
use allocgate_core::gateway::{Caller, Reply};
use allocgate_telemetry::Protocol;
use bytes::{Buf, Bytes};
use http::{HeaderMap, Response, header, request::Parts};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};

use super::{
    ANSWER_TIMEOUT, BODY_TIMEOUT, replies,
    room::{Reservation, SMALL},
    session::Session,
};

/// About what a stream and its task cost, beside the bytes that the caller sent.
const STREAM_BYTES: usize = 4 << 10;
/// A larger body fills the buffers of TLS and of the HTTP library while it arrives, and the
/// allocator rounds its own buffer up.
const SMALL_BODY_BYTES: usize = 16 << 10;
const READ_BUFFER_BYTES: usize = 96 << 10;
/// What a header costs in its map, beside its text.
const FIELD_BYTES: usize = 128;
/// How long an answer may stay unread while there is no room for it.
const CROWDED_ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

/// What differs between HTTP/1.1 and HTTP/2.
pub trait Transport: Send {
    /// Tells a caller that sent `Expect: 100-continue` to send its body.
    fn invite(&mut self);

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, CutShort>>>;

    /// How many bytes of the body are held although nobody has asked for them. It wakes the task
    /// when there are more.
    fn poll_early(&mut self, cx: &mut Context<'_>) -> usize;

    /// Ready once the caller has hung up.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Whether the response was queued.
    fn send(&mut self, protocol: Protocol, response: Response<Outgoing>) -> bool;

    /// Drops what is still queued of the response, where that can be done without the connection.
    fn withdraw(&mut self);
}

pub struct CutShort;

/// An answer's body, which tells when the connection has taken its last byte.
pub struct Outgoing {
    rest: Bytes,
    taken: Option<oneshot::Sender<()>>,
}

pub struct Exchange<'s, T> {
    session: &'s Session,
    transport: T,
    pub protocol: Protocol,
    pub arrived: std::time::Instant,
    head_bytes: usize,
    request: Reservation<'s>,
    is_read: bool,
    /// Whether a part of the body was thrown away for lack of room.
    is_crowded_out: bool,
    unread: Option<Unread<'s>>,
}

/// An answer that is queued.
struct Unread<'s> {
    taken: oneshot::Receiver<()>,
    until: Instant,
    _lease: Reservation<'s>,
}

impl<'s, T: Transport> Exchange<'s, T> {
    pub fn new(session: &'s Session, transport: T, protocol: Protocol, head: &Parts) -> Self {
        let (mut request, head_bytes) = (session.reservation(), head_bytes(head));
        // If there is no room, reading the body fails later.
        request.resize(head_bytes);
        Self {
            session,
            transport,
            protocol,
            arrived: std::time::Instant::now(),
            head_bytes,
            request,
            is_read: false,
            is_crowded_out: false,
            unread: None,
        }
    }

    /// Awaits `work`, and meanwhile counts what arrives of the body, which an HTTP/2 caller sends
    /// without being asked.
    pub async fn before_body<R>(&mut self, work: impl Future<Output = R>) -> R {
        let mut work = pin!(work);
        poll_fn(|cx| {
            let done = work.as_mut().poll(cx);
            if done.is_pending() {
                let early = self.transport.poll_early(cx);
                self.is_crowded_out |= !self.request.resize(self.head_bytes + early);
                if self.is_crowded_out {
                    let _ = poll_discard(&mut self.transport, cx);
                }
            }
            done
        })
        .await
    }

    /// The whole body. Nothing of it is asked for before this.
    pub async fn body(&mut self, headers: &HeaderMap) -> Result<Bytes, Failure> {
        if self.is_crowded_out {
            return Err(no_room());
        }
        let read = timeout_at((self.arrived + BODY_TIMEOUT).into(), self.read(headers)).await;
        read.unwrap_or_else(|_| {
            Err(Failure::BadRequest(format!(
                "the body did not arrive within {BODY_TIMEOUT:?}"
            )))
        })
    }

    async fn read(&mut self, headers: &HeaderMap) -> Result<Bytes, Failure> {
        let is_grpc = self.protocol == Protocol::Grpc;
        let limit = MAX_REQUEST_BYTES + if is_grpc { grpc::PREFIX_LEN } else { 0 };
        let announced = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        // One buffer, so that many small chunks cost no more than one large one.
        let mut body = Vec::new();
        self.grow(&mut body, announced.unwrap_or(0), limit)?;
        if expects_invitation(headers) {
            self.transport.invite();
        }
        while let Some(chunk) = poll_fn(|cx| self.transport.poll_chunk(cx)).await {
            let chunk = chunk.map_err(|_| Failure::BadRequest("the body was cut short".into()))?;
            let mut needed = body.len() + chunk.len();
            if is_grpc
                && body.is_empty()
                && let Some(&[_, a, b, c, d]) = chunk.first_chunk()
            {
                let message = u32::from_be_bytes([a, b, c, d]) as usize;
                needed = needed.max(grpc::PREFIX_LEN + message.min(MAX_REQUEST_BYTES));
            }
            if needed > body.capacity() {
                self.grow(&mut body, needed, limit)?;
            }
            body.extend_from_slice(&chunk);
        }
        self.is_read = true;
        self.request.resize(self.head_bytes + body.capacity());
        Ok(body.into())
    }

    fn grow(&mut self, body: &mut Vec<u8>, needed: usize, limit: usize) -> Result<(), Failure> {
        if needed > limit {
            return Err(Failure::TooLarge);
        }
        let capacity = (2 * body.capacity()).clamp(needed, limit);
        let buffers = if needed > SMALL_BODY_BYTES + grpc::PREFIX_LEN {
            READ_BUFFER_BYTES
        } else {
            0
        };
        self.reservation(self.head_bytes + capacity + buffers)?;
        body.reserve_exact(capacity - body.len());
        Ok(())
    }

    /// Keeps the room for a large message, which gzip may have made larger, until the call ends.
    pub fn hold(&mut self, message: Bytes) -> Result<Bytes, Failure> {
        let bytes = self.request.bytes().max(self.head_bytes + message.len());
        self.reservation(if bytes > SMALL { bytes } else { 0 })?;
        Ok(message)
    }

    fn reservation(&mut self, bytes: usize) -> Result<(), Failure> {
        self.request.resize(bytes).then_some(()).ok_or_else(no_room)
    }

    /// Whether the response was queued.
    pub fn send(&mut self, response: Response<Bytes>) -> bool {
        let response = response.map(|body| {
            let mut reservation = self.session.reservation();
            let patience = match reservation.resize(STREAM_BYTES + body.len()) {
                true => ANSWER_TIMEOUT,
                false => CROWDED_ANSWER_TIMEOUT,
            };
            let is_empty = body.is_empty();
            let (body, taken) = Outgoing::new(body);
            self.unread = (!is_empty).then(|| Unread {
                taken,
                until: Instant::now() + patience,
                _lease: reservation,
            });
            body
        });
        self.transport.send(self.protocol, response)
    }

    /// Waits until the answer has been taken, and then discards the rest of a refused upload. Some
    /// clients would otherwise report the reset of their upload in place of our answer.
    pub async fn finish(mut self, head: Parts) {
        drop(head);
        let has_room = self
            .request
            .resize(if self.is_read { 0 } else { STREAM_BYTES });
        self.written().await;
        if has_room && !self.is_read {
            let discard = poll_fn(|cx| poll_discard(&mut self.transport, cx));
            let _ = timeout_at((self.arrived + BODY_TIMEOUT).into(), discard).await;
        }
    }
}

impl<T: Transport> Caller for Exchange<'_, T> {
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.transport.poll_gone(cx)
    }

    fn reply(&mut self, reply: Reply<'_>) -> bool {
        self.send(replies::response(self.protocol, reply))
    }

    async fn written(&mut self) -> bool {
        let Some(mut unread) = self.unread.take() else {
            return true;
        };
        // The connection's task has just been woken, and nearly always takes the answer in that turn.
        // Letting it go first spares the call a timer. tokio's `yield_now` would cost a system call.
        let mut has_yielded = false;
        poll_fn(|cx| match std::mem::replace(&mut has_yielded, true) {
            true => Poll::Ready(()),
            false => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        })
        .await;
        // Nobody will ask for the rest of the body now, and it must not pile up meanwhile.
        let taken = poll_fn(|cx| {
            if !self.is_read {
                let _ = poll_discard(&mut self.transport, cx);
            }
            Pin::new(&mut unread.taken).poll(cx)
        });
        if let Ok(taken) = timeout_at(unread.until, taken).await {
            return taken.is_ok();
        }
        self.transport.withdraw();
        // An answer that cannot be withdrawn is freed when its connection times out, unless it is
        // read after all.
        let late = timeout(ANSWER_TIMEOUT, &mut unread.taken).await;
        !matches!(late, Ok(Err(_)))
    }
}

/// Throws away what has arrived of the body. Ready at its end.
fn poll_discard(transport: &mut impl Transport, cx: &mut Context<'_>) -> Poll<()> {
    while let Some(Ok(_)) = ready!(transport.poll_chunk(cx)) {}
    Poll::Ready(())
}

fn no_room() -> Failure {
    Failure::Busy {
        reason: "allocgate holds too many bytes of requests and unread answers".into(),
        retry_after: Duration::from_secs(1),
    }
}

pub fn expects_invitation(headers: &HeaderMap) -> bool {
    let expected = headers.get(header::EXPECT);
    expected.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"))
}

/// What a request holds before its body.
pub fn head_bytes(head: &Parts) -> usize {
    let fields = head.headers.iter();
    let fields = fields.map(|(name, value)| FIELD_BYTES + name.as_str().len() + value.len());
    let target = head.uri.path_and_query();
    STREAM_BYTES + target.map_or(0, |target| target.as_str().len()) + fields.sum::<usize>()
}

impl Outgoing {
    /// The receiver fails if the bytes are dropped before all are taken.
    pub fn new(rest: Bytes) -> (Self, oneshot::Receiver<()>) {
        let (tell, told) = oneshot::channel();
        let taken = Some(tell);
        (Self { rest, taken }, told)
    }
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    fn advance(&mut self, count: usize) {
        self.rest.advance(count);
        if let Some(taken) = self.taken.take_if(|_| self.rest.is_empty()) {
            let _ = taken.send(());
        }
    }
}
