//! The work that waits, and which of it goes next.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::dir_handle::{BUDGET, Opened};
use super::list::{FileKind, Names, Piece};
use super::{Hold, WalkDir};

/// Listing pauses while this many files wait.
const FILES_AHEAD: usize = 8192;

pub enum Operation<J> {
    Entry(OsString, Option<FileKind>),
    /// Read the next piece of the listing, from this descriptor once it has begun.
    List(Option<Arc<Opened>>),
    Job(J),
}

pub type WalkTask<N, J> = (Hold<N>, Operation<J>);

enum Unexplored<N, J> {
    Job(Hold<N>, J),
    Subdirectories(Hold<N>, Names),
    Unlisted(Hold<N>),
}

pub struct WalkQueue<N, J> {
    /// Jobs that have begun keep files open, so they go first, oldest first.
    begun: VecDeque<(Hold<N>, J)>,
    /// A listing that has begun keeps a descriptor open, so it is finished before another begins.
    listings: Vec<(Hold<N>, Arc<Opened>)>,
    /// A stack: depth first keeps few directories unfinished.
    unexplored: Vec<Unexplored<N, J>>,
    /// Taken from in turn, because file systems lock a directory to look up or create a name.
    files: VecDeque<(Hold<N>, Names)>,
    file_count: usize,
}

impl<N, J> WalkQueue<N, J> {
    pub fn new() -> Self {
        Self {
            begun: VecDeque::new(),
            listings: Vec::new(),
            unexplored: Vec::new(),
            files: VecDeque::new(),
            file_count: 0,
        }
    }

    /// At least this many tasks wait; zero only if none does.
    pub fn backlog(&self) -> usize {
        self.begun.len() + self.listings.len() + self.unexplored.len() + self.file_count
    }

    pub fn add_job(&mut self, hold: Hold<N>, job: J) {
        self.unexplored.push(Unexplored::Job(hold, job));
    }

    pub fn add_begun(&mut self, hold: Hold<N>, job: J) {
        self.begun.push_back((hold, job));
    }

    pub fn add_unlisted(&mut self, hold: Hold<N>) {
        self.unexplored.push(Unexplored::Unlisted(hold));
    }

    pub fn add_subdirectory(&mut self, dir: &Arc<WalkDir<N>>, name: &OsStr) {
        if let Some(Unexplored::Subdirectories(hold, names)) = self.unexplored.last_mut()
            && Arc::ptr_eq(&hold.0, dir)
        {
            return names.push(name, Some(FileKind::Directory));
        }
        let mut names = Names::default();
        names.push(name, Some(FileKind::Directory));
        self.unexplored.push(Unexplored::Subdirectories(dir.hold(), names));
    }

    pub fn add_piece(&mut self, dir: &Arc<WalkDir<N>>, piece: Piece, rest: Arc<Opened>) {
        if !piece.directories.is_empty() {
            self.unexplored.push(Unexplored::Subdirectories(dir.hold(), piece.directories));
        }
        if !piece.others.is_empty() {
            self.file_count += piece.others.len();
            self.files.push_back((dir.hold(), piece.others));
        }
        self.listings.push((dir.hold(), rest));
    }

    /// The next task for one of `threads` threads.
    pub fn take(&mut self, threads: usize) -> Option<WalkTask<N, J>> {
        if let Some((hold, job)) = self.begun.pop_front() {
            return Some((hold, Operation::Job(job)));
        }
        let enough_directories = (2 * threads).min(BUDGET.directories / 4);
        if self.file_count < FILES_AHEAD
            && self.files.len() < enough_directories
            && let Some(task) = self.explore()
        {
            return Some(task);
        }
        let (hold, mut names) = self.files.pop_front()?;
        let (name, kind) = names.pop()?;
        self.file_count -= 1;
        if !names.is_empty() {
            self.files.push_back((hold.0.hold(), names));
        }
        Some((hold, Operation::Entry(name, kind)))
    }

    fn explore(&mut self) -> Option<WalkTask<N, J>> {
        if let Some((hold, opened)) = self.listings.pop() {
            return Some((hold, Operation::List(Some(opened))));
        }
        match self.unexplored.pop()? {
            Unexplored::Job(hold, job) => Some((hold, Operation::Job(job))),
            Unexplored::Unlisted(hold) => Some((hold, Operation::List(None))),
            Unexplored::Subdirectories(hold, mut names) => {
                let (name, kind) = names.pop()?;
                if !names.is_empty() {
                    self.unexplored.push(Unexplored::Subdirectories(hold.0.hold(), names));
                }
                Some((hold, Operation::Entry(name, kind)))
            }
        }
    }
}
