//! Joins policies and secrets into a [`Routing`], which says how each policy's cluster is dialled,
//! or why it cannot be.
//!
//! Secrets come from a lookup, so nothing here knows the file system. Equal credentials share one
//! `ClientTls`, also from one version to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use allocgate_net::tls::ClientTls;
use foldhash::{HashMap, HashSet};

use super::secrets::{Credentials, Secret, SecretRef, Secrets};
use crate::policy::{Endpoint, Lines, Policy, PolicySet};

/// One version of everything that a call needs to reach a cluster.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub policies: Arc<PolicySet>,
    /// Parallel to `policies.all()`. An error says why that policy cannot be used.
    pub access: Vec<Result<Access, String>>,
    /// The way to the allocator that `--local-allocator` names.
    pub local: Option<Result<Access, String>>,
}

#[derive(Clone, Debug)]
pub struct Access {
    pub endpoints: Vec<Endpoint>,
    pub tls: Arc<ClientTls>,
    pub local: bool,
}

/// TLS configurations, by the credentials' id and the policy's `serverCa`.
type Configs = HashMap<(Option<u64>, Option<Vec<u8>>), Result<Arc<ClientTls>, String>>;

#[derive(Default)]
pub struct Resolver {
    local_allocator: Option<Endpoint>,
    local_secret: Option<String>,
    wanted: BTreeSet<SecretRef>,
    secrets: Secrets,
    configs: Configs,
    routing: Routing,
}

impl Resolver {
    pub fn new(local_allocator: Option<Endpoint>, local_secret: Option<String>) -> Self {
        Resolver {
            local_allocator,
            local_secret,
            ..Resolver::default()
        }
    }

    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// Looks every secret up again; `policies` is `None` if they are as before. Returns the names
    /// of the secrets that changed.
    ///
    /// `lookup` gets a policy's namespace (`None` for the local allocator) and a secret's name.
    pub fn update(
        &mut self,
        policies: Option<Vec<Policy>>,
        lookup: impl FnMut(Option<&str>, &str) -> Secret,
    ) -> BTreeSet<String> {
        let has_new_policies = policies.is_some();
        if let Some(policies) = policies {
            let remote = policies
                .iter()
                .filter(|policy| !policy.endpoints.is_empty());
            let local = self
                .local_allocator
                .as_ref()
                .and(self.local_secret.clone())
                .map(|name| (None, name));
            self.wanted = remote
                .filter_map(|policy| {
                    Some((Some(policy.namespace.clone()), policy.secret_name.clone()?))
                })
                .chain(local)
                .collect();
            self.routing.policies = Arc::new(PolicySet::new(policies));
        }
        let changed = self.secrets.refresh(&self.wanted, lookup);
        if has_new_policies || !changed.is_empty() {
            self.rebuild();
        }
        changed
    }

    fn rebuild(&mut self) {
        let mut old = std::mem::take(&mut self.configs);
        let mut tls = |namespace: Option<&str>, secret: Option<&str>, server_ca: Option<&[u8]>| {
            let credentials = match secret.and_then(|name| self.secrets.get(namespace, name)) {
                Some(secret) => Some(
                    secret
                        .credentials
                        .as_deref()
                        .ok_or_else(|| secret.problem.clone().unwrap_or_default())?,
                ),
                None => None,
            };
            let key = (
                credentials.map(|credentials| credentials.id),
                server_ca.map(<[u8]>::to_vec),
            );
            let config = self.configs.entry(key).or_insert_with_key(|key| {
                old.remove(key)
                    .unwrap_or_else(|| client_tls(credentials, server_ca))
            });
            config.clone()
        };
        let local = self.local_allocator.clone().map(|endpoint| {
            let tls = tls(None, self.local_secret.as_deref(), None)?;
            Ok(Access {
                endpoints: vec![endpoint],
                tls,
                local: true,
            })
        });
        let access = |policy: &Policy| {
            if policy.endpoints.is_empty() {
                return local
                    .clone()
                    .unwrap_or_else(|| Err(Self::NO_LOCAL_ALLOCATOR.to_owned()));
            }
            let tls = tls(
                Some(&policy.namespace),
                policy.secret_name.as_deref(),
                policy.server_ca.as_deref(),
            )?;
            Ok(Access {
                endpoints: policy.endpoints.clone(),
                tls,
                local: false,
            })
        };
        self.routing.access = self.routing.policies.all().iter().map(access).collect();
        self.routing.local = local;
    }

    pub const NO_LOCAL_ALLOCATOR: &str =
        "it has no allocationEndpoints, and --local-allocator is not set";

