//! From a request's head and body to the gateway, the same for HTTP/1.1 and HTTP/2.

use bytes::Bytes;
use http::{HeaderMap, Method, header, request::Parts};

use super::{BODY_TIMEOUT, session::Session};
use crate::{
    protocol::{Failure, GRPC_PATH, MAX_REQUEST_BYTES, REST_PATH, clip, grpc, json},
    telemetry::{LogLimit, Protocol},
};

static IGNORED_LOG: LogLimit = LogLimit::new();

pub enum Target {
    Allocate(Protocol),
    /// Health, reflection, or a method that does not exist.
    OtherGrpc,
    /// Not an allocation, so it is answered without being counted as one.
    Refused(Protocol, Failure),
}

impl Session {
    pub fn target(&self, head: &Parts, is_http2: bool) -> Target {
        let path = head.uri.path();
        let content_type = head.headers.get(header::CONTENT_TYPE);
        let says_grpc =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
        if is_http2 && says_grpc && path != REST_PATH {
            return match (self.serves.grpc, path) {
                (true, GRPC_PATH) if head.method == Method::POST => {
                    Target::Allocate(Protocol::Grpc)
                }
                (true, _) => Target::OtherGrpc,
                (false, _) => Target::Refused(
                    Protocol::Grpc,
                    Failure::Unimplemented("this port serves REST only".into()),
                ),
            };
        }
        match (self.serves.rest, path) {
            (true, REST_PATH) if head.method == Method::POST => Target::Allocate(Protocol::Rest),
            (true, REST_PATH) => Target::Refused(
                Protocol::Rest,
                Failure::Unimplemented("Method Not Allowed".into()),
            ),
            _ => Target::Refused(Protocol::Rest, Failure::NotFound),
        }
    }

    /// The `AllocationRequest` in a body.
    pub fn message(
        &self,
        protocol: Protocol,
        headers: &HeaderMap,
        body: Result<Bytes, Failure>,
    ) -> Result<Bytes, Failure> {
        self.check_trust()?;
        match protocol {
            Protocol::Grpc => grpc_message(headers, body?),
            Protocol::Rest => self.rest_message(&body?),
        }
    }

    fn rest_message(&self, body: &[u8]) -> Result<Bytes, Failure> {
        let request =
            json::read_request(body).map_err(|error| Failure::BadRequest(error.to_string()))?;
        if !request.ignored.is_empty() {
            self.edge.ignored_keys.inc_by(request.ignored.len() as u64);
            if let Some(suppressed) = IGNORED_LOG.allow() {
                let keys = request.ignored.join(", ");
                tracing::warn!(
                    keys,
                    suppressed,
                    "ignored JSON keys that the API does not have; check their spelling"
                );
            }
        }
        Ok(request.message.into())
    }
}

fn grpc_message(headers: &HeaderMap, body: Bytes) -> Result<Bytes, Failure> {
    let compressed = body.first() == Some(&1);
    let encoding = compressed.then(|| headers.get(&grpc::ENCODING)).flatten();
    let gzip = match encoding.map(|encoding| encoding.as_bytes()) {
        None | Some(b"identity") => false,
        Some(b"gzip") => true,
        Some(other) => {
            let other = clip(&String::from_utf8_lossy(other), 40);
            return Err(Failure::Unimplemented(format!(
                "grpc-encoding {other:?} is not supported; use gzip"
            )));
        }
    };
    grpc::unframe(body, gzip, MAX_REQUEST_BYTES).map_err(|error| match error {
        grpc::FrameError::TooLarge => Failure::TooLarge,
        error => Failure::BadRequest(error.to_string()),
    })
}

/// The most that a body may hold, or the refusal of one that announces more.
pub fn body_limit(protocol: Protocol, headers: &HeaderMap) -> Result<usize, Failure> {
    if protocol == Protocol::Grpc {
        return Ok(MAX_REQUEST_BYTES + grpc::PREFIX_LEN);
    }
    let announced = headers
        .get(header::CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    match announced {
        Some(length) if length > MAX_REQUEST_BYTES as u64 => Err(Failure::TooLarge),
        _ => Ok(MAX_REQUEST_BYTES),
    }
}

pub fn slow_body() -> Failure {
    Failure::BadRequest(format!("the body did not arrive within {BODY_TIMEOUT:?}"))
}

pub fn broken_body() -> Failure {
    Failure::BadRequest("the body was cut short".into())
}
