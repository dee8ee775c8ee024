//! The command line.
//!
//! Each command turns its flags into plain settings and passes them to the code that does the work.
//! A command that fails prints one line and exits with 1. A mistake in the flags exits with 2.

#[cfg(feature = "production")]
mod agent;
mod certs;
mod check;
mod demo;
mod explain;
mod flags;
#[cfg(feature = "production")]
mod reap;
mod replay;
pub mod serve;
#[cfg(feature = "production")]
mod setup;
mod simulate;
mod source;
mod token;

use std::process::ExitCode;

use allocgate_server::edge::Workers;
use allocgate_telemetry::Logging;
use clap::{Parser, Subcommand, error::ErrorKind};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;

/// Any command's error. It is printed as one line.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

const USAGE_ERROR: u8 = 2;

/// One mTLS endpoint that gets a game server from any of your Agones clusters.
#[derive(Parser)]
#[command(name = "allocgate", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// error, warn, info or debug, in any letter case.
    #[arg(long, env, global = true, default_value = "info", value_parser = flags::log_level)]
    log_level: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gateway and three simulated clusters on this machine, with no set-up.
    Demo(demo::DemoArgs),
    /// Run the gateway.
    Serve(Box<serve::ServeArgs>),
    /// Serve Agones's allocation API from inside one cluster, with exact answers.
    #[cfg(feature = "production")]
    Agent(Box<agent::AgentArgs>),
    /// Delete the orphaned and released GameServers of one cluster.
    #[cfg(feature = "production")]
    Reap(reap::ReapArgs),
    /// Run one simulated Agones cluster from Fleet files.
    Simulate(Box<simulate::SimulateArgs>),
    /// Validate policies, certificates, clients and queues, as the gateway would.
    Check(Box<check::CheckArgs>),
    /// Show which clusters a request would try, and why the others are left out.
    Explain(Box<explain::ExplainArgs>),
    /// Show what the scaling webhook would have done with past calls.
    Replay(Box<replay::ReplayArgs>),
    /// Make certificates for development.
    Certs(certs::CertsArgs),
    /// Make a static bearer token, and its entry for the clients file.
    Token(token::TokenArgs),
    /// Make a Helm release's Secrets in its cluster. The chart runs this.
    #[cfg(feature = "production")]
    Setup(setup::SetupArgs),
    /// Left out of this build, as are `agent` and `setup`: all need Kubernetes.
    #[cfg(not(feature = "production"))]
    #[command(aliases = ["agent", "setup"])]
    Reap {
        #[arg(hide = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
}

/// Runs the `allocgate` command with this process's arguments.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error),
    };
    let logging = match Logging::start(cli.log_level) {
        Ok(logging) => logging,
        Err(error) => {
            eprintln!("error: cannot start the log: {error}");
            return ExitCode::FAILURE;
        }
    };
    execute(cli.command).unwrap_or_else(|error| {
        logging.end_with(&format!("error: {}", one_line(&error.to_string())));
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> Result<ExitCode, Error> {
    let runtime = Workers::runtime()?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(*args).await,
            #[cfg(feature = "production")]
            Command::Agent(args) => agent::run(*args).await,
            #[cfg(feature = "production")]
            Command::Reap(args) => reap::run(args).await,
            Command::Simulate(args) => simulate::run(*args).await,
            Command::Check(args) => check::run(*args).await,
            Command::Explain(args) => explain::run(*args).await,
            Command::Replay(args) => replay::run(*args),
            Command::Certs(args) => certs::run(args).await,
            Command::Token(args) => token::run(args),
            #[cfg(feature = "production")]
            Command::Setup(args) => setup::run(args).await,
            #[cfg(not(feature = "production"))]
            Command::Reap { .. } => Err(crate::app::NO_KUBERNETES.into()),
        }
    });
    // A DNS query that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// clap's message and its tip, without the usage text after them.
fn usage_error(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let is_usage =
        |part: &&str| part.starts_with("Usage:") || part.starts_with("For more information");
    let parts: Vec<_> = text
        .split("\n\n")
        .filter(|part| !is_usage(part))
        .map(one_line)
        .collect();
    eprintln!("{}", parts.join("; "));
    ExitCode::from(USAGE_ERROR)
}

fn one_line(text: &str) -> String {
    text.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}

/// SIGTERM and Ctrl-C. Make it before starting up, so that an early signal is not lost.
pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Operators send SIGHUP to reload a proxy. Left alone, it would end the process without a drain.
fn survive_hangups() -> std::io::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tracing::info!("SIGHUP is ignored: files reload by themselves");
        }
    });
    Ok(())
}
