//! `sstage sync`: brings this node's results home while the job runs.

use std::path::Path;
use std::process::ExitCode;

use super::copied::{Row, report};
use sstage_base::message::{Problem, Result, shown};
use sstage_node::sync::socket;
use sstage_slurm::short_host_name;

/// In a job: copy this node's --stage-out results out now, and exit with 1 if that fails
///
/// End a job script with it, so that the job fails if its results do not arrive. On several nodes,
/// run it on each: srun --ntasks-per-node=1 sstage sync
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Some(scratch) = std::env::var_os("SSTAGE_DIR").filter(|dir| !dir.is_empty()) else {
        return Err(Problem::new(
            "sstage sync is for a job's node, and SSTAGE_DIR is not set here",
        )
        .hint("in a job with --stage-out, run: srun --ntasks-per-node=1 sstage sync"));
    };
    if !Path::new(&scratch).is_dir() {
        return Err(Problem::new(format!("the job's scratch, {}, is not here", shown(&scratch)))
            .hint("run it on the job's node; in a container, mount $SSTAGE_DIR at the same path"));
    }
    let node = std::env::var_os("SLURMD_NODENAME").unwrap_or_else(short_host_name);
    let row = Row::new(&node, socket::ask(scratch.as_ref()));
    Ok(report(&[row], args.json, "copied"))
}
