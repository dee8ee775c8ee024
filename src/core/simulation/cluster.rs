//! The simulator's model of a cluster, behind the [`Allocator`] trait, with Agones's pace and faults.

use std::{
    collections::VecDeque,
    future::pending,
    sync::{Arc, Weak},
    time::Duration,
};

use allocgate_agent::{SharedModel, SimulatedAgent};
use allocgate_api::{INVALID_REQUEST_STATUS, NO_SERVER_MESSAGE, grpc, headers, parts, pb};
use allocgate_model::{
    self as model, ClusterSettings, Fleet, GameServer, Refused, Taken, looked_up_stamp,
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Code;

use super::ms;
use crate::upstream::{AddressHistory, AddressReport, Allocator, Health, Peer, RawReply, Stream};

pub const BATCH: u64 = 500;
/// The capacity of each server's list `players`.
pub const SEATS: usize = 4;
const UPDATE_FAILED: &str = "could not update the selected GameServer";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Hang,
    /// It allocates, and never answers.
    LoseAnswer,
    /// It resets the stream at once, and allocates this much later.
    Reset(u64),
    /// It allocates and answers this much later, even if the request is cancelled.
    Late(u64),
    Internal,
    /// Under this status.
    Contention(Code),
    Invalid,
    Refuse,
    Return,
    NoConnection,
}

#[derive(Debug, Clone, Copy)]
pub enum Speed {
    /// It answers in batches, at this offset.
    Batched(u64),
    /// Each request takes this long, and is a batch of its own.
    Steady(u64),
    /// The real agent serves it, and each write takes this long.
    Agent(u64),
}

/// A request as the cluster saw it. Times are in milliseconds since the start.
#[derive(Debug, Clone)]
pub struct Request {
    /// Its `x-request-id`. Lookups have none.
    pub call: Option<usize>,
    pub at: u64,
    pub answered_at: Option<u64>,
    pub fault: Option<Fault>,
    /// The stamp that it carries, or looks for.
    pub stamp: Option<String>,
    pub is_lookup: bool,
    /// It is a lookup that would label the server.
    pub labels: bool,
    pub server: Option<String>,
    /// When it got that server, whether or not the answer arrived.
    pub allocated_at: Option<u64>,
}

pub struct SimulatedCluster {
    pub name: String,
    pub speed: Speed,
    me: Weak<Self>,
    start: Instant,
    state: Mutex<State>,
    agent: Option<SimulatedAgent<AgentsModel>>,
}

struct AgentsModel {
    cluster: Weak<SimulatedCluster>,
    write_time: Duration,
}

/// What a request says, for whichever of the two serves it.
struct Received {
    request: pb::AllocationRequest,
    message: Bytes,
    write_within: Option<Duration>,
}

impl SharedModel for AgentsModel {
    fn with<T>(&self, act: impl FnOnce(&mut model::Cluster, Duration) -> T) -> T {
        let cluster = self.cluster.upgrade().unwrap();
        act(&mut cluster.state().model, ms(cluster.now()))
    }

    fn write_time(&self) -> Duration {
        self.write_time
    }
}

pub struct State {
    pub model: model::Cluster,
    size: usize,
    pub is_down: bool,
    /// Every write of Agones's allocator fails at once, as while its API server restarts.
    pub fails_writes: bool,
    /// A failed write has left the allocator's cache empty, until a request expires. In Agones, it lacks
    /// only the server of that write.
    has_lost_servers: bool,
    pub resyncs: usize,
    pub fault: Option<Fault>,
    pub next_faults: VecDeque<Fault>,
    pub lookup_fault: Option<Fault>,
    /// This is only for the lookups that would label a server.
    pub label_fault: Option<Fault>,
    /// These are only for requests to the first of its two endpoints, and take precedence.
    pub first_read_fault: Option<Fault>,
    pub first_write_fault: Option<Fault>,
    pub requests: Vec<Request>,
    /// How many servers were Ready, after each change.
    pub ready: Vec<(u64, usize)>,
    pub shunned_at: Vec<u64>,
    /// When the latest batch ran, and the servers that it took.
    batch: (u64, Taken),
}

