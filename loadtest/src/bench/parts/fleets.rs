//! What many fleets cost the scaling webhook, and whether calls and probes notice them.
//!
//! Every case has the same number of reviews a second, so only the number of fleets differs.

use std::{cell::RefCell, io, num::NonZeroU32, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use hdrhistogram::Histogram;
use http::Request;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::Bench;
use crate::{
    backend::Behavior,
    bench::{
        gateway::{Gateway, Policy},
        process::Port,
        procfs,
        redis::Redis,
        report::{
            Cell::{Median, Spread},
            Section,
        },
        rig::{self, MAIN_SHAPE, Rig, flawless},
        samples::Samples,
    },
    error::{Error, Result},
    generator::{Bound, Call, Caller, Generator, Latency, Plan, Protocol, Schedule, Target},
};

const CLUSTERS: usize = 16;
const KINDS: usize = 256;
const REVIEW_RATE: u32 = 1024;
const CALL_RATE: u32 = 600;
const PROBE_RATE: u32 = 100;
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Case {
    fleets: usize,
    /// Whether each kind of call matches every fleet. Otherwise each fleet meets one kind.
    is_wide: bool,
    /// More than one share a Redis.
    replicas: usize,
}

struct Replica {
    gateway: Gateway,
    admin: Port,
    scaling: Port,
}

/// The calls and the probes of one stretch of time, and the replicas' CPU seconds in each second.
struct Phase {
    calls: Latency,
    live: Latency,
    busy: f64,
    /// The part of `busy` that is not on the thread that serves calls.
    planning: f64,
}

struct Round {
    without: Phase,
    with: Phase,
    reviews: Latency,
    /// Of the largest replica, before and after `/metrics` was read.
    peak_mib: [f64; 2],
    threads: f64,
}

pub async fn many(bench: &Bench) -> Result<Vec<Section>> {
    let cases = [
        (16, true, 1),
        (1024, false, 1),
        (1024, true, 1),
        (4096, false, 1),
        (4096, true, 1),
        // The replicas share one core, which more fleets would saturate.
        (1024, true, 3),
    ];
    let cases = cases.map(|(fleets, is_wide, replicas)| Case {
        fleets,
        is_wide,
        replicas,
    });
    let run = async |case: &Case| case.run(&bench.rig, bench.duration).await;
    let results = bench.interleave(&cases, run).await?;

    let note = format!(
        "{REVIEW_RATE} reviews and {CALL_RATE} calls of {KINDS} kinds a second. A review's CPU is \
         all that the reviews add, on all replicas: handshakes, planning and sharing."
    );
    let columns = [
        "Fleets",
        "CPU, µs a review",
        "× the first row",
        "Planning, % of a core",
        "Review p50, ms",
        "Review p99, ms",
        "Peak MiB",
        "With a scrape",
        "Threads",
    ];
    let mut cost = Section::new("Many fleets", note, &columns);
    let columns = [
        "Fleets",
        "Call p99",
        "× without",
        "Slowest call",
        "Slowest without",
        "/live p99",
        "× without reviews",
        "Slowest /live",
    ];
    let note = "In ms, beside the same gateways before their first review.";
    let mut delay = Section::new("Calls and probes among many fleets", note, &columns);
    let cpu = |it: &Round| (it.with.busy - it.without.busy) * 1e6 / f64::from(REVIEW_RATE);
    for (case, rounds) in cases.iter().zip(&results) {
        let of = |figure: fn(&Round) -> f64| Samples::of(rounds, figure);
        let cells = [
            Median(&of(cpu), 0),
            Spread(&of(cpu).over(&Samples::of(&results[0], cpu)), 2),
            Median(&of(|it| it.with.planning * 100.0), 0),
            Median(&of(|it| it.reviews.p50), 1),
            Median(&of(|it| it.reviews.p99), 1),
            Median(&of(|it| it.peak_mib[0]), 0),
            Median(&of(|it| it.peak_mib[1]), 0),
            Median(&of(|it| it.threads), 0),
        ];
        cost.row(&case.name(), &cells);
        let cells = [
            Median(&of(|it| it.with.calls.p99), 1),
            Median(&of(|it| it.with.calls.p99 / it.without.calls.p99), 1),
            Spread(&of(|it| it.with.calls.max), 0),
            Median(&of(|it| it.without.calls.max), 0),
            Median(&of(|it| it.with.live.p99), 1),
            Median(&of(|it| it.with.live.p99 / it.without.live.p99), 1),
            Spread(&of(|it| it.with.live.max), 0),
        ];
        delay.row(&case.name(), &cells);
    }
    Ok(vec![cost, delay])
}

impl Case {
    fn name(self) -> String {
        let selectors = if self.is_wide { "wide" } else { "narrow" };
        match self.replicas {
            1 => format!("{}, {selectors}", self.fleets),
            replicas => format!("{}, {selectors}, {replicas} replicas", self.fleets),
        }
    }

    async fn run(self, rig: &Rig, duration: Duration) -> Result<Round> {
        let backend = rig.backend(Behavior::default()).await?;
        let redis = match self.replicas {
            1 => None,
            _ => Some(Redis::start(rig).await?),
        };
        let calls = Vec::from_iter((0..KINDS).map(|kind| self.call(kind)));
        let (mut replicas, mut generators) = (Vec::new(), Vec::new());
        for _ in 0..self.replicas {
            let replica = Replica::start(rig, &backend.port, redis.as_ref()).await?;
            let target = rig.target(&replica.gateway.port);
            let mut generator = Generator::connect(&target, &calls[0], MAIN_SHAPE).await?;
            generator.mix(&target, &calls);
            generators.push(generator);
            replicas.push(replica);
        }
        let targets = Vec::from_iter(replicas.iter().map(|it| rig.target(&it.scaling)));
        let review = async |number: usize| {
            let target = &targets[fastrand::usize(..targets.len())];
            send_review(target, self.review(number % self.fleets)).await
        };

        phase(&replicas, &mut generators, Duration::from_millis(500)).await?;
        let without = phase(&replicas, &mut generators, duration).await?;
        // Every fleet reports twice before the measurement, so that its sync is known.
        let sync = Duration::from_secs(self.fleets as u64) / REVIEW_RATE;
        let whole_syncs = |time: Duration| sync * time.div_duration_f64(sync).ceil() as u32;
        let mut reviewed = async |time| {
            let reviews = paced(REVIEW_RATE, time, &review);
            tokio::try_join!(phase(&replicas, &mut generators, time), reviews)
        };
        reviewed(whole_syncs(Duration::from_secs(1)) * 2).await?;
        let (with, reviews) = reviewed(whole_syncs(duration)).await?;

        let most = |figure: fn(u32) -> Result<f64>| {
            let mut pids = replicas.iter().map(|it| it.gateway.process.pid());
            pids.try_fold(0.0, |most, pid| figure(pid).map(|it| it.max(most)))
        };
        // An idle thread lives on for ten seconds, so this is the most that there were lately.
        let threads = most(|pid| Ok(procfs::threads(pid)?.len() as f64))?;
        let before_scrape = most(procfs::peak_resident_mib)?;
        for replica in &replicas {
            replica.check_fleets(self.fleets).await?;
        }
        Ok(Round {
            without,
            with,
            reviews,
            peak_mib: [before_scrape, most(procfs::peak_resident_mib)?],
            threads,
        })
    }

    /// A wide kind selects by some of the eight labels that every fleet has.
    fn call(self, kind: usize) -> Call {
        let bits = (0..8).filter(|bit| kind >> bit & 1 == 1);
        let selector = match self.is_wide {
            true => bits.map(|bit| (format!("l{bit}"), "y".into())).collect(),
            false => [("mode".into(), kind.to_string())].into(),
        };
        Call {
            selector,
            ..rig::call(Protocol::Grpc)
        }
    }

    fn review(self, fleet: usize) -> Request<Bytes> {
        let (cluster, number) = (format!("cluster-{}", fleet % CLUSTERS), fleet / CLUSTERS);
        // The backend's servers are all of the fleet `arena`.
        let name = match number {
            0 => "arena".into(),
            _ => format!("fleet-{number}"),
        };
        let mode = fleet * KINDS / self.fleets;
        let labels = String::from_iter((0..8).map(|bit| format!(",l{bit}:y")));
        let status = json!({"replicas": 30, "readyReplicas": 10, "allocatedReplicas": 20});
        let body = json!({"uid": "u", "name": name, "namespace": "games", "status": status});
        let user = STANDARD.encode(format!("{cluster}:token-of-{cluster}"));
        Request::post(format!("/autoscale?max=300&labels=mode:{mode}{labels}"))
            .header("authorization", format!("Basic {user}"))
            .body(json!({"request": body}).to_string().into())
            .expect("every part is valid")
    }
}

impl Replica {
    async fn start(rig: &Rig, backend: &Port, redis: Option<&Redis>) -> Result<Self> {
        let policies = Vec::from_iter((0..CLUSTERS).map(|number| {
            let cluster = format!("cluster-{number}");
            let hash = hex::encode(digest(&SHA256, format!("token-of-{cluster}").as_bytes()));
            Policy {
                annotations: format!("allocgate.dev/scaling-token-sha256: '{hash}'"),
                ..Policy::new(&cluster, 1, backend)
            }
        }));
        let (admin, scaling) = (Port::reserve()?, Port::reserve()?);
        let mut flags = vec![
            format!("--admin-port={}", admin.address.port()),
            format!("--scaling-port={}", scaling.address.port()),
        ];
        flags.extend(redis.map(|redis| format!("--idempotency-store={}", redis.url())));
        let gateway = Gateway::start_with(rig, &rig.gateway, &rig.proxy_cores, &policies, &flags);
        Ok(Self {
            gateway: gateway.await?,
            admin,
            scaling,
        })
    }

    /// A page of the admin port, with its head.
    async fn get(&self, path: &str) -> Result<String> {
        let mut socket = TcpStream::connect(self.admin.address).await?;
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).await?;
        let mut page = String::new();
        socket.read_to_string(&mut page).await?;
        match page.starts_with("HTTP/1.1 200") {
            true => Ok(page),
            false => Err(Error::InvalidRun(format!("{path} answered {page:?}"))),
        }
    }

    /// A replica that did not hear of the other replicas' fleets would look cheap.
    async fn check_fleets(&self, fleets: usize) -> Result<()> {
        let page = self.get("/metrics").await?;
        let gauges = (page.lines()).filter(|line| line.starts_with("allocgate_fleet_reporting{"));
        match gauges.filter(|line| line.ends_with(" 1")).count() {
            seen if seen == fleets => Ok(()),
            seen => Err(Error::InvalidRun(format!(
                "a replica has {seen} of {fleets} fleets as reporting"
            ))),
        }
    }
}

