//! Runs an `sstage` command on another node, as a job of the caller's.

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::de::DeserializeOwned;

use sstage_base::message::{Context, Problem, Result, shown};
use sstage_site::config::Config;
use sstage_site::url_access;
use sstage_sys::command;

/// A site may require these of every job. Other variables are left out, as they could make srun
/// start a step in the caller's allocation.
const PASSED_ON: [&str; 5] =
    ["SLURM_ACCOUNT", "SLURM_PARTITION", "SLURM_QOS", "SLURM_RESERVATION", "SLURM_TIMELIMIT"];

enum Attempt<T> {
    Answered(T),
    /// Another partition may take it.
    Refused(String),
    Failed(String),
}

/// Returns the JSON that the command printed. It waits for as long as the job is queued.
pub fn ask<T: DeserializeOwned>(config: &Config, node: &str, arguments: &[OsString]) -> Result<T> {
    let mut first_refusal = None;
    for partition in partitions(config, node)? {
        let mut srun = srun(config, node, arguments)?;
        if env::var_os("SLURM_PARTITION").is_none() {
            srun.env("SLURM_PARTITION", partition);
        }
        match attempt(&mut srun, node).on("run", config.slurm_bin.join("srun"))? {
            Attempt::Answered(answer) => return Ok(answer),
            Attempt::Refused(why) => _ = first_refusal.get_or_insert(why),
            Attempt::Failed(why) => {
                return Err(Problem::new(format!("the job on {node} failed: {why}")));
            }
        }
    }
    Err(match first_refusal {
        Some(why) => Problem::new(format!("Slurm refused a job on {node}: {why}")),
        None => Problem::new(format!("no partition has a node named {node}"))
            .hint("check the name with `sinfo -N`"),
    })
}

/// Lists the partitions that hold `node`, with the default one first.
fn partitions(config: &Config, node: &str) -> Result<Vec<String>> {
    let mut sinfo = config.slurm_command("sinfo");
    sinfo.args(["--noheader", "--all", "--Node", "--format=%P"]).arg(format!("--nodes={node}"));
    let answer = command::run(&mut sinfo, b"", Duration::from_secs(60))?;
    if !answer.status.success() {
        return Err(Problem::new(format!(
            "sinfo failed: {}",
            String::from_utf8_lossy(&answer.stderr).trim()
        ))
        .hint("try again when the controller answers"));
    }
    let listing = String::from_utf8_lossy(&answer.stdout);
    let mut names: Vec<&str> = listing.split_whitespace().collect();
    names.sort_by_key(|name| !name.ends_with('*'));
    Ok(names.iter().map(|name| name.trim_end_matches('*').into()).collect())
}

fn srun(config: &Config, node: &str, arguments: &[OsString]) -> Result<Command> {
    let mut srun = config.slurm_command("srun");
    srun.envs(PASSED_ON.iter().filter_map(|name| Some((name, env::var_os(name)?))))
        // Results may go to a bucket.
        .envs(url_access::variables(url_access::names(), |name| env::var_os(name)))
        .args(["--nodes=1", "--ntasks=1", "--job-name=sstage", "--chdir=/", "--quit-on-interrupt"])
        .arg(format!("--nodelist={node}"))
        .arg(env::current_exe().doing("find this program")?)
        .args(arguments);
    Ok(srun)
}

fn attempt<T: DeserializeOwned>(srun: &mut Command, node: &str) -> std::io::Result<Attempt<T>> {
    let stdout = command::memory_file()?;
    let mut child =
        srun.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(Stdio::piped()).spawn()?;
    let (mut said, mut was_queued) = (Vec::new(), false);
    for line in child.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n')) {
        let line = String::from_utf8_lossy(&line?).into_owned();
        let line = line.trim_start_matches("srun: ").trim_start_matches("error: ");
        if let Some(job) = line.strip_suffix(" queued and waiting for resources") {
            let why = said.pop().map(|why| format!(" ({why})")).unwrap_or_default();
            eprintln!(
                "sstage: {}",
                shown(&format!("{job} is queued for {node}{why}; waiting for it"))
            );
            was_queued = true;
        } else if !line.ends_with("has been allocated resources") {
            said.push(line.to_owned());
        }
    }
    child.wait()?;
    // A site's task prolog may print lines of its own.
    let printed = command::contents(stdout)?;
    let answer =
        printed.rsplit(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice(line).ok());
    let is_refused =
        !was_queued && said.iter().any(|line| line.contains("Unable to allocate resources"));
    Ok(match answer {
        Some(answer) => Attempt::Answered(answer),
        None if is_refused => Attempt::Refused(said.join("; ")),
        None => Attempt::Failed(said.join("; ")),
    })
}
