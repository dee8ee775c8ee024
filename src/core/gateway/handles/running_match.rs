//! Finds or labels a server that was handed over.

use std::slice::from_ref;

use allocgate_api::{DatedStamp, Failure, Handle, Lookup, Stamp, Tenancy};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{
    lookup::{Found, NO_ROUTE, Search, SentAttempt, schedule},
    routing::timing::ONE_BATCH,
    upstream::{Purpose, Upstreams, Way},
};

/// A match that a caller has come back to.
pub struct Match {
    wanted: DatedStamp,
    /// This is false if that stamp did not begin the match, or did so before there were match labels.
    /// The server can then be found only until a later call overwrites the stamp.
    is_match_label: bool,
    pub handle: Option<Handle>,
    pub ways: Vec<Way>,
}

impl Match {
    pub fn by_handle(handle: &Handle, upstreams: &Upstreams) -> Self {
        Self {
            wanted: handle.dated_stamp(),
            is_match_label: true,
            handle: Some(handle.clone()),
            ways: upstreams.ways_for(handle),
        }
    }

    pub fn by_attempt(attempt: &SentAttempt, upstreams: &Upstreams) -> Self {
        if let Some(handle) = &attempt.handle {
            return Self::by_handle(handle, upstreams);
        }
        let (wanted, lookup) =
            (attempt.lasting_stamp()).unwrap_or((attempt.dated_stamp(), Lookup::FindShared));
        Self {
            wanted,
            is_match_label: lookup == Lookup::FindMatch,
            handle: None,
            ways: upstreams.ways_to(&attempt.place),
        }
    }

    pub fn stamp(&self) -> Stamp {
        self.wanted.stamp
    }

    /// After a cluster has moved to an agent, its old allocator may still answer. The agent is quicker
    /// and writes nothing for a find, so it becomes the only way if it has this match.
    pub async fn prefer_agent(&mut self, deadline: Instant) {
        let is_agent = |way: &&Way| way.route.is_agent() && !way.route.is_down();
        let Some(agent) = self.ways.iter().find(is_agent) else {
            return;
        };
        if self.is_behind_agent() {
            return;
        }
        // An agent that stalls must leave time for the allocator.
        let now = Instant::now();
        let give_up_at = now + ONE_BATCH.min((deadline - now) / 4);
        let search = self.search();
        if let Ok(Some(found)) = timeout_at(give_up_at, search.once(from_ref(agent))).await {
            self.ways = vec![Way {
                route: found.route,
                is_same_cluster: true,
            }];
        }
    }

    /// Puts first the way by which the server was found.
    pub fn prefer(&mut self, found: &Found) {
        (self.ways).sort_by_key(|way| way.route.place.endpoints != found.route.place.endpoints);
    }

    /// Whether no request for this match can reach Agones's allocator, where two hide it from each other.
    pub fn is_behind_agent(&self) -> bool {
        self.ways.iter().all(|way| way.route.is_agent())
    }

    /// Fails with [`Failure::Ended`], or as busy. Without a match label, a server that a later call
    /// has stamped looks like one that has ended, so the failure is [`Failure::MayBeShared`].
    pub async fn find(&self) -> Result<Found, Failure> {
        let if_absent = match self.is_match_label {
            true => Failure::Ended,
            false => Failure::MayBeShared,
        };
        let search = self.search();
        let found = search.run(|| self.ways.clone(), schedule::for_match).await;
        let tally = search.tally();
        match (found, tally.last_error()) {
            (Some(found), _) if found.server.tenancy == Tenancy::Orphaned => Err(Failure::Ended),
            (Some(found), _) => Ok(found),
            _ if tally.shows_match_ended() => Err(if_absent),
            (None, Some(why)) => Err(Failure::busy(format!(
                "the server's cluster cannot be asked: {why}"
            ))),
            (None, None) => Err(Failure::busy(NO_ROUTE)),
        }
    }

    fn search(&self) -> Search {
        let lookup = match self.is_match_label {
            true => Lookup::FindMatch,
            false => Lookup::FindShared,
        };
        Search::new(self.wanted, lookup, Purpose::Caller)
    }

    /// Labels the server if no later call has stamped it. It fails as [`Self::find`] does, or with
    /// [`Failure::MayBeShared`].
    pub async fn release(&self) -> Result<(), Failure> {
        let labelling = Search::new(self.wanted, Lookup::MarkOrphaned, Purpose::Caller);
        while labelling.once(&self.ways).await.is_none() {
            let tally = labelling.tally();
            if let Some(why) = tally.last_error() {
                return Err(Failure::busy(why.to_owned()));
            }
            if self.find().await?.server.tenancy == Tenancy::Shared && self.is_match_label {
                return Err(Failure::MayBeShared);
            }
            sleep_until(schedule::next_try(&tally)).await;
        }
        Ok(())
    }
}
