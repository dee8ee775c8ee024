//! Answers the caller, and describes the call to telemetry, leaving out what may quote the request.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use allocgate_api::{CODE_NAMES, ClusterReport, Failure, Status, clip};
use allocgate_telemetry::{
    AttemptRecord, AttemptResult, CallRecord, CallTrace, Ending, UnknownResult,
};
use foldhash::HashSet;
use percent_encoding::percent_decode;
use tokio::time::Instant;
use tonic::Code;

use super::{
    Call, Envelope,
    attempt::Attempt,
    race::{Race, Skipped},
    rewrite::Applied,
};
use crate::{
    gateway::{
        Caller, Reply, Success,
        options::{MAX_TEXT_BYTES, Options, WaitCut, request_id_text},
    },
    routing::Outcome,
    upstream::Route,
};

/// A cluster's own words for this can hold a label's or an annotation's value.
const INVALID: &str = "the cluster called the request invalid";
/// How many of the clusters that a served call left out for being down are named to telemetry.
const MAX_PASSED_OVER: usize = 4;

/// What a call did on the way to its answer.
#[derive(Default)]
pub struct Summary<'a> {
    attempts: &'a [Arc<Attempt>],
    made: usize,
    /// Reports on the clusters that this call did not ask.
    not_asked: Vec<ClusterReport>,
    wait_cut: Option<WaitCut>,
    /// The cluster of its server, if that server was in doubt and has turned up after all.
    recovered_from: Option<&'a str>,
}

impl<'a> Summary<'a> {
    pub fn of_success(race: &'a Race<'_>, recovered_from: Option<&'a str>) -> Self {
        let down = not_asked(race).filter(|(route, _)| route.is_down());
        let down = down.map(|(route, _)| report_down(route));
        Self {
            attempts: &race.attempts,
            made: race.made,
            not_asked: down.take(MAX_PASSED_OVER).collect(),
            wait_cut: None,
            recovered_from,
        }
    }

    /// For a call that hands over the server which an earlier call left under its key.
    pub fn of_stored_server(cluster: &'a str) -> Self {
        Self {
            recovered_from: Some(cluster),
            ..Self::default()
        }
    }

    pub fn of_failure(call: &'a Call<'_>, race: &'a Race<'_>) -> Self {
        let skipped = not_asked(race).filter_map(|(route, why)| match why {
            Skipped::Deferred => None,
            Skipped::Down => Some(report_down(route)),
            Skipped::TooSlow => Some(ClusterReport {
                cluster: route.place.cluster.clone(),
                outcome: "unasked",
                message: "not asked: it could not have answered before the deadline".into(),
            }),
        });
        Self {
            attempts: &race.attempts,
            made: race.made,
            ..Self::of_reports(
                race.in_doubt.reports().chain(skipped).collect(),
                call.options,
            )
        }
    }

    /// For a duplicate, which shares the failure of another call.
    pub fn of_reports(not_asked: Vec<ClusterReport>, options: &Options<'_>) -> Self {
        Self {
            not_asked,
            wait_cut: options.wait_cut,
            ..Self::default()
        }
    }

    /// Each cluster's last word.
    pub fn reports(&self) -> impl Iterator<Item = ClusterReport> {
        let asked = self.attempts.iter().rev().map(|attempt| {
            let (outcome, message) = match attempt.outcome() {
                Some(outcome) => (result(outcome).as_str(), outcome.message()),
                None => ("unknown", "no answer yet"),
            };
            ClusterReport {
                cluster: attempt.target.route.cluster.name.clone(),
                outcome,
                message: message.into(),
            }
        });
        let mut seen = HashSet::default();
        let all = asked.chain(self.not_asked.iter().cloned());
        all.filter(move |report| seen.insert(report.cluster.clone()))
    }

