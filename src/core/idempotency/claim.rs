//! One call's hold on a key.
//!
//! A write that failed may still have happened, so the call's own copy of the record is the truth
//! for as long as the stored one names it as the owner. Once it does not, the call writes no more.

use std::borrow::Cow;
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allocgate_api::Stamp;
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::KeyError;
use super::ledger::{LEASE, Ledger};
use super::record::{Answer, GivenUp, Record};
use crate::lookup::SentAttempt;
use crate::routing::timing::ONE_BATCH;
use crate::store::{Revision, StoreError, Stored, Written};

/// How long a finished call keeps trying to let go of its key while the store is down.
pub const STORE_PATIENCE: Duration = Duration::from_secs(300);
pub const STORE_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Counted from when the last write began, so that a slow store does not stretch it.
const RENEWAL_PAUSE: Duration = LEASE.checked_div(4).unwrap();
const PAUSE_AFTER_FAILED_RENEWAL: Duration = Duration::from_millis(250);
/// Our own view of the lease is a second shorter, in case the store's clock runs ahead of ours.
const CERTAIN_FOR: Duration = LEASE.saturating_sub(Duration::from_secs(1));
/// Once a renewal has failed, the call gives up this long before its lease is in doubt. That leaves
/// one batch of Agones for the calls behind it, so that nobody waits for a dead store over 4 s.
const GIVES_UP_EARLY: Duration = ONE_BATCH;

/// The right of one call to change a key's record. If it is dropped without [`Claim::finish`], the
/// key stays taken until its lease ends.
pub struct Claim {
    pub id: String,
    lost: Arc<SetOnce<KeyError>>,
    lease: Arc<Mutex<Lease>>,
    stored: Option<Answer>,
    earlier: Vec<SentAttempt>,
    /// These go with the next change, so that they cost no round trip of their own.
    updates: parking_lot::Mutex<Vec<Update>>,
}

/// What a call has learnt of an attempt that is in its key's record.
pub enum Update {
    AllocatedNothing(Stamp),
    /// A retry could still be given its server.
    StillInDoubt(SentAttempt),
    /// It passes to recovery, although the key has no server yet.
    PassToRecovery(SentAttempt),
}

struct Lease {
    ledger: Arc<Ledger>,
    id: String,
    token: String,
    record: Record,
    /// The attempts that the next write passes to recovery. They stay in `record` until that write
    /// has succeeded, because until then another call could inherit them and hand one over.
    to_give_up: Vec<Stamp>,
    revision: Revision,
    /// When the last write that succeeded began. For [`CERTAIN_FOR`] from then, no other call can
    /// have taken the record.
    renewed_at: Instant,
    /// A write that lets go of the key failed, but may have gone through.
    may_have_let_go: bool,
    state: State,
    lost: Arc<SetOnce<KeyError>>,
    /// The task that renews the lease. It is aborted when the lease is dropped, so that a finished
    /// call leaves no sleeping task behind.
    _renewal: AbortOnDropHandle<()>,
}

#[derive(PartialEq)]
enum State {
    Held,
    Finished,
    /// Our lease ran out, and another call or the sweep took the record over. It still lists every
    /// attempt that we sent, so we need not account for them.
    Inherited {
        marked_by_us: bool,
    },
    /// The store lost the record, or a release emptied it: we must account for our attempts.
    Lost,
}

impl Claim {
    /// `record` is what was written, with its owner set, in a write that began at `asked_at`.
    pub(super) fn new(
        ledger: Arc<Ledger>,
        id: String,
        record: Record,
        revision: Revision,
        asked_at: Instant,
    ) -> Self {
        let (stored, earlier) = (record.answer.clone(), record.in_doubt.clone());
        let lost = Arc::new(SetOnce::new());
        let lease = Arc::new_cyclic(|lease| {
            let renewal = tokio::spawn(renew(lease.clone(), lost.clone(), asked_at));
            Mutex::new(Lease {
                ledger,
                id: id.clone(),
                lost: lost.clone(),
                token: record.owner.clone().unwrap_or_default(),
                record,
                to_give_up: Vec::new(),
                revision,
                renewed_at: asked_at,
                may_have_let_go: false,
                state: State::Held,
                _renewal: AbortOnDropHandle::new(renewal),
            })
        });
        Self {
            id,
            lost,
            lease,
            stored,
            earlier,
            updates: parking_lot::Mutex::default(),
        }
    }

