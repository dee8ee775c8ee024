//! `soak`: a steady load on three clusters while faults and reloads go round in a cycle.
//!
//! Two clusters are healthy at every moment, so every call can get a server.

use std::{
    num::NonZeroU32,
    pin::pin,
    process::ExitCode,
    time::{Duration, Instant},
};

use super::{
    chart::{Bar, Chart},
    gateway::{Gateway, Policy, policy_file},
    procfs,
    report::{OutputArgs, Report, Section},
    rig::{self, Backend, Rig, RigArgs},
    samples::Samples,
};
use crate::{
    backend::Behavior,
    cli::parse_duration,
    error::Result,
    generator::{Bound, Generator, Plan, Protocol, Shape, Summary},
};

const STEP: Duration = Duration::from_secs(1);
const SHAPE: Shape = Shape {
    connections: 8,
    streams: 64,
};
/// With each step, these connect, make a REST call each, and leave.
const VISITORS: Shape = Shape {
    connections: 10,
    streams: 1,
};
const SLOW: Duration = Duration::from_millis(100);
const CHART_BARS: usize = 20;

#[derive(clap::Args)]
pub struct SoakArgs {
    #[command(flatten)]
    rig: RigArgs,
    #[arg(long, default_value = "10m", value_parser = parse_duration)]
    duration: Duration,
    /// gRPC calls a second
    #[arg(long, default_value = "2000")]
    rate: NonZeroU32,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy)]
enum Event {
    ChangePolicies,
    BreakPolicies,
    RotateClientCa,
    KillCluster,
    RestartCluster { empty: bool, delay: Duration },
}

const CYCLE: [Event; 10] = [
    Event::ChangePolicies,
    Event::RestartCluster {
        empty: false,
        delay: SLOW,
    },
    Event::RotateClientCa,
    Event::KillCluster,
    Event::BreakPolicies,
    Event::RestartCluster {
        empty: true,
        delay: Duration::ZERO,
    },
    Event::ChangePolicies,
    Event::KillCluster,
    Event::RestartCluster {
        empty: false,
        delay: Duration::ZERO,
    },
    Event::ChangePolicies,
];

struct Scene {
    gateway: Gateway,
    backends: Vec<Backend>,
    rig: Rig,
}

pub async fn soak(args: SoakArgs) -> Result<ExitCode> {
    let mut scene = Scene::new(Rig::new(args.rig).await?).await?;
    let mut report = Report::begin(scene.rig.describe()?);
    let target = scene.rig.target(&scene.gateway.port);
    let mut generator = Generator::connect(&target, &rig::call(Protocol::Grpc), SHAPE).await?;
    let visit = rig::call(Protocol::RestHttp1);

    let started = Instant::now();
    let plan = Plan::fixed_rate(args.rate, Bound::Time(args.duration));
    let (progress, finished) = generator.start(plan);
    let mut finished = pin!(finished);
    let mut steps = tokio::time::interval(STEP);
    let (mut resident, mut failed_visits) = (Vec::new(), 0);
    let summary = loop {
        tokio::select! {
            summary = &mut finished => break summary,
            _ = steps.tick() => {}
        }
        let step = resident.len();
        scene.gateway.process.check_running()?;
        let mib = procfs::resident_mib(scene.gateway.process.pid())?;
        resident.push((started.elapsed().as_secs(), mib));
        scene.apply(step).await?;
        let mut visitors = Generator::connect(&target, &visit, VISITORS).await?;
        let one_each = Plan::closed_loop(Bound::Calls(VISITORS.connections as u64));
        failed_visits += visitors.run(one_each).await.failed;
        if step % CYCLE.len() == 0 {
            let now = progress.summary();
            let (seconds, calls, failed) = (now.seconds, now.calls, now.failed);
            eprintln!("{seconds:>5.0} s  {mib:.1} MiB  {calls} calls  {failed} failed");
        }
    };
    report.add(section(&resident, &summary, failed_visits));
    report.finish(&args.output)
}

impl Scene {
    async fn new(rig: Rig) -> Result<Self> {
        let mut backends = Vec::new();
        for _ in 0..3 {
            backends.push(rig.backend(Behavior::default()).await?);
        }
        let gateway = Gateway::start(&rig, &policies(&backends)).await?;
        Ok(Self {
            gateway,
            backends,
            rig,
        })
    }

    async fn apply(&mut self, step: usize) -> Result<()> {
        // The clusters take turns, a whole cycle each.
        let victim = step / CYCLE.len() % self.backends.len();
        match CYCLE[step % CYCLE.len()] {
            Event::ChangePolicies => {
                let text = policy_file(&policies(&self.backends));
                self.gateway.replace_policies(&text)?;
            }
            Event::BreakPolicies => self.gateway.replace_policies("spec: [unclosed\n")?,
            Event::RotateClientCa => self.rig.pki.rotate_spare_ca()?,
            Event::KillCluster => self.backends[victim].process.kill(),
            Event::RestartCluster { empty, delay } => {
                let Backend { process, port } = &mut self.backends[victim];
                process.kill();
                *process = self.rig.backend_on(port, Behavior { empty, delay }).await?;
            }
        }
        Ok(())
    }
}

/// The three clusters with new weights, and one of a few that come and go.
fn policies(backends: &[Backend]) -> Vec<Policy> {
    let policy = |(index, backend): (usize, &Backend)| Policy {
        weight: fastrand::usize(50..150),
        ..Policy::new(&format!("cluster-{index}"), 1, &backend.port)
    };
    let mut policies: Vec<_> = backends.iter().enumerate().map(policy).collect();
    let passing = format!("overflow-{}", fastrand::usize(..4));
    policies.push(Policy::new(&passing, 2, &backends[0].port));
    policies
}

/// `resident` holds a second of the run, and the MiB in use then.
fn section(resident: &[(u64, f64)], summary: &Summary, failed_visits: u64) -> Section {
    let mib = |span: &[(u64, f64)]| Samples::of(span, |&(_, mib)| mib);
    let mut note = format!(
        "{} gRPC calls in {:.0} s, with {} faults and reloads. {} of them failed, and {failed_visits} REST calls.",
        summary.calls,
        summary.seconds,
        resident.len(),
        summary.failed
    );
    if summary.failed > 0 {
        note += &format!(" Failed: {}.", summary.failures());
    }
    let mut section = Section::new("Soak", note, &["Quarter", "Resident MiB"]);
    let quarters = [0, 1, 2, 3].map(|quarter| {
        mib(&resident[resident.len() * quarter / 4..resident.len() * (quarter + 1) / 4])
    });
    for (name, samples) in ["first", "second", "third", "last"].iter().zip(&quarters) {
        section.text_row(vec![name.to_string(), samples.spread(1)]);
    }
    section.keep("Resident MiB, each step", mib(resident));
    let bar = |span: &[(u64, f64)]| Bar {
        label: format!("from {} s", span[0].0),
        value: mib(span).median(),
        ours: true,
    };
    let spans = resident.chunks(resident.len().div_ceil(CHART_BARS).max(1));
    section.chart = Some(Chart {
        title: "Resident memory in MiB",
        bars: spans.map(bar).collect(),
    });
    section
}
