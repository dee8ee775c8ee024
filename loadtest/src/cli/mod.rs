//! The command line. Results go to stdout; warnings and progress go to stderr.

mod backend;
mod run;

use std::{io, process::ExitCode, time::Duration};

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    bench,
    error::{Error, Result},
};

/// Load generator and benchmarks for allocgate
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Send allocations to a gateway of yours. They allocate real game servers
    Run(run::RunArgs),
    /// Measure allocgate beside HAProxy and nginx, on loopback
    Compare(bench::CompareArgs),
    /// Watch allocgate's memory under load, reloads and faults, on loopback
    Soak(bench::SoakArgs),
    /// The canned allocator that the benchmarks start
    #[command(hide = true)]
    Backend(backend::BackendArgs),
}

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    match execute(Command::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<ExitCode> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        match command {
            Command::Run(args) => run::run(args).await,
            Command::Compare(args) => until_interrupted(bench::compare(args)).await,
            Command::Soak(args) => until_interrupted(bench::soak(args)).await,
            Command::Backend(args) => backend::run(args).await,
        }
    })
}

/// Dropping a benchmark stops its processes and removes its files.
async fn until_interrupted(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    tokio::select! {
        () = interruption()? => Err(Error::Interrupted),
        result = work => result,
    }
}

/// Catches SIGINT and SIGTERM from this call on; the future ends at the first of them.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    (text.parse::<jiff::SignedDuration>().ok())
        .filter(|duration| duration.is_positive() && duration.as_hours() < 24 * 365)
        .map(|duration| duration.unsigned_abs())
        .ok_or("expected a time above zero and under a year, such as 500ms, 30s or 1m30s")
}
