//! A store that replicas share, with the delays and failures of a Redis.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::store::{Memory, StoreError, Table, Write, Written};

/// As for Redis.
const TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct SimulatedStore {
    memory: Memory,
    paused_until: Mutex<Option<Instant>>,
    /// The size of the largest record that was written, in bytes.
    pub largest_record: AtomicUsize,
}

impl SimulatedStore {
    pub fn pause(&self, time: Duration) {
        *self.paused_until.lock() = Some(Instant::now() + time);
    }

    pub fn lose_data(&self) {
        for table in [Table::Keys, Table::Recoveries] {
            drop(self.memory.take_all(table));
        }
    }

    /// The records, once the store answers.
    pub async fn reach(&self) -> Result<&Memory, StoreError> {
        let now = Instant::now();
        let resumes_at = self.paused_until.lock().filter(|until| *until > now);
        match resumes_at {
            None => tokio::task::yield_now().await,
            Some(at) if at < now + TIMEOUT => sleep_until(at).await,
            Some(_) => {
                sleep(TIMEOUT).await;
                return Err(StoreError::Down);
            }
        }
        Ok(&self.memory)
    }

    pub async fn write(&self, mut write: Write<'_>) -> Result<Written, StoreError> {
        let (memory, recoveries) = (self.reach().await?, std::mem::take(&mut write.recoveries));
        let size = write.put.as_ref().map_or(0, |put| put.body.len());
        self.largest_record.fetch_max(size, Relaxed);
        let written = memory.write(write)?;
        for (id, put) in recoveries
            .into_iter()
            .filter(|_| matches!(written, Written::Done(_)))
        {
            memory.write(Write {
                table: Table::Recoveries,
                id: &id,
                expected: None,
                put: Some(put),
                recoveries: Vec::new(),
                may_overfill: false,
            })?;
        }
        // The caller may be dropped between a write and its answer.
        tokio::task::yield_now().await;
        Ok(written)
    }
}
