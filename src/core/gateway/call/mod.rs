//! One allocation call, from its arrival until every server that it may have allocated has an owner.
//!
//! This file lets a queue rewrite the call ([`rewrite`]), admits it, takes its idempotency [`key`],
//! gets a server, and answers. `docs/architecture.md` lists the other files in the order for reading.
//!
//! The caller is answered once, by its deadline, and nothing is sent for it afterwards. A server
//! is handed over, kept under its key, or given to recovery: exactly one of the three.

mod attempt;
mod demand;
mod failover;
mod in_doubt;
mod join;
mod journal;
mod key;
mod race;
mod reply;
mod rewrite;
mod target;
mod wait;
mod waiter;

use std::{future::poll_fn, ops::ControlFlow, sync::Arc};

use allocgate_api::{Failure, Handle, Request, Seats, Server, Tenancy};
use allocgate_config::auth::Principal;
use allocgate_telemetry::{CallTrace, Protocol};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use tokio::{sync::SetOnce, time::Instant};

use self::{
    attempt::Attempt,
    demand::Demand,
    failover::{Failover, NoWait},
    in_doubt::Recovered,
    journal::Journal,
    race::Race,
    reply::{Responder, Summary},
    rewrite::Rewrite,
};
use super::{
    Caller, Gateway, Incoming, Success,
    admission::Permit,
    options::{self, Options},
    wait_limit::WaitPermit,
};
use crate::{
    idempotency::Answer,
    lookup::SentAttempt,
    routing::{Evidence, Rules},
    upstream::Route,
};

/// What is known of a call even if its request cannot be read.
struct Envelope<'c> {
    gateway: &'c Gateway,
    protocol: Protocol,
    arrived: Instant,
    principal: &'c Principal,
    /// As the caller sent them.
    headers: &'c HeaderMap,
    rewrite: &'c Rewrite<'c>,
    /// `None` if the request could not be read.
    namespace: Option<&'c str>,
    request_id: HeaderValue,
    trace: Option<Box<Mutex<CallTrace>>>,
}

/// An admitted call. Its attempts run side by side, and share this.
struct Call<'c> {
    envelope: &'c Envelope<'c>,
    gateway: &'c Gateway,
    permit: &'c Permit<'c>,
    rules: &'c Rules,
    /// As the caller sent it. An attempt carries the request of its own [`target::Wanted`].
    request: &'c Request,
    options: &'c Options<'c>,
    /// The server that the call joins, if it is a join.
    joins: Option<&'c Handle>,
    journal: &'c Journal<'c>,
    /// Set when the caller has been refused or has gone, for the attempts that run on under its key.
    was_refused: SetOnce<()>,
}

/// The attempt that has a server for this call.
enum Served {
    /// It got the server while it was running.
    Directly(Arc<Attempt>),
    /// It had ended in doubt, in this call or in an earlier one with the same idempotency key.
    Recovered(Box<Recovered>),
}

/// What each step of a search returns. It breaks, and so `?` ends the whole search, as soon as any
/// attempt has a server or the call cannot go on.
type Flow<T = ()> = ControlFlow<Result<Served, Failure>, T>;

impl Gateway {
    /// Answers the caller, and then sees the call's attempts to their end. The future must not be
    /// dropped early, even if the caller hangs up.
    pub async fn serve(&self, incoming: Incoming<'_>, caller: &mut impl Caller) {
        let request = read_request(incoming.message, incoming.headers);
        let allocation = request.as_ref().ok().filter(|(_, joins)| joins.is_none());
        let mut rewrite = Rewrite::new(allocation.map(|(request, _)| request), incoming.principal);
        let added = rewrite.add_headers(&self.snapshot.load().queues, incoming.headers);
        let trace = self.observer.trace(incoming.headers, incoming.arrived);
        let envelope = Envelope {
            gateway: self,
            protocol: incoming.protocol,
            arrived: incoming.arrived.into(),
            principal: incoming.principal,
            headers: incoming.headers,
            rewrite: &rewrite,
            namespace: request
                .as_ref()
                .ok()
                .map(|(request, _)| request.namespace()),
            request_id: options::request_id(rewrite.with_added(incoming.headers)),
            trace: trace.map(|trace| Box::new(Mutex::new(*trace))),
        };
        let responder = &mut Responder::new(&envelope, caller);
        let admitted = match added.as_ref().and(request.as_ref()) {
            Ok((request, joins)) => admit(&envelope, request, joins.as_ref(), responder).await,
            Err(failure) => Err(failure.clone()),
        };
        if let Err(failure) = admitted {
            responder.refuse(failure, &Summary::default());
        }
    }
}