    /// One warning for each policy that stands for the local cluster, if there is no local
    /// allocator.
    pub fn skipped(&self, policies: &[Policy]) -> Lines {
        let skipped = policies
            .iter()
            .filter(|policy| policy.endpoints.is_empty() && self.local_allocator.is_none());
        skipped
            .map(|policy| {
                format!(
                    "{}: policy {} is skipped: {}",
                    policy.origin,
                    policy.id(),
                    Self::NO_LOCAL_ALLOCATOR
                )
            })
            .collect()
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// One line for each fault in the credentials, with what it costs.
    pub fn errors(&self) -> Lines {
        let mut left_out = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (cluster, access) in self.clusters() {
            if let Err(cause) = access {
                left_out.entry(cause).or_default().insert(cluster);
            }
        }
        let stale = self
            .secrets
            .all()
            .filter(|secret| secret.credentials.is_some())
            .filter_map(|secret| secret.problem.as_ref());
        let stale = stale.map(|problem| format!("{problem}; its last good version stays in use"));
        let left_out = left_out.into_iter().map(|(cause, clusters)| {
            let named: Vec<_> = clusters.iter().take(10).copied().collect();
            let rest = if clusters.len() > named.len() {
                ", ..."
            } else {
                ""
            };
            let (policies, clusters) = (self.policies_with(cause), named.join(", "));
            format!("{policies}{cause}; clusters left out: {clusters}{rest}")
        });
        left_out.chain(stale).collect()
    }

    /// Begins an error with the policies that have this fault, because the mistake may be in their
    /// `secretName` and not in the secret.
    fn policies_with(&self, cause: &str) -> String {
        let policies = self.routing.policies.all().iter().zip(&self.routing.access);
        let mut faulty = policies.filter(|(policy, access)| {
            !policy.endpoints.is_empty() && access.as_ref().is_err_and(|why| why == cause)
        });
        let Some((first, _)) = faulty.next() else {
            return String::new();
        };
        let others = match faulty.count() {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        format!("{}: policy {}{others}: ", first.origin, first.id())
    }

    /// Certificates that stop working, now or soon.
    pub fn warnings(&self, now: SystemTime) -> Lines {
        let mut warnings: Lines = self.secrets.warnings(now).collect();
        let mut seen = HashSet::default();
        for (cluster, tls) in self
            .configs_in_use()
            .filter(|(_, tls)| seen.insert(Arc::as_ptr(tls)))
        {
            warnings.extend(
                tls.ca_warnings(now)
                    .into_iter()
                    .map(|warning| format!("CA of cluster {cluster}: {warning}")),
            );
        }
        warnings
    }

    /// When each secret's client certificate expires.
    pub fn client_expiries(&self) -> Vec<(String, SystemTime)> {
        self.secrets
            .usable()
            .map(|(name, credentials)| (name.to_owned(), credentials.identity.not_after()))
            .collect()
    }

    /// When each cluster's CA expires.
    pub fn ca_expiries(&self) -> Vec<(String, SystemTime)> {
        self.configs_in_use()
            .filter_map(|(cluster, tls)| Some((cluster.to_owned(), tls.ca_not_after()?)))
            .collect()
    }

    fn configs_in_use(&self) -> impl Iterator<Item = (&str, &Arc<ClientTls>)> {
        self.clusters()
            .filter_map(|(cluster, access)| Some((cluster, &access.as_ref().ok()?.tls)))
    }

    fn clusters(&self) -> impl Iterator<Item = (&str, &Result<Access, String>)> {
        let policies = self.routing.policies.all().iter().zip(&self.routing.access);
        let remote = policies
            .filter(|(policy, _)| !policy.endpoints.is_empty())
            .map(|(policy, access)| {
                let name = if policy.cluster_name.is_empty() {
                    &policy.name
                } else {
                    &policy.cluster_name
                };
                (name.as_str(), access)
            });
        remote.chain(self.routing.local.iter().map(|access| ("local", access)))
    }
}

/// The `serverCa` part of [`Resolver::warnings`], for when there are no secrets to look at.
pub fn server_ca_warnings(policies: &[Policy], now: SystemTime) -> Lines {
    let (mut warnings, mut seen) = (Lines::default(), HashSet::default());
    for policy in policies {
        if let Some(ca) = policy.server_ca.as_deref().filter(|ca| seen.insert(*ca)) {
            let found = ClientTls::new(None, &[ca])
                .map_or_else(|error| vec![error.to_string()], |tls| tls.ca_warnings(now));
            warnings.extend(found.iter().map(|warning| {
                format!("{}: spec.connectionInfo.serverCa: {warning}", policy.origin)
            }));
        }
    }
    warnings
}

fn client_tls(
    credentials: Option<&Credentials>,
    server_ca: Option<&[u8]>,
) -> Result<Arc<ClientTls>, String> {
    if let (Some(ready), None) = (
        credentials.and_then(|credentials| credentials.tls.clone()),
        server_ca,
    ) {
        return Ok(ready);
    }
    let cas: Vec<_> = credentials
        .and_then(Credentials::ca)
        .into_iter()
        .chain(server_ca)
        .collect();
    let tls = ClientTls::new(credentials.map(|credentials| &credentials.identity), &cas);
    tls.map(Arc::new)
        .map_err(|error| format!("serverCa: {error}"))
}
