//! Applies the queues to one call. Routing sees only the headers and the request that come out.
//!
//! The headers are settled when the call arrives. The version is drawn again whenever the call is
//! planned anew, so a waiting call follows a rollback. The call's key is checked against the request
//! as it was sent, and so holds whatever the weights do.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
    time::Duration,
};

use allocgate_api::{Failure, Request, Tenancy};
use allocgate_config::auth::Principal;
use allocgate_telemetry::Ending;
use http::HeaderMap;
use parking_lot::Mutex;

use crate::{
    gateway::Success,
    queues::{Lot, Queue, QueueOutcome, Queues},
};

pub struct Rewrite<'c> {
    /// `None` for a call that no queue may apply to.
    call: Option<(&'c Request, &'c Principal)>,
    /// It is drawn when a queue first applies.
    lot: OnceLock<Lot>,
    /// For the answer, the metrics and the log.
    latest: Mutex<Option<Applied>>,
}

/// A call's queue, and the position of the version that it drew.
#[derive(Clone)]
pub struct Applied {
    pub queue: Arc<Queue>,
    drawn: Option<usize>,
}

impl<'c> Rewrite<'c> {
    /// `request` is `None` if it could not be read, and for a join, which has its server already.
    pub fn new(request: Option<&'c Request>, principal: &'c Principal) -> Self {
        // A caller with no right to the namespace learns no queue's name, and is counted in none.
        let request = request.filter(|request| principal.allows(request.namespace()));
        Self {
            call: request.map(|request| (request, principal)),
            lot: OnceLock::new(),
            latest: Mutex::new(None),
        }
    }

    /// Gives the call its queue, and returns its headers with those that the queue adds.
    pub fn complete_headers<'h>(
        &self,
        queues: &Queues,
        sent: &'h HeaderMap,
    ) -> Result<Cow<'h, HeaderMap>, Failure> {
        let Some((queue, request)) = self.find(queues) else {
            return Ok(Cow::Borrowed(sent));
        };
        *self.latest.lock() = Some(Applied::new(queue, None));
        queue.complete_headers(sent, request)
    }

    /// Gives the call its queue and version as these queues have them. Returns the request to route,
    /// unless that is the one which the caller sent.
    pub fn draw_version(&self, queues: &Queues) -> Result<Option<Request>, Failure> {
        let Some((queue, request)) = self.find(queues) else {
            *self.latest.lock() = None;
            return Ok(None);
        };
        let lot = *self.lot.get_or_init(|| Lot(fastrand::u32(..)));
        let (narrowed, drawn) = queue.narrow(request, lot)?.unzip();
        *self.latest.lock() = Some(Applied::new(queue, drawn));
        Ok(narrowed)
    }

    fn find<'q>(&self, queues: &'q Queues) -> Option<(&'q Arc<Queue>, &'c Request)> {
        let (request, principal) = self.call?;
        Some((queues.for_call(request, principal.name())?, request))
    }

    pub fn applied(&self) -> Option<Applied> {
        self.latest.lock().clone()
    }

    pub fn count(&self, ending: Ending, success: Option<&Success>, took: Duration) {
        let Some(Applied { queue, drawn }) = &*self.latest.lock() else {
            return;
        };
        let is_backfill = self.call.is_some_and(|(request, _)| request.is_backfill());
        let outcome = match (success, ending) {
            (Some(success), _) if success.replayed => QueueOutcome::Replayed,
            (Some(success), _) if is_backfill && success.server.tenancy != Tenancy::Sole => {
                QueueOutcome::Backfilled
            }
            (Some(success), _) => queue.count_match(*drawn, &success.server),
            (None, Ending::NoServer) => QueueOutcome::NoServer,
            (None, Ending::Refused) => QueueOutcome::Refused,
            (None, _) => QueueOutcome::Failed,
        };
        queue.count(*drawn, outcome, took);
    }
}

impl Applied {
    fn new(queue: &Arc<Queue>, drawn: Option<usize>) -> Self {
        let queue = queue.clone();
        Self { queue, drawn }
    }

    pub fn version(&self) -> Option<&str> {
        Some(&self.queue.rule.versions[self.drawn?].name)
    }
}
