//! What a proxy adds to a call at a fixed rate.

use std::num::NonZeroU32;

use super::{Bench, p50, p99};
use crate::{
    bench::{
        report::{
            Cell::{Median, Spread},
            Limit, Section,
        },
        rig::MAIN_SHAPE,
        samples::Samples,
        subject::{Measured, Proxy, Subject},
    },
    error::Result,
    generator::{Bound, Plan},
};

const RATE: NonZeroU32 = NonZeroU32::new(5000).unwrap();

pub async fn added(bench: &Bench) -> Result<Section> {
    let mut subjects = vec![Subject::grpc("no proxy", Proxy::None)];
    subjects.extend(Subject::grpc_proxies(&bench.rig));
    let plan = Plan::fixed_rate(RATE, Bound::Time(bench.duration));
    let run = async |subject: &Subject| {
        let running = subject.start(&bench.rig).await?;
        let mut generator = running.warmed_up(MAIN_SHAPE).await?;
        running.measure(&mut generator, plan).await
    };
    let results = bench.interleave(&subjects, run).await?;

    let percentiles = |rounds: &[Measured]| {
        [p50, p99].map(|at| Samples::of(rounds, |run| at(&run.summary) * 1000.0))
    };
    let [direct_p50, direct_p99] = percentiles(&results[0]);
    let note = format!(
        "gRPC at a fixed {RATE} calls/s, less the same round without a proxy: p50 {} µs, p99 {} µs.",
        direct_p50.spread(0),
        direct_p99.spread(0),
    );
    let columns = [
        "",
        "Added p50, µs",
        "Added p99, µs",
        "Calls/s",
        "CPU, µs a call",
    ];
    let mut section = Section::new("Added latency", note, &columns);
    for (subject, rounds) in subjects.iter().zip(&results).skip(1) {
        let [p50, p99] = percentiles(rounds);
        let cells = [
            Spread(&p50.minus(&direct_p50), 0),
            Spread(&p99.minus(&direct_p99), 0),
            Median(&Samples::of(rounds, |run| run.summary.calls_per_second), 0),
            Median(
                &Samples::of(rounds, |run| run.usage.microseconds_per_call()),
                0,
            ),
        ];
        section.row(&subject.name, &cells);
    }
    // A run that falls behind measures its own queue, not the proxy.
    let rates = results
        .iter()
        .map(|rounds| Samples::of(rounds, |run| run.summary.calls_per_second).median());
    let held = 100.0 * rates.fold(f64::INFINITY, f64::min) / f64::from(RATE.get());
    let what = "Share of the fixed rate kept up, by the slowest proxy";
    section.target(what, held, Limit::AtLeast(98.0), "%");
    section.keep("no proxy: p50, µs", direct_p50);
    section.keep("no proxy: p99, µs", direct_p99);
    Ok(section)
}
