//! What a cluster's reply means.

use allocgate_api::{CODE_NAMES, INVALID_REQUEST_STATUS, NO_SERVER_MESSAGE, Server};
use tonic::Code;

use super::{Peer, RawReply};
use crate::routing::{Evidence, Outcome};

/// How Agones reports five lost races in a row, from 1.54 and before it. The status is Unknown, or
/// Internal behind its `ProcessorAllocator` gate.
const UPDATE_FAILED: &str = "could not update the selected GameServer";
const UPDATE_CONFLICT: &str = "the object has been modified";
/// Go's note of a stray format argument, which Agones leaves on its validation messages.
const FORMAT_DEBRIS: &str = "%!(EXTRA ";

pub(super) fn of_reply(reply: RawReply, source: &str) -> Outcome {
    match reply {
        RawReply::Message { message, from } => match Server::from_cluster(&message, source) {
            Ok(Some(mut server)) => {
                server.is_findable = from != Peer::Gateway;
                Outcome::Allocated(server)
            }
            Ok(None) => Outcome::Empty,
            Err(error) => Outcome::Unknown(Evidence::Silence, format!("malformed answer: {error}")),
        },
        RawReply::Status {
            code,
            message,
            from,
        } => of_status(code, message, from),
        RawReply::Http(status) if status.is_client_error() => {
            Outcome::Refused(format!("HTTP {status}"))
        }
        RawReply::Http(status) => Outcome::Unknown(Evidence::Silence, format!("HTTP {status}")),
        RawReply::Returned { why, .. } => Outcome::Returned(why),
        RawReply::Lost { why, .. } => Outcome::Unknown(Evidence::Silence, why),
    }
}

fn of_status(number: u32, message: String, from: Peer) -> Outcome {
    let described = || match CODE_NAMES.get(number as usize) {
        Some(name) => format!("{name}: {message}"),
        None => format!("status {number}: {message}"),
    };
    let contention = |may_have_allocated| Outcome::Contention { may_have_allocated };
    match Code::from_i32(number as i32) {
        _ if message.contains(NO_SERVER_MESSAGE) => Outcome::Empty,
        code if code == Code::InvalidArgument || number == INVALID_REQUEST_STATUS => {
            let end = message.find(FORMAT_DEBRIS).unwrap_or(message.len());
            Outcome::Invalid(message[..end].trim_end().into())
        }
        Code::ResourceExhausted => Outcome::Empty,
        Code::Aborted => contention(false),
        Code::Unknown | Code::Internal if message.contains(UPDATE_FAILED) => contention(true),
        Code::Unknown | Code::Internal if message.contains(UPDATE_CONFLICT) => contention(false),
        Code::NotFound
        | Code::AlreadyExists
        | Code::PermissionDenied
        | Code::FailedPrecondition
        | Code::OutOfRange
        | Code::Unimplemented
        | Code::Unauthenticated => Outcome::Refused(described()),
        // Another copy of the agent may be able to serve the request.
        Code::Unavailable if from == Peer::Agent => Outcome::Returned(described()),
        Code::DeadlineExceeded if from == Peer::Agent => {
            Outcome::Unknown(Evidence::Silence, described())
        }
        code if from != Peer::Allocator && code != Code::DeadlineExceeded => {
            Outcome::Refused(described())
        }
        Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled => {
            Outcome::Unknown(Evidence::Interruption, described())
        }
        _ => Outcome::Unknown(Evidence::Error, described()),
    }
}
