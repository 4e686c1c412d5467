//! The worker epilog: ends the job on this node, and leaves the deleting to a detached process.

use std::time::{Duration, Instant};

use crate::clean::{self, End, Sweep};
use crate::message::Result;
use crate::node::Node;
use crate::sys;

/// The time that an epilog may take beside copying results out.
pub const MARGIN: Duration = Duration::from_secs(20);

pub fn run() -> Result<()> {
    let slurms_deadline = clean::epilog_limit().map(|limit| Instant::now() + limit);
    // What is cut short is left to the collector, which keeps results.
    let give_up_after = |ours: Duration| {
        let theirs = slurms_deadline.map(|end| end.saturating_duration_since(Instant::now()));
        sys::process::succeed_after(theirs.map_or(ours, |theirs| theirs.min(ours)));
    };
    give_up_after(MARGIN);
    let arrival = super::arrival()?;
    let node = Node::for_hook()?;
    let Some(job) = node.job(arrival.id)? else { return Ok(()) };
    let mut record = node.record_or_rebuild(&job, Some(&arrival))?;
    // A prolog that a step started had that step's request. This is the job's.
    if record.job.uid == arrival.uid {
        job.note(&mut record, &super::request()).unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    if !record.outputs.is_empty() {
        give_up_after(node.config.scratch.stage_out_timeout.0 + MARGIN);
    }
    let ended = clean::end_job(&node, &job, &record, End::OnTime);

    let sweep = Sweep::after(&node, &record)?;
    let more = sweep.as_ref().map_or(Ok(false), Sweep::gather);
    let finish_sweep = || sweep.as_ref().map_or(Ok(()), |sweep| sweep.finish(more?));
    super::tidy_later(&node, &record.scratch_root, finish_sweep).and(ended.map(drop))
}
