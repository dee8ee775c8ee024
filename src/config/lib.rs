//! The operator's configuration, from the files to the values that a call uses.
//!
//! [`policy`] parses and checks policies and the clients file. [`auth`] matches a caller to the
//! clients file. [`reload`] watches the files, and publishes each version that is valid.

pub mod auth;
pub mod policy;
pub mod reload;
