//! One request to one cluster: connect, record, send, await the answer, and look the server up if
//! the answer is late or lost.
//!
//! An attempt decides nothing about the next one. Its future may be dropped at any point, which
//! cancels the request, and [`Attempt::account_for`] then accounts for whatever it may have allocated.

use std::{
    future::pending,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use allocgate_api::{Failure, Forward, Handle, Origin, Server, Stamp, grpc, headers, parts};
use bytes::Bytes;
use http::HeaderMap;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Call, in_doubt::InDoubt, reply::attempt_record, target::Target};
use crate::{
    gateway::options::request_id_text,
    lookup::{Search, SentAttempt, Tally, schedule, wall_clock},
    routing::{
        Evidence, Outcome, QueuedAttempt,
        timing::{ONE_BATCH, OVERDUE, hedge_time, last_time_to_write},
    },
    upstream::{Purpose, Sent, Way},
};

pub struct Attempt {
    /// Counts from 0 within the call.
    pub number: usize,
    pub target: Target,
    pub started: Instant,
    /// The same moment, for the handle and the server, which other replicas read.
    date: SystemTime,
    /// The handle that goes to the caller with this attempt's server.
    pub handle: Option<Handle>,
    stamp: Stamp,
    /// It has an `ALLOCATED` selector, so it may land on a running match.
    may_share: bool,
    /// If it carries all the parts, this is the stamp of the `ALLOCATED` ones. The fields above are
    /// then those of the `READY` ones.
    shared_stamp: Option<Stamp>,
    /// Seats on a running match cannot be given back, so such an attempt must not land beside
    /// another. An agent is told to begin its write by this time, or else to refuse.
    pub write_by: Option<Instant>,
    is_answered_by_agent: AtomicBool,
    sent_at: OnceLock<Instant>,
    end: OnceLock<AttemptEnd>,
    search: OnceLock<Box<Search>>,
    /// Its answer has taken longer than usual.
    is_late: AtomicBool,
    /// The server that a lookup found.
    found: OnceLock<Box<Server>>,
}

/// How an attempt's request ended. Lookups may go on afterwards.
pub struct AttemptEnd {
    pub outcome: Outcome,
    pub at: Instant,
    /// It found no server, but the call has more to ask of the same cluster.
    pub has_follow_up: bool,
}

/// The time that an attempt is given.
#[derive(Clone, Copy)]
pub struct Budget {
    pub connect_by: Instant,
    /// After this, the cluster's answer would come too late to be worth a server.
    pub send_by: Instant,
    /// After this, the call would rather go to another cluster than have an agent begin its write.
    pub write_by: Instant,
    /// The longest that the call waits for it before it also tries another cluster.
    pub max_hedge_delay: Duration,
}

impl Attempt {
    pub fn new(
        call: &Call<'_>,
        number: usize,
        target: Target,
        budget: Budget,
        now: Instant,
    ) -> Self {
        let target = target.for_attempt();
        let (place, date) = (&target.route.place, wall_clock());
        let may_share =
            !target.has_all_parts && target.wanted.request.may_share(target.selectors().as_ref());
        // A backfill gets no handle, because it may land on another caller's match.
        let new_handle = (call.rules.stamped && !may_share).then(|| {
            Handle::new(Origin {
                namespace: call.request.namespace(),
                cluster: &place.cluster,
                cluster_namespace: &place.namespace,
                endpoints: &place.endpoints,
                key: call.journal.key_id(),
                now: date,
            })
        });
        let for_sharing = || Stamp::for_sharing(target.route.cluster.next_share_label());
        let stamp = new_handle.as_ref().map_or_else(for_sharing, Handle::stamp);
        let shares_at_agent = target.has_all_parts || may_share && target.route.is_agent();
        let write_by = || (budget.write_by).min(last_time_to_write(now, call.options.deadline));
        Self {
            write_by: shares_at_agent.then(write_by),
            shared_stamp: target.has_all_parts.then(for_sharing),
            is_answered_by_agent: AtomicBool::new(false),
            number,
            target,
            started: now,
            date,
            handle: new_handle.or_else(|| call.joins.cloned()),
            stamp,
            may_share,
            sent_at: OnceLock::new(),
            end: OnceLock::new(),
            search: OnceLock::new(),
            is_late: AtomicBool::new(false),
            found: OnceLock::new(),
        }
    }

    /// What the cluster is sent.
    pub fn frame(&self, call: &Call<'_>) -> Bytes {
        let request = &self.target.wanted.request;
        // Even without tracking, a join's stamp is what keeps a release off its players.
        let is_stamped = call.rules.stamped || call.joins.is_some();
        let route = &self.target.route;
        let forward = |stamp, selectors| {
            request.forward(Forward {
                namespace: &route.place.namespace,
                now: self.date,
                stamp: is_stamped.then_some(stamp),
                allocated_only: route.drain,
                returning_only: self.target.is_for_returning_player,
                selectors,
            })
        };
        let Some(shared_stamp) = self.shared_stamp else {
            return forward(self.stamp, self.target.selectors());
        };
        let forward_part = |part| match request.may_share(Some(&part)) {
            true => forward(shared_stamp, Some(part)),
            false => forward(self.stamp, Some(part)),
        };
        parts::join(self.target.all_parts().map(forward_part))
    }

