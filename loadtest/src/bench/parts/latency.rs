//! What a proxy adds to a call at a fixed rate.

use std::num::NonZeroU32;

use super::{Bench, p50, p99};
use crate::{
    bench::{
        report::{
            Cell::{Median, Spread},
            Section,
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
        "gRPC at a fixed {RATE} calls/s, less the same round without a proxy: p50 {} µs, p99 {} µs. \
         A proxy whose calls/s is lower fell behind, and its figures measure the queue.",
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
    section.keep("no proxy: p50, µs", direct_p50);
    section.keep("no proxy: p99, µs", direct_p99);
    Ok(section)
}
