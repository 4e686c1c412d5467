//! One copy into or out of scratch, beside the node's other copies.
//!
//! A [`Transfer`] runs the copy's workers. It holds them to a `reservation` on the disk and to a
//! `volume_share`, posts both in the node's `ledger`, and keeps the copy's `status`.

mod ledger;
mod reservation;
mod status;
mod status_writer;
mod volume_share;

use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Scratch;
use crate::cache::Key;
pub use ledger::LedgerFile;
use ledger::{Ledger, LedgerEntry, must_give_way_to};
pub use reservation::JobLimits;
use reservation::Reservation;
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_state::{Job, Mark, Node};
use sstage_sys::Owner;
use sstage_sys::cgroup::TaskCgroup;
use sstage_worker::batch::Batch;
use sstage_worker::lasting::LastingWorker;
use sstage_worker::{Heartbeat, Monitor, Quota, Timeouts, Work};
pub use status::{CopyDir, Exchanged, Progress, State, Status, Summary};
pub(crate) use status_writer::StatusWriter;
use volume_share::VolumeShare;
pub use volume_share::limits_of;

/// How often the ledger and the status are brought up to date.
const TICK: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    /// It never waits for the node's lock or for a share, and goes on when the node's state cannot
    /// be written, since it has a deadline and results matter more than limits.
    Out,
    /// The same, while the job runs. It stops when the epilog will wait for it no longer.
    OutEarly,
}

pub struct Transfer<'a> {
    pub node: &'a Node,
    pub job: &'a Job,
    pub scratch: &'a Scratch,
    pub reservation: Reservation<'a>,
    pub status: StatusWriter,
    /// See [`Monitor::cgroup`].
    pub cgroup: Option<TaskCgroup>,
    direction: Direction,
    timeouts: Timeouts,
    share: Option<VolumeShare>,
    fills: Option<Key>,
    is_stopped: bool,
    used_by_earlier_workers: Space,
    /// The other copies, as of the last tick.
    others: Vec<LedgerEntry>,
    next_tick: Instant,
}

impl<'a> Transfer<'a> {
    pub fn stage_in(
        node: &'a Node,
        job: &'a Job,
        scratch: &'a Scratch,
        copy: &CopyDir,
        status: Status,
        limits: JobLimits,
    ) -> Result<Self> {
        let entry = Ledger::join(node, job, copy.number)?;
        Ok(Self::new(node, job, scratch, StatusWriter::new(copy, status), limits, entry))
    }

    fn new(
        node: &'a Node,
        job: &'a Job,
        scratch: &'a Scratch,
        status: StatusWriter,
        limits: JobLimits,
        entry: LedgerEntry,
    ) -> Self {
        Self {
            node,
            job,
            scratch,
            reservation: Reservation::new(node, scratch, limits, entry),
            status,
            cgroup: None,
            direction: Direction::In,
            timeouts: Timeouts::stall(node.config.scratch.stall_timeout.0),
            share: None,
            fills: None,
            is_stopped: false,
            used_by_earlier_workers: Space::default(),
            others: Vec::new(),
            next_tick: Instant::now() + TICK,
        }
    }

    /// Runs the one worker that copies a job's results out.
    pub fn stage_out<W: Work>(
        node: &Node,
        job: &Job,
        scratch: &Scratch,
        owner: &Owner,
        work: W,
        timeouts: Timeouts,
    ) -> Result<W::Output> {
        let (_alive, copy) =
            match CopyDir::add_stage_out(job).and_then(|copy| Ok((copy.lock()?, copy))) {
                Ok(added) => added,
                Err(problem) => {
                    log::warn!("results are copied without regard to other copies: {problem}");
                    return sstage_worker::run(owner, work, timeouts, &mut sstage_worker::Unshared);
                }
            };
        Transfer { timeouts, ..Transfer::out(node, job, scratch, &copy) }.run(owner, work)
    }

    /// As [`Transfer::stage_out`], while the job runs.
    pub fn stage_out_early<W: Work>(
        node: &Node,
        job: &Job,
        scratch: &Scratch,
        owner: &Owner,
        work: W,
        timeouts: Timeouts,
    ) -> Result<W::Output> {
        let copy = CopyDir::add_stage_out(job)?;
        let _alive = copy.lock()?;
        // This comes after the lock, for which the epilog looks once it has begun.
        if job.is_ending() {
            return Err(ended());
        }
        let (direction, transfer) = (Direction::OutEarly, Transfer::out(node, job, scratch, &copy));
        Transfer { direction, timeouts, ..transfer }.run(owner, work)
    }

