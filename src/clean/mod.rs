//! The end of a job on a node: results go home, scratch is freed, and `/tmp` is swept.

mod deadline;
mod inputs;
mod kept;
mod leftovers;
mod results;
mod tmp;

use std::time::{Duration, Instant};

use crate::cache::{self, View};
use crate::message::{Problem, Result, shown};
use crate::node::{Job, Node, Record, Scratch, absent_is_none};
use crate::stage::{CopyDir, State};
use crate::sys::command::poll_interval;
pub use deadline::epilog_limit;
use inputs::Input;
pub use kept::Kept;
#[cfg(test)]
pub use kept::Note;
pub use leftovers::{Asking, collect, find};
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
    let copies = stop_copies(job)?;
    match Scratch::open(&record.scratch_root, &node.config) {
        Ok(scratch) => free_scratch(node, &scratch, record, &copies, end)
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

fn stop_copies(job: &Job) -> Result<Vec<CopyDir>> {
    let (copies, began) = (CopyDir::all(job)?, Instant::now());
    while copies.iter().any(CopyDir::is_alive) && began.elapsed() < STOP_PATIENCE {
        std::thread::sleep(poll_interval(began));
    }
    Ok(copies)
}

fn free_scratch(
    node: &Node,
    scratch: &Scratch,
    record: &Record,
    copies: &[CopyDir],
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
    let views = cached_views(copies);
    // Links among the results may lead into cached data, so it stays unless it would be copied too.
    let is_copied = |view: &View| record.outputs.iter().any(|out| out.source.overlaps(&view.dest));
    if views.iter().any(is_copied) {
        cache::hide(&dir, &views)?;
    }
    let doubt = match end {
        End::OnTime => results::copy_out(node, record).err(),
        End::Late => (!record.outputs.is_empty())
            .then(|| Problem::new("the job's epilog did not copy its results out")),
    };
    cache::hide(&dir, &views)?;
    let doubt = doubt.or_else(|| {
        record.rebuilt.then(|| Problem::new("the job's record on this node was damaged"))
    });
    if let Some(reason) = doubt {
        if kept::holds_anything(&dir, record) {
            let kept = Kept::keep(node, scratch, record, reason.clone())?;
            inputs::free_later(scratch, &kept.path, &Input::all(copies, record))
                .unwrap_or_else(|problem| log::warn!("{problem}"));
            results::tell_user(record, &kept.problem().as_error());
            return Ok(());
        }
        if !record.outputs.is_empty() {
            results::tell_user(record, &reason.as_warning());
        }
    }
    scratch.discard(&scratch.root, record.job.id.to_string())
}

fn cached_views(copies: &[CopyDir]) -> Vec<View> {
    let views = copies.iter().filter_map(|copy| match copy.status().ok()?.state {
        State::Ready { summary } => Some(summary.views),
        _ => None,
    });
    views.flatten().collect()
}
