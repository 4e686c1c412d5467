//! The `bind path` lines of this machine's apptainer.conf and singularity.conf.

use std::path::{Path, PathBuf};

use crate::config::ContainerConfig;
use crate::volume::MountTable;

pub struct ConfigFile {
    pub path: PathBuf,
    /// It binds the scratch root, or a directory above it, at the same path and writable.
    pub binds_scratch: bool,
}

/// Whether Apptainer and Singularity, whichever are installed, each bind `root` themselves.
pub fn cover(settings: &ContainerConfig, root: &Path) -> bool {
    let files = read(settings, root);
    !files.is_empty() && files.iter().all(|file| file.binds_scratch)
}

/// The files that exist. The plugin calls this, so those on a volume that could hang are left out.
pub fn read(settings: &ContainerConfig, root: &Path) -> Vec<ConfigFile> {
    let Ok(mounts) = MountTable::read() else { return Vec::new() };
    let files = settings.apptainer_config.iter().filter_map(|path| {
        let real = mounts.resolve_local_links(path);
        // A node whose root is on the network cannot run Slurm without it either.
        mounts.holding(&real).filter(|mount| mount.is_local() || mount.point.parent().is_none())?;
        let text = std::fs::read(real).ok()?;
        let binds_scratch = binds(&String::from_utf8_lossy(&text), root);
        Some(ConfigFile { path: path.to_path_buf(), binds_scratch })
    });
    files.collect()
}

fn binds(config: &str, root: &Path) -> bool {
    let settings = config.lines().filter_map(|line| line.split_once('='));
    let lists = settings.filter(|(key, _)| key.trim() == "bind path").map(|(_, list)| list);
    lists.flat_map(|list| list.split(',')).any(|entry| {
        let mut fields = entry.trim().split(':');
        let source = Path::new(fields.next().unwrap_or_default());
        source.is_absolute()
            && root.starts_with(source)
            && fields.next().is_none_or(|target| Path::new(target) == source)
            && fields.all(|option| option != "ro")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_writable_bind_at_the_same_path_counts() {
        let binds = |line| super::binds(line, "/local/scratch".as_ref());
        for line in ["bind path = /local", " bind path=/opt, /local/scratch/:/local/scratch"] {
            assert!(binds(line), "{line}");
        }
        for line in [
            "#bind path = /local",
            "bind path =",
            "bind path = /local/scr",
            "bind path = /local/scratch/7",
            "bind path = /local:/mnt",
            "bind path = /local:/local:ro",
        ] {
            assert!(!binds(line), "{line}");
        }
    }
}
