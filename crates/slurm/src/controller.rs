//! What the controller says of one job. Nodes ask only when nothing else can tell them.

use std::time::Duration;

use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_site::request::JobNames;
use sstage_sys::command;

pub struct QueuedJob {
    pub state: String,
    /// A host list. While the job is COMPLETING it has only the nodes that have yet to finish.
    pub nodes: String,
    pub restarts: u32,
    pub names: JobNames,
}

/// `None` if the controller has forgotten the job.
pub fn look_up(config: &Config, id: u32, timeout: Duration) -> Result<Option<QueuedJob>> {
    let mut squeue = config.slurm_command("squeue");
    squeue
        .args(["--noheader", "--all", "--states=all"])
        .arg("--Format=JobID:|,State:|,NodeList:|,RestartCnt:|,ArrayJobID:|,ArrayTaskID:|,Name:")
        .arg(format!("--jobs={id}"));
    let answer = command::run(&mut squeue, b"", timeout)?;
    let (listing, complaint) =
        (String::from_utf8_lossy(&answer.stdout), String::from_utf8_lossy(&answer.stderr));
    if complaint.contains("Invalid job id specified") {
        return Ok(None);
    }
    let failed = |why: &str| {
        Problem::new(format!("squeue failed: {why}")).hint("try again when the controller answers")
    };
    if !answer.status.success() {
        return Err(failed(complaint.trim()));
    }
    // The id of an array or a heterogeneous job also lists its other parts.
    let prefix = format!("{id}|");
    let own = listing.lines().find_map(|line| parse(line.strip_prefix(&prefix)?));
    own.map(Some).ok_or_else(|| failed("it did not list the job"))
}

fn parse(line: &str) -> Option<QueuedJob> {
    let [state, nodes, restarts, array_job, array_task, name] =
        line.splitn(6, '|').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let array_task = array_task.parse().ok();
    let names = JobNames { name: name.into(), array_job: array_job.parse().ok(), array_task };
    Some(QueuedJob {
        state: state.into(),
        nodes: nodes.into(),
        restarts: restarts.parse().ok()?,
        names,
    })
}
