//! `allocgate agent`.

use std::{
    collections::BTreeSet, num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc,
    time::Duration,
};

use allocgate_agent::{Agent, LONGEST_CALL, View};
use allocgate_api::parse_duration;
use allocgate_config::reload;
use allocgate_kubernetes::{
    self as kubernetes,
    agent::GameServers,
    reap::{Reaper, Sources},
};
use allocgate_net::listener::{bind, serve_pages};
use allocgate_server::edge::{self, Backend, Edge, Serves, Workers};
use allocgate_telemetry::{ConfigHealth, process_registry, tls_refusals};
use clap::Args;
use futures_util::future::OptionFuture;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Error, Stop,
    flags::{self, BindAddress, Port},
    reap::{ReapingArgs, admin_page, namespaces},
    survive_hangups,
};

/// At shutdown, the events of the last allocations get this long.
const EVENTS_TIME: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct AgentArgs {
    /// Where it may allocate, separated by commas.
    #[arg(long, env, value_parser = namespaces)]
    namespaces: BTreeSet<String>,
    /// Port for Agones's allocation API, over gRPC and REST.
    #[arg(long, env, default_value = "8443")]
    grpc_port: u16,
    /// Plain HTTP port for probes and metrics. -1: off.
    #[arg(long, env, default_value = "8080", value_parser = flags::port, allow_negative_numbers = true)]
    admin_port: Port,
    /// IP address for both ports.
    #[arg(long, env, default_value = "all", value_parser = flags::bind_address)]
    bind_address: BindAddress,
    /// Folder with the listener's tls.crt and tls.key.
    #[arg(long, env, default_value = "certs/tls")]
    tls_dir: PathBuf,
    /// Folder of CAs, or gateways' own self-signed certificates, as *.crt and *.pem.
    #[arg(long, env, default_value = "certs/client-ca")]
    client_ca_dir: PathBuf,
    /// Calls held at once. Further ones get Unavailable.
    #[arg(long, env, default_value = "10000")]
    max_in_flight: NonZeroUsize,
    /// Connections held at once. Further ones are closed.
    #[arg(long, env, default_value = "20000")]
    max_connections: NonZeroUsize,
    /// Age, give or take a tenth, at which a caller is asked to reconnect. 0: never.
    #[arg(long, env, default_value = "30m", value_parser = parse_duration)]
    max_connection_age: Duration,
    /// On SIGTERM: fail readiness, keep serving this long, then drain.
    #[arg(long, env, default_value = "0s", value_parser = parse_duration)]
    readiness_shutdown_duration: Duration,
    /// Reap too. Where games keep their players: counter:NAME or list:NAME, separated by commas.
    /// ignore: go by the label alone.
    #[arg(long, env, help_heading = "Reaping")]
    players: Vec<Sources>,
    #[command(flatten, next_help_heading = "Reaping")]
    reaping: ReapingArgs,
}

pub async fn run(args: AgentArgs) -> Result<ExitCode, Error> {
    let mut stop = Stop::listen()?;
    survive_hangups()?;
    let reaps = !args.players.is_empty();
    let reaping = args
        .reaping
        .into_settings(args.namespaces.clone(), args.players)?;
    reload::wait_for_writers(&[&args.tls_dir, &args.client_ca_dir]).await;
    let listener = bind("--grpc-port", args.bind_address.0, args.grpc_port)?;
    let admin = (args.admin_port.0).map(|port| bind("--admin-port", args.bind_address.0, port));
    let admin = admin.transpose()?;
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    let registry = process_registry();
    let health = ConfigHealth::new(&registry);
    let (tls, _tls_watch) =
        reload::listener::start(&args.tls_dir, Some(&args.client_ca_dir), true, health)?;
    let client = kubernetes::connect_without_retries().await?;
    let reaper = reaps.then(|| Reaper::new(reaping, client.clone(), &registry));
    let view = View::new(args.namespaces);
    let game_servers = GameServers::watch(client, &view, reaper.as_ref());
    let agent = Agent::new(view, game_servers, args.max_in_flight.get(), &registry);

    let settings = edge::Settings {
        max_connections: args.max_connections.get(),
        max_connection_age: args.max_connection_age,
    };
    let backend = Backend::Agent(agent.clone());
    let edge = Edge::new(
        settings,
        backend,
        Some(tls),
        &registry,
        tls_refusals(&registry),
    )
    .await;
    let admin_address = admin.as_ref().map(|admin| admin.local_addr()).transpose()?;
    tracing::info!(
        grpc = %listener.local_addr()?,
        admin = admin_address.map(tracing::field::display),
        version = env!("CARGO_PKG_VERSION"),
        "listening"
    );
    // Every call goes through the one view, so more threads would only take turns at its lock.
    let serves = Serves {
        grpc: true,
        rest: true,
    };
    let accepting = edge
        .clone()
        .accept(listener, serves, Workers::only_this_thread());
    let pages = admin.map(|admin| {
        let (agent, edge) = (agent.clone(), edge.clone());
        tokio::spawn(serve_pages(admin, move |_, path| {
            agent.update_metrics();
            admin_page(path, edge.readiness(), &registry)
        }))
    });
    let _tasks = (
        [
            tokio::spawn(accepting),
            tokio::spawn(edge.clone().follow_view(agent.view.clone())),
        ]
        .map(AbortOnDropHandle::new),
        pages.map(AbortOnDropHandle::new),
    );

    tokio::select! {
        Some(()) = OptionFuture::from(reaper.as_ref().map(Reaper::run)) => {}
        () = stop.requested() => {}
    }
    tokio::select! {
        () = shut_down(&edge, &agent, args.readiness_shutdown_duration) => Ok(ExitCode::SUCCESS),
        () = stop.requested() => Err("stopped by a second signal before the drain had ended".into()),
    }
}

async fn shut_down(edge: &Edge, agent: &Arc<Agent>, serving_for: Duration) {
    tracing::info!(?serving_for, "shutting down");
    edge.announce_shutdown().await;
    sleep(serving_for).await;
    edge.drain(LONGEST_CALL, || agent.in_flight()).await;
    let _ = timeout(EVENTS_TIME, agent.finish()).await;
    tracing::info!("stopped");
}
