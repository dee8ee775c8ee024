//! Secrets from `--secrets-dir`: `<namespace>/<name>/` where that exists, else `<name>/`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::file_cache::{FileCache, FileVersion};
use super::secrets::{Secret, SecretContent, SecretFiles, SecretRef};
use crate::policy::is_secret_name;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// Replacing a folder leaves a moment with none, which must not take a cluster out.
const REPLACEMENT_GAP: Duration = Duration::from_millis(100);

pub struct SecretFolder {
    root: PathBuf,
    cache: FileCache<Bytes>,
    present: HashSet<String>,
}

impl SecretFolder {
    pub fn new(root: &Path) -> Self {
        SecretFolder {
            root: root.to_owned(),
            cache: FileCache::new(MAX_FILE_BYTES),
            present: HashSet::default(),
        }
    }

    /// Every secret in the folder. A subfolder that holds only folders is a namespace.
    pub fn list(&self) -> io::Result<BTreeSet<SecretRef>> {
        let mut all = BTreeSet::new();
        for outer in subfolders(&self.root)? {
            let folder = self.root.join(&outer);
            let inner = subfolders(&folder)?;
            if inner.is_empty() || folder.join("tls.crt").exists() {
                all.insert((None, outer.clone()));
            }
            all.extend(inner.into_iter().map(|name| (Some(outer.clone()), name)));
        }
        Ok(all)
    }

    /// A lookup for one reload. It reads each secret once, however many namespaces share it.
    pub fn lookup(&mut self) -> impl FnMut(Option<&str>, &str) -> Secret {
        self.cache.sweep();
        let were_present = std::mem::take(&mut self.present);
        let mut seen = HashMap::<String, Secret>::default();
        let mut has_waited = false;
        move |namespace, name| {
            let own = namespace.map(|namespace| format!("{namespace}/{name}"));
            let was_present = |name: &str| were_present.contains(name);
            let has_gone =
                |name: &str| was_present(name) && !self.root.join(name).join("tls.crt").exists();
            if !has_waited
                && (own.as_deref().is_some_and(has_gone)
                    || (!seen.contains_key(name) && has_gone(name)))
            {
                has_waited = true;
                std::thread::sleep(REPLACEMENT_GAP);
            }
            let found = own
                .filter(|own| self.root.join(own).is_dir())
                .unwrap_or_else(|| name.to_owned());
            let is_safe = is_secret_name(name) && namespace.is_none_or(is_secret_name);
            let read = |found: &String| Secret {
                name: found.clone(),
                content: if is_safe {
                    self.read(found)
                } else {
                    SecretContent::Missing("its name is not a plain folder name".to_owned())
                },
            };
            seen.entry(found).or_insert_with_key(read).clone()
        }
    }

    fn read(&mut self, name: &str) -> SecretContent {
        let folder = self.root.join(name);
        let mut file = |file: &str| {
            self.read_file(&folder.join(file))
                .map_err(|error| format!("{}: {error}", folder.join(file).display()))
        };
        match (file("tls.crt"), file("tls.key"), file("ca.crt")) {
            (Ok(None), Ok(None), Ok(None)) => {
                SecretContent::Missing(format!("put tls.crt and tls.key in {}", folder.display()))
            }
            (Ok(cert), Ok(key), Ok(ca)) => {
                if cert.is_some() {
                    self.present.insert(name.to_owned());
                }
                SecretContent::Files(SecretFiles { cert, key, ca })
            }
            (Err(error), _, _) | (_, Err(error), _) | (_, _, Err(error)) => {
                SecretContent::Unreadable(error)
            }
        }
    }

    fn read_file(&mut self, path: &Path) -> io::Result<Option<Bytes>> {
        match FileVersion::of(path).and_then(|version| self.cache.read(path, version, Bytes::from))
        {
            Ok(bytes) => Ok(Some(Bytes::clone(&bytes))),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

fn subfolders(folder: &Path) -> io::Result<Vec<String>> {
    let names = folder
        .read_dir()?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names
        .filter(|name| is_secret_name(name) && folder.join(name).is_dir())
        .collect())
}
