//! When to look for one attempt's server, and when to stop. A miss proves nothing: the lookup may
//! have overtaken the allocation. A lookup that fails does not count, so the search outlasts an outage.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Doubt;
use super::clusters::Clusters;
use super::queue::Ticket;
use crate::routing::Found;
use crate::routing::timing::{ANSWER, LATEST_ALLOCATION, OVERDUE};

pub const PATIENCE: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Of two lookups at once, one may miss.
const CONVINCING_MISSES: usize = 2;

pub enum End {
    /// With the server's name.
    Labelled(String),
    NotFound,
    /// Time ran out without the cluster answering; with the last cause.
    Unanswered(String),
    /// Shutdown came first.
    Interrupted,
}

pub async fn run(
    clusters: &dyn Clusters,
    doubt: &Doubt,
    ticket: &Ticket,
    closing: &CancellationToken,
) -> End {
    let (started, age_at_start) = (Instant::now(), doubt.age());
    let mut pauses = pauses(doubt, age_at_start).iter().copied();
    let mut pause = pauses.next().unwrap_or_default();
    let (mut misses, mut cause) = (0, None);
    sleep(ANSWER.saturating_sub(age_at_start)).await;
    loop {
        let _ = timeout(pause.saturating_sub(ANSWER), closing.cancelled()).await;
        let turn = timeout_at(started + PATIENCE, ticket.turn(doubt));
        let Some(turn) = Box::pin(turn)
            .await
            .ok()
            .filter(|_| started.elapsed() < PATIENCE)
        else {
            return match cause {
                None if misses >= CONVINCING_MISSES => End::NotFound,
                None => End::Unanswered("too many lookups were waiting for the cluster".into()),
                Some(cause) => End::Unanswered(cause),
            };
        };
        let (began, last_effort) = (Instant::now(), closing.is_cancelled());
        let mut lookup = clusters.label(doubt);
        let in_time = timeout(OVERDUE, &mut lookup).await.ok();
        // A lookup that hangs gives up its slot, so that the cluster's return is noticed at once.
        turn.end(matches!(in_time, Some(Found::Server(_) | Found::Miss)));
        let found = match in_time {
            Some(found) => found,
            None => lookup.await,
        };
        let next = match found {
            Found::Server(server) => return End::Labelled(server.name().into()),
            Found::Miss => {
                (misses, cause) = (misses + 1, None);
                pauses.next()
            }
            Found::Failed(why) => {
                (misses, cause) = (0, Some(why));
                Some(PAUSE_AFTER_FAILURE)
            }
        };
        let can_still_allocate =
            age_at_start + started.elapsed() < doubt.evidence.allocates_within();
        pause = match next {
            None if !last_effort || !can_still_allocate => return End::NotFound,
            _ if !last_effort || can_still_allocate => next.unwrap_or_default(),
            _ if misses >= CONVINCING_MISSES => return End::NotFound,
            _ if misses == 0 => return End::Interrupted,
            _ => Duration::ZERO,
        };
        // Pauses run from one lookup's start to the next, and no two fall in one batch.
        tokio::time::sleep_until(began + ANSWER).await;
    }
}

/// What is left of the attempt's lookups: the last one at least.
fn pauses(doubt: &Doubt, age: Duration) -> &'static [Duration] {
    let all = doubt.evidence.lookup_pauses();
    let left = &all[doubt.lookups.min(all.len() - 1)..];
    // Such as an attempt that its key has held for minutes.
    if age > 2 * LATEST_ALLOCATION {
        return &[ANSWER; CONVINCING_MISSES][..left.len().min(CONVINCING_MISSES)];
    }
    left
}
