//! The Secrets that policies name, each watched by its name so that no other is ever received.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allocgate_config::policy::Policy;
use allocgate_config::reload::{Secret, SecretContent, SecretFiles, SecretFolder};
use bytes::Bytes;
use k8s_openapi::api::core::v1 as api;
use kube::{Api, Client};
use tokio::sync::Notify;

use crate::{Mirror, Status};

pub struct NamedSecrets {
    client: Client,
    changed: Arc<Notify>,
    /// By namespace and name.
    mirrors: BTreeMap<(String, String), Mirror<SecretFiles>>,
}

impl NamedSecrets {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        NamedSecrets {
            client,
            changed,
            mirrors: BTreeMap::new(),
        }
    }

    /// Watches these policies' Secrets and no others. Returns when each has been asked for once.
    pub async fn follow(&mut self, policies: &[Policy]) {
        let remote = policies
            .iter()
            .filter(|policy| !policy.endpoints.is_empty());
        let named: BTreeSet<_> = remote
            .filter_map(|policy| Some((policy.namespace.clone(), policy.secret_name.clone()?)))
            .collect();
        self.mirrors.retain(|secret, _| named.contains(secret));
        for secret in named {
            self.mirrors
                .entry(secret)
                .or_insert_with_key(|(namespace, name)| {
                    let api = Api::namespaced(self.client.clone(), namespace);
                    Mirror::start(api, Some(name), files, Arc::clone(&self.changed))
                });
        }
        for mirror in self.mirrors.values_mut() {
            mirror.started().await;
        }
    }

    /// `--local-allocator-secret` has no namespace, so it comes from the folder.
    pub fn lookup(&self, folder: &mut SecretFolder) -> impl FnMut(Option<&str>, &str) -> Secret {
        let mut from_folder = folder.lookup();
        move |namespace, name| match namespace {
            Some(namespace) => self.get(namespace, name),
            None => from_folder(None, name),
        }
    }

    pub fn get(&self, namespace: &str, name: &str) -> Secret {
        let mirror = self.mirrors.get(&(namespace.to_owned(), name.to_owned()));
        let content = mirror
            .map(Mirror::seen)
            .and_then(|seen| match &seen.status {
                Status::Stale(cause) => Some(SecretContent::Unreadable(cause.clone())),
                _ => seen
                    .objects
                    .values()
                    .next()
                    .cloned()
                    .map(SecretContent::Files),
            });
        let fix = || format!("create it in namespace {namespace}, with tls.crt and tls.key");
        Secret {
            name: format!("{namespace}/{name}"),
            content: content.unwrap_or_else(|| SecretContent::Missing(fix())),
        }
    }
}

fn files(secret: api::Secret, _before: Option<&SecretFiles>) -> SecretFiles {
    let mut data = secret.data.unwrap_or_default();
    let mut file = |name: &str| data.remove(name).map(|content| Bytes::from(content.0));
    SecretFiles {
        cert: file("tls.crt"),
        key: file("tls.key"),
        ca: file("ca.crt"),
    }
}
