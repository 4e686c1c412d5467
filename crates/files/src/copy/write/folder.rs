//! Directories at the destination.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::stat::{Mode, fchmod, fstat, futimens, mkdirat};

use super::{Attributes, Writer, if_allowed};
use crate::copy::{BLOCK, Options, identity, problems};
use crate::walk::{DirHandle, Way};
use sstage_base::message::{Problem, Result};
use sstage_sys::path_of;

/// A directory at the destination.
#[derive(Clone)]
pub struct Folder {
    pub place: Arc<DirHandle>,
    /// What it gets when it is finished; `None` leaves it as it is.
    attributes: Option<Attributes>,
    /// The copy obeys its default ACL, so what is made here keeps the mode that the kernel gives.
    pub(super) has_default_acl: bool,
}

impl Writer<'_> {
    /// Admits and makes the destination directory, or opens it if it exists and may be merged into.
    /// With no attributes it always may, and only receives what is put inside.
    pub fn top_directory(&self, attributes: Option<Attributes>) -> Result<Folder> {
        let way = if self.options.merge { Way::Following } else { Way::Direct };
        let (mut folder, is_new) = self.make_directory(&self.parent, self.name, attributes, way)?;
        let stat = folder.place.with(|dir| fstat(dir)).map_err(folder.failure(""))?;
        self.top.get_or_init(|| identity(&stat));
        // The user named this directory, so it is made read-only only if an earlier copy had left
        // it so.
        folder.attributes.take_if(|new| !is_new && new.mode != stat.st_mode & 0o7777);
        Ok(folder)
    }

    /// Admits and makes a directory, or when merging opens the one that is there.
    pub fn directory(&self, parent: &Folder, name: &OsStr, kept: Attributes) -> Result<Folder> {
        Ok(self.make_directory(parent, name, Some(kept), Way::Direct)?.0)
    }

    fn make_directory(
        &self,
        parent: &Folder,
        name: &OsStr,
        attributes: Option<Attributes>,
        way: Way,
    ) -> Result<(Folder, bool)> {
        self.meter.hooks.admit(BLOCK, 1)?;
        let mode = match attributes {
            // A later merge leaves its mode alone, so this one must do even if it is cut short.
            Some(kept) => parent.mode_to_create(kept.mode & 0o777 | 0o700),
            None => 0o777,
        };
        let is_new = match parent.change(|dir| mkdirat(dir, name, Mode::from_bits_truncate(mode))) {
            Err(Errno::EEXIST) if self.options.merge || attributes.is_none() => false,
            result => result.map(|()| true).map_err(parent.failure(name))?,
        };
        let place = parent.place.child(name, way).map_err(parent.failure(name))?;
        // One that was there keeps its mode, unless it must be opened up and so sealed again.
        let attributes = attributes.filter(|new| is_new || new.is_sealed());
        Ok((Folder::opened(place, attributes, self.options), is_new))
    }

    /// Gives a directory its mode and times, once everything in it is written.
    pub fn finish_directory(&self, folder: &Folder) -> Result<()> {
        let finish = |dir: BorrowedFd| {
            if let Some(mut kept) = folder.attributes {
                if self.options.merge {
                    // A project directory passes its group on, and must keep doing so.
                    kept.mode |= fstat(dir)?.st_mode & libc::S_ISGID;
                }
                if folder.has_default_acl {
                    let write_bits = if kept.is_sealed() { 0o222 } else { 0 };
                    kept.mode = fstat(dir)?.st_mode & 0o7777 & !write_bits;
                }
                if_allowed(fchmod(dir, Mode::from_bits_truncate(kept.mode)))?;
                if_allowed(futimens(dir, &kept.accessed, &kept.modified))?;
            }
            Ok(())
        };
        folder
            .place
            .with(finish)
            .and_then(|()| self.flush_directory(&folder.place))
            .map_err(folder.failure(""))
    }

    /// This avoids `DirHandle::with`, whose retry would turn a failed flush into a success.
    fn flush_directory(&self, place: &Arc<DirHandle>) -> nix::Result<()> {
        if self.options.flush { self.flush(place.open()?.as_fd()) } else { Ok(()) }
    }

    /// Flushes the destination's own name.
    pub fn finish(&self) -> Result<()> {
        match self.options.flush.then(|| self.parent.place.child(".".as_ref(), Way::Direct)) {
            // A directory that can be written but not read cannot be flushed.
            None | Some(Err(Errno::EACCES)) => Ok(()),
            Some(parent) => parent.and_then(|parent| self.flush_directory(&parent)),
        }
        .map_err(self.parent.failure(self.name))
    }
}

impl Attributes {
    fn is_sealed(&self) -> bool {
        self.mode & 0o200 == 0
    }
}

impl Folder {
    pub fn new(place: Arc<DirHandle>, attributes: Option<Attributes>) -> Self {
        Self { place, attributes, has_default_acl: false }
    }

    pub(super) fn opened(
        place: Arc<DirHandle>,
        attributes: Option<Attributes>,
        options: &Options,
    ) -> Self {
        // This asks by path, because fgetxattr refuses a descriptor that was opened with O_PATH.
        let has_acl = |dir: BorrowedFd| {
            let size = rustix::fs::getxattr_query(path_of(dir), "system.posix_acl_default");
            Ok(matches!(size, Ok(1..)))
        };
        let has_default_acl = options.obeys_default_acl && place.with(has_acl) == Ok(true);
        Self { place, attributes, has_default_acl }
    }

    /// A default ACL takes the place of the umask, so what the umask took from the group in the
    /// source is asked for again. What the group may not even read was meant to be private.
    pub(super) fn mode_to_create(&self, mode: u32) -> u32 {
        let is_shared = self.has_default_acl && mode & 0o040 != 0;
        if is_shared { mode | (mode & 0o700) >> 3 } else { mode }
    }

    /// Adds or renames a name. An earlier copy, or another node's, may have sealed the directory.
    pub(super) fn change<T>(&self, call: impl Fn(BorrowedFd) -> nix::Result<T>) -> nix::Result<T> {
        const TRIES: usize = 100;
        let sealed = self.attributes.is_some_and(|kept| kept.is_sealed());
        self.place.with(|dir| {
            for _ in 1..TRIES {
                match call(dir) {
                    Err(denied @ Errno::EACCES) if sealed => {
                        let open = Mode::from_bits_truncate(fstat(dir)?.st_mode) | Mode::S_IRWXU;
                        fchmod(dir, open).map_err(|_| denied)?;
                    }
                    result => return result,
                }
            }
            call(dir)
        })
    }

    pub fn failure(&self, name: impl AsRef<OsStr>) -> impl FnOnce(Errno) -> Problem {
        move |errno| problems::writing(&self.place.label(name), errno)
    }
}
