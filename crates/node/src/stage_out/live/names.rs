//! Gives each name at DEST to the lowest-ranked node that sends a file for it. The other nodes'
//! files go to the conflicts, where each node's later versions replace its earlier ones.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Target;
use super::messages::Sent;
use super::run_dir::RunDir;
use crate::stage_out::compare::{are_equal, is_newer, keep_private};
use crate::stage_out::conflicts;
use crate::stage_out::tree::{self, FileInfo};
use sstage_base::message::{Context, Result, shown};
use sstage_base::stored::{self, Bytes};
use sstage_files::walk::lock;

pub const MAX_CONFLICTS_SHOWN: usize = 10;

/// Size and second of modification, by which a file is known again on any node and volume.
type Stamp = (u64, i64);

fn stamp(file: &Metadata) -> Stamp {
    (file.len(), file.mtime())
}

#[derive(Serialize, Deserialize)]
struct Holder {
    sender: Sent,
    stamp: Stamp,
}

/// Where a node's file is, if it has lost its name or has grown since it was published.
#[derive(Serialize, Deserialize)]
struct Place {
    path: Bytes,
    stamp: Stamp,
}

pub struct Names<'a> {
    pub target: &'a Target<'a>,
    pub dir: &'a RunDir,
    /// Whether a file that came after this run began may give up its name.
    pub may_replace_newer: &'a (dyn Fn() -> bool + Sync),
}

/// A file in a part, on its way to DEST or to the save that it waits in.
pub struct Arrival<'a> {
    pub file: &'a Path,
    /// Below DEST.
    pub path: &'a Path,
    pub to: &'a Path,
    pub sender: &'a Sent,
    /// Every node may write the same pointer. The version that was written last keeps the name.
    pub is_pointer: bool,
}

