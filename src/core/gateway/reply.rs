//! Answers the caller, and describes the call to telemetry, leaving out what may quote the request.

use std::time::Instant;

use allocgate_api::{CODE_NAMES, ClusterReport, Failure, Server, clip};
use allocgate_telemetry::{
    AttemptRecord, AttemptResult, CallRecord, CallTrace, Ending, UnknownResult,
};
use percent_encoding::percent_decode;
use tonic::Code;

use super::{
    Caller, Reply, Success,
    call::Call,
    course::{Course, Target},
    options::{MAX_TEXT_BYTES, request_id_text},
};
use crate::{
    idempotency::{self, Answer, KeyError, by_deadline},
    routing::{Attempt, Machine, Outcome},
    upstream::Cluster,
};

/// A cluster's own words for this can hold a label's or an annotation's value.
const INVALID: &str = "the cluster called the request invalid";

/// What a call did on the way to its answer.
#[derive(Default)]
pub struct Trail<'a> {
    pub attempts: &'a [Attempt<Target>],
    pub made: usize,
    /// Reports on the clusters that this call did not ask.
    pub not_asked: Vec<ClusterReport>,
    /// Why its wait was shorter than the caller asked for.
    pub wait_cut: Option<&'a str>,
}

impl<'a> Trail<'a> {
    pub fn of(machine: &'a Machine<'_, Course<'_>>) -> Self {
        Self {
            attempts: machine.attempts(),
            made: machine.attempts_made(),
            ..Self::default()
        }
    }

    /// Each cluster's last word.
    pub fn reports(&self) -> impl Iterator<Item = ClusterReport> {
        let asked = self.attempts.iter().rev().map(|attempt| {
            let (outcome, message) = match attempt.outcome() {
                Some(outcome) => (result(outcome).as_str(), outcome.message()),
                None if attempt.is_inherited() => (
                    "unknown",
                    "an earlier call with this key may have allocated here",
                ),
                None => ("unknown", "no answer yet"),
            };
            ClusterReport {
                cluster: attempt.target.route.cluster.name.clone(),
                outcome,
                message: message.into(),
            }
        });
        let mut seen = foldhash::HashSet::default();
        let all = asked.chain(self.not_asked.iter().cloned());
        all.filter(move |report| seen.insert(report.cluster.clone()))
    }
}

/// How a call ended, as far as telemetry cares.
struct End<'a> {
    code: Code,
    ending: Ending,
    error: &'a str,
    success: Option<&'a Success>,
}

impl<'a> End<'a> {
    const CALLER_GONE: Self = Self {
        code: Code::Cancelled,
        ending: Ending::Failed,
        error: "the caller hung up",
        success: None,
    };

    fn served(success: &'a Success, trail: &Trail<'_>) -> Self {
        // Asking one cluster for the next part of the request is no failover.
        let attempts = trail.attempts.iter();
        let earlier_parts = attempts.take_while(|attempt| attempt.has_follow_up).count();
        let at_once = match &trail.attempts[earlier_parts..] {
            [] => true,
            [only] => success.replayed || matches!(only.outcome(), Some(Outcome::Allocated(_))),
            _ => false,
        };
        Self {
            code: Code::Ok,
            ending: if at_once && (success.replayed || trail.not_asked.is_empty()) {
                Ending::Allocated
            } else {
                Ending::FailedOver
            },
            error: "",
            success: Some(success),
        }
    }

    /// `code` and `message` are what the caller was told.
    fn failed(failure: &Failure, code: Code, message: &'a str) -> Self {
        let ending = match failure {
            Failure::NoServer => Ending::NoServer,
            Failure::BadRequest(_)
            | Failure::TooLarge
            | Failure::Unauthenticated(_)
            | Failure::Forbidden(_)
            | Failure::NoPolicy { .. }
            | Failure::NoCluster(_)
            | Failure::Invalid(_)
            | Failure::Unimplemented(_)
            | Failure::Ended
            | Failure::DoesNotFit(_)
            | Failure::Cancelled
            | Failure::NotFound => Ending::Refused,
            _ => Ending::Failed,
        };
        let error = if matches!(failure, Failure::Invalid(_)) {
            INVALID
        } else {
            message
        };
        Self {
            code,
            ending,
            error,
            success: None,
        }
    }
}

