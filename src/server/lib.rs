//! The gateway's ports.
//!
//! [`edge`] turns callers' gRPC and REST requests into calls of the core or of an agent, and writes
//! the replies.
//! [`admin`] serves the probes, the metrics and the status page.

pub mod admin;
pub mod edge;
