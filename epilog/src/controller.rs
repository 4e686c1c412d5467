//! `EpilogSlurmctld`. It returns at once, and a detached process becomes the job's owner, waits
//! for the job's end, and prunes.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, bytes, counted, shown};
use sstage_base::stored::{Bytes, Format};
use sstage_prune::notes::{self, Notes};
use sstage_prune::{
    KeepRules, LiveJobQuery, PruneOptions, PruneReport, PruneTask, Reason, policy, user_name,
};
use sstage_site::config::{Config, DEFAULT_PATH, read_text};
use sstage_site::request::{Fields, HOOK_VARIABLE, JobNames, Prune, Request};
use sstage_slurm::controller::{self, JobPhase};
use sstage_slurm::host_list;
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};
use sstage_sys::{Owner, Unprivileged, command, logging, process};

/// The one argument that the sudoers rule allows.
const AS_OWNER: &str = "as-owner";
/// How long past `stage_out_timeout` a job may stay COMPLETING.
const COMPLETING_MARGIN: Duration = Duration::from_secs(300);
const MAX_MEMORY: u64 = 4 << 30;

/// What passes through sudo, on standard input.
#[derive(Debug, Serialize, Deserialize)]
struct EndedJob {
    job: JobId,
    uid: u32,
    gid: u32,
    names: JobNames,
    nodes: Bytes,
    prune: Vec<Prune>,
}

impl Format for EndedJob {
    const NAME: &str = "ended job";
    const VERSION: u32 = 1;
}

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

fn log_failure(outcome: Result<()>) {
    if let Err(problem) = outcome {
        log::error!("nothing is pruned: {}", with_hint(&problem));
    }
}

fn with_hint(problem: &Problem) -> String {
    format!("{problem}{}", problem.hint.as_ref().map_or(String::new(), |hint| format!("; {hint}")))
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
    let due = config.prune.policies.iter().any(|policy| notes::is_due(&config.prune, uid, policy));
    if !config.enabled || (request.prune.is_empty() && (!due || uid == 0)) {
        return Ok(());
    }
    let ended = EndedJob {
        job,
        uid,
        gid: number("SLURM_JOB_GID")?,
        names: request.names.unwrap_or_else(|| JobNames::from_env(|name| std::env::var_os(name))),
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

/// The file is empty or missing for a moment while an admin replaces it. So it is read before the
/// wait for the job's end and again after it, and a reading that found something counts.
fn config_unless_empty() -> Result<Option<Config>> {
    let text = read_text(None)?;
    (!text.trim().is_empty()).then(|| Config::parse(&text, DEFAULT_PATH.as_ref())).transpose()
}

impl EndedJob {
    fn prune(&self, config: &Config) -> Result<()> {
        let as_user = Unprivileged::already().filter(|_| self.uid == geteuid().as_raw());
        let Some(as_user) = as_user else {
            return Err(Problem::new("the epilog acts only as the job's owner, and never as root"));
        };
        let phase = self.wait(config)?;
        let newer = config_unless_empty()?;
        let config = newer.as_ref().unwrap_or(config);
        if !config.enabled {
            return Ok(());
        }
        limit_time_and_memory(config)?;
        if phase == JobPhase::Ended {
            log_failure(self.prune_requested(config, as_user));
        } else if !self.prune.is_empty() {
            log::info!(
                "the job was requeued and may resume from any save: it is pruned at its end"
            );
        }
        for policy in &config.prune.policies {
            if Notes::open(&config.prune)?.claim_if_due(policy)? {
                log_report(&policy.root, &policy::apply(policy, config, Some(self.job), false));
            }
        }
        Ok(())
    }

    /// Waits until the job is no longer COMPLETING, because its processes may still be saving, and
    /// stage-out runs at the same time as this epilog.
    fn wait(&self, config: &Config) -> Result<JobPhase> {
        let began = Instant::now();
        let mut failures = 0..3;
        while began.elapsed() < config.scratch.stage_out_timeout.0 + COMPLETING_MARGIN {
            let pause = began.elapsed() / 2;
            std::thread::sleep(pause.clamp(Duration::from_millis(500), Duration::from_secs(30)));
            match controller::phase(config, self.job) {
                Ok(JobPhase::Completing) => {}
                Err(_) if failures.next().is_some() => {}
                phase => return phase.map_err(|p| p.within("cannot look up live jobs")),
            }
        }
        Err(Problem::new("the job is still COMPLETING, so its results may still be arriving"))
    }

    /// Where entries overlap, the nearest governs, and of two for one directory the larger KEEP.
    fn directories(&self) -> Result<BTreeMap<PathBuf, NonZeroU32>> {
        let nodes = match self.prune.iter().any(|prune| prune.dir.uses(b"N")) {
            true => host_list::expand(&self.nodes.to_string_lossy())?,
            false => vec![String::new()],
        };
        let mut directories = BTreeMap::new();
        for node in nodes.into_iter().map(OsString::from) {
            let names = Some(self.names.clone());
            let fields = Fields { job: self.job, user: user_name().into(), node, names };
            for prune in &self.prune {
                let dir = prune.dir.absolute(&fields)?;
                let keep =
                    directories.entry(dir.canonicalize().unwrap_or(dir)).or_insert(prune.keep);
                *keep = prune.keep.max(*keep);
            }
        }
        Ok(directories)
    }

    fn prune_requested(&self, config: &Config, as_user: Unprivileged) -> Result<()> {
        let directories = self.directories()?;
        let patterns = self.prune.iter().map(|prune| prune.dir.clone()).collect();
        let siblings = self.names.array_job.map(|array| (array, patterns));
        let live = LiveJobQuery { own_job: None, siblings };
        for (top, &keep) in &directories {
            let inner = directories.keys().filter(|dir| dir.starts_with(top) && *dir != top);
            let options =
                PruneOptions::new(top.clone(), KeepRules::keeping(keep), Some(live.clone()));
            let options = PruneOptions {
                job: Some(self.job),
                except: inner.map(Bytes::from).collect(),
                ..options
            };
            log_report(top, &PruneTask::Prune(options).run(config, as_user));
        }
        Ok(())
    }
}

/// Protects the controller from a huge tree, which any user can name. Pruning is safe to kill at
/// any point.
fn limit_time_and_memory(config: &Config) -> Result<()> {
    let timeout = config.prune.timeout;
    std::thread::spawn(move || {
        std::thread::sleep(timeout.0);
        log::error!("pruning was stopped after {timeout}; the next prune takes up the rest");
        process::exit_now(0)
    });
    let limit = getrlimit(Resource::RLIMIT_DATA).doing("limit memory")?.0.min(MAX_MEMORY);
    setrlimit(Resource::RLIMIT_DATA, limit, limit).doing("limit memory")
}

fn log_report(top: &Path, report: &PruneReport) {
    report.warnings.iter().for_each(|problem| log::warn!("{}", with_hint(problem)));
    report.errors.iter().for_each(|problem| log::error!("{}", with_hint(problem)));
    for plan in &report.plans {
        let mut reasons = plan.saves.iter().map(|save| &save.reason);
        let notable = |reason: &&Reason| {
            matches!(reason, Reason::LiveJob(_) | Reason::Ranked | Reason::NewestByTime)
        };
        if let Some(reason) = reasons.find(notable) {
            log::info!("kept saves in {}: {reason}", shown(&plan.path));
        }
    }
    let (count, total) = report.removed();
    log::info!("pruned {} ({}) under {}", counted(count, "save"), bytes(total), shown(top));
}
