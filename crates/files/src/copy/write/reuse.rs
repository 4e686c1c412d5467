//! Takes a file or a directory from a copy that the disk already has, and not from its source.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::{FileStat, Mode, fchmod, fstatat};
use nix::unistd::{Whence, linkat, lseek};

use super::{Folder, NewFile, Writer};
use crate::copy::{disk_bytes, size};
use crate::walk::{Missing, Way, open_beneath};
use sstage_base::message::Result;
use sstage_sys::path_of;

/// A copy shows that it is alive after this many bytes.
const STEP: u64 = 64 << 20;

/// A file on the destination's disk that holds what the source's does.
pub struct LocalCopy {
    pub file: File,
    /// Neither copy will ever change, so they may be one file.
    pub may_link: bool,
}

/// A directory of regular files in an earlier copy that nobody needs any more.
pub struct SpareDirectory<'a> {
    /// As for [`Hooks::earlier_copy`](crate::copy::Hooks::earlier_copy).
    pub earlier: BorrowedFd<'a>,
    pub files: u64,
    pub bytes: u64,
}

impl Writer<'_> {
    /// Says whether it has made the directory `name` whole, by moving an earlier copy of `path`.
    pub fn move_spare(
        &self,
        path: &Path,
        stat: &FileStat,
        folder: &Folder,
        name: &OsStr,
    ) -> Result<bool> {
        let Some(spare) = self.meter.hooks.spare_directory(path) else { return Ok(false) };
        let take = || -> io::Result<bool> {
            let above = Path::new(self.name).join(path.parent().unwrap_or(path));
            let above = open_beneath(spare.earlier, &above, Missing::Fail)?;
            let old = open_beneath(above.as_fd(), name.as_ref(), Missing::Fail)?;
            // Any further entry is a link or a directory that the source no longer has.
            let mut entries = std::fs::read_dir(path_of(&old))?;
            if entries.try_fold(0, |count, entry| entry.map(|_| count + 1))? != spare.files {
                return Ok(false);
            }
            // Datasets often lack write bits, and a move writes to the directory and its parent.
            [&above, &old].into_iter().try_for_each(|dir| fchmod(dir, Mode::S_IRWXU))?;
            folder.change(|dir| sstage_sys::rename_new(&above, name, dir, name))?;
            Ok(true)
        };
        if !take().unwrap_or(false) {
            return Ok(false);
        }
        self.meter.hooks.moved(path);
        let place = folder.place.child(name, Way::Direct).map_err(folder.failure(name))?;
        self.finish_directory(&Folder::new(place, Some(stat.into())))?;
        self.meter.count_moved(spare.files, spare.bytes);
        Ok(true)
    }

    /// Says whether it has made `name`, whose source is at `path`. It may ask the source, so the
    /// caller must count as a request in flight, as each thread of a walk does.
    pub fn reuse(
        &self,
        path: &Path,
        stat: &FileStat,
        folder: &Folder,
        name: &OsStr,
    ) -> Result<bool> {
        let hooks = self.meter.hooks;
        if hooks
            .earlier_copy(path, stat)
            .is_some_and(|dir| self.link_earlier(dir, path, folder, name))
        {
            return Ok(true);
        }
        let Some(LocalCopy { file, may_link }) = hooks.local_copy(path, stat) else {
            return Ok(false);
        };
        let link = |dir: BorrowedFd| {
            linkat(AT_FDCWD, &path_of(&file), dir, name, AtFlags::AT_SYMLINK_FOLLOW)
        };
        if may_link && folder.change(link).is_ok() {
            self.meter.count_linked(disk_bytes(stat));
            return Ok(true);
        }
        hooks.admit(disk_bytes(stat), 1)?;
        let new = self.file(folder, name, stat.into())?;
        new.set_len(size(stat))?;
        // If it fails, the copy from the source will say why.
        Ok(self.fill(&new, &file).is_ok() && self.finish_file(new, None)?)
    }

    /// `io::copy` has the kernel do it, which shares the blocks where the disk has reflinks.
    fn fill(&self, new: &NewFile, mut old: &File) -> io::Result<()> {
        let (mut new, mut end) = (File::from(new.fd.try_clone()?), 0);
        loop {
            let start = match lseek(old, end as i64, Whence::SeekData) {
                Err(Errno::ENXIO) => return Ok(()),
                start => start? as u64,
            };
            end = (lseek(old, start as i64, Whence::SeekHole)? as u64).min(start + STEP);
            old.seek(SeekFrom::Start(start)).and(new.seek(SeekFrom::Start(start)))?;
            if io::copy(&mut old.take(end - start), &mut new)? != end - start {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.meter.count_filled(end - start);
            self.meter.control.limiter.tick();
        }
    }

    /// Hard-links what an earlier copy in `earlier` has at `path`, and says whether that worked.
    pub fn link_earlier(
        &self,
        earlier: BorrowedFd,
        path: &Path,
        folder: &Folder,
        name: &OsStr,
    ) -> bool {
        let old = Path::new(self.name).join(path);
        let (Some(old_dir), Some(old_name)) = (old.parent(), old.file_name()) else { return false };
        open_beneath(earlier, old_dir, Missing::Fail).is_ok_and(|dir| {
            let Ok(stat) = fstatat(&dir, old_name, AtFlags::AT_SYMLINK_NOFOLLOW) else {
                return false;
            };
            let is_linked =
                self.hard_link(folder, name, (dir.as_fd(), old_name), None, None) == Ok(true);
            is_linked.then(|| self.meter.count_linked(disk_bytes(&stat))).is_some()
        })
    }
}
