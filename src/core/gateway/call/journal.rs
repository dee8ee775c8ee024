//! Where a call accounts for the servers that it may have allocated.
//!
//! With an idempotency key, that is the key's record: a retry can still be given such a server, and
//! the key passes it to recovery once no retry can. Without a key, it goes to recovery at once.

use std::future::pending;

use allocgate_api::{Failure, Stamp};
use tokio::time::{Instant, timeout};

use super::reply::{Responder, Summary};
use crate::{
    gateway::{Caller, Gateway, Success, retries::RetryId},
    idempotency::{Answer, Claim, KeyError, Update, by_deadline},
    lookup::SentAttempt,
    routing::timing::TWO_BATCHES,
};

pub struct Journal<'g> {
    gateway: &'g Gateway,
    key: Option<Box<Key>>,
}

/// An idempotency key that the call holds.
pub struct Key {
    pub claim: Claim,
    pub retry_id: RetryId,
    /// When the first call with this key arrived, if this one is a waiting call's retry.
    pub first_came: Instant,
}

impl<'g> Journal<'g> {
    pub fn without_key(gateway: &'g Gateway) -> Self {
        Self { gateway, key: None }
    }

    pub fn with_key(gateway: &'g Gateway, key: Key) -> Self {
        let key = Some(Box::new(key));
        Self { gateway, key }
    }

    /// On an error, the attempt must not be sent.
    pub async fn before_sending(
        &self,
        attempt: impl FnOnce() -> SentAttempt,
        deadline: Instant,
    ) -> Result<(), Failure> {
        if let Some(key) = &self.key {
            Box::pin(by_deadline(deadline, key.claim.sending(attempt()))).await?;
        }
        Ok(())
    }

    pub fn allocated_nothing(&self, stamp: Stamp) {
        self.tell_key(Update::AllocatedNothing(stamp));
    }

    /// Replaces what the key has recorded of this attempt.
    pub fn update(&self, attempt: SentAttempt) {
        self.tell_key(Update::StillInDoubt(attempt));
    }

    /// The attempt may have a server, which neither this call nor a retry will hand over.
    pub fn pass_to_recovery(&self, attempt: SentAttempt) {
        match &self.key {
            Some(key) => key.claim.update(Update::PassToRecovery(attempt)),
            None => self.gateway.recovery.submit(attempt),
        }
    }

    fn tell_key(&self, update: Update) {
        if let Some(key) = &self.key {
            key.claim.update(update);
        }
    }

    /// Sends a server straight to recovery, because a retry would refuse it too. It gives recovery a
    /// moment to label the server, or the caller's next call could backfill it.
    pub async fn discard(&self, attempt: SentAttempt, deadline: Instant) {
        let (stamp, recovery) = (attempt.stamp, &self.gateway.recovery);
        self.allocated_nothing(stamp);
        recovery.submit(attempt);
        // The refusal must arrive in time, or the caller would try again and spoil another server.
        let patience = TWO_BATCHES.min((deadline - Instant::now()) / 2);
        let _ = timeout(patience, recovery.until_ended(stamp)).await;
    }

    /// Makes sure that the server will never be labelled, and only then answers the caller. Returns
    /// the server if it certainly did not reach the caller. `answer` is `success` as a key stores it.
    pub async fn hand_over(
        &self,
        success: &Success,
        answer: impl Fn() -> Box<Answer>,
        summary: &Summary<'_>,
        deadline: Instant,
        responder: &mut Responder<'_, impl Caller>,
    ) -> Option<Box<Answer>> {
        if let Some(key) = &self.key
            && let Err(error) =
                Box::pin(by_deadline(deadline, key.claim.hand_over(&answer()))).await
        {
            responder.refuse(error.into(), summary);
            return Some(answer());
        }
        let is_delivered = responder.hand_over(success, summary).await;
        (!is_delivered).then(answer)
    }

    /// Ends the call. `undelivered` is a server that certainly did not reach the caller.
    pub async fn close(self, undelivered: Option<Box<Answer>>) {
        if let Some(key) = self.key {
            Box::pin(key.claim.finish(undelivered.map(|answer| *answer))).await;
        } else if let Some(attempt) = undelivered.and_then(|answer| answer.attempt) {
            self.gateway.recovery.submit(attempt);
        }
    }

    /// Returns when the call's key is released, or the store no longer keeps it for this call.
    pub async fn key_lost(&self) -> Failure {
        match &self.key {
            Some(key) => Box::pin(key.claim.lost()).await.into(),
            None => pending().await,
        }
    }

    /// Whether a server that arrives after the caller's answer could still go to a retry.
    pub fn can_keep_a_server(&self) -> bool {
        (self.key.as_ref()).is_some_and(|key| key.claim.why_lost() != Some(&KeyError::Released))
    }

    /// Lets a retry keep this call's place in the queues, and its duplicates share its failure.
    pub fn note_failure(&self, failure: &Failure, summary: &Summary<'_>) {
        if let Some(key) = &self.key {
            (self.gateway.retries).failed(key.retry_id, key.first_came, failure, summary.reports());
        }
    }

    pub fn earlier_attempts(&self) -> &[SentAttempt] {
        self.key.as_ref().map_or(&[], |key| key.claim.earlier())
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub fn key_id(&self) -> Option<&str> {
        self.key.as_ref().map(|key| key.claim.id.as_str())
    }

    pub fn first_came(&self) -> Option<Instant> {
        self.key.as_ref().map(|key| key.first_came)
    }
}