/// Of several replicas, the calls' figures are those of the worst.
async fn phase(replicas: &[Replica], callers: &mut [Generator], time: Duration) -> Result<Phase> {
    let cpu = || {
        let (mut all, mut serving) = (0.0, 0.0);
        for pid in replicas.iter().map(|it| it.gateway.process.pid()) {
            all += procfs::cpu(pid)?.total();
            // On one core, the main thread serves every connection.
            serving += procfs::threads(pid)?[&pid.to_string()].1.total();
        }
        Ok::<_, Error>([all, all - serving].map(|it| it / time.as_secs_f64()))
    };
    let (before, plan) = (cpu()?, plan(CALL_RATE / replicas.len() as u32, time));
    let probe = async |number: usize| replicas[number % replicas.len()].get("/live").await;
    let (summaries, live) = tokio::join!(
        join_all(callers.iter_mut().map(|it| it.run(plan))),
        paced(PROBE_RATE, time, &probe)
    );
    let mut calls = Latency::default();
    for summary in summaries {
        let latency = flawless("calls", summary)?.latency_ms.unwrap_or_default();
        (calls.p99, calls.max) = (calls.p99.max(latency.p99), calls.max.max(latency.max));
    }
    let after = cpu()?;
    Ok(Phase {
        calls,
        live: live?,
        busy: after[0] - before[0],
        planning: after[1] - before[1],
    })
}

