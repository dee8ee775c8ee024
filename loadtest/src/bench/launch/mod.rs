//! `launch`: scaling policies side by side, on simulated clusters and the same arrivals.
//!
//! It is mostly waiting, so all the runs of a round go on at once, each with its own processes.

mod chart;
mod run;
mod scenario;
mod world;

use std::{num::NonZeroU64, process::ExitCode};

use clap::ValueEnum;
use futures_util::future::join_all;

use self::{
    run::Run,
    scenario::{BATCH, MATCH, STARTUP, Scenario, Script, WAIT},
    world::World,
};
use super::{
    process,
    report::{Cell, OutputArgs, Report, Section},
    rig::{Rig, RigArgs},
    samples::Samples,
};
use crate::error::Result;

#[derive(clap::Args)]
pub struct LaunchArgs {
    #[command(flatten)]
    rig: RigArgs,
    /// The scenarios to run, separated by commas [default: all]
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        value_name = "SCENARIOS"
    )]
    only: Vec<Scenario>,
    /// How many times to run them, for two minutes each. A round's number seeds its arrivals
    #[arg(long, default_value = "1")]
    rounds: NonZeroU64,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn launch(args: LaunchArgs) -> Result<ExitCode> {
    let scenarios = Scenario::value_variants().iter().copied();
    let chosen = |scenario: &Scenario| args.only.is_empty() || args.only.contains(scenario);
    let scripts: Vec<_> = scenarios.filter(chosen).map(|each| each.script()).collect();
    let rig = Rig::new(args.rig).await?;
    process::pin_self(&rig.all_cores)?;
    let mut report = Report::begin(vec![
        format!(
            "Servers start in {STARTUP:?}, matches last {MATCH:?}, batches run every {BATCH:?} and calls wait up to {WAIT:?}"
        ),
        format!(
            "Rounds: {}. Figures are medians; brackets hold the lowest and highest round",
            args.rounds
        ),
    ]);

    // By scenario, then by round, then by entrant.
    let mut results: Vec<Vec<_>> = scripts.iter().map(|_| Vec::new()).collect();
    for seed in 1..=args.rounds.get() {
        eprintln!("round {seed} of {}", args.rounds);
        for (rounds, round) in results.iter_mut().zip(round(&rig, &scripts, seed).await?) {
            rounds.push(round);
        }
    }
    for (script, rounds) in scripts.iter().zip(results) {
        report.add(match rounds.into_iter().collect::<Result<Vec<_>>>() {
            Ok(rounds) => section(script, &rounds),
            Err(error) => Section::failed(script.title, &error),
        });
    }
    report.finish(&args.output)
}

/// Each script's runs, in the order of its entrants.
async fn round(rig: &Rig, scripts: &[Script], seed: u64) -> Result<Vec<Result<Vec<Run>>>> {
    let mut all = Vec::new();
    for script in scripts {
        let mut runs = Vec::new();
        for &entrant in &script.entrants {
            let world = World::start(rig, script, entrant).await?;
            runs.push(world.run(rig, script, entrant, seed));
        }
        all.push(async { join_all(runs).await.into_iter().collect() });
    }
    Ok(join_all(all).await)
}

fn section(script: &Script, rounds: &[Vec<Run>]) -> Section {
    let samples = |entrant: usize, figure: fn(&Run) -> f64| {
        Samples::of(rounds, |runs| figure(&runs[entrant]))
    };
    let columns = [
        "",
        "Calls",
        "Without a server",
        "Served at once, %",
        "p95 wait, s",
        "Idle server-seconds",
    ];
    let mut section = Section::new(script.title, script.note, &columns);
    for (index, entrant) in script.entrants.iter().enumerate() {
        let cells = [
            Cell::Median(&samples(index, |run| run.calls.len() as f64), 0),
            Cell::Spread(&samples(index, Run::without_server), 0),
            Cell::Spread(&samples(index, Run::at_once_percent), 0),
            Cell::Spread(&samples(index, Run::p95_wait), 1),
            Cell::Spread(&samples(index, Run::idle_seconds), 0),
        ];
        section.row(entrant.name, &cells);
    }
    section.svg = Some(chart::svg(script, &rounds[0]));
    section
}
