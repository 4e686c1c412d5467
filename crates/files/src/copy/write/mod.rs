//! Makes directories, files and links at the destination, never through a link.

mod folder;
mod reuse;

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, FallocateFlags, OFlag, fallocate, openat, renameat};
use nix::sys::stat::{FileStat, Mode, UtimensatFlags, fchmod, fstat, fstatat, futimens, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, close, fsync, geteuid, linkat, symlinkat, unlinkat};

pub use self::folder::Folder;
pub use self::reuse::{LocalCopy, SpareDirectory};
use super::control::Meter;
use super::{At, BLOCK, Hooks, Identity, Options, Origin, problems};
use crate::walk::{DirHandle, FileKind, retry};
use sstage_base::message::{Context, Problem, Result};

/// What a copy keeps of an entry besides its content.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    pub accessed: TimeSpec,
    pub modified: TimeSpec,
}

impl From<&FileStat> for Attributes {
    fn from(stat: &FileStat) -> Self {
        // Whoever read the source through its group or an ACL owns the copy, and must read that.
        let read =
            if FileKind::of_mode(stat.st_mode) == FileKind::Directory { 0o500 } else { 0o400 };
        let locked_out =
            stat.st_mode & read != read && ![0, stat.st_uid].contains(&geteuid().as_raw());
        Self {
            mode: stat.st_mode & 0o7777 | if locked_out { read } else { 0 },
            accessed: TimeSpec::new(stat.st_atime, stat.st_atime_nsec),
            modified: TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec),
        }
    }
}

/// The destination of one copy.
pub struct Writer<'a> {
    pub options: &'a Options,
    pub meter: &'a Meter<'a>,
    /// The directory that holds the destination, and the destination's name in it.
    pub parent: Folder,
    pub name: &'a OsStr,
    /// The destination, once it is known to be a directory.
    pub top: OnceLock<Identity>,
    /// Mode bits that have been seen to survive the umask, and so need no `chmod`.
    unmasked: AtomicU32,
}

/// A file that is being written. Dropped unfinished, it is removed.
pub struct NewFile {
    pub fd: OwnedFd,
    name: NewName,
    attributes: Attributes,
}

/// A name that was just made, and is removed again unless it is settled.
struct NewName {
    folder: Folder,
    wanted: OsString,
    temporary: Option<OsString>,
    settled: bool,
}

/// Short targets are stored in the inode.
pub fn link_disk_bytes(target: &OsStr) -> u64 {
    if target.len() < 60 { 0 } else { BLOCK }
}

impl<'a> Writer<'a> {
    pub fn new(
        parent: BorrowedFd,
        name: &'a OsStr,
        options: &'a Options,
        meter: &'a Meter,
    ) -> Result<Self> {
        let place = DirHandle::top(parent, &options.parent_label).on("write", name)?;
        let parent = Folder::opened(place, None, options);
        let (top, unmasked) = (OnceLock::new(), 0.into());
        Ok(Self { options, meter, parent, name, top, unmasked })
    }

    /// Creates an empty file, which the caller has admitted.
    pub fn file(&self, folder: &Folder, name: &OsStr, mut kept: Attributes) -> Result<NewFile> {
        // The copy has a new owner, and setuid or setgid would hand out that owner's rights.
        kept.mode &= !(libc::S_ISUID | libc::S_ISGID);
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mode = Mode::from_bits_truncate(folder.mode_to_create(kept.mode));
        let made = self.make(folder, name, |dir, name| openat(dir, name, flags, mode));
        let (fd, name) = made.map_err(folder.failure(name))?;
        Ok(NewFile { fd, name, attributes: kept })
    }

    /// Says whether the file got its name, which only a placer can deny it.
    pub fn finish_file(&self, file: NewFile, origin: Option<Origin>) -> Result<bool> {
        let NewFile { fd, mut name, attributes } = file;
        let finish = || {
            if !name.folder.has_default_acl {
                self.set_mode(fd.as_fd(), attributes.mode)?;
            }
            if_allowed(retry(|| futimens(&fd, &attributes.accessed, &attributes.modified)))?;
            self.flush(fd.as_fd())?;
            // A network file system may report a failed write only now.
            close(fd)
        };
        let finished =
            if self.options.flush { crate::walk::while_flushing(finish) } else { finish() };
        finished.map_err(name.folder.failure(&name.wanted))?;
        self.settle(&mut name, origin)
    }

