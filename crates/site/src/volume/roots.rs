//! Finds the configured volume that holds a path, without touching storage that could hang.

use std::path::{Path, PathBuf};

use super::mount_table::MountTable;
use crate::config::{Config, Kind, Volume};
use sstage_base::url::is_url;

/// The config's volumes, each under its real path.
pub struct VolumeRoots<'a>(Vec<(PathBuf, &'a Volume)>);

impl<'a> VolumeRoots<'a> {
    pub fn new(config: &'a Config, mounts: &MountTable) -> Self {
        let with_root = |volume: &'a Volume| (mounts.resolve_local_links(volume.path()), volume);
        Self(config.volumes.iter().map(with_root).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &'a Volume)> {
        self.0.iter().map(|(root, volume)| (&**root, *volume))
    }

    /// The innermost volume that holds `path`, whose links the caller has resolved.
    pub fn holding(&self, path: &Path) -> Option<(&Path, &'a Volume)> {
        let holding = self.iter().filter(|(root, _)| path.starts_with(root));
        holding.max_by_key(|(root, _)| root.as_os_str().len())
    }
}

impl Config {
    /// [`VolumeRoots::holding`], for a caller with one path.
    pub fn volume_of(&self, path: &Path, mounts: &MountTable) -> Option<&Volume> {
        if is_url(path) {
            return self.volume_of_url(path);
        }
        VolumeRoots::new(self, mounts).holding(path).map(|(_, volume)| volume)
    }

    pub fn volume_of_url(&self, url: &Path) -> Option<&Volume> {
        let holding = self.url_volumes.iter().filter(|volume| url.starts_with(volume.path()));
        holding.max_by_key(|volume| volume.path().as_os_str().len())
    }

    /// Whether `path` lies in a mounted bucket, by the config or by its mount.
    pub fn is_in_bucket(&self, path: &Path, mounts: &MountTable) -> bool {
        self.volume_of(path, mounts).is_some_and(|volume| volume.kind == Kind::Object)
            || mounts.holding(path).is_some_and(|mount| mount.kind() == Some(Kind::Object))
    }

    /// Whether a job on this many `nodes` reads `path` once for all. Its links are resolved.
    pub fn exchanges(&self, path: &Path, nodes: usize, mounts: &MountTable) -> bool {
        let volume = self.volume_of(path, mounts);
        let is_shared = match volume.map(|volume| volume.kind) {
            _ if is_url(path) => true,
            Some(Kind::Pfs | Kind::Sfs | Kind::Object) => true,
            Some(Kind::Local) => false,
            // Some sites keep a dataset on every node's own disk.
            Some(Kind::Dataset) | None => {
                mounts.holding(path).is_some_and(|mount| !mount.is_local())
            }
        };
        let least = volume.and_then(|volume| volume.min_nodes).unwrap_or(self.exchange.min_nodes);
        self.exchange.enabled && is_shared && nodes >= least.max(2)
    }
}
