//! A join: an allocation for one known server, whose actions are applied whole or not at all.
//!
//! Its selector matches only while the actions fit. So a miss has three possible causes: the match
//! has ended, another request in Agones's batch hid the server, or the server is too full. An agent
//! hides no server, so there one lookup tells which it is.

use std::{
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use allocgate_api::{Failure, Handle, Request, Seats, Server};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Call, Flow,
    attempt::Budget,
    or_stop,
    race::{Race, resend_pause},
    target::Target,
};
use crate::{
    gateway::handles::{Match, ServerLock},
    lookup::{Found, MISSES_BEFORE_RESYNC, NO_ROUTE, Tally, schedule},
    routing::{Outcome, Verdict, timing::hedge_time},
};

/// A server is hidden far more often than it is full, and a lookup costs a batch. So a join is
/// sent this many times before a lookup asks which it is.
const MISSES_BEFORE_A_LOOKUP: usize = 2;
/// A lookup that hits hides the server for the rest of its batch, which a busy allocator drags out.
/// Another lookup too soon would only hide it again.
const MISSES_AFTER_A_LOOKUP: usize = 6;
const PAUSE_AFTER_A_RACE: Duration = Duration::from_millis(50);
const TOO_LATE: Failure = Failure::Deadline(
    "the deadline passed before this server could be joined; nothing was applied",
);

pub async fn join<'c>(call: &'c Call<'c>, handle: &Handle, race: &mut Race<'c>) -> Flow<Failure> {
    let mut wanted = Match::by_handle(handle, &call.gateway.upstreams);
    if wanted.ways.is_empty() {
        return Break(Err(Failure::Unavailable(NO_ROUTE)));
    }
    // A join that depends on the capacity matches only an unchanged server, so two at once make each
    // other miss. They run one at a time, even behind an agent.
    let takes_turns = Seats::depend_on_capacity(&call.request.decoded());
    let lock =
        call.gateway
            .lock_server(&mut wanted, takes_turns, call.permit, call.options.deadline);
    let mut lock = unless_too_late(call, lock).await?;

    let flow = send_until_sure(call, &mut wanted, &mut lock, race).await;
    let learnt = match &flow {
        Break(Ok(served)) => Ok(Found {
            server: served.server().clone(),
            route: served.route().clone(),
        }),
        Break(Err(Failure::Ended)) => Err(Failure::Ended),
        _ => return flow,
    };
    let _ = timeout_at(
        call.options.deadline,
        lock.share(learnt, &call.gateway.keys),
    )
    .await;
    flow
}

