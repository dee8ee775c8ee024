//! The search of a call that waits for capacity under `allocgate-wait`.

use std::{
    future::poll_fn,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::time::sleep_until;

use super::{Search, empty_key};
use crate::{
    gateway::{Caller, call::Stop},
    routing::Verdict,
};

const POLL_PAUSE: Duration = Duration::from_millis(200);
/// A waiting call starts no round that its deadline would cut short: that only leaks a server.
const ROUND_ALLOWANCE: Duration = Duration::from_millis(600);

impl<C: Caller> Search<'_, '_, C> {
    /// Repeats the round, in turn with the other waiting calls, while its verdict is "empty".
    pub(super) async fn wait_in_line(&mut self, end: Instant) -> Result<Verdict, Stop> {
        let (gateway, deadline) = (self.call.gateway, self.call.deadline);
        let routes = self
            .course
            .plan
            .choices()
            .map(|choice| self.course.route(choice.policy));
        let line = routes.fold(0u64, |sum, route| {
            sum.wrapping_add(empty_key(self.request, route))
        });
        // A retry that may own a server already does not queue behind calls that have none.
        let inherited = !self.call.attempts.all.is_empty();
        let permit = self.call.permit.as_ref();
        let Some(mut ticket) = permit.and_then(|permit| gateway.lines.join(line, permit)) else {
            return self.round().await;
        };
        let (mut asked, mut allowance, mut not_before) = (false, ROUND_ALLOWANCE, Instant::now());
        loop {
            let give_up = if inherited && !asked {
                not_before
            } else {
                end.min(deadline - allowance)
            };
            let turn = sleep_until(not_before.into()).then(|()| ticket.turn());
            let has_turn = self.unless_gone(turn, give_up).await?;
            // Without a fresh "empty" from the front of the line, a call must ask for itself.
            let must_ask = !asked && (inherited || !ticket.is_freshly_empty());
            if !must_ask && (!has_turn || Instant::now() > give_up) {
                drop(ticket);
                self.unless_gone(std::future::pending(), end.min(deadline))
                    .await?;
                return Ok(Verdict::Empty);
            }
            let (started, was_empty) = (Instant::now(), asked || ticket.is_freshly_empty());
            if asked {
                self.machine.ask_again();
            }
            match self.round().await? {
                Verdict::Empty => ticket.found_empty(),
                // "No server" outranks these, and a later round may do better.
                Verdict::Contention | Verdict::Unreachable if was_empty => {}
                Verdict::DeadlinePassed if was_empty && !gateway.settings.rules.fail_on_unknown => {
                    return Ok(Verdict::Empty);
                }
                verdict => {
                    ticket.got_server = verdict == Verdict::Allocated;
                    return Ok(verdict);
                }
            }
            (asked, not_before) = (true, Instant::now() + POLL_PAUSE);
            allowance = ROUND_ALLOWANCE.min(POLL_PAUSE + 2 * started.elapsed());
        }
    }

    /// Whether `ready` came before `until`.
    async fn unless_gone(
        &mut self,
        ready: impl Future<Output = ()>,
        until: Instant,
    ) -> Result<bool, Stop> {
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.call.caller.poll_gone(cx)) => Err(Stop::CallerGone),
            () = ready => Ok(true),
            () = sleep_until(until.into()) => Ok(false),
        }
    }
}