impl SimulatedCluster {
    /// It has no servers yet.
    pub fn new(name: &str, speed: Speed) -> Arc<Self> {
        let settings = ClusterSettings::default();
        let state = State {
            model: model::Cluster::new(settings, Vec::new(), Default::default()),
            size: 0,
            is_down: false,
            fails_writes: false,
            has_lost_servers: false,
            resyncs: 0,
            fault: None,
            next_faults: VecDeque::new(),
            lookup_fault: None,
            label_fault: None,
            first_read_fault: None,
            first_write_fault: None,
            requests: Vec::new(),
            ready: vec![(0, 0)],
            shunned_at: Vec::new(),
            batch: (0, Taken::new()),
        };
        Arc::new_cyclic(|me| Self {
            name: name.into(),
            speed,
            me: me.clone(),
            start: Instant::now(),
            state: Mutex::new(state),
            agent: match speed {
                Speed::Agent(write_time) => {
                    let (cluster, write_time) = (me.clone(), ms(write_time));
                    Some(SimulatedAgent::new(
                        Arc::new(AgentsModel {
                            cluster,
                            write_time,
                        }),
                        &[],
                    ))
                }
                _ => None,
            },
        })
    }

    /// One replica's connection to it.
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        self.connection(true)
    }

    /// The same, by another endpoint.
    pub fn second_allocator(&self) -> Arc<dyn Allocator> {
        self.connection(false)
    }

    fn connection(&self, is_first: bool) -> Arc<dyn Allocator> {
        let port = if is_first { 443 } else { 8443 };
        Arc::new(Connection {
            cluster: self.me.upgrade().unwrap(),
            address: AddressHistory::new(&format!("{}.example.com:{port}", self.name)),
            is_first,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn now(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    /// Each one's name starts with the cluster's.
    pub fn add_servers(&self, count: usize) {
        let (mut state, now) = (self.state(), self.now());
        state.size += count;
        let fleet = Fleet::new(&self.name, state.size)
            .label("game", "arena")
            .list("players", SEATS as i64);
        state.model.apply(vec![fleet], ms(now));
        state.note_ready(now, count as isize);
    }

    /// Ends every match. The fleet does not replace their servers.
    pub fn end_matches(&self) {
        let ended = self.allocated().len();
        self.state().size -= ended;
        self.state().model.end_matches(|_| true, ms(self.now()));
        self.add_servers(0);
    }

    pub fn allocated(&self) -> Vec<GameServer> {
        let mut state = self.state();
        let servers = state.model.servers(ms(self.now()));
        Vec::from_iter(
            servers
                .filter(|server| server.state == model::State::Allocated)
                .cloned(),
        )
    }

    fn receive(
        &self,
        fields: &HeaderMap,
        frame: &Bytes,
        by_first: bool,
    ) -> BoxFuture<'static, RawReply> {
        if fields.contains_key(&grpc::TIMEOUT) {
            let mut state = self.state();
            (state.has_lost_servers, state.resyncs) = (false, state.resyncs + 1);
            let expired = |()| status(Code::DeadlineExceeded as u32, "expired");
            return sleep(ms(2)).map(expired).boxed();
        }
        let message = frame.slice(grpc::PREFIX_LEN..);
        // Only an agent is sent several parts. The last is for Ready servers, and has the stamp that
        // lookups name first.
        let last_part = parts::split(&message).last().unwrap();
        let request = pb::AllocationRequest::decode(last_part).unwrap();
        let looks_for = looked_up_stamp(&request);
        let label = request
            .metadata
            .as_ref()
            .and_then(|patch| patch.labels.get(allocgate_api::ATTEMPT_LABEL));
        let mut state = self.state();
        let at_first = match (&looks_for, label) {
            (Some(_), None) => state.first_read_fault,
            _ => state.first_write_fault,
        };
        let fault = at_first.filter(|_| by_first).or_else(|| match looks_for {
            Some(_) => (label.and(state.label_fault)).or(state.lookup_fault),
            None => state.next_faults.pop_front().or(state.fault),
        });
        state.requests.push(Request {
            call: fields
                .get(&headers::REQUEST_ID)
                .and_then(|id| id.to_str().ok()?.parse().ok()),
            at: self.now(),
            answered_at: None,
            fault,
            is_lookup: looks_for.is_some(),
            labels: looks_for.is_some() && label.is_some(),
            stamp: looks_for.or(label.cloned()),
            server: None,
            allocated_at: None,
        });
        let exchange = Exchange {
            cluster: self.me.upgrade().unwrap(),
            index: state.requests.len() - 1,
        };
        let received = Received {
            request,
            message,
            write_within: headers::write_within(fields),
        };
        exchange.answer(received, fault, self.next_batch()).boxed()
    }

    fn next_batch(&self) -> Instant {
        let now = self.now();
        self.start
            + ms(match self.speed {
                Speed::Steady(takes) => now + takes,
                Speed::Agent(_) => now + 1,
                Speed::Batched(offset) => now + BATCH - (now + BATCH - offset) % BATCH,
            })
    }

    async fn allocate(self: Arc<Self>, at: Instant, received: Received, index: usize) -> RawReply {
        sleep_until(at).await;
        let (answer, from) = match &self.agent {
            Some(agent) => {
                let served = (agent.current()).serve(&received.message, received.write_within);
                let answer = served.await.map_err(|it| (it.code, it.status.message));
                (answer, Peer::Agent)
            }
            None => (
                self.allocate_with_retries(&received.request).await,
                Peer::Allocator,
            ),
        };
        let server = match answer {
            Ok(server) => server,
            Err((code, message)) => {
                return RawReply::Status {
                    code,
                    message,
                    from,
                };
            }
        };
        let (mut state, now) = (self.state(), self.now());
        let was_ready = !state.requests[index].is_lookup
            && (state.requests.iter())
                .all(|other| other.server.as_ref() != Some(&server.game_server_name));
        state.note_ready(now, -isize::from(was_ready));
        state.requests[index].server = Some(server.game_server_name.clone());
        state.requests[index].allocated_at = Some(now);
        let message = server.encode_to_vec().into();
        RawReply::Message { message, from }
    }

    async fn allocate_with_retries(
        &self,
        request: &pb::AllocationRequest,
    ) -> Result<pb::AllocationResponse, (u32, String)> {
        for retry in 0..5 {
            if retry > 0 {
                sleep(ms(10)).await;
                sleep_until(self.next_batch()).await;
            }
            if self.state().has_lost_servers {
                return Err((Code::ResourceExhausted as u32, NO_SERVER_MESSAGE.into()));
            }
            if !self.state().fails_writes {
                return self.allocate_in_batch(request);
            }
            self.state().has_lost_servers = true;
        }
        self.state().has_lost_servers = false;
        Err((Code::Unknown as u32, UPDATE_FAILED.into()))
    }

    fn allocate_in_batch(
        &self,
        request: &pb::AllocationRequest,
    ) -> Result<pb::AllocationResponse, (u32, String)> {
        let (state, now) = (&mut *self.state(), self.now());
        if state.batch.0 != now || matches!(self.speed, Speed::Steady(_)) {
            state.batch = (now, Taken::new());
        }
        let answer = state.model.allocate(request, &mut state.batch.1, ms(now));
        answer.map_err(|refused| match refused {
            Refused::NoServer => (Code::ResourceExhausted as u32, NO_SERVER_MESSAGE.into()),
            Refused::Invalid(why) => (INVALID_REQUEST_STATUS, why),
        })
    }
}

impl State {
    fn note_ready(&mut self, now: u64, change: isize) {
        let before = self.ready.last().unwrap().1;
        self.ready.push((now, before.saturating_add_signed(change)));
    }
}

/// One request, for as long as the gateway waits for its answer.
struct Exchange {
    cluster: Arc<SimulatedCluster>,
    index: usize,
}

impl Exchange {
    /// As from Agones 1.57, a request that is cancelled while it waits for its batch is dropped.
    /// Only the faults that say so allocate all the same. An agent never hears of a cancellation.
    async fn answer(self, received: Received, fault: Option<Fault>, batch: Instant) -> RawReply {
        let allocate_after = |delay| {
            self.cluster
                .clone()
                .allocate(batch + ms(delay), received, self.index)
        };
        let at_the_batch =
            |code: u32, message| sleep_until(batch).map(move |()| status(code, message));
        let (why, is_its_fault) = (String::from("simulated"), true);
        let reply = match fault {
            None if self.cluster.agent.is_some() => tokio::spawn(allocate_after(0)).await.unwrap(),
            None => allocate_after(0).await,
            Some(Fault::Late(delay)) => tokio::spawn(allocate_after(delay)).await.unwrap(),
            Some(Fault::Hang | Fault::NoConnection) => pending().await,
            Some(Fault::LoseAnswer) => {
                tokio::spawn(allocate_after(0));
                pending().await
            }
            Some(Fault::Reset(delay)) => {
                tokio::spawn(allocate_after(delay));
                sleep(ms(1))
                    .map(|()| RawReply::Lost { why, is_its_fault })
                    .await
            }
            Some(Fault::Return) => {
                sleep(ms(1))
                    .map(|()| RawReply::Returned { why, is_its_fault })
                    .await
            }
            Some(Fault::Internal) => at_the_batch(Code::Internal as u32, "simulated").await,
            Some(Fault::Contention(code)) => at_the_batch(code as u32, UPDATE_FAILED).await,
            Some(Fault::Invalid) => at_the_batch(INVALID_REQUEST_STATUS, "simulated").await,
            Some(Fault::Refuse) => at_the_batch(Code::PermissionDenied as u32, "simulated").await,
        };
        self.cluster.state().requests[self.index].answered_at = Some(self.cluster.now());
        reply
    }
}

fn status(code: u32, message: &str) -> RawReply {
    RawReply::Status {
        code,
        message: message.into(),
        from: Peer::Allocator,
    }
}

struct Connection {
    cluster: Arc<SimulatedCluster>,
    address: Arc<AddressHistory>,
    is_first: bool,
}

impl Connection {
    fn stream(&self) -> Option<Stream> {
        let (cluster, state) = (self.cluster.clone(), self.cluster.state());
        let by_first = self.is_first;
        (state.fault != Some(Fault::NoConnection)).then(|| Stream {
            address: self.address.clone(),
            send: Box::new(move |_, fields, frame| cluster.receive(&fields, &frame, by_first)),
        })
    }
}

impl Allocator for Connection {
    fn endpoints(&self) -> Vec<String> {
        vec![self.address.endpoint.clone()]
    }

    /// It has only one address.
    fn without(&self, _: Vec<Arc<AddressHistory>>) -> Option<Arc<dyn Allocator>> {
        None
    }

    fn health(&self, now: Instant) -> Health {
        match self.cluster.state().is_down {
            true => Health::Down,
            false => Health::of(&self.address.breaker, now),
        }
    }

    fn is_connected(&self) -> bool {
        self.stream().is_some()
    }

    fn is_agent(&self) -> Option<bool> {
        Some(self.cluster.agent.is_some())
    }

    fn report(&self) -> Vec<AddressReport> {
        Vec::new()
    }

    fn open_stream(&self, now: Instant) -> Option<Stream> {
        self.stream().filter(|_| self.address.breaker.admit(now))
    }

    fn connect(&self) -> BoxFuture<'_, Result<Stream, String>> {
        match self.stream() {
            Some(stream) => async { Ok(stream) }.boxed(),
            None => pending().boxed(),
        }
    }
}
