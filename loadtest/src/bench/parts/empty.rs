//! What remembering "no server" saves when the preferred clusters are full.

use std::{num::NonZeroU32, time::Duration};

use super::{Bench, attempts_per_call, p50, p99};
use crate::{
    backend::Behavior,
    bench::{
        gateway::{Gateway, Policy},
        report::{
            Cell::{Median, Spread},
            Section,
        },
        rig::{self, MAIN_SHAPE, flawless},
        samples::Samples,
    },
    error::Result,
    generator::{Bound, Generator, Plan, Protocol},
};

const ALLOCATOR_DELAY: Duration = Duration::from_millis(300);
const RATE: NonZeroU32 = NonZeroU32::new(100).unwrap();
/// Long enough for the gateway's memory, one second by default, to need renewing twice.
const SHORTEST_RUN: Duration = Duration::from_secs(3);

pub async fn full_clusters_first(bench: &Bench) -> Result<Section> {
    let rig = &bench.rig;
    let delay = ALLOCATOR_DELAY;
    let first = rig.backend(Behavior { empty: true, delay }).await?;
    let second = rig.backend(Behavior { empty: true, delay }).await?;
    let empty = false;
    let free = rig.backend(Behavior { empty, delay }).await?;
    let policies = [
        Policy::new("full-1", 1, &first.port),
        Policy::new("full-2", 2, &second.port),
        Policy::new("free", 3, &free.port),
    ];
    let plan = Plan::fixed_rate(RATE, Bound::Time(bench.duration.max(SHORTEST_RUN)));
    let call = rig::call(Protocol::Grpc);
    let run = async || {
        let gateway = Gateway::start(rig, &policies).await?;
        let mut direct = Generator::connect(&rig.target(&free.port), &call, MAIN_SHAPE).await?;
        let mut routed = Generator::connect(&rig.target(&gateway.port), &call, MAIN_SHAPE).await?;
        let (direct, routed) = tokio::join!(direct.run(plan), routed.run(plan));
        Ok([flawless("direct", direct)?, flawless("allocgate", routed)?])
    };
    let rounds = bench.each_round(run).await?;

    let note = format!(
        "{RATE} calls/s to a gateway that has just started. Every cluster answers in {delay:?}."
    );
    let columns = ["", "p50, ms", "p99, ms", "Attempts a call"];
    let mut section = Section::new("Two full clusters ahead of a free one", note, &columns);
    let mut row = |index: usize, name| {
        let [p50, p99, attempts] = [p50, p99, attempts_per_call]
            .map(|figure| Samples::of(&rounds, |round| figure(&round[index])));
        let cells = [Spread(&p50, 0), Spread(&p99, 0), Median(&attempts, 2)];
        section.row(name, &cells);
        p50
    };
    let direct = row(0, "Straight to the free cluster");
    let routed = row(1, "Through allocgate");
    section.row(
        "Through allocgate, × straight",
        &[Spread(&routed.over(&direct), 2)],
    );
    Ok(section)
}
