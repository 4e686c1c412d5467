//! Measures a tree on scratch. It follows no link and enters no mount, so root may measure a user's.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use sstage_base::message::{Context, Result};
use sstage_files::walk::{DirHandle, FileKind, RequestLimiter, Visitor, Walk, WalkDir, Way};

/// The bytes that `name` in `parent` takes on the disk. What cannot be read counts as nothing.
pub fn disk_usage(parent: impl AsFd, name: &str) -> Result<u64> {
    let (usage, top) =
        (Usage::default(), DirHandle::top(parent.as_fd(), Path::new("")).on("measure", name)?);
    Walk::run(&usage, &RequestLimiter::default(), &WalkDir::start(top, ()), name.into())?;
    Ok(usage.0.into_inner())
}

#[derive(Default)]
struct Usage(AtomicU64);

impl Visitor for Usage {
    type Note = ();
    /// The name to start with.
    type Job = OsString;

    fn job(&self, walk: &Walk<Self>, dir: &Arc<WalkDir<()>>, name: OsString) -> Result<()> {
        self.entry(walk, dir, name, None)
    }

    fn entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<()>>,
        name: OsString,
        kind: Option<FileKind>,
    ) -> Result<()> {
        if kind.is_none_or(|kind| kind == FileKind::Directory)
            && let Ok(place) = dir.place.child(&name, Way::SameMount)
        {
            walk.descend(dir, place, ());
        } else if kind != Some(FileKind::Directory)
            && let Ok(stat) =
                dir.place.with(|dir| fstatat(dir, &*name, AtFlags::AT_SYMLINK_NOFOLLOW))
        {
            // Each of a file's names takes an equal part.
            let names = u128::from(stat.st_nlink).max(1);
            self.0.fetch_add((stat.st_blocks as u128 * 512 / names) as u64, Relaxed);
        }
        Ok(())
    }

    fn leave(&self, _: &WalkDir<()>) -> Result<()> {
        Ok(())
    }

    fn unlistable(&self, _: &WalkDir<()>, _: Errno) -> Result<()> {
        Ok(())
    }
}
