//! Finds or labels a server that was handed over.

use allocgate_api::{Failure, Handle, Lookup, Server, Stamp, Tenancy};

use crate::{
    gateway::Success,
    lookup::{NO_ROUTE, Search, SentAttempt, Sighting, schedule},
    upstream::{Cluster, Purpose, Upstreams, Way},
};

/// A match that a caller has come back to.
pub struct Match {
    pub stamp: Stamp,
    /// This is false if `stamp` did not begin the match, or did so before there were match labels.
    /// The server can then be found only until a later call overwrites the stamp.
    is_match_label: bool,
    pub handle: Option<Handle>,
    pub ways: Vec<Way>,
}

impl Match {
    pub fn by_handle(handle: &Handle, upstreams: &Upstreams) -> Self {
        Self {
            stamp: handle.stamp(),
            is_match_label: true,
            handle: Some(handle.clone()),
            ways: upstreams.ways_for(handle),
        }
    }

    pub fn by_attempt(attempt: &SentAttempt, upstreams: &Upstreams) -> Self {
        if let Some(handle) = &attempt.handle {
            return Self::by_handle(handle, upstreams);
        }
        Self {
            stamp: attempt.backfilled.unwrap_or(attempt.stamp),
            is_match_label: attempt.backfilled.is_some(),
            handle: None,
            ways: upstreams.ways_to(&attempt.place),
        }
    }

    /// Fails with [`Failure::Ended`], or as busy. Without a match label, a server that a later call
    /// has stamped looks like one that has ended, so the failure is [`Failure::MayBeShared`].
    pub async fn find(&self) -> Result<Success, Failure> {
        let (lookup, if_absent) = match self.is_match_label {
            true => (Lookup::FindMatch, Failure::Ended),
            false => (Lookup::FindShared, Failure::MayBeShared),
        };
        let search = self.search(lookup);
        let found = search.run(schedule::for_match).await;
        let tally = search.tally();
        match (found, &tally.last) {
            (Some(found), _) if found.server.tenancy == Tenancy::Orphaned => Err(Failure::Ended),
            (Some(found), _) => Ok(self.found(found.server, &found.route.cluster)),
            _ if tally.shows_match_ended() => Err(if_absent),
            (None, Some(Sighting::Failed(why))) => Err(Failure::busy(format!(
                "the server's cluster cannot be asked: {why}"
            ))),
            _ => Err(Failure::busy(NO_ROUTE)),
        }
    }

    /// Labels the server if no later call has stamped it. It fails as [`Self::find`] does, or with
    /// [`Failure::MayBeShared`].
    pub async fn release(&self) -> Result<(), Failure> {
        let labelling = self.search(Lookup::MarkOrphaned);
        while labelling.once().await.is_none() {
            if let Some(Sighting::Failed(why)) = labelling.tally().last {
                return Err(Failure::busy(why));
            }
            if self.find().await?.server.tenancy == Tenancy::Shared && self.is_match_label {
                return Err(Failure::MayBeShared);
            }
        }
        Ok(())
    }

    /// The answer for a caller who was looking for this match.
    pub fn found(&self, server: Server, cluster: &Cluster) -> Success {
        Success {
            server,
            cluster: cluster.header.clone(),
            replayed: false,
            handle: self.handle.clone(),
        }
    }

    fn search(&self, lookup: Lookup) -> Search {
        Search::new(self.stamp, lookup, Purpose::Caller, self.ways.clone())
    }
}
