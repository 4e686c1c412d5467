//! The supervisor's side: it starts a worker, and notices when that hangs, stops or dies.

use std::time::{Duration, Instant};

use humantime::format_duration;
use nix::errno::Errno;
use serde::de::DeserializeOwned;

use crate::messages::{FromWorker, Heartbeat, Quota};
use crate::{Identity, Work, Worker};
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_sys::Owner;
use sstage_sys::cgroup::TaskCgroup;
use sstage_sys::channel::{Channel, Received};
use sstage_sys::spawn::Child;

const POLL: Duration = Duration::from_millis(20);
/// Time beyond this in one round was spent suspended with the job, and says nothing of the worker.
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// A worker sends many heartbeats in this time, even while its volume hangs.
const STOPPED_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub total: Duration,
    /// How long the worker may go without progress.
    pub stall: Duration,
}

impl Timeouts {
    pub fn total(total: Duration) -> Self {
        Self { total, stall: Duration::MAX }
    }

    pub fn stall(stall: Duration) -> Self {
        Self { total: Duration::MAX, stall }
    }
}

/// Decides what a running worker may use. An error from it ends the worker.
pub trait Monitor {
    fn quota(&self) -> Quota {
        Quota::default()
    }

    /// Where scratch is RAM, the cgroup that what is written there is charged to.
    fn cgroup(&self) -> Option<TaskCgroup> {
        None
    }

    /// Says whether the worker was waiting for its quota, which is no stall.
    fn heartbeat(&mut self, _: &Heartbeat) -> Result<bool> {
        Ok(false)
    }

    /// It is called many times a second, also while a user holds the worker with SIGSTOP.
    fn poll(&mut self, _is_stopped: bool) -> Result<()> {
        Ok(())
    }
}

/// For work that takes no space on scratch, and may have a volume's limits to itself.
pub struct Unshared;

impl Monitor for Unshared {}

/// Has `work` done as `owner`, and returns its result.
pub fn run<W: Work>(
    owner: &Owner,
    work: W,
    timeouts: Timeouts,
    monitor: &mut dyn Monitor,
) -> Result<W::Output> {
    let (doing, cgroup) = (work.doing(), monitor.cgroup().filter(|_| W::FILLS_SCRATCH));
    let silence = if cgroup.is_some() { Silence::Suspension } else { Silence::Stall };
    let identity = Identity::new(owner, cgroup);
    let mut worker = Child::start(&Worker { identity, quota: monitor.quota(), work })?;
    worker.channel.max_message_bytes = W::MAX_OUTPUT_BYTES;
    watch(&mut worker.channel, &doing, timeouts, silence, monitor)
}

/// What it means when a worker sends no heartbeats.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Silence {
    Stall,
    /// It is in the job's cgroup, and freezes with it.
    Suspension,
    /// After this long it counts as killed, since another can do its work.
    Death(Duration),
}

/// The worker has been given the monitor's present quota.
pub(crate) fn watch<T: DeserializeOwned>(
    worker: &mut Channel,
    doing: &str,
    timeouts: Timeouts,
    silence: Silence,
    monitor: &mut dyn Monitor,
) -> Result<T> {
    let (began, mut quota) = (Instant::now(), monitor.quota());
    let (mut activity, mut stalled, mut silent) = (0, Duration::ZERO, Duration::ZERO);
    while began.elapsed() < timeouts.total {
        let round = Instant::now();
        let has_moved = match worker.receive(POLL) {
            // A program that the worker ran was killed. Its user could as well have killed the worker.
            Received::Message(FromWorker::Done(Err(problem)))
                if problem.errno == Some(Errno::ECHILD as i32) =>
            {
                return Err(problem.of_kind(ProblemKind::Interrupted));
            }
            Received::Message(FromWorker::Done(result)) => return result,
            Received::Message(FromWorker::Heartbeat(heartbeat)) => {
                silent = Duration::ZERO;
                let before = std::mem::replace(&mut activity, heartbeat.activity);
                monitor.heartbeat(&heartbeat)? || activity != before
            }
            Received::Nothing if !matches!(silence, Silence::Death(after) if silent > after) => {
                silent += POLL;
                silence == Silence::Suspension && silent > STOPPED_AFTER
            }
            Received::Nothing | Received::Closed => {
                return Err(Problem::new("the process that did it was killed")
                    .of_kind(ProblemKind::Interrupted));
            }
        };
        monitor.poll(silent > STOPPED_AFTER)?;
        if std::mem::replace(&mut quota, monitor.quota()) != quota {
            worker.send(&quota);
        }
        stalled =
            if has_moved { Duration::ZERO } else { stalled + round.elapsed().min(LONGEST_ROUND) };
        if stalled > timeouts.stall {
            let limit = format_duration(timeouts.stall);
            return Err(Problem::new(format!("no progress for {limit} while {doing}"))
                .hint(
                    "the volume seems to hang: see `sstage volumes`, and try again when it answers",
                )
                .of_kind(ProblemKind::Stalled)
                .errno(Errno::ETIMEDOUT));
        }
    }
    let cause = format!("it took longer than {}", format_duration(timeouts.total));
    Err(Problem::new(cause).of_kind(ProblemKind::TimedOut))
}
