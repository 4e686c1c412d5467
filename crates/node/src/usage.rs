//! Measures a tree on scratch. It follows no link and enters no mount, so root may measure a user's.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use sstage_base::message::{Context, Problem, Result};
use sstage_files::walk::{DirHandle, FileKind, RequestLimiter, Visitor, Walk, WalkDir, Way};
use sstage_site::volume::MountTable;
use sstage_sys::path_of;

/// The bytes that `name` in `parent` takes on the disk. What cannot be read counts as nothing.
pub fn disk_usage(parent: impl AsFd, name: &str) -> Result<u64> {
    let mut usage = Usage::default();
    usage.add(parent, name).map(|()| usage.bytes.into_inner())
}

/// As [`disk_usage`], for a figure that must come soon. Says too whether all was counted.
pub fn disk_usage_within(parent: impl AsFd, name: &str, time: Duration) -> (u64, bool) {
    let mut usage = Usage { deadline: Some(Instant::now() + time), ..Usage::default() };
    let is_whole = usage.add(parent, name).is_ok();
    (usage.bytes.into_inner(), is_whole)
}

#[derive(Default)]
struct Usage {
    bytes: AtomicU64,
    deadline: Option<Instant>,
    /// Below the parent. Even a look at one may hang, as at the source that `background` shows.
    mount_points: Vec<PathBuf>,
}

impl Usage {
    fn add(&mut self, parent: impl AsFd, name: &str) -> Result<()> {
        let (above, mounts) =
            (path_of(&parent).read_link().on("measure", name)?, MountTable::read()?);
        let below = mounts.iter().filter_map(|mount| mount.point.strip_prefix(&above).ok());
        self.mount_points = below.filter(|point| point.starts_with(name)).map(Into::into).collect();
        let top = DirHandle::top(parent.as_fd(), Path::new("")).on("measure", name)?;
        Walk::run(self, &RequestLimiter::default(), &WalkDir::start(top, ()), name.into())
    }
}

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
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Problem::new("the time for measuring is up"));
        }
        if self
            .mount_points
            .iter()
            .any(|point| point.ends_with(&name) && *point == dir.place.label(&name))
        {
            return Ok(());
        }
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
            self.bytes.fetch_add((stat.st_blocks as u128 * 512 / names) as u64, Relaxed);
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
