//! Calls back when files may have changed. The callee reads, compares and decides.
//!
//! - Folders are watched, since a file is often replaced rather than written. A file is watched too
//!   if it can be written through another folder.
//! - Every name on the way to a path counts, through symlinks too. That covers a ConfigMap's
//!   `..data`, a replaced folder and one that does not exist yet, with no case for any of them.
//! - Watches are renewed before each callback, so a change is either read or raises an event.
//! - Reads cause no callback, or each callback would cause the next.

use super::{holds, writers};
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// A burst of events is over after this much quiet.
const QUIET: Duration = Duration::from_millis(40);
/// A burst that never ends is cut here.
const LONGEST_BURST: Duration = Duration::from_millis(120);
/// The files are also polled this often, because some file systems, such as NFS, raise no events.
const SLOW_POLL: Duration = Duration::from_secs(5);
/// The files are polled this often while the system refuses us a watch.
const FAST_POLL: Duration = Duration::from_millis(200);
/// Following links stops after this many, as it does in Linux, so a loop of links ends.
const MAX_LINKS: usize = 40;

/// The thread ends when this is dropped.
pub struct Watch(Sender<Message>);

enum Message {
    Event(notify::Result<Event>),
    Stop,
}

impl Watch {
    /// `on_change` runs on the watch's own thread: once at the start, for what changed since the
    /// caller last read; after each burst of events; and on a slow poll.
    pub fn start(paths: Vec<PathBuf>, on_change: impl FnMut() + Send + 'static) -> Self {
        Self::polling_every(SLOW_POLL, paths, on_change)
    }

    /// For a file that names others: `on_change` may change the paths.
    pub fn following(
        paths: Vec<PathBuf>,
        on_change: impl FnMut(&mut Vec<PathBuf>) + Send + 'static,
    ) -> Self {
        Self::spawn(SLOW_POLL, paths, on_change)
    }

    fn polling_every(
        poll: Duration,
        paths: Vec<PathBuf>,
        mut on_change: impl FnMut() + Send + 'static,
    ) -> Self {
        Self::spawn(poll, paths, move |_| on_change())
    }

    fn spawn(
        poll: Duration,
        paths: Vec<PathBuf>,
        mut on_change: impl FnMut(&mut Vec<PathBuf>) + Send + 'static,
    ) -> Self {
        let (sender, messages) = mpsc::channel();
        let mut folders = Folders::new(paths, sender.clone());
        let run = move || {
            loop {
                folders.renew();
                let (watched, read_at) = (folders.paths.clone(), Instant::now());
                on_change(&mut folders.paths);
                if folders.paths != watched {
                    continue;
                }
                let poll = if folders.blind { FAST_POLL } else { poll };
                let poll = holds::next_end_after(read_at).map_or(poll, |end| {
                    poll.min(end.saturating_duration_since(Instant::now()))
                });
                if !wait_for_change(&messages, &mut folders, poll) {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new().name("watch".into());
        thread.spawn(run).expect("the system can start a thread");
        Self(sender)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Stop);
    }
}

/// False when it is time to stop.
fn wait_for_change(messages: &Receiver<Message>, folders: &mut Folders, poll: Duration) -> bool {
    let mut deadline = Instant::now() + poll;
    let mut burst_end = None;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match messages.recv_timeout(left) {
            Ok(Message::Event(event)) => {
                if folders.notice(event) {
                    let now = Instant::now();
                    deadline = (now + QUIET).min(*burst_end.get_or_insert(now + LONGEST_BURST));
                }
            }
            Err(RecvTimeoutError::Timeout) => break,
            Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return false,
        }
    }
    true
}

/// The system's watches, kept in step with where the paths lead.
struct Folders {
    paths: Vec<PathBuf>,
    watcher: notify::Result<RecommendedWatcher>,
    interest: Interest,
    /// Each watched folder, with its inode: a watch stays on a folder that was moved away.
    watched: HashMap<PathBuf, u64>,
    blind: bool,
}

impl Folders {
    fn new(paths: Vec<PathBuf>, sender: Sender<Message>) -> Self {
        // `writers` is told on notify's own thread, because the watch's thread may be busy reading.
        let forward = move |event: notify::Result<Event>| {
            event.iter().for_each(writers::observe);
            if !event.as_ref().is_ok_and(changes_nothing) {
                let _ = sender.send(Message::Event(event));
            }
        };
        let config = notify::Config::default().with_event_kinds(EventKindMask::ALL);
        Self {
            paths,
            watcher: RecommendedWatcher::new(forward, config),
            interest: Interest::default(),
            watched: HashMap::new(),
            blind: false,
        }
    }

    fn renew(&mut self) {
        let before = self.watched.clone();
        let failure = self.watch_all().err();
        if self.watched != before {
            writers::search_processes();
        }
        writers::forget_old_events();
        if let Some(error) = failure.as_ref().filter(|_| !self.blind) {
            tracing::warn!(
                paths = ?self.paths,
                error,
                "cannot watch for changes, so polling instead; on Linux, raise the fs.inotify limits"
            );
        }
        self.blind = failure.is_some();
    }

