//! Which files a program is still writing.
//!
//! - On Linux, every watch reports opens, writes and closes here. A file is being written from a
//!   write until its writer closes it.
//! - Events do not say whose close it was, and the kernel merges equal ones, so they cannot be
//!   counted. After a close, any other writer is looked for in `/proc`, as is one that began before
//!   its folder was watched. That shows the same user's processes in the same container.
//! - The record is the process's and not a watch's, because files are also read on other threads.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind, RenameMode};
use notify::{Event, EventKind};
use parking_lot::Mutex;

/// A file's activity is remembered for this long after its last event.
const REMEMBERED: Duration = Duration::from_secs(60);
/// An open this soon after a write event belongs to it. The kernel reports an open that creates a
/// file (or, before 6.10, truncates it) just after that change.
const SAME_CALL: Duration = Duration::from_millis(20);
const START_POLL: Duration = Duration::from_millis(100);

/// Each file's recent activity, by its canonical path.
static FILES: Mutex<BTreeMap<PathBuf, Activity>> = Mutex::new(BTreeMap::new());
static FOUND_IN_PROC: Mutex<Vec<Descriptor>> = Mutex::new(Vec::new());
/// When the latest search of `/proc` began.
static SEARCHED: Mutex<Option<Instant>> = Mutex::new(None);

#[derive(Default)]
struct Activity {
    /// How often the file is open. A write event with no open only set the file's time, and no
    /// close will follow it.
    opens: u32,
    /// The file's inode, while its writer has not closed it.
    unclosed: Option<u64>,
    /// When it was last created or written under this name.
    written: Option<Instant>,
    /// When it was last renamed to this name.
    renamed: Option<Instant>,
    /// When a writer last closed it.
    closed: Option<Instant>,
}

/// Another process's descriptor that is open for writing.
#[derive(Clone)]
struct Descriptor {
    link: PathBuf,
    file: PathBuf,
}

impl Descriptor {
    fn is_open(&self) -> bool {
        self.link.read_link().is_ok_and(|file| file == self.file)
    }
}

pub fn is_being_written(path: &Path) -> bool {
    let (Ok(path), inode) = (path.canonicalize(), inode(path)) else {
        return false;
    };
    let files = FILES.lock();
    let file = files.get(&path);
    if file.is_some_and(|file| file.unclosed.is_some() && file.unclosed == inode) {
        return true;
    }
    // A file that was moved here, or whose folder is new, may have been opened out of our sight.
    let folders = path.ancestors().skip(1).filter_map(|step| files.get(step));
    let search_after = folders
        .map(|folder| folder.written.max(folder.renamed))
        .chain(file.map(|file| file.closed.max(file.renamed)))
        .max()
        .flatten();
    drop(files);
    // This gives `Some(false)` if every writer that was found has gone. One of them may have left
    // the file to a child, so that calls for a new search.
    let is_open = || {
        let found = FOUND_IN_PROC.lock();
        let its_writers = found.iter().filter(|found| found.file == path);
        its_writers.map(Descriptor::is_open).max()
    };
    let searched = *SEARCHED.lock();
    if search_after > searched || is_open() == Some(false) {
        search_processes();
    }
    is_open() == Some(true)
}

/// Whether it lately came to this path by being created or written, and not by a rename.
///
/// The latest event on the way to it decides. A folder that was swapped brings its files by a
/// rename, and a new folder's first files are made before it can be watched.
pub fn was_written_in_place(path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_default();
    let steps = path.ancestors().filter_map(|step| {
        let folder = step.parent()?.canonicalize().ok()?;
        Some(folder.join(step.file_name()?))
    });
    let steps = Vec::from_iter(steps.chain(path.canonicalize()));
    let files = FILES.lock();
    let steps = steps.iter().filter_map(|step| files.get(step));
    let written = steps.clone().filter_map(|step| step.written).max();
    written > steps.filter_map(|step| step.renamed).max()
}

