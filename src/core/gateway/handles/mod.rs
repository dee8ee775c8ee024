//! Finds and releases a server that was handed over, by its handle or its key.
//!
//! - The match label stays for the whole match, and a find or a join selects by it. A release
//!   selects by the attempt label, which every later call overwrites: so it cannot reach a server
//!   that another call has had.
//! - A release is acknowledged only once the server is labelled or recovery has it, and its key
//!   no longer replays it. Nor does the key of a server that has been called ended.

mod lock;
mod running_match;

use std::time::Duration;

use allocgate_api::{CODE_NAMES, Failure, Handle, Operation};
use allocgate_config::auth::Principal;
use allocgate_telemetry::register;
use http::HeaderMap;
use prometheus::{IntCounterVec, Opts, Registry};
use tokio::time::{Instant, timeout_at};
use tonic::Code;

use self::lock::ServerLocks;
pub use self::{lock::ServerLock, running_match::Match};
use super::{
    Gateway, Success,
    admission::Permit,
    options::{self, Options},
    wait_limit::no_room_to_wait,
};
use crate::{
    idempotency::{Answer, Held, KeyError, by_deadline, key_id},
    lookup::{Found, NO_ROUTE, Search, SentAttempt},
    routing::{
        Evidence,
        timing::{OVERDUE, hedge_time},
    },
    upstream::{Purpose, Way},
};

/// Past this, a release is left to recovery. It is time enough to be sure that a match has ended.
const RELEASE_TIME: Duration = Duration::from_secs(7);

pub struct Handles {
    locks: ServerLocks,
    calls: IntCounterVec,
}

/// A find or a release, as the edge hands it over.
pub struct Inquiry<'a> {
    pub arrived: std::time::Instant,
    pub principal: &'a Principal,
    pub headers: &'a HeaderMap,
    /// From the path or the message. Empty: the headers name the server.
    pub handle: &'a [u8],
}

enum Subject {
    Handle(Handle),
    /// The id of its record.
    Key(String),
}

impl Handles {
    pub fn new(registry: &Registry) -> Self {
        let calls = Opts::new(
            "allocgate_handle_calls_total",
            "Finds, releases and lists answered.",
        );
        let calls = register(registry, IntCounterVec::new(calls, &["operation", "code"]));
        for operation in [Operation::Find, Operation::Release, Operation::List] {
            for code in [Code::Ok, Code::NotFound, Code::Unavailable] {
                calls.with_label_values(&[operation.as_str(), CODE_NAMES[code as usize]]);
            }
        }
        Self {
            locks: ServerLocks::default(),
            calls,
        }
    }
}

impl Gateway {
    /// The future may be dropped at any point.
    pub async fn find(&self, inquiry: &Inquiry<'_>) -> Result<Success, Failure> {
        let (subject, deadline, permit) = self.admit_inquiry(inquiry)?;
        let find = async {
            match &subject {
                Subject::Handle(handle) => {
                    let wanted = Match::by_handle(handle, &self.upstreams);
                    let namespace = Some(handle.namespace());
                    self.look_for(wanted, inquiry.principal, namespace, &permit, deadline)
                        .await
                }
                Subject::Key(id) => {
                    self.find_by_key(id, inquiry.principal, &permit, deadline)
                        .await
                }
            }
        };
        let late = Failure::Deadline(
            "the deadline passed before the server was found or known to have ended",
        );
        timeout_at(deadline, find).await.unwrap_or(Err(late))
    }

    pub async fn release(&self, inquiry: &Inquiry<'_>) -> Result<(), Failure> {
        let (subject, deadline, permit) = self.admit_inquiry(inquiry)?;
        let (mut wanted, key) = match subject {
            Subject::Handle(handle) => (Match::by_handle(&handle, &self.upstreams), handle.key()),
            Subject::Key(id) => match by_deadline(deadline, self.keys.cancel(&id)).await? {
                Held::Nothing => return Err(Failure::KeyHoldsNothing),
                Held::Attempts => return Ok(()),
                Held::Server(answer) => {
                    let wanted = self.match_of(&answer, inquiry.principal)?;
                    if !answer.attempt.is_some_and(|it| it.can_be_labelled()) {
                        return Err(Failure::MayBeShared);
                    }
                    (wanted, Some(id))
                }
            },
        };
        let result = self
            .give_back(&mut wanted, inquiry, &permit, deadline)
            .await;
        if let (Some(id), Ok(()) | Err(Failure::Ended)) = (key, &result) {
            let forgotten = self.keys.forget(&id, wanted.stamp(), deadline).await;
            forgotten.map_err(|_| Failure::busy("the server is released, but its idempotency key could not be freed; repeat the release"))?;
        }
        result
    }

