//! The store of one process. It never drops a record to make room: a full store refuses new ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{MAX_RECORDS, Page, Revision, StoreError, Stored, Table, Write, Written};

const MAX_BYTES: usize = 256 << 20;
/// What a record costs beside its body: id, revision, and its slots in the map and the index.
const OVERHEAD: usize = 320;

pub struct Memory {
    tables: [Mutex<Records>; 2],
    max_records: usize,
    max_bytes: usize,
}

#[derive(Default)]
struct Records {
    by_id: HashMap<Arc<str>, Entry>,
    by_due: BTreeSet<(Instant, Arc<str>)>,
    bytes: usize,
}

struct Entry {
    revision: Revision,
    body: Bytes,
    due: Instant,
}

impl Default for Memory {
    fn default() -> Self {
        Self::with_limits(MAX_RECORDS, MAX_BYTES)
    }
}

impl Memory {
    pub fn with_limits(max_records: usize, max_bytes: usize) -> Self {
        Self {
            tables: Default::default(),
            max_records,
            max_bytes,
        }
    }

    pub(super) fn read(&self, table: Table, id: &str) -> Option<Stored> {
        self.tables[table as usize].lock().read(id)
    }

    pub(crate) fn write(&self, write: Write<'_>) -> Result<Written, StoreError> {
        let revision = Revision::new();
        let mut records = self.tables[write.table as usize].lock();
        if records.by_id.get(write.id).map(|entry| &entry.revision) != write.expected {
            return Ok(Written::Conflict(records.read(write.id)));
        }
        // A record that exists may always grow, because its server is already allocated.
        let is_new = write.expected.is_none() && write.put.is_some();
        if is_new && !write.may_overfill && !self.has_room(&records) {
            return Err(StoreError::Full);
        }
        if let Some((id, old)) = records.by_id.remove_entry(write.id) {
            records.by_due.remove(&(old.due, id));
            records.bytes -= old.body.len() + OVERHEAD;
        }
        if let Some(put) = write.put {
            let (id, due) = (Arc::<str>::from(write.id), Instant::now() + put.due_in);
            records.bytes += put.body.len() + OVERHEAD;
            records.by_due.insert((due, id.clone()));
            let entry = Entry {
                revision: revision.clone(),
                body: put.body,
                due,
            };
            records.by_id.insert(id, entry);
        }
        Ok(Written::Done(revision))
    }

    fn has_room(&self, records: &Records) -> bool {
        records.by_id.len() < self.max_records && records.bytes < self.max_bytes
    }

    pub(super) fn is_full(&self) -> bool {
        !self.has_room(&self.tables[Table::Keys as usize].lock())
    }

    pub(super) fn due(&self, table: Table, skip: usize, most: usize) -> Page {
        let now = Instant::now();
        let records = self.tables[table as usize].lock();
        let overdue = records.by_due.iter().take_while(|(due, _)| *due <= now);
        let page = overdue.skip(skip).take(most);
        let records = Vec::from_iter(page.filter_map(|(_, id)| records.read(id)));
        let is_last = records.len() < most;
        Page { records, is_last }
    }

    /// Empties a table and returns its bodies.
    pub fn take_all(&self, table: Table) -> impl Iterator<Item = Bytes> + use<> {
        let records = std::mem::take(&mut *self.tables[table as usize].lock());
        records.by_id.into_values().map(|entry| entry.body)
    }
}

impl Records {
    fn read(&self, id: &str) -> Option<Stored> {
        self.by_id.get(id).map(|entry| Stored {
            id: id.to_owned(),
            revision: entry.revision.clone(),
            body: entry.body.clone(),
            overdue: Instant::now().checked_duration_since(entry.due),
            restored: false,
        })
    }
}
