//! reload

pub mod watch;
