//! The copy of each pending recovery in the shared store, from which another replica finishes the
//! work of one that died. No lookup waits for it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::lookup::SentAttempt;
use crate::store::{self, Put, Revision, Store, StoreError, Stored, Table, Write, Written, format};

/// A lease grows with the recovery's age, between these two. Old recoveries are many and not
/// urgent, so renewing them less often spares the store.
const SHORTEST_LEASE: Duration = Duration::from_secs(5);
const LONGEST_LEASE: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
struct Record {
    holder: String,
    attempt: SentAttempt,
}

pub struct Mirror {
    store: Arc<Store>,
    holder: String,
}

/// One recovery's shared record.
pub struct SharedCopy<'a> {
    mirror: &'a Mirror,
    attempt: &'a SentAttempt,
    revision: Option<Revision>,
}

enum Holder {
    Us,
    Another,
}

impl Mirror {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            holder: store::token(),
        }
    }

    pub fn attempt_in(stored: &Stored) -> Option<SentAttempt> {
        format::decode::<Record>(&stored.body).map(|record| record.attempt)
    }

    pub fn record(&self, attempt: &SentAttempt) -> (String, Put) {
        (attempt.stamp.to_string(), self.put(attempt, SHORTEST_LEASE))
    }

    pub fn copy_of<'a>(&'a self, attempt: &'a SentAttempt) -> SharedCopy<'a> {
        SharedCopy {
            mirror: self,
            attempt,
            revision: None,
        }
    }

    pub async fn take(&self, stored: &Stored, attempt: &SentAttempt) -> bool {
        let put = Some(self.put(attempt, SHORTEST_LEASE));
        matches!(
            self.write(&stored.id, Some(&stored.revision), put).await,
            Ok(Written::Done(_))
        )
    }

    pub async fn delete(&self, stored: &Stored) -> bool {
        matches!(
            self.write(&stored.id, Some(&stored.revision), None).await,
            Ok(Written::Done(_))
        )
    }

    fn put(&self, attempt: &SentAttempt, due_in: Duration) -> Put {
        let record = Record {
            holder: self.holder.clone(),
            attempt: attempt.clone(),
        };
        Put {
            body: format::encode(&record),
            due_in,
        }
    }

    async fn write(
        &self,
        id: &str,
        expected: Option<&Revision>,
        put: Option<Put>,
    ) -> Result<Written, StoreError> {
        let write = Write {
            table: Table::Recoveries,
            id,
            expected,
            put,
            recoveries: Vec::new(),
            may_overfill: false,
        };
        self.store.write(write).await
    }
}

impl SharedCopy<'_> {
    /// Keeps the record ours, through outages of the store. Returns if another replica took it.
    pub async fn hold(&mut self) {
        let started = Instant::now();
        loop {
            let lease = (started.elapsed() / 2).clamp(SHORTEST_LEASE, LONGEST_LEASE);
            if let Ok(Holder::Another) = self.write(Some(lease)).await {
                return;
            }
            sleep(lease / 3).await;
        }
    }

    /// Writes the record once, without renewing it. Returns whether the store now has it.
    pub async fn share(&mut self) -> bool {
        self.write(Some(SHORTEST_LEASE)).await.is_ok()
    }

    /// Ends our lease, so that another replica takes the recovery over at once. Returns whether the
    /// store has the record.
    pub async fn leave(&mut self) -> bool {
        self.write(Some(Duration::ZERO)).await.is_ok()
    }

    /// Deletes the record. A failure is harmless: some replica then repeats the search, and finds
    /// nothing.
    pub async fn remove(&mut self) {
        let _ = self.write(None).await;
    }

    async fn write(&mut self, lease: Option<Duration>) -> Result<Holder, StoreError> {
        let (mirror, id) = (self.mirror, self.attempt.stamp.to_string());
        loop {
            let put = lease.map(|lease| mirror.put(self.attempt, lease));
            self.revision = match mirror.write(&id, self.revision.as_ref(), put).await? {
                Written::Done(revision) => {
                    self.revision = Some(revision);
                    return Ok(Holder::Us);
                }
                Written::Conflict(None) => None,
                Written::Conflict(Some(stored)) => match format::decode::<Record>(&stored.body) {
                    Some(record) if record.holder == mirror.holder => Some(stored.revision),
                    _ => return Ok(Holder::Another),
                },
            };
        }
    }
}
