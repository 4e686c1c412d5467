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
use crate::stored::{self, Bytes};
use crate::walk::lock;

/// The lowest keeps the name. The fields are compared in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Precedence {
    /// It was staged, and the job left it alone.
    pub is_unchanged: bool,
    pub rank: usize,
    pub node: Bytes,
    pub entry: usize,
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

pub enum Claims<'a> {
    /// Nothing else of the job writes there.
    Unneeded,
    /// Only this node does.
    InMemory(&'a Mutex<HashMap<String, Vec<Claim>>>),
    /// A file for each claim.
    Shared(&'a Peers<'a>),
}

impl Claims<'_> {
    /// The claims on `name`, oldest first. `None` while one of them is being written.
    pub fn on(&self, name: &Path) -> io::Result<Option<Vec<Claim>>> {
        let peers = match self {
            Self::Unneeded => return Ok(Some(Vec::new())),
            Self::InMemory(all) => {
                return Ok(Some(lock(all).get(&stored::digest(name)).cloned().unwrap_or_default()));
            }
            Self::Shared(peers) => peers,
        };
        let mut claims = Vec::new();
        loop {
            match fs::read(peers.claims().join(file_name(name, claims.len()))) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(claims)),
                text => match serde_json::from_slice(&text?) {
                    Ok(claim) => claims.push(claim),
                    Err(_) => return Ok(None),
                },
            }
        }
    }

    /// False if another has made the claim with that number first.
    pub fn add(&self, name: &Path, number: usize, claim: &Claim) -> io::Result<bool> {
        let peers = match self {
            Self::Unneeded => return Ok(true),
            Self::InMemory(all) => {
                // One node copies its entries one after the other.
                lock(all).entry(stored::digest(name)).or_default().push(claim.clone());
                return Ok(true);
            }
            Self::Shared(peers) => peers,
        };
        let path = peers.claims().join(file_name(name, number));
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
        if let Self::Shared(peers) = self {
            let _ = File::open(peers.claims());
        }
    }
}

fn file_name(name: &Path, number: usize) -> String {
    format!("{}.{number}", stored::digest(name))
}
