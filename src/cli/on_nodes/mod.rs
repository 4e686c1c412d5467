//! Runs an `sstage` command on other nodes. With no daemon there, Slurm is the way in: by jobs of
//! the caller's, or by a step of a job that runs.

mod nodes;
pub mod srun;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use nix::unistd::Uid;
use serde::de::DeserializeOwned;

pub use nodes::{Worker, look_up};
pub use srun::Patience;
use srun::Ran;
use sstage_base::message::{Problem, Result, shown};
use sstage_files::copy::side_by_side;
use sstage_site::config::Config;
use sstage_site::request::STATUS_VARIABLE;
use sstage_site::url_access;
use sstage_slurm::controller::ListedJob;
use sstage_slurm::{host_list, short_host_name};

const JOBS_AT_ONCE: usize = 32;
/// A site may require these of every job. Other variables are left out, as they could make srun
/// start a step in the caller's allocation.
const PASSED_ON: [&str; 4] = ["SLURM_ACCOUNT", "SLURM_QOS", "SLURM_RESERVATION", "SLURM_TIMELIMIT"];
/// Every release's plugin replaces or unsets a task's `SSTAGE_DIR`, so this stays only without one.
pub const NO_PLUGIN: &str = "no-plugin";

/// The name that Slurm has for the node on which a task runs.
pub fn this_node() -> String {
    env::var_os("SLURMD_NODENAME").unwrap_or_else(short_host_name).to_string_lossy().into()
}

/// A job with one task on each of `nodes`.
pub fn job(config: &Config, nodes: &[&str], partition: &str) -> Command {
    let mut srun = config.slurm_command("srun");
    srun.envs(PASSED_ON.iter().filter_map(|name| Some((name, env::var_os(name)?))))
        .envs([("SLURM_PARTITION", partition), ("SSTAGE_DIR", NO_PLUGIN)])
        .args([format!("--nodes={}", nodes.len()), format!("--ntasks={}", nodes.len())])
        .arg(format!("--nodelist={}", host_list::compress(nodes)));
    srun
}

/// For a job whose sources or results may be URLs. No other gets the caller's keys.
pub fn lend_credentials(job: &mut Command) {
    job.envs(url_access::variables(url_access::names(), |name| env::var_os(name)));
}

/// Asks each node that `admit` passes by a job of its own, so that none holds up another. Returns
/// the JSON that each printed, in the order of `nodes`.
pub fn ask_each<T: DeserializeOwned + Send + Sync>(
    config: &Config,
    nodes: &[Worker],
    admit: impl Fn(&Worker) -> Result<()> + Sync,
    arguments: &[OsString],
    patience: Patience,
) -> Result<Vec<Result<T>>> {
    at_once(nodes, |node| admit(node).and_then(|()| ask(config, node, arguments, patience)))
}

/// What `ask` gives for each of `items`, in their order.
pub fn at_once<I: Sync, T: Send + Sync>(
    items: &[I],
    ask: impl Fn(&I) -> T + Sync,
) -> Result<Vec<T>> {
    let answers: Vec<OnceLock<T>> = items.iter().map(|_| OnceLock::new()).collect();
    side_by_side(items, JOBS_AT_ONCE, |index, item| {
        answers[index].get_or_init(|| ask(item));
        Ok(())
    })?;
    Ok(answers.into_iter().filter_map(OnceLock::into_inner).collect())
}

fn ask<T: DeserializeOwned>(
    config: &Config,
    node: &Worker,
    arguments: &[OsString],
    patience: Patience,
) -> Result<T> {
    let mut first_refusal = None;
    for partition in node.partitions_to_try() {
        let mut job = job(config, &[&node.name], &partition);
        job.args(patience.time_option());
        // Root fetches with the keys of the results' owner.
        if arguments.first().is_some_and(|command| command == "fetch")
            && !Uid::effective().is_root()
        {
            lend_credentials(&mut job);
        }
        let mut ran = srun::run(job, arguments, &node.name, patience, |_| ())?;
        match ran.answers.pop() {
            Some(answer) => return Ok(answer),
            None if ran.is_refused() => _ = first_refusal.get_or_insert(ran.said.join("; ")),
            None => return Err(silence(&ran, patience.limit)),
        }
    }
    Err(Problem::new(format!("Slurm refused a job there: {}", first_refusal.unwrap_or_default())))
}

/// Why a node did not answer.
pub fn silence<T>(ran: &Ran<T>, limit: Duration) -> Problem {
    let limit = humantime::format_duration(limit);
    match ran {
        Ran { is_late: true, is_queued: true, .. } => {
            Problem::new(format!("no job could start there in {limit}"))
                .errno(nix::errno::Errno::EBUSY)
        }
        Ran { is_late: true, .. } => Problem::new(format!("no answer in {limit}")),
        Ran { said, .. } => {
            Problem::new(format!("the command failed there: {:.400}", said.join("; ")))
        }
    }
}

/// Runs the command on all of the job's nodes, beside its tasks and without waiting for its data.
pub fn in_job<T: DeserializeOwned>(
    config: &Config,
    job: &ListedJob,
    nodes: usize,
    arguments: &[OsString],
    limit: Duration,
) -> Result<Ran<T>> {
    let patience = Patience { waits_in_queue: false, limit };
    let mut step = config.slurm_command("srun");
    match job.label.split_once('+') {
        // Slurm takes a step for a component only by way of the first.
        Some((first, group)) => {
            step.args([format!("--jobid={first}"), format!("--het-group={group}")])
        }
        None => step.arg(format!("--jobid={}", job.id)),
    };
    step.env(STATUS_VARIABLE, "1")
        .args([format!("--nodes={nodes}"), format!("--ntasks={nodes}")])
        .args("--overlap --ntasks-per-node=1 --cpus-per-task=1 --mem=0 --gres=none".split(' '))
        .args(["--kill-on-bad-exit=0", "--wait=0"]);
    // Slurm lets only a job's own user start a step in it.
    if nix::unistd::geteuid().is_root() {
        sstage_sys::command::as_user(&mut step, job.uid, job.gid);
    }
    srun::run(step, arguments, &job.nodes, patience, |_| ())
}

/// Each problem once, after the nodes that have it. A node's own name in it does not set it apart.
pub fn by_problem<'a>(problems: impl Iterator<Item = (&'a str, &'a Problem)>) -> Vec<Problem> {
    let mut groups: BTreeMap<String, (&Problem, Vec<&str>)> = BTreeMap::new();
    for (node, problem) in problems {
        groups.entry(problem.cause.replace(node, "")).or_insert((problem, Vec::new())).1.push(node);
    }
    let named = |(problem, nodes): (&Problem, Vec<&str>)| {
        problem.clone().within(shown(&host_list::compress(&nodes)))
    };
    groups.into_values().map(named).collect()
}
