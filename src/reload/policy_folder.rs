//! The policy folder as one consistent reading.
//!
//! A reading counts only if the folder is the same before and after it, so a swap of the whole
//! folder never yields half of each version.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use foldhash::HashSet;

use super::file_cache::{FileCache, FileVersion};
use crate::policy::{self, Reading};

const MAX_TOTAL_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 200_000;
const MAX_DEPTH: usize = 32;
const MAX_TRIES: usize = 20;
/// The link that the kubelet swaps to update a mounted ConfigMap.
const DATA_LINK: &str = "..data";

pub struct PolicyFolder {
    root: PathBuf,
    cache: FileCache<Reading>,
    last: Option<Vec<Arc<Reading>>>,
}

impl PolicyFolder {
    pub fn new(root: &Path) -> Self {
        PolicyFolder {
            root: root.to_owned(),
            cache: FileCache::new(policy::MAX_FILE_BYTES),
            last: None,
        }
    }

    pub fn read(&mut self) -> Reading {
        self.last = None;
        self.read_if_changed().unwrap_or_default()
    }

    pub fn read_if_changed(&mut self) -> Option<Reading> {
        let files = self
            .read_files()
            .unwrap_or_else(|error| vec![Arc::new(Reading::failed(error))]);
        self.cache.sweep();
        if self.last.as_ref() == Some(&files) {
            return None;
        }
        Some(policy::combine(
            self.last.insert(files).iter().map(|file| &**file),
        ))
    }

    fn read_files(&mut self) -> Result<Vec<Arc<Reading>>, String> {
        let mut before = list(&self.root, "policy");
        for _ in 0..MAX_TRIES {
            let files = match &before {
                Ok(listing) => Ok(listing.iter().map(|file| self.read_file(file)).collect()),
                Err(error) => Err(error.clone()),
            };
            let after = list(&self.root, "policy");
            if after == before {
                return files;
            }
            before = after;
        }
        Err(format!(
            "{}: the folder keeps changing while it is read",
            self.root.display()
        ))
    }

    fn read_file(&mut self, file: &Listed) -> Arc<Reading> {
        let parse = |bytes: Vec<u8>| policy::read_file(&file.shown.to_string_lossy(), &bytes);
        let read = self.cache.read(&file.path, file.version, parse);
        read.unwrap_or_else(|error| {
            Arc::new(Reading::failed(format!(
                "{}: {error}",
                file.shown.display()
            )))
        })
    }
}

#[derive(PartialEq)]
pub struct Listed {
    pub path: PathBuf,
    /// The path without `..data`.
    pub shown: PathBuf,
    pub version: FileVersion,
}

/// The YAML and JSON files under `root`. `kind` says what they hold, for messages.
pub fn list(root: &Path, kind: &'static str) -> Result<Vec<Listed>, String> {
    let mut walk = Walk {
        kind,
        ..Walk::default()
    };
    walk.folder(root, root, 0)?;
    let sizes = walk.files.iter().map(|file| file.version.len);
    // A file over its own limit is never read, and gets its own message.
    if sizes
        .filter(|len| *len <= policy::MAX_FILE_BYTES)
        .sum::<u64>()
        > MAX_TOTAL_BYTES
    {
        return Err(format!(
            "{}: the {kind} files are too large; the limit is {} MiB in all",
            root.display(),
            MAX_TOTAL_BYTES >> 20
        ));
    }
    Ok(walk.files)
}

#[derive(Default)]
struct Walk {
    kind: &'static str,
    files: Vec<Listed>,
    /// Links are followed, so a folder can be reached twice, or from inside itself.
    visited: HashSet<(u64, u64)>,
    entries: usize,
}

impl Walk {
    fn folder(&mut self, folder: &Path, shown: &Path, depth: usize) -> Result<(), String> {
        let kind = self.kind;
        let unreadable = |error: io::Error| {
            format!(
                "{}: cannot read the {kind} folder: {error}",
                shown.display()
            )
        };
        let metadata = folder.metadata().map_err(unreadable)?;
        if !self.visited.insert((metadata.dev(), metadata.ino())) {
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(format!(
                "{}: folders are nested too deeply; the limit is {MAX_DEPTH}",
                shown.display()
            ));
        }
        for (name, path) in self.children(folder).map_err(unreadable)? {
            let shown = shown.join(name);
            match path.metadata() {
                Ok(metadata) if metadata.is_dir() => self.folder(&path, &shown, depth + 1)?,
                _ if !is_policy_file(&path) => {}
                Ok(metadata) => self.files.push(Listed {
                    path,
                    shown,
                    version: FileVersion::from(&metadata),
                }),
                Err(error) => return Err(format!("{}: {error}", shown.display())),
            }
        }
        Ok(())
    }

    /// The kubelet adds and removes a ConfigMap's visible links only after it swaps `..data`, so
    /// the files are taken from `..data` itself.
    fn children(&mut self, folder: &Path) -> io::Result<BTreeMap<PathBuf, PathBuf>> {
        let data = folder.join(DATA_LINK);
        let mounted = data.is_dir().then_some(data.as_path());
        let mut children = BTreeMap::new();
        for source in mounted.into_iter().chain([folder]) {
            for entry in fs::read_dir(source)? {
                self.entries += 1;
                if self.entries > MAX_ENTRIES {
                    return Err(io::Error::other(format!(
                        "too many files; the limit is {MAX_ENTRIES}"
                    )));
                }
                let entry = entry?;
                let (name, path) = (entry.file_name(), entry.path());
                let is_hidden = name.as_encoded_bytes().starts_with(b".") || name == "lost+found";
                let is_mount_link = mounted.is_some()
                    && path
                        .read_link()
                        .is_ok_and(|target| target.starts_with(DATA_LINK));
                if !is_hidden && !is_mount_link {
                    children.insert(name.into(), path);
                }
            }
        }
        Ok(children)
    }
}

fn is_policy_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["yaml", "yml", "json"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
    })
}
