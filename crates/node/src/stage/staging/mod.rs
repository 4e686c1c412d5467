//! One copy from start to end: size, reserve, copy where no task can see, compare, and publish.

mod mounts;
mod sources;

use std::time::{Duration, Instant};

use super::Step;
use super::cached::{self, Served, Wanted};
use super::group::{Cached, Group};
use super::input::{Copied, CopyIn, Input, Measurement};
use super::mounter::Point;
use super::publish::{Publish, StagedTree};
use super::reader::Reader;
use crate::job_limit;
use crate::transfer::{State, Summary, Transfer};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Problem, Result, counted, shown};
use sstage_base::stored;
use sstage_site::image::{MANY_FILES, how_to_pack};
use sstage_site::request::{Item, ScratchPath, Split, refuse_collisions};
use sstage_site::volume::MountTable;
use sstage_state::{Dir, Record};

/// A job that has waited this long for small files is told how to pack them.
const LONG: Duration = Duration::from_secs(20);
const SMALL_FILE_BYTES: u64 = 256 << 10;

pub struct Staging<'a> {
    pub reader: Reader<'a>,
    group: &'a mut Group,
    record: &'a Record,
    /// `None` if the prolog began the copy.
    step: Option<&'a Step>,
    summary: Summary,
    /// Of the sources that the group's nodes must agree on.
    version: u64,
    /// The names that it takes in scratch's work directory begin so.
    pub prefix: String,
    names_taken: usize,
    /// What goes on the mount points, once those are published.
    mounts: Vec<(Point, ScratchPath)>,
    /// The directories of private copies that are mounted, and so must stay.
    mounted_dirs: Vec<String>,
    /// The sources that are copied once the job runs. One that came from the cache is only served to the other nodes.
    later: Vec<Input>,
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
    pub fn new(
        reader: Reader<'a>,
        group: &'a mut Group,
        record: &'a Record,
        step: Option<&'a Step>,
        prefix: String,
    ) -> Self {
        let (summary, version, names_taken, mounts, mounted_dirs, later) = Default::default();
        Self {
            reader,
            group,
            record,
            step,
            summary,
            version,
            prefix,
            names_taken,
            mounts,
            mounted_dirs,
            later,
        }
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
        let (mut inputs, mut known, mut stand_ins) = (Vec::new(), Vec::new(), Vec::new());
        let mut missing = Vec::new();
        let mut located = Vec::new();
        for batch in sources::in_batches(items, &self.reader.transfer.node.config, &mounts) {
            located.extend(self.locate(batch, &mounts)?);
        }
        for (index, (item, input)) in items.iter().zip(located).enumerate() {
            let Some(mut input) = input else {
                missing.push(index);
                continue;
            };
            let opened = self.open(&mut input, &mounts)?;
            let neighbours: Vec<&Item> = all_items.iter().filter(|other| *other != item).collect();
            let (cached, wanted) = self.look_in_cache(&mut input, &neighbours)?;
            stand_ins.push(self.stand_in(&mut input, opened, cached)?);
            inputs.push((input, cached));
            known.push(wanted);
        }
        let mut settled: Vec<Item> = inputs.iter().map(|(input, _)| input.item.clone()).collect();
        refuse_collisions(&settled)?;

        let node = self.node();
        self.group.meet(&mut self.reader, &node, &mut inputs, &mounts)?;

        let (mut trees, mut now) = (Vec::new(), Vec::new());
        for (((mut input, _), known), stand_in) in inputs.into_iter().zip(known).zip(stand_ins) {
            if input.item.background {
                self.later.push(input.clone());
                // The other nodes will ask for it only once the job runs.
                input.exchanged = None;
            }
            match stand_in {
                Some(point) => {
                    self.summary.showing_source.push(input.item.dest.clone());
                    trees.push(self.mount_point(point, &input)?);
                }
                None => now.push((input, known)),
            }
        }
        let (routes, total) = self.plan(now)?;
        let mut routes = routes.into_iter().peekable();
        while let Some((route, input)) = routes.next() {
            self.reader.transfer.status.set(State::Copying { done: self.summary.staged, total });
            let next = || routes.next_if(|(_, next)| input.goes_with(next)).map(|(_, next)| next);
            let others: Vec<Input> = std::iter::from_fn(next).collect();
            if !others.is_empty() {
                trees.extend(self.copy_files([input].into_iter().chain(others))?);
                // No other node has a say in these, so their versions are not compared.
                self.reader.version = None;
                continue;
            }
            let (as_measured, began) = (route.measured(), Instant::now());
            match route {
                Route::Cached(wanted) if input.item.warm => {
                    self.summary.absorb(cached::warm(&mut self.reader, &input, wanted)?)
                }
                route if input.item.mount => trees.push(self.copy_image(route, &input)?),
                route => trees.push(self.copy_one(route, &input)?),
            }
            let version = self.reader.version.take().unwrap_or(as_measured.version);
            if input.item.split.is_none() {
                self.add_version(&input, version);
            }
            self.advise(&input, as_measured.amount, began);
        }
        missing.into_iter().for_each(|index| settled.insert(index, items[index].clone()));
        // The job's end treats what is not mounted after all as any other copy.
        for item in settled
            .iter_mut()
            .filter(|item| !self.mounts.iter().any(|(_, dest)| *dest == item.dest))
        {
            (item.background, item.mount) = (false, false);
        }
        if settled != items {
            self.summary.settled = settled;
        }
        Ok(trees)
    }

    /// Sizes the sources, and reserves the room for their private copies.
    fn plan(
        &mut self,
        inputs: Vec<(Input, Option<Wanted>)>,
    ) -> Result<(Vec<(Route, Input)>, Amount)> {
        let mut routes = Vec::new();
        let (mut total, mut space, mut private) =
            (Amount::default(), Space::default(), Space::default());
        let mut inputs = inputs.into_iter().peekable();
        while let Some((mut input, known)) = inputs.next() {
            let next = || inputs.next_if(|(next, _)| input.goes_with(next)).map(|(next, _)| next);
            let mut files: Vec<Input> = std::iter::from_fn(next).collect();
            if files.is_empty() {
                routes.push((self.route(&mut input, known)?, input));
            } else {
                files.insert(0, input);
                let Reader { transfer, user, .. } = &mut self.reader;
                let measured = Input::measure_all(&files, transfer, user, false)?;
                routes.extend(measured.into_iter().map(Route::Private).zip(files));
            }
        }
        for (route, _) in &routes {
            let measured = route.measured();
            if matches!(route, Route::Private(_)) {
                private = private + measured.space;
            }
            (total, space) = (total + measured.amount, space + measured.space);
        }
        self.reader.transfer.reservation.limits().check(space)?;
        if private != Space::default() {
            let Transfer { node, scratch, .. } = self.reader.transfer;
            job_limit::require_room(&scratch.root, self.record, &node.config.scratch, private)?;
            self.reader.transfer.reserve(private)?;
        }
        Ok((routes, total))
    }

    fn advise(&mut self, input: &Input, Amount { files, bytes }: Amount, began: Instant) {
        let Item { source, glob, extract, .. } = &input.item;
        if !extract
            && files >= MANY_FILES
            && bytes / files < SMALL_FILE_BYTES
            && began.elapsed() >= LONG
        {
            let cause =
                format!("{} took long to stage, as it has {files} small files", shown(&**source));
            self.summary
                .warnings
                .push(Problem::new(cause).hint(how_to_pack(source.as_ref(), *glob)));
        }
    }

    fn next_name(&mut self) -> String {
        self.names_taken += 1;
        format!("{}{}", self.prefix, self.names_taken)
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
        neighbours: &[&Item],
    ) -> Result<(Cached, Option<Wanted>)> {
        if input.wants_cache {
            match cached::obstacle(&self.reader.transfer, &input.item, neighbours)? {
                None => return Wanted::look_up(&self.reader, input),
                Some(obstacle) if input.item.warm => return Err(obstacle),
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
    fn copy_one(&mut self, route: Route, input: &Input) -> Result<StagedTree> {
        let (name, dest, merges) =
            (self.next_name(), input.item.dest.clone(), input.item.lands_inside());
        if let Route::Cached(wanted) = route {
            match cached::serve(&mut self.reader, input, wanted, &name)? {
                Served::FromCache(summary) => {
                    self.summary.absorb(summary);
                    return Ok(StagedTree { name, merges: dest.is_top(), dest });
                }
                Served::NeedsPrivateCopy(why) => self.warn_of_private_copy(input, why),
            }
        }
        let work = self.private_copy(input, self.reader.work_dir.clone(), &name)?;
        self.copy_privately(vec![work])?;
        Ok(StagedTree { name, dest, merges })
    }

    /// As [`Staging::copy_one`], for sources of which each [`Input::goes_with`] the others.
    fn copy_files(&mut self, inputs: impl Iterator<Item = Input>) -> Result<Vec<StagedTree>> {
        let (mut trees, mut batch) = (Vec::new(), Vec::new());
        for input in inputs {
            let name = self.next_name();
            let work = self.private_copy(&input, self.reader.work_dir.clone(), &name)?;
            // A search in the cache holds descriptors and whole journals, so it runs alone.
            match work.overlaps.is_empty() {
                true => batch.push(work),
                false => self.copy_privately(vec![work])?,
            }
            trees.push(StagedTree {
                name,
                merges: input.item.lands_inside(),
                dest: input.item.dest,
            });
        }
        if !batch.is_empty() {
            self.copy_privately(batch)?;
        }
        Ok(trees)
    }

    fn private_copy(&mut self, input: &Input, dir: Dir, name: &str) -> Result<CopyIn> {
        let overlaps = self.reader.overlaps(input, self.reader.user.uid, None)?;
        Ok(CopyIn {
            input: input.clone(),
            dir,
            name: name.into(),
            earlier: None,
            spare: None,
            overlaps,
        })
    }

    fn copy_privately(&mut self, work: Vec<CopyIn>) -> Result<()> {
        let (all, space) = self.reader.copy(work, None)?;
        self.summary.space = self.summary.space + space;
        for Copied { amount: staged, reused_bytes, warnings, .. } in all {
            self.summary.absorb(Summary { staged, reused_bytes, warnings, ..Summary::default() });
        }
        Ok(())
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
        self.summary.exchanged = Some(verdict.exchanged)
            .filter(|exchanged| exchanged.nodes > 1 && self.summary.staged != Amount::default());
        Ok(true)
    }

    pub fn publish(&mut self, trees: Vec<StagedTree>) -> Result<Summary> {
        if self.later.is_empty() {
            self.reader.go_on_alone(None);
        }
        let (job_dir, Reader { transfer, user, work_dir, .. }) =
            (self.job_dir()?, &mut self.reader);
        transfer.status.set(State::Publishing);
        transfer.status.save(None)?;
        transfer.run(user, Publish { trees, work_dir: work_dir.clone(), job_dir })?;
        self.show_mounts()?;
        self.later.retain(|input| {
            self.summary.showing_source.contains(&input.item.dest)
                || (input.exchanged.is_some() && self.reader.has_peers())
        });
        Ok(self.take_summary())
    }

    fn take_summary(&mut self) -> Summary {
        let Reader { from_source, from_others, .. } = self.reader;
        Summary { from_source, from_others, ..std::mem::take(&mut self.summary) }
    }

    fn job_dir(&self) -> Result<Dir> {
        self.reader.transfer.scratch.job_dir(self.record).ok_or_else(|| {
            Problem::new(format!("{} is gone", shown(&self.record.scratch_path())))
                .hint("do not move or remove $SSTAGE_DIR itself")
        })
    }
}