    pub fn count_inquiry(&self, operation: Operation, failure: Option<&Failure>) {
        let status = failure.map(|failure| self.settings.statuses.status(failure.clone()));
        let code = status.map_or(Code::Ok, |status| status.codes.grpc);
        let labels = [operation.as_str(), CODE_NAMES[code as usize]];
        self.handles.calls.with_label_values(&labels).inc();
    }

    fn admit_inquiry(
        &self,
        inquiry: &Inquiry<'_>,
    ) -> Result<(Subject, Instant, Permit<'_>), Failure> {
        let options = Options::parse(inquiry.headers, inquiry.arrived.into(), self, false)?;
        let handle = match inquiry.handle {
            [] => options::handle(inquiry.headers)?,
            text => Some(Handle::parse(text)?),
        };
        let permit = self
            .admission
            .admit_to(inquiry.principal, handle.as_ref().map(Handle::namespace))?;
        let subject = match (handle, options.key) {
            (Some(handle), _) => Subject::Handle(handle),
            (None, Some(key)) => {
                Subject::Key(key_id(&inquiry.principal.key_scope(), key.as_bytes())?)
            }
            (None, None) => {
                return Err(Failure::BadRequest(
                    "name the server by its handle, or by an idempotency-key header".into(),
                ));
            }
        };
        Ok((subject, options.deadline, permit))
    }

    /// The caller may have lost its right to the namespace since it used the key.
    fn match_of(&self, answer: &Answer, principal: &Principal) -> Result<Match, Failure> {
        self.admission.recheck(principal, answer.namespace())?;
        let attempt = (answer.attempt.as_ref())
            .filter(|attempt| !attempt.untracked)
            .ok_or(Failure::MayBeShared)?;
        Ok(Match::by_attempt(attempt, &self.upstreams))
    }

    async fn find_by_key(
        &self,
        id: &str,
        principal: &Principal,
        permit: &Permit<'_>,
        deadline: Instant,
    ) -> Result<Success, Failure> {
        loop {
            // Waiting behind the key's call counts as waiting, as it does for a duplicate.
            let may_wait = self.wait_limit.admit_on_first_need(permit);
            let held = match self.keys.settled(id, may_wait).await {
                Err(KeyError::StillRunning) => return Err(no_room_to_wait()),
                held => held?,
            };
            let answer = match held {
                Held::Nothing => return Err(Failure::KeyHoldsNothing),
                Held::Attempts => {
                    return Err(Failure::busy(
                        "a call with this idempotency-key may have allocated a server; repeat that call to find out",
                    ));
                }
                Held::Server(answer) => answer,
            };
            let wanted = self.match_of(&answer, principal)?;
            let found = self
                .look_for(wanted, principal, answer.namespace(), permit, deadline)
                .await?;
            // The first call may have hung up, and then its key would label the server.
            if self.keys.hand_over(id, &answer).await? {
                return Ok(found);
            }
        }
    }

    /// The caller may lose its rights while the find waits for the server's lock or for the cluster.
    async fn look_for(
        &self,
        mut wanted: Match,
        principal: &Principal,
        namespace: Option<&str>,
        permit: &Permit<'_>,
        deadline: Instant,
    ) -> Result<Success, Failure> {
        let found = self.look_under_lock(&mut wanted, permit, deadline).await;
        let found = self.admission.recheck(principal, namespace).and(found)?;
        Ok(Success {
            server: found.server,
            cluster: found.route.cluster.header.clone(),
            replayed: false,
            handle: wanted.handle().cloned(),
        })
    }

