//! Counts what a connection holds beyond its first 32 KiB, so that it comes out of the shared room.
//!
//! The TLS and HTTP libraries do not tell how large their buffers are. Each part here is an upper
//! estimate from what the caller has sent, and `tests/e2e/pressure/memory` compares the estimates
//! with resident memory.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use allocgate_net::tls::Peer;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::{Edge, Limit, room};

/// By how much the buffers of an idle connection may pass 32 KiB.
const IDLE_BYTES: usize = 4 << 10;
/// A handshake has no HTTP buffers yet, so one of the usual size needs no room.
const USUAL_HANDSHAKE_BYTES: usize = 8 << 10;
/// hyper and h2 start with a read buffer of this size, and never shrink it.
const FIRST_READ_BUFFER_BYTES: usize = 8 << 10;
const GROWN_READ_BUFFER_BYTES: usize = 32 << 10;
/// h2 keeps its tables at the size of the most streams that were ever open together.
const STREAM_BYTES: usize = 2 << 10;
/// What rustls takes to send before it pushes back.
const UNSENT_BYTES: usize = 80 << 10;

#[derive(Clone, Copy)]
enum Part {
    /// With the caller's certificates. Zero until the handshake has ended.
    Idle,
    Undecrypted,
    Unsent,
    ReadBuffer,
    Streams,
}

/// Only its connection's thread uses it. The atomics let the connection's tasks share it.
pub struct Upkeep {
    edge: Arc<Edge>,
    parts: [AtomicUsize; 5],
    /// What TLS has read from the socket since it last gave out plaintext.
    undecrypted: AtomicUsize,
}

/// An error from any method means that there is no room, and the connection must end.
impl Upkeep {
    pub fn new(edge: Arc<Edge>) -> Arc<Self> {
        Arc::new(Self {
            edge,
            parts: Default::default(),
            undecrypted: AtomicUsize::new(0),
        })
    }

    pub fn handshake_ended(&self, peer: Option<&Peer>) -> io::Result<()> {
        self.decrypted();
        self.set(Part::Undecrypted, 0)?;
        // rustls and `Peer` each keep the chain, and `Peer` also the names in it.
        let chain = peer.iter().flat_map(|peer| peer.chain.iter());
        let chain_bytes: usize = chain.map(|certificate| certificate.len()).sum();
        let bytes = IDLE_BYTES + 3 * chain_bytes;
        let limit = match bytes {
            ..=room::SMALL => room::FOR_CONNECTIONS,
            _ => room::FOR_LARGE,
        };
        self.set_within(Part::Idle, bytes, limit)
    }

    pub fn decrypted(&self) {
        self.undecrypted.store(0, Relaxed);
    }

    /// The HTTP library needs a frame or a head of this size in one piece.
    pub fn buffers(&self, bytes: usize) -> io::Result<()> {
        if bytes <= FIRST_READ_BUFFER_BYTES {
            return Ok(());
        }
        self.set(Part::ReadBuffer, GROWN_READ_BUFFER_BYTES)
    }

    pub fn fits_stream_beside(&self, others: usize) -> bool {
        let bytes = self.get(Part::Streams).max(others * STREAM_BYTES);
        self.try_set(Part::Streams, bytes, room::FOR_CONNECTIONS)
    }

    /// A buffer doubles as it grows, so the bytes count twice.
    fn awaits_more_tls(&self) -> io::Result<()> {
        let bytes = self.undecrypted.load(Relaxed);
        if self.get(Part::Idle) > 0 {
            return self.set(Part::Undecrypted, 2 * bytes);
        }
        // Anyone can begin a handshake, so it must not take the room of known callers' small calls.
        let bytes = 2 * bytes.saturating_sub(USUAL_HANDSHAKE_BYTES);
        self.set_within(Part::Undecrypted, bytes, room::FOR_LARGE)
    }

    fn get(&self, part: Part) -> usize {
        self.parts[part as usize].load(Relaxed)
    }

    fn set(&self, part: Part, bytes: usize) -> io::Result<()> {
        self.set_within(part, bytes, room::FOR_CONNECTIONS)
    }

    fn set_within(&self, part: Part, bytes: usize, limit: usize) -> io::Result<()> {
        if self.try_set(part, bytes, limit) {
            return Ok(());
        }
        let why = "no room for a connection's handshake or buffers";
        self.edge.hit(Limit::Memory, why);
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, why))
    }

    fn try_set(&self, part: Part, bytes: usize, limit: usize) -> bool {
        let fits = self.edge.room.replace_upkeep(self.get(part), bytes, limit);
        if fits {
            self.parts[part as usize].store(bytes, Relaxed);
        }
        fits
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        let held = self.parts.iter().map(|part| part.load(Relaxed)).sum();
        self.edge.room.replace_upkeep(held, 0, 0);
    }
}

/// The socket below TLS. Whenever it has to wait, it counts what TLS holds meanwhile.
pub struct CountedSocket {
    pub socket: TcpStream,
    pub upkeep: Arc<Upkeep>,
}

impl CountedSocket {
    fn wrote(&self, result: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let unsent = if result.is_pending() { UNSENT_BYTES } else { 0 };
        self.upkeep.set(Part::Unsent, unsent)?;
        result
    }
}

impl AsyncRead for CountedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let result = Pin::new(&mut self.socket).poll_read(cx, buf);
        if result.is_pending() {
            self.upkeep.awaits_more_tls()?;
        }
        let undecrypted = &self.upkeep.undecrypted;
        let read = buf.filled().len() - before;
        undecrypted.store(undecrypted.load(Relaxed) + read, Relaxed);
        result
    }
}

impl AsyncWrite for CountedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.socket).poll_write(cx, buf);
        self.wrote(result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.socket).poll_write_vectored(cx, bufs);
        self.wrote(result)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