    /// Whether the first cluster answered with the server. Asking one cluster for the next part of
    /// the request is no failover.
    fn was_at_once(&self) -> bool {
        let has_follow_up =
            |attempt: &&Arc<Attempt>| attempt.ended().is_some_and(|end| end.has_follow_up);
        let earlier_parts = self.attempts.iter().take_while(has_follow_up).count();
        match &self.attempts[earlier_parts..] {
            [] => true,
            [only] => {
                matches!(only.outcome(), Some(Outcome::Allocated(_))) && self.not_asked.is_empty()
            }
            _ => false,
        }
    }
}

/// The clusters that the latest round skipped, and did not come back to.
fn not_asked<'r>(race: &'r Race<'_>) -> impl Iterator<Item = &'r (Arc<Route>, Skipped)> {
    let attempts = race.attempts.iter().filter(|_| !race.skipped.is_empty());
    let asked =
        HashSet::from_iter(attempts.map(|attempt| attempt.target.route.cluster.name.as_str()));
    (race.skipped.iter()).filter(move |(route, _)| !asked.contains(route.cluster.name.as_str()))
}

fn report_down(route: &Route) -> ClusterReport {
    ClusterReport {
        cluster: route.place.cluster.clone(),
        outcome: "unreachable",
        message: format!("not tried, known to be down: {}", route.why_down()),
    }
}

/// How a call ended, as far as telemetry cares.
struct CallEnd<'a> {
    code: Code,
    ending: Ending,
    error: &'a str,
    success: Option<&'a Success>,
}

impl<'a> CallEnd<'a> {
    const CALLER_GONE: Self = Self {
        code: Code::Cancelled,
        ending: Ending::Failed,
        error: "the caller hung up",
        success: None,
    };

