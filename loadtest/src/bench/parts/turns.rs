//! One round of the main load, given to the subjects in short turns.
//!
//! A shared machine's speed can halve from one second to the next. With turns much shorter than
//! that, every subject meets the same machine, and the ratios between them hold.

use std::time::Duration;

use super::Bench;
use crate::{
    bench::{
        procfs,
        rig::MAIN_SHAPE,
        subject::{Subject, Usage},
    },
    error::Result,
    generator::{Bound, Plan},
};

/// Thousands of calls, so that starting and stopping the load costs little.
const TURN: Duration = Duration::from_millis(100);

/// Each subject's usage and its peak memory in MiB.
pub async fn round(bench: &Bench, subjects: &[Subject]) -> Result<Vec<(Usage, f64)>> {
    let mut loaded = Vec::new();
    for subject in subjects {
        let running = subject.start(&bench.rig).await?;
        let generator = running.warmed_up(MAIN_SHAPE).await?;
        loaded.push((running, generator, Usage::default()));
    }
    // Read around all the turns, because one turn is only a few of /proc's ticks.
    let before = loaded
        .iter()
        .map(|(running, ..)| procfs::cpu(running.pid()));
    let before = before.collect::<Result<Vec<_>>>()?;

    let turns = bench.duration.div_duration_f64(TURN).ceil().max(1.0) as u32;
    let mut order = Vec::from_iter(0..loaded.len());
    for _ in 0..turns {
        fastrand::shuffle(&mut order);
        for &index in &order {
            let (running, generator, usage) = &mut loaded[index];
            let plan = Plan::closed_loop(Bound::Time(bench.duration / turns));
            let turn = running.measure(generator, plan).await?.usage;
            usage.calls += turn.calls;
            usage.seconds += turn.seconds;
        }
    }

    let mut results = Vec::new();
    for ((running, _, mut usage), before) in loaded.into_iter().zip(before) {
        usage.cpu = procfs::cpu(running.pid())? - before;
        results.push((usage, procfs::peak_resident_mib(running.pid())?));
    }
    Ok(results)
}
