//! The supervisor's watch over one copy: it runs workers, keeps them within the node's limits,
//! writes the status, and notices when the job ends or the source hangs.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ledger::{Claim, Ledger, fair_share, must_give_way_to};
use super::reserve::Limits;
use super::supervisor::Charge;
use super::worker::{self, Allowance, Beat, Desk, Report};
use super::{CopyDir, State, Status};
use crate::Scratch;
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result};
use sstage_site::volume::Volume;
use sstage_state::{Job, Node};
use sstage_sys::Owner;
use sstage_sys::channel::Received;
use sstage_sys::process::Worker;

const TICK: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(20);
/// Time beyond this in one turn was spent suspended with the job, which says nothing of the source.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// A worker reports many times in this time, even while its volume hangs.
const STOPPED_AFTER: Duration = Duration::from_secs(2);

pub struct Watch<'a> {
    pub node: &'a Node,
    pub job: &'a Job,
    pub scratch: &'a Scratch,
    pub limits: Limits,
    pub(super) claim: Claim,
    /// What finished workers have taken of the room that was promised.
    pub(super) used: Space,
    /// The other copies, as of the last tick.
    pub(super) others: Vec<Claim>,
    copy: &'a CopyDir,
    status: Status,
    volume: Option<&'a Volume>,
    allowance: Allowance,
    workers_requests: u64,
    next_tick: Instant,
}

/// One piece of work for a user's process.
pub struct Errand<'a> {
    pub owner: &'a Owner,
    /// Names the work in "no progress while ...".
    pub doing: &'a str,
    pub descriptors: &'a [BorrowedFd<'a>],
}

impl<'a> Watch<'a> {
    pub fn new(
        Charge { node, job, copy, .. }: Charge<'a>,
        scratch: &'a Scratch,
        status: Status,
        limits: Limits,
    ) -> Result<Self> {
        let claim = Ledger::join(node, job.id, copy.number)?;
        let (used, allowance, next_tick) =
            (Space::default(), Allowance::default(), Instant::now() + TICK);
        Ok(Self {
            node,
            job,
            scratch,
            limits,
            claim,
            used,
            others: Vec::new(),
            copy,
            status,
            volume: None,
            allowance,
            workers_requests: 0,
            next_tick,
        })
    }

    /// Shows from the next tick on.
    pub fn set_state(&mut self, state: State) {
        self.status.state = state;
    }

    pub fn save_state(&mut self, state: State) -> Result<()> {
        self.set_state(state);
        self.copy.save(&self.status)
    }

    /// Runs `work` with a share of `volume`'s limits, once there is one to have.
    pub fn reading<T>(
        &mut self,
        volume: Option<&'a Volume>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.volume =
            volume.filter(|volume| volume.max_requests.is_some() || volume.bandwidth().is_some());
        if self.volume.is_some() {
            self.claim.volume = None;
            self.tick()?;
            while self.claim.volume.is_none()
                || [self.allowance.requests, self.allowance.bandwidth].contains(&Some(0))
            {
                self.pause("other jobs to share the volume")?;
            }
        }
        let result = work(self);
        (self.volume, self.allowance, self.workers_requests) = (None, Allowance::default(), 0);
        result
    }

    /// Waits a moment, for something that `reason` names.
    pub fn pause(&mut self, reason: &str) -> Result<()> {
        let state =
            std::mem::replace(&mut self.status.state, State::Waiting { reason: reason.into() });
        std::thread::sleep(POLL);
        let ticked = self.tick_if_due();
        self.status.state = state;
        ticked
    }

