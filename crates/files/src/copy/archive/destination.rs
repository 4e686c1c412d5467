//! Puts members in place. Every directory is entered by descriptor and never through a link, and
//! every file is new, so nothing that an archive holds can lead a write out of the destination.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{Mode, fchmod, fstatat, mkdirat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::member::{ContentWriter, Member, damaged, naming, pour};
use super::name_owners::{NameOwner, NameOwners};
use super::stream::Stream;
use crate::copy::write::{Attributes, Folder, NewFile, Writer};
use crate::copy::{BLOCK, Options, size};
use crate::walk::{Missing, Way, lock, open_beneath};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_sys::path_of;

/// What the threads that write into one destination share.
pub struct UnpackTarget<'a> {
    pub archives: &'a [PathBuf],
    pub options: &'a Options,
    /// Refuses a name that is taken.
    pub creator: Writer<'a>,
    replacer: Writer<'a>,
    top: Folder,
    name_owners: NameOwners,
    /// Their modes and times are set last. Of several archives, the later one decides.
    directories: Mutex<BTreeMap<PathBuf, (usize, Attributes)>>,
    failure: OnceLock<Problem>,
    /// Room that was admitted for files which were set aside, and are gone again.
    freed: Mutex<u64>,
    pub files: AtomicU64,
    pub bytes: AtomicU64,
}

impl<'a> UnpackTarget<'a> {
    pub fn new(
        archives: &'a [PathBuf],
        writer: &Writer<'a>,
        [creator, replacer]: [Writer<'a>; 2],
    ) -> Result<Self> {
        let (options, top) = (writer.options, writer.top_directory(None)?);
        let (name_owners, directories, failure, freed, files, bytes) = Default::default();
        Ok(Self {
            archives,
            options,
            creator,
            replacer,
            top,
            name_owners,
            directories,
            failure,
            freed,
            files,
            bytes,
        })
    }

    /// Stops all threads, and returns the first failure.
    pub fn fail(&self, archive: usize, problem: Problem) -> Problem {
        self.failure.get_or_init(|| naming(&self.archives[archive], problem)).clone()
    }

    pub fn may_go_on(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        let mut freed = lock(&self.freed);
        let reused = bytes.min(*freed);
        *freed -= reused;
        drop(freed);
        self.creator.meter.hooks.admit(bytes - reused, inodes)
    }

    /// Copies `content` to a file without a name, which takes room until `read` returns.
    pub fn set_aside(
        &self,
        size: u64,
        content: &mut Stream,
        read: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let name = format!(".sstage-{:016x}", RandomState::new().hash_one(()));
        let (mode, accessed, modified) = (0o600, TimeSpec::UTIME_OMIT, TimeSpec::UTIME_OMIT);
        let mut filling = Filling::new(self, size, || {
            self.creator.file(&self.top, name.as_ref(), Attributes { mode, accessed, modified })
        })?;
        pour(content, &mut filling)?;
        let copy = File::open(path_of(&filling.file.fd)).doing("read back a nested zip")?;
        drop(filling.file);
        read(&copy)?;
        drop(copy);
        *lock(&self.freed) += filling.admitted;
        Ok(())
    }

    /// Children come before their parents, which may lose the rights to enter them.
    pub fn finish(&self) -> Result<()> {
        let mut cursor = Cursor::new(self);
        for (path, (_, attributes)) in lock(&self.directories).iter().rev() {
            let folder = cursor.enter(path, 0o777)?;
            self.creator.finish_directory(&Folder::new(folder.place, Some(*attributes)))?;
        }
        self.creator.finish_directory(&self.top)
    }
}

/// One thread's way into the destination. It keeps the directories of the last member open.
pub struct Cursor<'a> {
    pub destination: &'a UnpackTarget<'a>,
    /// The archive whose members it writes.
    pub archive: usize,
    entered: Vec<Folder>,
}

impl<'a> Cursor<'a> {
    pub fn new(destination: &'a UnpackTarget<'a>) -> Self {
        Self { destination, archive: 0, entered: Vec::new() }
    }

