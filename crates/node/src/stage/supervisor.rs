//! One copy from start to end: size, reserve, copy where no task can see, and publish.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::cached::{self, Wanted};
use super::ledger::Ledger;
use super::plan::{Plan, Survey};
use super::publish::{Parcel, publish};
use super::reserve::Limits;
use super::watch::{Errand, Watch};
use super::{CopyDir, State, Status, Summary};
use crate::Scratch;
use crate::cache;
use sstage_base::amount::Amount;
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result, shown};
use sstage_files::copy;
use sstage_site::request::{Item, refuse_collisions};
use sstage_site::volume::MountTable;
use sstage_state::{Dir, Job, Node, Record};
use sstage_sys::Owner;

/// The copy that a supervisor is started for.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub node: &'a Node,
    pub job: &'a Job,
    pub copy: &'a CopyDir,
    /// The job's memory on this node, where that is known and limited.
    pub memory: Option<u64>,
}

impl Charge<'_> {
    pub fn supervise(self, status: Status) {
        let state = match self.attempt(&status) {
            Err(problem) if problem.is(Errno::ECANCELED) => {
                return log::info!("staging stopped: {problem}");
            }
            Err(problem) => State::Failed { problem },
            Ok(summary) => State::Ready { summary },
        };
        let has_failed = matches!(state, State::Failed { .. });
        log::log!(if has_failed { log::Level::Warn } else { log::Level::Info }, "{state}");
        self.copy
            .save(&Status { state, ..status })
            .unwrap_or_else(|problem| log::error!("{problem}"));
    }

    fn attempt(self, status: &Status) -> Result<Summary> {
        let record = self.job.record().map_err(|problem| problem.hint("submit the job again"))?;
        let scratch = Scratch::open(&record.scratch_root, &self.node.config)?;
        // It also names what a killed supervisor of this copy left.
        let prefix = format!("{}.{}.", self.job.id, self.copy.number);
        scratch.discard_work(&prefix)?;
        let name = format!("{prefix}{}", std::process::id());
        let work = scratch.fresh_work_dir(&name, record.job.uid, record.job.gid);
        let result = work.and_then(|work| self.stage(status, &scratch, &record, work));
        // By its own name, as the job may have been requeued meanwhile.
        let freed =
            scratch.discard(scratch.work()?, name).and_then(|()| scratch.start_emptying_trash());
        freed.map(drop).unwrap_or_else(|problem| log::warn!("{problem}"));
        result
    }

    fn stage(
        self,
        status: &Status,
        scratch: &Scratch,
        record: &Record,
        work: Dir,
    ) -> Result<Summary> {
        let began = Instant::now();
        let (mut held, mut all_items) = (Space::default(), Vec::new());
        for other in CopyDir::all(self.job)?.iter().filter_map(|copy| copy.status().ok()) {
            match other.state {
                State::Failed { .. } => continue,
                State::Ready { summary } => held = held + summary.room,
                _ => {}
            }
            all_items.extend(other.items);
        }
        let memory = self.memory.filter(|_| scratch.is_ram);
        let limits = Limits { max_files: self.node.config.scratch.max_files, memory, held };
        let watch = Watch::new(self, scratch, status.clone(), limits)?;
        let owner = Owner::look_up(record.job.uid, record.job.gid)?;
        let mut supervisor = Supervisor { watch, owner, record, work, summary: Summary::default() };
        supervisor.stage(status.items.clone(), &all_items)?;
        // The data is in place, so nothing may fail the copy now. Tasks mount what is not shown
        // yet, and a claim ends with its supervisor.
        let shown = cache::show(self.node, record, &supervisor.summary.views);
        let released =
            Ledger::open(self.node, &supervisor.watch.claim).and_then(|ledger| ledger.post(None));
        shown.and(released).unwrap_or_else(|problem| log::warn!("{problem}"));
        let seconds = began.elapsed().as_secs_f64();
        await_next_file_time();
        Ok(Summary { seconds, ..supervisor.summary })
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

struct Supervisor<'a> {
    watch: Watch<'a>,
    owner: Owner,
    record: &'a Record,
    work: Dir,
    summary: Summary,
}

enum Route {
    Private(Survey),
    Cached(Wanted),
}

/// What a worker tells of a finished copy.
#[derive(Serialize, Deserialize)]
pub struct Copied {
    pub amount: Amount,
    pub reused_bytes: u64,
    pub warnings: Vec<Problem>,
}

impl From<copy::Report> for Copied {
    fn from(copy::Report { files, bytes, reused_bytes, warnings, .. }: copy::Report) -> Self {
        Self { amount: Amount { files, bytes }, reused_bytes, warnings }
    }
}

