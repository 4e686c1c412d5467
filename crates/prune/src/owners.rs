//! Root never prunes another user's files: it starts a worker as each owner in turn.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use super::options::PruneOptions;
use super::report::PruneReport;
use super::task::PruneTask;
use sstage_base::message::{Context, Problem, ProblemKind, Result};
use sstage_site::config::{self, Config};
use sstage_sys::logging;
use sstage_sys::spawn::Registered;
use sstage_sys::{Owner, Unprivileged};
use sstage_worker::{Timeouts, Unshared, Work, WorkerContext};

pub const PROGRAMS: &[Registered] = &[sstage_worker::register::<PruneWork>()];
const NO_GROUP: u32 = 65534;
const STALL_TIMEOUT: Duration = Duration::from_secs(600);

pub fn look_up(uid: u32) -> Result<Owner> {
    let user = User::from_uid(Uid::from_raw(uid)).doing(&format!("look up uid {uid}"))?;
    Owner::look_up(uid, user.map_or(NO_GROUP, |user| user.gid.as_raw()))
}

/// Prunes this user's files or, as root, those of everyone who has files in the tree.
pub fn prune(options: &PruneOptions, config: &Config) -> PruneReport {
    let task = PruneTask::Prune(options.clone());
    if let Some(as_user) = Unprivileged::already() {
        return task.run(config, as_user);
    }
    let mut report = PruneReport::default();
    report.owners.insert(options.top.metadata().map_or(0, |top| top.uid()));
    let mut done = BTreeSet::new();
    while let Some(&uid) = report.owners.difference(&done).next() {
        done.insert(uid);
        report.absorb(as_owner(uid, &task, config));
    }
    report
}

/// Runs `task` in a worker that has become `uid`. Only root can do this.
pub fn as_owner(uid: u32, task: &PruneTask, config: &Config) -> PruneReport {
    let work = PruneWork { task: task.clone(), config: config.clone() };
    let timeouts = Timeouts { total: config.prune.timeout.0, stall: STALL_TIMEOUT };
    let report =
        look_up(uid).and_then(|owner| sstage_worker::run(&owner, work, timeouts, &mut Unshared));
    report.unwrap_or_else(|problem| {
        let problem = match problem.kind {
            Some(ProblemKind::Interrupted) => {
                Problem::new("the worker ended early").hint("see the system log")
            }
            Some(ProblemKind::TimedOut) => {
                Problem::new(format!("it was stopped after {}", config.prune.timeout))
                    .hint("check the volume, or raise timeout under [prune]")
            }
            Some(ProblemKind::Stalled) => problem.hint("check the volume"),
            _ => problem,
        };
        PruneReport {
            errors: vec![problem.within(format!("pruning as uid {uid}"))],
            ..PruneReport::default()
        }
    })
}

#[derive(Serialize, Deserialize)]
struct PruneWork {
    task: PruneTask,
    #[serde(with = "config::as_text")]
    config: Config,
}

impl Work for PruneWork {
    type Output = PruneReport;
    /// The report names every save.
    const MAX_OUTPUT_BYTES: u64 = 1 << 30;

    fn doing(&self) -> String {
        "reading or removing saves".into()
    }

    fn run(self, context: &WorkerContext) -> Result<PruneReport> {
        logging::about(self.task.job().unwrap_or_default(), nix::unistd::geteuid().as_raw());
        Ok(self.task.run(&self.config, context.as_user))
    }
}
