//! The headers that allocgate adds to Agones's API.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

pub static IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub static LATENCY: HeaderName = HeaderName::from_static("allocgate-latency");
pub static MAX_LATENCY: HeaderName = HeaderName::from_static("allocgate-max-latency");
pub static REGIONS: HeaderName = HeaderName::from_static("allocgate-regions");
pub static CLUSTERS: HeaderName = HeaderName::from_static("allocgate-clusters");
pub static PREFER: HeaderName = HeaderName::from_static("allocgate-prefer");
/// The headers that narrow or reorder a call's clusters.
pub static PLACEMENT: [&HeaderName; 5] = [&LATENCY, &MAX_LATENCY, &REGIONS, &CLUSTERS, &PREFER];
pub static WAIT: HeaderName = HeaderName::from_static("allocgate-wait");
/// A server's handle: given with it, and sent to join it.
pub static ALLOCATION: HeaderName = HeaderName::from_static("allocgate-allocation");
/// The gateways that a forwarded request has passed through.
pub static VIA: HeaderName = HeaderName::from_static("allocgate-via");

pub static REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub static TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

pub static CLUSTER: HeaderName = HeaderName::from_static("allocgate-cluster");
pub static QUEUE: HeaderName = HeaderName::from_static("allocgate-queue");
pub static ATTEMPTS: HeaderName = HeaderName::from_static("allocgate-attempts");
pub static REPLAYED: HeaderName = HeaderName::from_static("allocgate-replayed");
/// On every answer of an agent. It tells a gateway that the answer is exact.
pub static AGENT: HeaderName = HeaderName::from_static("allocgate-agent");
/// To an agent: if no write for this request has begun after this long, answer Aborted. It is
/// written as `grpc-timeout` is.
pub static WRITE_WITHIN: HeaderName = HeaderName::from_static("allocgate-write-within");
/// An agent gives no request longer than this.
pub const LONGEST_WRITE_WITHIN: Duration = Duration::from_secs(5);

pub fn write_within(fields: &HeaderMap) -> Option<Duration> {
    crate::grpc::parse_timeout(find(fields, &WRITE_WITHIN)?.as_bytes())
}

/// Like `HeaderMap::get`. Among the few headers of a call, comparing names is cheaper than hashing one.
pub fn find<'h>(
    fields: impl IntoIterator<Item = (&'h HeaderName, &'h HeaderValue)>,
    name: &HeaderName,
) -> Option<&'h HeaderValue> {
    let found = fields.into_iter().find(|(other, _)| *other == name);
    found.map(|(_, value)| value)
}
