//! Root never prunes another user's files: it starts a worker as each owner in turn.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use super::options::PruneOptions;
use super::report::PruneReport;
use super::task::PruneTask;
use super::verdict::RunPlan;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::config::Config;
use sstage_sys::channel::Received;
use sstage_sys::logging;
use sstage_sys::process::Worker;
use sstage_sys::{Owner, Unprivileged};

const NO_GROUP: u32 = 65534;

/// One message of a worker's report, which is sent in parts because it can be large.
#[derive(Serialize, Deserialize)]
enum ReportPart {
    Plan(RunPlan),
    Warning(Problem),
    Error(Problem),
    End { trashed: u64, owners: BTreeSet<u32> },
}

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
    let mut report = PruneReport::default();
    let worker = look_up(uid).and_then(|owner| {
        Worker::start(&owner, &[], |as_user, channel| {
            logging::about(task.job().unwrap_or(0), uid);
            let PruneReport { plans, warnings, errors, trashed, owners } =
                task.run(config, as_user);
            let parts = (plans.into_iter().map(ReportPart::Plan))
                .chain(warnings.into_iter().map(ReportPart::Warning))
                .chain(errors.into_iter().map(ReportPart::Error))
                .chain([ReportPart::End { trashed, owners }]);
            parts.take_while(|part| channel.send(part)).for_each(drop);
        })
    });
    let failure = worker.and_then(|worker| listen(worker, config, &mut report)).err();
    report.errors.extend(failure.map(|problem| problem.within(format!("pruning as uid {uid}"))));
    report
}

fn listen(mut worker: Worker, config: &Config, report: &mut PruneReport) -> Result<()> {
    let began = Instant::now();
    while began.elapsed() < config.prune.timeout.0 {
        match worker.channel.receive(Duration::from_secs(1)) {
            Received::Message(ReportPart::Plan(plan)) => report.plans.push(plan),
            Received::Message(ReportPart::Warning(problem)) => report.warnings.push(problem),
            Received::Message(ReportPart::Error(problem)) => report.errors.push(problem),
            Received::Message(ReportPart::End { trashed, owners }) => {
                (report.trashed, report.owners) = (trashed, owners);
                return Ok(());
            }
            Received::Nothing => {}
            Received::Closed => {
                return Err(Problem::new("the worker ended early").hint("see the system log"));
            }
        }
    }
    Err(Problem::new(format!("it was stopped after {}", config.prune.timeout))
        .hint("check the volume, or raise timeout under [prune]"))
}
