//! The checks made at submission. They refuse only what is certain, and warn of what is likely.
//!
//! A [`Submission`] becomes a list of launches, each with its paths traced to where they land.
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
mod shell;
mod site;
mod submission;
mod text;
mod uses;

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use job::Job;
use site::Site;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::config::checks::ceiling;
use sstage_site::config::{Config, Level};
use sstage_site::submission::{DEADLINE, Finding, Report, Submission};
use sstage_site::volume::MountTable;
pub use submission::read_options;

/// The shell parser recurses once for each level of a script's nesting.
const STACK_BYTES: usize = 32 << 20;
/// Warnings past this many would only hide the first.
const MAX_WARNINGS: usize = 20;

/// Checks the submissions that `gather` returns, and reports each finding as it is made.
/// The work is left behind at [`DEADLINE`], since a hung volume can hold it for ever.
pub fn within_deadline(
    config: Config,
    gather: impl FnOnce(&Config) -> Result<Vec<Submission>> + Send + 'static,
    mut report: impl FnMut(Report),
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
            Err(RecvTimeoutError::Timeout) => break Finding::too_slow(),
            Err(RecvTimeoutError::Disconnected) => match worker.join() {
                Ok(outcome) => return outcome,
                Err(_) => break Finding::gave_up("they crashed"),
            },
        }
    };
    report(Report::Finding(last));
    Ok(())
}

/// Reports what the options show before it reads the script, which can only add warnings.
pub fn check(
    submission: &Submission,
    config: &Config,
    mounts: MountTable,
    report: &mut dyn FnMut(Report),
) {
    let mut most = ceiling(config, submission.request.checks.or(submission.job_request.checks));
    if most == Level::Off {
        return;
    }
    let site = Site::new(config, mounts, submission.variable("HOME"));
    // What we see is not what the job will: it is another cluster's, another user's or a container's.
    if ["clusters", "uid"].iter().any(|name| submission.options.has(name)) || site.is_container() {
        most = Level::Warn;
    }
    let mut job = Job::new(submission, &site);
    let (mut seen, mut warnings) = (HashSet::new(), 0);
    let mut judge = |job: &Job, index, report: &mut dyn FnMut(Report)| {
        for (mut finding, place) in rules::apply(job, index) {
            finding.level = finding.level.min(most);
            if !seen.insert((finding.problem.rule.clone(), finding.problem.cause.clone())) {
                continue;
            }
            finding.problem = place.into_iter().fold(finding.problem, Problem::within);
            warnings += usize::from(!finding.refuses());
            if finding.refuses() || warnings <= MAX_WARNINGS {
                report(Report::Finding(finding));
            } else if warnings == MAX_WARNINGS + 1 {
                let cause = format!("only the first {MAX_WARNINGS} warnings are shown");
                report(Report::Finding(Finding::warning(Problem::new(cause))));
            }
        }
    };
    judge(&job, 0, report);
    report(Report::NoMoreRefusals);
    if let Err(problem) = job.read_script() {
        let problem = problem.hint("each srun in it is still checked when it starts");
        report(Report::Finding(Finding::warning(problem)));
    }
    (1..job.launches.len()).for_each(|index| judge(&job, index, report));
}

#[cfg(test)]
mod tests;
