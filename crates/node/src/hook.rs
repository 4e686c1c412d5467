//! What the helpers do when Slurm calls them. Whatever happens they exit with success, since a
//! prolog or epilog that fails drains the node.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Scratch;
use crate::clean::{self, Asking};
use sstage_base::message::{Problem, Result};
use sstage_site::request::{HOOK_VARIABLE, Request};
use sstage_slurm::JobInfo;
use sstage_state::Node;
use sstage_sys::logging;

pub fn never_fail(hook: fn() -> Result<()>) {
    sstage_sys::process::start_clean();
    logging::init();
    if let Ok(Err(problem)) = std::panic::catch_unwind(hook) {
        log::error!("{problem}");
    }
}

pub fn job_info() -> Result<JobInfo> {
    JobInfo::from_env(|name| std::env::var_os(name)).inspect(|job| logging::about(job.id, job.uid))
}

/// A request that cannot be read is logged here, and fails the job's tasks, which get it too.
pub fn request() -> Request {
    let text = std::env::var_os(HOOK_VARIABLE);
    let received = text.map(|text| Request::receive(text.as_bytes()));
    received
        .and_then(|request| request.inspect_err(|problem| log::warn!("{problem}")).ok())
        .unwrap_or_default()
}

/// Runs `first`, then frees what earlier jobs left under `root`, all in a detached process.
pub fn tidy_later(node: &Node, root: &Path, first: impl FnOnce() -> Result<()>) -> Result<()> {
    sstage_sys::detach(&[node.state.as_fd()], || {
        let mut problems = Vec::from_iter(first().err());
        let scratch = Scratch::existing(root, &node.config).ok().flatten();
        // Before the controller is asked anything, as that may take long.
        problems.extend(
            scratch
                .as_ref()
                .filter(|scratch| scratch.has_trash())
                .and_then(|scratch| scratch.start_emptying_trash().err()),
        );
        problems.extend(
            collect_in_turn(node, scratch.as_ref()).unwrap_or_else(|problem| vec![problem]),
        );
        problems.iter().for_each(|problem| log::warn!("{problem}"));
        let watched =
            scratch.map_or(Ok(()), |scratch| clean::evict_while_jobs_write(node, &scratch));
        watched.unwrap_or_else(|problem| log::warn!("{problem}"));
    })
}

/// One collects and one waits to go next, which serves all who come meanwhile.
fn collect_in_turn(node: &Node, scratch: Option<&Scratch>) -> Result<Vec<Problem>> {
    let Some(next) = node.state.try_lock("next-collector")? else { return Ok(Vec::new()) };
    let _turn = node.state.queue_for_lock("collector")?;
    drop(next);
    let (leftovers, mut problems) = clean::find(node, scratch, Asking::Sparingly)?;
    problems.extend(clean::collect(node, scratch, &leftovers));
    Ok(problems)
}
