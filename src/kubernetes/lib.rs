//! The parts of allocgate that talk to a Kubernetes API server.
//!
//! [`source`] reads policies and their Secrets, [`agent`] reads and writes GameServers for the
//! agent, [`reap`] deletes servers that host no match, and [`setup`] is the chart's Job.
//!
//! - The client uses `KUBECONFIG`, or else the pod's own service account.
//! - Watched objects are kept as local copies. A copy can lag behind the API server, and it keeps
//!   what it last saw while the server is away.

pub mod agent;
mod client;
mod game_server;
mod managers;
mod mirror;
pub mod reap;
mod reuse;
pub mod setup;
pub mod source;
mod watch;

pub use self::client::{connect, connect_without_retries};
pub use self::mirror::{Mirror, Seen, Status};

/// Names only the innermost cause, because the outer ones are kube's own layers.
pub fn connection_failure(mut error: &dyn std::error::Error) -> String {
    while let Some(inner) = error.source() {
        error = inner;
    }
    format!("the connection to the API server failed: {error}")
}
