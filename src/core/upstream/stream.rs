//! One request's stream: leased, then sent, then judged.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use h2::client::SendRequest;
use http::HeaderMap;

use super::{
    Route,
    address::Address,
    cluster::{Cluster, Seat},
    exchange::{Exchange, Fault, Reply},
    link::Slot,
    outcome,
};
use crate::routing::{Outcome, timing::OVERDUE};

const NO_ANSWER: &str = "a call got no answer in time";

/// A stream that is ready for one request.
pub struct Lease {
    sender: SendRequest<Bytes>,
    address: Arc<Address>,
    slot: Slot,
    seat: Option<Seat>,
}

/// A request that may be acted on. Dropping it resets the stream, which may or may not stop it.
pub struct Sent {
    reply: BoxFuture<'static, Result<Reply, Fault>>,
    address: Arc<Address>,
    slot: Slot,
    _seat: Option<Seat>,
    blamed: bool,
    at: Instant,
    /// The address's count of answers when this was sent.
    answers_before: u32,
}

impl Lease {
    pub(super) fn new(address: &Arc<Address>, (slot, sender): (Slot, SendRequest<Bytes>)) -> Self {
        Self {
            sender,
            address: address.clone(),
            slot,
            seat: None,
        }
    }

    pub(super) fn seated(self, seat: Option<Seat>) -> Self {
        Self { seat, ..self }
    }

    /// An error means that the request was not sent.
    pub fn send(self, headers: HeaderMap, frame: Bytes) -> Result<Sent, Outcome> {
        let Self {
            mut sender,
            address,
            slot,
            seat,
        } = self;
        match Exchange::start(&mut sender, &address.dialer.allocate_uri, headers, frame) {
            Ok(exchange) => Ok(Sent {
                reply: exchange.reply().boxed(),
                at: Instant::now(),
                answers_before: address.answers.load(Relaxed),
                address,
                slot,
                _seat: seat,
                blamed: false,
            }),
            Err(fault) => Err(Outcome::Returned(fault.to_string())),
        }
    }
}

impl Sent {
    /// The outcome of an attempt, which the breakers learn from.
    pub fn poll_outcome(&mut self, route: &Route, cx: &mut Context<'_>) -> Poll<Outcome> {
        let reply = ready!(self.reply.poll_unpin(cx));
        let at_fault = match &reply {
            // A GOAWAY is routine, and a lost connection is one failure however many calls it held.
            Err(Fault::Returned(error)) => error.is_reset(),
            Err(Fault::Lost(error)) if !error.is_reset() => {
                !self.slot.link.blamed.swap(true, Relaxed)
            }
            _ => true,
        };
        let outcome = outcome::of_reply(reply, self.source(route));
        if outcome.is_healthy() {
            let now = Instant::now();
            route.cluster.pace.answered(now, now - self.at);
            self.address.answers.fetch_add(1, Relaxed);
        }
        match &outcome {
            // An answer that comes after its attempt was overdue shows only that the cluster is slow.
            _ if self.blamed => {}
            _ if outcome.is_healthy() => {
                self.address.breaker.succeeded();
                route.cluster.succeeded();
            }
            failure if at_fault => self.blame(route, failure.message(), false),
            _ => {}
        }
        Poll::Ready(outcome)
    }

    pub(super) async fn outcome_unjudged(&mut self, route: &Route) -> Outcome {
        outcome::of_reply((&mut self.reply).await, self.source(route))
    }

    /// Counts the wait for this answer against the address and the cluster.
    pub fn overdue(&mut self, route: &Route) {
        self.blame(route, NO_ANSWER, true);
    }

    /// Resets the stream. A hung cluster must still be noticed when all its callers are impatient,
    /// so a long silence counts once it would have been overdue, if the address has answered nobody.
    pub fn cancel(self, route: &Route) {
        let now = Instant::now();
        if self.blamed || now - self.at < route.cluster.pace.long_silence(now) {
            return;
        }
        let Self {
            address,
            at,
            answers_before,
            ..
        } = self;
        let cluster = route.cluster.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until((at + OVERDUE).into()).await;
            if address.answers.load(Relaxed) == answers_before {
                blame(&address, &cluster, NO_ANSWER, true);
            }
        });
    }

    fn blame(&mut self, route: &Route, error: &str, hanging: bool) {
        if !std::mem::replace(&mut self.blamed, true) {
            blame(&self.address, &route.cluster, error, hanging);
        }
    }

    fn source(&self, route: &Route) -> &str {
        if route.local {
            "local"
        } else {
            &self.address.dialer.label
        }
    }
}

fn blame(address: &Address, cluster: &Cluster, error: &str, hanging: bool) {
    let now = Instant::now();
    address.breaker.failed(now);
    cluster.failed(now, hanging);
    cluster.note_error(error);
}
