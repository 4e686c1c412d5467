//! Waits until all nodes have their data, by running one short step on each. Its tasks wait for
//! the data like any other task.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::{self, Format};
use sstage_site::request::{JobNames, Request};
use sstage_sys::command;

use crate::{carry, slurm};

const OPTIONS: &str = "--overlap --ntasks-per-node=1 --cpus-per-task=1 --mem=0 --gres=none --mpi=none \
    --chdir=/ --kill-on-bad-exit=1 --wait=0 --quiet --disable-status --job-name=sstage";

/// The step's SSTAGE_DIR. The plugin of every release replaces it, or unsets it where sstage is
/// switched off, so a task that still has it runs on a node without the plugin.
const UNTOUCHED: &str = "untouched";
/// A task that fails waits first, since srun drops the output that is on its way when it kills a step.
const REPORT: &str = r#"case $SSTAGE_DIR in
    "") echo "off $SLURMD_NODENAME" ;;
    "$0") echo "absent $SLURMD_NODENAME"; sleep 1; exit 1 ;;
esac"#;
const MOST_NODES_NAMED: usize = 8;

#[derive(Clone, Copy)]
pub enum Nodes {
    All(u32),
    OfStep { step: u32, count: u32 },
}

pub struct Barrier {
    request: Request,
    job: JobId,
    nodes: Nodes,
    /// The variables that tell Slurm's commands where the controller is.
    environment: Vec<(&'static str, OsString)>,
    /// The file that lists the barriers passed.
    list: Option<PathBuf>,
}

impl Barrier {
    /// `variable` reads the job's environment. Nothing else is touched until [`Barrier::pass`].
    pub fn if_needed(
        mut request: Request,
        job: JobId,
        nodes: Nodes,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Option<Self> {
        let (Nodes::All(count) | Nodes::OfStep { count, .. }) = nodes;
        // Slurm refuses such a step in a heterogeneous job, whose nodes each wait for themselves.
        if count < 2
            || request.stage.is_empty()
            || variable(carry::IS_BARRIER).or(variable("SLURM_HET_SIZE")).is_some()
        {
            return None;
        }
        request.names.get_or_insert_with(|| JobNames::from_env(&variable));
        let environment = ["SLURM_CONF", "SLURM_WORKING_CLUSTER"]
            .into_iter()
            .filter_map(|name| Some((name, variable(name)?)))
            .collect();
        Some(Self {
            request,
            job,
            nodes,
            environment,
            list: variable(carry::PASSED).map(PathBuf::from),
        })
    }

    pub fn pass(self) -> Result<()> {
        // The path holds salloc's process id, which on another machine may be another program's.
        let is_list = |path: &&PathBuf| {
            !path.starts_with("/proc")
                || path.read_link().is_ok_and(|file| {
                    file.as_os_str().as_encoded_bytes().starts_with(b"/memfd:sstage")
                })
        };
        let list = self.list.as_ref().filter(is_list);
        let passed = list.and_then(|list| std::fs::read_to_string(list).ok()).unwrap_or_default();
        if passed.contains(&self.line(None)) {
            return Ok(());
        }
        let (count, node_list) = match self.nodes {
            Nodes::All(count) => (count, None),
            Nodes::OfStep { step, count } => (count, Some(self.nodes_of(step)?)),
        };
        let line = self.line(node_list.as_deref());
        if passed.contains(&line) {
            return Ok(());
        }

        let mut srun = self.slurm_command("srun");
        srun.env(carry::REQUEST, self.request.encode()).env(carry::IS_BARRIER, "1");
        srun.args([
            format!("--jobid={}", self.job),
            format!("--nodes={count}"),
            format!("--ntasks={count}"),
        ]);
        srun.args(node_list.map(|list| format!("--nodelist={list}")))
            .args(OPTIONS.split_whitespace());
        srun.args(["/bin/sh", "-c", REPORT, UNTOUCHED]).env("SSTAGE_DIR", UNTOUCHED);
        judge(&srun.stdin(Stdio::null()).stderr(Stdio::inherit()).output().doing("run srun")?)?;
        // Without the line, the next step only passes the barrier again.
        if let Some(mut list) =
            list.and_then(|list| File::options().append(true).create(true).open(list).ok())
        {
            let _ = list.write_all(line.as_bytes());
        }
        Ok(())
    }

    fn line(&self, node_list: Option<&str>) -> String {
        let mut hasher = DefaultHasher::new();
        (self.job, stored::json(&self.request.stage), node_list).hash(&mut hasher);
        format!("{:016x}\n", hasher.finish())
    }

    /// SPANK gives only their number, and the variables name all the job's.
    fn nodes_of(&self, step: u32) -> Result<String> {
        // Unlike squeue, scontrol asks the controller about this job alone.
        let step = format!("{}.{step}", self.job);
        let answer = self.ask("scontrol", &["--all", "--oneliner", "show", "step", &step])?;
        let mut records: Vec<_> = answer.lines().filter(|l| l.starts_with("StepId=")).collect();
        // One task of an array has the array's own id, which also selects the other tasks' steps.
        if records.len() > 1 {
            let job = format!("--jobs={}", self.job);
            let tasks = self.ask("squeue", &["--noheader", "--array", "--format=%A %i", &job])?;
            let own = tasks.lines().find_map(|line| line.strip_prefix(&format!("{} ", self.job)));
            records.retain(|line| own.is_some_and(|id| line.starts_with(&format!("StepId={id}."))));
        }
        let mut fields = records.iter().flat_map(|record| record.split(' '));
        fields.find_map(|field| field.strip_prefix("NodeList=")).map(str::to_owned).ok_or_else(
            || {
                Problem::new(format!("scontrol did not name the nodes of step {step}"))
                    .hint("run the step again")
            },
        )
    }

    fn ask(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let limit = Duration::from_secs(120);
        let answer = command::run(self.slurm_command(program).args(arguments), b"", limit)?;
        Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
    }

    /// With the job's environment, srun would start the job's container on every node.
    fn slurm_command(&self, name: &str) -> Command {
        // This process is Slurm's `bin/srun` or `sbin/slurmstepd`.
        let program = std::env::current_exe().unwrap_or_default();
        let mut command = command::clean(
            program.ancestors().nth(2).unwrap_or("/usr".as_ref()).join("bin").join(name),
        );
        command.envs(self.environment.clone());
        command
    }
}

fn judge(step: &Output) -> Result<()> {
    let reports = String::from_utf8_lossy(&step.stdout);
    let nodes = |report: &str| {
        let mut names: Vec<_> = reports.lines().filter_map(|l| l.strip_prefix(report)).collect();
        names.sort_unstable();
        let more = if names.len() > MOST_NODES_NAMED { " and others" } else { "" };
        names.truncate(MOST_NODES_NAMED);
        (!names.is_empty()).then(|| format!("{}{more}", shown(&names.join(", "))))
    };
    if let Some(nodes) = nodes("absent ") {
        let cause = format!("the sstage plugin is not loaded on {nodes}, so nothing was started");
        return Err(Problem::new(cause)
            .hint("an admin must run `sstage doctor` there; until then, avoid it with --exclude"));
    }
    if !step.status.success() {
        return Err(Problem::new("not every node got the job's data, so nothing was started"));
    }
    if let Some(nodes) = nodes("off ") {
        let cause = format!("sstage is switched off on {nodes}, and staged nothing there");
        slurm::say(&Problem::new(cause).as_warning());
    }
    Ok(())
}

/// A list of barriers for salloc's shell, which has no scratch. It lives as long as salloc.
pub fn list_in_memory() -> Option<String> {
    command::memory_file()
        .ok()
        .map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()))
}
