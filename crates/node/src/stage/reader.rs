//! Reads a copy's sources: with the job's other nodes for as long as that works, and else alone.

use std::collections::HashMap;

use serde::de::DeserializeOwned;

use super::exchange::{Attempt, Listening, Missed, Order, PROGRAM, Peer, packed_name};
use super::input::{Copied, CopyIn, Input, Measure, Measurement};
use super::share::Divide;
use crate::cache::{Cache, JOURNAL, Key, MAX_REUSED_VERSIONS, Overlap, Version};
use crate::transfer::{JobLimits, Transfer};
use sstage_base::amount::Space;
use sstage_base::message::{Context, Problem, ProblemKind, Result};
use sstage_files::copy::Division;
use sstage_site::request::Split;
use sstage_state::Dir;
use sstage_sys::installed::Installed;
use sstage_sys::{Descriptor, Owner, command};
use sstage_worker::lasting::LastingWorker;

pub struct Reader<'a> {
    pub transfer: Transfer<'a>,
    pub user: Owner,
    pub work_dir: Dir,
    worker: Option<LastingWorker<Order>>,
    /// The sources that the worker has a listing of and no copy yet, each with its holders.
    listed: HashMap<usize, Vec<usize>>,
    missed: Missed,
    /// Why this node came to read alone.
    pub fault: Option<Problem>,
    pub from_source: u64,
    pub from_others: u64,
    /// That of the last copy.
    pub version: Option<u64>,
    /// Archives lie in the work directory for the other nodes.
    pub holds_archives: bool,
    /// The cache's versions, as they were when the first source asked.
    cached: Option<Vec<Version>>,
}

impl<'a> Reader<'a> {
    pub fn new(transfer: Transfer<'a>, user: Owner, work_dir: Dir) -> Self {
        let (worker, listed, missed, fault, from_source, from_others, version) = Default::default();
        Self {
            transfer,
            user,
            work_dir,
            worker,
            listed,
            missed,
            fault,
            from_source,
            from_others,
            version,
            holds_archives: false,
            cached: None,
        }
    }

    pub fn listen(&mut self) -> Result<Option<Listening>> {
        let start = || {
            let own = std::env::current_exe().doing("find sstage's programs")?;
            let program = Installed::around(&own).helper(PROGRAM);
            LastingWorker::start(&program, &self.user, self.transfer.cgroup.clone())
        };
        match start() {
            Ok(worker) => self.worker = Some(worker),
            Err(problem) => self.go_on_alone(Some(problem)),
        }
        let config = &self.transfer.node.config.exchange;
        self.tell(Order::Listen {
            interface: config.interface().map(Into::into),
            ports: config.ports.0.clone(),
        })
    }

    pub fn meet(&mut self, peers: Vec<Peer>, rank: usize) -> Result<()> {
        self.tell(Order::Meet { peers, rank, work_dir: self.work_dir.clone() })
            .map(|_: Option<()>| ())
    }

    /// Ends the worker, and with it the listening.
    pub fn go_on_alone(&mut self, fault: Option<Problem>) {
        fault.iter().for_each(|problem| log::warn!("this node reads for itself: {problem}"));
        (self.worker, self.fault) = (None, self.fault.take().or(fault));
        self.listed.clear();
    }

    pub fn has_peers(&self) -> bool {
        self.worker.is_some()
    }

    pub fn linger(&mut self) -> Result<()> {
        self.tell(Order::Linger).map(|_: Option<()>| ())
    }

    pub fn missed(&mut self) -> Result<&Missed> {
        if let Some(missed) = self.tell(Order::Report)? {
            self.missed = missed;
        }
        Ok(&self.missed)
    }

