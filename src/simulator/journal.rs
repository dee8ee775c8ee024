//! What a simulated cluster has seen, for tests to assert on.

use std::time::Instant;

use allocgate_api::{ATTEMPT_LABEL, pb};
use allocgate_net::tls::Peer;
use bytes::Bytes;
use http::HeaderMap;

#[derive(Default)]
pub struct Journal {
    pub received: Vec<Received>,
    pub connections_accepted: usize,
    pub connections_closed: usize,
    pub health_checks: usize,
}

#[derive(Clone)]
pub struct Received {
    /// The protobuf message exactly as it came, without gRPC's framing.
    pub bytes: Bytes,
    pub request: pb::AllocationRequest,
    pub headers: HeaderMap,
    /// The stamp it sought, if it was a lookup.
    pub lookup: Option<String>,
    /// The server it was given, once that has happened, even if the answer was lost.
    pub server: Option<String>,
    /// Its caller had left when its batch ran, so it did nothing.
    pub dropped: bool,
    /// The number of its connection, counted from 1 in order of acceptance.
    pub connection: usize,
    pub peer: Option<Peer>,
    pub at: Instant,
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The attempt label that the request puts on its server.
    pub fn stamp(&self) -> Option<&str> {
        let request = &self.request;
        let patch = request.metadata.as_ref().or(request.meta_patch.as_ref())?;
        patch.labels.get(ATTEMPT_LABEL).map(String::as_str)
    }
}
