//! What a dead cluster costs callers. Clusters die by SIGKILL.

use super::{Bench, attempts_per_call, p50, p99, slowest};
use crate::{
    backend::Behavior,
    bench::{
        gateway::{Gateway, Policy},
        report::{
            Cell::{Median, Spread},
            Section,
        },
        rig::{self, MAIN_SHAPE, ONE_CALL, Rig, flawless},
        samples::Samples,
    },
    error::{Error, Result},
    generator::{Bound, Call, Generator, Plan, Protocol, Summary},
};

const FIRST_CALLS: u64 = 10;
const PAIRS: usize = 300;

struct Outage {
    /// The calls right after the kill.
    first: Summary,
    /// Later single calls, taking turns with those of `healthy`.
    known: Vec<Summary>,
    /// Calls in a namespace that has only the living cluster.
    healthy: Vec<Summary>,
}

pub async fn dead_cluster(bench: &Bench) -> Result<Section> {
    let rounds = bench.each_round(async || outage(&bench.rig).await).await?;
    let typical = |calls: &[Summary]| Samples::of(calls, p50).median();
    let attempts =
        |calls: &[Summary]| calls.iter().map(attempts_per_call).sum::<f64>() / calls.len() as f64;
    let healthy = Samples::of(&rounds, |round| typical(&round.healthy));
    let first = Samples::of(&rounds, |round| slowest(&round.first));
    let known = Samples::of(&rounds, |round| typical(&round.known));

    let note = "One call at a time. The preferred cluster is killed, and its port refuses \
                connections.";
    let columns = [
        "",
        "Latency, ms",
        "Added, ms",
        "× no dead cluster",
        "Attempts a call",
    ];
    let mut section = Section::new("A dead cluster", note, &columns);
    for (name, latency, attempts) in [
        (
            "No dead cluster, median",
            &healthy,
            Samples::of(&rounds, |round| attempts(&round.healthy)),
        ),
        (
            "Just killed, slowest of the first 10 calls",
            &first,
            Samples::of(&rounds, |round| attempts_per_call(&round.first)),
        ),
        (
            "Known to be down, median",
            &known,
            Samples::of(&rounds, |round| attempts(&round.known)),
        ),
    ] {
        let (added, ratio) = (latency.minus(&healthy), latency.over(&healthy));
        let cells = [
            Spread(latency, 3),
            Spread(&added, 3),
            Spread(&ratio, 2),
            Median(&attempts, 2),
        ];
        section.row(name, &cells);
    }
    Ok(section)
}

async fn outage(rig: &Rig) -> Result<Outage> {
    let mut doomed = rig.backend(Behavior::default()).await?;
    let living = rig.backend(Behavior::default()).await?;
    let namespace = "healthy";
    let policies = [
        Policy::new("doomed", 1, &doomed.port),
        Policy::new("living", 2, &living.port),
        Policy {
            namespace,
            ..Policy::new("living", 1, &living.port)
        },
    ];
    let gateway = Gateway::start(rig, &policies).await?;
    let (target, call) = (rig.target(&gateway.port), rig::call(Protocol::Grpc));
    let mut affected = Generator::connect(&target, &call, ONE_CALL).await?;
    let call = Call {
        namespace: namespace.into(),
        ..call
    };
    let mut control = Generator::connect(&target, &call, ONE_CALL).await?;

    calls(&mut control, 100, "living").await?;
    calls(&mut affected, 100, "doomed").await?;
    doomed.process.kill();
    let first = calls(&mut affected, FIRST_CALLS, "living").await?;
    let (mut known, mut healthy) = (Vec::new(), Vec::new());
    for _ in 0..PAIRS {
        known.push(calls(&mut affected, 1, "living").await?);
        healthy.push(calls(&mut control, 1, "living").await?);
    }
    Ok(Outage {
        first,
        known,
        healthy,
    })
}

/// Makes calls, of which `cluster` must serve some for the scene to be the intended one.
async fn calls(generator: &mut Generator, count: u64, cluster: &str) -> Result<Summary> {
    let plan = Plan::closed_loop(Bound::Calls(count));
    let summary = flawless("around a kill", generator.run(plan).await)?;
    served(&summary, cluster)?;
    Ok(summary)
}

fn served(summary: &Summary, cluster: &str) -> Result<f64> {
    let calls = summary.by_cluster.get(cluster).map(|&calls| calls as f64);
    calls.ok_or_else(|| Error::InvalidRun(format!("the cluster \"{cluster}\" served no call")))
}

pub async fn kill_under_load(bench: &Bench) -> Result<Section> {
    let rig = &bench.rig;
    let run = async || {
        let (mut backends, mut policies) = (Vec::new(), Vec::new());
        for cluster in ["doomed", "second", "third"] {
            let backend = rig.backend(Behavior::default()).await?;
            policies.push(Policy::new(cluster, 1, &backend.port));
            backends.push(backend);
        }
        let gateway = Gateway::start(rig, &policies).await?;
        let (target, call) = (rig.target(&gateway.port), rig::call(Protocol::Grpc));
        let mut generator = Generator::connect(&target, &call, MAIN_SHAPE).await?;
        calls(&mut generator, 500, "doomed").await?;
        let kill = async {
            tokio::time::sleep(bench.duration / 2).await;
            backends[0].process.kill();
        };
        let (summary, ()) = tokio::join!(generator.run(bench.closed_loop()), kill);
        Ok((served(&summary, "doomed")?, summary))
    };
    let rounds = bench.each_round(run).await?;

    let mut note = "The main gRPC load on three equal clusters; one is killed halfway.".to_owned();
    if let Some((_, run)) = rounds.iter().find(|(_, run)| run.failed > 0) {
        note += &format!(" Failed in one round: {}.", run.failures());
    }
    let columns = [
        "",
        "Calls",
        "From the killed one",
        "Failed",
        "p99, ms",
        "Slowest, ms",
    ];
    let mut section = Section::new("A cluster killed under load", note, &columns);
    let cells = [
        Median(&Samples::of(&rounds, |(_, run)| run.calls as f64), 0),
        Median(&Samples::of(&rounds, |(served, _)| *served), 0),
        Spread(&Samples::of(&rounds, |(_, run)| run.failed as f64), 0),
        Spread(&Samples::of(&rounds, |(_, run)| p99(run)), 1),
        Spread(&Samples::of(&rounds, |(_, run)| slowest(run)), 1),
    ];
    section.row("allocgate", &cells);
    Ok(section)
}
