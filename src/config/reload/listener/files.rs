//! Reads the listener's two folders. Reading and parsing are apart, so that a poll only compares.

use crate::reload::file_cache::{FileCache, FileVersion};
use allocgate_net::tls::{Identity, TlsError, Trust};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

/// This is about five times a distribution's whole root bundle.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CA_FILES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ListenerError {
    #[error(
        "cannot read {path}: {reason}; --tls-dir needs tls.crt and tls.key (`allocgate certs` makes a pair for development)"
    )]
    PairUnreadable { path: PathBuf, reason: String },
    #[error("tls.crt and tls.key in {dir}: {reason}")]
    PairInvalid { dir: PathBuf, reason: TlsError },
    #[error("tls.crt in {dir}: {reason}")]
    PairOutOfDate { dir: PathBuf, reason: String },
    #[error(
        "cannot read {dir}: {reason}; --client-ca-dir needs a folder with the certificates that callers are trusted by"
    )]
    CaFolderUnreadable { dir: PathBuf, reason: String },
    #[error("{dir} has over {MAX_CA_FILES} certificate files; trust the callers' CA instead")]
    TooManyCaFiles { dir: PathBuf },
}

#[derive(PartialEq)]
pub struct PairFiles {
    pub dir: PathBuf,
    cert: Bytes,
    key: Bytes,
}

impl PairFiles {
    pub fn read(dir: &Path) -> Result<Self, ListenerError> {
        Self::read_through(&mut new_cache(), dir)
    }

    pub(super) fn read_through(
        cache: &mut FileCache<Bytes>,
        dir: &Path,
    ) -> Result<Self, ListenerError> {
        let mut read = |name| {
            let path = dir.join(name);
            read_file(cache, &path).map_err(|error| ListenerError::PairUnreadable {
                path,
                reason: error.to_string(),
            })
        };
        Ok(Self {
            dir: dir.to_owned(),
            cert: read("tls.crt")?,
            key: read("tls.key")?,
        })
    }

    pub fn parse(&self) -> Result<Identity, ListenerError> {
        Identity::from_pem(&self.cert, &self.key).map_err(|reason| ListenerError::PairInvalid {
            dir: self.dir.clone(),
            reason,
        })
    }
}

#[derive(PartialEq)]
pub struct CaFiles {
    dir: PathBuf,
    files: BTreeMap<String, Result<Bytes, String>>,
}

impl CaFiles {
    pub fn read(dir: &Path) -> Result<Self, ListenerError> {
        Self::read_through(&mut new_cache(), dir)
    }

    pub(super) fn read_through(
        cache: &mut FileCache<Bytes>,
        dir: &Path,
    ) -> Result<Self, ListenerError> {
        let unreadable = |error: io::Error| ListenerError::CaFolderUnreadable {
            dir: dir.to_owned(),
            reason: error.to_string(),
        };
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(dir).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !is_certificate_name(&name) {
                continue;
            }
            if files.len() == MAX_CA_FILES {
                return Err(ListenerError::TooManyCaFiles { dir: dir.into() });
            }
            let content =
                read_file(cache, &entry.path()).map_err(|e| format!("cannot read it: {e}"));
            files.insert(name, content);
        }
        Ok(Self {
            dir: dir.to_owned(),
            files,
        })
    }

    /// A bad file is left out, not refused: emptying a file must be able to withdraw its trust.
    pub fn parse(&self) -> ClientCas {
        let mut trust = Trust::default();
        let mut left_out = Vec::new();
        for (name, content) in &self.files {
            let added = match content {
                Ok(pem) => trust.add_pem(name, pem).map_err(|error| error.to_string()),
                Err(reason) => Err(reason.clone()),
            };
            if let Err(reason) = added {
                let path = self.dir.join(name);
                left_out.push(format!("{} trusts nobody: {reason}", path.display()));
            }
        }
        ClientCas {
            dir: self.dir.clone(),
            trust: trust.into(),
            left_out,
        }
    }
}

pub struct ClientCas {
    dir: PathBuf,
    pub trust: std::sync::Arc<Trust>,
    left_out: Vec<String>,
}

impl ClientCas {
    pub fn warnings(&self, now: SystemTime) -> Vec<String> {
        let dated = self.trust.warnings(now).into_iter();
        let dated = dated.map(|(name, why)| format!("{}: {why}", self.dir.join(name).display()));
        let nobody = self.trust.is_empty().then(|| {
            let dir = self.dir.display();
            format!("{dir} has no usable *.crt or *.pem file, so every caller is refused")
        });
        let left_out = self.left_out.iter().cloned();
        left_out.chain(dated).chain(nobody).collect()
    }
}

fn is_certificate_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    !name.starts_with('.') && (name.ends_with(".crt") || name.ends_with(".pem"))
}

pub(super) fn new_cache() -> FileCache<Bytes> {
    FileCache::new(MAX_FILE_BYTES)
}

fn read_file(cache: &mut FileCache<Bytes>, path: &Path) -> io::Result<Bytes> {
    let content = cache.read(path, FileVersion::of(path)?, Bytes::from)?;
    Ok(Bytes::clone(&content))
}