impl Names<'_> {
    fn file_for(&self, path: &Path, node: &str) -> PathBuf {
        self.dir.path.join("names").join(format!("{:.32}{node}", stored::digest(path)))
    }

    /// A note that was cut short counts as none.
    fn read<T: serde::de::DeserializeOwned>(&self, path: &Path, node: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.file_for(path, node)).ok()?).ok()
    }

    fn write(&self, path: &Path, node: &str, note: &impl Serialize) -> Result<()> {
        fs::write(self.file_for(path, node), stored::json(note)).on("write in", &self.dir.path)
    }

    /// The node of this run whose file `there` is.
    fn holder(&self, path: &Path, there: &Metadata) -> Option<Sent> {
        let Holder { sender, stamp: published } = self.read(path, "")?;
        let has_grown = || {
            let place = self.read::<Place>(path, &sender.node);
            place.is_some_and(|place| place.stamp == stamp(there))
        };
        (published == stamp(there) || has_grown()).then_some(sender)
    }

    fn place_of(&self, path: &Path, node: &str) -> Option<PathBuf> {
        let Place { path, stamp: noted } = self.read(path, node)?;
        let there = tree::look_at(path.as_ref()).ok()??;
        (stamp(&there) == noted).then(|| path.0.into())
    }

    /// Where this node's last version of `path` lies, if nothing has changed it since.
    pub fn own_copy(&self, path: &Path) -> Option<PathBuf> {
        let named = self.target.at_dest(path);
        let there = tree::look_at(&named).ok().flatten();
        let holder = there.and_then(|there| self.holder(path, &there));
        match holder.is_some_and(|holder| holder.node == self.dir.node) {
            true => Some(named),
            false => self.place_of(path, &self.dir.node).filter(|place| *place != named),
        }
    }

    pub fn note_place(&self, path: &Path, node: &str, place: &Path, file: &Metadata) -> Result<()> {
        self.write(path, node, &Place { path: place.into(), stamp: stamp(file) })
    }

    /// In a bucket, the version that was sent last keeps the name.
    fn place_pointer_in_bucket(
        &self,
        &Arrival { file, path, to, sender, .. }: &Arrival,
    ) -> Result<()> {
        let (volume, note) = (&self.target.volume, self.file_for(path, "-pointer"));
        let is_newer = |there: FileInfo| there.modified >= self.dir.about.began;
        let is_outdated = match volume.text(&note) {
            Some(part) => part > sender.part,
            None => volume.look_at(to)?.is_some_and(is_newer) && !(self.may_replace_newer)(),
        };
        if is_outdated || volume.look_at(file)?.is_none() {
            return volume.remove_file(file);
        }
        volume.put(&note, &sender.part)?;
        volume.rename(file, to)
    }

    pub fn place(&self, arrival: &Arrival) -> Result<()> {
        if self.target.volume.bucket().is_some() {
            return self.place_pointer_in_bucket(arrival);
        }
        let Arrival { file, path, to, sender, is_pointer } = *arrival;
        let (named, Some(about)) = (self.target.at_dest(path), tree::look_at(file)?) else {
            return Ok(());
        };
        let (rival, there) = match tree::look_at(to)? {
            None if to != named => (&*named, tree::look_at(&named)?),
            there => (to, there),
        };
        if let Some(there) = &there {
            let differs = || !are_equal(file, rival, u64::MAX);
            let give_way = |why: &str| match differs() {
                true => self.to_conflicts(file, path, &sender.node, why),
                false => tree::remove(file),
            };
            match self.holder(path, there) {
                _ if there.is_dir() => return give_way("a directory"),
                // An earlier part may be tried again after a later one has arrived.
                Some(holder) if holder.node == sender.node && holder.part > sender.part => {
                    return tree::remove(file);
                }
                Some(holder) if holder.node == sender.node => {}
                // Rank 0 may move to another node within a run.
                Some(_) if is_pointer && there.modified().ok() > about.modified().ok() => {
                    return tree::remove(file);
                }
                Some(_) if is_pointer => {}
                Some(holder) if (holder.rank, &holder.node) < (sender.rank, &sender.node) => {
                    return give_way(&format!("the file from {}", shown(&holder.node)));
                }
                Some(holder) if differs() => {
                    let why = format!("the file from {}", shown(&sender.node));
                    self.to_conflicts(rival, path, &holder.node, &why)?;
                }
                None if rival == named && is_newer(there, self.dir.about.began) => {
                    if !(self.may_replace_newer)() {
                        return give_way("a file that came after this run began");
                    } else if to == named && !is_pointer && differs() {
                        self.to_conflicts(rival, path, "another-writer", "the job's file")?;
                    }
                }
                _ => {}
            }
            keep_private(file, &about, there);
        }
        self.write(path, "", &Holder { sender: sender.clone(), stamp: stamp(&about) })?;
        tree::rename(file, to)
    }

    /// `why` completes "NAME is ...".
    fn to_conflicts(&self, file: &Path, path: &Path, node: &str, why: &str) -> Result<()> {
        let (named, about) = (self.target.at_dest(path), file.symlink_metadata().on("read", file)?);
        let of_job = self.dir.conflicts(self.target.output);
        if let Some(earlier) = self.place_of(path, node).filter(|place| place.starts_with(&of_job))
        {
            self.note_place(path, node, &earlier, &about)?;
            return tree::rename(file, &earlier);
        }
        let name = if path.file_name().is_some() {
            path
        } else {
            named.file_name().unwrap_or_default().as_ref()
        };
        let moved = conflicts::take(file, &of_job, node.as_ref(), name)
            .map_err(|problem| problem.within(format_args!("{} is {why}", shown(&named))))?;
        // It stays behind if its very bytes were there already.
        tree::remove(file)?;
        let warnings = &mut lock(&self.target.report).warnings;
        if warnings.len() < MAX_CONFLICTS_SHOWN {
            warnings
                .push(conflicts::warning(&named, why, node.as_ref(), &moved).hint(conflicts::HINT));
        }
        self.note_place(path, node, &moved, &about)
    }
}
