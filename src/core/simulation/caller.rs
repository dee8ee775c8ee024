//! A matchmaker: it calls with real headers and messages, retries, and comes back to its server.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use allocgate_api::{Failure, Handle, Server, pb};
use allocgate_config::auth::{ClientCertificate, Principal};
use allocgate_telemetry::Protocol;
use http::HeaderMap;
use prost::Message;
use tokio::time::{Instant, Sleep, sleep};

use super::{ms, scenario::World};
use crate::gateway::{self, Gateway, Incoming, Inquiry, Reply};

/// Times are in milliseconds.
#[derive(Debug, Clone, Default)]
pub struct Caller {
    pub at: u64,
    pub deadline: u64,
    pub wait: Option<u64>,
    /// Only its first call is cut short.
    pub leaves_after: Option<u64>,
    /// With a number here it has a key, and calls so many times more until it has a server.
    pub retries: Option<u32>,
    /// The key, if it is shared with other callers.
    pub key: Option<usize>,
    /// Callers of one kind share their queues. Every kind matches the same servers.
    pub kind: u64,
    /// Its selector names this game. Every server is for `arena`, which is the default.
    pub game: Option<String>,
    /// It asks for a running match first.
    pub backfills: bool,
    pub headers: Vec<(&'static str, String)>,
    /// It adds so many players.
    pub party: usize,
    /// Its players are those of the caller at this position, who has no key.
    pub returns_as: Option<usize>,
    /// It does not read its first answer.
    pub stalls: bool,
    /// It finds and releases by its key, and gives each join a key and a second try.
    pub uses_keys_later: bool,
    /// What it does with its server, each after a pause.
    pub then: Vec<(u64, Then)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Then {
    Find,
    /// With a party of this size.
    Join(usize),
    Release,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub caller: Caller,
    /// The position of its caller in the scenario.
    pub by: usize,
    /// `None` for the allocation itself.
    pub then: Option<Then>,
    /// The players that it adds.
    pub party: Vec<String>,
    pub arrived: u64,
    /// When it was answered or its caller left, and the server's name or the message.
    pub reply: Option<(u64, Result<String, String>)>,
    pub handle: Option<Handle>,
}

impl Call {
    pub fn server(&self) -> Option<&String> {
        self.reply.as_ref()?.1.as_ref().ok()
    }

    pub fn replied_at(&self) -> u64 {
        self.reply.as_ref().unwrap().0
    }

    pub fn failed_with(&self, failure: Failure) -> bool {
        let message = World::message(failure);
        self.reply.as_ref().is_some_and(|(_, result)| {
            result
                .as_ref()
                .is_err_and(|text| text.starts_with(&message))
        })
    }
}

impl Caller {
    pub fn key(&self, by: usize) -> Option<usize> {
        self.key.or(self.retries.map(|_| 1_000_000 + by))
    }

    pub async fn play(self, by: usize, world: Arc<World>) {
        sleep(ms(self.at)).await;
        let mut served = None;
        for retry in 0..=self.retries.unwrap_or(0) {
            let call = self.allocate(by, &world, None, retry == 0).await;
            if call.server().is_some() {
                served = Some(call);
                break;
            }
            sleep(ms(50)).await;
        }
        let Some(Call { handle, .. }) = served else {
            return;
        };
        let has_key_for_later = self.uses_keys_later && self.key(by).is_some();
        for (step, &(pause, then)) in self.then.iter().enumerate() {
            sleep(ms(pause)).await;
            match (then, &handle) {
                (Then::Join(_), Some(handle)) => {
                    let join = || self.allocate(by, &world, Some((step, handle)), false);
                    if join().await.server().is_none() && self.uses_keys_later {
                        join().await;
                    }
                }
                (_, Some(handle)) => self.inquire(by, &world, then, handle.as_str()).await,
                // A backfill gets no handle, but its key finds the server.
                (Then::Find, None) if has_key_for_later => self.inquire(by, &world, then, "").await,
                (_, None) => {}
            }
        }
    }

    /// Returns when the caller has its answer. The gateway's side of the call may run on. A join is
    /// named by its position in `then`.
    async fn allocate(
        &self,
        by: usize,
        world: &Arc<World>,
        join: Option<(usize, &Handle)>,
        is_first: bool,
    ) -> Call {
        let (step, then) = (
            join.map(|(step, _)| step),
            join.map(|(step, _)| self.then[step].1),
        );
        let index = world.begin(self, by, then);
        let (mut headers, mut request) = (self.headers(index), self.request());
        let mut key = self.key(by).map(|key| key.to_string());
        if let Some((step, handle)) = join {
            headers.insert("allocgate-allocation", handle.as_str().parse().unwrap());
            key = self.uses_keys_later.then(|| format!("join-{by}-{step}"));
        }
        if let Some(key) = key {
            headers.insert("idempotency-key", key.parse().unwrap());
        }
        let size = if let Some(Then::Join(size)) = then {
            size
        } else {
            self.party
        };
        let owner = (self.key(by)).unwrap_or(2_000_000 + self.returns_as.unwrap_or(by));
        let add_values = Vec::from_iter((0..size).map(|seat| format!("{owner}-{step:?}-{seat}")));
        if size > 0 {
            world.calls.lock()[index].party = add_values.clone();
            let action = pb::ListAction {
                add_values,
                ..Default::default()
            };
            request.lists.insert("players".into(), action);
        }
        let leaves_after = self.leaves_after.filter(|_| is_first);
        let (answered, answer) = tokio::sync::oneshot::channel();
        let mut connection = Connection {
            world: world.clone(),
            index,
            leaves: leaves_after.map(|after| Box::pin(sleep(ms(after)))),
            stalls: self.stalls && is_first,
            answered: Some(answered),
        };
        let gateway = world.any_replica();
        world.tasks.spawn(async move {
            let incoming = Incoming {
                protocol: Protocol::Grpc,
                arrived: Instant::now().into_std(),
                principal: &anyone(&gateway).await,
                headers: &headers,
                message: Ok(request.encode_to_vec().into()),
            };
            gateway.serve(incoming, &mut connection).await;
        });
        answer.await.expect("the call ended without an answer");
        world.calls.lock()[index].clone()
    }

    async fn inquire(&self, by: usize, world: &World, then: Then, handle: &str) {
        let (index, gateway) = (world.begin(self, by, Some(then)), world.any_replica());
        let (mut headers, mut handle) = (self.headers(index), handle.as_bytes());
        if let Some(key) = self.key(by).filter(|_| self.uses_keys_later) {
            headers.insert("idempotency-key", key.into());
            handle = &[];
        }
        let inquiry = Inquiry {
            arrived: Instant::now().into_std(),
            principal: &anyone(&gateway).await,
            headers: &headers,
            handle,
        };
        let result = match then {
            Then::Find => gateway.find(&inquiry).await.map(|found| {
                world.calls.lock()[index].handle = found.handle;
                found.server.name().to_owned()
            }),
            _ => gateway.release(&inquiry).await.map(|()| String::new()),
        };
        world.end(index, result.map_err(World::message));
    }

    fn headers(&self, index: usize) -> HeaderMap {
        // The gateway keeps 5% of a timeout, and 100 ms at most, for the answer's way back.
        let timeout = (self.deadline * 20_000 / 19).min(self.deadline * 1000 + 100_000);
        let timeout = match timeout % 1000 {
            0 => format!("{}m", timeout / 1000),
            _ => format!("{timeout}u"),
        };
        let own = [
            ("grpc-timeout", timeout),
            ("x-request-id", index.to_string()),
        ];
        let wait = self
            .wait
            .map(|wait| ("allocgate-wait", format!("{wait}ms")));
        let all = own
            .into_iter()
            .chain(wait)
            .chain(self.headers.iter().cloned());
        HeaderMap::from_iter(
            all.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        )
    }

    fn request(&self) -> pb::AllocationRequest {
        let game = self.game.clone().unwrap_or("arena".into());
        let ready = pb::GameServerSelector {
            match_labels: [("game".into(), game)].into(),
            match_expressions: vec![pb::LabelMatchExpressions {
                key: "kind".into(),
                operator: pb::label_match_expressions::Operator::NotIn.into(),
                values: vec![self.kind.to_string()],
            }],
            ..Default::default()
        };
        let running = pb::GameServerSelector {
            game_server_state: pb::game_server_selector::GameServerState::Allocated.into(),
            ..ready.clone()
        };
        pb::AllocationRequest {
            game_server_selectors: self
                .backfills
                .then_some(running)
                .into_iter()
                .chain([ready])
                .collect(),
            ..Default::default()
        }
    }
}

async fn anyone(gateway: &Gateway) -> Principal {
    let (address, certificate) = (([127, 0, 0, 1], 1).into(), ClientCertificate::new(None));
    gateway
        .identify(address, &certificate, &HeaderMap::new(), None)
        .await
}

/// The caller's end of one call.
struct Connection {
    world: Arc<World>,
    index: usize,
    leaves: Option<Pin<Box<Sleep>>>,
    stalls: bool,
    /// `None` once the caller has its answer, or has left.
    answered: Option<tokio::sync::oneshot::Sender<()>>,
}

impl Connection {
    fn end(&mut self, result: Result<String, String>) {
        self.world.end(self.index, result);
        let _ = self.answered.take().expect("answered twice").send(());
    }
}

impl gateway::Caller for Connection {
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let gone = self
            .leaves
            .as_mut()
            .map_or(Poll::Pending, |leaves| leaves.as_mut().poll(cx));
        if gone.is_ready() && self.answered.is_some() {
            self.end(Err(World::message(Failure::CallerGone)));
        }
        gone
    }

    fn reply(&mut self, reply: Reply<'_>) -> bool {
        if self.is_gone() {
            return false;
        }
        if self.stalls && reply.result.is_ok() {
            self.end(Err(World::message(Failure::CallerGone)));
            return true;
        }
        let success = reply.result.as_ref().ok();
        self.world.calls.lock()[self.index].handle =
            success.and_then(|success| success.handle.clone());
        let name = |success: &gateway::Success| Server::name(&success.server).to_owned();
        self.end(reply.result.map(name).map_err(|status| status.message));
        true
    }

    async fn written(&mut self) -> bool {
        !self.stalls
    }
}
