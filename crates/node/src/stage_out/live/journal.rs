//! What one node has sent, so that nothing is copied twice. It lies beside DEST, because a job
//! often ends with its scratch full.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::messages::Word;
use super::run_dir::RunDir;
use super::scan::Local;
use sstage_base::message::Result;
use sstage_base::stored::{Bytes, Format};
use sstage_files::copy::FileStat;

/// By which a file in scratch is known to be unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    #[serde(rename = "i")]
    pub inode: u64,
    #[serde(rename = "b")]
    pub bytes: u64,
    #[serde(rename = "m")]
    modified: (i64, i64),
    #[serde(rename = "c")]
    changed: (i64, i64),
    #[serde(rename = "l")]
    links: u64,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            bytes: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
            links: file.nlink(),
        }
    }

    /// No program can set the change time. A hard link that comes or goes changes that too, though.
    pub fn is_same_file(&self, other: &Self) -> bool {
        (self.inode, self.bytes, self.modified) == (other.inode, other.bytes, other.modified)
            && (self.changed == other.changed || self.links != other.links)
    }

    /// Whether the copy engine read this very version.
    pub fn was_read_as(&self, stat: &FileStat) -> bool {
        (self.inode, self.changed) == (stat.st_ino, (stat.st_ctime, stat.st_ctime_nsec))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SentFile {
    #[serde(flatten)]
    pub stamp: Stamp,
    /// Of a growing file's bytes, to tell an addition from a rewrite.
    #[serde(default, rename = "h", skip_serializing_if = "Option::is_none")]
    pub hash: Option<u64>,
}

/// A file that a program had open for writing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct OpenFile {
    pub stamp: Stamp,
    pub found_closed: Option<SystemTime>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub sent: BTreeMap<Bytes, SentFile>,
    pub open: BTreeMap<Bytes, OpenFile>,
    pub word: Word,
    /// Since when each file has changed too often to be sent.
    pub busy_files: BTreeMap<Bytes, SystemTime>,
    /// The same for each series of saves.
    pub busy_series: BTreeMap<Bytes, SystemTime>,
}

impl Format for Journal {
    const NAME: &str = "journal of results";
    const VERSION: u32 = 1;
}

impl Journal {
    fn path(dir: &RunDir) -> PathBuf {
        dir.path.join("journals").join(&dir.node)
    }

    pub fn read(dir: &RunDir) -> Result<Option<Self>> {
        dir.volume.read(&Self::path(dir))
    }

    pub fn save(&self, dir: &RunDir) -> Result<()> {
        dir.volume.write(&Self::path(dir), self, &dir.node)
    }

    pub fn sent(&self, local: &Local) -> Option<&SentFile> {
        self.sent.get(&Bytes::from(&local.path))
    }

    /// An empty directory is sent once.
    pub fn has(&self, local: &Local) -> bool {
        let stamp = Stamp::of(&local.about);
        self.sent(local).is_some_and(|sent| local.about.is_dir() || sent.stamp.is_same_file(&stamp))
    }

    pub fn add(&mut self, local: &Local) {
        let sent = SentFile { stamp: Stamp::of(&local.about), hash: None };
        self.sent.insert(Bytes::from(&local.path), sent);
    }
}
