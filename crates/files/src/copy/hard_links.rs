//! Remembers files that have several names, so that each is copied once.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::stat::FileStat;

use super::{Identity, identity};
use crate::walk::lock;

/// Bounds memory when the other names lie outside the source, as in a snapshot. Past it, further
/// files are copied once for each name.
pub const MAX_REMEMBERED: usize = 400_000;

pub enum LinkState<C> {
    /// Copy it; nobody waits for it.
    Alone,
    /// Copy it, then call [`HardLinks::publish`].
    First,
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
    files: Mutex<HashMap<Identity, Box<Known<C, W>>>>,
    overflowed: AtomicBool,
}

impl<C, W> Default for HardLinks<C, W> {
    fn default() -> Self {
        Self { files: Mutex::default(), overflowed: AtomicBool::default() }
    }
}

impl<C: Clone, W> HardLinks<C, W> {
    /// A file reached through a symbolic link is not one of its own names, and is left alone.
    pub fn claim(
        &self,
        stat: &FileStat,
        followed: bool,
        waiter: impl FnOnce() -> W,
    ) -> LinkState<C> {
        if stat.st_nlink < 2 || followed {
            return LinkState::Alone;
        }
        let mut files = lock(&self.files);
        let Some(known) = files.get_mut(&identity(stat)) else {
            if files.len() >= MAX_REMEMBERED {
                self.overflowed.store(true, Relaxed);
                return LinkState::Alone;
            }
            let names_to_come = (stat.st_nlink - 1) as u32;
            let known = Known { state: State::Copying(Vec::new()), names_to_come };
            files.insert(identity(stat), Box::new(known));
            return LinkState::First;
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
                    files.remove(&identity(stat));
                }
                LinkState::Copied(copy)
            }
        }
    }

    pub fn overflowed(&self) -> bool {
        self.overflowed.load(Relaxed)
    }

    /// Ends a [`LinkState::First`], with the copy or without one, and returns who waited.
    pub fn publish(&self, stat: &FileStat, copy: Option<C>) -> Vec<W> {
        let mut files = lock(&self.files);
        let Some(Known { state, names_to_come }) =
            files.remove(&identity(stat)).map(|known| *known)
        else {
            return Vec::new();
        };
        if let (Some(copy), 1..) = (copy, names_to_come) {
            let known = Known { state: State::Copied(copy), names_to_come };
            files.insert(identity(stat), Box::new(known));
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

    fn file(inode: usize) -> FileStat {
        let mut stat = nix::sys::stat::stat("/").unwrap();
        (stat.st_ino, stat.st_nlink) = (inode as u64, 2);
        stat
    }

    #[test]
    fn a_file_is_forgotten_once_all_its_names_were_seen() {
        let links = HardLinks::default();
        assert!(matches!(links.claim(&file(1), false, || "first"), LinkState::First));
        assert!(matches!(links.claim(&file(1), false, || "second"), LinkState::Queued));
        assert_eq!(links.publish(&file(1), Some(())), ["second"]);
        assert!(lock(&links.files).is_empty());
    }

    #[test]
    fn past_the_limit_files_are_copied_alone() {
        let (links, mut stat) = (HardLinks::<(), ()>::default(), file(0));
        for inode in 0..MAX_REMEMBERED {
            stat.st_ino = inode as u64;
            assert!(matches!(links.claim(&stat, false, || ()), LinkState::First));
        }
        assert!(matches!(links.claim(&file(MAX_REMEMBERED), false, || ()), LinkState::Alone));
        assert!(links.overflowed());
    }
}
