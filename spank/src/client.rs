//! In sbatch, salloc and srun: from options to a checked request that travels with the job.

use std::env;
use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use crate::private::{client_option, prologs_run_at_allocation};
use slurm_spank::{Context, SpankHandle};
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_base::stored::Format;
use sstage_site::config::Config;
use sstage_site::request::{CONTROL_VARIABLE, STATUS_VARIABLE};
use sstage_site::request::{JobNames, JobOption, Pattern, Place, Request};
use sstage_sys::path_of;

use crate::barrier::{self, Barrier, Nodes};
use crate::slurm::{self, failed, refuse, set_client_variable};
use crate::{carry, mounts_option, submission};

/// Options add up, also from one component of a heterogeneous job to the next.
static GIVEN: Mutex<Vec<(JobOption, OsString)>> = Mutex::new(Vec::new());
static COMPONENTS: Mutex<Vec<Request>> = Mutex::new(Vec::new());
/// Set in a step, before srun overwrites the variable with the step's own count.
static NODES_OF_JOB: OnceLock<Option<u32>> = OnceLock::new();

pub fn offer_options(spank: &SpankHandle) -> Result<()> {
    let starts_job = spank.context().map_err(failed)? == Context::Allocator;
    forget(|name| {
        carry::is_remembered_option(name) || (starts_job && carry::is_of_enclosing_job(name))
    });
    register(Some(note_option))
}

/// Slurm hands each option's last value to the nodes too, and complains if nobody knows it there.
pub fn accept_options() -> Result<()> {
    register(None)
}

fn register(callback: Option<slurm::OptionCallback>) -> Result<()> {
    (0..)
        .zip(JobOption::ALL)
        .try_for_each(|(id, option)| slurm::register_option(option.help(), id, callback))?;
    mounts_option::offer_mounts()
}

unsafe extern "C" fn note_option(id: c_int, value: *const c_char, _is_remote: c_int) -> c_int {
    if let (Some(&option), Ok(mut given), false) =
        (JobOption::ALL.get(id as usize), GIVEN.lock(), value.is_null())
    {
        // SAFETY: Slurm passes a C string that lives through the call.
        given.push((option, OsStr::from_bytes(unsafe { CStr::from_ptr(value) }.to_bytes()).into()));
    }
    0
}

fn forget(is_stale: impl Fn(&str) -> bool) {
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(&is_stale)) {
        set_client_variable(name, None);
    }
}

/// Runs once for each component of a heterogeneous job.
pub fn make_request(spank: &SpankHandle) -> Result<()> {
    let is_srun = spank.context().map_err(failed)? == Context::Local;
    let is_step = is_srun && (named_job().is_some() || env::var_os("SLURM_JOB_ID").is_some());
    let mut components = COMPONENTS.lock().map_err(|_| Problem::new("an earlier hook failed"))?;
    if is_srun && components.is_empty() && (!is_step || is_for_another_job()) {
        forget(carry::is_of_enclosing_job);
    }
    let mut request = checked_request(is_step).unwrap_or_else(|problem| refuse(&problem));
    if is_step {
        let nodes = env::var("SLURM_JOB_NUM_NODES").ok().and_then(|count| count.parse().ok());
        NODES_OF_JOB.get_or_init(|| nodes.filter(|_| named_job().is_none()));
        request = add_to_jobs_request(request).unwrap_or_else(|problem| refuse(&problem));
    } else if !is_srun
        && components.first().is_some_and(|first| first.stage != request.stage)
        && is_sbatch()
        && prologs_run_at_allocation() == Some(false)
    {
        refuse(
            &Problem::new("without PrologFlags=Alloc, Slurm does not bring a later component's --stage-to-scratch to its nodes")
                .hint("give it to the first component, which stages on all, or to `srun --het-group=N` in the script"),
        );
    }

    if !components.is_empty()
        && request.out.iter().any(|entry| entry.merge && (entry.resume || entry.live))
    {
        refuse(
            &Problem::new("the components of a heterogeneous job cannot put saves together, as `resume` and `live+merge` need")
                .hint("use a job of one component, or `live` alone, with which each node writes to DEST/NODE"),
        );
    }

    request.has_task = request.needs_all_nodes() && (is_srun || is_sbatch());
    let text = (!request.asks_for_nothing()).then(|| OsString::from(request.encode()));
    let variable = if is_step || components.is_empty() {
        carry::REQUEST.into()
    } else {
        carry::request_of_group(components.len())
    };
    set_client_variable(variable, text.as_deref());
    components.push(request);
    if !is_srun && !is_sbatch() && components.len() == 1 {
        set_client_variable(carry::PASSED, barrier::list_in_memory().as_deref().map(OsStr::new));
    }
    match text {
        Some(text) => spank.job_control_setenv(CONTROL_VARIABLE, text, true).map_err(failed),
        None if spank.job_control_getenv_os(CONTROL_VARIABLE).is_ok_and(|old| old.is_some()) => {
            spank.job_control_unsetenv(CONTROL_VARIABLE).map_err(failed)
        }
        None => Ok(()),
    }
}

fn is_sbatch() -> bool {
    env::current_exe().is_ok_and(|program| program.ends_with("sbatch"))
}

fn named_job() -> Option<OsString> {
    client_option(c"jobid").filter(|id| id != "unset")
}

/// `srun --jobid=OTHER`, typed inside a job. A heterogeneous job has several ids of its own.
fn is_for_another_job() -> bool {
    let ids = named_job().zip(env::var_os("SLURM_JOB_ID"));
    env::var_os("SLURM_HET_SIZE").is_none() && ids.is_some_and(|(wanted, own)| wanted != own)
}

