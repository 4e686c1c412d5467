//! One job's directory of state, and the locks under which it changes.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::dir::{Dir, Lock, absent_is_none};
use crate::record::Record;
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_base::stored;
use sstage_site::request::Request;
use sstage_slurm::JobInfo;

const RECORD: &str = "job.json";
/// A link to the job's scratch root, for when the record is damaged and the config names another.
pub(crate) const ROOT_LINK: &str = "scratch-root";
const LIVE_FAILURE: &str = "live-failure";
const LOCK: &str = "lock";
/// Other jobs' prologs read this job's record, under the node's lock.
const MAX_OUTPUT_BYTES: usize = 16 << 20;
const ENDING: &str = "ending";
const ENDING_LOCK: &str = "end.lock";

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub dir: Dir,
}

/// Things that have happened to a job on this node. Each is an empty file, whose time says when.
#[derive(Clone, Copy)]
pub enum Mark {
    /// A task of the job's own got its data, and became the user's program.
    Started,
    StagingFailed,
    /// A task exited with an error or by a signal, so the files that it was writing may be cut short.
    TaskFailed,
    /// `sstage sync` began.
    Synced,
    /// The epilog waits no longer for a copy of results that began while the job ran.
    OutOfTime,
}

impl Mark {
    fn name(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::StagingFailed => "staging-failed",
            Self::TaskFailed => "task-failed",
            Self::Synced => "synced",
            Self::OutOfTime => "out-of-time",
        }
    }
}

/// The right to change the job's record and its list of copies.
pub struct LockedJob<'a> {
    job: &'a Job,
    _lock: Option<Lock>,
}

/// The right to end the job, which only one process has at a time.
pub struct EndingJob {
    _lock: Lock,
}

impl Job {
    pub fn record(&self) -> Result<Record> {
        let missing = || Problem::new(format!("job {} has no record here", self.id));
        self.dir.read(RECORD)?.ok_or_else(missing)
    }

    /// A failure is only logged, as the job can do without.
    pub fn mark(&self, mark: Mark) {
        self.dir.mark(mark.name()).unwrap_or_else(|problem| log::warn!("{problem}"));
    }

    pub fn time_of(&self, mark: Mark) -> Option<SystemTime> {
        self.dir.about_entry(mark.name())?.modified().ok()
    }

    /// Why the results of `live` are not getting home, while that is so.
    pub fn live_failure(&self) -> Option<String> {
        self.dir.text(LIVE_FAILURE).filter(|cause| !cause.is_empty())
    }

    pub fn note_live_failure(&self, failure: Option<&Problem>) {
        let cause = failure.map(Problem::to_string);
        if cause != self.live_failure() && !self.is_ending() {
            let noted = self.dir.replace(LIVE_FAILURE, &cause.unwrap_or_default());
            noted.unwrap_or_else(|problem| log::warn!("{problem}"));
        }
    }

    pub(crate) fn write_record(&self, record: &Record) -> Result<()> {
        self.dir.write(RECORD, record)
    }

    pub fn lock(&self) -> Result<LockedJob<'_>> {
        Ok(LockedJob { job: self, _lock: Some(self.dir.lock(LOCK)?) })
    }

    pub fn try_lock(&self) -> Result<Option<LockedJob<'_>>> {
        Ok(self.dir.try_lock(LOCK)?.map(|lock| LockedJob { job: self, _lock: Some(lock) }))
    }

    /// For the epilog. The job's tasks are over, so a helper that still has the lock is frozen, and
    /// the results must not wait for it.
    pub fn seize(&self) -> LockedJob<'_> {
        self.try_lock().ok().flatten().unwrap_or(LockedJob { job: self, _lock: None })
    }

    /// Tells the job's copies to stop. `None` if another process is ending the job, or has.
    pub fn begin_ending(&self) -> Result<Option<EndingJob>> {
        let lock = absent_is_none(self.dir.try_lock(ENDING_LOCK))?.flatten();
        lock.map(|_lock| self.dir.mark(ENDING).map(|()| EndingJob { _lock })).transpose()
    }

    pub fn is_ending(&self) -> bool {
        // Its directory loses its name before it loses that mark.
        let has_lost_name =
            || match self.dir.entry("..").join(self.id.to_string()).symlink_metadata() {
                Ok(named) => {
                    self.dir.about().is_ok_and(|own| own.nlink() == 0 || own.ino() != named.ino())
                }
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            };
        self.dir.has(ENDING) || has_lost_name()
    }

    /// Whether a live process holds its [`EndingJob`].
    pub fn is_being_ended(&self) -> bool {
        self.dir.is_locked(ENDING_LOCK)
    }
}

impl LockedJob<'_> {
    pub fn save(&self, record: &Record) -> Result<()> {
        self.write_record(record)
    }

    /// Notes what later steps and the epilog must know of `request`.
    pub fn note(
        &self,
        record: &mut Record,
        info: &JobInfo,
        request: &Request,
        step_nodes: &str,
    ) -> Result<()> {
        let before = record.clone();
        record.add(info, request, step_nodes)?;
        if *record == before {
            return Ok(());
        }
        if stored::json(&record.outputs).len() > MAX_OUTPUT_BYTES {
            *record = before;
            return Err(Problem::new(
                "the --stage-out entries of the job's steps take over 16 MiB",
            )
            .hint("give one --stage-out for a directory to the job, and none to its steps"));
        }
        self.save(record)
    }
}

impl Deref for LockedJob<'_> {
    type Target = Job;

    fn deref(&self) -> &Job {
        self.job
    }
}
