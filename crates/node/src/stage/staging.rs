//! One copy from start to end: size, reserve, copy where no task can see, compare, and publish.

use super::cached::{self, Served, Wanted};
use super::group::{Cached, Group};
use super::input::{Copied, CopyIn, Input, Measurement};
use super::publish::{Publish, StagedTree};
use super::reader::Reader;
use crate::transfer::{State, Summary, Transfer};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Problem, Result, counted, shown};
use sstage_base::stored;
use sstage_site::request::{Item, Split, refuse_collisions};
use sstage_site::volume::MountTable;
use sstage_state::Record;

pub struct Staging<'a> {
    reader: Reader<'a>,
    group: &'a mut Group,
    record: &'a Record,
    summary: Summary,
    /// Of the sources that the group's nodes must agree on.
    version: u64,
}

enum Route {
    Private(Measurement),
    Cached(Wanted),
}

impl Route {
    fn measured(&self) -> Measurement {
        match self {
            Self::Private(measured) => *measured,
            Self::Cached(wanted) => wanted.measured,
        }
    }
}

impl<'a> Staging<'a> {
    pub fn new(reader: Reader<'a>, group: &'a mut Group, record: &'a Record) -> Self {
        Self { reader, group, record, summary: Summary::default(), version: 0 }
    }

    fn node(&self) -> String {
        self.record.job.node.to_string_lossy().into()
    }

    /// Leaves each source in the work directory. `None` if this node must begin again, alone.
    pub fn copy(&mut self, items: &[Item], all_items: &[Item]) -> Result<Option<Vec<StagedTree>>> {
        match self.copy_all(items, all_items) {
            Err(problem)
                if self.reader.holds_archives && problem.kind.is_none() && !problem.is_denial() =>
            {
                log::warn!(
                    "this node reads for itself, as the archives that it holds may be in the way: {problem}"
                );
                self.group.leave();
                Ok(None)
            }
            copied => copied.map(Some),
        }
    }

    fn copy_all(&mut self, items: &[Item], all_items: &[Item]) -> Result<Vec<StagedTree>> {
        let mounts = MountTable::read()?;
        let (mut inputs, mut known) = (Vec::new(), Vec::new());
        for item in items {
            let neighbours: Vec<Item> =
                all_items.iter().filter(|other| *other != item).cloned().collect();
            let Reader { transfer, user, .. } = &mut self.reader;
            let mut input = Input::locate(transfer, user, item.clone(), &mounts)?;
            let (cached, wanted) = self.look_in_cache(&mut input, &neighbours)?;
            inputs.push((input, cached));
            known.push(wanted);
        }
        let settled: Vec<Item> = inputs.iter().map(|(input, _)| input.item.clone()).collect();
        refuse_collisions(&settled)?;
        if settled != items {
            self.summary.settled = settled;
        }
        let node = self.node();
        self.group.meet(&mut self.reader, &node, &mut inputs, &mounts)?;

        let mut routes = Vec::new();
        let (mut total, mut space, mut private) =
            (Amount::default(), Space::default(), Space::default());
        for ((mut input, _), known) in inputs.into_iter().zip(known) {
            let route = self.route(&mut input, known)?;
            let measured = route.measured();
            if matches!(route, Route::Private(_)) {
                private = private + measured.space;
            }
            (total, space) = (total + measured.amount, space + measured.space);
            routes.push((route, input));
        }
        self.reader.transfer.reservation.limits().check(space)?;
        if private != Space::default() {
            self.reader.transfer.reserve(private)?;
        }

        let mut trees = Vec::new();
        for (index, (route, input)) in routes.into_iter().enumerate() {
            self.reader.transfer.status.set(State::Copying { done: self.summary.staged, total });
            let as_measured = route.measured().version;
            trees.push(self.copy_one(route, &input, index.to_string())?);
            let version = self.reader.version.take().unwrap_or(as_measured);
            if input.item.split.is_none() {
                self.add_version(&input, version);
            }
        }
        Ok(trees)
    }

    /// A node that has an immutable source in its cache never learns its version.
    fn add_version(&mut self, input: &Input, version: u64) {
        if input.is_common() && !input.is_immutable {
            self.version = self.version.rotate_left(7).wrapping_add(version);
        }
    }

    fn look_in_cache(
        &mut self,
        input: &mut Input,
        neighbours: &[Item],
    ) -> Result<(Cached, Option<Wanted>)> {
        if input.wants_cache {
            match cached::obstacle(&self.reader.transfer, &input.item, neighbours)? {
                None => return Wanted::look_up(&self.reader, input),
                Some(obstacle) => self.warn_of_private_copy(input, obstacle),
            }
        }
        input.wants_cache = false;
        Ok((Cached::Nothing, None))
    }

