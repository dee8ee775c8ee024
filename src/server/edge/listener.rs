//! Binds a port and accepts connections until the drain.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpListener;

use super::{Edge, Limit, Serves, Workers};

const BACKLOG: i32 = 4096;
/// Out of file descriptors, accept fails at once, again and again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Finds callers whose machine vanished.
const KEEPALIVE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error("{flag}: cannot listen on {address}: {source}")]
pub struct BindError {
    flag: &'static str,
    address: SocketAddr,
    source: io::Error,
}

/// Without `ip`, listens on every address of both families, or of IPv4 where there is no IPv6.
pub fn bind(flag: &'static str, ip: Option<IpAddr>, port: u16) -> Result<TcpListener, BindError> {
    let on = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        listen(address).map_err(|source| BindError {
            flag,
            address,
            source,
        })
    };
    match ip {
        Some(ip) => on(ip),
        None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.source.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => on(Ipv4Addr::UNSPECIFIED.into()),
        }),
    }
}

/// Accepted sockets inherit these options.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// One of the open connections.
struct Counted(Arc<Edge>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

impl Edge {
    /// Ends, closing the port, when the drain begins.
    pub async fn accept(
        self: Arc<Self>,
        listener: TcpListener,
        serves: Serves,
        workers: Arc<Workers>,
    ) {
        while let Some(accepted) = self.draining.run_until_cancelled(listener.accept()).await {
            // The socket leaves this runtime's reactor for its worker's.
            match accepted.and_then(|(socket, from)| Ok((socket.into_std()?, from))) {
                Ok((socket, from)) => {
                    let counted = Counted(self.clone());
                    if self.connections.fetch_add(1, Relaxed) >= self.settings.max_connections {
                        self.hit(
                            Limit::Connections,
                            "raise --max-connections, or have callers reuse theirs",
                        );
                        continue;
                    }
                    workers.spawn(
                        async move { counted.0.serve_connection(socket, from, serves).await },
                    );
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.hit(Limit::AcceptFailed, &error.to_string());
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}
