//! A benchmark: the same rush of matches for the gateway's webhook and for Agones's `Buffer`.
//! docs/testing.md has the command and its variables.

use std::env;

use tokio::time::sleep_until;

use super::*;

const STARTUP: u64 = 24;
const MATCH_LENGTH: u64 = 100;
const PATIENCE: u64 = 80;
/// Each phase's length in seconds, and its calls a second.
const PHASES: [(f64, f64); 3] = [(80.0, 0.075), (120.0, 1.0), (200.0, 0.075)];
const OUR_BUFFER: u64 = 4;
/// The peak's calls in one start-up and one short sync, and a few more.
const FIXED_BUFFER: u64 = 32;
/// A call that joins a queue can succeed at its first attempt, so time must tell it from one that
/// found a server Ready. Agones's allocator needs half a second of this for its batch.
const AT_ONCE: Duration = Duration::from_secs(2);

/// The conditions under which both policies run.
struct Pair {
    name: &'static str,
    sync: u64,
    /// The matchmaker retries each second, in place of sending `allocgate-wait`.
    retries: bool,
}

const PAIRS: [Pair; 3] = [
    Pair {
        name: "sync-4s",
        sync: 4,
        retries: false,
    },
    Pair {
        name: "sync-30s",
        sync: 30,
        retries: false,
    },
    Pair {
        name: "retries",
        sync: 4,
        retries: true,
    },
];

struct Entrant {
    pair: &'static Pair,
    scaled: Scaled,
}

struct Outcome {
    is_served: bool,
    is_at_once: bool,
    wait: Duration,
}

struct Figures {
    unserved: usize,
    at_once: f64,
    p95_wait: f64,
    idle_seconds: f64,
    created: usize,
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    Some((text.parse().ok()).unwrap_or_else(|| panic!("{name} cannot be {text:?}")))
}

/// More than one pair at a time would saturate two cores, and so measure the machine.
fn chosen_pair() -> &'static Pair {
    let name = variable::<String>("RUSH_PAIR").unwrap_or(PAIRS[0].name.into());
    let known = PAIRS.each_ref().map(|pair| pair.name);
    let pair = PAIRS.iter().find(|pair| pair.name == name);
    pair.unwrap_or_else(|| panic!("RUSH_PAIR is {name:?}, which is not one of {known:?}"))
}

/// The calls' times: a Poisson process at each phase's rate.
fn arrivals(seed: u64) -> Vec<Duration> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut times, mut phase_start) = (Vec::new(), 0.0);
    for (length, rate) in PHASES {
        let mut gap = || -(1.0 - random.f64()).ln() / rate;
        let mut time = gap();
        while time < length {
            times.push(Duration::from_secs_f64(phase_start + time));
            time += gap();
        }
        phase_start += length;
    }
    times
}

impl Entrant {
    /// Returns once the fleet's buffer is Ready. Both policies get their calls through a gateway.
    async fn start(pair: &'static Pair, is_ours: bool) -> Self {
        let cluster = LiveCluster::start(if is_ours { "rush-ours" } else { "rush-fixed" }).await;
        let (gateway, history) = (scaling_gateway(&cluster).await, cluster.history());
        let (buffer, policy) = if is_ours {
            let query = format!("max=500&buffer={OUR_BUFFER}&startup={STARTUP}s");
            (OUR_BUFFER, webhook(&cluster.scaling_url(&gateway, &query)))
        } else {
            let buffer = json!({"bufferSize": FIXED_BUFFER, "maxReplicas": 500});
            (FIXED_BUFFER, json!({"type": "Buffer", "buffer": buffer}))
        };
        let mut fleet = slow_fleet("arena", STARTUP);
        annotate(&mut fleet, MATCH_SECONDS, MATCH_LENGTH);
        fleet["spec"]["replicas"] = buffer.into();
        cluster.add_fleet(fleet).await;
        let mut autoscaler = autoscaler("arena", policy);
        autoscaler["spec"]["sync"]["fixedInterval"]["seconds"] = pair.sync.into();
        cluster.create(autoscaler).await;
        let scaled = Scaled {
            cluster,
            gateway,
            history,
        };
        Self { pair, scaled }
    }

