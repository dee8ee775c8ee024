//! Calls, replicas and clusters on a virtual clock, with the rule closing the loop.

use std::{collections::VecDeque, ops::Range};

use fastrand::Rng;

use super::{super::repeats::Repeats, *};

const TICK: Seconds = 0.05;
/// The time between the replicas' exchanges, in ticks.
const EXCHANGE: u32 = 5;
const POLL_PAUSE: Seconds = 0.2;
pub const AGONES_BATCH: Seconds = 0.5;
/// Agones's allocator by default, and the agent or an allocator with short batches.
pub const BATCHES: [Seconds; 2] = [AGONES_BATCH, TICK];

#[derive(Clone, Copy)]
pub enum Autoscaler {
    Buffer(u32),
    Webhook(&'static str),
}

/// What a matchmaker does when there is no server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Waits,
    /// It calls again this long after each refusal.
    Retries(Seconds),
    /// It waits this long, and then calls again.
    WaitsAndRetries(Seconds),
    /// Its pause begins at a second, and doubles up to this.
    BacksOff(Seconds),
    GivesUp,
}

/// Which replica each of a match's tries goes to.
#[derive(Clone, Copy)]
pub enum Balancing {
    Random,
    RoundRobin,
    /// Always the first, as over a single gRPC connection.
    None,
}

#[derive(Clone)]
pub struct Scenario {
    pub caller: Caller,
    /// Matches that all begin at this time, beside those of `rate`.
    pub burst: (Seconds, usize),
    /// Each match makes its first call within this long of its beginning.
    pub scatter: Seconds,
    /// If not zero, matches wait for the next multiple of this, and call together.
    pub tick: Seconds,
    /// Each pause before a retry is longer by up to this, at random.
    pub jitter: Seconds,
    pub has_keys: bool,
    /// The time between the allocator's answers. It is rounded up to a tick.
    pub batch: Seconds,
    /// One cluster in each tier.
    pub tiers: Vec<Tier>,
    pub sync: Seconds,
    pub match_length: Seconds,
    pub patience: Seconds,
    pub length: Seconds,
    /// Calls a second, by time.
    pub rate: fn(Seconds) -> f64,
    pub replicas: usize,
    pub has_redis: bool,
    pub balancing: Balancing,
    /// Agones 1.59 or later.
    pub counts_allocations: bool,
    /// A review's figures are up to this old, as they are when Agones's controller is busy.
    pub report_lag: Seconds,
}

#[derive(Clone)]
pub struct Tier {
    pub autoscaler: Autoscaler,
    pub startup: Seconds,
    pub ready_at_first: u32,
    /// Servers that its nodes have room for.
    pub nodes_hold: usize,
    pub more_nodes_at: Seconds,
    pub opens_at: Seconds,
    pub lost_at: Seconds,
    /// When a rolling update runs.
    pub rolls: Range<Seconds>,
}

#[derive(Default)]
pub struct Outcome {
    /// Each call's arrival and its wait, which is infinite if it got no server.
    pub calls: Vec<(Seconds, Seconds)>,
    pub clusters: Vec<Cluster>,
    /// The share served at once, as the first replica's metrics have it for the first tier.
    pub reported_at_once: f64,
    batch: Seconds,
}

#[derive(Default)]
pub struct Cluster {
    desired: u32,
    unscheduled: u32,
    /// During a rolling update, the spare servers of the old version.
    old_spare: Option<u32>,
    /// When each will be Ready.
    starting: VecDeque<Seconds>,
    ready: u32,
    /// When each ends.
    matches: VecDeque<Seconds>,
    pub allocations: u64,
    /// Its figures at the latest ticks, newest first.
    statuses: VecDeque<Status>,
    /// Server-seconds outside a match, starting included.
    pub idle: f64,
    pub created: u32,
    /// Servers that were deleted while a call wanted one.
    pub deleted_in_need: u32,
    pub answers: Vec<(Seconds, u32)>,
    /// The servers that were Ready or starting at each review.
    pub spare: Vec<(Seconds, u32)>,
}

struct Call {
    arrived: Seconds,
    key: Option<u64>,
    replica: usize,
    /// `None` between two tries.
    entry: Option<Entry>,
    /// The tier whose next batch it is in.
    asking: Option<usize>,
    /// It has found no server, and is told so at this time.
    refused_at: Option<Seconds>,
    not_before: Seconds,
}

impl Cluster {
    fn status(&self) -> Status {
        let pending = self.starting.len() as u32 + self.unscheduled;
        status(self.matches.len() as u32, self.ready, pending)
    }

