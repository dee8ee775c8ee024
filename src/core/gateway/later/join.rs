//! A join: an allocation for one known server, whose actions are applied whole or not at all.
//!
//! Its selector matches only while the actions fit, so a miss has three possible causes: the match
//! has ended, another request in Agones's batch hid the server, or the server is too full.

use std::{future::poll_fn, time::Instant};

use allocgate_api::{Failure, Handle, Request, Seats};
use tokio::time::sleep_until;

use super::{NO_ROUTE, Sought};
use crate::{
    gateway::{
        Caller, Success,
        call::{Call, Join},
        driver::Driver,
        options::Options,
    },
    idempotency::Ending,
    routing::absence::Misses,
};

/// A server is hidden far more often than it is full, and a lookup costs a batch. So a join is
/// sent this many times before a lookup asks which it is.
const MISSES_BEFORE_A_LOOKUP: u32 = 2;

impl<C: Caller> Call<'_, C> {
    /// An error is for the caller, who has had no answer yet.
    pub async fn join(
        &mut self,
        handle: &Handle,
        request: &Request,
        options: &Options<'_>,
    ) -> Result<(), Failure> {
        let sought = Sought::by_handle(handle, &self.gateway.upstreams);
        let result = self
            .send_until_sure(handle, &sought, request, options)
            .await;
        if result == Err(Failure::Ended) {
            self.gateway.keys.note_ended(sought.stamp).await;
            self.joined().turn.tell(Err(Failure::Ended));
        }
        self.release_key(Ending::NoServer).await;
        result
    }

    async fn send_until_sure(
        &mut self,
        handle: &Handle,
        sought: &Sought,
        request: &Request,
        options: &Options<'_>,
    ) -> Result<(), Failure> {
        let (gateway, deadline) = (self.gateway, options.deadline);
        let actions = request.decoded();
        Seats::check(&actions).map_err(Failure::BadRequest)?;
        let no_route = Failure::Unavailable(NO_ROUTE);
        let (route, is_certain) = sought.routes.first().cloned().ok_or(no_route.clone())?;
        let take_turn = async { Ok(gateway.later.turns.take(handle.stamp()).await) };
        let turn = self.while_wanted(deadline, take_turn).await?;
        let mut seen = turn.news().cloned().and_then(Result::ok);
        self.join = Some(Box::new(Join {
            handle: handle.clone(),
            route: route.clone(),
            turn,
            missed: 0,
        }));

        let seats_on = |seen: &Option<Success>| {
            let server = seen.as_ref().map(|seen| seen.server.decoded());
            (Seats::needed(&actions, server.as_ref()), server)
        };
        // An earlier call under the same key may have taken the last seats for these very players,
        // so its attempt must be looked for before the server is called full.
        let mut may_have_joined = self.earlier_attempts().next().is_some();
        let mut must_look = seen.is_none() && Seats::depend_on_capacity(&actions);
        if seats_on(&seen).0.shortfall.is_none() || may_have_joined {
            self.joined().turn.before_asking().await?;
        }
        let mut misses = Misses::default();
        loop {
            if must_look {
                let found = self.while_wanted(deadline, sought.find()).await?;
                self.joined().turn.tell(Ok(found.clone()));
                (seen, misses) = (Some(found), Misses::default());
            }
            let (seats, server) = seats_on(&seen);
            if let Some(why) = seats.shortfall.filter(|_| !may_have_joined) {
                return Err(Failure::DoesNotFit(why));
            }
            let (now, has_missed) = (Instant::now(), self.joined().missed > 0);
            if has_missed && now + route.cluster.pace.usual(now).unwrap_or_default() > deadline {
                return Err(too_late());
            }
            let guarded = request.guarded(&seats.selector, server.as_ref());
            if !Driver::new(self, &guarded, options, None).run().await {
                return Ok(());
            }
            may_have_joined = false;
            let Some(next_try) = misses.ask_again_at(Instant::now()) else {
                return Err(if is_certain { Failure::Ended } else { no_route });
            };
            must_look = request.has_actions() && misses.count() >= MISSES_BEFORE_A_LOOKUP;
            let pause = async {
                sleep_until(next_try.into()).await;
                Ok(())
            };
            self.while_wanted(deadline, pause).await?;
        }
    }

    fn joined(&mut self) -> &mut Join {
        self.join.as_mut().expect("the call has its turn")
    }

    /// Gives up on `work` at the deadline, or when the caller goes away.
    async fn while_wanted<T>(
        &mut self,
        deadline: Instant,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            result = work => result,
            () = poll_fn(|cx| self.caller.poll_gone(cx)) => Err(Failure::CallerGone),
            () = sleep_until(deadline.into()) => Err(too_late()),
        }
    }
}

fn too_late() -> Failure {
    Failure::Deadline("the deadline passed before this server could be joined; nothing was applied")
}
