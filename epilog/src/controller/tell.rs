//! Tells the admin in syslog, and the job's owner in the job's log.

use std::path::Path;

use sstage_base::message::{Problem, Result, bytes, counted, shown};
use sstage_base::stored::Bytes;
use sstage_node::stage_out::job_log::JobLog;
use sstage_prune::{PruneReport, Reason};
use sstage_site::request::{Fields, JobNames, Pattern};
use sstage_slurm::JobInfo;
use sstage_sys::Unprivileged;

/// Fills in the log's name from the epilog's variables, which do not pass through sudo.
pub fn find_log(name: &Pattern, names: &JobNames) -> Option<JobLog> {
    let job = JobInfo::from_env(|name| std::env::var_os(name)).ok()?;
    // The log is that of the node which ran the batch script.
    let node = job.all_nodes().first().map(Into::into).unwrap_or_default();
    let fields = Fields { job: job.id, user: job.user.0.clone(), node, names: Some(names.clone()) };
    let path = name.for_batch_step(&fields, job.restarts, job.sluid.as_deref()).absolute(&fields);
    Some(JobLog { job, path: Some(Bytes::from(&path.ok()?)) })
}

/// The job's log, in a process that has become the job's owner.
#[derive(Clone)]
pub struct OwnersLog(Option<JobLog>);

impl OwnersLog {
    pub fn new(log: Option<JobLog>, _: Unprivileged) -> Self {
        Self(log)
    }

    pub fn path(&self) -> Option<&Bytes> {
        self.0.as_ref()?.path.as_ref()
    }

    /// A job without a log, such as an interactive one, is not given a file for what went well.
    pub fn inform(&self, message: &str) {
        if self.path().is_some_and(|path| Path::new(&**path).exists()) {
            self.warn(message);
        }
    }

    pub fn warn(&self, message: &str) {
        let Some(log) = &self.0 else { return };
        let told = log.append(message, false).or_else(|_| log.append_at_home(message));
        told.unwrap_or_else(|problem| log::warn!("the user was not told at all: {problem}"));
    }

    /// Passes `outcome` on, for syslog.
    pub fn of_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|problem| {
            self.warn(&problem.clone().within("nothing is pruned").as_error());
        })
    }
}

pub fn log_failure(outcome: Result<()>) {
    if let Err(problem) = outcome {
        log::error!("nothing is pruned: {}", with_hint(&problem));
    }
}

fn with_hint(problem: &Problem) -> String {
    format!("{problem}{}", problem.hint.as_ref().map_or(String::new(), |hint| format!("; {hint}")))
}

pub fn log_problems(report: &PruneReport) {
    report.warnings.iter().for_each(|problem| log::warn!("{}", with_hint(problem)));
    report.errors.iter().for_each(|problem| log::error!("{}", with_hint(problem)));
}

pub fn log_report(top: &Path, report: &PruneReport) {
    log_problems(report);
    for plan in &report.plans {
        let mut reasons = plan.saves.iter().map(|save| &save.reason);
        let notable = |reason: &&Reason| {
            matches!(reason, Reason::LiveJob(_) | Reason::Ranked | Reason::NewestByTime)
        };
        if let Some(reason) = reasons.find(notable) {
            log::info!("kept saves in {}: {reason}", shown(&plan.path));
        }
    }
    let (count, total) = report.removed();
    log::info!("pruned {} ({}) under {}", counted(count, "save"), bytes(total), shown(top));
}
