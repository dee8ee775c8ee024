//! A server's later life: finding it and releasing it, by its handle or its key.
//!
//! - The match label stays for the whole match, and a find or a join selects by it. A release
//!   selects by the attempt label, which every later call overwrites: so it cannot reach a server
//!   that another call has had.
//! - A release is acknowledged only once the server is labelled or recovery has it, and its key
//!   no longer replays it. Nor does the key of a server that has been called ended.

mod join;
mod sought;

use std::time::{Duration, Instant, SystemTime};

use allocgate_api::{CODE_NAMES, Failure, Handle};
use allocgate_config::auth::Principal;
use allocgate_telemetry::{label_enum, register};
use http::HeaderMap;
use prometheus::{IntCounterVec, Opts, Registry};
use tokio::time::timeout_at;
use tonic::Code;

use self::sought::{NO_ROUTE, Sought};
use super::{
    Gateway, Success,
    admission::Permit,
    options::{self, Options},
    turns::Turns,
};
use crate::{
    idempotency::{Held, by_deadline, key_id},
    recovery::Doubt,
    routing::Evidence,
};

/// Past this, a release is left to recovery. It is time enough to be sure that a match has ended.
const RELEASE_PATIENCE: Duration = Duration::from_secs(7);

label_enum! {
    Operation {
        Find = "find",
        Release = "release",
    }
}

pub struct Later {
    turns: Turns,
    calls: IntCounterVec,
}

/// A find or a release, as the edge hands it over.
pub struct Inquiry<'a> {
    pub arrived: Instant,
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

impl Later {
    pub fn new(registry: &Registry) -> Self {
        let calls = Opts::new(
            "allocgate_handle_calls_total",
            "Finds and releases answered.",
        );
        let calls = register(registry, IntCounterVec::new(calls, &["operation", "code"]));
        for operation in Operation::ALL {
            for code in [Code::Ok, Code::NotFound, Code::Unavailable] {
                calls.with_label_values(&[operation.as_str(), CODE_NAMES[code as usize]]);
            }
        }
        Self {
            turns: Turns::default(),
            calls,
        }
    }
}

impl Gateway {
    /// May be dropped at any point.
    pub async fn find(&self, inquiry: &Inquiry<'_>) -> Result<Success, Failure> {
        let (subject, deadline, _permit) = self.admit_inquiry(inquiry)?;
        let find = async {
            match &subject {
                Subject::Handle(handle) => {
                    let sought = Sought::by_handle(handle, &self.upstreams);
                    self.look_for(&sought, inquiry.principal).await
                }
                Subject::Key(id) => self.find_by_key(id, inquiry.principal).await,
            }
        };
        let late = Failure::Deadline(
            "the deadline passed before the server was found or known to have ended",
        );
        timeout_at(deadline.into(), find).await.unwrap_or(Err(late))
    }

    pub async fn release(&self, inquiry: &Inquiry<'_>) -> Result<(), Failure> {
        let (subject, deadline, _permit) = self.admit_inquiry(inquiry)?;
        let (sought, key) = match subject {
            Subject::Handle(handle) => (Sought::by_handle(&handle, &self.upstreams), handle.key()),
            Subject::Key(id) => match by_deadline(deadline.into(), self.keys.cancel(&id)).await? {
                Held::Nothing => return Err(Failure::KeyHoldsNothing),
                Held::Attempts => return Ok(()),
                Held::Server(answer) => {
                    let attempt = answer.attempt.filter(Doubt::can_be_labelled);
                    (
                        self.sought_for(attempt.as_ref(), inquiry.principal)?,
                        Some(id),
                    )
                }
            },
        };
        let result = self.give_back(&sought, inquiry, deadline).await;
        if let (Some(id), Ok(()) | Err(Failure::Ended)) = (key, &result) {
            let forgotten = self.keys.forget(&id, sought.stamp).await;
            forgotten.map_err(|_| Failure::busy("the server is released, but its idempotency key could not be freed; repeat the release"))?;
        }
        result
    }

    pub fn count_inquiry(&self, operation: Operation, failure: Option<&Failure>) {
        let status = failure.map(|failure| self.settings.statuses.status(failure.clone()));
        let code = status.map_or(Code::Ok, |status| status.codes.grpc);
        let labels = [operation.as_str(), CODE_NAMES[code as usize]];
        self.later.calls.with_label_values(&labels).inc();
    }