    pub fn directory(&mut self, member: &Member) -> Result<()> {
        // `./` must not open up the destination, which may be a job's private scratch.
        if member.path.as_os_str().is_empty() {
            return Ok(());
        }
        let mut attributes = attributes(member);
        if attributes.mode & 0o100 == 0 {
            // It has a file's mode, as from `tar --mode=644`. Whoever may read it shall get in.
            attributes.mode |= (attributes.mode & 0o444) >> 2;
        }
        let meanwhile = attributes.mode & 0o777 | 0o700;
        let folder = self.enter(&member.path, meanwhile)?;
        if member.mode & 0o200 == 0 {
            // An earlier unpacking left it read-only. If this fails, so will the first write.
            let _ = folder.place.with(|dir| fchmod(dir, Mode::from_bits_truncate(meanwhile)));
        }
        let mut directories = lock(&self.destination.directories);
        if directories.get(&member.path).is_none_or(|(archive, _)| *archive <= self.archive) {
            directories.insert(member.path.clone(), (self.archive, attributes));
        }
        Ok(())
    }

    /// `size` leaves out holes.
    pub fn file(
        &mut self,
        member: &Member,
        size: u64,
        fill: &mut dyn FnMut(&mut dyn ContentWriter) -> Result<()>,
    ) -> Result<()> {
        let destination = self.destination;
        let mut filling = Filling::new(destination, size, || {
            self.create(&member.path, |writer, folder, name| {
                writer.file(folder, name, attributes(member))
            })
        })?;
        fill(&mut filling)?;
        destination.creator.finish_file(filling.file, None)?;
        self.count_file(filling.length);
        Ok(())
    }

    pub fn symlink(&mut self, member: &Member, target: &OsStr) -> Result<()> {
        self.create(&member.path, |writer, folder, name| {
            writer.link(folder, name, target, attributes(member), None)
        })
    }

