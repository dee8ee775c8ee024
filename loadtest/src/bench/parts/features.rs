//! What a token, a queue and an idempotency key add to a plain mTLS call.

use std::num::NonZeroU32;

use super::{Bench, cpu, p50, p99};
use crate::{
    bench::{
        feature::Feature,
        redis::Work,
        report::{
            Cell::{Median, Spread},
            Section,
        },
        rig::MAIN_SHAPE,
        samples::Samples,
        subject::Subject,
    },
    error::Result,
    generator::{Bound, Plan, Protocol},
};

/// Well within what Redis can do on a core that it shares with the load.
const RATE: NonZeroU32 = NonZeroU32::new(1000).unwrap();

fn subject(bench: &Bench, name: &str, feature: Option<Feature>) -> Subject {
    Subject {
        name: name.into(),
        mtls: !matches!(feature, Some(Feature::Jwt | Feature::StaticToken)),
        feature,
        ..Subject::allocgate(&bench.rig, Protocol::Grpc)
    }
}

pub async fn tokens(bench: &Bench) -> Result<Section> {
    let subjects = [
        subject(bench, "mTLS", None),
        subject(bench, "a static token", Some(Feature::StaticToken)),
        subject(bench, "a JWT seen before", Some(Feature::Jwt)),
        subject(
            bench,
            "mTLS, and a JWT that is ignored",
            Some(Feature::IgnoredJwt),
        ),
    ];
    let note = "The main gRPC load. The generator sends the whole token with every call, as HPACK lets it; the last row is the cost of receiving it.";
    let (section, _) = cpu::table(bench, "Tokens", note, "× mTLS", &subjects).await?;
    Ok(section)
}

pub async fn queues(bench: &Bench) -> Result<Section> {
    let with = |name, count, waits| subject(bench, name, Some(Feature::Queues { count, waits }));
    let note = "The main gRPC load. The queue draws one of two versions.";
    let subjects = [
        subject(bench, "no queue", None),
        with("one queue", 1, false),
        with("the last of 1,000 queues", 1000, false),
        subject(bench, "allocgate-wait from the caller", Some(Feature::Wait)),
        with("one queue that also sets allocgate-wait", 1, true),
    ];
    let (section, _) = cpu::table(bench, "Queues", note, "× no queue", &subjects).await?;
    Ok(section)
}

pub async fn keys(bench: &Bench) -> Result<Vec<Section>> {
    let subjects = [
        subject(bench, "no key", None),
        subject(bench, "a key in memory", Some(Feature::KeyInMemory)),
        subject(bench, "a key in Redis", Some(Feature::KeyInRedis)),
    ];
    let note =
        "The main gRPC load, with a new key for each call. Redis shares the generator's cores.";
    let (costs, _) = cpu::table(bench, "Keyed calls", note, "× no key", &subjects).await?;
    Ok(vec![costs, at_a_fixed_rate(bench, &subjects).await?])
}

async fn at_a_fixed_rate(bench: &Bench, subjects: &[Subject]) -> Result<Section> {
    let plan = Plan::fixed_rate(RATE, Bound::Time(bench.duration));
    let run = async |subject: &Subject| {
        let running = subject.start(&bench.rig).await?;
        let mut generator = running.warmed_up(MAIN_SHAPE).await?;
        let work = async || match &running.redis {
            Some(redis) => redis.work().await,
            None => Ok(Work::default()),
        };
        let before = work().await?;
        let summary = running.measure(&mut generator, plan).await?.summary;
        Ok((summary, before, work().await?))
    };
    let results = bench.interleave(subjects, run).await?;

    let note = format!("gRPC at a fixed {RATE} calls/s, less the same round with no key.");
    let columns = [
        "",
        "Added p50, µs",
        "Added p99, µs",
        "Calls/s",
        "Redis round trips a call",
        "Redis commands a call",
        "Redis CPU, µs a call",
    ];
    let mut section = Section::new("Keyed calls' added latency", note, &columns);
    for (subject, rounds) in subjects.iter().zip(&results).skip(1) {
        let [p50, p99] = [p50, p99].map(|at| {
            let micros =
                |rounds| Samples::of(rounds, |(run, _, _): &(_, Work, Work)| at(run) * 1000.0);
            micros(rounds).minus(&micros(&results[0]))
        });
        let per_call = |figure: fn(&Work) -> f64| {
            Samples::of(rounds, |(run, before, after)| {
                (figure(after) - figure(before)) / run.calls as f64
            })
        };
        let cells = [
            Spread(&p50, 0),
            Spread(&p99, 0),
            Median(&Samples::of(rounds, |(run, ..)| run.calls_per_second), 0),
            Median(&per_call(|work| work.scripts), 1),
            Median(&per_call(|work| work.commands), 1),
            Median(&per_call(|work| work.cpu_seconds * 1e6), 0),
        ];
        section.row(&subject.name, &cells);
    }
    Ok(section)
}
