//! Traces, as an OTLP receiver sees them.

use std::{convert::Infallible, sync::Arc};

use allocgate_net::tls::{Identity, ServerTls, Trust};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::either::Either;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER_SPAN: &str = "00f067aa0ba902b7";

type Exports = Arc<Mutex<Vec<(HeaderMap, ExportTraceServiceRequest)>>>;

/// Takes OTLP over gRPC and over HTTP, until the test's runtime ends.
struct Collector {
    url: String,
    exports: Exports,
}

impl Collector {
    async fn start(tls: Option<ServerTls>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let exports = Exports::default();
        let kept = exports.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let stream = match &tls {
                    Some(tls) => Either::Left(tls.accept(socket).await.unwrap().0),
                    None => Either::Right(socket),
                };
                let kept = kept.clone();
                tokio::spawn(async move {
                    let service = service_fn(|request| receive(request, kept.clone()));
                    let _ = auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service)
                        .await;
                });
            }
        });
        Self { url, exports }
    }

    fn gateway(&self, policies: &[Policy]) -> GatewayBuilder {
        // So long that only the flush at shutdown sends anything.
        Gateway::with(policies)
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &self.url)
            .env("OTEL_BSP_SCHEDULE_DELAY", "600000")
    }

    /// Stops the gateway, and returns all its spans by their start.
    async fn spans_at_exit(&self, gateway: &Gateway) -> Vec<Span> {
        gateway.signal("TERM");
        assert!(gateway.exited().await.success());
        let resources = self
            .exports
            .lock()
            .clone()
            .into_iter()
            .flat_map(|(_, export)| export.resource_spans);
        let mut spans: Vec<_> = resources
            .flat_map(|resource| resource.scope_spans)
            .flat_map(|scope| scope.spans)
            .collect();
        spans.sort_by_key(|span| (span.start_time_unix_nano, span.kind));
        spans
    }

    fn service_name(&self) -> String {
        attribute(
            &self.exports.lock()[0].1.resource_spans[0]
                .resource
                .as_ref()
                .unwrap()
                .attributes,
            "service.name",
        )
    }
}

async fn receive(
    request: Request<Incoming>,
    exports: Exports,
) -> Result<Response<tonic::body::Body>, Infallible> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let content_type = head.headers["content-type"].clone();
    let (export, answer): (_, &[u8]) = match (head.uri.path(), content_type.to_str().unwrap()) {
        ("/v1/traces", "application/json") => (serde_json::from_slice(&body).unwrap(), b"{}"),
        ("/v1/traces", "application/x-protobuf") => (Message::decode(body).unwrap(), b""),
        ("/opentelemetry.proto.collector.trace.v1.TraceService/Export", "application/grpc") => {
            (Message::decode(&body[5..]).unwrap(), &[0; 5])
        }
        other => panic!("not OTLP: {other:?}"),
    };
    exports.lock().push((head.headers, export));
    let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let body = Full::new(Bytes::from(answer)).with_trailers(async { Some(Ok(ok)) });
    Ok(Response::builder()
        .header("content-type", content_type)
        .body(tonic::body::Body::new(body))
        .unwrap())
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let found = attributes.iter().find(|attribute| attribute.key == key);
    match found.and_then(|attribute| attribute.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        other => panic!("{key} is {other:?}"),
    }
}

fn is_error(span: &Span) -> bool {
    span.status
        .as_ref()
        .is_some_and(|status| status.code() == StatusCode::Error)
}

fn traced(gateway: &Gateway, flags: &str) -> Call {
    gateway
        .call()
        .header("traceparent", format!("00-{TRACE}-{CALLER_SPAN}-{flags}"))
}

#[needs(curl)]
#[tokio::test]
async fn a_failover_is_one_trace_under_the_caller_s_span_in_each_protocol() {
    for protocol in ["grpc", "http/protobuf", "http/json"] {
        let (collector, [eu, us]) = (
            Collector::start(None).await,
            ["eu", "us"].map(|name| Cluster::start(name, 1)),
        );
        let gateway = collector
            .gateway(&[eu.policy(), us.policy().priority(2)])
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=studio")
            .flag("--access-log")
            .start()
            .await;
        eu.fail_next(1, Fault::status(422, "Invalid value: hunter2"));
        let call = traced(&gateway, "01")
            .header("tracestate", "game=arena")
            .header("idempotency-key", "hunter2");
        let reply = call
            .field("metadata", json!({"annotations": {"token": "hunter2"}}))
            .rest()
            .await;

        let spans = collector.spans_at_exit(&gateway).await;
        let [call, first, second] = &spans[..] else {
            panic!("{protocol}: {spans:?}")
        };
        assert!(
            spans
                .iter()
                .all(|span| hex::encode(&span.trace_id) == TRACE)
        );
        assert_eq!(
            (
                call.kind(),
                &*hex::encode(&call.parent_span_id),
                is_error(call)
            ),
            (SpanKind::Server, CALLER_SPAN, false)
        );
        assert_eq!(
            attribute(&call.attributes, "allocgate.server"),
            reply.server()
        );
        for (span, cluster, outcome) in [(first, &eu, "rejected"), (second, &us, "allocated")] {
            assert_eq!(
                (span.kind(), &span.parent_span_id),
                (SpanKind::Client, &call.span_id)
            );
            assert_eq!(
                attribute(&span.attributes, "allocgate.cluster"),
                cluster.name
            );
            assert_eq!(attribute(&span.attributes, "allocgate.outcome"), outcome);
            assert_eq!(is_error(span), outcome == "rejected");
            assert!(
                span.start_time_unix_nano < span.end_time_unix_nano
                    && span.end_time_unix_nano <= call.end_time_unix_nano
            );
            let sent = &cluster.requests()[0];
            assert_eq!(
                sent.header("traceparent").unwrap(),
                format!("00-{TRACE}-{}-01", hex::encode(&span.span_id))
            );
            assert_eq!(sent.header("tracestate"), Some("game=arena"));
        }
        assert_eq!(collector.service_name(), "allocgate");
        assert_eq!(collector.exports.lock()[0].0["x-tenant"], "studio");
        assert!(!format!("{spans:?}").contains("hunter2"));
        assert!(gateway.stdout().contains(TRACE));
    }
}

