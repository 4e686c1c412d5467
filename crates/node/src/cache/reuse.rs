//! Lets a copy take the files that the cache already has: in the entry's earlier versions, whole or
//! not, and in other entries.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use super::fingerprint::{Fingerprint, Stable};
use super::journal::{JOURNAL, Journal};
use super::overlap::Overlaps;
use super::spare::{DirLog, Spare, SpareDirs};
use sstage_base::message::{Context, Result};
use sstage_files::copy::{FileStat, Hooks, LocalCopy, SpareDirectory};
use sstage_state::Dir;

pub struct Reuse<'a> {
    /// `None` for a private copy.
    records: Option<(File, DirLog)>,
    earlier: Vec<(&'a Dir, Journal)>,
    spare: Option<SpareDirs<'a>>,
    overlaps: Overlaps<'a>,
    stable: Stable,
    limits: &'a dyn Hooks,
}

impl<'a> Reuse<'a> {
    /// `earlier` is `Some` if the copy in `data` is a version.
    pub fn new(
        data: &Dir,
        earlier: Option<&'a [Dir]>,
        spare: Option<&'a Spare>,
        overlaps: Overlaps<'a>,
        stable: Stable,
        limits: &'a dyn Hooks,
    ) -> Result<Self> {
        let start = |_| -> std::io::Result<_> {
            let journal =
                File::options().append(true).create_new(true).open(data.entry(JOURNAL))?;
            Ok((journal, DirLog::start(data)?))
        };
        let records = earlier.map(start).transpose().doing("start the cache's journal")?;
        let read = |data: &Dir| File::open(data.entry(JOURNAL)).map(|file| Journal::read(&file));
        let earlier =
            earlier.into_iter().flatten().map(|data| (data, read(data).unwrap_or_default()));
        let (earlier, spare) = (earlier.collect(), spare.map(SpareDirs::new));
        Ok(Self { records, earlier, spare, overlaps, stable, limits })
    }

    fn record(&self, dir: &Path, files: &[Fingerprint]) {
        if let Some((journal, log)) = &self.records {
            Journal::add(journal, files);
            log.add(dir, files);
        }
    }
}

impl Hooks for Reuse<'_> {
    fn admit(&self, disk_bytes: u64, inodes: u64) -> Result<()> {
        self.limits.admit(disk_bytes, inodes)
    }

    fn reuses(&self) -> bool {
        !self.earlier.is_empty() || !self.overlaps.is_empty()
    }

    fn earlier_copy(&self, path: &Path, stat: &FileStat) -> Option<BorrowedFd<'_>> {
        let wanted = Fingerprint::of_entry(path, stat, self.stable);
        self.earlier.iter().find(|(_, whole)| whole.has(wanted)).map(|(data, _)| data.as_fd())
    }

    fn local_copy(&self, path: &Path, stat: &FileStat) -> Option<LocalCopy> {
        self.overlaps.find(path, stat)
    }

    fn spare_directory(&self, path: &Path) -> Option<SpareDirectory<'_>> {
        self.spare.as_ref()?.find(path)
    }

    fn moved(&self, path: &Path) {
        self.spare.iter().for_each(|spare| self.record(path, &spare.files_in(path)));
    }

    fn copied(&self, path: &Path, stat: &FileStat) {
        if self.records.is_some() {
            let file = Fingerprint::of_entry(path, stat, self.stable);
            self.record(path.parent().unwrap_or(path), &[file]);
        }
    }
}
