//! Writes the calls that are queued for one server, batch after batch.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocgate_api::Failure;
use allocgate_telemetry::LogLimit;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Agent, NO_ANSWER, REQUEST_TIME, Stored, WriteError,
    metrics::WriteResult,
    receipts::Receipts,
    view::{Batch, Key, Written},
};

/// How long a write that has got no answer is sent again.
const RESEND_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// Whoever has written a server last knows its version first, and so would win every race against
/// the game and other copies. After this many writes in a row, they get a turn.
const WRITES_IN_A_TURN: u32 = 16;
/// Another writer needs time to have its write refused, to read the server, and to write again.
const WRITES_IN_A_PAUSE: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub const IN_DOUBT: Failure = Failure::Deadline(
    "the API server did not answer the write, so a server may have been allocated",
);

static FAILURE_LOG: LogLimit = LogLimit::new();

impl Agent {
    /// Ends when the server's queue is empty. Only one runs for each server.
    pub(crate) async fn write_queue(self: Arc<Self>, server: Key) {
        let mut turn = Vec::new();
        loop {
            let permit = self.writes.acquire().await;
            let Some(batch) = self.view.next_batch(&server) else {
                return;
            };
            let began = Instant::now();
            let written = self.write(&batch).await;
            drop(permit);
            if matches!(written, Written::Done) {
                self.record_events(&batch);
                turn.push(began.elapsed());
            } else {
                turn.clear();
            }
            if !self.view.settle(&server, batch, written) {
                return;
            }
            if turn.len() == WRITES_IN_A_TURN as usize {
                let one_write = turn.drain(..).sum::<Duration>() / WRITES_IN_A_TURN;
                sleep((one_write * WRITES_IN_A_PAUSE).min(LONGEST_PAUSE)).await;
            }
        }
    }

    /// A write that got no answer may land at any time, so its calls must not go to another server.
    /// The same write is sent again instead. Both name one version, so only one of them can land.
    async fn write(&self, batch: &Batch) -> Written {
        let (began, give_up_at) = (SystemTime::now(), Instant::now() + RESEND_TIME);
        let (mut may_have_landed, mut pause) = (false, FIRST_PAUSE);
        loop {
            let why = match self.send(batch).await {
                Ok(stored) => {
                    self.view.learn(Arc::new(stored));
                    return Written::Done;
                }
                Err(WriteError::Conflict) => match self.later_version(&batch.before).await {
                    // An ended match leaves no receipts. The server would then look as if the write
                    // had never landed, and the call would begin its match a second time.
                    Ok(_) if may_have_landed && self.view.saw_a_match_end(batch) => {
                        return Written::Failed(IN_DOUBT);
                    }
                    Ok(Some(now)) if may_have_landed => {
                        return judge_by_receipts(batch, &now, began);
                    }
                    Ok(_) => return Written::Conflict,
                    Err(why) => why,
                },
                Err(WriteError::Invalid(why)) if !may_have_landed => return Written::Invalid(why),
                Err(WriteError::Forbidden(why)) if !may_have_landed => {
                    return Written::Forbidden(why);
                }
                Err(
                    WriteError::Invalid(why)
                    | WriteError::Forbidden(why)
                    | WriteError::Throttled(why),
                ) => why,
                Err(WriteError::Unanswered(why)) => {
                    may_have_landed = true;
                    why
                }
            };
            sleep(pause).await;
            pause *= 2;
            if Instant::now() >= give_up_at || batch.is_abandoned() {
                return Written::Failed(match may_have_landed {
                    true => IN_DOUBT,
                    false => Failure::busy(format!("the GameServer could not be written: {why}")),
                });
            }
        }
    }

    async fn send(&self, batch: &Batch) -> Result<Stored, WriteError> {
        let sent_at = Instant::now();
        let answer = timeout(REQUEST_TIME, self.api.write(&batch.before, &batch.after)).await;
        let answer = answer.unwrap_or_else(|_| Err(WriteError::Unanswered(NO_ANSWER.into())));
        let (result, cause) = match &answer {
            Ok(_) => (WriteResult::Done, None),
            Err(WriteError::Conflict) => (WriteResult::Conflict, None),
            Err(WriteError::Unanswered(why)) => (WriteResult::Unanswered, Some(why)),
            Err(
                WriteError::Invalid(why) | WriteError::Forbidden(why) | WriteError::Throttled(why),
            ) => (WriteResult::Refused, Some(why)),
        };
        self.metrics.write(result, sent_at.elapsed());
        if let Some(cause) = cause
            && let Some(suppressed) = FAILURE_LOG.allow()
        {
            let (namespace, name) = (&batch.after.namespace, &batch.after.name);
            tracing::warn!(
                namespace,
                name,
                cause,
                suppressed,
                "cannot write a GameServer"
            );
        }
        answer
    }

    /// The server after the write that got in first, or `None` if it has gone.
    async fn later_version(&self, before: &Stored) -> Result<Option<Arc<Stored>>, String> {
        match self.view.later_version(before) {
            Some(watched) => Ok(Some(watched)),
            None => self.read(before).await,
        }
    }
}

/// Whether the write that got in first was an earlier sending of this batch.
fn judge_by_receipts(batch: &Batch, now: &Stored, began: SystemTime) -> Written {
    let receipts = Receipts::on(&now.server);
    if batch
        .last_receipt()
        .is_some_and(|receipt| receipts.contains(receipt))
    {
        return Written::Done;
    }
    // The orphan label voids the receipts, and a gateway may have put it on this very allocation.
    let may_be_missing = receipts
        .incomplete_before()
        .is_some_and(|time| began <= time);
    match may_be_missing || now.server.is_orphaned() {
        true => Written::Failed(IN_DOUBT),
        false => Written::Conflict,
    }
}
