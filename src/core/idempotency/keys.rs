//! How a keyed call begins: replay, wait, or take the key.

use std::sync::Arc;
use std::time::Duration;

use allocgate_telemetry::register;
use aws_lc_rs::digest::{Context, SHA256};
use futures_util::FutureExt;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::claim::Claim;
use super::ledger::Ledger;
use super::record::{Answer, GivenUp, Record};
use super::{BadTtl, KeyError, MAX_TTL, Settings};
use crate::recovery::Recovery;
use crate::store::{self, Store, Sweep, Table, Written, format};

pub const MAX_KEY_BYTES: usize = 255;
/// A duplicate is woken when an owner in this process lets go of the key. Nothing wakes it for an
/// owner on another replica, so it also polls the store, at first this often.
const FIRST_POLL: Duration = Duration::from_millis(20);
pub(super) const SLOWEST_POLL: Duration = Duration::from_millis(200);

pub enum Begin {
    /// This answer was handed over before.
    Replay(Answer),
    Claimed(Claim),
    /// The store is down, and the settings say to go on as if there were no key.
    Unguarded,
}

pub struct Keys {
    pub(super) ledger: Arc<Ledger>,
    pub(super) fail_open: bool,
    claimed: IntCounter,
    replayed: IntCounter,
    unguarded: IntCounter,
    refused: IntCounter,
    stop: CancellationToken,
}

impl Keys {
    /// Whether calls go on without their keys' protection while the store is down.
    pub fn fails_open(&self) -> bool {
        self.fail_open
    }

    /// Spawns the sweep for expired keys on the current runtime. Does not wait for Redis.
    pub fn start(
        store: Arc<Store>,
        recovery: Arc<Recovery>,
        settings: &Settings,
        registry: &Registry,
    ) -> Result<Self, BadTtl> {
        if settings.ttl.is_zero() || settings.ttl > MAX_TTL {
            return Err(BadTtl);
        }
        let calls = IntCounterVec::new(
            Opts::new(
                "allocgate_keyed_calls_total",
                "Calls with an idempotency key, by how they began.",
            ),
            &["result"],
        );
        let up = IntGauge::new(
            "allocgate_idempotency_store_up",
            "1 if the idempotency store answered the last sweep for expired keys.",
        );
        let (calls, up) = (register(registry, calls), register(registry, up));
        let ledger = Arc::new(Ledger::new(store, recovery, settings));
        let stop = CancellationToken::new();
        tokio::spawn(
            stop.clone()
                .run_until_cancelled_owned(sweep(ledger.clone(), up)),
        );
        Ok(Self {
            ledger,
            fail_open: settings.fail_open,
            claimed: calls.with_label_values(&["claimed"]),
            replayed: calls.with_label_values(&["replayed"]),
            unguarded: calls.with_label_values(&["unguarded"]),
            refused: calls.with_label_values(&["refused"]),
            stop,
        })
    }

    /// `request` is in canonical form. This waits for a call that owns the key until `deadline`, or
    /// until `stops_waiting` says so.
    pub async fn begin(
        &self,
        caller: &str,
        key: &[u8],
        request: &[u8],
        deadline: Instant,
        stops_waiting: impl FnMut() -> bool,
    ) -> Result<Begin, KeyError> {
        let result = match key_id(caller, key) {
            Ok(id) => {
                self.acquire(id, &hash(&[request]), deadline, stops_waiting)
                    .await
            }
            Err(invalid) => Err(invalid),
        };
        let result = match result {
            Err(KeyError::StoreDown) if self.fail_open => Ok(Begin::Unguarded),
            result => result,
        };
        match &result {
            Ok(Begin::Claimed(_)) => self.claimed.inc(),
            Ok(Begin::Replay(_)) => self.replayed.inc(),
            Ok(Begin::Unguarded) => self.unguarded.inc(),
            Err(_) => self.refused.inc(),
        }
        result
    }

    /// Call after the last call has ended and before recovery shuts down. Keys in memory end with
    /// the process, so what they never handed over is given to recovery.
    pub fn shut_down(&self) {
        self.stop.cancel();
        let bodies = self.ledger.store.take_unshared(Table::Keys).into_iter();
        let records = bodies.filter_map(|body| format::decode::<Record>(&body));
        // A call that still owns one finds it gone, cannot hand over, and gives it up itself.
        records.for_each(|record| self.ledger.discard(record));
    }

