//! The record on a server of the attempts that were applied to it in its present match.
//!
//! A label holds only the latest stamp. The receipts are written together with the attempts' actions,
//! so any copy of the agent can tell from them whether an attempt has happened.
//!
//! The annotation is base64. Its first 8 bytes are a hash of the match label, which voids the rest
//! once another match has begun. Each receipt that follows, oldest first, is 8 bytes of its stamp's
//! hash and 4 of its time in seconds. Servers keep it across upgrades, so this must not change.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use allocgate_api::{MATCH_LABEL, RECEIPTS_ANNOTATION};
use allocgate_model::{GameServer, State};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

/// This many make an annotation of 16 KiB.
pub const MAX_RECEIPTS: usize = 1024;
/// How far apart the clocks of gateways and agents may be.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// The hash of a stamp.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Receipt(pub [u8; 8]);

#[derive(Default)]
pub struct Receipts(VecDeque<(Receipt, u32)>);

impl Receipt {
    pub fn of(stamp: &str) -> Self {
        let hash = digest(&SHA256, stamp.as_bytes());
        Self(*hash.as_ref().first_chunk().expect("a hash has 32 bytes"))
    }

    fn of_match(server: &GameServer) -> Self {
        Self::of(server.label(MATCH_LABEL).unwrap_or_default())
    }
}

impl Receipts {
    pub fn on(server: &GameServer) -> Self {
        if server.state != State::Allocated {
            return Self::default();
        }
        let text = server.annotations.get(RECEIPTS_ANNOTATION);
        let bytes = text.and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok());
        let receipts = (bytes.as_deref())
            .and_then(|bytes| bytes.strip_prefix(&Receipt::of_match(server).0))
            .unwrap_or_default();
        let read = |&[receipt @ .., a, b, c, d]: &[u8; 12]| {
            (Receipt(receipt), u32::from_be_bytes([a, b, c, d]))
        };
        Self(receipts.as_chunks().0.iter().map(read).collect())
    }

    pub fn put_on(&self, server: &mut GameServer) {
        let mut bytes = Receipt::of_match(server).0.to_vec();
        for (receipt, seconds) in &self.0 {
            bytes.extend(receipt.0.into_iter().chain(seconds.to_be_bytes()));
        }
        let text = BASE64_STANDARD_NO_PAD.encode(bytes);
        server.annotations.insert(RECEIPTS_ANNOTATION.into(), text);
    }

    pub fn add(&mut self, receipt: Receipt, now: SystemTime) {
        let now = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        self.0.push_back((receipt, now.as_secs() as u32));
        self.0.drain(..self.0.len().saturating_sub(MAX_RECEIPTS));
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = Receipt> {
        self.0.iter().map(|(receipt, _)| *receipt)
    }

    pub fn contains(&self, receipt: Receipt) -> bool {
        self.all().any(|own| own == receipt)
    }

    /// If older receipts may have made room for newer ones, the time before which an attempt's
    /// receipt can be missing.
    pub fn incomplete_before(&self) -> Option<SystemTime> {
        let (_, oldest) = self.0.front().filter(|_| self.0.len() >= MAX_RECEIPTS)?;
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs((*oldest).into()) + CLOCK_SKEW)
    }
}
