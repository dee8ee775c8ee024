//! Watches the configuration's files, checks each new version and publishes it. Nothing else writes
//! configuration.
//!
//! A new version is built beside the live one and published whole. What cannot be used changes
//! nothing, and is reported until it is fixed.

mod access;
pub mod clients;
mod file_cache;
mod holds;
pub mod listener;
mod lost_policies;
mod policy_folder;
mod publisher;
mod reporter;
pub mod routing;
mod secret_folder;
mod secrets;
pub mod watch;
mod writers;

pub use access::{Access, Resolver, Routing, server_ca_warnings};
pub use file_cache::{FileCache, FileVersion};
pub use holds::held_edits;
pub use policy_folder::{PolicyFolder, list};
pub use publisher::Publisher;
pub use reporter::{Invalid, Reporter};
pub use routing::{PolicySource, RoutingSources};
pub use secret_folder::SecretFolder;
pub use secrets::{Secret, SecretContent, SecretFiles, Secrets};
pub use writers::wait_for_writers;
