//! Prunes the directories of a job's `--prune-checkpoints`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::tell::{OwnersLog, log_report};
use sstage_base::JobId;
use sstage_base::message::{Result, bytes, counted};
use sstage_base::stored::Bytes;
use sstage_prune::{KeepRules, LiveJobQuery, PruneOptions, PruneReport, PruneTask, postponed};
use sstage_site::config::Config;
use sstage_site::request::{Fields, Pattern, Prune, add_once};
use sstage_sys::Unprivileged;

/// How many directories get lines of their own in the job's log.
const MOST_TOLD: usize = 3;

pub struct Requested {
    job: JobId,
    /// The rules of each directory, and how the job wrote it.
    directories: BTreeMap<PathBuf, (KeepRules, Pattern)>,
    live: LiveJobQuery,
}

impl Requested {
    /// Where entries overlap, the nearest governs. Those for one directory give it the larger KEEP
    /// and all their patterns.
    pub fn new(entries: &[Prune], mut fields: Fields, nodes: Vec<String>) -> Result<Self> {
        let mut directories = BTreeMap::new();
        for node in nodes {
            fields.node = node.into();
            for Prune { dir, keep, pattern } in entries {
                let path = dir.absolute(&fields)?;
                let (rules, _) = (directories.entry(path.canonicalize().unwrap_or(path)))
                    .or_insert_with(|| (KeepRules::keeping(*keep), dir.clone()));
                rules.keep = rules.keep.max(*keep);
                pattern.iter().for_each(|pattern| add_once(&mut rules.patterns, pattern.clone()));
            }
        }
        let array = fields.names.and_then(|names| names.array_job);
        let siblings = array.map(|array| (array, entries.iter().map(|e| e.dir.clone()).collect()));
        Ok(Self { job: fields.job, directories, live: LiveJobQuery { own_job: None, siblings } })
    }

    /// Returns the live jobs for which saves were spared.
    pub fn prune(
        &self,
        log: &OwnersLog,
        config: &Config,
        as_user: Unprivileged,
    ) -> BTreeSet<JobId> {
        let (mut outcomes, mut awaited) = (Vec::new(), BTreeSet::new());
        for (top, (rules, as_asked)) in &self.directories {
            let inner = self.directories.keys().filter(|dir| dir.starts_with(top) && *dir != top);
            let options = PruneOptions {
                job: Some(self.job),
                except: inner.map(Bytes::from).collect(),
                ..PruneOptions::new(top.clone(), rules.clone(), Some(self.live.clone()))
            };
            let mut report = PruneTask::Prune(options.clone()).run(config, as_user);
            match postponed::record(&options, &report, log.path(), config) {
                Ok(jobs) => awaited.extend(jobs),
                Err(problem) => report.warnings.push(
                    problem
                        .within("what a live job names will not be pruned later")
                        .hint("run sstage prune once that job has ended"),
                ),
            }
            log_report(top, &report);
            outcomes.push(Outcome::of(&report, report.lines_as_asked(top, as_asked)));
        }
        tell(log, outcomes, awaited.len());
        awaited
    }
}

/// What the job's log needs of one directory's report.
struct Outcome {
    lines: Vec<String>,
    has_problems: bool,
    removed: (u64, u64),
}

impl Outcome {
    fn of(report: &PruneReport, lines: Vec<String>) -> Self {
        let has_problems = !report.errors.is_empty() || !report.warnings.is_empty();
        Self {
            lines,
            has_problems: has_problems || report.plans.is_empty(),
            removed: report.removed(),
        }
    }
}

fn tell(log: &OwnersLog, mut outcomes: Vec<Outcome>, awaited: usize) {
    outcomes.sort_by_key(|outcome| !outcome.has_problems);
    let (told, rest) = outcomes.split_at(outcomes.len().min(MOST_TOLD));
    let mut lines: Vec<String> = told.iter().flat_map(|outcome| outcome.lines.clone()).collect();
    if !rest.is_empty() {
        let saves = counted(rest.iter().map(|outcome| outcome.removed.0).sum(), "save");
        let size = bytes(rest.iter().map(|outcome| outcome.removed.1).fold(0, u64::saturating_add));
        let troubled = rest.iter().filter(|outcome| outcome.has_problems).count();
        let problems =
            if troubled > 0 { format!(", with problems in {troubled}") } else { "".into() };
        let places = counted(rest.len() as u64, "more DIR");
        lines.push(format!("sstage: pruned {saves} ({size}) under {places}{problems}"));
    }
    if awaited > 0 {
        lines.push("sstage: what a live job names is pruned once that job has ended".into());
    }
    match told.first() {
        Some(first) if first.has_problems => log.warn(&lines.join("\n")),
        Some(_) => log.inform(&lines.join("\n")),
        None => {}
    }
}
