//! Carries out the call machine's steps, and tells it what happens. It decides nothing.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
    time::{Instant, SystemTime},
};

use allocgate_api::{Failure, Forward, Lookup, Request, Server, Stamp, headers};
use allocgate_scaling::End;
use allocgate_telemetry::UnknownResult;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use smallvec::SmallVec;

use super::{
    Caller, Success,
    call::Call,
    course::{Course, Target},
    demand::Demand,
    options::{Options, request_id_text},
    reply::{Trail, attempt_record},
    waiting::Waiter,
};
use crate::{
    idempotency::{Answer, Ending, by_deadline},
    recovery::Doubt,
    routing::{AttemptId, Choice, Evidence, Found, Machine, Outcome, Step, Wait, timing::OVERDUE},
    upstream::{Lease, Sent},
};

/// Of the clusters that a served call left out for being down, so many are named to telemetry.
const MAX_PASSED_OVER: usize = 4;

pub struct Driver<'d, 'c, C> {
    call: &'d mut Call<'c, C>,
    request: &'d Request,
    options: &'d Options<'d>,
    machine: Machine<'d, Course<'d>>,
    work: SmallVec<[(AttemptId, Work); 1]>,
    waiter: Option<Waiter<'d>>,
    /// `None` without `--scaling-port`, and once the call has its answer.
    demand: Option<Box<Demand<'d>>>,
    first_came: Instant,
    has_replied: bool,
    /// The call is a join whose attempt found no server. It has not been answered.
    has_missed: bool,
    /// How the call's key is left.
    ending: Ending,
}

