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
fn days(count: f64, seed: u64, calls_a_day: f64, clump: f64) -> Vec<Seconds> {
    let mut rng = Rng::with_seed(seed);
    let (mut calls, mut now) = (Vec::new(), 0.0);
    while now < count * DAY {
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

struct Played {
    /// For each call, whether it found a server.
    hits: Vec<bool>,
    /// The servers that were Ready or starting at each review.
    spare: Vec<(Seconds, u32)>,
}

impl Played {
    fn share_at_once(&self, from_call: usize) -> f64 {
        let hits = &self.hits[from_call..];
        hits.iter().filter(|hit| **hit).count() as f64 / hits.len() as f64
    }

    /// When the fleet last had a spare server.
    fn emptied_at(&self) -> Seconds {
        self.spare.iter().rfind(|(_, spare)| *spare > 0).unwrap().0
    }
}

/// Plays the calls and two more days. Matches never end here, so no server is deleted unless the
/// forecast falls.
fn play(calls: &[Seconds], at_once: f64) -> Played {
    let query = format!("max=1000000000&startup={STARTUP}s&at-once={at_once}");
    let (mut fleet, mut rng) = (LoneFleet::new(&query).unwrap(), Rng::with_seed(0));
    let (mut allocated, mut ready, mut waiting) = (0, 0, 0);
    let (mut hits, mut spare) = (Vec::new(), Vec::new());
    let (mut starting, mut upcoming) = (VecDeque::new(), calls.iter().peekable());
    let reviews = (calls.last().unwrap() + 2.0 * DAY) / SYNC;
    for now in (0..reviews as u32).map(|review| f64::from(review) * SYNC) {
        while let Some(at) = upcoming.next_if(|at| **at < now) {
            fleet.call(*at, ready > 0);
            hits.push(ready > 0);
            match ready {
                0 => waiting += 1,
                _ => (ready, allocated) = (ready - 1, allocated + 1),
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
        spare.push((now, ready + starting.len() as u32));
    }
    Played { hits, spare }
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
        let calls = days(2.0, seed, calls_a_day, clump);
        for at_once in [0.9, 0.99, 0.999] {
            // No rule can know of clumps before it has seen some.
            let first = if clump > 1.0 { 25 * clump as usize } else { 0 };
            let counted = (calls.len() - first) as f64;
            let missed = (1.0 - play(&calls, at_once).share_at_once(first)) * counted;
            let promised = (1.0 - at_once) * counted;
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
        let calls = days(2.0, tick as u64, calls_a_day, 1.0).into_iter();
        let calls = Vec::from_iter(calls.map(|at| (at / tick).ceil() * tick + 0.1));
        let share = play(&calls, 0.99).share_at_once(0);
        assert!(share > 0.98, "{calls_a_day} {tick}: {share}");
    }
}

#[test]
fn a_fleet_with_a_few_calls_a_day_serves_them_at_once_from_one_or_two_spare_servers() {
    for (seed, calls_a_day) in [(1, 8.0), (2, 30.0), (3, 120.0)] {
        let calls = days(300.0 / calls_a_day, seed, calls_a_day, 1.0);
        let played = play(&calls, 0.99);
        let share = played.share_at_once(10);
        let in_use = played
            .spare
            .iter()
            .filter(|it| it.0 < calls[calls.len() - 1]);
        let spare = in_use.clone().map(|it| f64::from(it.1)).sum::<f64>() / in_use.count() as f64;
        assert!(
            share > 0.98 && spare < 2.2,
            "{calls_a_day}: {share} {spare}"
        );
    }
}

#[test]
fn the_last_server_stays_for_twice_the_longest_recent_silence_and_at_most_a_day() {
    const HOUR: Seconds = 3600.0;
    let every = |gap: Seconds, count| (1..=count).map(move |call| f64::from(call) * gap);
    let kept_for = |calls: Vec<Seconds>, at_once| {
        (play(&calls, at_once).emptied_at() - calls[calls.len() - 1]) / HOUR
    };
    // An hour is about the 32 horizons for which any call counts.
    let evening = every(30.0, 300).map(|at| at + 20.0 * HOUR);
    for (calls, at_once, hours) in [
        (vec![HOUR], 0.99, 0.0..1.2),
        (every(3.0 * HOUR, 5).collect(), 0.99, 5.9..6.1),
        (every(20.0 * HOUR, 3).collect(), 0.99, 23.9..24.1),
        (every(25.0 * HOUR, 3).collect(), 0.99, 0.0..1.2),
        (every(3.0 * HOUR, 5).collect(), 0.5, 0.0..1.2),
        (
            every(3.0 * HOUR, 5).chain(evening).collect(),
            0.99,
            0.0..1.2,
        ),
    ] {
        let (count, kept) = (calls.len(), kept_for(calls, at_once));
        assert!(hours.contains(&kept), "{count} calls, {at_once}: {kept}");
    }
}

#[test]
fn clumps_that_are_hours_apart_and_all_of_a_fleets_calls_are_provided_for() {
    let clumps = (1..40).flat_map(|clump| [f64::from(clump) * 18_000.0; 10]);
    let share = play(&Vec::from_iter(clumps), 0.99).share_at_once(100);
    assert!(share > 0.9, "{share}");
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
