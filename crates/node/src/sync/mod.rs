//! Copies results out while the job runs: now and then for `live`, and when `sstage sync` asks.
//!
//! A job with `--stage-out` has a detached supervisor on each node for that. The command only
//! connects to its `socket`, so it works in a container that sees neither DEST nor the node's state.

mod looks;
pub mod socket;

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Scratch;
use crate::clean::Fetched;
use crate::stage_out::live::Look;
use crate::stage_out::{Caller, CopyOut, Outcome, Outcomes, RunInfo};
use crate::transfer::Transfer;
use looks::Looks;
use socket::Listener;
use sstage_base::message::{Problem, Result, shown};
use sstage_state::{Job, Lock, LockedJob, Mark, Node, Record};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Child, Program, Registered};
use sstage_worker::{Timeouts, Work};

const ALIVE: &str = "sync.lock";
/// How soon the supervisor notices that its job has ended.
const POLL: Duration = Duration::from_millis(250);
const PAUSE_AFTER_KILL: Duration = Duration::from_secs(1);

pub const PROGRAMS: &[Registered] = &[
    spawn::register::<Restarter>(),
    spawn::register::<Supervisor>(),
    sstage_worker::register::<socket::Bind>(),
    sstage_worker::register::<Look>(),
];

/// Starts the job's supervisor, unless it runs. A failure is only logged, as the epilog needs none.
pub fn begin(node: &Node, job: &LockedJob, record: &Record) {
    let start = || {
        let Some(alive) = job.dir.try_lock(ALIVE)? else { return Ok(()) };
        let listener =
            Listener::new(node, record).inspect_err(|problem| log::warn!("{problem}")).ok();
        let supervisor = Supervisor { node: node.clone(), job: Job::clone(job), alive, listener };
        spawn::detach(&Restarter(supervisor)).map(drop)
    };
    start().unwrap_or_else(|problem| {
        log::warn!("results are copied only at the job's end: {problem}")
    });
}

/// A step may run for days, and no task comes meanwhile that could start a killed supervisor again.
#[derive(Serialize, Deserialize)]
struct Restarter(Supervisor);

impl Program for Restarter {
    fn main(mut self, _: Channel) -> Result<()> {
        loop {
            let mut child = Child::start(&self.0)?;
            self.0.listener = None;
            child.channel.wait::<()>();
            if self.0.job.is_ending() {
                return Ok(());
            }
            log::warn!(
                "the process that copies results while the job runs has ended, and starts again"
            );
            std::thread::sleep(PAUSE_AFTER_KILL);
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Supervisor {
    node: Node,
    job: Job,
    alive: Lock,
    listener: Option<Listener>,
}

impl Program for Supervisor {
    fn main(mut self, _parent: Channel) -> Result<()> {
        let mut looks = Looks::new(self.node.config.scratch.live_interval.0);
        let mut next_bind = Instant::now();
        while !self.job.is_ending() {
            let record = self.node.record_or_rebuild(&self.job, None)?;
            // Jobs do remove their TMPDIR.
            if !self.listener.as_ref().is_some_and(Listener::is_there)
                && Instant::now() >= next_bind
            {
                self.listener = Listener::new(&self.node, &record).ok();
                next_bind = Instant::now() + 4 * POLL;
            }
            let wait = looks.time_to_next(&record).min(POLL);
            let callers = match &self.listener {
                Some(listener) => listener.accept(record.job.uid, wait),
                None => {
                    std::thread::sleep(wait);
                    Vec::new()
                }
            };
            if !callers.is_empty() {
                self.sync(callers)?;
                looks.expect_news();
            } else if let Some(is_due) = looks.take_next(&record) {
                let timeouts = Timeouts::stall(self.node.config.scratch.stall_timeout.0);
                let report = self.copy(&record, Caller::Live, timeouts, |all| Look { all, is_due });
                let lines = looks.hear(report, &record, is_due);
                self.job.note_live_failure(looks.failure.as_ref());
                if !lines.is_empty() && !self.job.is_ending() {
                    RunInfo::of(&record, None).log().tell(&lines.join("\n"));
                }
            }
        }
        Ok(())
    }
}

impl Supervisor {
    fn copy<W: Work>(
        &self,
        record: &Record,
        caller: Caller,
        timeouts: Timeouts,
        work: impl FnOnce(CopyOut) -> W,
    ) -> Result<W::Output> {
        let Self { node, job, .. } = self;
        let scratch = Scratch::open(&record.scratch_root, &node.config)?;
        let dir = scratch.job_dir(record).ok_or_else(|| {
            Problem::new(format!("{} is gone", shown(&record.scratch_path())))
                .hint("do not move or remove $SSTAGE_DIR itself")
        })?;
        let all = CopyOut {
            config: node.config.clone(),
            run: RunInfo::of(record, Some(job)),
            outputs: record.outputs.clone(),
            scratch: Some((&dir.path).into()),
            caller,
        };
        Transfer::stage_out_early(node, job, &scratch, &record.job.owner()?, work(all), timeouts)
    }

    /// One copy serves all who are waiting, as when every task on the node runs the command.
    fn sync(&self, callers: Vec<UnixStream>) -> Result<()> {
        // The step that asks may have added an entry since the record was last read.
        let record = self.node.record_or_rebuild(&self.job, None)?;
        let config = &self.node.config.scratch;
        let timeouts =
            Timeouts { total: config.stage_out_timeout.0, stall: config.stall_timeout.0 };
        let copied = self.copy(&record, Caller::Sync, timeouts, |all| {
            self.job.mark(Mark::Synced);
            all
        });
        let fetched = copied.map(|Outcomes { outcomes, mut warnings }| {
            let is_certain = |(_, outcome): &(_, Outcome)| !matches!(outcome, Outcome::Unheard);
            let outcomes = record.outputs.iter().zip(outcomes).filter(is_certain).collect();
            warnings.dedup();
            Fetched::new(&RunInfo::of(&record, None), outcomes, warnings, |unfinished| {
                unfinished.reason
            })
        });
        let answer: Result<Fetched> =
            fetched.map_err(|problem| problem.within("copying results out"));
        for caller in callers {
            Channel::from(std::os::fd::OwnedFd::from(caller)).send(&answer);
        }
        Ok(())
    }
}