    /// A server that an earlier call allocated and never handed over.
    pub fn stored(&self) -> Option<&Answer> {
        self.stored.as_ref()
    }

    /// Earlier calls' attempts with unknown outcome, oldest first.
    pub fn earlier(&self) -> &[SentAttempt] {
        &self.earlier
    }

    /// Records an attempt before it leaves. On an error it must not be sent.
    pub async fn sending(&self, attempt: SentAttempt) -> Result<(), KeyError> {
        let stamp = attempt.stamp;
        let result = self.change(|record| record.in_doubt.push(attempt)).await;
        if result.is_err() {
            self.update(Update::AllocatedNothing(stamp));
        }
        result
    }

    /// The record changes with the next write.
    pub fn update(&self, update: Update) {
        self.updates.lock().push(update);
    }

    /// Makes sure that the server will never be labelled. Answer the caller only on `Ok`.
    pub async fn hand_over(&self, answer: &Answer) -> Result<(), KeyError> {
        self.change(|record| {
            record.set_answer(answer.clone());
            record.handed_over_by = record.owner.clone();
        })
        .await
    }

    /// Returns when a release has taken the key from this call, or the call can no longer be sure
    /// that the store keeps it. It could not hand a server over then, so it should not wait for one.
    pub async fn lost(&self) -> KeyError {
        self.lost.wait().await.clone()
    }

    pub fn why_lost(&self) -> Option<&KeyError> {
        self.lost.get()
    }

    /// Lets go of the key. If the store is down, that goes on in the background. `undelivered` is an
    /// answer that the caller certainly did not get, which is kept for a retry.
    pub async fn finish(self, undelivered: Option<Answer>) {
        let mut lease = self.lease.lock_owned().await;
        lease.apply(self.updates.into_inner());
        if let Some(answer) = undelivered {
            lease.record.set_answer(answer);
        }
        if lease.let_go().await.is_ok() {
            return;
        }
        // Ends with the first answer from the store, or with its patience.
        tokio::spawn(async move {
            let started = Instant::now();
            while started.elapsed() < STORE_PATIENCE {
                sleep(STORE_RETRY_PAUSE).await;
                if lease.let_go().await.is_ok() {
                    return;
                }
            }
            lease.record.distrust();
            lease.ledger.discard(lease.record.clone());
        });
    }

    async fn change(&self, change: impl FnOnce(&mut Record)) -> Result<(), KeyError> {
        let mut lease = self.lease.lock().await;
        lease.apply(std::mem::take(&mut self.updates.lock()));
        change(&mut lease.record);
        // The first write may fail only because its connection had been closed. Trying once more is
        // cheaper than failing a call that may already have a server.
        if lease.write(false).await.is_err() {
            lease.write(false).await?;
        }
        match lease.state {
            State::Held => Ok(()),
            _ => Err(self.why_lost().cloned().unwrap_or(KeyError::StoreDown)),
        }
    }
}

/// Ends when the claim is finished or dropped, or the record is no longer its own.
async fn renew(lease: Weak<Mutex<Lease>>, lost: Arc<SetOnce<KeyError>>, mut renewed_at: Instant) {
    let mut has_failed = false;
    loop {
        let (renew_at, patience) = match has_failed {
            false => (renewed_at + RENEWAL_PAUSE, CERTAIN_FOR),
            true => (
                Instant::now() + PAUSE_AFTER_FAILED_RENEWAL,
                CERTAIN_FOR - GIVES_UP_EARLY,
            ),
        };
        let renewal = async {
            sleep_until(renew_at).await;
            let mut lease = lease.upgrade()?.lock_owned().await;
            // The call's own writes renew the lease too.
            if lease.renewed_at == renewed_at {
                let _ = Box::pin(lease.write(false)).await;
            }
            (lease.state == State::Held).then_some(lease.renewed_at)
        };
        // The call is told before its lease can have run out. The renewals go on all the same,
        // because the key can still keep a server that arrives late.
        let tell_the_call = async {
            sleep_until(renewed_at + patience).await;
            let _ = lost.set(KeyError::StoreDown);
            pending().await
        };
        let renewed = tokio::select! {
            biased;
            renewed = renewal => renewed,
            never = tell_the_call => never,
        };
        let Some(latest) = renewed else {
            let _ = lost.set(KeyError::StoreDown);
            return;
        };
        has_failed = latest == renewed_at;
        renewed_at = latest;
    }
}

