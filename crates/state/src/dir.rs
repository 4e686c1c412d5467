//! A directory held open, and the few things that root does in its own directories.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{XattrFlags, fsetxattr};
use serde::{Deserialize, Serialize};

use sstage_base::message::{Context, Problem, ProblemKind, Result, shown};
use sstage_base::stored::{self, Format};
use sstage_sys::command::poll_interval;
use sstage_sys::{Descriptor, path_of};

const LOCK_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Serialize, Deserialize)]
pub struct Dir {
    file: Descriptor,
    /// Where it was opened. It is for messages, and for processes that lack the descriptor.
    #[serde(with = "stored::path")]
    pub path: PathBuf,
}

/// Held until every process that has it has dropped it or died.
#[derive(Serialize, Deserialize)]
pub struct Lock(Descriptor);

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Dir {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path);
        Ok(Self { file: file.on("open", path)?.into(), path: path.into() })
    }

    /// Never through a link.
    pub fn child(&self, name: impl AsRef<OsStr>) -> Result<Self> {
        let path = self.path.join(name.as_ref());
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let file = File::options().read(true).custom_flags(flags).open(self.entry(name));
        Ok(Self { file: file.on("open", &path)?.into(), path })
    }

    /// The path of `name` by way of the descriptor.
    pub fn entry(&self, name: impl AsRef<OsStr>) -> PathBuf {
        path_of(self).join(name.as_ref())
    }

    /// Opens `name`, making it first if it is missing.
    pub fn ensure(&self, name: &str, mode: u32) -> Result<Self> {
        match fs::DirBuilder::new().mode(mode).create(self.entry(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(error).on("make", self.path.join(name))
            }
            _ => self.child(name),
        }
    }

    /// Makes `name`, which must not exist. With no `uid` it stays this process's own.
    pub fn make(&self, name: &str, uid: Option<u32>, gid: u32, mode: u32) -> Result<Self> {
        let path = self.path.join(name);
        fs::DirBuilder::new().mode(0o700).create(self.entry(name)).on("make", &path)?;
        let made = self.child(name)?;
        fchown(&made, uid, Some(gid)).on("set the owner of", &path)?;
        made.file.set_permissions(fs::Permissions::from_mode(mode)).on("set the mode of", &path)?;
        Ok(made)
    }

    /// Makes `name`, which `reader` may read and only this process's user may change. Modes cannot
    /// say that, so it takes an ACL. Where there are none, the reader is shut out too.
    pub fn make_for(&self, name: &str, reader: u32, gid: u32) -> Result<Self> {
        const VERSION: u32 = 2;
        const READ_AND_ENTER: u16 = 5;
        let made = self.make(name, None, gid, 0o700)?;
        let (owner, user, group, mask, others) = (0x01u16, 0x02, 0x04, 0x10, 0x20);
        let entries =
            [(owner, 7), (user, READ_AND_ENTER), (group, 0), (mask, READ_AND_ENTER), (others, 0)];
        let mut acl = VERSION.to_le_bytes().to_vec();
        for (tag, rights) in entries {
            let id = if tag == user { reader } else { u32::MAX };
            acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
        }
        fsetxattr(&made, "system.posix_acl_access", &acl, XattrFlags::empty())
            .on("let its user read", &made.path)
            .unwrap_or_else(|problem| log::warn!("{problem}"));
        Ok(made)
    }

    pub fn about(&self) -> Result<Metadata> {
        self.file.metadata().on("read", &self.path)
    }

    pub fn about_entry(&self, name: impl AsRef<OsStr>) -> Option<Metadata> {
        self.entry(name).symlink_metadata().ok()
    }

    pub fn has(&self, name: impl AsRef<OsStr>) -> bool {
        self.about_entry(name).is_some()
    }

    /// Sorted. All the names that root gives are text.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(path_of(self)).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries = entries.on("list", &self.path)?;
        let mut names: Vec<_> =
            entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// The names that are numbers, in rising order.
    pub fn numbers(&self) -> Result<Vec<u32>> {
        let mut numbers: Vec<u32> =
            self.names()?.iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.entry(name)).ok()
    }

    /// Readers see the old text or the new, whole. The directory's mode says who may read it.
    pub fn replace(&self, name: &str, text: &str) -> Result<()> {
        let unfinished = self.entry(format!(".{name}.{}", std::process::id()));
        let written = (|| {
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o644)
                .open(&unfinished)?;
            file.write_all(text.as_bytes())?;
            fs::rename(&unfinished, self.entry(name))
        })();
        written
            .inspect_err(|_| drop(fs::remove_file(&unfinished)))
            .on("write", self.path.join(name))
    }

    pub fn read<T: Format>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let text = absent_is_none(fs::read(self.entry(name)).on("read", &path))?;
        text.map(|text| T::decode(&text).map_err(|problem| problem.within(shown(&path))))
            .transpose()
    }

    pub fn write<T: Format>(&self, name: &str, value: &T) -> Result<()> {
        self.replace(name, &(value.encode() + "\n"))
    }

    /// Makes an empty file, whose name is all that it says, or renews its time.
    pub fn mark(&self, name: &str) -> Result<()> {
        self.private_file(name)?
            .set_modified(std::time::SystemTime::now())
            .on("touch", self.path.join(name))
    }

    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        let file = self.private_file(name)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file.into()))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).on("lock", self.path.join(name)),
        }
    }

    /// Gives up after a while: the holder may be frozen with a suspended job.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        let began = Instant::now();
        while began.elapsed() < LOCK_TIMEOUT {
            if let Some(lock) = self.try_lock(name)? {
                return Ok(lock);
            }
            if began.elapsed() < Duration::from_secs(1) {
                std::thread::sleep(poll_interval(began).min(Duration::from_millis(5)));
            } else {
                // `scancel --signal=STOP` also reaches the helpers that a job's tasks started.
                self.about_entry(name).inspect(super::processes::wake_lock_holder);
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Err(Problem::new(format!("{} stayed locked", shown(&self.path.join(name))))
            .hint("try again; if it stays so, an admin can find the holder with fuser")
            .of_kind(ProblemKind::Locked))
    }

    /// Waits for as long as it takes.
    pub fn queue_for_lock(&self, name: &str) -> Result<Lock> {
        let file = self.private_file(name)?;
        file.lock().on("lock", self.path.join(name)).map(|()| Lock(file.into()))
    }

    pub fn is_locked(&self, name: &str) -> bool {
        File::open(self.entry(name)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// Whoever can open a file can lock it, so only root can open these.
    fn private_file(&self, name: &str) -> Result<File> {
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(self.entry(name))
            .on("open", self.path.join(name))
    }
}

pub fn absent_is_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(problem) if problem.is(nix::errno::Errno::ENOENT) => Ok(None),
        other => other.map(Some),
    }
}
