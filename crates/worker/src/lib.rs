//! The one way in which root has a user's files touched: a worker process that is that user.
//!
//! A worker does one piece of [`Work`] and sends heartbeats. Its supervisor holds the deadlines and
//! every lock, since a user can stop or kill the worker and a hung volume can hold it for ever.

mod context;
mod messages;
mod supervise;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use context::WorkerContext;
pub use messages::{Heartbeat, Quota, VolumeLimits};
use sstage_base::message::{Context, Result};
use sstage_sys::Owner;
use sstage_sys::channel::{Channel, MAX_MESSAGE_BYTES};
use sstage_sys::spawn::{self, Program, Registered};
pub use supervise::{Monitor, Timeouts, Unshared, run};

/// Its fields are all that the worker gets, descriptors included.
pub trait Work: Serialize + DeserializeOwned {
    type Output: Serialize + DeserializeOwned;
    const MAX_OUTPUT_BYTES: u64 = MAX_MESSAGE_BYTES;

    /// Completes "no progress while ...".
    fn doing(&self) -> String;

    fn run(self, context: &WorkerContext) -> Result<Self::Output>;
}

pub const fn register<W: Work>() -> Registered {
    spawn::register::<Worker<W>>()
}

#[derive(Serialize, Deserialize)]
struct Worker<W> {
    owner: Owner,
    supervisor: u32,
    quota: Quota,
    work: W,
}

impl<W: Work> Program for Worker<W> {
    fn main(self, supervisor: Channel) -> Result<()> {
        let as_user = self.owner.assume()?;
        // A change of uid clears the death signal, so that comes second.
        prctl::set_pdeathsig(Signal::SIGKILL).doing("follow the supervisor")?;
        if std::os::unix::process::parent_id() != self.supervisor {
            return Ok(());
        }
        context::serve(as_user, supervisor, self.quota, |context| self.work.run(context))
    }
}