/// What this command's own options ask for.
fn checked_request(is_step: bool) -> Result<Request> {
    if env::var_os(carry::IS_BARRIER).or(env::var_os(STATUS_VARIABLE)).is_some() {
        return Ok(Request::default());
    }
    let here = env::current_dir().unwrap_or_else(|_| "/".into());
    let place = Place {
        work_dir: here.join(client_option(c"chdir").unwrap_or_default()),
        home: env::var_os("HOME").map(PathBuf::from),
    };
    let mut request = Request::from_options(
        &GIVEN.lock().map(|given| given.clone()).unwrap_or_default(),
        &place,
    )?;
    let config = match Config::load(None) {
        Err(_) if request.asks_for_nothing() => return Ok(request),
        config => config?,
    };
    if !config.enabled {
        if !request.asks_for_nothing() {
            slurm::say(
                &Problem::new("sstage is switched off here, so its options do nothing")
                    .as_warning(),
            );
        }
        return Ok(Request::default());
    }
    // Such a DEST is valid, and was so before these were flags.
    for flag in ["background", "mount", "split"] {
        if request.stage.iter().any(|entry| entry.dest == Pattern::new(flag)) {
            let cause = format!("`{flag}` stands where DEST belongs, so it only names the copy");
            let hint = format!("if you meant the flag, use two colons: write SRC::{flag}");
            slurm::say(&Problem::new(cause).hint(hint).as_warning());
        }
    }
    if is_step && !request.prune.is_empty() {
        return Err(Problem::new("--prune-checkpoints belongs to a job, not to one of its steps")
            .hint("give it to sbatch or salloc"));
    }
    for (name, query) in &request.queries {
        set_client_variable(name, Some(query.as_ref()));
    }
    if request.queries.values().any(|query| sstage_base::url::is_signed(query)) {
        let cause = "Slurm records a signed URL with the job, where its admins and perhaps other users can read it";
        slurm::say(
            &Problem::new(cause)
                .hint("sign it for as short a time as the job may wait")
                .as_warning(),
        );
    }
    if let Some(array) = client_option(c"array").filter(|_| is_sbatch()) {
        request.refuse_in_array(&array.to_string_lossy())?;
    }
    if submission::check(&request, &config).is_err() {
        std::process::exit(1);
    }
    request.note_ways_to_dests()?;
    if !request.out.is_empty()
        || !request.prune.is_empty()
        || request.stage.iter().any(|entry| entry.background)
    {
        let log = if is_sbatch() { Some(log_of_batch_job(&place)) } else { own_log() };
        // A terminal is gone when the epilog runs, and nobody reads /dev/null.
        let log = log.filter(|log| !log.as_path().starts_with("/dev"));
        request.log = log;
    }
    if !request.out.is_empty() || !request.prune.is_empty() {
        request.log.get_or_insert_with(|| in_work_dir(&place, "slurm-%j.out".into()));
    }
    if !request.out.is_empty() {
        request.umask = sstage_sys::umask();
    }
    Ok(request)
}

fn log_of_batch_job(place: &Place) -> Pattern {
    let default =
        if client_option(c"array").is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let name =
        client_option(c"error").or_else(|| client_option(c"output")).unwrap_or(default.into());
    let name = Pattern::of_batch_log(name.as_ref(), slurm::RELEASE);
    in_work_dir(place, name.as_path().into())
}

fn in_work_dir(place: &Place, name: OsString) -> Pattern {
    Pattern::new(Pattern::literal(&place.work_dir).as_path().join(name))
}

/// The file that takes srun's or salloc's messages, as in a batch script.
fn own_log() -> Option<Pattern> {
    let file = path_of(std::io::stderr()).read_link().ok().filter(|file| file.is_file())?;
    Some(Pattern::literal(&file))
}

fn add_to_jobs_request(own: Request) -> Result<Request> {
    let inherited = env::var_os(carry::REQUEST).map(|text| Request::receive(text.as_bytes()));
    let mut request = inherited.transpose()?.unwrap_or_default();
    request.merge(own.of_a_step())?;
    if env::var_os("SLURM_JOB_ID").is_some() {
        request.names.get_or_insert_with(|| JobNames::from_env(|name| env::var_os(name)));
    }
    Ok(request)
}

/// In srun, once its nodes are known: holds back a step on several nodes until all have their data.
pub fn wait_for_all_nodes(spank: &SpankHandle) -> Result<()> {
    let components = COMPONENTS.lock().map(|components| components.clone()).unwrap_or_default();
    let [request] = &components[..] else { return Ok(()) };
    let variable = |name: &str| env::var_os(name);
    let (job, count) = (spank.job_id().map_err(failed)?, spank.job_nnodes().map_err(failed)?);
    let nodes = match NODES_OF_JOB.get() {
        Some(of_job) if *of_job != Some(count) => {
            Nodes::OfStep { step: spank.job_stepid().map_err(failed)?, count }
        }
        _ => Nodes::All(count),
    };
    let barrier = Barrier::if_needed(request.clone(), JobId(job), nodes, variable);
    let step = spank.job_stepid().map_err(failed)?;
    if !barrier
        .map_or(Ok(true), |barrier| barrier.pass_soon(step))
        .unwrap_or_else(|problem| refuse(&problem))
    {
        set_client_variable(carry::LAUNCHED_EARLY, Some(format!("{job}.{step}").as_ref()));
    }
    Ok(())
}
