//! The work that is done as one user.

use serde::{Deserialize, Serialize};

use super::notes::Notes;
use super::options::PruneOptions;
use super::report::PruneReport;
use super::{pass, postponed, trash};
use sstage_base::JobId;
use sstage_files::walk::note_step;
use sstage_site::config::Config;
use sstage_slurm::controller::{self, JobPhase};
use sstage_sys::Unprivileged;

/// This holds no closure and no config, so that it can be sent to another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a process holds only a few")]
pub enum PruneTask {
    Prune(PruneOptions),
    /// Deletes the expired saves in every trash that the user's notes list.
    EmptyExpiredTrash,
    /// Prunes what was spared for jobs that have ended since.
    CatchUp,
}

impl PruneTask {
    pub fn run(&self, config: &Config, as_user: Unprivileged) -> PruneReport {
        match self {
            Self::Prune(options) => pass::run(options, config, as_user),
            Self::EmptyExpiredTrash => {
                let warnings = match Notes::open_all(&config.prune) {
                    Ok(all) => {
                        let trashes: Vec<_> = all.iter().flat_map(Notes::trashes).collect();
                        trash::sweep(&trashes, &config.prune, as_user)
                    }
                    Err(problem) => vec![problem],
                };
                PruneReport { warnings, ..PruneReport::default() }
            }
            Self::CatchUp => match postponed::all_jobs(&config.prune) {
                Ok(jobs) => {
                    let has_ended = |job| {
                        note_step();
                        Ok(controller::phase(config, job)? == JobPhase::Ended)
                    };
                    postponed::catch_up(jobs, has_ended, config, as_user)
                }
                Err(problem) => PruneReport { warnings: vec![problem], ..PruneReport::default() },
            },
        }
    }

    /// The job that the log names.
    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::Prune(options) => options.job,
            Self::EmptyExpiredTrash | Self::CatchUp => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::{KeepRules, LiveJobQuery};
    use sstage_site::config::prune::DEFAULT_KEEP;

    #[test]
    fn a_task_reaches_its_worker_unchanged() {
        let top = OsStr::from_bytes(b"/pfs/caf\xe9/100%");
        let patterns = vec!["model-{n}.pt".parse().unwrap()];
        let rules = KeepRules { patterns, ..KeepRules::keeping(DEFAULT_KEEP) };
        let options = PruneOptions::new(top.into(), rules, Some(LiveJobQuery::default()));
        let sent = PruneTask::Prune(PruneOptions { except: vec![top.into()], ..options });
        let received: PruneTask = serde_json::from_str(&sstage_base::stored::json(&sent)).unwrap();
        assert_eq!(format!("{received:?}"), format!("{sent:?}"));
    }
}
