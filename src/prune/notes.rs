//! What each owner remembers between prunes: where their trashes are, as links, and when each
//! policy last ran, as the time of a file. Losing these loses no data.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, geteuid, symlinkat, unlinkat};
use sha2::{Digest, Sha256};

use super::trash::open_private;
use crate::config::prune::{Policy, Prune};
use crate::message::{Context, Result};
use crate::walk::Missing;

const PREFIX: &str = "sstage-prune-";

pub struct Notes {
    dir: OwnedFd,
    path: PathBuf,
}

fn directory(config: &Prune, uid: u32) -> PathBuf {
    config.state_dir.join(format!("{PREFIX}{uid}"))
}

fn name(kind: &str, path: &Path) -> String {
    let path = path.components().collect::<PathBuf>();
    format!("{kind}-{:.16}", format!("{:x}", Sha256::digest(path.as_os_str().as_encoded_bytes())))
}

/// The users who have notes.
pub fn owners(config: &Prune) -> Vec<u32> {
    let entries = config.state_dir.read_dir().into_iter().flatten().flatten();
    let owners = entries.filter_map(|entry| {
        let uid = entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?;
        (entry.metadata().ok()?.uid() == uid).then_some(uid)
    });
    owners.collect()
}

/// Anyone may ask, so that most jobs' ends need no sudo.
pub fn is_due(config: &Prune, uid: u32, policy: &Policy) -> bool {
    let stamp = directory(config, uid).join(name("policy", &policy.root)).symlink_metadata();
    let stamp = stamp.ok().filter(|stamp| stamp.uid() == uid && stamp.len() > 0);
    let age = stamp.and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
    age.is_none_or(|age| age >= policy.interval.0)
}

impl Notes {
    pub fn open(config: &Prune) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let parent =
            open(&*config.state_dir, flags, Mode::empty()).on("open", &config.state_dir)?;
        let path = directory(config, geteuid().as_raw());
        Ok(Self { dir: open_private(parent.as_fd(), &path, Missing::Create(0o711))?, path })
    }

    /// Of any number of jobs that end together, one gets `true`.
    pub fn take_turn(&self, config: &Prune, policy: &Policy) -> Result<bool> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let stamp =
            openat(&self.dir, &*name("policy", &policy.root), flags, Mode::S_IRUSR | Mode::S_IWUSR);
        let mut stamp = File::from(stamp.on("write in", &self.path)?);
        stamp.lock().on("lock", &self.path)?;
        let due = is_due(config, geteuid().as_raw(), policy);
        if due {
            stamp.write_all(b"\n").on("write in", &self.path)?;
        }
        Ok(due)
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
