//! The real binary, real sockets and real TLS, against simulated clusters.

mod simulated_cluster;
pub mod support;
