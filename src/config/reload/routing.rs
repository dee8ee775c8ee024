//! Where policies and secrets come from, and the source that reads them from folders.

use std::path::PathBuf;

use super::watch::Watch;
use super::{Invalid, PolicyFolder, Publisher, SecretFolder};
use crate::policy::Endpoint;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicySource {
    Files,
    Kubernetes { namespaces: Vec<String> },
}

#[derive(Clone, Debug)]
pub struct RoutingSources {
    pub source: PolicySource,
    pub policy_dir: PathBuf,
    pub secrets_dir: PathBuf,
    pub local_allocator: Option<Endpoint>,
    pub local_allocator_secret: Option<String>,
}

/// Publishes once before it returns, and again on each change until the result is dropped.
pub fn watch_folders(sources: RoutingSources, mut publisher: Publisher) -> Result<Watch, Invalid> {
    let mut policies = PolicyFolder::new(&sources.policy_dir);
    let mut secrets = SecretFolder::new(&sources.secrets_dir);
    let first = policies.read();
    Invalid::check(&first.findings)?;
    publisher.update(Some(first), secrets.lookup());
    Ok(Watch::start(
        vec![sources.policy_dir, sources.secrets_dir],
        move || {
            publisher.update(policies.read_if_changed(), secrets.lookup());
        },
    ))
}
