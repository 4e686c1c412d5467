//! The process that sees one copy through, and stores how it ended.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::Step;
use super::group::{Barrier, Group};
use super::reader::Reader;
use super::staging::Staging;
use crate::transfer::{CopyDir, JobLimits, State, Status, Summary, Transfer};
use crate::{Scratch, cache};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_site::volume::blame_kerberos;
use sstage_state::{Dir, Job, Lock, LockedJob, Node, Record};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// How often the sources are read before differences between the nodes fail the copy.
const MAX_READS: u32 = 3;

/// The detached process of root's that sees one copy through.
#[derive(Serialize, Deserialize)]
pub struct Supervisor {
    node: Node,
    job: Job,
    copy: CopyDir,
    status: Status,
    /// `None` if the prolog started it.
    step: Option<Step>,
    barrier: Option<Barrier>,
    /// It is handed over while it is held, so the copy counts as alive without a gap.
    alive: Lock,
}

impl Program for Supervisor {
    fn main(mut self, _: Channel) -> Result<()> {
        let mut group = Group::new(self.barrier.take())?;
        let state = match self.attempts(&mut group) {
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => {
                log::info!("staging stopped: {problem}");
                return Ok(());
            }
            // Slurm tells only tasks of the job's groups, and Kerberos tickets come with them too.
            Err(problem) if problem.is_denial() && self.step.is_none() => {
                log::info!("the first task will try again: {problem}");
                let state = State::Waiting { reason: "the job's first task".into() };
                return self.copy.save(&Status { state, attempts: 0, ..self.status });
            }
            Err(problem) => {
                let sources = self.status.items.iter().map(|item| Path::new(&*item.source));
                State::Failed { problem: blame_kerberos(problem, sources) }
            }
            Ok(summary) => State::Ready { summary },
        };
        let has_failed = matches!(state, State::Failed { .. });
        log::log!(if has_failed { log::Level::Warn } else { log::Level::Info }, "{state}");
        self.copy.save(&Status { state, ..self.status })
    }
}

impl Supervisor {
    pub fn start(
        node: &Node,
        job: &LockedJob,
        copy: &CopyDir,
        status: Status,
        step: Option<&Step>,
        barrier: Option<Barrier>,
    ) -> Result<()> {
        let alive = copy.lock()?;
        copy.save(&status)?;
        let (node, job, copy) = (node.clone(), Job::clone(job), copy.clone());
        spawn::detach(&Self { node, job, copy, status, step: step.cloned(), barrier, alive })
            .map(drop)
    }

    /// Reads the sources until the group's nodes have the same version of them.
    fn attempts(&self, group: &mut Group) -> Result<Summary> {
        let began = Instant::now();
        for attempt in 1..=MAX_READS {
            if let Some(summary) = self.attempt(group, attempt)? {
                return Ok(Summary { seconds: began.elapsed().as_secs_f64(), ..summary });
            }
            log::info!("the sources are read again");
        }
        Err(Problem::new("a source keeps changing, so the nodes got different versions of it")
            .hint("wait until nothing writes to it, or leave that file out with --stage-exclude"))
    }

    fn attempt(&self, group: &mut Group, attempt: u32) -> Result<Option<Summary>> {
        let record = self.job.record().map_err(|problem| problem.hint("submit the job again"))?;
        let scratch = Scratch::open(&record.scratch_root, &self.node.config)?;
        // It also names what a killed supervisor of this copy left.
        let prefix = format!("{}.{}.", self.job.id, self.copy.number);
        scratch.discard_work(&prefix)?;
        let name = format!("{prefix}{}", std::process::id());
        let work_dir = scratch.fresh_work_dir(&name, record.job.uid, record.job.gid);
        let result =
            work_dir.and_then(|work_dir| self.stage(&scratch, &record, work_dir, group, attempt));
        // It goes by its own name, as the job may have been requeued meanwhile.
        let freed =
            scratch.discard(scratch.work()?, name).and_then(|()| scratch.start_emptying_trash());
        freed.map(drop).unwrap_or_else(|problem| log::warn!("{problem}"));
        result
    }

    fn stage(
        &self,
        scratch: &Scratch,
        record: &Record,
        work_dir: Dir,
        group: &mut Group,
        attempt: u32,
    ) -> Result<Option<Summary>> {
        let Self { node, job, copy, status, .. } = self;
        let (mut held, mut all_items) = (Space::default(), Vec::new());
        for other in CopyDir::all(job)?.iter().filter_map(|copy| copy.status().ok()) {
            match other.state {
                State::Failed { .. } => continue,
                State::Ready { summary } => held = held + summary.space,
                _ => {}
            }
            all_items.extend(other.items);
        }
        let step = self.step.as_ref().filter(|_| scratch.is_ram);
        let memory = step.and_then(|step| step.memory);
        let limits = JobLimits { max_files: node.config.scratch.max_files, memory, held };
        let mut transfer = Transfer::stage_in(node, job, scratch, copy, status.clone(), limits)?;
        transfer.cgroup = step.and_then(|step| step.cgroup.clone());
        let mut staging =
            Staging::new(Reader::new(transfer, record.job.owner()?, work_dir), group, record);
        let Some(trees) = staging.copy(&status.items, &all_items)? else { return Ok(None) };
        if !staging.compare(attempt)? {
            return Ok(None);
        }
        let (transfer, summary) = staging.publish(trees)?;
        // The data is in place, so nothing may fail the copy now. Tasks mount what is not shown yet.
        let shown = cache::show(node, record, &summary.views);
        shown.and(transfer.release()).unwrap_or_else(|problem| log::warn!("{problem}"));
        await_next_file_time();
        Ok(Some(summary))
    }
}

/// Files are stamped by a clock that moves in ticks. The last status must bear a later time than
/// all that was staged, as that time tells staged files from what the job changed.
fn await_next_file_time() {
    let Ok(published) = ClockId::CLOCK_REALTIME.now() else { return };
    // It has an end, as the clock may be set back meanwhile.
    for _ in 0..20 {
        if !ClockId::CLOCK_REALTIME_COARSE.now().is_ok_and(|now| now <= published) {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
