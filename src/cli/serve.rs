//! `allocgate serve`.

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Duration};

use allocgate_api::{StatusTable, parse_duration, parse_http_status};
use allocgate_config::{policy::Endpoint, reload::RoutingSources};
use allocgate_core::{gateway, idempotency, routing::Rules, store};
use allocgate_server::edge;
use clap::{Args, ValueEnum};
use http::StatusCode;

use super::source::SourceArgs;
use super::{
    Error, Stop,
    flags::{self, BindAddress, Port, Switch},
    survive_hangups,
};
use crate::app;

#[derive(Args)]
pub struct ServeArgs {
    /// Port for gRPC. The same as --http-port: one port serves both. -1: off.
    #[arg(long, env, default_value = "8443", value_parser = flags::port, allow_negative_numbers = true, help_heading = "Listeners")]
    grpc_port: Port,
    /// Port for REST. -1: off.
    #[arg(long, env, default_value = "8443", value_parser = flags::port, allow_negative_numbers = true, help_heading = "Listeners")]
    http_port: Port,
    /// Plain HTTP port for probes, metrics and the status page. -1: off.
    #[arg(long, env, default_value = "8080", value_parser = flags::port, allow_negative_numbers = true, help_heading = "Listeners")]
    admin_port: Port,
    /// Port for Agones's FleetAutoscaler webhook, over TLS with no client certificate. -1: off.
    #[arg(long, env, default_value = "-1", value_parser = flags::port, allow_negative_numbers = true, help_heading = "Listeners")]
    scaling_port: Port,
    /// IP address for every listener.
    #[arg(long, env, default_value = "all", value_parser = flags::bind_address, help_heading = "Listeners")]
    bind_address: BindAddress,
    /// IP address for the admin port alone. Default: --bind-address.
    #[arg(long, env, value_parser = flags::bind_address, help_heading = "Listeners")]
    admin_bind_address: Option<BindAddress>,
    /// Let a caller bring a trusted certificate or a valid token. Needs --clients-file.
    #[arg(long, env, switch = false, help_heading = "Listeners")]
    optional_mtls: bool,
    /// Ask callers for no certificate.
    #[arg(long, env, switch = false, help_heading = "Listeners")]
    disable_mtls: bool,
    /// Serve callers in plaintext. Clusters are still called over mTLS.
    #[arg(long, env, switch = false, help_heading = "Listeners")]
    disable_tls: bool,

    /// Folder with the listener's tls.crt and tls.key.
    #[arg(long, env, default_value = "certs/tls", help_heading = "Configuration")]
    tls_dir: PathBuf,
    /// Folder of CAs, or callers' own self-signed certificates, as *.crt and *.pem.
    #[arg(
        long,
        env,
        default_value = "certs/client-ca",
        help_heading = "Configuration"
    )]
    client_ca_dir: PathBuf,
    /// Folder with one subfolder for each secretName in the policies.
    #[arg(
        long,
        env,
        default_value = "certs/secrets",
        help_heading = "Configuration"
    )]
    secrets_dir: PathBuf,
    /// Folder of GameServerAllocationPolicy files.
    #[arg(long, env, default_value = "policies", help_heading = "Configuration")]
    policy_dir: PathBuf,
    #[command(flatten)]
    source: SourceArgs,
    /// host:port of the allocator that stands for "this cluster".
    #[arg(long, env, help_heading = "Configuration")]
    local_allocator: Option<Endpoint>,
    /// Name of the secret for --local-allocator.
    #[arg(
        long,
        env,
        requires = "local_allocator",
        help_heading = "Configuration"
    )]
    local_allocator_secret: Option<String>,
    /// File of callers' rights and rates. Without it, every trusted caller may do everything.
    #[arg(long, env, help_heading = "Configuration")]
    clients_file: Option<PathBuf>,
    /// File of queues, which give calls a version by weight, and headers that they did not send.
    #[arg(long, env, help_heading = "Configuration")]
    queues_file: Option<PathBuf>,

    /// Status when the clusters have no server.
    #[arg(long, env, default_value = "429", value_parser = parse_http_status, help_heading = "Calls")]
    http_unallocated_status_code: StatusCode,
    /// Status when no cluster could be reached.
    #[arg(long, env, default_value = "503", value_parser = parse_http_status, help_heading = "Calls")]
    http_unavailable_status_code: StatusCode,
    /// Time for a connect and its handshake, or for a health check.
    #[arg(long, env, default_value = "2s", value_parser = flags::timeout, help_heading = "Calls")]
    connect_timeout: Duration,
    /// Time for one attempt on one cluster.
    #[arg(long, env, default_value = "10s", value_parser = flags::timeout, help_heading = "Calls")]
    remote_allocation_timeout: Duration,
    /// Time for a whole call. A caller's grpc-timeout shortens it.
    #[arg(long, env, default_value = "30s", value_parser = flags::timeout, help_heading = "Calls")]
    total_remote_allocation_timeout: Duration,
    /// The longest allocgate-wait, up to 10m.
    #[arg(long, env, default_value = "10m", value_parser = flags::max_wait, help_heading = "Calls")]
    max_wait: Duration,
    /// What follows an attempt that may have allocated and could not be recovered.
    #[arg(
        long,
        env,
        default_value = "failover",
        ignore_case = true,
        help_heading = "Calls"
    )]
    on_unknown_outcome: OnUnknown,
    /// Stamp each attempt with a label, so that lost servers can be found.
    #[arg(long, env, switch = true, help_heading = "Calls")]
    track_attempts: bool,
    /// How long a cluster that said "no server" goes last for the same selectors. 0: never.
    #[arg(long, env, default_value = "1s", value_parser = parse_duration, help_heading = "Calls")]
    remember_empty: Duration,
    /// Where idempotency keys are kept: memory, or a redis:// or rediss:// URL.
    #[arg(
        long,
        env,
        default_value = "memory",
        hide_env_values = true,
        help_heading = "Calls"
    )]
    idempotency_store: String,
    /// PEM file with the CA of a rediss:// server, trusted for Redis alone. Default: the system's roots.
    #[arg(long, env, help_heading = "Calls")]
    redis_ca_file: Option<PathBuf>,
    /// Redis is one server with `appendfsync always`, so its restart need not leak unclaimed servers.
    #[arg(long, env, switch = false, help_heading = "Calls")]
    redis_durable: bool,
    /// How long an idempotency key holds.
    #[arg(long, env, default_value = "10m", value_parser = flags::timeout, help_heading = "Calls")]
    idempotency_ttl: Duration,
    /// How long a key holds a server that it never handed over. Default and most: --idempotency-ttl.
    #[arg(long, env, value_parser = flags::timeout, help_heading = "Calls")]
    orphan_after: Option<Duration>,
    /// While Redis is down or may evict keys, serve keyed calls without the guarantee instead of refusing them.
    #[arg(long, env, switch = false, help_heading = "Calls")]
    idempotency_fail_open: bool,

    /// Calls held at once. Further ones get Unavailable.
    #[arg(long, env, default_value = "10000", help_heading = "Process")]
    max_in_flight: NonZeroUsize,
    /// Callers' connections held at once. Further ones are closed.
    #[arg(long, env, default_value = "20000", help_heading = "Process")]
    max_connections: NonZeroUsize,
    /// Age, give or take a tenth, at which a caller is asked to reconnect. 0: never.
    #[arg(long, env, default_value = "30m", value_parser = parse_duration, help_heading = "Process")]
    max_connection_age: Duration,
    /// On SIGTERM: fail readiness, keep serving this long, then drain.
    #[arg(long, env, default_value = "0s", value_parser = parse_duration, help_heading = "Process")]
    readiness_shutdown_duration: Duration,
    /// Write one JSON line for each call to standard output.
    #[arg(long, env, switch = false, help_heading = "Process")]
    access_log: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnUnknown {
    Failover,
    Fail,
}