    /// For an order that touches no source. `None` if the node is alone, or is so from now on.
    fn tell<T: DeserializeOwned>(&mut self, order: Order) -> Result<Option<T>> {
        let Some(worker) = &mut self.worker else { return Ok(None) };
        match self.transfer.order(worker, order, "talking to the job's other nodes") {
            Err(problem) if !self.transfer.job.is_ending() => {
                self.go_on_alone(Some(problem));
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// As [`Reader::tell`], for an order that may fail as the node would alone.
    fn attempt<T: DeserializeOwned>(&mut self, order: Order, input: &Input) -> Result<Option<T>> {
        let Some(worker) = &mut self.worker else { return Ok(None) };
        // Alone, a node needs no room for the archives beside their members.
        let may_pass = |problem: &Problem| {
            problem.has_kind(ProblemKind::Interrupted)
                || (input.item.extract && problem.kind.is_none())
        };
        let fault = match self.transfer.order(worker, order, &input.reading()) {
            Ok(Attempt::Done(done)) => return Ok(Some(done)),
            Ok(Attempt::Alone(fault)) => {
                self.missed()?;
                fault
            }
            Err(problem) if may_pass(&problem) && !self.transfer.job.is_ending() => Some(problem),
            Ok(Attempt::Failed(problem)) | Err(problem) => return Err(problem),
        };
        self.go_on_alone(fault);
        Ok(None)
    }

    /// A split source may have as many files as all its nodes together.
    fn limits_of_whole(&self, input: &Input) -> JobLimits {
        let limits = self.transfer.reservation.limits();
        match input.item.split {
            Some(Split::Share { nodes, .. }) => {
                JobLimits { max_files: limits.max_files.saturating_mul(nodes as u64), ..limits }
            }
            _ => limits,
        }
    }

    /// The whole source, as the node that listed it saw it.
    pub fn list(&mut self, input: &Input, holders: Vec<usize>) -> Result<Option<Measurement>> {
        let Some(number) = input.exchanged else { return Ok(None) };
        let for_cache = input.wants_cache && input.item.split.is_none();
        let work = Measure { input: input.clone(), for_cache, limits: self.limits_of_whole(input) };
        let measured = self.attempt(Order::List(work), input)?;
        self.listed.extend(measured.map(|_| (number, holders)));
        Ok(measured)
    }

    /// Gives `input` its share, which this node then reads for itself.
    pub fn divide(&mut self, input: &mut Input, rank: usize, nodes: usize) -> Result<Division> {
        let file = Descriptor::from(command::memory_file().doing("make a file in memory")?);
        let work = Divide {
            input: input.clone(),
            rank,
            nodes,
            limits: self.limits_of_whole(input),
            file: file.clone(),
        };
        let by_listing = match self.take_listing(input) {
            Some(_) => self.attempt(Order::Divide(work.clone()), input)?,
            None => None,
        };
        input.share = Some(file);
        by_listing.map_or_else(|| self.transfer.run(&self.user, work), Ok)
    }

    fn take_listing(&mut self, input: &Input) -> Option<(usize, Vec<usize>)> {
        self.listed.remove_entry(&input.exchanged?)
    }

    /// Lets the others have pieces of a version that the cache had.
    pub fn serve(&mut self, input: &Input, tree: &Descriptor) -> Result<()> {
        let Some((number, _)) = self.take_listing(input) else { return Ok(()) };
        let tree = (!input.item.extract).then(|| tree.clone());
        self.tell(Order::Serve { number, tree }).map(|_: Option<()>| ())
    }

    /// Comes before a wait for another job, whose own copy may be waiting for one of this job's nodes.
    pub fn let_others_go_on(&mut self) -> Result<()> {
        let waited_for: Vec<usize> = self.listed.keys().copied().collect();
        waited_for.into_iter().try_for_each(|number| {
            self.tell(Order::Serve { number, tree: None }).map(|_: Option<()>| ())
        })
    }

    /// The versions of other entries that may have files of `input`, for a copy that `uid` makes:
    /// their own, and those that all share. `entry` is `None` for a private copy.
    pub fn overlaps(
        &mut self,
        input: &Input,
        uid: u32,
        entry: Option<&Key>,
    ) -> Result<Vec<Overlap>> {
        // A trusted image is read from its source alone.
        if input.item.extract || input.access.is_some() || input.trusted_image.is_some() {
            return Ok(Vec::new());
        }
        if self.cached.is_none() {
            self.cached = Some(Cache::open(self.transfer.node, self.transfer.scratch)?.intact()?);
        }
        let overlap = |version: &Version| {
            let about = version.about.as_ref().filter(|about| about.shared || about.uid == uid)?;
            let is_own = about.uid == uid;
            (entry != Some(&version.id.key)).then_some(())?;
            Overlap::of(version, &input.location.real, is_own && entry.is_some())
                .inspect(|_| version.touch())
        };
        Ok(self.cached.iter().flatten().filter_map(overlap).take(MAX_REUSED_VERSIONS).collect())
    }

    /// Makes one copy, or several whose sources [`Input::goes_with`] each other. The space that it
    /// gives is what they keep. A copy for an `account` that users share takes nothing from the
    /// other nodes of a user's job, as the user could have posed as one.
    pub fn copy(
        &mut self,
        work: Vec<CopyIn>,
        account: Option<&Owner>,
    ) -> Result<(Vec<Copied>, Space)> {
        let used_before = self.transfer.reservation.used();
        let with_others = match &work[..] {
            [one] if account.is_none_or(|account| account.uid == self.user.uid) => {
                let listing = self.take_listing(&one.input);
                listing.map(|(_, holders)| self.copy_with_others(one, holders)).transpose()?
            }
            _ => None,
        };
        let all = match with_others.flatten() {
            Some(copied) => vec![copied],
            None => self.transfer.run_batch(account.unwrap_or(&self.user), work)?,
        };
        let mut space = self.transfer.reservation.used() - used_before;
        for copied in &all {
            self.from_source = self.from_source.saturating_add(copied.from_source);
            self.from_others = self.from_others.saturating_add(copied.from_others);
            self.version = Some(copied.version);
            self.holds_archives |= self.has_peers() && copied.packed != Space::default();
            space = space - copied.packed;
        }
        Ok((all, space))
    }

    /// If it gives `None`, it has left nothing behind.
    fn copy_with_others(&mut self, work: &CopyIn, holders: Vec<usize>) -> Result<Option<Copied>> {
        let (reserved, state) =
            (self.transfer.reservation.snapshot(), self.transfer.status.state());
        let copied = self.attempt(Order::Copy { work: work.clone(), holders }, &work.input)?;
        if copied.is_none() {
            let Transfer { job, scratch, reservation, status, .. } = &mut self.transfer;
            let packed = work.input.exchanged.map(|number| (&self.work_dir, packed_name(number)));
            for (dir, name) in [(&work.dir, work.name.clone()), (&work.dir, JOURNAL.into())]
                .into_iter()
                .chain(packed)
            {
                scratch.discard(dir, name)?;
            }
            scratch.start_emptying_trash()?;
            scratch.free_quota(&job.record()?)?;
            reservation.roll_back(reserved);
            status.set(state);
            self.transfer.reserve(Space::default())?;
        }
        Ok(copied)
    }
}
