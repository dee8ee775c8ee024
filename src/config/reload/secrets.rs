//! The clusters' client credentials, wherever they are stored.
//!
//! A secret that turns bad keeps its last good content, but one that is removed is no longer used.
//! Equal content is parsed once and shared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use allocgate_net::tls::{ClientTls, Identity};
use bytes::Bytes;
use foldhash::HashMap;

/// What a store has for a policy's `secretName`.
#[derive(Clone, Debug)]
pub struct Secret {
    /// Tells this secret from every other in the store. It is used in messages and metrics.
    pub name: String,
    pub content: SecretContent,
}

#[derive(Clone, Debug)]
pub enum SecretContent {
    Files(SecretFiles),
    /// The secret does not exist, so its clusters are left out. The text says how to supply it.
    Missing(String),
    /// The secret cannot be read, for this reason. Its last good content stays in use.
    Unreadable(String),
}

/// `tls.crt`, `tls.key` and `ca.crt`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SecretFiles {
    pub cert: Option<Bytes>,
    pub key: Option<Bytes>,
    pub ca: Option<Bytes>,
}

impl std::fmt::Debug for SecretFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SecretFiles").finish_non_exhaustive()
    }
}

/// A policy's namespace (`None` for `--local-allocator-secret`) and the secret's name.
pub type SecretRef = (Option<String>, String);

pub struct Credentials {
    /// An id is never reused, so other caches can use it to stand for this content.
    pub id: u64,
    pub identity: Identity,
    pub files: SecretFiles,
    /// The TLS configuration for policies that add no `serverCa`. It is `None` without a `ca.crt`.
    pub tls: Option<Arc<ClientTls>>,
}

impl Credentials {
    /// cert-manager writes an empty `ca.crt` when the issuer has none.
    pub fn ca(&self) -> Option<&[u8]> {
        self.files
            .ca
            .as_deref()
            .filter(|ca| !ca.trim_ascii().is_empty())
    }
}

#[derive(Clone)]
pub struct Resolved {
    pub name: String,
    pub credentials: Option<Arc<Credentials>>,
    pub problem: Option<String>,
}

impl Resolved {
    fn state(&self) -> (&str, Option<u64>, Option<&str>) {
        (
            &self.name,
            self.credentials.as_ref().map(|credentials| credentials.id),
            self.problem.as_deref(),
        )
    }
}

#[derive(Default)]
pub struct Secrets {
    by_reference: HashMap<SecretRef, Resolved>,
    by_name: BTreeMap<String, Resolved>,
    by_content: HashMap<SecretFiles, Arc<Credentials>>,
    last_id: u64,
}

impl Secrets {
    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<&Resolved> {
        self.by_reference
            .get(&(namespace.map(str::to_owned), name.to_owned()))
    }

    pub fn all(&self) -> impl Iterator<Item = &Resolved> {
        self.by_name.values()
    }

    pub fn usable(&self) -> impl Iterator<Item = (&str, &Credentials)> {
        self.all()
            .filter_map(|secret| Some((secret.name.as_str(), secret.credentials.as_deref()?)))
    }

    pub fn summary(&self) -> String {
        format!("{} loaded", self.usable().count())
    }

    pub fn warnings(&self, now: SystemTime) -> impl Iterator<Item = String> {
        self.usable().flat_map(move |(name, credentials)| {
            let warnings = credentials.identity.warnings(now).into_iter();
            warnings.map(move |warning| format!("secret {name}: {warning}"))
        })
    }

    pub fn ca_warnings(&self, now: SystemTime) -> impl Iterator<Item = String> {
        self.usable().flat_map(move |(name, credentials)| {
            let warnings = credentials
                .tls
                .iter()
                .flat_map(move |tls| tls.ca_warnings(now));
            warnings.map(move |warning| format!("secret {name}: ca.crt: {warning}"))
        })
    }

    pub fn out_of_date(&self, now: SystemTime) -> impl Iterator<Item = String> {
        self.usable().filter_map(move |(name, credentials)| {
            let reason = credentials.identity.out_of_date(now)?;
            Some(format!(
                "secret {name} will be refused by its clusters: {reason}"
            ))
        })
    }

