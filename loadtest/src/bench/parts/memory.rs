//! Memory for calls that wait and connections that idle. Each is measured once.

use std::{io, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Bench, p50};
use crate::{
    backend::{Behavior, PEAK_PATH},
    bench::{procfs, report::Section, rig::ONE_CALL, subject::Subject},
    error::{Error, Result},
    generator::{Bound, Caller, Plan, Protocol, Shape, Target},
};

const WAITING: Shape = Shape {
    connections: 100,
    streams: 100,
};
const WAITING_CALLS: usize = WAITING.connections * WAITING.streams;
const ALLOCATOR_DELAY: Duration = Duration::from_millis(500);
const IDLE_CONNECTIONS: usize = 2000;
/// Few, or the peak of many calls at once would be counted as the connections' cost.
const OPENING_AT_ONCE: usize = 16;
/// Time for a proxy to give back what it frees lazily.
const SETTLE: Duration = Duration::from_secs(1);

pub async fn waiting_calls(bench: &Bench) -> Result<Section> {
    let slow = Behavior {
        empty: false,
        delay: ALLOCATOR_DELAY,
    };
    let subject = Subject::allocgate(&bench.rig, Protocol::Grpc);
    let running = subject.start_over(&bench.rig, slow).await?;
    let mut generator = running.connect(WAITING).await?;
    let plan = Plan::closed_loop(Bound::Time(bench.duration * 2));
    let summary = running.measure(&mut generator, plan).await?.summary;
    let peak = procfs::peak_resident_mib(running.pid())?;
    let at_allocator = peak_waiting(&bench.rig.target(&running.backend.port)).await?;

    let note = "A closed loop on 100 connections of 100 streams; the allocator takes 500 ms. \
                Only the calls that reach the allocator cost the gateway memory.";
    let columns = [
        "Calls in flight",
        "Most at the allocator",
        "p50, ms",
        "Peak MiB",
    ];
    let mut section = Section::new("Waiting calls", note, &columns);
    section.text_row(vec![
        WAITING_CALLS.to_string(),
        at_allocator.to_string(),
        format!("{:.0}", p50(&summary)),
        format!("{peak:.1}"),
    ]);
    Ok(section)
}

async fn peak_waiting(backend: &Target) -> Result<u64> {
    let request = || {
        let request = http::Request::get(backend.uri(PEAK_PATH));
        request.body(Bytes::new()).expect("the URI is valid")
    };
    let mut caller = Caller::connect(backend, Protocol::Grpc).await?;
    let reply = caller.call(request).await?;
    serde_json::from_slice(&reply.body).map_err(|error| Error::Io(io::Error::from(error)))
}

pub async fn idle_connections(bench: &Bench) -> Result<Section> {
    let note = format!(
        "Growth of resident memory for {IDLE_CONNECTIONS} mTLS HTTP/2 connections, \
         after one call on each. The kernel's socket memory is not counted."
    );
    let columns = ["", "KiB a connection", "Before, MiB", "After, MiB"];
    let mut section = Section::new("Idle connections", note, &columns);
    let one_call = Plan::closed_loop(Bound::Calls(1));
    for subject in Subject::grpc_proxies(&bench.rig) {
        let running = subject.start(&bench.rig).await?;
        let few = Shape {
            connections: OPENING_AT_ONCE,
            streams: 1,
        };
        let _warm = running.warmed_up(few).await?;
        let before = procfs::resident_mib(running.pid())?;
        let open = async |_| {
            let mut connection = running.connect(ONE_CALL).await?;
            running.measure(&mut connection, one_call).await?;
            Ok::<_, Error>(connection)
        };
        let _connections: Vec<_> = stream::iter(0..IDLE_CONNECTIONS)
            .map(open)
            .buffer_unordered(OPENING_AT_ONCE)
            .try_collect()
            .await?;
        tokio::time::sleep(SETTLE).await;
        let after = procfs::resident_mib(running.pid())?;
        let each = (after - before) * 1024.0 / IDLE_CONNECTIONS as f64;
        let figures = [each, before, after].map(|figure| format!("{figure:.1}"));
        section.text_row([subject.name].into_iter().chain(figures).collect());
    }
    Ok(section)
}
