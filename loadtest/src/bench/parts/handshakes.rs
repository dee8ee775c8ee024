//! Full mTLS handshakes, each up to the server's first HTTP/2 answer.

use std::{future::ready, time::Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Bench;
use crate::{
    bench::{
        procfs,
        report::{
            Cell::{Median, Spread},
            Section,
        },
        samples::Samples,
        subject::Subject,
    },
    error::Result,
    generator::{Caller, Protocol},
};

const AT_ONCE: usize = 16;
/// Each handshake leaves a port in TIME_WAIT, and there are about 28,000 of those.
const MOST: usize = 3000;

struct Run {
    handshakes: f64,
    seconds: f64,
    cpu_seconds: f64,
}

pub async fn full(bench: &Bench) -> Result<Section> {
    let run = async |subject: &Subject| {
        let running = subject.start(&bench.rig).await?;
        let shake = || Caller::connect(&running.target, Protocol::Grpc);
        shake().await?;
        let (started, before) = (Instant::now(), procfs::cpu(running.pid())?);
        let handshakes = stream::iter(0..MOST)
            .take_while(|_| ready(started.elapsed() < bench.duration / 2))
            .map(|_| shake())
            .buffer_unordered(AT_ONCE)
            .try_fold(0.0, |count, _closed| ready(Ok(count + 1.0)))
            .await?;
        Ok(Run {
            handshakes,
            seconds: started.elapsed().as_secs_f64(),
            cpu_seconds: (procfs::cpu(running.pid())? - before).total(),
        })
    };
    let subjects = Subject::grpc_proxies(&bench.rig);
    let results = bench.interleave(&subjects, run).await?;

    let note = "TLS 1.3 with X25519, P-256 certificates on both sides and no resumption. \
                Where the proxy's core is not busy, the client sets the pace.";
    let columns = ["", "Handshakes/s", "Core busy, %", "CPU, µs each"];
    let mut section = Section::new("Handshakes", note, &columns);
    for (subject, rounds) in subjects.iter().zip(&results) {
        let rate = Samples::of(rounds, |run| run.handshakes / run.seconds);
        let busy = Samples::of(rounds, |run| 100.0 * run.cpu_seconds / run.seconds);
        let cost = Samples::of(rounds, |run| 1e6 * run.cpu_seconds / run.handshakes);
        let cells = [Spread(&rate, 0), Median(&busy, 0), Spread(&cost, 0)];
        section.row(&subject.name, &cells);
    }
    Ok(section)
}
