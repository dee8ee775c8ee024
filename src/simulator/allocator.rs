//! One call, from its decoded request to its reply, whatever the protocol.
//!
//! As in Agones, calls are served in batches, in order of arrival. A call whose caller has left
//! when its batch runs is dropped, unless its update is taken to have begun.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use allocgate_agent::{Refusal, SimulatedAgent};
use allocgate_api::{INVALID_REQUEST_STATUS, NO_SERVER_MESSAGE, grpc, pb};
use allocgate_model::{Cluster, Refused, Taken, looked_up_stamp};
use allocgate_net::tls::Peer;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};
use tonic::Code;

use super::{
    SimulatorSettings,
    faults::{Fault, Faults, Loss},
    journal::{Journal, Received},
    running_cluster::RunningCluster,
};

/// A request with less time than this expires at once, as a gateway's resync is meant to.
const SHORTEST_CALL: Duration = Duration::from_millis(3);

/// HTTP statuses and gRPC codes as Agones pairs them. Kept apart from the
/// gateway's table, so that each is a check on the other.
pub const STATUSES: [(u16, u32); 12] = [
    (200, 0),
    (400, 3),
    (401, 16),
    (403, 7),
    (404, 5),
    (409, 6),
    (429, 8),
    (499, 1),
    (500, 13),
    (501, 12),
    (503, 14),
    (504, 4),
];

pub enum Reply {
    Message(Bytes),
    Status(u32, String),
    /// Unavailable, from a proxy that has lost the answer.
    ProxyError,
    Http(u16),
    Reset(h2::Reason),
    Disconnect,
    Never,
}

impl Reply {
    pub fn status(code: Code, message: impl Into<String>) -> Self {
        Self::Status(code as u32, message.into())
    }

    pub fn from_agent(result: Result<impl Message, Refusal>) -> Self {
        match result {
            Ok(answer) => Self::Message(answer.encode_to_vec().into()),
            Err(refusal) => Self::Status(refusal.code, refusal.status.message),
        }
    }
}

impl From<Loss> for Reply {
    fn from(loss: Loss) -> Self {
        match loss {
            Loss::Reset => Self::Reset(h2::Reason::INTERNAL_ERROR),
            Loss::Disconnect => Self::Disconnect,
            Loss::Unavailable => Self::ProxyError,
            Loss::UpdateConflict => {
                Self::status(Code::Unknown, "could not update the selected GameServer")
            }
            Loss::Silence => Self::Never,
            // A field that claims more bytes than follow.
            Loss::Malformed => Self::Message(Bytes::from_static(b"\x12\x7fcut")),
        }
    }
}

pub struct Caller {
    pub connection: usize,
    pub peer: Option<Peer>,
}

#[derive(Clone)]
struct Call {
    bytes: Bytes,
    request: pb::AllocationRequest,
    write_within: Option<Duration>,
    journal_entry: Option<usize>,
    /// This is alive while the caller waits. It is `None` where the call goes on even if the caller
    /// leaves.
    caller: Option<Weak<()>>,
}

impl Call {
    fn past_cancelling(self) -> Self {
        Self {
            caller: None,
            ..self
        }
    }

    fn is_cancelled(&self) -> bool {
        self.caller
            .as_ref()
            .is_some_and(|caller| caller.strong_count() == 0)
    }
}

type Batch = Vec<(Call, oneshot::Sender<Reply>)>;

pub struct Allocator {
    pub faults: Mutex<Faults>,
    pub journal: Mutex<Journal>,
    pub cluster: Arc<RunningCluster>,
    /// If there is one, it serves the calls in place of Agones's allocator.
    pub agent: Option<SimulatedAgent<RunningCluster>>,
    releases: watch::Sender<()>,
    next_batch: Mutex<Batch>,
    batch_delay: Duration,
    ignore_cancellation: bool,
    unallocated_code: u32,
    record: bool,
}

impl Allocator {
    pub fn new(settings: SimulatorSettings) -> Self {
        let paired = STATUSES
            .iter()
            .find(|(http, _)| *http == settings.unallocated_status);
        let cluster = Cluster::new(
            settings.cluster,
            settings.fleets.clone(),
            jiff::Timestamp::now(),
        );
        let cluster = Arc::new(RunningCluster::new(cluster));
        Self {
            faults: Mutex::default(),
            journal: Mutex::default(),
            agent: (settings.agent).then(|| SimulatedAgent::new(cluster.clone(), &settings.fleets)),
            cluster,
            releases: watch::Sender::new(()),
            next_batch: Mutex::default(),
            batch_delay: settings.batch_delay,
            ignore_cancellation: settings.ignore_cancellation,
            unallocated_code: paired.map_or(Code::ResourceExhausted as u32, |(_, code)| *code),
            record: settings.record,
        }
    }

    pub fn release(&self) {
        self.releases.send_replace(());
    }

