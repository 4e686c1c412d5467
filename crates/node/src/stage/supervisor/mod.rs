//! The process that sees one copy through, and stores how it ended.

mod wait;
mod watch;

use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::group::{Barrier, Group};
use super::reader::Reader;
use super::staging::Staging;
use super::{Step, cached};
use crate::counters::{self, Phase};
use crate::transfer::{CopyDir, JobLimits, State, Status, StatusWriter, Summary, Transfer};
use crate::{Scratch, cache};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_site::request::{Item, ScratchPath};
use sstage_site::volume::blame_kerberos;
use sstage_state::{Job, Lock, LockedJob, Node, Record};
use sstage_sys::Owner;
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

pub use wait::wait;
pub use watch::Watch;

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

/// How one attempt ended, if it did not fail.
enum Ended {
    MustReadAgain,
    Ready(Box<Summary>),
    /// It went on in the background, and has stored how that ended.
    Stored,
}

impl Program for Supervisor {
    fn main(mut self, _: Channel) -> Result<()> {
        let mut group = Group::new(self.barrier.take())?;
        if self.status.attempts > 1 {
            let killed = Problem::new("the copy was killed").of_kind(ProblemKind::Interrupted);
            counters::count_failure(&self.node, Phase::StageIn, &killed);
        }
        let began = Instant::now();
        match self.attempts(&mut group, began).transpose() {
            // Slurm tells only tasks of the job's groups, and Kerberos tickets come with them too.
            Some(Err(problem))
                if problem.is_denial() && self.step.is_none() && !self.status.in_background =>
            {
                log::info!("the first task will try again: {problem}");
                let state = State::Waiting { reason: "the job's first task".into() };
                self.copy.save(&Status { state, attempts: 0, ..self.status })
            }
            Some(outcome) => self.store(&self.copy, &self.status, outcome, began),
            None => Ok(()),
        }
    }
}