    fn out(node: &'a Node, job: &'a Job, scratch: &'a Scratch, copy: &CopyDir) -> Self {
        let state = State::Copying { done: Amount::default(), total: Amount::default() };
        let status = StatusWriter::new(copy, Status { state, ..Status::new(Vec::new()) });
        // It takes no space on scratch, so it needs no place in the order.
        let limits = JobLimits { max_files: 0, memory: None, held: Space::default() };
        let entry = LedgerEntry { job: job.id, copy: copy.number, ..LedgerEntry::default() };
        Self { direction: Direction::Out, ..Self::new(node, job, scratch, status, limits, entry) }
    }

    pub fn run<W: Work>(&mut self, owner: &Owner, work: W) -> Result<W::Output> {
        self.supervise(|transfer| sstage_worker::run(owner, work, transfer.timeouts, transfer))
    }

    /// Gives one output for each piece of work, which all share one worker.
    pub fn run_batch<W: Work>(&mut self, owner: &Owner, work: Vec<W>) -> Result<Vec<W::Output>>
    where
        Batch<W>: Work<Output = Vec<W::Output>>,
    {
        let count = work.len();
        one_for_each(self.run(owner, Batch(work))?, count)
    }

    pub fn order<O: Serialize, T: DeserializeOwned>(
        &mut self,
        worker: &mut LastingWorker<O>,
        order: O,
        doing: &str,
    ) -> Result<T> {
        self.supervise(|transfer| worker.run(order, doing, transfer.timeouts, transfer))
    }

    fn supervise<T>(&mut self, watch: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.used_by_earlier_workers = self.reservation.used();
        let result = watch(self);
        self.reservation.note_use(self.reservation.used(), self.reservation.used());
        self.status.end_worker();
        (self.share, self.is_stopped) = (None, false);
        result
    }

    /// Waits until the copy is promised `more` space.
    pub fn reserve(&mut self, more: Space) -> Result<()> {
        let mut growth = self.reservation.begin_growth(more)?;
        loop {
            let ledger = self.open_ledger()?;
            let awaited = self.reservation.try_to_grow(&mut growth, &ledger)?;
            self.post(ledger)?;
            match awaited {
                Some(reason) => self.pause(reason)?,
                None => return Ok(()),
            }
        }
    }

    /// Waits a moment, for something that `reason` names.
    pub fn pause(&mut self, reason: &str) -> Result<()> {
        std::thread::sleep(PAUSE);
        self.tick_if_due(Some(reason))
    }

    /// Tells other copies which cache entry this one makes a version of.
    pub fn set_filling(&mut self, key: Option<Key>) {
        self.fills = key;
    }

    pub fn is_filler_frozen(&self, key: &Key) -> bool {
        self.others.iter().any(|other| other.fills.as_ref() == Some(key) && other.is_frozen())
    }

    /// Hands its space and its share on at once. That also happens when its supervisor ends.
    pub fn release(&self) -> Result<()> {
        Ledger::read(self.node, self.reservation.entry(), self.node.lock()?).post(None)
    }

