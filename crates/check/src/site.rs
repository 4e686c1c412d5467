//! Facts about storage, as far as this machine can see them.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Group, getegid, getgroups};

use super::files::{self, names};
use super::links::LinkCache;
use super::path_cache::PathCache;
use super::shell::Files;
use sstage_base::url::is_url;
use sstage_site::config::Config;
use sstage_site::container::enroot;
use sstage_site::submission::Word;
use sstage_site::volume::{Kind, Mount, MountTable, VolumeRoots};

pub struct Site<'a> {
    pub config: &'a Config,
    pub links: LinkCache,
    mounts: MountTable,
    storages: PathCache<Storage>,
    presences: PathCache<Presence>,
    volumes: VolumeRoots<'a>,
    home: Option<PathBuf>,
    site_mounts: OnceCell<Vec<PathBuf>>,
    measured: RefCell<HashSet<PathBuf>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageClass {
    Shared,
    Dataset,
    NodeLocal,
    /// This machine's own disk, or a file system that we do not know. Nodes may differ.
    Unknown,
}

/// The volume or mount that holds a path.
#[derive(Clone, Debug)]
pub struct Storage {
    pub class: StorageClass,
    pub root: PathBuf,
    pub mount_point: PathBuf,
    /// The config names it as a volume.
    pub is_configured: bool,
    /// The mount is read-only here, and so most likely on the nodes.
    pub is_read_only: bool,
    writers: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    There,
    /// With the first part of the path that is not there.
    Missing(PathBuf),
    Forbidden,
    Unknown,
}

impl Storage {
    pub fn is_shared(&self) -> bool {
        matches!(self.class, StorageClass::Shared | StorageClass::Dataset)
    }

    /// Whether it is a dataset, and this user is not among its writers.
    pub fn is_closed_dataset(&self) -> bool {
        let is_mine = |gid| getegid() == gid || getgroups().is_ok_and(|mine| mine.contains(&gid));
        let lets_me = |name: &String| {
            Group::from_name(name)
                .map_or(true, |group| group.is_some_and(|group| is_mine(group.gid)))
        };
        self.class == StorageClass::Dataset && !self.writers.iter().any(lets_me)
    }
}

impl<'a> Site<'a> {
    pub fn new(config: &'a Config, mounts: MountTable, home: Option<&str>) -> Self {
        let volumes = VolumeRoots::new(config, &mounts);
        Self {
            config,
            links: LinkCache::default(),
            mounts,
            storages: PathCache::default(),
            presences: PathCache::default(),
            volumes,
            home: home.map(Into::into),
            site_mounts: OnceCell::new(),
            measured: RefCell::default(),
        }
    }

    /// The caller has resolved the links in `path`.
    pub fn storage(&self, path: &Path) -> Storage {
        self.storages.or_else(path, || self.find_storage(path))
    }

    fn find_storage(&self, path: &Path) -> Storage {
        let mount = self.mounts.holding(path);
        let mount_point = mount.map_or("/".into(), |mount| mount.point.clone());
        // Whatever this machine's root is, the nodes have their own.
        let mount = mount.filter(|_| mount_point.parent().is_some());
        let volume = self.volumes.holding(path);
        let mut temporary = self.config.tmp.sweep.iter().chain([&self.config.scratch.root]);
        let (class, root) = match (volume, temporary.find(|dir| path.starts_with(&***dir))) {
            (Some((root, volume)), _) => match volume.kind {
                Kind::Dataset => (StorageClass::Dataset, root),
                Kind::Local => (StorageClass::NodeLocal, root),
                Kind::Pfs | Kind::Sfs | Kind::Object => (StorageClass::Shared, root),
            },
            _ if mount.is_some_and(is_network) => (StorageClass::Shared, &*mount_point),
            (None, Some(dir)) => (StorageClass::NodeLocal, &**dir),
            (None, None) => (StorageClass::Unknown, &*mount_point),
        };
        Storage {
            class,
            root: root.into(),
            is_configured: volume.is_some(),
            is_read_only: class != StorageClass::NodeLocal
                && mount.is_some_and(|mount| mount.read_only && mount.fs_type != "autofs"),
            writers: volume.map_or(Vec::new(), |(_, volume)| volume.writers.clone()),
            mount_point,
        }
    }

    /// Whether the volume of a source to stage asks for the cache.
    pub fn is_cached_volume(&self, source: &Path) -> bool {
        let volume = match is_url(source) {
            true => self.config.volume_of_url(source),
            false => self.volumes.holding(&self.links.real_path(source)).map(|(_, volume)| volume),
        };
        volume.is_some_and(|volume| volume.cache)
    }

