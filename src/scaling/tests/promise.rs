//! The share of calls that the forecast covers, over days of traffic.

use std::collections::VecDeque;

use fastrand::Rng;

use super::{
    super::{
        LoneFleet,
        forecast::{Forecast, Terms},
    },
    *,
};

const STARTUP: Seconds = 90.0;
const SYNC: Seconds = 30.0;
const DAY: Seconds = 86_400.0;

/// Traffic that swings tenfold over a day. A clump has `clump` calls on average.
fn days(seed: u64, calls_a_day: f64, clump: f64) -> Vec<Seconds> {
    let mut rng = Rng::with_seed(seed);
    let (mut calls, mut now) = (Vec::new(), 0.0);
    while now < 2.0 * DAY {
        now -= rng.f64().ln() * DAY * clump / (1.82 * calls_a_day);
        if rng.f64() * 1.82 < 1.0 - 0.82 * (now / DAY * std::f64::consts::TAU).cos() {
            calls.push(now);
            while rng.f64() > 1.0 / clump {
                calls.push(now);
            }
        }
    }
    calls
}

/// Matches never end here, so no server is deleted unless the forecast falls.
fn share_at_once(calls: &[Seconds], at_once: f64) -> f64 {
    let query = format!("max=1000000000&startup={STARTUP}s&at-once={at_once}");
    let (mut fleet, mut rng) = (LoneFleet::new(&query).unwrap(), Rng::with_seed(0));
    let (mut allocated, mut ready, mut waiting, mut hits) = (0, 0, 0, 0);
    let (mut starting, mut upcoming) = (VecDeque::new(), calls.iter().peekable());
    for now in (0..(2.0 * DAY / SYNC) as u32).map(|review| f64::from(review) * SYNC) {
        while let Some(at) = upcoming.next_if(|at| **at < now) {
            fleet.call(*at, ready > 0);
            match ready {
                0 => waiting += 1,
                _ => (ready, allocated, hits) = (ready - 1, allocated + 1, hits + 1),
            }
        }
        while starting.pop_front_if(|at| *at <= now).is_some() {
            match waiting {
                0 => ready += 1,
                _ => (waiting, allocated) = (waiting - 1, allocated + 1),
            }
        }
        let status = Status {
            allocations: allocated.into(),
            ..status(allocated, ready, starting.len() as u32)
        };
        let size = fleet.review(now, status, waiting);
        starting.extend((status.replicas..size).map(|_| now + STARTUP));
        for _ in size..status.replicas {
            match starting.len() {
                0 => ready -= 1,
                count => drop(starting.remove(rng.usize(..count))),
            }
        }
    }
    f64::from(hits) / f64::from(allocated + waiting)
}

#[test]
fn the_misses_are_within_twice_what_was_asked_for_at_any_rate_and_in_clumps() {
    let traffic = [
        (1500.0, 1.0),
        (100_000.0, 1.0),
        (10_000.0, 4.0),
        (100_000.0, 20.0),
    ];
    for (seed, (calls_a_day, clump)) in (0..).zip(traffic) {
        let calls = days(seed, calls_a_day, clump);
        for at_once in [0.9, 0.99, 0.999] {
            let missed = (1.0 - share_at_once(&calls, at_once)) * calls.len() as f64;
            let promised = (1.0 - at_once) * calls.len() as f64;
            // Where only a few misses are promised, chance decides as much as the rule does.
            let range = 0.4 * promised - 5.0..2.0 * promised + 5.0;
            assert!(
                range.contains(&missed),
                "{calls_a_day} {clump} {at_once}: {missed}"
            );
        }
    }
}

#[test]
fn a_matchmaker_that_calls_in_a_batch_on_each_tick_is_served_as_promised() {
    for (calls_a_day, tick) in [
        (20_000.0, 45.0),
        (200_000.0, 20.0),
        (200_000.0, SYNC),
        (200_000.0, 300.0),
    ] {
        let calls = days(tick as u64, calls_a_day, 1.0).into_iter();
        let calls = Vec::from_iter(calls.map(|at| (at / tick).ceil() * tick + 0.1));
        let share = share_at_once(&calls, 0.99);
        assert!(share > 0.98, "{calls_a_day} {tick}: {share}");
    }
}

/// The example of `docs/scaling.md`.
#[test]
fn twelve_calls_a_horizon_need_nineteen_spare_servers() {
    let terms = Terms {
        horizon: STARTUP + SYNC,
        sync: SYNC,
        at_once: 0.99,
        ending_rate: 0.1,
        late: 0.0,
        is_supplied: true,
        ran_dry: true,
    };
    let mut forecast = Forecast::new(0.0);
    for call in 1..=500 {
        let now = f64::from(call) * 10.0;
        forecast.advance(now, terms.horizon, terms.at_once);
        forecast.count(1.0, call % 100 == 50);
        forecast.update(now, terms, 0.0);
    }
    assert!((18.5..19.0).contains(&forecast.stock()), "{forecast:?}");
}
