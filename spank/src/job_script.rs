//! The prolog and epilog hooks, which only run the helpers.

use std::process::Stdio;
use std::time::Duration;

use slurm_spank::SpankHandle;
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::request::HOOK_VARIABLE;
use sstage_slurm::deadline::EPILOG_MARGIN;
use sstage_sys::command;

use crate::slurm::{self, failed};

pub fn prolog(spank: &SpankHandle) -> Result<()> {
    run_helper(spank, "prolog", Duration::from_secs(10))
}

pub fn epilog(spank: &SpankHandle) -> Result<()> {
    let stage_out = sstage_state::usable_config().scratch.stage_out_timeout;
    run_helper(spank, "epilog", stage_out.0 + EPILOG_MARGIN)
}

/// The helper gets what it would as `Prolog=` or `Epilog=`.
fn run_helper(spank: &SpankHandle, name: &str, limit: Duration) -> Result<()> {
    let (job, uid) = (spank.job_id().map_err(failed)?, spank.job_uid().map_err(failed)?);
    sstage_sys::logging::about(JobId(job), uid);
    let path = slurm::installed().helper(name);
    let mut helper = command::clean(&path);
    let request = HOOK_VARIABLE;
    helper
        .envs(std::env::vars_os().filter(|(name, _)| {
            name.as_encoded_bytes().starts_with(b"SLURM") || *name == *request
        }));
    helper.env("SLURM_JOB_ID", job.to_string()).env("SLURM_JOB_UID", uid.to_string());
    helper.env("SLURM_JOB_GID", spank.job_gid().map_err(failed)?.to_string());
    let mut child = command::silenced(helper.stdin(Stdio::null())).spawn().on("run", &path)?;
    match command::wait_or_kill(&mut child, limit).on("wait for", &path)? {
        Some(status) if status.success() => Ok(()),
        _ => Err(Problem::new(format!("the {name} helper did not finish"))),
    }
}
