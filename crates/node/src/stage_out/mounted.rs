//! Tells a DEST that does not exist yet from one whose volume is not mounted.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;

use sstage_base::message::{Problem, Result, shown};
use sstage_site::config::{Config, Kind};
use sstage_site::request::Output;
use sstage_site::volume::{MountTable, VolumeRoots};

/// A job that resumed from an empty mount point would start again from nothing. `dest` is real.
pub fn require_mounted(output: &Output, dest: &Path, config: &Config) -> Result<()> {
    if !output.resume || sstage_base::url::is_url(dest) {
        return Ok(());
    }
    // Looking first has an automounter do its work.
    let nearest = dest.ancestors().find(|path| path.exists()).unwrap_or(dest);
    let mounts = MountTable::read()?;
    let Some(mount) = mounts.holding(dest).filter(|m| m.is_local() || m.fs_type == "autofs") else {
        return Ok(());
    };
    let is_below_mount = |point: &&Path| *point != mount.point && point.starts_with(&mount.point);
    let is_empty = |dir: &Path| dir.read_dir().is_ok_and(|mut names| names.next().is_none());
    let at_submission = output.mount_point.as_ref().map(|point| Path::new(&**point));
    let at_submission = at_submission.filter(|point| dest.starts_with(point));
    let roots = VolumeRoots::new(config, &mounts);
    let configured = roots.holding(dest).filter(|(root, volume)| {
        matches!(volume.kind, Kind::Pfs | Kind::Sfs | Kind::Object)
            && (mount.point == Path::new("/") || !root.exists() || is_empty(root))
    });
    let is_anothers = |dir: &Path| {
        dir.metadata().is_ok_and(|about| about.uid() != nix::unistd::geteuid().as_raw())
    };
    let empty_point = Some(nearest)
        .filter(|dir| mount.point == Path::new("/") && is_anothers(dir) && is_empty(dir));
    let points = [at_submission, configured.map(|(root, _)| root), empty_point];
    let automounted = (mount.fs_type == "autofs").then_some(&*mount.point);
    let Some(point) = points.into_iter().flatten().find(is_below_mount).or(automounted) else {
        return Ok(());
    };
    let cause = format!(
        "cannot resume from {}: {} is not mounted on this node",
        shown(&output.dest),
        shown(point)
    );
    Err(Problem::new(cause)
        .hint("an admin must mount it; until then, avoid the node with --exclude")
        .errno(Errno::ENODEV))
}
