//! The site's storage: volumes named in the config, and the mounts that the kernel knows.

mod mount_table;
mod read_only;
pub mod tidy;

use std::path::Path;

use crate::config::Config;
pub use crate::config::{Kind, Volume};
pub use mount_table::{Mount, MountTable};
pub use read_only::{bind, isolate_mounts, make_read_only};

impl Config {
    /// The innermost volume that holds `path`, whose links the caller has resolved.
    /// It touches no shared storage, so a hung volume cannot block it.
    pub fn volume_of(&self, path: &Path, mounts: &MountTable) -> Option<&Volume> {
        let holding = self.volumes.iter().filter_map(|volume| {
            let root = mounts.resolve_local_links(volume.path());
            path.starts_with(&root).then(|| (root.components().count(), volume))
        });
        holding.max_by_key(|(depth, _)| *depth).map(|(_, volume)| volume)
    }
}
