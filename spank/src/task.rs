//! In each task, before it becomes the user's program: it waits here until its data is whole.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Child;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use slurm_spank::SpankHandle;
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::Bytes;
use sstage_site::request::Request;
use sstage_slurm::JobInfo;
use sstage_state::task::{Event, FOR_TASK, Task};
use sstage_state::{Mark, Node};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::{command, process};

use crate::barrier::reports::{self, Report};
use crate::barrier::{self, Barrier, Nodes};
use crate::carry;
use crate::progress::ProgressBar;
use crate::slurm::{self, failed, is_batch, variable};
use crate::step::{ANCHOR, SCRATCH};

/// How long a task that asks for nothing waits for its datasets to be made read-only.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(5);
/// A task's exit may have Slurm kill the others, and then srun drops the output still on its way.
const LAST_WORDS: Duration = Duration::from_secs(1);

struct TaskHelper {
    process: Child,
    channel: Channel,
}

/// From the hook that is root to the one that is the user.
static STARTED: Mutex<Option<Result<TaskHelper>>> = Mutex::new(None);

/// `None` if the task has none.
fn request(spank: &SpankHandle) -> Option<Result<Request>> {
    variable(spank, carry::REQUEST).map(|text| Request::receive(text.as_bytes()))
}

/// A request that cannot be read counts, so that the task fails on it.
fn needs_scratch(spank: &SpankHandle) -> bool {
    request(spank).is_some_and(|request| request.map_or(true, |request| request.needs_scratch()))
}

fn has_mounts(spank: &SpankHandle) -> bool {
    request(spank).is_some_and(|request| request.is_ok_and(|request| request.has_mounts()))
}

fn barrier(spank: &SpankHandle) -> Option<Barrier> {
    let get = |name: &str| variable(spank, name);
    let request = is_batch(spank).then(|| request(spank))??.ok()?;
    let nodes = get("SLURM_JOB_NUM_NODES")?.to_str()?.parse().ok()?;
    Barrier::if_needed(request, JobId(spank.job_id().ok()?), Nodes::All(nodes), get)
}

/// What the task must wait for, if srun launched it before the barrier was passed.
fn go_file(spank: &SpankHandle) -> Option<PathBuf> {
    let (job, step) = (spank.job_id().ok()?, spank.job_stepid().ok()?);
    let is_early = variable(spank, carry::LAUNCHED_EARLY)? == *format!("{job}.{step}");
    Some(SCRATCH.get().filter(|_| is_early)?.join(barrier::go_file(step)))
}

/// This task's number, if it is one of a barrier that hears reports.
fn reporter(spank: &SpankHandle) -> Option<u32> {
    variable(spank, carry::IS_BARRIER)
        .filter(|kind| kind == barrier::GATHERS)
        .and(spank.task_global_id().ok())
}

pub fn start_helper(spank: &SpankHandle) -> Result<()> {
    let config = sstage_state::usable_config();
    let protects = config.enabled && config.has_writable_dataset();
    if protects || needs_scratch(spank) {
        let started = spawn_helper(spank, protects);
        *STARTED.lock().map_err(|_| Problem::new("an earlier hook failed"))? = Some(started);
    }
    Ok(())
}

