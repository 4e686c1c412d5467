//! The paths that live jobs name, and whether one of them means a given run.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sstage_base::JobId;

use crate::layouts::project_of;
use crate::references::beneath;

/// Maps each path to the id of a job that names it.
#[derive(Clone, Debug, Default)]
pub struct NamedPaths {
    pub paths: BTreeMap<PathBuf, JobId>,
    /// Paths that hold `*`. One that is not absolute may begin anywhere.
    pub wildcards: BTreeMap<PathBuf, JobId>,
}

impl NamedPaths {
    /// A job that names the run at `saves`, anything in it, or a directory above it that is at
    /// least `floor` names deep. Nearly every job names a volume or a home, so those do not count.
    pub fn job_in(&self, saves: &Path, floor: usize) -> Option<JobId> {
        let run = project_of(saves);
        let depth = |path: &Path| path.iter().count();
        // What lies beside `checkpoints` is the run's only if it was given to be pruned.
        let inside = if depth(run) >= floor { run } else { saves };
        let floor = floor.min(depth(run));
        let mut above = saves.ancestors().take_while(|ancestor| depth(ancestor) >= floor);
        let names: Vec<&OsStr> = inside.iter().collect();
        let matches = |pattern: &Path| {
            let parts: Vec<&OsStr> = pattern.iter().skip_while(|part| *part == "*").collect();
            let starts = if pattern.is_absolute() { 0..1 } else { 1..names.len() };
            starts.into_iter().any(|start| {
                start + parts.len() >= floor
                    && parts.iter().zip(&names[start..]).all(|(part, name)| fits(part, name))
            })
        };
        (beneath(&self.paths, inside).next())
            .or_else(|| above.find_map(|ancestor| self.paths.get(ancestor)))
            .or_else(|| self.wildcards.iter().find(|(path, _)| matches(path)).map(|(_, job)| job))
            .copied()
    }
}

/// Only the text before the first `*` and after the last is compared, which errs toward keeping.
fn fits(pattern: &OsStr, name: &OsStr) -> bool {
    let mut parts = pattern.as_bytes().split(|&byte| byte == b'*');
    match (parts.next(), parts.next_back()) {
        (Some(start), Some(end)) => {
            name.as_bytes().starts_with(start) && name.as_bytes().ends_with(end)
        }
        _ => pattern == name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a job that names `path` protects the run when `/pfs/alice/exp` is pruned.
    fn protects(path: &str, saves: &str) -> bool {
        let mut named = NamedPaths::default();
        let map = if path.contains('*') { &mut named.wildcards } else { &mut named.paths };
        map.insert(path.into(), JobId(7));
        named.job_in(saves.as_ref(), 4) == Some(JobId(7))
    }

    #[test]
    fn a_run_is_named_by_itself_its_contents_and_its_parents_up_to_the_pruned_directory() {
        let saves = "/pfs/alice/exp/a/checkpoints";
        for path in ["exp", "exp/a", "exp/a/log.out", "exp/a/checkpoints/step-5/x", "exp/*", "e*/a"]
        {
            assert!(protects(&format!("/pfs/alice/{path}"), saves), "{path}");
        }
        for path in ["", "exp/ab", "exp/b", "exp/job.out", "exp/b*", "other/a"] {
            assert!(!protects(&format!("/pfs/alice/{path}"), saves), "{path}");
        }
        assert!(protects("*/exp/a", saves) && !protects("*/exp/b", saves));
    }

    #[test]
    fn the_root_given_to_lightning_names_its_runs() {
        assert!(protects("/pfs/a", "/pfs/a/lightning_logs/version_3/checkpoints"));
    }
}
