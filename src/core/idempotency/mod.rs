//! Idempotency keys: the same caller, key and request get the same server.
//!
//! - One call at a time owns a key, under a lease that it renews. Duplicates wait.
//! - An attempt is in the key's record before it is sent, and a hand-over before the caller is
//!   answered. So whoever reads the record next knows every server that may exist.
//! - An answer is replayed only from a record with no owner. A dead owner is first removed by
//!   compare-and-swap, so one that was merely slow cannot undo a hand-over.
//! - Nothing is labelled while its key could still hand it over.
//! - The store sees only hashes of callers, keys and requests.

mod by_id;
mod claim;
mod ended;
mod keys;
mod ledger;
mod record;
#[cfg(test)]
mod tests;

use std::time::Duration;

use allocgate_api::Failure;

pub use self::by_id::Held;
pub use self::claim::{Claim, Update};
pub use self::keys::{Begin, Keys, by_deadline, check_key, key_id};
pub use self::record::{Answer, MAX_IN_DOUBT};
use crate::store::StoreError;

const MAX_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
const STILL_RUNNING: &str =
    "an earlier call with this idempotency-key is still running; retry with the same key";

#[derive(Clone, Debug)]
pub struct Settings {
    pub ttl: Duration,
    /// How long a key holds a server that it never handed over, up to `ttl`.
    pub orphan_after: Duration,
    /// While the store is down, serve keyed calls as if they had no key.
    pub fail_open: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("--idempotency-ttl must be more than 0 and at most 168h")]
pub struct BadTtl;

/// Why a keyed call cannot go on. The text is for the caller.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("{0}")]
    Invalid(String),
    #[error("this idempotency-key was already used with a different request")]
    OtherRequest,
    #[error("{STILL_RUNNING}")]
    StillRunning,
    #[error("this idempotency-key was released")]
    Released,
    #[error("the idempotency store is full; retry later with the same key")]
    Full,
    #[error(
        "the idempotency store may evict keys, so a retry could get a second server; its operator \
         must set Redis's maxmemory-policy to noeviction"
    )]
    MayEvict,
    #[error(
        "the idempotency store does not show whether it may evict keys, so a retry could get a \
         second server; its operator must grant +info to the gateway's Redis user"
    )]
    PolicyUnseen,
    /// The store did not answer. A call is told the same if it has lost its key, or if the key's
    /// record is of a newer format, because the cure is the same retry.
    #[error(
        "the idempotency store is unavailable, or the deadline passed before it answered; retry \
         with the same key"
    )]
    StoreDown,
}

impl From<StoreError> for KeyError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Down => Self::StoreDown,
            StoreError::Full => Self::Full,
            StoreError::MayEvict => Self::MayEvict,
            StoreError::PolicyUnseen => Self::PolicyUnseen,
        }
    }
}

impl From<KeyError> for Failure {
    fn from(error: KeyError) -> Self {
        let reason = error.to_string();
        match error {
            KeyError::Invalid(_) | KeyError::OtherRequest => Self::BadRequest(reason),
            KeyError::StillRunning => Self::Deadline(STILL_RUNNING),
            KeyError::Released => Self::Cancelled,
            KeyError::Full | KeyError::MayEvict | KeyError::PolicyUnseen | KeyError::StoreDown => {
                Self::busy(reason)
            }
        }
    }
}
