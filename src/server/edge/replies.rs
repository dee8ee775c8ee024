//! The gateway's reply as an HTTP response, in gRPC's form or in REST's.

use allocgate_api::{Failure, Server, grpc, headers, json};
use allocgate_core::gateway::{Gateway, Reply, request_id};
use allocgate_telemetry::Protocol;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use tonic::Code;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// A gRPC response has an empty body exactly when its status is in its headers. Any other
/// ends with [`ok_trailers`].
pub fn response(protocol: Protocol, reply: Reply<'_>) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    let mut fields = HeaderMap::with_capacity(6);
    fields.insert(header::CONTENT_TYPE, content_type(protocol));
    fields.insert(&headers::ATTEMPTS, count(reply.attempts));
    fields.insert(&headers::REQUEST_ID, reply.request_id.clone());
    if let Some(queue) = reply.queue {
        fields.insert(&headers::QUEUE, queue.clone());
    }
    *response.body_mut() = match reply.result {
        Ok(success) => {
            fields.insert(&headers::CLUSTER, success.cluster.clone());
            if let Some(handle) = &success.handle {
                let mut value = HeaderValue::try_from(handle.as_str()).expect("base64");
                // A handle never repeats, so it is kept out of HTTP/2's header table.
                value.set_sensitive(true);
                fields.insert(&headers::ALLOCATION, value);
            }
            if success.replayed {
                fields.insert(&headers::REPLAYED, HeaderValue::from_static("true"));
            }
            body(protocol, &success.server)
        }
        // If its status is configured as 200, a failure is sent as an answer that names no server.
        Err(status) if status.codes.grpc == Code::Ok => body(protocol, &Server::from_message(&[])),
        Err(status) => {
            if let Some(wait) = status.retry_after {
                fields.insert(
                    header::RETRY_AFTER,
                    (wait.as_secs_f64().ceil() as u64).max(1).into(),
                );
            }
            if status.codes.http == StatusCode::UNAUTHORIZED {
                fields.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            if protocol == Protocol::Grpc {
                status.add_grpc_headers(&mut fields);
                fields.insert(&grpc::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
                Bytes::new()
            } else {
                *response.status_mut() = status.codes.http;
                status.to_json().into()
            }
        }
    };
    *response.headers_mut() = fields;
    response
}

/// A release's answer: an empty message.
pub fn accepted(protocol: Protocol, request_id: &HeaderValue) -> Response<Bytes> {
    if protocol == Protocol::Grpc {
        return success(protocol, grpc::frame_with(0, |_| {}), request_id);
    }
    let mut response = success(protocol, Bytes::from_static(b"{}"), request_id);
    *response.status_mut() = StatusCode::ACCEPTED;
    response
}

/// An answer that is not one server.
pub fn success(protocol: Protocol, body: Bytes, request_id: &HeaderValue) -> Response<Bytes> {
    let response = Response::builder().header(header::CONTENT_TYPE, content_type(protocol));
    response
        .header(&headers::REQUEST_ID, request_id)
        .body(body)
        .expect("valid headers")
}

pub fn content_type(protocol: Protocol) -> HeaderValue {
    match protocol {
        Protocol::Grpc => grpc::CONTENT_TYPE,
        Protocol::Rest => JSON,
    }
}

/// The response to a request that is refused before it becomes a call.
pub fn refusal(
    gateway: &Gateway,
    protocol: Protocol,
    fields: &HeaderMap,
    failure: Failure,
) -> Response<Bytes> {
    let result = Err(gateway.settings.statuses.status(failure));
    response(
        protocol,
        Reply {
            result,
            attempts: 0,
            request_id: &request_id(fields),
            queue: None,
        },
    )
}

pub fn readiness(readiness: Result<(), String>, method: &Method) -> Response<Bytes> {
    let (status, text) = match readiness {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain");
    let text = if method == Method::HEAD {
        String::new()
    } else {
        text
    };
    response.body(text.into()).expect("a constant header")
}

pub fn json(body: String) -> Response<Bytes> {
    let response = Response::builder().header(header::CONTENT_TYPE, JSON);
    response.body(body.into()).expect("a constant header")
}

pub fn ok_trailers() -> HeaderMap {
    let mut trailers = HeaderMap::with_capacity(1);
    trailers.insert(&grpc::STATUS, const { HeaderValue::from_static("0") });
    trailers
}

fn body(protocol: Protocol, server: &Server) -> Bytes {
    match protocol {
        Protocol::Grpc => server.frame(),
        Protocol::Rest => {
            let json = json::write_response(server.message());
            json.expect("an answer is checked against the schema when it arrives")
                .into()
        }
    }
}

fn count(attempts: usize) -> HeaderValue {
    match attempts {
        1 => const { HeaderValue::from_static("1") },
        other => other.into(),
    }
}
