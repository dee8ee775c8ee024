//! A call up to its search: admission, and what its idempotency key already answers.

use std::time::Instant;

use allocgate_api::{Failure, Handle, Request};
use http::HeaderValue;

use super::{
    Caller, Gateway, Incoming,
    call::{Call, Key},
    driver::Driver,
    options::{self, Options},
    reply::{Trail, replay},
};
use crate::{
    idempotency::{Begin, Ending},
    routing::timing::ANSWER,
};

impl Gateway {
    /// Answers the caller, then sees the call's attempts to their end. Must not be dropped early.
    pub async fn serve(&self, incoming: Incoming<'_>, caller: &mut impl Caller) {
        let Incoming {
            protocol,
            arrived,
            principal,
            headers,
            message,
        } = incoming;
        let unreadable =
            |_| Failure::BadRequest("the message is not a valid AllocationRequest".into());
        let request = message.and_then(|message| Request::parse(message).map_err(unreadable));
        let (request, joined) = match (request, options::handle(headers)) {
            (Ok(request), Ok(Some(handle))) => (Ok(request.joining(&handle)), Some(handle)),
            (request, handle) => (request.and_then(|request| handle.map(|_| request)), None),
        };
        let mut call = Call {
            gateway: self,
            caller,
            protocol,
            arrived,
            headers,
            principal,
            request: request.as_ref().ok(),
            trace: self.observer.trace(headers, arrived),
            request_id: options::request_id(headers),
            key: None,
            join: None,
        };
        let served = match &request {
            Ok(request) => call.run(request, joined.as_ref()).await,
            Err(failure) => Err(failure.clone()),
        };
        if let Err(failure) = served {
            call.refuse(failure, &Trail::default());
        }
    }
}

impl<C: Caller> Call<'_, C> {
    /// An error is for the caller, who has had no answer yet.
    async fn run(&mut self, request: &Request, joined: Option<&Handle>) -> Result<(), Failure> {
        let gateway = self.gateway;
        let mut options = Options::parse(self.headers, self.arrived, gateway)?;
        if joined.is_some() {
            // A join has its server already, so it ignores `allocgate-wait` and reports no cut wait.
            options.deny_wait(self.arrived + gateway.settings.total_timeout);
            options.wait_cut = None;
        }
        let permit = gateway.admission.admit(self.principal, request)?;
        if let Some(key) = options.key
            && Box::pin(self.answer_from_key(key, request, &options)).await?
        {
            return Ok(());
        }
        if let Some(handle) = joined {
            return Box::pin(self.join(handle, request, &options)).await;
        }
        let waiter = (options.wait.as_ref()).and_then(|_| gateway.waiters.admit(&permit));
        if options.wait.is_some() && waiter.is_none() {
            options.deny_wait(Instant::now() + gateway.settings.total_timeout);
        }
        Driver::new(self, request, &options, waiter).run().await;
        Ok(())
    }

    /// Takes the key, or answers with what an earlier call under it got. Returns whether it answered.
    async fn answer_from_key(
        &mut self,
        key: &HeaderValue,
        request: &Request,
        options: &Options<'_>,
    ) -> Result<bool, Failure> {
        let Gateway { keys, retries, .. } = self.gateway;
        let (scope, canonical) = (self.principal.key_scope(), request.canonical());
        let id = retries.hash((&scope, key.as_bytes()));
        let question = retries.hash((&canonical, options.placement_headers));
        let (gateway, arrived) = (self.gateway, self.arrived);
        // A duplicate shares the failure of the call that it waited behind, unless it would wait on.
        let shared = || {
            let wait_is_over = |wait: &options::WaitFor| wait.until <= Instant::now() + ANSWER;
            let may_share = options.wait.as_ref().is_none_or(wait_is_over);
            let (failure, trail) =
                may_share.then(|| retries.failure_since(arrived, id, question))??;
            let wait_cut = options.wait_cut.as_deref();
            Some((failure, Trail { wait_cut, ..trail }))
        };
        let is_cut_off = || options.is_long_wait() && gateway.is_shutting_down();
        let gives_up = || self.caller.is_gone() || is_cut_off() || shared().is_some();
        let deadline = options.deadline.into();
        let claim = match keys
            .begin(&scope, key.as_bytes(), &canonical, deadline, gives_up)
            .await
        {
            Ok(Begin::Claimed(claim)) => claim,
            Ok(Begin::Unguarded) => return Ok(false),
            Ok(Begin::Replay(answer)) => {
                self.reply(&replay(&answer), &Trail::default()).await;
                return Ok(true);
            }
            Err(_) if is_cut_off() => return Err(Failure::shutting_down()),
            Err(error) => {
                let (failure, trail) = shared().ok_or(error)?;
                self.refuse(failure, &trail);
                return Ok(true);
            }
        };
        let unclaimed = claim.stored().cloned();
        self.key = Some(Box::new(Key {
            claim,
            id,
            question,
        }));
        let ending = if let Some(answer) = unclaimed {
            let (success, trail) = (replay(&answer), Trail::default());
            let ending = self
                .hand_over_keyed(&success, answer, options.deadline, &trail)
                .await;
            if matches!(ending, Ending::Delivered) {
                self.count_recovered(&success);
            }
            ending
        } else if let Some((failure, trail)) = shared() {
            self.refuse(failure, &trail);
            Ending::NoServer
        } else {
            return Ok(false);
        };
        self.release_key(ending).await;
        Ok(true)
    }
}
