//! Tells the runs of a job apart. A job keeps its id when it is requeued, and ids return when the
//! controller starts afresh.

use sstage_base::JobId;
use sstage_base::message::{Context, Result};
use sstage_slurm::JobInfo;

#[derive(Clone, Debug, PartialEq)]
pub struct RunId {
    pub job: JobId,
    pub uid: u32,
    pub boot: String,
    pub restarts: u32,
}

/// Who asks. Slurm tells each of them a restart count that is wrong in a way of its own.
#[derive(Clone, Copy)]
pub enum AskedBy {
    Prolog,
    Task,
    Epilog,
}

/// Which run a record is of, as a hook sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    EarlierRun,
    ThisRun,
    LaterRun,
}

impl RunId {
    /// The run that Slurm is speaking of now.
    pub fn current(job: &JobInfo) -> Result<Self> {
        Ok(Self { job: job.id, uid: job.uid, boot: boot_id()?, restarts: job.restarts })
    }

    pub fn relation_to(&self, current: &Self, asked_by: AskedBy) -> Relation {
        let (lowest, highest) = match asked_by {
            // A prolog that is told no count says zero.
            AskedBy::Prolog => (current.restarts, u32::MAX),
            // A task's count is a variable, which may be missing or inherited from another job.
            AskedBy::Task => (0, u32::MAX),
            // Slurm counts a requeue before it runs the epilog of the run that was requeued.
            AskedBy::Epilog => (current.restarts.saturating_sub(1), current.restarts),
        };
        let is_same_job =
            (self.job, self.uid, &self.boot) == (current.job, current.uid, &current.boot);
        if !is_same_job || self.restarts < lowest {
            Relation::EarlierRun
        } else if self.restarts > highest {
            Relation::LaterRun
        } else {
            Relation::ThisRun
        }
    }
}

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(PATH).on("read", PATH)?.trim().into())
}
