//! What happens in each scenario, and the scaling policies that meet it.

use std::time::Duration;

use clap::ValueEnum;

pub const STARTUP: Duration = Duration::from_secs(6);
pub const MATCH: Duration = Duration::from_secs(25);
pub const BATCH: Duration = Duration::from_millis(500);
pub const WAIT: Duration = Duration::from_secs(20);

/// More servers than any scenario needs.
const NO_CAP: usize = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// From 0.3 to 4 calls a second at once, and back
    Rush,
    /// To ten times the rate over ten start-up times
    Ramp,
    /// The rush, with the first of two tiers capped at half the peak
    Tiers,
    /// The first of two tiers is killed under a steady load
    Loss,
    /// The rush, spread over three gateways
    Replicas,
    /// The rush, with Agones's default sync of 30 s
    SlowSync,
}

/// For this many seconds, calls a second go evenly from one rate to the other.
type Phase = (f64, f64, f64);

const RUSH: &[Phase] = &[(20.0, 0.3, 0.3), (30.0, 4.0, 4.0), (50.0, 0.3, 0.3)];

pub struct Script {
    pub title: &'static str,
    pub note: &'static str,
    phases: &'static [Phase],
    /// The most servers in each tier, in order of priority. A tier is one cluster.
    pub caps: &'static [usize],
    pub sync_seconds: u32,
    pub first_tier_lost_at: Option<Duration>,
    pub entrants: Vec<Entrant>,
}

/// One way to scale the fleets.
#[derive(Clone, Copy)]
pub struct Entrant {
    pub name: &'static str,
    pub scaling: Scaling,
    pub gateways: usize,
    pub redis: bool,
}

#[derive(Clone, Copy)]
pub enum Scaling {
    /// Agones's own policy, with this buffer in every tier.
    Buffer(usize),
    /// The gateway's webhook, with this buffer in the first tier and none in the others.
    Webhook(usize),
}

const fn entrant(name: &'static str, scaling: Scaling) -> Entrant {
    Entrant {
        name,
        scaling,
        gateways: 1,
        redis: false,
    }
}

const SMALL_BUFFER: Entrant = entrant("Buffer 4", Scaling::Buffer(4));
const LARGE_BUFFER: Entrant = entrant("Buffer 32", Scaling::Buffer(32));
const ALLOCGATE: Entrant = entrant("allocgate", Scaling::Webhook(4));

impl Scenario {
    pub fn script(self) -> Script {
        let rush = Script {
            title: "A rush",
            note: "0.3 calls/s for 20 s, 4 for 30 s, then 0.3 for 50 s.",
            phases: RUSH,
            caps: &[NO_CAP],
            sync_seconds: 1,
            first_tier_lost_at: None,
            entrants: vec![SMALL_BUFFER, LARGE_BUFFER, ALLOCGATE],
        };
        let three = |name, redis| Entrant {
            name,
            gateways: 3,
            redis,
            ..ALLOCGATE
        };
        match self {
            Self::Rush => rush,
            Self::Ramp => Script {
                title: "A ramp",
                note: "1 call/s for 30 s, then rising to 10 over 60 s.",
                phases: &[(30.0, 1.0, 1.0), (60.0, 1.0, 10.0)],
                ..rush
            },
            Self::Tiers => Script {
                title: "Two tiers",
                note: "The rush, which needs 100 servers at its peak. The first tier holds 50.",
                caps: &[50, NO_CAP],
                ..rush
            },
            Self::Loss => Script {
                title: "The first tier is lost",
                note: "2 calls/s for 100 s. At 50 s, the first of two tiers is killed.",
                phases: &[(100.0, 2.0, 2.0)],
                caps: &[NO_CAP, NO_CAP],
                first_tier_lost_at: Some(Duration::from_secs(50)),
                ..rush
            },
            Self::Replicas => Script {
                title: "Three replicas",
                note: "The rush. Calls go to each gateway in turn, and the autoscaler asks one.",
                entrants: vec![
                    Entrant {
                        gateways: 3,
                        ..LARGE_BUFFER
                    },
                    three("allocgate, no Redis", false),
                    three("allocgate, Redis", true),
                ],
                ..rush
            },
            Self::SlowSync => Script {
                title: "A sync every 30 s",
                note: "The rush, with Agones's default sync.",
                sync_seconds: 30,
                ..rush
            },
        }
    }
}

impl Script {
    pub fn length(&self) -> Duration {
        Duration::from_secs_f64(self.phases.iter().map(|phase| phase.0).sum())
    }

    /// A Poisson process: drawn at each phase's highest rate, and thinned to the rate of the moment.
    pub fn arrivals(&self, seed: u64) -> Vec<Duration> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut arrivals, mut start) = (Vec::new(), 0.0);
        for &(seconds, from, to) in self.phases {
            let (highest, mut time) = (from.max(to), 0.0);
            loop {
                time -= (1.0 - rng.f64()).ln() / highest;
                if time >= seconds {
                    break;
                }
                if rng.f64() * highest < from + (to - from) * time / seconds {
                    arrivals.push(Duration::from_secs_f64(start + time));
                }
            }
            start += seconds;
        }
        arrivals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_follow_the_rate_and_the_seed() {
        let ramp = Scenario::Ramp.script();
        assert_eq!(ramp.arrivals(1), ramp.arrivals(1));
        assert_ne!(ramp.arrivals(1), ramp.arrivals(2));
        let mut thirds = [0.0_f64; 3];
        for due in (0..500).flat_map(|seed| ramp.arrivals(seed)) {
            thirds[due.as_secs() as usize / 30] += 1.0 / 500.0;
        }
        for (mean, expected) in thirds.into_iter().zip([30.0, 97.5, 232.5]) {
            assert!((mean / expected - 1.0).abs() < 0.03, "{thirds:?}");
        }
    }
}