    fn open_ledger(&self) -> Result<Ledger<'a>> {
        Ok(Ledger::read(self.node, self.reservation.entry(), self.node.lock_for(self.job)?))
    }

    fn post(&self, ledger: Ledger) -> Result<()> {
        let entry = self.reservation.entry().clone();
        let entry = LedgerEntry { fills: self.fills.clone(), stopped: self.is_stopped, ..entry };
        ledger.post(Some(&self.share.iter().fold(entry, |entry, share| share.added_to(entry))))
    }

    fn is_waiting_for_share(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.granted().allow_nothing())
    }

    /// For a caller that waits by other means than [`Transfer::pause`].
    pub fn tick_if_due(&mut self, waiting_for: Option<&str>) -> Result<()> {
        let must_stop = match self.direction {
            Direction::In => self.job.is_ending(),
            Direction::OutEarly => self.job.time_of(Mark::OutOfTime).is_some(),
            Direction::Out => false,
        };
        if must_stop {
            return Err(ended());
        }
        // A worker that is stopped while it publishes could not take back what it has moved.
        if Instant::now() < self.next_tick || self.status.is_publishing() {
            return Ok(());
        }
        let ticked = self.tick().and_then(|()| self.status.save(waiting_for));
        if self.direction == Direction::In { ticked } else { Ok(()) }
    }

    fn tick(&mut self) -> Result<()> {
        let may_wait = self.direction == Direction::In;
        let lock = match self.direction {
            Direction::In => match self.node.lock() {
                // The holder is frozen with its job. What was promised still stands.
                Err(problem) if problem.has_kind(ProblemKind::Locked) => None,
                lock => Some(lock?),
            },
            Direction::Out | Direction::OutEarly => self.node.try_lock().ok().flatten(),
        };
        let Some(lock) = lock else {
            self.next_tick = Instant::now() + TICK;
            if !may_wait {
                self.share.iter_mut().for_each(|share| share.update(&self.others, may_wait));
            }
            return Ok(());
        };
        let ledger = Ledger::read(self.node, self.reservation.entry(), lock);
        self.others.clone_from(&ledger.others);
        // Each tick looks at every copy, so many copies tick less often.
        self.next_tick = Instant::now() + TICK * (1 + self.others.len() as u32 / 16);
        if let Some(LedgerEntry { job, .. }) =
            must_give_way_to(self.reservation.entry(), &self.others)
        {
            return Err(Problem::new(format!(
                "job {job} came first and needs the room in scratch"
            ))
            .hint("submit the job again; `--exclusive` gives it the node's whole disk")
            .errno(Errno::ENOSPC));
        }
        self.share.iter_mut().for_each(|share| share.update(&self.others, may_wait));
        self.post(ledger)
    }
}

/// A worker is the user's, so root does not rely on the length of its answer.
pub fn one_for_each<T>(outputs: Vec<T>, count: usize) -> Result<Vec<T>> {
    match outputs.len() == count {
        true => Ok(outputs),
        false => {
            Err(Problem::new("a worker did not answer for every source")
                .hint("submit the job again"))
        }
    }
}

fn ended() -> Problem {
    Problem::new("the job has ended").of_kind(ProblemKind::Interrupted)
}

impl Monitor for Transfer<'_> {
    fn quota(&self) -> Quota {
        Quota {
            is_shared: true,
            share: self.share.as_ref().map(|share| share.granted().clone()),
            space: self.reservation.entry().promised - self.used_by_earlier_workers,
        }
    }

    fn cgroup(&self) -> Option<TaskCgroup> {
        self.cgroup.clone()
    }

    fn heartbeat(&mut self, heartbeat: &Heartbeat) -> Result<bool> {
        if heartbeat.volume.as_ref() != self.share.as_ref().map(|share| &share.granted().path) {
            // The limits are looked up here, as the worker is the user's.
            let mut limits = self
                .node
                .config
                .volumes
                .iter()
                .chain(&self.node.config.url_volumes)
                .filter_map(limits_of);
            let wanted = limits.find(|limits| Some(&limits.path) == heartbeat.volume.as_ref());
            (self.share, self.next_tick) = (wanted.map(VolumeShare::of), Instant::now());
        }
        self.share.iter_mut().for_each(|share| share.note_requests(heartbeat.requests));
        self.status.count(heartbeat.done);
        let earlier = self.used_by_earlier_workers;
        self.reservation.note_use(earlier + heartbeat.wanted, earlier + heartbeat.filled);
        let missing = self.reservation.used() - self.reservation.entry().promised;
        if missing != Space::default() {
            self.reserve(missing)?;
            let ledger = self.open_ledger()?;
            self.reservation.add_headroom(&ledger.others)?;
            self.post(ledger)?;
        }
        Ok(missing != Space::default() || self.is_waiting_for_share())
    }

    fn poll(&mut self, is_stopped: bool) -> Result<()> {
        self.is_stopped = is_stopped;
        self.tick_if_due(
            self.is_waiting_for_share()
                .then_some("its share of a volume that other jobs are using"),
        )
    }
}
