//! `EpilogSlurmctld`. It returns at once, and a detached process becomes the job's owner, waits
//! for the job's end, and prunes.

mod ended_job;
mod requested;
mod tell;

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Duration;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use ended_job::{COMPLETING_MARGIN, EndedJob};
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::{Bytes, Format};
use sstage_prune::{notes, postponed, user_name};
use sstage_site::config::Config;
use sstage_site::request::{HOOK_VARIABLE, JobNames, Request};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};
use sstage_sys::{Owner, command, logging, process};
use tell::log_failure;

/// The one argument that the sudoers rule allows.
const AS_OWNER: &str = "as-owner";

fn main() -> ExitCode {
    spawn::run_if_child(&[&[spawn::register::<Begin>()]]);
    process::start_clean();
    logging::init();
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [] => {
            process::succeed_after(Duration::from_secs(5));
            spawn::detach(&Begin).map(drop)
        }
        [only] if only == AS_OWNER => from_sudo(),
        _ => {
            eprintln!("sstage: error: slurmctld runs this program, with no arguments");
            eprintln!("hint: name it as EpilogSlurmctld in slurm.conf");
            return ExitCode::from(2);
        }
    };
    log_failure(outcome);
    ExitCode::SUCCESS
}

/// The detached process. It reads the job from the variables that it inherits.
#[derive(Serialize, Deserialize)]
struct Begin;

impl Program for Begin {
    fn main(self, _: Channel) -> Result<()> {
        log_failure(begin());
        Ok(())
    }
}

fn begin() -> Result<()> {
    let number = |name: &str| {
        let value = std::env::var(name).ok().and_then(|value| value.parse().ok());
        value.ok_or_else(|| Problem::new(format!("{name} is not set to a number")))
    };
    let (job, uid) = (JobId(number("SLURM_JOB_ID")?), number("SLURM_JOB_UID")?);
    logging::about(job, uid);
    let config = Config::load(None)?;
    let request = std::env::var_os(HOOK_VARIABLE).filter(|text| !text.is_empty());
    let request =
        request.map_or(Ok(Request::default()), |text| Request::receive(text.as_bytes()))?;
    let is_due = || {
        config.prune.policies.iter().any(|policy| notes::is_due(&config.prune, uid, policy))
            || postponed::is_due(&config.prune, uid, job)
    };
    if !config.enabled || (request.prune.is_empty() && (uid == 0 || !is_due())) {
        return Ok(());
    }
    let names = request.names.unwrap_or_else(|| JobNames::from_env(|name| std::env::var_os(name)));
    let log = request.log.filter(|_| !request.prune.is_empty());
    let ended = EndedJob {
        job,
        uid,
        gid: number("SLURM_JOB_GID")?,
        log: log.and_then(|log| tell::find_log(&log, &names)),
        names,
        nodes: Bytes(std::env::var_os("SLURM_JOB_NODELIST").unwrap_or_default()),
        prune: request.prune,
    };
    if uid != geteuid().as_raw() && uid != 0 {
        if !geteuid().is_root() {
            return through_sudo(&ended, &config);
        }
        Owner::look_up(uid, ended.gid)?.assume()?;
    }
    ended.prune(&config)
}

fn deadline(config: &Config) -> Duration {
    config.scratch.stage_out_timeout.0 + COMPLETING_MARGIN + config.prune.timeout.0
}

fn through_sudo(ended: &EndedJob, config: &Config) -> Result<()> {
    let helper = std::env::current_exe().doing("find this program")?;
    let mut sudo = command::clean("sudo");
    sudo.args(["-n", "-u", &format!("#{}", ended.uid)]).arg(&helper).arg(AS_OWNER);
    let hint = format!("install sstage's sudoers rule for {} and {}", user_name(), shown(&helper));
    let answer =
        command::run(&mut sudo, ended.encode().as_bytes(), deadline(config) + COMPLETING_MARGIN)
            .map_err(|problem| problem.hint(&hint))?;
    if !answer.status.success() {
        let why = shown(OsStr::from_bytes(answer.stderr.trim_ascii()));
        return Err(Problem::new(format!("sudo failed ({}): {why}", answer.status)).hint(hint));
    }
    Ok(())
}

fn from_sudo() -> Result<()> {
    let mut text = Vec::new();
    std::io::stdin().take(1 << 20).read_to_end(&mut text).doing("read the job")?;
    let ended = EndedJob::decode(&text)?;
    logging::about(ended.job, ended.uid);
    let config = Config::load(None)?;
    if config.enabled { ended.prune(&config) } else { Ok(()) }
}
