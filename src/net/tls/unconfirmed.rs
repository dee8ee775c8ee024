//! A connection to a cluster that may yet refuse our certificate.
//!
//! In TLS 1.3 the client finishes first, and a refusal arrives in place of the first bytes. The
//! HTTP/2 library would reduce it to text, or trip over the closed socket before reading it.

use super::{Refusal, explain_io_error};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

pub struct Unconfirmed {
    stream: TlsStream<TcpStream>,
    /// `None` once the cluster has sent anything.
    refusal: Option<Arc<OnceLock<Refusal>>>,
}

impl Unconfirmed {
    /// The stream, and where its refusal will be if I/O on it fails for that reason.
    pub fn new(stream: TlsStream<TcpStream>) -> (Self, Arc<OnceLock<Refusal>>) {
        let slot = Arc::new(OnceLock::new());
        let refusal = Some(slot.clone());
        (Self { stream, refusal }, slot)
    }

    fn poll_first_bytes(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let Some(slot) = &self.refusal else {
            return Poll::Ready(Ok(()));
        };
        let first = ready!(Pin::new(&mut self.stream).poll_fill_buf(cx)).map(drop);
        if let Some(refusal) = first.as_ref().err().and_then(explain_io_error) {
            let _ = slot.set(refusal);
        }
        self.refusal = None;
        Poll::Ready(first)
    }

    /// When a write fails, reads the socket to find the refusal. The socket is closed by then, so
    /// the read does not wait long.
    fn poll_out<T>(
        &mut self,
        cx: &mut Context,
        write: impl FnOnce(Pin<&mut TlsStream<TcpStream>>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = ready!(write(Pin::new(&mut self.stream), cx));
        if written.is_err() {
            ready!(self.poll_first_bytes(cx))?;
        }
        Poll::Ready(written)
    }
}

impl AsyncRead for Unconfirmed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_first_bytes(cx))?;
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

/// Without vectored writes, h2 gathers many calls' frames into one write.
impl AsyncWrite for Unconfirmed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_out(cx, |stream, cx| stream.poll_write(cx, buf))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_out(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
