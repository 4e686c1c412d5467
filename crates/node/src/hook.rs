//! What the helpers do when Slurm calls them. Whatever happens they exit with success, since a
//! prolog or epilog that fails drains the node.

use std::os::unix::ffi::OsStrExt;

use sstage_base::message::Result;
use sstage_site::request::{HOOK_VARIABLE, Request};
use sstage_slurm::JobInfo;
use sstage_sys::logging;

pub fn never_fail(hook: fn() -> Result<()>) {
    sstage_sys::spawn::run_if_child(&[
        crate::stage::PROGRAMS,
        crate::clean::PROGRAMS,
        crate::sync::PROGRAMS,
        crate::metrics::PROGRAMS,
    ]);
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
