//! When to believe that a server which was handed over is gone.
//!
//! Within one batch, Agones hides a server from every request but the first that asks for it. So a
//! miss may only mean that another replica, or a backfill, came first. The more often a request
//! has missed, the sooner it asks again: the one that has lost most leads the next batch.

use std::time::{Duration, Instant};

/// Each batch serves one replica, so fewer than this many can safely want one server at once.
const CONVINCING_MISSES: u32 = 10;
/// How long a replica that has just been answered leaves the server to those that missed.
pub const REST: Duration = Duration::from_millis(270);
/// What each miss takes off that.
const HEAD_START: Duration = Duration::from_millis(30);
/// Spreads the misses out where answers come faster than Agones's batches.
pub const SPACING: Duration = Duration::from_millis(400);

#[derive(Debug, Default)]
pub struct Misses {
    count: u32,
    first: Option<Instant>,
}

impl Misses {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Counts a miss, and says when to ask again. `None`: the server is gone.
    pub fn ask_again_at(&mut self, now: Instant) -> Option<Instant> {
        let spread = *self.first.get_or_insert(now) + SPACING * self.count;
        self.count += 1;
        let in_order = now + REST.saturating_sub(HEAD_START * self.count);
        (self.count < CONVINCING_MISSES).then_some(in_order.max(spread))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every replica always has another request for the server, and sends one at a time.
    #[test]
    fn up_to_ten_replicas_never_hide_a_server_from_each_other_for_long_enough() {
        for seed in 0..500 {
            let (mut random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
            let count = random.usize(2..=10);
            let mut up_to = |limit| Duration::from_millis(random.u64(..limit));
            let mut replicas =
                Vec::from_iter((0..count).map(|_| (start + up_to(500), Misses::default())));
            for batch in (1..60).map(|number| start + Duration::from_millis(500) * number) {
                replicas.sort_by_key(|(arrives, _)| *arrives);
                let (winner, losers) = replicas.split_first_mut().unwrap();
                *winner = (batch + up_to(50) + REST, Misses::default());
                for (arrives, misses) in losers {
                    let next = misses.ask_again_at(batch + up_to(15));
                    *arrives =
                        next.unwrap_or_else(|| panic!("seed {seed}: a live server counts as gone"));
                }
            }
        }
    }

    #[test]
    fn instant_misses_convince_no_sooner_than_six_batches_would() {
        let (start, mut misses) = (Instant::now(), Misses::default());
        let asked = std::iter::successors(Some(start), |now| misses.ask_again_at(*now));
        assert_eq!(asked.last().unwrap() - start, Duration::from_millis(3200));
    }
}
