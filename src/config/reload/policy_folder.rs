//! The policy folder as one consistent reading.
//!
//! - A reading counts only if the folder is the same before and after it, so a swap of the whole
//!   folder never yields half of each version.
//! - An edit that loses a policy may be unfinished, which [`LostPolicies`] judges.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use foldhash::HashSet;

use super::file_cache::{FileCache, FileVersion};
use super::lost_policies::{File, Files, LostPolicies};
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
    /// Whether `last` goes into use: the publisher refuses errors, and a set with no policy.
    is_usable: bool,
    lost: LostPolicies,
}

impl PolicyFolder {
    pub fn new(root: &Path) -> Self {
        PolicyFolder {
            root: root.to_owned(),
            cache: FileCache::new(policy::MAX_FILE_BYTES),
            last: None,
            is_usable: false,
            lost: LostPolicies::default(),
        }
    }

    pub fn read(&mut self) -> Reading {
        self.last = None;
        self.read_if_changed().unwrap_or_default()
    }

    pub fn read_if_changed(&mut self) -> Option<Reading> {
        let files = self.read_files().map(|files| self.lost.screen(files));
        self.cache.sweep();
        let readings = match &files {
            Ok(files) => Vec::from_iter(files.values().flat_map(|file| file.reading.clone())),
            Err(error) => vec![Arc::new(Reading::failed(error.clone()))],
        };
        let mut set = None;
        if self.last.as_ref() != Some(&readings) {
            let new = set.insert(policy::combine(readings.iter().map(|file| &**file)));
            self.is_usable = new.findings.errors.is_empty() && !new.policies.is_empty();
            self.last = Some(readings);
        }
        if self.is_usable {
            self.lost.in_use = files.unwrap_or_default();
        }
        set
    }

    fn read_files(&mut self) -> Result<Files, String> {
        let mut before = list(&self.root, "policy");
        for _ in 0..MAX_TRIES {
            let listed = before.iter().flatten();
            let files = Files::from_iter(listed.map(|listed| {
                let file = File {
                    path: listed.path.clone(),
                    version: listed.version,
                    reading: self.read_file(listed),
                };
                (listed.shown.clone(), file)
            }));
            let after = list(&self.root, "policy");
            if after == before {
                return after.map(|_| files);
            }
            before = after;
        }
        Err(format!(
            "{}: the folder keeps changing while it is read",
            self.root.display()
        ))
    }

    /// `None` for a file that was added to a running gateway's folder and is not complete.
    fn read_file(&mut self, file: &Listed) -> Option<Arc<Reading>> {
        let parse = |bytes: Vec<u8>| policy::read_file(&file.shown.to_string_lossy(), &bytes);
        match self.cache.read(&file.path, file.version, parse) {
            Ok(reading) => Some(reading),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.last.is_some() => None,
            Err(error) => {
                let error = format!("{}: {error}", file.shown.display());
                Some(Arc::new(Reading::failed(error)))
            }
        }
    }
}

#[derive(Clone, PartialEq)]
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