    /// Takes the server's lock, and leaves in `wanted` the ways to use under it.
    ///
    /// Waiting behind another call for the same server counts as waiting, so that calls for one
    /// server cannot fill the gateway. Behind an agent, only a call that `takes_turns` waits.
    pub(super) async fn lock_server(
        &self,
        wanted: &mut Match,
        takes_turns: bool,
        permit: &Permit<'_>,
        deadline: Instant,
    ) -> Result<ServerLock, Failure> {
        wanted.prefer_agent(deadline).await;
        let is_behind_agent = wanted.is_behind_agent;
        let locks = match is_behind_agent && !takes_turns {
            true => &ServerLocks::default(),
            false => &self.handles.locks,
        };
        let mut lock = locks
            .lock(wanted.stamp(), || self.wait_limit.admit(permit))
            .await?;
        lock.pauses = !is_behind_agent;
        if !is_behind_agent {
            wanted.choose_ways_again(&self.upstreams);
        }
        Ok(lock)
    }

    /// Checks a replay. Only an agent is asked, because there that is quick and writes nothing.
    /// If the match has ended, the keys are told. An agent that does not answer holds up no replay.
    pub(super) async fn has_ended(&self, answer: &Answer, deadline: Instant) -> bool {
        let attempt = answer.attempt.as_ref().filter(|attempt| !attempt.untracked);
        let Some((attempt, (wanted, lookup))) =
            attempt.and_then(|it| Some((it, it.lasting_stamp()?)))
        else {
            return false;
        };
        let mut ways = self.upstreams.ways_to(&attempt.place);
        // Until a health check says otherwise, a server that came from an agent is still behind one.
        ways.retain(|Way { route, .. }| {
            route.is_agent() || attempt.went_to_agent && route.is_unchecked()
        });
        let search = Search::new(wanted, lookup, Purpose::Caller);
        let _ = timeout_at(
            hedge_time(Instant::now(), deadline, OVERDUE),
            search.once_with_a_retry(&ways),
        )
        .await;
        let has_ended = search.tally().shows_match_ended();
        if has_ended {
            let _ = timeout_at(deadline, self.keys.note_match_ended(wanted.stamp)).await;
        }
        has_ended
    }

    async fn look_under_lock(
        &self,
        wanted: &mut Match,
        permit: &Permit<'_>,
        deadline: Instant,
    ) -> Result<Found, Failure> {
        let mut lock = self.lock_server(wanted, false, permit, deadline).await?;
        if let Some(learnt) = lock.shared() {
            return learnt.clone();
        }
        lock.before_asking().await?;
        let found = wanted.find().await;
        lock.share(found.clone(), &self.keys).await;
        found
    }

    async fn give_back(
        &self,
        wanted: &mut Match,
        inquiry: &Inquiry<'_>,
        permit: &Permit<'_>,
        deadline: Instant,
    ) -> Result<(), Failure> {
        let cluster = (wanted.ways.first())
            .map(|way| way.route.place.cluster.clone())
            .ok_or_else(|| Failure::busy(NO_ROUTE))?;
        let at_once = async {
            let mut lock = self.lock_server(wanted, false, permit, deadline).await?;
            lock.before_asking().await?;
            let released = wanted.release().await;
            match released {
                Ok(()) => lock.share_release(),
                Err(Failure::Ended) => lock.share(Err(Failure::Ended), &self.keys).await,
                Err(_) => {}
            }
            released
        };
        // The last tenth of the time is kept for the store, which must record the job and free the key.
        let arrived = Instant::from(inquiry.arrived);
        let patience = arrived + RELEASE_TIME.min((deadline - arrived) * 9 / 10);
        let is_deferred = match timeout_at(patience, at_once).await {
            Ok(Err(Failure::Busy { .. })) | Err(_) => true,
            Ok(released) => released.map(|()| false)?,
        };
        let request_id = options::request_id_text(&options::request_id(inquiry.headers));
        if is_deferred {
            // Recovery believes a miss, so it needs a route that surely leads to the match's cluster.
            let way = wanted.ways.iter().find(|way| way.is_same_cluster);
            let place = &way.ok_or_else(|| Failure::busy(NO_ROUTE))?.route.place;
            let job = SentAttempt {
                evidence: Evidence::Server,
                request_id: request_id.clone(),
                released: true,
                ..SentAttempt::new(wanted.stamp(), place.clone())
            };
            if !self.recovery.submit_durably(job, deadline).await {
                return Err(Failure::busy(
                    "the server's cluster cannot be asked, and the recovery queue is full",
                ));
            }
        }
        let (stamp, caller) = (wanted.stamp().to_string(), inquiry.principal.name());
        tracing::info!(
            stamp,
            cluster,
            caller,
            request_id,
            deferred = is_deferred,
            "released a server"
        );
        Ok(())
    }
}