    /// Admits and makes a symbolic link.
    pub fn link(
        &self,
        folder: &Folder,
        name: &OsStr,
        to: &OsStr,
        kept: Attributes,
        origin: Option<Origin>,
    ) -> Result<()> {
        self.meter.hooks.admit(link_disk_bytes(to), 1)?;
        let link = || {
            let ((), made) = self.make(folder, name, |dir, name| symlinkat(to, dir, name))?;
            let itself = UtimensatFlags::NoFollowSymlink;
            if_allowed(folder.place.with(|dir| {
                utimensat(dir, made.current(), &kept.accessed, &kept.modified, itself)
            }))?;
            Ok(made)
        };
        self.settle(&mut link().map_err(folder.failure(name))?, origin).map(drop)
    }

    /// Gives an existing file another name. Returns false, and links nothing, if it no longer has
    /// `inode`: another node may have replaced it.
    pub fn hard_link(
        &self,
        folder: &Folder,
        name: &OsStr,
        (old_dir, old_name): (BorrowedFd, &OsStr),
        inode: Option<u64>,
        origin: Option<Origin>,
    ) -> Result<bool> {
        let link =
            |dir: BorrowedFd, name: &OsStr| linkat(old_dir, old_name, dir, name, AtFlags::empty());
        let ((), mut made) = self.make(folder, name, link).map_err(folder.failure(name))?;
        if let Some(inode) = inode {
            let stat = |dir: BorrowedFd| fstatat(dir, made.current(), AtFlags::AT_SYMLINK_NOFOLLOW);
            if folder.place.with(stat).map_err(folder.failure(name))?.st_ino != inode {
                return Ok(false);
            }
        }
        self.settle(&mut made, origin).map(|_| true)
    }

    /// Opens a file that this copy has made, to write more of it. It stays when it is dropped.
    pub fn reopen(
        &self,
        folder: &Folder,
        name: &OsStr,
        mut attributes: Attributes,
    ) -> Result<NewFile> {
        attributes.mode &= !(libc::S_ISUID | libc::S_ISGID);
        let flags = OFlag::O_WRONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        let fd = folder
            .place
            .with(|dir| openat(dir, name, flags, Mode::empty()))
            .map_err(folder.failure(name))?;
        let name =
            NewName { folder: folder.clone(), wanted: name.into(), temporary: None, settled: true };
        Ok(NewFile { fd, name, attributes })
    }

    /// Gives what was made its name, if the placer agrees, and says whether it did.
    fn settle(&self, made: &mut NewName, origin: Option<Origin>) -> Result<bool> {
        let NewName { folder, wanted, temporary, settled } = made;
        let Some(temporary) = temporary.as_deref() else {
            *settled = true;
            return Ok(true);
        };
        let mut rename = || {
            let renamed = folder.change(|dir| renameat(dir, temporary, dir, wanted.as_os_str()));
            *settled = renamed.is_ok();
            renamed.map_err(folder.failure(&wanted))
        };
        match self.meter.hooks.placer().zip(origin) {
            None => rename()?,
            Some((placer, origin)) => {
                let dir = retry(|| folder.place.open()).map_err(folder.failure(&wanted))?;
                let [new, target] = [temporary, wanted].map(|name| At { dir: dir.as_fd(), name });
                placer.place(&origin, new, target, &mut rename)?;
            }
        }
        Ok(*settled)
    }

    fn make<T>(
        &self,
        folder: &Folder,
        name: &OsStr,
        create: impl Fn(BorrowedFd, &OsStr) -> nix::Result<T>,
    ) -> nix::Result<(T, NewName)> {
        let unique = || format!(".sstage-{:016x}", RandomState::new().hash_one(name)).into();
        let temporary: Option<OsString> = self.options.merge.then(unique);
        let made = folder.change(|dir| create(dir, temporary.as_deref().unwrap_or(name)))?;
        Ok((
            made,
            NewName { folder: folder.clone(), wanted: name.into(), temporary, settled: false },
        ))
    }