    fn served(success: &'a Success, summary: &Summary<'_>) -> Self {
        Self {
            code: Code::Ok,
            ending: if summary.was_at_once() {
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
            | Failure::PartyWasCut(_)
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

/// Sends the caller its answer, and reports the call to telemetry. Every call ends in exactly one
/// `hand_over` or `refuse`.
pub struct Responder<'c, C> {
    pub envelope: &'c Envelope<'c>,
    caller: &'c mut C,
}

impl<'c, C: Caller> Responder<'c, C> {
    pub fn new(envelope: &'c Envelope<'c>, caller: &'c mut C) -> Self {
        Self { envelope, caller }
    }

    pub fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.caller.poll_gone(cx)
    }

    pub fn is_gone(&mut self) -> bool {
        self.caller.is_gone()
    }

    /// Returns `false` only if the caller certainly did not get the server. That is also so if the
    /// caller has lost its rights meanwhile.
    pub async fn hand_over(&mut self, success: &Success, summary: &Summary<'_>) -> bool {
        if let Err(failure) = self.envelope.check_rights() {
            self.refuse(failure, summary);
            return false;
        }
        let is_delivered = self.reply(Ok(success), summary) && self.caller.written().await;
        let end = match is_delivered {
            true => CallEnd::served(success, summary),
            false => CallEnd::CALLER_GONE,
        };
        self.record(end, summary);
        if is_delivered && let Some(cluster) = summary.recovered_from {
            (self.envelope.gateway.metrics).unknown_outcome(cluster, UnknownResult::Recovered);
        }
        is_delivered
    }

    pub fn refuse(&mut self, failure: Failure, summary: &Summary<'_>) {
        if failure == Failure::CallerGone {
            return self.record(CallEnd::CALLER_GONE, summary);
        }
        let gateway = self.envelope.gateway;
        let status = gateway.settings.statuses.status(failure.clone());
        // A join that does not fit finds "no server", which would mislead as a cluster's answer.
        let reports = summary
            .reports()
            .filter(|_| !matches!(failure, Failure::DoesNotFit(_)));
        let mut status = status.with_clusters(reports.collect());
        if failure == Failure::NoServer {
            gateway.metrics.unallocated.inc();
        }
        let more_time_could_help = matches!(
            failure,
            Failure::NoServer
                | Failure::Contention
                | Failure::Deadline(_)
                | Failure::Busy { .. }
                | Failure::NoCluster(_)
        );
        if let Some(cut) = summary.wait_cut.filter(|_| more_time_could_help) {
            status.message += &format!(" ({cut})");
        }
        // The cause may be a header or a selector that the caller never sent.
        if matches!(failure, Failure::NoCluster(_) | Failure::BadRequest(_))
            && let Some(Applied { queue, .. }) = &*self.envelope.rewrite.applied()
        {
            status.message += &format!(" (the queue {} applied to this call)", queue.rule.name);
        }
        let message = status.message.clone();
        let end = CallEnd::failed(&failure, status.codes.grpc, &message);
        let is_delivered = self.reply(Err(status), summary);
        self.record(
            if is_delivered {
                end
            } else {
                CallEnd::CALLER_GONE
            },
            summary,
        );
    }

    fn reply(&mut self, result: Result<&Success, Status>, summary: &Summary<'_>) -> bool {
        let mut applied = self.envelope.rewrite.applied();
        if let (Some(applied), Ok(success)) = (&mut *applied, &result) {
            applied.note_server(&success.server);
        }
        self.caller.reply(Reply {
            result,
            attempts: summary.made,
            request_id: &self.envelope.request_id,
            queue: applied.as_ref().map(|applied| &applied.queue.header),
        })
    }

    fn record(&self, end: CallEnd<'_>, summary: &Summary<'_>) {
        let call = self.envelope;
        let took = call.arrived.elapsed();
        call.gateway.metrics.request(call.protocol, end.code, took);
        let applied = call.rewrite.applied();
        if let Some(applied) = &*applied {
            applied.count(end.ending, end.success, took);
        }
        let trace = call.trace.as_ref().map(|trace| trace.lock());
        let trace = trace.as_deref();
        call.gateway
            .observer
            .call_ended(end.ending, trace, || CallRecord {
                request_id: request_id_text(&call.request_id),
                protocol: call.protocol,
                caller: call.principal.name(),
                peer: call.principal.address,
                namespace: clip(call.namespace.unwrap_or_default(), MAX_TEXT_BYTES),
                queue: applied.as_ref().map(|it| it.queue.rule.name.as_str()),
                version: applied.as_ref().and_then(Applied::version),
                ending: end.ending,
                code: CODE_NAMES[end.code as usize],
                error: end.error,
                took,
                cluster: (end.success)
                    .map(|success| percent_decode(success.cluster.as_bytes()).decode_utf8_lossy()),
                server: end.success.map(|success| success.server.name()),
                replayed: end.success.is_some_and(|success| success.replayed),
                trace_id: trace.map(CallTrace::trace_id),
                attempts: (summary.attempts.iter())
                    .map(|attempt| attempt_record(attempt, call.arrived + took))
                    .collect(),
                skipped: &summary.not_asked,
            });
    }
}

/// An attempt that is still unanswered is described as unknown, up to `now`.
pub fn attempt_record(attempt: &Attempt, now: Instant) -> AttemptRecord<'_> {
    let (outcome, error) = match attempt.outcome() {
        Some(outcome @ Outcome::Invalid(_)) => (result(outcome), INVALID),
        Some(outcome) => (result(outcome), outcome.message()),
        None => (AttemptResult::Unknown, "no answer yet"),
    };
    AttemptRecord {
        id: attempt.number,
        cluster: &attempt.target.route.cluster.name,
        outcome,
        error,
        started: attempt.started.into_std(),
        took: attempt.ended().map_or(now, |end| end.at) - attempt.started,
    }
}

fn result(outcome: &Outcome) -> AttemptResult {
    match outcome {
        Outcome::Allocated(_) => AttemptResult::Allocated,
        Outcome::Empty => AttemptResult::Empty,
        Outcome::Contention { .. } | Outcome::Withdrawn => AttemptResult::Contention,
        Outcome::Invalid(_) | Outcome::Refused(_) => AttemptResult::Rejected,
        Outcome::Crowded | Outcome::TooLate | Outcome::Unreachable(_) | Outcome::Returned(_) => {
            AttemptResult::Unreachable
        }
        Outcome::Unknown(..) => AttemptResult::Unknown,
    }
}