    fn admit_inquiry(
        &self,
        inquiry: &Inquiry<'_>,
    ) -> Result<(Subject, Instant, Permit<'_>), Failure> {
        let options = Options::parse(inquiry.headers, inquiry.arrived, self)?;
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
    fn sought_for(
        &self,
        attempt: Option<&Doubt>,
        principal: &Principal,
    ) -> Result<Sought, Failure> {
        let attempt = attempt
            .filter(|attempt| !attempt.untracked)
            .ok_or(Failure::MayBeShared)?;
        let namespace = attempt.handle.as_ref().map(Handle::namespace);
        self.admission.recheck(principal, namespace)?;
        Ok(Sought::by_attempt(attempt, &self.upstreams))
    }

    async fn find_by_key(&self, id: &str, principal: &Principal) -> Result<Success, Failure> {
        loop {
            let answer = match self.keys.settled(id).await? {
                Held::Nothing => return Err(Failure::KeyHoldsNothing),
                Held::Attempts => {
                    return Err(Failure::busy(
                        "a call with this idempotency-key may have allocated a server; repeat that call to find out",
                    ));
                }
                Held::Server(answer) => answer,
            };
            let sought = self.sought_for(answer.attempt.as_ref(), principal)?;
            let found = self.look_for(&sought, principal).await?;
            // The first call may have hung up, and then its key would label the server.
            if self.keys.hand_over(id, &answer).await? {
                return Ok(found);
            }
        }
    }

    /// The caller may lose its rights while the find waits for its turn or for the cluster.
    async fn look_for(&self, sought: &Sought, principal: &Principal) -> Result<Success, Failure> {
        let found = self.look_in_turn(sought).await;
        let namespace = sought.handle.as_ref().map(Handle::namespace);
        self.admission.recheck(principal, namespace).and(found)
    }

    async fn look_in_turn(&self, sought: &Sought) -> Result<Success, Failure> {
        let mut turn = self.later.turns.take(sought.stamp).await;
        if let Some(news) = turn.news() {
            return news.clone();
        }
        turn.before_asking().await?;
        let found = sought.find().await;
        if matches!(found, Err(Failure::Ended)) {
            self.keys.note_ended(sought.stamp).await;
        }
        turn.tell(found.clone());
        found
    }

    async fn give_back(
        &self,
        sought: &Sought,
        inquiry: &Inquiry<'_>,
        deadline: Instant,
    ) -> Result<(), Failure> {
        // Recovery believes a miss on this route, so a certain one is best even while it is down.
        let (route, _) = (sought.routes.iter())
            .min_by_key(|(_, is_certain)| !is_certain)
            .ok_or_else(|| Failure::busy(NO_ROUTE))?;
        let at_once = async {
            let mut turn = self.later.turns.take(sought.stamp).await;
            turn.before_asking().await?;
            let released = sought.release().await;
            if released == Err(Failure::Ended) {
                self.keys.note_ended(sought.stamp).await;
            }
            if matches!(released, Ok(()) | Err(Failure::Ended)) {
                turn.tell(Err(Failure::Ended));
            }
            released
        };
        let patience = deadline.min(inquiry.arrived + RELEASE_PATIENCE);
        let is_deferred = match timeout_at(patience.into(), at_once).await {
            Ok(Err(Failure::Busy { .. })) | Err(_) => true,
            Ok(released) => released.map(|()| false)?,
        };
        let request_id = options::request_id_text(&options::request_id(inquiry.headers));
        let doubt = || Doubt {
            stamp: sought.stamp,
            place: route.place.clone(),
            backfill: false,
            untracked: false,
            sent_at: SystemTime::now(),
            evidence: Evidence::Server,
            lookups: 0,
            cleared: false,
            request_id: request_id.clone(),
            handle: None,
            backfilled: None,
        };
        if is_deferred && !self.recovery.submit_durably(doubt()).await {
            return Err(Failure::busy(
                "the server's cluster cannot be asked, and the recovery queue is full",
            ));
        }
        let (stamp, cluster, caller) = (
            sought.stamp.to_string(),
            &route.place.cluster,
            inquiry.principal.name(),
        );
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