/// The request, and the handle of the server that it joins.
fn read_request(
    message: Result<bytes::Bytes, Failure>,
    headers: &HeaderMap,
) -> Result<(Request, Option<Handle>), Failure> {
    let request = Request::parse(message?)
        .map_err(|_| Failure::BadRequest("the message is not a valid AllocationRequest".into()))?;
    Ok(match options::handle(headers)? {
        Some(handle) => (request.joining(&handle), Some(handle)),
        None => (request, None),
    })
}

/// Takes what the call needs in order to run, and runs it. An error is for the caller, who has had
/// no answer yet.
async fn admit(
    envelope: &Envelope<'_>,
    request: &Request,
    joins: Option<&Handle>,
    responder: &mut Responder<'_, impl Caller>,
) -> Result<(), Failure> {
    let gateway = envelope.gateway;
    // A join has its server already, so there is nothing to wait for.
    let headers = envelope.rewrite.with_added(envelope.headers);
    let mut options = Options::parse(headers, envelope.arrived, gateway, joins.is_none())?;
    let permit = gateway.admission.admit(envelope.principal, request)?;
    request.check_actions()?;
    // A request with too many parts is refused before it takes a key. No queue changes their number.
    target::parts_of(request, &gateway.settings.rules)?;
    let wait_permit = options.wait.and_then(|_| gateway.wait_limit.admit(&permit));
    if options.wait.is_some() && wait_permit.is_none() {
        options.deny_wait(envelope.arrived + gateway.settings.total_timeout);
    }

    let mut journal = Journal::without_key(gateway);
    if let Some(key) = options.key {
        let keyed = key::KeyedCall {
            key,
            request,
            options: &options,
            permit: &permit,
            has_wait_permit: wait_permit.is_some(),
        };
        match Box::pin(key::take(keyed, responder)).await? {
            key::Start::Answered => return Ok(()),
            key::Start::Search(keyed) => journal = keyed,
        }
    }

    let call = Call {
        envelope,
        gateway,
        permit: &permit,
        rules: &gateway.settings.rules,
        request,
        options: &options,
        joins,
        journal: &journal,
        was_refused: SetOnce::new(),
    };
    let undelivered = call.run(wait_permit, responder).await;
    journal.close(undelivered).await;
    Ok(())
}

impl<'c> Call<'c> {
    /// Searches and answers. Returns the server that the call got and could not hand over, if any.
    async fn run(
        &'c self,
        wait_permit: Option<WaitPermit<'_>>,
        responder: &mut Responder<'_, impl Caller>,
    ) -> Option<Box<Answer>> {
        let mut race = Race::new(self);
        let mut demand = Demand::of(self);
        let result = tokio::select! {
            biased;
            () = poll_fn(|cx| responder.poll_gone(cx)) => Err(Failure::CallerGone),
            failure = self.journal.key_lost() => Err(failure),
            flow = self.get_server(&mut race, &mut demand, wait_permit) => match flow {
                ControlFlow::Break(result) => result,
                ControlFlow::Continue(failure) => Err(failure),
            },
        };
        let result = match result {
            Ok(served) => self.accept(&served).await.map(|()| served),
            failed => failed,
        };
        demand.end(&result);

        // An attempt that is still unanswered runs on only if a retry could have its server.
        race.cancel(result.is_err() && self.journal.can_keep_a_server());
        match result {
            Ok(served) => self.hand_over(&served, &mut race, responder).await,
            Err(failure) => {
                let summary = Summary::of_failure(self, &race);
                self.journal.note_failure(&failure, &summary);
                responder.refuse(failure, &summary);
                let _ = self.was_refused.set(());
                let late = Box::pin(race.finish()).await?;
                self.accept(&late).await.ok()?;
                Some(self.answer(&late))
            }
        }
    }

    /// Breaks with a server, or continues with what to tell a caller who gets none. It may be
    /// dropped at any point, because the attempts belong to `race`.
    async fn get_server(
        &'c self,
        race: &mut Race<'c>,
        demand: &mut Demand<'c>,
        wait_permit: Option<WaitPermit<'_>>,
    ) -> Flow<Failure> {
        if let Some(handle) = self.joins {
            return Box::pin(join::join(self, handle, race)).await;
        }
        race.in_doubt.look_first().await?;
        let failure = match wait_permit {
            None => Failover::new(self, race, demand, NoWait).run().await?,
            Some(permit) => wait::wait(self, race, demand, permit).await?,
        };
        demand.hold_refusal(&failure).await;
        ControlFlow::Continue(failure)
    }

