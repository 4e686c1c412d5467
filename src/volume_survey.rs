//! How each volume stands right now, found in such a way that a hung one blocks nothing.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored;
use sstage_site::volume::{Kind, Mount, MountTable};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::spawn::{self, Program, Registered};

pub const PROGRAMS: &[Registered] = &[spawn::register::<Probing<LookAt>>()];
const LONGEST_PROBE: Duration = Duration::from_secs(3600);

/// What a look at a directory found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Directory {
    #[serde(with = "stored::path")]
    pub real_path: PathBuf,
    pub is_empty: bool,
    pub size: u64,
    pub used: u64,
    pub available: u64,
}

#[derive(Clone, Debug)]
pub enum Sight {
    Seen(Directory),
    Failed(Problem),
    Hung,
}

/// A look that may hang, in a process that nothing waits for past a deadline.
pub trait Probe: Serialize + DeserializeOwned {
    type Answer: Serialize + DeserializeOwned;

    fn look(self) -> Result<Self::Answer>;

    fn start(self, limit: Duration) -> Result<RunningProbe<Self::Answer>> {
        let channel = spawn::detach(&Probing { probe: self, limit })?;
        Ok(RunningProbe {
            channel,
            deadline: Instant::now() + limit.min(LONGEST_PROBE),
            answer: PhantomData,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Probing<P> {
    probe: P,
    limit: Duration,
}

impl<P: Probe> Program for Probing<P> {
    fn main(self, parent: Channel) -> Result<()> {
        nix::unistd::alarm::set(self.limit.min(LONGEST_PROBE).as_secs() as u32 + 1);
        parent.send(&self.probe.look());
        Ok(())
    }
}

pub struct RunningProbe<T> {
    channel: Channel,
    deadline: Instant,
    answer: PhantomData<T>,
}

impl<T: DeserializeOwned> RunningProbe<T> {
    /// `None` if it hangs.
    pub fn answer(mut self) -> Option<Result<T>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        match self.channel.receive(left.max(Duration::from_millis(1))) {
            Received::Message(answer) => Some(answer),
            Received::Nothing | Received::Closed => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct LookAt(#[serde(with = "stored::path")] PathBuf);

impl Probe for LookAt {
    type Answer = Directory;

    fn look(self) -> Result<Directory> {
        look(&self.0)
    }
}

/// Looks at all of `paths` at once, so that any number of hung ones cost `limit` together.
pub fn look_at<'p>(
    paths: impl IntoIterator<Item = &'p Path>,
    limit: Duration,
) -> Result<Vec<Sight>> {
    let probes = paths.into_iter().map(|path| LookAt(path.into()).start(limit));
    let sight = |probe: RunningProbe<Directory>| match probe.answer() {
        Some(found) => found.map_or_else(Sight::Failed, Sight::Seen),
        None => Sight::Hung,
    };
    Ok(probes.collect::<Result<Vec<_>>>()?.into_iter().map(sight).collect())
}

fn look(path: &Path) -> Result<Directory> {
    // The final dot makes an automounter mount it, and a file fail.
    path.join(".").metadata().on("reach", path)?;
    let space = nix::sys::statvfs::statvfs(path).on("reach", path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(space.fragment_size());
    Ok(Directory {
        real_path: path.canonicalize().on("reach", path)?,
        is_empty: path.read_dir().is_ok_and(|mut names| names.next().is_none()),
        size: bytes(space.blocks()),
        used: bytes(space.blocks().saturating_sub(space.blocks_free())),
        available: bytes(space.blocks_available()),
    })
}

impl Directory {
    /// Whether this is the volume, and not just the place where it should have been mounted.
    pub fn is_mounted(&self, kind: Kind, mounts: &MountTable) -> bool {
        let at_or_below = mounts.iter().any(|mount| mount.point.starts_with(&self.real_path));
        let Some(host) = mounts.holding(&self.real_path) else { return false };
        match kind {
            _ if at_or_below || !host.is_local() => true,
            Kind::Local => true,
            Kind::Dataset => !self.is_empty,
            Kind::Pfs | Kind::Sfs | Kind::Object => !self.is_empty && host.point != Path::new("/"),
        }
    }
}

/// The mounts that a user might keep data on, for a site whose config names no volume.
pub fn worth_listing(mounts: &MountTable) -> Vec<(&Mount, Kind)> {
    let is_plumbing = |mount: &Mount| {
        let system = ["/dev", "/proc", "/run", "/sys", "/var"];
        mount.point != Path::new("/dev/shm")
            && (mount.point == Path::new("/")
                || system.iter().any(|dir| mount.point.starts_with(dir)))
    };
    let mut listed: Vec<_> = mounts
        .visible()
        .filter(|mount| !mount.is_local() || (mount.is_ram() && !is_plumbing(mount)))
        .filter_map(|mount| Some((mount, mount.kind()?)))
        .collect();
    listed.sort_by_key(|(mount, _)| &mount.point);
    listed
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"\
1 0 8:1 / / rw - xfs /dev/sda rw
2 1 0:2 / /lustre rw - lustre mds:/fs rw
3 1 0:3 / /mnt/beegfs rw - beegfs beegfs_nodev rw
4 1 0:4 / /weka rw - wekafs default rw
5 1 0:5 / /gpfs rw - gpfs gpfs0 rw
6 1 0:6 / /home rw - nfs4 host:/home rw
7 1 0:7 / /gcs/bucket ro - fuse.gcsfuse bucket ro
8 1 0:8 / /dev/shm rw - tmpfs tmpfs rw
9 1 0:9 / /run/user/1000 rw - tmpfs tmpfs rw
10 1 0:10 / /proc rw - proc proc rw
11 1 8:2 / /boot rw - ext4 /dev/sdb rw";

    #[test]
    fn storage_is_listed_and_plumbing_is_not() {
        let mounts = MountTable::parse(TABLE);
        let listed = worth_listing(&mounts).into_iter();
        let listed =
            listed.map(|(mount, kind)| format!("{} {}", mount.point.display(), kind.name()));
        assert_eq!(
            listed.collect::<Vec<_>>().join(", "),
            "/dev/shm local, /gcs/bucket object, /gpfs pfs, /home sfs, /lustre pfs, \
             /mnt/beegfs pfs, /weka pfs"
        );
    }

    #[test]
    fn a_mount_point_with_nothing_mounted_is_not_the_volume() {
        let mounted = |path: &str, kind, is_empty| {
            let real_path = path.into();
            Directory { real_path, is_empty, size: 0, used: 0, available: 0 }
                .is_mounted(kind, &MountTable::parse(TABLE))
        };
        assert!(mounted("/lustre", Kind::Pfs, true));
        assert!(mounted("/lustre/sets", Kind::Dataset, true));
        assert!(mounted("/gcs", Kind::Object, false));
        assert!(mounted("/opt/sets", Kind::Dataset, false));
        assert!(!mounted("/opt/sets", Kind::Dataset, true));
        assert!(!mounted("/pfs", Kind::Pfs, false), "stray files do not make it a volume");
    }
}
