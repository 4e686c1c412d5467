//! Slurm as the barrier: one short step on every node, whose tasks wait for the data as any do.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use sstage::message::{Context, Problem, Result};
use sstage::request::{JobNames, Request};
use sstage::stored::{self, Format};
use sstage::sys::command;

use crate::carry;

pub struct Barrier {
    srun: Command,
    /// The list of barriers passed, and this one's line in it.
    list: Option<OsString>,
    line: String,
}

impl Barrier {
    /// For `nodes` nodes of `job`: those of `node_list`, or all. `variable` reads the job's environment.
    pub fn if_needed(
        mut request: Request,
        job: u32,
        nodes: u32,
        node_list: Option<OsString>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Option<Self> {
        // Slurm refuses such a step in a heterogeneous job, whose nodes each wait for themselves.
        if nodes < 2
            || request.stage.is_empty()
            || variable(carry::IS_BARRIER).or(variable("SLURM_HET_SIZE")).is_some()
        {
            return None;
        }
        let line_for = |node_list: Option<&OsString>| {
            let mut hasher = DefaultHasher::new();
            (job, stored::json(&request.stage), node_list).hash(&mut hasher);
            format!("{:016x}", hasher.finish())
        };
        let (list, line) = (variable(carry::PASSED), line_for(node_list.as_ref()));
        // The batch step is the job's first, and is still root when it asks: it reads nothing.
        let passed = node_list
            .as_ref()
            .and(list.as_ref())
            .and_then(|list| std::fs::read_to_string(list).ok())
            .unwrap_or_default();
        if passed.contains(&line) || passed.contains(&line_for(None)) {
            return None;
        }

        request.names.get_or_insert_with(|| JobNames::from_env(&variable));
        // With the job's environment it would start the job's container on every node.
        let mut srun = command::clean(srun_path());
        for name in ["SLURM_CONF", "SLURM_WORKING_CLUSTER"] {
            srun.envs(variable(name).map(|value| (name, value)));
        }
        srun.env(carry::REQUEST, request.encode()).env(carry::IS_BARRIER, "1");
        srun.args([
            format!("--jobid={job}"),
            format!("--nodes={nodes}"),
            format!("--ntasks={nodes}"),
        ]);
        srun.args(node_list.iter().flat_map(|list| ["--nodelist".as_ref(), list.as_os_str()]));
        srun.args([
            "--overlap",
            "--ntasks-per-node=1",
            "--cpus-per-task=1",
            "--mem=0",
            "--gres=none",
            "--mpi=none",
            "--chdir=/",
        ]);
        srun.args([
            "--kill-on-bad-exit=1",
            "--wait=0",
            "--quiet",
            "--disable-status",
            "--job-name=sstage",
            "/bin/true",
        ]);
        srun.stdin(Stdio::null()).stdout(Stdio::null());
        Some(Self { srun, list, line })
    }

    pub fn pass(mut self) -> Result<()> {
        if !self.srun.status().on("run", self.srun.get_program())?.success() {
            return Err(Problem::new("not every node got the job's data, so nothing was started"));
        }
        // Without the line, the next step only passes the barrier again.
        if let Some(mut list) =
            self.list.and_then(|list| File::options().append(true).create(true).open(list).ok())
        {
            let _ = list.write_all(format!("{}\n", self.line).as_bytes());
        }
        Ok(())
    }
}

/// This process is Slurm's `bin/srun` or `sbin/slurmstepd`.
fn srun_path() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    program.ancestors().nth(2).unwrap_or("/usr".as_ref()).join("bin/srun")
}

/// A list of barriers for salloc's shell, which has no scratch. It lives as long as salloc.
pub fn list_in_memory() -> Option<String> {
    command::memory_file()
        .ok()
        .map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()))
}
