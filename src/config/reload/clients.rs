//! Keeps the clients in step with `--clients-file` and the key files that it names.
//! They load as one: a fault in any of them keeps the last good version of all.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocgate_telemetry::{ConfigHealth, ConfigKind};
use foldhash::HashMap;
use tokio::runtime::Handle;

use super::file_cache::{FileCache, FileVersion};
use super::reporter::{Invalid, Reporter};
use super::watch::Watch;
use crate::auth::{Clients, KeySet, Tokens};
use crate::policy::{self, ClientsReading, Findings, KeySource, Lines};

/// Publishes once before it returns, and again on each change until the watch is dropped.
/// Issuers' keys are fetched on the runtime that calls it.
pub fn start(
    file: &Path,
    needs_proof: bool,
    health: Arc<ConfigHealth>,
    publish: impl Fn(Arc<Clients>) + Send + Sync + 'static,
) -> Result<Watch, Invalid> {
    let mut source = ClientsFile::new(file, needs_proof);
    let mut last = source.read();
    Invalid::check(&last.findings)?;
    let mut live = Live {
        in_use: Version::default(),
        clients: Arc::default(),
        folder: source.folder().to_owned(),
        needs_proof,
        runtime: Handle::current(),
        report: Reporter::new(ConfigKind::Clients, health.clone()),
        health,
        publish,
    };
    live.offer(&last);
    Ok(Watch::following(last.paths.clone(), move |paths| {
        let version = source.read();
        if !version.is_same(&last) {
            live.offer(&version);
            paths.clone_from(&version.paths);
            last = version;
        }
        live.report.remind();
    }))
}

/// What is on disk. It may be used only if `findings` has no errors.
#[derive(Clone, Default)]
pub struct Version {
    pub file: Arc<ClientsReading>,
    /// The findings of the clients file and of its key files.
    pub findings: Findings,
    /// The keys of each `jwksFile`, by the issuer's name.
    key_files: HashMap<String, Arc<KeySet>>,
    paths: Vec<PathBuf>,
}

impl Version {
    fn is_same(&self, other: &Self) -> bool {
        self.file == other.file
            && self.findings == other.findings
            && self.new_key_files(other).next().is_none()
    }

    fn new_key_files(&self, before: &Self) -> impl Iterator<Item = &String> {
        let is_new = |(name, keys): &(&String, &Arc<KeySet>)| {
            !(before.key_files.get(*name)).is_some_and(|old| Arc::ptr_eq(old, keys))
        };
        self.key_files.iter().filter(is_new).map(|(name, _)| name)
    }

    fn changes_since(&self, before: &Self) -> Lines {
        let (old, new) = (&before.file.issuers, &self.file.issuers);
        let new_keys: Vec<_> = self.new_key_files(before).collect();
        let loaded = new
            .iter()
            .filter(|issuer| !old.contains(issuer) || new_keys.contains(&&issuer.name))
            .map(|issuer| format!("loaded issuer {}", issuer.name));
        let removed = old
            .iter()
            .filter(|issuer| !new.iter().any(|kept| kept.name == issuer.name))
            .map(|issuer| format!("removed issuer {}", issuer.name));
        let clients = policy::client_changes(&before.file.rules, &self.file.rules);
        loaded.chain(removed).chain(clients).collect()
    }
}

pub struct ClientsFile {
    path: PathBuf,
    needs_proof: bool,
    cache: FileCache<ClientsReading>,
    key_cache: FileCache<Result<Arc<KeySet>, String>>,
}

impl ClientsFile {
    /// `needs_proof` says whether every caller must show a certificate or a token.
    pub fn new(path: &Path, needs_proof: bool) -> Self {
        ClientsFile {
            path: path.to_owned(),
            needs_proof,
            cache: FileCache::new(policy::MAX_FILE_BYTES),
            key_cache: FileCache::new(policy::MAX_FILE_BYTES),
        }
    }