fn plan(rate: u32, time: Duration) -> Plan {
    Plan::fixed_rate(NonZeroU32::new(rate).expect("not zero"), Bound::Time(time))
}

/// Sends numbered requests at a fixed rate. Each one's latency counts from when it was due.
async fn paced<T>(
    rate: u32,
    time: Duration,
    send: &impl AsyncFn(usize) -> Result<T>,
) -> Result<Latency> {
    let schedule = Schedule::start(plan(rate, time));
    let latencies = RefCell::new(Histogram::new(3).expect("three digits are within the limit"));
    let numbers = RefCell::new(0..);
    let stream = async || {
        while let Some(due) = schedule.next().await {
            let number = numbers.borrow_mut().next().expect("no end");
            (timeout(ANSWER_LIMIT, send(number)).await).map_err(io::Error::from)??;
            *latencies.borrow_mut() += due.elapsed().as_micros() as u64;
        }
        Ok::<_, Error>(())
    };
    try_join_all((0..600).map(|_| stream())).await?;
    match schedule.backlog() {
        0 => Ok(Latency::of(&latencies.borrow()).unwrap_or_default()),
        late => Err(Error::InvalidRun(format!(
            "{late} requests were never sent"
        ))),
    }
}

/// On a connection of its own and with a full handshake, as Agones sends it.
async fn send_review(target: &Target, review: Request<Bytes>) -> Result<()> {
    let mut caller = Caller::connect(target, Protocol::RestHttp1).await?;
    let body = caller.call(|| review.clone()).await?.body;
    match body.starts_with(b"{\"response\"") {
        true => Ok(()),
        false => Err(Error::InvalidRun(format!("a review got {body:?}"))),
    }
}
