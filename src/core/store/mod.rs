//! Keeps idempotency keys and shared recoveries, in memory or in Redis.
//!
//! A store knows the meaning of neither. It holds opaque records, each with a revision and a due
//! time, and changes a record only if the writer names its current revision.
//!
//! - Revisions never repeat, so a record that was deleted and made again never matches an old one.
//! - Only the store's own clock says what is due: replicas' clocks need not agree.
//! - A write that returns [`StoreError::Down`] may have happened, or may yet happen.
//! - Only a writer removes a record. A full store refuses new ones.

#[cfg(feature = "redis")]
mod eviction;
pub mod format;
mod health;
#[cfg(feature = "redis")]
mod link;
mod memory;
#[cfg(feature = "redis")]
mod old_ttls;
#[cfg(feature = "redis")]
mod redis;
pub mod roster;
mod settings;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::health::{Health, Risk};
pub use self::memory::Memory;
#[cfg(feature = "redis")]
pub use self::redis::Redis;
use self::roster::Roster;
pub use self::settings::{BadSettings, Settings};

/// The most records in one table.
pub const MAX_RECORDS: usize = 500_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Keys,
    Recoveries,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision(String);

impl Revision {
    fn new() -> Self {
        Self(token())
    }
}

/// Returns text that is unique across calls and replicas, but is no secret. Each thread counts up
/// from 128 random bits, because a keyed call needs six tokens and random draws are costly.
pub fn token() -> String {
    thread_local! {
        static NEXT: Cell<u128> = {
            let mut bytes = [0; 16];
            aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
            Cell::new(u128::from_ne_bytes(bytes))
        };
    }
    hexadecimal(&NEXT.replace(NEXT.get().wrapping_add(1)).to_be_bytes())
}

/// This is several times faster than `hex::encode`, which a keyed call would feel.
pub fn hexadecimal(bytes: &[u8]) -> String {
    let mut digits = vec![0; 2 * bytes.len()];
    hex::encode_to_slice(bytes, &mut digits).expect("two digits a byte");
    String::from_utf8(digits).expect("hexadecimal digits")
}

/// A record as it was read.
#[derive(Clone, Debug)]
pub struct Stored {
    pub id: String,
    pub revision: Revision,
    pub body: Bytes,
    /// How long ago its due time passed, if it has.
    pub overdue: Option<Duration>,
    /// Whether the record came through a restart or failover of the store that may have lost later
    /// writes.
    pub restored: bool,
}

pub struct Put {
    pub body: Bytes,
    pub due_in: Duration,
}

pub struct Write<'a> {
    pub table: Table,
    pub id: &'a str,
    /// The revision that the record must have. With `None`, the record must not exist.
    pub expected: Option<&'a Revision>,
    /// `None` deletes the record.
    pub put: Option<Put>,
    /// Records that a shared store adds to [`Table::Recoveries`] in the same atomic step.
    pub recoveries: Vec<(String, Put)>,
    /// The record is added even to a full store. The writer must bound how often it does that.
    pub may_overfill: bool,
}

