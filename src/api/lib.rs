//! Agones's allocation API as data: its messages, their JSON, the statuses, and the labels and
//! handles that allocgate adds.
//!
//! - Nothing here does I/O.
//! - Requests and answers stay encoded, and only the fields that the gateway owns are rewritten. So
//!   fields from a newer Agones pass through in both directions.
//! - A request is checked against the schema before it can be forwarded.

mod details;
mod duration;
pub mod grpc;
mod handle;
pub mod headers;
pub mod json;
mod operation;
mod request;
mod reserved;
mod response;
mod schema;
mod seats;
mod stamp;
mod status;
pub mod wire;

pub use details::ClusterReport;
pub use duration::parse_duration;
pub use handle::{Handle, Origin, fingerprint};
pub use operation::Operation;
pub use request::{
    Forward, Request,
    labels::{MatchLabels, Selector},
    lookup::{DatedStamp, Lookup},
    parts,
};
pub use reserved::{CounterNote, ListNote, PlayerHash, RESERVED_ANNOTATION, Reserved};
pub use response::Server;
pub use seats::Seats;
pub use stamp::{Stamp, Tenancy, began_at, is_from_earlier_match};
pub use status::{CODE_NAMES, Failure, Status, StatusTable, agones_code, parse_http_status};

/// The messages, client and server generated from `proto/allocation.proto`.
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/allocation.rs"));
}

/// The messages generated from `proto/allocgate.proto` and `proto/agent.proto`.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/allocgate.v1.rs"));
}

/// The schema as an encoded `FileDescriptorSet`.
pub const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/allocation.bin"));
/// As [`DESCRIPTOR_SET`], with `proto/allocgate.proto` too, which only a gateway serves.
pub const GATEWAY_DESCRIPTOR_SET: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/allocgate.bin"));

pub const GRPC_PATH: &str = "/allocation.AllocationService/Allocate";
/// An agent's method for listing its servers.
pub const SERVERS_PATH: &str = "/allocgate.v1.Agent/Servers";
pub const REST_PATH: &str = "/gameserverallocation";
pub const DEFAULT_NAMESPACE: &str = "default";

pub const NO_SERVER_MESSAGE: &str = "there is no available GameServer to allocate";
pub const CONTENTION_MESSAGE: &str = "too many concurrent requests have overwhelmed the system";
pub const NO_POLICY_MESSAGE: &str = "no multi-cluster allocation policy is specified";
/// Agones answers an invalid request with this HTTP number as its `grpc-status`.
pub const INVALID_REQUEST_STATUS: u32 = 422;

/// How the names of all our labels and annotations begin.
pub const OWN_PREFIX: &str = "allocgate.dev/";
/// The label that holds an attempt's stamp, or [`ORPHANED`].
pub const ATTEMPT_LABEL: &str = "allocgate.dev/attempt";
/// The label that keeps the stamp of the attempt that began a match, while later calls come and go.
pub const MATCH_LABEL: &str = "allocgate.dev/match";
/// The prefix of a ring of 16 labels, each ending in one hexadecimal digit. An attempt on a shared
/// server also stamps one of them, because a later call overwrites the attempt label. A new label
/// for each attempt could never be removed.
pub const SHARE_LABEL: &str = "allocgate.dev/share-";
/// When the attempt that began a match was sent, in milliseconds since 1970.
pub const BEGAN_ANNOTATION: &str = "allocgate.dev/began";
/// An agent's record of the attempts that it has applied to a server.
pub const RECEIPTS_ANNOTATION: &str = "allocgate.dev/receipts";
/// The stamp that an orphan had before its labels were replaced.
pub const ORPHANED_STAMP_ANNOTATION: &str = "allocgate.dev/orphaned-stamp";
/// A reaper's note of the generation up to which nobody had joined a server.
pub const UNJOINED_ANNOTATION: &str = "allocgate.dev/unjoined-at-generation";
pub const ORPHANED: &str = "orphaned";

/// Whether a label with this key holds a stamp.
pub fn is_stamp_label(key: &str) -> bool {
    key == ATTEMPT_LABEL || key == MATCH_LABEL || key.starts_with(SHARE_LABEL)
}

pub const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Cuts someone else's text down to `limit` bytes and an ellipsis.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(limit)])
}
