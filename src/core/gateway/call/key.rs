//! How a call with an idempotency key begins: it takes the key, or answers with what an earlier
//! call under that key got.

use allocgate_api::{Failure, Request, Server};
use http::HeaderValue;
use tokio::time::Instant;

use super::{
    journal::{Journal, Key},
    reply::{Responder, Summary},
};
use crate::{
    gateway::{Caller, Success, admission::Permit, options::Options, wait_limit::no_room_to_wait},
    idempotency::{Answer, Begin, KeyError},
    routing::timing::ONE_BATCH,
    upstream::Cluster,
};

pub enum Start<'g> {
    /// The caller has had its answer.
    Answered,
    /// The journal has no key if the store is down and `--idempotency-fail-open` is set.
    Search(Journal<'g>),
}

/// A call that has a key, and has been admitted.
pub struct KeyedCall<'a> {
    pub key: &'a HeaderValue,
    pub request: &'a Request,
    pub options: &'a Options<'a>,
    pub permit: &'a Permit<'a>,
    pub has_wait_permit: bool,
}

/// While another call holds the key, this one waits behind it. That counts as waiting, so that
/// duplicates cannot fill the gateway. An error is for the caller, who has had no answer yet.
pub async fn take<'g>(
    call: KeyedCall<'_>,
    responder: &mut Responder<'g, impl Caller>,
) -> Result<Start<'g>, Failure> {
    // The second try finds the key free, unless the store could not note that the match has ended.
    for _ in 0..2 {
        if let Some(start) = try_to_take(&call, responder).await? {
            return Ok(start);
        }
    }
    Err(KeyError::StoreDown.into())
}

/// `None` if the key holds a server whose match has just been found to have ended.
async fn try_to_take<'g>(
    call: &KeyedCall<'_>,
    responder: &mut Responder<'g, impl Caller>,
) -> Result<Option<Start<'g>>, Failure> {
    let &KeyedCall { key, options, .. } = call;
    let envelope = responder.envelope;
    let (gateway, arrived) = (envelope.gateway, envelope.arrived);
    let (scope, canonical) = (envelope.principal.key_scope(), call.request.canonical());
    let retry_id = gateway.retries.id(
        (&scope, key.as_bytes()),
        (&canonical, options.placement_headers),
    );

    // A duplicate shares the failure of the call that it waited behind, unless it would wait longer.
    let shared_failure = || {
        let would_wait_on = options
            .wait
            .is_some_and(|wait| Instant::now() + ONE_BATCH < wait.until);
        let (failure, reports) = gateway
            .retries
            .failure_since(arrived, retry_id)
            .filter(|_| !would_wait_on)?;
        Some((failure, Summary::of_reports(reports, options)))
    };
    let mut may_wait = gateway.wait_limit.admit_on_first_need(call.permit);
    let mut refusal = None;
    let stops_waiting = || {
        if !call.has_wait_permit && !may_wait() {
            refusal = Some(no_room_to_wait());
        }
        if options.is_cut_off_by_shutdown(gateway) {
            refusal = Some(Failure::shutting_down());
        }
        refusal.is_some() || responder.is_gone() || shared_failure().is_some()
    };
    let begun = gateway
        .keys
        .begin(
            &scope,
            key.as_bytes(),
            &canonical,
            options.deadline,
            stops_waiting,
        )
        .await;
    drop(may_wait);

    let claim = match begun {
        Ok(Begin::Claimed(claim)) => claim,
        Ok(Begin::Unguarded) => return Ok(Some(Start::Search(Journal::without_key(gateway)))),
        Ok(Begin::Replay(answer)) => {
            if Box::pin(gateway.has_ended(&answer, options.deadline)).await {
                return Ok(None);
            }
            responder
                .hand_over(&replay(&answer), &Summary::default())
                .await;
            return Ok(Some(Start::Answered));
        }
        Err(error) => {
            let (failure, summary) = shared_failure().ok_or(refusal.unwrap_or(error.into()))?;
            responder.refuse(failure, &summary);
            return Ok(Some(Start::Answered));
        }
    };
    let unclaimed = claim.stored().cloned().map(Box::new);
    let first_came = options
        .wait
        .and_then(|_| gateway.retries.first_came(retry_id));
    let first_came = first_came.map_or(arrived, |earlier| earlier.min(arrived));
    let journal = Journal::with_key(
        gateway,
        Key {
            claim,
            retry_id,
            first_came,
        },
    );

    if let Some(answer) = unclaimed {
        if Box::pin(gateway.has_ended(&answer, options.deadline)).await {
            journal.close(None).await;
            return Ok(None);
        }
        // An earlier call got this server, and its caller had gone.
        let (success, summary) = (replay(&answer), Summary::of_stored_server(&answer.cluster));
        let undelivered = journal
            .hand_over(
                &success,
                || answer.clone(),
                &summary,
                options.deadline,
                responder,
            )
            .await;
        journal.close(undelivered).await;
    } else if let Some((failure, summary)) = shared_failure() {
        responder.refuse(failure, &summary);
        journal.close(None).await;
    } else {
        return Ok(Some(Start::Search(journal)));
    }
    Ok(Some(Start::Answered))
}

fn replay(answer: &Answer) -> Success {
    Success {
        server: Server::from_message(&answer.message),
        cluster: Cluster::header_for(&answer.cluster),
        replayed: true,
        handle: answer
            .attempt
            .as_ref()
            .and_then(|attempt| attempt.handle.clone()),
    }
}
