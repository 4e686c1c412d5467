//! One copy from start to end: size, reserve, copy where no task can see, and publish.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::Step;
use super::cached::{self, Served, Wanted};
use super::input::{Copied, CopyIn, Input, Measurement};
use super::publish::{Publish, StagedTree};
use crate::transfer::{CopyDir, JobLimits, State, Status, Summary, Transfer};
use crate::{Scratch, cache};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Problem, ProblemKind, Result, shown};
use sstage_site::request::{Item, refuse_collisions};
use sstage_site::volume::{MountTable, blame_kerberos};
use sstage_state::{Dir, Job, Lock, LockedJob, Node, Record};
use sstage_sys::Owner;
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// The detached process of root's that sees one copy through.
#[derive(Serialize, Deserialize)]
pub struct Supervisor {
    node: Node,
    job: Job,
    copy: CopyDir,
    status: Status,
    /// `None` if the prolog started it.
    step: Option<Step>,
    /// It is handed over while it is held, so the copy counts as alive without a gap.
    alive: Lock,
}

impl Program for Supervisor {
    fn main(self, _: Channel) -> Result<()> {
        let state = match self.attempt() {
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
    ) -> Result<()> {
        let alive = copy.lock()?;
        copy.save(&status)?;
        let (node, job, copy) = (node.clone(), Job::clone(job), copy.clone());
        spawn::detach(&Self { node, job, copy, status, step: step.cloned(), alive }).map(drop)
    }

    fn attempt(&self) -> Result<Summary> {
        let record = self.job.record().map_err(|problem| problem.hint("submit the job again"))?;
        let scratch = Scratch::open(&record.scratch_root, &self.node.config)?;
        // It also names what a killed supervisor of this copy left.
        let prefix = format!("{}.{}.", self.job.id, self.copy.number);
        scratch.discard_work(&prefix)?;
        let name = format!("{prefix}{}", std::process::id());
        let work_dir = scratch.fresh_work_dir(&name, record.job.uid, record.job.gid);
        let result = work_dir.and_then(|work_dir| self.stage(&scratch, &record, work_dir));
        // It goes by its own name, as the job may have been requeued meanwhile.
        let freed =
            scratch.discard(scratch.work()?, name).and_then(|()| scratch.start_emptying_trash());
        freed.map(drop).unwrap_or_else(|problem| log::warn!("{problem}"));
        result
    }

    fn stage(&self, scratch: &Scratch, record: &Record, work_dir: Dir) -> Result<Summary> {
        let (Self { node, job, copy, status, .. }, began) = (self, Instant::now());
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
        let owner = record.job.owner()?;
        let mut staging =
            Staging { transfer, owner, record, work_dir, summary: Summary::default() };
        staging.stage(&status.items, &all_items)?;
        // The data is in place, so nothing may fail the copy now. Tasks mount what is not shown yet.
        let shown = cache::show(node, record, &staging.summary.views);
        shown.and(staging.transfer.release()).unwrap_or_else(|problem| log::warn!("{problem}"));
        let seconds = began.elapsed().as_secs_f64();
        await_next_file_time();
        Ok(Summary { seconds, ..staging.summary })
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

struct Staging<'a> {
    transfer: Transfer<'a>,
    owner: Owner,
    record: &'a Record,
    work_dir: Dir,
    summary: Summary,
}

enum Route {
    Private(Measurement),
    Cached(Wanted),
}

impl Staging<'_> {
    fn stage(&mut self, items: &[Item], all_items: &[Item]) -> Result<()> {
        let mounts = MountTable::read()?;
        let mut routes = Vec::new();
        for item in items {
            let neighbours: Vec<Item> =
                all_items.iter().filter(|other| *other != item).cloned().collect();
            let input = Input::locate(&mut self.transfer, &self.owner, item.clone(), &mounts)?;
            routes.push((self.route(&input, &neighbours)?, input));
        }
        let settled: Vec<Item> = routes.iter().map(|(_, input)| input.item.clone()).collect();
        refuse_collisions(&settled)?;
        if settled != items {
            self.summary.settled = settled;
        }
        let (mut total, mut space, mut private) =
            (Amount::default(), Space::default(), Space::default());
        for (route, _) in &routes {
            let measured = match route {
                Route::Private(measured) => {
                    private = private + measured.space;
                    measured
                }
                Route::Cached(wanted) => &wanted.measured,
            };
            (total, space) = (total + measured.amount, space + measured.space);
        }
        self.transfer.reservation.limits().check(space)?;
        if private != Space::default() {
            self.transfer.reserve(private)?;
        }

        let mut trees = Vec::new();
        for (index, (route, input)) in routes.into_iter().enumerate() {
            self.transfer.status.set(State::Copying { done: self.summary.staged, total });
            trees.push(self.copy(route, input, index.to_string())?);
        }
        self.publish(trees)
    }

    fn route(&mut self, input: &Input, neighbours: &[Item]) -> Result<Route> {
        if input.wants_cache {
            match cached::obstacle(&self.transfer, &input.item, neighbours)? {
                None => {
                    return Wanted::identify(&mut self.transfer, input, &self.owner)
                        .map(Route::Cached);
                }
                Some(obstacle) => self.warn_of_private_copy(input, obstacle),
            }
        }
        input.measure(&mut self.transfer, &self.owner, false).map(Route::Private)
    }

    fn warn_of_private_copy(&mut self, input: &Input, why: Problem) {
        let source = shown(&*input.item.source);
        self.summary.warnings.push(why.within(format_args!("made a private copy of {source}")));
    }

    /// Leaves the copy, or the places where a cached one will be mounted, in the work directory.
    fn copy(&mut self, route: Route, input: Input, name: String) -> Result<StagedTree> {
        let (dest, merges) = (input.item.dest.clone(), input.item.lands_inside());
        if let Route::Cached(wanted) = route {
            match cached::serve(
                &mut self.transfer,
                &input,
                &self.owner,
                wanted,
                &self.work_dir,
                &name,
            )? {
                Served::FromCache(summary) => {
                    self.summary.absorb(summary);
                    return Ok(StagedTree { name, merges: dest.is_top(), dest });
                }
                Served::NeedsPrivateCopy(why) => self.warn_of_private_copy(&input, why),
            }
        }
        let used_before = self.transfer.reservation.used();
        let work = CopyIn { input, work_dir: self.work_dir.clone(), name: name.clone() };
        let Copied { amount, warnings, .. } = self.transfer.run(&self.owner, work)?;
        let space = self.transfer.reservation.used() - used_before;
        self.summary.absorb(Summary { staged: amount, space, warnings, ..Summary::default() });
        Ok(StagedTree { name, dest, merges })
    }

    fn publish(&mut self, trees: Vec<StagedTree>) -> Result<()> {
        let job_dir = self.transfer.scratch.job_dir(self.record).ok_or_else(|| {
            Problem::new(format!("{} is gone", shown(&self.record.scratch_path())))
                .hint("do not move or remove $SSTAGE_DIR itself")
        })?;
        self.transfer.status.set(State::Publishing);
        self.transfer.status.save(None)?;
        self.transfer.run(&self.owner, Publish { trees, work_dir: self.work_dir.clone(), job_dir })
    }
}
