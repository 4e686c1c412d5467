//! What each owner remembers between prunes: where their trashes are, as links, when each
//! policy last ran, as the time of a file, and how much was pruned.
//! `postponed` keeps its list here too. Losing these loses
//! no data.
//!
//! They are in `sstage-prune-UID`. Anyone can take that name first, and then they are in
//! `sstage-prune-UID.RANDOM`, which is found by its owner.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, geteuid, symlinkat, unlinkat};
use sha2::{Digest, Sha256};

use super::trash::{open_file, open_private};
use sstage_base::message::{Context, Result};
use sstage_files::walk::{Missing, note_step};
use sstage_site::config::prune::{Policy, PruneConfig};

const PREFIX: &str = "sstage-prune-";
const PRUNED: &str = "pruned-bytes";
/// The count has one width, so that it is rewritten in place.
const DIGITS: usize = 20;

pub struct Notes {
    pub(crate) dir: OwnedFd,
    pub(crate) path: PathBuf,
}

fn usual_directory(config: &PruneConfig, uid: u32) -> PathBuf {
    config.state_dir.join(format!("{PREFIX}{uid}"))
}

/// The user whom `path` names, if it is a directory that only that user can change.
fn owner_of(path: &Path) -> Option<u32> {
    let name = path.file_name().and_then(OsStr::to_str)?.strip_prefix(PREFIX)?;
    let uid = name.split('.').next()?.parse().ok()?;
    let about = path.symlink_metadata().ok()?;
    (about.is_dir() && about.uid() == uid && about.mode() & 0o022 == 0).then_some(uid)
}

/// Each owner's directories, in order.
fn directories(config: &PruneConfig) -> Result<BTreeSet<(u32, PathBuf)>> {
    let entries = config.state_dir.read_dir().on("list", &config.state_dir)?.flatten();
    Ok(entries.filter_map(|entry| Some((owner_of(&entry.path())?, entry.path()))).collect())
}

/// The directory in which `uid` writes, if there is one yet.
pub(crate) fn directory(config: &PruneConfig, uid: u32) -> Option<PathBuf> {
    let usual = usual_directory(config, uid);
    if owner_of(&usual).is_some() {
        return Some(usual);
    }
    // Every job's epilog may come here, so other users' directories are not looked at.
    let start = format!("{PREFIX}{uid}.");
    let entries = config.state_dir.read_dir().ok()?.flatten();
    let own =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
    own.map(|entry| entry.path()).filter(|path| owner_of(path).is_some()).min()
}

fn name(kind: &str, path: &Path) -> String {
    let path = path.components().collect::<PathBuf>();
    format!("{kind}-{:.16}", format!("{:x}", Sha256::digest(path.as_os_str().as_encoded_bytes())))
}

/// The users who have notes.
pub fn owners(config: &PruneConfig) -> BTreeSet<u32> {
    directories(config).into_iter().flatten().map(|(owner, _)| owner).collect()
}

/// What all owners have pruned from this machine. Only root can read that.
pub fn pruned_bytes(config: &PruneConfig) -> u64 {
    let of_owner = |(_, path): (u32, PathBuf)| {
        // The owner may have put anything under these names.
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let dir = nix::fcntl::open(&path, flags, Mode::empty()).ok()?;
        Some(count_in(&open_file(dir, PRUNED, OFlag::O_RDONLY).ok()?))
    };
    directories(config).into_iter().flatten().filter_map(of_owner).fold(0, u64::saturating_add)
}

