//! A cluster's answer, made ready for the caller without decoding it.

use bytes::Bytes;
use prost::Message;

use super::{
    Stamp, Tenancy, grpc, pb, schema, stamp,
    wire::{self, Malformed},
};

const NAME: u32 = 2;
const SOURCE: u32 = 6;
const METADATA: u32 = 7;

/// An `AllocationResponse` as the caller gets it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    frame: Bytes,
    pub tenancy: Tenancy,
    /// The stamp that began its match.
    pub match_stamp: Option<Stamp>,
    /// `false` if it came through another gateway, which puts its own labels in place of ours.
    pub is_findable: bool,
}

impl Server {
    /// Sets `source` and takes our labels out. `None`: the answer names no server,
    /// which is how a cluster configured with status 200 says "empty".
    pub fn from_cluster(message: &[u8], source: &str) -> Result<Option<Self>, Malformed> {
        schema::RESPONSE.check(message)?;
        let (mut named, mut tenancy, mut began_by) = (false, Tenancy::default(), None);
        let frame = grpc::frame_with(message.len() + source.len() + 4, |out| {
            for field in wire::valid_fields(message) {
                match field.number {
                    SOURCE => {}
                    METADATA => wire::put_message(out, METADATA, |out| {
                        (tenancy, began_by) = stamp::copy_without_own_entries(out, field.bytes());
                    }),
                    number => {
                        if number == NAME {
                            named = !field.bytes().is_empty();
                        }
                        out.extend_from_slice(field.raw);
                    }
                }
            }
            wire::put_bytes(out, SOURCE, source.as_bytes());
        });
        Ok(named.then_some(Self {
            frame,
            tenancy,
            match_stamp: began_by.and_then(Stamp::from_digits),
            is_findable: true,
        }))
    }

    /// An answer that is already final, such as a stored one.
    pub fn from_message(message: &[u8]) -> Self {
        let frame = grpc::frame_with(message.len(), |out| out.extend_from_slice(message));
        Self {
            frame,
            tenancy: Tenancy::default(),
            match_stamp: None,
            is_findable: true,
        }
    }

    pub fn message(&self) -> &[u8] {
        &self.frame[grpc::PREFIX_LEN..]
    }

    pub fn decoded(&self) -> pb::AllocationResponse {
        Message::decode(self.message()).unwrap_or_default()
    }

    pub fn frame(&self) -> Bytes {
        self.frame.clone()
    }

    pub fn name(&self) -> &str {
        wire::text(self.message(), NAME)
    }
}
