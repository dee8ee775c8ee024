//! What a find or a release does to a key. Neither takes the key: each change is one
//! compare-and-swap.

use allocgate_api::Stamp;
use tokio::time::{Instant, sleep, timeout};

use super::KeyError;
use super::claim::{STORE_PATIENCE, STORE_RETRY_PAUSE};
use super::keys::{Keys, SLOWEST_POLL, by_deadline};
use super::ledger::Ledger;
use super::record::{Answer, GivenUp, Record};
use crate::store::{self, Table, Written};

#[derive(Debug, PartialEq)]
pub enum Held {
    Nothing,
    /// A call is running under the key, or it has attempts that may have allocated.
    Attempts,
    Server(Box<Answer>),
}

impl Keys {
    /// What the key holds once no call is working on it. Before each wait for such a call, it asks
    /// whether it `may_wait`.
    pub async fn settled(
        &self,
        id: &str,
        mut may_wait: impl FnMut() -> bool,
    ) -> Result<Held, KeyError> {
        loop {
            let owner_left = self.ledger.owner_left(id).notified();
            match self.ledger.edit(id, |_| None).await? {
                Some(record) if record.owner.is_some() && !may_wait() => {
                    return Err(KeyError::StillRunning);
                }
                Some(record) if record.owner.is_some() => tokio::select! {
                    biased;
                    () = owner_left => {}
                    () = sleep(SLOWEST_POLL) => {}
                },
                record => return Ok(held(record)),
            }
        }
    }

    /// Makes sure that this answer's server will not be labelled. It returns `false` if the key no
    /// longer holds that answer, or a call has taken the key meanwhile.
    pub async fn hand_over(&self, id: &str, answer: &Answer) -> Result<bool, KeyError> {
        let holds =
            |record: &Record| record.owner.is_none() && record.answer.as_ref() == Some(answer);
        let before = self.ledger.edit(id, |record| {
            (holds(record) && record.handed_over_by.is_none()).then(|| {
                record.handed_over_by = Some(store::token());
                GivenUp::default()
            })
        });
        Ok(before.await?.as_ref().is_some_and(holds))
    }

    /// Stops the key's call, gives up its attempts and frees it, unless it holds a server.
    /// Returns what it held.
    pub async fn cancel(&self, id: &str) -> Result<Held, KeyError> {
        let before = self.ledger.edit(id, |record| {
            (record.answer.is_none() && !record.is_free()).then(|| record.stop())
        });
        Ok(held(before.await?))
    }

    /// Frees the key if it would replay this server. The server is not given to recovery, because
    /// the release has already dealt with it. If the store has not answered by the deadline, the
    /// key is freed in the background.
    pub async fn forget(
        &self,
        id: &str,
        released: Stamp,
        deadline: Instant,
    ) -> Result<(), KeyError> {
        let Err(error) = by_deadline(deadline, self.ledger.forget(id, released)).await else {
            return Ok(());
        };
        if let Ok(permit) = self.ledger.forgetting.clone().try_acquire_owned() {
            let (ledger, id) = (self.ledger.clone(), id.to_owned());
            // Ends with the first answer from the store, or with its patience.
            tokio::spawn(timeout(STORE_PATIENCE, async move {
                let _permit = permit;
                while ledger.forget(&id, released).await.is_err() {
                    sleep(STORE_RETRY_PAUSE).await;
                }
            }));
        }
        self.fail_open.then_some(()).ok_or(error)
    }
}

impl Ledger {
    async fn forget(&self, id: &str, released: Stamp) -> Result<(), KeyError> {
        let before = self.edit(id, |record| {
            let is_released = |answer: &mut Answer| {
                answer
                    .attempt
                    .as_ref()
                    .is_some_and(|attempt| attempt.stamp == released)
            };
            record.answer.take_if(is_released).map(|_| record.stop())
        });
        before.await.map(drop)
    }

    /// Returns the record as `change` found it. `change` returns `None` to leave it so.
    async fn edit(
        &self,
        id: &str,
        change: impl Fn(&mut Record) -> Option<GivenUp>,
    ) -> Result<Option<Record>, KeyError> {
        while let Some(stored) = self.store.read(Table::Keys, id).await? {
            let before = Record::read(&stored).ok_or(KeyError::StoreDown)?;
            let mut record = before.clone();
            let given_up = match stored.overdue {
                Some(_) => Some(record.lapse()),
                None => change(&mut record),
            };
            let Some(given_up) = given_up else {
                return Ok(Some(before));
            };
            let written = self
                .write(id, Some(&stored.revision), &record, given_up)
                .await?;
            if matches!(written, Written::Done(_)) && stored.overdue.is_none() {
                return Ok(Some(before));
            }
        }
        Ok(None)
    }
}

fn held(record: Option<Record>) -> Held {
    match record {
        Some(Record {
            answer: Some(answer),
            ..
        }) => Held::Server(Box::new(answer)),
        Some(record) if !record.is_free() => Held::Attempts,
        _ => Held::Nothing,
    }
}
