//! Makes h2 write the frames of many calls at once, and read no more than there is room for.
//!
//! On a stream with vectored writes, h2 flushes after each DATA frame of 256 bytes or more,
//! which costs a TLS record and a system call for every answer. This hides the vectored writes.
//! h2 would also go on taking requests from a caller that reads nothing, and queue their answers.
//! And it would read megabytes of uploads in one turn, before any stream could refuse its own.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::coop,
};

use super::{header_blocks::HeaderBlocks, large_head::LargeHead, session::Session, upkeep::Upkeep};

/// Reading this many bytes counts as one unit of work. tokio ends a task's turn after 128 units, so
/// a turn reads at most 32 KiB.
const BYTES_PER_UNIT: usize = 256;

pub struct Batched<'s, T> {
    io: T,
    is_blocked: bool,
    header_blocks: HeaderBlocks,
    large_head: LargeHead<'s>,
    upkeep: &'s Upkeep,
}

impl<'s, T> Batched<'s, T> {
    pub fn new(io: T, session: &'s Session) -> Self {
        Self {
            io,
            is_blocked: false,
            header_blocks: HeaderBlocks::new(),
            large_head: LargeHead::new(session),
            upkeep: &session.upkeep,
        }
    }

    fn wrote<R>(&mut self, cx: &Context<'_>, result: Poll<R>) -> Poll<R> {
        if std::mem::replace(&mut self.is_blocked, result.is_pending()) && result.is_ready() {
            // The read that was put off has registered no waker, so wake the task ourselves.
            cx.waker().wake_by_ref();
        }
        result
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Batched<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let result = match self.is_blocked {
            true => Poll::Pending,
            false => Pin::new(&mut self.io).poll_read(cx, buf),
        };
        let read = &buf.filled()[before..];
        if !read.is_empty() {
            self.header_blocks.follow(read);
            self.upkeep.decrypted();
            self.upkeep.buffers(self.header_blocks.longest_frame)?;
        }
        if !self.header_blocks.is_open() {
            self.large_head.release();
        } else if result.is_pending() {
            self.large_head.keep_waiting(cx)?;
        }
        for _ in 0..read.len() / BYTES_PER_UNIT {
            match coop::poll_proceed(cx) {
                Poll::Ready(unit) => unit.made_progress(),
                Poll::Pending => break,
            }
        }
        result
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Batched<'_, T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write(cx, buf);
        self.wrote(cx, result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.io).poll_flush(cx);
        self.wrote(cx, result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
