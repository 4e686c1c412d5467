//! Shows a version inside a job's scratch, as read-only mounts.
//!
//! The job's directory is the user's, so root reaches into it by descriptors only.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::version::{TREE, Version, VersionId};
use crate::Scratch;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::Bytes;
use sstage_files::walk::{Missing, open_beneath};
use sstage_site::request::ScratchPath;
use sstage_site::volume::{Mount, MountTable, bind, detach_all, make_private, make_read_only};
use sstage_state::{Dir, Lock, Node, Record};
use sstage_sys::{Descriptor, path_of};
use sstage_worker::{Work, WorkerContext};

/// Where a version is mounted and made read-only first, so that it is never seen writable.
/// A lock of the same name guards it.
const TEMPORARY_MOUNT: &str = "lobby";
/// Mounts for one source that lands in the top of scratch.
const MAX_PARTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub version: VersionId,
    pub dest: ScratchPath,
    /// What to mount, below the tree and below `dest`. An empty name is the tree itself.
    pub parts: Vec<Bytes>,
}

impl View {
    fn places(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        self.parts.iter().map(|part| (Path::new(TREE).join(&part.0), self.dest.join(&part.0)))
    }
}

/// Makes an empty mount point at `name` in the work directory.
#[derive(Serialize, Deserialize)]
pub struct MakeMountPoints {
    /// For a tree that lands in the top of scratch, so that each entry in it needs one.
    pub entries_of: Option<Descriptor>,
    pub is_dir: bool,
    pub work_dir: Dir,
    pub name: String,
}

impl MakeMountPoints {
    pub fn one(work_dir: Dir, name: String, is_dir: bool) -> Self {
        Self { entries_of: None, is_dir, work_dir, name }
    }
}

#[derive(Serialize, Deserialize)]
pub enum MountPoints {
    /// The parts to mount on them.
    Made(Vec<Bytes>),
    TooMany(Problem),
}

impl Work for MakeMountPoints {
    type Output = MountPoints;

    fn doing(&self) -> String {
        "preparing scratch".into()
    }

    fn run(self, _: &WorkerContext) -> Result<MountPoints> {
        // With no access at all, a mount point that is not mounted over cannot pass for empty data.
        let mount_point = |path: &Path, is_dir: bool| match is_dir {
            true => fs::DirBuilder::new().mode(0o0).create(path),
            false => File::options().write(true).create_new(true).mode(0o0).open(path).map(drop),
        };
        let top = self.work_dir.entry(&self.name);
        let make = || -> std::io::Result<MountPoints> {
            let Some(tree) = self.entries_of.as_ref().map(path_of) else {
                return mount_point(&top, self.is_dir)
                    .map(|()| MountPoints::Made(vec![Bytes::default()]));
            };
            let entries =
                fs::read_dir(&tree)?.take(MAX_PARTS + 1).collect::<std::io::Result<Vec<_>>>()?;
            if entries.len() > MAX_PARTS {
                return Ok(MountPoints::TooMany(
                    Problem::new(format!(
                        "more than {MAX_PARTS} of its entries land in the top of scratch"
                    ))
                    .hint("give it a DEST, as in SRC:DEST"),
                ));
            }
            fs::create_dir(&top)?;
            let mut parts = Vec::new();
            for entry in entries {
                let (kind, place) = (entry.file_type()?, top.join(entry.file_name()));
                if kind.is_symlink() {
                    symlink(entry.path().read_link()?, place)?;
                } else {
                    mount_point(&place, kind.is_dir())?;
                    parts.push(Bytes(entry.file_name()));
                }
            }
            Ok(MountPoints::Made(parts))
        };
        make().doing("prepare a place in scratch for the cached copy")
    }
}

pub fn try_mounting(node: &Node, scratch: &Scratch) -> Result<()> {
    let lock = node.state.lock(TEMPORARY_MOUNT)?;
    with_read_only_mount(scratch, &scratch.cache()?, &lock, |_| Ok(()))
}

