//! Deletes a tree in parallel. It is safe for root to run on a tree that a user is changing: it
//! follows no link and enters no mount.

use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, fchmod, fchmodat, fstat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use rustix::fs::{AtFlags, StatxFlags, StatxTimestamp, statx};

use crate::walk::{DirHandle, FileKind, RequestLimiter, Visitor, Walk, WalkDir, Way, lock};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_sys::path_of;

/// A tree that is still being written to gets this many passes.
const PASSES: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    /// Everything but directories.
    pub files: u64,
    pub directories: u64,
    /// Entries that the filter kept.
    pub spared: u64,
}

/// What a filter knows of an entry.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub uid: u32,
    pub kind: FileKind,
    /// `None` where the file system keeps no birth time.
    pub born: Option<SystemTime>,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

pub type Filter<'a> = &'a (dyn Fn(&OsStr, &Facts) -> bool + Sync);

/// Removes `name` from `parent`, with all below it. A missing name is a success. What cannot be
/// removed is reported once the rest is gone.
pub fn tree(parent: BorrowedFd, name: &OsStr) -> Result<Removed> {
    remove(parent, name, None)
}

/// As [`tree`], but an entry for which `goes` is false stays, with all below it and the
/// directories above it. `goes` is asked about `name` too.
pub fn tree_where(parent: BorrowedFd, name: &OsStr, goes: Filter) -> Result<Removed> {
    remove(parent, name, Some(goes))
}

fn remove(parent: BorrowedFd, name: &OsStr, filter: Option<Filter>) -> Result<Removed> {
    if Path::new(name).file_name() != Some(name) {
        let cause = format!("cannot remove \"{}\": it is not a single name", shown(name));
        return Err(Problem::new(cause));
    }
    let top = DirHandle::top(parent, Path::new("")).on("remove", name)?;
    let mut removed = Removed::default();
    let mut passes = 1..=PASSES;
    loop {
        let pass = Pass { filter, ..Pass::default() };
        let start = WalkDir::start(top.clone(), Level::default());
        Walk::run(&pass, &RequestLimiter::default(), &start, name.to_owned())?;
        removed.files += pass.files.into_inner();
        removed.directories += pass.directories.into_inner();
        removed.spared = pass.spared.into_inner();
        passes.next();
        match (lock(&pass.first_failure).take(), pass.failures.into_inner()) {
            (None, _) => return Ok(removed),
            _ if pass.changed.into_inner() && !passes.is_empty() => {}
            (Some(first), 1) => return Err(first),
            (Some(first), count) => {
                let cause = format!("{} (and {} more)", first.cause, count - 1);
                return Err(first.reworded(cause));
            }
        }
    }
}

#[derive(Default)]
struct Level {
    /// An entry in this directory stays, so the directory cannot be removed.
    stays: AtomicBool,
}

#[derive(Default)]
struct Pass<'a> {
    filter: Option<Filter<'a>>,
    files: AtomicU64,
    directories: AtomicU64,
    spared: AtomicU64,
    failures: AtomicU64,
    first_failure: Mutex<Option<Problem>>,
    /// The tree changed under the walk, so another pass may get further.
    changed: AtomicBool,
}

impl Visitor for Pass<'_> {
    type Note = Level;
    /// The name to start with.
    type Job = OsString;

    fn job(&self, walk: &Walk<Self>, dir: &Arc<WalkDir<Level>>, name: OsString) -> Result<()> {
        self.entry(walk, dir, name, None)
    }

    fn entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<Level>>,
        name: OsString,
        kind: Option<FileKind>,
    ) -> Result<()> {
        self.settle(dir, &name, self.remove_entry(walk, dir, &name, kind));
        Ok(())
    }

    fn leave(&self, dir: &WalkDir<Level>) -> Result<()> {
        let Some(parent) = dir.parent() else { return Ok(()) };
        if dir.note.stays.load(Relaxed) {
            parent.note.stays.store(true, Relaxed);
        } else {
            dir.place.close();
            let name = dir.place.name();
            self.settle(parent, name, self.unlink(parent, name, UnlinkatFlags::RemoveDir));
        }
        Ok(())
    }

    fn unlistable(&self, dir: &WalkDir<Level>, errno: Errno) -> Result<()> {
        self.settle(dir, OsStr::new(""), Err(errno));
        Ok(())
    }
}

