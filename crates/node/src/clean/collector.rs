//! The detached process that a prolog or epilog leaves behind to do the slow part of cleaning up.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::eviction::evict_while_jobs_write;
use super::leftovers::{Asking, collect, find};
use super::reminder::remind_later;
use super::tmp::Sweep;
use crate::Scratch;
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_base::stored;
use sstage_state::Node;
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

#[derive(Serialize, Deserialize)]
pub struct Collector {
    node: Node,
    #[serde(with = "stored::path")]
    root: PathBuf,
    /// With whether it has more to gather.
    sweep: Option<(Sweep, bool)>,
}

/// Finishes `sweep`, then frees what earlier jobs left under `root`. It returns at once.
pub fn collect_later(node: &Node, root: &Path, sweep: Option<(Sweep, bool)>) -> Result<()> {
    spawn::detach(&Collector { node: node.clone(), root: root.into(), sweep }).map(drop)
}

/// Whether the node holds anything but `job`. When that cannot be told, it does.
pub fn holds_more_than(job: JobId, node: &Node) -> bool {
    let is_alone = || -> Result<bool> {
        let scratch = Scratch::existing(&node.config.scratch.root, &node.config)?;
        Ok(node.jobs()?.iter().all(|other| other.id == job)
            && scratch.map_or(Ok(true), |scratch| scratch.holds_only(job))?)
    };
    !is_alone().unwrap_or(false)
}

impl Program for Collector {
    fn main(self, _: Channel) -> Result<()> {
        let Self { node, root, sweep } = &self;
        let warn = |problem: Problem| log::warn!("{problem}");
        if let Some((sweep, more)) = sweep {
            sweep.finish(node, *more).unwrap_or_else(warn);
        }
        let scratch = Scratch::existing(root, &node.config).ok().flatten();
        // This comes before the controller is asked anything, as that may take long.
        if let Some(scratch) = scratch.as_ref().filter(|scratch| scratch.has_trash()) {
            scratch.start_emptying_trash().map(drop).unwrap_or_else(warn);
        }
        let problems = collect_in_turn(node, scratch.as_ref());
        problems.unwrap_or_else(|problem| vec![problem]).into_iter().for_each(warn);
        let Some(scratch) = scratch else { return Ok(()) };
        remind_later(node, &scratch).unwrap_or_else(warn);
        evict_while_jobs_write(node, &scratch)
    }
}

/// Only one process collects at a time, and only one waits behind it. Any further one can leave,
/// since the one that waits will see all that it would have.
fn collect_in_turn(node: &Node, scratch: Option<&Scratch>) -> Result<Vec<Problem>> {
    let Some(next) = node.state.try_lock("next-collector")? else { return Ok(Vec::new()) };
    let _turn = node.state.queue_for_lock("collector")?;
    drop(next);
    let (leftovers, mut problems) = find(node, scratch, Asking::Sparingly)?;
    problems.extend(collect(node, scratch, &leftovers));
    Ok(problems)
}
