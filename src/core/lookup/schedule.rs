//! When to make the next lookup. Each schedule is a pure function of the tally so far, and gives
//! `None` when the search is over.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    LookupEnd, SentAttempt, Tally,
    tally::{MISSES_FOR_A_MATCH, MISSES_FOR_AN_ATTEMPT},
};
use crate::routing::{
    Evidence,
    timing::{LATEST_ALLOCATION, ONE_BATCH},
};

/// How long a replica that has just been answered leaves a shared server to those that missed it.
pub const PAUSE_FOR_OTHER_REPLICAS: Duration = Duration::from_millis(270);
/// Each miss shortens a replica's [`PAUSE_FOR_OTHER_REPLICAS`] by this much, so that the replica
/// which has missed most often is first in the next batch.
const HEAD_START: Duration = Duration::from_millis(30);
/// Spreads the lookups out where answers come faster than Agones's batches.
const SPACING: Duration = Duration::from_millis(400);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_UNDER_A_KEY: Duration = Duration::from_secs(3);

/// The pause before each lookup for one attempt's server, from the start of the one before. The
/// first counts from the attempt's sending. A call and its recovery share this one list.
fn pauses(evidence: Evidence) -> &'static [u64] {
    match evidence {
        Evidence::Server | Evidence::Silence => {
            &[0, 600, 900, 1500, 2000, 3000, 7000, 15_000, 30_000, 60_000]
        }
        Evidence::Interruption => &[600, 2400, 12_000],
        Evidence::Error => &[0, 600, 5000],
    }
}

/// The last lookup is always left for recovery, which can label the server.
fn pause_in_call(evidence: Evidence, made: usize) -> Option<Duration> {
    let (_, in_call) = pauses(evidence).split_last()?;
    in_call.get(made).copied().map(Duration::from_millis)
}

/// For an attempt that has not answered yet.
pub fn while_unanswered(first_at: Instant) -> impl Fn(&Tally) -> Option<Instant> {
    move |tally| {
        let pause = pause_in_call(Evidence::Silence, tally.made)?;
        Some(tally.last_began.map_or(first_at, |began| began + pause))
    }
}

/// For an attempt that ended in doubt, while a call holds its key. That call may wait for minutes,
/// and the cluster may return at any time. So only misses that clear the attempt end this search.
pub fn until_cleared(
    first_at: Instant,
    allocates_until: Instant,
) -> impl Fn(&Tally) -> Option<Instant> {
    move |tally| {
        let Some(began) = tally.last_began else {
            return Some(first_at);
        };
        let pause = pause_in_call(Evidence::Silence, tally.made);
        let mut next = began
            + pause
                .unwrap_or(Duration::MAX)
                .min(LONGEST_PAUSE_UNDER_A_KEY);
        // After a miss, one more clears the attempt as soon as it can no longer allocate.
        if tally.last == Some(LookupEnd::Miss) {
            next = next.min(allocates_until.max(began + ONE_BATCH));
        }
        (!tally.clears_attempt(allocates_until)).then_some(next)
    }
}

/// For a call that stays until the given time for a lost answer. It leaves at once if two lookups in a
/// row fail; one may only have met the copy that lost the answer. `made_before` counts the lookups from
/// while the attempt was still silent.
pub fn after_lost_answer(
    evidence: Evidence,
    sent_at: Instant,
    made_before: usize,
    until: Instant,
) -> impl Fn(&Tally) -> Option<Instant> {
    move |tally| {
        let pause = pause_in_call(evidence, tally.made)?;
        let next = match tally.last_began {
            None => sent_at + pause,
            Some(_) if tally.made == made_before => sent_at + ONE_BATCH,
            Some(began) if tally.failures_in_a_row == 1 => began,
            Some(_) if tally.why_unanswered().is_some() => return None,
            Some(began) => began + pause,
        };
        (next < until).then_some(next)
    }
}

