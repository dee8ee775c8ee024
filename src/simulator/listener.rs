//! The simulator's port and connections, and the faults that hit them whole.
//!
//! One thread owns them all. It acknowledges a command only after acting on it,
//! and ends when the [`Listener`] is dropped.

use std::{
    io,
    net::{Shutdown, SocketAddr},
    pin::pin,
    sync::{self, Arc},
    thread,
    time::Duration,
};

use allocgate_net::{
    listener::accept,
    tls::{RefusalCause, ServerTls},
};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::timeout,
};
use tonic::service::Routes;

use super::{
    allocator::{Allocator, Caller},
    service::{self, Service},
};

const BACKLOG: i32 = 4096;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

pub enum Command {
    Refuse,
    Silence,
    Revive,
    DropConnections,
    GoAway,
    Stop,
}

type Order = (Command, sync::mpsc::Sender<()>);

pub struct Listener {
    address: SocketAddr,
    orders: mpsc::UnboundedSender<Order>,
}

impl Listener {
    /// `controller` runs on the same thread, whatever happens to the port.
    pub fn start(
        port: std::net::TcpListener,
        max_streams: u32,
        tls: watch::Receiver<Arc<ServerTls>>,
        allocator: Arc<Allocator>,
        controller: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<Self> {
        let address = port.local_addr()?;
        let socket = Socket::from(port);
        let shared = Shared {
            allocator,
            tls,
            max_streams,
            reflection: service::reflection().map_err(io::Error::other)?,
            silent: watch::Sender::new(false),
            going_away: watch::Sender::new(()),
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.spawn(controller);
        let (orders, inbox) = mpsc::unbounded_channel();
        thread::Builder::new()
            .name("simulator".into())
            .spawn(move || {
                if let Err(error) = runtime.block_on(run(socket, Arc::new(shared), inbox)) {
                    tracing::error!(%address, %error, "the simulated cluster lost its port");
                }
            })?;
        Ok(Self { address, orders })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn send(&self, command: Command) {
        let (done, wait) = sync::mpsc::channel();
        self.orders.send((command, done)).ok();
        // Returns when the thread drops `done`.
        wait.recv().ok();
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

struct Shared {
    allocator: Arc<Allocator>,
    tls: watch::Receiver<Arc<ServerTls>>,
    max_streams: u32,
    reflection: Routes,
    silent: watch::Sender<bool>,
    going_away: watch::Sender<()>,
}

enum Port {
    Open(TcpListener),
    /// Bound but not listening: connects are refused, and nobody else gets the port.
    Reserved(Socket),
}

impl Port {
    fn open(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.listen(BACKLOG)?;
        Ok(Self::Open(TcpListener::from_std(socket.into())?))
    }

    fn close(listener: TcpListener) -> io::Result<SocketAddr> {
        let address = listener.local_addr();
        // A child between fork and exec shares the socket and would keep it listening.
        SockRef::from(&listener).shutdown(Shutdown::Both).ok();
        address
    }

    async fn accept(&self) -> TcpStream {
        match self {
            Self::Open(listener) => accept(listener, drop).await.0,
            Self::Reserved(_) => std::future::pending().await,
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

async fn run(
    socket: Socket,
    shared: Arc<Shared>,
    mut inbox: mpsc::UnboundedReceiver<Order>,
) -> io::Result<()> {
    let mut port = Port::open(socket)?;
    let mut connections = JoinSet::new();
    loop {
        let (command, _done) = tokio::select! {
            Some(order) = inbox.recv() => order,
            Some(_) = connections.join_next() => continue,
            stream = port.accept() => {
                connections.spawn(Connection::open(&shared).run(stream));
                continue;
            }
        };
        match command {
            Command::Refuse => {
                if let Port::Open(listener) = port {
                    port = Port::Reserved(bind(Port::close(listener)?)?);
                }
                connections.shutdown().await;
            }
            Command::Revive => {
                shared.silent.send_replace(false);
                if let Port::Reserved(socket) = port {
                    port = Port::open(socket)?;
                }
            }
            Command::Silence => drop(shared.silent.send_replace(true)),
            Command::DropConnections => connections.shutdown().await,
            Command::GoAway => shared.going_away.send_replace(()),
            Command::Stop => {
                connections.shutdown().await;
                if let Port::Open(listener) = port {
                    Port::close(listener)?;
                }
                return Ok(());
            }
        }
    }
}

/// Counted as open until it is dropped.
struct Connection {
    shared: Arc<Shared>,
    number: usize,
}

impl Connection {
    fn open(shared: &Arc<Shared>) -> Self {
        let mut journal = shared.allocator.journal.lock();
        journal.connections_accepted += 1;
        Self {
            shared: shared.clone(),
            number: journal.connections_accepted,
        }
    }

    /// Serves the connection. While the cluster is silenced, the connection is simply not polled.
    async fn run(self, stream: TcpStream) {
        let mut silent = self.shared.silent.subscribe();
        let mut serving = pin!(self.serve(stream));
        while silent.wait_for(|silent| !silent).await.is_ok() {
            tokio::select! {
                biased;
                _ = silent.changed() => {}
                () = &mut serving => return,
            }
        }
    }

    async fn serve(&self, stream: TcpStream) {
        let shared = &self.shared;
        let mut going_away = shared.going_away.subscribe();
        stream.set_nodelay(true).ok();
        let tls = shared.tls.borrow().clone();
        let (stream, peer) = match timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await {
            Ok(Ok(accepted)) => accepted,
            Ok(Err(refusal)) if refusal.cause != RefusalCause::Disconnected => {
                return tracing::warn!(%refusal, "the simulated cluster refused a caller");
            }
            _ => return,
        };
        let service = Arc::new(Service {
            allocator: shared.allocator.clone(),
            reflection: shared.reflection.clone(),
            caller: Caller {
                connection: self.number,
                peer,
            },
            disconnect: Notify::new(),
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        let mut http2 = builder.http2();
        http2.max_concurrent_streams(shared.max_streams);
        // Agones's server lets a client cancel a whole burst.
        http2.max_pending_accept_reset_streams(usize::MAX);
        let calls = service_fn(|request| service.clone().call(request));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), calls));
        loop {
            tokio::select! {
                _ = &mut connection => return,
                () = service.disconnect.notified() => return,
                _ = going_away.changed() => connection.as_mut().graceful_shutdown(),
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.allocator.journal.lock().connections_closed += 1;
    }
}
