//! When to look for one attempt's server, and when to stop. A miss proves nothing: the lookup may
//! have overtaken the allocation.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Doubt;
use super::clusters::{Clusters, Look};
use super::queue::Ticket;

pub const PATIENCE: Duration = Duration::from_secs(600);
/// Agones allocates in batches 500 ms apart; a lookup sooner after the attempt mostly misses.
const FIRST_LOOK: Duration = Duration::from_millis(600);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// At shutdown, an attempt younger than this may still allocate and is worth more than one look.
const STILL_LIKELY: Duration = Duration::from_secs(15);
/// The last this many lookups must have missed for the server to count as not found.
const CONVINCING_MISSES: usize = 2;

pub enum End {
    Labelled,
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
    let started = Instant::now();
    let age_at_start = doubt.sent_at.elapsed().unwrap_or_default();
    sleep(FIRST_LOOK.saturating_sub(age_at_start)).await;

    let (mut pause, mut misses) = (FIRST_PAUSE, 0);
    let mut cause = None;
    while started.elapsed() < PATIENCE {
        let Ok(turn) = Box::pin(timeout_at(started + PATIENCE, ticket.turn())).await else {
            break;
        };
        let last_effort = closing.is_cancelled();
        match clusters.label(doubt).await {
            Look::Labelled => return End::Labelled,
            Look::Miss => misses += 1,
            Look::Failed(why) => (misses, cause) = (0, Some(why)),
        }
        drop(turn);
        if !last_effort {
            let jittered = pause.mul_f64(0.8 + 0.4 * fastrand::f64());
            let _ = timeout(jittered, closing.cancelled()).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        } else if age_at_start + started.elapsed() < STILL_LIKELY {
            sleep(FIRST_PAUSE).await;
        } else if misses < CONVINCING_MISSES {
            return End::Interrupted;
        } else {
            break;
        }
    }
    if misses >= CONVINCING_MISSES {
        End::NotFound
    } else {
        End::Unanswered(
            cause.unwrap_or_else(|| "too many lookups were waiting for the cluster".into()),
        )
    }
}