/// For a server that was handed over, and that other requests may be asking for too.
pub fn for_match(tally: &Tally) -> Option<Instant> {
    let misses = tally.misses_anywhere();
    if tally.shows_match_ended() || misses >= MISSES_FOR_A_MATCH || tally.failures_in_a_row > 1 {
        return None;
    }
    match (&tally.last, tally.missed_between) {
        (Some(LookupEnd::Miss | LookupEnd::MissElsewhere), Some((first, latest))) => {
            let in_order =
                latest + PAUSE_FOR_OTHER_REPLICAS.saturating_sub(HEAD_START * misses as u32);
            Some(in_order.max(first + SPACING * (misses as u32 - 1)))
        }
        _ => Some(next_try(tally)),
    }
}

/// For a caller's lookup that may hit if it is simply repeated, as after contention.
pub fn next_try(tally: &Tally) -> Instant {
    (tally.last_began).map_or_else(Instant::now, |began| began + SPACING)
}

/// For recovery. Only misses use the list of pauses up, so the search outlasts an outage.
///
/// Backfills can land on the server until it is labelled. So the first lookup is not put off, although
/// it may overtake its attempt.
pub fn in_recovery(
    attempt: &SentAttempt,
    now: Instant,
) -> impl Fn(&Tally) -> Option<Instant> + use<> {
    let (all, age) = (pauses(attempt.evidence), attempt.age());
    let mut left = &all[attempt.lookups.min(all.len() - 1)..];
    // An attempt that its key has held for minutes has long since allocated, or never will.
    if age > 2 * LATEST_ALLOCATION {
        left = &[0; MISSES_FOR_AN_ATTEMPT][..left.len().min(MISSES_FOR_AN_ATTEMPT)];
    }
    move |tally| {
        let pause = Duration::from_millis(*left.get(tally.misses)?);
        Some(match tally.last_began {
            None => now + pause.saturating_sub(age.min(ONE_BATCH)),
            // No two lookups fall in one batch.
            Some(began) if tally.last == Some(LookupEnd::Miss) => began + pause.max(ONE_BATCH),
            Some(began) => began + PAUSE_AFTER_FAILURE,
        })
    }
}

/// For recovery once shutdown has begun: one lookup in each batch, for as long as that can help.
pub fn at_shutdown(
    attempt: &SentAttempt,
    now: Instant,
) -> impl Fn(&Tally) -> Option<Instant> + use<> {
    let first_at = now + ONE_BATCH.saturating_sub(attempt.age());
    let is_known = attempt.evidence == Evidence::Server;
    let allocates_until = if is_known {
        now
    } else {
        now + attempt.time_left_to_allocate()
    };
    move |tally| {
        let began = match tally.last_began {
            None => return Some(first_at),
            Some(began) if began < now => return Some(began + ONE_BATCH),
            Some(began) => began,
        };
        let is_hopeless = !is_known && began >= allocates_until && tally.why_unanswered().is_some();
        (!is_hopeless && !tally.clears_attempt(allocates_until)).then_some(began + ONE_BATCH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn miss(tally: &mut Tally, now: Instant) -> Option<Instant> {
        tally.begin(now);
        tally.end(LookupEnd::Miss, now);
        for_match(tally)
    }

    /// Every replica always has another request for the server, and sends one at a time.
    #[test]
    fn up_to_ten_replicas_never_hide_a_server_from_each_other_for_long_enough() {
        for seed in 0..500 {
            let (mut random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
            let count = random.usize(2..=10);
            let mut up_to = |limit| Duration::from_millis(random.u64(..limit));
            let mut replicas =
                Vec::from_iter((0..count).map(|_| (start + up_to(500), Tally::default())));
            for batch in (1..60).map(|number| start + Duration::from_millis(500) * number) {
                replicas.sort_by_key(|(arrives, _)| *arrives);
                let (winner, losers) = replicas.split_first_mut().unwrap();
                *winner = (
                    batch + up_to(50) + PAUSE_FOR_OTHER_REPLICAS,
                    Tally::default(),
                );
                for (arrives, tally) in losers {
                    *arrives = miss(tally, batch + up_to(15))
                        .unwrap_or_else(|| panic!("seed {seed}: a live server counts as gone"));
                }
            }
        }
    }

    #[test]
    fn instant_misses_convince_no_sooner_than_six_batches_would() {
        let (start, mut tally) = (Instant::now(), Tally::default());
        let asked = std::iter::successors(Some(start), |now| miss(&mut tally, *now));
        assert_eq!(asked.last().unwrap() - start, Duration::from_millis(3200));
    }
}
