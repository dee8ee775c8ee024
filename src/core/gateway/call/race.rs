//! A call's attempts, running side by side. The first to get a server wins.
//!
//! Usually only one is running. A slow one is not cancelled when the call hedges with another
//! cluster, because it may have allocated already, and its late answer is as good as any. So is a
//! server that a lookup finds for one of the key's attempts [`InDoubt`].

use std::{
    future::poll_fn,
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use allocgate_api::Failure;
use foldhash::HashSet;
use futures_util::{FutureExt, future::BoxFuture};
use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};

use super::{
    Call, Flow, Served,
    attempt::{Attempt, Budget},
    in_doubt::InDoubt,
    or_stop,
    target::Target,
};
use crate::{
    routing::{Outcome, QueuedAttempt, Verdict},
    upstream::Route,
};

/// How often a request is sent to one cluster again, after contention or a returned request.
const RESENDS: u32 = 2;
const CONTENTION_PAUSE_MS: std::ops::Range<u64> = 10..40;
/// Past this many attempts, a waiting call forgets those that later ones have outdated.
const REMEMBERED: usize = 32;

type Running<'c> = (Arc<Attempt>, BoxFuture<'c, Result<(), Failure>>);

pub struct Race<'c> {
    call: &'c Call<'c>,
    running: SmallVec<[Running<'c>; 1]>,
    pub in_doubt: InDoubt<'c>,
    /// Running or not, oldest first.
    pub attempts: SmallVec<[Arc<Attempt>; 1]>,
    /// How many attempts were started, including those that `attempts` has forgotten.
    pub made: usize,
    /// The clusters that the latest round put off or left out, for the call's report.
    pub skipped: Vec<(Arc<Route>, Skipped)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skipped {
    Deferred,
    Down,
    TooSlow,
}

impl<'c> Race<'c> {
    pub fn new(call: &'c Call<'c>) -> Self {
        Self {
            call,
            running: SmallVec::new(),
            in_doubt: InDoubt::of_earlier_calls(call),
            attempts: SmallVec::new(),
            made: 0,
            skipped: Vec::new(),
        }
    }

    /// The attempt makes progress only while [`Self::next_end`] is awaited.
    pub fn start(
        &mut self,
        target: Target,
        budget: Budget,
        queued: Option<QueuedAttempt>,
        now: Instant,
    ) -> Arc<Attempt> {
        let call = self.call;
        let attempt = Arc::new(Attempt::new(call, self.made, target, budget, now));
        let frame = attempt.frame(call);
        let future = attempt.clone().run(call, frame, budget, queued);
        self.running.push((attempt.clone(), future.boxed()));
        self.attempts.push(attempt.clone());
        self.made += 1;
        attempt
    }

    /// Runs the attempts, and returns the next that ends without a server, or `None` when the time
    /// comes. It breaks with the first server, at the deadline, and if the call may not go on.
    ///
    /// `until` is asked after the attempts have been polled, so that it sees if one has been sent.
    pub async fn next_end(&mut self, until: impl Fn() -> Instant) -> Flow<Option<Arc<Attempt>>> {
        let (call, deadline) = (self.call, self.call.options.deadline);
        let mut timer = None;
        let ended = poll_fn(|cx| {
            if let Poll::Ready(ended) = self.poll_attempts(cx) {
                return Poll::Ready(Continue(Some(ended)));
            }
            if let Poll::Ready(served) = self.in_doubt.poll_found(cx) {
                return Poll::Ready(Break(Ok(served)));
            }
            // Most attempts are answered before their own timer is due, and need no second one.
            let until = until().min(deadline);
            if self
                .running()
                .any(|attempt| attempt.late_at(call).is_some_and(|at| at <= until))
            {
                return Poll::Pending;
            }
            let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(until)));
            timer.poll_unpin(cx).map(|()| Continue(None))
        });
        let Some((attempt, result)) = ended.await? else {
            return match Instant::now() < deadline {
                true => Continue(None),
                false => Break(Err(Verdict::DeadlinePassed.into())),
            };
        };
        if attempt.server().is_some() {
            return Break(Ok(Served::Directly(attempt)));
        }
        attempt.account_for(call, &mut self.in_doubt);
        or_stop(result)?;
        if call.rules.fail_on_unknown && matches!(attempt.outcome(), Some(Outcome::Unknown(..))) {
            return Break(Err(Verdict::UnknownOutcome.into()));
        }
        Continue(Some(attempt))
    }

    fn poll_attempts(&mut self, cx: &mut Context<'_>) -> Poll<(Arc<Attempt>, Result<(), Failure>)> {
        for (index, (_, future)) in self.running.iter_mut().enumerate() {
            if let Poll::Ready(result) = future.poll_unpin(cx) {
                return Poll::Ready((self.running.remove(index).0, result));
            }
        }
        Poll::Pending
    }

    /// Cancels the running attempts and the lookups. With `spare_unanswered`, the attempts that were
    /// sent and have not been answered run on, for [`Self::finish`].
    pub fn cancel(&mut self, spare_unanswered: bool) {
        self.in_doubt.stop_looking();
        self.running.retain(|(attempt, _)| {
            let is_spared =
                spare_unanswered && attempt.sent_at().is_some() && attempt.ended().is_none();
            if !is_spared {
                attempt.account_for(self.call, &mut self.in_doubt);
            }
            is_spared
        });
    }

    /// Runs the attempts that were spared, until one has a server for the call's key to keep.
    pub async fn finish(&mut self) -> Option<Served> {
        let (call, mut late) = (self.call, None);
        while late.is_none() && !self.running.is_empty() {
            let (attempt, _) = poll_fn(|cx| self.poll_attempts(cx)).await;
            match attempt.server() {
                Some(_) => late = Some(Served::Directly(attempt)),
                None => attempt.account_for(call, &mut self.in_doubt),
            }
        }
        self.cancel(false);
        late
    }

    pub fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.running.iter().map(|(attempt, _)| &**attempt)
    }

    pub fn is_latest(&self, attempt: &Attempt) -> bool {
        attempt.number + 1 == self.made
    }

    /// Keeps each cluster's latest attempt, so that a long wait takes no more memory than a short one.
    pub fn forget_outdated(&mut self) {
        if self.attempts.len() > REMEMBERED {
            let mut seen = HashSet::default();
            self.attempts.reverse();
            self.attempts
                .retain(|attempt| seen.insert(attempt.target.cluster));
            self.attempts.reverse();
        }
    }
}

/// The pause before the same request is sent to the same cluster again. `None` if it is not.
pub fn resend_pause(outcome: &Outcome, resends_so_far: u32) -> Option<Duration> {
    match outcome {
        _ if resends_so_far == RESENDS => None,
        Outcome::Returned(_) => Some(Duration::ZERO),
        Outcome::Contention { .. } => Some(Duration::from_millis(
            fastrand::u64(CONTENTION_PAUSE_MS) << resends_so_far,
        )),
        _ => None,
    }
}
