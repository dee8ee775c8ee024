//! Where policies and their secrets come from, and one reading of them for `check` and `explain`.

use std::path::Path;

use allocgate_config::policy::Reading;
use allocgate_config::reload::{PolicyFolder, PolicySource, Resolver, Secret, SecretFolder};
use clap::ValueEnum;

use super::Error;

/// `serve`'s default, for a command that needs secrets and is not told where they are.
pub const SERVES_SECRETS_DIR: &str = "certs/secrets";

#[derive(clap::Args)]
pub struct SourceArgs {
    /// Where policies and their secrets come from.
    #[arg(
        long,
        env,
        default_value = "files",
        ignore_case = true,
        help_heading = "Configuration"
    )]
    policy_source: Source,
    /// With --policy-source=kubernetes: only these namespaces.
    #[arg(long, env, value_delimiter = ',', help_heading = "Configuration")]
    kubernetes_namespaces: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Source {
    Files,
    Kubernetes,
}

impl SourceArgs {
    pub fn source(&self) -> PolicySource {
        let namespaces = self.kubernetes_namespaces.iter();
        match self.policy_source {
            Source::Files => PolicySource::Files,
            Source::Kubernetes => PolicySource::Kubernetes {
                namespaces: namespaces.filter(|it| !it.is_empty()).cloned().collect(),
            },
        }
    }
}

/// Finds a Kubernetes Secret by its namespace and name.
type SecretLookup = Box<dyn Fn(&str, &str) -> Secret>;

/// The policies as they are now.
pub struct Loaded {
    pub reading: Reading,
    /// `None`: the policies are files, and their secrets are in a folder.
    pub secrets: Option<SecretLookup>,
}

impl Loaded {
    pub fn from_folder(dir: &Path) -> Self {
        Self {
            reading: PolicyFolder::new(dir).read(),
            secrets: None,
        }
    }

    #[cfg(feature = "production")]
    pub async fn from_kubernetes(namespaces: &[String]) -> Result<Self, Error> {
        let (reading, secrets) = allocgate_kubernetes::source::read_once(namespaces)
            .await
            .map_err(|error| format!("--policy-source=kubernetes: {error}"))?;
        Ok(Self {
            reading,
            secrets: Some(Box::new(move |namespace, name| {
                secrets.get(namespace, name)
            })),
        })
    }

    #[cfg(not(feature = "production"))]
    pub async fn from_kubernetes(_: &[String]) -> Result<Self, Error> {
        Err(format!("--policy-source=kubernetes: {}", crate::app::NO_KUBERNETES).into())
    }

    /// Gives the resolver the policies and their secrets.
    pub fn resolve(&self, resolver: &mut Resolver, secrets_dir: &Path) {
        let mut folder = SecretFolder::new(secrets_dir);
        let policies = Some(self.reading.policies.clone());
        let mut from_folder = folder.lookup();
        // `--local-allocator-secret` has no namespace, so it always comes from the folder.
        resolver.update(policies, |namespace, name| {
            match self.secrets.as_ref().zip(namespace) {
                Some((from_cluster, namespace)) => from_cluster(namespace, name),
                None => from_folder(namespace, name),
            }
        });
    }
}
