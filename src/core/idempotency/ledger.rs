//! The one way a key's record is written. An attempt leaves the record and becomes a recovery in
//! a single step, so it is never both replayable and on its way to being labelled.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use tokio::sync::{Notify, Semaphore};

use super::Settings;
use super::record::{GivenUp, Record};
use crate::recovery::Recovery;
use crate::store::{Put, Revision, Store, StoreError, Stored, Table, Write, Written, format};

/// How long a key stays with a call that has stopped renewing it.
pub const LEASE: Duration = Duration::from_secs(5);
const MAX_FORGETTING: usize = 10_000;
const MAX_LATE_MARKERS: usize = 10_000;

pub struct Ledger {
    pub store: Arc<Store>,
    pub recovery: Arc<Recovery>,
    /// Bounds the released keys that wait for the store to return.
    pub forgetting: Arc<Semaphore>,
    /// Bounds the markers of ended matches that overfill the store, or wait for it to return.
    pub late_markers: Semaphore,
    pub ttl: Duration,
    orphan_after: Duration,
    /// These wake the duplicates in this process when a key loses its owner. Several keys share
    /// each one, because a needless wake-up costs only one read.
    owner_left: Vec<Notify>,
    hasher: RandomState,
}

impl Ledger {
    pub fn new(store: Arc<Store>, recovery: Arc<Recovery>, settings: &Settings) -> Self {
        let owner_left = (0..4096).map(|_| Notify::new()).collect();
        Self {
            store,
            recovery,
            forgetting: Arc::new(Semaphore::new(MAX_FORGETTING)),
            late_markers: Semaphore::new(MAX_LATE_MARKERS),
            ttl: settings.ttl,
            orphan_after: settings.orphan_after.min(settings.ttl),
            owner_left,
            hasher: RandomState::default(),
        }
    }

    /// Notified when this key, or another that shares its signal, loses its owner.
    pub fn owner_left(&self, id: &str) -> &Notify {
        &self.owner_left[self.hasher.hash_one(id) as usize % self.owner_left.len()]
    }

    /// A record with no owner and nothing in it is deleted, once any call that it stopped has
    /// had time to read it.
    pub async fn write(
        &self,
        id: &str,
        expected: Option<&Revision>,
        record: &Record,
        given_up: GivenUp,
    ) -> Result<Written, StoreError> {
        let due_in = match record.owner {
            Some(_) => Some(LEASE),
            None if record.handed_over_by.is_some() => Some(self.ttl),
            None if !record.is_empty() => Some(self.orphan_after),
            None => record.stopped.as_ref().map(|_| LEASE),
        };
        let put = due_in.map(|due_in| Put {
            body: format::encode(record),
            due_in,
        });
        let recoveries = self.recovery.records_for(&given_up.to_label);
        let written = self
            .store
            .write(Write {
                table: Table::Keys,
                id,
                expected,
                put,
                recoveries,
                may_overfill: false,
            })
            .await?;
        if let Written::Done(_) = written {
            self.leak(&given_up);
            given_up
                .to_label
                .into_iter()
                .for_each(|attempt| self.recovery.submit_recorded(attempt));
            if record.owner.is_none() {
                self.owner_left(id).notify_waiters();
            }
        }
        Ok(written)
    }

    /// Frees an overdue record from its dead owner, or expires it. Returns whether it changed.
    pub async fn lapse(&self, stored: Stored) -> bool {
        let Some(mut record) = Record::read(&stored) else {
            return false;
        };
        let given_up = record.lapse();
        self.write(&stored.id, Some(&stored.revision), &record, given_up)
            .await
            .is_ok()
    }

    /// Gives up all of a record that no store holds any longer.
    pub fn discard(&self, mut record: Record) {
        let given_up = record.expire();
        self.leak(&given_up);
        given_up
            .to_label
            .into_iter()
            .for_each(|attempt| self.recovery.submit(attempt));
    }

    fn leak(&self, given_up: &GivenUp) {
        for attempt in &given_up.to_leak {
            self.recovery.abandon(
                attempt,
                "the idempotency store cannot say whether it was handed over",
            );
        }
    }
}
