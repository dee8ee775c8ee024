//! Accepts callers' connections until the drain, and hands each to a worker.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use allocgate_net::listener::accept;
use tokio::net::TcpListener;

use super::{Edge, Limit, Serves, Workers};

/// Counts as one open connection until it is dropped.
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
        let failed = |error: io::Error| self.hit(Limit::AcceptFailed, &error.to_string());
        let next = || self.draining.run_until_cancelled(accept(&listener, failed));
        while let Some((socket, from)) = next().await {
            // The socket leaves this runtime's reactor for its worker's.
            let Ok(socket) = socket.into_std().map_err(failed) else {
                continue;
            };
            let counted = Counted(self.clone());
            if self.connections.fetch_add(1, Relaxed) >= self.settings.max_connections {
                self.hit(
                    Limit::Connections,
                    "raise --max-connections, or have callers reuse theirs",
                );
                continue;
            }
            workers.spawn(async move { counted.0.serve_connection(socket, from, serves).await });
        }
    }
}
