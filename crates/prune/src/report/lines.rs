//! Words a report for a job's log, in a few lines however large the tree is.

use std::collections::BTreeMap;
use std::path::Path;

use super::PruneReport;
use crate::verdict::{Fate, Reason, Verdict};
use sstage_base::message::{Problem, bytes, counted, quoted, shown};
use sstage_site::config::prune::DEFAULT_KEEP;
use sstage_site::request::{Pattern, escape};

/// How many saves, jobs, patterns, warnings or errors are named.
const MOST: usize = 3;

impl PruneReport {
    /// What was pruned under `top`, or why nothing was. A problem and its hint are one element.
    pub fn lines(&self, top: &Path) -> Vec<String> {
        self.lines_as_asked(top, &Pattern::literal(top))
    }

    /// `dir` is `top` as the job wrote it, with fields such as `%j`, for an option to paste.
    pub fn lines_as_asked(&self, top: &Path, dir: &Pattern) -> Vec<String> {
        let keep = self.keep.unwrap_or(DEFAULT_KEEP);
        let mut lines = vec![self.removed_line(top)];
        lines.extend(self.kept_line());
        if self.saves().any(|(_, save)| save.reason == Reason::Ranked) {
            lines.push(format!(
                "hint: an old one may be the best; if every save was kept, run: sstage prune {} --keep {keep} --ranked",
                quoted(top)
            ));
        }
        let unknown = self.unknown_names(top, |patterns| {
            let escaped = |text: &Path| escape(text).to_string_lossy().into_owned();
            let dir = escaped(dir.as_path());
            let entries = patterns
                .iter()
                .map(|pattern| format!("{dir}:{keep}:{}", escaped(pattern.as_ref())));
            format!("use --prune-checkpoints={}", quoted(&entries.collect::<Vec<_>>().join(",")))
        });
        lines.extend(unknown.as_ref().map(Problem::as_warning));
        lines.extend(self.problem_lines(top));
        lines
    }

    /// For a prune that follows an earlier one, whose lines said what stays. It may have none.
    pub fn lines_of_changes(&self, top: &Path) -> Vec<String> {
        let removed = (self.removed().0 > 0).then(|| self.removed_line(top));
        removed.into_iter().chain(self.problem_lines(top)).collect()
    }

    /// Advice on names that may be saves. `option` words how to give some patterns.
    pub fn unknown_names(&self, top: &Path, option: impl Fn(&[&str]) -> String) -> Option<Problem> {
        let (patterns, examples): (Vec<_>, Vec<_>) =
            self.suggestions.commonest().into_iter().take(MOST).unzip();
        if patterns.is_empty() {
            let cause = format!("{} holds no saves of yours that sstage knows", shown(top));
            let hint = format!(
                "give the directory that holds the saves; if they are named like model_5.pt, {}",
                option(&["model_{n}.pt"])
            );
            let is_explained = !self.errors.is_empty() || !self.warnings.is_empty();
            return (self.plans.is_empty() && !is_explained)
                .then(|| Problem::new(cause).hint(hint));
        }
        let examples: Vec<_> = examples.iter().map(|path| within(top, path)).collect();
        let cause = format!(
            "names such as {} are kept, since sstage cannot tell that they are whole checkpoints",
            examples.join(" and ")
        );
        Some(Problem::new(cause).hint(format!("if they are, {}", option(&patterns))))
    }

    /// Each save, with its run.
    fn saves(&self) -> impl Iterator<Item = (&Path, &Verdict)> {
        let all =
            self.plans.iter().flat_map(|plan| plan.saves.iter().map(|save| (&*plan.path, save)));
        all.filter(|(_, save)| save.bytes.is_some())
    }

    fn removed_line(&self, top: &Path) -> String {
        let (count, total) = self.removed();
        if count == 0 {
            return format!("sstage: pruned nothing under {}", shown(top));
        }
        let removed = self.saves().filter(|(_, save)| save.fate == Fate::Remove);
        let names = some_of(removed.map(|(run, save)| within(top, &run.join(&save.name))));
        let restore = self.grace.map(|grace| {
            let grace = humantime::format_duration(grace);
            format!("; `sstage restore {}` can undo this for {grace}", quoted(top))
        });
        let (what, restore) = (counted(count, "save"), restore.unwrap_or_default());
        format!("sstage: pruned {what} ({}) under {}: {names}{restore}", bytes(total), shown(top))
    }