    pub async fn call(
        self: &Arc<Self>,
        bytes: Bytes,
        headers: HeaderMap,
        caller: &Caller,
    ) -> Reply {
        let request = match pb::AllocationRequest::decode(&*bytes) {
            Ok(request) => request,
            Err(error) => return Reply::status(Code::Internal, error.to_string()),
        };
        let time_to_live = headers.get(&grpc::TIMEOUT).map(HeaderValue::as_bytes);
        if time_to_live
            .and_then(grpc::parse_timeout)
            .is_some_and(|time| time < SHORTEST_CALL)
        {
            return Reply::status(
                Code::DeadlineExceeded,
                "the request expired before its batch",
            );
        }
        // Both are taken before the journal shows the request, because a test that sees it may
        // release or heal at once.
        let released = self.releases.subscribe();
        let lookup = looked_up_stamp(&request);
        let write_within = allocgate_api::headers::write_within(&headers);
        let fault = self.faults.lock().draw(lookup.is_some());
        let journal_entry = self.record.then(|| {
            let received = &mut self.journal.lock().received;
            received.push(Received {
                bytes: bytes.clone(),
                request: request.clone(),
                headers,
                lookup,
                server: None,
                dropped: false,
                connection: caller.connection,
                peer: caller.peer.clone(),
                at: Instant::now(),
            });
            received.len() - 1
        });
        // hyper drops this future, and `waiting` with it, when the caller resets its stream or
        // hangs up.
        let waiting = Arc::new(());
        let call = Call {
            bytes,
            request,
            write_within,
            journal_entry,
            caller: (!self.ignore_cancellation).then(|| Arc::downgrade(&waiting)),
        };
        let task = tokio::spawn(self.clone().run(call, fault, released));
        task.await.unwrap_or(Reply::Disconnect)
    }

    async fn run(
        self: Arc<Self>,
        call: Call,
        fault: Option<Fault>,
        mut released: watch::Receiver<()>,
    ) -> Reply {
        let Some(fault) = fault else {
            return self.allocate(call).await;
        };
        match fault {
            Fault::Hang => Reply::Never,
            Fault::Late(delay) => {
                sleep(delay).await;
                self.allocate(call.past_cancelling()).await
            }
            Fault::Hold => {
                released.changed().await.ok();
                self.allocate(call.past_cancelling()).await
            }
            Fault::HoldInQueue => {
                released.changed().await.ok();
                self.allocate(call).await
            }
            Fault::AllocateTwice => {
                self.allocate(call.clone()).await;
                self.allocate(call).await
            }
            Fault::HoldAnswer => {
                let reply = self.allocate(call).await;
                released.changed().await.ok();
                reply
            }
            Fault::Lose(loss) => {
                self.allocate(call).await;
                loss.into()
            }
            Fault::LoseThenAllocate(loss, delay) => {
                tokio::spawn(async move {
                    sleep(delay).await;
                    self.allocate(call.past_cancelling()).await
                });
                loss.into()
            }
            Fault::Drop(loss) => loss.into(),
            Fault::RefuseStream => Reply::Reset(h2::Reason::REFUSED_STREAM),
            Fault::Status(code, message) => Reply::Status(code, message),
            Fault::Http(status) => Reply::Http(status),
            Fault::Answer(bytes) => Reply::Message(bytes),
        }
    }

    async fn allocate(self: &Arc<Self>, call: Call) -> Reply {
        if let Some(agent) = &self.agent {
            let result = agent.current().serve(&call.bytes, call.write_within).await;
            if let (Some(entry), Ok(server)) = (call.journal_entry, &result) {
                self.journal.lock().received[entry].server = Some(server.game_server_name.clone());
            }
            return Reply::from_agent(result);
        }
        let (answer, reply) = oneshot::channel();
        let period = self.batch_delay.as_nanos();
        match self
            .cluster
            .started
            .elapsed()
            .as_nanos()
            .checked_rem(period)
        {
            None => self.serve(vec![(call, answer)]),
            Some(elapsed) => {
                let mut batch = self.next_batch.lock();
                batch.push((call, answer));
                if batch.len() == 1 {
                    let wait = self.batch_delay - Duration::from_nanos_u128(elapsed);
                    tokio::spawn(self.clone().serve_next_batch(wait));
                }
            }
        }
        reply.await.unwrap_or(Reply::Disconnect)
    }

    async fn serve_next_batch(self: Arc<Self>, wait: Duration) {
        sleep(wait).await;
        let batch = std::mem::take(&mut *self.next_batch.lock());
        self.serve(batch);
    }

    fn serve(&self, batch: Batch) {
        // The journal stays locked across the allocations, so that it never lags behind the
        // servers.
        let mut journal = self.journal.lock();
        let mut taken = Taken::default();
        for (call, answer) in batch {
            let entry = call.journal_entry.map(|entry| &mut journal.received[entry]);
            if call.is_cancelled() {
                if let Some(entry) = entry {
                    entry.dropped = true;
                }
                continue;
            }
            let result = self
                .cluster
                .with(|cluster, now| cluster.allocate(&call.request, &mut taken, now));
            if let (Some(entry), Ok(server)) = (entry, &result) {
                entry.server = Some(server.game_server_name.clone());
            }
            answer.send(self.reply(result)).ok();
        }
    }

    fn reply(&self, result: Result<pb::AllocationResponse, Refused>) -> Reply {
        match result {
            Ok(server) => Reply::Message(server.encode_to_vec().into()),
            Err(Refused::NoServer) if self.unallocated_code == 0 => Reply::Message(Bytes::new()),
            Err(Refused::NoServer) => {
                Reply::Status(self.unallocated_code, NO_SERVER_MESSAGE.into())
            }
            Err(Refused::Invalid(fault)) => Reply::Status(
                INVALID_REQUEST_STATUS,
                format!("GameServerAllocation.allocation.agones.dev \"\" is invalid: {fault}"),
            ),
        }
    }
}
