//! Decides what a reply means. A success counts only if it is a usable server, and the
//! one allocated for this very call.

use std::borrow::Cow;

use http::{HeaderMap, StatusCode};
use serde::{Deserialize, de::IgnoredAny};

use super::{Protocol, call::CallId, connection::Reply};
use crate::wire::{self, ATTEMPT_LABEL, CALL_LABEL};

const CODE_NAMES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

pub enum Outcome<'a> {
    Allocated {
        cluster: Option<&'a str>,
        attempts: u64,
    },
    /// An error status.
    Refused { status: String, message: String },
    /// A success that fails a check.
    Wrong(&'static str),
    /// The connection or the stream failed.
    Broken(String),
    /// Nothing came back by the deadline.
    NoAnswer,
}

pub fn judge<'a>(protocol: Protocol, reply: &'a Reply, id: &CallId) -> Outcome<'a> {
    let checked = match protocol {
        Protocol::Grpc => check_grpc(reply, id),
        Protocol::Rest | Protocol::RestHttp1 => check_rest(reply, id),
    };
    let headers = &reply.head.headers;
    checked.err().unwrap_or_else(|| Outcome::Allocated {
        cluster: text(headers, "allocgate-cluster"),
        attempts: text(headers, "allocgate-attempts")
            .and_then(|count| count.parse().ok())
            .unwrap_or(1),
    })
}

fn check_grpc(reply: &Reply, id: &CallId) -> Result<(), Outcome<'static>> {
    if reply.head.status != StatusCode::OK {
        return Err(http_refusal(reply));
    }
    let ending = reply.trailers.as_ref().unwrap_or(&reply.head.headers);
    let code = text(ending, "grpc-status").and_then(|code| code.parse().ok());
    let code = code.ok_or(Outcome::Wrong("no grpc-status"))?;
    if code != 0 {
        let message = text(ending, "grpc-message").unwrap_or_default();
        let message = percent_encoding::percent_decode_str(message).decode_utf8_lossy();
        return Err(refusal(code, message.into()));
    }
    let server: wire::Response =
        wire::unframe(reply.body.clone()).ok_or(Outcome::Wrong("not an AllocationResponse"))?;
    let labels = server.metadata.unwrap_or_default().labels;
    let label = |key: &str| labels.iter().rfind(|pair| pair.key == key);
    let server = Server {
        name: &server.name,
        address: &server.address,
        call: label(CALL_LABEL).map(|pair| &pair.value[..]),
        stamped: label(ATTEMPT_LABEL).is_some(),
    };
    server.check(id)
}

fn check_rest(reply: &Reply, id: &CallId) -> Result<(), Outcome<'static>> {
    if reply.head.status != StatusCode::OK {
        return Err(match serde_json::from_slice::<JsonError>(&reply.body) {
            Ok(error) if error.code != 0 => refusal(error.code, error.message),
            _ => http_refusal(reply),
        });
    }
    let server: JsonServer = serde_json::from_slice(&reply.body)
        .map_err(|_| Outcome::Wrong("not an AllocationResponse"))?;
    let labels = server.metadata.unwrap_or_default().labels;
    let server = Server {
        name: server.game_server_name.as_bytes(),
        address: server.address.as_bytes(),
        call: labels.call.as_deref().map(str::as_bytes),
        stamped: labels.attempt.is_some(),
    };
    server.check(id)
}

struct Server<'a> {
    name: &'a [u8],
    address: &'a [u8],
    call: Option<&'a [u8]>,
    stamped: bool,
}

impl Server<'_> {
    fn check(&self, id: &CallId) -> Result<(), Outcome<'static>> {
        let problem = match self.call {
            // How "no server" looks when the unallocated status is set to 200.
            None if self.name.is_empty() && self.address.is_empty() => {
                return Err(Outcome::Refused {
                    status: "EmptyAnswer".into(),
                    message: "status OK, without a server".into(),
                });
            }
            _ if self.name.is_empty() => "no server name",
            _ if self.address.is_empty() => "no address",
            None => "the request's label is missing",
            Some(call) if call != id => "another call's server",
            _ if self.stamped => "the attempt label was left in",
            _ => return Ok(()),
        };
        Err(Outcome::Wrong(problem))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JsonServer<'a> {
    #[serde(borrow)]
    game_server_name: Cow<'a, str>,
    #[serde(borrow)]
    address: Cow<'a, str>,
    metadata: Option<JsonMetadata>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonMetadata {
    labels: JsonLabels,
}

#[derive(Default, Deserialize)]
struct JsonLabels {
    #[serde(rename = "loadtest.allocgate.dev/call")]
    call: Option<String>,
    #[serde(rename = "allocgate.dev/attempt")]
    attempt: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct JsonError {
    code: usize,
    #[serde(default)]
    message: String,
}

fn refusal(code: usize, message: String) -> Outcome<'static> {
    let status = match CODE_NAMES.get(code) {
        Some(name) => name.to_string(),
        None => format!("Code {code}"),
    };
    Outcome::Refused { status, message }
}

fn http_refusal(reply: &Reply) -> Outcome<'static> {
    Outcome::Refused {
        status: format!("HTTP {}", reply.head.status.as_u16()),
        message: String::from_utf8_lossy(&reply.body).into(),
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
