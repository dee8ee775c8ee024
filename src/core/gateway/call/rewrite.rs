//! Applies the queues to one call. Routing sees only the headers and the request that come out.
//!
//! The headers are settled when the call arrives. The version is drawn again whenever the call is
//! planned anew, so a waiting call follows a rollback. The call's key is checked against the request
//! as it was sent, and so holds whatever the weights do.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use allocgate_api::{Failure, Request, Server, Tenancy};
use allocgate_config::auth::Principal;
use allocgate_telemetry::Ending;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::{
    gateway::Success,
    queues::{Lot, Queue, QueueOutcome, Queues},
};

pub struct Rewrite<'c> {
    /// `None` for a call that no queue may apply to.
    call: Option<(&'c Request, &'c Principal)>,
    added: SmallVec<[(&'static HeaderName, HeaderValue); 2]>,
    /// It is drawn when a queue first applies.
    lot: OnceLock<Lot>,
    /// For the answer, the metrics and the log.
    latest: Mutex<Option<Applied>>,
}

/// A call's queue, and what the call is counted under there.
pub struct Applied {
    pub queue: Arc<Queue>,
    is_backfill: bool,
    /// The positions of the version that it drew, and of the version of its server.
    drawn: Option<usize>,
    given: Option<usize>,
}

impl<'c> Rewrite<'c> {
    /// `request` is `None` if it could not be read, and for a join, which has its server already.
    pub fn new(request: Option<&'c Request>, principal: &'c Principal) -> Self {
        // A caller with no right to the namespace learns no queue's name, and is counted in none.
        let request = request.filter(|request| principal.allows(request.namespace()));
        Self {
            call: request.map(|request| (request, principal)),
            added: SmallVec::new(),
            lot: OnceLock::new(),
            latest: Mutex::new(None),
        }
    }

    /// Gives the call its queue, and the headers of that queue. If one is refused, the others are
    /// still added, so that the refusal has the call's request id.
    pub fn add_headers(&mut self, queues: &Queues, sent: &HeaderMap) -> Result<(), Failure> {
        let Some((request, principal)) = self.call else {
            return Ok(());
        };
        let (latest, mut result) = (self.latest.get_mut(), Ok(()));
        *latest = Applied::find(queues, request, principal);
        if let Some(Applied { queue, .. }) = latest {
            for header in queue.headers_for(sent, request) {
                result = result.and(header.map(|header| self.added.push(header)));
            }
        }
        result
    }

    pub fn with_added<'h>(
        &'h self,
        sent: &'h HeaderMap,
    ) -> impl Iterator<Item = (&'h HeaderName, &'h HeaderValue)> {
        (sent.iter()).chain(self.added.iter().map(|(name, value)| (*name, value)))
    }

    /// Gives the call its queue and version as these queues have them. Returns the request to route,
    /// unless that is the one which the caller sent.
    pub fn draw_version(&self, queues: &Queues) -> Result<Option<Request>, Failure> {
        let Some((request, principal)) = self.call else {
            return Ok(None);
        };
        let mut latest = self.latest.lock();
        if !(latest.as_ref()).is_some_and(|applied| queues.has(&applied.queue)) {
            *latest = Applied::find(queues, request, principal);
        }
        let Some(Applied { queue, drawn, .. }) = &mut *latest else {
            return Ok(None);
        };
        let lot = *self.lot.get_or_init(|| Lot(fastrand::u32(..)));
        let narrowed;
        (narrowed, *drawn) = queue.narrow(request, lot)?.unzip();
        Ok(narrowed)
    }

    pub fn applied(&self) -> MutexGuard<'_, Option<Applied>> {
        self.latest.lock()
    }
}

impl Applied {
    fn find(queues: &Queues, request: &Request, principal: &Principal) -> Option<Self> {
        Some(Self {
            queue: queues.for_call(request, principal.name())?.clone(),
            is_backfill: request.is_backfill(),
            drawn: None,
            given: None,
        })
    }

    pub fn note_server(&mut self, server: &Server) {
        self.given = self.queue.version_on(server, self.drawn);
    }

    pub fn count(&self, ending: Ending, success: Option<&Success>, took: Duration) {
        let outcome = match (success, ending) {
            (Some(success), _) if success.replayed => QueueOutcome::Replayed,
            (Some(success), _) if self.is_backfill && success.server.tenancy != Tenancy::Sole => {
                QueueOutcome::Backfilled
            }
            (Some(_), _) => self.queue.count_match(self.drawn, self.given),
            (None, Ending::NoServer) => QueueOutcome::NoServer,
            (None, Ending::Refused) => QueueOutcome::Refused,
            (None, _) => QueueOutcome::Failed,
        };
        self.queue.count(self.drawn, outcome, took);
    }

    pub fn version(&self) -> Option<&str> {
        Some(&self.queue.rule.versions[self.drawn?].name)
    }
}