#[tokio::test]
async fn a_collector_behind_mtls_is_reached_with_the_standard_variables() {
    for protocol in ["grpc", "http/protobuf"] {
        let identity = Identity::from_pem(
            PKI.allocator.cert_pem.as_bytes(),
            PKI.allocator.key_pem.as_bytes(),
        )
        .unwrap();
        let mut callers = Trust::default();
        callers
            .add_pem("ca.crt", PKI.clusters.cert_pem().as_bytes())
            .unwrap();
        let collector =
            Collector::start(Some(ServerTls::new(&identity, Some(Arc::new(callers))))).await;
        let eu = Cluster::start("eu", 0);
        let secret = |file| format!("certs/secrets/allocator-client/{file}");
        let gateway = collector
            .gateway(&[eu.policy()])
            .env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", secret("ca.crt"))
            .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", secret("tls.crt"))
            .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", secret("tls.key"))
            .env("OTEL_SERVICE_NAME", "gate-eu")
            .start()
            .await;
        gateway
            .call()
            .header("traceparent", "nonsense")
            .grpc()
            .await;
        let spans = collector.spans_at_exit(&gateway).await;
        assert_eq!(spans.len(), 2, "{protocol}");
        assert!(spans[0].parent_span_id.is_empty() && is_error(&spans[0]) && !is_error(&spans[1]));
        assert_eq!(collector.service_name(), "gate-eu");
        assert_eq!(eu.requests()[0].header("tracestate"), None);
    }
}

#[tokio::test]
async fn the_sampler_and_the_caller_decide_what_is_exported() {
    let (collector, eu) = (Collector::start(None).await, Cluster::start("eu", 5));
    let gateway = collector
        .gateway(&[eu.policy()])
        .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio");
    let gateway = gateway.env("OTEL_TRACES_SAMPLER_ARG", "0").start().await;
    gateway.call().grpc().await;
    traced(&gateway, "00").grpc().await;
    traced(&gateway, "01")
        .header("x-request-id", "sampled")
        .grpc()
        .await;
    let spans = collector.spans_at_exit(&gateway).await;
    assert_eq!(spans.len(), 2);
    assert_eq!(
        attribute(&spans[0].attributes, "allocgate.request_id"),
        "sampled"
    );
    let unsampled = eu.requests()[1].header("traceparent").unwrap().to_owned();
    assert!(unsampled.contains(TRACE) && unsampled.ends_with("-00"));
}

#[tokio::test]
async fn an_attempt_that_outlasts_its_call_shows_how_it_really_ended() {
    let (collector, eu) = (Collector::start(None).await, Cluster::start("eu", 1));
    let gateway = collector.gateway(&[eu.policy()]).start().await;
    eu.fail_next(1, Fault::Hold);
    // Without a key to keep its server, it would be cancelled.
    let call = tokio::spawn(gateway.call().header("idempotency-key", "k").grpc());
    eventually("the attempt", async || eu.requests().len() == 1).await;
    call.abort();
    gateway
        .wait_for_metric("allocgate_requests_total", "code=Canceled", 1.0)
        .await;
    eu.release();
    let spans = collector.spans_at_exit(&gateway).await;
    assert_eq!(
        attribute(&spans[0].attributes, "allocgate.code"),
        "Canceled"
    );
    assert_eq!(
        attribute(&spans[1].attributes, "allocgate.outcome"),
        "allocated"
    );
    assert!(spans[1].end_time_unix_nano > spans[0].end_time_unix_nano);
}

#[tokio::test]
async fn switched_off_it_exports_nothing_and_passes_the_caller_s_header_on() {
    for (name, value) in [
        ("OTEL_SDK_DISABLED", "TRUE"),
        ("OTEL_TRACES_EXPORTER", "none"),
    ] {
        let (collector, eu) = (Collector::start(None).await, Cluster::start("eu", 1));
        let gateway = collector
            .gateway(&[eu.policy()])
            .env(name, value)
            .start()
            .await;
        traced(&gateway, "01").grpc().await;
        assert_eq!(collector.spans_at_exit(&gateway).await, []);
        assert!(
            eu.requests()[0]
                .header("traceparent")
                .unwrap()
                .contains(CALLER_SPAN)
        );
    }
}

#[tokio::test]
async fn an_absent_collector_costs_no_call_and_is_logged_and_a_bad_setting_stops_the_start() {
    let (nobody, eu) = (ReservedPort::default(), Cluster::start("eu", 5));
    let setup = || {
        Gateway::with(&[eu.policy()]).env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://{}", nobody.address),
        )
    };
    let gateway = setup()
        .env("OTEL_BSP_SCHEDULE_DELAY", "10")
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "200")
        .start()
        .await;
    assert!(
        gateway
            .call()
            .burst(5)
            .await
            .iter()
            .all(Reply::is_allocated)
    );
    gateway.wait_for_log("could not export traces").await;

    let misspelt = setup().env("OTEL_EXPORTER_OTLP_PROTOCOL", "http");
    let finished = finish(misspelt.command()).await;
    assert_eq!(finished.code, Some(1));
    assert!(
        finished
            .stderr
            .contains("use grpc, http/protobuf or http/json"),
        "{}",
        finished.stderr
    );
}
