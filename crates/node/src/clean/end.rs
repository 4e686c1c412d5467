//! Ends a job on this node: its results go home or are kept, and its scratch goes to the trash.

use std::time::{Duration, Instant};

use super::kept::{self, Kept};
use super::mounts::{self, Mounts};
use super::results::{self, Holding, Unfinished};
use super::{inputs, reminder};
use crate::counters::{self, Phase};
use crate::stage_out::RunInfo;
use crate::transfer::{CopyDir, State};
use crate::{Scratch, job_limit};
use sstage_base::message::{Problem, Result, shown};
use sstage_site::request::ScratchPath;
use sstage_state::{Job, Mark, Node, NodeLock, Record};
use sstage_sys::command::poll_interval;

/// A supervisor that takes longer to stop is stuck on a volume, and can no longer publish.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// In its epilog, which copies results out.
    OnTime,
    /// Its epilog never finished. Another run may have written newer results since, so ours are kept.
    Late,
}

/// Frees all that the job holds here but for results that did not get home. It only renames:
/// the collector deletes. False if another process is ending the job, or has.
pub fn end_job(node: &Node, job: &Job, record: &Record, end: End) -> Result<bool> {
    let Some(_ending) = job.begin_ending()? else { return Ok(false) };
    let (copies, began) = (stop_copies(job)?, Instant::now());
    let limit = sstage_slurm::deadline::stage_out_limit;
    finish_early_copy(job, || {
        if end == End::OnTime { limit(&node.config).0 / 2 } else { Duration::ZERO }
    });
    match Scratch::open(&record.scratch_root, &node.config) {
        Ok(scratch) => free_scratch(node, job, &scratch, record, &copies, end, began)
            .and_then(|()| mounts::free(job, &scratch))
            .and_then(|()| scratch.drop_backup(job.id))?,
        Err(problem) if record.scratch_inode.is_some() => return Err(problem),
        Err(_) => {}
    }
    count_failure_without_copy(node, job, &copies);
    let lock = node.lock()?;
    if end == End::Late {
        forget_overlap(node, record, &lock)?;
    }
    node.forget(job, &lock).map(|()| true)
}

/// A copy counts its own failure, but a job may be refused before it has one.
fn count_failure_without_copy(node: &Node, job: &Job, copies: &[CopyDir]) {
    let has_failed = |copy: &CopyDir| {
        copy.status().is_ok_and(|status| matches!(status.state, State::Failed { .. }))
    };
    if job.time_of(Mark::StagingFailed).is_some() && !copies.iter().any(has_failed) {
        counters::count_failure(node, Phase::StageIn, &Problem::new("the job was refused"));
    }
}

/// A job whose epilog was missed may have ended long ago, so the user's others did not overlap it.
fn forget_overlap(node: &Node, missed: &Record, _: &NodeLock) -> Result<()> {
    for job in node.jobs()?.iter().filter(|job| job.id != missed.job.id) {
        let Some(job) = job.try_lock()? else { continue };
        if let Some(record) = job.record().ok().filter(|record| record.job.uid == missed.job.uid) {
            job.save(&Record { user_busy_since: record.began, ..record })?;
        }
    }
    Ok(())
}

fn stop_copies(job: &Job) -> Result<Vec<CopyDir>> {
    let (copies, began) = (CopyDir::all(job)?, Instant::now());
    while copies.iter().any(CopyDir::is_alive) && began.elapsed() < STOP_TIMEOUT {
        std::thread::sleep(poll_interval(began));
    }
    Ok(copies)
}

/// A save that is on its way home is not copied from its start again, unless that takes too long.
fn finish_early_copy(job: &Job, patience: impl FnOnce() -> Duration) {
    let Some(copy) = CopyDir::running_stage_out(job) else { return };
    let wait = |limit: Duration| {
        let began = Instant::now();
        while copy.is_alive() && began.elapsed() < limit {
            std::thread::sleep(poll_interval(began));
        }
    };
    wait(patience());
    job.mark(Mark::OutOfTime);
    wait(2 * STOP_TIMEOUT);
}

fn free_scratch(
    node: &Node,
    job: &Job,
    scratch: &Scratch,
    record: &Record,
    copies: &[CopyDir],
    end: End,
    began: Instant,
) -> Result<()> {
    scratch.discard_work(&format!("{}.", record.job.id))?;
    job_limit::lift(&scratch.root, record).unwrap_or_else(|problem| log::warn!("{problem}"));
    let run = RunInfo::of(record, Some(job));
    let Some(dir) = scratch.job_dir(record) else {
        if record.scratch_inode.is_some() && end == End::OnTime {
            let gone = Problem::new(format!(
                "{} was moved or replaced, so nothing was copied out or freed",
                shown(&record.scratch_path())
            ));
            log::warn!("{gone}");
            if record.log.is_some() {
                run.log().tell(&gone.hint("leave $SSTAGE_DIR itself in place").as_error());
            }
        }
        if end == End::OnTime && record.job.several_nodes {
            report_no_results(node, &run, record, Holding::Nothing);
        }
        return Ok(());
    };
    let mounts = Mounts::of(&dir, copies);
    // Links among the results may lead into cached data, so it stays unless it would be copied too.
    let is_copied = |place: &ScratchPath| record.outputs.iter().any(|out| out.may_overlap(place));
    if mounts.places().any(is_copied) {
        mounts.hide()?;
    }
    let unfinished = match end {
        End::OnTime => {
            let is_whole = record.outputs.iter().any(|output| output.source.is_top());
            let holding = match is_whole || kept::holds_anything(&dir, record) {
                true => Holding::Files { job, scratch, dir: &dir.path, began },
                false => Holding::Nothing,
            };
            results::copy_out(node, &run, &record.outputs, holding)
        }
        End::Late => (!record.outputs.is_empty()).then(|| {
            let reason = Problem::new("the job's epilog did not copy its results out");
            Unfinished::all(&record.outputs, reason)
        }),
    };
    mounts.hide()?;
    let unfinished = match unfinished {
        // Its steps may have named results that are now forgotten, so none counts as known.
        unfinished if record.rebuilt => {
            let damaged = Problem::new("the job's record on this node was damaged");
            Some(Unfinished::all(&[], unfinished.map_or(damaged, |known| known.reason)))
        }
        unfinished => unfinished,
    };
    if let Some(Unfinished { reason, .. }) = &unfinished {
        counters::count_failure(node, Phase::StageOut, reason);
    }
    match unfinished {
        Some(unfinished) if kept::holds_anything(&dir, record) => {
            let kept = Kept::keep(node, scratch, &run, unfinished)?;
            inputs::free_later(scratch, &dir, record, &run.staged)
                .unwrap_or_else(|problem| log::warn!("{problem}"));
            reminder::tell(node, &kept);
            return Ok(());
        }
        Some(Unfinished { reason, .. }) if !record.outputs.is_empty() => {
            run.log().tell(&reason.as_warning())
        }
        _ => {}
    }
    scratch.discard(&scratch.root, record.job.id.to_string())
}

/// Lets the job's other nodes know that this one has no directory, and so no SRC.
pub fn report_no_results(node: &Node, run: &RunInfo, record: &Record, holding: Holding) {
    if let Some(unfinished) = results::copy_out(node, run, &record.outputs, holding) {
        run.log().tell(&unfinished.reason.as_warning());
    }
}
