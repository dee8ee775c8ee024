//! The requests that ask a cluster for the server with a stamp.

use std::time::SystemTime;

use bytes::Bytes;

use super::{METADATA, NAMESPACE, put_selector};
use crate::{ORPHANED, ORPHANED_STAMP_ANNOTATION, Stamp, grpc, stamp, wire};

/// The date of a lookup's stamp, in milliseconds. Agones does not have this field, and ignores it.
const SENT_AT: u32 = 50_002;

/// What a request for a stamped server does to the server it finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Find,
    /// Finds the server of a request with an ALLOCATED selector, by its label in the ring too.
    FindShared,
    /// Finds the server by the match label, which later calls leave as it is.
    FindMatch,
    /// Finds the server of an attempt that carried all its [`super::parts`]. This is the stamp of
    /// those that were for running matches.
    FindEither(Stamp),
    MarkOrphaned,
}

/// The stamp that a lookup asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DatedStamp {
    pub stamp: Stamp,
    /// When its attempt was sent. A handle of version 1 does not say.
    pub sent_at: Option<SystemTime>,
}

impl Lookup {
    /// One frame with a selector for each of these lookups. It changes no label.
    pub fn shared_frame(namespace: &str, all: &[(Self, DatedStamp)]) -> Bytes {
        grpc::frame_with(160, |out| {
            wire::put_bytes(out, NAMESPACE, namespace.as_bytes());
            for (lookup, wanted) in all {
                lookup.put_selector(out, wanted.stamp);
            }
            let dates = all.iter().map(|(_, wanted)| wanted.sent_at);
            let latest = dates.reduce(|one, other| Some(one?.max(other?)));
            put_sent_at(out, latest.flatten());
        })
    }

    /// The gRPC frame that asks for the server with this stamp. It carries no counter or
    /// list actions: they would run a second time.
    pub fn frame(self, namespace: &str, DatedStamp { stamp, sent_at }: DatedStamp) -> Bytes {
        grpc::frame_with(160, |out| {
            wire::put_bytes(out, NAMESPACE, namespace.as_bytes());
            self.put_selector(out, stamp);
            match self {
                Self::Find | Self::FindMatch => {}
                Self::FindShared => {
                    put_selector(out, |labels| stamp::put_share_label(labels, stamp))
                }
                Self::FindEither(shared) => {
                    Self::Find.put_selector(out, shared);
                    put_selector(out, |labels| stamp::put_share_label(labels, shared))
                }
                Self::MarkOrphaned => wire::put_message(out, METADATA, |out| {
                    stamp::put_label(out, ORPHANED.as_bytes());
                    // The match label is replaced too, or the handle would work again once a
                    // backfill had taken the server.
                    stamp::put_match_label(out, ORPHANED.as_bytes());
                    stamp::put_annotation(out, ORPHANED_STAMP_ANNOTATION, &stamp.digits());
                }),
            }
            put_sent_at(out, sent_at);
        })
    }

    /// A request that matches no server. Its label says in Agones's log what it is for.
    pub fn resync_frame(namespace: &str) -> Bytes {
        grpc::frame_with(160, |out| {
            wire::put_bytes(out, NAMESPACE, namespace.as_bytes());
            put_selector(out, |labels| stamp::put_label(labels, b"resync"));
        })
    }

    /// The latest date of the stamps that this message asks for, if they all have one.
    pub fn sent_at(message: &[u8]) -> Option<SystemTime> {
        stamp::time_of(wire::number(message, SENT_AT)?)
    }

    fn put_selector(self, out: &mut Vec<u8>, stamp: Stamp) {
        put_selector(out, |labels| match self {
            Self::FindMatch => stamp::put_match_label(labels, &stamp.digits()),
            _ => stamp::put_label(labels, &stamp.digits()),
        });
    }
}

fn put_sent_at(out: &mut Vec<u8>, sent_at: Option<SystemTime>) {
    if let Some(time) = sent_at {
        wire::put_varint(out, SENT_AT, stamp::milliseconds(time));
    }
}