    /// Returns the names of the secrets that are new, or differ from the last time.
    pub fn refresh(
        &mut self,
        wanted: &BTreeSet<SecretRef>,
        mut lookup: impl FnMut(Option<&str>, &str) -> Secret,
    ) -> BTreeSet<String> {
        let references_before = std::mem::take(&mut self.by_reference);
        let names_before = std::mem::take(&mut self.by_name);
        let mut changed = BTreeSet::new();
        for reference in wanted {
            let secret = lookup(reference.0.as_deref(), &reference.1);
            let before = references_before.get(reference);
            let resolved = match self.by_name.get(&secret.name) {
                Some(resolved) => resolved.clone(),
                None => {
                    // A namespace's own secret, half-written, falls back on what the namespace used
                    // before. The shared one never falls back on a single namespace's.
                    let inherited = before.filter(|_| secret.name != reference.1);
                    let last_good = names_before.get(&secret.name).or(inherited);
                    let resolved =
                        self.resolve(secret, last_good.and_then(|last| last.credentials.clone()));
                    self.by_name.insert(resolved.name.clone(), resolved.clone());
                    resolved
                }
            };
            if before
                .or(names_before.get(&resolved.name))
                .map(Resolved::state)
                != Some(resolved.state())
            {
                changed.insert(resolved.name.clone());
            }
            self.by_reference.insert(reference.clone(), resolved);
        }
        drop((references_before, names_before));
        self.by_content
            .retain(|_, credentials| Arc::strong_count(credentials) > 1);
        changed
    }

    fn resolve(
        &mut self,
        Secret { name, content }: Secret,
        last_good: Option<Arc<Credentials>>,
    ) -> Resolved {
        let loaded = match content {
            SecretContent::Missing(fix) => {
                let problem = Some(format!("secret {name} is missing: {fix}"));
                return Resolved {
                    name,
                    credentials: None,
                    problem,
                };
            }
            SecretContent::Unreadable(cause) => Err(cause),
            SecretContent::Files(files) => self.load(files, last_good.as_deref()),
        };
        match loaded {
            Ok(credentials) => {
                if credentials.ca().is_none() && last_good.is_some_and(|last| last.ca().is_some()) {
                    tracing::warn!(
                        secret = name,
                        "a secret has lost its ca.crt; its clusters are now verified by serverCa, or else the system's roots"
                    );
                }
                Resolved {
                    name,
                    credentials: Some(credentials),
                    problem: None,
                }
            }
            Err(cause) => {
                let problem = Some(format!("secret {name} is refused: {cause}"));
                Resolved {
                    name,
                    credentials: last_good,
                    problem,
                }
            }
        }
    }

    fn load(
        &mut self,
        files: SecretFiles,
        last_good: Option<&Credentials>,
    ) -> Result<Arc<Credentials>, String> {
        if files.ca.as_ref().is_some_and(Bytes::is_empty)
            && last_good.is_some_and(|last| last.ca().is_some())
        {
            return Err("ca.crt is empty (zero bytes), so it is taken as half-written; fill it or delete it".to_owned());
        }
        let credentials = match self.by_content.get(&files) {
            Some(known) => Arc::clone(known),
            None => self.parse(files)?,
        };
        let in_use = last_good.map(|last| &last.identity);
        if let Some(reason) = credentials
            .identity
            .cannot_replace(in_use, SystemTime::now())
        {
            return Err(reason);
        }
        Ok(credentials)
    }

    fn parse(&mut self, files: SecretFiles) -> Result<Arc<Credentials>, String> {
        let cert = files.cert.as_deref().ok_or("it has no tls.crt")?;
        let key = files.key.as_deref().ok_or("it has no tls.key")?;
        let identity = Identity::from_pem(cert, key).map_err(|error| error.to_string())?;
        self.last_id += 1;
        let mut credentials = Credentials {
            id: self.last_id,
            identity,
            files: files.clone(),
            tls: None,
        };
        if let Some(ca) = credentials.ca() {
            let tls = ClientTls::new(Some(&credentials.identity), &[ca])
                .map_err(|error| format!("ca.crt: {error}"))?;
            credentials.tls = Some(Arc::new(tls));
        }
        Ok(Arc::clone(
            self.by_content
                .entry(files)
                .or_insert(Arc::new(credentials)),
        ))
    }
}
