//! A cluster's answer, made ready for the caller without decoding it.

use std::time::SystemTime;

use bytes::Bytes;
use prost::Message;

use super::{
    Stamp, Tenancy, grpc, pb,
    request::labels::map_value,
    schema,
    stamp::{self, OwnLabels},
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
    /// Few calls need these two labels, so they are parsed only on demand.
    attempt_label: Option<[u8; 32]>,
    match_label: Option<[u8; 32]>,
    /// When its match began, if a gateway began it.
    pub began: Option<SystemTime>,
    /// `false` if it came through another gateway, which puts its own labels in place of ours.
    pub is_findable: bool,
}

fn stamp_in(label: [u8; 32]) -> Option<Stamp> {
    str::from_utf8(&label).ok()?.parse().ok()
}

impl Server {
    /// Sets `source` and takes our labels out. `None`: the answer names no server,
    /// which is how a cluster configured with status 200 says "empty".
    pub fn from_cluster(message: &[u8], source: &str) -> Result<Option<Self>, Malformed> {
        schema::RESPONSE.check(message)?;
        let (mut named, mut labels) = (false, OwnLabels::default());
        let frame = grpc::frame_with(message.len() + source.len() + 4, |out| {
            // Runs of fields that stay as they are go in one copy.
            let (mut copied, mut read) = (0, 0);
            for field in wire::valid_fields(message) {
                let start = read;
                read += field.raw.len();
                match field.number {
                    NAME => named = !field.bytes().is_empty(),
                    SOURCE | METADATA => {
                        out.extend_from_slice(&message[copied..start]);
                        copied = read;
                    }
                    _ => {}
                }
                if field.number == METADATA {
                    labels = wire::put_message(out, METADATA, |out| {
                        stamp::copy_without_own_entries(out, field.bytes())
                    });
                }
            }
            out.extend_from_slice(&message[copied..]);
            wire::put_bytes(out, SOURCE, source.as_bytes());
        });
        Ok(named.then_some(Self {
            frame,
            tenancy: labels.tenancy(),
            attempt_label: labels.attempt.and_then(|label| label.try_into().ok()),
            match_label: labels.began_by.and_then(|label| label.try_into().ok()),
            began: labels.began.and_then(stamp::began_at),
            is_findable: true,
        }))
    }

    /// An answer that is already final, such as a stored one.
    pub fn from_message(message: &[u8]) -> Self {
        let frame = grpc::frame_with(message.len(), |out| out.extend_from_slice(message));
        Self {
            frame,
            tenancy: Tenancy::default(),
            attempt_label: None,
            match_label: None,
            began: None,
            is_findable: true,
        }
    }

    /// The stamp of the last attempt that reached it.
    pub fn latest_stamp(&self) -> Option<Stamp> {
        stamp_in(self.attempt_label?)
    }

    /// The stamp that began its match.
    pub fn match_stamp(&self) -> Option<Stamp> {
        stamp_in(self.match_label?)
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

    pub fn label(&self, key: &str) -> Option<&[u8]> {
        map_value(self.message(), METADATA, stamp::LABELS, key)
    }

    pub fn name(&self) -> &str {
        wire::text(self.message(), NAME)
    }
}
