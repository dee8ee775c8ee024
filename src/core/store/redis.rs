//! The store in Redis or Valkey: the arguments and results of `redis.lua`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::eviction::Eviction;
use super::link::Link;
use super::roster::Roster;
use super::{
    BadSettings, Health, MAX_RECORDS, Page, Revision, Risk, Settings, StoreError, Stored, Table,
    Write, Written, token,
};

const POLICY_POLL: Duration = Duration::from_secs(1);
/// Redis counts as full for this long after it refused a record, so that a scrape sees it.
const FULL_FOR: Duration = Duration::from_secs(60);

/// A record as the script returns it: its id, revision, body, milliseconds past due, and whether it
/// was restored.
type Row = (String, String, Vec<u8>, i64, bool);

pub struct Redis {
    pub(super) link: Link,
    eviction: Eviction,
    tolerate_eviction: bool,
    last_full: Mutex<Option<Instant>>,
}

impl Redis {
    pub(super) fn new(url: &str, settings: &Settings) -> Result<Self, BadSettings> {
        Ok(Self {
            link: Link::new(url, settings, include_str!("redis.lua"))?,
            eviction: Eviction::default(),
            tolerate_eviction: settings.tolerate_eviction,
            last_full: Mutex::default(),
        })
    }

    pub(super) fn roster(&self, topic: &str, lifetime: Duration) -> Roster {
        let link = Arc::new(self.link.another(include_str!("roster.lua")));
        let (key, id) = ([format!("allocgate:roster:{topic}")], token());
        Roster::new(lifetime, move |body| {
            let (link, key, id) = (link.clone(), key.clone(), id.clone());
            Box::pin(async move {
                let arguments = (id, &body[..], millis(lifetime));
                link.query("replace", &key, arguments).await
            })
        })
    }

    pub(super) fn health(&self) -> Health {
        Health {
            failure: self.link.failure(),
            eviction: self.eviction.risk(),
            full: self
                .last_full
                .lock()
                .is_some_and(|at| at.elapsed() < FULL_FOR),
        }
    }

    /// A missing record means a new key only if Redis cannot have evicted it. The policy is asked
    /// for in the same round trip, since it can change at any time, unless it has only just been seen.
    pub(super) async fn read(&self, table: Table, id: &str) -> Result<Option<Stored>, StoreError> {
        let keys = keys(table, [id]);
        let read = self.link.query::<Vec<Row>>("read", &keys, id);
        let risk = async {
            match self.tolerate_eviction || self.eviction.was_just_safe() {
                true => Ok(None),
                false => Box::pin(self.eviction_risk()).await,
            }
        };
        let (rows, risk) = tokio::join!(read, risk);
        if let Some(row) = rows?.pop() {
            return Ok(Some(stored(row)));
        }
        match risk? {
            Some(Risk::Policy(_)) => Err(StoreError::MayEvict),
            Some(Risk::PolicyUnseen) => Err(StoreError::PolicyUnseen),
            None => Ok(None),
        }
    }

    async fn eviction_risk(&self) -> Result<Option<Risk>, StoreError> {
        let asked_at = Instant::now();
        Ok(self
            .eviction
            .observe(&self.link.memory_info().await?, asked_at))
    }

    /// Reads the policy again and again, so that an evicting one is known before any keyed call is
    /// refused for it. It never ends.
    pub(super) async fn watch_policy(&self) {
        loop {
            let _ = self.eviction_risk().await;
            sleep(POLICY_POLL).await;
        }
    }

    pub(super) async fn due(
        &self,
        table: Table,
        skip: usize,
        most: usize,
    ) -> Result<Page, StoreError> {
        // This takes two steps, because a script must be told the keys that it reads.
        let index = keys(table, []);
        let ids: Vec<String> = self.link.query("due", &index, (skip, most)).await?;
        let keys = keys(table, ids.iter().map(String::as_str));
        let rows: Vec<Row> = match ids.is_empty() {
            true => Vec::new(),
            false => self.link.query("collect", &keys, &ids).await?,
        };
        Ok(Page {
            records: rows.into_iter().map(stored).collect(),
            is_last: ids.len() < most,
        })
    }

    pub(super) async fn write(&self, write: Write<'_>) -> Result<Written, StoreError> {
        let revision = Revision::new();
        let (body, due_in) = match &write.put {
            Some(put) => (&put.body[..], millis(put.due_in)),
            None => (&[][..], 0),
        };
        let recoveries: Vec<_> = write
            .recoveries
            .iter()
            .map(|(id, put)| (id.as_str(), &put.body[..], millis(put.due_in)))
            .collect();
        let mut declared = keys(write.table, [write.id]);
        declared.extend(keys(
            Table::Recoveries,
            recoveries.iter().map(|(id, ..)| *id),
        ));
        let arguments = (
            write.id,
            write.expected.map_or("", |expected| &expected.0),
            revision.0.as_str(),
            body,
            due_in,
            if write.may_overfill { 0 } else { MAX_RECORDS },
            recoveries,
        );
        let changed = self
            .link
            .change::<(String, Vec<Row>)>("write", &declared, arguments);
        let written = changed
            .await
            .and_then(|(result, mut current)| match result.as_str() {
                "done" => Ok(Written::Done(revision)),
                "conflict" => Ok(Written::Conflict(current.pop().map(stored))),
                _ => Err(StoreError::Full),
            });
        if let Err(StoreError::Full) = written {
            *self.last_full.lock() = Some(Instant::now());
        }
        written
    }
}

/// The Redis keys of a table's index, and then of these records.
pub(super) fn keys<'a>(table: Table, ids: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let prefix = match table {
        Table::Keys => "allocgate:key",
        Table::Recoveries => "allocgate:recovery",
    };
    let records = ids.into_iter().map(|id| [prefix, ":", id].concat());
    [[prefix, "-due"].concat()]
        .into_iter()
        .chain(records)
        .collect()
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

fn stored((id, revision, body, past_due, restored): Row) -> Stored {
    Stored {
        id,
        revision: Revision(revision),
        body: body.into(),
        overdue: u64::try_from(past_due).ok().map(Duration::from_millis),
        restored,
    }
}
