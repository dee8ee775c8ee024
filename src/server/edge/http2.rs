//! An HTTP/2 connection and its streams.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use allocgate_telemetry::Protocol;
use bytes::{Buf, Bytes};
use h2::{Reason, RecvStream, server::SendResponse};
use http::{Request, Response, StatusCode, header};
use tokio::{sync::oneshot, time::timeout_at};

use super::{
    Limit, MAX_HEADER_BYTES,
    batched::Batched,
    connection::{Io, with_write_timeout},
    exchange::{CutShort, Outgoing, Transport},
    replies,
    session::Session,
};

const CONNECTION_WINDOW: u32 = 8 << 20;
/// A connection may open this many streams beyond `--max-in-flight`, so that it can reach that
/// limit and get the refusal.
const SPARE_STREAMS: usize = 1000;

pub async fn serve(
    io: Io,
    session: Arc<Session>,
    start_by: tokio::time::Instant,
    mut closing: oneshot::Receiver<()>,
) {
    let streams = session
        .edge
        .backend
        .max_in_flight()
        .saturating_add(SPARE_STREAMS);
    let handshake = h2::server::Builder::new()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(streams.try_into().unwrap_or(u32::MAX))
        // The default, 20, closes the connection of a matchmaker that cancels a burst.
        .max_pending_accept_reset_streams(streams)
        .handshake::<_, Outgoing>(Batched::new(with_write_timeout(io), &session));
    let mut connection = match Box::pin(timeout_at(start_by, handshake)).await {
        Ok(Ok(connection)) => connection,
        Ok(Err(_)) => return,
        Err(_) => {
            return session
                .edge
                .hit(Limit::HandshakeTime, "no HTTP/2 preface in time");
        }
    };
    // Each stream's task holds a further reference, so this count shows when none is left.
    let sessions_when_idle = Arc::strong_count(&session);
    loop {
        tokio::select! {
            biased;
            _ = &mut closing, if !closing.is_terminated() => connection.graceful_shutdown(),
            accepted = connection.accept() => match accepted {
                Some(Ok((request, mut respond))) => {
                    let others = Arc::strong_count(&session).saturating_sub(sessions_when_idle);
                    if session.upkeep.fits_stream_beside(others) {
                        // Boxed once here, the call's state is not copied at each step of the spawn.
                        tokio::spawn(Box::pin(stream(session.clone(), request, respond)));
                        continue;
                    }
                    respond.send_reset(Reason::REFUSED_STREAM);
                    // Only the connection's end frees its tables. The calls that it has may finish.
                    if !session.is_closing() {
                        session.edge.hit(Limit::Memory, "no room for more streams");
                        session.begin_closing();
                        connection.graceful_shutdown();
                    }
                }
                Some(Err(_)) | None => return,
            },
        }
    }
}

async fn stream(
    session: Arc<Session>,
    request: Request<RecvStream>,
    respond: SendResponse<Outgoing>,
) {
    let (head, body) = request.into_parts();
    match session.target(&head, true) {
        Some(target) => {
            let early = Vec::new();
            let transport = Http2 {
                body,
                early,
                respond,
            };
            session.dispatch(target, head, transport).await
        }
        None if session.check_trust().is_err() => {}
        None => {
            let services = &session.edge.services;
            Box::pin(services.serve(head, body, respond, session.reservation())).await;
        }
    }
}

struct Http2 {
    body: RecvStream,
    /// The part of the body that arrived before we asked for it.
    early: Vec<u8>,
    respond: SendResponse<Outgoing>,
}

impl Transport for Http2 {
    fn invite(&mut self) {
        let mut invitation = Response::new(());
        *invitation.status_mut() = StatusCode::CONTINUE;
        let _ = self.respond.send_informational(invitation);
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, CutShort>>> {
        let chunk = match self.early.is_empty() {
            true => self.body.poll_data(cx).map_err(|_| CutShort),
            false => Poll::Ready(Some(Ok(std::mem::take(&mut self.early).into()))),
        };
        if let Poll::Ready(Some(Ok(chunk))) = &chunk {
            let _ = self.body.flow_control().release_capacity(chunk.len());
        }
        chunk
    }

    /// The stream's window stays shut, so the caller can send no more than 64 KiB.
    fn poll_early(&mut self, cx: &mut Context<'_>) -> usize {
        while let Poll::Ready(Some(Ok(chunk))) = self.body.poll_data(cx) {
            self.early.extend_from_slice(&chunk);
        }
        self.early.capacity()
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.respond.poll_reset(cx).map(drop)
    }

    fn send(&mut self, protocol: Protocol, response: Response<Outgoing>) -> bool {
        let (mut head, body) = response.into_parts();
        let (is_empty, is_rest) = (!body.has_remaining(), protocol == Protocol::Rest);
        if is_rest && !is_empty {
            head.headers
                .insert(header::CONTENT_LENGTH, body.remaining().into());
        }
        let head = Response::from_parts(head, ());
        let Ok(mut stream) = self.respond.send_response(head, is_empty) else {
            return false;
        };
        let is_queued = is_empty || stream.send_data(body, is_rest).is_ok();
        if !is_rest && !is_empty {
            let _ = stream.send_trailers(replies::ok_trailers());
        }
        is_queued
    }

    fn withdraw(&mut self) {
        self.respond.send_reset(Reason::CANCEL);
    }
}
