//! The one way to ask a cluster whether a stamped server is there.
//!
//! Agones has no lookup call. So a lookup is an allocation whose selector matches only the
//! Allocated server with that stamp. A hit is certain, but a miss proves little:
//!
//! - It may have overtaken the allocation that it looks for.
//! - Within one batch, Agones hides a server from every request but the first that asks for it.
//! - It also hides a server for as long as a write to it hangs, and after a write that has failed. A
//!   *resync* before the last lookup brings such a server back.
//! - After a policy edit, the cluster's name may lead to another cluster. A miss there counts for
//!   nothing, until a hit has shown that it is the same cluster.
//! - Backfills can take a server in every batch, and so hide it from any number of lookups.
//!
//! An agent hides nothing, so one miss there shows that a match has ended. It shows no more of an
//! attempt than any other miss does, because that attempt's write can still land.
//!
//! Contention is no miss at all: Agones picked the server, so it exists. A [`Search`] keeps the
//! [`Tally`] by these rules, and a [`schedule`] says when to ask again.

pub mod schedule;
mod sent_attempt;
mod tally;

use std::{sync::Arc, time::Duration};

use allocgate_api::{DatedStamp, Lookup, Server, Tenancy, is_from_earlier_match};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

pub use self::{
    sent_attempt::{SentAttempt, wall_clock},
    tally::{LookupEnd, MISSES_BEFORE_RESYNC, MISSES_FOR_AN_ATTEMPT, Tally},
};
use crate::{
    routing::{Outcome, timing::OVERDUE},
    upstream::{Looked, Purpose, Route, Way},
};

pub const NO_ROUTE: &str = "no policy leads to the endpoints that this server came from";

/// The lookups for one server.
pub struct Search {
    wanted: DatedStamp,
    lookup: Lookup,
    purpose: Purpose,
    /// The time limit for each lookup.
    pub time_limit: Duration,
    /// After this many misses, each lookup at Agones's allocator begins with a resync.
    pub misses_before_resync: usize,
    /// It outlives the future that is searching, which may be dropped at any time.
    tally: Mutex<Tally>,
}

#[derive(Clone)]
pub struct Found {
    pub server: Server,
    pub route: Arc<Route>,
}

impl Search {
    pub fn new(wanted: DatedStamp, lookup: Lookup, purpose: Purpose) -> Self {
        Self {
            wanted,
            lookup,
            purpose,
            time_limit: OVERDUE,
            misses_before_resync: MISSES_BEFORE_RESYNC,
            tally: Mutex::default(),
        }
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().clone()
    }

    /// Whether the misses show that an attempt has no server, so surely that later calls need not
    /// look again. That is never so where backfills may be asking for the same server.
    pub fn clears_for_good(&self, allocates_until: Instant) -> bool {
        self.lookup == Lookup::Find && self.tally.lock().clears_attempt(allocates_until)
    }

    /// Looks until the server is found, or `schedule` gives no time for another lookup. `ways` is
    /// called for each lookup, because the policies can change during a long search.
    pub async fn run(
        &self,
        ways: impl Fn() -> Vec<Way>,
        schedule: impl Fn(&Tally) -> Option<Instant>,
    ) -> Option<Found> {
        loop {
            sleep_until(schedule(&self.tally())?).await;
            if let Some(found) = self.once(&ways()).await {
                return Some(found);
            }
        }
    }

    /// Makes one lookup, and another if that one fails before its time limit. A cluster usually has
    /// several copies of its allocator or agent, and the second goes to one that has not just died.
    pub async fn once_with_a_retry(&self, ways: &[Way]) -> Option<Found> {
        let expires = Instant::now() + self.time_limit;
        let has_failed_early = || self.tally().last_error().is_some() && Instant::now() < expires;
        match self.once(ways).await {
            None if has_failed_early() => self.once(ways).await,
            found => found,
        }
    }

    /// Makes one lookup. It tries the ways in their order, until one gives an answer that counts.
    /// Two at once could reach one allocator, where one would hide the server from the other.
    pub async fn once(&self, ways: &[Way]) -> Option<Found> {
        let missing_since = self.tally.lock().missing_since(self.misses_before_resync);
        self.tally.lock().begin(Instant::now());
        let mut failure = ways.is_empty().then(|| NO_ROUTE.to_owned());
        let mut answer = None;
        for way in ways {
            let (route, is_same_cluster) = (&way.route, way.is_same_cluster);
            let looked = route.look_up(self.lookup, self.wanted, self.purpose, self.time_limit);
            let Looked { outcome, is_exact } = match missing_since {
                Some(since) => Box::pin(route.with_resyncs(since, looked)).await,
                None => looked.await,
            };
            match outcome {
                Outcome::Allocated(server) if is_exact || !self.runs_a_later_match(&server) => {
                    way.note_server_found();
                    let route = route.clone();
                    return Some(Found { server, route });
                }
                Outcome::Contention { .. } => answer = Some(LookupEnd::Contention),
                Outcome::Allocated(_) | Outcome::Empty => {
                    answer = is_same_cluster.then_some(LookupEnd::Miss);
                    self.tally.lock().is_surely_absent = is_same_cluster && is_exact;
                }
                failed => failure = failure.or_else(|| Some(failed.message().to_owned())),
            }
            if answer.is_some() {
                break;
            }
        }
        let end = answer.or(failure.map(LookupEnd::Failed));
        (self.tally.lock()).end(end.unwrap_or(LookupEnd::MissElsewhere), Instant::now());
        None
    }

    /// Whether Agones's allocator chose this server by a share label from an earlier match.
    /// An agent checks that by itself.
    fn runs_a_later_match(&self, server: &Server) -> bool {
        let shared = match self.lookup {
            Lookup::FindShared => self.wanted.stamp,
            Lookup::FindEither(shared) => shared,
            _ => return false,
        };
        // A match that nobody has shared has no label of its own, whatever the clocks say.
        let is_outdated = server.tenancy == Tenancy::Sole
            || is_from_earlier_match(self.wanted.sent_at, server.began);
        is_outdated
            && server.latest_stamp() != Some(shared)
            && server.match_stamp() != Some(self.wanted.stamp)
    }
}
