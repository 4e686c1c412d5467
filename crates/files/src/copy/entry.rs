//! One entry of a source, as a scan hands it to its action.

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, fstatat};

use super::problems;
use super::scan::{Action, Job, Level, Scan};
use crate::walk::{Dir, Walk};
use sstage_base::message::{Problem, Result, shown};

#[derive(Clone)]
pub struct Name {
    pub source: OsString,
    /// The copy's name, for a root.
    pub renamed: Option<OsString>,
    pub follow: bool,
}

pub struct Entry<'a, 's, A: Action> {
    pub scan: &'a Scan<'s, A>,
    pub walk: &'a Walk<'a, Scan<'s, A>>,
    pub dir: &'a Arc<Dir<Level<A::Made>>>,
    pub name: Name,
}

impl<A: Action> Entry<'_, '_, A> {
    /// Empty for a root that is the destination itself.
    pub fn new_name(&self) -> &OsStr {
        self.name.renamed.as_ref().unwrap_or(&self.name.source)
    }

    /// Below the destination name.
    pub fn path(&self) -> PathBuf {
        let above = self.dir.ancestors().map(|dir| dir.note.name.as_os_str());
        let names: Vec<&OsStr> = [self.new_name()].into_iter().chain(above).collect();
        names.into_iter().rev().filter(|name| !name.is_empty()).collect()
    }

    pub fn label(&self) -> PathBuf {
        self.dir.place.label(&self.name.source)
    }

    /// Makes a call on the source's directory and name, and again after a passing error.
    pub fn read<T>(&self, call: impl Fn(BorrowedFd, &OsStr) -> nix::Result<T>) -> Result<T> {
        let result = self.dir.place.with(|dir| call(dir, &self.name.source));
        result.map_err(|errno| problems::reading(&self.label(), errno))
    }

    pub fn stat(&self) -> Result<FileStat> {
        let flags = if self.name.follow { AtFlags::empty() } else { AtFlags::AT_SYMLINK_NOFOLLOW };
        self.read(|dir, name| fstatat(dir, name, flags))
    }

    /// Has the next free thread call [`Action::job`] on this entry.
    pub fn share(&self, job: A::Job) {
        self.walk.share(self.dir.hold(), Job::Entry(self.name.clone(), job));
    }

    /// Has [`Action::job`] called on this entry later.
    pub fn defer(&self, job: A::Job) {
        self.walk.defer(self.dir.hold(), Job::Entry(self.name.clone(), job));
    }

    pub fn warn(&self, what: &str, hint: &str) {
        self.scan.meter.warn(Problem::new(format!("{} {what}", shown(&self.label()))).hint(hint));
    }
}
