//! Finds or labels a server that was handed over.

use allocgate_api::{DatedStamp, Failure, Handle, Lookup, Stamp, Tenancy};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{
    lookup::{Found, NO_ROUTE, Search, SentAttempt, Tally, schedule, wall_clock},
    routing::timing::{ONE_BATCH, TWO_BATCHES},
    upstream::{Place, Purpose, Route, Upstreams, Way},
};

/// A match that a caller has come back to.
pub struct Match {
    wanted: DatedStamp,
    /// This is false if that stamp did not begin the match, or did so before there were match labels.
    /// The server can then be found only until a later call overwrites the stamp.
    is_match_label: bool,
    /// An agent can find the server by that stamp for the whole match, even without the label.
    has_receipt: bool,
    known_by: KnownBy,
    pub ways: Vec<Way>,
    /// [`Self::prefer_agent`] has found that only agents will be asked.
    pub is_behind_agent: bool,
}

enum KnownBy {
    Handle(Handle),
    Place(Place),
}

impl Match {
    pub fn by_handle(handle: &Handle, upstreams: &Upstreams) -> Self {
        Self {
            wanted: handle.dated_stamp(),
            is_match_label: true,
            has_receipt: false,
            known_by: KnownBy::Handle(handle.clone()),
            ways: upstreams.ways_for(handle),
            is_behind_agent: false,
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
            has_receipt: attempt.went_to_agent,
            known_by: KnownBy::Place(attempt.place.clone()),
            ways: upstreams.ways_to(&attempt.place),
            is_behind_agent: false,
        }
    }

    pub fn stamp(&self) -> Stamp {
        self.wanted.stamp
    }

    pub fn handle(&self) -> Option<&Handle> {
        match &self.known_by {
            KnownBy::Handle(handle) => Some(handle),
            KnownBy::Place(_) => None,
        }
    }

    /// Takes account of the edits, failures and hits since the ways were chosen. It keeps the old
    /// ways if there is now none.
    pub fn choose_ways_again(&mut self, upstreams: &Upstreams) {
        let ways = match &self.known_by {
            KnownBy::Handle(handle) => upstreams.ways_for(handle),
            KnownBy::Place(place) => upstreams.ways_to(place),
        };
        if !ways.is_empty() {
            self.ways = ways;
        }
    }

    /// A cluster's old endpoints may still find a match although they cannot write. If this route is
    /// retired and has failed a write, this returns the routes in use, which a join should try first.
    pub fn ways_to_try_before(&self, route: &Route) -> Vec<Way> {
        let in_use = self.ways.iter().filter(|way| !way.route.is_retired);
        let is_needed = route.is_retired && route.failures.has_failed_a_write();
        Vec::from_iter(in_use.filter(|_| is_needed).cloned())
    }

    /// As [`Self::find`], but by a way that can write, if one has the match within half of the time.
    pub async fn find_for_join(&self, deadline: Instant) -> Result<Found, Failure> {
        let found = self.find().await?;
        let others = self.ways_to_try_before(&found.route);
        if others.is_empty() {
            return Ok(found);
        }
        let (search, now) = (self.search(), Instant::now());
        // The join itself needs time too.
        let give_up_at = now
            + (deadline - now)
                .saturating_sub(TWO_BATCHES)
                .min((deadline - now) / 2);
        match timeout_at(
            give_up_at,
            search.run(|| others.clone(), schedule::for_match),
        )
        .await
        {
            Ok(Some(found)) => Ok(found),
            // The name probably means another cluster now, and later joins need not ask it again.
            _ => {
                found.route.failures.forget_writes();
                Ok(found)
            }
        }
    }

