//! One pass over one tree as one user: sweep the trash, plan, and carry the plan out.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;

use super::layouts::project_of;
use super::live::LiveJobs;
use super::notes::Notes;
use super::options::PruneOptions;
use super::plan::{KeepRules, plan};
use super::report::PruneReport;
use super::run::Obstacle;
use super::survey::{self, TreeSurvey, is_gone, open_top};
use super::trash::{self, Grace, TrashFinder, TrashItem, TrashRecord};
use super::verdict::{Reason, RunPlan, Verdict};
use super::{log_removal, name, seconds};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_files::walk::{Missing, RequestLimiter, note_step, open_beneath};
use sstage_site::config::Config;
use sstage_site::volume::MountTable;
use sstage_sys::Unprivileged;
use sstage_sys::command::poll_interval;

/// Prunes the files of the user that this process has become.
pub fn run(options: &PruneOptions, config: &Config, as_user: Unprivileged) -> PruneReport {
    run_with(options, config, &mut LiveJobs::new(options.live.clone(), config), as_user)
}

/// As [`run`], with a look-up of live jobs that several passes can share.
pub fn run_with(
    options: &PruneOptions,
    config: &Config,
    live: &mut LiveJobs,
    as_user: Unprivileged,
) -> PruneReport {
    let grace = Some(config.prune.grace.0).filter(|grace| !grace.is_zero());
    let mut report = PruneReport { keep: Some(options.rules.keep), grace, ..Default::default() };
    let failure =
        Pass::begin(options, config, live, as_user).and_then(|pass| pass.run(&mut report)).err();
    report.errors.extend(failure);
    if let (false, (_, bytes @ 1..)) = (options.dry_run, report.removed()) {
        let counted = Notes::open(&config.prune).and_then(|notes| notes.count_pruned(bytes));
        counted.unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    report
}

/// What became of a save that has left its run.
enum Removal {
    Trashed,
    Deleted,
    /// What is left of it is marked in the trash, so that the next prune finishes the deletion.
    PartlyDeleted(Problem),
    /// Someone else removed it first, as a trainer does that rotates its saves.
    Gone,
}

fn has_lost_a_member(origin: &Path, save: &Verdict) -> bool {
    save.members.iter().any(|member| is_gone(&origin.join(member)))
}

struct Pass<'a, 'c> {
    options: &'a PruneOptions,
    config: &'a Config,
    top: File,
    path: PathBuf,
    limiter: RequestLimiter,
    live: &'a mut LiveJobs<'c>,
    trash_finder: TrashFinder,
    is_in_bucket: bool,
    as_user: Unprivileged,
}

impl<'a, 'c> Pass<'a, 'c> {
    fn begin(
        options: &'a PruneOptions,
        config: &'a Config,
        live: &'a mut LiveJobs<'c>,
        as_user: Unprivileged,
    ) -> Result<Self> {
        let (top, path) = open_top(&options.top)?;
        let limiter = RequestLimiter::default();
        let mounts = MountTable::read()?;
        let (volume, is_in_bucket) =
            (config.volume_of(&path, &mounts), config.is_in_bucket(&path, &mounts));
        if let Some(limit) = volume.and_then(|volume| volume.max_requests) {
            limiter.set_max_requests(limit.get() as usize);
        }
        let trash_finder = TrashFinder::default();
        Ok(Self { options, config, top, path, limiter, live, trash_finder, is_in_bucket, as_user })
    }

    fn run(mut self, report: &mut PruneReport) -> Result<()> {
        let PruneOptions { rules, dry_run, shared, .. } = self.options;
        let is_stage_outs = |name: &[u8]| name::is_set_aside(name) || name::is_arriving(name);
        if let Some(name) = self.path.iter().find(|name| is_stage_outs(name.as_encoded_bytes())) {
            let cause =
                format!("nothing is pruned in {}, where stage-out puts results aside", shown(name));
            report.warnings.push(Problem::new(cause).hint("move or remove them yourself"));
            return Ok(());
        }
        // Array tasks that end together prune one after another, so that the last of them finds no
        // live sibling.
        if !dry_run && !shared {
            self.lock(&self.top, &self.path)?;
        }
        let mut survey = survey::read(self.top.as_fd(), &self.path, rules, &self.limiter)?;
        survey::pins_above(&self.path, &mut survey.references);
        survey::pointers_above(&self.path, &mut survey.references);
        survey.trashes.extend(trash::above(&self.path));
        report.warnings.append(&mut survey.problems);
        report.owners.append(&mut survey.owners);
        report.suggestions = std::mem::take(&mut survey.suggestions);
        if !dry_run {
            report.warnings.extend(trash::sweep(&survey.trashes, &self.config.prune, self.as_user));
        } else if *shared {
            let sizes = survey.trashes.iter().filter_map(|trash| self.bytes_in(trash));
            report.trashed = sizes.fold(0, u64::saturating_add);
        }
        let mut lookup_failure = None;
        for mut plan in self.plans(&survey) {
            if plan.removals().next().is_some() {
                match self.spare_if_named(&mut plan) {
                    Ok(()) if !dry_run => report.errors.extend(self.prune(&mut plan)),
                    Ok(()) => {}
                    Err(problem) => lookup_failure = Some(problem),
                }
            }
            report.warnings.extend(plan.stopped.iter().map(|why| {
                Problem::new(format!("nothing is pruned in {}: {why}", shown(&plan.path)))
                    .hint("make that file name a whole save; training may depend on it, so do not just remove it")
            }));
            report.plans.push(plan);
        }
        lookup_failure.map_or(Ok(()), |problem| {
            Err(Problem::new(format!("pruning stopped in {}: {problem}", shown(&self.path)))
                .hint("check that squeue works here, and slurm_bin in sstage.toml"))
        })
    }

    /// An owner can write any size into a record, so it counts only as far as the disk agrees.
    fn bytes_in(&self, trash: &Path) -> Option<u64> {
        let records = trash::list(&[trash.into()], &mut Vec::new());
        let recorded = records.iter().map(|trashed| trashed.bytes).reduce(u64::saturating_add)?;
        let (dir, path) = open_top(trash).ok()?;
        if dir.metadata().ok()?.dev() != self.top.metadata().ok()?.dev() {
            return None;
        }
        let survey = survey::read(dir.as_fd(), &path, &self.options.rules, &self.limiter).ok()?;
        Some(recorded.min(survey.disk_bytes))
    }

    fn plans(&self, survey: &TreeSurvey) -> Vec<RunPlan> {
        let PruneOptions { rules, except, only, cutoff, .. } = self.options;
        let may_go = |run: &Path, save: &OsStr| {
            only.as_ref().is_none_or(|only| only.contains(&Bytes::from(&run.join(save))))
        };
        let except: Vec<_> =
            except.iter().flat_map(|root| Path::new(&**root).canonicalize()).collect();
        let runs = survey.runs.iter().filter(|run| {
            run.saves.iter().any(|save| save.obstacle != Some(Obstacle::NotOwned))
                && run.saves.iter().any(|save| may_go(&run.path, &save.name))
                && !except.iter().any(|root| run.path.starts_with(root))
        });
        let plans = runs.map(|run| {
            let retire_after = rules.retire_after.filter(|_| run.path != self.path);
            let rules = KeepRules { retire_after, ..rules.clone() };
            let mut plan = plan(run, &survey.references, &rules, SystemTime::now());
            plan.spare(&Reason::EnoughRoom, |save| {
                cutoff.is_some_and(|cutoff| save.modified >= cutoff)
            });
            plan.spare(&Reason::Recent, |save| !may_go(&run.path, &save.name));
            plan
        });
        plans.collect()
    }

    fn spare_if_named(&mut self, plan: &mut RunPlan) -> Result<()> {
        let floor = self.path.iter().count() + usize::from(self.options.shared);
        let named = self.live.named().inspect_err(|_| plan.spare(&Reason::Stopped, |_| true))?;
        if let Some(job) = named.job_in(&plan.path, floor) {
            plan.spare(&Reason::LiveJob(job), |_| true);
        }
        Ok(())
    }

    /// Carries `plan` out, and marks in it as kept whatever was not removed.
    fn prune(&mut self, plan: &mut RunPlan) -> Vec<Problem> {
        let (mut removed, mut gone, mut problems) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let outcome = self.confirm(plan).and_then(|dir| {
            for verdict in plan.removals() {
                match self.remove(&dir, plan, verdict)? {
                    Removal::PartlyDeleted(problem) => problems.push(problem),
                    Removal::Gone => gone.extend([verdict.name.clone()]),
                    Removal::Trashed | Removal::Deleted => {}
                }
                removed.insert(verdict.name.clone());
            }
            Ok(())
        });
        if outcome.is_err() && is_gone(&plan.path) {
            plan.saves.retain(|verdict| removed.contains(&verdict.name));
        } else {
            problems.extend(outcome.err());
        }
        plan.saves.retain(|verdict| !gone.contains(&verdict.name));
        plan.spare(&Reason::Stopped, |verdict| !removed.contains(&verdict.name));
        problems
    }

    /// Locks the run and reads it again, as much may have happened since the survey passed it.
    fn confirm(&mut self, plan: &mut RunPlan) -> Result<File> {
        let path = plan.path.clone();
        let within = path.strip_prefix(&self.path).unwrap_or(&path);
        let dir =
            File::from(open_beneath(self.top.as_fd(), within, Missing::Fail).on("open", &path)?);
        if plan.removals().next().is_none() {
            return Ok(dir);
        }
        if self.options.shared || path != self.path {
            self.lock(&dir, &path)?;
        }
        let mut survey = survey::read(dir.as_fd(), &path, &self.options.rules, &self.limiter)?;
        survey::pins_above(&path, &mut survey.references);
        // A project's parent is skipped, as it may hold thousands of projects, and would be listed
        // once for each.
        if project_of(&path) != path {
            survey::pointers_above(&path, &mut survey.references);
        }
        let fresh = self.plans(&survey).into_iter().find(|fresh| fresh.path == path);
        let fresh = fresh.filter(|fresh| fresh.retire == plan.retire);
        let goes: BTreeSet<_> =
            fresh.iter().flat_map(RunPlan::removals).map(|v| &v.members).collect();
        plan.spare(&Reason::Changed, |verdict| !goes.contains(&verdict.members));
        let is_removed = |save: &Verdict| !plan.retire && has_lost_a_member(&path, save);
        plan.saves.retain(|save| save.reason != Reason::Changed || !is_removed(save));
        self.spare_if_named(plan).map(|()| dir)
    }

    fn remove(&mut self, run: &File, plan: &RunPlan, verdict: &Verdict) -> Result<Removal> {
        let parent = plan.path.parent().filter(|_| plan.retire);
        let origin = parent.unwrap_or(&plan.path);
        let within = origin.strip_prefix(&self.path).unwrap_or(origin);
        let from = open_beneath(self.top.as_fd(), within, Missing::Fail).on("open", origin)?;
        let restorable = !self.config.prune.grace.0.is_zero();
        let is_full = |problem: &Problem| problem.is(Errno::ENOSPC) || problem.is(Errno::EDQUOT);
        let removal = match self.through_trash(run, from.as_fd(), origin, plan, verdict, restorable)
        {
            // Even a trash that is emptied at once needs a new directory, and renames it. So on a
            // full volume and in a bucket, the save is deleted in place.
            Err(problem) if !restorable && (is_full(&problem) || self.is_in_bucket) => {
                for member in &verdict.members {
                    sstage_files::remove::tree(from.as_fd(), member)?;
                }
                Removal::Deleted
            }
            Ok(Removal::Gone) => return Ok(Removal::Gone),
            moved => moved?,
        };
        let verb = if matches!(removal, Removal::Deleted) { "deleted" } else { "trashed" };
        log_removal(
            verb,
            &origin.join(&verdict.name),
            verdict.bytes.unwrap_or(0),
            &verdict.reason.to_string(),
        );
        Ok(removal)
    }

    /// `from` is open on `origin`, which holds the verdict's members.
    fn through_trash(
        &mut self,
        run: &File,
        from: BorrowedFd,
        origin: &Path,
        plan: &RunPlan,
        verdict: &Verdict,
        restorable: bool,
    ) -> Result<Removal> {
        // Another pass may remove the trash while it is still empty, so this tries again.
        let mut tries = 0..5;
        loop {
            let trash = self.trash_finder.trash_for(run.as_fd(), &plan.path)?;
            let record = TrashRecord {
                from: origin.strip_prefix(&trash.parent_path).unwrap_or(origin).into(),
                name: verdict.name.clone(),
                members: verdict.members.iter().map(Into::into).collect(),
                whole_run: plan.retire,
                bytes: verdict.bytes.unwrap_or(0),
                trashed: seconds(SystemTime::now()),
                job: self.options.job,
                reason: verdict.reason.to_string(),
            };
            let noted = Notes::open(&self.config.prune).and_then(|n| n.remember(&trash.path()));
            let probe = if self.is_in_bucket { TrashItem::try_renaming(&trash) } else { Ok(()) };
            let outcome = probe
                .and_then(|()| TrashItem::put(&trash, from, record, restorable))
                .inspect(|item| item.note(Grace::of(&self.config.prune)))
                .map(|item| match restorable {
                    true => Removal::Trashed,
                    false => {
                        item.delete().map_or_else(Removal::PartlyDeleted, |()| Removal::Deleted)
                    }
                });
            trash.remove_if_empty();
            if let Err(problem) = noted {
                log::warn!("the timer may not find {}: {problem}", shown(&trash.path()));
            }
            match outcome {
                Err(problem) if problem.is(Errno::ENOENT) && has_lost_a_member(origin, verdict) => {
                    return Ok(Removal::Gone);
                }
                Err(problem) if problem.is(Errno::ENOENT) && tries.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    fn lock(&self, dir: &File, path: &Path) -> Result<()> {
        let began = Instant::now();
        loop {
            match dir.try_lock() {
                Err(TryLockError::WouldBlock) if began.elapsed() < self.config.prune.timeout.0 => {
                    // This wait has its own timeout and message, so it must not look like a stall.
                    note_step();
                    std::thread::sleep(poll_interval(began).max(Duration::from_millis(10)));
                }
                Err(TryLockError::WouldBlock) => {
                    let cause = format!("another process keeps {} locked", shown(path));
                    return Err(Problem::new(cause).hint("find it with lslocks"));
                }
                locked => return locked.on("lock", path),
            }
        }
    }
}
