//! `compare`: runs the chosen parts and prints one report.

use std::{fs, num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Duration};

use clap::ValueEnum;

use super::{
    parts::{
        Bench, cpu, empty, failover, features, fleets, h2load, handshakes, latency, memory, reload,
        threads,
    },
    peers::Peer,
    report::{OutputArgs, Report, Section},
    rig::{Rig, RigArgs},
};
use crate::{
    cli::parse_duration,
    error::{Error, Result},
};

#[derive(clap::Args)]
pub struct CompareArgs {
    #[command(flatten)]
    rig: RigArgs,
    /// The parts to run, separated by commas [default: all]
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        value_name = "PARTS"
    )]
    only: Vec<Part>,
    /// The length of one run
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// How many times each run is repeated
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// A second allocgate program, such as the last release. It adds the baseline part
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// CPU per call and peak memory, beside HAProxy and nginx
    Cpu,
    /// CPU per call beside HAProxy, under h2load and under our generator
    H2load,
    /// CPU per plain and per keyed call, beside the program that --baseline names
    Baseline,
    /// Added latency at 5,000 calls a second
    Latency,
    /// CPU per call with 1,000 policies and with 3
    Policies,
    /// CPU per call with a bearer token and with mTLS
    Tokens,
    /// CPU per call with one queue and with 1,000
    Queues,
    /// CPU, added latency and Redis commands of a call with an idempotency key
    Keys,
    /// Time to reload 10,000 policies
    Reload,
    /// Memory with 10,000 calls waiting
    Waiting,
    /// Memory per idle connection
    Idle,
    /// Full mTLS handshakes a second
    Handshakes,
    /// How the work spreads over threads, unpinned
    Threads,
    /// A refusing cluster, one known to be down, and one killed under load
    Failover,
    /// Two full clusters ahead of a free one
    Empty,
    /// The scaling webhook with up to 4,096 fleets, alone and with replicas
    Fleets,
}

impl Part {
    fn uses_peers(self) -> bool {
        matches!(
            self,
            Self::Cpu | Self::H2load | Self::Latency | Self::Idle | Self::Handshakes
        )
    }

    async fn run(self, bench: &Bench) -> Result<Vec<Section>> {
        Ok(match self {
            Self::Cpu => vec![cpu::proxies(bench).await?],
            Self::H2load => vec![h2load::both_clients(bench).await?],
            Self::Baseline => cpu::baseline(bench).await?,
            Self::Latency => vec![latency::added(bench).await?],
            Self::Policies => vec![cpu::policies(bench).await?],
            Self::Tokens => vec![features::tokens(bench).await?],
            Self::Queues => vec![features::queues(bench).await?],
            Self::Keys => features::keys(bench).await?,
            Self::Reload => vec![reload::many_policies(bench).await?],
            Self::Waiting => vec![memory::waiting_calls(bench).await?],
            Self::Idle => vec![memory::idle_connections(bench).await?],
            Self::Handshakes => vec![handshakes::full(bench).await?],
            Self::Threads => vec![threads::spread(bench).await?],
            Self::Failover => vec![
                failover::dead_cluster(bench).await?,
                failover::kill_under_load(bench).await?,
            ],
            Self::Empty => vec![empty::full_clusters_first(bench).await?],
            Self::Fleets => fleets::many(bench).await?,
        })
    }
}

pub async fn compare(args: CompareArgs) -> Result<ExitCode> {
    let parts: Vec<_> = (Part::value_variants().iter())
        .filter(|part| {
            args.only.contains(part)
                || match part {
                    Part::Baseline => args.baseline.is_some(),
                    _ => args.only.is_empty(),
                }
        })
        .collect();
    // First, so that a missing program is reported before the gateway is built.
    let mut peer_versions = Vec::new();
    if parts.iter().any(|part| part.uses_peers()) {
        for peer in Peer::ALL {
            peer_versions.push(peer.version()?);
        }
    }
    if parts.contains(&&Part::H2load) {
        h2load::program()?;
    }
    let baseline = (args.baseline)
        .map(|path| fs::canonicalize(&path).map_err(Error::in_file(path)))
        .transpose()?;
    let bench = Bench {
        rig: Rig::new(args.rig).await?,
        duration: args.duration,
        rounds: args.rounds.get(),
        baseline,
    };

    let mut setup = bench.rig.describe()?;
    setup.extend(peer_versions);
    setup.push(format!(
        "Rounds: {}, of {:?} a run. Figures are medians; brackets hold the lowest and highest round",
        bench.rounds, bench.duration
    ));
    let mut report = Report::begin(setup);
    for part in parts {
        let value = part.to_possible_value().expect("no part is skipped");
        eprintln!("measuring: {}", value.get_name());
        match part.run(&bench).await {
            Ok(sections) => sections.into_iter().for_each(|section| report.add(section)),
            Err(error) => report.add(Section::failed(value.get_name(), &error)),
        }
    }
    report.finish(&args.output)
}
