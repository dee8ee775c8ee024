//! `allocgate-wait`: rounds of failover, with the call queueing for the clusters between them.
//!
//! When an answer is lost during a wait, the attempt makes its lookups as in any call, and then
//! goes to recovery. Under a key the call keeps looking for it instead. The call waits on at the other
//! clusters, and may ask that one again three seconds after the loss. Under
//! `--on-unknown-outcome=fail`, the call fails instead.

use std::ops::ControlFlow::{Break, Continue};

use allocgate_api::Failure;
use tokio::time::Instant;

use super::{
    Call, Flow,
    demand::Demand,
    failover::{Failover, Routed},
    or_stop,
    race::Race,
    waiter::{Stage, Waiter},
};
use crate::{gateway::wait_limit::WaitPermit, routing::Verdict};

pub async fn wait<'c>(
    call: &'c Call<'c>,
    race: &mut Race<'c>,
    demand: &mut Demand<'c>,
    permit: WaitPermit<'_>,
) -> Flow<Failure> {
    let mut failover = Failover::new(call, race, demand, Waiter::new(call));
    let search = async {
        or_stop(call.check_may_go_on())?;
        let routed = failover.next_round(None).await?;
        // Boxed, so that calls which the first round serves do not carry this large future.
        Box::pin(failover.further_rounds(call, routed, permit)).await
    };
    match search.await {
        Break(Err(failure)) if failure == Verdict::DeadlinePassed.into() => {
            let verdict = Box::pin(failover.verdict_at_the_deadline(call)).await?;
            Continue(verdict.into())
        }
        flow => flow,
    }
}

impl<'c> Failover<'_, 'c, Waiter<'c>> {
    async fn further_rounds(
        &mut self,
        call: &Call<'_>,
        mut routed: Option<Routed>,
        mut permit: WaitPermit<'_>,
    ) -> Flow<Failure> {
        loop {
            // Waiting cannot mend a request that every cluster has called invalid.
            let rejection =
                (routed.as_ref()).and_then(|it| self.waiting.rejected_by_all(&it.planned));
            if let Some(message) = rejection {
                self.waiting.leave_queues();
                self.await_slow_attempts().await?;
                return Continue(Failure::Invalid(message));
            }
            let now = Instant::now();
            let is_over = self.waiting.stage >= Stage::LastRound && now >= self.waiting.until;
            if is_over && self.waiting.has_seen_empty && !self.has_withdrawn_attempts() {
                return Continue(self.failure());
            }
            if is_over || !self.has_hope() {
                self.waiting.leave_queues();
                self.await_slow_attempts().await?;
                return Continue(self.failure());
            }

            permit.count_as_queueing();
            self.demand.waits();
            let (next_round_at, wake) = (self.waiting.enter_queues(now), self.waiting.wake.clone());
            if next_round_at > now {
                tokio::select! {
                    biased;
                    flow = self.await_any_end(next_round_at) => drop(flow?),
                    () = wake.notified() => {}
                }
            }
            or_stop(call.check_may_go_on())?;
            routed = self.next_round(routed).await?;
        }
    }

    async fn next_round(&mut self, previous: Option<Routed>) -> Flow<Option<Routed>> {
        let routed = self.plan(previous);
        let planned = routed.as_ref().map(|routed| &routed.planned);
        self.waiting.begin_round(planned, Instant::now());
        if !self.waiting.is_resting() {
            self.asked.clear();
            self.race.forget_outdated();
            if self.waiting.stage < Stage::Ending {
                self.verdict = Verdict::default();
            }
        }
        if let Some(routed) = &routed {
            self.round(routed).await?;
        }
        Continue(routed)
    }

    /// A call whose clusters are all down fails at once. One that has seen a cluster work sits out
    /// an outage.
    fn has_hope(&self) -> bool {
        self.waiting.has_more_to_ask()
            || self.final_verdict().is_worth_waiting()
            || self.race.running().next().is_some()
            || self.waiting.has_seen_outage_begin()
    }

    /// A call that has waited is told what the clusters last said, and not merely that time is up.
    async fn verdict_at_the_deadline(&mut self, call: &Call<'_>) -> Flow<Verdict> {
        let (has_seen_empty, has_queued) = (self.waiting.has_seen_empty, self.waiting.has_queued());
        let may_have_allocated = self
            .race
            .running()
            .any(|attempt| attempt.sent_at().is_some());
        // Recovery takes an attempt that is still running, so "no server" is true for the caller. In
        // the first round, though, that cluster has not had its say yet.
        let can_say_no_server = has_seen_empty && has_queued && !call.rules.fail_on_unknown;
        if !(has_seen_empty || has_queued) || may_have_allocated && !can_say_no_server {
            return Continue(Verdict::DeadlinePassed);
        }
        if self.has_withdrawn_attempts() {
            return Continue(Verdict::Withdrawn);
        }
        // There is no time to send anything, so this round only collects what the queues know.
        self.next_round(None).await?;
        let verdict = Some(self.final_verdict()).filter(Verdict::is_worth_waiting);
        Continue(verdict.unwrap_or(Verdict::DeadlinePassed))
    }
}
