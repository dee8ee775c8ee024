//! The call path: everything between an authenticated request and its reply.
//!
//! [`gateway`] owns a call. It has [`queues`] rewrite it, takes its order of clusters from
//! [`routing`], sends attempts through
//! [`upstream`], keeps its key with [`idempotency`], and gives servers that nobody got to
//! [`recovery`]. The last two keep their records in [`store`], and [`lookup`] is how any of them
//! asks whether a server exists. Nothing here listens on a port.

mod for_scaling;
pub mod gateway;
pub mod idempotency;
mod lookup;
pub mod queues;
pub mod recovery;
pub mod routing;
#[cfg(test)]
mod simulation;
pub mod store;
pub mod upstream;
