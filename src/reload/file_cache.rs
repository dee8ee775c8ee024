//! Reads a file again only when it may have changed, and parses it again only when it has.
//!
//! An unchanged file gives the very same `Arc`, so callers compare pointers.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{Digest, SHA256, digest};
use foldhash::HashMap;

/// File times are coarse: a second write this soon after a first may leave them as they were.
const TIMESTAMP_GRAIN_SECONDS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    inode: (u64, u64),
    modified: (i64, i64),
    changed: (i64, i64),
    is_regular: bool,
    pub len: u64,
}

impl From<&Metadata> for FileVersion {
    fn from(file: &Metadata) -> Self {
        FileVersion {
            inode: (file.dev(), file.ino()),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
            is_regular: file.is_file(),
            len: file.len(),
        }
    }
}

impl FileVersion {
    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(Self::from(&path.metadata()?))
    }

    fn is_settled(&self) -> bool {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        now.as_secs().abs_diff(self.changed.0.unsigned_abs()) > TIMESTAMP_GRAIN_SECONDS
    }
}

pub struct FileCache<T> {
    max_bytes: u64,
    files: HashMap<PathBuf, Cached<T>>,
}

struct Cached<T> {
    /// `None` while the version cannot be trusted to change with the content.
    version: Option<FileVersion>,
    digest: Digest,
    value: Arc<T>,
    used: bool,
}

impl<T> FileCache<T> {
    pub fn new(max_bytes: u64) -> Self {
        FileCache {
            max_bytes,
            files: HashMap::default(),
        }
    }

    pub fn read(
        &mut self,
        path: &Path,
        version: FileVersion,
        parse: impl FnOnce(Vec<u8>) -> T,
    ) -> io::Result<Arc<T>> {
        if let Some(cached) = self.files.get_mut(path)
            && cached.version == Some(version)
        {
            cached.used = true;
            return Ok(Arc::clone(&cached.value));
        }
        let settled = version.is_settled().then_some(version);
        let bytes = self.read_bounded(path, version)?;
        let digest = digest(&SHA256, &bytes);
        let value = match self.files.get(path) {
            Some(cached) if cached.digest.as_ref() == digest.as_ref() => Arc::clone(&cached.value),
            _ => Arc::new(parse(bytes)),
        };
        self.files.insert(
            path.to_owned(),
            Cached {
                version: settled,
                digest,
                value: Arc::clone(&value),
                used: true,
            },
        );
        Ok(value)
    }

    /// Forgets the files that were not read since the last sweep.
    pub fn sweep(&mut self) {
        self.files
            .retain(|_, cached| std::mem::take(&mut cached.used));
    }

    fn read_bounded(&self, path: &Path, version: FileVersion) -> io::Result<Vec<u8>> {
        // Opening a pipe would block every later reload.
        if !version.is_regular {
            return Err(io::Error::other("not a regular file"));
        }
        let too_large = || {
            io::Error::other(format!(
                "the file is too large; the limit is {} MiB",
                self.max_bytes >> 20
            ))
        };
        if version.len > self.max_bytes {
            return Err(too_large());
        }
        let mut bytes = Vec::with_capacity(version.len as usize + 1);
        let read = File::open(path)?
            .take(self.max_bytes + 1)
            .read_to_end(&mut bytes)?;
        if read as u64 > self.max_bytes {
            return Err(too_large());
        }
        Ok(bytes)
    }
}