impl ServeArgs {
    pub fn into_settings(self) -> app::Settings {
        let source = self.source.source();
        app::Settings {
            bind_address: self.bind_address.0,
            admin_bind_address: self.admin_bind_address.unwrap_or(self.bind_address).0,
            grpc_port: self.grpc_port.0,
            http_port: self.http_port.0,
            admin_port: self.admin_port.0,
            scaling_port: self.scaling_port.0,
            tls_dir: (!self.disable_tls).then_some(self.tls_dir),
            client_ca_dir: (!self.disable_tls && !self.disable_mtls).then_some(self.client_ca_dir),
            optional_mtls: self.optional_mtls,
            clients_file: self.clients_file,
            queues_file: self.queues_file,
            readiness_shutdown: self.readiness_shutdown_duration,
            access_log: self.access_log,
            routing: RoutingSources {
                source,
                policy_dir: self.policy_dir,
                secrets_dir: self.secrets_dir,
                local_allocator: self.local_allocator,
                local_allocator_secret: self.local_allocator_secret,
            },
            edge: edge::Settings {
                max_connections: self.max_connections.get(),
                max_connection_age: self.max_connection_age,
            },
            gateway: gateway::Settings {
                statuses: StatusTable::new(
                    self.http_unallocated_status_code,
                    self.http_unavailable_status_code,
                ),
                rules: Rules {
                    connect_timeout: self.connect_timeout,
                    attempt_timeout: self.remote_allocation_timeout,
                    fail_on_unknown: self.on_unknown_outcome == OnUnknown::Fail,
                    stamped: self.track_attempts,
                },
                max_wait: self.max_wait,
                total_timeout: self.total_remote_allocation_timeout,
                remember_empty: self.remember_empty,
                max_in_flight: self.max_in_flight.get(),
            },
            store: store::Settings {
                location: self.idempotency_store,
                ca_file: self.redis_ca_file,
                is_durable: self.redis_durable,
                tolerate_eviction: self.idempotency_fail_open,
            },
            idempotency: idempotency::Settings {
                ttl: self.idempotency_ttl,
                orphan_after: self.orphan_after.unwrap_or(self.idempotency_ttl),
                fail_open: self.idempotency_fail_open,
            },
        }
    }
}

pub async fn run(args: ServeArgs) -> Result<ExitCode, Error> {
    let mut stop = Stop::listen()?;
    survive_hangups()?;
    let running = tokio::select! {
        started = app::start(args.into_settings()) => started?,
        () = stop.requested() => return Ok(ExitCode::SUCCESS),
    };
    stop.requested().await;
    tokio::select! {
        () = running.shut_down() => Ok(ExitCode::SUCCESS),
        () = stop.requested() => Err("stopped by a second signal before the drain had ended".into()),
    }
}