#[derive(Debug)]
pub enum Written {
    Done(Revision),
    /// The revision was not the expected one, so nothing changed. This is the record that is there.
    Conflict(Option<Stored>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreError {
    /// No answer, or an error. The cause has been logged.
    Down,
    /// No room for the record. Nothing changed.
    Full,
    /// The key has no record, but Redis may have evicted it.
    MayEvict,
    /// The key has no record, and Redis does not show whether it evicts.
    PolicyUnseen,
}

pub enum Store {
    Memory(Memory),
    #[cfg(feature = "redis")]
    Redis(Box<Redis>),
    #[cfg(test)]
    Simulated(crate::simulation::SimulatedStore),
}

impl Store {
    /// Does not wait for Redis. Must be called on the runtime that is to drive the connection.
    pub fn open(settings: &Settings) -> Result<Self, BadSettings> {
        match settings.redis_url() {
            #[cfg(feature = "redis")]
            Some(url) => Redis::new(url, settings).map(|redis| Self::Redis(redis.into())),
            #[cfg(not(feature = "redis"))]
            Some(_) => Err(BadSettings::NotBuilt),
            None if settings.ca_file.is_some() => Err(BadSettings::CaWithoutTls),
            None => Ok(Self::Memory(Memory::default())),
        }
    }

    /// `None` without Redis. A document lasts for `lifetime` unless it is published again.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub fn roster(&self, topic: &str, lifetime: Duration) -> Option<Roster> {
        match self {
            Self::Memory(_) => None,
            #[cfg(feature = "redis")]
            Self::Redis(redis) => Some(redis.roster(topic, lifetime)),
            #[cfg(test)]
            Self::Simulated(_) => None,
        }
    }

    /// Keeps Redis's records safe from eviction, and [`Self::health`] current, until it is dropped.
    pub async fn guard_against_eviction(self: Arc<Self>) {
        #[cfg(feature = "redis")]
        if let Self::Redis(redis) = &*self {
            tokio::join!(redis.watch_policy(), old_ttls::remove(&redis.link));
        }
    }

    /// Do other replicas see it, and does it outlive this process?
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Memory(_))
    }

    /// Empties a table of a store in memory, and returns its bodies. A shared store keeps its
    /// records for the other replicas, and returns none.
    pub fn take_unshared(&self, table: Table) -> Vec<Bytes> {
        match self {
            Self::Memory(memory) => memory.take_all(table).collect(),
            #[cfg(feature = "redis")]
            Self::Redis(_) => Vec::new(),
            #[cfg(test)]
            Self::Simulated(_) => Vec::new(),
        }
    }

    // Redis's futures take kilobytes. Boxed here, they are not copied by every future above them.
    pub async fn read(&self, table: Table, id: &str) -> Result<Option<Stored>, StoreError> {
        match self {
            Self::Memory(memory) => Ok(memory.read(table, id)),
            #[cfg(feature = "redis")]
            Self::Redis(redis) => Box::pin(redis.read(table, id)).await,
            #[cfg(test)]
            Self::Simulated(store) => Ok(store.reach().await?.read(table, id)),
        }
    }

    pub async fn write(&self, write: Write<'_>) -> Result<Written, StoreError> {
        match self {
            Self::Memory(memory) => memory.write(write),
            #[cfg(feature = "redis")]
            Self::Redis(redis) => Box::pin(redis.write(write)).await,
            #[cfg(test)]
            Self::Simulated(store) => store.write(write).await,
        }
    }

    async fn due(&self, table: Table, skip: usize, most: usize) -> Result<Page, StoreError> {
        match self {
            Self::Memory(memory) => Ok(memory.due(table, skip, most)),
            #[cfg(feature = "redis")]
            Self::Redis(redis) => redis.due(table, skip, most).await,
            #[cfg(test)]
            Self::Simulated(store) => Ok(store.reach().await?.due(table, skip, most)),
        }
    }
}

/// Overdue records. A short page need not be the last: another replica may have taken some.
struct Page {
    records: Vec<Stored>,
    is_last: bool,
}

/// Goes through a table's overdue records, oldest first. It remembers how many it had to leave
/// where they are, so that those never hide the ones behind them.
pub struct Sweep {
    table: Table,
    left: usize,
}

impl Sweep {
    /// How often a table should be swept.
    pub const INTERVAL: Duration = Duration::from_millis(500);
    const PAGE: usize = 128;
    /// One round ends once it has left this many records; the next goes on from there.
    const MOST_LEFT: usize = 1024;

    pub fn new(table: Table) -> Self {
        Self { table, left: 0 }
    }

    /// `visit` returns whether the record is no longer overdue.
    pub async fn round<F>(
        &mut self,
        store: &Store,
        visit: impl Fn(Stored) -> F,
    ) -> Result<(), StoreError>
    where
        F: Future<Output = bool>,
    {
        let stop = self.left + Self::MOST_LEFT;
        while self.left < stop {
            let page = store.due(self.table, self.left, Self::PAGE).await?;
            let visited =
                futures_util::future::join_all(page.records.into_iter().map(&visit)).await;
            if page.is_last {
                self.left = 0;
                break;
            }
            self.left += visited.iter().filter(|moved| !**moved).count();
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
