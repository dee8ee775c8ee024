//! The event-driven cluster against a plain one, which keeps every server and visits every second.

use std::{collections::VecDeque, time::Duration};

use crate::{
    Millis, SECOND, Scheduling, Settings,
    calls::Call,
    cluster::{Autoscaler, Cluster},
    millis,
    report::Axis,
    starting::SEED,
};

struct Server {
    name: u32,
    ready_at: Millis,
    players: u32,
    ends: Millis,
}

/// The calls served at once, the waits of the others, and the idle server-milliseconds.
fn plainly(settings: &Settings, calls: &[Call], buffer: u32) -> (usize, Vec<Millis>, f64) {
    let mut names = fastrand::Rng::with_seed(SEED);
    let mut reconcile = |servers: &mut Vec<Server>, replicas: usize, now: Millis| {
        while servers.len() < replicas {
            servers.push(server(names.u32(..), now + millis(settings.startup)));
        }
        while servers.len() > replicas {
            let deletable = (0..servers.len()).filter(|index| servers[*index].players == 0);
            let first = deletable.min_by_key(|index| match settings.scheduling {
                Scheduling::Packed => (servers[*index].ready_at <= now, servers[*index].name),
                Scheduling::Distributed => (false, *index as u32),
            });
            let Some(index) = first else { break };
            servers.remove(index);
        }
    };
    let seat = |servers: &mut Vec<Server>, call: &Call, now: Millis| {
        let seats = settings.seats.unwrap_or(1);
        let open = (servers.iter_mut()).filter(|it| it.ready_at <= now && it.players < seats);
        open.max_by_key(|it| it.players).is_some_and(|server| {
            server.players += 1;
            server.ends = server.ends.max(now + call.duration);
            true
        })
    };
    let size = |allocated: usize| (allocated as u32 + buffer).clamp(settings.min, settings.limit());

    let (first, last) = (calls[0].at, calls[calls.len() - 1].at);
    let mut replicas = size(0) as usize;
    let mut servers = Vec::from_iter((0..replicas).map(|_| server(0, first)));
    let (mut at_once, mut waits, mut idle) = (0, Vec::new(), 0.0);
    let mut queue = VecDeque::<&Call>::new();
    for now in (first..=last + millis(settings.wait)).step_by(SECOND as usize) {
        while let Some(call) = queue.pop_front_if(|call| seat(&mut servers, call, now)) {
            waits.push(now - call.at);
        }
        servers.retain(|server| server.players == 0 || server.ends > now);
        reconcile(&mut servers, replicas, now);
        queue.retain(|call| call.at + millis(settings.wait) > now);
        if (now - first) % millis(settings.sync) == 0 {
            replicas = size(servers.iter().filter(|it| it.players > 0).count()) as usize;
            reconcile(&mut servers, replicas, now);
        }
        for call in calls.iter().filter(|call| call.at == now) {
            match seat(&mut servers, call, now) {
                true => at_once += 1,
                false => queue.push_back(call),
            }
        }
        if now < last {
            idle += 1000.0 * servers.iter().filter(|it| it.players == 0).count() as f64;
        }
    }
    (at_once, waits, idle)
}

fn server(name: u32, ready_at: Millis) -> Server {
    Server {
        name,
        ready_at,
        players: 0,
        ends: Millis::MIN,
    }
}

#[test]
fn a_buffer_plays_out_as_in_a_plain_model() {
    let mut waited = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let settings = Settings {
            max: random.bool().then(|| random.u32(4..30)),
            min: random.u32(0..4),
            buffer: 0,
            startup: Duration::from_secs(random.u64(1..60)),
            at_once: None,
            seats: random.bool().then(|| random.u32(1..4)),
            sync: Duration::from_secs(random.u64(1..30)),
            scheduling: [Scheduling::Packed, Scheduling::Distributed][random.usize(..2)],
            wait: Duration::from_secs(random.u64(1..100)),
        };
        let mut at = random.i64(-100..100) * SECOND;
        let calls = Vec::from_iter((0..150).map(|line| {
            let longest_gap = if line % 50 == 0 { 200 } else { 5 };
            at += random.i64(0..longest_gap) * SECOND;
            let duration = random.i64(1..90) * SECOND;
            Call {
                at,
                duration,
                line,
                region: 0,
            }
        }));
        let buffer = random.u32(1..20);
        let autoscaler = Autoscaler::Buffer(buffer);
        let cluster = Cluster::new(&settings, Axis::of(&calls), &calls, autoscaler);
        let outcome = cluster.play(usize::MAX, drop).unwrap();
        waited += outcome.waits.len();
        assert_eq!(
            (outcome.at_once, outcome.waits, outcome.idle.iter().sum()),
            plainly(&settings, &calls, buffer),
            "seed {seed}"
        );
    }
    assert!(waited > 1000, "the worlds are too easy: {waited}");
}
