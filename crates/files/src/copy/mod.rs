//! The copy engine. It knows nothing of Slurm.
//!
//! `scan` decides what belongs to a source; `survey` counts that and `tree` copies it, reading
//! through `read` and writing through `write`. `archive` unpacks in place of `tree`, and
//! `listed` makes a copy from pieces that several nodes read. `remote` does the same for a URL.

mod archive;
mod buffers;
mod control;
mod copier;
mod exclude;
mod file;
mod glob;
mod hard_links;
mod links;
#[doc(hidden)]
pub mod listed;
mod lister;
mod listing;
mod notices;
mod placer;
mod problems;
mod read;
#[doc(hidden)]
pub mod remote;
mod roots;
mod sample;
mod scan;
mod share;
mod side_by_side;
mod source;
mod survey;
mod tree;
mod write;

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

#[doc(hidden)]
pub use archive::glance as glance_at_archives;
pub use control::{Control, Progress};
pub use exclude::Excludes;
pub use glob::{matches as glob_matches, top as glob_top};
#[doc(hidden)]
pub use links::first_that_leaves;
pub use nix::sys::stat::FileStat;
#[doc(hidden)]
pub use placer::{At, Origin, Placer};
pub use sample::forecast;
#[doc(hidden)]
pub use share::{Divider, Division, Share};
pub use side_by_side::side_by_side;
pub use source::run_matches;
pub use source::{run, survey};
#[doc(hidden)]
pub use write::{LocalCopy, SpareDirectory};

use sstage_base::message::{Problem, Result};

/// What to copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    pub path: PathBuf,
    /// `path` is a pattern, whose matches land inside the destination.
    pub glob: bool,
    /// `path` names archives, whose members land inside the destination.
    pub extract: bool,
}

impl Source {
    /// A file or a tree, as it is.
    pub fn plain(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), glob: false, extract: false }
    }
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    pub exclude: Excludes,
    /// Write into what is already there, deleting nothing. Each file arrives under a temporary
    /// name and is renamed over the old one. Without this, a name that exists is an error.
    pub merge: bool,
    /// Flush each file before it gets its name, and each directory.
    pub flush: bool,
    /// Keep every link below the source as a link, and leave mounts inside it out.
    pub confined: bool,
    /// Copy what absolute links lead to.
    pub follow: bool,
    /// When extracting, each archive lands in a directory named after it, without the ending.
    pub subdirs: bool,
    /// When extracting, each member that is an archive is unpacked into such a directory too.
    pub nested: bool,
    /// What the user calls the one archive that the source is, if its path has another name.
    #[doc(hidden)]
    pub archive_name: Option<OsString>,
    /// The real path of a directory around the source that is about to be deleted. Links into it
    /// must not dangle then: they are made relative, or their content is copied.
    #[doc(hidden)]
    pub doomed: Option<PathBuf>,
    /// In a directory with a default ACL, let that decide who may use what is made there.
    #[doc(hidden)]
    pub obeys_default_acl: bool,
    /// Leave out what belongs to other nodes.
    #[doc(hidden)]
    pub share: Option<Share>,
    /// The source is this store's URL.
    #[doc(hidden)]
    pub store: Option<crate::objects::Store>,
    /// A survey of a URL fails on an object that may be listed but not read.
    #[doc(hidden)]
    pub proves_access: bool,
    /// A URL that ends in a slash and has no objects is an empty directory.
    #[doc(hidden)]
    pub may_be_missing: bool,
    /// What messages call the destination's parent directory. It is never opened.
    pub parent_label: PathBuf,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Regular files, by name, with the reused ones.
    pub files: u64,
    /// The sum of their sizes.
    pub bytes: u64,
    pub reused_files: u64,
    pub reused_bytes: u64,
    /// The part of `bytes` that further names of a file account for, and that was not read.
    #[doc(hidden)]
    pub repeated_bytes: u64,
    /// What the reused files take on the disk.
    #[doc(hidden)]
    pub linked: sstage_base::amount::Space,
    /// What downloaded archives took, until they were unpacked.
    #[doc(hidden)]
    pub packed: sstage_base::amount::Space,
    pub warnings: Vec<Problem>,
}

