//! The end of a job on a node: results go home, scratch is freed, and `/tmp` is swept.

mod deadline;
mod kept;
mod leftovers;
mod results;
mod tmp;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::cache;
use crate::message::{Problem, Result, shown};
use crate::node::{Job, Node, Record, Scratch, absent_is_none};
use crate::stage::{CopyDir, State, Status};
use crate::sys::command::patience;
pub use kept::Kept;
#[cfg(test)]
pub use kept::Note;
pub use leftovers::{Patience, collect, find};
pub use tmp::Sweep;

/// Held by whoever ends the job.
const ENDING: &str = "end.lock";
/// A supervisor that takes longer to stop is stuck on a volume, and can no longer publish.
const STOP_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// In its epilog, which copies results out.
    OnTime,
    /// Its epilog never finished. Another run may have written newer results since, so ours are kept.
    Late,
}

/// Frees all that the job holds here but for results that did not get home. It only renames:
/// [`collect`] deletes. False if another process is ending the job, or has.
pub fn end_job(node: &Node, job: &Job, record: &Record, end: End) -> Result<bool> {
    let Some(_ending) = absent_is_none(job.dir.try_lock(ENDING))?.flatten() else {
        return Ok(false);
    };
    job.mark_ending()?;
    let statuses = stop_copies(job)?;
    match Scratch::open(&record.scratch_root, &node.config) {
        Ok(scratch) => free_scratch(node, &scratch, record, &statuses, end)
            .and_then(|()| scratch.drop_backup(job.id))?,
        Err(problem) if record.scratch_inode.is_some() => return Err(problem),
        Err(_) => {}
    }
    let _lock = node.lock()?;
    if end == End::Late {
        tmp::forget_overlap(node, record)?;
    }
    node.forget(job).map(|()| true)
}

fn stop_copies(job: &Job) -> Result<Vec<Status>> {
    let (copies, began) = (CopyDir::all(job)?, Instant::now());
    while copies.iter().any(CopyDir::is_alive) && began.elapsed() < STOP_PATIENCE {
        std::thread::sleep(patience(began));
    }
    Ok(copies.iter().filter_map(|copy| copy.status().ok()).collect())
}

fn free_scratch(
    node: &Node,
    scratch: &Scratch,
    record: &Record,
    statuses: &[Status],
    end: End,
) -> Result<()> {
    scratch.discard_work(&format!("{}.", record.job.id))?;
    let Some(dir) = scratch.job_dir(record) else {
        if record.scratch_inode.is_some() && end == End::OnTime {
            let gone = Problem::new(format!(
                "{} was moved or replaced, so nothing was copied out or freed",
                shown(&record.scratch_path())
            ));
            log::warn!("{gone}");
            results::tell_user(record, &gone.hint("leave $SSTAGE_DIR itself in place").as_error());
        }
        return Ok(());
    };
    let ready = || {
        statuses.iter().filter_map(|status| match &status.state {
            State::Ready { summary } => Some((status, summary)),
            _ => None,
        })
    };
    cache::hide(&dir, &ready().flat_map(|(_, summary)| summary.views.clone()).collect::<Vec<_>>())?;

    let doubt = match end {
        End::OnTime => results::copy_out(node, record).err(),
        End::Late => (!record.outputs.is_empty())
            .then(|| Problem::new("the job's epilog did not copy its results out")),
    };
    let doubt = doubt.or_else(|| {
        record.rebuilt.then(|| Problem::new("the job's record on this node was damaged"))
    });
    if let Some(reason) = doubt {
        let inputs =
            ready().flat_map(|(status, _)| &status.items).filter(|item| !item.lands_inside());
        kept::set_inputs_aside(scratch, dir.as_fd(), record, inputs.map(|item| &item.dest));
        if kept::holds_anything(&dir, record) {
            let kept = Kept::keep(node, scratch, record, reason.clone())?;
            results::tell_user(record, &kept.problem().as_error());
            return Ok(());
        }
        if !record.outputs.is_empty() {
            results::tell_user(record, &reason.as_warning());
        }
    }
    scratch.discard(&scratch.root, record.job.id.to_string())
}
