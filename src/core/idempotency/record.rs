//! What is stored for one key, and which attempts each change gives up for good. Nothing here
//! touches the store.

use std::time::SystemTime;

use allocgate_api::{Handle, Stamp};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::lookup::SentAttempt;
use crate::store::{self, Stored, format};

/// A key keeps this many attempts that ended in doubt, beside those that are still running.
pub const MAX_IN_DOUBT: usize = 16;

/// A server that was allocated for a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The `AllocationResponse` as the caller gets it.
    #[serde(with = "base64_text")]
    pub message: Bytes,
    pub cluster: String,
    /// Records of format 1 have none if the attempt had no stamp. That server is never labelled.
    pub attempt: Option<SentAttempt>,
    /// The call's namespace, where the attempt has no handle to say it. Earlier releases do not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

impl Answer {
    pub fn namespace(&self) -> Option<&str> {
        let handle = self.attempt.as_ref().and_then(|it| it.handle.as_ref());
        handle.map(Handle::namespace).or(self.namespace.as_deref())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// A token that is drawn when the record is made. It tells this record from a later one for the
    /// same key.
    #[serde(rename = "made_by")]
    pub token: String,
    /// SHA-256 of the canonical request.
    pub request: String,
    /// The token of the call that holds the key. With an owner, the record falls due when the
    /// lease ends; without, when the key expires.
    pub owner: Option<String>,
    /// The attempts in doubt, oldest first. The attempt that gave `answer` is not among them.
    #[serde(rename = "open")]
    pub in_doubt: Vec<SentAttempt>,
    pub answer: Option<Answer>,
    /// The token of the call that handed the answer over. Only that call can take this back, and
    /// only while it is still the owner.
    pub handed_over_by: Option<String>,
    /// Attempts whose hand-over the store may have forgotten. They can be replayed, never labelled.
    #[serde(rename = "unsure")]
    pub maybe_handed_over: Vec<Stamp>,
    /// The token of a call whose key a caller has released. It stays in the record for a while, so
    /// that the call and its duplicates learn that they were cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped: Option<String>,
    /// Only the marker of an ended match has this: when the match was last called ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<SystemTime>,
}

/// Attempts that have left a record and can no longer be handed over.
#[derive(Debug, Default)]
pub struct GivenUp {
    pub to_label: Vec<SentAttempt>,
    /// These may have been handed over already, so labelling them could end a live match.
    pub to_leak: Vec<SentAttempt>,
}

impl GivenUp {
    pub fn extend(&mut self, more: Self) {
        self.to_label.extend(more.to_label);
        self.to_leak.extend(more.to_leak);
    }
}

impl Record {
    pub fn new(request: &str) -> Self {
        Self {
            token: store::token(),
            request: request.to_owned(),
            owner: None,
            in_doubt: Vec::new(),
            answer: None,
            handed_over_by: None,
            maybe_handed_over: Vec::new(),
            stopped: None,
            ended_at: None,
        }
    }

    /// `None` if this version cannot read it.
    pub fn read(stored: &Stored) -> Option<Self> {
        let mut record: Self = format::decode(&stored.body)?;
        if stored.restored {
            record.distrust();
        }
        Some(record)
    }

    pub fn is_empty(&self) -> bool {
        self.in_doubt.is_empty() && self.answer.is_none()
    }

    pub fn is_free(&self) -> bool {
        self.owner.is_none() && self.is_empty()
    }

    /// Takes the key from its call, and gives up all that was not handed over.
    pub fn stop(&mut self) -> GivenUp {
        let owner = self.owner.take();
        let given_up = self.expire();
        self.stopped = owner;
        given_up
    }

    /// Marks every attempt as one that must never be labelled. This is needed when another call may
    /// have handed one over without our knowing.
    pub fn distrust(&mut self) {
        let answered = self
            .answer
            .iter()
            .filter_map(|answer| answer.attempt.as_ref());
        self.maybe_handed_over = self
            .in_doubt
            .iter()
            .chain(answered)
            .map(|attempt| attempt.stamp)
            .collect();
    }

    /// Replaces or removes an attempt in doubt.
    pub fn replace(&mut self, stamp: Stamp, by: Option<SentAttempt>) {
        if let Some(at) = self
            .in_doubt
            .iter()
            .position(|attempt| attempt.stamp == stamp)
        {
            self.in_doubt.splice(at..=at, by);
        }
    }

    pub fn set_answer(&mut self, answer: Answer) {
        let stamp = answer.attempt.as_ref().map(|attempt| attempt.stamp);
        let replaced = self.answer.replace(answer).and_then(|old| old.attempt);
        if self.handed_over_by.take().is_none() {
            self.in_doubt.extend(replaced);
        }
        self.in_doubt.retain(|attempt| Some(attempt.stamp) != stamp);
    }

    /// Ends the owner's hold. Once there is an answer, no other attempt is of any use.
    pub fn let_go(&mut self) -> GivenUp {
        self.owner = None;
        let keep = if self.answer.is_some() {
            0
        } else {
            MAX_IN_DOUBT
        };
        let surplus = self.in_doubt.len().saturating_sub(keep);
        let attempts = self.in_doubt.drain(..surplus).collect();
        self.give_up(attempts)
    }

    /// Gives up these attempts, if they are still in doubt.
    pub fn shed(&mut self, stamps: &[Stamp]) -> GivenUp {
        let is_shed = |attempt: &mut SentAttempt| stamps.contains(&attempt.stamp);
        let attempts = self.in_doubt.extract_if(.., is_shed).collect();
        self.give_up(attempts)
    }

    /// Empties the record, giving up all that was not handed over.
    pub fn expire(&mut self) -> GivenUp {
        let mut attempts = std::mem::take(&mut self.in_doubt);
        let answer = self.answer.take();
        if self.handed_over_by.take().is_none() {
            attempts.extend(answer.and_then(|answer| answer.attempt));
        }
        (self.owner, self.stopped) = (None, None);
        self.give_up(attempts)
    }

    /// Handles an overdue record: it loses its dead owner if it has one, and otherwise expires.
    pub fn lapse(&mut self) -> GivenUp {
        if self.owner.is_some() {
            self.let_go()
        } else {
            self.expire()
        }
    }

    fn give_up(&mut self, attempts: Vec<SentAttempt>) -> GivenUp {
        let (to_leak, to_label): (Vec<_>, _) = attempts
            .into_iter()
            .partition(|attempt| self.maybe_handed_over.contains(&attempt.stamp));
        self.maybe_handed_over
            .retain(|stamp| to_leak.iter().all(|attempt| attempt.stamp != *stamp));
        GivenUp { to_label, to_leak }
    }
}

mod base64_text {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        let text = String::deserialize(deserializer)?;
        BASE64_STANDARD
            .decode(text)
            .map(Bytes::from)
            .map_err(de::Error::custom)
    }
}
