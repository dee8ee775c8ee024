//! Agones's allocation API as data: messages, JSON and statuses. No I/O.

/// The messages, client and server generated from `proto/allocation.proto`.
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/allocation.rs"));
}

/// The schema as an encoded `FileDescriptorSet`.
pub const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/allocation.bin"));

pub const GRPC_PATH: &str = "/allocation.AllocationService/Allocate";
pub const REST_PATH: &str = "/gameserverallocation";
pub const DEFAULT_NAMESPACE: &str = "default";

pub const NO_SERVER_MESSAGE: &str = "there is no available GameServer to allocate";
pub const CONTENTION_MESSAGE: &str = "too many concurrent requests have overwhelmed the system";
pub const NO_POLICY_MESSAGE: &str = "no multi-cluster allocation policy is specified";
/// Agones answers an invalid request with this HTTP number as its `grpc-status`.
pub const INVALID_REQUEST_STATUS: u32 = 422;

/// The label that holds an attempt's stamp, or [`ORPHANED`].
pub const ATTEMPT_LABEL: &str = "allocgate.dev/attempt";
pub const ORPHANED: &str = "orphaned";
