//! Lets an update move whole directories out of a version that no job uses, and not link their
//! files one by one, which would take half as long as the survey itself.
//!
//! Each version notes the directory of each of its files, and the survey sums the fingerprints in
//! each directory of the source. Where the sums are equal, the directory holds the same files.
//! Nothing is ever put into the old version, so a copy that reads from it can only miss a file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::fingerprint::Fingerprint;
use sstage_files::copy::SpareDirectory;
use sstage_files::walk::lock;
use sstage_state::Dir;
use sstage_sys::Descriptor;

/// Beside a version's journal. For each file it has a [`DirId`] and a fingerprint, in 24 bytes.
pub const DIRECTORIES: &str = "directories";

/// A digest of a directory's path in the copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct DirId([u8; 8]);

impl DirId {
    fn of(path: &Path) -> Self {
        let digest = Sha256::digest(path.as_os_str().as_bytes());
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// What a survey has seen directly in each directory: the sum of the fingerprints, and the bytes.
#[derive(Default)]
pub struct DirSums(HashMap<DirId, (u128, u64)>);

impl DirSums {
    pub fn add(&mut self, path: &Path, entry: Fingerprint, size: u64, has_other_names: bool) {
        let Some(dir) = path.parent() else { return };
        // A move would hide the file from the search for its other names, so its sum must differ.
        let entry = if has_other_names { Fingerprint(entry.0.rotate_left(1)) } else { entry };
        let (sum, bytes) = self.0.entry(DirId::of(dir)).or_default();
        (*sum, *bytes) = (sum.wrapping_add(entry.0), bytes.saturating_add(size));
    }

    /// A directory whose sum is lost has its files linked.
    pub fn write(&self, file: &File) {
        let mut file = BufWriter::new(file);
        let _ = self.0.iter().try_for_each(|(dir, (sum, bytes))| {
            file.write_all(&[&dir.0[..], &sum.to_le_bytes(), &bytes.to_le_bytes()].concat())
        });
    }

    fn read(file: &File) -> Self {
        let sum = |file: &mut BufReader<&File>| {
            let dir = DirId(bytes(file)?);
            Some((dir, (u128::from_le_bytes(bytes(file)?), u64::from_le_bytes(bytes(file)?))))
        };
        Self(records(file, sum).collect())
    }
}

/// Writes [`DIRECTORIES`]. What is lost there only leaves a sum unequal.
pub(super) struct DirLog(Mutex<BufWriter<File>>);

impl DirLog {
    pub fn start(data: &Dir) -> std::io::Result<Self> {
        File::create(data.entry(DIRECTORIES)).map(|file| Self(BufWriter::new(file).into()))
    }

    pub fn add(&self, dir: &Path, files: &[Fingerprint]) {
        let dir = DirId::of(dir);
        let mut log = lock(&self.0);
        for file in files {
            let _ = log.write_all(&dir.0).and_then(|()| log.write_all(&file.0.to_le_bytes()));
        }
    }
}

/// What a worker gets of a version that will never be served again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spare {
    pub data: Dir,
    /// The [`DirSums`] of the survey that found the source changed.
    pub surveyed: Descriptor,
}

/// A worker's search in a [`Spare`].
pub(super) struct SpareDirs<'a> {
    data: &'a Dir,
    surveyed: DirSums,
    /// Sorted by directory.
    files: Vec<(DirId, [u8; 16])>,
}

impl<'a> SpareDirs<'a> {
    pub fn new(Spare { data, surveyed }: &'a Spare) -> Self {
        let record = |file: &mut BufReader<&File>| Some((DirId(bytes(file)?), bytes(file)?));
        let log = File::open(data.entry(DIRECTORIES));
        let mut files: Vec<_> = log.iter().flat_map(|log| records(log, record)).collect();
        files.sort_unstable_by_key(|(dir, _)| u64::from_be_bytes(dir.0));
        Self { data, surveyed: DirSums::read(surveyed), files }
    }

    /// `None` unless the source's directory holds nothing but the files that the version has there.
    pub fn find(&self, dir: &Path) -> Option<SpareDirectory<'_>> {
        let (&(surveyed, bytes), files) =
            (self.surveyed.0.get(&DirId::of(dir))?, self.files_in(dir));
        let sum = files.iter().fold(0u128, |sum, file| sum.wrapping_add(file.0));
        let (earlier, files) = (self.data.as_fd(), files.len() as u64);
        (sum == surveyed).then_some(SpareDirectory { earlier, files, bytes })
    }

    pub fn files_in(&self, dir: &Path) -> Vec<Fingerprint> {
        let dir = DirId::of(dir);
        let from = self.files.partition_point(|(other, _)| *other < dir);
        let files = self.files[from..].iter().take_while(|(other, _)| *other == dir);
        files.map(|(_, file)| Fingerprint(u128::from_le_bytes(*file))).collect()
    }
}

fn records<'a, T>(
    file: &'a File,
    next: impl Fn(&mut BufReader<&'a File>) -> Option<T>,
) -> impl Iterator<Item = T> {
    let mut file = BufReader::new(file);
    let _ = file.rewind();
    std::iter::from_fn(move || next(&mut file))
}

fn bytes<const N: usize>(file: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).ok().map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_spare_only_with_the_very_entries_that_the_survey_saw() {
        let folder = tempfile::tempdir().unwrap();
        let data = Dir::open(folder.path()).unwrap();
        let log = DirLog::start(&data).unwrap();
        for dir in ["same", "changed", "grown", "shrunk", "emptied"] {
            log.add(dir.as_ref(), &[Fingerprint(1), Fingerprint(20)]);
        }
        drop(log);
        let mut sums = DirSums::default();
        for (dir, entries) in [
            ("same", &[20, 1][..]),
            ("changed", &[1, 300]),
            ("grown", &[1, 20, 300]),
            ("shrunk", &[1]),
            ("new", &[1, 20]),
        ] {
            for entry in entries {
                sums.add(&Path::new(dir).join("name"), Fingerprint(*entry), 5, false);
            }
        }
        let spare = Spare { data, surveyed: tempfile::tempfile().unwrap().into() };
        sums.write(&spare.surveyed);
        let dirs = SpareDirs::new(&spare);
        let found = |dir: &str| dirs.find(dir.as_ref()).map(|found| (found.files, found.bytes));
        assert_eq!(found("same"), Some((2, 10)));
        assert_eq!(["changed", "grown", "shrunk", "emptied", "new"].map(found), [None; 5]);
    }
}
