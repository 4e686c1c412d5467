//! Remembers files that have several names, so that each is copied once.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::stat::FileStat;

use super::scan::EntryName;
use super::{Identity, identity};
use crate::walk::lock;

/// Bounds memory when the other names lie outside the source, as in a snapshot. Past it, further
/// files are copied once for each name.
pub const MAX_REMEMBERED: usize = 400_000;

/// A file that a copy may meet again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileId {
    /// Under its other names, which number this many.
    Named(Identity, u32),
    /// Through other symbolic links. The size and change time tell it from a later file that got its inode.
    Linked(Identity, [i64; 3]),
}

impl FileId {
    /// A root is left alone, as its other names are most likely outside the source.
    pub fn of(name: &EntryName, stat: &FileStat) -> Option<Self> {
        if name.is_link {
            return Some(Self::Linked(
                identity(stat),
                [stat.st_size, stat.st_ctime, stat.st_ctime_nsec],
            ));
        }
        (stat.st_nlink > 1 && !name.follow)
            .then(|| Self::Named(identity(stat), (stat.st_nlink - 1) as u32))
    }
}

pub enum LinkState<C> {
    /// Copy it; nobody waits for it.
    Alone,
    /// Copy it, then call [`HardLinks::publish`].
    First(FileId),
    /// It is being copied, and the waiter was queued.
    Queued,
    Copied(C),
}

enum State<C, W> {
    Copying(Vec<W>),
    Copied(C),
}

struct Known<C, W> {
    state: State<C, W>,
    names_to_come: u32,
}

/// `C` says where a copy is, and `W` who waits for one.
pub struct HardLinks<C, W> {
    files: Mutex<HashMap<FileId, Box<Known<C, W>>>>,
    overflowed: AtomicBool,
}

impl<C, W> Default for HardLinks<C, W> {
    fn default() -> Self {
        Self { files: Mutex::default(), overflowed: AtomicBool::default() }
    }
}

impl<C: Clone, W> HardLinks<C, W> {
    pub fn claim(&self, file: Option<FileId>, waiter: impl FnOnce() -> W) -> LinkState<C> {
        let Some(file) = file else { return LinkState::Alone };
        let mut files = lock(&self.files);
        let Some(known) = files.get_mut(&file) else {
            if files.len() >= MAX_REMEMBERED {
                self.overflowed.fetch_or(matches!(file, FileId::Named(..)), Relaxed);
                return LinkState::Alone;
            }
            let names_to_come = if let FileId::Named(_, others) = file { others } else { u32::MAX };
            let known = Known { state: State::Copying(Vec::new()), names_to_come };
            files.insert(file, Box::new(known));
            return LinkState::First(file);
        };
        known.names_to_come = known.names_to_come.saturating_sub(1);
        match &mut known.state {
            State::Copying(waiters) => {
                waiters.push(waiter());
                LinkState::Queued
            }
            State::Copied(copy) => {
                let copy = copy.clone();
                if known.names_to_come == 0 {
                    files.remove(&file);
                }
                LinkState::Copied(copy)
            }
        }
    }

    pub fn overflowed(&self) -> bool {
        self.overflowed.load(Relaxed)
    }

    /// Ends a [`LinkState::First`], with the copy or without one, and returns who waited.
    pub fn publish(&self, file: FileId, copy: Option<C>) -> Vec<W> {
        let mut files = lock(&self.files);
        let Some(Known { state, names_to_come }) = files.remove(&file).map(|known| *known) else {
            return Vec::new();
        };
        if let (Some(copy), 1..) = (copy, names_to_come) {
            let known = Known { state: State::Copied(copy), names_to_come };
            files.insert(file, Box::new(known));
        }
        match state {
            State::Copying(waiters) => waiters,
            State::Copied(_) => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(inode: usize) -> FileId {
        FileId::Named((1, inode as u64), 1)
    }

    #[test]
    fn a_file_is_forgotten_once_all_its_names_were_seen() {
        let links = HardLinks::default();
        assert!(matches!(links.claim(Some(file(1)), || "first"), LinkState::First(_)));
        assert!(matches!(links.claim(Some(file(1)), || "second"), LinkState::Queued));
        assert_eq!(links.publish(file(1), Some(())), ["second"]);
        assert!(lock(&links.files).is_empty());
    }

    #[test]
    fn past_the_limit_files_are_copied_alone() {
        let links = HardLinks::<(), ()>::default();
        for inode in 0..MAX_REMEMBERED {
            assert!(matches!(links.claim(Some(file(inode)), || ()), LinkState::First(_)));
        }
        assert!(matches!(links.claim(Some(file(MAX_REMEMBERED)), || ()), LinkState::Alone));
        assert!(links.overflowed());
    }
}
