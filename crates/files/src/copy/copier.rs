//! The state that the threads of one copy share, and the jobs that they hand each other.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use nix::sys::stat::FileStat;

use super::buffers::Buffers;
use super::hard_links::{FileId, HardLinks};
use super::read::SourceFile;
use super::scan::{EntryName, SourceDir, SourceEntry};
use super::write::{Folder, NewFile, Writer};
use super::{Origin, size};
use crate::walk::{DirHandle, Hold};
use sstage_base::message::Problem;

pub struct Copier<'a> {
    pub writer: &'a Writer<'a>,
    pub buffers: Arc<Buffers>,
    pub hard_links: HardLinks<Arc<Original>, (Hold<SourceDir<Folder>>, EntryName)>,
    pub began: AtomicBool,
    /// Whether the first file was written to a network file system.
    pub is_to_remote: OnceLock<bool>,
}

/// The first copy of a file that has several names.
pub struct Original {
    pub place: Arc<DirHandle>,
    pub name: Box<OsStr>,
    pub inode: Option<u64>,
    /// It was not read from the source.
    pub is_reused: bool,
}

pub enum CopyJob {
    Copy(Attempt),
    /// Copy the next range of a big file.
    Range(Arc<FileCopy>),
    /// Give the first copy of a file this name too.
    Link(Arc<Original>, Box<FileStat>),
}

/// What carries over when a file is read again.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    pub earlier: u32,
    pub admitted_bytes: u64,
    /// Copy it even if it has other names.
    pub unlinked: bool,
}

/// A file that is being copied.
pub struct FileCopy {
    pub input: SourceFile,
    pub output: NewFile,
    pub attempt: Attempt,
    /// Hard links to this file wait for its copy.
    pub awaited: Option<FileId>,
    /// Where the next range starts.
    pub next: AtomicU64,
    pub counted_bytes: AtomicU64,
    /// Set when the file must be read again, as it changed or its handle went stale.
    pub read_failure: Mutex<Option<Problem>>,
    /// File systems take one write to a file at a time, and would have the others spin.
    pub writing: Mutex<()>,
    /// How far its blocks have been allocated, if that is done ahead of the writes.
    pub allocated: Option<AtomicU64>,
}

impl Copier<'_> {
    /// The directory and name of an entry's copy.
    pub fn target<'a>(&'a self, entry: &'a SourceEntry<Self>) -> (&'a Folder, &'a OsStr) {
        let name = Some(entry.new_name()).filter(|name| !name.is_empty());
        (&entry.dir.note.made, name.unwrap_or(self.writer.name))
    }

    /// What the placer is told of an entry, if there is one.
    pub fn origin(&self, entry: &SourceEntry<Self>, stat: &FileStat) -> Option<Origin> {
        self.writer.meter.hooks.placer().map(|_| Origin { path: entry.path(), stat: *stat })
    }

    pub fn count_linked(&self, entry: &SourceEntry<Self>, stat: &FileStat) {
        self.writer.meter.count_bytes(size(stat));
        self.count_whole(entry, stat);
    }

    pub fn count_whole(&self, entry: &SourceEntry<Self>, stat: &FileStat) {
        self.writer.meter.count_file();
        self.writer.meter.hooks.copied(&entry.path(), stat);
    }
}
