//! Gets a job's scratch into its containers, and keeps its variables true inside them.

pub mod apptainer;
mod calls;
pub mod enroot;
pub mod mounts;
pub mod site_binds;
mod words;
mod writable;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::config::ContainerConfig;
pub use calls::{Calls, PROGRAMS};

/// A job's variables.
pub trait Environment {
    fn get(&self, name: &str) -> Option<OsString>;
    fn set(&mut self, name: &str, value: &OsStr);
    fn unset(&mut self, name: &str);
}

/// The variable that pyxis reads when one of its options is not given.
pub fn pyxis_variable(option: &str) -> String {
    format!("PYXIS_{}", option.to_ascii_uppercase().replace('-', "_"))
}

/// Whether a pyxis container with this mount list has `scratch` at the same path.
pub fn pyxis_shows(scratch: &Path, mount_list: &[u8], settings: &ContainerConfig) -> bool {
    let mut entries = mounts::parse(mount_list).into_iter().flatten();
    entries.any(|entry| entry.path() == Some(&entry.target) && scratch.starts_with(&entry.target))
        || enroot::has_hook(settings) == Some(true)
        || enroot::site_mounts(settings, None).iter().any(|path| scratch.starts_with(path))
}

/// Unsets the variables of ours that point into `scratch`, for a task that cannot see it.
pub fn hide_scratch(environment: &mut impl Environment, scratch: &Path) {
    for name in ["SSTAGE_DIR", "SLURM_TMPDIR", "TMPDIR"] {
        if environment.get(name).is_some_and(|value| Path::new(&value).starts_with(scratch)) {
            environment.unset(name);
        }
    }
    apptainer::set_binds(environment, None, OsStr::new(""));
}

#[cfg(test)]
mod tests;
