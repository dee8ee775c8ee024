//! Reads a file again only when it may have changed, and parses it again only when it has.
//!
//! - An unchanged file gives the very same `Arc`, so callers compare pointers.
//! - A file that a writer still has open counts as unchanged. If it is new, reading it fails with
//!   [`io::ErrorKind::WouldBlock`].

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{Digest, SHA256, digest};
use foldhash::HashMap;

use super::holds::Hold;
use super::writers;

/// File times are coarse: a second write this soon after a first may leave them as they were.
const TIMESTAMP_GRAIN: Duration = Duration::from_secs(3);
/// Time for the event of a write to reach [`writers`].
const EVENT_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    /// The device, inode and time of birth. A new file may get the inode of a deleted one, so the
    /// time tells them apart.
    inode: (u64, u64, Option<SystemTime>),
    modified: (i64, i64),
    changed: (i64, i64),
    is_regular: bool,
    pub len: u64,
}

impl From<&Metadata> for FileVersion {
    fn from(file: &Metadata) -> Self {
        FileVersion {
            inode: (file.dev(), file.ino(), file.created().ok()),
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

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.inode == other.inode
    }

    /// How far its last change is from now. Another machine's clock may have set it.
    fn age(&self) -> Duration {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let changed = Duration::new(self.changed.0.unsigned_abs(), self.changed.1 as u32);
        now.unwrap_or_default().abs_diff(changed)
    }
}

pub struct FileCache<T> {
    max_bytes: u64,
    files: HashMap<PathBuf, Entry<T>>,
}

struct Entry<T> {
    loaded: Option<Loaded<T>>,
    hold: Option<Hold>,
    used: bool,
}

struct Loaded<T> {
    version: FileVersion,
    /// Whether the version can be trusted to change with the content.
    is_settled: bool,
    digest: Digest,
    value: Arc<T>,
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
        if let Some(entry) = self.files.get_mut(path)
            && let Some(loaded) = &entry.loaded
            && loaded.is_settled
            && loaded.version == version
        {
            (entry.used, entry.hold) = (true, None);
            return Ok(Arc::clone(&loaded.value));
        }
        let is_settled = version.age() > TIMESTAMP_GRAIN;
        let bytes = self.read_bounded(path, version)?;
        let digest = digest(&SHA256, &bytes);
        let entry = self.files.entry(path.to_owned()).or_insert(Entry {
            loaded: None,
            hold: None,
            used: true,
        });
        entry.used = true;
        match &mut entry.loaded {
            Some(loaded) if loaded.digest.as_ref() == digest.as_ref() => {
                (loaded.version, loaded.is_settled, entry.hold) = (version, is_settled, None);
            }
            _ => {
                if entry.admits(path, version) {
                    entry.loaded = Some(Loaded {
                        version,
                        is_settled,
                        digest,
                        value: Arc::new(parse(bytes)),
                    });
                }
            }
        }
        match &entry.loaded {
            Some(loaded) => Ok(Arc::clone(&loaded.value)),
            None => Err(io::Error::new(
                io::ErrorKind::WouldBlock,
                "a program is still writing the file",
            )),
        }
    }

    /// Forgets the files that were not read since the last sweep.
    pub fn sweep(&mut self) {
        self.files
            .retain(|_, entry| std::mem::take(&mut entry.used));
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

impl<T> Entry<T> {
    /// Whether new content, which was read as `version`, is complete. If not, it is held.
    fn admits(&mut self, path: &Path, version: FileVersion) -> bool {
        std::thread::sleep(EVENT_DELAY.saturating_sub(version.age()));
        if writers::is_being_written(path) {
            self.hold.get_or_insert_with(|| Hold::while_open(path));
            return false;
        }
        self.hold = None;
        // Its writer may have added the rest, and closed it, since it was read.
        FileVersion::of(path).ok() == Some(version)
    }
}
