//! The callers' ports: connections, TLS, and the gRPC and REST adapters.
//!
//! - A gateway and an agent have the same ports, and so the same limits.
//! - A caller is identified before its request's body is read.
//! - Every wait on a caller has a timeout, and the memory that callers can make us hold is bounded.
//! - HTTP/2 is served by h2 directly, with one task a stream. That task outlives a caller who hangs
//!   up, and knows whether its answer was written. HTTP/1.1 goes through hyper.

mod agent;
mod allocations;
mod batched;
mod connection;
mod dispatch;
mod exchange;
mod grpc_services;
mod header_blocks;
mod http1;
mod http2;
mod large_head;
mod listener;
mod matches;
mod replies;
mod room;
mod session;
mod upkeep;
mod workers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use allocgate_agent::{Agent, LONGEST_CALL, View};
use allocgate_core::gateway::Gateway;
use allocgate_net::tls::{RefusalCause, ServerTls};
use allocgate_telemetry::{LogLimit, label_enum, register};
use prometheus::{IntCounter, IntCounterVec, Opts, PullingGauge, Registry};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub use self::workers::Workers;
use self::{grpc_services::GrpcServices, room::Room};

/// The time allowed from the accept to the start of the first request, TLS included.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an answer, or a connection with something to write, may go unread.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// A connection with no call on it holds the drain up no longer than this.
const QUIET_TIME: Duration = Duration::from_millis(1500);
const DRAIN_POLL: Duration = Duration::from_millis(10);

static LIMIT_LOG: LogLimit = LogLimit::new();

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub max_connections: usize,
    /// The age at which a caller is asked to reconnect. Zero means never.
    pub max_connection_age: Duration,
}

/// The protocols that one port answers.
#[derive(Debug, Clone, Copy)]
pub struct Serves {
    pub grpc: bool,
    pub rest: bool,
}

label_enum! {
    /// Why a connection was not served.
    Limit {
        Connections = "max_connections",
        HandshakeTime = "handshake_timeout",
        LargeHeaders = "large_headers",
        Memory = "memory",
        AcceptFailed = "accept_failed",
    }
}

/// What answers the calls.
pub enum Backend {
    Gateway(Arc<Gateway>),
    Agent(Arc<Agent>),
}

impl Backend {
    fn max_in_flight(&self) -> usize {
        match self {
            Self::Gateway(gateway) => gateway.settings.max_in_flight,
            Self::Agent(agent) => agent.max_in_flight,
        }
    }

    fn longest_call(&self) -> Duration {
        match self {
            Self::Gateway(gateway) => gateway
                .settings
                .total_timeout
                .max(gateway.settings.max_wait),
            Self::Agent(_) => LONGEST_CALL,
        }
    }
}

pub struct Edge {
    settings: Settings,
    backend: Backend,
    /// Without it, callers are served in plaintext.
    tls: Option<watch::Receiver<Arc<ServerTls>>>,
    services: GrpcServices,
    is_shutting_down: AtomicBool,
    draining: CancellationToken,
    connections: Arc<AtomicUsize>,
    room: Arc<Room>,
    dropped: IntCounterVec,
    ignored_keys: IntCounter,
    tls_refusals: IntCounterVec,
}

impl Edge {
    pub async fn new(
        settings: Settings,
        backend: Backend,
        tls: Option<watch::Receiver<Arc<ServerTls>>>,
        registry: &Registry,
        tls_refusals: IntCounterVec,
    ) -> Arc<Self> {
        let connections = Arc::new(AtomicUsize::new(0));
        let count = connections.clone();
        let read = Box::new(move || count.load(Relaxed) as f64);
        register(
            registry,
            PullingGauge::new("allocgate_connections", "Callers' open connections.", read),
        );
        let room = Arc::new(Room::default());
        let held = room.clone();
        let held = PullingGauge::new(
            "allocgate_held_bytes",
            "Bytes of arriving requests, large requests and unread answers.",
            Box::new(move || held.used_by_calls() as f64),
        );
        register(registry, held);
        let upkeep = room.clone();
        let upkeep = PullingGauge::new(
            "allocgate_connection_bytes",
            "Bytes that callers' connections and handshakes hold beyond 32 KiB each.",
            Box::new(move || upkeep.used_by_connections() as f64),
        );
        register(registry, upkeep);
        let dropped = Opts::new(
            "allocgate_connections_dropped_total",
            "Connections that were not served, by limit.",
        );
        let dropped = register(registry, IntCounterVec::new(dropped, &["reason"]));
        for limit in Limit::ALL {
            dropped.with_label_values(&[limit.as_str()]);
        }
        for cause in RefusalCause::ALL
            .into_iter()
            .filter(|cause| *cause != RefusalCause::Disconnected)
        {
            for side in ["caller", "cluster"] {
                tls_refusals.with_label_values(&[side, cause.as_str()]);
            }
        }
        let ignored_keys = IntCounter::new(
            "allocgate_ignored_json_keys_total",
            "Keys and enum names in REST requests that the schema does not know.",
        );
        Arc::new(Self {
            ignored_keys: register(registry, ignored_keys),
            services: GrpcServices::new(matches!(backend, Backend::Agent(_))).await,
            is_shutting_down: AtomicBool::new(false),
            draining: CancellationToken::new(),
            settings,
            backend,
            tls_refusals,
            tls,
            connections,
            room,
            dropped,
        })
    }

    /// `/ready` fails and gRPC health turns to NOT_SERVING. Calls are still served.
    pub async fn announce_shutdown(&self) {
        self.is_shutting_down.store(true, Relaxed);
        self.services.set_serving(false).await;
    }

    /// Keeps gRPC health in step with an agent's view, until it is dropped.
    pub async fn follow_view(self: Arc<Self>, view: Arc<View>) {
        let mut staleness = view.staleness();
        loop {
            self.services.set_serving(self.readiness().is_ok()).await;
            let _ = staleness.changed().await;
        }
    }

    /// The error says why new calls should go elsewhere.
    pub fn readiness(&self) -> Result<(), String> {
        match &self.backend {
            _ if self.is_shutting_down.load(Relaxed) => Err("shutting down".into()),
            Backend::Agent(agent) => agent.view.readiness(),
            Backend::Gateway(_) => Ok(()),
        }
    }

    /// Stops accepting, asks every open connection to finish, and waits up to `limit` for that.
    pub async fn drain(&self, limit: Duration, calls_in_flight: impl Fn() -> usize) {
        self.draining.cancel();
        let (began, mut last_busy) = (Instant::now(), Instant::now());
        while began.elapsed() < limit {
            sleep(DRAIN_POLL).await;
            if calls_in_flight() > 0 {
                last_busy = Instant::now();
            } else if self.connections.load(Relaxed) == 0 || last_busy.elapsed() >= QUIET_TIME {
                break;
            }
        }
    }

    fn hit(&self, limit: Limit, detail: &str) {
        self.dropped.with_label_values(&[limit.as_str()]).inc();
        if let Some(suppressed) = LIMIT_LOG.allow() {
            tracing::warn!(
                reason = limit.as_str(),
                detail,
                suppressed,
                "connection dropped"
            );
        }
    }
}
