//! The closed set of ways in which a request to a cluster ends.

use std::time::Duration;

use allocgate_api::{CONTENTION_MESSAGE, NO_SERVER_MESSAGE, Server};
use serde::{Deserialize, Serialize};

use super::timing::{LATEST_ALLOCATION, ONE_BATCH};

#[derive(Debug, Clone)]
pub enum Outcome {
    Allocated(Server),
    /// The cluster has no matching server, under whatever status it is configured with.
    Empty,
    /// Other requests won the servers that this one picked. The cluster is healthy.
    Contention {
        /// Agones has the same words for a write that timed out and still went through.
        may_have_allocated: bool,
    },
    /// An agent could not begin the write in the time that it was given, and never will.
    Withdrawn,
    /// The cluster called the request invalid.
    Invalid(String),
    /// An error that comes before any allocation, such as PermissionDenied.
    Refused(String),
    /// Not sent: no place came free under `allocgate.dev/max-in-flight`.
    Crowded,
    /// Not sent: by the time there was a connection, no answer could have come in time.
    TooLate,
    /// Not sent: there was no connection.
    Unreachable(String),
    /// Not processed: REFUSED_STREAM, a GOAWAY that left this stream out, or an agent's Unavailable.
    Returned(String),
    /// Sent, and may have allocated.
    Unknown(Evidence, String),
}

/// Why we think that an attempt may have left a server behind. Stored in Redis records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Evidence {
    /// The cluster named the server.
    Server,
    /// A status such as Unavailable, which a proxy also sends while the allocator works on.
    Interruption,
    /// The allocator finished with an error.
    Error,
    /// No answer came, or none that could be read.
    #[default]
    #[serde(other)]
    Silence,
}

impl Evidence {
    /// How long after its sending the attempt can still allocate.
    pub fn allocates_within(self) -> Duration {
        match self {
            Self::Error => ONE_BATCH,
            Self::Server | Self::Silence | Self::Interruption => LATEST_ALLOCATION,
        }
    }
}

impl Outcome {
    /// `None` if the attempt certainly allocated nothing.
    pub fn evidence(&self) -> Option<Evidence> {
        match *self {
            Self::Allocated(_) => Some(Evidence::Server),
            Self::Unknown(evidence, _) => Some(evidence),
            Self::Contention { may_have_allocated } => {
                may_have_allocated.then_some(Evidence::Error)
            }
            _ => None,
        }
    }

    /// Whether it shows an allocator at work.
    pub fn is_healthy(&self) -> bool {
        matches!(
            self,
            Self::Allocated(_)
                | Self::Empty
                | Self::Contention { .. }
                | Self::Withdrawn
                | Self::Invalid(_)
        )
    }

    /// For the caller's error details. An `Invalid` message can quote the request.
    pub fn message(&self) -> &str {
        match self {
            Self::Allocated(_) => "",
            Self::Empty => NO_SERVER_MESSAGE,
            Self::Contention { .. } => CONTENTION_MESSAGE,
            Self::Withdrawn => "the agent could not begin the write in time; nothing was allocated",
            Self::Crowded => "not sent: no place came free under allocgate.dev/max-in-flight",
            Self::TooLate => "the call ended, or was about to, before it could be sent",
            Self::Invalid(message)
            | Self::Refused(message)
            | Self::Unreachable(message)
            | Self::Returned(message)
            | Self::Unknown(_, message) => message,
        }
    }
}