pub fn observe(event: &Event) {
    let mut files = FILES.lock();
    if event.need_rescan() {
        // A close may be among the events that were lost.
        return files.clear();
    }
    let Some(path) = event.paths.first() else {
        return;
    };
    let file = files.entry(path.clone()).or_default();
    match event.kind {
        EventKind::Create(_) => {
            *file = Activity::default();
            file.written = Some(Instant::now());
        }
        EventKind::Access(AccessKind::Open(_)) => {
            if file.opens == 0 && file.written.is_some_and(|at| at.elapsed() < SAME_CALL) {
                file.unclosed = inode(path);
            }
            file.opens += 1;
        }
        EventKind::Modify(ModifyKind::Data(_)) => {
            file.written = Some(Instant::now());
            if file.opens > 0 && file.unclosed.is_none() {
                file.unclosed = inode(path);
            }
        }
        EventKind::Access(AccessKind::Close(AccessMode::Write)) => {
            (file.opens, file.unclosed) = (0, None);
            file.closed = Some(Instant::now());
        }
        EventKind::Access(AccessKind::Close(_)) => {
            file.opens = file.opens.saturating_sub(1);
            file.unclosed = file.unclosed.filter(|_| file.opens > 0);
        }
        EventKind::Remove(_) => *file = Activity::default(),
        EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
            *file = Activity::default();
            file.renamed = Some(Instant::now());
        }
        // A writer that has not closed the file goes on under its new name.
        EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => {
            let moved = Activity {
                written: None,
                renamed: Some(Instant::now()),
                ..std::mem::take(file)
            };
            files.extend(event.paths.get(1).map(|to| (to.clone(), moved)));
        }
        _ => {}
    }
}

pub fn forget_old_events() {
    let is_recent = |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < REMEMBERED);
    FILES.lock().retain(|_, file| {
        file.opens > 0 || is_recent(file.written.max(file.renamed).max(file.closed))
    });
}

/// Finds the writers that events do not show. It finds none where there is no `/proc`.
pub fn search_processes() {
    // The lock is held throughout, so that an earlier search cannot replace a later one's result.
    let mut searched = SEARCHED.lock();
    *searched = Some(Instant::now());
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let is_other_process = |entry: &fs::DirEntry| {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse::<u32>().ok());
        pid.is_some_and(|pid| pid != std::process::id())
    };
    let processes = entries(Path::new("/proc")).filter(is_other_process);
    let descriptors = processes.flat_map(|process| entries(&process.path().join("fd")));
    let writing = descriptors.filter_map(|descriptor| {
        let link = descriptor.path();
        // Sockets and pipes have names that are no paths.
        let file = link.read_link().ok().filter(|file| file.is_absolute())?;
        // The link's mode says how the file was opened.
        let is_for_writing = descriptor.metadata().ok()?.mode() & 0o200 != 0;
        is_for_writing.then_some(Descriptor { link, file })
    });
    let writing = writing.collect();
    *FOUND_IN_PROC.lock() = writing;
}

/// At the start there is no earlier version to serve, so it waits until no configuration file at
/// or under these paths is open for writing.
pub async fn wait_for_writers(paths: &[&Path]) {
    let paths = Vec::from_iter(paths.iter().filter_map(|path| path.canonicalize().ok()));
    let is_ours =
        |found: &&Descriptor| paths.iter().any(|path| is_configuration(&found.file, path));
    loop {
        search_processes();
        let Some(writer) = FOUND_IN_PROC.lock().iter().find(is_ours).cloned() else {
            return;
        };
        tracing::warn!(
            file = %writer.file.display(),
            descriptor = %writer.link.display(),
            "waiting to start until a file's writer closes it"
        );
        while writer.is_open() {
            tokio::time::sleep(START_POLL).await;
        }
    }
}

/// An editor's swap file or a log may stay open for good, and must not hold up a start.
fn is_configuration(file: &Path, named: &Path) -> bool {
    let Ok(below) = file.strip_prefix(named) else {
        return false;
    };
    let is_hidden = below
        .iter()
        .any(|name| name.as_encoded_bytes().starts_with(b"."));
    let extension = file.extension().unwrap_or_default();
    let known = ["yaml", "yml", "json", "crt", "pem", "key"];
    file == named || (!is_hidden && known.iter().any(|it| extension.eq_ignore_ascii_case(it)))
}

fn inode(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.ino())
}
