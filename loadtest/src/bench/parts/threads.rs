//! Whether an unpinned gateway gives every core work.

use super::Bench;
use crate::{
    bench::{
        procfs::{self, Cpu},
        report::Section,
        rig::MAIN_SHAPE,
        subject::{Proxy, Subject},
    },
    error::Result,
    generator::{Protocol, Shape},
};

pub async fn spread(bench: &Bench) -> Result<Section> {
    let rig = &bench.rig;
    let mut subject = Subject::allocgate(rig, Protocol::Grpc);
    if let Proxy::Allocgate { cores, .. } = &mut subject.proxy {
        cores.clone_from(&rig.all_cores);
    }
    let cores = rig.all_cores.len();
    let shape = Shape {
        connections: MAIN_SHAPE.connections.max(4 * cores),
        ..MAIN_SHAPE
    };
    let running = subject.start(rig).await?;
    let mut generator = running.warmed_up(shape).await?;
    let before = procfs::threads(running.pid())?;
    let measured = running.measure(&mut generator, bench.closed_loop()).await?;

    let note = format!(
        "Unpinned on {cores} cores, which the load also uses, with {} connections: \
         {:.0} calls/s at {:.1} µs a call.",
        shape.connections,
        measured.summary.calls_per_second,
        measured.usage.microseconds_per_call(),
    );
    let mut section = Section::new("Threads", note, &["Thread", "Share of the CPU used, %"]);
    for (id, (name, cpu)) in procfs::threads(running.pid())? {
        let earlier = before.get(&id).map_or(Cpu::default(), |(_, cpu)| *cpu);
        let share = (cpu - earlier).total() / measured.usage.cpu.total();
        section.text_row(vec![name, format!("{:.0}", 100.0 * share)]);
    }
    Ok(section)
}
