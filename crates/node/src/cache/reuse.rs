//! Lets a new version link the files that an earlier one, whole or not, already has.
//!
//! Beside each tree lies a journal: the fingerprint of every file that is whole, 16 bytes each.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use super::fingerprint::{Fingerprint, Stable};
use sstage_base::message::{Context, Result};
use sstage_files::copy::{FileStat, Hooks};
use sstage_state::Dir;

pub const JOURNAL: &str = "journal";

pub struct Reuse<'a> {
    journal: File,
    earlier: Vec<(&'a Dir, Vec<u128>)>,
    stable: Stable,
    limits: &'a dyn Hooks,
}

impl<'a> Reuse<'a> {
    pub fn new(
        data: &Dir,
        earlier: &'a [Dir],
        stable: Stable,
        limits: &'a dyn Hooks,
    ) -> Result<Self> {
        let journal = File::options().append(true).create_new(true).open(data.entry(JOURNAL));
        let earlier = earlier.iter().map(|data| (data, read_journal(data))).collect();
        Ok(Self { journal: journal.doing("start the cache's journal")?, earlier, stable, limits })
    }
}

/// What cannot be read is only copied again.
fn read_journal(data: &Dir) -> Vec<u128> {
    let Ok(mut journal) = File::open(data.entry(JOURNAL)).map(BufReader::new) else {
        return Vec::new();
    };
    let mut record = [0; 16];
    let mut whole: Vec<u128> = std::iter::from_fn(|| {
        journal.read_exact(&mut record).ok().map(|()| u128::from_le_bytes(record))
    })
    .collect();
    whole.sort_unstable();
    whole
}

impl Hooks for Reuse<'_> {
    fn admit(&self, disk_bytes: u64, inodes: u64) -> Result<()> {
        self.limits.admit(disk_bytes, inodes)
    }

    fn reuses(&self) -> bool {
        !self.earlier.is_empty()
    }

    fn earlier_copy(&self, path: &Path, stat: &FileStat) -> Option<BorrowedFd<'_>> {
        let Fingerprint(wanted) = Fingerprint::of_entry(path, stat, self.stable);
        self.earlier
            .iter()
            .find(|(_, whole)| whole.binary_search(&wanted).is_ok())
            .map(|(data, _)| data.as_fd())
    }

    fn copied(&self, path: &Path, stat: &FileStat) {
        let _ = (&self.journal)
            .write_all(&Fingerprint::of_entry(path, stat, self.stable).0.to_le_bytes());
    }
}
