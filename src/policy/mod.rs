//! Policies and the clients file: parse, validate, select.
//!
//! Pure: bytes come in and values go out. Nothing here touches a file, socket or metric.

mod endpoint;
mod set;

pub use endpoint::Endpoint;
pub use set::{DEFAULT_NAMESPACE, Policy, PolicySet};
