//! Matches that have been called ended.
//!
//! Many keys can lead to one match, through its joins and backfills, and nothing lists them. So an
//! ended match leaves a marker among the keys, and each replay looks for it.

use allocgate_api::Stamp;

use super::{
    KeyError,
    keys::{Keys, hash},
    ledger::Ledger,
    record::{GivenUp, Record},
};
use crate::store::{self, StoreError, Table};

/// A key's id is a hash of two parts and this is one of three, so no caller's key can collide with it.
fn marker_id(began_by: Stamp) -> String {
    hash(&[b"match", b"ended", &began_by.digits()])
}

impl Keys {
    /// Does nothing if the store is down or full, or has the marker already.
    pub async fn note_ended(&self, began_by: Stamp) {
        // A record that was handed over lasts for the whole TTL, as the keys that it outdates do.
        let marker = Record {
            handed_over_by: Some(store::token()),
            ..Record::new("")
        };
        let id = marker_id(began_by);
        let _ = (self.ledger.write(&id, None, &marker, GivenUp::default())).await;
    }
}

impl Ledger {
    /// Whether no call owns the record, and its answer is of a match that has a marker.
    pub(super) async fn holds_ended_match(&self, record: &Record) -> Result<bool, KeyError> {
        let attempt = (record.answer.as_ref().filter(|_| record.owner.is_none()))
            .and_then(|answer| answer.attempt.as_ref());
        let Some(began_by) = attempt.and_then(|attempt| attempt.match_stamp()) else {
            return Ok(false);
        };
        match self.store.read(Table::Keys, &marker_id(began_by)).await {
            // The marker may have been evicted, but refusing the replay would leak a live server.
            Err(StoreError::MayEvict | StoreError::PolicyUnseen) => Ok(false),
            marker => Ok(marker?.is_some()),
        }
    }
}