impl Lease {
    fn apply(&mut self, updates: Vec<Update>) {
        for update in updates {
            match update {
                Update::AllocatedNothing(stamp) => self.record.replace(stamp, None),
                Update::StillInDoubt(attempt) => self.record.replace(attempt.stamp, Some(attempt)),
                Update::PassToRecovery(attempt) => {
                    self.to_give_up.push(attempt.stamp);
                    self.record.replace(attempt.stamp, Some(attempt));
                }
            }
        }
    }

    /// Stores our copy if the record is still ours; `state` then says whether it was.
    async fn write(&mut self, lets_go: bool) -> Result<(), StoreError> {
        while self.state == State::Held {
            let mut record = Cow::Borrowed(&self.record);
            let mut given_up = GivenUp::default();
            if !self.to_give_up.is_empty() {
                given_up = record.to_mut().shed(&self.to_give_up);
            }
            if lets_go {
                given_up.extend(record.to_mut().let_go());
            }
            let asked_at = Instant::now();
            match self
                .ledger
                .write(&self.id, Some(&self.revision), &record, given_up)
                .await?
            {
                Written::Done(_) if lets_go => self.state = State::Finished,
                Written::Done(revision) => {
                    if let Cow::Owned(written) = record {
                        self.record = written;
                        self.to_give_up.clear();
                    }
                    self.revision = revision;
                    self.renewed_at = asked_at;
                    break;
                }
                Written::Conflict(current) => self.reconcile(current),
            }
        }
        Ok(())
    }

    fn reconcile(&mut self, current: Option<Stored>) {
        let now_stored = current.as_ref().and_then(Record::read);
        if now_stored.is_some_and(|record| record.stopped.as_ref() == Some(&self.token)) {
            // Its attempts went to recovery, which may have given up on one that answers late.
            self.state = State::Lost;
            let _ = self.lost.set(KeyError::Released);
            return;
        }
        let certain = !self.may_have_let_go && self.renewed_at.elapsed() < CERTAIN_FOR;
        let same_record = current.and_then(|stored| match Record::read(&stored) {
            Some(record) if record.token != self.record.token => None,
            record => Some((stored, record)),
        });
        let trusted = match same_record {
            Some((stored, Some(record))) if record.owner.as_ref() == Some(&self.token) => {
                self.revision = stored.revision;
                certain || !stored.restored
            }
            Some((stored, Some(record))) if !stored.restored => {
                let marked_by_us = record.handed_over_by.as_ref() == Some(&self.token);
                self.state = State::Inherited { marked_by_us };
                true
            }
            // The store was rolled back, or a newer version wrote the record. It may list some of
            // our attempts, so another call may hand their servers over.
            Some(_) => {
                self.state = State::Lost;
                false
            }
            None => {
                self.state = State::Lost;
                certain
            }
        };
        if !trusted {
            self.record.distrust();
        }
    }

    async fn let_go(&mut self) -> Result<(), StoreError> {
        if let Err(error) = self.write(true).await {
            self.may_have_let_go = true;
            return Err(error);
        }
        match self.state {
            State::Lost => self.ledger.discard(self.record.clone()),
            State::Inherited { marked_by_us: true } if self.record.handed_over_by.is_none() => {
                let answer = self.record.answer.as_ref();
                if let Some(attempt) = answer.and_then(|answer| answer.attempt.as_ref()) {
                    let why = "its key says it was handed over, and only a retry can still get it";
                    self.ledger.recovery.abandon(attempt, why);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
