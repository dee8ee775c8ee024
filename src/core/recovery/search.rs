//! The search for one attempt's server: lookups that label it, each in its turn in the queue.

use std::time::Duration;

use allocgate_api::Lookup;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::queue::Job;
use crate::{
    lookup::{LookupEnd, MISSES_FOR_AN_ATTEMPT, Search, SentAttempt, Tally, schedule},
    routing::{Evidence, timing::OVERDUE},
    upstream::{Purpose, Upstreams},
};

/// How long a search goes on if its cluster does not answer. Its servers outlast such an outage.
pub const MAX_SEARCH_TIME: Duration = Duration::from_secs(24 * 3600);
/// A search that has run this long ends as soon as the replica has no route to its cluster.
pub const WITHOUT_A_ROUTE: Duration = Duration::from_secs(600);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

pub enum Conclusion {
    /// With the server's name.
    Labelled(String),
    NotFound,
    /// The cluster did not answer in time, for this reason.
    Unanswered(String),
    /// Shutdown came first.
    Interrupted,
}

pub async fn run(
    upstreams: &Upstreams,
    attempt: &SentAttempt,
    job: &Job,
    closing: &CancellationToken,
) -> Conclusion {
    let started = Instant::now();
    let purpose = if attempt.released {
        Purpose::Caller
    } else {
        Purpose::EndedAttempt
    };
    let mut search = Search::new(attempt.dated_stamp(), Lookup::MarkOrphaned, purpose);
    search.time_limit = LOOKUP_TIMEOUT;
    // A server that is known to exist and keeps being missed has probably dropped out of Agones's cache.
    if attempt.evidence == Evidence::Server {
        search.misses_before_resync = MISSES_FOR_AN_ATTEMPT;
    }
    let usual = schedule::in_recovery(attempt, started);
    let mut last_effort = None;
    loop {
        let (tally, is_closing) = (search.tally(), closing.is_cancelled());
        if is_closing && last_effort.is_none() {
            last_effort = Some(schedule::at_shutdown(attempt, Instant::now()));
        }
        let next = match &last_effort {
            Some(schedule) => schedule(&tally),
            None => usual(&tally),
        };
        match next {
            None if tally.why_unanswered().is_some() => return Conclusion::Interrupted,
            None => return Conclusion::NotFound,
            Some(at) if is_closing => sleep_until(at).await,
            Some(at) => tokio::select! {
                biased;
                () = closing.cancelled() => continue,
                () = job.server_is_known.notified() => {}
                () = sleep_until(at) => {}
            },
        }

        let has_route = (upstreams.ways_to(&attempt.place).iter()).any(|way| way.is_same_cluster);
        let limit = match has_route {
            true => MAX_SEARCH_TIME,
            false => WITHOUT_A_ROUTE,
        };
        let time_left = limit.saturating_sub(started.elapsed());
        if time_left.is_zero() {
            return giving_up(&tally, started);
        }
        // The wait for a slot is cut short now and then, to see whether the route has gone.
        let slot = timeout(time_left.min(WITHOUT_A_ROUTE), job.slot(attempt, &tally));
        let Ok(slot) = Box::pin(slot).await else {
            continue;
        };
        // The policies may have changed since the last lookup.
        let ways = upstreams.ways_to(&attempt.place);
        let mut lookup = Box::pin(search.once(&ways));
        let in_time = timeout(OVERDUE, &mut lookup).await.ok();
        // A lookup that hangs gives up its slot, so that the cluster's return is noticed at once.
        let is_answered =
            |found: &Option<_>| found.is_some() || search.tally().why_unanswered().is_none();
        slot.end(in_time.as_ref().is_some_and(is_answered));
        let found = match in_time {
            Some(found) => found,
            None => lookup.await,
        };
        if let Some(found) = found {
            return Conclusion::Labelled(found.server.name().into());
        }
    }
}

fn giving_up(tally: &Tally, started: Instant) -> Conclusion {
    Conclusion::Unanswered(match tally.why_unanswered() {
        Some(cause) => cause.into(),
        None if tally.clears_attempt(started) => return Conclusion::NotFound,
        None if tally.last == Some(LookupEnd::Contention) => {
            "other writes to the server kept getting in first".into()
        }
        None => "too many lookups were waiting for the cluster".into(),
    })
}
