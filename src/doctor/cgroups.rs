//! Whether detached work can leave Slurm's cgroups, and whether a RAM scratch is charged to jobs.

use std::process::Stdio;

use nix::unistd::geteuid;

use super::slurm::Slurm;
use super::{Finding, Site};
use sstage_base::message::{Context, Result};
use sstage_node::Scratch;
use sstage_sys::{cgroup, command};

const CHECK: &str = "cgroups";

pub fn check(site: &Site, slurm: &Slurm) -> Vec<Finding> {
    [Some(own_scope(slurm)), ram_scratch(site, slurm)].into_iter().flatten().collect()
}

fn own_scope(slurm: &Slurm) -> Finding {
    if !cgroup::has_systemd() {
        return match slurm.value("ProctrackType") {
            Some("proctrack/cgroup") => Finding::warning(
                CHECK,
                "without systemd, a copy that a step starts stays in its cgroup, where it can drain the node when the job is cancelled",
                "run slurmd under systemd, or raise UnkillableStepTimeout above the longest copy",
            ),
            _ => Finding::ok(CHECK, "there is no systemd, and Slurm tracks no job by cgroups"),
        };
    }
    if !geteuid().is_root() {
        return Finding::warning(
            CHECK,
            "only root can ask systemd for a scope",
            "run this as root",
        );
    }
    match try_scope() {
        Ok(()) => Finding::ok(CHECK, format!("detached work runs in {}", cgroup::SLICE)),
        Err(problem) => Finding::fault(
            CHECK,
            format!("detached work stays in Slurm's cgroups: {problem}"),
            "see that dbus runs, and that root may call systemd with busctl",
        ),
    }
}

/// The scope ends with its one process, which ends with its input.
fn try_scope() -> Result<()> {
    let mut process = command::clean("cat").stdin(Stdio::piped()).spawn().doing("run cat")?;
    let moved = cgroup::move_to_own_scope(process.id());
    process.wait().doing("wait for cat").and(moved)
}

fn ram_scratch(site: &Site, slurm: &Slurm) -> Option<Finding> {
    let is_ram = Scratch::inspect(&site.config.scratch.root, &site.config).unwrap_or(false);
    let has_cgroups = slurm.value("TaskPlugin").is_some_and(|plugins| plugins.contains("cgroup"));
    (is_ram && !has_cgroups).then(|| {
        Finding::warning(
            CHECK,
            "scratch is RAM, and without task/cgroup what is staged there is charged to no job",
            "add task/cgroup to TaskPlugin, or keep the RAM disk's size from Slurm with MemSpecLimit",
        )
    })
}
