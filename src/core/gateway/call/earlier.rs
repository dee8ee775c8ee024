//! The attempts that earlier calls with the same idempotency key left in doubt.
//!
//! Their servers may exist, so a retry looks for them before it asks any cluster, and goes on
//! looking while it does. It stays away from such a cluster until lookups have cleared the attempt.

use std::{
    future::pending,
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use allocgate_api::ClusterReport;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use super::{Call, Flow, Served};
use crate::{
    lookup::{Found, Search, SentAttempt, Tally, schedule},
    routing::{Choice, Verdict, timing::hedge_time},
    upstream::Purpose,
};

pub struct Earlier<'c> {
    call: &'c Call<'c>,
    attempts: Vec<EarlierAttempt<'c>>,
}

struct EarlierAttempt<'c> {
    record: &'c SentAttempt,
    cluster: usize,
    allocates_until: Instant,
    search: Search,
}

/// An earlier call's attempt, and the server that a lookup has found for it.
pub struct Recovered {
    pub attempt: SentAttempt,
    pub found: Found,
}

impl<'c> Earlier<'c> {
    pub fn of(call: &'c Call<'c>) -> Self {
        let in_doubt = call
            .journal
            .earlier_attempts()
            .iter()
            .filter(|record| !record.cleared);
        let attempts = in_doubt.map(|record| EarlierAttempt {
            record,
            cluster: Choice::cluster_named(&record.place.cluster),
            allocates_until: Instant::now() + record.time_left_to_allocate(),
            search: Search::new(
                record.stamp,
                record.lookup(call.request.is_backfill()),
                Purpose::EndedAttempt,
            ),
        });
        Self {
            call,
            attempts: attempts.collect(),
        }
    }

    /// The lookups that come before any new attempt. They take as long as for a lost answer.
    pub async fn look_first(&self) -> Flow {
        match self.attempts.is_empty() {
            true => Continue(()),
            false => Box::pin(self.look_for_a_while()).await,
        }
    }

    async fn look_for_a_while(&self) -> Flow {
        let (now, Call { rules, options, .. }) = (Instant::now(), self.call);
        let until = (now + rules.search_time()).min(match rules.fail_on_unknown {
            true => options.deadline,
            false => hedge_time(now, options.deadline, Duration::MAX),
        });
        let goes_on = |next: Instant, tally: &Tally| next < until && tally.failure().is_none();
        if let Ok(Some(served)) = timeout_at(until, self.look(goes_on)).await {
            return Break(Ok(served));
        }
        if Instant::now() >= options.deadline {
            return Break(Err(Verdict::DeadlinePassed.into()));
        }
        if rules.fail_on_unknown && self.in_doubt().next().is_some() {
            return Break(Err(Verdict::UnknownOutcome.into()));
        }
        Continue(())
    }

    /// Returns only if one of the servers is found.
    pub async fn keep_looking(&self) -> Served {
        if !self.attempts.is_empty()
            && let Some(served) = Box::pin(self.look(|_, _| true)).await
        {
            return served;
        }
        pending().await
    }

    /// Looks for all of them at once, and for each while `goes_on` allows its next lookup.
    async fn look(&self, goes_on: impl Fn(Instant, &Tally) -> bool) -> Option<Served> {
        let (usual, goes_on) = (&schedule::while_in_doubt(Instant::now()), &goes_on);
        let mut searches = FuturesUnordered::new();
        for attempt in &self.attempts {
            let schedule = move |tally: &Tally| {
                let is_pointless = !self.call.rules.stamped
                    || attempt.record.untracked
                    || tally.clears_attempt(attempt.allocates_until);
                usual(tally).filter(|next| !is_pointless && goes_on(*next, tally))
            };
            searches.push(async move {
                (
                    attempt,
                    attempt
                        .search
                        .run(
                            || self.call.gateway.upstreams.ways_to(&attempt.record.place),
                            schedule,
                        )
                        .await,
                )
            });
        }
        loop {
            if let (attempt, Some(found)) = searches.next().await? {
                let attempt = attempt.record.clone();
                return Some(Served::EarlierCall(Box::new(Recovered { attempt, found })));
            }
        }
    }

    /// Why the call must stay away from this cluster, if it must.
    pub fn bars(&self, cluster: usize) -> Option<Verdict> {
        let attempt = self.in_doubt().find(|attempt| attempt.cluster == cluster)?;
        Some(match attempt.search.tally().failures_in_a_row {
            0 => Verdict::EarlierCallInDoubt,
            _ => Verdict::Failed,
        })
    }

    pub fn reports(&self) -> impl Iterator<Item = ClusterReport> {
        self.in_doubt().map(|attempt| ClusterReport {
            cluster: attempt.record.place.cluster.clone(),
            outcome: "unknown",
            message: "an earlier call with this key may have allocated here".into(),
        })
    }

    /// Tells the key which attempts have been cleared, so that the next retry need not look again.
    /// Other calls can hide a shared server from any number of lookups, so that one stays in doubt.
    pub fn note_cleared(&self) {
        for attempt in &self.attempts {
            if attempt.is_cleared() && !self.call.request.is_backfill() {
                self.call.journal.give_up(SentAttempt {
                    lookups: attempt.record.lookups + attempt.search.tally().made,
                    cleared: true,
                    ..attempt.record.clone()
                });
            }
        }
    }

    fn in_doubt(&self) -> impl Iterator<Item = &EarlierAttempt<'c>> {
        self.attempts.iter().filter(|attempt| !attempt.is_cleared())
    }
}

impl EarlierAttempt<'_> {
    fn is_cleared(&self) -> bool {
        self.search.tally().clears_attempt(self.allocates_until)
    }
}
