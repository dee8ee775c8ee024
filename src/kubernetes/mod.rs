//! The Kubernetes API: a client, and local copies of what it watches.

mod client;
mod mirror;
pub mod source;

pub use self::client::connect;
pub use self::mirror::{Mirror, Seen, Status};

/// Names only the innermost cause, because the outer ones are kube's own layers.
pub fn connection_failure(mut error: &dyn std::error::Error) -> String {
    while let Some(inner) = error.source() {
        error = inner;
    }
    format!("the connection to the API server failed: {error}")
}