/// Mounts those of `views` that the caller's mount namespace does not show yet.
pub fn show(node: &Node, record: &Record, views: &[View]) -> Result<()> {
    if views.is_empty() {
        return Ok(());
    }
    // Opened anew, since a descriptor stays in the namespace in which it was opened.
    let scratch = Scratch::open(&record.scratch_root, &node.config)?;
    let Some(job_dir) = scratch.job_dir(record) else { return Ok(()) };
    let lock = node.state.lock(TEMPORARY_MOUNT)?;
    for view in views {
        let data = Version::open(&scratch.cache()?, view.version.clone())?.data()?;
        let unmounted: Vec<(PathBuf, File)> = view
            .places()
            .filter_map(|(part, place)| {
                Some((part, handle(&job_dir, &place).ok().filter(is_mount_point)?))
            })
            .collect();
        if !unmounted.is_empty() {
            with_read_only_mount(&scratch, &data, &lock, |read_only| {
                unmounted.iter().try_for_each(|(part, place)| {
                    let source = handle(read_only, part).on("open", data.path.join(part))?;
                    bind(&path_of(&source), &path_of(place), false)
                        .on("mount the cached copy at", &*view.dest)
                })
            })?;
        }
    }
    Ok(())
}

/// Unmounts all that the cache shows in `job_dir`, wherever it was moved, and removes the mount points.
/// `others` are the places of images and of sources. It never touches those, as they may hang.
pub fn hide(job_dir: &Dir, views: &[View], others: &[ScratchPath]) -> Result<()> {
    let top = fs::read_link(path_of(job_dir)).on("locate", &job_dir.path)?;
    let mounts = MountTable::read()?;
    let is_other =
        |mount: &Mount| ["ro", "nosuid", "nodev"].iter().all(|flag| mount.has_flag(flag));
    let shown = mounts
        .iter()
        .filter(|mount| is_of_cache(mount) || is_other(mount))
        .filter_map(|mount| mount.point.strip_prefix(&top).ok());
    let recorded = views.iter().flat_map(|view| view.places().map(|(_, place)| place));
    for place in
        shown.chain(others.iter().map(|place| &**place)).map(Path::to_owned).chain(recorded)
    {
        let Ok((parent, name)) = parent_of(job_dir, &place) else { continue };
        let entry = path_of(&parent).join(name);
        detach_all(&entry);
        if handle(job_dir, &place).is_ok_and(|found| is_mount_point(&found)) {
            let _ = fs::remove_dir(&entry).or_else(|_| fs::remove_file(&entry));
        }
    }
    Ok(())
}

pub fn is_of_cache(mount: &Mount) -> bool {
    [".sstage", "sealed"].iter().all(|wanted| mount.root.iter().any(|name| name == *wanted))
}

/// Runs `work` on a read-only mount of `dir`.
fn with_read_only_mount(
    scratch: &Scratch,
    dir: &Dir,
    _: &Lock,
    work: impl FnOnce(&Dir) -> Result<()>,
) -> Result<()> {
    let parent = scratch.work()?;
    let point = parent.entry(TEMPORARY_MOUNT);
    detach_all(&point);
    parent.ensure(TEMPORARY_MOUNT, 0o700)?;
    let result = bind(&path_of(dir), &point, false)
        // Left in the peer group of scratch, a mount over one job's view would cover the version for all.
        .and_then(|()| make_private(&point))
        .doing("make a bind mount")
        .and_then(|()| make_read_only(&point, true).doing("make a mount read-only"))
        .and_then(|()| work(&parent.child(TEMPORARY_MOUNT)?));
    detach_all(&point);
    let _ = fs::remove_dir(&point);
    result
}

fn parent_of(top: impl AsFd, path: &Path) -> std::io::Result<(std::os::fd::OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(nix::errno::Errno::EINVAL)?;
    Ok((open_beneath(top.as_fd(), parent, Missing::Fail)?, name))
}

/// A handle on what is at `path` below `top`, reached through no link.
pub fn handle(top: impl AsFd, path: &Path) -> std::io::Result<File> {
    let (parent, name) = parent_of(top, path)?;
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(path_of(&parent).join(name))
}

fn is_mount_point(found: &File) -> bool {
    found.metadata().is_ok_and(|about| {
        about.mode() & 0o777 == 0 && (about.is_dir() || (about.is_file() && about.len() == 0))
    })
}