    async fn acquire(
        &self,
        id: String,
        request: &str,
        deadline: Instant,
        mut stops_waiting: impl FnMut() -> bool,
    ) -> Result<Begin, KeyError> {
        let ledger = &self.ledger;
        let mut poll = FIRST_POLL;
        let mut out_of_time = KeyError::StoreDown;
        let mut waited_for = None;
        loop {
            let owner_left = ledger.owner_left(&id).notified();
            let Ok(stored) = timeout_at(deadline, ledger.store.read(Table::Keys, &id)).await else {
                return Err(out_of_time);
            };
            let stored = stored?;
            let expected = stored.as_ref().map(|stored| &stored.revision);
            let mut record = match &stored {
                Some(stored) => Record::read(stored).ok_or(KeyError::StoreDown)?,
                None => Record::new(request),
            };
            if stored
                .as_ref()
                .is_some_and(|stored| stored.overdue.is_some())
            {
                let given_up = record.lapse();
                by_deadline(deadline, ledger.write(&id, expected, &record, given_up)).await?;
            } else if waited_for.is_some() && record.stopped == waited_for {
                return Err(KeyError::Released);
            } else if by_deadline(deadline, ledger.holds_ended_match(&record)).await? {
                let given_up = record.expire();
                by_deadline(deadline, ledger.write(&id, expected, &record, given_up)).await?;
            } else if record.request != request && !record.is_free() {
                return Err(KeyError::OtherRequest);
            } else if record.owner.is_some() {
                if stops_waiting() {
                    return Err(KeyError::StillRunning);
                }
                waited_for = record.owner;
                let _ = timeout_at(deadline.min(Instant::now() + poll), owner_left).await;
                poll = SLOWEST_POLL.min(poll * 2);
            } else if let (Some(answer), Some(_)) = (&record.answer, &record.handed_over_by) {
                return Ok(Begin::Replay(answer.clone()));
            } else {
                request.clone_into(&mut record.request);
                record.owner = Some(store::token());
                let asked_at = Instant::now();
                let claiming = ledger.write(&id, expected, &record, GivenUp::default());
                let written = by_deadline(deadline, claiming).await?;
                if let Written::Done(revision) = written {
                    return Ok(Begin::Claimed(Claim::new(
                        ledger.clone(),
                        id,
                        record,
                        revision,
                        asked_at,
                    )));
                }
            }
            out_of_time = KeyError::StillRunning;
            if Instant::now() >= deadline {
                return Err(out_of_time);
            }
        }
    }
}

/// The id of the key's record.
pub fn key_id(caller: &str, key: &[u8]) -> Result<String, KeyError> {
    check_key(key).map(|()| hash(&[caller.as_bytes(), key]))
}

pub fn check_key(key: &[u8]) -> Result<(), KeyError> {
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Err(KeyError::Invalid(format!(
            "idempotency-key must be 1 to {MAX_KEY_BYTES} bytes long, not {}",
            key.len()
        )));
    }
    Ok(())
}

/// A write that is cut short is like one that failed: it may still have happened.
pub fn by_deadline<T>(
    deadline: Instant,
    write: impl Future<Output = Result<T, impl Into<KeyError>>>,
) -> impl Future<Output = Result<T, KeyError>> {
    timeout_at(deadline, write).map(|written| {
        written.map_or(Err(KeyError::StoreDown), |written| {
            written.map_err(Into::into)
        })
    })
}

async fn sweep(ledger: Arc<Ledger>, up: IntGauge) {
    let mut sweep = Sweep::new(Table::Keys);
    loop {
        let round = sweep
            .round(&ledger.store, |stored| ledger.lapse(stored))
            .await;
        up.set(round.is_ok().into());
        sleep(Sweep::INTERVAL).await;
    }
}

/// Each part goes in with its length, so that no two lists of parts give the same bytes.
pub(super) fn hash(parts: &[&[u8]]) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    store::hexadecimal(context.finish().as_ref())
}