    /// What the paths in the file are relative to.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub fn read(&mut self) -> Version {
        let mut version = Version {
            paths: vec![self.path.clone()],
            ..Version::default()
        };
        let name = self.path.to_string_lossy();
        let parse = |bytes: Vec<u8>| policy::read_clients(&name, &bytes);
        match read(&mut self.cache, &self.path, parse) {
            Ok(file) => (version.findings, version.file) = (file.findings.clone(), file),
            Err(error) => (version.findings.errors)
                .push(format!("{name}: cannot read the clients file: {error}")),
        }
        if !self.needs_proof
            && let Some(fault) = version.file.fault_without_proof()
        {
            version.findings.errors.push(format!("{name}: {fault}"));
        }
        for issuer in &version.file.issuers {
            let KeySource::File(file) = &issuer.keys else {
                continue;
            };
            let path = self.folder().join(file);
            let place = format!("{}, the jwksFile of {}", path.display(), issuer.name);
            let parse = |bytes: Vec<u8>| KeySet::parse(&bytes).map(Arc::new);
            let keys = read(&mut self.key_cache, &path, parse).map_err(|error| error.to_string());
            match keys.and_then(|keys| (*keys).clone()) {
                Ok(keys) => {
                    let mut warnings = keys.skipped().to_vec();
                    // An empty set is not an error, because removing the last key is how that key
                    // is revoked.
                    if keys.is_empty() {
                        warnings.push("has no signing key, so every token is refused".into());
                    }
                    let placed = warnings.iter().map(|line| format!("{place}: {line}"));
                    version.findings.warnings.extend(placed);
                    version.key_files.insert(issuer.name.clone(), keys);
                }
                Err(error) => version.findings.errors.push(format!("{place}: {error}")),
            }
            version.paths.push(path);
        }
        self.key_cache.sweep();
        version
    }
}

fn read<T>(
    cache: &mut FileCache<T>,
    path: &Path,
    parse: impl FnOnce(Vec<u8>) -> T,
) -> io::Result<Arc<T>> {
    cache.read(path, FileVersion::of(path)?, parse)
}

struct Live<P> {
    in_use: Version,
    clients: Arc<Clients>,
    folder: PathBuf,
    needs_proof: bool,
    runtime: Handle,
    report: Reporter,
    health: Arc<ConfigHealth>,
    publish: P,
}

impl<P: Fn(Arc<Clients>)> Live<P> {
    fn offer(&mut self, version: &Version) {
        let (file, mut findings) = (&version.file, version.findings.clone());
        if findings.errors.is_empty() && file.rules.is_empty() {
            if file.has_list || self.clients.all().is_empty() {
                findings
                    .warnings
                    .push("the clients file lists no client, so every call is refused".to_owned());
            } else {
                findings.errors.push("no client is left, which is taken as an accident; to refuse every caller, write clients: []".to_owned());
            }
        }
        if !findings.errors.is_empty() {
            return self.report.refused(&findings.errors);
        }
        let (folder, before) = (&self.folder, &self.clients);
        let tokens = Tokens::new(
            file,
            &version.key_files,
            folder,
            &before.tokens,
            &self.runtime,
        );
        let anonymous = file.rules.iter().find(|rule| rule.matches(None, None));
        if let Some(rule) = anonymous.filter(|rule| !self.needs_proof && !rule.is_shut_out()) {
            findings.warnings.push(format!(
                "mTLS is off and {} matches every caller: anyone who can reach the port can allocate game servers, with no token",
                rule.name
            ));
        }
        self.clients = Arc::new(Clients::new(&file.rules, tokens, self.needs_proof, before));
        (self.publish)(self.clients.clone());
        let summary = match file.rules.len() {
            1 => "1 client".to_owned(),
            count => format!("{count} clients"),
        };
        let content = format!("{:?} {:?}", file.rules, file.issuers);
        self.health.set_content(ConfigKind::Clients, [content]);
        let changes = version.changes_since(&self.in_use).join("; ");
        self.report.loaded(summary, &changes, &findings.warnings);
        self.in_use = version.clone();
    }
}