impl<'a> Supervisor<'a> {
    fn stage(&mut self, items: Vec<Item>, all_items: &[Item]) -> Result<()> {
        let mounts = MountTable::read()?;
        let mut routes = Vec::new();
        for item in items.iter().cloned() {
            let neighbours =
                all_items.iter().filter(|other| **other != item).cloned().collect::<Vec<_>>();
            let plan = Plan::locate(&mut self.watch, &self.owner, item, &mounts)?;
            routes.push((self.route(&plan, &neighbours)?, plan));
        }
        let settled: Vec<Item> = routes.iter().map(|(_, plan)| plan.item.clone()).collect();
        refuse_collisions(&settled)?;
        if settled != items {
            self.summary.settled = settled;
        }
        let (mut total, mut room, mut private_room) =
            (Amount::default(), Space::default(), Space::default());
        for (route, _) in &routes {
            let survey = match route {
                Route::Private(survey) => {
                    private_room = private_room + survey.room;
                    survey
                }
                Route::Cached(wanted) => &wanted.survey,
            };
            (total, room) = (total + survey.amount, room + survey.room);
        }
        self.watch.limits.check(room)?;
        if private_room != Space::default() {
            self.watch.reserve(private_room)?;
        }

        let mut parcels = Vec::new();
        for (index, (route, plan)) in routes.into_iter().enumerate() {
            self.watch.set_state(State::Copying { done: self.summary.staged, total });
            parcels.push(self.fetch(route, &plan, index.to_string())?);
        }
        self.publish(parcels)
    }

    fn route(&mut self, plan: &Plan<'a>, neighbours: &[Item]) -> Result<Route> {
        if plan.item.cache.unwrap_or(plan.volume.is_some_and(|volume| volume.cache)) {
            match cached::obstacle(&self.watch, &plan.item, neighbours)? {
                None => {
                    return Wanted::identify(&mut self.watch, plan, &self.owner).map(Route::Cached);
                }
                Some(obstacle) => self.went_private(plan, obstacle),
            }
        }
        plan.survey(&mut self.watch, &self.owner, false).map(Route::Private)
    }

    fn went_private(&mut self, plan: &Plan, why: Problem) {
        self.summary
            .warnings
            .push(why.within(format_args!("made a private copy of {}", shown(&*plan.item.source))));
    }

    /// Leaves the copy, or the places where a cached one will be mounted, in the work directory.
    fn fetch(&mut self, route: Route, plan: &Plan<'a>, name: String) -> Result<Parcel> {
        let dest = plan.item.dest.clone();
        if let Route::Cached(wanted) = route {
            match cached::serve(&mut self.watch, plan, &self.owner, wanted, &self.work, &name)? {
                Ok(served) => {
                    self.summary.absorb(served);
                    return Ok(Parcel { name, merges: dest.is_top(), dest });
                }
                Err(obstacle) => self.went_private(plan, obstacle),
            }
        }
        let (work, used_before) = (self.work.as_fd(), self.watch.used);
        let errand = Errand { owner: &self.owner, doing: &plan.reading(), descriptors: &[work] };
        let Copied { amount, warnings, .. } = self.watch.reading(plan.volume, |watch| {
            watch.run(&errand, |desk| {
                copy::run(
                    &plan.source(false),
                    work,
                    name.as_ref(),
                    &plan.options()?,
                    &desk.control,
                    desk,
                )
                .map(Copied::from)
            })
        })?;
        self.summary.absorb(Summary {
            staged: amount,
            room: self.watch.used - used_before,
            warnings,
            ..Summary::default()
        });
        Ok(Parcel { name, dest, merges: plan.item.lands_inside() })
    }

    fn publish(&mut self, mut parcels: Vec<Parcel>) -> Result<()> {
        let job_dir = self.watch.scratch.job_dir(self.record).ok_or_else(|| {
            Problem::new(format!("{} is gone", shown(&self.record.scratch_path())))
                .hint("do not move or remove $SSTAGE_DIR itself")
        })?;
        // Those that must be new go first, so that what merges cannot take their place.
        parcels.sort_by_key(|parcel| parcel.merges);
        self.watch.save_state(State::Publishing)?;
        let descriptors = [self.work.as_fd(), job_dir.as_fd()];
        let errand = Errand {
            owner: &self.owner,
            doing: "moving the copy into place",
            descriptors: &descriptors,
        };
        self.watch.run(&errand, |desk| publish(&parcels, descriptors[0], descriptors[1], desk))
    }
}
