//! Sends lookups, within limits that keep them from crowding out attempts or each other.

use std::{collections::BTreeMap, iter::once, sync::Arc, time::Duration};

use allocgate_api::{DatedStamp, Lookup, headers};
use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use scopeguard::{ScopeGuard, guard};
use tokio::{
    sync::{Semaphore, SemaphorePermit, oneshot},
    time::{Instant, timeout},
};

use super::{Method, Peer, Place, Route, Stream, failures::Access, outcome};
use crate::routing::{Evidence, Outcome, timing::BURST_ANSWER};

/// This many in each batch are about what an allocator can serve.
const MAX_IN_FLIGHT: usize = 128;
const MAX_FINDS_IN_A_LOOKUP: usize = 100;

/// Whom a lookup is for, which decides what it has to wait behind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A running attempt. The lookup goes under that attempt's in-flight permit.
    RunningAttempt,
    /// An attempt that has ended, and whose server would leak.
    EndedAttempt,
    /// A caller's find, join or release. Callers can ask for any number of these.
    Caller,
}

/// How a lookup ended.
#[derive(Clone)]
pub struct Looked {
    pub outcome: Outcome,
    /// An agent answered, so a miss means that the server is not there.
    pub is_exact: bool,
}

impl Looked {
    fn with(&self, outcome: Outcome) -> Self {
        Self { outcome, ..*self }
    }
}

/// One cluster's lookups. They get half of its `allocgate.dev/max-in-flight` at most.
pub(super) struct Lookups {
    limit: usize,
    all: Semaphore,
    /// Callers' lookups queue here first. So however many there are, a lookup for an ended attempt
    /// waits behind one batch of them at most.
    callers: Semaphore,
    /// The finds that are queueing for `callers`, under random numbers. A lookup gives one server at
    /// most, so finds of live matches that came together must not all be put in one.
    finds: Mutex<BTreeMap<u64, QueuedFind>>,
    /// A *blind* join is sent before any lookup has seen its server, so its match may have ended.
    /// Such joins get a quarter of `allocgate.dev/max-in-flight`.
    blind_joins: Semaphore,
}

/// Which label to select by, and its value.
type Find = (Lookup, DatedStamp);

struct QueuedFind {
    wanted: Find,
    place: Place,
    /// A find that puts this one in its batch sends the channel on which the outcome will come.
    batched: oneshot::Sender<oneshot::Receiver<Looked>>,
}

impl Lookups {
    pub(super) fn new(max_in_flight: Option<u32>) -> Arc<Self> {
        let half = max_in_flight.map_or(usize::MAX, |all| all as usize / 2);
        let limit = half.clamp(1, MAX_IN_FLIGHT);
        let quarter = max_in_flight.map_or(Semaphore::MAX_PERMITS, |all| all.div_ceil(4) as usize);
        Arc::new(Self {
            limit,
            all: Semaphore::new(limit),
            callers: Semaphore::new(limit),
            finds: Mutex::default(),
            blind_joins: Semaphore::new(quarter),
        })
    }

    /// Takes this find out of the queue, and with it an even share of the others. `None` if this
    /// find is in another's batch already.
    fn take_batch(&self, own: u64) -> Option<Vec<(Find, oneshot::Sender<Looked>)>> {
        let mut finds = self.finds.lock();
        let own = finds.remove(&own)?;
        let share = (finds.len() / self.limit).min(MAX_FINDS_IN_A_LOOKUP - 1);
        // Those that have given up are cleared out on the way.
        let others = finds.extract_if(.., |_, find| {
            find.place == own.place || find.batched.is_closed()
        });
        let still_waiting = others.filter_map(|(_, find)| {
            let (tell, told) = oneshot::channel();
            find.batched.send(told).ok().map(|()| (find.wanted, tell))
        });
        Some(still_waiting.take(share).collect())
    }
}