    /// Fails if the gateway is shutting down, or the caller has lost its rights. This is checked
    /// before each attempt, and about once a second during a wait.
    fn check_may_go_on(&self) -> Result<(), Failure> {
        if self.options.is_cut_off_by_shutdown(self.gateway) {
            return Err(Failure::shutting_down());
        }
        self.envelope.check_rights()
    }

    /// Refuses a server that holds only part of the caller's party. Agones drops the players who do
    /// not fit, and still answers with the server.
    ///
    /// A join matches only a server with room for all, so it needs this check only if it sets a
    /// capacity. The game may change that capacity at the same moment, which no selector can see.
    async fn accept(&self, served: &Served) -> Result<(), Failure> {
        let cut = (self.request.has_actions().then(|| self.request.decoded()))
            .filter(|actions| self.joins.is_none() || Seats::depend_on_capacity(actions))
            .and_then(|actions| Seats::cut(&actions, &served.server().decoded()));
        let Some(why) = cut else {
            return Ok(());
        };
        Box::pin((self.journal).discard(self.record_of(served), self.options.deadline)).await;
        Err(Failure::PartyWasCut(why))
    }

    /// Answers the caller with the server. Returns that server if the answer certainly did not arrive.
    async fn hand_over(
        &self,
        served: &Served,
        race: &mut Race<'_>,
        responder: &mut Responder<'_, impl Caller>,
    ) -> Option<Box<Answer>> {
        let (handle, was_in_doubt) = match served {
            Served::Directly(attempt) => (
                &attempt.handle,
                attempt.was_found() || !race.is_latest(attempt),
            ),
            Served::Recovered(recovered) => (&recovered.attempt.handle, true),
        };
        // A backfill that went whole to an agent was given a handle in advance, which is of use
        // only if the call has begun a new match.
        let is_for_this_match = |handle: &Handle| {
            !self.request.is_backfill()
                || self.joins.is_some()
                || served.server().match_stamp() == Some(handle.stamp())
        };
        let cluster = &served.route().cluster;
        let success = Success {
            server: served.server().clone(),
            cluster: cluster.header.clone(),
            replayed: matches!(served, Served::Recovered(recovered) if recovered.is_from_earlier_call),
            handle: handle
                .clone()
                .filter(|handle| served.server().is_findable && is_for_this_match(handle)),
        };
        let summary = Summary::of_success(race, was_in_doubt.then_some(&cluster.name));
        let (answer, deadline) = (|| self.answer(served), self.options.deadline);
        (self
            .journal
            .hand_over(&success, answer, &summary, deadline, responder))
        .await
    }

    /// The server as a key stores it.
    fn answer(&self, served: &Served) -> Box<Answer> {
        let attempt = self.record_of(served);
        Box::new(Answer {
            message: served.server().message().to_vec().into(),
            cluster: served.route().cluster.name.clone(),
            namespace: (attempt.handle.is_none()).then(|| self.request.namespace().to_owned()),
            attempt: Some(attempt),
        })
    }

    fn record_of(&self, served: &Served) -> SentAttempt {
        let server = served.server();
        let attempt = match served {
            Served::Directly(attempt) => attempt.record(self),
            Served::Recovered(recovered) => recovered.attempt.clone(),
        };
        let has_backfilled = attempt.has_backfilled(server);
        let backfill = attempt.backfill || has_backfilled;
        SentAttempt {
            evidence: Evidence::Server,
            handle: attempt
                .handle
                .filter(|_| server.is_findable && !has_backfilled),
            backfill,
            backfilled: (backfill && server.tenancy == Tenancy::Shared)
                .then(|| server.match_stamp())
                .flatten(),
            untracked: attempt.untracked || !server.is_findable,
            ..attempt
        }
    }
}

impl Served {
    fn server(&self) -> &Server {
        match self {
            Self::Directly(attempt) => attempt.server().expect("it has won"),
            Self::Recovered(recovered) => &recovered.found.server,
        }
    }

    fn route(&self) -> &Arc<Route> {
        match self {
            Self::Directly(attempt) => &attempt.target.route,
            Self::Recovered(recovered) => &recovered.found.route,
        }
    }
}

impl Envelope<'_> {
    /// The caller may have lost its rights while the call waited: in a queue, behind its key, or
    /// for a cluster.
    fn check_rights(&self) -> Result<(), Failure> {
        self.gateway
            .admission
            .recheck(self.principal, self.namespace)
    }
}

/// Ends the search if `result` is an error.
fn or_stop<T>(result: Result<T, Failure>) -> Flow<T> {
    match result {
        Ok(value) => ControlFlow::Continue(value),
        Err(failure) => ControlFlow::Break(Err(failure)),
    }
}