async fn send_until_sure<'c>(
    call: &'c Call<'c>,
    wanted: &mut Match,
    lock: &mut ServerLock,
    race: &mut Race<'c>,
) -> Flow<Failure> {
    // A key is tied to its request, so all its attempts were for this server.
    let barred = |race: &Race<'_>| race.in_doubt.bars(|_| true);
    // An earlier call under the same key may have taken the last seats for these very players, so
    // its attempt must be looked for before the server is called full.
    if barred(race).is_some() {
        unless_too_late(call, lock.before_asking()).await?;
    }
    race.in_doubt.look_first().await?;
    if let Some(verdict) = barred(race) {
        return Continue(verdict.into());
    }

    let mut seen = None;
    if let Some(Ok(found)) = lock.shared() {
        wanted.prefer(found);
        seen = Some(found.server.clone());
    }
    let mut must_look = seen.is_none() && Seats::depend_on_capacity(&call.request.decoded());
    // A join that is already known not to fit is refused without waiting.
    if guarded(call.request, seen.as_ref()).is_ok() {
        unless_too_late(call, lock.before_asking()).await?;
    }
    let (mut tally, mut misses_before_a_lookup) = (Tally::default(), MISSES_BEFORE_A_LOOKUP);
    loop {
        let first = wanted.ways[0].clone();
        // A join whose answer is lost at the wrong cluster could never be cleared.
        must_look |= seen.is_none() && !first.is_same_cluster;
        must_look |= !wanted.ways_to_try_before(&first.route).is_empty();
        // Joins of ended matches could fill the cluster's limit with attempts that only miss. Past
        // their share of it they look first, because lookups can share a request.
        let is_blind = seen.is_none() && !must_look;
        let permit = is_blind.then(|| first.route.try_blind_join()).flatten();
        if must_look || is_blind && permit.is_none() {
            let found = unless_too_late(call, wanted.find_for_join(call.options.deadline)).await?;
            wanted.prefer(&found);
            (seen, tally) = (Some(found.server.clone()), Tally::default());
            lock.share(Ok(found), &call.gateway.keys).await;
            misses_before_a_lookup = MISSES_AFTER_A_LOOKUP;
        }
        let way = wanted.ways[0].clone();
        let target = match guarded(call.request, seen.as_ref()) {
            Ok(request) => Target::direct(request, way.route.clone()),
            Err(does_not_fit) => return Continue(does_not_fit),
        };
        let began = Instant::now();
        let sent = send(call, &target, race);
        // A join without actions makes no lookup, because its own misses show that the match has ended.
        // So its last try needs the resync that a last lookup would have.
        let outcome = match tally.missing_since(MISSES_BEFORE_RESYNC) {
            Some(since) => Box::pin(way.route.with_resyncs(since, sent)).await,
            None => sent.await,
        };
        match outcome? {
            Outcome::Empty => tally.count_miss(&way, began),
            // Nothing was applied. The match's own endpoint may have been replaced since.
            Outcome::Unreachable(_) | Outcome::Refused(_) | Outcome::Returned(_)
                if wanted.ways.len() > 1 =>
            {
                wanted.ways.remove(0);
                continue;
            }
            outcome => return Continue(Verdict::of(&outcome).into()),
        }
        drop(permit);
        if way.route.is_agent() {
            // After a lookup, a miss means that others took the seats which it showed.
            if seen.is_some() {
                sleep_until((began + PAUSE_AFTER_A_RACE).min(call.options.deadline)).await;
            }
            must_look = true;
            continue;
        }
        match schedule::for_match(&tally) {
            Some(next) => sleep_until(next.min(call.options.deadline)).await,
            None if tally.shows_match_ended() => return Break(Err(wanted.why_not_found(&tally))),
            None => return Continue(Failure::Unavailable(NO_ROUTE)),
        }
        must_look = call.request.has_actions() && tally.misses_anywhere() >= misses_before_a_lookup;
    }
}

/// The join, with a selector that keeps its seats on the server as it was `seen`.
fn guarded(join: &Request, seen: Option<&Server>) -> Result<Request, Failure> {
    let (actions, state) = (join.decoded(), seen.map(Server::decoded));
    let mut seats = Seats::needed(&actions, state.as_ref());
    if let Some(why) = seats.shortfall {
        return Err(Failure::DoesNotFit(why));
    }
    if let Some(seen) = seen.filter(|_| Seats::depend_on_capacity(&actions)) {
        seats.only_while_unchanged(seen);
    }
    Ok(join.guarded(&seats.selector, state.as_ref()))
}

/// One attempt and its resends. There is no other cluster to hedge with, so each runs to its end.
async fn send(call: &Call<'_>, target: &Target, race: &mut Race<'_>) -> Flow<Outcome> {
    let deadline = call.options.deadline;
    let mut resends = 0;
    loop {
        let now = Instant::now();
        let usual = target
            .route
            .cluster
            .pace
            .usual(now)
            .filter(|_| race.made > 0);
        if now + usual.unwrap_or_default() >= deadline {
            return Break(Err(TOO_LATE));
        }
        let budget = Budget {
            connect_by: hedge_time(now, deadline, Duration::MAX),
            send_by: deadline,
            write_by: deadline,
            max_hedge_delay: Duration::MAX,
        };
        let attempt = race.start(target.clone(), budget, None, now);
        race.next_end(|| deadline).await?;
        let outcome = attempt.outcome().unwrap_or(&Outcome::TooLate);
        let Some(pause) = resend_pause(outcome, resends) else {
            return Continue(outcome.clone());
        };
        sleep(pause.min(deadline - Instant::now())).await;
        resends += 1;
    }
}

/// For a step that sends no attempt, and so can simply be dropped.
async fn unless_too_late<T>(
    call: &Call<'_>,
    step: impl Future<Output = Result<T, Failure>>,
) -> Flow<T> {
    or_stop(
        timeout_at(call.options.deadline, step)
            .await
            .unwrap_or(Err(TOO_LATE)),
    )
}
