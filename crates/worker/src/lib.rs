//! The one way in which root has a user's files touched: a worker process that is that user.
//!
//! A worker does one piece of [`Work`] and sends heartbeats. Its supervisor holds the deadlines and
//! every lock, since a user can stop or kill the worker and a hung volume can hold it for ever.

pub mod batch;
mod context;
pub mod lasting;
mod messages;
mod supervise;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use context::WorkerContext;
pub use messages::{Heartbeat, Quota, VolumeLimits};
use sstage_base::message::{ProblemKind, Result};
use sstage_sys::cgroup::TaskCgroup;
use sstage_sys::channel::{Channel, MAX_MESSAGE_BYTES};
use sstage_sys::spawn::{self, Program, Registered};
use sstage_sys::{Owner, Unprivileged, process};
pub use supervise::{Monitor, Timeouts, Unshared, run};

/// Its fields are all that the worker gets, descriptors included.
pub trait Work: Serialize + DeserializeOwned {
    type Output: Serialize + DeserializeOwned;
    const MAX_OUTPUT_BYTES: u64 = MAX_MESSAGE_BYTES;
    /// Such work runs in [`Monitor::cgroup`].
    const FILLS_SCRATCH: bool = false;

    /// Completes "no progress while ...".
    fn doing(&self) -> String;

    fn run(self, context: &WorkerContext) -> Result<Self::Output>;
}

pub const fn register<W: Work>() -> Registered {
    spawn::register::<Worker<W>>()
}

#[derive(Serialize, Deserialize)]
struct Worker<W> {
    identity: Identity,
    quota: Quota,
    work: W,
}

impl<W: Work> Program for Worker<W> {
    fn main(self, supervisor: Channel) -> Result<()> {
        let Some(as_user) = self.identity.assume()? else { return Ok(()) };
        context::serve(as_user, supervisor, self.quota, |context| self.work.run(context))
    }
}

/// Who a worker is, and where it runs.
#[derive(Serialize, Deserialize)]
struct Identity {
    owner: Owner,
    supervisor: u32,
    cgroup: Option<TaskCgroup>,
}

impl Identity {
    fn new(owner: &Owner, cgroup: Option<TaskCgroup>) -> Self {
        Self { owner: owner.clone(), supervisor: std::process::id(), cgroup }
    }

    /// `None` if the supervisor or the task has ended meanwhile.
    fn assume(self) -> Result<Option<Unprivileged>> {
        match self.cgroup.map_or(Ok(()), TaskCgroup::join) {
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => return Ok(None),
            Err(problem) => log::warn!("staged data is not charged to the job: {problem}"),
            Ok(()) => {}
        }
        let as_user = self.owner.assume()?;
        // A change of uid clears the death signal, so that comes second.
        Ok(process::end_with(self.supervisor).then_some(as_user))
    }
}