    async fn call_at(&self, time: Instant) -> Outcome {
        sleep_until(time.into()).await;
        let call = self.scaled.gateway.call();
        let (reply, retries) = if self.pair.retries {
            retry_each_second(call, seconds(PATIENCE)).await
        } else {
            (waiting(call, PATIENCE).grpc().await, 0)
        };
        let (is_served, wait) = (reply.is_allocated(), time.elapsed());
        // Any other failure would mean that the figures measure a fault, and not the policy.
        let is_refused = reply.code == Code::ResourceExhausted;
        assert!(is_served || is_refused, "{reply:?}");
        Outcome {
            is_served,
            is_at_once: is_served && retries == 0 && reply.attempts() == 1 && wait < AT_ONCE,
            wait,
        }
    }

    async fn run(&self, arrivals: &[Duration], start: Instant, end: Instant) -> Figures {
        let mut calls = join_all(arrivals.iter().map(|time| self.call_at(start + *time))).await;
        sleep_until(end.into()).await;
        calls.sort_by_key(|call| call.wait);
        let at_once = calls.iter().filter(|call| call.is_at_once).count();
        let p95 = &calls[(calls.len() * 95).div_ceil(100) - 1];
        Figures {
            unserved: calls.iter().filter(|call| !call.is_served).count(),
            at_once: at_once as f64 / calls.len() as f64,
            p95_wait: p95.wait.as_secs_f64(),
            idle_seconds: self.scaled.history.idle_seconds(start, end),
            created: self.scaled.history.created(),
        }
    }
}

fn print_row(pair: &Pair, policy: &str, figures: &Figures, fixed: &Figures) {
    println!(
        "| {} | {policy} | {} | {:.0}% | {:.1} s ({:.2} × start-up) | {:.0} ({:.2} ×) | {} |",
        pair.name,
        figures.unserved,
        100.0 * figures.at_once,
        figures.p95_wait,
        figures.p95_wait / STARTUP as f64,
        figures.idle_seconds,
        figures.idle_seconds / fixed.idle_seconds,
        figures.created,
    );
}

#[needs(agones)]
#[tokio::test]
#[ignore = "a benchmark of eight minutes (see docs/testing.md)"]
async fn benchmark() {
    let seed = variable("RUSH_SEED").unwrap_or(1);
    let whole = PHASES.iter().map(|(length, _)| length).sum();
    let length = Duration::from_secs_f64(variable("RUSH_SECONDS").unwrap_or(whole));
    let mut arrivals = arrivals(seed);
    arrivals.retain(|time| *time < length);
    assert!(!arrivals.is_empty(), "no call comes within RUSH_SECONDS");

    let pair = chosen_pair();
    let entrants = join_all([false, true].map(|is_ours| Entrant::start(pair, is_ours))).await;
    let start = Instant::now();
    let runs = (entrants.iter()).map(|entrant| entrant.run(&arrivals, start, start + length));
    let figures = join_all(runs).await;

    println!("\nSeed {seed}: {} calls in {length:?}.", arrivals.len());
    // A machine that is too busy shows here, as a start-up far above the one that was set.
    let startups = entrants
        .iter()
        .map(|it| it.scaled.history.slowest_startup());
    println!(
        "The slowest start-up took {:.1?}.\n",
        startups.max().unwrap()
    );
    println!(
        "| Pair | Policy | Calls without a server | At once | Wait, p95 | Idle server-seconds \
         | Servers created |\n|---|---|---|---|---|---|---|"
    );
    let (fixed, ours) = (&figures[0], &figures[1]);
    print_row(pair, &format!("Buffer {FIXED_BUFFER}"), fixed, fixed);
    print_row(
        pair,
        &format!("allocgate, `buffer={OUR_BUFFER}`"),
        ours,
        fixed,
    );
}
