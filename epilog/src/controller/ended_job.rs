//! What is done as the job's owner: wait for the job's end, prune what it asked for and what waited
//! for it, and apply the policies that are due.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::requested::Requested;
use super::tell::{OwnersLog, log_failure, log_problems, log_report};
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::{Bytes, Format};
use sstage_node::stage_out::job_log::JobLog;
use sstage_prune::notes::Notes;
use sstage_prune::{policy, postponed, user_name};
use sstage_site::config::{Config, DEFAULT_PATH, read_text};
use sstage_site::request::{Fields, JobNames, Prune};
use sstage_slurm::controller::{self, JobPhase};
use sstage_slurm::host_list;
use sstage_sys::{Unprivileged, process};

/// How long past `stage_out_timeout` a job may stay COMPLETING.
pub const COMPLETING_MARGIN: Duration = Duration::from_secs(300);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const MAX_MEMORY: u64 = 4 << 30;

/// What passes through sudo, on standard input.
#[derive(Serialize, Deserialize)]
pub struct EndedJob {
    pub job: JobId,
    pub uid: u32,
    pub gid: u32,
    pub names: JobNames,
    pub nodes: Bytes,
    pub prune: Vec<Prune>,
    /// Only a job that asked for pruning is told of it.
    #[serde(default)]
    pub log: Option<JobLog>,
}

impl Format for EndedJob {
    const NAME: &str = "ended job";
    const VERSION: u32 = 1;
}

impl EndedJob {
    pub fn prune(&self, config: &Config) -> Result<()> {
        let as_user = Unprivileged::already().filter(|_| self.uid == geteuid().as_raw());
        let Some(as_user) = as_user else {
            return Err(Problem::new("the epilog acts only as the job's owner, and never as root"));
        };
        let log = OwnersLog::new(self.log.clone(), as_user);
        // The job is COMPLETING for as long as the epilog that started this process runs.
        std::thread::sleep(SHORTEST_PAUSE);
        let phase = log.of_failure(self.wait_for_end(config))?;
        let newer = log.of_failure(config_unless_empty())?;
        let config = newer.as_ref().unwrap_or(config);
        if !config.enabled {
            log.inform("sstage: pruned nothing, as sstage has been switched off here");
            return Ok(());
        }
        log.of_failure(limit_time_and_memory(config, log.clone()))?;
        let mut awaited = postponed::all_jobs_if_due(&config.prune).unwrap_or_else(|problem| {
            log::warn!("{problem}");
            BTreeSet::new()
        });
        // The job's own request comes first, since it replaces those of earlier jobs.
        if phase == JobPhase::Ended {
            awaited.insert(self.job);
            let requested = log.of_failure(self.requested());
            log_failure(requested.map(|all| awaited.extend(all.prune(&log, config, as_user))));
        } else if !self.prune.is_empty() {
            let why = "the job was requeued and may resume from any save: it is pruned at its end";
            log::info!("{why}");
            log.inform(&format!("sstage: {why}"));
        }
        // Another job that stays COMPLETING for long is left to the timer.
        let until = Instant::now() + config.prune.timeout.0.min(COMPLETING_MARGIN) / 2;
        let has_ended = |job| Ok(wait_for(job, until, config)? == JobPhase::Ended);
        log_problems(&postponed::catch_up(awaited, has_ended, config, as_user));
        for policy in &config.prune.policies {
            if Notes::open(&config.prune)?.claim_if_due(policy)? {
                log_report(&policy.root, &policy::apply(policy, config, Some(self.job), false));
            }
        }
        Ok(())
    }

    fn wait_for_end(&self, config: &Config) -> Result<JobPhase> {
        let until = Instant::now() + config.scratch.stage_out_timeout.0 + COMPLETING_MARGIN;
        match wait_for(self.job, until, config)? {
            JobPhase::Completing => Err(Problem::new(
                "the job is still COMPLETING, so its results may still be arriving",
            )
            .hint("run sstage prune once it has ended")),
            phase => Ok(phase),
        }
    }

    fn requested(&self) -> Result<Requested> {
        let nodes = match self.prune.iter().any(|prune| prune.dir.uses(b"N")) {
            true => host_list::expand(&self.nodes.to_string_lossy())?,
            false => vec![String::new()],
        };
        let names = Some(self.names.clone());
        let fields = Fields { job: self.job, user: user_name().into(), node: "".into(), names };
        Requested::new(&self.prune, fields, nodes)
    }
}

/// Waits until the job is no longer COMPLETING, because its processes may still be saving, and
/// stage-out runs at the same time as this epilog.
fn wait_for(job: JobId, until: Instant, config: &Config) -> Result<JobPhase> {
    let began = Instant::now();
    let mut failures = 0..3;
    loop {
        match controller::phase(config, job) {
            Ok(JobPhase::Completing) if Instant::now() < until => {}
            Err(_) if failures.next().is_some() => {}
            phase => return phase.map_err(|p| p.within("cannot look up live jobs")),
        }
        std::thread::sleep((began.elapsed() / 2).clamp(SHORTEST_PAUSE, Duration::from_secs(30)));
    }
}

/// The file is empty or missing for a moment while an admin replaces it. So it is read before the
/// wait for the job's end and again after it, and a reading that found something counts.
fn config_unless_empty() -> Result<Option<Config>> {
    let text = read_text(None)?;
    (!text.trim().is_empty()).then(|| Config::parse(&text, DEFAULT_PATH.as_ref())).transpose()
}

/// Protects the controller from a huge tree, which any user can name. Pruning is safe to kill at
/// any point.
fn limit_time_and_memory(config: &Config, log: OwnersLog) -> Result<()> {
    let timeout = config.prune.timeout;
    std::thread::spawn(move || {
        std::thread::sleep(timeout.0);
        let stopped =
            format!("pruning was stopped after {timeout}; the next prune takes up the rest");
        log::error!("{stopped}");
        // The log may be on the very volume that hangs.
        process::succeed_after(Duration::from_secs(5));
        log.warn(&Problem::new(stopped).as_error());
        process::exit_now(0)
    });
    let limit = getrlimit(Resource::RLIMIT_DATA).doing("limit memory")?.0.min(MAX_MEMORY);
    setrlimit(Resource::RLIMIT_DATA, limit, limit).doing("limit memory")
}
