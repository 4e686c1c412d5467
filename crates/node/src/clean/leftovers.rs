//! What crashes, reboots and missed epilogs left behind, and what has outlived its time.

use std::cell::LazyCell;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::end::{End, end_job};
use super::kept::Kept;
use crate::Scratch;
use crate::cache::Cache;
use sstage_base::JobId;
use sstage_base::message::{Problem, Result, shown};
use sstage_site::config::Config;
use sstage_slurm::controller;
use sstage_state::{Job, Node, Record, boot_id, processes};

const ASKED: &str = "asked";
/// States in which a job holds no node.
const GONE: [&str; 12] = [
    "PENDING",
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
];

/// How readily the controller is asked about a job that has no process here.
#[derive(Clone, Copy, PartialEq)]
pub enum Asking {
    /// After a hook: not while the job may be starting, and once in ten minutes.
    Sparingly,
    AtOnce,
}

pub enum Leftover {
    Job { job: Job, record: Box<Record>, why: &'static str },
    Expired(Box<Kept>),
}

impl Leftover {
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Job { record, .. } => record.scratch_path(),
            Self::Expired(kept) => kept.path.clone(),
        }
    }

    pub fn why(&self) -> &'static str {
        match self {
            Self::Job { why, .. } => why,
            Self::Expired(kept) if kept.is_fetched() => "its owner has fetched it",
            Self::Expired(_) => "it was kept for longer than keep_failed",
        }
    }
}

/// What may be freed, and why some jobs could not be judged.
pub fn find(
    node: &Node,
    scratch: Option<&Scratch>,
    asking: Asking,
) -> Result<(Vec<Leftover>, Vec<Problem>)> {
    let (mut found, mut doubts) = (Vec::new(), Vec::new());
    doubts.extend(scratch.and_then(|scratch| scratch.restore_records(node).err()));
    // Under the lock, or a job that ends meanwhile would seem to have lost its record.
    let jobs = node.lock().and_then(|_lock| {
        let read = |job| Ok((Box::new(node.record_or_rebuild(&job, None)?), job));
        node.jobs()?.into_iter().map(read).collect::<Result<Vec<_>>>()
    })?;
    let with_steps = LazyCell::new(processes::jobs_with_steps);
    let has_step = |id| with_steps.as_ref().map(|jobs| jobs.contains(&id)).map_err(Problem::clone);
    for (record, job) in jobs {
        match has_ended(node, &job, &record, asking, has_step) {
            Ok(why) => found.extend(why.map(|why| Leftover::Job { job, record, why })),
            Err(problem) => doubts.push(problem.within(format_args!("kept job {}", job.id))),
        }
    }
    let kept = scratch.map(|scratch| Kept::all(node, scratch)).transpose()?.unwrap_or_default();
    found.extend(
        kept.into_iter()
            .filter(|kept| kept.has_expired() || kept.is_fetched())
            .map(|kept| Leftover::Expired(kept.into())),
    );
    Ok((found, doubts))
}

/// Frees `leftovers`, trims the cache and empties the trash. Returns what stood in the way.
pub fn collect(node: &Node, scratch: Option<&Scratch>, leftovers: &[Leftover]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for leftover in leftovers {
        let freed = match (leftover, scratch) {
            (Leftover::Job { job, record, .. }, _) => end_job(node, job, record, End::Late),
            (Leftover::Expired(kept), Some(scratch)) => kept.discard(node, scratch).map(|()| true),
            (Leftover::Expired(_), None) => Ok(false),
        };
        match freed {
            Ok(true) => log::info!("collected {}: {}", shown(&leftover.path()), leftover.why()),
            Ok(false) => {}
            Err(problem) => problems.push(problem),
        }
    }
    if let Some(scratch) = scratch {
        problems.extend(Cache::open(node, scratch).and_then(|cache| cache.trim()).err());
        problems.extend(scratch.empty_trash().unwrap_or_else(|problem| vec![problem]));
        problems.extend(Cache::open(node, scratch).and_then(|cache| cache.flush()).err());
    }
    problems
}

fn has_ended(
    node: &Node,
    job: &Job,
    record: &Record,
    asking: Asking,
    has_step: impl Fn(JobId) -> Result<bool>,
) -> Result<Option<&'static str>> {
    if job.is_ending() {
        return Ok((!job.is_being_ended()).then_some("its epilog did not finish"));
    }
    if record.boot != boot_id()? {
        return Ok(Some("the node has rebooted since"));
    }
    let within = |time: SystemTime, seconds| {
        time.elapsed().is_ok_and(|age| age < Duration::from_secs(seconds))
    };
    let asked = job.dir.about_entry(ASKED).and_then(|mark| mark.modified().ok());
    let can_wait = (!record.rebuilt && within(record.began, 5))
        || asked.is_some_and(|asked| within(asked, 600));
    if (asking == Asking::Sparingly && can_wait) || has_step(job.id)? {
        return Ok(None);
    }
    // An allocation between two steps has no process here, so only the controller knows.
    if asking == Asking::Sparingly {
        job.dir.mark(ASKED)?;
    }
    Ok(controller_says_gone(&node.config, job.id)?.then_some("it ended without an epilog"))
}

fn controller_says_gone(config: &Config, id: JobId) -> Result<bool> {
    let job = controller::look_up(config, id, Duration::from_secs(30))?;
    Ok(job.is_none_or(|job| GONE.contains(&job.state.as_str())))
}
