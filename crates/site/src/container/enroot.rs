//! What this machine's enroot puts into every container.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::config::ContainerConfig;

/// Whether enroot runs our hook, under any name. `None` if this machine has no enroot.
pub fn has_hook(settings: &ContainerConfig) -> Option<bool> {
    let is_ours = |file: PathBuf| {
        fs::metadata(&file).is_ok_and(|about| about.permissions().mode() & 0o111 != 0)
            && fs::read_to_string(file).is_ok_and(|text| text.contains("SSTAGE_DIR"))
    };
    let mut dirs = settings.enroot_config.iter().filter(|dir| dir.is_dir()).peekable();
    dirs.peek()?;
    Some(dirs.flat_map(|dir| parts(&dir.join("hooks.d"), "sh")).any(is_ours))
}

/// The paths that every container has: the config's `site_mounts`, and the targets in `mounts.d`.
/// A target with a variable in it counts up to there.
pub fn site_mounts(settings: &ContainerConfig, user_config: Option<&Path>) -> Vec<PathBuf> {
    let dirs = settings.enroot_config.iter().map(|dir| &**dir).chain(user_config);
    let tables = dirs.flat_map(|dir| parts(&dir.join("mounts.d"), "fstab"));
    let mut targets: Vec<PathBuf> =
        settings.site_mounts.iter().map(|path| path.to_path_buf()).collect();
    for table in tables.flat_map(fs::read_to_string) {
        targets.extend(table.lines().filter_map(target));
    }
    targets
}

fn target(line: &str) -> Option<PathBuf> {
    let mut fields = line.split('#').next()?.split_whitespace();
    let source = fields.next()?;
    let target = fields.next().filter(|field| field.starts_with('/')).unwrap_or(source);
    let names =
        Path::new(target).iter().take_while(|name| !name.as_encoded_bytes().contains(&b'$'));
    Some(names.collect::<PathBuf>()).filter(|path| path.is_absolute() && path.parent().is_some())
}

fn parts(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|file| file.extension().is_some_and(|found| found == extension)).collect()
}
