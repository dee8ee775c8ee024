//! What `at-once` buys and costs: the same steady traffic for fleets that differ in nothing else.

use tokio::time::sleep_until;

use super::*;

const STARTUP: u64 = 8;
/// Agones needs this much of a start-up to make the server, and the game takes the rest.
const CREATION: u64 = 1;
const MEAN_GAP: f64 = 1.25;
const MATCH_LENGTH: u64 = 5;
/// The fleets start from zero, so the calls of the first seconds are not counted.
const WARM_UP: u64 = 30;
const MEASURED: u64 = 70;

#[derive(Debug)]
struct Figures {
    served: usize,
    calls: usize,
    /// The mean number of servers that were Ready or starting.
    spare: f64,
    slowest_startup: Duration,
}

/// The calls' times: a Poisson process with [`MEAN_GAP`] seconds between calls.
fn arrivals() -> Vec<Duration> {
    let (mut random, mut time) = (fastrand::Rng::with_seed(1), Duration::ZERO);
    let times = std::iter::repeat_with(|| {
        time += Duration::from_secs_f64(-(1.0 - random.f64()).ln() * MEAN_GAP);
        time
    });
    Vec::from_iter(times.take_while(|time| *time < seconds(WARM_UP + MEASURED)))
}

async fn promising(name: &'static str, at_once: f64) -> Scaled {
    let mut fleet = slow_fleet("arena", STARTUP - CREATION);
    annotate(&mut fleet, MATCH_SECONDS, MATCH_LENGTH);
    let query = format!("max=60&startup={STARTUP}s&at-once={at_once}");
    let scaled = Scaled::start(name, fleet, &query).await;
    // The gateway needs a few reviews to learn how often to expect one.
    after_reviews(&scaled.gateway, 3).await;
    scaled
}

/// No call waits or retries, so one that gets a server got it at once. The keys tell the gateway
/// that each call is a new match.
async fn run(scaled: &Scaled, start: Instant) -> Figures {
    let (from, to) = (
        start + seconds(WARM_UP),
        start + seconds(WARM_UP + MEASURED),
    );
    let call = async |(number, time): (usize, Duration)| {
        sleep_until((start + time).into()).await;
        let call = (scaled.gateway.call()).header("idempotency-key", format!("match-{number}"));
        let reply = call.grpc().await;
        // Any other failure would mean that the figures measure a fault, and not the setting.
        let is_refused = reply.code == Code::ResourceExhausted;
        assert!(reply.is_allocated() || is_refused, "{reply:?}");
        (start + time, reply.is_allocated())
    };
    let mut calls = join_all(arrivals().into_iter().enumerate().map(call)).await;
    sleep_until(to.into()).await;

    let served = |calls: &[(Instant, bool)]| calls.iter().filter(|call| call.1).count();
    let (counted, at_once) = ("allocgate_fleet_calls_total", served(&calls));
    for (labels, count) in [("at_once=true", at_once), ("", calls.len())] {
        (scaled
            .gateway
            .wait_for_metric(counted, labels, count as f64))
        .await;
    }
    calls.retain(|(time, _)| *time >= from);
    Figures {
        served: served(&calls),
        calls: calls.len(),
        spare: scaled.history.idle_seconds(from, to) / MEASURED as f64,
        slowest_startup: scaled.history.slowest_startup(),
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_higher_share_keeps_more_spare_servers_and_serves_no_fewer_calls_at_once() {
    let (low, high) = tokio::join!(
        promising("at-once-low", 0.5),
        promising("at-once-high", 0.999)
    );
    let start = Instant::now();
    let (low, high) = tokio::join!(run(&low, start), run(&high, start));
    let summary = format!("at-once=0.5: {low:.1?}, at-once=0.999: {high:.1?}");
    println!("{summary}");
    // The rule puts about ten servers between them, and chance alone far fewer than three.
    assert!(high.spare > low.spare + 3.0, "{summary}");
    assert!(high.served >= low.served, "{summary}");
    // So few calls cannot prove a share of 0.999, but they can show that it is far off. The promise
    // holds only for a `startup` that is about right, which on a busy machine it is not.
    if high.slowest_startup <= seconds(STARTUP) * 3 / 2 {
        assert!(100 * high.served >= 95 * high.calls, "{summary}");
    }
}

#[needs(agones)]
#[tokio::test]
async fn a_fleet_keeps_a_server_through_a_silence_as_long_as_one_that_it_has_seen() {
    // With a sync of a second, a single call keeps a server for 32 horizons of two seconds.
    let eu = Scaled::start("silences", slow_fleet("arena", 1), "max=9&startup=1s").await;
    let silence = seconds(80);
    let mut found_ready = Vec::new();
    for call in 0..3 {
        sleep(if call > 0 { silence } else { Duration::ZERO }).await;
        found_ready.push(capacity(&eu.gateway).await["fleets"][0]["ready"].clone());
        assert_served([&waiting(eu.gateway.call(), 30).grpc().await]);
    }
    assert_eq!(found_ready, [0, 0, 1]);
}