    /// `known` is the version of an immutable source that the cache has.
    fn route(&mut self, input: &mut Input, known: Option<Wanted>) -> Result<Route> {
        let holders = self.group.holders(input);
        let mut listed =
            holders.map(|holders| self.reader.list(input, holders)).transpose()?.flatten();
        if let Some(Split::Share { rank, nodes }) = input.item.split {
            listed = None;
            if known.is_none() {
                self.divide(input, rank, nodes)?;
            }
        }
        let Reader { transfer, user, .. } = &mut self.reader;
        match (known, listed) {
            (Some(known), _) => Ok(Route::Cached(known)),
            (None, listed) if input.wants_cache => {
                Wanted::identify(&mut self.reader, input, listed).map(Route::Cached)
            }
            (None, Some(listed)) => Ok(Route::Private(listed)),
            (None, None) => input.measure(transfer, user, false).map(Route::Private),
        }
    }

    fn divide(&mut self, input: &mut Input, rank: usize, nodes: usize) -> Result<()> {
        let division = self.reader.divide(input, rank, nodes)?;
        self.add_version(input, division.digest);
        let Item { source, exclude, extract, .. } = &input.item;
        self.summary.divisions.push((
            stored::digest(stored::json(&(source, exclude, extract, nodes))),
            division.digest,
        ));
        if division.parts < nodes {
            let (source, empty) =
                (shown(&*input.item.source), counted((nodes - division.parts) as u64, "node"));
            let cause = format!("`split` leaves {empty} of {nodes} with nothing of {source}");
            self.summary
                .warnings
                .push(Problem::new(cause).hint("use fewer nodes, or more and smaller files"));
        }
        Ok(())
    }

    fn warn_of_private_copy(&mut self, input: &Input, why: Problem) {
        let source = shown(&*input.item.source);
        self.summary.warnings.push(why.within(format_args!("made a private copy of {source}")));
    }

    /// Leaves the copy, or the places where a cached one will be mounted, in the work directory.
    fn copy_one(&mut self, route: Route, input: &Input, name: String) -> Result<StagedTree> {
        let (dest, merges) = (input.item.dest.clone(), input.item.lands_inside());
        if let Route::Cached(wanted) = route {
            match cached::serve(&mut self.reader, input, wanted, &name)? {
                Served::FromCache(summary) => {
                    self.summary.absorb(summary);
                    return Ok(StagedTree { name, merges: dest.is_top(), dest });
                }
                Served::NeedsPrivateCopy(why) => self.warn_of_private_copy(input, why),
            }
        }
        let work = CopyIn {
            input: input.clone(),
            dir: self.reader.work_dir.clone(),
            name: name.clone(),
            earlier: None,
        };
        let (Copied { amount, warnings, .. }, space) = self.reader.copy(work, None)?;
        self.summary.absorb(Summary { staged: amount, space, warnings, ..Summary::default() });
        Ok(StagedTree { name, dest, merges })
    }

    /// Waits for the group's other nodes. False if all must read again.
    pub fn compare(&mut self, attempt: u32) -> Result<bool> {
        let node = self.node();
        let Some(verdict) = self.group.compare(&mut self.reader, &node, self.version)? else {
            return Ok(true);
        };
        if !verdict.is_one_version {
            // Nodes that cannot reach each other may never agree, and their job would run without
            // the exchange. Shares that do not fit together would lose samples, though.
            if attempt == 1 || !verdict.is_cut_off || !self.summary.divisions.is_empty() {
                return Ok(false);
            }
            let cause = "a source keeps changing, and the nodes have different versions of it";
            self.summary.warnings.push(
                Problem::new(cause).hint("leave out what is being written, with --stage-exclude"),
            );
        }
        self.summary.warnings.extend(verdict.warning);
        self.summary.exchanged = Some(verdict.exchanged).filter(|exchanged| exchanged.nodes > 1);
        Ok(true)
    }

    pub fn publish(self, trees: Vec<StagedTree>) -> Result<(Transfer<'a>, Summary)> {
        let Reader { mut transfer, user, work_dir, .. } = self.reader;
        let job_dir = transfer.scratch.job_dir(self.record).ok_or_else(|| {
            Problem::new(format!("{} is gone", shown(&self.record.scratch_path())))
                .hint("do not move or remove $SSTAGE_DIR itself")
        })?;
        transfer.status.set(State::Publishing);
        transfer.status.save(None)?;
        transfer.run(&user, Publish { trees, work_dir, job_dir })?;
        Ok((transfer, self.summary))
    }
}
