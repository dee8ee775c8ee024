//! The agent serves Agones's allocation API from inside one cluster, by the rules of the model.
//!
//! - It chooses servers from its [`View`], which a watch keeps up to date.
//! - A write names the version of the server that it was made from, so the API server refuses it if
//!   anyone else has written since. That is all that keeps several allocators apart.
//! - The view can lag. So a server that it shows is proved by a write or a read, and one that it
//!   lacks is called absent only after asking the API server.
//! - Every failure but [`Failure::Deadline`] means that nothing was allocated.
//!
//! To follow one allocation, read `allocate.rs`, `view/choose.rs`, `view/queue.rs` and `write.rs`.
//! Nothing here touches a socket: [`ApiServer`] stands for Kubernetes, or for the simulator.

mod allocate;
mod api_server;
mod events;
mod list;
mod lookup;
mod match_reads;
mod metrics;
mod receipts;
mod request;
mod running;
mod simulated;
#[cfg(test)]
mod tests;
mod view;
mod write;

use std::{sync::Arc, time::Duration};

use allocgate_api::{Failure, INVALID_REQUEST_STATUS, Status, StatusTable, pb, v1};
use prometheus::Registry;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tokio_util::task::TaskTracker;

pub use self::{
    api_server::{ApiServer, Event, Stored, WriteError},
    simulated::{SharedModel, SimulatedAgent},
    view::{Stale, View},
};
use self::{
    events::Events,
    match_reads::MatchReads,
    metrics::{Metrics, Operation},
    request::Request,
    running::RunningAttempts,
};

/// How many servers are written at once. Each write takes a connection to the API server.
const MAX_WRITES: usize = 64;
const MAX_READS: usize = 32;
/// No write begins for a call that has been here this long.
const CALL_TIME: Duration = allocgate_api::headers::LONGEST_WRITE_WITHIN;
/// The time limit for each request to the API server.
pub const REQUEST_TIME: Duration = Duration::from_secs(4);
/// The longest that a call can take, if its last write goes unanswered.
pub const LONGEST_CALL: Duration = Duration::from_secs(20);
const NO_ANSWER: &str = "the API server does not answer";

pub struct Agent {
    pub view: Arc<View>,
    api: Box<dyn ApiServer>,
    pub max_in_flight: usize,
    in_flight: Semaphore,
    writes: Semaphore,
    reads: Semaphore,
    running: RunningAttempts,
    match_reads: MatchReads,
    events: Events,
    /// The writes, reads and events that are under way. They outlive a caller who hangs up.
    tasks: TaskTracker,
    metrics: Metrics,
}

/// Why a call has no answer.
#[derive(Debug)]
pub struct Refusal {
    pub status: Status,
    /// The number for `grpc-status`. It differs from that of `status` for an invalid request, which
    /// Agones answers with a number that gRPC does not define.
    pub code: u32,
}

impl Agent {
    pub fn new(
        view: Arc<View>,
        api: impl ApiServer,
        max_in_flight: usize,
        registry: &Registry,
    ) -> Arc<Self> {
        let max_in_flight = max_in_flight.min(Semaphore::MAX_PERMITS);
        Arc::new(Self {
            metrics: Metrics::new(registry),
            view,
            api: Box::new(api),
            max_in_flight,
            in_flight: Semaphore::new(max_in_flight),
            writes: Semaphore::new(MAX_WRITES),
            reads: Semaphore::new(MAX_READS),
            running: RunningAttempts::default(),
            match_reads: MatchReads::default(),
            events: Events::default(),
            tasks: TaskTracker::new(),
        })
    }

    /// Answers an encoded `AllocationRequest`. Dropping the future cancels the call, unless its
    /// write has begun. So does the end of `write_within`, with [`Failure::Contention`].
    pub async fn serve(
        self: &Arc<Self>,
        message: &[u8],
        write_within: Option<Duration>,
    ) -> Result<pb::AllocationResponse, Refusal> {
        let arrived = Instant::now();
        let expires = arrived + write_within.map_or(CALL_TIME, |time| time.min(CALL_TIME));
        let (operation, result) = match self
            .admit()
            .and_then(|it| Ok((it, Request::read(message)?)))
        {
            Ok((_permit, Request::Lookup(lookup))) => {
                (Operation::Lookup, self.look_up(lookup).await)
            }
            Ok((_permit, Request::Allocation(allocation))) => (
                Operation::Allocate,
                self.allocate(allocation, expires).await,
            ),
            Err(failure) => (Operation::Allocate, Err(failure)),
        };
        self.count(operation, arrived, result)
    }

    /// Answers an encoded `ServersRequest`.
    pub async fn serve_list(&self, message: &[u8]) -> Result<v1::ServersResponse, Refusal> {
        let arrived = Instant::now();
        let result = async {
            let _permit = self.admit()?;
            self.list(message).await
        };
        self.count(Operation::List, arrived, result.await)
    }

    /// Brings the gauges up to date, before a scrape.
    pub fn update_metrics(&self) {
        self.metrics.show(&self.view);
    }

    pub fn in_flight(&self) -> usize {
        self.max_in_flight - self.in_flight.available_permits()
    }

    /// Waits for the writes and events of the calls so far.
    pub async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn admit(&self) -> Result<tokio::sync::SemaphorePermit<'_>, Failure> {
        let permit = self.in_flight.try_acquire();
        permit.map_err(|_| Failure::busy("the agent has too many calls in flight"))
    }

    fn count<T>(
        &self,
        operation: Operation,
        arrived: Instant,
        result: Result<T, Failure>,
    ) -> Result<T, Refusal> {
        let result = result.map_err(Refusal::from);
        let code = result
            .as_ref()
            .err()
            .map(|refusal| refusal.status.codes.grpc as usize);
        self.metrics
            .call(operation, code.unwrap_or(0), arrived.elapsed());
        result
    }

    /// Reads one server from the API server, and tells the view.
    async fn read(&self, known: &Stored) -> Result<Option<Arc<Stored>>, String> {
        let read = async {
            let _permit = self.reads.acquire().await;
            self.api
                .get(&known.server.namespace, &known.server.name)
                .await
        };
        let found = timeout(REQUEST_TIME, read).await;
        let found = found.map_err(|_| NO_ANSWER)??.map(Arc::new);
        match &found {
            Some(stored) => self.view.learn(stored.clone()),
            None => self.view.forget(known),
        }
        Ok(found)
    }

    /// Returns once the view shows every change that was made before this call.
    async fn catch_up(&self, namespace: &str) -> Result<(), Failure> {
        self.view.check_current(namespace)?;
        let caught_up = timeout(REQUEST_TIME, self.api.catch_up(namespace)).await;
        caught_up
            .unwrap_or(Err(NO_ANSWER.into()))
            .map_err(view::stale)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let is_invalid = matches!(failure, Failure::Invalid(_));
        let status = StatusTable::default().status(failure);
        let code = match is_invalid {
            true => INVALID_REQUEST_STATUS,
            false => status.codes.grpc as u32,
        };
        Self { status, code }
    }
}
