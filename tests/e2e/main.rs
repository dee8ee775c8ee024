//! The real binary, real sockets and real TLS, against simulated clusters.

mod capacity;
mod demo;
mod failures;
mod faults;
mod overload;
mod protocols;
mod selection;
mod simulate;
mod simulated_cluster;
mod starting;
pub mod support;
