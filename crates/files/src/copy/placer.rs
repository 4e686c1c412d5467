//! Lets the caller of a merge decide which file gets a name that several want.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use nix::sys::stat::FileStat;

use sstage_base::message::Result;

/// The file or link of the source that a copy is made from.
pub struct Origin {
    /// Below the destination name; empty for the top.
    pub path: PathBuf,
    pub stat: FileStat,
}

/// A name in an open directory, as the `*at` system calls take it.
#[derive(Clone, Copy)]
pub struct At<'a> {
    pub dir: BorrowedFd<'a>,
    pub name: &'a OsStr,
}

/// Asked about each file and link, from any thread.
pub trait Placer: Sync {
    /// Whether `source` should be copied to `target` at all.
    fn wants(&self, origin: &Origin, source: At, target: At) -> bool;

    /// The copy is whole, under the temporary name `new`. Calling `rename` gives it the name
    /// `target`. Otherwise it is removed, unless this has moved it away.
    fn place(
        &self,
        origin: &Origin,
        new: At,
        target: At,
        rename: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;
}
