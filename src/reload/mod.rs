//! reload

pub mod listener;
pub mod watch;