    fn watch_all(&mut self) -> Result<(), String> {
        let watcher = self.watcher.as_mut().map_err(|error| error.to_string())?;
        // A folder may appear between the survey and the watch on its parent, so survey again.
        for _ in 0..3 {
            self.interest = Interest::survey(&self.paths);
            let wanted = self.interest.folders_to_watch();
            self.watched.retain(|folder, inode| {
                let keep = wanted.get(folder.as_path()) == Some(inode);
                if !keep {
                    let _ = watcher.unwatch(folder);
                }
                keep
            });
            let before = self.watched.len();
            for (folder, inode) in wanted {
                if self.watched.contains_key(folder) {
                    continue;
                }
                match watcher.watch(folder, RecursiveMode::NonRecursive) {
                    Ok(()) => drop(self.watched.insert(folder.to_owned(), inode)),
                    Err(error) if matches!(error.kind, notify::ErrorKind::MaxFilesWatch) => {
                        return Err(error.to_string());
                    }
                    // The folder has gone since the survey, or is an ancestor that we may cross but
                    // not read.
                    Err(_) => {}
                }
            }
            if self.watched.len() == before {
                break;
            }
        }
        Ok(())
    }

    /// Whether the event concerns our paths.
    fn notice(&mut self, event: notify::Result<Event>) -> bool {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            self.watched.values_mut().for_each(|inode| *inode = STALE);
            return true;
        };
        // A folder made in place of a removed one may get the same inode, and notify drops the
        // watches below a folder that moved even if it comes back.
        if let EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) = event.kind {
            for gone in &event.paths {
                if self.watched.get(gone).is_some_and(|inode| *inode != STALE) {
                    let below = self.watched.iter_mut().filter(|w| w.0.starts_with(gone));
                    below.for_each(|(_, inode)| *inode = STALE);
                }
            }
        }
        event.paths.iter().any(|path| self.interest.covers(path))
    }
}

/// Whether the event is only a read. A writer's close is not, because a held file waits for it.
fn changes_nothing(event: &Event) -> bool {
    event.kind.is_access() && event.kind != EventKind::Access(AccessKind::Close(AccessMode::Write))
}

/// Marks a watch that must be renewed. No folder has this inode.
const STALE: u64 = u64::MAX;

/// Where a change could alter what the paths hold. Every path here is free of links, but for its
/// last name.
#[derive(Default)]
struct Interest {
    /// A change to any entry of these folders counts.
    folders: HashSet<PathBuf>,
    /// A change to exactly these entries counts, and none to their neighbours.
    steps: HashSet<PathBuf>,
}

impl Interest {
    fn survey(paths: &[PathBuf]) -> Self {
        let mut interest = Self::default();
        let absolute = paths
            .iter()
            .filter_map(|path| std::path::absolute(path).ok());
        let mut pending: Vec<_> = absolute
            .filter_map(|path| interest.follow(PathBuf::new(), &path, &mut 0))
            .collect();
        while let Some(folder) = pending.pop() {
            let Ok(entries) = fs::read_dir(&folder) else {
                continue;
            };
            if !interest.folders.insert(folder.clone()) {
                continue;
            }
            for entry in entries.flatten() {
                let name = entry.file_name();
                match entry.file_type() {
                    // Hidden entries are skipped. The files in a ConfigMap's hidden folders are
                    // reached by links.
                    _ if name.as_encoded_bytes().starts_with(b".") => {}
                    Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                    Ok(kind) if kind.is_symlink() => {
                        pending.extend(interest.follow(folder.clone(), name.as_ref(), &mut 0));
                    }
                    _ => {}
                }
            }
        }
        interest
    }

    /// Resolves `path` from `at`, noting each step, up to the first one that is missing.
    fn follow(&mut self, mut at: PathBuf, path: &Path, links: &mut usize) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(at.pop()),
                Component::RootDir | Component::Prefix(_) => at.push(component),
                Component::Normal(name) => {
                    let step = at.join(name);
                    self.steps.insert(step.clone());
                    at = if step.symlink_metadata().ok()?.is_symlink() {
                        *links += 1;
                        let target = step.read_link().ok().filter(|_| *links <= MAX_LINKS)?;
                        self.follow(at, &target, links)?
                    } else {
                        step
                    };
                }
            }
        }
        Some(at)
    }

    fn folders_to_watch(&self) -> HashMap<&Path, u64> {
        let parents = self.steps.iter().filter_map(|step| step.parent());
        let folders: HashSet<_> = parents
            .chain(self.folders.iter().map(PathBuf::as_path))
            .chain(
                self.steps
                    .iter()
                    .map(PathBuf::as_path)
                    .filter(|step| is_shared_file(step)),
            )
            .collect();
        folders
            .into_iter()
            .filter_map(|folder| Some((folder, folder.metadata().ok()?.ino())))
            .collect()
    }

    fn covers(&self, path: &Path) -> bool {
        self.steps.contains(path) || path.parent().is_some_and(|p| self.folders.contains(p))
    }
}

/// Whether the file is a hard link, or is mounted alone into a container. Its folder then gets no
/// event when it is written.
fn is_shared_file(path: &Path) -> bool {
    let folder = path.parent().and_then(|folder| folder.metadata().ok());
    let both = path.symlink_metadata().ok().zip(folder);
    both.is_some_and(|(file, folder)| {
        file.is_file() && (file.nlink() > 1 || file.dev() != folder.dev())
    })
}

#[cfg(all(test, unix))]
mod tests;