    pub fn hard_link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let lacking = |errno| {
            Problem::io(
                format_args!("make the hard link {} to {}", shown(path), shown(target)),
                errno,
            )
            .hint(
                "if that member is excluded, exclude the link too; or else pack the archive again",
            )
        };
        let (old_dir, old_name) = split(target)?;
        let old_dir =
            self.destination.top.place.with(|top| open_beneath(top, old_dir, Missing::Fail));
        let old_dir = old_dir.map_err(lacking)?;
        let stat = fstatat(&old_dir, old_name, AtFlags::AT_SYMLINK_NOFOLLOW).map_err(lacking)?;
        let creator = &self.destination.creator;
        // tmpfs counts each name as an inode, and an archive could hold names without end.
        creator.meter.hooks.admit(0, 1)?;
        self.create(path, |writer, folder, name| {
            // Renaming over another name of the same file would do nothing, and leave both.
            if writer.options.merge {
                let unlinked =
                    folder.place.with(|dir| unlinkat(dir, name, UnlinkatFlags::NoRemoveDir));
                unlinked.map_err(folder.failure(name))?;
            }
            creator.hard_link(folder, name, (old_dir.as_fd(), old_name), None, None)
        })?;
        self.count_file(size(&stat));
        Ok(())
    }

    fn count_file(&self, bytes: u64) {
        self.destination.files.fetch_add(1, Relaxed);
        self.destination.bytes.fetch_add(bytes, Relaxed);
        self.destination.creator.meter.control.limiter.tick();
    }

    fn create<T>(
        &mut self,
        path: &Path,
        make: impl Fn(&Writer, &Folder, &OsStr) -> Result<T>,
    ) -> Result<T> {
        let UnpackTarget { archives, options, creator, replacer, name_owners, .. } =
            self.destination;
        let (parent, name) = split(path)?;
        let folder = self.enter(parent, 0o777)?;
        name_owners.add(self.archive, path);
        match make(creator, &folder, name) {
            Err(taken) if taken.is(Errno::EEXIST) => match name_owners.owner(self.archive, path) {
                NameOwner::Archive(other) => {
                    let cause = format!("{} holds {} too", shown(&archives[other]), shown(path));
                    Err(Problem::new(cause).hint(
                        "exclude that name, or give each archive its own directory with `subdirs`",
                    ))
                }
                NameOwner::Nobody if !options.merge => Err(taken),
                NameOwner::Nobody | NameOwner::SameArchive => make(replacer, &folder, name),
            },
            made => made,
        }
    }

    /// Opens the directory `path`. If it is missing it is made with `mode`, after its parents.
    fn enter(&mut self, path: &Path, mode: u32) -> Result<Folder> {
        let shared =
            path.iter().zip(&self.entered).take_while(|(name, at)| *name == at.place.name());
        self.entered.truncate(shared.count());
        let mut names = path.iter().skip(self.entered.len()).peekable();
        while let Some(name) = names.next() {
            let mode = if names.peek().is_none() { mode } else { 0o777 };
            self.entered.push(self.child(name, mode)?);
        }
        Ok(self.current().clone())
    }

    fn current(&self) -> &Folder {
        self.entered.last().unwrap_or(&self.destination.top)
    }

    fn child(&self, name: &OsStr, mode: u32) -> Result<Folder> {
        let (parent, meter) = (self.current(), self.destination.creator.meter);
        let mut opened = parent.place.child(name, Way::Direct);
        if matches!(opened, Err(Errno::ENOENT)) {
            meter.hooks.admit(BLOCK, 1)?;
            opened =
                match parent.place.with(|dir| mkdirat(dir, name, Mode::from_bits_truncate(mode))) {
                    Ok(()) | Err(Errno::EEXIST) => parent.place.child(name, Way::Direct),
                    Err(errno) => Err(errno),
                };
        }
        meter.control.limiter.tick();
        match opened {
            Err(Errno::ENOTDIR | Errno::ELOOP) => {
                let path = parent.place.label(name);
                Err(Problem::new(format!(
                    "it needs {} as a directory, but that is a link or a file",
                    shown(&path)
                ))
                .hint("nothing is written through a link: pack the files under their real paths"))
            }
            opened => Ok(Folder::new(opened.map_err(parent.failure(name))?, None)),
        }
    }
}

fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    let parts = path.parent().zip(path.file_name());
    parts.ok_or_else(|| damaged("a file or link has no name"))
}

fn attributes(member: &Member) -> Attributes {
    Attributes {
        // The owner can always read what was unpacked.
        mode: member.mode & 0o1777 | 0o400,
        accessed: TimeSpec::UTIME_OMIT,
        modified: member.modified,
    }
}

struct Filling<'a> {
    file: NewFile,
    length: u64,
    /// Without holes.
    written: u64,
    admitted: u64,
    destination: &'a UnpackTarget<'a>,
}

impl<'a> Filling<'a> {
    /// Admits `size` bytes before the file is made, and any more as they come.
    fn new(
        destination: &'a UnpackTarget<'a>,
        size: u64,
        make: impl FnOnce() -> Result<NewFile>,
    ) -> Result<Self> {
        let admitted = size.div_ceil(BLOCK).saturating_mul(BLOCK);
        destination.admit(admitted, 1)?;
        Ok(Self { file: make()?, length: 0, written: 0, admitted, destination })
    }
}

impl ContentWriter for Filling<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.destination.may_go_on()?;
        self.written += bytes.len() as u64;
        if self.written > self.admitted {
            let needed = self.written.next_multiple_of(BLOCK);
            self.destination.admit(needed - self.admitted, 0)?;
            self.admitted = needed;
        }
        self.file.write_at(bytes, self.length)?;
        self.length += bytes.len() as u64;
        let meter = self.destination.creator.meter;
        meter.count_filled(bytes.len() as u64);
        meter.control.limiter.tick();
        Ok(())
    }

    fn leave_hole_until(&mut self, offset: u64) -> Result<()> {
        self.length = offset;
        self.file.set_len(offset)
    }
}
