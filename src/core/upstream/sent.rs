//! An attempt's request on its way, and what the breakers learn from how it ends.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until},
};

use super::{AddressHistory, Method, Peer, RawReply, Route, Stream, failures::Access, outcome};
use crate::routing::{Outcome, timing::OVERDUE};

const NO_ANSWER: &str = "a call got no answer in time";

/// A request that the cluster may act on. Dropping it cancels the request.
pub struct Sent<'r> {
    route: &'r Route,
    address: Arc<AddressHistory>,
    reply: BoxFuture<'static, RawReply>,
    at: Instant,
    /// The address's count of answers when this was sent.
    answers_before: u32,
    /// A request counts for or against its cluster only once.
    is_counted: bool,
    pub is_answered_by_agent: bool,
}

impl<'r> Sent<'r> {
    pub fn new(
        route: &'r Route,
        stream: Stream,
        headers: HeaderMap,
        frame: Bytes,
        now: Instant,
    ) -> Self {
        Self {
            route,
            reply: (stream.send)(Method::Allocate, headers, frame),
            at: now,
            answers_before: stream.address.answers.load(Relaxed),
            address: stream.address,
            is_counted: false,
            is_answered_by_agent: false,
        }
    }

    /// Returns the outcome and its time. It can be dropped and called again, until it has returned once.
    pub async fn outcome(&mut self) -> (Outcome, Instant) {
        let reply = (&mut self.reply).await;
        self.is_answered_by_agent = reply.is_from(Peer::Agent);
        let is_from_agones = reply.is_from(Peer::Allocator);
        let is_its_fault = reply.may_be_its_fault();
        // The breakers serve every namespace, and this refusal is for one.
        let is_for_the_namespace = reply.refuses_the_namespace();
        let mut outcome = outcome::of_reply(reply, self.route.source(&self.address));
        let keeps_failing = !outcome.is_healthy() && is_its_fault && self.address.breaker.is_open();
        if is_for_the_namespace || keeps_failing {
            self.route.eject(&self.address, outcome.message());
        }
        if is_for_the_namespace && self.route.without_ejected().is_some() {
            outcome = Outcome::Returned(outcome.message().to_owned());
        }
        let (cluster, now) = (&self.route.cluster, Instant::now());
        if outcome.is_healthy() {
            cluster.pace.answered(now, now - self.at);
            self.address.answers.fetch_add(1, Relaxed);
        }
        match outcome {
            Outcome::Allocated(_) => self.route.failures.got_a_server(Access::Write, now),
            Outcome::Contention {
                may_have_allocated: true,
            } => self.route.failures.could_not_write(self.at),
            Outcome::Empty if is_from_agones => self.route.resync_now_and_then(now),
            _ => {}
        }
        // An answer that comes after its attempt was overdue shows only that the cluster is slow.
        if !std::mem::replace(&mut self.is_counted, true) {
            if outcome.is_healthy() {
                self.address.breaker.succeeded();
                self.route.speaks_for().inspect(|it| it.succeeded());
            } else if is_for_the_namespace {
                self.route.failures.failed(Access::Write, self.at);
                cluster.note_error(outcome.message());
            } else if is_its_fault {
                self.route.failures.failed(Access::Write, self.at);
                blame(&self.address, self.route, outcome.message(), false);
            }
        }
        (outcome, now)
    }

    /// Counts the silence so far against the address and the cluster.
    pub fn count_as_overdue(&mut self) {
        self.is_counted = true;
        self.route.failures.failed(Access::Write, self.at);
        blame(&self.address, self.route, NO_ANSWER, true);
    }
}

/// A hung cluster must be noticed even when all its callers give up early. So a cancelled request
/// that had been silent for long still counts once it would have been overdue, unless the address
/// has answered somebody by then.
impl Drop for Sent<'_> {
    fn drop(&mut self) {
        if self.is_counted {
            return;
        }
        let now = Instant::now();
        let (address, at, answers_before) = (self.address.clone(), self.at, self.answers_before);
        if now - at >= self.route.cluster.pace.long_silence(now)
            && let Ok(runtime) = Handle::try_current()
        {
            let route = self.route.clone();
            runtime.spawn(async move {
                sleep_until(at + OVERDUE).await;
                if address.answers.load(Relaxed) == answers_before {
                    route.failures.failed_after(Access::Write, at, now - at);
                    blame(&address, &route, NO_ANSWER, true);
                }
            });
        }
    }
}

fn blame(address: &AddressHistory, route: &Route, error: &str, is_hanging: bool) {
    let now = Instant::now();
    address.breaker.failed(now);
    if let Some(cluster) = route.speaks_for() {
        cluster.failed(now, is_hanging);
        cluster.note_error(error);
    }
}
