//! Matches that have been called ended.
//!
//! Many keys can lead to one match, through its joins and backfills, and nothing lists them. So an
//! ended match leaves a marker among the keys, and each replay looks for it.

use std::{future::pending, time::SystemTime};

use allocgate_api::Stamp;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    KeyError,
    claim::STORE_RETRY_PAUSE,
    keys::{Keys, hash},
    ledger::Ledger,
    record::Record,
};
use crate::{
    lookup::wall_clock,
    store::{self, Put, StoreError, Stored, Table, Write, Written, format},
};

/// A key's id is a hash of two parts and this is one of three, so no caller's key can collide with it.
fn marker_id(began_by: Stamp) -> String {
    hash(&[b"match", b"ended", &began_by.digits()])
}

impl Keys {
    /// A store that is down gets the marker when it returns, and a full one takes it all the same.
    /// Callers can make up any number of handles, so such late markers are limited.
    pub async fn note_match_ended(&self, began_by: Stamp) {
        let (ledger, now) = (self.ledger.clone(), wall_clock());
        // The caller goes on when the task drops `first_try`, and so does not wait for the retries.
        let (first_try, first_try_ended) = oneshot::channel::<()>();
        // The task outlives a caller whose deadline passes, and ends when the marker would expire.
        tokio::spawn(timeout(ledger.ttl, async move {
            let Err(error) = ledger.mark_ended(began_by, now, false).await else {
                return;
            };
            let Ok(_permit) = ledger.late_markers.try_acquire() else {
                return;
            };
            let mut is_written =
                error == StoreError::Full && ledger.mark_ended(began_by, now, true).await.is_ok();
            drop(first_try);
            while !is_written {
                sleep(STORE_RETRY_PAUSE).await;
                is_written = ledger.mark_ended(began_by, now, true).await.is_ok();
            }
            // The marker counts against the limit for as long as it is in the store.
            pending::<()>().await;
        }));
        let _ = first_try_ended.await;
    }
}

impl Ledger {
    /// The marker lasts for the whole TTL, as the keys that it outdates do. It replaces an earlier one.
    async fn mark_ended(
        &self,
        began_by: Stamp,
        now: SystemTime,
        may_overfill: bool,
    ) -> Result<(), StoreError> {
        let marker = Record {
            handed_over_by: Some(store::token()),
            ended_at: Some(now),
            ..Record::new("")
        };
        let id = marker_id(began_by);
        let write = |expected| Write {
            table: Table::Keys,
            id: &id,
            expected,
            put: Some(Put {
                body: format::encode(&marker),
                due_in: self.ttl,
            }),
            recoveries: Vec::new(),
            may_overfill,
        };
        if let Written::Conflict(Some(earlier)) = self.store.write(write(None)).await? {
            self.store.write(write(Some(&earlier.revision))).await?;
        }
        Ok(())
    }

    /// Whether no call owns the record, and its answer is of a match that has a marker.
    pub(super) async fn holds_ended_match(&self, record: &Record) -> Result<bool, KeyError> {
        let attempt = (record.answer.as_ref().filter(|_| record.owner.is_none()))
            .and_then(|answer| answer.attempt.as_ref());
        let Some((attempt, (began_by, _))) = attempt.and_then(|it| Some((it, it.lasting_stamp()?)))
        else {
            return Ok(false);
        };
        // A backfill or a join that was served after the marker found a running match with this label.
        // Either the server was reused without a gateway, or it was too busy to be found.
        let outdates_attempt = |marker: Stored| {
            let ended_at = Record::read(&marker).and_then(|marker| marker.ended_at);
            !attempt.backfill || ended_at.is_none_or(|at| attempt.sent_at <= at)
        };
        match self
            .store
            .read(Table::Keys, &marker_id(began_by.stamp))
            .await
        {
            // The marker may have been evicted, but refusing the replay would leak a live server.
            Err(StoreError::MayEvict | StoreError::PolicyUnseen) => Ok(false),
            marker => Ok(marker?.is_some_and(outdates_attempt)),
        }
    }
}
