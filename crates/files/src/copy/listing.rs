//! Every entry of a source, as one node saw it, for others to copy by.
//!
//! It lies in a file, in compressed pages, so its length costs no memory. A page may come from
//! another node, so each is checked whenever it is read.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::FileStat;
use crate::walk::{FileKind, lock};
use sstage_base::message::{Context, Problem, Result};

pub const PAGE_ENTRIES: usize = 512;
const RECENT_PAGES: usize = 16;
/// Three paths an entry, each as long as the kernel takes them.
pub const MAX_PAGE_BYTES: usize = PAGE_ENTRIES * (3 * libc::PATH_MAX as usize + 256);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub source: OsString,
    /// Below the destination name; empty for the top. An archive has its number.
    pub path: OsString,
    pub kind: EntryKind,
    pub stat: Stat,
    /// Where the source is a URL: the key and version of a file's object.
    pub object: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    Directory,
    File,
    Link(OsString),
    /// Another name for the file with this path.
    HardLink(OsString),
}

/// The part of a [`FileStat`] that copies and the cache go by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stat {
    inode: u64,
    mode: u32,
    uid: u32,
    pub size: u64,
    blocks: u64,
    /// Of the last access, modification and change.
    times: [(i64, u32); 3],
}

impl From<&FileStat> for Stat {
    fn from(stat: &FileStat) -> Self {
        let times = [
            (stat.st_atime, stat.st_atime_nsec as u32),
            (stat.st_mtime, stat.st_mtime_nsec as u32),
            (stat.st_ctime, stat.st_ctime_nsec as u32),
        ];
        let (size, blocks) = (stat.st_size as u64, stat.st_blocks as u64);
        Self { inode: stat.st_ino, mode: stat.st_mode, uid: stat.st_uid, size, blocks, times }
    }
}

impl Stat {
    pub fn full(&self) -> FileStat {
        let mut stat = sstage_sys::blank_stat();
        (stat.st_ino, stat.st_mode, stat.st_uid) = (self.inode, self.mode, self.uid);
        (stat.st_size, stat.st_blocks) = (self.size as i64, self.blocks as i64);
        [
            (stat.st_atime, stat.st_atime_nsec),
            (stat.st_mtime, stat.st_mtime_nsec),
            (stat.st_ctime, stat.st_ctime_nsec),
        ] = self.times.map(|(seconds, nanoseconds)| (seconds, nanoseconds.into()));
        stat
    }

    /// Whether both are of the same content of a regular file, on whichever node they were taken.
    pub fn is_same_file(&self, other: &Self) -> bool {
        other.is_of(FileKind::File)
            && (self.size, &self.times[1..]) == (other.size, &other.times[1..])
    }

    /// Summed over their files, this is equal for copies that hold the same version of each.
    pub fn version(&self, path: &Path) -> u64 {
        let (seconds, nanoseconds) = self.times[1];
        let numbers = [self.size, seconds as u64, nanoseconds.into()].map(u64::to_le_bytes);
        xxh3_64_with_seed(numbers.as_flattened(), xxh3_64(path.as_os_str().as_bytes()))
    }

    pub(super) fn inode(&self) -> u64 {
        self.inode
    }

    pub(super) fn is_of(&self, kind: FileKind) -> bool {
        FileKind::of_mode(self.mode) == kind
    }

    pub(super) fn is_sound(&self) -> bool {
        self.size.max(self.blocks) < 1 << 54 && self.times.iter().all(|time| time.1 < 1_000_000_000)
    }
}

impl Entry {
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    fn is_sound(&self) -> bool {
        let is_beneath = |path: &OsString| {
            let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
            path.is_empty() || path.as_bytes().split(|byte| *byte == b'/').all(is_name)
        };
        let is_as_its_kind = match &self.kind {
            EntryKind::Directory => self.stat.is_of(FileKind::Directory),
            EntryKind::File => self.stat.is_of(FileKind::File),
            EntryKind::Link(_) => !self.path.is_empty(),
            EntryKind::HardLink(first) => {
                is_beneath(first) && !first.is_empty() && !self.path.is_empty()
            }
        };
        is_beneath(&self.path) && is_as_its_kind && self.stat.is_sound()
    }
}

pub struct Listing {
    file: File,
    /// Where each page ends.
    ends: Vec<u64>,
    digest: u64,
    /// The pieces that are under way at any time lie in a few pages.
    recent: Mutex<VecDeque<(usize, Arc<[Entry]>)>>,
}

impl Listing {
    /// `file` is empty, and on a local disk.
    pub fn new(file: File) -> Self {
        Self { file, ends: Vec::new(), digest: 0, recent: Mutex::default() }
    }

    pub fn pages(&self) -> usize {
        self.ends.len()
    }

    /// Tells this listing from any other, also of the same source.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// A directory comes before what it holds, in this page or in an earlier one.
    pub fn add_entries(&mut self, entries: &[Entry]) -> Result<()> {
        let plain = postcard::to_stdvec(entries).map_err(|_| unsound())?;
        self.append(&zstd::bulk::compress(&plain, 1).doing("compress the list of files")?)
    }

    /// Takes what [`Listing::bytes`] gave on another node.
    pub fn add_page(&mut self, bytes: &[u8]) -> Result<()> {
        decode(bytes).and_then(|_| self.append(bytes))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.ends.last().copied().unwrap_or(0);
        self.file.write_all_at(bytes, start).doing("write the list of files to scratch")?;
        self.ends.push(start + bytes.len() as u64);
        self.digest = xxh3_64_with_seed(bytes, self.digest);
        Ok(())
    }

    pub fn bytes(&self, page: usize) -> Result<Vec<u8>> {
        let end = *self.ends.get(page).ok_or_else(unsound)?;
        let start = page.checked_sub(1).map_or(0, |before| self.ends[before]);
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start).doing("read the list of files from scratch")?;
        Ok(bytes)
    }

    /// As [`Listing::page`], for one that is likely to be wanted again soon.
    pub fn shared_page(&self, page: usize) -> Result<Arc<[Entry]>> {
        if let Some((_, entries)) = lock(&self.recent).iter().find(|(number, _)| *number == page) {
            return Ok(entries.clone());
        }
        let (entries, mut recent) = (Arc::<[Entry]>::from(self.page(page)?), lock(&self.recent));
        recent.truncate(RECENT_PAGES - 1);
        recent.push_front((page, entries.clone()));
        Ok(entries)
    }

    pub fn page(&self, page: usize) -> Result<Vec<Entry>> {
        decode(&self.bytes(page)?)
    }
}

fn decode(bytes: &[u8]) -> Result<Vec<Entry>> {
    let length = zstd::zstd_safe::get_frame_content_size(bytes).ok().flatten();
    let length = length.filter(|&length| length <= MAX_PAGE_BYTES as u64).ok_or_else(unsound)?;
    let plain = zstd::bulk::decompress(bytes, length as usize).map_err(|_| unsound())?;
    let entries: Vec<Entry> = postcard::from_bytes(&plain).map_err(|_| unsound())?;
    let is_sound =
        (1..=PAGE_ENTRIES).contains(&entries.len()) && entries.iter().all(Entry::is_sound);
    is_sound.then_some(entries).ok_or_else(unsound)
}

pub fn unsound() -> Problem {
    Problem::new("the list of files is damaged")
}
