//! The real binary, real sockets and real TLS, against simulated clusters.

mod capacity;
mod faults;
mod overload;
mod simulated_cluster;
pub mod support;
