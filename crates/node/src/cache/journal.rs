//! Beside each version's tree lies the fingerprint of every file that is whole, 16 bytes each.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use super::fingerprint::Fingerprint;

pub const JOURNAL: &str = "journal";

#[derive(Default)]
pub struct Journal(Vec<u128>);

impl Journal {
    /// What cannot be read is only copied again.
    pub fn read(file: &File) -> Self {
        let (mut file, mut record) = (BufReader::new(file), [0; 16]);
        let _ = file.rewind();
        let next = || file.read_exact(&mut record).ok().map(|()| u128::from_le_bytes(record));
        let mut whole: Vec<u128> = std::iter::from_fn(next).collect();
        whole.sort_unstable();
        Self(whole)
    }

    pub fn has(&self, file: Fingerprint) -> bool {
        self.0.binary_search(&file.0).is_ok()
    }

    pub fn add(mut journal: &File, files: &[Fingerprint]) {
        let records: Vec<u8> = files.iter().flat_map(|file| file.0.to_le_bytes()).collect();
        let _ = journal.write_all(&records);
    }
}
