//! A span for the call and one for each attempt, joined to the caller's `traceparent`.
//!
//! An attempt can outlast its call, and then so does its span.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, SystemTime},
};

use allocgate_api::headers;
use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

use super::{AttemptRecord, AttemptResult, CallRecord, Ending};

const CALL_SPAN: &str = "allocation.AllocationService/Allocate";
const ATTEMPT_SPAN: &str = "attempt";

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    pub fn new(provider: SdkTracerProvider) -> Self {
        Self {
            tracer: provider.tracer("allocgate"),
            provider,
        }
    }

    pub fn begin(&self, headers: &HeaderMap, arrived: Instant) -> CallTrace {
        let caller = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        let started = SystemTime::now() - arrived.elapsed();
        let span = self
            .tracer
            .span_builder(CALL_SPAN)
            .with_kind(SpanKind::Server)
            .with_start_time(started);
        CallTrace {
            call: caller.with_span(span.start_with_context(&self.tracer, &caller)),
            tracer: self.tracer.clone(),
            arrived: (arrived, started),
            sent: BTreeMap::new(),
        }
    }

    pub fn shut_down(&self, limit: Duration) {
        if let Err(error) = self.provider.shutdown_with_timeout(limit) {
            tracing::warn!(%error, "stopping without the last traces");
        }
    }
}

pub struct CallTrace {
    tracer: SdkTracer,
    call: Context,
    /// When the call arrived, by both the monotonic and the wall clock.
    arrived: (Instant, SystemTime),
    /// The open spans of attempts, by id.
    sent: BTreeMap<usize, Context>,
}

impl CallTrace {
    pub fn trace_id(&self) -> String {
        self.call.span().span_context().trace_id().to_string()
    }

    /// Opens an attempt's span and names it as the parent in the headers that go to the cluster.
    pub fn sending(&mut self, id: usize, started: Instant, fields: &mut HeaderMap) {
        let attempt = self.attempt_span(started);
        TraceContextPropagator::new().inject_context(&attempt, &mut HeaderInjector(fields));
        if fields
            .get(&headers::TRACESTATE)
            .is_some_and(|state| state.is_empty())
        {
            fields.remove(&headers::TRACESTATE);
        }
        self.sent.insert(id, attempt);
    }

    pub fn end_call(&self, call: &CallRecord<'_>) {
        let span = self.call.span();
        if !span.is_recording() {
            return;
        }
        let texts = [
            ("allocgate.request_id", Some(&*call.request_id)),
            ("allocgate.protocol", Some(call.protocol.as_str())),
            ("allocgate.caller", call.caller),
            ("allocgate.namespace", Some(&*call.namespace)),
            ("allocgate.ending", Some(call.ending.as_str())),
            ("allocgate.code", Some(call.code)),
            ("allocgate.cluster", call.cluster.as_deref()),
            ("allocgate.server", call.server),
        ];
        span.set_attributes(
            texts
                .into_iter()
                .filter_map(|(key, text)| Some(KeyValue::new(key, text?.to_owned()))),
        );
        span.set_attribute(KeyValue::new(
            "allocgate.attempts",
            call.attempts.len() as i64,
        ));
        span.set_attribute(KeyValue::new("allocgate.replayed", call.replayed));
        if matches!(call.ending, Ending::NoServer | Ending::Failed) {
            span.set_status(Status::error(call.error.to_owned()));
        }
        span.end_with_timestamp(self.arrived.1 + call.took);
    }

    pub fn end_attempt(&mut self, attempt: &AttemptRecord<'_>) {
        let context = self
            .sent
            .remove(&attempt.id)
            .unwrap_or_else(|| self.attempt_span(attempt.started));
        let span = context.span();
        span.set_attribute(KeyValue::new(
            "allocgate.cluster",
            attempt.cluster.to_owned(),
        ));
        span.set_attribute(KeyValue::new("allocgate.outcome", attempt.outcome.as_str()));
        // "No server" is a healthy cluster's answer, so its span is not marked as an error.
        if !matches!(
            attempt.outcome,
            AttemptResult::Allocated | AttemptResult::Empty
        ) {
            span.set_status(Status::error(attempt.error.to_owned()));
        }
        span.end_with_timestamp(self.wall_time(attempt.started) + attempt.took);
    }

    fn attempt_span(&self, started: Instant) -> Context {
        let span = self
            .tracer
            .span_builder(ATTEMPT_SPAN)
            .with_kind(SpanKind::Client);
        let span = span.with_start_time(self.wall_time(started));
        self.call
            .with_span(span.start_with_context(&self.tracer, &self.call))
    }

    fn wall_time(&self, at: Instant) -> SystemTime {
        self.arrived.1 + at.saturating_duration_since(self.arrived.0)
    }
}