/// A copy that was interrupted keeps its state, so that whoever waits for it starts it again.
fn save(copy: &CopyDir, status: &Status, outcome: Result<Summary>) -> Result<()> {
    let state = match outcome {
        Err(problem) if problem.has_kind(ProblemKind::Interrupted) => {
            log::info!("staging stopped: {problem}");
            return Ok(());
        }
        Err(problem) => {
            let sources = status.items.iter().map(|item| Path::new(&*item.source));
            State::Failed { problem: blame_kerberos(problem, sources) }
        }
        Ok(summary) => State::Ready { summary },
    };
    let has_failed = matches!(state, State::Failed { .. });
    log::log!(if has_failed { log::Level::Warn } else { log::Level::Info }, "{state}");
    copy.save(&Status { state, ..status.clone() })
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

    /// Reads the sources until the group's nodes have the same version of them. `None` if the
    /// outcome is stored already.
    fn attempts(&self, group: &mut Group, began: Instant) -> Result<Option<Summary>> {
        for attempt in 1..=MAX_READS {
            match self.attempt(group, attempt, began)? {
                Ended::MustReadAgain => log::info!("the sources are read again"),
                Ended::Ready(summary) => return Ok(Some(*summary)),
                Ended::Stored => return Ok(None),
            }
        }
        Err(Problem::new("a source keeps changing, so the nodes got different versions of it")
            .hint("wait until nothing writes to it, or leave that file out with --stage-exclude"))
    }

    /// Tasks wait for the status, so it comes before the counters.
    fn store(
        &self,
        copy: &CopyDir,
        status: &Status,
        outcome: Result<Summary>,
        began: Instant,
    ) -> Result<()> {
        let saved = save(copy, status, outcome.clone());
        counters::count_copy(
            &self.node,
            &outcome,
            (!status.in_background).then(|| began.elapsed()),
        );
        saved
    }

    /// Root warms the cache as the account that owns what users share.
    fn user(&self, record: &Record) -> Result<Owner> {
        let items = &self.status.items;
        let is_for_all =
            record.job.uid == 0 && !items.is_empty() && items.iter().all(|item| item.warm);
        match self.node.config.cache.account.as_deref().filter(|_| is_for_all) {
            Some(name) => cached::shared_account(name),
            None => record.job.owner(),
        }
    }

    /// The names of this process's work begin so. They hold its id, as the job may be requeued meanwhile.
    fn prefix(&self, copy: &CopyDir) -> String {
        format!("{}.{}.{}.", self.job.id, copy.number, std::process::id())
    }

    fn attempt(&self, group: &mut Group, attempt: u32, began: Instant) -> Result<Ended> {
        let record = self.job.record().map_err(|problem| problem.hint("submit the job again"))?;
        let scratch = Scratch::open(&record.scratch_root, &self.node.config)?;
        // That is what a killed supervisor of this copy left.
        scratch.discard_work(&format!("{}.{}.", self.job.id, self.copy.number))?;
        if attempt > 1 || self.status.attempts > 1 {
            scratch.free_quota(&record)?;
        }
        let prefix = self.prefix(&self.copy);
        let user = self.user(&record)?;
        let ended =
            scratch.fresh_work_dir(&format!("{prefix}0"), user.uid, &record).and_then(|work_dir| {
                let (transfer, all_items) = self.transfer(&scratch)?;
                let reader = Reader::new(transfer, user, work_dir);
                self.stage(
                    Staging::new(reader, group, &record, self.step.as_ref(), prefix.clone()),
                    &record,
                    &all_items,
                    attempt,
                    began,
                )
            });
        free_work(&scratch, &prefix);
        ended
    }

    /// With the items of all the job's copies.
    fn transfer<'a>(&'a self, scratch: &'a Scratch) -> Result<(Transfer<'a>, Vec<Item>)> {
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
        Ok((transfer, all_items))
    }

    fn stage(
        &self,
        mut staging: Staging,
        record: &Record,
        all_items: &[Item],
        attempt: u32,
        began: Instant,
    ) -> Result<Ended> {
        let items = &self.status.items;
        let timed = |summary| Summary { seconds: began.elapsed().as_secs_f64(), ..summary };
        if self.status.in_background {
            staging.resume(items)?;
            let places: Vec<_> = items.iter().map(|item| item.dest.clone()).collect();
            return staging
                .copy_in_background(&places)
                .map(|summary| Ended::Ready(timed(summary).into()));
        }
        let Some(trees) = staging.copy(items, all_items)? else { return Ok(Ended::MustReadAgain) };
        if !staging.compare(attempt)? {
            return Ok(Ended::MustReadAgain);
        }
        let summary = timed(staging.publish(trees)?);
        // The data is in place, so nothing may fail the copy now. Tasks mount what is not shown yet.
        let shown = cache::show(&self.node, record, &summary.views);
        shown
            .and(staging.reader.transfer.release())
            .unwrap_or_else(|problem| log::warn!("{problem}"));
        await_next_file_time();
        if staging.items_for_later().is_empty() {
            return Ok(Ended::Ready(summary.into()));
        }
        let (places, mut status) = (
            summary.showing_source.clone(),
            Status { in_background: true, ..Status::new(staging.items_for_later()) },
        );
        status.items.retain(|item| places.contains(&item.dest));
        let added = self.add_copy(&status, staging.is_first_node());
        self.store(&self.copy, &self.status, Ok(summary), began)?;
        let gone_on = added
            .and_then(|(copy, _alive)| self.go_on_in_background(staging, &copy, &status, &places));
        gone_on.unwrap_or_else(|problem| log::warn!("{problem}"));
        Ok(Ended::Stored)
    }

    /// The copy that runs beside the job has a status of its own, for which no task waits.
    fn add_copy(&self, status: &Status, is_first_node: bool) -> Result<(CopyDir, Lock)> {
        let job = self.job.lock()?;
        let copy = CopyDir::add(&job)?;
        let alive = copy.lock()?;
        copy.save(status)?;
        if !status.items.is_empty() {
            spawn::detach(&Watch {
                node: self.node.clone(),
                job: self.job.clone(),
                copy: copy.clone(),
                is_first_node,
            })?;
        }
        Ok((copy, alive))
    }

    fn go_on_in_background(
        &self,
        mut staging: Staging,
        copy: &CopyDir,
        status: &Status,
        places: &[ScratchPath],
    ) -> Result<()> {
        let (began, prefix, scratch) =
            (Instant::now(), self.prefix(copy), staging.reader.transfer.scratch);
        (staging.prefix, staging.reader.transfer.status) =
            (prefix.clone(), StatusWriter::new(copy, status.clone()));
        let outcome = staging
            .copy_in_background(places)
            .map(|summary| Summary { seconds: began.elapsed().as_secs_f64(), ..summary });
        let stored = self.store(copy, status, outcome.clone(), began);
        if let Ok(summary) = outcome {
            staging.reader.transfer.status.set(State::Ready { summary });
            staging.reader.linger().unwrap_or_else(|problem| log::info!("{problem}"));
        }
        drop(staging);
        free_work(scratch, &prefix);
        stored
    }
}

fn free_work(scratch: &Scratch, prefix: &str) {
    let freed = scratch.discard_work(prefix).and_then(|()| scratch.start_emptying_trash());
    freed.map(drop).unwrap_or_else(|problem| log::warn!("{problem}"));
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
