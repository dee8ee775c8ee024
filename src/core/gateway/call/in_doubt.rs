//! The attempts of a call's idempotency key that ended in doubt, whichever call made them.
//!
//! Their servers may exist, and the key can still hand one over. So the call looks for each of them,
//! beside its own attempts, until lookups have cleared it. A call without a key has none, because
//! recovery takes its attempts at once.
//!
//! A retry also looks before it asks any cluster, and stays away from a cluster until the earlier
//! calls' attempts there are cleared.

use std::{
    future::pending,
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use allocgate_api::ClusterReport;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use super::{Call, Flow, Served};
use crate::{
    idempotency::MAX_IN_DOUBT,
    lookup::{Found, Search, SentAttempt, Tally, schedule},
    routing::{
        Evidence, Verdict,
        timing::{TWO_BATCHES, hedge_time},
    },
    upstream::{Place, Purpose},
};

pub struct InDoubt<'c> {
    call: &'c Call<'c>,
    /// Oldest first, as in the key's record.
    attempts: Vec<EndedAttempt<'c>>,
}

struct EndedAttempt<'c> {
    record: SentAttempt,
    is_from_earlier_call: bool,
    allocates_until: Instant,
    /// No lookup can find its server, so the call waits only until it can no longer allocate.
    is_cleared_by_time: bool,
    search: Arc<Search>,
    /// The lookups that run beside the call's attempts. They begin when they are first polled.
    looking: Option<BoxFuture<'c, Found>>,
}

/// An attempt that was in doubt, and the server that a lookup has found for it.
pub struct Recovered {
    pub attempt: SentAttempt,
    pub is_from_earlier_call: bool,
    pub found: Found,
}

impl<'c> InDoubt<'c> {
    pub fn of_earlier_calls(call: &'c Call<'c>) -> Self {
        let records = call.journal.earlier_attempts().iter();
        let attempts = records.map(|record| EndedAttempt::new(call, record.clone(), true));
        Self {
            call,
            attempts: attempts.collect(),
        }
    }

    /// Takes an attempt of this call that has ended, and may have a server.
    ///
    /// A long wait can make any number of these, and each is in every write of the key's record. So
    /// past a limit, the one that is least likely to have a server passes to recovery.
    pub fn add(&mut self, record: SentAttempt) {
        let journal = self.call.journal;
        if !journal.has_key() {
            return journal.pass_to_recovery(record);
        }
        journal.update(record.clone());
        (self.attempts).push(EndedAttempt::new(self.call, record, false));
        if self.attempts.len() > MAX_IN_DOUBT {
            let chance = |at: &usize| {
                let attempt = &self.attempts[*at];
                (
                    !attempt.is_cleared(),
                    attempt.record.evidence != Evidence::Error,
                )
            };
            let least_likely = (0..self.attempts.len()).min_by_key(chance).unwrap_or(0);
            journal.pass_to_recovery(self.attempts.remove(least_likely).latest_record());
        }
    }

    /// The lookups that come before any new attempt. They take as long as for a lost answer.
    pub async fn look_first(&mut self) -> Flow {
        if self.earlier_uncleared().next().is_none() {
            return Continue(());
        }
        Box::pin(self.look_for_a_while()).await
    }

    async fn look_for_a_while(&mut self) -> Flow {
        let (now, Call { rules, options, .. }) = (Instant::now(), self.call);
        let until = (now + rules.search_time()).min(match rules.fail_on_unknown {
            true => options.deadline,
            false => hedge_time(now, options.deadline, Duration::MAX),
        });
        let goes_on =
            move |next: Instant, tally: &Tally| next < until && tally.why_unanswered().is_none();
        let searches = self.attempts.iter().enumerate().map(|(at, attempt)| {
            let looking = attempt.look(self.call, goes_on);
            looking.map(move |found| Some((at, found?)))
        });
        let mut searches = FuturesUnordered::from_iter(searches);
        while let Ok(Some(ended)) = timeout_at(until, searches.next()).await {
            if let Some((at, found)) = ended {
                return Break(Ok(self.recover(at, found)));
            }
        }
        if Instant::now() >= options.deadline {
            return Break(Err(Verdict::DeadlinePassed.into()));
        }
        if rules.fail_on_unknown && self.earlier_uncleared().next().is_some() {
            return Break(Err(Verdict::UnknownOutcome.into()));
        }
        Continue(())
    }

    /// Looks for all of their servers at once. It is ready only if one is found.
    pub fn poll_found(&mut self, cx: &mut Context<'_>) -> Poll<Served> {
        for (at, attempt) in self.attempts.iter_mut().enumerate() {
            if let Poll::Ready(found) = attempt.poll_found(self.call, cx) {
                return Poll::Ready(self.recover(at, found));
            }
        }
        Poll::Pending
    }