    /// Runs `work` in a process of the errand's owner, and returns its result.
    pub fn run<T: Serialize + DeserializeOwned>(
        &mut self,
        errand: &Errand,
        work: impl FnOnce(&Desk) -> Result<T>,
    ) -> Result<T> {
        let mut worker = Worker::start(errand.owner, errand.descriptors, |as_user, channel| {
            worker::serve(as_user, channel, work)
        })?;
        self.workers_requests = self.allowance.requests.unwrap_or(0);
        let before = (self.status.state.clone(), self.used);
        let (mut sent, mut activity, mut stalled) = (None, 0, Duration::ZERO);
        let mut silent = Duration::ZERO;
        loop {
            let turn = Instant::now();
            let allowance = Allowance { room: self.claim.promised - before.1, ..self.allowance };
            if sent.replace(allowance) != Some(allowance) {
                worker.channel.send(&allowance);
            }
            let has_moved = match worker.channel.receive(POLL) {
                Received::Message(Report::Done(result)) => {
                    (self.claim.written, self.claim.stopped) = (self.used, false);
                    return result.map_err(not_interrupted);
                }
                Received::Message(Report::Beat(beat)) => {
                    self.take_in(&beat, &before.0, before.1);
                    silent = Duration::ZERO;
                    let was_short = !self.used.fits_in(self.claim.promised);
                    if was_short {
                        self.extend_reservation()?;
                    }
                    std::mem::replace(&mut activity, beat.activity) != beat.activity || was_short
                }
                Received::Nothing => {
                    silent += POLL;
                    false
                }
                Received::Closed => return Err(interrupted("the copier was killed")),
            };
            self.claim.stopped = silent > STOPPED_AFTER;
            self.tick_if_due()?;
            let limit = self.node.config.scratch.stall_timeout;
            stalled =
                if has_moved { Duration::ZERO } else { stalled + turn.elapsed().min(LONGEST_TURN) };
            if stalled > limit.0 {
                return Err(Problem::new(format!("no progress for {limit} while {}", errand.doing))
                    .hint("the volume seems to hang: see `sstage volumes`, and submit the job again when it answers"));
            }
        }
    }

    fn take_in(&mut self, beat: &Beat, state_before: &State, used_before: Space) {
        self.workers_requests = beat.requests;
        self.used = used_before + beat.wanted;
        self.claim.written = used_before + beat.filled;
        self.status.state = match *state_before {
            State::Sizing { found } => State::Sizing { found: found + beat.done.files },
            State::Copying { done, total } => State::Copying { done: done + beat.done, total },
            _ => state_before.clone(),
        };
    }

    fn tick_if_due(&mut self) -> Result<()> {
        if self.job.is_ending() {
            return Err(interrupted("the job has ended"));
        }
        // A worker that is stopped while it publishes could not take back what it has moved.
        if Instant::now() < self.next_tick || self.status.state == State::Publishing {
            return Ok(());
        }
        self.tick()?;
        self.copy.save(&self.status)
    }

    fn tick(&mut self) -> Result<()> {
        let ledger = match Ledger::open(self.node, &self.claim) {
            // The holder is frozen with its job. What was promised still stands.
            Err(problem) if problem.is(Errno::EWOULDBLOCK) => return Ok(()),
            ledger => ledger?,
        };
        self.others.clone_from(&ledger.others);
        // Each tick looks at every copy, so many copies tick less often.
        self.next_tick = Instant::now() + TICK * (1 + ledger.others.len() as u32 / 16);
        if let Some(earlier) = must_give_way_to(&self.claim, &ledger.others) {
            return Err(Problem::new(format!(
                "job {} came first and needs the room in scratch",
                earlier.job
            ))
            .hint("submit the job again; `--exclusive` gives it the node's whole disk"));
        }
        self.share_volume(&ledger.others);
        ledger.post(Some(&self.claim))
    }

    fn share_volume(&mut self, others: &[Claim]) {
        self.claim.volume = self.volume.map(|volume| volume.path().into());
        let sharers = || {
            others.iter().filter(|other| other.volume == self.claim.volume && !other.is_frozen())
        };
        let share = |limit: Option<u64>, had: Option<u64>, held: fn(&Claim) -> u64| {
            // A worker that runs cannot be given nothing.
            limit.map(|limit| fair_share(limit, sharers().map(held)).max(had.unwrap_or(0).min(1)))
        };
        let had = self.allowance;
        let max_requests =
            self.volume.and_then(|volume| volume.max_requests).map(|count| count.get().into());
        let max_bandwidth = self.volume.and_then(Volume::bandwidth);
        self.allowance.requests = share(max_requests, had.requests, |claim| claim.requests);
        self.allowance.bandwidth = share(max_bandwidth, had.bandwidth, |claim| claim.bandwidth);
        // A share that shrinks is handed on only once the worker has obeyed.
        self.claim.requests =
            self.allowance.requests.max(had.requests).unwrap_or(0).max(self.workers_requests);
        self.claim.bandwidth = self.allowance.bandwidth.max(had.bandwidth).unwrap_or(0);
    }
}

/// Not a failure of the copy: a waiting task may start it again.
fn interrupted(cause: &str) -> Problem {
    Problem::new(cause).errno(Errno::ECANCELED)
}

/// A volume may fail a read with the very errno that marks an interruption.
fn not_interrupted(mut problem: Problem) -> Problem {
    problem.errno.take_if(|errno| *errno == Errno::ECANCELED as i32);
    problem
}
