//! Several requests in one, of which an agent serves the first that it has a server for.
//!
//! A call with both `ALLOCATED` and `READY` selectors has different labels and actions for each, so
//! it is split into parts. Sent one by one, they would spread a crowd over many servers: every call
//! would find no open match, and then each would begin its own.
//!
//! The first part is the message itself, and the others are in a field that Agones does not have.
//! Agones's own allocator therefore serves the first part alone.

use std::iter::once;

use bytes::Bytes;

use crate::{grpc, wire};

/// Repeated, and of the type `AllocationRequest`.
pub(super) const FURTHER_PARTS: u32 = 50_001;

/// One gRPC frame that holds the requests of all these frames.
pub fn join(frames: impl IntoIterator<Item = Bytes>) -> Bytes {
    let mut frames = frames.into_iter();
    let first = frames.next().expect("a request has a part");
    grpc::frame_with(2 * first.len(), |out| {
        out.extend_from_slice(&first[grpc::PREFIX_LEN..]);
        frames.for_each(|frame| wire::put_bytes(out, FURTHER_PARTS, &frame[grpc::PREFIX_LEN..]));
    })
}

/// The encoded parts of a message, in their order. An ordinary request is its own only part.
pub fn split(message: &[u8]) -> impl Iterator<Item = &[u8]> {
    once(message).chain(wire::payloads(message, FURTHER_PARTS))
}

/// How many selectors the parts of a message have. It decodes none of them.
pub fn count_selectors(message: &[u8]) -> usize {
    let fields = split(message).flat_map(wire::valid_fields);
    let lists = [super::SELECTORS, super::PREFERRED_SELECTORS];
    fields.filter(|field| lists.contains(&field.number)).count()
}
