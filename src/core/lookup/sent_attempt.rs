//! What is kept of an attempt so that any replica can look for its server later.

use std::time::{Duration, SystemTime};

use allocgate_api::{DatedStamp, Handle, Lookup, Server, Stamp};
use serde::{Deserialize, Serialize};

use crate::{routing::Evidence, upstream::Place};

/// An attempt that has allocated a server, or may have. Stored in Redis records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SentAttempt {
    pub stamp: Stamp,
    pub place: Place,
    /// The request had an ALLOCATED selector, so its server may be running a match.
    pub backfill: bool,
    /// No server carries the stamp: tracking was off, or another gateway replaced it.
    pub untracked: bool,
    pub sent_at: SystemTime,
    // The first release does not know the fields below. Without them a search only takes longer,
    // and a replay has no handle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    /// How many lookups its call and the retries have made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lookups: usize,
    /// Lookups have shown that it has no server, so a retry does not wait for more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleared: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub request_id: String,
    /// The handle of the server that it began a match on, or joined.
    #[serde(default, skip_serializing_if = "is_default")]
    pub handle: Option<Handle>,
    /// The stamp that began the match on which a backfill landed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backfilled: Option<Stamp>,
    /// The attempt carried all the parts of its call. This is the stamp of those for running
    /// matches, and `stamp` is that of those for Ready servers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_stamp: Option<Stamp>,
    /// It is known to have gone to an agent, which keeps a receipt of it on the server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub went_to_agent: bool,
    /// A caller gave the server back. Its match may have ended long ago, or never have existed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub released: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl SentAttempt {
    /// A tracked attempt for a Ready server, sent just now, about which nothing is known yet.
    pub fn new(stamp: Stamp, place: Place) -> Self {
        Self {
            stamp,
            place,
            backfill: false,
            untracked: false,
            sent_at: wall_clock(),
            evidence: Evidence::Silence,
            lookups: 0,
            cleared: false,
            request_id: String::new(),
            handle: None,
            backfilled: None,
            shared_stamp: None,
            went_to_agent: false,
            released: false,
        }
    }

    pub fn dated_stamp(&self) -> DatedStamp {
        self.with_date(self.stamp)
    }

    fn with_date(&self, stamp: Stamp) -> DatedStamp {
        let sent_at = Some(self.sent_at);
        DatedStamp { stamp, sent_at }
    }

    pub fn age(&self) -> Duration {
        wall_clock()
            .duration_since(self.sent_at)
            .unwrap_or_default()
    }

    pub fn time_left_to_allocate(&self) -> Duration {
        self.evidence.allocates_within().saturating_sub(self.age())
    }

    /// The stamp that began its server's match, if that is known.
    pub fn match_stamp(&self) -> Option<Stamp> {
        (self.handle.as_ref().map(Handle::stamp)).or(self.backfilled)
    }

    /// The stamp that its server has until the match ends, and the lookup for it. A match that began
    /// without a gateway has no stamp, but an agent keeps a receipt of each backfill's.
    pub fn lasting_stamp(&self) -> Option<(DatedStamp, Lookup)> {
        let own = (self.shared_stamp.unwrap_or(self.stamp), Lookup::FindShared);
        let of_match = self.match_stamp().map(|stamp| (stamp, Lookup::FindMatch));
        let (stamp, lookup) = of_match.or(self.went_to_agent.then_some(own))?;
        Some((self.with_date(stamp), lookup))
    }

    /// Whether the attempt carried all the parts, and one for a running match got this server.
    pub fn has_backfilled(&self, server: &Server) -> bool {
        self.shared_stamp.is_some() && server.match_stamp() != Some(self.stamp)
    }

    pub fn can_be_labelled(&self) -> bool {
        !self.backfill && !self.untracked
    }

    /// Which labels find its server. `among_backfills` is for a request that also had an ALLOCATED
    /// selector: calls like it will soon backfill the new match, and overwrite its stamp.
    pub fn lookup(&self, among_backfills: bool) -> Lookup {
        if let Some(shared) = self.shared_stamp {
            return Lookup::FindEither(shared);
        }
        match (self.backfill, among_backfills) {
            (true, _) => Lookup::FindShared,
            (false, true) => Lookup::FindMatch,
            (false, false) => Lookup::Find,
        }
    }
}

#[cfg(not(test))]
pub fn wall_clock() -> SystemTime {
    SystemTime::now()
}

#[cfg(test)]
pub use crate::simulation::wall_clock;