    fn set_mode(&self, fd: BorrowedFd, mode: u32) -> nix::Result<()> {
        // Directories that were there before may each mask other bits, by their default ACLs.
        if self.options.merge || mode & !self.unmasked.load(Relaxed) != 0 {
            let created = fstat(fd)?.st_mode & 0o7777;
            self.unmasked.fetch_or(created, Relaxed);
            if created != mode {
                if_allowed(retry(|| fchmod(fd, Mode::from_bits_truncate(mode))))?;
            }
        }
        Ok(())
    }

    /// Never retried: after a failure the kernel forgets the lost data and reports success.
    fn flush(&self, fd: BorrowedFd) -> nix::Result<()> {
        match self.options.flush.then(|| fsync(fd)) {
            None | Some(Err(Errno::EINVAL | Errno::EOPNOTSUPP)) => Ok(()),
            Some(result) => result,
        }
    }
}

/// Object stores keep no modes or times, and a directory merged into may be someone else's.
fn if_allowed(result: nix::Result<()>) -> nix::Result<()> {
    match result {
        Err(Errno::EPERM | Errno::EOPNOTSUPP | Errno::ENOSYS) => Ok(()),
        result => result,
    }
}

impl NewFile {
    /// For a file from [`Writer::reopen`]. Its mode says nothing of the umask, so the writer must not learn from it.
    pub fn finish_reopened(self) -> Result<()> {
        let Attributes { mode, accessed, modified } = &self.attributes;
        let finished = if_allowed(fchmod(&self.fd, Mode::from_bits_truncate(*mode)))
            .and_then(|()| if_allowed(futimens(&self.fd, accessed, modified)));
        finished.map_err(|errno| self.failure(errno))
    }

    pub fn write_at(&self, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        while !bytes.is_empty() {
            let written = match nix::sys::uio::pwrite(&self.fd, bytes, offset as i64) {
                Err(Errno::EINTR) => 0,
                Ok(0) => {
                    let NewName { folder, wanted, .. } = &self.name;
                    return Err(problems::nothing_written(&folder.place.label(wanted)));
                }
                result => result.map_err(|errno| self.failure(errno))?,
            };
            (bytes, offset) = (&bytes[written..], offset + written as u64);
        }
        Ok(())
    }

    /// Many network file systems cannot say where the holes are, so zeros stand for them.
    pub fn write_sparsely(&self, bytes: &[u8], offset: u64, hooks: &dyn Hooks) -> Result<()> {
        let blocks = bytes.chunks(BLOCK as usize);
        let holes: Vec<bool> =
            blocks.map(|block| *block == [0; BLOCK as usize][..block.len()]).collect();
        let mut start = 0;
        for run in holes.chunk_by(PartialEq::eq) {
            let length = run.len() * BLOCK as usize;
            if !run[0] {
                hooks.admit(length as u64, 0)?;
                self.write_at(
                    &bytes[start..bytes.len().min(start + length)],
                    offset + start as u64,
                )?;
            }
            start += length;
        }
        Ok(())
    }

    /// Allocates a range in one call, which saves a local file system a sixth of the work of
    /// writing it. A failure is ignored, because the write will report it.
    pub fn allocate(&self, offset: u64, length: u64) {
        let _ = fallocate(&self.fd, FallocateFlags::empty(), offset as i64, length as i64);
    }

    pub fn set_len(&self, length: u64) -> Result<()> {
        retry(|| nix::unistd::ftruncate(&self.fd, length as i64))
            .map_err(|errno| self.failure(errno))
    }

    pub fn failure(&self, errno: Errno) -> Problem {
        self.name.folder.failure(&self.name.wanted)(errno)
    }
}

impl NewName {
    fn current(&self) -> &OsStr {
        self.temporary.as_ref().unwrap_or(&self.wanted)
    }
}

impl Drop for NewName {
    fn drop(&mut self) {
        if !self.settled {
            let _ =
                self.folder.change(|dir| unlinkat(dir, self.current(), UnlinkatFlags::NoRemoveDir));
        }
    }
}
