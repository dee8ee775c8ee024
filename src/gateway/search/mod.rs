//! The search for a server: carries out the failover machine's steps.

mod in_line;

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::quality::FixedState;
use futures_util::FutureExt;
use http::HeaderMap;

use super::{
    Caller,
    attempts::{Attempt, Event, Work},
    call::{Call, Stop},
    snapshot::Course,
};
use crate::{
    idempotency::by_deadline,
    protocol::{ClusterReport, Failure, Forward, Lookup, Request, Server, Stamp, headers},
    routing::{AttemptId, Failover, OVERDUE, Sighting, Step, Verdict},
    upstream::{Found, Lease, Outcome, Route},
};

/// Agones has been seen to allocate 10.6 s after its caller left.
const LONGEST_LATE_ALLOCATION: Duration = Duration::from_secs(15);
/// What a healthy allocator may need, however short the attempts are set to be.
const MIN_LOOKUP_TIMEOUT: Duration = Duration::from_millis(1200);

pub struct Search<'s, 'c, C> {
    call: &'s mut Call<'c, C>,
    request: &'s Request,
    course: &'s Course<'s>,
    machine: Failover<'s>,
    won: Option<(AttemptId, Server)>,
}

impl<'s, 'c, C: Caller> Search<'s, 'c, C> {
    pub fn new(call: &'s mut Call<'c, C>, request: &'s Request, course: &'s Course<'s>) -> Self {
        let rules = call.gateway.settings.rules;
        let machine = Failover::new(&course.plan, rules, call.deadline, fastrand::Rng::new());
        Self {
            call,
            request,
            course,
            machine,
            won: None,
        }
    }

    /// The server, and the attempt that it came from.
    pub async fn run(&mut self) -> Result<(AttemptId, Server), Stop> {
        self.inherit();
        let verdict = match self.call.options.wait {
            Some(wait) => Box::pin(self.wait_in_line(self.call.arrived + wait)).await?,
            None => self.round().await?,
        };
        self.won.take().ok_or_else(|| self.failure(verdict).into())
    }

    /// Takes on what earlier calls with this key left in doubt.
    fn inherit(&mut self) {
        let earlier = self.call.claim.iter().flat_map(|claim| claim.earlier());
        for doubt in earlier {
            let Some(route) = self
                .call
                .gateway
                .upstreams
                .routes_to(&doubt.place)
                .into_iter()
                .next()
            else {
                self.machine.inherit_unfindable();
                continue;
            };
            let mut choices = self.course.plan.choices();
            let choice = choices.find(|choice| {
                self.course.route(choice.policy).place.cluster == doubt.place.cluster
            });
            let long_ago = doubt
                .sent_at
                .elapsed()
                .is_ok_and(|age| age > LONGEST_LATE_ALLOCATION);
            let started = Instant::now();
            self.machine
                .inherit(started, choice.map(|choice| choice.cluster), long_ago);
            let earlier = Some(Box::new(doubt.clone()));
            self.call.attempts.all.push(Attempt {
                stamp: Some(doubt.stamp),
                earlier,
                ..Attempt::new(route, started)
            });
        }
    }

    /// Goes through the clusters once.
    async fn round(&mut self) -> Result<Verdict, Stop> {
        let (course, request) = (self.course, self.request);
        let mut now = Instant::now();
        loop {
            let standing = |policy| {
                let route = course.route(policy);
                route.standing(now, || {
                    route
                        .cluster
                        .empties
                        .defers(|| empty_key(request, route), now)
                })
            };
            match self.machine.step(now, standing) {
                Step::Try {
                    attempt,
                    policy,
                    connect_by,
                } => {
                    self.ensure_caller_waits()?;
                    let route = course.route(policy);
                    let record = Attempt::new(route.clone(), now);
                    self.call.attempts.all.push(record);
                    if let Some(lease) = route.lease_now(now) {
                        self.send(attempt, lease, &mut now).await?;
                    } else {
                        let route = route.clone();
                        let lease = async move { route.lease().await };
                        self.call.attempts.begin(
                            attempt,
                            connect_by,
                            Work::Connecting(lease.boxed()),
                        );
                    }
                }
                Step::LookUp(attempt) => self.look_up(attempt, now),
                Step::Overdue(attempt) => self.call.attempts.seek(attempt),
                Step::Finish(verdict) => return Ok(verdict),
                Step::Wait(until) => {
                    let Call {
                        attempts, caller, ..
                    } = &mut *self.call;
                    let event = attempts.next(until, |cx| caller.poll_gone(cx)).await;
                    now = Instant::now();
                    match event {
                        Event::Connected(attempt, lease) => {
                            if let Err(gone) = self.ensure_caller_waits() {
                                self.ended(
                                    attempt,
                                    Outcome::Unreachable("the caller left first".into()),
                                    now,
                                );
                                return Err(gone);
                            }
                            self.send(attempt, lease, &mut now).await?;
                        }
                        Event::Ended(attempt, outcome) => self.ended(attempt, outcome, now),
                        Event::LookedUp(attempt, found) => self.looked_up(attempt, found, now),
                        Event::CallerGone => return Err(Stop::CallerGone),
                        Event::Time => {}
                    }
                }
            }
        }
    }

    fn ensure_caller_waits(&mut self) -> Result<(), Stop> {
        if self.call.caller.is_gone() {
            Err(Stop::CallerGone)
        } else {
            Ok(())
        }
    }

