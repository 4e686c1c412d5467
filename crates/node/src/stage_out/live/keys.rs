//! Gives each key in a bucket to the first node that claims it. Ranks cannot count here, as an
//! object cannot be moved aside cheaply. The other nodes' files go to the conflicts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::growing;
use super::names::MAX_CONFLICTS_SHOWN;
use super::upload::{Outgoing, Upload};
use crate::stage_out::conflicts;
use crate::stage_out::tree::{self, FileInfo};
use sstage_base::message::{Context, Result, shown};
use sstage_base::stored;
use sstage_files::walk::lock;

/// For more files, one question to Slurm costs less than a look at each.
const FEW_FILES: usize = 100;

#[derive(Serialize, Deserialize)]
struct Claim {
    /// `None` if the key is another entry's.
    node: Option<String>,
    hash: u128,
}

fn hash(read: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<bool>) -> Result<u128> {
    let mut hasher = Xxh3::new();
    read(&mut |piece| hasher.update(piece)).map(|_| hasher.digest128())
}

impl Outgoing<'_> {
    fn hash(&self) -> Result<u128> {
        hash(|add| {
            let visit = |piece: &[u8], _| {
                add(piece);
                Ok(())
            };
            growing::read(&self.file, 0..self.bytes, visit).on("read", &self.local.source)
        })
    }
}

impl Upload<'_> {
    /// Where one of `count` files goes: below `top`, unless it must leave its key to another.
    /// `None` if its bytes are there already.
    pub fn name_for(
        &self,
        outgoing: &Outgoing,
        top: &Path,
        count: usize,
    ) -> Result<Option<PathBuf>> {
        let (target, path) = (self.target, &outgoing.local.path);
        let (named, wanted) = (target.at_dest(path), tree::below(top, path));
        let is_stale = || !(target.is_current)();
        if self.journal.sent(outgoing.local).is_none()
            && (count <= FEW_FILES || is_stale())
            && let Some(there) = self.newer(&named)?
            && is_stale()
        {
            let differs = self.hash_of(&named, there, outgoing)? != Some(outgoing.hash()?);
            return Ok(
                differs.then(|| self.conflict(path, "a file that came after this run began"))
            );
        } else if !target.output.is_merged() && self.rivals.is_empty() {
            return Ok(Some(wanted));
        }
        let own = Claim { node: Some(self.dir.node.clone()), hash: outgoing.hash()? };
        match self.claim(&named, &own, outgoing)? {
            None => Ok(Some(wanted)),
            // The first may die before its upload ends.
            Some(first) if first.hash == own.hash => Ok(self
                .newer(&wanted)?
                .is_none_or(|there| there.bytes != outgoing.bytes)
                .then_some(wanted)),
            Some(first) => {
                let whose =
                    first.node.map_or("another entry".into(), |node| shown(&node).to_string());
                Ok(Some(self.conflict(path, &format!("the file from {whose}"))))
            }
        }
    }

    /// Returns another's claim, if that came first.
    fn claim(&self, named: &Path, own: &Claim, outgoing: &Outgoing) -> Result<Option<Claim>> {
        let volume = &self.target.volume;
        let note_in = |dir: &Path| dir.join("names").join(format!("{:.32}", stored::digest(named)));
        let read = |dir: &Path| -> Result<Option<Claim>> {
            Ok(volume.bytes(&note_in(dir))?.and_then(|text| serde_json::from_slice(&text).ok()))
        };
        let note = note_in(&self.dir.path);
        if !volume.put_new(&note, &stored::json(own))? {
            return match read(&self.dir.path)?.filter(|first| first.node != own.node) {
                None => volume.put(&note, &stored::json(own)).map(|()| None),
                first => Ok(first),
            };
        } else if self.rivals.is_empty() {
            return Ok(None);
        }
        let mut hash = None;
        for rival in &self.rivals {
            hash =
                hash.or(read(rival)?.filter(|claim| claim.node.is_some()).map(|claim| claim.hash));
        }
        // An entry that has ended has no claims left, but its objects are there.
        if let (None, Some(there)) = (hash, self.newer(named)?) {
            hash = Some(self.hash_of(named, there, outgoing)?.unwrap_or(0));
        }
        let Some(first) = hash.map(|hash| Claim { node: None, hash }) else { return Ok(None) };
        volume.put(&note, &stored::json(&first)).map(|()| Some(first))
    }

    /// The object `path`, if it came after the run began. Stores tell only whole seconds.
    fn newer(&self, path: &Path) -> Result<Option<FileInfo>> {
        let is_newer =
            |there: &FileInfo| there.modified + Duration::from_secs(1) > self.dir.about.began;
        Ok(self.bucket.look_at(path)?.filter(is_newer))
    }

    /// `None` if its size shows that it is not `outgoing`.
    fn hash_of(&self, object: &Path, there: FileInfo, outgoing: &Outgoing) -> Result<Option<u128>> {
        let read = |add: &mut dyn FnMut(&[u8])| {
            self.bucket.store.read((self.bucket.key(object)?, ""), None, |piece| {
                add(piece);
                Ok(())
            })
        };
        (there.bytes == outgoing.bytes).then(|| hash(read)).transpose()
    }

    /// Says where a file goes that lost its key. `why` completes "NAME is ...".
    fn conflict(&self, path: &Path, why: &str) -> PathBuf {
        let (named, node) = (self.target.at_dest(path), &self.dir.node);
        let name = if path.file_name().is_some() {
            path
        } else {
            named.file_name().unwrap_or_default().as_ref()
        };
        // Each entry of each run has a place of its own, so that no file there replaces another's.
        let run = self.dir.path.file_name().unwrap_or_default();
        let place = self.dir.conflicts(self.target.output).join(node).join(run).join(name);
        let warnings = &mut lock(&self.target.report).warnings;
        if warnings.len() < MAX_CONFLICTS_SHOWN {
            warnings
                .push(conflicts::warning(&named, why, node.as_ref(), &place).hint(conflicts::HINT));
        }
        place
    }
}
