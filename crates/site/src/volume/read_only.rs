//! Read-only mounts, and making dataset volumes read-only for one task.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Group;

use super::mount_table::MountTable;
use crate::config::{Config, Kind, Volume};
use sstage_base::message::{Context, Problem, Result, shown};

const VOLUME_TIMEOUT: Duration = Duration::from_secs(2);
const NONE: Option<&Path> = None;

pub fn bind(source: &Path, target: &Path, with_submounts: bool) -> nix::Result<()> {
    let depth = if with_submounts { MsFlags::MS_REC } else { MsFlags::empty() };
    mount(Some(source), target, NONE, MsFlags::MS_BIND | depth, NONE)
}

/// Takes one mount out of its peer group, so that a mount on top of it shows nowhere else.
pub fn make_private(point: &Path) -> nix::Result<()> {
    mount(NONE, point, NONE, MsFlags::MS_PRIVATE, NONE)
}

/// Detaches every mount that is stacked on `point`, and follows no link there.
pub fn detach_all(point: &Path) {
    while umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_ok() {}
}

/// Changes this one mount, not its file system, and keeps its other restrictions.
pub fn make_read_only(point: &Path, without_privileges: bool) -> nix::Result<()> {
    let had = statvfs(point)?.flags();
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    flags.set(MsFlags::MS_NOSUID, without_privileges || had.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, without_privileges || had.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, had.contains(FsFlags::ST_NOEXEC));
    mount(NONE, point, NONE, flags, NONE)
}

/// Has later mounts below `path` reach the namespaces that are made from this one, as systemd does for all.
pub fn share_mount_of(path: &Path) -> Result<()> {
    let mounts = MountTable::read()?;
    let holding =
        mounts.holding(&mounts.resolve_local_links(path)).ok_or(nix::errno::Errno::ENOENT);
    holding
        .and_then(|holding| mount(NONE, &holding.point, NONE, MsFlags::MS_SHARED, NONE))
        .on("share the mount of", path)
}

/// Gives this process its own mount namespace, to which the node's mounts still propagate.
pub fn isolate_mounts() -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).doing("make a mount namespace")?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
        .doing("detach the mount namespace")
}

impl Config {
    /// Whether the node mounts any part of a dataset volume writable. No volume is touched.
    pub fn has_writable_dataset(&self) -> bool {
        let mut datasets =
            self.volumes.iter().filter(|volume| volume.kind == Kind::Dataset).peekable();
        datasets.peek().is_some()
            && MountTable::read().is_ok_and(|mounts| {
                datasets.map(|volume| mounts.resolve_local_links(volume.path())).any(|root| {
                    let below = mounts.iter().filter(|mount| mount.point.starts_with(&root));
                    below.chain(mounts.holding(&root)).any(|mount| !mount.read_only)
                })
            })
    }

    /// Makes the dataset volumes that none of `groups` may write read-only, in a namespace made by
    /// [`isolate_mounts`]. Returns what could not be done.
    pub fn protect_datasets(&self, groups: &[u32]) -> Vec<Problem> {
        let mut problems = Vec::new();
        let is_closed =
            |volume: &Volume| volume.kind == Kind::Dataset && !is_writer(volume, groups);
        let closed: Vec<&Path> =
            self.volumes.iter().filter(|volume| is_closed(volume)).map(Volume::path).collect();
        // A volume inside a dataset keeps its own rule.
        let mounts = MountTable::read().unwrap_or_default();
        let is_inside = |path: &Path, root: &Path| {
            path.starts_with(root)
                || mounts.resolve_local_links(path).starts_with(mounts.resolve_local_links(root))
        };
        let involved = self
            .volumes
            .iter()
            .map(Volume::path)
            .filter(|path| closed.iter().any(|root| is_inside(path, root)));
        let mut roots: Vec<(PathBuf, bool)> = Vec::new();
        for (path, real) in real_paths(involved.collect()) {
            match real {
                Ok(real) => roots.push((real, closed.contains(&path))),
                Err(problem) => problems.push(problem),
            }
        }
        roots.sort();
        problems.extend(remount_read_only(&roots).unwrap_or_else(|problem| vec![problem]));
        problems
    }
}

pub fn is_writer(volume: &Volume, groups: &[u32]) -> bool {
    let mut writers =
        volume.writers.iter().filter_map(|name| Group::from_name(name).ok().flatten());
    writers.any(|group| groups.contains(&group.gid.as_raw()))
}

/// Resolves each path in its own thread, so that one hung volume does not leave the others writable.
fn real_paths(paths: Vec<&Path>) -> Vec<(&Path, Result<PathBuf>)> {
    let deadline = Instant::now() + VOLUME_TIMEOUT;
    let ask = |path: &Path| {
        let ((answer, answered), path) = (mpsc::channel(), path.to_owned());
        // statvfs also wakes an automounter.
        std::thread::spawn(move || {
            answer.send(
                statvfs(&path)
                    .map_err(Into::into)
                    .and_then(|_| path.canonicalize())
                    .on("reach", &path),
            )
        });
        answered
    };
    let asked: Vec<_> = paths.into_iter().map(|path| (path, ask(path))).collect();
    let hear = |(path, answered): (_, mpsc::Receiver<_>)| {
        let answer = answered.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        (
            path,
            answer
                .unwrap_or_else(|_| Err(Problem::new(format!("{} does not answer", shown(path))))),
        )
    };
    asked.into_iter().map(hear).collect()
}

/// `roots` are sorted, so the last that holds a path is the innermost.
fn remount_read_only(roots: &[(PathBuf, bool)]) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    let before = MountTable::read()?;
    for (root, _) in roots
        .iter()
        .filter(|(root, _)| before.holding(root).is_none_or(|mount| mount.point != *root))
    {
        problems.extend(bind(root, root, true).on("bind", root).err());
    }
    for mount in MountTable::read()?.visible().filter(|mount| !mount.read_only) {
        if roots
            .iter()
            .rfind(|(root, _)| mount.point.starts_with(root))
            .is_some_and(|(_, is_closed)| *is_closed)
        {
            problems.extend(make_read_only(&mount.point, false).on("remount", &mount.point).err());
        }
    }
    Ok(problems)
}
