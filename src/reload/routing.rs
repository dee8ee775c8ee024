//! Starts the source of policies and secrets that the settings name.

use std::path::PathBuf;
use std::sync::Arc;

use super::watch::Watch;
use super::{Invalid, PolicyFolder, Publisher, Routing, SecretFolder, kubernetes};
use crate::policy::Endpoint;
use crate::telemetry::ConfigHealth;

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

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("--policy-source=kubernetes: {0}")]
    Kubernetes(String),
}

/// Publishes once before it returns, and again on each change until the result is dropped.
pub async fn start(
    sources: RoutingSources,
    health: Arc<ConfigHealth>,
    publish: impl Fn(Routing) + Send + Sync + 'static,
) -> Result<Box<dyn Send + Sync>, StartError> {
    let publisher = Publisher::new(&sources, health, publish);
    match &sources.source {
        PolicySource::Files => Ok(Box::new(watch_folders(sources, publisher)?)),
        PolicySource::Kubernetes { namespaces } => {
            let started = kubernetes::start(&sources, namespaces, publisher).await;
            Ok(Box::new(started.map_err(StartError::Kubernetes)?))
        }
    }
}

fn watch_folders(sources: RoutingSources, mut publisher: Publisher) -> Result<Watch, Invalid> {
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
