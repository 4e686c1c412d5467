//! Saves that a job asked to have pruned, and that stayed because another live job named their run.
//!
//! No process waits for that other job. The owner's notes list the saves, and have an empty file
//! named after the job, which its epilog can look for without becoming the owner. A job that is
//! another user's or never starts has no such epilog, so the timer and the ends of the owner's
//! other jobs ask about all that are waited for.

mod list;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::unistd::geteuid;

use super::live::{LiveJobQuery, LiveJobs};
use super::options::PruneOptions;
use super::pass;
use super::plan::KeepRules;
use super::report::PruneReport;
use list::Postponed;
pub use list::{all_jobs, all_jobs_if_due, exists, is_due};
use sstage_base::JobId;
use sstage_base::message::{Context, Result};
use sstage_base::stored::Bytes;
use sstage_site::config::Config;
use sstage_sys::Unprivileged;

/// Notes what a job's prune spared, in place of what earlier jobs left waiting in that tree.
/// Returns the jobs that it waits for, which may have ended since they were looked up.
pub fn record(
    options: &PruneOptions,
    report: &PruneReport,
    log: Option<&Bytes>,
    config: &Config,
) -> Result<BTreeSet<JobId>> {
    let spared = report.spared_for();
    let jobs: BTreeSet<JobId> = spared.keys().copied().collect();
    if jobs.is_empty() && !exists(&config.prune, geteuid().as_raw()) {
        return Ok(jobs);
    }
    let is_governed = |save: &Bytes| {
        let save = Path::new(&**save);
        save.starts_with(&options.top) && !options.except.iter().any(|dir| save.starts_with(&**dir))
    };
    list::change(&config.prune, |all| {
        all.iter_mut().for_each(|earlier| earlier.saves.retain(|save| !is_governed(save)));
        all.extend(spared.into_iter().map(|(after, saves)| Postponed {
            after,
            job: options.job,
            dir: Bytes::from(&options.top),
            keep: options.rules.keep,
            patterns: options.rules.patterns.clone(),
            siblings: options.live.as_ref().and_then(|live| live.siblings.clone()),
            saves,
            log: log.cloned(),
        }));
    })?;
    Ok(jobs)
}

/// Prunes what waits for those of `jobs` that have ended. Where yet another job names a run, it
/// waits for that one.
pub fn catch_up(
    mut jobs: BTreeSet<JobId>,
    has_ended: impl Fn(JobId) -> Result<bool>,
    config: &Config,
    as_user: Unprivileged,
) -> PruneReport {
    let (mut report, mut asked) = (PruneReport::default(), BTreeSet::new());
    while !jobs.is_empty() {
        asked.extend(jobs.iter().copied());
        let ended = ended_among(jobs, &has_ended, config);
        let next = ended.and_then(|ended| prune_after(&ended, &mut report, config, as_user));
        // One of these may have ended before its file was there for its epilog to find.
        jobs = &next.map_err(|problem| report.errors.push(problem)).unwrap_or_default() - &asked;
    }
    report
}

fn ended_among(
    jobs: BTreeSet<JobId>,
    has_ended: impl Fn(JobId) -> Result<bool>,
    config: &Config,
) -> Result<BTreeSet<JobId>> {
    let mut ended = BTreeSet::new();
    for job in jobs.into_iter().filter(|&job| list::waits_for(&config.prune, job)) {
        ended.extend(has_ended(job)?.then_some(job));
    }
    Ok(ended)
}

/// Returns the jobs that the same saves wait for now.
fn prune_after(
    ended: &BTreeSet<JobId>,
    total: &mut PruneReport,
    config: &Config,
    as_user: Unprivileged,
) -> Result<BTreeSet<JobId>> {
    if ended.is_empty() {
        return Ok(BTreeSet::new());
    }
    let due: Vec<_> = list::change(&config.prune, |all| {
        all.extract_if(.., |postponed| ended.contains(&postponed.after)).collect()
    })?;
    // One job may follow a whole array, so its tasks share a look-up.
    let mut look_ups = HashMap::new();
    let (mut again, mut failure) = (Vec::new(), None);
    for postponed in due.into_iter().filter(|postponed| Path::new(&*postponed.dir).exists()) {
        let options = postponed.options();
        let live = (look_ups.entry(postponed.siblings.as_ref().map(|(array, _)| *array)))
            .or_insert_with(|| LiveJobs::new(options.live.clone(), config));
        if let Err(problem) = live.named() {
            failure = Some(problem);
            again.push(postponed);
            continue;
        }
        let report = pass::run_with(&options, config, live, as_user);
        postponed.tell(&report.lines_of_changes(&options.top));
        let spared = report.spared_for().into_iter();
        again.extend(spared.map(|(after, saves)| Postponed { after, saves, ..postponed.clone() }));
        total.absorb(report);
    }
    let jobs = again.iter().map(|postponed| postponed.after).collect();
    list::change(&config.prune, |all| {
        for mut postponed in again {
            // A job that has ended meanwhile had the later word on these saves.
            postponed.saves.retain(|save| !all.iter().any(|other| other.saves.contains(save)));
            all.push(postponed);
        }
    })?;
    failure.map_or(Ok(jobs), Err)
}

impl Postponed {
    fn options(&self) -> PruneOptions {
        let rules = KeepRules { patterns: self.patterns.clone(), ..KeepRules::keeping(self.keep) };
        let live = LiveJobQuery { own_job: None, siblings: self.siblings.clone() };
        let options = PruneOptions::new(self.dir.0.clone().into(), rules, Some(live));
        PruneOptions { job: self.job, only: Some(self.saves.clone()), ..options }
    }

    /// Days may have passed, so a log that its owner has removed is not made again.
    fn tell(&self, lines: &[String]) {
        let Some(log) = self.log.as_deref().filter(|_| !lines.is_empty()) else { return };
        let text = format!("sstage: job {} has ended\n{}\n", self.after, lines.join("\n"));
        let file = File::options().append(true).custom_flags(libc::O_NONBLOCK).open(log);
        let written = file.and_then(|mut file| file.write_all(text.as_bytes())).on("write", log);
        written.unwrap_or_else(|problem| log::info!("the user was not told: {problem}"));
    }
}
