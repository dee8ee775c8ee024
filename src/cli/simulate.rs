//! `allocgate simulate`: one simulated Agones cluster, run from `Fleet` files.

use std::{
    net::TcpListener,
    num::NonZeroU16,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use allocgate_api::{agones_code, parse_duration};
use allocgate_config::reload::{self, watch::Watch};
use allocgate_model::ClusterSettings;
use allocgate_net::listener::{JSON, Page, bind, line, page, serve_pages};
use allocgate_simulator::{Fault, FleetFolder, Simulator, SimulatorSettings};
use allocgate_telemetry::ConfigHealth;
use http::{Method, StatusCode};

use super::{
    Error, Stop,
    flags::{self, BindAddress, Port, Switch},
};

#[derive(clap::Args)]
pub struct SimulateArgs {
    /// Port for gRPC and REST.
    #[arg(long, env, default_value = "8443")]
    port: u16,
    /// Plain HTTP port for /gameservers, /fleets, /live and /ready. -1: off.
    #[arg(long, env, default_value = "8080", value_parser = flags::port, allow_negative_numbers = true)]
    admin_port: Port,
    /// IP address for both ports.
    #[arg(long, env, default_value = "all", value_parser = flags::bind_address)]
    bind_address: BindAddress,
    /// Folder of Agones Fleet and FleetAutoscaler files, reloaded live.
    #[arg(long, env, default_value = "fleets")]
    fleet_dir: PathBuf,
    /// Folder with the allocator's tls.crt and tls.key.
    #[arg(long, env, default_value = "certs/tls")]
    tls_dir: PathBuf,
    /// Folder of CAs, or callers' own self-signed certificates, as *.crt and *.pem.
    #[arg(long, env, default_value = "certs/client-ca")]
    client_ca_dir: PathBuf,

    /// Starts each node's name.
    #[arg(long, env, default_value = "sim")]
    cluster_name: String,
    /// Nodes at the start. One is added whenever all are full.
    #[arg(long, env, default_value = "3")]
    nodes: u16,
    /// What a node holds.
    #[arg(long, env, default_value = "100")]
    servers_per_node: NonZeroU16,
    /// How long a new server takes to be Ready. The first replicas start Ready.
    #[arg(long, env, default_value = "0s", value_parser = parse_duration)]
    startup_delay: Duration,
    /// From a server's first allocation to its shutdown. Without it, matches never end.
    #[arg(long, env, value_parser = parse_duration)]
    match_length: Option<Duration>,
    /// From the label allocgate.dev/attempt=orphaned to the server's shutdown.
    #[arg(long, env, default_value = "5s", value_parser = parse_duration)]
    orphan_grace: Duration,
    /// Serve calls as `allocgate agent` does, in place of Agones's allocator.
    #[arg(long, env, switch = false)]
    agent: bool,
    /// Calls wait for the next batch, which runs this often. Agones's default is 500ms.
    #[arg(long, env, default_value = "0s", value_parser = parse_duration)]
    batch_delay: Duration,
    /// Allocate for callers that left before their batch ran, as Agones did up to 1.56.
    #[arg(long, env, switch = false)]
    ignore_cancellation: bool,
    /// The percentage of calls that fail with Agones's usual contention error.
    #[arg(long, env, default_value = "0", value_parser = clap::value_parser!(u8).range(..=100))]
    contention_percent: u8,
    /// Status when there is no server.
    #[arg(long, env, default_value = "429", value_parser = agones_status)]
    http_unallocated_status_code: u16,
}

fn agones_status(text: &str) -> Result<u16, &'static str> {
    let status = text.parse::<StatusCode>().ok();
    let known = status.filter(|status| agones_code(*status).is_some());
    known
        .map(u16::from)
        .ok_or("expected 200, 400, 401, 403, 404, 409, 429, 499, 500, 501, 503 or 504")
}

pub async fn run(args: SimulateArgs) -> Result<ExitCode, Error> {
    let mut stop = Stop::listen()?;
    let bind = |flag, port| bind(flag, args.bind_address.0, port);
    let listener = bind("--port", args.port)?.into_std()?;
    let admin = args
        .admin_port
        .0
        .map(|port| bind("--admin-port", port))
        .transpose()?;
    let settings = SimulatorSettings {
        agent: args.agent,
        batch_delay: args.batch_delay,
        ignore_cancellation: args.ignore_cancellation,
        unallocated_status: args.http_unallocated_status_code,
        cluster: ClusterSettings {
            name: args.cluster_name,
            nodes: args.nodes.into(),
            servers_per_node: args.servers_per_node.get().into(),
            startup_delay: args.startup_delay,
            match_length: args.match_length,
            orphan_grace: Some(args.orphan_grace),
        },
        ..SimulatorSettings::default()
    };
    let simulation = Simulation::start(
        listener,
        settings,
        &args.fleet_dir,
        &args.tls_dir,
        &args.client_ca_dir,
    )?;
    let contention = f64::from(args.contention_percent) / 100.0;
    let faults = vec![Fault::update_conflict()];
    simulation
        .simulator
        .fail_randomly(fastrand::u64(..), contention, faults);

    let address = simulation.simulator.address();
    let admin_address = admin.as_ref().map(|admin| admin.local_addr()).transpose()?;
    let admin_address = admin_address.map(tracing::field::display);
    tracing::info!(grpc = %address, http = %address, admin = admin_address, "listening");
    if let Some(admin) = admin {
        let simulator = simulation.simulator.clone();
        tokio::spawn(serve_pages(admin, move |method, path| {
            match (method, path) {
                (&Method::GET | &Method::HEAD, "/gameservers") => json_page(simulator.listing()),
                (&Method::GET | &Method::HEAD, "/fleets") => json_page(simulator.fleet_listing()),
                (&Method::GET | &Method::HEAD, "/live" | "/ready") => line(StatusCode::OK, "ok"),
                _ => line(
                    StatusCode::NOT_FOUND,
                    "GET /gameservers, /fleets, /live or /ready",
                ),
            }
        }));
    }
    stop.requested().await;
    Ok(ExitCode::SUCCESS)
}

pub fn json_page(listing: serde_json::Value) -> Page {
    page(StatusCode::OK, JSON, format!("{listing:#}\n"))
}

/// A simulated cluster that follows its fleet and certificate folders.
pub struct Simulation {
    pub simulator: Arc<Simulator>,
    _watches: [Watch; 2],
}

impl Simulation {
    pub fn start(
        listener: TcpListener,
        settings: SimulatorSettings,
        fleet_dir: &Path,
        tls_dir: &Path,
        client_ca_dir: &Path,
    ) -> Result<Self, Error> {
        let (folder, fleets) = FleetFolder::open(fleet_dir)?;
        // Reloads are logged; the simulator exports no metrics.
        let health = ConfigHealth::new(&prometheus::Registry::new());
        let (tls, tls_watch) = reload::listener::start(tls_dir, Some(client_ca_dir), true, health)?;
        let simulator = Arc::new(Simulator::start(
            listener,
            SimulatorSettings { fleets, ..settings },
            tls,
        )?);
        let follower = simulator.clone();
        let fleet_watch = folder.watch(move |fleets| follower.set_fleets(fleets));
        Ok(Self {
            simulator,
            _watches: [tls_watch, fleet_watch],
        })
    }
}