    /// Afterwards [`Self::server`] has the server, if there is one. An error ends the whole call,
    /// and means that nothing was sent.
    pub async fn run(
        self: Arc<Self>,
        call: &Call<'_>,
        frame: Bytes,
        budget: Budget,
        queued: Option<QueuedAttempt>,
    ) -> Result<(), Failure> {
        let route = &self.target.route;
        let (stream, _permit) = match route.connect(self.started, budget.connect_by).await {
            Ok(connected) => connected,
            Err(outcome) => {
                self.end(call, outcome, Instant::now(), queued);
                return Ok(());
            }
        };
        (call
            .journal
            .before_sending(|| self.record(call), call.options.deadline))
        .await?;
        call.check_may_go_on()?;
        let now = Instant::now();
        if now >= budget.send_by {
            self.end(call, Outcome::TooLate, now, queued);
            return Ok(());
        }

        let _ = self.sent_at.set(now);
        let mut sent = Sent::new(route, stream, self.headers(call, now), frame, now);
        let (outcome, at) = match timeout_at(now + usual_time(call), sent.outcome()).await {
            Ok(answered) => answered,
            Err(_) => (
                Box::pin(self.await_late_answer(call, &mut sent, now, budget)).await,
                Instant::now(),
            ),
        };
        self.is_answered_by_agent
            .store(sent.is_answered_by_agent, Relaxed);
        // This cancels a request that is still unanswered.
        drop(sent);
        if let Outcome::Unknown(evidence, _) = self.end(call, outcome, at, queued) {
            Box::pin(self.look_for_lost_server(call, *evidence, now)).await;
        }
        Ok(())
    }