impl Route {
    /// The right to send a join without first looking whether its match still exists.
    pub fn try_blind_join(&self) -> Option<SemaphorePermit<'_>> {
        self.lookups.blind_joins.try_acquire().ok()
    }

    /// A lookup is no attempt, so no breaker or metric sees it. Its time limit starts once the
    /// lookups ahead of it have gone.
    pub async fn look_up(
        &self,
        lookup: Lookup,
        stamp: DatedStamp,
        purpose: Purpose,
        time_limit: Duration,
    ) -> Looked {
        let _as_a_caller = match (purpose, lookup) {
            (Purpose::Caller, Lookup::FindMatch) => {
                return self.find_together((lookup, stamp), time_limit).await;
            }
            // Each release writes its own stamp on the server, so two cannot share a request. One
            // that would have to queue shares a find first, and is sent only if its server is there.
            (Purpose::Caller, Lookup::MarkOrphaned) => match self.lookups.callers.try_acquire() {
                Ok(permit) => Some(permit),
                Err(_) => match self.find_together((Lookup::Find, stamp), time_limit).await {
                    Looked {
                        outcome: Outcome::Allocated(_),
                        ..
                    } => None,
                    not_found => return not_found,
                },
            },
            (Purpose::Caller, _) => self.lookups.callers.acquire().await.ok(),
            _ => None,
        };
        let access = match lookup {
            Lookup::MarkOrphaned => Access::Write,
            _ => Access::Read,
        };
        let frame = lookup.frame(&self.place.namespace, stamp);
        self.send_lookup(frame, access, purpose, time_limit).await
    }

    /// It takes ten misses to show that a match has ended, so a crowd of such finds could keep the
    /// cluster busy for minutes. Finds that have to queue therefore share a lookup, which has one
    /// selector for each. Agones tries those in order, and gives the first server that it finds.
    async fn find_together(&self, wanted: Find, time_limit: Duration) -> Looked {
        loop {
            let (batched, mut shared_lookup) = oneshot::channel();
            let (number, place) = (fastrand::u64(..), self.place.clone());
            (self.lookups.finds.lock()).insert(
                number,
                QueuedFind {
                    wanted,
                    place,
                    batched,
                },
            );
            let outcome = tokio::select! {
                biased;
                outcome = &mut shared_lookup => outcome,
                _permit = self.lookups.callers.acquire() => match self.lookups.take_batch(number) {
                    Some(others) => return self.find_with(wanted, others, time_limit).await,
                    None => shared_lookup.await,
                },
            };
            // Without an outcome, the shared lookup showed nothing about this match.
            if let Ok(outcome) = outcome
                && let Ok(outcome) = outcome.await
            {
                return outcome;
            }
        }
    }

    async fn find_with(
        &self,
        own: Find,
        others: Vec<(Find, oneshot::Sender<Looked>)>,
        time_limit: Duration,
    ) -> Looked {
        let all = Vec::from_iter(once(own).chain(others.iter().map(|(wanted, _)| *wanted)));
        let frame = Lookup::shared_frame(&self.place.namespace, &all);
        let looked = (self.send_lookup(frame, Access::Read, Purpose::Caller, time_limit)).await;
        let Outcome::Allocated(server) = &looked.outcome else {
            for (_, tell) in others {
                let _ = tell.send(looked.clone());
            }
            return looked;
        };
        let is_found = |(_, wanted): Find| server.match_stamp() == Some(wanted.stamp);
        if others.is_empty() || is_found(own) {
            return looked;
        }
        let Some(hit) = others.iter().position(|(wanted, _)| is_found(*wanted)) else {
            return looked.with(Outcome::Refused(
                "the answer does not say which match it is for".into(),
            ));
        };
        // The selectors before the hit have missed, and those after it were not tried.
        for (at, (_, tell)) in others.into_iter().take(hit + 1).enumerate() {
            let _ = tell.send(if at == hit {
                looked.clone()
            } else {
                looked.with(Outcome::Empty)
            });
        }
        looked.with(Outcome::Empty)
    }

    async fn send_lookup(
        &self,
        frame: Bytes,
        access: Access,
        purpose: Purpose,
        time_limit: Duration,
    ) -> Looked {
        let needs_a_permit = purpose != Purpose::RunningAttempt;
        let _as_a_lookup = match needs_a_permit {
            true => self.lookups.all.acquire().await.ok(),
            false => None,
        };
        let ask = async {
            let _permit = match self.max_in_flight {
                Some(limit) if needs_a_permit => Some(self.cluster.permit(limit).await),
                _ => None,
            };
            self.exchange(frame, access).await
        };
        let outcome = match timeout(time_limit, ask).await {
            Ok(Ok(looked)) => return looked,
            Ok(Err(why)) => Outcome::Unreachable(why),
            Err(_) => Outcome::Unknown(Evidence::Silence, "no answer in time".into()),
        };
        Looked {
            outcome,
            is_exact: false,
        }
    }

    /// The route has failed unless the lookup gets a usable answer, so also if it is dropped.
    async fn exchange(&self, frame: Bytes, access: Access) -> Result<Looked, String> {
        let sent_at = Instant::now();
        let count_as_failure = guard((), |()| self.failures.failed(access, sent_at));
        let allocator = self
            .without_ejected()
            .map_or_else(|| self.allocator.clone(), Ok)?;
        let Stream { address, send } = allocator.connect().await?;
        let headers = HeaderMap::from_iter([(headers::VIA.clone(), self.via.clone())]);
        let mut reply = send(Method::Allocate, headers, frame);
        let reply = match timeout(BURST_ANSWER, &mut reply).await {
            Ok(reply) => reply,
            // Other lookups need not wait for this one's time limit to learn that the route hangs. It
            // may yet answer, so this is not taken for a failed write.
            Err(_) => {
                self.failures.failed(Access::Read, sent_at);
                reply.await
            }
        };

        let is_exact = reply.is_from(Peer::Agent);
        let is_its_fault = reply.may_be_its_fault();
        let outcome = outcome::of_reply(reply, self.source(&address));
        if outcome.is_healthy() {
            // This disarms the guard.
            ScopeGuard::into_inner(count_as_failure);
            match outcome {
                Outcome::Allocated(_) => self.failures.got_a_server(access, Instant::now()),
                _ => self.failures.got_an_answer(),
            }
            if let Outcome::Contention {
                may_have_allocated: true,
            } = outcome
            {
                self.failures.could_not_write(sent_at);
            }
        } else if is_its_fault {
            self.eject(&address, outcome.message());
        }
        Ok(Looked { outcome, is_exact })
    }
}
