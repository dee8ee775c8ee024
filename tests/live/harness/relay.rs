//! A TCP relay in front of the API server, which can hold up or cut its connections.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::Agones;
use crate::support::*;

pub struct Relay {
    pub port: ReservedPort,
    state: watch::Sender<State>,
    _task: AbortOnDropHandle<()>,
}

/// Connections are numbered in the order of their arrival.
#[derive(Default, Clone, Copy)]
struct State {
    accepted: usize,
    delay: Duration,
    holds_requests: bool,
    holds_answers: bool,
    cut_before: usize,
    silenced_before: usize,
    /// How often the open watches have been silenced.
    silencings: usize,
}

impl Relay {
    pub async fn start() -> Self {
        let target = Agones::shared().await.kubernetes.port.address;
        let (port, state) = (ReservedPort::default(), watch::Sender::default());
        let listener = TcpListener::bind(port.address).await.unwrap();
        let task = tokio::spawn(accept(listener, target, state.clone()));
        Self {
            port,
            state,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// Passes nothing on. What is sent meanwhile arrives after [`Self::heal`].
    pub fn stall(&self) {
        self.state
            .send_modify(|state| (state.holds_requests, state.holds_answers) = (true, true));
    }

    /// Each request and each answer takes this much longer.
    pub fn delay(&self, delay: Duration) {
        self.state.send_modify(|state| state.delay = delay);
    }

    /// Requests are carried out, but their answers wait.
    pub fn hold_answers(&self) {
        self.state.send_modify(|state| state.holds_answers = true);
    }

    /// Closes the open connections, and drops whatever they hold.
    pub fn cut(&self) {
        self.state
            .send_modify(|state| state.cut_before = state.accepted);
    }

    /// The open connections pass nothing on, and stay open. New ones work.
    pub fn silence(&self) {
        self.state
            .send_modify(|state| state.silenced_before = state.accepted);
    }

    /// The open watches say nothing more, and stay open, as when a NAT forgets them. Other requests
    /// are still answered.
    pub fn silence_watches(&self) {
        self.state.send_modify(|state| state.silencings += 1);
    }

    pub fn heal(&self) {
        self.state
            .send_modify(|state| (state.holds_requests, state.holds_answers) = (false, false));
    }
}

async fn accept(listener: TcpListener, target: SocketAddr, state: watch::Sender<State>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let number = state.borrow().accepted;
        state.send_modify(|state| state.accepted += 1);
        connections.spawn(relay(client, target, number, state.subscribe()));
        while connections.try_join_next().is_some() {}
    }
}

async fn relay(
    mut client: TcpStream,
    target: SocketAddr,
    number: usize,
    mut state: watch::Receiver<State>,
) {
    let mut server = TcpStream::connect(target).await.unwrap();
    for socket in [&client, &server] {
        socket.set_nodelay(true).unwrap();
    }
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    // TLS hides which connection is a watch. It is the one that answers with no new request.
    let asked_after = AtomicUsize::new(state.borrow().silencings);
    let requests = pass(from_client, to_server, state.clone(), |state| {
        asked_after.store(state.silencings, Relaxed);
        state.holds_requests || number < state.silenced_before
    });
    let answers = pass(from_server, to_client, state.clone(), |state| {
        state.holds_answers
            || number < state.silenced_before
            || asked_after.load(Relaxed) < state.silencings
    });
    tokio::select! {
        biased;
        _ = state.wait_for(|state| number < state.cut_before) => {}
        // A request that was held is passed on even if its client has gone since.
        () = requests => {}
        () = answers => {}
    }
}

async fn pass(
    mut from: tcp::ReadHalf<'_>,
    mut to: tcp::WriteHalf<'_>,
    mut state: watch::Receiver<State>,
    is_held: impl Fn(&State) -> bool,
) {
    let mut bytes = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut bytes).await
        && let Ok(delay) = (state.wait_for(|state| !is_held(state)).await).map(|it| it.delay)
        && let () = tokio::time::sleep(delay).await
        && to.write_all(&bytes[..count]).await.is_ok()
    {}
}