    /// Waits for the answer until the attempt's timeout. The answer may never come although the
    /// server exists, so lookups run beside it, and the first of the two wins.
    async fn await_late_answer(
        &self,
        call: &Call<'_>,
        sent: &mut Sent<'_>,
        sent_at: Instant,
        budget: Budget,
    ) -> Outcome {
        self.is_late.store(true, Relaxed);
        let expires = sent_at + call.rules.attempt_timeout;
        let answer = async {
            if let Ok((outcome, _)) =
                timeout_at(expires.min(sent_at + OVERDUE), sent.outcome()).await
            {
                return outcome;
            }
            sent.count_as_overdue();
            match timeout_at(expires, sent.outcome()).await {
                Ok((outcome, _)) => outcome,
                Err(_) => {
                    let why = "no answer within --remote-allocation-timeout";
                    Outcome::Unknown(Evidence::Silence, why.into())
                }
            }
        };
        let lookups = async {
            // Once the caller has been answered, its retry may be waiting behind this call, so the
            // first lookup is not put off any longer.
            let hedge = hedge_time(sent_at, call.options.deadline, budget.max_hedge_delay);
            tokio::select! {
                biased;
                _ = call.was_refused.wait() => {}
                () = sleep_until(hedge.min(sent_at + OVERDUE)) => {}
            }
            match self
                .look_up(call, schedule::while_unanswered(Instant::now()))
                .await
            {
                Some(server) => Outcome::Allocated(server.clone()),
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            outcome = answer => outcome,
            outcome = lookups => outcome,
        }
    }

    /// A few lookups, while the caller is still waiting. [`InDoubt`] or recovery makes the others.
    async fn look_for_lost_server(&self, call: &Call<'_>, evidence: Evidence, sent_at: Instant) {
        let until = Instant::now() + call.rules.search_time();
        let schedule = schedule::after_lost_answer(evidence, sent_at, self.tally().made, until);
        tokio::select! {
            biased;
            _ = call.was_refused.wait() => {}
            _ = timeout_at(until, self.look_up(call, schedule)) => {}
        }
    }

    async fn look_up(
        &self,
        call: &Call<'_>,
        schedule: impl Fn(&Tally) -> Option<Instant>,
    ) -> Option<&Server> {
        if !call.rules.stamped {
            return None;
        }
        let search = self.search.get_or_init(|| {
            let record = self.record(call);
            let lookup = record.lookup(call.request.is_backfill());
            Box::new(Search::new(
                record.dated_stamp(),
                lookup,
                Purpose::RunningAttempt,
            ))
        });
        let own_route = || vec![Way::own(self.target.route.clone())];
        let found = search.run(own_route, schedule).await?;
        Some(self.found.get_or_init(|| Box::new(found.server)))
    }

    /// Tells the outcome to the cluster's memory, the wait queue, the metrics and the trace.
    fn end(
        &self,
        call: &Call<'_>,
        outcome: Outcome,
        at: Instant,
        queued: Option<QueuedAttempt>,
    ) -> &Outcome {
        let outcome = match outcome {
            // A join's actions may have run, on the very server that a resend would get.
            Outcome::Contention {
                may_have_allocated: true,
            } if call.joins.is_some() => {
                Outcome::Unknown(Evidence::Error, outcome.message().into())
            }
            Outcome::Contention {
                may_have_allocated: false,
            } if self.write_by.is_some_and(|time| at >= time) => Outcome::Withdrawn,
            outcome => outcome,
        };
        let cluster = &self.target.route.cluster;
        let is_empty = matches!(outcome, Outcome::Empty);
        let has_tried_all = self.target.has_all_parts && self.is_answered_by_agent.load(Relaxed);
        let has_follow_up = is_empty
            && !has_tried_all
            && (call.joins.is_some() || self.target.has_follow_up(at, call.options.deadline));
        let end = self.end.get_or_init(|| AttemptEnd {
            outcome,
            at,
            has_follow_up,
        });
        if !has_follow_up {
            self.target.remember(call, &end.outcome, at);
            queued
                .into_iter()
                .for_each(|queued| queued.end(&end.outcome));
        }
        let record = attempt_record(self, at);
        cluster.metrics.attempt(record.outcome, record.took);
        if let Some(trace) = &call.envelope.trace {
            trace.lock().end_attempt(&record);
        }
        &end.outcome
    }

    /// For an attempt whose future has ended without a server, or was dropped.
    pub fn account_for(&self, call: &Call<'_>, in_doubt: &mut InDoubt<'_>) {
        let outcome = self.outcome().unwrap_or_else(|| {
            let why = "cancelled with no answer yet, because nobody could use it any more";
            let cancelled = match self.sent_at.get() {
                Some(_) => Outcome::Unknown(Evidence::Silence, why.into()),
                None => Outcome::TooLate,
            };
            self.end(call, cancelled, Instant::now(), None)
        });
        match outcome.evidence() {
            Some(_) => in_doubt.add(self.record(call)),
            None => call.journal.allocated_nothing(self.stamp),
        }
    }

    /// What a retry or recovery needs in order to look for this attempt's server.
    pub fn record(&self, call: &Call<'_>) -> SentAttempt {
        let evidence = self
            .outcome()
            .and_then(Outcome::evidence)
            .unwrap_or_default();
        let sent_at = self.sent_at().unwrap_or_else(Instant::now);
        SentAttempt {
            backfill: self.may_share,
            untracked: !call.rules.stamped,
            sent_at: wall_clock() - sent_at.elapsed(),
            evidence,
            lookups: self.tally().made,
            cleared: (self.search.get()).is_some_and(|search| {
                search.clears_for_good(sent_at + evidence.allocates_within())
            }),
            request_id: request_id_text(&call.envelope.request_id),
            handle: self.handle.clone(),
            shared_stamp: self.shared_stamp,
            // Only a backfill for an agent is told when to write by.
            went_to_agent: self.write_by.is_some() || self.is_answered_by_agent.load(Relaxed),
            ..SentAttempt::new(self.stamp, self.target.route.place.clone())
        }
    }

    /// There is no `grpc-timeout`, because under a key a late answer is still of use to a retry.
    fn headers(&self, call: &Call<'_>, now: Instant) -> HeaderMap {
        let mut fields = HeaderMap::with_capacity(6);
        let via = (call.options.via.as_ref()).unwrap_or(call.gateway.upstreams.via());
        fields.insert(&headers::VIA, via.clone());
        fields.insert(&headers::REQUEST_ID, call.envelope.request_id.clone());
        if let Some(time) = self.write_by {
            fields.insert(&headers::WRITE_WITHIN, grpc::timeout_value(time - now));
        }
        if let Some(trace) = &call.envelope.trace {
            trace
                .lock()
                .sending(self.number, self.started.into_std(), &mut fields);
        } else if call.options.traced {
            for name in [&headers::TRACEPARENT, &headers::TRACESTATE] {
                let value = call.envelope.headers.get(name);
                fields.extend(value.map(|value| (name.clone(), value.clone())));
            }
        }
        fields
    }

    pub fn asks_for_running_match(&self) -> bool {
        self.may_share || self.shared_stamp.is_some()
    }

    pub fn sent_at(&self) -> Option<Instant> {
        self.sent_at.get().copied()
    }

    pub fn ended(&self) -> Option<&AttemptEnd> {
        self.end.get()
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.ended().map(|end| &end.outcome)
    }

    pub fn server(&self) -> Option<&Server> {
        match self.outcome()? {
            Outcome::Allocated(server) => Some(server),
            _ => self.found.get().map(Box::as_ref),
        }
    }

    /// When the attempt's own timer wakes the call, while the answer is awaited and not yet late.
    pub fn late_at(&self, call: &Call<'_>) -> Option<Instant> {
        let is_awaited = !self.is_late.load(Relaxed) && self.ended().is_none();
        Some(self.sent_at().filter(|_| is_awaited)? + usual_time(call))
    }

    /// Whether its server came from a lookup.
    pub fn was_found(&self) -> bool {
        self.found.get().is_some()
    }

    pub fn tally(&self) -> Tally {
        (self.search.get()).map_or_else(Tally::default, |search| search.tally())
    }
}

fn usual_time(call: &Call<'_>) -> Duration {
    ONE_BATCH.min(call.rules.attempt_timeout)
}
