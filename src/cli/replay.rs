//! `allocgate replay`: what the scaling webhook would have done with past calls.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use allocgate_api::parse_duration;
use allocgate_replay::{
    DateOrder, DecimalMark, Format, Progress, Report, Scheduling, Selection, Settings,
};
use clap::value_parser;

use super::{Error, USAGE_ERROR, flags::Switch};

const QUERY: &str = "The webhook's query";
const CLUSTER: &str = "The cluster and the callers";
const FILE: &str = "The file";

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// An access log, or a CSV with a start time for each match; - for standard input
    file: PathBuf,

    /// Print JSON
    #[arg(long, switch = false)]
    json: bool,

    /// Also draw a chart into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// How long a new server takes to be Ready
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "DURATION", help_heading = QUERY)]
    startup: Duration,

    /// The share of calls that should find a server Ready [default: the webhook's]
    #[arg(long, value_name = "SHARE", help_heading = QUERY)]
    at_once: Option<f64>,

    /// The most servers in each fleet [default: no limit]
    #[arg(long, value_name = "N", help_heading = QUERY)]
    max: Option<u32>,

    /// The fewest servers in each fleet
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = QUERY)]
    min: u32,

    /// Spare servers kept with no demand at all
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = QUERY)]
    buffer: u32,

    /// Calls are players, and this many share a server
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N", help_heading = QUERY)]
    seats: Option<u32>,

    /// The time between the FleetAutoscaler's reviews
    #[arg(long, default_value = "30s", value_parser = sync, value_name = "DURATION", help_heading = CLUSTER)]
    sync: Duration,

    /// The Fleet's scheduling: Packed or Distributed
    #[arg(long, default_value = "Packed", value_parser = scheduling, value_name = "STRATEGY", help_heading = CLUSTER)]
    scheduling: Scheduling,

    /// How long a call waits for a server [default: ten start-ups and syncs]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION", help_heading = CLUSTER)]
    wait: Option<Duration>,

    /// How long a match lasts, where the file does not say
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION", help_heading = CLUSTER)]
    duration: Duration,

    /// Replay only this region
    #[arg(long, value_name = "NAME", help_heading = FILE)]
    region: Option<String>,

    /// Replay the calls from this time on, such as 2026-03-02, '2026-03-02 18:00' or 24h
    #[arg(long, value_name = "TIME", help_heading = FILE)]
    from: Option<String>,

    /// Replay the calls before this time
    #[arg(long, value_name = "TIME", help_heading = FILE)]
    to: Option<String>,

    /// The column of start times: its name, or its number from 1
    #[arg(long, value_name = "COLUMN", help_heading = FILE)]
    start_column: Option<String>,

    /// The column of durations, or none
    #[arg(long, value_name = "COLUMN", help_heading = FILE)]
    duration_column: Option<String>,

    /// The column of end times, or none
    #[arg(long, conflicts_with = "duration_column", value_name = "COLUMN", help_heading = FILE)]
    end_column: Option<String>,

    /// The column of regions, or none. For a log: cluster or namespace
    #[arg(long, value_name = "COLUMN", help_heading = FILE)]
    region_column: Option<String>,

    /// How to read 01/02/2026, where the file does not show it: dmy or mdy
    #[arg(long, value_parser = date_order, value_name = "ORDER", help_heading = FILE)]
    date_order: Option<DateOrder>,

    /// How to read 1,500, where the file does not show it: point or comma
    #[arg(long, value_parser = decimal_mark, value_name = "MARK", help_heading = FILE)]
    decimal_mark: Option<DecimalMark>,

    /// Take each logged call that got no server for a match, as when callers never retry
    #[arg(long, switch = false, help_heading = FILE)]
    count_unserved: bool,
}

pub fn run(args: ReplayArgs) -> Result<ExitCode, Error> {
    let settings = Settings {
        max: args.max,
        min: args.min,
        buffer: args.buffer,
        startup: args.startup,
        at_once: args.at_once,
        seats: args.seats,
        sync: args.sync,
        scheduling: args.scheduling,
        wait: args.wait.unwrap_or(10 * (args.startup + args.sync)),
    };
    if let Err(cause) = settings.check() {
        eprintln!("error: the webhook would refuse these flags: {cause}");
        return Ok(ExitCode::from(USAGE_ERROR));
    }
    let format = Format {
        start_column: args.start_column,
        duration_column: args.duration_column,
        end_column: args.end_column,
        region_column: args.region_column,
        date_order: args.date_order,
        decimal_mark: args.decimal_mark,
        duration: args.duration,
        count_unserved: args.count_unserved,
        calls_are_players: args.seats.is_some(),
    };
    let selection = Selection {
        region: args.region,
        from: args.from,
        to: args.to,
    };
    let report = replay(&args.file, &format, &selection, &settings)
        .map_err(|cause| format!("{}: {cause}", args.file.display()))?;
    if let Some(path) = &args.svg {
        fs::write(path, report.svg())
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report.to_string(),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn replay(
    path: &Path,
    format: &Format,
    selection: &Selection,
    settings: &Settings,
) -> Result<Report, Error> {
    let file: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let progress = &mut Progress::start();
    let mut calls = allocgate_replay::read(file, format, progress)?;
    calls.select(selection, format)?;
    Ok(allocgate_replay::replay(calls, settings, progress)?)
}

fn sync(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        sync if sync >= Duration::from_secs(1) => Ok(sync),
        _ => Err("Agones syncs once a second at most".into()),
    }
}

fn scheduling(text: &str) -> Result<Scheduling, &'static str> {
    match &*text.to_lowercase() {
        "packed" => Ok(Scheduling::Packed),
        "distributed" => Ok(Scheduling::Distributed),
        _ => Err("expected Packed or Distributed"),
    }
}

fn date_order(text: &str) -> Result<DateOrder, &'static str> {
    match &*text.to_lowercase() {
        "dmy" => Ok(DateOrder::DayFirst),
        "mdy" => Ok(DateOrder::MonthFirst),
        _ => Err("expected dmy or mdy"),
    }
}

fn decimal_mark(text: &str) -> Result<DecimalMark, &'static str> {
    match &*text.to_lowercase() {
        "point" | "." => Ok(DecimalMark::Point),
        "comma" | "," => Ok(DecimalMark::Comma),
        _ => Err("expected point or comma"),
    }
}
