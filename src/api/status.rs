//! The one table from "why there is no server" to what the caller sees, in both protocols.

use std::time::Duration;

use http::StatusCode;
use tonic::Code;

use super::{CONTENTION_MESSAGE, NO_POLICY_MESSAGE, NO_SERVER_MESSAGE, details::ClusterReport};

/// Why a call ends without a server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// The body or a header cannot be read.
    BadRequest(String),
    TooLarge,
    /// The caller brought no proof of who it is, or a token that fails its checks.
    Unauthenticated(String),
    /// The clients file does not allow this caller, or this namespace.
    Forbidden(String),
    /// The caller's rate or the gateway's capacity is used up.
    Busy {
        reason: String,
        retry_after: Duration,
    },
    NoPolicy {
        namespace: String,
        selector: String,
        multi_cluster: bool,
    },
    /// Policies match, but regions, drain or weight 0 leave no cluster.
    NoCluster(String),
    /// The request has been through this gateway, or too many, already.
    Loop,
    /// The deadline passed, or an attempt may have allocated and failover is off.
    Deadline(&'static str),
    NoServer,
    Contention,
    /// A cluster called the request invalid, with this message.
    Invalid(String),
    /// No cluster gave an answer that counts, for this reason.
    Unavailable(&'static str),
    Unimplemented(String),
    NotFound,
    /// The server of a handle or a key is no longer in that match.
    Ended,
    KeyHoldsNothing,
    /// The server cannot be told from one that another call is using.
    MayBeShared,
    /// A join's actions cannot be applied whole, for this reason.
    DoesNotFit(String),
    /// Agones allocated a server, and left out part of the call's actions for this reason.
    PartyWasCut(String),
    /// The call's key was released.
    Cancelled,
    /// The caller has hung up, so this is only logged and counted.
    CallerGone,
}

impl Failure {
    pub fn busy(reason: impl Into<String>) -> Self {
        Self::Busy {
            reason: reason.into(),
            retry_after: Duration::from_secs(1),
        }
    }

    pub fn shutting_down() -> Self {
        Self::busy("the gateway is shutting down and has ended this wait; call again")
    }
}

/// One status in both protocols.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Codes {
    pub http: StatusCode,
    pub grpc: Code,
}

/// The statuses that operators configure.
#[derive(Debug, Clone, Copy)]
pub struct StatusTable {
    pub unallocated: Codes,
    pub unavailable: Codes,
}

/// A failure as the caller sees it.
#[derive(Debug, Clone)]
pub struct Status {
    pub codes: Codes,
    pub message: String,
    pub clusters: Vec<ClusterReport>,
    pub retry_after: Option<Duration>,
}

/// The gRPC code that Agones pairs with a configured HTTP status, if it knows that status.
pub fn agones_code(http: StatusCode) -> Option<Code> {
    Some(match http.as_u16() {
        200 => Code::Ok,
        400 => Code::InvalidArgument,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        409 => Code::AlreadyExists,
        429 => Code::ResourceExhausted,
        499 => Code::Cancelled,
        500 => Code::Internal,
        501 => Code::Unimplemented,
        503 => Code::Unavailable,
        504 => Code::DeadlineExceeded,
        _ => return None,
    })
}

/// Reads a configured status: any that may carry a body.
pub fn parse_http_status(text: &str) -> Result<StatusCode, String> {
    match text.parse() {
        Ok(204 | 205 | 304) => Err("this status cannot carry a body".into()),
        Ok(number @ 200..=599) => StatusCode::from_u16(number).map_err(|error| error.to_string()),
        _ => Err("expected an HTTP status from 200 to 599".into()),
    }
}

/// Agones's own defaults.
impl Default for StatusTable {
    fn default() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            StatusCode::SERVICE_UNAVAILABLE,
        )
    }
}

impl StatusTable {
    pub fn new(unallocated: StatusCode, unavailable: StatusCode) -> Self {
        let codes = |http, otherwise| Codes {
            http,
            grpc: agones_code(http).unwrap_or(otherwise),
        };
        Self {
            unallocated: codes(unallocated, Code::ResourceExhausted),
            unavailable: codes(unavailable, Code::Unavailable),
        }
    }

