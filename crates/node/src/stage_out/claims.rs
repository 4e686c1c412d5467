//! Who has written each name at DEST, in this run of the job.
//!
//! The claims on a name are numbered, and only one writer can make each number. Whoever makes the
//! next may change what has the name, and has finished once its temporary file is gone. So writers
//! take turns without a lock that a dead node could keep, or that a file system might not support.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::peers::Peers;
use sstage_base::stored::{self, Bytes};
use sstage_files::walk::lock;

/// The lowest keeps the name. The fields are compared in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Precedence {
    /// It was staged, and the job left it alone.
    pub is_unchanged: bool,
    pub rank: usize,
    pub node: Bytes,
    pub entry: usize,
    /// Tells apart a glob's matches that have one last name.
    #[serde(default)]
    pub round: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub precedence: Precedence,
    pub temporary: Bytes,
    /// Size and modification time, by which the file is known again. Inode numbers may differ
    /// from node to node.
    stamp: (u64, i64, i64),
}

impl Claim {
    pub fn new(precedence: Precedence, temporary: Bytes, file: &Metadata) -> Self {
        Self { precedence, temporary, stamp: stamp(file) }
    }

    pub fn is_for(&self, file: &Metadata) -> bool {
        self.stamp == stamp(file)
    }
}

fn stamp(file: &Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

#[derive(Clone, Copy)]
pub enum Claims<'a> {
    /// Nothing else of the job writes there.
    Unneeded,
    /// Only this node does.
    InMemory(&'a Mutex<HashMap<String, Vec<Claim>>>),
    /// A file for each claim. Paths count from a directory that is the same on every node.
    Shared(&'a Peers<'a>, &'a Path),
}

/// A DEST that several nodes write to.
pub struct MergedDest<'a> {
    pub top: &'a Path,
    pub peers: &'a Peers<'a>,
    /// Only some nodes know of it, so another may write there and leave no claim.
    pub is_partial: bool,
}

/// It goes by the file's path and not by its entry, as one entry's DEST may hold another's.
pub struct ClaimsByPath<'a> {
    merged: Vec<MergedDest<'a>>,
    local: Mutex<HashMap<String, Vec<Claim>>>,
}

impl<'a> ClaimsByPath<'a> {
    pub fn new(mut merged: Vec<MergedDest<'a>>) -> Self {
        merged.sort_by_key(|dest| (dest.is_partial, dest.top));
        Self { merged, local: Mutex::default() }
    }

    /// Also says whether all of the job's nodes that write `path` leave a claim there.
    pub fn of(&self, path: &Path, is_alone: bool) -> (Claims<'_>, bool) {
        match self.merged.iter().find(|dest| path.starts_with(dest.top)) {
            Some(dest) => (Claims::Shared(dest.peers, dest.top), !dest.is_partial),
            None if is_alone => (Claims::Unneeded, true),
            None => (Claims::InMemory(&self.local), true),
        }
    }
}

impl Claims<'_> {
    /// The claims on `path`, oldest first. `None` while one of them is being written.
    pub fn on(&self, path: &Path) -> io::Result<Option<Vec<Claim>>> {
        let (peers, top) = match self {
            Self::Unneeded => return Ok(Some(Vec::new())),
            Self::InMemory(all) => {
                return Ok(Some(lock(all).get(&stored::digest(path)).cloned().unwrap_or_default()));
            }
            Self::Shared(peers, top) => (peers, top),
        };
        let mut claims = Vec::new();
        loop {
            match fs::read(peers.claims().join(file_name(path, top, claims.len()))) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(claims)),
                text => match serde_json::from_slice(&text?) {
                    Ok(claim) => claims.push(claim),
                    Err(_) => return Ok(None),
                },
            }
        }
    }

    /// False if another has made the claim with that number first.
    pub fn add(&self, path: &Path, number: usize, claim: &Claim) -> io::Result<bool> {
        let (peers, top) = match self {
            Self::Unneeded => return Ok(true),
            Self::InMemory(all) => {
                // One node copies its entries one after the other.
                lock(all).entry(stored::digest(path)).or_default().push(claim.clone());
                return Ok(true);
            }
            Self::Shared(peers, top) => (peers, top),
        };
        let path = peers.claims().join(file_name(path, top, number));
        let mut file = match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return peers.enter().map(|()| false);
            }
            made => made?,
        };
        // A network file system may report a failed write only at the close.
        let written = file.write_all(stored::json(claim).as_bytes());
        let written = written.and_then(|()| Ok(nix::unistd::close(file)?));
        written.inspect_err(|_| drop(fs::remove_file(&path))).map(|()| true)
    }

    /// Makes an NFS client forget which claims it believed to be missing.
    pub fn refresh(&self) {
        if let Self::Shared(peers, _) = self {
            let _ = File::open(peers.claims());
        }
    }
}

fn file_name(path: &Path, top: &Path, number: usize) -> String {
    format!("{}.{number}", stored::digest(path.strip_prefix(top).unwrap_or(path)))
}
