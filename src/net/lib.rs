//! The sockets' plumbing, which the gateway and the simulator share.
//!
//! [`listener`] binds ports and accepts connections. [`tls`] decides whom to trust and makes the
//! handshakes. Neither knows anything of allocations.

pub mod listener;
pub mod tls;