impl Pass<'_> {
    fn remove_entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<Level>>,
        name: &OsStr,
        kind: Option<FileKind>,
    ) -> nix::Result<()> {
        if let Some(goes) = self.filter
            && !goes(name, &dir.place.with(|dir| facts(dir, name))?)
        {
            self.spared.fetch_add(1, Relaxed);
            dir.note.stays.store(true, Relaxed);
            return Ok(());
        }
        if kind != Some(FileKind::Directory) {
            return match self.unlink(dir, name, UnlinkatFlags::NoRemoveDir) {
                Err(Errno::EISDIR) => {
                    walk.revisit_as_directory(dir, name);
                    Ok(())
                }
                result => result,
            };
        }
        // This finds a mount busy without touching it, which matters if it hangs.
        if let settled @ (Ok(()) | Err(Errno::EBUSY)) =
            self.unlink(dir, name, UnlinkatFlags::RemoveDir)
        {
            return settled;
        }
        let place = match dir.place.child(name, Way::SameMount) {
            Err(Errno::EACCES) => {
                dir.place.with(|dir| unseal(dir, name))?;
                dir.place.child(name, Way::SameMount)?
            }
            opened => opened?,
        };
        walk.descend(dir, place, Level::default());
        Ok(())
    }

    fn unlink(&self, dir: &WalkDir<Level>, name: &OsStr, how: UnlinkatFlags) -> nix::Result<()> {
        dir.place.with(|fd| match unlinkat(fd, name, how) {
            // The mode of the directory above the tree is the caller's, and is never changed.
            Err(denied @ Errno::EACCES) if dir.parent().is_some() => {
                fchmod(fd, with_owner_access(fd)?).map_err(|_| denied)?;
                unlinkat(fd, name, how)
            }
            result => result,
        })?;
        let is_directory = matches!(how, UnlinkatFlags::RemoveDir);
        if is_directory { &self.directories } else { &self.files }.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Records a failure to remove `name` from `dir`.
    fn settle(&self, dir: &WalkDir<Level>, name: &OsStr, result: nix::Result<()>) {
        let errno = match result {
            Ok(()) | Err(Errno::ENOENT) => return,
            Err(errno) => errno,
        };
        dir.note.stays.store(true, Relaxed);
        self.changed.fetch_or(matches!(errno, Errno::ENOTEMPTY | Errno::ENOTDIR), Relaxed);
        self.failures.fetch_add(1, Relaxed);
        lock(&self.first_failure).get_or_insert_with(|| explain(&dir.place.label(name), errno));
    }
}

fn explain(path: &Path, errno: Errno) -> Problem {
    let problem = Problem::io(format_args!("remove {}", shown(path)), errno);
    match errno {
        Errno::EXDEV | Errno::EBUSY => {
            let cause = format!("cannot remove {}: something is mounted there", shown(path));
            problem.reworded(cause).hint("unmount it; on NFS, close the file that is open")
        }
        Errno::ENOTEMPTY | Errno::ENOTDIR => {
            problem.hint("stop the process that still writes there")
        }
        Errno::EACCES | Errno::EPERM => problem.hint("check its owner, and its flags with lsattr"),
        _ => problem.hint("check the disk and the kernel's log"),
    }
}

/// Gives the owner full access to a directory, without following a link. Returns the mode it had.
pub fn unseal(parent: BorrowedFd, name: &OsStr) -> nix::Result<Permissions> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let dir = openat(parent, name, flags, Mode::empty())?;
    let sealed = Permissions::from_mode(fstat(&dir)?.st_mode);
    fchmodat(
        AT_FDCWD,
        &path_of(&dir),
        with_owner_access(dir.as_fd())?,
        FchmodatFlags::FollowSymlink,
    )
    .map_err(|_| Errno::EACCES)?;
    Ok(sealed)
}

fn with_owner_access(dir: BorrowedFd) -> nix::Result<Mode> {
    Ok(Mode::from_bits_truncate(fstat(dir)?.st_mode) | Mode::S_IRWXU)
}

fn facts(dir: BorrowedFd, name: &OsStr) -> nix::Result<Facts> {
    let wanted = StatxFlags::TYPE
        | StatxFlags::UID
        | StatxFlags::BTIME
        | StatxFlags::MTIME
        | StatxFlags::CTIME;
    let found = statx(dir, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, wanted)
        .map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
    let time = |at: StatxTimestamp| {
        SystemTime::UNIX_EPOCH + Duration::new(at.tv_sec.max(0) as u64, at.tv_nsec)
    };
    Ok(Facts {
        uid: found.stx_uid,
        kind: FileKind::of_mode(found.stx_mode.into()),
        born: (found.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(found.stx_btime)),
        modified: time(found.stx_mtime),
        changed: time(found.stx_ctime),
    })
}
