//! The closed set of ways an attempt ends.

use tonic::Code;

use super::exchange::{Fault, Reply};
use crate::{
    protocol::{CODE_NAMES, CONTENTION_MESSAGE, INVALID_REQUEST_STATUS, NO_SERVER_MESSAGE, Server},
    routing::Answer,
    telemetry::AttemptResult,
};

#[derive(Debug, Clone)]
pub enum Outcome {
    Allocated(Server),
    /// The cluster has no matching server, under whatever status it is configured with.
    Empty,
    Contention,
    /// The cluster called the request invalid.
    Invalid(String),
    /// An error that comes before any allocation, such as PermissionDenied.
    Refused(String),
    /// Not sent: no place came free under `allocgate.dev/max-in-flight`.
    Crowded,
    /// Not sent: there was no connection.
    Unreachable(String),
    /// Not processed: REFUSED_STREAM, or a GOAWAY that left this stream out.
    Returned(String),
    /// Sent, and may have allocated.
    Unknown(String),
}

/// How a lookup by stamp ends.
#[derive(Debug, Clone)]
pub enum Found {
    Server(Server),
    /// Proves nothing: the lookup may have overtaken the allocation.
    Miss,
    Failed(String),
}

impl Outcome {
    pub(super) fn of(reply: Result<Reply, Fault>, source: &str) -> Self {
        match reply {
            Ok(Reply::Message(message)) => match Server::from_cluster(&message, source) {
                Ok(Some(server)) => Self::Allocated(server),
                Ok(None) => Self::Empty,
                Err(error) => Self::Unknown(format!("malformed answer: {error}")),
            },
            Ok(Reply::Status {
                code,
                message,
                from_gateway,
            }) => Self::of_status(code, message, from_gateway),
            Ok(Reply::Http(status)) if status.is_client_error() => {
                Self::Refused(format!("HTTP {status}"))
            }
            Ok(Reply::Http(status)) => Self::Unknown(format!("HTTP {status}")),
            Err(fault @ Fault::Returned(_)) => Self::Returned(fault.to_string()),
            Err(fault) => Self::Unknown(fault.to_string()),
        }
    }

    fn of_status(number: u32, message: String, from_gateway: bool) -> Self {
        let described = || match CODE_NAMES.get(number as usize) {
            Some(name) => format!("{name}: {message}"),
            None => format!("status {number}: {message}"),
        };
        match Code::from_i32(number as i32) {
            _ if message.contains(NO_SERVER_MESSAGE) => Self::Empty,
            _ if number == INVALID_REQUEST_STATUS => Self::Invalid(message),
            Code::InvalidArgument => Self::Invalid(message),
            Code::ResourceExhausted => Self::Empty,
            Code::Aborted => Self::Contention,
            Code::NotFound
            | Code::AlreadyExists
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::OutOfRange
            | Code::Unimplemented
            | Code::Unauthenticated => Self::Refused(described()),
            code if from_gateway && code != Code::DeadlineExceeded => Self::Refused(described()),
            _ => Self::Unknown(described()),
        }
    }

    pub fn answer(&self) -> Answer {
        match self {
            Self::Allocated(_) => Answer::Allocated,
            Self::Empty => Answer::Empty,
            Self::Contention => Answer::Contention,
            Self::Invalid(_) => Answer::Invalid,
            Self::Refused(_) => Answer::Refused,
            Self::Crowded => Answer::Crowded,
            Self::Unreachable(_) => Answer::Unreachable,
            Self::Returned(_) => Answer::Returned,
            Self::Unknown(_) => Answer::Unknown,
        }
    }

    pub fn result(&self) -> AttemptResult {
        match self {
            Self::Allocated(_) => AttemptResult::Allocated,
            Self::Empty => AttemptResult::Empty,
            Self::Contention => AttemptResult::Contention,
            Self::Invalid(_) | Self::Refused(_) => AttemptResult::Rejected,
            Self::Crowded | Self::Unreachable(_) | Self::Returned(_) => AttemptResult::Unreachable,
            Self::Unknown(_) => AttemptResult::Unknown,
        }
    }

    /// For the caller's error details. An `Invalid` message can quote the request.
    pub fn message(&self) -> &str {
        match self {
            Self::Allocated(_) => "",
            Self::Empty => NO_SERVER_MESSAGE,
            Self::Contention => CONTENTION_MESSAGE,
            Self::Crowded => "not sent: no place came free under allocgate.dev/max-in-flight",
            Self::Invalid(message)
            | Self::Refused(message)
            | Self::Unreachable(message)
            | Self::Returned(message)
            | Self::Unknown(message) => message,
        }
    }
}

impl From<Outcome> for Found {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Allocated(server) => Self::Server(server),
            // Contention on a lookup means that another one has the server in hand.
            Outcome::Empty | Outcome::Contention => Self::Miss,
            other => Self::Failed(other.message().to_owned()),
        }
    }
}
