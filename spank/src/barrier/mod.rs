//! Waits until all nodes have their data, by running one short step on each. Its tasks wait for
//! the data like any other task, and meanwhile send `reports`.

pub mod reports;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, SendError};
use std::time::Duration;

use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::{self, Format};
use sstage_site::request::{JobNames, Request, TMP_DIR};
use sstage_site::url_access::Variables;
use sstage_sys::channel::Channel;
use sstage_sys::command;

use crate::{carry, slurm};
use reports::Reports;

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
/// The value of [`carry::IS_BARRIER`] from a barrier that answers reports. The first release's was 1.
pub const GATHERS: &str = "gathers";
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(120);

/// A credential lives for 120 s by default.
const WAIT_BEFORE_LAUNCH: Duration = Duration::from_secs(10);
const LET_GO: &str =
    r#"[ -z "$SSTAGE_DIR" ] || { mkdir -p "$SSTAGE_DIR/${0%/*}" && : >"$SSTAGE_DIR/$0"; }"#;

/// How many nodes, and which unless they are all the job's.
type NodeList = (u32, Option<String>);

/// Its path in the job's scratch.
pub fn go_file(step: u32) -> String {
    format!("{TMP_DIR}/.sstage-go-{step}")
}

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
    /// Those that the nodes need to reach the sources that are URLs.
    url_variables: Variables,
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
            || !request.needs_all_nodes()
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
            url_variables: request.url_variables(&variable),
            request,
            job,
            nodes,
            environment,
            list: variable(carry::PASSED).map(PathBuf::from),
        })
    }

    pub fn pass(self) -> Result<()> {
        self.pass_or_skip().map(drop)
    }

    /// For srun, whose `step` Slurm has made already. Its credential would expire during a long
    /// wait, so then this returns false, and the step's tasks must wait for their [`go_file`].
    pub fn pass_soon(self, step: u32) -> Result<bool> {
        let (passed, heard) = mpsc::sync_channel(0);
        let pass = move || {
            let Err(SendError(outcome)) = passed.send(self.pass_or_skip()) else { return };
            if let Err(problem) = outcome.and_then(|step_on_each| self.let_go(step, step_on_each)) {
                slurm::say(&problem.as_error());
                let _ = self.ask("scancel", &[&format!("{}.{step}", self.job)]);
            }
        };
        std::thread::Builder::new().spawn(pass).doing("start a thread")?;
        heard.recv_timeout(WAIT_BEFORE_LAUNCH).map_or(Ok(false), |outcome| outcome.map(|_| true))
    }

    fn let_go(&self, step: u32, (count, node_list): NodeList) -> Result<()> {
        let mut srun = self.on_each(count, node_list.as_deref());
        srun.env(carry::IS_BARRIER, "1").stdin(Stdio::null()).args([
            "/bin/sh",
            "-c",
            LET_GO,
            &go_file(step),
        ]);
        match srun.status().doing("run srun")?.success() {
            true => Ok(()),
            false => {
                Err(Problem::new("the nodes have their data, but their tasks could not be told")
                    .hint("run the step again"))
            }
        }
    }

    fn on_each(&self, count: u32, node_list: Option<&str>) -> Command {
        let mut srun = self.slurm_command("srun");
        srun.args([
            format!("--jobid={}", self.job),
            format!("--nodes={count}"),
            format!("--ntasks={count}"),
        ]);
        srun.args(node_list.map(|list| format!("--nodelist={list}")))
            .args(OPTIONS.split_whitespace());
        srun
    }

    fn pass_or_skip(&self) -> Result<NodeList> {
        // The path holds salloc's process id, which on another machine may be another program's.
        let is_list = |path: &&PathBuf| {
            !path.starts_with("/proc")
                || path.read_link().is_ok_and(|file| {
                    file.as_os_str().as_encoded_bytes().starts_with(b"/memfd:sstage")
                })
        };
        let list = self.list.as_ref().filter(is_list);
        let passed = list.and_then(|list| std::fs::read_to_string(list).ok()).unwrap_or_default();
        let (count, node_list) = match self.nodes {
            Nodes::OfStep { step, count } if !passed.contains(&self.line(None)) => {
                (count, Some(self.nodes_of(step)?))
            }
            Nodes::All(count) | Nodes::OfStep { count, .. } => (count, None),
        };
        let line = self.line(node_list.as_deref());
        if passed.contains(&line) {
            return Ok((count, node_list));
        }

        let mut srun = self.on_each(count, node_list.as_deref());
        srun.env(carry::REQUEST, self.request.encode()).env(carry::IS_BARRIER, GATHERS);
        srun.envs(&self.url_variables);
        srun.args(["/bin/sh", "-c", REPORT, UNTOUCHED]).env("SSTAGE_DIR", UNTOUCHED);
        self.run(srun, count)?;
        // Without the line, the next step only passes the barrier again.
        if let Some(mut list) =
            list.and_then(|list| File::options().append(true).create(true).open(list).ok())
        {
            let _ = list.write_all(line.as_bytes());
        }
        Ok((count, node_list))
    }

    fn run(&self, mut srun: Command, count: u32) -> Result<()> {
        let (input, its_input) = UnixStream::pair().doing("make a socket pair")?;
        let (output, its_output) = UnixStream::pair().doing("make a socket pair")?;
        srun.stdin(OwnedFd::from(its_input)).stdout(OwnedFd::from(its_output));
        let mut step = srun.spawn().doing("run srun")?;
        drop(srun);
        // It has no timeout, since srun reads nothing until the last node's prolog is over.
        let input = Channel::from(OwnedFd::from(input));
        let reports =
            Reports::gather(count as usize, output, &input, |nodes| self.addresses(nodes));
        drop(input);
        let status = step.wait().doing("wait for srun")?;
        judge(&reports.doing("hear from srun")?, status)
    }

    /// One request for all. A node that the controller does not show is reached by its name.
    fn addresses(&self, nodes: &[&str]) -> BTreeMap<String, IpAddr> {
        let shown = self
            .ask("scontrol", &["--all", "--oneliner", "show", "node", &nodes.join(",")])
            .unwrap_or_default();
        let field =
            |record, key: &str| str::split(record, ' ').find_map(|field| field.strip_prefix(key));
        let hosts: BTreeMap<_, _> = shown
            .lines()
            .filter_map(|record| field(record, "NodeName=").zip(field(record, "NodeAddr=")))
            .collect();
        let resolve = |node: &&str| {
            let found = (*hosts.get(node).unwrap_or(node), 0).to_socket_addrs().ok()?;
            Some((node.to_string(), found.map(|address| address.ip()).min()?))
        };
        nodes.iter().filter_map(resolve).collect()
    }

    fn line(&self, node_list: Option<&str>) -> String {
        let live: Vec<_> =
            self.request.out.iter().filter(|entry| entry.resume || entry.live).collect();
        let mut hasher = DefaultHasher::new();
        (self.job, stored::json(&(&self.request.stage, live)), node_list).hash(&mut hasher);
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
        let answer =
            command::run(self.slurm_command(program).args(arguments), b"", CONTROLLER_TIMEOUT)?;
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

fn judge(reports: &Reports, status: ExitStatus) -> Result<()> {
    reports.failures().iter().for_each(|problem| slurm::say(&problem.as_error()));
    if let Some(nodes) = reports.nodes_that_said("absent ") {
        let cause = format!("the sstage plugin is not loaded on {nodes}, so nothing was started");
        return Err(Problem::new(cause)
            .hint("an admin must run `sstage doctor` there; until then, avoid it with --exclude"));
    }
    if !status.success() {
        return Err(Problem::new("not every node got the job's data, so nothing was started"));
    }
    if !reports.do_shares_fit() {
        return Err(Problem::new(
            "a source changed while the nodes divided it, so their shares do not fit together",
        )
        .hint("wait until nothing writes to it, and submit the job again"));
    }
    if let Some(nodes) = reports.nodes_that_said("off ") {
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
