//! A store that replicas share, with the delays and failures of a Redis.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::store::{Memory, StoreError, Table, Write, Written};

/// As for Redis.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// A busy loop would stop the paused clock for ever, so it has to fail the test in another way.
const MAX_REFUSALS: usize = 200_000;

#[derive(Default)]
pub struct SimulatedStore {
    memory: Memory,
    pause: Mutex<Option<Range<Instant>>>,
    refusals: AtomicUsize,
    /// How long each request takes.
    pub latency: Mutex<Duration>,
    /// The size of the largest record that was written, in bytes.
    pub largest_record: AtomicUsize,
}

impl SimulatedStore {
    pub fn pause(&self, time: Duration) {
        *self.pause.lock() = Some(Instant::now()..Instant::now() + time);
    }

    pub fn lose_data(&self) {
        for table in [Table::Keys, Table::Recoveries] {
            drop(self.memory.take_all(table));
        }
    }

    /// The records, once the store answers.
    pub async fn reach(&self) -> Result<&Memory, StoreError> {
        let now = Instant::now();
        let (pause, latency) = (self.pause.lock().clone(), *self.latency.lock());
        match pause.filter(|pause| pause.contains(&now)) {
            None if latency.is_zero() => tokio::task::yield_now().await,
            None => sleep(latency).await,
            // Once a command and then a new connection have timed out, requests fail at once.
            Some(pause) if now >= pause.start + 2 * TIMEOUT => {
                let refusals = self.refusals.fetch_add(1, Relaxed);
                assert!(refusals < MAX_REFUSALS, "the store is asked in a busy loop");
                return Err(StoreError::Down);
            }
            Some(pause) if pause.end < now + TIMEOUT => sleep_until(pause.end).await,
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