fn spawn_helper(spank: &SpankHandle, protects: bool) -> Result<TaskHelper> {
    let (mut channel, far) = Channel::pair()?;
    let path = slurm::installed().helper("prolog");
    // Started first, so that a copy which it begins runs in the node's own mount namespace.
    let mut process = command::silenced(command::clean(&path).arg(FOR_TASK).stdin(far))
        .spawn()
        .on("run", &path)?;
    if let Some(scratch) = SCRATCH.get().filter(|_| protects && has_mounts(spank)) {
        sstage_site::volume::share_mount_of(scratch)
            .unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    let is_isolated = protects
        && sstage_site::volume::isolate_mounts()
            .inspect_err(|problem| log::warn!("datasets stay writable: {problem}"))
            .is_ok();
    if let Some(anchor) = ANCHOR.get().filter(|_| is_isolated) {
        anchor.hold_mount_namespace().unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    // The user can set the variables, so who the job is comes from Slurm.
    let ids = [
        ("SLURM_JOB_ID", spank.job_id()),
        ("SLURM_JOB_UID", spank.job_uid()),
        ("SLURM_JOB_GID", spank.job_gid()),
    ];
    let job = JobInfo::from_env(|name| match ids.iter().find(|(id_name, _)| *id_name == name) {
        Some((_, id)) => id.as_ref().ok().map(|id| id.to_string().into()),
        // At this point it is still that of the node where srun runs.
        None if name == "SLURMD_NODENAME" => None,
        None if name == "SLURM_JOB_RESTART_COUNT" => variable(spank, "SLURM_RESTART_COUNT"),
        None => variable(spank, name),
    })?;
    let defers = barrier(spank).is_some() || go_file(spank).is_some();
    let groups = spank.job_supplementary_gids().map_err(failed)?;
    channel.send(&Task {
        job: JobInfo { groups, ..job },
        step: spank.job_stepid().map_err(failed)?,
        step_nodes: variable(spank, "SLURM_STEP_NODELIST")
            .and_then(|list| list.into_string().ok())
            .unwrap_or_default(),
        is_batch: is_batch(spank),
        pid: std::process::id(),
        memory: spank
            .job_alloc_mem()
            .ok()
            .filter(|&mib| mib > 0)
            .map(|mib| mib.saturating_mul(1 << 20)),
        request: variable(spank, carry::REQUEST).map(Bytes),
        scratch: SCRATCH.get().map(Bytes::from),
        defers,
        awaits_barrier: defers,
        gathers: reporter(spank).is_some(),
        is_isolated,
        url_variables: (request(spank).and_then(Result::ok))
            .map(|request| request.url_variables(|name| variable(spank, name)))
            .unwrap_or_default(),
    });
    let timeout = if needs_scratch(spank) { 4 * MOUNT_TIMEOUT } else { MOUNT_TIMEOUT };
    if !matches!(channel.receive(timeout), Received::Message(Event::Arrived)) {
        let _ = process.kill();
        return Err(Problem::new("the prolog helper did not answer").hint("submit the job again"));
    }
    Ok(TaskHelper { process, channel })
}

pub fn wait_for_data(spank: &SpankHandle) -> Result<()> {
    let started = STARTED.lock().ok().and_then(|mut started| started.take());
    let needs_scratch = needs_scratch(spank);
    let Some(started) = started.or_else(|| needs_scratch.then(|| Err(internal()))) else {
        return Ok(());
    };
    process::become_cancellable();
    let wait = std::panic::AssertUnwindSafe(|| {
        let helper = started?;
        if let Some(barrier) = barrier(spank) {
            barrier.pass()?;
            helper.channel.send(&());
        } else if let Some(go) = go_file(spank) {
            let began = Instant::now();
            while !go.exists() {
                std::thread::sleep(command::poll_interval(began));
            }
            helper.channel.send(&());
        }
        listen(
            helper,
            needs_scratch,
            spank.task_global_id().is_ok_and(|id| id == 0) || is_batch(spank),
            reporter(spank),
        )
    });
    match std::panic::catch_unwind(wait).unwrap_or_else(|_| Err(internal())) {
        Err(problem) if needs_scratch => fail(spank, &problem),
        outcome => outcome,
    }
}

fn listen(
    mut helper: TaskHelper,
    needs_scratch: bool,
    speaks: bool,
    reporter: Option<u32>,
) -> Result<()> {
    let report = |report: Report| reporter.is_some_and(|task| report.print(task));
    let mut progress = ProgressBar::new(speaks);
    loop {
        match helper.channel.receive(MOUNT_TIMEOUT) {
            Received::Message(Event::Progress { text, part }) => progress.show(&text, part),
            Received::Message(Event::Line(line)) => progress.say(&line),
            Received::Message(Event::Gather(value)) => {
                helper.channel.send(&report(Report::Value(value)).then(reports::answer).flatten());
            }
            Received::Message(Event::Leave) => _ = report(Report::Leave),
            Received::Message(Event::Divided(source, division)) => {
                _ = report(Report::Divided(source, division))
            }
            Received::Message(Event::Arrived) => {}
            Received::Message(Event::Go) => break,
            Received::Message(Event::Fail(problem)) => return Err(problem),
            Received::Nothing if needs_scratch => {}
            Received::Nothing => {
                return Err(Problem::new("datasets may stay writable: a volume does not answer"));
            }
            Received::Closed => {
                return Err(Problem::new("the wait for the job's data was cut short")
                    .hint("submit the job again"));
            }
        }
    }
    report(Report::Leave);
    // The user's program should not find a child that it never started.
    let _ = command::wait_or_kill(&mut helper.process, Duration::from_secs(1));
    // The working directory may lie under a mount that was only now made.
    let _ = std::env::current_dir().and_then(std::env::set_current_dir);
    Ok(())
}

/// Only this tells a file that its program closed from one that a kill closed half-way.
pub fn note_failure(spank: &SpankHandle) -> Result<()> {
    if spank.task_exit_status().map_err(failed)? == 0 || !needs_scratch(spank) {
        return Ok(());
    }
    let id = JobId(spank.job_id().map_err(failed)?);
    let node = Node::existing(sstage_state::usable_config())?;
    if let Some(job) = node.map(|node| node.job(id)).transpose()?.flatten() {
        job.mark(Mark::TaskFailed);
    }
    Ok(())
}

fn internal() -> Problem {
    Problem::new("an internal error kept the job's data from being staged")
        .hint("an admin will find the cause in syslog")
}

/// Only a task can fail without draining its node. One on each node says why, or has the barrier say it.
fn fail(spank: &SpankHandle, problem: &Problem) -> ! {
    let is_reported =
        reporter(spank).is_some_and(|task| Report::Failure(problem.clone()).print(task));
    if !is_reported && !spank.task_id().is_ok_and(|id| id != 0) {
        slurm::say(&problem.as_error());
    }
    std::thread::sleep(LAST_WORDS);
    process::exit_now(1)
}