impl<C: Caller> Call<'_, C> {
    /// Whether an attempt may still be sent for this caller.
    pub fn check_caller(&mut self) -> Result<(), Failure> {
        if self.caller.is_gone() {
            return Err(Failure::CallerGone);
        }
        self.check_rights()
    }

    /// The caller may have lost its rights while the call waited: in line, behind its key, or for
    /// a cluster.
    pub fn check_rights(&self) -> Result<(), Failure> {
        let namespace = self.request.map(|request| request.namespace());
        self.gateway.admission.recheck(self.principal, namespace)
    }

    /// `false` only if the caller certainly did not get it. One that has lost its rights is
    /// refused instead, so its server is left as if it had hung up.
    pub async fn reply(&mut self, success: &Success, trail: &Trail<'_>) -> bool {
        if let Err(failure) = self.check_rights() {
            self.refuse(failure, trail);
            return false;
        }
        let reply = Reply {
            result: Ok(success),
            attempts: self.attempts_made(trail),
            request_id: &self.request_id,
        };
        let delivered = self.caller.reply(reply) && self.caller.written().await;
        let end = if delivered {
            End::served(success, trail)
        } else {
            End::CALLER_GONE
        };
        self.record(end, trail);
        delivered
    }

    /// The key must say "handed over" before the caller can have the server.
    pub async fn hand_over_keyed(
        &mut self,
        success: &Success,
        answer: Answer,
        deadline: Instant,
        trail: &Trail<'_>,
    ) -> idempotency::Ending {
        let key = self.key.as_mut().expect("the call has a key");
        match by_deadline(deadline.into(), key.claim.hand_over(&answer)).await {
            Ok(()) if self.reply(success, trail).await => return idempotency::Ending::Delivered,
            Ok(()) => {}
            Err(error) => self.refuse(error.into(), trail),
        }
        idempotency::Ending::Undelivered(answer.into())
    }

    pub async fn release_key(&mut self, ending: idempotency::Ending) {
        if let Some(key) = self.key.take() {
            key.claim.finish(ending).await;
        }
    }

    pub fn count_recovered(&self, success: &Success) {
        let cluster = percent_decode(success.cluster.as_bytes()).decode_utf8_lossy();
        self.gateway
            .metrics
            .unknown_outcome(&cluster, UnknownResult::Recovered);
    }

    pub fn refuse(&mut self, failure: Failure, trail: &Trail<'_>) {
        if failure == Failure::CallerGone {
            return self.record(End::CALLER_GONE, trail);
        }
        let status = self.gateway.settings.statuses.status(failure.clone());
        let mut status = status.with_clusters(trail.reports().collect());
        if failure == Failure::NoServer {
            self.gateway.metrics.unallocated.inc();
        }
        let more_time_could_help = matches!(
            failure,
            Failure::NoServer
                | Failure::Contention
                | Failure::Deadline(_)
                | Failure::Busy { .. }
                | Failure::NoCluster(_)
        );
        if more_time_could_help {
            status.message.extend(trail.wait_cut);
        }
        let message = status.message.clone();
        let end = End::failed(&failure, status.codes.grpc, &message);
        let delivered = self.caller.reply(Reply {
            result: Err(status),
            attempts: self.attempts_made(trail),
            request_id: &self.request_id,
        });
        self.record(if delivered { end } else { End::CALLER_GONE }, trail);
    }

    fn attempts_made(&self, trail: &Trail<'_>) -> usize {
        trail.made + self.join.as_ref().map_or(0, |join| join.missed)
    }

    /// Every call passes here exactly once, when its caller has been answered or has gone.
    fn record(&self, end: End<'_>, trail: &Trail<'_>) {
        let took = self.arrived.elapsed();
        self.gateway.metrics.request(self.protocol, end.code, took);
        let trace = self.trace.as_deref();
        self.gateway
            .observer
            .call_ended(end.ending, trace, || CallRecord {
                request_id: request_id_text(&self.request_id),
                protocol: self.protocol,
                caller: self.principal.name(),
                peer: self.principal.address,
                namespace: clip(
                    self.request.map_or("", |request| request.namespace()),
                    MAX_TEXT_BYTES,
                ),
                ending: end.ending,
                code: CODE_NAMES[end.code as usize],
                error: end.error,
                took,
                cluster: end
                    .success
                    .map(|success| percent_decode(success.cluster.as_bytes()).decode_utf8_lossy()),
                server: end.success.map(|success| success.server.name()),
                replayed: end.success.is_some_and(|success| success.replayed),
                trace_id: trace.map(CallTrace::trace_id),
                attempts: (trail
                    .attempts
                    .iter()
                    .filter(|attempt| !attempt.is_inherited()))
                .map(|attempt| attempt_record(attempt, self.arrived + took))
                .collect(),
                skipped: &trail.not_asked,
            });
    }
}

pub fn replay(answer: &Answer) -> Success {
    Success {
        server: Server::from_message(&answer.message),
        cluster: Cluster::header_for(&answer.cluster),
        replayed: true,
        handle: answer
            .attempt
            .as_ref()
            .and_then(|attempt| attempt.handle.clone()),
    }
}

/// One that is still under way is unknown, up to `now`.
pub fn attempt_record(attempt: &Attempt<Target>, now: Instant) -> AttemptRecord<'_> {
    let (outcome, error, took) = match &attempt.end {
        Some((outcome @ Outcome::Invalid(_), took)) => (result(outcome), INVALID, *took),
        Some((outcome, took)) => (result(outcome), outcome.message(), *took),
        None => (
            AttemptResult::Unknown,
            "no answer yet",
            now - attempt.started,
        ),
    };
    AttemptRecord {
        id: attempt.id,
        cluster: &attempt.target.route.cluster.name,
        outcome,
        error,
        started: attempt.started,
        took,
    }
}

fn result(outcome: &Outcome) -> AttemptResult {
    match outcome {
        Outcome::Allocated(_) => AttemptResult::Allocated,
        Outcome::Empty => AttemptResult::Empty,
        Outcome::Contention { .. } => AttemptResult::Contention,
        Outcome::Invalid(_) | Outcome::Refused(_) => AttemptResult::Rejected,
        Outcome::Crowded | Outcome::Unreachable(_) | Outcome::Returned(_) => {
            AttemptResult::Unreachable
        }
        Outcome::Unknown(..) => AttemptResult::Unknown,
    }
}

impl From<KeyError> for Failure {
    fn from(error: KeyError) -> Self {
        let reason = error.to_string();
        match error {
            KeyError::Invalid(_) | KeyError::OtherRequest => Self::BadRequest(reason),
            KeyError::StillRunning => Self::Deadline(
                "an earlier call with this idempotency-key is still running; retry with the same key",
            ),
            KeyError::Released => Self::Cancelled,
            KeyError::Full | KeyError::MayEvict | KeyError::PolicyUnseen | KeyError::StoreDown => {
                Self::busy(reason)
            }
        }
    }
}
