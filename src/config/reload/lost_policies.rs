//! Holds back an edit that was not renamed into place and that loses a policy.
//!
//! After `cat a > f`, nothing shows that `cat b >> f` is still to come. So such an edit waits until
//! the lost policies are back, or until its files have been left alone for [`GRACE`]. It covers:
//!
//! - each file that was written in place, or made anew, and lacks a policy that no other file has;
//! - files that were removed as others were created, together with those others.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::file_cache::FileVersion;
use super::holds::Hold;
use super::writers;
use crate::policy::{Policy, Reading};

const GRACE: Duration = Duration::from_secs(5);

/// The policy files, by the path that messages show.
pub type Files = BTreeMap<PathBuf, File>;

#[derive(Clone)]
pub struct File {
    pub path: PathBuf,
    pub version: FileVersion,
    /// `None` for a new file that its writer has not closed.
    pub reading: Option<Arc<Reading>>,
}

impl File {
    fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.reading.iter().flat_map(|reading| &reading.policies)
    }
}

/// The files that are held, each with its version unless it was removed.
type Edit = BTreeMap<PathBuf, Option<FileVersion>>;

/// How a file that was just read came to be at its path.
#[derive(PartialEq)]
enum Origin {
    /// It is the file in use, which may have been written in place since.
    SameFile,
    /// It was created under this name, so its writer may have more to add.
    Created,
    /// It was written elsewhere and renamed into place.
    Renamed,
}

#[derive(Default)]
pub struct LostPolicies {
    /// The files of the set in use.
    pub in_use: Files,
    edit: Edit,
    hold: Option<Hold>,
}

impl LostPolicies {
    /// The files to load: those that were `read`, but for the held ones, which stay as they were.
    pub fn screen(&mut self, read: Files) -> Files {
        // A reading with errors changes nothing, and its errors should be reported.
        let mut readings = read.values().flat_map(|file| &file.reading);
        if readings.any(|reading| !reading.findings.errors.is_empty()) {
            return read;
        }
        let edit = self.losing_edit(&read);
        if edit.is_empty() {
            (self.edit, self.hold) = (edit, None);
            return read;
        }
        let is_over = self.hold.as_ref().is_some_and(Hold::is_over);
        if edit != self.edit || (is_over && has_a_writer(&edit, &read)) {
            self.hold = Some(Hold::begin(explain(&edit), Some(Instant::now() + GRACE)));
            self.edit = edit;
        } else if is_over {
            return read;
        }
        self.without_the_edit(read)
    }

    /// The files to hold back. There are none unless a policy in use is missing from `read`.
    fn losing_edit(&self, read: &Files) -> Edit {
        let present = names(read);
        let mut edit = Edit::new();
        let mut removed = Vec::new();
        for (shown, old) in &self.in_use {
            if old.policies().all(|policy| present.contains(&name(policy))) {
                continue;
            }
            match read.get(shown) {
                None => removed.push(shown.as_path()),
                // A rename is atomic, so the file is whole and the loss is meant.
                Some(new) if self.origin(shown, new) == Origin::Renamed => {}
                Some(new) => drop(edit.insert(shown.clone(), Some(new.version))),
            }
        }
        if !removed.is_empty() {
            edit.extend(self.replacement(removed, read));
        }
        edit
    }

    /// The `removed` files that are being replaced, together with the files created in their place.
    fn replacement(&self, mut removed: Vec<&Path>, read: &Files) -> Edit {
        let is_held = |shown: &Path| self.edit.contains_key(shown);
        let mut created = Vec::from_iter(read);
        created.retain(|(shown, file)| self.origin(shown, file) == Origin::Created);

        // Unless a file was created since the last reading, a new removal has no replacement. It
        // acts at once, and only the removals that are already held stay held.
        if created.iter().all(|(shown, _)| is_held(shown)) {
            removed.retain(|shown| self.edit.get(*shown) == Some(&None));
        }
        // Once the hold has begun, only files with new names join it. Other edits go on loading.
        if removed.iter().all(|shown| is_held(shown)) {
            created.retain(|(shown, _)| is_held(shown) || !self.in_use.contains_key(*shown));
        }
        if removed.is_empty() || created.is_empty() {
            return Edit::new();
        }
        let removed = removed.into_iter().map(|shown| (shown.to_owned(), None));
        let created = created.into_iter();
        let created = created.map(|(shown, file)| (shown.clone(), Some(file.version)));
        removed.chain(created).collect()
    }

    fn origin(&self, shown: &Path, file: &File) -> Origin {
        let in_use = self.in_use.get(shown).map(|old| old.version);
        let held = self.edit.get(shown).copied().flatten();
        let is_this_file = |other: FileVersion| other.is_same_file(&file.version);
        if in_use.is_some_and(is_this_file) {
            Origin::SameFile
        } else if held.is_some_and(is_this_file) || writers::was_written_in_place(&file.path) {
            Origin::Created
        } else {
            Origin::Renamed
        }
    }

    /// Replaces each held file with its version in use.
    fn without_the_edit(&self, mut files: Files) -> Files {
        files.retain(|shown, _| !self.edit.contains_key(shown));
        // A policy that has moved to a file that is not held would be there twice.
        let moved = names(&files);
        let kept = Vec::from_iter(self.edit.keys().filter_map(|shown| {
            let mut old = self.in_use.get(shown)?.clone();
            if old.policies().any(|policy| moved.contains(&name(policy))) {
                let policies = &mut Arc::make_mut(old.reading.as_mut()?).policies;
                policies.retain(|policy| !moved.contains(&name(policy)));
            }
            Some((shown.clone(), old))
        }));
        files.extend(kept);
        files
    }
}

/// A writer that has opened a file and written nothing yet shows only in `/proc`.
fn has_a_writer(edit: &Edit, read: &Files) -> bool {
    writers::search_processes();
    let mut files = edit.keys().filter_map(|shown| read.get(shown));
    files.any(|file| writers::is_being_written(&file.path))
}

fn explain(edit: &Edit) -> String {
    const MOST_NAMED: usize = 5;
    let files = edit.keys().take(MOST_NAMED).map(|it| it.to_string_lossy());
    let more = if edit.len() > MOST_NAMED { ", ..." } else { "" };
    format!(
        "{}{more}: the edit loses a policy and was not renamed into place; it loads once the policy is back, or after {GRACE:?} with no further write",
        Vec::from_iter(files).join(", ")
    )
}

fn name(policy: &Policy) -> (&str, &str) {
    (&policy.namespace, &policy.name)
}

fn names(files: &Files) -> HashSet<(&str, &str)> {
    files.values().flat_map(File::policies).map(name).collect()
}