    fn advance(&mut self, now: Seconds, tier: &Tier, is_needed: bool, rng: &mut Rng) {
        while self.matches.pop_front_if(|end| *end <= now).is_some() {}
        while self.starting.pop_front_if(|at| *at <= now).is_some() {
            self.ready += 1;
        }
        self.unscheduled = 0;
        // Agones runs the old version's spare servers on top, up to its default `maxSurge` of 25%.
        let spare = self.ready + self.starting.len() as u32;
        self.old_spare = (tier.rolls.contains(&now)).then(|| self.old_spare.unwrap_or(spare));
        let desired = self.desired + self.old_spare.unwrap_or(0).min(self.desired.div_ceil(4));
        // On one node, Agones deletes starting servers first, in the order of their random names.
        for _ in desired.max(self.matches.len() as u32)..self.status().replicas {
            match self.starting.len() {
                0 => self.ready -= 1,
                starting => drop(self.starting.remove(rng.usize(..starting))),
            }
            self.deleted_in_need += u32::from(is_needed);
        }
        let running = self.status().replicas;
        for count in running..desired {
            if (count as usize) < tier.nodes_hold || now > tier.more_nodes_at {
                self.starting.push_back(now + tier.startup);
                self.created += 1;
            } else {
                self.unscheduled += 1;
            }
        }
        self.idle += TICK * f64::from(self.ready + self.starting.len() as u32);
    }
}

fn wait(ledger: &mut Ledger, entry: &mut Entry) {
    if !entry.waits {
        ledger.wait(entry);
    }
}

impl Scenario {
    /// The same seed gives the same arrivals, whatever the autoscalers.
    pub fn run(&self, seed: u64) -> Outcome {
        let (mut arrivals, mut rng) = (Rng::with_seed(seed), Rng::with_seed(!seed));
        let (mut scattering, mut jitter) = (Rng::with_seed(seed + 1), Rng::with_seed(seed + 2));
        // The ledger rounds times to two ticks, so without an offset every other time would be a tie.
        let offset = TICK * Rng::with_seed(seed + 4).f64();
        let mut lags = Rng::with_seed(seed + 3);
        let names = Vec::from_iter((0..self.tiers.len()).map(|at| format!("tier-{at}")));
        let policies = Vec::from_iter((0..).zip(&names).map(|(at, name)| policy(name, at, 1)));
        let kind = kind(&policies, &[arena()]);
        let mut rigs = Vec::from_iter((0..self.replicas).map(|_| rig(&[])));
        // For each replica with a line, its calls served since a poll found nothing, and when the
        // last was. Only the first in line polls, and each server gives further calls a turn.
        let mut successes = vec![None::<(usize, Seconds)>; self.replicas];
        let mut repeats = Vec::from_iter(rigs.iter().map(|_| Repeats::default()));
        let mut clusters = Vec::from_iter(self.tiers.iter().map(|tier| Cluster {
            desired: tier.ready_at_first,
            ready: tier.ready_at_first,
            ..Cluster::default()
        }));
        let sync = (self.sync / TICK).round() as u32;
        let batch = (self.batch / TICK).ceil() as u32;
        let phases = Vec::from_iter(clusters.iter().map(|_| (rng.u32(..sync), rng.u32(..batch))));
        let (mut calls, mut ended) = (Vec::<Call>::new(), Vec::new());
        let mut until_next_call = -arrivals.f64().ln();

        for tick in 0..(self.length / TICK) as u32 {
            let now = f64::from(tick) * TICK + offset;
            let is_up =
                |at: &usize| (self.tiers[*at].opens_at..self.tiers[*at].lost_at).contains(&now);
            let next_up = |from: usize| (from..self.tiers.len()).find(is_up);
            for rig in &mut rigs {
                rig.now = now;
                let lost = (0..names.len()).filter(|at| !is_up(at));
                rig.closed = lost.map(|at| (names[at].clone(), Access::Down)).collect();
            }
            if tick % EXCHANGE == 0 {
                if self.has_redis {
                    exchange(&mut rigs);
                }
                rigs.iter_mut().for_each(Rig::plan);
            }

            until_next_call -= (self.rate)(now) * TICK;
            let mut new = self.burst.1 * usize::from(tick == (self.burst.0 / TICK) as u32);
            let is_due = tick.is_multiple_of((self.tick / TICK).round().max(1.0) as u32);
            while is_due && until_next_call < 0.0 {
                until_next_call -= arrivals.f64().ln();
                new += 1;
            }
            for _ in 0..new {
                calls.push(Call {
                    arrived: now,
                    key: self.has_keys.then(|| scattering.u64(..)),
                    replica: 0,
                    entry: None,
                    asking: None,
                    refused_at: None,
                    not_before: now + self.scatter * scattering.f64(),
                });
            }

            let mut ahead = vec![0; rigs.len()];
            calls.retain_mut(|call| {
                if call.entry.is_none() && now < call.not_before {
                    return true;
                }
                let entry = call.entry.get_or_insert_with(|| {
                    call.replica = match self.balancing {
                        Balancing::Random => rng.usize(..rigs.len()),
                        Balancing::RoundRobin => (call.replica + 1) % rigs.len(),
                        Balancing::None => 0,
                    };
                    rigs[call.replica].arrive(&kind, call.key)
                });
                let (ledger, line) = (&mut rigs[call.replica].ledger, &mut successes[call.replica]);
                match call.asking {
                    _ if call.refused_at.is_some() => {}
                    Some(at) if tick % batch != phases[at].1 => {}
                    Some(at) if clusters[at].ready > 0 && is_up(&at) => {
                        let cluster = &mut clusters[at];
                        cluster.ready -= 1;
                        cluster.allocations += 1;
                        cluster.matches.push_back(now + self.match_length);
                        ledger.end(now, entry, served_by(&names[at]));
                        *line = line.map(|(count, _)| (count + 1, now));
                        ended.push((call.arrived, now - call.arrived));
                        return false;
                    }
                    Some(at) => {
                        call.asking = next_up(at + 1);
                        let waits = match self.caller {
                            Caller::Waits => true,
                            Caller::WaitsAndRetries(wait) => now < entry.arrived + wait,
                            _ => false,
                        };
                        if call.asking.is_none() && waits {
                            *line = line.filter(|(_, at)| *at == now).or(Some((0, now)));
                            call.not_before = now + POLL_PAUSE;
                            wait(ledger, entry);
                        } else if call.asking.is_none() {
                            // All the matches send the same request.
                            let hold = match self.has_keys || entry.waits {
                                true => 0.0,
                                false => repeats[call.replica].hold(0, now, now - entry.arrived),
                            };
                            call.refused_at = Some(now + hold);
                        }
                    }
                    None if now > call.arrived + self.patience => {
                        ledger.end(now, entry, End::Unserved);
                        ended.push((call.arrived, f64::INFINITY));
                        return false;
                    }
                    None if line.is_some_and(|(count, _)| ahead[call.replica] > 3 * count) => {
                        wait(ledger, entry);
                    }
                    None => call.asking = next_up(0).filter(|_| now >= call.not_before),
                }
                if call.refused_at.take_if(|at| *at <= now).is_some() {
                    ledger.end(now, entry, End::Unserved);
                    let pause = match self.caller {
                        Caller::Waits | Caller::WaitsAndRetries(_) => 0.0,
                        Caller::Retries(pause) => pause + self.jitter * jitter.f64(),
                        Caller::BacksOff(most) => most.min(now - call.arrived + 1.0),
                        Caller::GivesUp => {
                            ended.push((call.arrived, f64::INFINITY));
                            return false;
                        }
                    };
                    (call.entry, call.not_before) = (None, now + pause);
                }
                ahead[call.replica] += 1;
                true
            });
            for (line, length) in successes.iter_mut().zip(ahead) {
                *line = line.filter(|_| length > 0);
            }

            for at in (0..clusters.len()).filter(is_up) {
                let (cluster, tier) = (&mut clusters[at], &self.tiers[at]);
                cluster.statuses.truncate((self.report_lag / TICK) as usize);
                cluster.statuses.push_front(Status {
                    allocations: cluster.allocations * u64::from(self.counts_allocations),
                    ..cluster.status()
                });
                if tick % sync == phases[at].0 {
                    // No later review has older figures.
                    cluster
                        .statuses
                        .truncate(lags.usize(1..=cluster.statuses.len()));
                    let status = *cluster.statuses.back().unwrap();
                    cluster.desired = match tier.autoscaler {
                        Autoscaler::Buffer(size) => status.allocated_replicas + size,
                        Autoscaler::Webhook(query) => {
                            rigs[rng.usize(..self.replicas)].review(&names[at], query, status)
                        }
                    };
                    cluster.answers.push((now, cluster.desired));
                    (cluster.spare).push((now, status.replicas - status.allocated_replicas));
                }
                let is_needed = calls.iter().any(|call| now > call.arrived + 2.0);
                cluster.advance(now, tier, is_needed, &mut rng);
            }
        }
        let demand = rigs[0].planner.fleets.sorted().next().map(|it| &it.demand);
        Outcome {
            reported_at_once: demand.map_or(0.0, |it| it.at_once / (it.at_once + it.not_at_once)),
            calls: ended,
            batch: f64::from(batch) * TICK,
            clusters,
        }
    }
}