    /// Chooses between an agent and Agones's allocator, where both may lead to the match. The agent is
    /// quicker and writes nothing for a find, so it becomes the only way if it has this match.
    pub async fn prefer_agent(&mut self, deadline: Instant) {
        // A retired route gets no health checks, so it can seem to be an agent when it is not.
        let has_choice = self.ways.len() > 1;
        let is_agent = |way: &Way| way.route.is_agent() && !(way.route.is_retired && has_choice);
        self.is_behind_agent = self.ways.iter().all(is_agent);
        let agent = (self.ways.iter()).position(|way| is_agent(way) && !way.route.is_down());
        let Some(at) = agent.filter(|_| !self.is_behind_agent) else {
            return;
        };
        // An agent that stalls must leave time for the allocator.
        let now = Instant::now();
        let give_up_at = now + ONE_BATCH.min((deadline - now) / 4);
        if let Ok(Some(found)) =
            timeout_at(give_up_at, self.search().once(&self.ways[at..=at])).await
        {
            self.prefer(&found);
            self.ways.truncate(1);
            self.is_behind_agent = true;
        }
    }

    /// Puts first the way by which the server was found, which surely leads to its cluster.
    pub fn prefer(&mut self, found: &Found) {
        let is_that_way = |way: &Way| way.route.place.endpoints == found.route.place.endpoints;
        if let Some(at) = self.ways.iter().position(is_that_way) {
            self.ways[..=at].rotate_right(1);
            self.ways[0].is_same_cluster = true;
        }
    }

    /// What it means that these lookups have stopped without the server.
    pub fn why_not_found(&self, tally: &Tally) -> Failure {
        let doubt = tally
            .missing_since(0)
            .and_then(|since| self.why_hidden(since));
        match tally.last_error() {
            // Calls that expect an agent take no lock, and can hide the server from each other.
            _ if tally.shows_match_ended() && self.is_behind_agent && !tally.is_surely_absent => {
                Failure::busy("Agones's allocator answered in place of the agent; repeat the call")
            }
            None if let Some(why) = doubt => Failure::busy(why),
            _ if tally.shows_match_ended() && self.is_match_label => Failure::Ended,
            _ if tally.is_surely_absent && self.has_receipt => Failure::Ended,
            _ if tally.shows_match_ended() => Failure::MayBeShared,
            Some(why) => Failure::busy(format!("the server's cluster cannot be asked: {why}")),
            None => Failure::busy(NO_ROUTE),
        }
    }

    /// Why Agones's allocator may have been hiding a running match since then, if there is a reason.
    fn why_hidden(&self, since: Instant) -> Option<&'static str> {
        let age =
            (self.wanted.sent_at).map(|at| wall_clock().duration_since(at).unwrap_or_default());
        self.ways.iter().find_map(|way| {
            let failures = &way.route.failures;
            if failures.stalls.may_have_stalled_since(since) {
                Some("the cluster's writes hang, and Agones hides a server until its write ends")
            } else if age.is_some_and(|age| failures.outages.may_hide(age, since)) {
                Some("the cluster has just had an outage, and Agones may not see this match yet")
            } else {
                None
            }
        })
    }

    /// Fails with [`Failure::Ended`], or as busy. Without a match label or a receipt, a server that a
    /// later call has stamped looks like one that has ended, so the failure is [`Failure::MayBeShared`].
    pub async fn find(&self) -> Result<Found, Failure> {
        let search = self.search();
        match search.run(|| self.ways.clone(), schedule::for_match).await {
            Some(found) if found.server.tenancy == Tenancy::Orphaned => Err(Failure::Ended),
            Some(found) => Ok(found),
            None => Err(self.why_not_found(&search.tally())),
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
        while labelling.once_with_a_retry(&self.ways).await.is_none() {
            let tally = labelling.tally();
            if let Some(why) = tally.last_error() {
                return Err(Failure::busy(why.to_owned()));
            }
            let found = match self.find().await {
                // The label was written, perhaps, and only its answer was lost.
                Err(Failure::Ended) if tally.has_failed => break,
                found => found?,
            };
            if found.server.tenancy == Tenancy::Shared && self.is_match_label {
                return Err(Failure::MayBeShared);
            }
            sleep_until(schedule::next_try(&tally)).await;
        }
        Ok(())
    }
}
