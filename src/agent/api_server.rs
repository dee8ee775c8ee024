//! The one trait between the agent and Kubernetes.

use allocgate_model::GameServer;
use futures_util::future::BoxFuture;

/// One version of a GameServer.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    pub server: GameServer,
    pub uid: String,
    /// Its `resourceVersion`, which rises with each write to any GameServer.
    pub version: u64,
}

#[derive(Debug)]
pub enum WriteError {
    /// The server has changed or gone since that version.
    Conflict,
    /// The API server finds fault with the content.
    Invalid(String),
    /// The agent's role, or an admission webhook, does not allow it.
    Forbidden(String),
    /// The API server is too busy, and has done nothing.
    Throttled(String),
    /// The write may have landed, or may still land.
    Unanswered(String),
}

/// A Kubernetes event about one server.
#[derive(Debug, Clone)]
pub struct Event {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    pub count: usize,
}

/// No method repeats a request, because the agent has to know of each write that may have landed.
/// The agent also sets the time limits. Reads must be consistent, and so cannot come from a cache
/// that may lag.
pub trait ApiServer: Send + Sync + 'static {
    /// Changes the server to `after` if it is still at the version of `before`. The fields that
    /// the model does not know stay as they are.
    fn write<'a>(
        &'a self,
        before: &'a Stored,
        after: &'a GameServer,
    ) -> BoxFuture<'a, Result<Stored, WriteError>>;

    fn get<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Stored>, String>>;

    /// The servers whose match label has one of these values.
    fn in_matches<'a>(
        &'a self,
        namespace: &'a str,
        matches: &'a [&'a str],
    ) -> BoxFuture<'a, Result<Vec<Stored>, String>>;

    /// Returns once the watch has given the view every change that was made before this call.
    fn catch_up<'a>(&'a self, namespace: &'a str) -> BoxFuture<'a, Result<(), String>>;

    fn record(&self, event: Event) -> BoxFuture<'_, Result<(), String>>;
}