impl Outcome {
    pub fn unserved(&self) -> usize {
        self.calls
            .iter()
            .filter(|call| call.1.is_infinite())
            .count()
    }

    pub fn p95_wait(&self) -> Seconds {
        let mut waits = Vec::from_iter(self.calls.iter().map(|(_, wait)| *wait));
        waits.sort_by(f64::total_cmp);
        waits[(waits.len() * 95).div_ceil(100) - 1]
    }

    /// Of the calls that came after `from`, the part that took no more than a batch in each tier.
    pub fn served_at_once(&self, from: Seconds) -> f64 {
        let limit = self.clusters.len() as f64 * self.batch + 2.0 * TICK;
        let calls = self.calls.iter().filter(|(arrived, _)| *arrived >= from);
        calls.clone().filter(|(_, wait)| *wait <= limit).count() as f64 / calls.count() as f64
    }

    /// The first tier's mean number of servers that were Ready or starting.
    pub fn spare(&self, time: Range<Seconds>) -> f64 {
        let within = self.clusters[0]
            .spare
            .iter()
            .filter(|it| time.contains(&it.0));
        within.clone().map(|it| f64::from(it.1)).sum::<f64>() / within.count() as f64
    }

    pub fn idle(&self) -> f64 {
        self.clusters.iter().map(|cluster| cluster.idle).sum()
    }
}