    async fn send(&mut self, id: AttemptId, lease: Lease, now: &mut Instant) -> Result<(), Stop> {
        let settings = &self.call.gateway.settings;
        let attempt = &mut self.call.attempts.all[id];
        attempt.untracked = !settings.rules.stamped;
        attempt.stamp = (settings.rules.stamped || self.call.claim.is_some()).then(Stamp::new);
        let Attempt { route, stamp, .. } = &*attempt;
        let to = Forward {
            namespace: &route.place.namespace,
            stamp: stamp.filter(|_| settings.rules.stamped),
            allocated_only: route.drain,
        };
        let frame = self.request.forward(to);
        if let Some(claim) = &mut self.call.claim
            && let Some(doubt) = attempt.doubt(self.request.is_backfill())
        {
            let recorded =
                Box::pin(by_deadline(self.call.deadline.into(), claim.sending(doubt))).await;
            *now = Instant::now();
            let in_time = if *now < self.call.deadline {
                Ok(())
            } else {
                Err(self.failure(Verdict::DeadlinePassed).into())
            };
            if let Err(stop) = recorded
                .map_err(Stop::from)
                .and(in_time)
                .and(self.ensure_caller_waits())
            {
                self.ended(
                    id,
                    Outcome::Unreachable("the call ended before it could be sent".into()),
                    *now,
                );
                return Err(stop);
            }
        }
        match lease.send(self.upstream_headers(id), frame) {
            Ok(sent) => {
                self.machine.sent(*now, id);
                self.call.attempts.all[id].slow_at = Some(*now + OVERDUE);
                self.call
                    .attempts
                    .begin(id, *now + settings.attempt_timeout, Work::Sent(sent));
            }
            Err(outcome) => self.ended(id, outcome, *now),
        }
        Ok(())
    }

    /// No `grpc-timeout`: a cluster allocates past it anyway, and its late answer is worth having.
    fn upstream_headers(&mut self, id: AttemptId) -> HeaderMap {
        let Call {
            gateway,
            options,
            request_id,
            ..
        } = &*self.call;
        let mut fields = HeaderMap::with_capacity(6);
        fields.insert(
            &headers::VIA,
            options
                .via
                .as_ref()
                .unwrap_or(gateway.upstreams.via())
                .clone(),
        );
        fields.insert(&headers::REQUEST_ID, request_id.clone());
        if let Some(trace) = &mut self.call.trace {
            trace.sending(id, self.call.attempts.all[id].started, &mut fields);
        } else if self.call.options.traced {
            for name in [&headers::TRACEPARENT, &headers::TRACESTATE] {
                fields.extend(
                    self.call
                        .headers
                        .get(name)
                        .map(|value| (name.clone(), value.clone())),
                );
            }
        }
        fields
    }

    fn ended(&mut self, id: AttemptId, outcome: Outcome, now: Instant) {
        let route = &self.call.attempts.all[id].route;
        let key = || empty_key(self.request, route);
        match &outcome {
            Outcome::Allocated(server) => {
                route.cluster.empties.forget(key);
                self.won = Some((id, server.clone()));
            }
            Outcome::Empty => route.cluster.empties.remember(
                key(),
                now,
                self.call.gateway.settings.remember_empty,
            ),
            _ => {}
        }
        self.machine.answered(now, id, outcome.answer());
        self.call.end_attempt(id, outcome, now);
    }

    fn look_up(&mut self, id: AttemptId, now: Instant) {
        let Attempt {
            route,
            stamp: Some(stamp),
            ..
        } = &self.call.attempts.all[id]
        else {
            return self.machine.looked_up(now, id, Sighting::Failed);
        };
        let (route, stamp, timeout) = (
            route.clone(),
            *stamp,
            self.call.gateway.settings.attempt_timeout,
        );
        let timeout = timeout.max(MIN_LOOKUP_TIMEOUT);
        let lookup = async move { route.look_up(stamp, Lookup::Find, timeout).await };
        self.call
            .attempts
            .begin(id, now + timeout, Work::LookingUp(lookup.boxed()));
    }

    fn looked_up(&mut self, id: AttemptId, found: Found, now: Instant) {
        let sighting = match found {
            Found::Server(server) => {
                self.won = Some((id, server));
                Sighting::Found
            }
            Found::Miss => Sighting::Miss,
            Found::Failed(_) => Sighting::Failed,
        };
        self.machine.looked_up(now, id, sighting);
    }

    fn failure(&mut self, verdict: Verdict) -> Failure {
        let skipped = self
            .machine
            .skipped()
            .map(|policy| self.course.route(policy));
        self.call.skipped = skipped.map(known_down).collect();
        match verdict {
            Verdict::DeadlinePassed => {
                Failure::Deadline("the deadline passed before a cluster gave a server")
            }
            Verdict::UnknownOutcome => Failure::Deadline(
                "a cluster may have allocated a server, and --on-unknown-outcome=fail forbids trying another",
            ),
            Verdict::Crowded => Failure::Busy {
                reason: "a cluster that may have servers is at its allocgate.dev/max-in-flight"
                    .into(),
                retry_after: Duration::from_secs(1),
            },
            Verdict::Empty => Failure::NoServer,
            Verdict::Contention => Failure::Contention,
            Verdict::Invalid => {
                let messages =
                    self.call
                        .attempts
                        .made()
                        .filter_map(|attempt| match attempt.outcome() {
                            Some(Outcome::Invalid(message)) => Some(message),
                            _ => None,
                        });
                Failure::Invalid(messages.min().cloned().unwrap_or_default())
            }
            Verdict::Unreachable | Verdict::Allocated => Failure::Unreachable,
        }
    }
}

fn known_down(route: &Arc<Route>) -> ClusterReport {
    let message = format!("not tried, known to be down: {}", route.why_down());
    ClusterReport {
        cluster: route.place.cluster.clone(),
        outcome: "unreachable",
        message,
    }
}

/// Equal for requests that would find the same servers. A name alone can stand for two clusters.
fn empty_key(request: &Request, route: &Route) -> u64 {
    FixedState::default().hash_one((request.selectors_hash(), &route.place, route.drain))
}