enum Work {
    Connecting(BoxFuture<'static, Result<Lease, Outcome>>),
    Sent(Sent),
    LookingUp(BoxFuture<'static, Found>),
}

enum Event {
    Connected(Lease),
    Ended(Outcome),
    LookedUp(Found),
}

impl<'d, 'c, C: Caller> Driver<'d, 'c, C> {
    pub fn new(
        call: &'d mut Call<'c, C>,
        request: &'d Request,
        options: &'d Options<'d>,
        waiter: Option<Waiter<'d>>,
    ) -> Self {
        let (gateway, arrived) = (call.gateway, call.arrived);
        let joined = call.join.as_ref().map(|join| join.route.clone());
        let course = Course::new(gateway, request, options.placement.as_deref(), joined);
        let (rules, rng) = (gateway.settings.rules, fastrand::Rng::new());
        let mut machine = Machine::new(course, rules, options.deadline, rng);
        let mut first_came = arrived;
        if let Some((wait, waiter)) = options.wait.as_ref().zip(waiter.as_ref()) {
            let earlier = call
                .key
                .as_ref()
                .and_then(|key| gateway.retries.first_came(key.id));
            first_came = earlier.map_or(arrived, |earlier| earlier.min(arrived));
            machine.wait(Wait {
                lines: &gateway.waiters.lines,
                waker: waiter.waker(),
                arrived,
                first_came,
                until: wait.until,
                is_long: wait.is_long,
            });
        }
        machine.set_join(call.join.is_some());
        machine.set_keyed(call.key.is_some());
        for doubt in call.earlier_attempts() {
            let route = gateway.upstreams.routes_to(&doubt.place).into_iter().next();
            let target = route.map(|route| Target {
                route,
                selector: None,
                selectors: None,
                stamp: Some(doubt.stamp),
                handle: doubt.handle.clone(),
                earlier: Some(Box::new(doubt.clone())),
            });
            let open_for = doubt
                .evidence
                .allocates_within()
                .saturating_sub(doubt.age());
            let cluster = Choice::cluster_named(&doubt.place.cluster);
            machine.inherit(Instant::now(), cluster, target, open_for);
        }
        let demand = gateway
            .scaling
            .as_deref()
            .filter(|_| call.join.is_none())
            .map(|scaling| {
                let key = (options.key).map(|key| (call.principal.key_scope(), key.as_bytes()));
                let until = options.wait.as_ref().map_or(arrived, |wait| wait.until);
                Box::new(Demand::new(scaling, request, key, until - arrived))
            });
        Self {
            demand,
            call,
            request,
            options,
            machine,
            work: SmallVec::new(),
            waiter,
            first_came,
            has_replied: false,
            has_missed: false,
            ending: Ending::NoServer,
        }
    }

    /// Returns `true` if the call is a join that missed, which leaves its answer and its key to
    /// [`Call::join`].
    pub async fn run(&mut self) -> bool {
        let mut now = Instant::now();
        loop {
            match self.machine.step(now) {
                Step::Send {
                    attempt,
                    connect_by,
                } => {
                    let route = &self.machine.attempt(attempt).target.route;
                    if let Some(lease) = route.lease_now(now) {
                        self.send(attempt, lease, &mut now).await;
                    } else {
                        let lease = route.clone().lease(connect_by).boxed();
                        self.work.push((attempt, Work::Connecting(lease)));
                    }
                }
                Step::LookUp(id) => self.look_up(id),
                Step::Overdue(id) => {
                    for (_, work) in self.work.iter_mut().filter(|(owner, _)| *owner == id) {
                        if let Work::Sent(sent) = work {
                            sent.overdue(&self.machine.attempt(id).target.route);
                        }
                    }
                }
                Step::Close(id) => self.close(id),
                Step::Reply(result) => {
                    self.end_demand(&result);
                    (self.has_replied, self.waiter) = (true, None);
                    match result {
                        Ok((id, server)) => self.hand_over(id, server).await,
                        Err(failure) => self.refuse(failure),
                    }
                }
                Step::Keep(id, server) => {
                    self.ending = Ending::Undelivered(self.answer(id, &server).into());
                }
                Step::GiveUp(id) => self.give_up(id),
                Step::Sleep(until) => {
                    if let Some(demand) = &mut self.demand {
                        demand.follow(
                            self.machine.world.planned.as_ref(),
                            self.machine.is_in_line(),
                        );
                    }
                    if let Some(waiter) = self.waiter.as_mut().filter(|_| self.machine.is_in_line())
                    {
                        waiter.count_as_in_line();
                    }
                    let event = self.next_event(until).await;
                    now = Instant::now();
                    match event {
                        Some((id, Event::Connected(lease))) => self.send(id, lease, &mut now).await,
                        Some((id, Event::Ended(outcome))) => self.machine.ended(now, id, outcome),
                        Some((id, Event::LookedUp(found))) => {
                            self.machine.looked_up(now, id, found)
                        }
                        None => {
                            if let Err(failure) = self.call.check_rights() {
                                self.machine.stop(failure);
                            }
                        }
                    }
                }
                Step::Done => break,
            }
        }
        if self.call.key.is_some() && !self.has_missed {
            let ending = std::mem::replace(&mut self.ending, Ending::NoServer);
            Box::pin(self.call.release_key(ending)).await;
        }
        self.has_missed
    }

    /// `None`: the time has come, the call was woken, or it must stop.
    async fn next_event(&mut self, until: Instant) -> Option<(AttemptId, Event)> {
        let mut timer = pin!(tokio::time::sleep_until(until.into()));
        let mut woken = self.waiter.as_ref().map(|waiter| Box::pin(waiter.woken()));
        let key = self.call.key.as_ref().filter(|_| !self.has_replied);
        let mut stopped = key.map(|key| Box::pin(key.claim.stopped.clone().cancelled_owned()));
        poll_fn(|cx| {
            for (index, (id, work)) in self.work.iter_mut().enumerate() {
                if let Poll::Ready(event) = work.poll(|| &self.machine.attempt(*id).target, cx) {
                    return Poll::Ready(Some((self.work.remove(index).0, event)));
                }
            }
            if !self.has_replied && self.call.caller.poll_gone(cx).is_ready() {
                self.machine.stop(Failure::CallerGone);
                return Poll::Ready(None);
            }
            if stopped
                .as_mut()
                .is_some_and(|stopped| stopped.poll_unpin(cx).is_ready())
            {
                self.machine.stop(Failure::Cancelled);
                self.machine.set_keyed(false);
                return Poll::Ready(None);
            }
            if woken
                .as_mut()
                .is_some_and(|woken| woken.poll_unpin(cx).is_ready())
            {
                return Poll::Ready(None);
            }
            timer.as_mut().poll(cx).map(|()| None)
        })
        .await
    }

    async fn send(&mut self, id: AttemptId, lease: Lease, now: &mut Instant) {
        // A join's stamp is what keeps a release off its players.
        let stamped = self.call.gateway.settings.rules.stamped || self.call.join.is_some();
        let target = &mut self.machine.attempt(id).target;
        let shares = self.request.may_share(target.selectors.as_ref());
        target.handle = self
            .call
            .handle_at(&target.route.place, self.request, shares);
        let stamp = || match &target.handle {
            Some(handle) if !shares => handle.stamp(),
            _ => Stamp::in_turn(target.route.cluster.next_turn()),
        };
        target.stamp = (stamped || self.call.key.is_some()).then(stamp);
        let frame = self.request.forward(Forward {
            namespace: &target.route.place.namespace,
            stamp: target.stamp.filter(|_| stamped),
            allocated_only: target.route.drain,
            selectors: target.selectors.clone(),
        });
        if self.call.key.is_some() {
            Box::pin(self.record_under_key(id)).await;
            *now = Instant::now();
        }
        if let Err(failure) = self.call.check_caller() {
            self.machine.stop(failure);
        }
        if self.machine.sending(*now, id) {
            match lease.send(self.upstream_headers(id), frame) {
                Ok(sent) => self.work.push((id, Work::Sent(sent))),
                Err(outcome) => self.machine.ended(*now, id, outcome),
            }
        }
    }

    /// Whoever reads the key next must know of every server that may exist.
    async fn record_under_key(&mut self, id: AttemptId) {
        if let Some((doubt, key)) = self.doubt(id).zip(self.call.key.as_mut())
            && let Err(error) =
                by_deadline(self.options.deadline.into(), key.claim.sending(doubt)).await
        {
            self.machine.stop(error.into());
        }
    }

    /// No `grpc-timeout`: the machine cancels an attempt itself, once its answer is of no use.
    fn upstream_headers(&mut self, id: AttemptId) -> HeaderMap {
        let mut fields = HeaderMap::with_capacity(6);
        let via = self.options.via.as_ref();
        fields.insert(
            &headers::VIA,
            via.unwrap_or(self.call.gateway.upstreams.via()).clone(),
        );
        fields.insert(&headers::REQUEST_ID, self.call.request_id.clone());
        if let Some(trace) = &mut self.call.trace {
            trace.sending(id, self.machine.attempt(id).started, &mut fields);
        } else if self.options.traced {
            for name in [&headers::TRACEPARENT, &headers::TRACESTATE] {
                let value = self.call.headers.get(name);
                fields.extend(value.map(|value| (name.clone(), value.clone())));
            }
        }
        fields
    }

    fn look_up(&mut self, id: AttemptId) {
        let Target { route, stamp, .. } = &self.machine.attempt(id).target;
        let (route, stamp) = (
            route.clone(),
            stamp.expect("only stamped attempts are looked up"),
        );
        let lookup = match self.doubt(id) {
            Some(doubt) if doubt.backfill => Lookup::FindShared,
            // Calls like this one will soon backfill the new match, and overwrite its stamp.
            _ if self.request.is_backfill() => Lookup::FindMatch,
            _ => Lookup::Find,
        };
        let found = async move { route.look_up(stamp, lookup, OVERDUE).await };
        self.work.push((id, Work::LookingUp(found.boxed())));
    }

    fn close(&mut self, id: AttemptId) {
        let attempt = self
            .machine
            .attempts()
            .iter()
            .rfind(|attempt| attempt.id == id);
        let attempt = attempt.expect("a step's attempt is open");
        let (
            Target {
                route,
                selector,
                stamp,
                ..
            },
            Some((outcome, took)),
        ) = (&attempt.target, &attempt.end)
        else {
            return;
        };
        let is_request =
            |(owner, work): &(_, Work)| *owner == id && !matches!(work, Work::LookingUp(_));
        if let Some(index) = self.work.iter().position(is_request)
            && let (_, Work::Sent(sent)) = self.work.remove(index)
        {
            sent.cancel(route);
        }
        let (cluster, now) = (&route.cluster, attempt.started + *took);
        let (kind, settings) = (
            || self.machine.world.kind_at(route, *selector),
            &self.call.gateway.settings,
        );
        match outcome {
            Outcome::Allocated(_) => {
                cluster.empties.forget(kind);
                if self.request.is_backfill() {
                    cluster.served.remember(kind(), now);
                }
            }
            Outcome::Empty if !attempt.has_follow_up => {
                cluster
                    .empties
                    .remember(kind(), now, settings.remember_empty)
            }
            _ => {}
        }
        let record = attempt_record(attempt, now);
        cluster.metrics.attempt(record.outcome, *took);
        if let Some(trace) = &mut self.call.trace {
            trace.end_attempt(&record);
        }
        if let (Some(key), Some(stamp), None) = (&mut self.call.key, stamp, outcome.evidence()) {
            key.claim.revise(*stamp, None);
        }
    }

    fn end_demand(&mut self, result: &Result<(AttemptId, Server), Failure>) {
        let Some(mut demand) = self.demand.take() else {
            return;
        };
        demand.follow(self.machine.world.planned.as_ref(), false);
        demand.end(match result {
            Ok((id, server)) => End::Served {
                cluster: &self.machine.attempt(*id).target.route.place.cluster,
                server: server.name(),
            },
            Err(Failure::Invalid(_)) => End::Withdrawn,
            Err(_) => End::Unserved,
        });
    }

    async fn hand_over(&mut self, id: AttemptId, server: Server) {
        let attempt = self.machine.attempt(id);
        let was_found = attempt.was_found;
        let success = Success {
            handle: attempt.target.handle.clone().filter(|_| server.is_findable),
            server,
            cluster: attempt.target.route.cluster.header.clone(),
            replayed: attempt.is_inherited(),
        };
        if let Some(join) = &mut self.call.join {
            join.turn.tell(Ok(Success {
                replayed: false,
                ..success.clone()
            }));
        }
        let answer = self
            .call
            .key
            .is_some()
            .then(|| Box::new(self.answer(id, &success.server)));
        let down = self.machine.passed_over_as_down().take(MAX_PASSED_OVER);
        let trail = Trail {
            not_asked: down
                .map(|choice| self.machine.world.report_down(choice))
                .collect(),
            ..Trail::of(&self.machine)
        };
        let was_passed_over = trail.attempts.last().is_some_and(|last| last.id != id);
        let delivered = if let Some(answer) = answer {
            let handing =
                self.call
                    .hand_over_keyed(&success, *answer, self.options.deadline, &trail);
            self.ending = Box::pin(handing).await;
            matches!(self.ending, Ending::Delivered)
        } else {
            self.call.reply(&success, &trail).await
        };
        if delivered && (was_found || was_passed_over) {
            self.call.count_recovered(&success);
        } else if !delivered && self.call.key.is_none() {
            self.machine.undelivered(id);
        }
    }

    fn refuse(&mut self, failure: Failure) {
        if let (Some(join), Failure::NoServer) = (&mut self.call.join, &failure) {
            join.missed += self.machine.attempts_made();
            self.has_missed = true;
            return;
        }
        let Machine { world, .. } = &self.machine;
        let down = self
            .machine
            .skipped_as_down()
            .map(|choice| world.report_down(choice));
        let too_slow = self
            .machine
            .skipped_as_slow()
            .iter()
            .map(|choice| world.report_too_slow(choice));
        let trail = Trail {
            not_asked: down.chain(too_slow).collect(),
            wait_cut: self.options.wait_cut.as_deref(),
            ..Trail::of(&self.machine)
        };
        if let Some(key) = &self.call.key {
            let retries = &self.call.gateway.retries;
            retries.failed((key.id, key.question), self.first_came, &failure, &trail);
        }
        self.call.refuse(failure, &trail);
    }

    fn give_up(&mut self, id: AttemptId) {
        match (self.doubt(id), &mut self.call.key) {
            // A key's record looks after the attempts made under it.
            (Some(doubt), Some(key)) => key.claim.revise(doubt.stamp, Some(doubt)),
            (Some(doubt), None) => self.call.gateway.recovery.submit(doubt),
            (None, _) => {
                let cluster = &self.machine.attempt(id).target.route.cluster.name;
                self.call
                    .gateway
                    .metrics
                    .unknown_outcome(cluster, UnknownResult::Abandoned);
            }
        }
    }

    fn answer(&mut self, id: AttemptId, server: &Server) -> Answer {
        let doubt = self.doubt(id).map(|doubt| Doubt {
            evidence: Evidence::Server,
            handle: doubt.handle.filter(|_| server.is_findable),
            backfilled: (server.shared_match.as_deref().copied()).filter(|_| doubt.backfill),
            untracked: doubt.untracked || !server.is_findable,
            ..doubt
        });
        Answer {
            message: server.message().to_vec().into(),
            cluster: self.machine.attempt(id).target.route.cluster.name.clone(),
            attempt: doubt,
        }
    }

    /// `None` if the attempt has no stamp.
    fn doubt(&mut self, id: AttemptId) -> Option<Doubt> {
        let attempt = self.machine.attempt(id);
        // Other calls can hide a shared server from any number of lookups.
        let cleared = attempt.is_cleared && !self.request.is_backfill();
        if let Some(earlier) = attempt.target.earlier.as_deref() {
            return Some(Doubt {
                lookups: earlier.lookups + if cleared { attempt.lookups } else { 0 },
                cleared,
                ..earlier.clone()
            });
        }
        Some(Doubt {
            stamp: attempt.target.stamp?,
            place: attempt.target.route.place.clone(),
            backfill: self.request.may_share(attempt.target.selectors.as_ref()),
            untracked: !self.call.gateway.settings.rules.stamped,
            sent_at: SystemTime::now() - attempt.started.elapsed(),
            evidence: attempt.evidence().unwrap_or_default(),
            lookups: attempt.lookups,
            cleared,
            request_id: request_id_text(&self.call.request_id),
            handle: attempt.target.handle.clone(),
            backfilled: None,
        })
    }
}

impl Work {
    fn poll<'t>(
        &mut self,
        target: impl FnOnce() -> &'t Target,
        cx: &mut Context<'_>,
    ) -> Poll<Event> {
        match self {
            Self::Connecting(lease) => (lease.poll_unpin(cx))
                .map(|lease| lease.map_or_else(Event::Ended, Event::Connected)),
            Self::Sent(sent) => sent.poll_outcome(&target().route, cx).map(Event::Ended),
            Self::LookingUp(found) => found.poll_unpin(cx).map(Event::LookedUp),
        }
    }
}