    pub fn status(&self, failure: Failure) -> Status {
        use StatusCode as Http;
        let codes = |http, grpc| Codes { http, grpc };
        let invalid = codes(Http::BAD_REQUEST, Code::InvalidArgument);
        let precondition = codes(Http::BAD_REQUEST, Code::FailedPrecondition);
        let not_found = codes(Http::NOT_FOUND, Code::NotFound);
        let mut retry = None;
        let (codes, message) = match failure {
            Failure::BadRequest(message) | Failure::Invalid(message) => (invalid, message),
            Failure::TooLarge => (
                codes(Http::PAYLOAD_TOO_LARGE, Code::InvalidArgument),
                "the request is larger than 1 MiB".into(),
            ),
            Failure::Unauthenticated(message) => {
                (codes(Http::UNAUTHORIZED, Code::Unauthenticated), message)
            }
            Failure::Forbidden(message) => {
                (codes(Http::FORBIDDEN, Code::PermissionDenied), message)
            }
            Failure::Busy {
                reason,
                retry_after,
            } => {
                retry = Some(retry_after);
                (codes(Http::SERVICE_UNAVAILABLE, Code::Unavailable), reason)
            }
            Failure::NoPolicy {
                namespace,
                selector,
                multi_cluster,
            } => {
                let why = match multi_cluster {
                    true => format!(" for selector {{{selector}}}"),
                    false => "; name a namespace that has one, or give the gateway a --local-allocator for calls with multiClusterSetting off".into(),
                };
                (
                    precondition,
                    format!("{NO_POLICY_MESSAGE} in namespace {namespace:?}{why}"),
                )
            }
            Failure::NoCluster(message) => (precondition, message),
            Failure::Loop => (
                precondition,
                "routing loop: the policies lead this request back to a gateway".into(),
            ),
            Failure::Deadline(message) => (
                codes(Http::GATEWAY_TIMEOUT, Code::DeadlineExceeded),
                message.into(),
            ),
            Failure::NoServer => (self.unallocated, NO_SERVER_MESSAGE.into()),
            Failure::Contention => (
                codes(Http::CONFLICT, Code::Aborted),
                CONTENTION_MESSAGE.into(),
            ),
            Failure::Unavailable(why) => (self.unavailable, why.into()),
            Failure::CallerGone => (
                codes(Http::REQUEST_TIMEOUT, Code::Cancelled),
                "the caller hung up".into(),
            ),
            Failure::Unimplemented(message) => {
                (codes(Http::NOT_IMPLEMENTED, Code::Unimplemented), message)
            }
            Failure::Ended => (not_found, "this server's match has ended, or it was released".into()),
            Failure::KeyHoldsNothing => (not_found, "this idempotency-key holds no server".into()),
            Failure::MayBeShared => (codes(Http::CONFLICT, Code::FailedPrecondition), "another call may be using this server: it was backfilled or joined, or is not tracked".into()),
            Failure::DoesNotFit(why) => (codes(Http::CONFLICT, Code::FailedPrecondition), format!("the join does not fit, and nothing was applied: {why}")),
            Failure::PartyWasCut(why) => (codes(Http::CONFLICT, Code::FailedPrecondition), format!("the party does not fit on its server: {why}")),
            Failure::Cancelled => (codes(Http::from_u16(499).expect("three digits"), Code::Cancelled), "this call's idempotency-key was released".into()),
            Failure::NotFound => (not_found, "Not Found".into()),
        };
        Status {
            codes,
            message: super::clip(&message, MAX_MESSAGE_BYTES),
            clusters: Vec::new(),
            retry_after: retry,
        }
    }
}

/// gRPC clients drop an answer whose headers pass 8 KiB, and the message travels there twice.
const MAX_MESSAGE_BYTES: usize = 700;

/// gRPC's names for its codes, by number, as Go prints them.
pub const CODE_NAMES: [&str; 17] = [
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