/// The size of a source. `files` and `bytes` are what a copy's [`Progress`] will reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
    /// With directories and links, and without extra hard links.
    pub inodes: u64,
    /// Rounded up to blocks, without holes and extra hard links.
    pub disk_bytes: u64,
}

pub struct Forecast {
    /// What the copy would make.
    pub totals: Totals,
    /// `totals` was counted, and not scaled up from the start of the archives.
    pub is_exact: bool,
    /// The time that goes with the number of files: listing and opening them.
    pub seconds_for_files: f64,
    /// The time that goes with their size.
    pub seconds_for_bytes: f64,
}

/// An entry that a copy would make.
#[non_exhaustive]
pub struct Seen<'a> {
    /// With `name`, leads to the entry. For a top these are `AT_FDCWD` and its whole path.
    pub dir: BorrowedFd<'a>,
    pub name: &'a OsStr,
    /// Below the destination name; empty for the top.
    pub path: &'a Path,
    /// For a link whose content is copied, that of the content.
    pub stat: &'a FileStat,
    /// It is a link below the top, whose content is copied as it leads out of the tree.
    #[doc(hidden)]
    pub leaves_tree: bool,
}

/// The caller's say in a copy. Paths are below the destination name. Any thread may call.
pub trait Hooks: Sync {
    /// Asked before anything is created or written. It may block. An error ends the copy.
    fn admit(&self, _disk_bytes: u64, _inodes: u64) -> Result<()> {
        Ok(())
    }

    /// Whether to ask [`Hooks::earlier_copy`] about each regular file.
    fn reuses(&self) -> bool {
        false
    }

    /// A directory in which `name/path` is an up-to-date copy, to be hard-linked and not read.
    fn earlier_copy(&self, _path: &Path, _stat: &FileStat) -> Option<BorrowedFd<'_>> {
        None
    }

    /// As [`Hooks::earlier_copy`], for a copy that was made of another source.
    #[doc(hidden)]
    fn local_copy(&self, _path: &Path, _stat: &FileStat) -> Option<LocalCopy> {
        None
    }

    /// An up-to-date copy of the directory at `path`, which may be moved into this one.
    #[doc(hidden)]
    fn spare_directory(&self, _path: &Path) -> Option<SpareDirectory<'_>> {
        None
    }

    /// That directory was moved. [`Hooks::copied`] is not called for its files.
    #[doc(hidden)]
    fn moved(&self, _path: &Path) {}

    /// A regular file is whole, or linked. `stat` is the source's.
    fn copied(&self, _path: &Path, _stat: &FileStat) {}

    #[doc(hidden)]
    fn placer(&self) -> Option<&dyn Placer> {
        None
    }
}

impl Hooks for () {}

/// The block size assumed for the destination.
pub const BLOCK: u64 = 4096;

fn size(stat: &FileStat) -> u64 {
    stat.st_size as u64
}

/// The room that a copy of a regular file takes, going by the source's own use of blocks.
fn disk_bytes(stat: &FileStat) -> u64 {
    let data = if looks_sparse(stat) { stat.st_blocks as u64 * 512 } else { size(stat) };
    data.next_multiple_of(BLOCK)
}

/// Compressed files look so too, and all files on a file system that reports no blocks.
fn looks_sparse(stat: &FileStat) -> bool {
    (stat.st_blocks as u64).saturating_mul(512).saturating_add(BLOCK) <= size(stat)
}

/// Device and inode number.
type Identity = (u64, u64);

fn identity(stat: &FileStat) -> Identity {
    (stat.st_dev, stat.st_ino)
}