    /// Whether a mount or a volume starts with this text.
    pub fn has_boundary_after(&self, start: &str) -> bool {
        let mut boundaries = self
            .mounts
            .iter()
            .map(|mount| &*mount.point)
            .chain(self.volumes.iter().map(|(root, _)| root));
        boundaries.any(|path| path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()))
    }

    /// Whether we are in an enroot or Apptainer container, whose mounts say little of a node's.
    pub fn is_container(&self) -> bool {
        self.mounts.iter().any(|mount| {
            mount.point == Path::new("/.lock") || mount.point.starts_with("/.singularity.d")
        }) || Path::new("/.singularity.d").exists()
    }

    /// A place for results on a shared volume: the user's home, if it lies on the best one.
    pub fn writable_dir(&self) -> PathBuf {
        let named = self.volumes.iter().map(|(root, volume)| (Some(volume.kind), root));
        let found = self.mounts.iter().map(|mount| (mount.kind(), &*mount.point));
        let is_open = |root: &Path| {
            matches!(
                self.storage(root),
                Storage { class: StorageClass::Shared, is_read_only: false, .. }
            )
        };
        let best = named
            .chain(found)
            .filter(|(kind, root)| matches!(kind, Some(Kind::Pfs | Kind::Sfs)) && is_open(root));
        match (best.min_by_key(|(kind, _)| *kind != Some(Kind::Pfs)), &self.home) {
            (Some((_, root)), Some(home)) if home.starts_with(root) => home.clone(),
            (Some((_, root)), home) => {
                // At the top of a volume, users often have only a directory with their name.
                let own = home.as_ref().and_then(|home| Some(root.join(home.file_name()?)));
                let mut places = [own, Some(root.into()), home.clone()].into_iter().flatten();
                places.find(|dir| files::may_fill(dir)).unwrap_or(root.into())
            }
            (None, home) => home.clone().unwrap_or(Word::UNKNOWN.into()),
        }
    }

    /// Lets each mount be asked for its free space only once, since every statvfs goes to the server.
    pub fn is_first_look_at(&self, mount_point: &Path) -> bool {
        self.measured.borrow_mut().insert(mount_point.into())
    }

    pub fn is_in_home(&self, path: &Path) -> bool {
        self.home
            .iter()
            .any(|home| path.starts_with(home) || path.starts_with(self.links.real_path(home)))
    }

    pub fn site_mounts(&self) -> &[PathBuf] {
        let own = self.home.as_ref().map(|home| home.join(".config/enroot"));
        self.site_mounts
            .get_or_init(|| enroot::site_mounts(&self.config.containers, own.as_deref()))
    }

    /// Whether the nodes will find `path`, whose links are resolved, and may read it.
    pub fn presence(&self, path: &Path) -> Presence {
        self.presences.or_else(path, || self.find_presence(path))
    }

    fn find_presence(&self, path: &Path) -> Presence {
        match fs::metadata(path).map_err(|error| error.raw_os_error().map(Errno::from_raw)) {
            Ok(_) => Presence::There,
            Err(Some(Errno::EACCES)) => Presence::Forbidden,
            Err(Some(Errno::ENOENT | Errno::ENOTDIR)) => {
                let first =
                    path.ancestors().take_while(|above| !above.exists()).last().unwrap_or(path);
                if self.may_be_unmounted(path, first) {
                    Presence::Unknown
                } else {
                    Presence::Missing(first.into())
                }
            }
            Err(_) => Presence::Unknown,
        }
    }

    /// Whether `dir` holds here what it holds on the nodes.
    pub fn has_content(&self, dir: &Path) -> bool {
        let inside = dir.join("name");
        dir.is_dir() && !self.may_be_unmounted(&inside, &inside)
    }

    /// A volume that this machine has not mounted looks like an empty or missing directory.
    fn may_be_unmounted(&self, path: &Path, first_missing: &Path) -> bool {
        let Storage { root, mount_point, .. } = self.storage(path);
        let (Some(mount), Some(parent)) = (self.mounts.holding(path), first_missing.parent())
        else {
            return true;
        };
        let is_mounted =
            mount_point.starts_with(&root) || is_network(mount) && mount_point.parent().is_some();
        let has_content = || parent.starts_with(&root) && names(parent).next().is_some();
        mount.fs_type == "autofs"
            || root.starts_with(first_missing)
            || !(is_mounted || has_content())
    }
}

impl Files for Site<'_> {
    fn text(&self, path: &Path, most: usize) -> Option<Vec<u8>> {
        let path = self.links.real_path(path);
        self.storage(&path).is_shared().then(|| files::small_file(&path, most))?
    }

    fn real_path(&self, path: &Path) -> PathBuf {
        self.links.real_path(path)
    }
}

fn is_network(mount: &Mount) -> bool {
    matches!(mount.kind(), Some(Kind::Pfs | Kind::Sfs | Kind::Object))
}