fn count_in(file: &File) -> u64 {
    let mut digits = [0; DIGITS];
    let text = file.read_exact_at(&mut digits, 0).ok().and_then(|()| str::from_utf8(&digits).ok());
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// Whether the policy should run for `uid`. Any user can check this, so most epilogs need no sudo.
pub fn is_due(config: &PruneConfig, uid: u32, policy: &Policy) -> bool {
    directory(config, uid).is_none_or(|notes| is_due_in(&notes, uid, policy))
}

fn is_due_in(notes: &Path, uid: u32, policy: &Policy) -> bool {
    let stamp = notes.join(name("policy", &policy.root)).symlink_metadata();
    let stamp = stamp.ok().filter(|stamp| stamp.uid() == uid && stamp.len() > 0);
    let age = stamp.and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
    age.is_none_or(|age| age >= policy.interval.0)
}

impl Notes {
    /// This user's notes, which are made if there are none.
    pub fn open(config: &PruneConfig) -> Result<Self> {
        let uid = geteuid().as_raw();
        let usual = usual_directory(config, uid);
        let path = directory(config, uid).unwrap_or_else(|| usual.clone());
        Self::at(path, Missing::Create(0o711)).or_else(|problem| {
            // A random name is of use only if `state_dir` can be listed to find it again.
            directories(config).map_err(|_| problem)?;
            let own = usual.with_extension(format!("{:016x}", RandomState::new().hash_one(0)));
            let made = Self::at(own, Missing::Create(0o711))?;
            // Jobs that end together may each have made one, and should all use the same.
            directory(config, uid).map_or(Ok(made), |first| Self::at(first, Missing::Fail))
        })
    }

    /// All of this user's notes, as the usual name may have been taken for only a part of the time.
    pub fn open_all(config: &PruneConfig) -> Result<Vec<Self>> {
        let uid = geteuid().as_raw();
        let own = directories(config).into_iter().flatten().filter(|(owner, _)| *owner == uid);
        let paths: BTreeSet<_> = own.map(|(_, path)| path).chain(directory(config, uid)).collect();
        paths.into_iter().map(|path| Self::at(path, Missing::Fail)).collect()
    }

    fn at(path: PathBuf, missing: Missing) -> Result<Self> {
        Ok(Self { dir: open_private(&path, missing)?.1, path })
    }

    /// Records a run of the policy if one is due. Of the jobs that end together, only one gets
    /// `true`.
    pub fn claim_if_due(&self, policy: &Policy) -> Result<bool> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT;
        let mut stamp = open_file(&self.dir, &name("policy", &policy.root), flags)
            .on("write in", &self.path)?;
        stamp.lock().on("lock", &self.path)?;
        let due = is_due_in(&self.path, geteuid().as_raw(), policy);
        if due {
            stamp.write_all(b"\n").on("write in", &self.path)?;
        }
        Ok(due)
    }

    pub fn count_pruned(&self, bytes: u64) -> Result<()> {
        let add = || {
            let file = open_file(&self.dir, PRUNED, OFlag::O_RDWR | OFlag::O_CREAT)?;
            file.lock()?;
            let sum = count_in(&file).saturating_add(bytes);
            file.write_all_at(format!("{sum:0DIGITS$}").as_bytes(), 0)
        };
        add().on("write in", &self.path)
    }

    pub fn remember(&self, trash: &Path) -> Result<()> {
        match symlinkat(trash, &self.dir, &*name("trash", trash)) {
            Err(Errno::EEXIST) => Ok(()),
            made => made.on("write in", &self.path),
        }
    }

    /// The trashes that still exist. Those that were emptied are forgotten.
    pub fn trashes(&self) -> Vec<PathBuf> {
        let entries = self.path.read_dir().into_iter().flatten().flatten();
        let links =
            entries.filter_map(|entry| Some((entry.file_name(), entry.path().read_link().ok()?)));
        let existing = links.filter_map(|(name, trash)| {
            note_step();
            // If the volume is away, the directory above is missing too.
            if !trash.exists() && trash.parent().is_some_and(Path::exists) {
                let _ = unlinkat(&self.dir, &*name, UnlinkatFlags::NoRemoveDir);
            }
            trash.exists().then_some(trash)
        });
        existing.collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_on_disk_stay_as_released() {
        assert_eq!(super::name("policy", "/pfs/checkpoints".as_ref()), "policy-642a97d668d9795d");
    }
}
