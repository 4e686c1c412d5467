//! The checks made at submission. They refuse only what is certain, and warn of what is likely.
//!
//! A [`Submission`] becomes a list of launches, each with its paths resolved on the host.
//! The rules look at launches and return findings; acting on those is left to the caller.

mod command_line;
mod directives;
mod environment;
mod files;
mod job;
mod launch;
mod links;
mod mount_list;
mod path_cache;
mod resolve;
mod rules;
mod saved_keys;
mod shell;
mod site;
mod submission;
mod text;
mod uses;

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use job::SubmittedJob;
use site::Site;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::config::checks::ceiling;
use sstage_site::config::{Config, Level};
use sstage_site::submission::{CheckFinding, CheckMessage, DEADLINE, Submission};
use sstage_site::volume::MountTable;
pub use submission::read_options;

/// The shell parser recurses once for each level of a script's nesting.
const STACK_BYTES: usize = 32 << 20;
/// More warnings than this would bury the first ones.
const MAX_WARNINGS: usize = 20;

/// Checks the submissions that `gather` returns, and reports each finding as it is made.
/// The thread is abandoned at [`DEADLINE`], since a hung volume can block it for ever.
pub fn within_deadline(
    config: Config,
    gather: impl FnOnce(&Config) -> Result<Vec<Submission>> + Send + 'static,
    mut report: impl FnMut(CheckMessage),
) -> Result<()> {
    let (sender, reports) = mpsc::channel();
    let work = move || {
        for submission in gather(&config)? {
            check(&submission, &config, MountTable::read()?, &mut |said| _ = sender.send(said));
        }
        Ok(())
    };
    let worker = std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(work)
        .doing("start the checks")?;
    let end = Instant::now() + DEADLINE;
    let mut seen = Vec::new();
    let last = loop {
        match reports.recv_timeout(end.saturating_duration_since(Instant::now())) {
            Ok(said) if seen.contains(&said) => {}
            Ok(said) => {
                seen.push(said.clone());
                report(said);
            }
            Err(RecvTimeoutError::Timeout) => break CheckFinding::too_slow(),
            Err(RecvTimeoutError::Disconnected) => match worker.join() {
                Ok(outcome) => return outcome,
                Err(_) => break CheckFinding::gave_up("they crashed"),
            },
        }
    };
    report(CheckMessage::Finding(last));
    Ok(())
}

/// Reports what the options show before it reads the script, which can only add warnings.
pub fn check(
    submission: &Submission,
    config: &Config,
    mounts: MountTable,
    report: &mut dyn FnMut(CheckMessage),
) {
    let mut max_level =
        ceiling(config, submission.request.checks.or(submission.job_request.checks));
    if max_level == Level::Off {
        return;
    }
    let site = Site::new(config, mounts, submission.variable("HOME"));
    // On another cluster, as another user or outside this container, the job may see other files.
    if ["clusters", "uid"].iter().any(|name| submission.options.has(name)) || site.is_container() {
        max_level = Level::Warn;
    }
    let mut job = SubmittedJob::new(submission, &site);
    let (mut seen, mut warnings) = (HashSet::new(), 0);
    let mut judge = |job: &SubmittedJob, index, report: &mut dyn FnMut(CheckMessage)| {
        // A script can only add warnings, and no more would be shown.
        if warnings > MAX_WARNINGS {
            return;
        }
        for (mut finding, place) in rules::apply(job, index) {
            finding.level = finding.level.min(max_level);
            if !seen.insert((finding.problem.rule.clone(), finding.problem.cause.clone())) {
                continue;
            }
            finding.problem = place.into_iter().fold(finding.problem, Problem::within);
            warnings += usize::from(!finding.refuses());
            if finding.refuses() || warnings <= MAX_WARNINGS {
                report(CheckMessage::Finding(finding));
            } else if warnings == MAX_WARNINGS + 1 {
                let cause = format!("only the first {MAX_WARNINGS} warnings are shown");
                report(CheckMessage::Finding(CheckFinding::warning(Problem::new(cause))));
            }
        }
    };
    judge(&job, 0, report);
    report(CheckMessage::NoMoreRefusals);
    if let Err(problem) = job.read_script() {
        let problem = problem.hint("each srun in it is still checked when it starts");
        report(CheckMessage::Finding(CheckFinding::warning(problem)));
    }
    (1..job.launches.len()).for_each(|index| judge(&job, index, report));
}

#[cfg(test)]
mod tests;