    fn kept_line(&self) -> Option<String> {
        let mut counts: BTreeMap<String, u64> = BTreeMap::new();
        let jobs = some_of(self.spared_for().into_keys().map(|job| job.to_string()));
        for (_, save) in self.saves().filter(|(_, save)| save.fate == Fate::Keep) {
            *counts.entry(self.kind_of(&save.reason, &jobs)).or_default() += 1;
        }
        let total = counts.values().copied().reduce(u64::saturating_add)?;
        let kinds: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        Some(format!("sstage: kept {}: {}", counted(total, "save"), kinds.join("; ")))
    }

    /// The reason without its details, in words that follow a count.
    fn kind_of(&self, reason: &Reason, live_jobs: &str) -> String {
        let kind = match reason {
            Reason::Newest | Reason::NewestByNumber | Reason::NewestByTime => {
                return match self.keep.unwrap_or(DEFAULT_KEEP).get() {
                    1 => "as the newest of a series".into(),
                    keep => format!("among the newest {keep} of a series"),
                };
            }
            Reason::LiveJob(_) => return format!("in a run that a live job names ({live_jobs})"),
            Reason::Pointer(_) => "named by a link or a pointer file",
            Reason::Best(_) | Reason::Special => "marked as best, last or final",
            Reason::Resumes => "needed to resume from",
            Reason::Unfinished | Reason::AboveTracker => "not known to be whole",
            Reason::Short => "smaller than earlier saves",
            Reason::Pinned(_) => "pinned",
            Reason::Milestone(_) | Reason::Seed | Reason::Export | Reason::Unlisted => {
                "perhaps kept on purpose"
            }
            Reason::Ranked => "of a framework that keeps saves by a metric",
            Reason::HardLinked => "with another hard link",
            Reason::NotOwned => "of another user",
            Reason::Unread => "unreadable, or holding a mount",
            Reason::Recent | Reason::Changed => "in a run that is still changing",
            Reason::Stopped => "where pruning stopped",
            other => return format!("as {other}"),
        };
        kind.into()
    }

    fn problem_lines(&self, top: &Path) -> Vec<String> {
        let warnings = self.warnings.iter().take(MOST).map(Problem::as_warning);
        let errors = self.errors.iter().take(MOST).map(Problem::as_error);
        let mut lines: Vec<_> = warnings.chain(errors).collect();
        let more = (self.warnings.len() + self.errors.len() - lines.len()) as u64;
        if more > 0 {
            let (more, keep) = (counted(more, "more problem"), self.keep.unwrap_or(DEFAULT_KEEP));
            lines.push(format!("sstage: {more}; see `sstage prune {} --keep {keep}`", quoted(top)));
        }
        lines
    }
}

fn within(top: &Path, path: &Path) -> String {
    let real = top.canonicalize().unwrap_or_else(|_| top.into());
    shown(path.strip_prefix(real).unwrap_or(path)).to_string()
}

fn some_of(mut names: impl Iterator<Item = String>) -> String {
    let first = names.by_ref().take(MOST).collect::<Vec<_>>().join(", ");
    if names.next().is_some() { format!("{first} and others") } else { first }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::RunPlan;
    use sstage_base::JobId;

    #[test]
    fn a_thousand_runs_take_a_few_lines() {
        let save = |(step, reason): (usize, Reason)| Verdict {
            name: format!("step_{step}").into(),
            bytes: Some(1024),
            disk_bytes: None,
            fate: reason.fate(),
            reason,
            members: Vec::new(),
            modified: 0,
        };
        let plan = |run| {
            let reasons = [Reason::Superseded(3), Reason::LiveJob(JobId(run)), Reason::Newest];
            let saves = reasons.into_iter().enumerate().map(save).collect();
            RunPlan { path: format!("/all/{run}").into(), stopped: None, retire: false, saves }
        };
        let (plans, errors) = ((1..=1000).map(plan).collect(), vec![Problem::new("no"); 1000]);
        let report = PruneReport { plans, errors, ..PruneReport::default() };
        assert_eq!(
            report.lines("/all".as_ref()),
            [
                "sstage: pruned 1000 saves (1000.0 KiB) under /all: 1/step_0, 2/step_0, 3/step_0 and others",
                "sstage: kept 2000 saves: 1000 among the newest 3 of a series; 1000 in a run that a live job names (1, 2, 3 and others)",
                "sstage: error: no",
                "sstage: error: no",
                "sstage: error: no",
                "sstage: 997 more problems; see `sstage prune /all --keep 3`",
            ]
        );
    }
}
