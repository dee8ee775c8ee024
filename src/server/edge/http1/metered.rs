//! Bounds hyper's read buffer, which it keeps for as long as the connection lives.
//!
//! The buffer doubles whenever a read fills it, and grows with a request's head. So reads are kept
//! short, and a large head needs room.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::edge::{large_head::LargeHead, session::Session, upkeep::Upkeep};

/// hyper's buffer starts at 8 KiB.
const LONGEST_READ: u64 = 7 << 10;
const USUAL_HEAD_BYTES: usize = 16 << 10;

/// The bytes that hyper has read since it last gave us a head or a part of a body.
#[derive(Default)]
pub struct Buffered(AtomicUsize);

impl Buffered {
    /// Returns whether they were so many that the buffer has grown.
    pub fn clear(&self) -> bool {
        self.0.swap(0, Relaxed) > USUAL_HEAD_BYTES
    }
}

pub struct Metered<'s, T> {
    io: T,
    buffered: &'s Buffered,
    /// This room is never released, because the buffer does not shrink.
    large_head: LargeHead<'s>,
    upkeep: &'s Upkeep,
}

impl<'s, T> Metered<'s, T> {
    pub fn new(io: T, buffered: &'s Buffered, session: &'s Session) -> Self {
        Self {
            io,
            buffered,
            large_head: LargeHead::new(session),
            upkeep: &session.upkeep,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Metered<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffered.0.load(Relaxed) > USUAL_HEAD_BYTES {
            self.large_head.keep_waiting(cx)?;
        }
        let before = buf.filled().len();
        ready!(Pin::new(&mut (&mut self.io).take(LONGEST_READ)).poll_read(cx, buf))?;
        let read = buf.filled().len() - before;
        let buffered = self.buffered.0.fetch_add(read, Relaxed) + read;
        self.upkeep.decrypted();
        Poll::Ready(self.upkeep.buffers(buffered))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Metered<'_, T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