    /// The attempt leaves the list, so that a server on its way to the caller cannot pass to recovery.
    fn recover(&mut self, at: usize, found: Found) -> Served {
        let attempt = self.attempts.remove(at);
        Served::Recovered(Box::new(Recovered {
            attempt: attempt.record,
            is_from_earlier_call: attempt.is_from_earlier_call,
            found,
        }))
    }

    /// Also tells the key which attempts have been cleared, so that the next retry need not look again.
    pub fn stop_looking(&mut self) {
        for attempt in &mut self.attempts {
            attempt.looking = None;
            if attempt.search.clears_for_good(attempt.allocates_until) {
                self.call.journal.update(attempt.latest_record());
            }
        }
    }

    /// Why an earlier call's attempt keeps this call from a cluster, if one does. `is_there` says
    /// whether an attempt's place may be that cluster.
    pub fn bars(&self, is_there: impl Fn(&Place) -> bool) -> Option<Verdict> {
        let attempt = (self.earlier_uncleared()).find(|attempt| is_there(&attempt.record.place))?;
        Some(match attempt.search.tally().failures_in_a_row {
            0 => Verdict::EarlierCallInDoubt,
            _ => Verdict::Failed,
        })
    }

    pub fn reports(&self) -> impl Iterator<Item = ClusterReport> {
        self.earlier_uncleared().map(|attempt| ClusterReport {
            cluster: attempt.record.place.cluster.clone(),
            outcome: "unknown",
            message: "an earlier call with this key may have allocated here".into(),
        })
    }

    fn earlier_uncleared(&self) -> impl Iterator<Item = &EndedAttempt<'c>> {
        (self.attempts.iter())
            .filter(|attempt| attempt.is_from_earlier_call && !attempt.is_cleared())
    }
}

impl<'c> EndedAttempt<'c> {
    fn new(call: &Call<'_>, record: SentAttempt, is_from_earlier_call: bool) -> Self {
        let lookup = record.lookup(call.request.is_backfill());
        // A join must not be applied twice, and `fail` forbids a second server.
        let may_repeat = call.joins.is_none() && !call.rules.fail_on_unknown;
        Self {
            is_from_earlier_call,
            is_cleared_by_time: may_repeat && (record.untracked || !call.rules.stamped),
            allocates_until: Instant::now() + record.time_left_to_allocate(),
            search: Arc::new(Search::new(
                record.dated_stamp(),
                lookup,
                Purpose::EndedAttempt,
            )),
            looking: None,
            record,
        }
    }

    fn poll_found(&mut self, call: &'c Call<'c>, cx: &mut Context<'_>) -> Poll<Found> {
        let looking = self.looking.take().unwrap_or_else(|| {
            let looking = self.look(call, |_, _| true);
            Box::pin(async {
                match looking.await {
                    Some(found) => found,
                    None => pending().await,
                }
            })
        });
        self.looking.insert(looking).poll_unpin(cx)
    }

    /// Looks until the attempt is cleared, or `goes_on` refuses the time of the next lookup.
    fn look<F: Fn(Instant, &Tally) -> bool>(
        &self,
        call: &'c Call<'c>,
        goes_on: F,
    ) -> impl Future<Output = Option<Found>> + use<'c, F> {
        // The first lookup for this call's own attempt is delayed. That attempt has just made its own
        // lookups, or has met contention and is being sent again.
        let pause = if self.is_from_earlier_call {
            Duration::ZERO
        } else {
            TWO_BATCHES
        };
        let usual = schedule::until_cleared(Instant::now() + pause, self.allocates_until);
        let is_of_use = call.rules.stamped && !self.record.untracked && !self.record.cleared;
        let (search, place) = (self.search.clone(), self.record.place.clone());
        async move {
            let schedule =
                |tally: &Tally| usual(tally).filter(|next| is_of_use && goes_on(*next, tally));
            search
                .run(|| call.gateway.upstreams.ways_to(&place), schedule)
                .await
        }
    }

    fn is_cleared(&self) -> bool {
        self.record.cleared
            || self.search.tally().clears_attempt(self.allocates_until)
            || self.is_cleared_by_time && Instant::now() >= self.allocates_until
    }

    /// The record, brought up to date. This call's lookups are counted only if they have cleared
    /// the attempt, because recovery skips as many lookups as the record counts.
    fn latest_record(&self) -> SentAttempt {
        let mut record = self.record.clone();
        if self.search.clears_for_good(self.allocates_until) {
            record.lookups += self.search.tally().made;
            record.cleared = true;
        }
        record
    }
}
