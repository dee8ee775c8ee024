//! Wires the gateway together, and is the only module that does.
//!
//! [`start`] binds the ports, loads the configuration and starts the tasks, and fails if any of
//! that does. [`Running::shut_down`] lets the calls in flight finish. Every task, watch and thread
//! that is started here ends when [`Running`] is dropped.

use std::{
    any::Any,
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use allocgate_api::agones_code;
use allocgate_config::reload::{self, PolicySource, Publisher, RoutingSources};
use allocgate_core::{
    gateway::{self, Gateway},
    idempotency::{self, Keys},
    queues,
    recovery::Recovery,
    store::{self, Store, roster::Roster},
    upstream::Upstreams,
};
use allocgate_net::listener::{self, BindError};
use allocgate_scaling::Scaling;
use allocgate_server::{
    admin::Admin,
    edge::{self, Backend, Edge, Serves, Workers},
};
use allocgate_telemetry::{ConfigHealth, Metrics, Observer, ObserverError};
use tokio::{net::TcpListener, time::sleep};
use tokio_util::task::AbortOnDropHandle;

/// A removed cluster stays reachable this much longer than a key lives, because a key's expiry can
/// start a recovery.
const RECOVERY_TIME: Duration = Duration::from_secs(15 * 60);

#[cfg(not(feature = "production"))]
pub const NO_KUBERNETES: &str =
    "this build leaves out Kubernetes; build without --no-default-features";

pub struct Settings {
    /// `None` listens on every address.
    pub bind_address: Option<IpAddr>,
    pub admin_bind_address: Option<IpAddr>,
    /// For each port, `None` is off and 0 is any.
    pub grpc_port: Option<u16>,
    pub http_port: Option<u16>,
    pub admin_port: Option<u16>,
    pub scaling_port: Option<u16>,
    /// Without it, callers are served in plaintext.
    pub tls_dir: Option<PathBuf>,
    /// Without it, callers are asked for no certificate.
    pub client_ca_dir: Option<PathBuf>,
    /// A token will do in place of a certificate, and one of the two is needed.
    pub optional_mtls: bool,
    pub clients_file: Option<PathBuf>,
    pub queues_file: Option<PathBuf>,
    pub readiness_shutdown: Duration,
    pub access_log: bool,
    pub routing: RoutingSources,
    pub edge: edge::Settings,
    pub gateway: gateway::Settings,
    pub idempotency: idempotency::Settings,
    pub store: store::Settings,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("--grpc-port and --http-port are both -1, which leaves nothing to serve")]
    NoListener,
    #[error("--optional-mtls needs --clients-file, which says whose tokens count")]
    NoClientsFile,
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    Certificates(#[from] reload::listener::ListenerError),
    #[error("--policy-source=kubernetes: {0}")]
    Kubernetes(String),
    #[error(transparent)]
    Invalid(#[from] reload::Invalid),
    #[error(transparent)]
    Idempotency(#[from] idempotency::BadTtl),
    #[error(transparent)]
    Store(#[from] store::BadSettings),
    #[error(transparent)]
    Observer(#[from] ObserverError),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

pub struct Running {
    pub http: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub scaling: Option<SocketAddr>,
    gateway: Arc<Gateway>,
    edge: Arc<Edge>,
    admin_state: Arc<Admin>,
    shared_scaling: Option<(Arc<Scaling>, Arc<Roster>)>,
    readiness_shutdown: Duration,
    /// Watches, tasks and threads, each of which ends when it is dropped.
    _background: Vec<Box<dyn Any + Send + Sync>>,
}

/// Returns once the gateway takes calls.
pub async fn start(settings: Settings) -> Result<Running, StartError> {
    if settings.optional_mtls && settings.clients_file.is_none() {
        return Err(StartError::NoClientsFile);
    }
    wait_for_files(&settings).await;
    let listeners = bind_listeners(&settings)?;
    let admin_listener = settings
        .admin_port
        .map(|port| listener::bind("--admin-port", settings.admin_bind_address, port));
    let admin_listener = admin_listener.transpose()?;
    let scaling_listener = settings
        .scaling_port
        .map(|port| listener::bind("--scaling-port", settings.bind_address, port))
        .transpose()?;
    // The usual soft limit on open files, 1024, is far below --max-connections. If it cannot be
    // raised, failed accepts are logged later.
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    let metrics = Metrics::new();
    let health = ConfigHealth::new(metrics.registry());
    let upstreams = Upstreams::new(settings.idempotency.ttl + RECOVERY_TIME, metrics.clone());
    let store = Arc::new(Store::open(&settings.store)?);
    store.register_metrics(metrics.registry());
    let (keys, recovery) = start_keys(store.clone(), &settings.idempotency, &upstreams, &metrics)?;
    let observer = Observer::start(settings.access_log, metrics.registry())?;
    let scaling = (scaling_listener.as_ref()).map(|_| Scaling::new(metrics.registry()));
    let gateway = Gateway::new(
        settings.gateway,
        metrics,
        upstreams,
        keys,
        recovery,
        observer,
        scaling.clone(),
    );

    let mut background: Vec<Box<dyn Any + Send + Sync>> = Vec::new();
    let guarding = tokio::spawn(store.clone().guard_against_eviction());
    background.push(Box::new(AbortOnDropHandle::new(guarding)));
    let mut tls = None;
    if let Some(tls_dir) = &settings.tls_dir {
        let (versions, watch) = reload::listener::start(
            tls_dir,
            settings.client_ca_dir.as_deref(),
            !settings.optional_mtls,
            health.clone(),
        )?;
        tls = Some(versions);
        background.push(Box::new(watch));
    }
    if let Some(file) = &settings.clients_file {
        let gateway = gateway.clone();
        let publish = move |clients| gateway.publish_clients(clients);
        background.push(Box::new(reload::clients::start(
            file,
            settings.optional_mtls || settings.client_ca_dir.is_some(),
            health.clone(),
            publish,
        )?));
    }
    if let Some(file) = &settings.queues_file {
        let gateway = gateway.clone();
        let publish = move |rules: &[_]| gateway.publish_queues(rules);
        background.push(Box::new(queues::reload::start(
            file,
            health.clone(),
            publish,
        )?));
    }
    let routed = gateway.clone();
    let publish = move |routing| routed.publish_routing(routing);
    let publisher = Publisher::new(&settings.routing, health.clone(), publish);
    background.push(watch_policies(&settings.routing, publisher).await?);
    warn_about(&settings);

    let (mut scaling_address, mut shared_scaling) = (None, None);
    if let Some((scaling, listener)) = scaling.zip(scaling_listener) {
        scaling_address = Some(listener.local_addr()?);
        let peers = store
            .roster("scaling", Scaling::SHARE_LIFETIME)
            .map(Arc::new);
        shared_scaling = peers.clone().map(|peers| (scaling.clone(), peers));
        let tasks = [
            tokio::spawn(scaling.clone().keep_up(peers)),
            tokio::spawn(scaling.serve(listener, tls.clone())),
        ];
        background.push(Box::new(tasks.map(AbortOnDropHandle::new)));
    }

    let (backend, metrics) = (Backend::Gateway(gateway.clone()), &gateway.metrics);
    let edge = Edge::new(
        settings.edge,
        backend,
        tls,
        metrics.registry(),
        metrics.tls_refusals().clone(),
    )
    .await;
    let workers = Workers::start()?;
    let (mut grpc, mut http) = (None, None);
    for (listener, serves) in listeners {
        let address = listener.local_addr()?;
        grpc = grpc.or(serves.grpc.then_some(address));
        http = http.or(serves.rest.then_some(address));
        let accepting = tokio::spawn(edge.clone().accept(listener, serves, workers.clone()));
        background.push(Box::new(AbortOnDropHandle::new(accepting)));
    }
    background.push(Box::new(workers));

    let admin = admin_listener
        .as_ref()
        .map(TcpListener::local_addr)
        .transpose()?;
    let address = admin.or(grpc).or(http).ok_or(StartError::NoListener)?;
    let admin_state = Admin::new(gateway.clone(), health, address, store);
    let current = tokio::spawn(admin_state.clone().keep_current());
    background.push(Box::new(AbortOnDropHandle::new(current)));
    let serving = admin_listener.map(|listener| tokio::spawn(admin_state.clone().serve(listener)));
    background.push(Box::new(serving.map(AbortOnDropHandle::new)));

    let shown = |address: Option<SocketAddr>| address.map(tracing::field::display);
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(
        grpc = shown(grpc),
        http = shown(http),
        admin = shown(admin),
        scaling = shown(scaling_address),
        version,
        "listening"
    );
    Ok(Running {
        scaling: scaling_address,
        http,
        admin,
        gateway,
        edge,
        admin_state,
        shared_scaling,
        readiness_shutdown: settings.readiness_shutdown,
        _background: background,
    })
}

/// Publishes once before it returns, and again on each change until the result is dropped.
async fn watch_policies(
    sources: &RoutingSources,
    publisher: Publisher,
) -> Result<Box<dyn Any + Send + Sync>, StartError> {
    match &sources.source {
        PolicySource::Files => {
            let watch = reload::routing::watch_folders(sources.clone(), publisher)?;
            Ok(Box::new(watch))
        }
        #[cfg(feature = "production")]
        PolicySource::Kubernetes { namespaces } => {
            let started = allocgate_kubernetes::source::start(sources, namespaces, publisher).await;
            Ok(Box::new(started.map_err(StartError::Kubernetes)?))
        }
        #[cfg(not(feature = "production"))]
        PolicySource::Kubernetes { .. } => Err(StartError::Kubernetes(NO_KUBERNETES.into())),
    }
}

async fn wait_for_files(settings: &Settings) {
    let routing = &settings.routing;
    let optional = [
        &settings.tls_dir,
        &settings.client_ca_dir,
        &settings.clients_file,
        &settings.queues_file,
    ];
    let paths = optional
        .into_iter()
        .flatten()
        .chain([&routing.policy_dir, &routing.secrets_dir]);
    reload::wait_for_writers(&Vec::from_iter(paths.map(PathBuf::as_path))).await;
}

/// Keys and recoveries share one store.
fn start_keys(
    store: Arc<Store>,
    settings: &idempotency::Settings,
    upstreams: &Arc<Upstreams>,
    metrics: &Arc<Metrics>,
) -> Result<(Arc<Keys>, Arc<Recovery>), StartError> {
    let shared = store.is_shared().then(|| store.clone());
    let recovery = Arc::new(Recovery::start(upstreams.clone(), metrics.clone(), shared));
    let keys = Keys::start(store, recovery.clone(), settings, metrics.registry())?;
    Ok((Arc::new(keys), recovery))
}

fn bind_listeners(settings: &Settings) -> Result<Vec<(TcpListener, Serves)>, StartError> {
    let bind = |flag, port, grpc, rest| {
        Ok((
            listener::bind(flag, settings.bind_address, port)?,
            Serves { grpc, rest },
        ))
    };
    match (settings.grpc_port, settings.http_port) {
        (None, None) => Err(StartError::NoListener),
        (Some(grpc), Some(http)) if grpc == http => {
            Ok(vec![bind("--grpc-port and --http-port", grpc, true, true)?])
        }
        (grpc, http) => {
            let grpc = grpc.map(|port| bind("--grpc-port", port, true, false));
            let http = http.map(|port| bind("--http-port", port, false, true));
            grpc.into_iter().chain(http).collect()
        }
    }
}

fn warn_about(settings: &Settings) {
    let statuses = settings.gateway.statuses;
    let configured = [
        ("--http-unallocated-status-code", statuses.unallocated),
        ("--http-unavailable-status-code", statuses.unavailable),
    ];
    for (flag, codes) in configured
        .into_iter()
        .filter(|(_, codes)| agones_code(codes.http).is_none())
    {
        let (http, grpc) = (codes.http.as_u16(), codes.grpc);
        tracing::warn!(
            "{flag}: {http} has no gRPC code of its own; REST answers {http} and gRPC answers {grpc:?}"
        );
    }
    if settings.client_ca_dir.is_none() && settings.clients_file.is_none() {
        tracing::warn!("mTLS is off: anyone who can reach the port can allocate game servers");
    }
}

impl Running {
    /// Fails readiness, serves on for the set time, then lets the calls in flight finish.
    pub async fn shut_down(self) {
        tracing::info!(serving_for = ?self.readiness_shutdown, "shutting down");
        self.admin_state.fail_readiness();
        self.edge.announce_shutdown().await;
        sleep(self.readiness_shutdown).await;

        self.gateway.end_long_waits();
        let settings = &self.gateway.settings;
        let limit = settings.total_timeout + settings.rules.attempt_timeout;
        self.edge.drain(limit, || self.gateway.in_flight()).await;
        self.gateway.keys.shut_down();
        let leave_scaling = async {
            if let Some((scaling, peers)) = &self.shared_scaling {
                scaling.leave(&**peers).await;
            }
        };
        tokio::join!(self.gateway.recovery.shut_down(), leave_scaling);
        let gateway = self.gateway.clone();
        let _ = tokio::task::spawn_blocking(move || gateway.observer.flush()).await;
        tracing::info!("stopped");
    }
}
