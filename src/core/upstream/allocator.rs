//! The one trait between the gateway and a cluster.
//!
//! The product implements it with HTTP/2 connections, and the simulation with a cluster in memory.
//! Everything above it, from breakers to keys and recovery, is the same code in both.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU32},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use serde::Serialize;
use tokio::time::Instant;
use tonic::Code;

use crate::routing::Breaker;

const FAILURES_TO_OPEN: u32 = 3;

/// A cluster's allocation service, as one policy reaches it.
pub trait Allocator: Send + Sync {
    /// Each endpoint as `host:port`.
    fn endpoints(&self) -> Vec<String>;

    /// The same service through its other addresses, if one of those is connected and working.
    fn without(&self, addresses: Vec<Arc<AddressHistory>>) -> Option<Arc<dyn Allocator>>;

    /// The health of its best address.
    fn health(&self, now: Instant) -> Health;

    /// False while its first connection is still being made.
    fn is_connected(&self) -> bool;

    /// Whether its latest health checks were answered by agents alone. `None` if no address that is up
    /// has answered one.
    fn is_agent(&self) -> Option<bool>;

    fn report(&self) -> Vec<AddressReport>;

    /// A stream for an attempt, if that takes no waiting. It may use up the trial of a breaker.
    fn open_stream(&self, now: Instant) -> Option<Stream>;

    /// A stream, after connecting if need be. It uses up no trial, because lookups come this way
    /// and only an attempt can close a breaker. It sends nothing, so it is safe to drop.
    fn connect(&self) -> BoxFuture<'_, Result<Stream, String>>;
}

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Also before anything is known.
    Working,
    /// It has been failing calls, and the next one may go as a trial.
    DueForTrial,
    /// It takes connections, but has been failing calls.
    Failing,
    /// Its last connect or health check failed.
    Down,
}

/// The means to send one request.
pub struct Stream {
    pub address: Arc<AddressHistory>,
    pub send: SendRequest,
}

#[derive(Clone, Copy)]
pub enum Method {
    Allocate,
    /// Only an agent has it.
    Servers,
}

/// Takes the method, the headers and the gRPC frame. Dropping its future resets the stream, which may or may
/// not stop the request.
pub type SendRequest =
    Box<dyn FnOnce(Method, HeaderMap, Bytes) -> BoxFuture<'static, RawReply> + Send>;

/// What attempts have shown about one address.
pub struct AddressHistory {
    /// `host:port`, as the policy names it.
    pub endpoint: String,
    pub breaker: Breaker,
    /// How many attempts it has given a healthy answer.
    pub answers: AtomicU32,
}

/// How a request ended, in the terms of the transport.
pub enum RawReply {
    /// The status was OK.
    Message { message: Bytes, from: Peer },
    Status {
        /// The raw number, because Agones uses some that gRPC does not define.
        code: u32,
        message: String,
        from: Peer,
    },
    /// Something in front of the allocator answered in plain HTTP.
    Http(StatusCode),
    /// The protocol guarantees that the peer did not act on the request. A GOAWAY is routine, and
    /// so is not its fault.
    Returned { why: String, is_its_fault: bool },
    /// No answer came that could be read. A lost connection is one fault, however many requests it
    /// carried.
    Lost { why: String, is_its_fault: bool },
}

/// Who has answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// Agones's own allocator, or something in front of the cluster.
    Allocator,
    /// It says "no server" only when that is sure, and says so if a server may have been allocated.
    Agent,
    /// Another allocgate, which cleans up after its own attempts.
    Gateway,
}

impl RawReply {
    pub fn is_from(&self, peer: Peer) -> bool {
        matches!(self, Self::Message { from, .. } | Self::Status { from, .. } if *from == peer)
    }

    /// Whether it counts against the address, if it is a failure.
    pub fn may_be_its_fault(&self) -> bool {
        match *self {
            Self::Returned { is_its_fault, .. } | Self::Lost { is_its_fault, .. } => is_its_fault,
            _ => true,
        }
    }

    /// Whether an agent says that it may not read or write the request's namespace.
    pub fn refuses_the_namespace(&self) -> bool {
        let denied = Code::PermissionDenied as u32;
        matches!(self, Self::Status { code, from: Peer::Agent, .. } if *code == denied)
    }
}

/// One address, for the status page.
#[derive(Debug, Clone, Serialize)]
pub struct AddressReport {
    pub endpoint: String,
    /// `None` while the name has not resolved.
    pub address: Option<SocketAddr>,
    pub down: bool,
    pub breaker_open: bool,
    pub agent: bool,
    pub connections: usize,
    pub last_error: Option<String>,
}

impl AddressHistory {
    pub fn new(endpoint: &str) -> Arc<Self> {
        Arc::new(Self {
            endpoint: endpoint.to_owned(),
            breaker: Breaker::new(FAILURES_TO_OPEN),
            answers: AtomicU32::new(0),
        })
    }
}

impl Health {
    /// For something that takes connections.
    pub fn of(breaker: &Breaker, now: Instant) -> Self {
        match (breaker.is_failing(now), breaker.would_admit(now)) {
            (false, _) => Self::Working,
            (true, true) => Self::DueForTrial,
            (true, false) => Self::Failing,
        }
    }
}
